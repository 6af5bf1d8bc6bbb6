"""Requests that few schedulers send, or none. They change nothing, but a manager may die of one.

So they come last, the likeliest to do harm at the end, and stop once the manager is lost.
Slurm's plugins get only those that they are known to survive.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio

from wikibridge.conformance.checks import Check
from wikibridge.conformance.classic import STALE_SECONDS, ClassicPeer
from wikibridge.conformance.cluster import ALL_NODES
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.inbound import InboundPeer
from wikibridge.conformance.listings import data_of
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.protocol.envelope import seal
from wikibridge.protocol.errors import Code
from wikibridge.protocol.frames import HEADER_SIZE, encode_frame

UNKNOWN_COMMAND = b"CMD=NOSUCHCOMMAND ARG=0"
MALFORMED_QUERY = b"CMD=GETJOBS ARG=nonsense"
_FOREIGN = "CMD=GETJOBS ARG=0:no-such-j\u00f6b\u540d".encode()
_LONG = b"CMD=GETJOBS ARG=0" + b":no-such-job-%s" % (b"x" * 200) * 500
_FRESH_SECONDS = 270
_PAUSE_TO_DIE = 0.05
_BURST = 150
_DAY = 86400
_GONE = "the manager had stopped answering"

_Probe = tuple[Check, Callable[[], Awaitable[None]]]


async def probe(peer: Peer, findings: Findings, *, slurm: bool) -> None:
    culprit = None
    for check, attempt in _probes(peer, findings, slurm):
        if peer.lost:
            findings.leave_untried(_GONE, check)
            continue
        try:
            await attempt()
            findings.ran(check)
            culprit = check
        except BreachError as breach:
            if breach.check is Check.CONNECTION_OPENS and check is not Check.ERROR_ABANDONED:
                findings.leave_untried(_GONE, check)  # The probe before did this.
            else:
                findings.fail(check, str(breach), breach.sent, breach.received)
                culprit = check
    findings.skip("no unknown command was answered", Check.ERROR_NO_FALSE_SUCCESS)
    with findings.trying(Check.ERROR_SURVIVES):
        try:
            data_of(await peer.ask(ALL_NODES))
        except BreachError as breach:
            message = f"after {culprit.label if culprit else 'the queries'}: {breach}"
            raise BreachError(breach.check, message, breach.sent, breach.received) from None


def bad_headers(body: bytes) -> list[bytes]:
    """Frames whose headers a lax reader would take for the right length, and one with none."""
    frame = encode_frame(body)
    digits = frame[: HEADER_SIZE - 1]
    return [digits[1:] + b"x\n" + body, digits + b" " + body, b"GET / HTTP/1.0\r\n\r\n"]


def _probes(peer: Peer, findings: Findings, slurm: bool) -> Iterator[_Probe]:
    yield Check.FRAME_PIECES, partial(_in_pieces, peer, ALL_NODES)
    yield Check.ERROR_UNKNOWN_COMMAND, partial(_unknown_command, peer, findings, UNKNOWN_COMMAND)
    yield Check.ERROR_MALFORMED, partial(_malformed, peer, MALFORMED_QUERY)
    if isinstance(peer, ClassicPeer) and peer.key is not None:
        yield from _of_envelopes(peer, peer.key, findings)
    if slurm:
        risky = Check.FRAME_ANY, Check.FRAME_BAD_HEADER, Check.ERROR_ABANDONED
        findings.skip("that could hang or crash slurmctld", *risky)
        return
    yield Check.FRAME_ANY, partial(_answered, peer.ask, _FOREIGN)
    if not findings.has_failed(Check.FRAME_ANY):
        yield Check.FRAME_PIECES, partial(_in_pieces, peer, _FOREIGN)
    for command in (b"CMD=GETJOBSX ARG=0:ALL", b"CMD=NOSUCHCOMMAND ARG=0 TS=1 DT=" + ALL_NODES):
        yield Check.ERROR_UNKNOWN_COMMAND, partial(_unknown_command, peer, findings, command)
    for query in (b"CMD=GETNODES ARG=never:ALL", b"nonsense"):
        yield Check.ERROR_MALFORMED, partial(_malformed, peer, query)
    for query in (b"CMD=GETJOBS", b"CMD=GETNODES ARG="):  # A manager may list all for these.
        yield Check.ERROR_MALFORMED, partial(_answered, peer.ask, query)
    # That many bytes come in pieces too.
    if findings.has_failed(Check.FRAME_PIECES):
        findings.leave_untried("it cannot read a request that comes in pieces", Check.FRAME_ANY)
    else:
        yield Check.FRAME_ANY, partial(_answered, peer.ask, _LONG)
        if isinstance(peer, ClassicPeer):
            yield Check.FRAME_ANY, partial(_side_by_side, peer)
    if isinstance(peer, InboundPeer):
        yield Check.FRAME_ANY, partial(_burst, peer, findings)
    if isinstance(peer, ClassicPeer):
        for frame in bad_headers(peer.sign(ALL_NODES)):
            yield Check.FRAME_BAD_HEADER, partial(peer.expect_hang_up, frame)
        yield Check.ERROR_ABANDONED, partial(_abandon, peer)


def _of_envelopes(peer: ClassicPeer, key: int, findings: Findings) -> Iterator[_Probe]:
    def signed(skew: int = 0, user: str = "root", key: int = key) -> bytes:
        return seal(ALL_NODES, key, int(peer.clock()) + skew, user)

    def accepted(habit: str, body: bytes) -> _Probe:
        return Check.SIGNATURE_ACCEPTS, partial(_well_signed, peer, body, habit)

    def refused(check: Check, fault: str, body: bytes) -> _Probe:
        return check, partial(_badly_signed, peer, body, check, fault)

    if findings.has_failed(Check.SIGNATURE_CLOCK):
        findings.skip("its time stamps may not show its clock", Check.SIGNATURE_ACCEPTS)
    else:
        yield accepted("that ends with a NUL", signed() + b"\0")
        yield accepted("from another user", signed(user="Batch-admin.2"))
        for skew in (-_FRESH_SECONDS, _FRESH_SECONDS):
            yield accepted(f"stamped {skew:+} s", signed(skew))
    for skew in (-_DAY, _DAY, -STALE_SECONDS, STALE_SECONDS):
        yield refused(Check.SIGNATURE_EXPIRES, f"stamped {skew:+} s", signed(skew))
    check, good = Check.SIGNATURE_VERIFIED, signed()
    yield refused(check, "with another key", signed(key=key ^ 1))
    yield refused(check, "with no signature", ALL_NODES)
    for at in (len(b"CK="), good.index(b" ") - 1):
        digit = b"1" if good[at:].startswith(b"0") else b"0"
        yield refused(check, "with one wrong digit", good[:at] + digit + good[at + 1 :])
    yield refused(check, "that was changed after signing", good.replace(b"ARG=0", b"ARG=1"))


async def _in_pieces(peer: Peer, query: bytes) -> None:
    """The query has been answered whole, so the pieces are to blame, whatever the reply says."""
    try:
        if query == ALL_NODES:
            data_of(await peer.ask_in_pieces(query))
        else:
            await _answered(peer.ask_in_pieces, query)
    except BreachError as breach:
        message = "it answers a request that comes whole, and not the same one in pieces"
        if breach.check.group == "connection":
            message += f": {breach}"
        raise BreachError(breach.check, message, breach.sent, breach.received) from None


async def _side_by_side(peer: ClassicPeer) -> None:
    """Two connections whose pieces alternate. A manager may serve one after the other."""
    breaches: list[BreachError] = []

    async def ask() -> None:
        try:
            data_of(await peer.ask_in_pieces(ALL_NODES))
        except BreachError as breach:
            breaches.append(breach)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        nursery.start_soon(ask)
    for breach in breaches:
        message = f"with two connections open at once, {breach}"
        raise BreachError(Check.FRAME_ANY, message, breach.sent, breach.received)


async def _answered(ask: Callable[[bytes], Awaitable[Answer]], payload: bytes) -> None:
    """The manager may refuse what is asked, but must have read it as it was sent."""
    answer = await ask(payload)
    if answer.reply.code == Code.UNAUTHORIZED:
        raise answer.breach(Check.REPLY_STATUS, "it takes a good signature for a bad one")


async def _unknown_command(peer: Peer, findings: Findings, command: bytes) -> None:
    answer = await peer.ask(command)
    findings.ran(Check.ERROR_NO_FALSE_SUCCESS)
    if answer.reply.ok and command == UNKNOWN_COMMAND:
        message = "it reports success for a command that does not exist"
        findings.note(answer.breach(Check.ERROR_NO_FALSE_SUCCESS, message))
    _expect_refusal(answer)


async def _malformed(peer: Peer, query: bytes) -> None:
    _expect_refusal(await peer.ask(query))


def _expect_refusal(answer: Answer) -> None:
    if answer.reply.ok:
        raise answer.breach(Check.REPLY_STATUS, "it reports success")
    if not answer.reply.text.strip():
        raise answer.breach(Check.REPLY_STATUS, "its refusal gives no reason")


async def _burst(peer: InboundPeer, findings: Findings) -> None:
    """Many requests in one write. Most are unknown commands, which cost a manager nothing."""
    payloads = [UNKNOWN_COMMAND if number % 50 else ALL_NODES for number in range(_BURST)]
    for payload, answer in zip(
        payloads, await peer.ask_together(payloads, Findings()), strict=True
    ):
        if payload == ALL_NODES and answer.reply.data is None:
            message = f"of {_BURST} requests in one write, a query gets another's reply"
            findings.note(answer.breach(Check.INBOUND_ORDER, message))


async def _well_signed(peer: ClassicPeer, body: bytes, habit: str) -> None:
    try:
        answer = await peer.ask_as(body, Findings())
        count = data_of(answer).partition(b"#")[0]
        if count == b"0" != data_of(await peer.ask(ALL_NODES)).partition(b"#")[0]:
            raise answer.breach(Check.REPLY_COUNT, "it lists nothing")
    except BreachError as breach:
        message = f"for a request {habit}, {breach}"
        raise BreachError(breach.check, message, breach.sent, breach.received) from None


async def _badly_signed(peer: ClassicPeer, body: bytes, check: Check, fault: str) -> None:
    if (await peer.try_body(body, check)).ok:
        raise BreachError(Check.REPLY_STATUS, f"it serves a request {fault}", encode_frame(body))


async def _abandon(peer: ClassicPeer) -> None:
    """Leave before a request, in the middle of one, and before its reply."""
    frame = encode_frame(peer.sign(ALL_NODES))
    for reset in (False, True):
        for data in (b"", frame[:4], frame[:-6], frame):
            await peer.abandon(data, reset=reset)
        await trio.sleep(_PAUSE_TO_DIE)
        data_of(await peer.ask(ALL_NODES))
