"""A job, as its resource manager sees it."""

import operator
from collections import Counter
from enum import StrEnum
from typing import Literal, TypeAlias

from msgspec import Struct

from wikibridge.model.gres import Counts, count_gpus, with_totals


class JobState(StrEnum):
    IDLE = "Idle"
    HOLD = "Hold"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    COMPLETED = "Completed"
    REMOVED = "Removed"

    @property
    def finished(self) -> bool:
        return self in _FINISHED


_FINISHED = frozenset((JobState.COMPLETED, JobState.REMOVED))


COMPARISONS = {
    ">=": operator.ge,
    ">": operator.gt,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
}
REQUEUED = "Requeued"
"""In the history, the state of a run whose job went back to the queue."""


class Bound(Struct, frozen=True, gc=False):
    """A test of a node's configured size. It consumes nothing."""

    resource: Literal["memory", "disk", "swap", "procs"]
    comparison: Literal[">=", ">", "==", "!=", "<", "<="]
    amount: int


class Request(Struct, frozen=True, gc=False, cache_hash=True, omit_defaults=True):
    """A number of identical tasks, and the nodes that can hold them."""

    tasks: int = 1
    procs: int = 1
    """This and the next four are consumed by each task."""
    memory: int = 0
    disk: int = 0
    swap: int = 0
    gres: Counts = ()
    node_memory: int = 0
    """This and the next are consumed once on each node."""
    node_gres: Counts = ()
    all_memory: bool = False
    """Consumes the whole memory of each node."""
    nodes: int = 0
    """Spread over exactly this many nodes, evenly if there is room; 0 for any number."""
    more_nodes: int = 0
    """If not 0, `nodes` is only a minimum, nodes are filled in turn, and this is the maximum."""
    tasks_per_node: int = 0
    """Exactly this many on each node (the last takes the remainder); 0 for any number."""
    features: tuple[frozenset[str], ...] = ()
    """Alternatives: a node must have every feature of at least one of these sets."""
    bounds: tuple[Bound, ...] = ()
    arch: str = ""
    os: str = ""
    network: str = ""
    hosts: Counts = ()
    """Nodes that must be used, each with at least this many tasks.

    If they hold fewer than `tasks`, the rest go on these nodes, or on any when `other_hosts`.
    """
    other_hosts: bool = False
    excluded_hosts: frozenset[str] = frozenset()
    task_group: int = 0
    """A node takes any multiple of this many tasks, and none of another request; 0 for no rule."""

    @property
    def fewest_nodes(self) -> int:
        by_tasks = -(-self.tasks // self.tasks_per_node) if self.tasks_per_node else 1
        return max(self.nodes, by_tasks, min(len(self.hosts), self.tasks))


class Share(Struct, frozen=True, gc=False, omit_defaults=True):
    """The tasks of one request on one node."""

    node: str
    tasks: int
    request: int = 0
    """Index into `Job.requests`."""
    procs: int = 0
    """What the manager really allocated here in all, where it says; 0 means as requested."""
    memory: int = 0
    amounts: Counts = ()
    """For a job with a `Layout`: all that it takes here of procs, memory, swap and `gres:NAME`.

    A task that draws on several nodes counts in the `tasks` of one. Empty means as requested.
    """


Placement: TypeAlias = tuple[Share, ...]
"""A node appears once for each request that uses it."""


class Dependency(Struct, frozen=True, gc=False):
    kind: Literal["after", "afterany", "afterok", "afternotok"]
    job: str


class NodeSet(Struct, frozen=True, gc=False):
    """Keeps a job on nodes that are alike."""

    policy: Literal["ONEOF", "ANYOF", "FIRSTOF"]
    attribute: Literal["FEATURE", "MEMORY", "PROCSPEED", "NETWORK", "ARCH"]
    values: tuple[str, ...] = ()


Sharing: TypeAlias = Literal[
    "", "ignore_excl", "default_excl", "default_exclhost", "force_excl", "force_exclhost"
]
"""A node's own say in whether jobs share it, or its host."""


class Layout(Struct, frozen=True, gc=False):
    """How a job's tasks lie on hosts, where a host may consist of several nodes.

    A task may draw on several nodes of one host, and may need no processor. Of its request's
    rules for spreading, only `hosts` still holds.
    """

    arrangement: Literal["free", "pack", "scatter", "vscatter"] = "free"
    """Anywhere; all on one host; each on a host of its own; each within a node of its own."""
    sharing: Literal["", "shared", "excl", "exclhost"] = ""
    """The last two keep other jobs off its nodes, or off its hosts."""
    groups: tuple[str, ...] = ()
    """It stays on nodes that have one feature `NAME=value` in common, for one of these names."""
    ungrouped: bool = False
    """The nodes that have no such feature count as a group too."""
    outgrows_groups: bool = False
    """If it would not fit in any group even alone, it may go anywhere."""

    def excludes(self, node: Sharing) -> Literal["", "excl", "exclhost"]:
        """Say what the job keeps to itself when it uses a node that has this setting."""
        if node == "ignore_excl":
            return ""
        said = node if node.startswith("force") or not self.sharing else self.sharing
        if said.endswith("exclhost") or self.sharing == "exclhost":
            return "exclhost"
        return "excl" if said.endswith("excl") else ""


class Job(Struct, frozen=True, gc=False, omit_defaults=True):
    id: str
    state: JobState = JobState.IDLE
    user: str = ""
    group: str = ""
    wclimit: int = 0
    """0 if the manager gave none."""
    queue_time: int = 0
    requests: tuple[Request, ...] = (Request(),)
    account: str = ""
    job_class: str = ""
    class_slots: int = 1
    """Slots of its class that each task consumes."""
    qos: str = ""
    name: str = ""
    partitions: tuple[str, ...] = ()
    """Those that it may run in; empty for any."""
    start_date: int = 0
    """It must not start earlier."""
    end_date: int = 0
    """It must end by then."""
    reservation: str = ""
    """It may run only inside the reservation of this name."""
    depends: tuple[Dependency, ...] = ()
    """Those that the scheduler must enforce; all of them must be met."""
    node_access: Literal["", "SHARED", "SINGLEUSER", "SINGLEJOB", "SINGLETASK"] = ""
    node_set: NodeSet | None = None
    preferred_features: tuple[str, ...] = ()
    """The PREF variable of PRIORITYF is 1 on a node that has any of these."""
    flags: frozenset[str] = frozenset()
    """Maui's job flags in upper case, such as RESTARTABLE; NOREQUEUE forbids requeueing.

    RETRY marks a job that its manager has queued again on purpose, so its start did not fail.
    """
    blocked: str = ""
    """Why the manager cannot start this waiting job, in words for its owner."""
    start_time: int = 0
    placement: Placement = ()
    """Empty on a running job means unknown: its last known nodes stay booked."""
    attempts: int = 0
    """Rises each time that the job returns to the queue after a start, if the manager knows."""
    suspended_for: int = 0
    """Seconds spent suspended, which do not count against `wclimit`."""
    completion_time: int = 0
    exit_code: int | None = None
    cpu_seconds: int = 0
    used_procs: float = 0.0
    """This and the next three are measured over the whole job; 0 if unknown."""
    used_memory: int = 0
    used_swap: int = 0
    used_disk: int = 0
    extra: tuple[tuple[str, str], ...] = ()
    """The fields that have no place above, by their Wiki names, for people and plugins."""
    quotas: Counts = ()
    """What the whole job holds of each `Quota` while it runs."""
    layout: Layout | None = None
    nice: int = 0
    """Taken off its priority: its owner lets others go first."""
    switches: int = 0
    """The most leaf switches that its nodes should lie under; 0 for any number."""
    switch_wait: int = 0
    """Seconds from its queue time or start date for which it holds out for that; 0 for none."""
    prefer: tuple[frozenset[str], ...] = ()
    """Alternatives, like `Request.features`. It takes only such nodes if they have room now."""
    eligible_time: int = 0
    """When its manager last let it start, as after a hold. Its wait counts from then."""

    @property
    def tasks(self) -> int:
        return sum(request.tasks for request in self.requests)

    @property
    def procs(self) -> int:
        return sum(request.tasks * request.procs for request in self.requests)

    def gres(self, placement: Placement = ()) -> dict[str, int]:
        """The generic resources that it holds in all on these nodes, or else asks for."""
        if not any(request.gres or request.node_gres for request in self.requests):
            return {}
        total, last = Counter[str](), len(self.requests) - 1
        spread = Counter(min(share.request, last) for share in placement)
        for index, request in enumerate(self.requests):
            nodes = spread[index] or request.fewest_nodes
            total.update({name: n * request.tasks for name, n in with_totals(request.gres).items()})
            total.update({name: n * nodes for name, n in with_totals(request.node_gres).items()})
        return dict(+total)

    def gpus(self, placement: Placement = ()) -> int:
        """The GPUs of all types that it holds on these nodes, or else asks for."""
        return count_gpus(gres.items()) if (gres := self.gres(placement)) else 0
