"""The cluster on which Maui's commands were recorded, and a way to run ours against it."""

import contextlib
import io
import json
from typing import NamedTuple

from tests.support.daemon import ScriptedManager, job
from wikibridge.cli.main import main

POLICY = """
RESERVATIONDEPTH 2
NODEALLOCATIONPOLICY MINRESOURCE
XFACTORWEIGHT 10
CREDWEIGHT 1
USERWEIGHT 1
QOSWEIGHT 1
FSPOLICY DEDICATEDPS
FSDEPTH 7
FSINTERVAL 24:00:00
FSDECAY 0.8
FSWEIGHT 1
FSUSERWEIGHT 5
USERCFG[DEFAULT] FSTARGET=25 MAXJOB=3 MAXIJOB=3
USERCFG[bob] PRIORITY=200 QDEF=high
USERCFG[dave] MAXPROC=4
QOSCFG[high] PRIORITY=500
SRCFG[debug] PERIOD=INFINITY HOSTLIST=n8 CLASSLIST=debug
NODECFG[n4] NODETYPE=thin
"""
NODES = [
    f"n{n}:STATE={'Down' if n == 7 else 'Idle'};CPROC=8;CMEMORY=32000;CCLASS=[batch:8][debug:8];"
    + "FEATURE=gpu;" * (n in (5, 6))
    for n in range(1, 9)
]


def waiting(name, user, tasks, limit, age, **fields):
    usual = {"UNAME": user, "TASKS": tasks, "WCLIMIT": limit, "RCLASS": "[batch:1]"}
    return job(name, QUEUETIME=f"{{now-{age}}}", **usual | fields)


def _running(name, user, nodes, limit, age):
    fields = {"STATE": "Running", "STARTTIME": f"{{now-{age}}}", "TASKLIST": ":".join(nodes)}
    return waiting(name, user, len(nodes), limit, age + 600, **fields)


JOBS = [
    _running(101, "alice", ["n1"] * 8 + ["n2"] * 8, 14400, 3000),
    _running(102, "alice", ["n3"] * 8, 7200, 1200),
    _running(103, "alice", ["n5"] * 8, 3600, 600),
    _running(104, "dave", ["n6"] * 4, 21600, 900),
    waiting(201, "bob", 40, 7200, 18000),
    waiting(202, "carol", 16, 3600, 14400, RFEATURES="gpu"),
    waiting(203, "carol", 8, 86400, 12000),
    waiting(204, "alice", 1, 600, 10800),
    waiting(205, "dave", 2, 600, 9000),
    waiting(206, "erin", 1, 600, 7200, RFEATURES="fpga"),
    waiting(207, "erin", 500, 600, 6600),
    waiting(208, "frank", 1, 600, 6000, STATE="Hold"),
    waiting(209, "frank", 1, 600, 5400, STARTDATE="{now+7200}"),
    waiting(210, "grace", 2, 900, 3600),
    waiting(211, "grace", 1, 600, 3000, DMEM=64000),
    waiting(212, "carol", 8, 86400, 2400),
    waiting(213, "carol", 8, 86400, 1800),
]


class Ran(NamedTuple):
    status: int
    out: str
    err: str


class Office:
    """Runs the client commands in this process, against a real daemon."""

    def __init__(self, manager, daemon):
        self.manager, self.daemon = manager, daemon

    def run(self, name, *words):
        out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                status = main([name, "--config", str(self.daemon.config), *map(str, words)])
            except SystemExit as stop:
                status = stop.code
        out.seek(0)
        return Ran(status, out.read(), err.getvalue())

    def out(self, *words):
        ran = self.run(*words)
        assert ran.status == 0, ran
        return ran.out

    def refusal(self, *words):
        ran = self.run(*words)
        assert ran.status != 0, ran
        return ran.err

    def json(self, *words):
        return json.loads(self.out(*words, "--json"))

    def jobs(self, *words):
        return {row["id"]: row for row in self.json("showq", *words)}

    def until_state(self, name, state):
        """A state of None waits for the job to leave the queue."""
        self.daemon.until(lambda: self.jobs().get(str(name), {}).get("state") == state, state)


@contextlib.contextmanager
def open_office(home, policy=POLICY, nodes=NODES, jobs=JOBS):
    with ScriptedManager(nodes, jobs) as manager, manager.daemon(home, policy) as daemon:
        daemon.until(lambda: daemon.health().managers[0].passes, "the first pass")
        yield Office(manager, daemon)
        assert not manager.violations
        assert not daemon.events("a request failed")
