"""A job, with all that the scheduler has worked out or done about it."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from wikibridge.model import Job
from wikibridge.scheduler.planner.planner import Booking, Pieces
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.credentials import JobContext, Profile
from wikibridge.scheduler.state.requests import Shape
from wikibridge.scheduler.state.stored import FinishedJob, StoredRun
from wikibridge.scheduler.state.usage import Use

StopAction = Literal["CANCEL", "REQUEUE", "SUSPEND"]


class RunState(StrEnum):
    """Where a run stands. Its nodes are booked in every state but the first and the last."""

    WAITING = "waiting"
    """The job has no run: it has not been started, or its start came to nothing."""
    DECIDED = "decided"
    """Its start is decided but not yet sent, and so can still be withdrawn."""
    SENT = "sent"
    """The start is on its way."""
    ACCEPTED = "accepted"
    """The manager said yes, and no report has shown the job running yet."""
    UNCONFIRMED = "unconfirmed"
    """It may be running: the start got no answer, or a report says otherwise than we believed."""
    RUNNING = "running"
    SUSPENDED = "suspended"
    RESUMING = "resuming"
    """It was told to resume, so a report that it is suspended is stale."""
    MISSING = "missing"
    """A listing left it out, and that is not yet believed."""
    ENDED = "ended"


class Stop(Struct, gc=False):
    """A request that a job give up its nodes, which no report has shown carried out yet."""

    action: StopAction
    asked_at: int
    delivered: bool = False


class Run(Struct, eq=False, gc=False):
    """One start of a job, from the decision until it ends or proves not to have happened."""

    stored: StoredRun
    """The part that survives a restart."""
    state: RunState = RunState.WAITING
    since: int = 0
    """When it entered that state."""
    accepted: bool = False
    """The manager has agreed to the start, or has reported the job running."""
    stop: Stop | None = None
    spared_until: int = 0
    """The manager refused to stop or resume it, so it is not asked again before this."""
    resume_again_at: int = 0
    over_limit_since: int = 0
    """Since when it has used more than it asked for."""
    # What usage accounting has counted for it, to be taken off again.
    procs: int = 0
    booking: Booking | None = None
    counted: Use | None = None
    rate: float = 0.0
    """Its fairshare usage each second."""


class JobRecord(Struct, eq=False, gc=False):
    reported: Job
    job: Job
    """As admission plugins left it."""
    context: JobContext
    shape: Shape
    wclimit: int
    """Its limit, or SYSTEMDEFAULTJOBWALLTIME if nobody set one. Limits and liens count this."""
    duration: int
    """How long it is planned to run: `wclimit`, unless a plugin expects less."""
    rejection: Refusal | None = None
    """An admission plugin's."""
    first_seen: int = 0
    row: int = -1
    """In the queue, or -1."""
    footprint: int = 0
    """Its number among the queue's `Footprints`."""
    barrier: Refusal | None = None
    """What keeps it from being considered at all."""
    barred_since: int = 0
    arrived: int = 0
    """When it joined the queue, moved on by the time for which it was barred."""
    in_doubt: bool = False
    """It may have ended, so no cycle may start it until a poll has settled that."""
    run: Run | None = None
    earlier_end: FinishedJob | None = None
    """How its manager once said that it had ended, before it reported it running again."""

    @property
    def profile(self) -> Profile:
        return self.context.profile

    @property
    def has_kill_limit(self) -> bool:
        """Whether somebody set its limit. A default serves only for planning."""
        return bool(self.job.wclimit or self.context.profile.default_wclimit)

    @property
    def is_hurried(self) -> bool:
        """Whether to wait for better nodes might cost it its run."""
        return bool(self.job.end_date) or "NOQUEUE" in self.job.flags

    @property
    def end(self) -> int:
        """When a started job reaches its limit."""
        assert self.run
        return self.end_of(self.run.stored)

    def booking(self, start: int, end: int, pieces: Pieces) -> Booking:
        quotas = self.job.quotas and tuple(dict(self.job.quotas).items())
        context = self.context
        user = context.profile.user_number
        return Booking(self.job.id, start, end, pieces, context.access, user, quotas)

    def end_of(self, stored: StoredRun) -> int:
        suspended_for = max(stored.suspended_for, self.job.suspended_for)
        return stored.start + self.wclimit + stored.extension + suspended_for
