"""Keeps requests that hang or kill Slurm's Wiki plugins away from them."""

import re

from wikibridge.conformance.listings import data_of
from wikibridge.conformance.peer import Answer, Peer
from wikibridge.protocol.codec import decode_request, encode
from wikibridge.protocol.dialects import WIKI, Dialect, recognise
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.messages import GetJobs, GetNodes

_RISKY = re.compile(rb"SUSPENDJOB|RESUMEJOB|GETNODES|MODIFYJOB")


def recognised(nodes: Answer, jobs: Answer, *, terminated: bool) -> tuple[Dialect, Dialect]:
    """The dialect of a poll, and the one whose hazards to heed. Raises BreachError.

    A final NUL is all that shows of a Slurm whose records are not recognised.
    """
    dialect, _ = recognise(data_of(nodes), data_of(jobs), terminated)
    return dialect, WIKI if terminated and not dialect.slurm else dialect


async def hazard(peer: Peer, payload: bytes) -> str:
    """Why a request must not be sent; the peer is polled if it matters. Raises BreachError."""
    if not _hazard(WIKI, payload):
        return ""
    nodes, jobs = await peer.ask(encode(GetNodes())), await peer.ask(encode(GetJobs()))
    return _hazard(recognised(nodes, jobs, terminated=peer.terminated)[1], payload)


def _hazard(dialect: Dialect, payload: bytes) -> str:
    try:
        return dialect.hazard(decode_request(payload))
    except RemoteProtocolError:
        # Slurm reads more loosely than we do.
        if dialect.slurm and (found := _RISKY.search(payload)):
            return f"Slurm may take it for a {found[0].decode()} that hangs or crashes it"
        return ""
