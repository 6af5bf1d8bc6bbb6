"""One job or node in words, as `checkjob` and `checknode` print it and the page shows it."""

from collections import Counter
from collections.abc import Iterator

from wikibridge.control.formats import NONE, amounts, bracketed, date, duration, label, until
from wikibridge.control.views import (
    EndedJob,
    Estimate,
    JobDetail,
    JobRow,
    NodeRow,
    RequestView,
    ReservationRow,
)


def job_lines(job: JobDetail | EndedJob, now: int) -> Iterator[str]:
    return _ended(job) if isinstance(job, EndedJob) else _unfinished(job, now)


def _head(job: JobDetail | EndedJob, until: int) -> Iterator[str]:
    credentials = {
        "user": job.user,
        "group": job.group,
        "account": job.account,
        "class": job.job_class,
        "qos": job.qos,
    }
    yield from (f"checking job {job.id}", "")
    if job.name:
        yield f"AName: {job.name}"
    yield f"State: {job.state}"
    yield "Creds:  " + "  ".join(f"{kind}:{name}" for kind, name in credentials.items() if name)
    ran = until - job.start_time if job.start_time else 0
    yield f"WallTime: {duration(ran)} of {duration(job.wclimit)}"
    yield f"SubmitTime: {date(job.queue_time)}"


def _ended(job: EndedJob) -> Iterator[str]:
    yield from _head(job, job.end_time)
    if job.start_time:
        yield f"StartTime: {date(job.start_time)}{'  (backfilled)' * job.backfilled}"
    yield f"EndTime: {date(job.end_time)}"
    yield f"Total Procs: {job.procs}"
    if job.failure:
        yield f"Failure: {job.failure}"
    if job.charge:
        yield f"Charge: {job.charge:.0f} processor-seconds"
    yield from ("", f"job has ended: {job.ending}")


def _request(number: int, request: RequestView, partition: str) -> Iterator[str]:
    yield f"Req[{number}]  TaskCount: {request.tasks}  Partition: {partition or 'ALL'}"
    yield f"Dedicated Resources Per Task: {amounts(request.per_task)}"
    if request.per_node:
        yield f"Dedicated Resources Per Node: {amounts(request.per_node)}"
    counts = {"NodeCount": request.nodes, "TasksPerNode": request.tasks_per_node}
    yield from (
        f"{name}: {value}" for name, value in (counts | request.conditions).items() if value
    )


def _unfinished(job: JobDetail, now: int) -> Iterator[str]:
    yield from _head(job, now)
    if job.queue_time:
        eligible = "" if job.start_time else f"  Eligible: {duration(job.eligible_for)}"
        queued = duration(max((job.start_time or now) - job.queue_time, 0))
        yield f"  (Time Queued  Total: {queued}{eligible})"
    yield ""
    if job.start_time:
        yield f"StartTime: {date(job.start_time)}{'  (backfilled)' * job.backfilled}"
    elif job.start_date > now:
        yield f"StartDate: {duration(job.start_date - now)}  {date(job.start_date)}"
    yield from (f"Total Tasks: {sum(request.tasks for request in job.requests)}", "")
    for number, request in enumerate(job.requests):
        yield from _request(number, request, job.partition)
    if job.allocation:
        yield "Allocated Nodes:"
        yield bracketed(f"{node}:{tasks}" for node, tasks in job.allocation.items())
    yield ""
    yield from _standing(job, now)
    if job.limit_start:
        wait = duration(max(job.limit_start - now, 0))
        yield f"Start on limits in     {wait:>11} on {date(job.limit_start)}"
        yield f"Basis: {job.limit_basis}"
    yield from likely_lines(job, now)
    if job.reason:
        verdict = "can never run" if job.never else "is not running" if job.start_time else "waits"
        yield from ("", f"job {verdict} ({job.rule}): {job.reason}")
    if job.availability:
        yield from ("", "Detailed Node Availability Information:", "")
        yield from (f"{node:<24} {verdict}" for node, verdict in job.availability.items())
        counts = Counter(job.availability.values()).most_common()
        yield from ("", "Nodes: " + bracketed(f"{verdict}: {count}" for verdict, count in counts))


def _standing(job: JobDetail, now: int) -> Iterator[str]:
    yield from (f"{name}: {value}" for name, value in job.extra.items())
    yield f"Bypass: {job.bypass}  StartCount: {job.attempts + bool(job.start_time)}"
    yield f"PartitionMask: {'[ALL]' if job.partitions is None else bracketed(job.partitions)}"
    optional = {
        "Flags": " ".join(job.flags),
        "Holds": "  ".join(map(str.capitalize, job.holds)),
        "Depends": " ".join(job.depends),
        "Required Reservation": job.reservation,
        "SystemPriority": job.system_priority,
    }
    yield from (f"{name}: {value}" for name, value in optional.items() if value)
    if start := job.start_time or job.reserved_start:
        end = job.end_time or start + job.wclimit
        span = f"{duration(start - now)} -> {duration(end - now)}"
        yield f"Reservation '{job.id}' ({span}  Duration: {duration(end - start)})"
    priority = "" if job.priority is None else f"  StartPriority:  {int(job.priority)}"
    yield f"PE:  {job.equivalents:.2f}{priority}"


def likely_lines(job: Estimate | JobRow, now: int) -> Iterator[str]:
    if likely := job.likely:
        wait, low, high = (
            duration(max(t - now, 0)) for t in (likely.start, likely.low, likely.high)
        )
        yield f"Likely start in        {wait:>11} on {date(likely.start)}"
        odds = "" if likely.rough else ", 4 times in 5"
        yield f"Likely range: {low} to {high}{odds} ({job.likely_basis})"
    elif job.likely_basis:
        yield f"No likely start ({job.likely_basis})"


def node_lines(
    node: NodeRow, reservations: list[ReservationRow], now: int, for_people: bool
) -> Iterator[str]:
    yield from (f"checking node {node.name}", "")
    yield f"State: {node.state:>9}{f'  ({node.note})' * bool(node.note)}"
    for figure in ("configured", "dedicated", "available"):
        each = {name: getattr(resource, figure) for name, resource in node.resources.items()}
        yield f"{figure.capitalize():<10} Resources: {amounts(each)}"
    if for_people and (gpus := node.gpus):
        use = f"{gpus.dedicated} in use, {gpus.available} available"
        yield f"GPUs:       {gpus.configured}  ({use})"
    yield f"Opsys: {node.os or NONE:>13}  Arch: {node.arch or NONE:>11}"
    yield f"Speed: {node.speed:>9.2f}  Load: {node.load:>11.3f}"
    yield f"Partition:  {node.partition}  Manager: {node.manager}"
    if node.node_type:
        yield f"NodeType:   {node.node_type}"
    yield f"Network:    {bracketed(node.networks)}"
    yield f"Features:   {bracketed(node.features)}"
    slots = (f"{name} {each.available}:{each.configured}" for name, each in node.classes.items())
    yield f"Classes:    {bracketed(slots)}"
    yield from ("", "Reservations:")
    for row in reservations:
        name, kind = label(row)
        span = f"{duration(row.start - now)} -> {until(row.end, now)} ({until(row.end, row.start)})"
        yield f"  {kind} '{name}'(x{row.procs[node.name]})  {span}"
    if not reservations:
        yield "NOTE:  no reservations on node"
    if node.jobs:
        yield f"JobList:  {','.join(node.jobs)}"
    if node.rests_until:
        wait = until(node.rests_until, now)
        yield f"ALERT:  starts keep failing here, so it gets no job for {wait}"
