"""An inbound manager under test: this end plays the daemon."""

import contextlib
import re
import ssl
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.peer import Answer, Peer, expect_hang_up
from wikibridge.conformance.tap import Tap
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.link import Link
from wikibridge.protocol.codec import encode
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.frames import HEADER_SIZE, encode_frame
from wikibridge.protocol.handshake import REFUSAL, SchedulerHandshake
from wikibridge.protocol.messages import GetNodes, Reply

TIMEOUTS_TO_RETURN = 3
"""A manager that takes more than one timeout to dial again is late, but is waited for."""
_GREETED_IN_PIECES = 2
"""The number of registrations after which HELLO is once sent in pieces."""
_OUTAGE_MARGIN = 0.3
"""Seconds for which the port stays closed after the manager's next call is due."""
MAX_PUSH_BYTES = 8 << 20
"""Pushes past this many bytes go unchecked."""


class _Link(Link):
    def unfinished(self) -> bool:
        """Whether a part of a frame has come. Raises RemoteProtocolError if its header is bad."""
        return self._decoder.next_frame() is None and self._decoder.pending > 0


class _Caller(NamedTuple):
    """A connection that has proved the key, and awaits its welcome."""

    link: _Link
    tap: Tap
    scope: trio.CancelScope
    name: str
    welcome: bytes
    greeting: bytes


class _AnyName(Mapping[str, str]):
    """Gives every name the same key."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __getitem__(self, name: str) -> str:
        return self._key

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


def keys_for(name: str, key: str) -> Mapping[str, str]:
    """With no name, any name may register."""
    return {name: key} if name else _AnyName(key)


class InboundPeer(Peer):
    can_push = True

    def __init__(
        self, host: str, port: int, key: str, name: str, tls: ssl.SSLContext | None, timeout: float
    ) -> None:
        """Raises UnfitManagerError if it cannot listen."""
        acceptor = Acceptor.on_port(host, port)
        self._host, self.port = host, acceptor.port
        super().__init__(name or f"port {acceptor.port}", timeout)
        self.has_returned = False
        """It has dialled again after an orderly close."""
        self._push_bytes = 0
        self._handshakes: deque[SchedulerHandshake] = deque(maxlen=8)
        self._acceptor, self._tls = acceptor, tls
        self._keys = keys_for(name, key)
        self._arrive, self._arrivals = trio.open_memory_channel[_Caller | BreachError](0)
        self._anybody_came = self._answered = self._greeted_in_pieces = False
        self._nonces: set[bytes] = set()
        self._caller: _Caller
        self._channel: Channel
        self._nursery: trio.Nursery
        self._listening: trio.CancelScope

    async def open(self, nursery: trio.Nursery, wait: float, findings: Findings) -> None:
        """Wait for the manager to register. Raises BreachError."""
        self._nursery = nursery
        self._listen()
        caller = await self._next_caller(wait)
        if caller is None:
            if self._anybody_came:
                message = f"somebody connected, and did not answer HELLO within {wait:g} s"
                raise BreachError(Check.INBOUND_REGISTERS, message)
            message = f"nobody connected to port {self._acceptor.port} within {wait:g} s"
            raise BreachError(Check.CONNECTION_OPENS, message)
        findings.ran(Check.CONNECTION_OPENS)
        if isinstance(caller, BreachError):
            raise caller
        findings.ran(Check.INBOUND_REGISTERS)
        self._caller = caller
        self._note_nonce()
        await self.welcome()

    async def welcome(self, *, held_back: bool = False) -> None:
        """Accept the latest call. If `held_back`, that is sent in one write with a request."""
        caller = self._caller
        self.name, self.lost, self._answered = caller.name, False, False
        self._channel = Channel(caller.link, caller.name, "")
        if held_back:
            caller.tap.held_back = encode_frame(caller.welcome)
        else:
            with contextlib.suppress(ManagerError):  # The first request will find out.
                await caller.link.send([caller.welcome])
        self._nursery.start_soon(self._channel.serve, self._keep_push)

    async def ask(self, payload: bytes, findings: Findings | None = None) -> Answer:
        return (await self.ask_together([payload], findings or Findings()))[0]

    async def ask_in_pieces(self, payload: bytes) -> Answer:
        """The first piece comes right behind another request."""
        tap = self._caller.tap
        try:
            tap.in_pieces = True
            await self.ask(payload)
            tap.in_pieces, tap.cut_at = False, len(encode_frame(payload)) + HEADER_SIZE + 4
            return (await self.ask_together([payload, payload], Findings()))[1]
        finally:
            tap.in_pieces, tap.cut_at = False, 0

    async def command(self, payload: bytes) -> Reply:
        """A query follows in the same write, and its reply must not overtake.

        The query is for tomorrow, so that it tells nothing that would otherwise be pushed.
        """
        query = encode(GetNodes(int(self.clock()) + 86400))
        first, second = await self.ask_together([payload, query], Findings())
        if re.match(rb"[0-9]+#", first.reply.data or b"") and second.reply.data is None:
            raise first.breach(Check.INBOUND_ORDER, "it answers a query before the command")
        return first.reply

    async def ask_together(self, payloads: Sequence[bytes], findings: Findings) -> list[Answer]:
        """Send requests in one write. Raises BreachError."""
        replies: list[bytes | None] = [None]
        # What ended the connection between two requests is shown once, with the second.
        if self.lost or not self._channel.closed:
            self._caller.tap.forget()
        with contextlib.suppress(ManagerError):
            replies = await self._channel.ask(payloads, self.timeout)
        sent = b"".join(map(encode_frame, payloads))
        if None in replies:
            self.lost = True
            check, cause = self._diagnose()
            if check is Check.CONNECTION_ANSWERS and (len(payloads) > 1 or not self._answered):
                cause += "; a request came right behind another frame, perhaps in the same read"
            raise BreachError(check, cause, sent, self._caller.tap.received)
        self._answered = True
        findings.ran(Check.CONNECTION_ANSWERS, Check.FRAME_HEADER, Check.FRAME_LENGTH)
        bodies = [reply for reply in replies if reply is not None]
        return [self._read(body, sent, encode_frame(body), findings) for body in bodies]

    async def reconnect(self) -> None:
        await self.hang_up("an orderly close")
        self.has_returned = True
        await self.welcome()

    async def hang_up(
        self, how: str, last_words: bytes = b"", *, outage: bool = False, may_give_up: bool = False
    ) -> None:
        """End the connection and wait for a call, without welcoming it. Raises BreachError.

        An `outage` resets the connection, and refuses the next call. If the manager `may_give_up`,
        it breaks no MUST by calling no more.
        """
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            if last_words:
                await self._caller.tap.send_all(last_words)
        if outage:
            self._caller.tap.reset_on_close()
        self._channel.close("the connection was ended, and it has not come back")
        self._caller.scope.cancel()
        self.lost = True
        if outage:
            await self._close_port(min(self.pause + _OUTAGE_MARGIN, self.timeout))
        began, failure = trio.current_time(), None
        patience = TIMEOUTS_TO_RETURN * self.timeout
        while isinstance(
            caller := await self._next_caller(max(0, began + patience - trio.current_time())),
            BreachError,
        ):
            failure = failure or caller
        self.pause = trio.current_time() - began
        if failure:
            check = Check.INBOUND_REDIALS if caller else Check.INBOUND_RETURNS
            message = f"after {how}, its next registration failed: {failure}"
            breach = BreachError(check, message, failure.sent, failure.received)
            if caller is None:
                raise breach
            self.findings.note(breach)
        if caller is None:
            check = Check.INBOUND_REDIALS if may_give_up else Check.INBOUND_RETURNS
            message = f"after {how}, it did not register again within {patience:g} s"
            raise BreachError(check, message, last_words)
        self.findings.ran(Check.INBOUND_RETURNS, Check.INBOUND_REDIALS)
        if self.pause > self.timeout:
            message = f"after {how}, it took {self.pause:.0f} s to dial again"
            self.findings.fail(Check.INBOUND_REDIALS, message, last_words)
        self._caller = caller
        self._note_nonce()

    async def _close_port(self, seconds: float) -> None:
        """Raises UnfitManagerError if the port is taken meanwhile."""
        self._listening.cancel()
        await trio.sleep(seconds)
        self._acceptor = Acceptor.on_port(self._host, self.port)
        self._listen()

    def _listen(self) -> None:
        async def serve(scope: trio.CancelScope) -> None:
            with scope:
                await self._acceptor.serve(self._receive)

        self._listening = trio.CancelScope()
        self._nursery.start_soon(serve, self._listening)

    async def expect_hang_up(self, data: bytes) -> None:
        """Send bytes for which it should close at once. Raises BreachError if it does not."""
        tap = self._caller.tap
        self._channel.close("the connection was given up")
        await trio.sleep(0.01)  # The channel's reader must be gone before another may read.
        tap.forget()
        with contextlib.suppress(trio.BrokenResourceError):
            await tap.send_all(data)
        await expect_hang_up(tap, data, self.timeout / 3)

    @property
    def cut_short(self) -> bool:
        return bool(self._channel.closed)

    @property
    def drops_pushes(self) -> bool:
        return self._push_bytes > MAX_PUSH_BYTES

    @property
    def has_other_calls(self) -> bool:
        """Whether the manager has registered again, though its connection has not ended."""
        return bool(self._arrive.statistics().tasks_waiting_send)

    @property
    def due_welcome(self) -> bytes:
        """What the latest call awaits."""
        return self._caller.welcome

    def _note_nonce(self) -> None:
        greeting = self._caller.greeting
        nonce = greeting.rpartition(b"NONCE=")[2].partition(b" ")[0]
        if self._nonces:
            self.findings.ran(Check.INBOUND_NONCE)
        if nonce in self._nonces:
            message = "it uses a nonce again, so a recorded scheduler could be played back to it"
            self.findings.fail(Check.INBOUND_NONCE, message, b"", greeting)
        self._nonces.add(nonce)

    def _diagnose(self) -> tuple[Check, str]:
        cause = self._channel.closed
        try:
            unfinished = self._caller.link.unfinished()
        except RemoteProtocolError:
            return Check.FRAME_HEADER, f"{cause}; or the last frame's length was wrong"
        if unfinished:
            return Check.FRAME_LENGTH, f"a frame is shorter than its header says: {cause}"
        return Check.CONNECTION_ANSWERS, cause

    def _keep_push(self, payload: bytes) -> None:
        self._push_bytes += len(payload) + 1024  # Small ones take time to check too.
        if not self.drops_pushes:
            self.pushes.append(payload)

    async def _next_caller(self, wait: float) -> _Caller | BreachError | None:
        with trio.move_on_after(wait):
            return await self._arrivals.receive()
        return None

    def _answers_old_hello(self, greeting: bytes) -> bool:
        for handshake in self._handshakes:
            with contextlib.suppress(RemoteProtocolError):
                handshake.admit(greeting, self._keys)
                return True
        return False

    async def _receive(self, connection: Connection) -> None:
        stream: trio.abc.Stream = connection.stream
        if self._tls:
            stream = trio.SSLStream(stream, self._tls, server_side=True, https_compatible=True)
        tap, handshake = Tap(stream), SchedulerHandshake()
        link, hello = _Link(tap), handshake.hello()
        self._anybody_came, greeting = True, b""
        self._handshakes.append(handshake)
        try:
            with trio.fail_after(self.timeout):
                # A fault with pieces should not keep every other check from running.
                if len(self._nonces) == _GREETED_IN_PIECES and not self._greeted_in_pieces:
                    tap.in_pieces = self._greeted_in_pieces = True
                await link.send([hello])
                tap.in_pieces, greeting = False, await link.receive_one()
                name, welcome = handshake.admit(greeting, self._keys)
        except (ManagerError, RemoteProtocolError, trio.TooSlowError) as error:
            # A probe of the port, which says nothing and leaves, is not the manager.
            if tap.count or not tap.ended:
                with contextlib.suppress(ManagerError):
                    await link.send([REFUSAL])
                cause = str(error) or f"no whole answer to HELLO within {self.timeout:g} s"
                if self._answers_old_hello(greeting):
                    cause = "it answers the HELLO of an earlier connection; is its buffer cleared?"
                sent = encode_frame(hello)
                await self._arrive.send(
                    BreachError(Check.INBOUND_REGISTERS, cause, sent, tap.received)
                )
            return
        self._acceptor.trust(connection)
        link.trust()
        await self._arrive.send(_Caller(link, tap, connection.scope, name, welcome, greeting))
        await trio.sleep_forever()
