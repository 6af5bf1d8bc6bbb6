"""What the two ends say to each other.

The model's commands (`Start`, `Cancel`, `Suspend`, `Resume`, `Requeue`, `Annotate`) are
messages as they are.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from wikibridge.model import DONE, Command, Outcome, Status
from wikibridge.protocol.errors import Code


class GetNodes(Struct, frozen=True, gc=False):
    since: int = 0
    """Only those updated after this time."""
    ids: tuple[str, ...] = ()
    """Empty for all."""


class GetJobs(Struct, frozen=True, gc=False):
    since: int = 0
    ids: tuple[str, ...] = ()


class AddTasks(Struct, frozen=True, gc=False):
    job: str
    nodes: tuple[str, ...]


class ReleaseTasks(Struct, frozen=True, gc=False):
    job: str
    tasks: tuple[int, ...]
    command: Literal["JOBRELEASETASK", "JOBREMOVETASK"] = "JOBRELEASETASK"
    """The specification uses both names."""


class Modify(Struct, frozen=True, gc=False):
    job: str
    options: tuple[tuple[str, str], ...]
    """Such as ("TIMELIMIT", "20"), which is in minutes."""


class Signal(Struct, frozen=True, gc=False):
    job: str
    signal: str
    """A number, or a name without SIG."""


class Notify(Struct, frozen=True, gc=False):
    job: str
    text: str


class WillRun(Struct, frozen=True, gc=False):
    """When and where could this job start? `decode_start_info` reads the answer."""

    job: str
    nodes: tuple[str, ...] = ()
    start_time: int = 0
    preempt: tuple[str, ...] = ()
    old_form: bool = False
    """Written as `JOBID=<id>@<time>,<hosts>`, which cannot name jobs to preempt."""


class Initialize(Struct, frozen=True, gc=False):
    event_port: int | None = None
    host_format: Literal["", "F", "T", "N"] = ""


Request: TypeAlias = (
    Command
    | GetNodes
    | GetJobs
    | AddTasks
    | ReleaseTasks
    | Modify
    | Signal
    | Notify
    | WillRun
    | Initialize
)
"""Sent by the scheduler. Each gets one Reply."""


class Reply(Struct, frozen=True, gc=False):
    code: int = 0
    text: str = ""
    data: bytes | None = None
    """What follows `ARG=`, such as a listing. A reply has this or a text."""

    @property
    def ok(self) -> bool:
        return self.code >= 0


class StartInfo(Struct, frozen=True, gc=False):
    """The answer to WillRun."""

    job: str
    procs: int
    start_time: int
    nodes: tuple[str, ...]
    preempt: tuple[str, ...] = ()
    old_form: bool = False


class UpdateNodes(Struct, frozen=True, gc=False):
    """A push on the inbound connection. It gets no reply."""

    records: tuple[bytes, ...]


class UpdateJobs(Struct, frozen=True, gc=False):
    records: tuple[bytes, ...]


Message: TypeAlias = Request | Reply | UpdateNodes | UpdateJobs

_PASSING = frozenset(
    (
        Code.DEPENDENCY,
        Code.RESOURCES,
        Code.BEGIN_TIME,
        Code.LICENCES,
        Code.RESERVATION,
        Code.NODE_UNAVAILABLE,
        Code.CONSTRAINTS,
    )
)
# The manager turned these away unread, so they say nothing about the job.
_UNREAD = frozenset((Code.NOT_ATTEMPTED, Code.STARTING_UP, Code.STALE, Code.UNAUTHORIZED))


def outcome_of(reply: Reply) -> Outcome:
    """What the reply to a command means to a scheduler."""
    if reply.code >= 0:
        return DONE
    message = reply.text or f"status {reply.code}"
    if reply.code == Code.OUTCOME_UNKNOWN:
        return Outcome(Status.UNKNOWN, message)
    if reply.code in _UNREAD:
        return Outcome(Status.UNSENT, message)
    return Outcome(Status.REFUSED, message, passing=reply.code in _PASSING)


def reply_for(outcome: Outcome) -> Reply:
    """The reply that `outcome_of` reads as this outcome."""
    code = {
        Status.DONE: Code.OK,
        Status.REFUSED: Code.RESOURCES if outcome.passing else Code.REFUSED,
        Status.UNKNOWN: Code.OUTCOME_UNKNOWN,
        Status.UNSENT: Code.NOT_ATTEMPTED,
    }[outcome.status]
    return Reply(code.value, outcome.message or outcome.status.value)
