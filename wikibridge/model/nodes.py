"""A node, as its resource manager sees it."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from wikibridge.model.gres import Counts, count_gpus
from wikibridge.model.jobs import Sharing

SWITCH = "switch-"
"""A node has a feature that begins so for each switch above it."""
_SWITCH_MARKS = (SWITCH, "block-", "switch=")
"""The others are Slurm's blocks, and the resource by which OpenPBS sites group their nodes."""


class NodeState(StrEnum):
    IDLE = "Idle"
    RUNNING = "Running"
    BUSY = "Busy"
    DRAINING = "Draining"
    DRAINED = "Drained"
    DOWN = "Down"
    UNKNOWN = "Unknown"

    @property
    def usable(self) -> bool:
        """Whether jobs may be planned on it, now or once it has room."""
        return self is NodeState.IDLE or self is NodeState.RUNNING or self is NodeState.BUSY


class Node(Struct, frozen=True, gc=False):
    name: str
    state: NodeState = NodeState.IDLE
    procs: int = 1
    memory: int = 0
    """This and the next two are 0 if unknown."""
    disk: int = 0
    swap: int = 0
    gres: Counts = ()
    classes: Counts = ()
    """The classes that it offers, each with its slots."""
    features: frozenset[str] = frozenset()
    arch: str = ""
    os: str = ""
    networks: frozenset[str] = frozenset()
    partition: str = ""
    speed: float = 1.0
    max_tasks: int = 0
    available_until: int = 0
    """When the node ceases to exist; 0 for never."""
    free_procs: int | None = None
    """The `free_` fields are what the manager sees unused, where it says."""
    free_memory: int | None = None
    free_disk: int | None = None
    free_swap: int | None = None
    free_gres: Counts = ()
    load: float = 0.0
    note: str = ""
    """Why it is down or drained, or why an elastic manager offers no more like it."""
    extra: tuple[tuple[str, str], ...] = ()
    """The fields that have no place above, by their Wiki names, for people and plugins."""
    host: str = ""
    """This and the next matter to jobs with a `Layout`. Empty if it is a host by itself."""
    sharing: Sharing = ""

    @property
    def gpus(self) -> int:
        """Of all types."""
        return count_gpus(self.gres) if self.gres else 0


def leaf_switches(nodes: Sequence[Node]) -> list[str]:
    """For each node, the feature of the switch above it that has the fewest nodes, or ""."""
    above = [sorted(f for f in node.features if f.startswith(_SWITCH_MARKS)) for node in nodes]
    sizes = Counter(switch for switches in above for switch in switches)
    return [min(switches, key=sizes.__getitem__, default="") for switches in above]
