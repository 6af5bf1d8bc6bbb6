"""The node states that Torque and OpenPBS share."""

import structlog
from msgspec.structs import replace

from wikibridge.adapters.pbs.values import words
from wikibridge.model import Node, NodeState

log = structlog.get_logger()

_OFFLINE = frozenset({"offline", "offline_by_mom", "reserve", "maintenance"})
_FULL = frozenset({"job-exclusive", "job-busy", "busy"})
# What a reservation keeps is known from the reservation, whose own jobs may run there.
_OPEN = frozenset({"free", "job-sharing", "time-shared", "resv-exclusive"})


def node_state(text: str, *, has_jobs: bool) -> NodeState:
    """Read a combination such as `offline,job-exclusive`. Any word not known here means down."""
    states = set(words(text))
    if not states or states - _OFFLINE - _FULL - _OPEN:
        return NodeState.DOWN
    if states & _OFFLINE:
        return NodeState.DRAINING if has_jobs else NodeState.DRAINED
    if states & _FULL:
        return NodeState.BUSY
    return NodeState.RUNNING if has_jobs else NodeState.IDLE


def unreadable_node(last: Node, error: ValueError) -> Node:
    """Keep a node whose record makes no sense as it last was, but out of use."""
    log.warning("bad node record", node=last.name, problem=str(error))
    note = f"its record in PBS cannot be read: {error}"
    return replace(last, state=NodeState.UNKNOWN, note=note)
