"""What the scheduler needs to find again after a restart.

These types are the stored format: a field may be added with a default, never renamed or removed.
Defaults are left out, those of a `Job` too, so they never change.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct

from wikibridge.model import Job, Placement
from wikibridge.model.allocation import GPU, Allocation, requests_for

R = TypeVar("R")
Hook = Literal["lien", "debit"]
BankEntry = tuple[str, str, str, float]
"""Manager, job, account and amount."""


class Overrides(Struct, frozen=True, tag="Marks", omit_defaults=True, gc=False):
    """What commands and refusals have set on a job."""

    manager: str
    job: str
    owner: str = ""
    """A manager that reuses the id for another user's job does not pass these on."""
    holds: frozenset[str] = frozenset()
    """Any of user, system and batch."""
    hold_message: str = ""
    system_priority: int | None = None
    relative_priority: int = 0
    qos: str = ""
    account: str = ""
    """The fallback account, once the bank has moved the job to it."""
    deferred_until: int = 0
    defer_message: str = ""
    deferrals: int = 0
    refusals: int = 0
    refused_nodes: tuple[str, ...] = ()
    met_dependencies: frozenset[str] = frozenset()
    vanished_dependencies: frozenset[str] = frozenset()
    """Only in state of version 1: the jobs that it waits for, and that left no exit status."""
    preempted: bool = False
    counts_from: int = 0
    """When its wait began, for priority, once a hold or the like has interrupted that."""
    barred_since: int = 0
    awaited_jobs: frozenset[str] = frozenset()
    """Those of its dependencies that were unfinished. One that is gone after a restart ended."""
    cancelled_until: int = 0
    """It was cancelled, so until then a report that it waits is taken to be stale."""


class StoredRun(Struct, frozen=True, tag="Run", omit_defaults=True, gc=False):
    """A job that has been started, or may have been, and is not yet charged."""

    manager: str
    job: Job
    placement: Placement
    start: int
    confirmed: bool = False
    """The manager has reported it running."""
    backfilled: bool = False
    suspended_for: int = 0
    suspended_since: int = 0
    extension: int = 0
    """Added to the planned length of a job that has no limit."""
    refused_stop: str = ""
    """A way of preempting it that its manager has refused."""
    gres: tuple[tuple[str, str, int], ...] = ()
    """The node, planner's name and amount of each generic resource on which it is booked."""
    equivalents: float = 0
    """What it is worth with those. After a restart, it stands in until the nodes are reported."""


class AdminReservation(Struct, frozen=True, tag=True, omit_defaults=True):
    """Nodes set aside with `setres`. Any one of the access lists admits a job."""

    name: str
    manager: str
    nodes: tuple[str, ...]
    start: int
    end: int
    resources: tuple[tuple[str, int], ...] = ()
    """Procs, memory, disk or swap on each node; empty for whole nodes."""
    users: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    by_name: bool = False
    """Only the jobs that name it may use it."""
    charge_account: str = ""
    owner: str = ""
    """Who made it."""


class FairshareWindow(Struct, frozen=True, tag=True):
    """Usage in one interval. Keys are like `user:alice`; `total` is everyone's."""

    start: int
    until: int
    """Usage is counted up to this moment."""
    usage: dict[str, float]


class Balance(Struct, frozen=True, tag=True):
    account: str
    deposited: float = 0.0
    spent: float = 0.0


class Lien(Struct, frozen=True, tag=True):
    manager: str
    job: str
    account: str
    amount: float


class BankCall(Struct, frozen=True, tag=True):
    """A lien or a debit for a plugin's bank that is being left alone because it hung."""

    number: int
    hook: Hook
    arguments: BankEntry


class Pause(Struct, frozen=True, tag=True):
    """Present while an administrator has scheduling stopped."""


class StoredEnding(Struct, frozen=True, tag=True):
    """How a job ended, where its history does not tell all that its dependents need."""

    manager: str
    job: str
    succeeded: bool | None
    queue_time: int
    attempts: int
    noticed: int
    vanished: bool
    start_time: int = 0


class ClockReading(Struct, frozen=True, tag=True):
    """How the wall clock stood to the monotonic one, to find a step made while no daemon ran."""

    boot: str = ""
    """Names the boot of the machine. Readings of different boots cannot be compared."""
    offset: float = 0.0
    """The wall clock less the monotonic one."""
    stepped: int = 0
    """The sum of all steps during this boot. A clock that went forward may still be wrong."""


class FinishedJob(Struct, frozen=True, omit_defaults=True):
    """One run of a job, or a job that ended without running (`start` is 0)."""

    manager: str
    id: str
    state: str
    """Completed, Removed or Requeued."""
    user: str
    group: str
    account: str
    job_class: str
    qos: str
    procs: int
    nodes: int
    memory: int
    wclimit: int
    queue_time: int
    start: int
    end: int
    exit_code: int | None = None
    backfilled: bool = False
    charge: float = 0.0
    name: str = ""
    failure: str = ""
    """Why it failed, if its manager says."""
    gpus: int = 0
    """Of all types. It is 0 for the jobs that release 0.1 recorded."""

    @property
    def held(self) -> Allocation:
        """Few jobs ask for a number of nodes, so that is kept only to share out GPUs."""
        return Allocation(self.procs, self.nodes if self.gpus else 0, self.memory, self.gpus)

    def as_job(self, gpu: str = GPU) -> Job:
        """A waiting job that asks for the same again. `gpu` is what the nodes call a GPU."""
        return Job(
            self.id,
            user=self.user,
            group=self.group,
            account=self.account,
            job_class=self.job_class,
            qos=self.qos,
            name=self.name,
            wclimit=self.wclimit,
            queue_time=self.queue_time,
            requests=requests_for(self.held, gpu),
        )


ClusterRecord: TypeAlias = Overrides | StoredRun | AdminReservation | StoredEnding
Record: TypeAlias = (
    ClusterRecord | FairshareWindow | Balance | Lien | BankCall | Pause | ClockReading
)


class LastSeen(Struct, frozen=True, gc=False):
    """What is known of a job at its end, beyond its history. This is never stored."""

    job: Job
    report: Job
    """The last one, which may say little more than that it ended."""
    placement: Placement


class Changes(Struct, frozen=True):
    """What to store in one transaction. A record of None deletes its key."""

    records: dict[str, Record | None]
    finished: list[FinishedJob]
    retracted: Sequence[FinishedJob] = ()
    """Rows of earlier changes that have proved untrue. They go before `finished` is added."""
    last_seen: Mapping[tuple[str, str], LastSeen] = {}
    """By manager and job, for the rows of `finished` that are not corrections."""


class Saved(Struct, frozen=True):
    """What a store gives back: every record, and the latest finished jobs, oldest first."""

    records: Sequence[Record] = ()
    finished: Sequence[FinishedJob] = ()

    def of_type(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]


class Journal:
    """Collects changes until the daemon takes them."""

    def __init__(self) -> None:
        self.records: dict[str, Record | None] = {}
        self.finished: list[FinishedJob] = []
        self.last_seen: dict[tuple[str, str], LastSeen] = {}
        self._retracted: list[FinishedJob] = []

    def retract(self, jobs: Sequence[FinishedJob]) -> None:
        """Take finished jobs out of the history again."""
        untrue, pending = set(map(id, jobs)), set(map(id, self.finished))
        self.finished = [job for job in self.finished if id(job) not in untrue]
        self._retracted += [job for job in jobs if id(job) not in pending]

    def take(self) -> Changes:
        changes = Changes(self.records, self.finished, self._retracted, self.last_seen)
        self.records, self.finished, self._retracted, self.last_seen = {}, [], [], {}
        return changes
