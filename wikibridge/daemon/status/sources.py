"""Everything that the page and the metrics read from the daemon."""

from collections import deque
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

import structlog
import trio
from msgspec import Struct

from wikibridge.control.views import Usage
from wikibridge.daemon.health import ManagerHealth
from wikibridge.daemon.service import Daemon
from wikibridge.daemon.status.pacing import Pacer, Snapshot
from wikibridge.daemon.status.tables import read_nodes, read_queue, read_shares
from wikibridge.daemon.status.timeline import read_timeline
from wikibridge.scheduler import Scheduler, Steps

T = TypeVar("T")
_SAMPLE_EVERY = 60
_SAMPLES = 360


class Overview(Struct):
    time: int
    name: str
    version: str
    since: int
    well: bool
    paused: bool
    usage: Usage
    running: int
    waiting: int
    history: list[tuple[int, float]]
    """The share of processors in use, once a minute."""
    managers: list[ManagerHealth]
    dropped_log_lines: int


class Sources:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon, self.pacer = daemon, Pacer(lambda: daemon.scheduler.is_busy)
        self.lookups = Pacer()
        """For the history of jobs, which another thread reads."""
        self._version = version("wikibridge")
        self._history: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._snapshots: list[Snapshot[Any]] = []
        self.overview = self._snapshot("overview", self._read_overview)
        self.queue = self._snapshot("queue", read_queue)
        self.nodes = self._snapshot("node list", read_nodes)
        self.shares = self._snapshot("fairshare table", read_shares)
        self.timeline = self._snapshot("timeline", read_timeline)

    def _snapshot(self, name: str, read: Callable[[Scheduler, int], Steps[T]]) -> Snapshot[T]:
        daemon = self.daemon
        snapshot = Snapshot(name, lambda: read(daemon.scheduler, daemon.core.now()), self.pacer)
        self._snapshots.append(snapshot)
        return snapshot

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for snapshot in self._snapshots:
                nursery.start_soon(snapshot.run)
            try:
                await self._sample()
            except Exception:
                structlog.get_logger().exception("status view failed", view="history")

    async def _sample(self) -> None:
        while True:
            await trio.sleep(_SAMPLE_EVERY)
            await self.daemon.core.catch_up()
            used = self.daemon.scheduler.questions.usage()
            share = round(used.active_procs / max(used.procs, 1), 3)
            self._history.append((self.daemon.core.now(), share))

    def _read_overview(self, scheduler: Scheduler, now: int) -> Steps[Overview]:
        yield
        health, used = self.daemon.health(), scheduler.questions.usage()
        used.warnings += health.warnings
        # The cause may quote the settings, so only the log and `diagnose` give it.
        if health.reload_problem:
            used.warnings.append("the last reload was refused: `diagnose` says why")
        running, waiting = scheduler.questions.job_counts()
        return Overview(
            time=now,
            name=scheduler.settings.server.name,
            version=self._version,
            since=health.since,
            well=health.well,
            paused=health.paused,
            usage=used,
            running=running,
            waiting=waiting,
            history=list(self._history),
            managers=health.managers,
            dropped_log_lines=health.dropped_log_lines,
        )
