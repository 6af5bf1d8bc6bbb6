"""What the managers' loops and the client commands share."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog
import trio

from wikibridge.config import Settings
from wikibridge.config.parameters.server import LogSettings
from wikibridge.daemon.clock import Clock
from wikibridge.daemon.history import query_history
from wikibridge.daemon.store import Store
from wikibridge.errors import StoreError
from wikibridge.logs import Log
from wikibridge.scheduler import Changes, Notice, PluginCalls, Scheduler

JOB_END_LEVEL = 2
"""The LOGLEVEL from which the end of each job is logged."""
HISTORY_READERS = 4
"""Anyone may ask for the history, and must not use up our threads or PostgreSQL's connections."""
_CHANGES_AT_A_TIME = 1000


@dataclass
class Core:
    settings: Settings
    scheduler: Scheduler
    store: Store
    log: Log
    clock: Clock
    plugin_calls: PluginCalls
    listeners: list[Callable[[Changes, list[Notice]], None]] = field(default_factory=list)
    """Each is told what `save` is about to store and log. It must be quick, and never raise."""

    def __post_init__(self) -> None:
        self._readers = trio.CapacityLimiter(HISTORY_READERS)

    @property
    def watching(self) -> bool:
        return self.settings.server.mode == "TEST"

    def time(self) -> float:
        """Return epoch seconds, after telling the scheduler of any step of the clock.

        The daemon measures its own intervals on trio's clock, which never steps.
        """
        moment, step = self.clock.read()
        if step:
            structlog.get_logger().warning("the clock has stepped", seconds=step)
            self.scheduler.step_clock(step, self.clock.reading)
        return moment

    def now(self) -> int:
        return int(self.time())

    async def catch_up(self) -> None:
        """Let the scheduler finish what it has begun gradually, while other tasks run too."""
        while self.scheduler.is_busy:
            self.scheduler.work()
            if self.scheduler.is_busy:
                self.save_if_many()
                await trio.lowlevel.cancel_shielded_checkpoint()

    def save(self, *, to_disk: bool = False) -> None:
        """Store and log what the scheduler has to tell. Raises StoreError.

        PostgreSQL is not waited for: whatever depends on the changes being stored uses `commit`.
        """
        changes, notices = self.scheduler.take_changes(), self.scheduler.take_notices()
        for listener in self.listeners:
            listener(changes, notices)
        ended = changes.finished if self.log.level >= JOB_END_LEVEL else []
        if notices or ended:
            logger = structlog.get_logger().bind()
            for notice in notices:
                getattr(logger, notice.level)(notice.event, **notice.details)
            for job in ended:
                logger.info("job ended", manager=job.manager, job=job.id, state=job.state)
        problem = self.store.problem
        try:
            self.store.write(changes, to_disk=to_disk)
        except StoreError as error:
            if str(error) != problem:
                structlog.get_logger().error("state not saved", problem=str(error))
            raise
        if problem and not self.store.problem:
            structlog.get_logger().info("state saved again")

    async def commit(self, *, to_disk: bool = False) -> None:
        """Save, and return once that is stored. Other tasks may run. Raises StoreError."""
        self.save(to_disk=to_disk)
        await self.store.committed()

    def try_save(self) -> None:
        with contextlib.suppress(StoreError):
            self.save()

    def save_if_many(self) -> None:
        """For work that goes on. Each transaction has its price, and a large one holds all up."""
        if self.scheduler.unsaved >= _CHANGES_AT_A_TIME:
            self.try_save()

    async def query_history(self, sql: str, *values: object) -> list[Any]:
        """Return the rows of a query on all the jobs that have ended. Raises StoreError."""
        with contextlib.suppress(StoreError):
            await self.commit()
        return await trio.to_thread.run_sync(
            query_history,
            self.store.path,
            sql,
            *values,
            abandon_on_cancel=True,
            limiter=self._readers,
        )


def direct_log(log: Log, settings: LogSettings) -> None:
    log.level = settings.level
    path = Path(settings.file) if settings.file else None
    if path:
        structlog.get_logger().info("logging to a file", path=settings.file)
    log.send_to(path, settings.max_size, settings.roll_depth)
