"""What the adapter knows besides the scheduler's jobs and nodes."""

from collections.abc import Mapping

from msgspec import Struct

from wikibridge.adapters.pbs.limits import Limits
from wikibridge.adapters.pbs.queues import Queue
from wikibridge.adapters.pbs.resources import Resource, Unit
from wikibridge.model import Counts, Job, Layout, ManagerReservation, Quota


class Listed(Struct, frozen=True, gc=False):
    """A job, and what only the adapter needs to know about it."""

    job: Job
    comment: str = ""
    quotas: tuple[Quota, ...] = ()
    """Those that the job draws on."""
    too_soon: str = ""
    """Why PBS cannot start it yet, though the scheduler knows when it will."""
    on_its_way: bool = False
    """It holds its share already, but counts as waiting until a mom has accepted it."""
    stand_in: bool = False
    """It has ended, and PBS shows its array's attributes in place of its own."""
    gpus: Counts = ()
    """On Torque, those that it uses on each node."""
    throttle: Quota | None = None
    """On OpenPBS, an array's limit on how many of its jobs run at once."""
    chunks: tuple[Counts, ...] = ()
    """On OpenPBS, the exact amounts that one task of each request consumes."""
    conditions: frozenset[tuple[str, str]] = frozenset()
    """On OpenPBS, the resources and values that it asks for and no vnode's own feature states."""


class Reservation(Struct, frozen=True):
    """One of OpenPBS's, which is known by the name of its queue."""

    id: str
    periods: tuple[ManagerReservation, ...]
    """Those that have not ended, in order."""
    running: bool = False
    recurs: bool = False
    asked: Listed | None = None
    """What it asks for, if it awaits an answer."""


class PbsSite(Struct, frozen=True):
    """Everything outside a job's own record on which its meaning depends."""

    exact_nodes: bool = False
    exact_procs: bool = False
    counts_from_eligible: bool = False
    resources: Mapping[str, Resource] = {}
    queues: Mapping[str, Queue] = {}
    limits: Limits = Limits()
    """The server's."""
    keeps_history: bool = False
    node_names: frozenset[str] = frozenset()
    reports_disk: bool = False
    units: Mapping[str, Unit] = {}
    """For each consumable resource that some vnode has. This and the rest are OpenPBS's."""
    grouping: Layout = Layout()
    """The server's placement sets, and the rules for all of them."""
    single_vnode_only: frozenset[str] = frozenset()
    """The vnodes that take no job of several chunks, unless it is packed."""
    reservations: Mapping[str, Reservation] = {}
    node_fault: str = ""
    """Names a limit on a vnode that cannot be enforced."""

    @property
    def faults(self) -> list[str]:
        """Name the administrator's limits that cannot be enforced. Any user makes reservations."""
        queues = (queue for name, queue in self.queues.items() if name not in self.reservations)
        limits = (self.limits, *(queue.limits for queue in queues))
        return [fault for fault in (*(each.fault for each in limits), self.node_fault) if fault]
