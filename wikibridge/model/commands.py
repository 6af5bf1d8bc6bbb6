"""What the scheduler asks of a resource manager, and how that turned out."""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from wikibridge.model.jobs import Placement


class Start(Struct, frozen=True, gc=False):
    job: str
    placement: Placement


class Cancel(Struct, frozen=True, gc=False):
    job: str
    wallclock: bool = False
    """It has outrun its limit."""


class Suspend(Struct, frozen=True, gc=False):
    job: str


class Resume(Struct, frozen=True, gc=False):
    job: str


class Requeue(Struct, frozen=True, gc=False):
    job: str


class Annotate(Struct, frozen=True, gc=False):
    """Show the job's owner why it waits, in the manager's own listing."""

    job: str
    text: str


Command: TypeAlias = Start | Cancel | Suspend | Resume | Requeue | Annotate


class Status(StrEnum):
    DONE = "done"
    REFUSED = "refused"
    """The manager said no, and did nothing."""
    UNKNOWN = "unknown"
    """It may or may not have been carried out; only a report can tell."""
    UNSENT = "unsent"
    """It certainly never reached the manager, so it says nothing about the job."""


class Outcome(Struct, frozen=True, gc=False):
    status: Status
    message: str = ""
    passing: bool = False
    """The refusal is likely to clear by itself, or on other nodes."""


DONE = Outcome(Status.DONE)
