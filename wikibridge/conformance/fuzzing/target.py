"""Carries any bytes to a manager, over either connection, and brings back its reply."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Literal

import trio

from wikibridge.conformance.fuzzing.inputs import Input
from wikibridge.conformance.inbound import keys_for
from wikibridge.conformance.tap import Tap, call
from wikibridge.conformance.wire import sign_again
from wikibridge.errors import ManagerError, WikibridgeError
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.link import Link
from wikibridge.protocol.envelope import parse_key
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.handshake import SchedulerHandshake
from wikibridge.protocol.limits import MAX_FRAME

REDIAL_SECONDS = 12
"""How long an inbound manager may take to dial again."""
_FAREWELL = 0.5
"""Seconds for which a manager may answer bytes that are no request."""


class NoReplyError(WikibridgeError):
    def __init__(self, how: Literal["gone", "closed", "silent", "garbled"], message: str) -> None:
        super().__init__(message)
        self.how = how


class Target(ABC):
    inbound = False
    key: int | None = None
    """What signs a classic request."""

    @property
    def signed(self) -> bool:
        return self.key is not None

    @abstractmethod
    async def send(self, given: Input, timeout: float) -> bytes:
        """Return the body of the reply. Raises NoReplyError."""

    async def ready(self, patience: float) -> None:  # noqa: B027
        """Wait until an input can be sent. Raises NoReplyError."""

    def hang_up(self) -> None:  # noqa: B027
        """End the connection, if one lasts."""


class ClassicTarget(Target):
    def __init__(self, host: str, port: int, key: str | None) -> None:
        self.key = None if key is None else parse_key(key)
        self._address = host, port

    async def send(self, given: Input, timeout: float) -> bytes:
        frame = given.frame(self.signed)
        try:
            async with call(*self._address, timeout) as tap:
                try:
                    data = frame if self.key is None else sign_again(frame, self.key)
                    return await _exchange(tap, Link(tap, MAX_FRAME), data, given, timeout)
                finally:
                    tap.owed = False
        except ManagerError as error:
            raise NoReplyError("gone", str(error)) from None


class InboundTarget(Target):
    """After anything but a reply to a payload it hangs up, and waits to be dialled again."""

    inbound = True

    def __init__(self, acceptor: Acceptor, key: str, name: str) -> None:
        self.port = acceptor.port
        self._acceptor, self._keys = acceptor, keys_for(name, key)
        self._arrive, self._arrivals = trio.open_memory_channel[Connection](0)
        self._current: tuple[Connection, Tap, Link] | None = None

    async def send(self, given: Input, timeout: float) -> bytes:
        greets = given.kind == "greeting"
        if greets:
            self.hang_up()
        _, tap, link = self._current or await self._connect(REDIAL_SECONDS, register=not greets)
        answered = False
        try:
            reply = await _exchange(tap, link, given.frame(False), given, timeout)
            answered = given.kind == "payload"
            return reply
        finally:
            if not answered:
                self.hang_up()

    async def ready(self, patience: float) -> None:
        if not self._current:
            await self._connect(patience, register=True)

    def hang_up(self) -> None:
        if self._current:
            self._current[0].scope.cancel()
        self._current = None

    async def receive(self, connection: Connection) -> None:
        self._acceptor.trust(connection)
        await self._arrive.send(connection)
        await trio.sleep_forever()

    async def _connect(self, timeout: float, *, register: bool) -> tuple[Connection, Tap, Link]:
        problem = "nobody dialled"
        with trio.move_on_after(timeout):
            async for connection in self._arrivals:
                tap, handshake = Tap(connection.stream), SchedulerHandshake()
                link = Link(tap, MAX_FRAME)
                try:
                    if register:
                        await link.send([handshake.hello()])
                        await link.send([handshake.admit(await link.receive_one(), self._keys)[1]])
                    self._current = connection, tap, link
                    return self._current
                except (ManagerError, RemoteProtocolError) as error:
                    problem = f"nobody registered ({error})"
                finally:
                    if not self._current:
                        connection.scope.cancel()
        raise NoReplyError("gone", f"{problem} within {timeout:g} s")


@contextlib.asynccontextmanager
async def listen(host: str, port: int, key: str, name: str) -> AsyncIterator[InboundTarget]:
    """Raises UnfitManagerError if it cannot listen. The block's own errors pass unwrapped."""
    acceptor = Acceptor.on_port(host, port)
    target = InboundTarget(acceptor, key, name)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(acceptor.serve, target.receive)
            yield target
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _exchange(tap: Tap, link: Link, data: bytes, given: Input, timeout: float) -> bytes:
    whole = given.kind == "payload"
    tap.forget()
    with trio.move_on_after(timeout if whole else min(timeout, _FAREWELL)):
        try:
            with contextlib.suppress(trio.BrokenResourceError):  # It may answer before the end.
                await tap.send_all(data)
            if not whole:
                await tap.send_eof()
            while (reply := await link.receive_one()).startswith(b"CMD=UPDATE"):
                tap.forget()
            return reply
        except ManagerError as error:
            if tap.count:
                raise NoReplyError("garbled", str(error)) from None
            raise NoReplyError("closed", "it hung up without a reply") from None
    raise NoReplyError("silent", f"no whole reply within {timeout:g} s")
