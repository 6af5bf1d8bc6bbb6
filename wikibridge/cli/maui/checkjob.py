"""`checkjob`: one job, and why it waits or how it ended."""

import argparse
from collections import Counter
from collections.abc import Iterator

from wikibridge.cli import client, display
from wikibridge.cli.display import NONE, amounts, bracketed, date, duration, short_id
from wikibridge.cli.maui.showstart import likely_lines
from wikibridge.control.requests import CheckJob
from wikibridge.control.views import EndedJob, JobDetail, RequestView


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB")
    parser.add_argument("-v", dest="verbose", action="store_true", help="give each node's verdict")
    parser.add_argument(
        "-A", dest="attributes", action="store_true", help="one line of NAME=value;"
    )
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    def lines(job: JobDetail | EndedJob) -> Iterator[str]:
        if args.attributes:
            return _attributes(job)
        return _ended(job) if isinstance(job, EndedJob) else _unfinished(job)

    return display.each_named(args, lambda server, job: describe(server, job, args.verbose), lines)


def describe(server: client.Server, job: str, verbose: bool = False) -> JobDetail | EndedJob:
    return client.ask(server, CheckJob(job, verbose), JobDetail | EndedJob)  # type: ignore[arg-type]


def _attributes(job: JobDetail | EndedJob) -> Iterator[str]:
    requests, flags = (job.requests, job.flags) if isinstance(job, JobDetail) else ([], [])
    features = requests[0].conditions.get("Features", "") if requests else ""
    values = {
        "NAME": short_id(job.id),
        "STATE": job.state,
        "UNAME": job.user or NONE,
        "GNAME": job.group or NONE,
        "ACCOUNT": job.account or NONE,
        "RCLASS": job.job_class or NONE,
        "WCLIMIT": job.wclimit,
        "QUEUETIME": job.queue_time,
        "STARTTIME": job.start_time,
        "TASKS": sum(request.tasks for request in requests) or job.procs,
        "NODES": sum(request.nodes for request in requests),
        "RFEATURES": bracketed(filter(None, features.split(":"))),
        "FLAGS": ":".join(flags),
    }
    line = "".join(f"{name}={str(value).replace(';', '_')};" for name, value in values.items())
    yield from ("", "", line, "")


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


def _unfinished(job: JobDetail) -> Iterator[str]:
    now = display.now()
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
