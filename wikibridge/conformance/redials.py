"""Ends an inbound connection in each way that it can end, and meets the manager with impostors.

The manager must dial again after each, which may take seconds. So the checks stop at a deadline,
and those that show most come first.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio

from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import ALL_NODES
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.inbound import InboundPeer
from wikibridge.conformance.probes import bad_headers
from wikibridge.protocol.frames import encode_frame
from wikibridge.protocol.handshake import REFUSAL

_QUERY = encode_frame(ALL_NODES)
_SECOND_CALL_SECONDS = 0.05
_ALWAYS = 2
"""So many endings are tried even after the deadline."""


async def check_redials(
    peer: InboundPeer, findings: Findings, compare: Callable[[], Awaitable[None]], deadline: float
) -> None:
    """`compare` judges what the manager lists on its last connection, and raises BreachError."""
    try:
        if not peer.has_returned:
            await peer.reconnect()
        for number, ending in enumerate(_endings(peer, findings)):
            if number < _ALWAYS or trio.current_time() < deadline:
                await ending()
        await peer.welcome(held_back=True)
        await compare()
        await trio.sleep(_SECOND_CALL_SECONDS)
        if peer.has_other_calls:
            message = "it has dialled more than once for one ending; each call replaces the last"
            findings.fail(Check.INBOUND_REDIALS, message)
    except BreachError as breach:
        if breach.check.group == "inbound":
            findings.note(breach)
        else:
            message = f"on a new connection: {breach}"
            findings.fail(Check.INBOUND_REDIALS, message, breach.sent, breach.received)


def _endings(peer: InboundPeer, findings: Findings) -> Iterator[Callable[[], Awaitable[None]]]:
    """Each ends one connection. Only the first finds it welcomed."""

    async def provoke(check: Check, fault: str, data: bytes) -> None:
        findings.ran(check)
        try:
            await peer.expect_hang_up(data)
        except BreachError as breach:
            findings.fail(check, f"after {fault}, {breach}", breach.sent, breach.received)
        await peer.hang_up(fault)

    def impostor(fault: str, welcome: bytes) -> Callable[[], Awaitable[None]]:
        return partial(provoke, Check.INBOUND_VERIFIES, fault, encode_frame(welcome) + _QUERY)

    async def cut_short(how: str, *, reset: bool) -> None:
        await peer.hang_up(how, encode_frame(peer.due_welcome) + _QUERY + _QUERY[:-6], reset=reset)

    yield partial(provoke, Check.FRAME_BAD_HEADER, "a bad header", bad_headers(ALL_NODES)[0])
    proved = peer.due_welcome
    yield impostor("a wrong proof", proved[:-1] + (b"1" if proved.endswith(b"0") else b"0"))
    yield partial(cut_short, "a close in the middle of a frame", reset=False)
    yield partial(peer.hang_up, "a refused registration", encode_frame(REFUSAL))
    yield impostor("a query in place of a proof", ALL_NODES)
    yield partial(peer.hang_up, "a standby's refusal", encode_frame(b"SC=-140 RESPONSE=a standby"))
    yield partial(cut_short, "a reset", reset=True)
    yield impostor("an empty proof", b"SC=0 PROOF=")
    yield impostor("a welcome with no proof", b"SC=0")
