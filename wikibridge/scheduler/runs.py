"""The life of a run, from the decision to start to the charge.

A start's nodes stay booked until it is refused, or a report shows what became of it.
"""

from msgspec.structs import replace

from wikibridge.model import Job, JobState, Placement, Resume, Share, Start, Status
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.entries import Activity, Allocation, Entry
from wikibridge.scheduler.records import FinishedJob, Run

REQUEUED = "Requeued"
_CLOCK_SLACK = 2


def placement_of(cluster: Cluster, allocation: Allocation) -> Placement:
    nodes = cluster.table.nodes
    return tuple([Share(nodes[node].name, tasks, request) for request, node, tasks in allocation])


def lien_for(cluster: Cluster, entry: Entry) -> float:
    size = cluster.equivalents(entry) if cluster.site.teller.by_equivalents else entry.shape.procs
    return size * entry.wclimit


def begin(cluster: Cluster, entry: Entry, allocation: Allocation, backfilled: bool) -> Start:
    """Book a start that is about to be sent."""
    placement = placement_of(cluster, allocation)
    adopt(
        cluster,
        entry,
        Run(cluster.name, entry.reported, placement, cluster.now, backfilled=backfilled),
    )
    cluster.queue.set_aside(entry)
    _take_lien(cluster, entry)
    return Start(entry.job.id, placement)


def _take_lien(cluster: Cluster, entry: Entry) -> None:
    if (teller := cluster.site.teller).enabled:
        account = entry.profile.names.get("account", "")
        teller.lien(cluster.name, entry.job.id, account, lien_for(cluster, entry))


def adopt(cluster: Cluster, entry: Entry, run: Run, charged: bool = False) -> Activity:
    activity = entry.activity = Activity(run, charged=charged)
    cluster.started[entry.job.id] = entry
    if run.suspended_since:
        cluster.suspended[entry.job.id] = entry
    cluster.attach(entry, run.start)
    _save(cluster, activity)
    return activity


def _save(cluster: Cluster, activity: Activity) -> None:
    if not activity.charged:
        cluster.site.journal.records[f"run {cluster.name} {activity.run.job.id}"] = activity.run


def amend(cluster: Cluster, entry: Entry, **changes: object) -> None:
    assert entry.activity
    cluster.detach(entry, cluster.now)
    entry.activity.run = replace(entry.activity.run, **changes)
    cluster.attach(entry, cluster.now)
    _save(cluster, entry.activity)


def set_suspended(cluster: Cluster, entry: Entry, suspended: bool) -> None:
    assert entry.activity
    run, now = entry.activity.run, cluster.now
    if suspended and not run.suspended_since:
        amend(cluster, entry, suspended_since=now)
        cluster.suspended[entry.job.id] = entry
        entry.activity.stopping_since = 0
    elif run.suspended_since and not suspended:
        paused = run.suspended_for + now - run.suspended_since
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
    now, activity = cluster.now, entry.activity
    cluster.queue.remove(entry)
    if activity is None:
        cluster.revise(entry, job)
        start = min(job.start_time or now, now)
        activity = adopt(
            cluster, entry, Run(cluster.name, job, job.placement, start, True), charged
        )
        if not charged:
            _take_lien(cluster, entry)
        moved = True
    else:
        run, old = activity.run, entry.reported
        moved = bool(job.placement) and set(job.placement) != set(run.placement)
        # An earlier start than ours is the manager's clock; a later one is a real delay.
        late = run.start + _CLOCK_SLACK < job.start_time <= now
        activity.run = replace(run, job=job, confirmed=True)
        if _books_differ(old, job) or cluster.site.plugins.admissions:
            cluster.revise(entry, job)
        else:
            entry.reported = entry.job = job
        if moved or late:
            start = job.start_time if late else run.start
            amend(cluster, entry, placement=job.placement or run.placement, start=start)
        if cluster.site.settings.fairshare.policy == "UTILIZEDPS":
            cluster.site.fairshare.change(
                entry.profile, 0, now, max(0, job.cpu_seconds - old.cpu_seconds)
            )
    if activity.doubted_since:
        cluster.next_deadline = min(cluster.next_deadline, entry.end)
    activity.doubted_since = 0
    if job.state is JobState.RUNNING and (activity.resuming or activity.run.suspended_since):
        activity.resuming, activity.resume_again_at = False, 0
        if cluster.marks_of(entry).preempted:
            cluster.mark(entry, preempted=False)
    set_suspended(cluster, entry, job.state is JobState.SUSPENDED and not activity.resuming)
    return moved


def _books_differ(old: Job, new: Job) -> bool:
    return (
        old.requests != new.requests
        or (old.wclimit, old.suspended_for, old.job_class)
        != (new.wclimit, new.suspended_for, new.job_class)
        or (old.user, old.group, old.account, old.qos)
        != (new.user, new.group, new.account, new.qos)
        or (old.flags, old.node_access) != (new.flags, new.node_access)
    )


def _drop(cluster: Cluster, entry: Entry, until: int, charge: float) -> None:
    job, site = entry.job.id, cluster.site
    cluster.detach(entry, until)
    entry.activity = None
    del cluster.started[job]
    cluster.suspended.pop(job, None)
    site.journal.records[f"run {cluster.name} {job}"] = None
    if site.teller.enabled or site.ledger.liens:
        site.teller.debit(cluster.name, job, entry.profile.names.get("account", ""), charge)


def undo(cluster: Cluster, entry: Entry) -> None:
    """The job did not start after all."""
    assert entry.activity
    _drop(cluster, entry, entry.activity.run.start, 0)
    cluster.enqueue(entry)


def close(cluster: Cluster, entry: Entry, last: Job, state: str) -> None:
    """End the job's run, if it had one: release its nodes, charge it and record it."""
    now, activity, site, names = cluster.now, entry.activity, cluster.site, entry.profile.names
    end = min(last.completion_time or now, now)
    start, charge, procs, nodes, backfilled = 0, 0.0, entry.shape.procs, 0, False
    if (
        activity is None
        and state != REQUEUED
        and entry.job.queue_time <= last.start_time < last.completion_time
    ):
        if last.start_time:
            activity = adopt(cluster, entry, Run(cluster.name, last, (), last.start_time, True))
    if activity:
        run = activity.run
        unproven = activity.outcome in (None, Status.UNKNOWN) and not (
            run.confirmed or last.start_time
        )
        if activity.charged or (unproven and state == JobState.REMOVED):
            _drop(cluster, entry, run.start, 0)
            if activity.charged:
                return
        else:
            start, end = run.start, end if end >= run.start else now
            procs, backfilled = activity.procs, run.backfilled
            nodes = len({share.node for share in run.placement})
            seconds = max(
                0, (run.suspended_since or end) - start - max(run.suspended_for, last.suspended_for)
            )
            success = state == JobState.COMPLETED or seconds >= entry.wclimit
            equivalents = max(procs, cluster.equivalents(entry))
            charge = site.teller.price(procs, equivalents, seconds, last.cpu_seconds, success)
            if site.settings.fairshare.policy == "UTILIZEDPS":
                site.fairshare.change(
                    entry.profile, 0, now, max(0, last.cpu_seconds - entry.job.cpu_seconds)
                )
            _drop(cluster, entry, end, charge)
    job = entry.job
    site.record(
        FinishedJob(
            *(cluster.name, job.id, state, job.user, job.group),
            *(names.get("account", ""), job.job_class, names["qos"]),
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
