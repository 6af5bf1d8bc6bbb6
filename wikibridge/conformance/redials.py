"""Ends an inbound connection in each way that it can end, and meets the manager with impostors.

The manager must dial again after each. Every ending is tried, however long that takes.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio

from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import ALL_NODES
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.inbound import InboundPeer
from wikibridge.conformance.probes import bad_headers
from wikibridge.protocol.frames import encode_frame
from wikibridge.protocol.handshake import NOT_LEADING, REFUSAL

PAUSES = 10
"""How often it pauses before it dials: once for each ending, and once more for the outage."""
_QUERY = encode_frame(ALL_NODES)
_SECOND_CALL_SECONDS = 0.05


async def check_redials(
    peer: InboundPeer, findings: Findings, compare: Callable[[], Awaitable[None]]
) -> None:
    """`compare` judges what the manager lists on its last connection, and raises BreachError."""
    endings = deque(_endings(peer, findings))
    try:
        if not peer.has_returned:
            await peer.reconnect()
        while endings:
            check, ending = endings.popleft()
            await ending()
            findings.ran(check)
        await peer.welcome(held_back=True)
        await compare()
        await trio.sleep(_SECOND_CALL_SECONDS)
        if peer.has_other_calls:
            message = "it has dialled more than once for one ending; each call replaces the last"
            findings.fail(Check.INBOUND_REDIALS, message)
    except BreachError as breach:
        findings.leave_untried("it did not dial again", *(check for check, _ in endings))
        if breach.check.group == "inbound":
            findings.note(breach)
        else:
            message = f"on a new connection: {breach}"
            findings.fail(Check.INBOUND_REDIALS, message, breach.sent, breach.received)


def _endings(
    peer: InboundPeer, findings: Findings
) -> Iterator[tuple[Check, Callable[[], Awaitable[None]]]]:
    """Each ends one connection, for the sake of a check. Only the first finds it welcomed.

    Those that a manager must outlast come first.
    """

    async def provoke(check: Check, fault: str, data: bytes) -> None:
        try:
            await peer.expect_hang_up(data)
        except BreachError as breach:
            findings.fail(check, f"after {fault}, {breach}", breach.sent, breach.received)
        await peer.hang_up(fault, may_give_up=check is Check.INBOUND_VERIFIES)

    async def impostor(fault: str, welcome: bytes | None) -> None:
        if welcome is None:
            welcome = peer.due_welcome[:-1] + (b"1" if peer.due_welcome.endswith(b"0") else b"0")
        await provoke(Check.INBOUND_VERIFIES, fault, encode_frame(welcome) + _QUERY)

    async def cut_short(how: str, *, outage: bool) -> None:
        words = encode_frame(peer.due_welcome) + _QUERY + _QUERY[:-6]
        await peer.hang_up(how, words, outage=outage)

    header, returns, verifies = (
        Check.FRAME_BAD_HEADER,
        Check.INBOUND_RETURNS,
        Check.INBOUND_VERIFIES,
    )
    yield header, partial(provoke, header, "a bad header", bad_headers(ALL_NODES)[0])
    yield returns, partial(cut_short, "a reset, with the port closed for a moment", outage=True)
    yield returns, partial(peer.hang_up, "a standby's refusal", encode_frame(NOT_LEADING))
    yield returns, partial(cut_short, "a close in the middle of a frame", outage=False)
    yield verifies, partial(impostor, "a wrong proof", None)
    yield verifies, partial(impostor, "a query in place of a proof", ALL_NODES)
    yield verifies, partial(impostor, "an empty proof", b"SC=0 PROOF=")
    yield verifies, partial(impostor, "a welcome with no proof", b"SC=0")
    refuse = partial(peer.hang_up, may_give_up=True)
    yield Check.INBOUND_REDIALS, partial(refuse, "a refused registration", encode_frame(REFUSAL))
