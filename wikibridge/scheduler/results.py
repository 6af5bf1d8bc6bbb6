"""What the scheduler answers with."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from wikibridge.errors import WikibridgeError
from wikibridge.model import Command, Job


class Refusal(Struct, frozen=True):
    """Why a job does not start."""

    rule: str
    """A short name for programs, such as MAXPROC, hold or resources."""
    text: str
    """The cause and its numbers, for people."""
    never: bool = False
    """Waiting will not help: the job, the cluster or the settings must change."""
    retry_at: int = 0
    """When to ask again even if nothing else has happened; 0 for no such time."""


class Decision(Struct, frozen=True, gc=False):
    """A command for a resource manager, and the reason for the log."""

    command: Command
    why: str
    by_hand: bool = False
    """A person asked for it, so it is sent even while scheduling is paused."""


class JobName(Struct, frozen=True):
    """An unfinished job that a command names."""

    manager: str
    id: str
    owner: str

    @property
    def full(self) -> str:
        return f"{self.id}@{self.manager}"


class Glance(Struct, frozen=True, gc=False):
    job: Job
    started: bool
    backfilled: bool


class Release(Struct, frozen=True):
    """What became of a job's holds."""

    anything: bool
    """Whether there was a hold or a deferral to release."""
    holds: frozenset[str]
    """This and the next two are what remains."""
    deferred: bool
    held_by_manager: bool
    barrier: str
    """Why it cannot be considered even so, if it cannot."""


class Notice(Struct, frozen=True):
    """Something for the log."""

    level: Literal["info", "warning", "error"]
    event: str
    details: dict[str, object]


class SchedulerError(WikibridgeError):
    """A request that cannot be carried out."""


class NoSuchJobError(SchedulerError):
    """No unfinished job has that id."""


class JobsFailedError(Exception):
    """The scheduler failed on these jobs. That is a bug, and their cluster must be rebuilt."""

    def __init__(self, errors: Mapping[Job, Exception]) -> None:
        super().__init__(f"failed on job {', '.join([job.id for job in errors][:5])}")
        self.errors = errors
