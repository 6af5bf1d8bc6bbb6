"""Running `conform`, and a small cluster to run it on."""

import contextlib
import json
import subprocess

import msgspec
import trio

from tests.support.daemon import PATIENCE, WIKIBRIDGE
from wikibridge.conformance.fake import FakeManager, Fault
from wikibridge.conformance.findings import Report
from wikibridge.conformance.suite import Options, check_classic, check_inbound

KEY = "2718281828 and enough other text"
NODES = ["n1:STATE=Idle;CPROC=4;CMEMORY=8000;", "n2:STATE=Idle;CPROC=2;"]
JOBS = [
    r"1:STATE=Running;UNAME=alice;GNAME=users;WCLIMIT=600;TASKS=2;TASKLIST=n1:n1;IWD=/a\#b\;c;",
    "2:STATE=Idle;UNAME=bob;GNAME=users;WCLIMIT=60;TASKS=3;",
]
QUICK = {"timeout": PATIENCE, "watch": 0}
"""The checks that take time are tested in virtual time."""
WITH_NUL = Fault(frame=lambda frame: b"%08d" % (int(frame[:8]) + 1) + frame[8:] + b"\0")
"""Ends replies as Slurm does."""


def sample_manager():
    return FakeManager(NODES, JOBS, KEY)


def classic_report(port, key=KEY, **options):
    options = Options(**QUICK | options)
    return trio.run(check_classic, "127.0.0.1", port, key, options)


def inbound_report(dial, key=KEY, name="", wait=PATIENCE, port=0, **options):
    """`dial` is given the port."""
    options = Options(**QUICK | options)
    how = {"name": name, "wait": wait, "listening": dial}
    return trio.run(lambda: check_inbound("127.0.0.1", port, key, options, **how))


def result(report, name):
    return next(one for one in report.checks if one.name == name)


def failures(report):
    return {one.name: one.examples for one in report.checks if one.status == "failed"}


def conform_command(*words, prefix=()):
    """Run the real command, and return its report."""
    argv = [*prefix, *WIKIBRIDGE, "conform", "--json", "--timeout", str(PATIENCE), *map(str, words)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=5 * PATIENCE)
    assert done.stdout, done.stderr
    assert done.returncode == (not json.loads(done.stdout)["conforms"])
    return msgspec.json.decode(done.stdout, type=Report)


@contextlib.contextmanager
def running(argv, **options):
    with subprocess.Popen([*map(str, argv)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()
