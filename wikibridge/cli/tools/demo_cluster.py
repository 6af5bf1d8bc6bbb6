"""What the demo shows: the daemon, this machine as its manager, and a few jobs."""

import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import trio

from wikibridge.adapters.local.machine import MachineAdapter
from wikibridge.adapters.local.requests import Program, Submit
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.adapters.wiki.agent.connections import serve_inbound
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.config import ManagerSettings, parse_settings
from wikibridge.daemon.service import Daemon
from wikibridge.daemon.startup import open_core
from wikibridge.logs import Log
from wikibridge.model import Cancel, Dependency, Job, JobState

NAME = "demo"
PROCS = 4
"""The jobs only sleep, so any machine can offer this many."""
CONFIG = f"RMCFG[{NAME}] TYPE=WIKI DIRECTION=IN\nBACKFILLPOLICY FIRSTFIT\nLOGFILE demo.log\n"


class Sample(NamedTuple):
    name: str
    procs: int
    wclimit: int
    seconds: float
    depends: tuple[Dependency, ...] = ()


SAMPLES = (
    Sample("simulate", 3, 120, 3),
    Sample("render", 4, 120, 2),
    Sample("archive", 1, 600, 1.5),
    Sample("quick-check", 1, 30, 2),
    Sample("report", 2, 60, 1, (Dependency("afterok", "2"),)),
)


class Row(NamedTuple):
    job: Job
    note: str
    backfilled: bool


class DemoCluster:
    def __init__(self, daemon: Daemon, machine: MachineAdapter) -> None:
        self._daemon = daemon
        self._jobs = machine.tracker.jobs

    @property
    def finished(self) -> bool:
        return all(job.state.finished for job in self._jobs.values())

    def rows(self) -> list[Row]:
        """Each job, with the scheduler's own account of why it waits or was started."""
        waiting = dict(self._daemon.scheduler.questions.reasons(NAME, self._daemon.core.now()))
        log = Path(self._daemon.settings.log.file).read_bytes()
        events = map(msgspec.json.decode, log.splitlines())
        started = {event["job"]: event["why"] for event in events if event["event"] == "start"}
        rows = []
        for job in self._jobs.values():
            note = f"started by {started[job.id]}" if job.id in started else ""
            if job.state is JobState.IDLE and job.id in waiting:
                note = waiting[job.id].text
            rows.append(Row(job, note, started.get(job.id) == "backfill"))
        return rows


@contextlib.asynccontextmanager
async def open_cluster(folder: Path) -> AsyncIterator[DemoCluster]:
    """Run both ends in this process, over a loopback port that the kernel picks."""
    key = secrets.token_hex(16)
    settings = parse_settings(CONFIG, f"CLIENTCFG[RM:{NAME}] CSKEY={key}", folder / "maui.cfg")
    listener = Listener("127.0.0.1", 0)
    context = Context(settings, folder, listener)
    machine = MachineAdapter(ManagerSettings(NAME, "LOCAL", procs=PROCS), context)
    log = Log().install()
    log.send_to(Path(settings.log.file))  # At once, so that not even its first line is shown.
    with open_core(settings, {}, log) as core:
        daemon = Daemon(
            core,
            {},
            lambda: settings,
            open_adapter=lambda manager, _: open_adapter(manager, context),
        )
        async with trio.open_nursery() as nursery:
            await nursery.start(listener.run)
            await nursery.start(daemon.run)
            while not listener.port:
                await trio.sleep(0.01)
            await nursery.start(serve_inbound, machine, listener.host, listener.port, NAME, key)
            for sample in SAMPLES:
                machine.submit(_submission(sample, folder))
            cluster = DemoCluster(daemon, machine)
            try:
                yield cluster
            finally:
                await machine.execute([Cancel(job) for job in machine.tracker.jobs])
                while not cluster.finished:
                    await trio.sleep(0.01)
                nursery.cancel_scope.cancel()


def _submission(sample: Sample, folder: Path) -> Submit:
    path = (b"PATH", os.environb.get(b"PATH", b"") + b":/bin:/usr/bin")
    program = Program((b"sleep", str(sample.seconds).encode()), bytes(folder), (path,))
    return Submit(
        program,
        name=sample.name,
        procs=sample.procs,
        wclimit=sample.wclimit,
        depends=sample.depends,
    )
