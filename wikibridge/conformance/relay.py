"""Passes bytes unchanged between a client and a server, and tells which frames went by."""

import contextlib
import itertools
import time
from collections.abc import Callable

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.conformance.tap import Tap, call
from wikibridge.conformance.wire import Passage
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.frames import FrameDecoder, encode_frame

CONNECT_SECONDS = 9
MAX_UNFRAMED = 1 << 16
"""How much is told of a stream from where it stops making sense."""


class _Splitter:
    """Cuts one direction of a connection into frames, and keeps whatever is left."""

    def __init__(self, tell: Callable[[bytes], None]) -> None:
        self._tell = tell
        self._decoder: FrameDecoder | None = FrameDecoder()
        self._rest = b""

    def feed(self, data: bytes) -> None:
        self._rest += data[: MAX_UNFRAMED - len(self._rest)]
        if self._decoder is None:
            return
        self._decoder.feed(data)
        try:
            while (body := self._decoder.next_frame()) is not None:
                self._rest = data[len(data) - self._decoder.pending :][:MAX_UNFRAMED]
                self._tell(encode_frame(body))
        except RemoteProtocolError:
            self._decoder = None

    def finish(self) -> None:
        if self._rest:
            self._tell(self._rest)


class Relay:
    def __init__(
        self, host: str, port: int, tell: Callable[[Passage], None], complain: Callable[[str], None]
    ) -> None:
        """`tell` gets each frame as it is, checksum and all."""
        self._server = host, port
        self._tell, self._complain = tell, complain
        self._numbers = itertools.count(1)

    async def serve(self, acceptor: Acceptor) -> None:
        async def attend(connection: Connection) -> None:
            acceptor.trust(connection)
            try:
                await self._join(Tap(connection.stream), next(self._numbers))
            except ManagerError as error:
                self._complain(str(error))

        await acceptor.serve(attend)

    async def _join(self, client: Tap, number: int) -> None:
        async with call(*self._server, CONNECT_SECONDS) as server, trio.open_nursery() as nursery:
            nursery.start_soon(self._pump, client, server, number, "client")
            await self._pump(server, client, number, "server")

    async def _pump(self, source: Tap, sink: Tap, number: int, sender: str) -> None:
        """Read to the end even if the sink has gone: Slurm's sched/wiki cannot bear less."""

        def tell(frame: bytes) -> None:
            self._tell(Passage(frame.decode("latin-1"), round(time.time(), 3), number, sender))

        splitter = _Splitter(tell)
        try:
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    splitter.feed(bytes(data))
                    with contextlib.suppress(trio.BrokenResourceError):
                        await sink.send_all(data)
            await sink.send_eof()
        finally:
            splitter.finish()
