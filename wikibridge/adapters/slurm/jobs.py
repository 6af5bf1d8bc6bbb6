"""One job of Slurm's as a `Job`, as far as its own record can tell."""

import os
import re
from typing import Literal

from msgspec import Struct

from wikibridge.adapters.slurm.features import UnsupportedError
from wikibridge.adapters.slurm.original_request import node_names, own_wishes
from wikibridge.adapters.slurm.records import Allocation, JobRecord, number, words
from wikibridge.adapters.slurm.requests import count_tasks, to_request
from wikibridge.adapters.slurm.site import Config
from wikibridge.model import Job, JobState, Placement, Request, Share
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.limits import MAX_COUNT

_STATES = {
    "PENDING": JobState.IDLE,
    "RUNNING": JobState.RUNNING,
    "SUSPENDED": JobState.SUSPENDED,
    **dict.fromkeys(["COMPLETED", "FAILED"], JobState.COMPLETED),
    **dict.fromkeys(
        ["CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"],
        JobState.REMOVED,
    ),
    **dict.fromkeys(["OUT_OF_MEMORY", "REVOKED"], JobState.REMOVED),
    # Flags, which older releases show in place of the state.
    **dict.fromkeys(["CONFIGURING", "RESIZING", "SIGNALING", "STOPPED"], JobState.RUNNING),
    **dict.fromkeys(
        ["REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"], JobState.IDLE
    ),
    "STAGE_OUT": JobState.COMPLETED,
}
_HOLDS = {
    "JobHeldUser": "its owner has held it in Slurm",
    "JobHeldAdmin": "an administrator has held it in Slurm",
}
# Licenses, Resources, Priority and None only mean that the job is behind the gate.
_BLOCKER = re.compile(r"Assoc|QOS|Max|Partition|Invalid|Account|BadConstraints|FrontEnd|Fed")
_RESTARTABLE = frozenset({"RESTARTABLE"})


class Rules(Struct, frozen=True):
    """What the cluster contributes to the meaning of a job's record."""

    config: Config = Config()
    threads: dict[str, int] = {}
    """CPUs that Slurm hands out at a time, by partition."""
    node_reservations: frozenset[str] = frozenset()
    stopped_partitions: frozenset[str] = frozenset()
    nodes: frozenset[str] = frozenset()


def state_of(record: JobRecord) -> JobState | None:
    states = record.states
    if "COMPLETING" in states:  # It holds its nodes until its epilog ends.
        return JobState.RUNNING
    return next((_STATES[state] for state in states if state in _STATES), None)


def to_job(record: JobRecord, rules: Rules) -> Job:
    state = state_of(record)
    wishes = own_wishes(record)
    waiting = state in (JobState.IDLE, None)
    choices = words(wishes.partition if waiting else record.partition) or ("",)
    partition = next((name for name in choices if name not in rules.stopped_partitions), choices[0])
    blocked, node_set = "", None
    try:
        threads = rules.threads.get(partition, 1)
        request, node_set = to_request(record, wishes, rules.config, threads, rules.nodes)
    except UnsupportedError as kind:
        blocked = f"{kind} are not supported"
    except RemoteProtocolError as error:
        blocked = f"its list of nodes cannot be read: {error}"
    if blocked:
        tasks, procs = count_tasks(record, wishes)
        request = Request(min(tasks, MAX_COUNT // procs), procs)
    if state is None:
        state, blocked = JobState.HOLD, f"its state in Slurm is {'+'.join(record.states)}"
    elif waiting:
        if wait := _slurm_wait(record):
            state = JobState.HOLD
        elif partition in rules.stopped_partitions:
            wait = f"its partition {partition} is not up"
        blocked = blocked or wait or _slurm_limit(record)
    ran = not waiting and bool(record.nodes or not state.finished)
    submitted, eligible = number(record.submit_time), number(record.eligible_time)
    reservations = [name for name in words(record.resv_name) if name in rules.node_reservations]
    return Job(
        id=record.id,
        state=state,
        user=record.user_name or str(record.user_id),
        group=record.group_name or str(record.group_id),
        wclimit=number(record.time_limit) * 60,
        queue_time=submitted,
        requests=(request,),
        account=record.account or "",
        job_class=partition,
        class_slots=request.procs,
        qos=record.qos or "",
        name=record.name or "",
        start_date=eligible if waiting and eligible > submitted else 0,
        end_date=number(record.deadline),
        reservation=reservations[0] if reservations else "",
        node_access=_node_access(record, rules.config),
        node_set=node_set,
        flags=_RESTARTABLE if record.requeue and record.batch_flag else frozenset(),
        blocked=blocked if waiting else "",
        start_time=number(record.start_time) if ran else 0,
        placement=_placement(record, request) if ran else (),
        attempts=record.restart_cnt,
        suspended_for=_suspended_for(record) if ran else 0,
        completion_time=number(record.end_time) if state.finished else 0,
        exit_code=_exit_code(record) if state.finished and ran else None,
    )


def _slurm_wait(record: JobRecord) -> str:
    """A reason can be a pass out of date, so the priority and the dependency decide."""
    reason = record.state_reason
    if not number(record.priority):
        return _HOLDS.get(reason) or f"Slurm holds it: {record.state_description or reason}"
    if reason == "DependencyNeverSatisfied":
        return f"its dependency can never be met: {record.dependency}"
    if record.dependency:
        return f"it waits for its dependency {record.dependency}"
    return ""


def _slurm_limit(record: JobRecord) -> str:
    reason = record.state_reason
    stale = reason in ("PartitionDown", "PartitionInactive")  # The partition's state decides.
    return f"Slurm will not start it: {reason}" if _BLOCKER.match(reason) and not stale else ""


def _node_access(record: JobRecord, config: Config) -> Literal["", "SINGLEUSER", "SINGLEJOB"]:
    shared = words(record.shared)
    if config.whole_nodes or "none" in shared or "topo" in shared:
        return "SINGLEJOB"
    return "SINGLEUSER" if "user" in shared or "mcs" in shared else ""


def _suspended_for(record: JobRecord) -> int:
    """suspend_time is the last suspension or resumption; pre_sus_time is the run before it."""
    changed = number(record.suspend_time)
    return changed and max(changed - number(record.start_time) - number(record.pre_sus_time), 0)


def _exit_code(record: JobRecord) -> int | None:
    """As a shell gives it: 128 and the signal's number, for a job that was killed."""
    code = record.exit_code
    if code is None:
        return None
    if not isinstance(code, int) and not code.set:
        signal = number(code.signal.id)
        return 128 + signal if signal else number(code.return_code)
    status = number(code) & 0xFFFF
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _placement(record: JobRecord, request: Request) -> Placement:
    """Slurm says what it gave on each node, but not how many tasks it put there."""
    parts = _allocated(record)
    spare = max(request.tasks - len(parts), 0)
    shares = []
    for index, (node, procs, memory) in enumerate(parts):
        room = procs // request.procs if procs else 1 + spare // (len(parts) - index)
        more = max(min(spare, (request.tasks_per_node or room) - 1), 0)
        more = spare if index == len(parts) - 1 else more
        spare -= more
        shares.append(Share(node, 1 + more, procs=procs, memory=memory))
    return tuple(shares)


def _allocated(record: JobRecord) -> list[tuple[str, int, int]]:
    """Each node with its CPUs and memory, which are 0 where Slurm does not say."""
    resources = record.job_resources
    if resources and isinstance(resources.nodes, Allocation) and resources.nodes.allocation:
        nodes = resources.nodes.allocation
        return [(node.name, node.cpus.count, node.memory.allocated) for node in nodes]
    if resources and (parts := resources.allocated_nodes):
        cores = [sum(len(socket.cores) for socket in part.sockets.values()) for part in parts]
        # These are cores, each of which may be several CPUs.
        cpus, total = max(number(record.cpus), sum(cores)), sum(cores) or 1
        return [
            (part.nodename, -(-count * cpus // total), part.memory_allocated)
            for part, count in zip(parts, cores, strict=True)
        ]
    try:
        return [(name, 0, 0) for name in node_names(record.nodes)]
    except RemoteProtocolError:
        return []
