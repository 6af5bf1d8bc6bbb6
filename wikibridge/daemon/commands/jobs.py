"""One job, as `checkjob` and `showstart` describe it."""

from pathlib import Path

import msgspec
import numpy as np
import trio
from msgspec.structs import asdict

from wikibridge.control.requests import CheckJob, ShowStart
from wikibridge.control.views import EndedJob, Estimate, JobDetail, RequestView
from wikibridge.daemon.commands.queue import job_row, partition_of
from wikibridge.daemon.database import FINISHED_COLUMNS
from wikibridge.daemon.handlers import Authority, Caller
from wikibridge.daemon.history import query_history
from wikibridge.model import Request
from wikibridge.scheduler import Scheduler
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.results import NoSuchJobError
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.stored import FinishedJob
from wikibridge.text import format_duration


async def check_job(request: CheckJob, caller: Caller) -> JobDetail | EndedJob:
    daemon = caller.daemon
    try:
        cluster, entry = daemon.scheduler.find(request.job)
    except NoSuchJobError:
        daemon.core.try_save()
        path = daemon.core.store.path
        if ended := await trio.to_thread.run_sync(_ended_job, path, request.job):
            return ended
        raise NoSuchJobError(f"there is no job {request.job}") from None
    detail = job_detail(daemon.scheduler, cluster, entry, daemon.core.now())
    if caller.user == entry.reported.user or caller.authority >= Authority.ADMIN3:
        detail.extra = dict(entry.job.extra)
    if request.verbose and not entry.activity:
        detail.availability = _availability(cluster, entry)
    return detail


def job_detail(scheduler: Scheduler, cluster: Cluster, entry: Entry, now: int) -> JobDetail:
    """Without what only some may see, and without the nodes' availability."""
    explainer, job, marks = (
        scheduler.explainer(cluster.name, now),
        entry.job,
        cluster.marks_of(entry),
    )
    eligibility, waits = explainer.rehearsal.eligibility, not entry.activity
    eligible = waits and bool((eligibility.jobs.rows == entry.row).any())
    priority = eligibility.priority(entry) if waits else None
    row = job_row(cluster, explainer, entry, priority if eligible else None)
    row.priority = priority
    allocation: dict[str, int] = {}
    for share in entry.activity.run.placement if entry.activity else ():
        allocation[share.node] = allocation.get(share.node, 0) + share.tasks
    until, partitions = entry.barred_since or cluster.now, entry.profile.partitions
    return JobDetail(
        **asdict(row),
        requests=[_request_view(request) for request in job.requests],
        allocation=allocation,
        eligible_for=max(0, until - cluster.queue.get(entry, queue.SINCE)) if waits else 0,
        start_date=job.start_date,
        holds=sorted(marks.holds),
        flags=sorted(entry.profile.flags),
        partitions=None if partitions is None else sorted(partitions),
        reservation=entry.standing.confined_to or "",
        depends=[f"{each.kind}:{each.job}" for each in job.depends],
        system_priority=marks.system_priority,
        equivalents=cluster.books.equivalents(entry),
        bypass=cluster.queue.get(entry, queue.BYPASS) if waits else 0,
        attempts=job.attempts,
        extra={},
        availability={},
    )


def _request_view(request: Request) -> RequestView:
    per_task = {name: getattr(request, name) for name in ("procs", "memory", "disk", "swap")}
    per_node = {"memory": request.node_memory, **dict(request.node_gres)}
    conditions = {
        "Features": " or ".join(":".join(sorted(names)) for names in request.features),
        "Opsys": request.os,
        "Arch": request.arch,
        "Network": request.network,
        "Node sizes": ", ".join(f"{b.resource} {b.comparison} {b.amount}" for b in request.bounds),
        "HostList": "".join(f"[{name}:{tasks}]" for name, tasks in request.hosts),
        "Excluded": ",".join(sorted(request.excluded_hosts)),
    }
    return RequestView(
        request.tasks,
        request.nodes,
        request.tasks_per_node,
        {name: amount for name, amount in (per_task | dict(request.gres)).items() if amount},
        {name: amount for name, amount in per_node.items() if amount},
        {name: text for name, text in conditions.items() if text},
    )


def _availability(cluster: Cluster, entry: Entry) -> dict[str, str]:
    """For the job's first request, the first test that each node fails."""
    table, planner, placer, now = cluster.table, cluster.planner, cluster.placer, cluster.now
    need, everywhere, end = entry.shape.needs[0], np.arange(len(table.nodes)), now + entry.wclimit
    nowhere, names = table.mask(()), list(table.resources)
    zones = np.logical_or.reduce([nowhere, *(zone.nodes for zone in placer.zones(entry))])
    tests = [("is not up", table.usable)]
    tests += [(f"is not one that {words}", mask) for words, mask in need.match.tests(table)]
    tests.append(("is outside its partitions, node sets or reservation", zones))
    for row, amount in (*need.demand.per_task, *need.demand.per_node):
        tests.append((f"has too little {names[row]} in all", planner.capacity[row] >= amount))
        tests.append((f"has too little {names[row]} free", planner.free[row] >= amount))
    for words, level in (
        ("is in use, and the job needs it whole", planner.free),
        ("is reserved for a job ahead", planner.unheld(now, end)),
    ):
        tests.append((words, need.demand.room(level, everywhere, planner.capacity) > 0))
    fits = placer.room(placer.attempt(entry, now), need, everywhere) > 0
    barring = planner.fences.in_the_way(now, end, entry.standing.access)
    for owner in np.unique(planner.fences.owner[barring]).tolist():
        fence = planner.fences.all[owner]
        tests.append((f"is in reservation {fence.name}", fits | ~table.mask(fence.nodes.tolist())))
    tests.append(("is closed to this user by its access policy", fits))
    verdicts = np.full(len(table.nodes), "has room", object)
    for words, passes in reversed(tests):
        verdicts[~passes] = words
    return {name: verdicts[index] for name, index in table.index.items()}


def _ended_job(store: Path, word: str) -> EndedJob | None:
    """The latest run of the job that is named by its id, its short id, or ID@MANAGER."""
    sql = (
        f"SELECT {FINISHED_COLUMNS} FROM finished WHERE id = ?1 OR (id = ?2 AND manager = ?3)"
        " OR (id > ?1 || '.' AND id < ?1 || '/') ORDER BY rowid DESC LIMIT 1"
    )
    name, _, manager = word.rpartition("@")
    for row in query_history(store, sql, word, name, manager):
        fields = dict(zip(FinishedJob.__struct_fields__, row, strict=True))
        renamed = {"class": "job_class", "start_time": "start", "end_time": "end"}
        fields |= {new: fields[old] for new, old in renamed.items()} | {"ending": ""}
        job = msgspec.convert(fields, EndedJob, strict=False)
        job.ending = _ending(job)
        return job
    return None


def _ending(job: EndedJob) -> str:
    if not job.start_time:
        verb = "cancelled" if job.state == "Removed" else "taken off the queue"
        return f"it was {verb} before it started"
    ran = job.end_time - job.start_time
    status = "" if job.exit_code is None else f" with exit code {job.exit_code}"
    if job.state == "Completed":
        verb = "failed" if job.exit_code else "completed"
    else:
        verb = "was requeued" if job.state == "Requeued" else "was cancelled"
    late = f", past its limit of {format_duration(job.wclimit)}" if ran > job.wclimit else ""
    return f"it {verb}{status} after {format_duration(ran)}{late}"


async def show_start(request: ShowStart, caller: Caller) -> Estimate:
    scheduler = caller.daemon.scheduler
    cluster, entry = scheduler.find(request.job)
    steps = scheduler.forecast(cluster, entry, caller.daemon.core.now())
    while True:
        try:
            next(steps)
        except StopIteration as done:
            found = done.value
            break
        await trio.lowlevel.checkpoint()
    return Estimate(
        id=entry.job.id,
        procs=entry.shape.procs,
        wclimit=entry.wclimit,
        start=found.start,
        basis=found.basis,
        jobs_ahead=found.jobs_ahead,
        started=bool(entry.activity),
        partition=partition_of(cluster, found.nodes),
        nodes=found.nodes,
    )
