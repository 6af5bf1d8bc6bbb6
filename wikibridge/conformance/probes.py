"""Requests that no scheduler should send. They change nothing, but a manager may die of one.

So they come last, the likeliest to do harm at the end, and stop once the manager is lost.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from wikibridge.conformance.checks import Check
from wikibridge.conformance.classic import ClassicPeer
from wikibridge.conformance.cluster import ALL_NODES
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.listings import data_of
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.protocol.envelope import seal
from wikibridge.protocol.frames import encode_frame

UNKNOWN_COMMAND = b"CMD=NOSUCHCOMMAND ARG=0"
MALFORMED_QUERY = b"CMD=GETJOBS ARG=nonsense"
_DAY = 86400
_GONE = "the manager had stopped answering"


async def probe(peer: Peer, findings: Findings) -> None:
    culprit = None
    for check, attempt in _probes(peer, findings):
        if peer.lost:
            findings.skip(_GONE, check)
            continue
        try:
            await attempt()
            findings.ran(check)
            culprit = check
        except BreachError as breach:
            if breach.check is Check.CONNECTION_OPENS:  # The probe before did this.
                findings.skip(_GONE, check)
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


def _probes(
    peer: Peer, findings: Findings
) -> Iterator[tuple[Check, Callable[[], Awaitable[None]]]]:
    yield Check.FRAME_PIECES, partial(_in_pieces, peer)
    yield Check.ERROR_UNKNOWN_COMMAND, partial(_unknown_command, peer, findings)
    yield Check.ERROR_MALFORMED, partial(_malformed, peer)
    if isinstance(peer, ClassicPeer) and peer.key is not None:
        now = int(time.time())
        for check, fault, body in (
            (Check.SIGNATURE_EXPIRES, "of yesterday", seal(ALL_NODES, peer.key, now - _DAY)),
            (Check.SIGNATURE_EXPIRES, "of tomorrow", seal(ALL_NODES, peer.key, now + _DAY)),
            (Check.SIGNATURE_VERIFIED, "with another key", seal(ALL_NODES, peer.key ^ 1, now)),
            (Check.SIGNATURE_VERIFIED, "with no signature", ALL_NODES),
        ):
            yield check, partial(_badly_signed, peer, body, fault)


async def _in_pieces(peer: Peer) -> None:
    data_of(await peer.ask_in_pieces(ALL_NODES))


async def _unknown_command(peer: Peer, findings: Findings) -> None:
    answer = await peer.ask(UNKNOWN_COMMAND)
    findings.ran(Check.ERROR_NO_FALSE_SUCCESS)
    if answer.reply.ok:
        message = "it reports success for a command that does not exist"
        findings.note(answer.breach(Check.ERROR_NO_FALSE_SUCCESS, message))
    _expect_refusal(answer)


async def _malformed(peer: Peer) -> None:
    _expect_refusal(await peer.ask(MALFORMED_QUERY))


def _expect_refusal(answer: Answer) -> None:
    if answer.reply.ok:
        raise answer.breach(Check.REPLY_STATUS, "it reports success")
    if not answer.reply.text.strip():
        raise answer.breach(Check.REPLY_STATUS, "its refusal gives no reason")


async def _badly_signed(peer: ClassicPeer, body: bytes, fault: str) -> None:
    if (await peer.try_body(body)).ok:
        raise BreachError(Check.REPLY_STATUS, f"it serves a request {fault}", encode_frame(body))
