"""A classic manager under test: one request on each connection."""

import contextlib
import math
import re
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.peer import FORGERIES, Answer, Peer, expect_hang_up
from wikibridge.conformance.tap import Tap, call
from wikibridge.net.link import Link
from wikibridge.protocol.codec import decode_reply
from wikibridge.protocol.envelope import Envelope, seal, unseal
from wikibridge.protocol.errors import Code, RemoteProtocolError
from wikibridge.protocol.frames import HEADER_SIZE, encode_frame
from wikibridge.protocol.limits import MAX_CLOCK_SKEW, MAX_FRAME
from wikibridge.protocol.messages import Reply

LINGER = 0.3
"""Seconds to wait after a reply for the close, or for bytes that its header left out."""
STALE_SECONDS = 330
MAUI_MAX_FRAME = 2 << 20
SLURM_MAX_SKEW = 300


class Exchange(NamedTuple):
    sent: bytes
    received: bytes
    """Its start and its end."""
    body: bytes
    surplus: int
    """Bytes that followed the frame."""

    def breach(self, check: Check, message: str) -> BreachError:
        return BreachError(check, message, self.sent, self.received)


class ClassicPeer(Peer):
    def __init__(
        self, host: str, port: int, key: int | None, timeout: float, linger: float = LINGER
    ) -> None:
        """With no key, requests are bare and replies need no signature."""
        super().__init__(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", timeout)
        self.key = key
        self.can_forge = key is not None
        self._address, self._linger = (host, port), linger
        self._skew: float | None = None
        self._closes = True
        """It has always closed the connection after its reply."""

    async def ask(self, payload: bytes, findings: Findings | None = None) -> Answer:
        return await self.ask_as(self.sign(payload), findings or Findings())

    async def ask_in_pieces(self, payload: bytes) -> Answer:
        return await self.ask_as(self.sign(payload), Findings(), in_pieces=True)

    async def ask_as(self, body: bytes, findings: Findings, *, in_pieces: bool = False) -> Answer:
        """`ask` with a body that is already signed."""
        exchange = await self.exchange(body, findings, in_pieces=in_pieces)
        envelope = self._open(exchange, findings)
        self.terminated |= envelope.terminated
        return self._read(envelope.payload, exchange.sent, exchange.received, findings)

    async def forge(self, payload: bytes, fault: str) -> Reply:
        assert self.key is not None
        now = int(self.clock())
        bodies = (
            seal(payload, self.key ^ 1, now),
            payload,
            seal(payload, self.key, now - STALE_SECONDS),
        )
        body = dict(zip(FORGERIES, bodies, strict=True))[fault]
        return await self.try_body(body, FORGERIES[fault])

    async def try_body(self, body: bytes, check: Check) -> Reply:
        """Send what `check` says to turn away. Anything but a success is a refusal."""
        due = Code.STALE if check is Check.SIGNATURE_EXPIRES else Code.UNAUTHORIZED
        try:
            exchange = await self.exchange(body, Findings())
            envelope = unseal(exchange.body)
            reply = decode_reply(envelope.payload)
        except (BreachError, RemoteProtocolError) as error:
            if self.lost:
                raise
            message = f"it gives no refusal that can be read: {error}"
            self.findings.fail(Check.SIGNATURE_REFUSAL, message, encode_frame(body))
            return Reply(due, str(error))
        if not reply.ok:
            self.findings.ran(Check.SIGNATURE_REFUSAL)
            if envelope.time is not None:
                message = "it signs the refusal, which gives the key to whoever asks"
                self.findings.note(exchange.breach(Check.SIGNATURE_REFUSAL, message))
            elif reply.code != due:
                message = f"it refuses with {reply.code}, not {due.value}"
                self.findings.note(exchange.breach(Check.SIGNATURE_REFUSAL, message))
        return reply

    async def expect_hang_up(self, data: bytes) -> None:
        """Send bytes that are no frame. Raises BreachError if it serves them, or stays."""
        async with self._calling() as tap:
            with contextlib.suppress(trio.BrokenResourceError):
                await tap.send_all(data)
            tap.owed = False
            await expect_hang_up(tap, data, self._linger)

    async def abandon(self, data: bytes, *, reset: bool) -> None:
        """Send bytes, and hang up at once. Raises BreachError if it cannot connect."""
        async with self._calling() as tap:
            with contextlib.suppress(trio.BrokenResourceError):
                await tap.send_all(data)
            tap.owed = False
            if reset:
                tap.reset_on_close()

    @contextlib.asynccontextmanager
    async def _calling(self) -> AsyncIterator[Tap]:
        try:
            async with call(*self._address, self.timeout) as tap:
                yield tap
        except ManagerError as error:
            self.lost = True
            raise BreachError(Check.CONNECTION_OPENS, str(error)) from None

    def clock(self) -> float:
        return time.time() + (self._skew or 0)

    def sign(self, payload: bytes) -> bytes:
        return payload if self.key is None else seal(payload, self.key, int(time.time()))

    async def exchange(
        self, body: bytes, findings: Findings, *, in_pieces: bool = False
    ) -> Exchange:
        """Send one frame and read one. Raises BreachError."""
        sent, reply = encode_frame(body), None
        async with self._calling() as tap:
            findings.ran(Check.CONNECTION_OPENS)
            link, tap.in_pieces = Link(tap, MAX_FRAME), in_pieces
            with trio.move_on_after(self.timeout) as waiting:
                with contextlib.suppress(ManagerError):
                    await link.send([body])
                    reply = await link.receive_one()
                tap.owed = False
            if reply is not None and self._closes:
                self._closes = await tap.ends_within(self._linger)
                self.findings.ran(Check.FRAME_CLOSES)
                if not self._closes:
                    message = f"the connection is still open {self._linger:g} s after the reply"
                    self.findings.fail(Check.FRAME_CLOSES, message, sent, tap.received)
        self.lost |= waiting.cancelled_caught
        if tap.count:
            findings.ran(Check.CONNECTION_ANSWERS)
        if reply is None:
            raise BreachError(*self._diagnose(tap), sent, tap.received)
        findings.ran(Check.FRAME_HEADER)
        return Exchange(sent, tap.received, reply, tap.count - HEADER_SIZE - len(reply))

    def _diagnose(self, tap: Tap) -> tuple[Check, str]:
        ending = "it hung up" if tap.ended else f"{self.timeout:g} s passed"
        if not tap.count:
            return Check.CONNECTION_ANSWERS, f"{ending} without a reply"
        if not re.match(rb"[0-9]{8}\n", tap.received):
            return Check.FRAME_HEADER, "the reply does not begin with a header"
        length, arrived = int(tap.received[:HEADER_SIZE]), tap.count - HEADER_SIZE
        return Check.FRAME_LENGTH, f"the header says {length} bytes, and {ending} after {arrived}"

    def _open(self, exchange: Exchange, findings: Findings) -> Envelope:
        _check_length(exchange, self.key, findings)
        try:
            envelope = unseal(exchange.body)
        except RemoteProtocolError as error:
            message = str(error)
            if (found := re.match(rb"CK=([0-9a-f]*) TS=", exchange.body)) and len(found[1]) != 16:
                message = (
                    f"the checksum has {len(found[1])} digits: write each half as 8, with zeros"
                )
            raise exchange.breach(Check.SIGNATURE_ENVELOPE, message) from None
        if self.key is None:
            return envelope
        if envelope.time is None:
            hint = ""
            if envelope.payload.startswith(b"SC=-") and not self.tells_time:
                hint = ", and is a refusal: the keys or the clocks may differ"
            elif envelope.payload.startswith((b"SC=-422", b"SC=-350")):
                hint = ", and refuses a good signature"
            elif envelope.payload.startswith(b"SC=-"):
                hint = ": only the refusal of a bad signature may be bare"
            raise exchange.breach(Check.SIGNATURE_ENVELOPE, f"the reply is not signed{hint}")
        findings.ran(Check.SIGNATURE_ENVELOPE, Check.SIGNATURE_CHECKSUM)
        if not is_signed(exchange.body, self.key):
            message = "the checksum is wrong, "
            message += (
                "though an earlier one was right" if self.tells_time else "or the keys differ"
            )
            if not exchange.body.isascii():
                message += "; this reply has text that is not ASCII: sum its UTF-8 bytes"
            raise exchange.breach(Check.SIGNATURE_CHECKSUM, message)
        findings.ran(Check.SIGNATURE_TIME, Check.SIGNATURE_CLOCK)
        behind = envelope.time - time.time()
        self._skew = behind if self._skew is None else max(self._skew, behind)
        self.tells_time = True
        skew = math.ceil(behind)
        message = f"the time stamp is {skew:+} s from this machine's clock"
        if abs(skew) > MAX_CLOCK_SKEW:
            raise exchange.breach(Check.SIGNATURE_TIME, message)
        if abs(skew) > SLURM_MAX_SKEW:
            findings.note(exchange.breach(Check.SIGNATURE_CLOCK, message))
        elif behind < self._skew - self.timeout - self._linger - 2:
            message = "the time stamp falls behind its own earlier ones"
            self.findings.note(exchange.breach(Check.SIGNATURE_CLOCK, message))
        return envelope


def is_signed(body: bytes, key: int) -> bool:
    try:
        unseal(body, key)
    except RemoteProtocolError:
        return False
    return True


def _check_length(exchange: Exchange, key: int | None, findings: Findings) -> None:
    length, surplus = len(exchange.body), exchange.surplus
    findings.ran(Check.FRAME_LENGTH, Check.FRAME_ALONE, Check.FRAME_SIZE)
    if surplus:
        # Maui never reads what follows the frame, so that matters only if it belongs inside.
        padding = not exchange.received[-surplus:].strip(b"\0\r\n")
        message = f"the header says {length} bytes, and {length + surplus} came"
        if not (padding if key is None else is_signed(exchange.body, key)):
            raise exchange.breach(Check.FRAME_LENGTH, message)
        findings.note(exchange.breach(Check.FRAME_ALONE, message))
    if length > MAUI_MAX_FRAME:
        findings.note(exchange.breach(Check.FRAME_SIZE, f"the reply has {length >> 20} MiB"))
