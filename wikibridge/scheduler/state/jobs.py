"""A job together with all that the scheduler has worked out or done about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from wikibridge.model import Job, Status
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.policy.entitlements import Profile
from wikibridge.scheduler.policy.limits import Use
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.requests import Shape
from wikibridge.scheduler.state.stored import Run


class Lane(Struct, frozen=True, cache_hash=True):
    """The jobs that take their turn together: where they may run, and how they reserve."""

    partitions: frozenset[str] | None
    first_partition: str
    spans: bool
    bucket: int | None
    """Its RESERVATIONDEPTH; None if it never reserves."""
    always_reserves: bool
    preempts: bool
    backfills: bool


@dataclass(slots=True, eq=False)
class Standing:
    """Shared by the jobs that have the same credentials and the same access to nodes."""

    profile: Profile
    access: Access
    confined_to: str | None
    """The reservation that it must run in; empty for any that admits it; None if free."""
    lane: Lane
    lane_number: int
    kind: int
    """Equal for jobs that a pass treats alike, but for their limits and shapes."""


@dataclass(slots=True, eq=False)
class Activity:
    """A run, from the decision to start until the job ends or is known not to have started."""

    run: Run
    procs: int = 0
    booking: Booking | None = None
    counted: Use | None = None
    """What it has added to its meters, to be taken off again."""
    rate: float = 0.0
    """Its fairshare usage each second."""
    outcome: Status | None = None
    """Of the start; None while that is on its way."""
    doubted_since: int = 0
    """From when the manager, which ought to show it running, shows it waiting or is silent."""
    stopping_since: int = 0
    """When it was last told to give up its nodes."""
    spared_until: int = 0
    """The manager refused to stop it, so it is not asked again before this."""
    requeued: bool = False
    """The manager was asked to requeue it, so a report that it waits needs no second opinion."""
    resuming: bool = False
    """It was told to resume, so a report that it is suspended is stale."""
    resume_again_at: int = 0
    over_limit_since: int = 0
    charged: bool = False
    """This run has ended once already: the report that revived it is stale."""


@dataclass(slots=True, eq=False)
class Entry:
    reported: Job
    job: Job
    """As admission plugins left it."""
    standing: Standing
    shape: Shape
    wclimit: int
    rejection: Refusal | None = None
    """An admission plugin's."""
    first_seen: int = 0
    row: int = -1
    """In the queue, or -1."""
    barrier: Refusal | None = None
    """What keeps it from being considered at all."""
    barred_since: int = 0
    not_before: int = 0
    """It was seen to end or told to, so reports that it waits are not believed until then."""
    activity: Activity | None = None

    @property
    def profile(self) -> Profile:
        return self.standing.profile

    @property
    def end(self) -> int:
        """When a started job reaches its limit."""
        assert self.activity
        run = self.activity.run
        suspended_for = max(run.suspended_for, self.job.suspended_for)
        return run.start + self.wclimit + run.extension + suspended_for


class Plan(NamedTuple):
    """The reservations of a pass, in order, and the planner's stamp at its end."""

    stamp: tuple[int, ...] = ()
    holds: Sequence[tuple[Entry, Shape, Standing, Booking]] = ()
