"""What plugins implement, and the views that they are given. docs/plugins.md is the guide.

A plugin is an object with the methods of one or more of these protocols; the built-in policies
are such objects too. The views are read-only: jobs and nodes are frozen, and every array is the
plugin's own copy, so nothing that it does to them reaches the scheduler.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

from msgspec import Struct
from numpy.typing import ArrayLike

from wikibridge.model import Job, Node, Placement, Request
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.stored import FinishedJob


class RunningJob(Struct, frozen=True):
    manager: str
    job: Job
    placement: Placement
    procs: int
    """The processors that it holds, which on whole nodes are more than it asked for."""
    start: int
    end: int
    """When it reaches its limit."""
    suspended: bool


class Running(Protocol):
    """The jobs that hold nodes, under any manager, including those started earlier this cycle."""

    def __iter__(self) -> Iterator[RunningJob]: ...

    def __len__(self) -> int: ...

    @property
    def procs(self) -> int:
        """The sum of their processors. It costs no walk through the jobs."""


class JobColumns:
    """Some waiting jobs, as one array for each of their figures."""

    def __init__(self, jobs: Jobs, running: Running) -> None:
        self._jobs, self.now, self.running = jobs, jobs.now, running

    def __len__(self) -> int:
        return len(self._jobs.rows)

    @cached_property
    def jobs(self) -> list[Job]:
        """The jobs themselves. On a long queue the arrays are far quicker."""
        return [record.job for record in self._jobs.records()]

    @property
    def cluster_size(self) -> Mapping[str, float]:
        """The procs, memory, disk and swap of all the manager's nodes."""
        return self._jobs.cluster_size

    @property
    def free_procs(self) -> int:
        """The processors that nothing uses, on those of the manager's nodes that are up."""
        return self._jobs.free_procs

    @property
    def waited(self) -> Ints:
        """Seconds in the queue, as JOBPRIOACCRUALPOLICY counts them."""
        return self._jobs.waited

    @property
    def wclimit(self) -> Ints:
        return self._jobs.wclimit

    @property
    def duration(self) -> Ints:
        """Seconds for which each is planned to run."""
        return self._jobs.duration

    @property
    def procs(self) -> Ints:
        return self._jobs.procs

    @property
    def nodes(self) -> Ints:
        """0 for a job that asked for no number of nodes."""
        return self._jobs.nodes

    @property
    def memory(self) -> Ints:
        """MB in all."""
        return self._jobs.memory

    @property
    def user(self) -> Ints:
        """A small number for each user, as given to `Observer.job_finished`."""
        return self._jobs.user

    @property
    def equivalents(self) -> Floats:
        """The largest share of any of the cluster's resources, in processors."""
        return self._jobs.equivalents


@dataclass(slots=True)
class NodeOffer:
    """The nodes that have room for some of a request's tasks, the best so far first."""

    job: Job
    request: Request
    start: int
    """Now, or later if this is for a reservation."""
    end: int
    indices: Ints
    """Their places in the manager's listing."""
    room: Ints
    """The tasks that fit on each."""
    affinity: Ints
    """1 inside a reservation that draws the job, -1 inside one that is its last resort."""
    running: Running
    _node_at: Callable[[int], Node]

    @property
    def nodes(self) -> list[Node]:
        return list(map(self._node_at, self.indices.tolist()))


@dataclass(slots=True)
class Gap:
    """What backfill has to work with."""

    procs: int
    """Free now."""
    windows: Callable[[], Ints]
    """The seconds until each moment at which a reservation takes some of them, ascending."""


@runtime_checkable
class Admission(Protocol):
    def admit(self, job: Job) -> Job | Refusal:
        """Validate or amend a job, each time that its manager reports it changed."""


@runtime_checkable
class Duration(Protocol):
    def plan_duration(self, job: Job) -> float | None:
        """Return the seconds for which to plan the job, or None for its limit. This kills none."""


@runtime_checkable
class Priority(Protocol):
    def prioritize(self, jobs: JobColumns, priority: Floats) -> ArrayLike:
        """Return each job's priority, given what the policies before this one made of it."""


@runtime_checkable
class Rule(Protocol):
    def check(self, job: Job, now: int) -> Refusal | None:
        """Say why the job must not start now. `checkjob` asks too, so change nothing."""


class LoadRule(Protocol):
    def check(self, job: Job, now: int, running: Running) -> Refusal | None:
        """A `Rule` whose method has a parameter named `running` is given the running jobs."""


@runtime_checkable
class NodeChoice(Protocol):
    def score_nodes(self, offer: NodeOffer) -> ArrayLike:
        """Score each node: the highest is used first, and one scored -inf is not used."""


@runtime_checkable
class NodeSetChoice(Protocol):
    def choose_nodes(self, offer: NodeOffer) -> ArrayLike | None:
        """Return the positions of the only nodes to use, in order, or None to leave all."""


@runtime_checkable
class Distribution(Protocol):
    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> Sequence[int]:
        """Share the tasks among the chosen nodes: at least 1 each, and no more than its room."""


@runtime_checkable
class Backfill(Protocol):
    def backfill(self, jobs: JobColumns, gap: Gap) -> ArrayLike:
        """Return the positions of the jobs to try, in order. They arrive in order of priority.

        The planner still checks each start, so no answer can delay a reservation.
        """


@runtime_checkable
class StartObserver(Protocol):
    def job_started(self, job: RunningJob) -> None:
        """Learn that a manager has accepted a start, or that a job has started without us."""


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
        """Drop the job's lien, if any, and charge the amount. A negative one is a refund."""


HOOKS = {
    "admit": ("job",),
    "plan_duration": ("job",),
    "prioritize": ("jobs", "priority"),
    "check": ("job", "now"),
    "score_nodes": ("offer",),
    "choose_nodes": ("offer",),
    "distribute": ("job", "request", "room"),
    "backfill": ("jobs", "gap"),
    "job_started": ("job",),
    "job_finished": ("job", "user"),
    "funds": ("account",),
    "lien": ("manager", "job", "account", "amount"),
    "debit": ("manager", "job", "account", "amount"),
}
"""Each with its arguments."""
