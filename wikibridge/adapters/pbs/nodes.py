"""The node states that Torque and OpenPBS share."""

from wikibridge.adapters.pbs.values import words
from wikibridge.model import NodeState

_OFFLINE = frozenset({"offline", "offline_by_mom", "reserve", "maintenance"})
_FULL = frozenset({"job-exclusive", "job-busy", "busy", "resv-exclusive"})
_OPEN = frozenset({"free", "job-sharing", "time-shared"})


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
