"""What a pool and its workers say to each other once the channel's proofs have passed.

Each frame is `CMD=PILOT ARG=<JSON>`. The worker begins with `Ready`, acknowledges every order
and ping with `SC=0`, and pushes an `Ended` for each run.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec
import trio
from msgspec import Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Ended, Launch, Order, Signal
from wikibridge.adapters.wiki.client.channel import Channel

PING_INTERVAL = 15
WORKER_PATIENCE = 60
POOL_PATIENCE = 90
"""Longer than the worker's, so that a job is dead before it is run again elsewhere."""
LEAVING_GRACE = 2
"""Seconds between SIGTERM and SIGKILL for the jobs of a worker that is leaving."""

ACKNOWLEDGED = b"SC=0"
_HEAD = b"CMD=PILOT ARG="


class Ticket(Struct, frozen=True):
    """All that a block's workers need, in a file that only its owner can read."""

    block: str
    key: str
    host: str
    port: int
    certificate: str
    """The daemon's own, in PEM; empty without TLS."""

    def __repr__(self) -> str:
        return f"<ticket of {self.block}>"


class Ready(Struct, frozen=True, tag=True):
    host: str


class Ping(Struct, frozen=True, tag=True):
    pass


ToWorker: TypeAlias = Launch | Signal | Ping
FromWorker: TypeAlias = Ready | Ended


def encode(message: ToWorker | FromWorker) -> bytes:
    return _HEAD + msgspec.json.encode(message)


def decode(payload: bytes, expected: Any) -> Any:
    """Raises ManagerError."""
    try:
        return msgspec.json.decode(payload.removeprefix(_HEAD), type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ManagerError(
            f"a message is not understood; do the versions differ? {error}"
        ) from None


class WorkerConnection:
    """The pool's end of one worker's connection."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._orders: list[ToWorker] = []
        self._due = trio.Event()

    def send(self, order: Order) -> None:
        self._orders.append(order)
        self._due.set()

    async def serve(self, hear: Callable[[FromWorker], None]) -> str:
        """Return why the connection ended. `hear` may end it by raising ManagerError."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._deliver)
            cause = await self._channel.serve(lambda payload: hear(decode(payload, FromWorker)))
            nursery.cancel_scope.cancel()
        return cause

    async def _deliver(self) -> None:
        while not self._channel.closed:
            with trio.move_on_after(PING_INTERVAL):
                await self._due.wait()
            payloads = [encode(order) for order in self._orders or [Ping()]]
            self._orders, self._due = [], trio.Event()
            try:
                await self._channel.ask(payloads, POOL_PATIENCE)
            except ManagerError:
                return
