"""What the client commands are told, which is also their `--json`.

Times are epoch seconds, durations seconds, and memory, disk and swap MB.
"""

from typing import Literal

from msgspec import Struct, field

from wikibridge.control.requests import Credential, Section


class Usage(Struct):
    """Of the nodes that are up or still hold jobs."""

    procs: int = 0
    active_procs: int = 0
    nodes: int = 0
    active_nodes: int = 0
    gpus: int = 0
    active_gpus: int = 0
    warnings: list[str] = []
    """What keeps the scheduler from starting jobs, or makes its view stale."""


class LikelyStart(Struct, gc=False):
    """Four jobs in five start between `low` and `high`."""

    start: int
    low: int
    high: int
    rough: bool = False
    """Too far off to be played forward in full, so the range may hold less often."""


class RequestView(Struct):
    tasks: int
    nodes: int
    tasks_per_node: int
    per_task: dict[str, int]
    per_node: dict[str, int]
    conditions: dict[str, str]
    """What a node must be: features, arch, hosts and so on."""


class JobRow(Struct, gc=False, omit_defaults=True):
    id: str
    state: str
    user: str
    wclimit: int
    section: Section
    manager: str
    name: str
    group: str
    account: str
    job_class: str = field(name="class")
    qos: str
    procs: int
    queue_time: int
    priority: float | None
    """None for a job that is not competing for nodes."""
    backfilled: bool
    rule: str
    reason: str
    never: bool
    reserved_start: int = 0
    start_time: int = 0
    end_time: int = 0
    """When it reaches its limit."""
    partition: str = ""
    nodes: tuple[str, ...] = ()
    cpu_seconds: int = 0
    limit_start: int = 0
    """When it starts if every job runs to its limit. It and the rest come only if asked for."""
    limit_basis: str = ""
    """How that was found, or why it was not."""
    likely: LikelyStart | None = None
    likely_basis: str = ""
    gpus: int = 0
    first_request: RequestView | None = None
    """Only if asked for."""


class Named(Struct):
    jobs: list[str]
    """As ID@MANAGER. A word that names no array stands for itself."""
    is_one: bool
    warnings: list[str] = []


class JobDetail(JobRow, kw_only=True, omit_defaults=False, tag="unfinished", tag_field="kind"):
    requests: list[RequestView]
    allocation: dict[str, int]
    """Tasks by node."""
    reserved_nodes: list[str] = []
    """Those that are kept for it while it waits."""
    eligible_for: int
    start_date: int
    holds: list[str]
    flags: list[str]
    partitions: list[str] | None
    reservation: str
    depends: list[str]
    system_priority: int | None
    equivalents: float
    bypass: int
    attempts: int
    extra: dict[str, str]
    """The manager's other fields, for the owner and administrators."""
    availability: dict[str, str]
    """If asked for: each node, and whether it could take a task now or else why not."""


class EndedJob(Struct, tag="finished", tag_field="kind"):
    id: str
    state: str
    user: str
    wclimit: int
    manager: str
    name: str
    group: str
    account: str
    job_class: str = field(name="class")
    qos: str
    procs: int
    queue_time: int
    start_time: int
    end_time: int
    exit_code: int | None
    backfilled: bool
    charge: float
    ending: str
    failure: str
    """In the words of its manager, if that has any."""


class Estimate(Struct):
    id: str
    procs: int
    wclimit: int
    start: int | None
    """None if it cannot be known."""
    basis: str
    jobs_ahead: int
    started: bool
    partition: str
    nodes: tuple[str, ...]
    likely: LikelyStart | None = None
    likely_basis: str = ""
    """What the likely start was learnt from, or why there is none."""


class Resource(Struct, gc=False):
    configured: int
    dedicated: int
    available: int


class NodeRow(Struct):
    name: str
    manager: str
    state: str
    resources: dict[str, Resource]
    speed: float
    load: float
    os: str
    arch: str
    partition: str
    node_type: str
    features: list[str]
    networks: list[str]
    classes: dict[str, Resource]
    jobs: list[str]
    reservations: int
    rests_until: int
    note: str
    gpus: Resource | None = None
    """Of all types."""


class NodeUse(Struct, gc=False):
    name: str
    manager: str
    state: str
    memory: int
    up: float
    """This and `busy` are shares of the time for which this daemon has known the node."""
    busy: float


class CredentialRow(Struct):
    kind: Credential
    name: str
    priority: int
    flags: list[str]
    qos_default: str
    qos_list: str
    partition_list: str
    target: float
    limits: dict[str, str]
    """Those in force, as the config writes them: MAXJOB may be `20,30`."""
    inherited: list[str]
    """The attributes that it has only from DEFAULT."""
    running: dict[str, int]
    """What counts against MAXJOB, MAXPROC and MAXNODE."""
    service: tuple[float, int, float, float]
    """A QOS's QTWEIGHT, QTTARGET, XFWEIGHT and XFTARGET."""
    admits: list[tuple[Credential, str]]
    """For a QOS, those whose QDEF or QLIST names it."""


class Schedule(Struct):
    """What SRCFG says of a standing reservation. Times are from the start of its period."""

    tasks: int
    start: int
    end: int
    days: list[int]
    """Monday is 0."""


class ReservationRow(Struct):
    id: str
    manager: str
    kind: Literal["job", "standing", "administrative", "manager"]
    job_state: str
    start: int
    end: int | None
    """None if it has no end."""
    procs: dict[str, int]
    """By node."""
    partition: str
    access: list[str] = []
    flags: list[str] = []
    credentials: list[str] = []
    """Those of its job."""
    per_task: dict[str, int] = {}
    """Empty where a task is a whole node."""
    hosts: tuple[str, ...] = ()
    """A standing reservation's HOSTLIST."""
    schedule: Schedule | None = None
    clashes: list[str] = []
    """If asked for: the jobs that it does not admit, but whose limits let them run into it."""


class Reserved(Struct):
    name: str
    manager: str
    start: int
    end: int | None
    procs: dict[str, int]
    warnings: list[str]


class Window(Struct):
    procs: int
    nodes: int
    duration: int | None
    """None for no limit."""
    gpus: int = 0
    """Those that are free for as long, on the same nodes."""
    unshared_procs: int = 0
    """Those on nodes where every processor that is free now stays free for as long."""


class FreeNode(Struct):
    name: str
    procs: int
    memory: int
    disk: int
    swap: int
    duration: int | None
    gpus: int = 0


class Offer(Struct):
    """What one job could have at once in a partition: the widest window first."""

    manager: str
    partition: str
    windows: list[Window] = []
    nodes: list[FreeNode] = []
    reason: str = ""
    """Why there is no window."""


class Component(Struct, gc=False):
    name: str
    value: float
    parts: dict[str, float]


class PriorityRow(Struct, gc=False):
    id: str
    manager: str
    priority: float
    set_by_hand: bool
    components: list[Component]
    other: float
    """What the floor of 1, the queue policy, plugins and `setspri` add."""


class Share(Struct):
    kind: Credential
    name: str
    percent: float
    target: str
    windows: list[float | None]
    """Its percentage of each window's usage, the current one first."""
    excess: float = 0
    """How far it is over its target, as a part of the target. A floor cannot be exceeded."""


class FairshareTable(Struct):
    policy: str
    interval: int
    depth: int
    decay: float
    totals: list[float]
    """Everyone's usage in each window, the current one first."""
    shares: list[Share]


class Statistics(Struct):
    """Work is in processor-seconds. All from `jobs` on is about the runs that have ended."""

    name: str
    target: str = ""
    waiting_jobs: int = 0
    waiting_work: float = 0
    running_jobs: int = 0
    running_procs: int = 0
    running_work: float = 0
    eligible_jobs: int = 0
    """Those of the waiting that compete for nodes. Only the total has it."""
    waiting_gpus: int = 0
    running_gpus: int = 0
    jobs: int = 0
    successful: int = 0
    backfilled: int = 0
    requeued: int = 0
    requested: float = 0
    dedicated: float = 0
    gpu_seconds: float = 0
    mean_wait: float = 0
    max_wait: float = 0
    mean_xfactor: float = 0
    max_xfactor: float = 0
    accuracy: float = 0
    """The mean share of its limit that a job used."""
    first_start: int = 0


class Account(Struct):
    """In processor-seconds."""

    account: str
    deposited: float
    spent: float
    reserved: float
    available: float
    liens: dict[str, float]
    """By job."""


class Result(Struct):
    id: str
    ok: bool
    message: str
