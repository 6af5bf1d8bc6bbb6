"""Slurm's JSON, in the shape of 22.05 and in those of 23.02 and later.

Only the fields in use are declared, so two readings of a job compare equal even though
Slurm stamps it at every pass.
"""

from collections.abc import Iterator
from typing import TypeAlias, TypeVar

import msgspec
from msgspec import Raw, Struct

from wikibridge.adapters.base import ManagerError

NO_VALUE = 0xFFFFFFFE
"""This and the number above it are Slurm's marks for "unset" and "infinite"."""
T = TypeVar("T")


class Boxed(Struct, frozen=True, gc=False):
    set: bool = False
    number: int = 0


Number: TypeAlias = int | Boxed | None
Words: TypeAlias = str | tuple[str, ...] | None


def optional(value: Number) -> int | None:
    if isinstance(value, Boxed):
        return value.number if value.set else None
    return None if value is None or value >= NO_VALUE else value


def number(value: Number) -> int:
    """Zero if it is unset or infinite."""
    return optional(value) or 0


def words(value: Words) -> tuple[str, ...]:
    if isinstance(value, str):
        return tuple(value.split(",")) if value else ()
    return value or ()


class _Signal(Struct, frozen=True, gc=False):
    id: Number = None


class ExitCode(Boxed, frozen=True, gc=False):
    """A boxed wait status in 23.02; its two halves from 23.11."""

    return_code: Number = None
    signal: _Signal = _Signal()


class _Socket(Struct, frozen=True, gc=False):
    cores: dict[str, str] = {}


class NodeCores(Struct, frozen=True, gc=False):
    """A job's part of a node, up to 23.11."""

    nodename: str
    sockets: dict[str, _Socket] = {}
    memory_allocated: int = 0


class _Cpus(Struct, frozen=True, gc=False):
    count: int = 0


class _Memory(Struct, frozen=True, gc=False):
    allocated: int = 0


class _NodeCpus(Struct, frozen=True, gc=False):
    """A job's part of a node, from 24.05."""

    name: str
    cpus: _Cpus = _Cpus()
    memory: _Memory = _Memory()


class Allocation(Struct, frozen=True, gc=False):
    allocation: tuple[_NodeCpus, ...] = ()


class Resources(Struct, frozen=True, gc=False):
    nodes: str | Allocation | None = None
    allocated_nodes: tuple[NodeCores, ...] | None = None


class JobName(Struct, frozen=True, gc=False):
    job_id: int
    array_job_id: Number = None
    array_task_id: Number = None

    @property
    def id(self) -> str:
        """A task's own number would not do: the last of an array shares it with the whole."""
        array = number(self.array_job_id)
        if array and (task := optional(self.array_task_id)) is not None:
            return f"{array}_{task}"
        return str(self.job_id)


class JobRecord(JobName, frozen=True, gc=False, kw_only=True):
    job_state: str | tuple[str, ...]
    state_reason: str = ""
    state_description: str = ""
    priority: Number = None
    name: str | None = None
    user_id: int = 0
    user_name: str | None = None
    group_id: int | None = None
    group_name: str | None = None
    account: str | None = None
    qos: str | None = None
    partition: str = ""
    resv_name: str = ""
    licenses: str = ""
    admin_comment: str = ""
    dependency: str = ""
    array_task_string: str = ""
    array_max_tasks: Number = None
    batch_flag: bool = True
    requeue: bool = False
    restart_cnt: int = 0

    submit_time: Number = None
    eligible_time: Number = None
    deadline: Number = None
    time_limit: Number = None
    start_time: Number = None
    end_time: Number = None
    suspend_time: Number = None
    pre_sus_time: Number = None
    exit_code: int | ExitCode | None = None
    nodes: str = ""
    job_resources: Resources | None = None

    tres_req_str: str = ""
    cpus: Number = None
    tasks: Number = None
    cpus_per_task: Number = None
    tasks_per_node: Number = None
    tasks_per_core: Number = None
    threads_per_core: Number = None
    max_nodes: Number = None
    minimum_cpus_per_node: Number = None
    minimum_tmp_disk_per_node: Number = None
    memory_per_cpu: Number = None
    memory_per_node: Number = None
    features: str = ""
    prefer: str = ""
    required_nodes: str = ""
    excluded_nodes: str = ""
    shared: Words = None
    tres_per_job: str = ""
    tres_per_node: str = ""
    tres_per_socket: str = ""
    tres_per_task: str = ""
    cpus_per_tres: str = ""
    memory_per_tres: str = ""

    contiguous: bool | Boxed | None = None
    het_job_id: Number = None
    het_job_offset: Number = None
    burst_buffer: str = ""
    cron: str = ""

    @property
    def states(self) -> tuple[str, ...]:
        """The state and its flags. Up to 23.02 a flag, if there is one, hides the state."""
        state = self.job_state
        return (state,) if isinstance(state, str) else state


class NodeRecord(Struct, frozen=True, gc=False):
    name: str
    state: str | tuple[str, ...]
    state_flags: tuple[str, ...] = ()
    reason: str | None = None
    partitions: Words = None
    features: Words = None
    architecture: str | None = None
    cpus: int = 0
    effective_cpus: int = 0
    sockets: int = 0
    cores: int = 0
    alloc_cpus: int = 0
    cpu_load: Number = None
    real_memory: int = 0
    specialized_memory: int = 0
    alloc_memory: int = 0
    temporary_disk: int = 0
    gres: str | None = None
    gres_used: str | None = None


class _Complaint(Struct):
    description: str = ""
    error: str = ""


class Reply(Struct):
    errors: list[_Complaint] = []
    jobs: list[Raw] | None = None
    nodes: list[Raw] | None = None
    sinfo: Raw = Raw()
    """Present from 23.02, where sinfo lists groups of nodes instead."""


class Unreadable(Struct, frozen=True):
    raw: Raw
    problem: str

    def as_(self, kind: type[T]) -> T | None:
        """Read the little that `kind` declares, if even that can be."""
        try:
            return msgspec.json.decode(self.raw, type=kind)
        except msgspec.ValidationError:
            return None


def read_reply(program: str, output: bytes) -> Reply:
    """Raises ManagerError. With slurmctld down, 22.05 exits 0 with an error and an empty list."""
    try:
        reply = msgspec.json.decode(output.decode(errors="replace"), type=Reply)
    except msgspec.DecodeError as error:
        raise ManagerError(f"{program} did not print a listing in JSON: {error}") from None
    if reply.errors:
        first = reply.errors[0]
        raise ManagerError(f"{program} failed: {first.description} ({first.error})")
    return reply


def read_each(raws: list[Raw], kind: type[T]) -> Iterator[T | Unreadable]:
    decode = msgspec.json.Decoder(kind).decode
    for raw in raws:
        try:
            yield decode(raw)
        except msgspec.ValidationError as error:
            yield Unreadable(raw, str(error))
