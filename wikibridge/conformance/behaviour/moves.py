"""What each command does to a job, the routes that jobs take, and what must be refused on them."""

from enum import Enum
from typing import NamedTuple

from wikibridge.conformance.checks import Check
from wikibridge.model import Cancel, Job, JobState, Placement, Requeue, Resume, Start, Suspend
from wikibridge.protocol.messages import Modify, Request

WAITING = (JobState.IDLE, JobState.HOLD)
STARTED = (JobState.RUNNING, JobState.SUSPENDED)
ACCOUNT = "conform"


class Move(Enum):
    def __init__(self, check: Check, before: tuple[JobState, ...], after: JobState) -> None:
        self.check = check
        self.before = before
        """The states in which it is allowed."""
        self.after = after

    START = Check.LIFE_START, (JobState.IDLE,), JobState.RUNNING
    SUSPEND = Check.LIFE_SUSPEND, (JobState.RUNNING,), JobState.SUSPENDED
    RESUME = Check.LIFE_RESUME, (JobState.SUSPENDED,), JobState.RUNNING
    REQUEUE = Check.LIFE_REQUEUE, STARTED, JobState.IDLE
    CANCEL = Check.LIFE_CANCEL, WAITING + STARTED, JobState.REMOVED
    EXPIRE = Check.LIFE_CANCEL_WALLCLOCK, WAITING + STARTED, JobState.REMOVED
    MODIFY = Check.LIFE_OPTIONAL, (JobState.IDLE,), JobState.IDLE

    @property
    def optional(self) -> bool:
        """Whether a manager may refuse it in any state."""
        return self in (Move.SUSPEND, Move.REQUEUE, Move.MODIFY)

    def check_in(self, state: JobState) -> Check:
        if self.after.finished and state in WAITING:
            return Check.LIFE_CANCEL_IDLE
        if self.after.finished and state is JobState.SUSPENDED:
            return Check.LIFE_CANCEL_SUSPENDED
        return self.check

    def request(self, job: Job, placement: Placement = ()) -> Request:
        options = ("TIMELIMIT", str(longer_limit(job) // 60)), ("BANK", ACCOUNT)
        requests: dict[Move, Request] = {
            Move.START: Start(job.id, placement),
            Move.SUSPEND: Suspend(job.id),
            Move.RESUME: Resume(job.id),
            Move.REQUEUE: Requeue(job.id),
            Move.CANCEL: Cancel(job.id),
            Move.EXPIRE: Cancel(job.id, wallclock=True),
            Move.MODIFY: Modify(job.id, options),
        }
        return requests[self]


def longer_limit(job: Job) -> int:
    """The wallclock limit that `Move.MODIFY` asks for."""
    return (job.wclimit // 60 + 1) * 60


class Route(NamedTuple):
    """A move that the job's state does not allow, as after one that was refused, is passed over."""

    moves: tuple[Move, ...]
    checks: tuple[Check, ...]
    """Those that no earlier route decides."""


_RERUN = Move.START, Move.REQUEUE, Move.START, Move.SUSPEND, Move.REQUEUE, Move.START
# A job can be cancelled only once, so each way to cancel needs a route of its own.
SPREAD = Route((Move.START, Move.SUSPEND, Move.RESUME, Move.CANCEL), ())
"""Its job is started on two nodes if it can be."""
SPARE = Route((Move.MODIFY, Move.CANCEL), (Check.LIFE_CANCEL_IDLE,))
"""Its job waits for all others, and repeats by a shorter way a move at which one has failed."""
TRUSTING = Route((Move.START, Move.EXPIRE), (Check.LIFE_CANCEL_WALLCLOCK, Check.LIFE_UNFIT_START))
"""Its job first gets the starts that a manager which trusts its scheduler would carry out."""
ROUTES = (
    SPREAD,
    SPARE,
    TRUSTING,
    Route((*_RERUN, Move.SUSPEND, Move.CANCEL), (Check.LIFE_REQUEUE, Check.LIFE_CANCEL_SUSPENDED)),
    Route((Move.START, Move.SUSPEND, Move.EXPIRE), ()),
)
"""Those of the Idle jobs, in the order in which they were named."""
HELD = Route((Move.CANCEL,), ())
WAY_TO = {
    JobState.IDLE: (),
    JobState.RUNNING: (Move.START,),
    JobState.SUSPENDED: (Move.START, Move.SUSPEND),
}
"""The shortest way from Idle to each state."""
