"""Connections whose bytes can be shown, and that hang up without harming the peer."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import AsyncIterator
from itertools import pairwise

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.protocol.frames import HEADER_SIZE
from wikibridge.protocol.limits import MAX_FRAME

_KEPT = 1024
_PAUSE = 0.03
_DRAIN = f"""\
import os, signal
signal.alarm(3600)
os.set_blocking(0, True)
left = {MAX_FRAME}
while left > 0 and (data := os.read(0, 65536)):
    left -= len(data)
"""


class Tap(trio.abc.Stream):
    """Keeps the first and the last bytes that a stream receives."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.stream = stream
        self.count = 0
        self.ended = False
        self.owed = False
        """The peer may be about to write a reply."""
        self.in_pieces = False
        """Cut what is sent in its header, after that and in its body, and pause at each cut."""
        self.cut_at = 0
        """Or cut it once, after this many bytes."""
        self.held_back = b""
        """Goes before what is sent next, in the same write."""
        self._start = self._end = b""

    @property
    def received(self) -> bytes:
        return self._start + self._end

    def forget(self) -> None:
        self.count, self._start, self._end = 0, b"", b""

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            data = bytes(await self.stream.receive_some(max_bytes))
        except trio.BrokenResourceError:
            self.ended = True
            raise
        room = _KEPT - len(self._start)
        self._start += data[:room]
        self._end = (self._end + data[room:])[-_KEPT:]
        self.count += len(data)
        self.ended = not data
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self.owed = True
        data, self.held_back = self.held_back + data, b""
        cuts = [self.cut_at] if self.cut_at else []
        if self.in_pieces:
            # The last cut splits a character, if the request ends with one that is not ASCII.
            cuts = [4, HEADER_SIZE, len(data) - 6, len(data) - 1]
        for begin, end in pairwise((0, *cuts, len(data))):
            if begin:
                await trio.sleep(_PAUSE)
            await self.stream.send_all(data[begin:end])

    async def send_eof(self) -> None:
        if isinstance(self.stream, trio.SocketStream):
            with contextlib.suppress(trio.BrokenResourceError):
                await self.stream.send_eof()

    async def ends_within(self, seconds: float, unless: bytes | None = None) -> bool:
        """Read on, and return whether the peer hangs up. It stops early if `unless` comes."""
        with trio.move_on_after(seconds), contextlib.suppress(trio.BrokenResourceError):
            while await self.receive_some() and not (unless and unless in self.received):
                pass
        return self.ended

    def reset_on_close(self) -> None:
        """Have the peer see an error when this end closes, as it does when a scheduler dies."""
        stream = getattr(self.stream, "transport_stream", self.stream)
        if isinstance(stream, trio.SocketStream):
            with contextlib.suppress(OSError):
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def wait_send_all_might_not_block(self) -> None:
        await self.stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self.stream.aclose()


@contextlib.asynccontextmanager
async def call(host: str, port: int, timeout: float) -> AsyncIterator[Tap]:
    """Connect to a server. Raises ManagerError."""
    try:
        with trio.fail_after(timeout):
            stream = await trio.open_tcp_stream(host, port)
    except trio.TooSlowError:
        raise ManagerError(f"cannot connect to {host}:{port} within {timeout:g} s") from None
    except (OSError, UnicodeError) as error:
        cause = error.__cause__ or error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        code = getattr(cause, "errno", None) or 0
        problem = os.strerror(code) if code > 0 else cause
        raise ManagerError(f"cannot connect to {host}:{port}: {problem}") from None
    tap = Tap(stream)
    with stream.socket:
        try:
            yield tap
        finally:
            if tap.owed and not tap.ended:
                _leave_draining(stream)


def _leave_draining(stream: trio.SocketStream) -> None:
    """Have a process that outlives this one read a late reply.

    Slurm's sched/wiki spins for good if its client is gone when it writes, and a command must
    end on time. The process ends when the peer closes, or after an hour.
    """
    quiet = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_WRONLY, 0) for number in (1, 2)]
    with contextlib.suppress(OSError):
        stream.socket.shutdown(socket.SHUT_WR)
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-ISc", _DRAIN],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, stream.socket.fileno(), 0), *quiet],
            setsid=True,
        )
