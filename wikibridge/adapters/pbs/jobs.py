"""Turns a job's attributes into a Job, as far as Torque and OpenPBS agree."""

import contextlib
import functools
from collections.abc import Iterator

from msgspec.structs import replace

from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.limits import Claim, Limits
from wikibridge.adapters.pbs.site import Listed, PbsSite
from wikibridge.adapters.pbs.values import MB, Attributes, flag, size, words
from wikibridge.model import Job, JobState, Placement, Quota, Request
from wikibridge.protocol.limits import MAX_COUNT, MAX_DURATION, MAX_REQUESTS, MAX_SIZE, MAX_TIME
from wikibridge.text import parse_duration

_STATES = {
    "Q": JobState.IDLE,
    "W": JobState.IDLE,  # until its start time, which the scheduler knows too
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
_ON_ITS_WAY = "40"
"""Torque's substate for a job that it lists as running, though no mom has accepted it."""
_TERMINATED = "91"
"""OpenPBS's substate for a finished job that was deleted."""
_KILLED_BY_SIGNAL = (256 + 9, 256 + 15)
_SHORTEST_SUSPENSION = 5
_RESTARTABLE = frozenset({"RESTARTABLE"})
_NO_REQUEUE = frozenset({"NOREQUEUE"})


def array_of(job_id: str) -> str:
    """Return the id of the array that a job is, or is part of; empty for any other job."""
    number, bracket, rest = job_id.partition("[")
    return f"{number}[]{rest.partition(']')[2]}" if bracket else ""


def is_array_parent(job_id: str) -> bool:
    """Running one is refused, yet takes a processor that only a restart of the server frees."""
    return "[]" in job_id


def final_state(exit_status: int | None, *, deleted: bool) -> JobState:
    """A job completes if its script ran to an end of its own, with whatever status."""
    cut_short = exit_status is None or exit_status < 0 or exit_status in _KILLED_BY_SIGNAL
    return JobState.REMOVED if deleted or cut_short else JobState.COMPLETED


def read_job(
    job_id: str, attributes: Attributes, flavour: Flavour, site: PbsSite, now: int
) -> Listed:
    """Raises ValueError, unless the fault is in what the user asked for: that blocks the job."""
    get = attributes.get
    state = _state(attributes)
    waits = state is JobState.IDLE or state is JobState.HOLD
    queued = int(get("qtime", 0))
    job = Job(
        job_id,
        state,
        user=get("euser") or get("Job_Owner", "").partition("@")[0],
        group=get("egroup", ""),
        queue_time=queued,
        eligible_time=int(get("etime", 0)) if site.counts_from_eligible else 0,
        account=get("Account_Name", ""),
        job_class=get("queue", ""),
        name=get("Job_Name", ""),
        start_date=min(int(get("Execution_Time", 0)), MAX_TIME),
        flags=_RESTARTABLE if flag(get("Rerunable")) else _NO_REQUEUE,
        # A rerun job keeps the start time and exit status of its last run.
        start_time=0 if waits else int(get("start_time", 0)),
        attempts=max(0, int(get("start_count", 0)) - (not waits or get("job_state") == "R")),
    )
    try:
        listed = flavour.with_request(job, attributes, site)
        check_size(listed.job)
        listed = _with_limits(listed, attributes, flavour, site)
    except ValueError as error:
        listed = Listed(replace(job, blocked=f"its request cannot be scheduled: {error}"))
        # Someone else may have started it, and then it counts against limits like any other.
        with contextlib.suppress(ValueError):
            listed = _with_limits(listed, attributes, flavour, site)
    on_its_way = waits and get("job_state") == "R"
    listed = replace(listed, comment=get("comment", "").strip(), on_its_way=on_its_way)
    if waits:
        return _waiting(listed, attributes, flavour, site)
    if _is_stand_in(attributes):
        return replace(listed, job=replace(listed.job, blocked="", start_time=0), stand_in=True)
    placement = flavour.placement(listed.job, attributes, site)
    return replace(listed, job=_started(listed.job, attributes, placement, now))


def _is_stand_in(attributes: Attributes) -> bool:
    return attributes.get("job_state") == "X" and "exec_host" not in attributes


def _state(attributes: Attributes) -> JobState:
    get = attributes.get
    state = _STATES.get(get("job_state", ""), JobState.HOLD)
    if state is JobState.IDLE and get("Hold_Types", "n") != "n":
        return JobState.HOLD
    if state is JobState.RUNNING and get("substate") == _ON_ITS_WAY:
        return JobState.HOLD
    if _is_stand_in(attributes):
        return JobState.REMOVED if "terminated" in get("comment", "") else state
    if state is JobState.COMPLETED:
        ran = "exec_host" in attributes and "exit_status" in attributes
        status = int(attributes["exit_status"]) if ran else None
        return final_state(status, deleted=get("substate") == _TERMINATED)
    return state


def _with_limits(listed: Listed, attributes: Attributes, flavour: Flavour, site: PbsSite) -> Listed:
    job = listed.job
    claims, blocked = list(_own_claims(job, attributes)), job.blocked
    asked = functools.partial(flavour.total, job, attributes)
    owners = {"user": job.user, "group": job.group, "project": attributes.get("project", "")}
    queue = site.queues.get(job.job_class)
    for limits in (queue.limits if queue else Limits(), site.limits):
        claims += limits.claims(owners, asked)
        blocked = blocked or limits.objection(asked)
    job = replace(
        job,
        wclimit=_wclimit(job, attributes),
        quotas=tuple((quota.name, amount) for quota, amount in claims),
        blocked=blocked,
    )
    return replace(listed, job=job, quotas=tuple(quota for quota, _ in claims))


def _own_claims(job: Job, attributes: Attributes) -> Iterator[Claim]:
    """The server holds the other jobs of a `runone` group too late, and only if they all wait."""
    for part in words(attributes.get("depend", "")):
        kind, *others = part.split(":")
        if kind == "runone":
            first = min(job.id, *(other.partition("@")[0] for other in others))
            yield Quota(f"the runone group of job {first}", 1, "runone"), 1


def check_size(job: Job) -> None:
    """Raises ValueError if the job is beyond what the scheduler can count."""
    if (procs := max(job.procs, job.tasks)) > MAX_COUNT:
        raise ValueError(f"{procs} processors are above the limit of {MAX_COUNT}")
    if len(job.requests) > MAX_REQUESTS:
        raise ValueError(f"{len(job.requests)} parts are above the limit of {MAX_REQUESTS}")
    if any(max(request.memory, request.swap) >= MAX_SIZE for request in job.requests):
        raise ValueError(f"its memory is above the limit of {MAX_SIZE}mb")


def _wclimit(job: Job, attributes: Attributes) -> int:
    """As in Maui, a job with no walltime has as long as its CPU time allows."""
    names = ("walltime", "max_walltime", "min_walltime", "cput")
    *limits, cpu = (parse_duration(attributes.get(f"Resource_List.{name}", "0")) for name in names)
    return min(next(filter(None, limits), cpu // job.tasks), MAX_DURATION)


def _waiting(listed: Listed, attributes: Attributes, flavour: Flavour, site: PbsSite) -> Listed:
    job = listed.job
    staged = "stagein" in attributes or "checkpoint_name" in attributes
    if staged and "exec_host" in attributes and not job.layout:
        job = _pinned(job, flavour.placement(job, attributes, site))
    if job.state is JobState.HOLD:
        blocked = _why_held(attributes)
    else:
        blocked = _queue_objection(job, attributes, site) or job.blocked
    too_soon = "PBS has yet to reach its start time" if attributes.get("job_state") == "W" else ""
    if (reservation := site.reservations.get(job.job_class)) and not reservation.running:
        too_soon = f"its reservation {reservation.id} has not begun"
    return replace(listed, job=replace(job, blocked=blocked), too_soon=too_soon)


def _pinned(job: Job, placement: Placement) -> Job:
    """Torque runs a job only where its files or its checkpoint already are."""
    hosts: dict[int, list[tuple[str, int]]] = {}
    for share in placement:
        hosts.setdefault(share.request, []).append((share.node, share.tasks))
    requests = tuple(
        replace(
            job.requests[index],
            tasks=sum(tasks for _, tasks in where),
            hosts=tuple(where),
            nodes=0,
            tasks_per_node=0,
            task_group=0,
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
    if letter == "T":
        causes.append("PBS is moving it")
    if letter == "R":
        causes.append("PBS has sent it to its nodes, which have not accepted it yet")
    return "; ".join(causes) or f"PBS has it in state {letter}, with hold {holds}"


def _queue_objection(job: Job, attributes: Attributes, site: PbsSite) -> str:
    queue = site.queues.get(job.job_class)
    if queue is None:
        return f"PBS does not list its queue {job.job_class}"
    if queue.routes:
        stopped = "" if queue.started else ", which is stopped"
        return f"it is still in the routing queue {queue.name}{stopped}"
    reservation = site.reservations.get(queue.name)
    if reservation and not any(period.nodes for period in reservation.periods):
        return f"its reservation {reservation.id} has no nodes"
    # The queue of a reservation is stopped until that begins.
    if not queue.started and (reservation is None or reservation.running):
        return f"its queue {queue.name} is stopped"
    if job.procs > queue.max_procs > 0:
        return f"it needs {job.procs} processors, and queue {queue.name} allows {queue.max_procs}"
    nodes = int(attributes.get("Resource_List.nodect", 0))
    if nodes > queue.max_nodes > 0:
        return f"it needs {nodes} nodes, and queue {queue.name} allows {queue.max_nodes}"
    return ""


def _started(job: Job, attributes: Attributes, placement: Placement, now: int) -> Job:
    get = attributes.get
    changed = int(get("mtime", 0))
    ran = parse_duration(get("resources_used.walltime", "0"))
    # The walltime used leaves suspensions out, but lags. A resume sets mtime, which bounds them.
    paused = min(now - ran, changed) - job.start_time if job.state is JobState.RUNNING else 0
    # OpenPBS, whose jobs have a layout, resumes none without its own scheduler.
    resumed, finished = job.start_time and not job.layout, job.state.finished
    return replace(
        with_usage(job, attributes),
        blocked="",
        placement=placement,
        suspended_for=paused if resumed and paused >= _SHORTEST_SUSPENSION else 0,
        completion_time=int(get("comp_time", changed)) if finished else 0,
        exit_code=int(status) if finished and (status := get("exit_status")) else None,
    )


def with_usage(job: Job, attributes: Attributes) -> Job:
    """Add what `resources_used` says. Raises ValueError."""
    get = attributes.get
    ran = parse_duration(get("resources_used.walltime", "0"))
    cpu_seconds = parse_duration(get("resources_used.cput", "0"))
    return replace(
        job,
        cpu_seconds=cpu_seconds,
        used_procs=round(cpu_seconds / ran, 2) if ran else 0.0,
        used_memory=size(get("resources_used.mem", "")) // MB,
        used_swap=size(get("resources_used.vmem", "")) // MB,
    )
