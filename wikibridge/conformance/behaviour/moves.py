"""What each command does to a job, the routes that jobs take, and what must be refused on them."""

from enum import Enum
from typing import NamedTuple

from msgspec.structs import replace

from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import STARTED
from wikibridge.model import Cancel, Job, JobState, Placement, Requeue, Resume, Start, Suspend
from wikibridge.protocol.messages import Modify, Request

WAITING = (JobState.IDLE, JobState.HOLD)
ACCOUNT = "conform"
_ODD_ACCOUNT = 'conform; "t\u00e9st" #1: a\\b'
"""It needs quotes and escapes in a command, and each of the escapes in a record."""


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
    EXTEND = Check.LIFE_OPTIONAL, (JobState.RUNNING,), JobState.RUNNING
    """A modify of the limit alone."""
    REBANK = Check.LIFE_OPTIONAL, WAITING, JobState.IDLE
    """A modify of the account alone, to a name that needs quotes."""
    END = Check.LIFE_COMPLETES, (JobState.RUNNING,), JobState.COMPLETED
    """No command: the job is left to end by itself."""

    @property
    def modifies(self) -> bool:
        return self.check is Check.LIFE_OPTIONAL

    @property
    def optional(self) -> bool:
        """Whether a manager may refuse it in any state."""
        return self.modifies or self in (Move.SUSPEND, Move.REQUEUE)

    @property
    def evicts(self) -> bool:
        """Whether it takes a started job off its nodes."""
        return self in (Move.CANCEL, Move.EXPIRE, Move.REQUEUE)

    def check_in(self, state: JobState) -> Check:
        if self.after.finished and state is JobState.HOLD:
            return Check.LIFE_HELD
        if self.after.finished and state is JobState.IDLE:
            return Check.LIFE_CANCEL_IDLE
        if self.after.finished and state is JobState.SUSPENDED:
            return Check.LIFE_CANCEL_SUSPENDED
        return self.check

    def request(self, job: Job, placement: Placement = ()) -> Request:
        due = self.modified(job)
        limit, account = ("TIMELIMIT", str(due.wclimit // 60)), ("BANK", due.account)
        requests: dict[Move, Request] = {
            Move.START: Start(job.id, placement),
            Move.SUSPEND: Suspend(job.id),
            Move.RESUME: Resume(job.id),
            Move.REQUEUE: Requeue(job.id),
            Move.CANCEL: Cancel(job.id),
            Move.EXPIRE: Cancel(job.id, wallclock=True),
            Move.MODIFY: Modify(job.id, (limit, account)),
            Move.EXTEND: Modify(job.id, (limit,)),
            Move.REBANK: Modify(job.id, (account,)),
        }
        return requests[self]

    def modified(self, job: Job) -> Job:
        """The job with the limit and the account that this move asks for."""
        if self in (Move.MODIFY, Move.EXTEND):
            job = replace(job, wclimit=(job.wclimit // 60 + 1) * 60)
        account = {Move.MODIFY: ACCOUNT, Move.REBANK: _ODD_ACCOUNT}.get(self, job.account)
        return replace(job, account=account)


class Route(NamedTuple):
    """A move that the job's state does not allow, as after one that was refused, is passed over."""

    moves: tuple[Move, ...]
    checks: tuple[Check, ...]
    """Those that no earlier route decides."""
    short: bool = False
    """Its job ends by itself after a few seconds of running."""


_PAUSE = Move.SUSPEND, Move.RESUME
_RUN_AND_PAUSE = Move.START, Move.SUSPEND
# A job can be cancelled only once, so each way to cancel needs a route of its own.
WITNESS = Route((Move.START, *_PAUSE, Move.EXTEND, *_PAUSE, Move.CANCEL), ())
"""Its job is on two nodes if it can be. The others run beside it, and must leave it unharmed."""
SPARE = Route((Move.MODIFY, Move.REBANK, Move.CANCEL), (Check.LIFE_CANCEL_IDLE,))
"""Its job waits for all others, and repeats by a shorter way a move at which one has failed."""
UNFIT_STARTS = Check.LIFE_UNFIT_START, Check.LIFE_FULL_NODE, Check.LIFE_UNUSABLE_NODE
TRUSTING = Route((Move.START, Move.EXPIRE), (Check.LIFE_CANCEL_WALLCLOCK, *UNFIT_STARTS))
"""Its job first gets the starts that a manager which trusts its scheduler would carry out."""
RERUN = Route(
    (
        Move.START,
        *_PAUSE,
        Move.REQUEUE,
        *_RUN_AND_PAUSE,
        Move.REQUEUE,
        *_RUN_AND_PAUSE,
        Move.CANCEL,
    ),
    (Check.LIFE_REQUEUE, Check.LIFE_CANCEL_SUSPENDED),
)
ROUTES = (
    WITNESS,
    SPARE,
    TRUSTING,
    RERUN,
    Route((Move.START, Move.REQUEUE, Move.EXPIRE), ()),
    Route((*_RUN_AND_PAUSE, Move.EXPIRE), ()),
)
"""Those of the Idle jobs."""
HELD = Route((Move.CANCEL,), (Check.LIFE_HELD,))
# A timer that a command leaves behind fires while its short job runs again, or rests.
COMPLETING = Route(
    (Move.START, Move.REQUEUE, Move.START, Move.END),
    (Check.LIFE_COMPLETES, Check.LIFE_AFRESH),
    short=True,
)
CUT_SHORT = Route((Move.START, Move.CANCEL), (Check.LIFE_TIMERS,), short=True)
FAILING = Route((Move.START, *_PAUSE, Move.END), (Check.LIFE_FAILS, Check.LIFE_GOES_ON), short=True)
"""Its job has nodes to itself if it can, so that no command hides what its end does to them."""
WAY_TO = {
    JobState.IDLE: (),
    JobState.RUNNING: (Move.START,),
    JobState.SUSPENDED: (Move.START, Move.SUSPEND),
}
"""The shortest way from Idle to each state."""
