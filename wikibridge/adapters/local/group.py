"""Suspends, resumes and stops the process group of one run, and waits until it is empty."""

import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from wikibridge.adapters.local.records import Record, is_alive

WATCH_INTERVAL = 0.05
_TERM_DELAY = 0.1
"""Seconds from a start for which SIGTERM is held back: a shell that is forking may swallow it."""


class Group:
    """It remembers orders, which may arrive before its processes exist."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._record = Record()
        self._suspended = False
        self._stopping = trio.Event()
        self._until_kill = trio.CancelScope()

    def suspend(self, suspended: bool) -> None:
        self._suspended = suspended
        self._record.signal(signal.SIGSTOP if suspended else signal.SIGCONT)

    def stop(self, grace: float) -> None:
        self._stopping.set()
        self._kill_after(_TERM_DELAY + grace)

    async def wait_until_gone(
        self, record: Record, wait_for_command: Callable[[], Awaitable[None]], grace: float
    ) -> None:
        """Wait for the command, and then give what it left in the background `grace` seconds."""
        self._record = record
        # Whoever suspended it may have died before resuming it.
        self.suspend(self._suspended)
        with self._until_kill:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._terminate_when_told)
                await wait_for_command()
                nursery.cancel_scope.cancel()
            self._kill_after(grace)
            await self._wait_for_rest()
            return
        record.signal(signal.SIGKILL)
        await wait_for_command()

    async def _terminate_when_told(self) -> None:
        await trio.sleep_until(self._began + _TERM_DELAY)
        await self._stopping.wait()
        self._record.signal(signal.SIGTERM)
        self._record.signal(signal.SIGCONT)

    def _kill_after(self, grace: float) -> None:
        self._until_kill.deadline = min(self._until_kill.deadline, trio.current_time() + grace)

    async def _wait_for_rest(self) -> None:
        while self._record.signal(0):
            is_member = partial(_is_live_member, self._record.groups())
            member = next(filter(is_member, os.listdir("/proc")), None)
            if member is None:
                return
            pause = 0.002
            while is_member(member):
                await trio.sleep(pause)
                pause = min(2 * pause, WATCH_INTERVAL)


def _is_live_member(groups: list[int], name: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.getpgid(int(name)) in groups and is_alive(int(name))
    return False
