"""What a plugin can do. A plugin is an object with the methods of one or more of these.

The built-in policies are such objects too. Plugins run inside a pass, so they must not block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from numpy.typing import ArrayLike

from wikibridge.model import Job, Node, Request
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.queue import JobColumns
from wikibridge.scheduler.state.stored import FinishedJob

__all__ = [
    "Admission",
    "Backfill",
    "Bank",
    "Distribution",
    "Gap",
    "JobColumns",
    "NodeChoice",
    "NodeOffer",
    "Observer",
    "Priority",
    "Rule",
]


@runtime_checkable
class Admission(Protocol):
    def admit(self, job: Job) -> Job | Refusal:
        """Validate or amend a job, each time that its manager reports it changed."""


@runtime_checkable
class Priority(Protocol):
    def prioritize(self, jobs: JobColumns, priority: Floats) -> ArrayLike:
        """Return each job's priority, given what the policies before this one made of it."""


@runtime_checkable
class Rule(Protocol):
    def check(self, job: Job, now: int) -> Refusal | None:
        """Say why the job must not start now. `checkjob` asks too, so change nothing."""


@dataclass(slots=True)
class NodeOffer:
    """The nodes that have room for some of a request's tasks, the best so far first."""

    job: Job
    request: Request
    start: int
    """Now, or later if this is for a reservation."""
    end: int
    indices: Ints
    """Their positions in the columns of `table`."""
    room: Ints
    """The tasks that fit on each."""
    affinity: Ints
    """1 inside a reservation that draws the job, -1 inside one that is its last resort."""
    table: NodeTable

    @property
    def nodes(self) -> list[Node]:
        return [self.table.nodes[index] for index in self.indices.tolist()]


@runtime_checkable
class NodeChoice(Protocol):
    def score_nodes(self, offer: NodeOffer) -> ArrayLike:
        """Score each node: the highest is used first, and one scored -inf is not used."""


@runtime_checkable
class Distribution(Protocol):
    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> Sequence[int]:
        """Share the tasks among the chosen nodes: at least 1 each, and no more than its room."""


@dataclass(slots=True)
class Gap:
    """What backfill has to work with."""

    procs: int
    """Free now."""
    windows: Callable[[], Ints]
    """The seconds until each moment at which a reservation takes some of them, ascending."""


@runtime_checkable
class Backfill(Protocol):
    def backfill(self, jobs: JobColumns, gap: Gap) -> ArrayLike:
        """Return the positions of the jobs to try, in order. They arrive in order of priority.

        The planner still checks each start, so no answer can delay a reservation.
        """


@runtime_checkable
class Observer(Protocol):
    def job_finished(self, job: FinishedJob, user: int) -> None:
        """Learn from a run. Recent history is replayed when the plugin is loaded."""


@runtime_checkable
class Bank(Protocol):
    """Amounts are processor-seconds. A job is known by its manager and its id."""

    def funds(self, account: str) -> float:
        """What the account can still promise."""

    def lien(self, manager: str, job: str, account: str, amount: float) -> None:
        """Set the amount aside for a job that is starting."""

    def debit(self, manager: str, job: str, account: str, amount: float) -> None:
        """Drop the job's lien, if any, and charge the amount, which may be 0."""
