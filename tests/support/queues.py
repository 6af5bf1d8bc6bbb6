"""Real jobs and their processes, for the tests of TYPE=LOCAL and TYPE=PILOT."""

import contextlib
import os
from pathlib import Path

import trio

from tests.support.contract import PATIENCE, Cluster
from wikibridge.adapters.local.requests import Program, Submit
from wikibridge.adapters.local.sweeps import Subject
from wikibridge.model import Share, Start, Status

UNTIL_TOLD = (
    "id=$WIKIBRIDGE_JOB_ID; echo $$ >>pid.$id; until [ -e end.$id ]; do"
    " [ -e pid.$id ] && [ $((turns += 1)) -lt 2400 ] || exit 99; sleep 0.05; done"
)
"""Notes its pid in `pid.ID` and runs until that goes or `end.ID` comes; two minutes at most."""


def script(folder, text, **attributes):
    """A submission that runs shell text in a folder."""
    environment = ((b"PATH", os.environb[b"PATH"]),)
    program = Program((b"sh", b"-c", text.encode()), os.fsencode(folder), environment)
    return Submit(program, **attributes)


async def outcome(queue, receipt):
    """Wait for a submission's result."""
    return await Subject(queue, receipt.sweep).result()


def process_state(pid):
    """The kernel's letter for a live process, or None."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


async def eventually(condition):
    """Return the first true result of `condition`."""
    with trio.fail_after(PATIENCE):
        while not (result := condition()):
            await trio.sleep(0.01)
    return result


async def pid_of(folder, job, run=0):
    """The shell of an `UNTIL_TOLD` job."""
    return int((await eventually(lambda: lines(folder / f"pid.{job}")[run:]))[0])


def start(watcher, job):
    return Start(job, (Share(watcher.adapter.node.name, 1),))


async def launch(watcher, submit):
    [job] = watcher.adapter.submit(submit).ids
    assert await watcher.do(start(watcher, job)) == [Status.DONE]
    return job


class QueueCluster(Cluster):
    def __init__(self, adapter, folder):
        self.adapter = adapter
        self.folder = folder

    async def submit(self):
        return self.adapter.submit(script(self.folder, UNTIL_TOLD)).ids[0]

    async def finish(self, job_id):
        (self.folder / f"end.{job_id}").touch()


def processes_in(folder):
    """The command lines, by pid, of the live processes that work in or below a folder."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                found[int(process.name)] = (process / "cmdline").read_text().split("\0")
    return found
