"""What a pool and its workers say to each other once the channel's proofs have passed.

Each frame is `CMD=PILOT ARG=<JSON>`. The worker begins each connection with `Ready`, answers each
`Ping` with `SC=0`, and pushes an `Ended` for each run. Orders get no answer: the next `Ready` shows
which were lost. What a worker cannot say to the pool, it prints in its block's log.
"""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import msgspec
import trio
from msgspec import Meta, Struct

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Ended, Launch, Order, Signal
from wikibridge.adapters.wiki.client.channel import Channel

PING_INTERVAL = 15
WORKER_SILENCE = 60
POOL_SILENCE = 90
"""Seconds without a word after which each end drops a connection. The worker then dials again."""
LEAVING_GRACE = 2
"""Seconds between SIGTERM and SIGKILL for the jobs of a worker that is leaving."""

ACKNOWLEDGED = b"SC=0"
_HEAD = b"CMD=PILOT ARG="
_CONFIRMED_AT_ONCE = 100
LOG_MARK = "wikibridge-pilot"

Run: TypeAlias = tuple[str, int]
"""A job and its attempt."""


class Ticket(Struct, frozen=True):
    """All that a block's workers need, in a file that only its owner can read."""

    block: str
    key: str
    host: str
    port: int
    certificate: str
    """The daemon's own, in PEM; empty without TLS."""
    seconds: int
    """How long a worker may live."""
    patience: int
    """How long it keeps its jobs without hearing from the daemon."""

    def __repr__(self) -> str:
        return f"<ticket of {self.block}>"


class Ready(Struct, frozen=True, tag=True):
    host: str
    age: Annotated[float, Meta(ge=0, le=1e9)] = 0
    gpus: tuple[str, ...] = ()
    running: list[Run] = []
    results: list[Ended] = []
    """Those that it has not been told are stored."""


class Stored(Struct, frozen=True, tag=True):
    """The worker may forget how these runs ended."""

    runs: list[Run]


class Unreported(Struct, frozen=True, tag=True):
    worker: str
    end_time: int
    ended: Ended


class Left(Struct, frozen=True, tag=True):
    """The worker and all its jobs are gone."""

    worker: str


class Ping(Struct, frozen=True, tag=True):
    pass


ToWorker: TypeAlias = Launch | Signal | Stored | Ping
FromWorker: TypeAlias = Ready | Ended
LogLine: TypeAlias = Unreported | Left


def log_line(line: LogLine) -> str:
    return f"{LOG_MARK} {msgspec.json.encode(line).decode()}"


def read_log(text: str) -> list[LogLine]:
    """Return what `log_line` wrote, without whatever else was printed or cut short."""
    lines = []
    for line in text.split("\n"):
        with contextlib.suppress(ManagerError):
            lines.append(decode(line.partition(f"{LOG_MARK} ")[2].encode(), LogLine))
    return lines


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

    def __init__(self, channel: Channel, patience: float) -> None:
        self._channel = channel
        self._ping_interval = min(PING_INTERVAL, patience / 4)
        self._stored: list[Run] = []
        self._orders: list[ToWorker] = []
        self._due = trio.lowlevel.ParkingLot()

    def send(self, order: Order | Stored) -> None:
        self._orders.append(order)
        self._due.unpark()

    def confirm(self, run: Run) -> None:
        """Say that a result is stored, with many others or at the next ping."""
        self._stored.append(run)
        if len(self._stored) >= _CONFIRMED_AT_ONCE:
            self._send_stored()

    async def serve(self, hear: Callable[[FromWorker], None]) -> str:
        """Return why the connection ended. `hear` may end it by raising ManagerError."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._deliver)
            nursery.start_soon(self._ping)
            cause = await self._channel.serve(lambda payload: hear(decode(payload, FromWorker)))
            nursery.cancel_scope.cancel()
        return cause

    def _send_stored(self) -> None:
        if self._stored:
            self.send(Stored(self._stored))
            self._stored = []

    async def _deliver(self) -> None:
        while True:
            if not self._orders:
                await self._due.park()
            orders, self._orders = self._orders, []
            await self._channel.tell([encode(order) for order in orders])

    async def _ping(self) -> None:
        with contextlib.suppress(ManagerError):
            while True:
                await trio.sleep(self._ping_interval)
                self._send_stored()
                await self._channel.ask([encode(Ping())], POOL_SILENCE)
