"""The life of a run, from the decision to start to the charge.

A start's nodes stay booked until it is refused, or a report shows what became of it.
"""

from operator import attrgetter

from msgspec.structs import replace

from wikibridge.model import Job, JobState, Placement, Resume, Share, Start, Status
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle.funding import lien_for
from wikibridge.scheduler.state.jobs import Activity, Entry
from wikibridge.scheduler.state.requests import Allocation
from wikibridge.scheduler.state.stored import FinishedJob, Run

REQUEUED = "Requeued"
_CLOCK_SLACK = 2
_booked_part = attrgetter(
    *("requests", "wclimit", "suspended_for", "flags", "node_access"),
    *("user", "group", "account", "qos", "job_class"),
)


def placement_of(cluster: Cluster, allocation: Allocation) -> Placement:
    nodes = cluster.table.nodes
    return tuple([Share(nodes[node].name, tasks, request) for request, node, tasks in allocation])


def begin(cluster: Cluster, entry: Entry, allocation: Allocation, backfilled: bool) -> Start:
    """Book a start that is about to be sent."""
    placement = placement_of(cluster, allocation)
    run = Run(cluster.name, entry.reported, placement, cluster.now, backfilled=backfilled)
    adopt(cluster, entry, run)
    cluster.queue.set_aside(entry)
    _take_lien(cluster, entry)
    return Start(entry.job.id, placement)


def _take_lien(cluster: Cluster, entry: Entry) -> None:
    if (teller := cluster.site.teller).enabled:
        teller.lien(cluster.name, entry.job.id, entry.profile.account, lien_for(cluster, entry))


def adopt(cluster: Cluster, entry: Entry, run: Run, charged: bool = False) -> Activity:
    activity = entry.activity = Activity(run, charged=charged)
    cluster.started[entry.job.id] = entry
    if run.suspended_since:
        cluster.suspended[entry.job.id] = entry
    cluster.books.attach(entry, run.start)
    _save(cluster, activity)
    return activity


def _save(cluster: Cluster, activity: Activity) -> None:
    if not activity.charged:
        cluster.site.journal.records[f"run {cluster.name} {activity.run.job.id}"] = activity.run


def amend(cluster: Cluster, entry: Entry, **changes: object) -> None:
    assert entry.activity
    cluster.books.detach(entry, cluster.now)
    entry.activity.run = replace(entry.activity.run, **changes)
    cluster.books.attach(entry, cluster.now)
    _save(cluster, entry.activity)


def set_suspended(cluster: Cluster, entry: Entry, suspended: bool) -> None:
    assert entry.activity
    run, now = entry.activity.run, cluster.now
    if suspended and not run.suspended_since:
        amend(cluster, entry, suspended_since=now)
        cluster.suspended[entry.job.id] = entry
        entry.activity.stopping_since = 0
    elif run.suspended_since and not suspended:
        paused = run.suspended_for + max(0, now - run.suspended_since)
        amend(cluster, entry, suspended_since=0, suspended_for=paused)
        del cluster.suspended[entry.job.id]


def resume(cluster: Cluster, entry: Entry) -> Resume:
    """Book a resumption that is about to be sent."""
    assert entry.activity
    entry.activity.resuming = True
    set_suspended(cluster, entry, False)
    return Resume(entry.job.id)


def observe(cluster: Cluster, entry: Entry, job: Job, charged: bool) -> bool:
    """Take a report that the job is running or suspended. Return whether it moved."""
    now, activity, moved = cluster.now, entry.activity, True
    cluster.queue.remove(entry)
    if activity:
        moved = _follow(cluster, entry, activity, job)
    else:
        cluster.revise(entry, job)
        run = Run(cluster.name, job, job.placement, min(job.start_time or now, now), confirmed=True)
        activity = adopt(cluster, entry, run, charged)
        if not charged:
            _take_lien(cluster, entry)
    if activity.doubted_since:
        # Its limit could not be enforced while it was in doubt.
        cluster.books.next_deadline = min(cluster.books.next_deadline, entry.end)
    activity.doubted_since = 0
    if job.state is JobState.RUNNING and (activity.resuming or activity.run.suspended_since):
        activity.resuming, activity.resume_again_at = False, 0
        if cluster.marks_of(entry).preempted:
            cluster.mark(entry, preempted=False)
    set_suspended(cluster, entry, job.state is JobState.SUSPENDED and not activity.resuming)
    return moved


def _follow(cluster: Cluster, entry: Entry, activity: Activity, job: Job) -> bool:
    """Correct the books of a known run. Return whether it moved."""
    run, old = activity.run, entry.reported
    moved = bool(job.placement) and set(job.placement) != set(run.placement)
    # An earlier start than ours is the manager's clock; a later one is a real delay.
    late = run.start + _CLOCK_SLACK < job.start_time <= cluster.now
    activity.run = replace(run, job=job, confirmed=True)
    if _booked_part(old) != _booked_part(job) or cluster.site.plugins.admissions:
        cluster.revise(entry, job)
    else:
        entry.reported = entry.job = job
    if moved or late or (not run.confirmed and activity.procs > entry.shape.procs):
        start = job.start_time if late else run.start
        amend(cluster, entry, placement=job.placement or run.placement, start=start)
    if _count_cpu_time(cluster, entry, job.cpu_seconds - run.job.cpu_seconds):
        # Otherwise a restart would count it again.
        _save(cluster, activity)
    return moved


def _count_cpu_time(cluster: Cluster, entry: Entry, seconds: int) -> bool:
    counts = seconds > 0 and cluster.site.settings.fairshare.policy == "UTILIZEDPS"
    if counts:
        cluster.site.fairshare.change(entry.profile, 0, cluster.now, seconds)
    return counts


def _drop(cluster: Cluster, entry: Entry, until: int, charge: float) -> None:
    job, site = entry.job.id, cluster.site
    cluster.books.detach(entry, until)
    entry.activity = None
    del cluster.started[job]
    cluster.suspended.pop(job, None)
    site.journal.records[f"run {cluster.name} {job}"] = None
    if site.teller.enabled or site.ledger.liens:
        site.teller.debit(cluster.name, job, entry.profile.account, charge)


def undo(cluster: Cluster, entry: Entry) -> None:
    """The job did not start after all."""
    assert entry.activity
    _drop(cluster, entry, entry.activity.run.start, 0)
    cluster.enqueue(entry)


def close(cluster: Cluster, entry: Entry, last: Job, state: str) -> None:
    """End the job's run, if it had one: release its nodes, charge it and record it."""
    now, activity, job = cluster.now, entry.activity, entry.job
    end = min(last.completion_time or now, now)
    ran_unseen = max(job.queue_time, 1) <= last.start_time < last.completion_time
    if activity is None and state != REQUEUED and ran_unseen:
        run = Run(cluster.name, last, (), min(last.start_time, now), confirmed=True)
        activity = adopt(cluster, entry, run)
    start, charge, procs, nodes, backfilled = 0, 0.0, entry.shape.procs, 0, False
    if activity:
        run = activity.run
        proven = run.confirmed or last.start_time or activity.outcome is Status.DONE
        if activity.charged or (state == JobState.REMOVED and not proven):
            _drop(cluster, entry, run.start, 0)
            if activity.charged:
                return
        else:
            start, end = run.start, end if end >= run.start else max(now, run.start)
            procs, backfilled = activity.procs, run.backfilled
            nodes = len({share.node for share in run.placement})
            charge = _price(cluster, entry, last, state, end)
            _count_cpu_time(cluster, entry, last.cpu_seconds - run.job.cpu_seconds)
            _drop(cluster, entry, end, charge)
    cluster.site.record(
        FinishedJob(
            *(cluster.name, job.id, state, job.user, job.group),
            *(entry.profile.account, job.job_class, entry.profile.names["qos"]),
            procs=procs,
            nodes=nodes,
            memory=entry.shape.totals[2],
            wclimit=entry.wclimit,
            queue_time=job.queue_time,
            start=start,
            end=end,
            exit_code=last.exit_code,
            backfilled=backfilled,
            charge=charge,
            name=job.name,
            failure=dict(last.extra).get("FAILURE", "") if last.extra else "",
        )
    )


def _price(cluster: Cluster, entry: Entry, last: Job, state: str, end: int) -> float:
    assert entry.activity
    if not (teller := cluster.site.teller).enabled:
        return 0.0
    run, procs = entry.activity.run, entry.activity.procs
    suspended_for = max(run.suspended_for, last.suspended_for)
    seconds = max(0, (run.suspended_since or end) - run.start - suspended_for)
    success = state == JobState.COMPLETED or seconds >= entry.wclimit
    equivalents = max(procs, cluster.books.equivalents(entry))
    cpu_seconds = max(last.cpu_seconds, run.job.cpu_seconds)
    return teller.price(procs, equivalents, seconds, cpu_seconds, success)
