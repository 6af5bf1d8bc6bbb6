"""What the scheduler answers with."""

from typing import Literal

from msgspec import Struct

from wikibridge.errors import WikibridgeError
from wikibridge.model import Command


class Refusal(Struct, frozen=True):
    """Why a job does not start."""

    rule: str
    """A short name for programs, such as MAXPROC, hold or resources."""
    text: str
    """The cause and its numbers, for people."""
    never: bool = False
    """Waiting will not help: the job, the cluster or the settings must change."""


class Decision(Struct, frozen=True, gc=False):
    command: Command
    why: str


class Notice(Struct, frozen=True):
    """Something for the log."""

    level: Literal["info", "warning", "error"]
    event: str
    details: dict[str, object]


class SchedulerError(WikibridgeError):
    """A request that cannot be carried out."""


class NoSuchJobError(SchedulerError):
    """No unfinished job has that id."""
