"""Frames over a byte stream, in batches: one system call carries many."""

import contextlib
import socket
from collections.abc import Iterable

import trio

from wikibridge.errors import ManagerError
from wikibridge.protocol.errors import ProtocolError
from wikibridge.protocol.frames import FrameDecoder, encode_frame
from wikibridge.protocol.limits import MAX_FRAME, MAX_HANDSHAKE_FRAME

READ_SIZE = 1 << 16
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError)


class Link:
    """Any failure is a ManagerError, after which the link is of no use."""

    def __init__(self, stream: trio.abc.Stream, limit: int = MAX_HANDSHAKE_FRAME) -> None:
        self._stream = stream
        self._transport = stream.transport_stream if isinstance(stream, trio.SSLStream) else stream
        self._decoder = FrameDecoder(limit)
        self._writing = trio.StrictFIFOLock()

    def trust(self) -> None:
        """Lift the limit on frames, now that the peer has proved itself."""
        self._decoder.limit = MAX_FRAME

    async def receive_one(self) -> bytes:
        try:
            while (payload := self._decoder.next_frame()) is None:
                self._acknowledge()
                data = await self._stream.receive_some(READ_SIZE)
                if not data:
                    cut = " in the middle of a frame" if self._decoder.pending else ""
                    raise ManagerError(f"the peer closed the connection{cut}")
                self._decoder.feed(data)
        except ProtocolError as error:
            raise ManagerError(str(error)) from None
        except _BROKEN as error:
            raise _broken(error) from None
        return payload

    async def receive(self) -> list[bytes]:
        """Wait for a frame, and return it with all the others that have arrived."""
        payloads = [await self.receive_one()]
        # The frames before a bad one count; the next call meets it again.
        with contextlib.suppress(ProtocolError):
            payloads.extend(iter(self._decoder.next_frame, None))
        return payloads

    async def send(self, payloads: Iterable[bytes]) -> None:
        """Any task may call it. Cancelling it may leave half a frame on the wire."""
        try:
            data = b"".join(map(encode_frame, payloads))
            async with self._writing:
                await self._stream.send_all(data)
        except ProtocolError as error:
            raise ManagerError(str(error)) from None
        except _BROKEN as error:
            raise _broken(error) from None

    def _acknowledge(self) -> None:
        """A peer without TCP_NODELAY holds its next frame back for our ACK, up to 40 ms."""
        if isinstance(self._transport, trio.SocketStream) and hasattr(socket, "TCP_QUICKACK"):
            with contextlib.suppress(OSError):
                self._transport.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def keep_alive(stream: trio.SocketStream) -> None:
    """Have the kernel notice, in about a minute, a peer whose host has vanished."""
    with contextlib.suppress(OSError):
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _broken(error: Exception) -> ManagerError:
    return ManagerError(f"the connection broke: {error.__cause__ or error}")
