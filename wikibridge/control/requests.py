"""What the client commands ask. A listing is answered in parts, each a list of rows."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, field

from wikibridge.control.messages import Query

Name: TypeAlias = Annotated[str, Meta(max_length=256)]
Names: TypeAlias = Annotated[tuple[Name, ...], Meta(max_length=1000)]
Seconds: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 37)]
Amount: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 36)]
Section: TypeAlias = Literal["active", "idle", "blocked"]
Hold: TypeAlias = Literal["user", "system", "batch"]
Credential: TypeAlias = Literal["user", "group", "account", "class", "qos"]
Comparison: TypeAlias = Literal[">=", ">", "==", "<", "<="]


class ShowUsage(Query, frozen=True):
    """Answered by a Usage."""


class ShowQueue(Query, frozen=True):
    """Lists JobRows: for each manager the active jobs, then the eligible in order, then others."""

    sections: frozenset[Section] = frozenset(("active", "idle", "blocked"))
    where: dict[Credential, Name] = field(default_factory=dict)
    partition: Name = ""
    forecast: bool = False
    """Say when each waiting job will start."""
    requests: bool = False
    """Give each job's first request."""


class NameJobs(Query, frozen=True):
    """Answered by a Named: what a word stands for, which may be an array or a range of one."""

    job: Name
    strict: bool = True
    """Otherwise a word that is at fault stands for itself."""
    ended_too: bool = True


class CheckJob(Query, frozen=True):
    """Answered by a JobDetail, or an EndedJob."""

    job: Name
    verbose: bool = False


class ShowStart(Query, frozen=True):
    """Answered by an Estimate."""

    job: Name
    procs: Amount = 0
    """With the rest, describes a job that might be submitted, in case none has that name."""
    duration: Seconds = 0
    user: Name = ""
    group: Name = ""


class ShowNodes(Query, frozen=True):
    """Lists NodeRows."""

    node: Name = ""


class ShowNodeUse(Query, frozen=True):
    """Lists NodeUses."""


class ShowCredentials(Query, frozen=True):
    """Lists CredentialRows."""

    kind: Credential
    name: Name = ""


class ShowReservations(Query, frozen=True):
    """Lists ReservationRows."""

    name: Name = ""
    node: Name = ""
    clashes: bool = False
    """Name the running jobs that are in each one's way."""


class ShowBackfill(Query, frozen=True):
    """Answered by a list of Offers to a job of this description."""

    user: Name = ""
    group: Name = ""
    account: Name = ""
    job_class: Name = ""
    qos: Name = ""
    partition: Name = ""
    features: Names = ()
    node_memory: tuple[Comparison, Amount] | None = None
    task_memory: Amount = 0
    duration: Seconds = 0
    procs: Amount = 0
    nodes: Amount = 0
    by_node: bool = False


class ShowPriorities(Query, frozen=True):
    """Lists PriorityRows."""


class ShowWeights(Query, frozen=True):
    """Answered by the priority components in use, as a list of Components of weights."""


class ShowFairshare(Query, frozen=True):
    """Answered by a FairshareTable."""


class ShowStatistics(Query, frozen=True):
    """Answered by a list of Statistics: one for each credential, or one for everything."""

    by: Credential | None = None
    since: Seconds = 0


class ShowConfig(Query, frozen=True):
    """Answered by names and their values."""

    everything: bool = False


class ShowBalances(Query, frozen=True):
    """Answered by a list of Accounts."""

    accounts: Names = ()


class JobChange(Query, frozen=True):
    """Each of these is answered by a list of Results, one for each job."""

    jobs: tuple[Name, ...]


class CancelJobs(JobChange, frozen=True):
    pass


class SetHold(JobChange, frozen=True):
    holds: frozenset[Hold] = frozenset()
    """Empty for a batch hold from an administrator, or a user hold from the owner."""
    message: Name = ""


class ReleaseHold(JobChange, frozen=True):
    holds: frozenset[Hold] = frozenset()
    """Empty for all."""


class SetPriority(JobChange, frozen=True):
    priority: int
    relative: bool = False


class SetQos(JobChange, frozen=True):
    qos: Name


class RunJob(JobChange, frozen=True):
    nodes: tuple[Name, ...] = ()
    partition: Name = ""
    ignore_policies: bool = False
    ignore_reservations: bool = False
    clear: bool = False


class ControlJobs(JobChange, frozen=True):
    action: Literal["suspend", "resume", "requeue"]


class SetReservation(Query, frozen=True):
    """Answered by a list of Reserved, one for each manager that has some of the nodes."""

    hosts: tuple[Name, ...] = ("ALL",)
    tasks: Amount = 0
    start: Seconds = 0
    end: Seconds = 0
    """This and `duration` are 0 for a reservation without an end."""
    duration: Seconds = 0
    name: Name = ""
    manager: Name = ""
    partition: Name = ""
    features: Names = ()
    resources: dict[Literal["procs", "memory", "disk", "swap"], Amount] = field(
        default_factory=dict
    )
    access: dict[Credential, Names] = field(default_factory=dict)
    by_name: bool = False
    charge_account: Name = ""


class ReleaseReservations(Query, frozen=True):
    """Answered by a list of Results."""

    names: Names


class Deposit(Query, frozen=True):
    """Answered by the Account. A negative amount withdraws."""

    account: Name
    amount: Annotated[float, Meta(ge=-1e15, le=1e15)]


class ChangeParameter(Query, frozen=True):
    line: Annotated[str, Meta(max_length=100_000)]


class ControlScheduler(Query, frozen=True):
    """Answered by a list of warnings."""

    action: Literal["pause", "resume", "reload", "stop"]
