"""Runs a test of the real adapter and scheduler on a real PBS, or on a recording of that.

A recording is a list of steps: a command of the test's own with its output, or one cycle with the
time and every call that the adapter made. In a replay the test's commands do nothing, and the
adapter gets the answers of that cycle. A start, or any other change, must be exactly the one that
the real server was sent. With RECORD_PBS=1, a run on the real server writes the recording anew.
"""

import contextlib
import json
import lzma
import math
import os
import re
import shlex
import time
from pathlib import Path

import trio

from tests.support import openpbs, torque
from tests.support.bench import finished
from tests.support.contract import background
from tests.support.invariants import check_invariants
from wikibridge.adapters.pbs import client, control, starts
from wikibridge.adapters.pbs.openpbs import flavour, library
from wikibridge.adapters.pbs.torque import Torque
from wikibridge.adapters.process import Finished, run_command
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.config import parse_settings
from wikibridge.model import Start, Status
from wikibridge.scheduler import Scheduler

RECORDINGS = Path(__file__).parent.parent / "data/pbs/sessions"
MANAGER = "pbs"
CLUSTERS = {"openpbs": openpbs.private_cluster, "torque": torque.private_cluster}
HOMES = {"openpbs": "/var/spool/pbs", "torque": "/var/spool/torque"}
CONFIG = """RMCFG[pbs] TYPE=PBS EPORT=0 COMMENTS=FALSE TIMEOUT=60 {}
NODEALLOCATIONPOLICY FIRSTAVAILABLE
{}"""
_CHANGES = re.compile(r"qrun|qdel|qrerun|qsig|libpbs (run|confirm)")
_REAL_TIME = time.time


class Session:
    """`cluster` is None in a replay."""

    def __init__(self, kind, cluster, steps, folder, monkeypatch):
        self.kind, self.cluster, self.steps, self.folder = kind, cluster, steps, folder
        self.user = "root"
        """Whom the adapter runs as."""
        self.history, self.outcomes = {}, {}
        self.now, self._calls, self._step = 0, [], 0
        self._prefix = os.environ[f"{kind.upper()}_PREFIX"] if cluster else ""
        for name in ("server_logs", "lib"):
            (folder / name).mkdir()
        (folder / "lib/libpbs.so.0").touch()
        monkeypatch.setenv("PBS_HOME", str(folder))
        monkeypatch.setenv("PBS_EXEC", str(folder))
        monkeypatch.setattr(client, "run_command", self._run_command)
        monkeypatch.setattr(time, "time", lambda: self.now)
        # Which calls a step makes must not depend on how long they take.
        monkeypatch.setattr(starts, "_EXTRA_LOOKS", 0)
        monkeypatch.setattr(starts, "_STALE_AFTER", math.inf)
        monkeypatch.setattr(control, "_REFUSAL_TAKES", math.inf)
        for module in (client, flavour):
            monkeypatch.setattr(module, "own_user", lambda: self.user)

    # What the test does to the cluster.

    def _recorded(self, what, act):
        if self.cluster:
            self.steps.append([what, json.loads(self._impersonal(json.dumps(act())))])
        recorded, result = self.steps[self._step]
        assert recorded == what, "the test has changed: record it again"
        self._step += 1
        return result

    def _impersonal(self, text):
        return text.replace(self._prefix, f"/opt/{self.kind}")

    def sh(self, line, user=None):
        """Run shell text in the cluster and return its output."""
        argv = shlex.join(["sh", "-ec", line])
        if user:
            argv = shlex.join(["sh", "-ec", f"PATH={self._prefix}/bin:$PATH; {line}"])
        return self._recorded(line, lambda: self.cluster.run(argv, user=user).stdout.strip())

    def qmgr(self, *directives):
        self.sh("; ".join(shlex.join(["qmgr", "-c", each]) for each in directives))

    def qsub(self, options="", user="alice", script="sleep 600"):
        return self.sh(f"echo {shlex.quote(script)} | qsub {options}", user)

    def field(self, job, name):
        return self._recorded(f"{name} of {job}", lambda: self.cluster.field(job, name))

    def until(self, line):
        """Wait until the shell text succeeds."""
        argv = shlex.join(["sh", "-c", f"until {line}; do sleep 0.2; done"])
        self._recorded(line, lambda: self.cluster.run(f"timeout 90 {argv}").returncode)

    def delete(self, *jobs):
        """Delete jobs, and wait until they have left their nodes."""
        self.sh(f"qdel {shlex.join(jobs)}")
        self.until_ended(*jobs)

    def purge(self, *jobs):
        """Delete jobs without the seconds that OpenPBS takes over one that has just started."""
        self.sh(f"qdel -W force {shlex.join(jobs)}")
        self.until_ended(*jobs)

    def until_ended(self, *jobs):
        ids = shlex.join(f"-e{job} " for job in jobs)
        self.until(f"! qstat -t | grep -v ' [CX] ' | grep -F {ids}")

    def running(self):
        return self._recorded(
            "running", lambda: [j for j, s in self.cluster.states().items() if s == "R"]
        )

    # What wikibridge does.

    @contextlib.asynccontextmanager
    async def scheduling(self, lines="", attributes=""):
        """Start the adapter and the scheduler afresh."""
        settings = parse_settings(CONFIG.format(attributes, lines))
        self.adapter = open_adapter(settings.managers[0], Context(settings, self.folder))
        async with background() as nursery:
            with self._adapter_step():
                self.scheduler = Scheduler(settings, self.now)
                await nursery.start(self.adapter.run)
            yield

    async def cycle(self, between=None):
        """Poll, decide and send, then poll again. Return the ids of what was started."""
        await self.poll()
        decisions = self.scheduler.decide(MANAGER, self.now)
        assert all(self.scheduler.dispatch(MANAGER, decisions, self.now))
        commands = [decision.command for decision in decisions]
        if between:
            between()
        with self._adapter_step():
            answered = list(zip(commands, await self.adapter.execute(commands), strict=True))
        self.scheduler.settle(MANAGER, answered, self.now)
        self.outcomes |= {command.job: outcome for command, outcome in answered}
        await self.poll()
        return [c.job for c, o in answered if isinstance(c, Start) and o.status is Status.DONE]

    async def poll(self):
        with self._adapter_step():
            report = await self.adapter.poll()
        self.scheduler.apply(MANAGER, report, self.now, self.now)
        check_invariants(self.scheduler)
        self.history |= {row.id: row for row in self.scheduler.take_changes().finished}

    def reason(self, job):
        return self.scheduler.questions.reason(MANAGER, job, self.now).text

    def estimate(self, job):
        return finished(self.scheduler.questions.start(job, self.now))

    @contextlib.contextmanager
    def _adapter_step(self):
        step = self._recorded("wikibridge", lambda: {"time": int(_REAL_TIME()), "calls": []})
        self.now = step["time"]
        self._calls = step["calls"] if self.cluster else list(step["calls"])
        self._answers = {}
        yield
        unmade = [call[0][:200] for call in self._calls if _CHANGES.match(call[0])]
        assert self.cluster or not unmade, "the real server was sent more"

    async def _copy_log(self):
        """The server's own is out of reach. It must be at least as new as the listing of jobs."""
        events = "';Job;.*;(Job Run at|Job (to be )?deleted|Exit_status)'"
        line = f"grep -Eh {events} {HOMES[self.kind]}/server_logs/* | cut -c1-400"
        logged = await self._run_command(["sh", "-c", line], timeout=60, stdin=b"", env={})
        (self.folder / "server_logs/20000101").write_bytes(logged.stdout)

    async def _run_command(self, argv, *, timeout, stdin, env):
        words, real = list(argv), list(argv)
        if library.__file__ in argv:
            words, real[3] = ["libpbs", *argv[4:]], f"{self._prefix}/lib/libpbs.so.0"
        asked = " ".join(words) + (f" < {stdin.decode()}" if stdin else "")
        if self.cluster:
            user = ["as", self.user] if self.user != "root" else []
            inside = [*self.cluster.prefix, *user, "env", "TZ=UTC0", "LC_ALL=C"]
            inside += [f"PATH={self._prefix}/bin:/usr/bin:/bin", *real]
            done = await run_command(
                inside, timeout=timeout, stdin=stdin, env={"PATH": os.environ["PATH"]}
            )
            said = (self._impersonal(each.decode("latin-1")) for each in (done.stdout, done.stderr))
            answer = [asked, done.status, *said]
            if argv[-1] == "--about":
                answer[2:] = [
                    re.sub(r"(?s)(HomeDir: *\S+).*", r"\1\n", text) for text in answer[2:]
                ]
            self._calls.append(answer)
        else:
            await trio.lowlevel.checkpoint()
            if answer := next((call for call in self._calls if call[0] == asked), None):
                self._calls.remove(answer)
            answer = self._answers[asked] = answer or self._answers.get(asked)
            assert answer, f"the real server was never sent {asked[:300]}"
        if tuple(argv) in (Torque.list_jobs, flavour.OpenPbs.list_jobs):
            await self._copy_log()
        if argv[-1] == "--about":
            return Finished("qstat", 0, f"HomeDir: {self.folder}".encode(), b"")
        return Finished(words[0], answer[1], *(text.encode("latin-1") for text in answer[2:]))


@contextlib.contextmanager
def session(kind, way, name, folder, monkeypatch, **cluster_options):
    """Yield a `Session` of the test with this name; `way` is "real" or "recorded"."""
    path = RECORDINGS / kind / f"{name}.json.xz"
    if way == "recorded":
        yield Session(
            kind, None, json.loads(lzma.decompress(path.read_bytes())), folder, monkeypatch
        )
        return
    with CLUSTERS[kind](**cluster_options) as cluster:
        live = Session(kind, cluster, [], folder, monkeypatch)
        yield live
    if os.environ.get("RECORD_PBS"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lzma.compress(json.dumps(live.steps, indent=0).encode()))
