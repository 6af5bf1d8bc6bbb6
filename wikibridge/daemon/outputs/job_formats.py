"""A finished job, in the two forms in which Maui hands it on."""

from collections.abc import Iterable

from wikibridge.model import Job, Request
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler import FinishedJob, LastSeen
from wikibridge.text import printable, without_server

NONE = "[NONE]"
_NO_END_DATE = 2_140_000_000
_UNSEEN = LastSeen(Job(""), Job(""), ())


def has_left(job: FinishedJob) -> bool:
    """Maui tells of a job once, when it leaves the queue, and not of a run that was requeued."""
    return job.state != REQUEUED


def word(text: str) -> str:
    """One field, whatever the text: blanks would shift the others, and `#` ends a line."""
    return "_".join(printable(text).replace("#", "_").split()) or NONE


def _bracketed(names: Iterable[str]) -> str:
    return word("".join(f"[{name}]" for name in sorted(names)))


def _cpu_seconds(job: FinishedJob, seen: LastSeen) -> int:
    """As in Maui, a job whose use is not measured counts as having used all its processors."""
    measured = max(seen.job.cpu_seconds, seen.report.cpu_seconds)
    return measured or (job.procs * (job.end - job.start) if job.start else 0)


def _request(job: FinishedJob, seen: LastSeen) -> Request:
    """Maui's format has room for one kind of task, and readers multiply it by their number."""
    if seen is not _UNSEEN and len(seen.job.requests) == 1 and seen.job.procs == job.procs:
        return seen.job.requests[0]
    return Request(tasks=job.procs, memory=job.memory // max(job.procs, 1))


def _bound(request: Request, resource: str, width: int) -> str:
    bound = next((bound for bound in request.bounds if bound.resource == resource), None)
    comparison, amount = (bound.comparison, bound.amount) if bound else (">=", 0)
    return f"{comparison:<2} {amount:>{width}}M"


def workload_line(job: FinishedJob, seen: LastSeen | None = None, partition: str = "") -> str:
    """Version 230 of Maui's workload trace, which has 44 fields."""
    seen = seen or _UNSEEN
    asked, request = seen.job, _request(job, seen)
    job_class = f"[{word(job.job_class)}:1]" if job.job_class else NONE
    hosts = ":".join({share.node: None for share in seen.placement})
    fields = (
        f"{word(without_server(job.id)):<20} {request.nodes:>3} {request.tasks:>3}",
        f"{word(job.user):>8} {word(job.group):>9} {job.wclimit:>7} {job.state:>9} {job_class:>11}",
        f"{job.queue_time:>9} {job.start:>9} {job.start:>9} {job.end:>9}",
        f"{word(request.network):>9} {word(request.arch):>6} {word(request.os):>6}",
        f"{_bound(request, 'memory', 4)} {_bound(request, 'disk', 6)}",
        f"{_bracketed(request.features[0] if request.features else ()):>10}",
        f"{job.queue_time:>9} {request.tasks if job.start else 0:>3} {request.tasks_per_node:>4}",
        f"{word(asked.qos)}:{word(job.qos)}",
        _bracketed(asked.flags | {"BACKFILL"} if job.backfilled else asked.flags),
        f"{word(job.account):>9} {word(dict(asked.extra).get('EXEC', '')):>15} {NONE}   0",
        f"{_cpu_seconds(job, seen):7.2f} {word(partition or 'ALL')}",
        f"{request.procs:>6} {request.memory:>6}M {request.disk:>6}M {request.swap:>6}M",
        f"{asked.start_date:>9} {asked.end_date or _NO_END_DATE:>9}",
        f"{word(hosts)} {word(job.manager)} {word(':'.join(name for name, _ in request.hosts))}",
        f"{word(asked.reservation)} [DEFAULT] {NONE} {NONE}",
    )
    return " ".join(fields) + "\n"


def identity(line: str) -> str:
    """What tells one job's line from every other: its id, times and manager."""
    fields = line.split()
    return " ".join(fields[:1] + fields[8:12] + fields[38:39])


def feedback_arguments(job: FinishedJob, seen: LastSeen | None) -> list[str]:
    """FEEDBACKPROGRAM's sixteen. Memory is in MB; the last is for each task."""
    seen = seen or _UNSEEN
    ran = max(job.end - job.start, 1) if job.start else 0
    xfactor = (job.end - (job.queue_time or job.start)) / ran if ran else 0.0
    tasks = max(_request(job, seen).tasks, 1)
    used_procs = max(seen.job.used_procs, seen.report.used_procs) / tasks
    used_memory = max(seen.job.used_memory, seen.report.used_memory) // tasks
    mean_procs = _cpu_seconds(job, seen) / ran if ran else 0.0
    arguments = (
        *(without_server(job.id), job.user or NONE, NONE, job.state, seen.job.qos or NONE),
        *(job.queue_time, job.start, job.end, f"{xfactor:f}", job.wclimit, job.procs, job.memory),
        *(f"{mean_procs:f}", f"{used_procs:f}", used_memory, used_memory),
    )
    return list(map(str, arguments))
