"""A resource manager for other people's tests: correct, until it is told to misbehave.

It serves from a thread of its own, so the test may use any framework or event loop, or none.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.conformance.classic import SLURM_MAX_SKEW
from wikibridge.conformance.fake_cluster import FakeCluster
from wikibridge.errors import WikibridgeError
from wikibridge.model import Job, Node
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.link import Link
from wikibridge.protocol.codec import encode
from wikibridge.protocol.envelope import parse_key, seal, unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.frames import encode_frame
from wikibridge.protocol.handshake import ManagerHandshake
from wikibridge.protocol.limits import MAX_FRAME
from wikibridge.protocol.messages import Reply

HOST = "127.0.0.1"
_RETRY_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What to do to a reply. The request is carried out first, unless `reply` is given."""

    reply: str | Callable[[str], str] | None = None
    """The payload, or a function from the request's payload to it."""
    replace: tuple[str, str] | None = None
    """Change the first occurrence of a text in the payload, before it is signed."""
    key: str | None = None
    """Sign with this key."""
    skew: int = 0
    """Seconds to add to the time stamp."""
    unsigned: bool = False
    frame: Callable[[bytes], bytes] | None = None
    """A function from the finished frame to the bytes that are sent."""
    delay: float = 0
    """Seconds before the reply; `math.inf` hangs."""
    hang_up: bool = False
    """Close the connection in place of the reply."""


class FakeManager:
    """`with FakeManager(nodes, jobs) as manager:` listens on loopback, at `manager.port`.

    Nodes and jobs are model values, or records such as `n1:STATE=Idle;CPROC=4;`.
    """

    def __init__(
        self, nodes: Iterable[Node | str] = (), jobs: Iterable[Job | str] = (), key: str = "42"
    ) -> None:
        self.key = key
        self.port = 0
        self.cluster = FakeCluster(nodes, jobs)
        self.requests: list[str] = []
        """Every payload that has arrived."""
        self._script: list[tuple[str, Fault, int | None]] = []
        self._played: Counter[int] = Counter()
        self._running: Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = Future()
        self._thread = threading.Thread(target=trio.run, args=(self._serve,), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._running.result()
        return self

    def __exit__(self, *_: object) -> None:
        token, nursery = self._running.result()
        token.run_sync_soon(nursery.cancel_scope.cancel)
        self._thread.join()

    def script(self, command: str, fault: Fault, times: int | None = None) -> None:
        """Spoil the replies to requests that begin `CMD=<command>`: the next `times`, or all.

        The first entry that matches and has turns left is used.
        """
        self._script.append((command and f"CMD={command}", fault, times))

    def dial(self, port: int, name: str = "fake") -> None:
        """Also be an inbound manager of a port on loopback: push changes, and keep dialling."""
        token, nursery = self._running.result()
        token.run_sync_soon(nursery.start_soon, self._keep_dialling, port, name)

    async def _serve(self) -> None:
        try:
            acceptor = Acceptor.on_port(HOST, 0)
        except Exception as error:
            self._running.set_exception(error)
            return
        self.port = acceptor.port

        async def attend(connection: Connection) -> None:
            acceptor.trust(connection)
            with contextlib.suppress(ManagerError, trio.BrokenResourceError):
                await self._answer_classic(connection.stream)

        async with trio.open_nursery() as nursery:
            self._running.set_result((trio.lowlevel.current_trio_token(), nursery))
            await acceptor.serve(attend)

    async def _answer_classic(self, stream: trio.SocketStream) -> None:
        link, now = Link(stream, MAX_FRAME), int(time.time())
        try:
            request = unseal(
                await link.receive_one(), parse_key(self.key), now, SLURM_MAX_SKEW
            ).payload
        except RemoteProtocolError as error:
            await link.send([encode(Reply(error.code, str(error)))])
            return
        body, fault = await self._answer(request)
        if not fault.unsigned:
            body = seal(body, parse_key(fault.key or self.key), now + fault.skew)
        await stream.send_all(_framed(body, fault))

    async def _keep_dialling(self, port: int, name: str) -> None:
        while True:
            try:
                async with await trio.open_tcp_stream(HOST, port) as stream:
                    await self._answer_inbound(stream, ManagerHandshake(name, self.key))
            except* (OSError, WikibridgeError, trio.BrokenResourceError):
                await trio.sleep(_RETRY_SECONDS)

    async def _answer_inbound(self, stream: trio.SocketStream, handshake: ManagerHandshake) -> None:
        link, writing = Link(stream, MAX_FRAME), trio.Lock()
        await link.send([handshake.register(await link.receive_one())])
        handshake.confirm(await link.receive_one())
        self.cluster.take_pushes()

        async def push() -> None:
            while True:
                await trio.sleep(_RETRY_SECONDS)
                async with writing:
                    await link.send(self.cluster.take_pushes())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(push)
            while True:
                request = await link.receive_one()
                async with writing:
                    await stream.send_all(_framed(*await self._answer(request)))
                    await link.send(self.cluster.take_pushes())

    async def _answer(self, request: bytes) -> tuple[bytes, Fault]:
        text = request.decode(errors="replace")
        self.requests.append(text)
        fault = self._fault_for(text)
        if fault.reply is None:
            payload = self.cluster.answer(request)
        else:
            payload = (fault.reply(text) if callable(fault.reply) else fault.reply).encode()
        if fault.replace:
            payload = payload.replace(fault.replace[0].encode(), fault.replace[1].encode(), 1)
        await trio.sleep(fault.delay)
        if fault.hang_up:
            raise ManagerError("it was told to hang up")
        return payload, fault

    def _fault_for(self, request: str) -> Fault:
        for index, (beginning, fault, times) in enumerate(self._script):
            if request.startswith(beginning) and self._played[index] != times:
                self._played[index] += 1
                return fault
        return Fault()


def _framed(body: bytes, fault: Fault) -> bytes:
    return fault.frame(encode_frame(body)) if fault.frame else encode_frame(body)
