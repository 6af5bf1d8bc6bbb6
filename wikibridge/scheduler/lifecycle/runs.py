"""A run's beginning, changes and end, with the booking, lien and stored record that go with it."""

from operator import attrgetter

from msgspec.structs import replace

from wikibridge.model import Job, JobState, Placement, Resume, Share, Start
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import queueing
from wikibridge.scheduler.lifecycle.funding import lien_for
from wikibridge.scheduler.lifecycle.transitions import Event, move
from wikibridge.scheduler.planner.planner import Pieces
from wikibridge.scheduler.policy.accounting import running_job
from wikibridge.scheduler.state.jobs import JobRecord, Run, RunState
from wikibridge.scheduler.state.requests import Allocation
from wikibridge.scheduler.state.stored import FinishedJob, LastSeen, StoredRun

_CLOCK_SLACK = 2
_booked_part = attrgetter(
    *("requests", "wclimit", "suspended_for", "flags", "node_access", "layout", "quotas"),
    *("user", "group", "account", "qos", "job_class"),
)


def placement_of(cluster: Cluster, allocation: Allocation) -> Placement:
    nodes = cluster.table.nodes
    shares = [
        Share(nodes[node].name, tasks, request, 0, 0, amounts)
        for request, node, tasks, amounts in allocation
    ]
    return tuple(shares)


def planned_run(
    cluster: Cluster, record: JobRecord, allocation: Allocation, backfilled: bool
) -> Run:
    shares = placement_of(cluster, allocation)
    return Run(StoredRun(cluster.name, record.reported, shares, cluster.now, backfilled=backfilled))


def begin(cluster: Cluster, record: JobRecord, allocation: Allocation, backfilled: bool) -> Start:
    """Book a start that has been decided. Every start comes through here, whoever chose it."""
    cluster.check_booked()
    pieces = record.shape.pieces(allocation, cluster.table)
    if not cluster.planner.fits(pieces):
        raise AssertionError(f"the start of job {record.job.id} would overcommit a node")
    run = planned_run(cluster, record, allocation, backfilled)
    adopt(cluster, record, run, Event.DECIDE, cluster.now, pieces)
    cluster.queue.set_aside(record)
    take_lien(cluster, record)
    return Start(record.job.id, run.stored.placement)


def adopt(
    cluster: Cluster,
    record: JobRecord,
    run: Run,
    event: Event,
    counted_from: int,
    pieces: Pieces | None = None,
) -> Run:
    """Give the job a run, book it and store it. Fairshare counts it from `counted_from`."""
    record.run = run
    move(cluster, record, event)
    cluster.accounting.attach(record, run, counted_from, pieces)
    _save(cluster, record, run)
    return run


def take_lien(cluster: Cluster, record: JobRecord) -> None:
    if (teller := cluster.policy.teller).enabled:
        teller.lien(cluster.name, record.job.id, record.profile.account, lien_for(cluster, record))


def _save(cluster: Cluster, record: JobRecord, run: Run) -> None:
    accounting = cluster.accounting
    if record.shape.gres and run.booking and (gres := accounting.named_gres(run.booking.pieces)):
        equivalents = accounting.equivalents(record, accounting.gres_of(record))
        run.stored = replace(run.stored, gres=gres, equivalents=equivalents)
    cluster.site.journal.records[f"run {cluster.name} {run.stored.job.id}"] = run.stored


def amend(cluster: Cluster, record: JobRecord, **changes: object) -> None:
    """Change the stored run, and book it again."""
    run = record.run
    assert run
    cluster.accounting.detach(record, run, cluster.now)
    run.stored = replace(run.stored, **changes)
    cluster.accounting.attach(record, run, cluster.now)
    _save(cluster, record, run)


def note_accepted(cluster: Cluster, record: JobRecord, run: Run) -> None:
    if not run.accepted:
        run.accepted = True
        cluster.queue.remove(record)
        if (plugins := cluster.policy.plugins).start_observers:
            plugins.job_started(running_job(record, run))


def follow_suspension(cluster: Cluster, record: JobRecord, event: Event) -> None:
    """Move the run, and give up or take back its processors if that suspends or resumes it."""
    run, now = record.run, cluster.now
    assert run
    move(cluster, record, event)
    suspended_since = run.stored.suspended_since
    if run.state is RunState.SUSPENDED and not suspended_since:
        amend(cluster, record, suspended_since=now)
        run.stop = None
    elif suspended_since and run.state is not RunState.SUSPENDED:
        paused = run.stored.suspended_for + max(0, now - suspended_since)
        amend(cluster, record, suspended_since=0, suspended_for=paused)


def resume(cluster: Cluster, record: JobRecord) -> Resume:
    """Book a resumption that is about to be sent."""
    follow_suspension(cluster, record, Event.RESUME)
    return Resume(record.job.id)


def observe(cluster: Cluster, record: JobRecord, job: Job) -> bool:
    """Take a report that the job is running or suspended. Return whether its nodes are news."""
    now, run, moved = cluster.now, record.run, True
    if run:
        moved = _follow(cluster, record, run, job)
    else:
        cluster.queue.remove(record)
        queueing.revise(cluster, record, job)
        start = cluster.plausible(job.start_time or now)
        run = Run(StoredRun(cluster.name, job, job.placement, start, confirmed=True))
        adopt(cluster, record, run, Event.SEEN_RUNNING, start)
        take_lien(cluster, record)
    running = job.state is JobState.RUNNING
    if run.state is not RunState.RUNNING:
        # Its limit could not be enforced until now.
        cluster.accounting.deadlines.add(job.id, record.end)
        if running and (run.state is RunState.RESUMING or run.stored.suspended_since):
            run.resume_again_at = 0
            clear_preempted(cluster, record)
    follow_suspension(cluster, record, Event.SEEN_RUNNING if running else Event.SEEN_SUSPENDED)
    note_accepted(cluster, record, run)
    return moved


def clear_preempted(cluster: Cluster, record: JobRecord) -> None:
    if (overrides := cluster.overrides.get(record.job.id)) and overrides.preempted:
        cluster.store_overrides(record, preempted=False)


def _follow(cluster: Cluster, record: JobRecord, run: Run, job: Job) -> bool:
    """Correct the accounting of a known run. Return whether it moved."""
    before, old = run.stored, record.reported
    moved = job.placement not in ((), before.placement)
    moved = moved and set(job.placement) != set(before.placement)
    # An earlier start than ours is the manager's clock; a later one is a real delay.
    late = before.start + _CLOCK_SLACK < job.start_time <= cluster.now
    late = late and job.start_time != before.job.start_time
    run.stored = replace(before, job=job, confirmed=True)
    amended = record.job is not old or cluster.policy.plugins.admissions
    if amended or _booked_part(old) != _booked_part(job):
        queueing.revise(cluster, record, job)
    else:
        record.reported = record.job = job
    if moved or late or (not before.confirmed and run.procs > record.shape.procs):
        start = job.start_time if late else before.start
        amend(cluster, record, placement=job.placement or before.placement, start=start)
    if _count_cpu_time(cluster, record, job.cpu_seconds - before.job.cpu_seconds):
        # Otherwise a restart would count it again.
        _save(cluster, record, run)
    return moved


def _count_cpu_time(cluster: Cluster, record: JobRecord, seconds: int) -> bool:
    counts = seconds > 0 and cluster.site.fairshare.settings.policy == "UTILIZEDPS"
    if counts:
        usage = seconds * cluster.accounting.usage_factor(record)
        cluster.site.fairshare.change(record.profile, 0, cluster.now, usage)
    return counts


def _drop(cluster: Cluster, record: JobRecord, event: Event, until: int, charge: float) -> None:
    job, site = record.job.id, cluster.site
    assert record.run
    cluster.accounting.detach(record, record.run, until)
    cluster.accounting.deadlines.drop(job)
    move(cluster, record, event)
    site.journal.records[f"run {cluster.name} {job}"] = None
    if site.policy.teller.enabled or site.ledger.liens:
        site.policy.teller.debit(cluster.name, job, record.profile.account, charge)


def undo(cluster: Cluster, record: JobRecord) -> None:
    """The job did not start after all, and waits again."""
    assert record.run
    _drop(cluster, record, Event.UNDO, record.run.stored.start, 0)
    queueing.enqueue(cluster, record)


def withdraw(cluster: Cluster, record: JobRecord) -> None:
    """Take back the job's start, if that is decided but not yet sent."""
    if record.run and record.run.state is RunState.DECIDED:
        undo(cluster, record)


def withdraw_all(cluster: Cluster) -> None:
    for record in list(cluster.in_state[RunState.DECIDED].values()):
        undo(cluster, record)


def close(cluster: Cluster, record: JobRecord, last: Job, state: str) -> FinishedJob:
    """End the job's run, if it had one: release its nodes, charge it and add it to the history."""
    withdraw(cluster, record)
    now, run, job = cluster.now, record.run, record.job
    end = min(last.completion_time or now, now)
    ran_unseen = max(job.queue_time, 1) <= last.start_time < last.completion_time
    if run is None and state != REQUEUED and ran_unseen:
        began = min(last.start_time, now)
        run = Run(StoredRun(cluster.name, last, last.placement, began, confirmed=True))
        adopt(cluster, record, run, Event.SEEN_RUNNING, run.stored.start)
    start, charge, procs, nodes, backfilled = 0, 0.0, record.shape.procs, 0, False
    wclimit = record.wclimit
    if run:
        stored = run.stored
        if state == JobState.REMOVED and not (stored.confirmed or last.start_time or run.accepted):
            _drop(cluster, record, Event.END, stored.start, 0)
        else:
            start, end = stored.start, end if end >= stored.start else max(now, stored.start)
            procs, backfilled = run.procs, stored.backfilled
            nodes = len({share.node for share in stored.placement})
            charge = _price(cluster, record, last, state, end)
            _count_cpu_time(cluster, record, last.cpu_seconds - stored.job.cpu_seconds)
            _drop(cluster, record, Event.END, end, charge)
    finished = FinishedJob(
        *(cluster.name, job.id, state, job.user, job.group),
        *(record.profile.account, job.job_class, record.profile.names["qos"]),
        procs=procs,
        nodes=nodes,
        memory=record.shape.totals.memory,
        wclimit=wclimit,
        queue_time=job.queue_time,
        start=start,
        end=end,
        exit_code=last.exit_code,
        backfilled=backfilled,
        charge=charge,
        name=job.name,
        failure=dict(last.extra).get("FAILURE", "") if last.extra else "",
        gpus=job.gpus(run.stored.placement if run else ()),
    )
    seen = LastSeen(job, last, run.stored.placement if run and start else ())
    cluster.site.journal.last_seen[cluster.name, job.id] = seen
    cluster.site.add_history(finished)
    return finished


def _price(cluster: Cluster, record: JobRecord, last: Job, state: str, end: int) -> float:
    assert record.run
    if not (teller := cluster.policy.teller).enabled:
        return 0.0
    stored, procs = record.run.stored, record.run.procs
    suspended_for = max(stored.suspended_for, last.suspended_for)
    seconds = max(0, (stored.suspended_since or end) - stored.start - suspended_for)
    success = state == JobState.COMPLETED or seconds >= record.wclimit
    size = max(procs, cluster.accounting.equivalents(record)) if teller.by_equivalents else procs
    cpu_seconds = max(last.cpu_seconds, stored.job.cpu_seconds)
    return teller.price(size, cluster.accounting.gres_of(record), seconds, cpu_seconds, success)
