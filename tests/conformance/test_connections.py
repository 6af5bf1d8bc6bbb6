"""Managers that are each wrong in one way about frames, signatures or the end of a connection."""

import re
import time

import pytest
import trio

from tests.support.conform import KEY, failures, sample_manager
from tests.support.daemon import PATIENCE
from wikibridge.conformance.suite import Options, check_classic, check_inbound
from wikibridge.protocol.envelope import checksum, parse_key, seal
from wikibridge.protocol.frames import encode_frame
from wikibridge.protocol.handshake import ManagerHandshake

GONE = (EOFError, trio.BrokenResourceError)
SLOW_TO_SHOW = {
    "stays after a reply",
    "passes over a bad header",
    "gives up after a refusal",
    "dials once",
    "gives up on a closed port",
    "keeps its buffer",
    "has one buffer",
    "drops what follows a request",
}
"""Only a timeout shows these, so theirs is short."""


class Manager:
    """It reads frames and envelopes by hand, so that it can do so wrongly."""

    def __init__(self, bug):
        self.bug, self.cluster, self.buffer = bug, sample_manager().cluster, bytearray()

    async def read(self, stream, buffer):
        while len(buffer) < 9 or len(buffer) < 9 + self.length(buffer):
            if not (data := await stream.receive_some()):
                raise EOFError
            buffer += data
        end = 9 + self.length(buffer)
        body, buffer[:end] = bytes(buffer[9:end]), b""
        return body

    def length(self, buffer):
        if self.bug == "reads the digits of a header" and (digits := re.match(rb"\d+", buffer)):
            return int(digits[0])
        if re.match(rb"\d{8}\n", buffer):
            if int(buffer[:8]) > 65536 and self.bug == "has a small buffer":
                raise EOFError
            return int(buffer[:8])
        if self.bug != "passes over a bad header":
            raise EOFError
        return 1 << 30

    def answer(self, payload):
        reply = self.cluster.answer(payload)
        return reply.replace(b"ARG=0#", b"ARG=0") if self.bug == "leaves out a #" else reply

    def open(self, body):
        key, now = parse_key(KEY), int(time.time())
        body = body if self.bug == "signs the NUL" else body.removesuffix(b"\0")
        user = b"root" if self.bug == "obeys only root" else rb"\S+"
        found = re.fullmatch(rb"CK=(\w{16}) (TS=(\d+) AUTH=%s DT=(.*))" % user, body, re.DOTALL)
        signed = found and found[2]
        if found and self.bug == "sums Latin-1":
            signed = signed.decode().encode("latin-1", "replace")
        digits = 8 if self.bug == "compares half a checksum" else 16
        window = {"allows an hour": 3600, "allows a minute": 60}.get(self.bug, 300)
        if not found or found[1][:digits] != checksum(signed, key)[:digits]:
            refusal = b"SC=-422 RESPONSE=no"
        elif abs(int(found[3]) - now) > window:
            refusal = (
                b"SC=-422 RESPONSE=no" if self.bug == "has one code" else b"SC=-350 RESPONSE=no"
            )
        else:
            return seal(self.answer(found[4]), key, now)
        return seal(refusal, key, now) if self.bug == "signs every refusal" else refusal

    async def attend(self, stream):
        buffer = self.buffer if self.bug == "has one buffer" else bytearray()
        buffer.clear()
        try:
            await stream.send_all(encode_frame(self.open(await self.read(stream, buffer))))
            if self.bug == "stays after a reply":
                await stream.receive_some()
        except GONE:
            if self.bug == "dies of half a frame" and re.match(rb"\d{8}\nCK", buffer):
                self.cluster.answer = lambda payload: b"SC=-1 RESPONSE=broken"

    async def dial(self, port, nursery):
        buffer = bytearray()
        while True:
            buffer = buffer if self.bug == "keeps its buffer" else bytearray()
            try:
                stream = await trio.open_tcp_stream("127.0.0.1", port)
            except OSError:
                if self.bug == "gives up on a closed port":
                    return
                await trio.sleep(0.05)
                continue
            async with stream:
                try:
                    if not await self.converse(stream, buffer):
                        return
                except GONE as error:
                    if self.bug == "dials once":
                        return
                    if self.bug == "dials twice" and isinstance(error, EOFError):
                        self.bug = ""
                        nursery.start_soon(self.dial, port, nursery)
            if not re.match(rb"\d{8}\n", buffer):
                buffer.clear()

    async def converse(self, stream, buffer):
        """Return whether to dial again."""
        handshake = ManagerHandshake("rm", KEY, "2" * 32 if self.bug == "has one nonce" else None)
        hello = await self.read(stream, buffer)
        if not hello.startswith(b"CMD=HELLO"):
            await stream.send_all(encode_frame(b"SC=-300 RESPONSE=no"))
            return True
        await stream.send_all(encode_frame(handshake.register(hello)))
        welcome, due = await self.read(stream, buffer), handshake._expected.encode()
        lax = self.bug == "compares as much as it is given" and due.startswith(welcome)
        if not (welcome == due or lax):
            return self.bug != "gives up after a refusal" or not welcome.startswith(b"SC=-422")
        while True:
            await stream.send_all(encode_frame(self.answer(await self.read(stream, buffer))))
            if self.bug == "drops what follows a request":
                buffer.clear()


def options(bug):
    return Options(timeout=4 if bug in SLOW_TO_SHOW else PATIENCE)


def assert_found(report, bug, names):
    found = set(failures(report))
    assert found >= names if bug in SLOW_TO_SHOW else found == names, failures(report)


@pytest.mark.parametrize(
    ("bug", "names"),
    [
        ("", set()),
        ("stays after a reply", {"frame.closes"}),
        ("passes over a bad header", {"frame.bad-header"}),
        ("reads the digits of a header", {"frame.bad-header"}),
        ("has a small buffer", {"frame.any"}),
        ("sums Latin-1", {"frame.any"}),
        ("has one buffer", {"frame.any"}),
        ("leaves out a #", {"reply.form"}),
        ("signs the NUL", {"signature.accepts"}),
        ("obeys only root", {"signature.accepts"}),
        ("allows a minute", {"signature.accepts"}),
        ("allows an hour", {"signature.expires"}),
        ("compares half a checksum", {"signature.verified"}),
        ("signs every refusal", {"signature.refusal"}),
        ("has one code", {"signature.refusal"}),
        ("dies of half a frame", {"error.abandoned", "error.survives"}),
    ],
)
async def test_a_classic_manager(nursery, bug, names):
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, Manager(bug).attend, listeners)
    port = listeners[0].socket.getsockname()[1]
    assert_found(await check_classic("127.0.0.1", port, KEY, options(bug)), bug, names)


@pytest.mark.parametrize(
    ("bug", "names"),
    [
        ("", set()),
        ("reads the digits of a header", {"frame.bad-header"}),
        ("has one nonce", {"inbound.nonce"}),
        ("compares as much as it is given", {"inbound.verifies"}),
        ("keeps its buffer", {"inbound.redials"}),
        ("gives up after a refusal", {"inbound.redials"}),
        ("gives up on a closed port", {"inbound.returns"}),
        ("dials once", {"inbound.returns"}),
        ("dials twice", {"inbound.redials"}),
        ("drops what follows a request", {"inbound.order"}),
    ],
)
async def test_an_inbound_manager(monkeypatch, bug, names):
    monkeypatch.setattr("wikibridge.conformance.inbound.TIMEOUTS_TO_RETURN", 0.5)

    async def dial(port):
        await Manager(bug).dial(port, nursery)

    async with trio.open_nursery() as nursery:
        how = {"wait": PATIENCE, "listening": lambda port: nursery.start_soon(dial, port)}
        report = await check_inbound("127.0.0.1", 0, KEY, options(bug), **how)
        nursery.cancel_scope.cancel()
    assert_found(report, bug, names)
    assert not {"query.unknown-job", "error.survives"} & failures(report).keys()
