"""What is read of a job: a row of squeue's, and the little that only scontrol shows.

Owners write a job's name and comment, and can put in them anything that these commands print.
So squeue's columns are separated by a secret, and scontrol's record of a job is believed only
if that job was asked for, and it was shown once.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from wikibridge.adapters.slurm.text import duration, megabytes, number, plain
from wikibridge.model import JobState

_STATES = {
    **dict.fromkeys(["PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD"], JobState.IDLE),
    **dict.fromkeys(["RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"], JobState.IDLE),
    # A job that is completing holds its nodes until its epilog ends.
    **dict.fromkeys(["RUNNING", "COMPLETING", "CONFIGURING", "RESIZING"], JobState.RUNNING),
    **dict.fromkeys(["SIGNALING", "STOPPED"], JobState.RUNNING),
    "SUSPENDED": JobState.SUSPENDED,
    **dict.fromkeys(["COMPLETED", "FAILED", "STAGE_OUT"], JobState.COMPLETED),
    **dict.fromkeys(["CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"], JobState.REMOVED),
    **dict.fromkeys(["BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "REVOKED"], JobState.REMOVED),
}


class Ask(Struct, frozen=True, gc=False, cache_hash=True):
    """The resources that a job asks for. Jobs that ask alike share one."""

    tasks: int
    cpus_per_task: int
    tasks_per_node: int
    tasks_per_core: int
    threads_per_core: int
    least_cpus: int
    """This and the next are for each node."""
    least_disk: int
    memory: int
    features: str
    contiguous: bool
    switches: int
    switch_wait: int
    tres: str
    """Its totals, with the fewest nodes allowed. Once it runs, what it was given."""
    likely_nodes: int
    """Slurm's guess at how many nodes it will take."""
    tres_per_job: str
    tres_per_node: str
    tres_per_socket: str
    tres_per_task: str
    cpus_per_tres: str
    memory_per_tres: str
    shown_most_nodes: str
    """This and the next only show that a job's details have changed."""
    shown_sharing: str


class NodePart(Struct, frozen=True, gc=False):
    """What a job was given on each of some nodes."""

    nodes: str
    cpus: int
    memory: int
    gres: str


class Details(Struct, frozen=True, gc=False):
    """What only scontrol shows. These defaults stand if it cannot be told from an owner's text."""

    array_tasks: str = ""
    array_limit: int = 0
    reason: str = ""
    asked_tres: str = ""
    most_nodes: int = 0
    memory_per_cpu: bool = False
    exclusive: str = ""
    """NODE, USER, MCS or TOPO."""
    cron: bool = False
    suspend_time: int = 0
    run_before_suspend: int = 0
    parts: tuple[NodePart, ...] = ()
    excluded_nodes: str = ""
    tasks_per_gres: int = 0


class JobRecord(Struct, frozen=True, gc=False):
    number: int
    """Slurm's own number. Each task that is split from an array gets a new one."""
    state: str
    array_tasks: str
    """One task's index, or the tasks that still wait as one record."""
    restarts: int
    dependency: str
    reason: str
    priority: int
    nice: int
    admin_comment: str
    array: int
    user: str
    group: str
    account: str
    qos: str
    association: int
    partition: str
    reservation: str
    licences: str
    required_nodes: str
    prefer: str
    batch: bool
    requeues: bool
    submit_time: int
    eligible_time: int
    deadline: int
    time_limit: int
    least_time: int
    start_time: int
    end_time: int
    exit_code: int
    nodes: str
    leader: int
    """The number of a heterogeneous job's first component."""
    name: str
    ask: Ask
    details: Details = Details()
    recounts: bool = False
    """Whether this release counts a job's tasks afresh at every update."""

    @property
    def phase(self) -> JobState | None:
        """None for a state that is not known."""
        return _STATES.get(self.state)

    @property
    def waits(self) -> bool:
        return self.phase is JobState.IDLE

    @property
    def is_array(self) -> bool:
        """Whether it stands for several waiting tasks."""
        return bool(self.array_tasks) and not self.array_tasks.isdecimal()

    @property
    def follows(self) -> bool:
        """Whether it is a later component of a heterogeneous job."""
        return self.leader not in (0, self.number)

    @property
    def id(self) -> str:
        """What names exactly this record to Slurm: an array's number names all its tasks."""
        if self.is_array:
            return f"{self.array}_[{self.array_tasks.partition('%')[0]}]"
        return f"{self.array}_{self.array_tasks}" if self.array_tasks else str(self.number)


def _exit_code(text: str) -> int:
    """As a shell gives it. 22.05 prints a wait status, and later releases `code:signal`."""
    code, colon, signal = text.partition(":")
    status = number(code) << 8 | number(signal) if colon else number(code)
    return 128 + (status & 127) if status & 127 else status >> 8 & 255


def _threads(text: str) -> int:
    return number(text.rpartition(":")[2])


def _truth(text: str) -> bool:
    return text == "1"


_Columns = tuple[tuple[str, Callable[[str], Any]], ...]
_OF_RECORD: _Columns = (
    *(("JobID", int), ("State", str), ("ArrayTaskID", plain), ("RestartCnt", int)),
    *(("Dependency", plain), ("Reason", str), ("PriorityLong", int), ("Nice", int)),
    *(("admin_comment", plain), ("ArrayJobID", int), ("UserName", str), ("GroupName", str)),
    *(("Account", plain), ("QOS", plain), ("AssocID", number), ("Partition", str)),
    *(("Reservation", plain), ("Licenses", plain), ("ReqNodes", plain), ("Prefer", plain)),
    *(("BatchFlag", lambda text: text != "0"), ("Requeue", _truth), ("SubmitTime", number)),
    *(("EligibleTime", number), ("Deadline", number), ("TimeLimit", duration)),
    *(("MinTime", duration), ("StartTime", number), ("EndTime", number)),
    *(("exit_code", _exit_code), ("NodeList", plain), ("HetJobID", number), ("Name", str)),
)
_OF_ASK: _Columns = (
    *(("NumTasks", int), ("cpus-per-task", number), ("NTPerNode", number)),
    *(("NTPerCore", number), ("sct", _threads), ("MinCPUs", number), ("MinTmpDisk", megabytes)),
    *(("MinMemory", megabytes), ("Feature", plain), ("Contiguous", _truth)),
    *(("ReqSwitch", number), ("Wait4Switch", duration), ("tres-alloc", plain)),
    *(("NumNodes", number), ("tres-per-job", plain), ("tres-per-node", plain)),
    *(("tres-per-socket", plain), ("tres-per-task", plain), ("cpus-per-tres", plain)),
    *(("mem-per-tres", plain), ("MaxNodes", str), ("OverSubscribe", str)),
)
COLUMNS = tuple(name for name, _ in _OF_RECORD + _OF_ASK)
BRIEF_COLUMNS = COLUMNS[:6]
"""What Slurm changes by itself."""
STATE_COLUMNS = COLUMNS[:3]
"""What slurmctld can list without packing whole records, from 24.05."""


def read_record(values: Sequence[str]) -> JobRecord:
    """Read a row of COLUMNS. Raises ValueError."""
    if len(values) != len(COLUMNS):
        raise ValueError(f"it has {len(values)} columns, not {len(COLUMNS)}")
    fields = [read(text) for (_, read), text in zip(_OF_RECORD, values, strict=False)]
    return JobRecord(*fields, _read_ask(tuple(values[len(_OF_RECORD) :])))  # type: ignore[call-arg]


@lru_cache(maxsize=4096)
def _read_ask(values: tuple[str, ...]) -> Ask:
    return Ask(*[read(text) for (_, read), text in zip(_OF_ASK, values, strict=True)])


_JOB = re.compile(r"^(?:scontrol: )*JobId=(\d{1,18}) ", re.MULTILINE)
_HEAD = re.compile(r"(?:ArrayJobId=\d+ ArrayTaskId=(\S+) (?:ArrayTaskThrottle=(\d{1,18}) )?)?")
_STATE = " JobState="
_BODY = re.compile(
    r"\S+ Reason=(?P<reason>\S*) .*?(?P<cron> CronJob=Yes .*?)? SuspendTime=(?P<suspended>\S+)"
    r" SecsPreSuspend=(?P<before>\d{1,18}) .*? ExcNodeList=(?P<excluded>.*?) NodeList=.*?"
    r" NumNodes=\d{1,18}(?:-(?P<most>\d{1,18}))?.*? (?:Req)?TRES=(?P<tres>\S*) (?P<parts>.*?)"
    r" MinCPUsNode=\d{1,18} MinMemory(?P<per>\w+)=.*? OverSubscribe=(?P<shared>\S+)"
    r"(?: Exclusive=(?P<exclusive>\S+))? Contiguous="
)
_SURE_BODY = re.compile(rf"{_STATE}\S+ Reason=\S* (?:FailedNode=\S* )?Dependency=")
_PART = re.compile(r" Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d{1,18}) GRES=(\S*)")
_TASKS_PER_GRES = re.compile(r" NtasksPerTRES=(\d{1,5})\b")
_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def read_details(text: str) -> dict[int, Details]:
    """Read `scontrol -d -o show job`. A job whose text seems to hold two records is left out."""
    found: dict[int, list[Details]] = {}
    pieces = _JOB.split(text)
    for job, piece in zip(pieces[1::2], pieces[2::2], strict=True):
        starts = [each.start() + len(_STATE) for each in _SURE_BODY.finditer(piece)]
        if len(starts) == 1 and (body := _BODY.match(piece, starts[0])):
            found.setdefault(int(job), []).append(_details(piece, body))
    return {job: each[0] for job, each in found.items() if len(set(each)) == 1}


def _details(piece: str, body: re.Match[str]) -> Details:
    head = _HEAD.match(piece)
    assert head
    # Before 26.05, OverSubscribe also said how exclusive a job is.
    exclusive = body["exclusive"] or {"NO": "NODE"}.get(body["shared"], body["shared"])
    parts = (
        NodePart(nodes, _count_cpus(cpus), int(memory), gres)
        for nodes, cpus, memory, gres in _PART.findall(body["parts"])
    )
    return Details(
        array_tasks=head[1] or "",
        array_limit=int(head[2] or 0),
        reason=body["reason"],
        asked_tres=plain(body["tres"]),
        most_nodes=int(body["most"] or 0),
        memory_per_cpu=body["per"] == "CPU",
        exclusive=exclusive if exclusive in ("NODE", "USER", "MCS", "TOPO") else "",
        cron=bool(body["cron"]),
        suspend_time=number(body["suspended"]),
        run_before_suspend=int(body["before"]),
        parts=tuple(parts),
        excluded_nodes=plain(body["excluded"]),
        tasks_per_gres=max(map(int, _TASKS_PER_GRES.findall(piece)), default=0),
    )


def _count_cpus(ids: str) -> int:
    return sum(int(last or first) - int(first) + 1 for first, last in _SPAN.findall(ids))
