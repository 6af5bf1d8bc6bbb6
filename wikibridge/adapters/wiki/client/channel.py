"""The daemon's end of an inbound connection: pipelined requests, and pushes in between."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.net.link import Link

_LOOK_AGAIN = 0.1
_SHORTEST_PAUSE, _LONGEST_PAUSE, _FEW_REPLIES = 0.001, 0.005, 8


class _Batch:
    def __init__(self, size: int, on_reply: Callable[[int, bytes], Awaitable[None]] | None) -> None:
        self.size = size
        self.on_reply = on_reply
        self.replies: list[bytes | None] = []
        self.over = trio.Event()
        self.began = trio.current_time()

    def time_to_spare(self) -> float:
        """Half of what the remaining replies should take, at the pace of those that have come."""
        if not self.replies or (left := self.size - len(self.replies)) <= _FEW_REPLIES:
            return 0
        return (trio.current_time() - self.began) / len(self.replies) * left / 2


class Channel:
    """Replies carry no tag, so after one that is missing or unasked for, it closes."""

    def __init__(self, link: Link, name: str, peer: str) -> None:
        self.name = name
        self.peer = peer
        self.closed = ""
        """Why it has ended; empty while it is open."""
        self._link = link
        self._batches: deque[_Batch] = deque()
        self._turn = trio.StrictFIFOLock()
        self._scopes: set[trio.CancelScope] = set()
        self._last_reply = float("-inf")
        self._is_reading = False

    async def serve(self, on_push: Callable[[bytes], Awaitable[None] | None]) -> str:
        """Read until the connection ends, and return the cause."""
        with trio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                while not self.closed:
                    for payload in await self._link.receive():
                        if self.closed:
                            break
                        take = on_push if payload.startswith(b"CMD=") else self._take_reply
                        if (reading := take(payload)) is not None:
                            await self._read(reading)
                    await self._let_replies_gather()
            except ManagerError as error:
                self.close(str(error))
            finally:
                self.close("the connection was closed")
        return self.closed

    async def ask(
        self,
        payloads: Sequence[bytes],
        timeout: float,
        on_reply: Callable[[int, bytes], Awaitable[None]] | None = None,
    ) -> list[bytes | None]:
        """Send requests in one write. Those that get no answer have None for it.

        It gives up when no reply has come for `timeout` seconds. `on_reply` is called in wire
        order with the pushes. Raises ManagerError if nothing was sent.
        """
        if not payloads:
            return []
        batch = _Batch(len(payloads), on_reply)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch, batch, timeout)
            sent = await self._send(batch, payloads)
        if not sent:
            raise ManagerError(self.closed)
        return batch.replies + [None] * (batch.size - len(batch.replies))

    async def tell(self, payloads: Sequence[bytes]) -> None:
        """Send messages that get no reply. Cancel it only together with `serve`."""
        try:
            if not self.closed:
                await self._link.send(payloads)
        except ManagerError as error:
            self.close(str(error))

    def close(self, why: str) -> None:
        if not self.closed:
            self.closed = why
            for scope in self._scopes:
                scope.cancel()
            while self._batches:
                self._batches.popleft().over.set()

    async def _send(self, batch: _Batch, payloads: Sequence[bytes]) -> bool:
        async with self._turn:
            if self.closed:
                batch.over.set()
                return False
            self._batches.append(batch)
            problem = "a request was cut short"
            with trio.CancelScope() as scope:
                self._scopes.add(scope)
                try:
                    await self._link.send(payloads)
                    problem = ""
                except ManagerError as error:
                    problem = str(error)
                finally:
                    self._scopes.remove(scope)
                    if problem:
                        self.close(problem)
            return True

    async def _watch(self, batch: _Batch, timeout: float) -> None:
        while not batch.over.is_set():
            deadline = max(batch.began, self._last_reply) + timeout
            if self._is_reading:
                deadline = max(deadline, trio.current_time() + _LOOK_AGAIN)
            if trio.current_time() >= deadline:
                self.close(f"no answer within {timeout:g} s")
                return
            with trio.move_on_at(deadline):
                await batch.over.wait()

    async def _let_replies_gather(self) -> None:
        """To be woken for a reply costs far more than to take it."""
        if self._batches and (spare := self._batches[0].time_to_spare()) > _SHORTEST_PAUSE:
            await self._read(trio.sleep(min(spare, _LONGEST_PAUSE)))

    async def _read(self, reading: Awaitable[None]) -> None:
        """A reply that has come may be waiting behind this, so no time is up meanwhile."""
        self._is_reading = True
        try:
            await reading
        finally:
            self._is_reading = False

    async def _take_reply(self, payload: bytes) -> None:
        if not self._batches:
            self.close("it sent a reply to no request")
            return
        batch = self._batches[0]
        if batch.on_reply:
            await batch.on_reply(len(batch.replies), payload)
        if not self.closed:
            batch.replies.append(payload)
            if len(batch.replies) == batch.size:
                self._batches.popleft().over.set()
        self._last_reply = trio.current_time()
