"""Turns a job's attributes into a Job, as far as Torque and OpenPBS agree."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.pbs.flavour import Flavour, Site
from wikibridge.adapters.pbs.placement import place
from wikibridge.adapters.pbs.values import MB, Attributes, flag, size, words
from wikibridge.model import Counts, Job, JobState, Request
from wikibridge.protocol.limits import MAX_COUNT, MAX_DURATION, MAX_REQUESTS, MAX_SIZE, MAX_TIME
from wikibridge.text import parse_duration

_STATES = {
    "Q": JobState.IDLE,
    "R": JobState.RUNNING,
    "E": JobState.RUNNING,  # exiting, but it still has its processors
    "S": JobState.SUSPENDED,
    "U": JobState.SUSPENDED,
    "C": JobState.COMPLETED,
    "F": JobState.COMPLETED,
    "X": JobState.COMPLETED,
    "M": JobState.REMOVED,
}
_HOLDS = {
    "u": "held by its owner (release it with qrls)",
    "o": "held by a PBS operator (release it with qrls -h o)",
    "s": "has a PBS system hold (a manager can release it with qrls -h s)",
    "l": "waits for its array's slot limit",
}
_KILLED_BY_SIGNAL = (256 + 9, 256 + 15)
_SHORTEST_SUSPENSION = 5
_RESTARTABLE = frozenset({"RESTARTABLE"})


class Listed(Struct, frozen=True, gc=False):
    """A job, and what only the adapter needs to know about it."""

    job: Job
    comment: str = ""
    gpus: Counts = ()
    """Those that it uses on each node."""


def is_array_parent(job_id: str) -> bool:
    """Running one is refused, yet takes a processor that only a restart of the server frees."""
    return "[]" in job_id


def read_job(job_id: str, attributes: Attributes, flavour: Flavour, site: Site, now: int) -> Listed:
    """Raises ValueError, unless the fault is in what the user asked for: that blocks the job."""
    get = attributes.get
    state = _state(attributes)
    waits = state is JobState.IDLE or state is JobState.HOLD
    queued = int(get("qtime", 0))
    # A rerun job keeps the start time and exit status of its last run.
    started = 0 if waits else int(get("start_time", 0))
    job = Job(
        job_id,
        state,
        user=get("euser") or get("Job_Owner", "").partition("@")[0],
        group=get("egroup", ""),
        queue_time=max(queued, int(get("etime", 0))) if site.counts_from_eligible else queued,
        account=get("Account_Name", ""),
        job_class=get("queue", ""),
        name=get("Job_Name", ""),
        start_date=min(int(get("Execution_Time", 0)), MAX_TIME),
        flags=_RESTARTABLE if flag(get("Rerunable")) else frozenset(),
        start_time=started,
        attempts=max(0, int(get("start_count", 0)) - (not waits)),
    )
    try:
        job = _within_limits(flavour.with_request(job, attributes, site))
        job = replace(job, wclimit=_wclimit(job, attributes))
    except ValueError as error:
        job = replace(job, blocked=f"its request cannot be scheduled: {error}")
    comment = get("comment", "").strip()
    if waits:
        return Listed(_waiting(job, attributes, flavour, site), comment)
    gpus = Counter(gpu.rpartition("-gpu/")[0] for gpu in get("exec_gpus", "").split("+") if gpu)
    job = _started(job, attributes, flavour, now)
    return Listed(job, comment, tuple(gpus.items()) if state is JobState.RUNNING else ())


def _state(attributes: Attributes) -> JobState:
    state = _STATES.get(attributes.get("job_state", ""), JobState.HOLD)
    if state is JobState.IDLE and attributes.get("Hold_Types", "n") != "n":
        return JobState.HOLD
    if state is JobState.COMPLETED:
        status = int(attributes.get("exit_status", -1))
        if status < 0 or status in _KILLED_BY_SIGNAL or "exec_host" not in attributes:
            return JobState.REMOVED
    return state


def _within_limits(job: Job) -> Job:
    if job.procs > MAX_COUNT:
        raise ValueError(f"{job.procs} processors are above the limit of {MAX_COUNT}")
    if len(job.requests) > MAX_REQUESTS:
        raise ValueError(f"{len(job.requests)} parts are above the limit of {MAX_REQUESTS}")
    if any(max(request.memory, request.swap) > MAX_SIZE for request in job.requests):
        raise ValueError(f"its memory is above the limit of {MAX_SIZE}mb")
    return job


def _wclimit(job: Job, attributes: Attributes) -> int:
    """As in Maui, a job with no walltime has as long as its CPU time allows."""
    seconds = parse_duration(attributes.get("Resource_List.walltime", "0"))
    cpu_seconds = parse_duration(attributes.get("Resource_List.cput", "0"))
    return min(seconds or cpu_seconds // job.tasks, MAX_DURATION)


def _waiting(job: Job, attributes: Attributes, flavour: Flavour, site: Site) -> Job:
    if "exec_host" in attributes and ("stagein" in attributes or "checkpoint_name" in attributes):
        job = _pinned(job, flavour.allocation(attributes))
    if job.state is JobState.HOLD:
        return replace(job, blocked=_why_held(attributes))
    blocked = _queue_objection(job, attributes, site)
    return replace(job, blocked=blocked) if blocked else job


def _pinned(job: Job, allocation: dict[str, int]) -> Job:
    """The server runs a job only where its files or its checkpoint already are."""
    hosts: dict[int, list[tuple[str, int]]] = {}
    for share in place(job.requests, allocation):
        hosts.setdefault(share.request, []).append((share.node, share.tasks))
    requests = tuple(
        replace(
            job.requests[index],
            tasks=sum(tasks for _, tasks in where),
            hosts=tuple(where),
            nodes=0,
            tasks_per_node=0,
        )
        for index, where in sorted(hosts.items())
    )
    return replace(job, requests=requests or (Request(),))


def _why_held(attributes: Attributes) -> str:
    letter = attributes.get("job_state", "")
    holds = attributes.get("Hold_Types", "n")
    causes = [_HOLDS[hold] for hold in holds if hold in _HOLDS]
    awaited = [part for part in words(attributes.get("depend", "")) if part[:6] != "before"]
    if awaited and "s" in holds:
        causes[causes.index(_HOLDS["s"])] = f"waits for its dependency {','.join(awaited)}"
    if letter == "W":
        causes.append("waits for its start time")
    if letter == "T":
        causes.append("PBS is moving it")
    return "; ".join(causes) or f"PBS has it in state {letter}, with hold {holds}"


def _queue_objection(job: Job, attributes: Attributes, site: Site) -> str:
    queue = site.queues.get(job.job_class)
    if queue is None:
        return f"PBS does not list its queue {job.job_class}"
    if queue.routes:
        stopped = "" if queue.started else ", which is stopped"
        return f"it is still in the routing queue {queue.name}{stopped}"
    if not queue.started:
        return f"its queue {queue.name} is stopped"
    if job.procs > queue.max_procs > 0:
        return f"it needs {job.procs} processors, and queue {queue.name} allows {queue.max_procs}"
    nodes = int(attributes.get("Resource_List.nodect", 0))
    if nodes > queue.max_nodes > 0:
        return f"it needs {nodes} nodes, and queue {queue.name} allows {queue.max_nodes}"
    return ""


def _started(job: Job, attributes: Attributes, flavour: Flavour, now: int) -> Job:
    get = attributes.get
    changed = int(get("mtime", 0))
    ran = parse_duration(get("resources_used.walltime", "0"))
    cpu_seconds = parse_duration(get("resources_used.cput", "0"))
    # The walltime used leaves suspensions out, but lags. A resume sets mtime, which bounds them.
    paused = min(now - ran, changed) - job.start_time if job.state is JobState.RUNNING else 0
    finished = job.state.finished
    return replace(
        job,
        blocked="",
        placement=place(job.requests, flavour.allocation(attributes)),
        suspended_for=paused if job.start_time and paused >= _SHORTEST_SUSPENSION else 0,
        completion_time=int(get("comp_time", changed)) if finished else 0,
        exit_code=int(status) if finished and (status := get("exit_status")) else None,
        cpu_seconds=cpu_seconds,
        used_procs=round(cpu_seconds / ran, 2) if ran else 0.0,
        used_memory=size(get("resources_used.mem", "")) // MB,
        used_swap=size(get("resources_used.vmem", "")) // MB,
    )
