"""Runs a site's NOTIFICATIONPROGRAM and FEEDBACKPROGRAM: no shell, few at once, none for ever."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import structlog
import trio

from wikibridge.daemon.core import Core
from wikibridge.daemon.outputs import events
from wikibridge.daemon.outputs.job_formats import feedback_arguments, has_left
from wikibridge.errors import StoreError
from wikibridge.scheduler import Changes, Notice
from wikibridge.text import printable

if TYPE_CHECKING:
    from wikibridge.daemon.service import Daemon

AT_ONCE = 4
MOST_WAITING = 10_000
TIME_LIMIT = 60
LONGEST_ARGUMENT = 4000
LAST_CALLS_WITHIN = 2
HEALTH_INTERVAL = 1
DIALS_IN_WITHIN = 15
"""Seconds that an inbound manager has to find a daemon that has just started or taken over."""


class Calls:
    """One program's queue. Each has its own, so that a flood of ends delays no alarm."""

    def __init__(self, setting: str, ready: Callable[[], Awaitable[None]]) -> None:
        """`ready` is awaited before each call."""
        self._ready = ready
        self._logger = structlog.get_logger().bind(setting=setting)
        self._add, self._waiting = trio.open_memory_channel[list[str]](MOST_WAITING)
        self._dropped, self._problem = 0, ""

    def add(self, program: str, arguments: Sequence[str]) -> None:
        argv = [program, *(printable(each)[:LONGEST_ARGUMENT] for each in arguments)]
        try:
            self._add.send_nowait(argv)
        except trio.WouldBlock:
            self._dropped += 1
        except trio.ClosedResourceError:
            pass

    def close(self) -> None:
        """Have `work` return once the queue is empty."""
        self._add.close()

    async def work(self) -> None:
        async for argv in self._waiting:
            await self._ready()
            problem = await _run(argv)
            if problem and problem != self._problem:
                self._logger.warning("program failed", program=argv[0], problem=problem)
            if self._dropped:
                self._logger.warning("program could not keep up", calls_dropped=self._dropped)
            self._dropped, self._problem = 0, problem


async def _run(argv: list[str]) -> str:
    """Return what went wrong. Its output is not read, so its children may outlive it."""
    nowhere = subprocess.DEVNULL
    try:
        with trio.move_on_after(TIME_LIMIT):
            done = await trio.run_process(
                argv,
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere,
                check=False,
                start_new_session=True,
                deliver_cancel=_kill_group,
            )
            return f"it exited with status {done.returncode}" if done.returncode else ""
    except (OSError, ValueError) as error:
        return f"it cannot be run: {error}"
    return f"it was killed after {TIME_LIMIT} s"


async def _kill_group(process: trio.Process) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


class _Announcer:
    """Reads the settings at each event, since a reload may name other programs."""

    def __init__(self, core: Core) -> None:
        self.notifications = Calls("NOTIFICATIONPROGRAM", trio.lowlevel.checkpoint)
        self.feedback = Calls("FEEDBACKPROGRAM", self._stored)
        self._core, self._reservations = core, core.scheduler.questions.made_reservations()

    async def _stored(self) -> None:
        """An end that is not stored is noticed again by the next daemon, and would count twice."""
        while True:
            with contextlib.suppress(StoreError):
                return await self._core.commit()
            await trio.sleep(1)

    def notify(self, message: str) -> None:
        if program := self._core.settings.server.notification_program:
            self.notifications.add(program, [message])

    def hear(self, changes: Changes, notices: list[Notice]) -> None:
        settings = self._core.settings
        for message in events.job_events(notices, settings.jobs.defer_time):
            self.notify(message)
        if changes.records:
            before = self._reservations
            after = self._reservations = self._core.scheduler.questions.made_reservations()
            if before.keys() != after.keys():
                for message in events.reservation_events(before, after, self._core.now()):
                    self.notify(message)
        if program := settings.server.feedback_program:
            corrected = {(job.manager, job.id, job.end) for job in changes.retracted}
            for job in filter(has_left, changes.finished):
                if (job.manager, job.id, job.end) not in corrected:
                    seen = changes.last_seen.get((job.manager, job.id))
                    self.feedback.add(program, feedback_arguments(job, seen))


async def run_programs(daemon: "Daemon", task_status: trio.TaskStatus[None]) -> None:
    if daemon.core.watching:
        task_status.started()
        return
    announcer = _Announcer(daemon.core)
    queues = (announcer.notifications, announcer.feedback)
    workers = trio.CancelScope(shield=True)

    async def work() -> None:
        with workers:
            async with trio.open_nursery() as nursery:
                for queue in queues * AT_ONCE:
                    nursery.start_soon(queue.work)

    daemon.core.listeners.append(announcer.hear)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        task_status.started()
        try:
            await _watch_managers(daemon, announcer)
        finally:
            workers.deadline = trio.current_time() + LAST_CALLS_WITHIN
            for queue in queues:
                queue.close()


async def _watch_managers(daemon: "Daemon", announcer: _Announcer) -> None:
    """Tell of each outage once."""
    told: set[str] = set()
    due: dict[str, float] = {}
    while True:
        await trio.sleep(HEALTH_INTERVAL)
        if daemon.settings.server.notification_program:
            down = {each.name: each for each in daemon.health().managers if each.state == "down"}
            inbound = {each.name for each in daemon.settings.managers if each.direction == "IN"}
            now = trio.current_time()
            due = {
                name: due.get(name, now + DIALS_IN_WITHIN)
                for name in down.keys() & inbound
                if not down[name].last_report
            }
            failed = {name for name in down if due.get(name, now) <= now}
            for name in failed - told:
                announcer.notify(events.manager_failure(down[name]))
            told = failed
