"""How the page shares the daemon's one thread with scheduling."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import structlog
import trio

from wikibridge.errors import WikibridgeError
from wikibridge.scheduler import Steps

T = TypeVar("T")

SLICE = 0.003
"""Seconds of work after which the page rests at its next chance."""
REST = 2
"""Seconds of rest for each of work: all requests together get a third of the time at most."""
FRESH = 2
THRIFT = 20
"""A snapshot serves for FRESH seconds, or for THRIFT times what it cost if that is longer."""
PATIENCE = 3
"""Seconds for which a request waits for a new snapshot before it takes the old one."""
KEEP = 300
"""Seconds after which a snapshot that nobody asks for is dropped."""
_BUSY_WAIT = 0.02


class UnavailableError(WikibridgeError):
    pass


class Pacer:
    """A question to a scheduler that `is_busy` would make it finish a long change in one step."""

    def __init__(self, is_busy: Callable[[], bool] = bool) -> None:
        self._is_busy, self._turn = is_busy, trio.Lock()
        self._resume_at = 0.0

    @contextlib.asynccontextmanager
    async def turn(self, clock: Callable[[], float]) -> AsyncIterator[None]:
        """One at a time, with a rest after each for what it took by this clock."""
        async with self._turn:
            await trio.sleep_until(self._resume_at)
            began = clock()
            try:
                yield
            finally:
                self._resume_at = trio.current_time() + REST * (clock() - began)

    async def run(self, steps: Steps[T], *, asks: bool = True) -> tuple[T, float]:
        """Return the result and its processor time. `asks` is whether it uses the scheduler."""
        cost = 0.0
        while True:
            async with self.turn(time.thread_time):
                if not (asks and self._is_busy()):
                    began = time.thread_time()
                    try:
                        while time.thread_time() - began < SLICE:
                            next(steps)
                    except StopIteration as done:
                        return done.value, cost + time.thread_time() - began
                    cost += time.thread_time() - began
                    continue
            await trio.sleep(_BUSY_WAIT)


class Snapshot(Generic[T]):
    """A view that is worked out only when asked for, and once for all who ask."""

    def __init__(self, name: str, take: Callable[[], Steps[T]], pacer: Pacer) -> None:
        self._name, self._take, self._pacer = name, take, pacer
        self._value: T | None = None
        self._problem = ""
        self._fresh_until = float("-inf")
        self._wanted, self._taken = trio.Event(), trio.Event()

    async def get(self) -> T:
        """Raises UnavailableError."""
        if trio.current_time() >= self._fresh_until:
            self._wanted.set()
            with trio.move_on_after(PATIENCE):
                await self._taken.wait()
        if self._value is None:
            raise UnavailableError(self._problem or f"the {self._name} is still being read")
        return self._value

    async def run(self) -> None:
        while True:
            with trio.move_on_after(KEEP):
                await self._wanted.wait()
            if not self._wanted.is_set():
                self._value = None
                continue
            cost = await self._renew()
            self._fresh_until = trio.current_time() + min(max(FRESH, THRIFT * cost), KEEP)
            self._taken.set()
            self._wanted, self._taken = trio.Event(), trio.Event()

    async def _renew(self) -> float:
        try:
            self._value, cost = await self._pacer.run(self._take())
        except Exception:
            if not self._problem:
                structlog.get_logger().exception("status view failed", view=self._name)
            self._value, self._problem = None, f"the {self._name} cannot be read: see the log"
            return 0
        self._problem = ""
        return cost
