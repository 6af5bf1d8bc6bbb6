"""What a resource manager tells the scheduler."""

from collections.abc import Sequence

from msgspec import Struct

from wikibridge.model.jobs import Job, Placement
from wikibridge.model.nodes import Node


class ManagerReservation(Struct, frozen=True):
    """Nodes that the manager itself keeps for the jobs that name this reservation.

    One that recurs is listed once for each period.
    """

    name: str
    nodes: tuple[str, ...]
    start: int
    end: int
    parts: Placement = ()
    """The `amounts` kept on those of its nodes that it does not keep whole."""
    request: Job | None = None
    """What it asks for, while it has no nodes yet.

    The scheduler grants it with a `Start` for this job's id, and denies it with a `Cancel`.
    """


class ClassLimits(Struct, frozen=True):
    """Limits on running jobs that the manager sets on a queue; 0 for none."""

    name: str
    max_jobs: int = 0
    max_jobs_per_user: int = 0
    max_jobs_per_group: int = 0
    priority: int = 0
    """Used unless CLASSCFG gives the class one."""


class Quota(Struct, frozen=True):
    """An amount that running jobs share wherever they run: a licence, or a manager's run limit.

    A job draws on it by naming it in `Job.quotas`. One that is not listed limits nothing.
    """

    name: str
    """In words for a waiting job's owner, such as `max_run for user alice in queue workq`."""
    size: int
    """What this manager's running jobs may hold in all, at the most."""
    rule: str = "quota"
    """The short name that a waiting job's reason carries, such as `licence` or `max_run`."""
    planned: bool = False
    """A job that waits for it gets a reservation, as for nodes. Otherwise it is a limit."""


class Report(Struct, frozen=True):
    """What changed since the last report. Nodes and jobs are whole, in the manager's order."""

    nodes: Sequence[Node] = ()
    jobs: Sequence[Job] = ()
    gone_nodes: Sequence[str] = ()
    gone_jobs: Sequence[str] = ()
    reservations: Sequence[ManagerReservation] | None = None
    """This and the next two are complete lists, or None if unchanged."""
    class_limits: Sequence[ClassLimits] | None = None
    quotas: Sequence[Quota] | None = None


class Capabilities(Struct, frozen=True):
    """What an adapter declares of its manager, so that the scheduler need not know its type."""

    elastic: bool = False
    """Nodes are added to suit the queue, so having too few is no lasting obstacle."""
    lagging: bool = False
    """A listing may be a few seconds old, or leave out a job by mistake."""
    starts_jobs: bool = False
    """The manager starts jobs by itself, and takes from the scheduler only their order."""
