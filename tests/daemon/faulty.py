"""A Wiki resource manager that misbehaves at random, and judges the starts that it gets."""

import re
import time
from collections import Counter
from dataclasses import dataclass

import trio

from tests.support import replay
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.agent.dial import dial

NODES = {"n1": 4, "n2": 4, "n3": 2}
TIMEOUT = 5
ENDED = ("Completed", "Removed")
KEY = str(replay.KEY).ljust(16, "k")
FAULTS = (
    *("drop", "lose", "truncate", "slow", "late", "stale"),
    *("refuse", "restart", "step", "omit"),
)


@dataclass
class TrueJob:
    tasks: int
    seconds: int
    queued: int
    state: str = "Idle"
    started: int = 0
    ends: float = 0
    nodes: tuple = ()
    after: str = ""
    name: str = ""


def frame(body):
    return b"%08d\n%s" % (len(body), body)


class FaultyManager:
    """Like Slurm, it answers one request at a time. `check` runs after each.

    It omits jobs only when `may_omit`, since two such listings in a row are rightly believed.
    """

    def __init__(self, random, check, may_omit):
        self.random, self.check, self.may_omit = random, check, may_omit
        self.jobs = {}
        self.fault_rate = random.choice((0.05, 0.2, 0.5))
        self._kinds = random.sample(FAULTS, random.randint(2, len(FAULTS)))
        self._stamps = random.random() < 0.7
        self._skew = 0
        self._down_until = self._lags_until = 0
        self._turn = trio.Lock()
        self._records = {"GETNODES": {}, "GETJOBS": {}}
        self._snapshots, self._submitted = [], []
        self._changed = trio.Event()
        self._publish()

    def now(self):
        return int(time.time()) + self._skew

    def submit(self):
        tasks, seconds = self.random.choice((1, 1, 2, 3, 4, 6, 10)), self.random.randint(1, 15)
        after = self.random.choice(["", "", *list(self.jobs)[-1:]])
        self.jobs[str(len(self.jobs) + 1)] = TrueJob(tasks, seconds, self.now(), after=after)
        self._submitted.append(trio.current_time())
        self._publish()

    async def end_jobs(self):
        while True:
            await trio.sleep(1)
            for job in self.jobs.values():
                if job.state == "Running" and trio.current_time() >= job.ends:
                    job.state = "Completed"
                elif (
                    job.state in ("Idle", "Running") and self.random.random() < self.fault_rate / 9
                ):
                    job.name, job.after = f"at{self.now()}", job.after * (job.state == "Idle")
            self._publish()

    async def serve_classic(self, stream):
        data = b""
        try:
            while len(data) < 9 or len(data) < 9 + int(data[:8]):
                if not (more := await stream.receive_some()):
                    return
                data += more
            reply, whole = await self._misbehave(data.partition(b"DT=")[2].decode())
            body = f"TS={self.now()} AUTH=root DT={reply}".encode()
            signed = frame(b"CK=" + replay.checksum(body) + b" " + body)
            await stream.send_all(signed if whole else self._cut(signed) if reply else b"")
        except trio.BrokenResourceError:
            return

    async def serve_inbound(self, port):
        while True:
            try:
                async with dial("127.0.0.1", port, "rm", KEY) as link, trio.open_nursery() as tasks:
                    tasks.start_soon(self._push, link)
                    await self._answer_all(link)
                    tasks.cancel_scope.cancel()
            except* ManagerError:
                pass
            await trio.sleep(max(self._down_until - trio.current_time(), 1))

    async def _answer_all(self, link):
        while True:
            for request in await link.receive():
                reply, whole = await self._misbehave(request.decode())
                if not whole:
                    return
                await link.send([reply.encode()])

    async def _push(self, link):
        while True:
            sent = dict(self._records["GETJOBS"])
            await self._changed.wait()
            fresh = [
                new[1] for name, new in self._records["GETJOBS"].items() if sent.get(name) != new
            ]
            if fresh and self.random.random() >= self.fault_rate:
                await link.send([f"CMD=UPDATEJOBS ARG={len(fresh)}#{'#'.join(fresh)}".encode()])

    def _cut(self, data):
        return data[: self.random.randrange(len(data))]

    async def _misbehave(self, request):
        """Return the reply, and whether it arrives whole."""
        async with self._turn:
            fault = self._pick_fault(request)
            if fault == "restart":
                self._down_until = trio.current_time() + self.random.uniform(1, 20)
            if fault == "drop" or trio.current_time() < self._down_until:
                return "", False
            if fault == "step":
                self._skew = self.random.randint(-250, 250)
            if fault == "late":
                await trio.sleep(self.random.uniform(0, 2 * TIMEOUT))
            reply = self._answer(request, fault)
            self.check()
            if fault == "slow":
                await trio.sleep(self.random.uniform(0, 2 * TIMEOUT))
            return ("", False) if fault == "lose" else (reply, fault != "truncate")

    def _pick_fault(self, request):
        """Starts are few, so they suffer more. The worst reply to follow one is a stale one."""
        if not self.fault_rate:
            return ""
        if "STARTJOB" in request:
            self._lags_until = trio.current_time() + self.random.choice((0, TIMEOUT))
            return self.random.choice(("", "", "lose", self.random.choice(self._kinds)))
        if trio.current_time() < self._lags_until:
            return "stale"
        return self.random.choice(self._kinds) if self.random.random() < self.fault_rate else ""

    def _answer(self, request, fault):
        words = dict(re.findall(r"(\w+)=(\S*)", request))
        if words["CMD"] == "STARTJOB":
            return self._start(words["ARG"], words["TASKLIST"].split(":"), fault == "refuse")
        if words["CMD"] == "CANCELJOB":
            return self._cancel(words["ARG"], words["TYPE"])
        assert words["CMD"] in self._records, f"unexpected {request}"
        records = self._records
        if fault == "stale":
            moment = trio.current_time() - self.random.uniform(0, TIMEOUT - 1)
            # It may hide a job only while the daemon allows for that.
            moment = max([moment, *(at for at in self._submitted if at < trio.current_time() - 2)])
            older = [snapshot for taken, snapshot in self._snapshots if taken <= moment]
            records = older[-1] if older else records
        since = int(words["ARG"].split(":")[0]) if self._stamps else 0
        listed = [text for updated, text in records[words["CMD"]].values() if updated > since]
        if fault == "omit" and words["CMD"] == "GETJOBS" and not since and self.may_omit():
            listed = self.random.sample(listed, self.random.choice((0, len(listed) // 2)))
        return f"SC=0 ARG={len(listed)}#" + "#".join(listed)

    def _start(self, name, nodes, refuse):
        job = self.jobs[name]
        if job.state == "Removed" and not job.nodes:
            return "SC=-1 RESPONSE=it has been cancelled"
        assert job.state == "Idle", f"job {name} was started twice"
        assert not job.after or self.jobs[job.after].state in ENDED, f"job {name} started early"
        assert len(nodes) == job.tasks
        used = self._used() + Counter(nodes)
        assert all(used[node] <= NODES[node] for node in used), f"job {name} overcommits: {used}"
        if refuse:
            return "SC=-1 RESPONSE=the prologue failed"
        job.state, job.nodes, job.started = "Running", tuple(nodes), self.now()
        job.ends = trio.current_time() + job.seconds
        self._publish()
        return "SC=0 RESPONSE=started"

    def _cancel(self, name, kind):
        assert kind == "ADMIN", f"job {name} was cancelled for its limit"
        if self.jobs[name].state not in ENDED:
            self.jobs[name].state = "Removed"
            self._publish()
        return "SC=0 RESPONSE=cancelled"

    def _used(self):
        return Counter(n for job in self.jobs.values() if job.state == "Running" for n in job.nodes)

    def _publish(self):
        """Write the records anew, and stamp those that changed with the manager's own clock."""
        used = self._used()
        nodes = {
            name: f"STATE={'Running' if used[name] else 'Idle'};CPROC={procs};"
            for name, procs in NODES.items()
        }
        jobs = {
            name: f"STATE={job.state};WCLIMIT=86400;TASKS={job.tasks};QUEUETIME={job.queued};"
            f"STARTTIME={job.started};UNAME=alice;GNAME=users;"
            + (f"TASKLIST={':'.join(job.nodes)};" if job.nodes else "")
            + (f"DEPEND=afterany:{job.after};" if job.after else "")
            + (f"JOBNAME={job.name};" if job.name else "")
            for name, job in self.jobs.items()
        }
        before = self._records
        self._records = {
            "GETNODES": self._stamp(nodes, before["GETNODES"]),
            "GETJOBS": self._stamp(jobs, before["GETJOBS"]),
        }
        if self._records != before:
            self._snapshots.append((trio.current_time(), self._records))
            self._changed.set()
            self._changed = trio.Event()

    def _stamp(self, fields, before):
        stamp = f"UPDATETIME={self.now()};" if self._stamps else ""
        return {
            name: before[name]
            if name in before and before[name][1].endswith(text)
            else (self.now(), f"{name}:{stamp}{text}")
            for name, text in fields.items()
        }
