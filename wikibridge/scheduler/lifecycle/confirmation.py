"""Settles from later polls what one answer or one listing could not.

A start that got no answer may still arrive late, and a manager that said yes may be slow to show
it. A listing may omit jobs by mistake, as after the manager's own restart. In each case the job
keeps its nodes until a full poll, begun late enough, agrees.
"""

from collections.abc import Iterable, Iterator

from wikibridge.model import Job, NodeState
from wikibridge.scheduler.cluster import Cluster, Omission
from wikibridge.scheduler.lifecycle import endings, failed_starts, queueing, runs
from wikibridge.scheduler.lifecycle.transitions import Event, move
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.state.jobs import JobRecord, Run, RunState

_STALEST = 3
"""The most seconds by which a lagging listing is taken to be older than a job."""
_KEEP_OVERRIDES = 86400
"""How long the overrides of a job that vanished are kept, in case it is listed again."""
_OCCUPIED = (NodeState.RUNNING, NodeState.DRAINING)


def omitted(cluster: Cluster, jobs: Iterable[str]) -> None:
    """A listing has left these out."""
    now, missing, lagging = cluster.now, cluster.pending.missing, cluster.capabilities.lagging
    lag = min(cluster.timeout, _STALEST) if lagging else 0
    expected = []
    for job in jobs:
        if job in missing or not (record := cluster.jobs.get(job)):
            continue
        runs.withdraw(cluster, record)
        missing[job] = Omission(now, max(now, record.first_seen + lag) + 1)
        if not lagging or _was_cancelled(cluster, record):
            expected.append(record)
        if record.run:
            move(cluster, record, Event.OMITTED)
        else:
            queueing.doubt(cluster, record, True)
    # Only now, or one omitted job would explain why the node of another is in use.
    for record in expected:
        if not _holds_nodes(cluster, record):
            endings.vanish(cluster, record, now)


def _was_cancelled(cluster: Cluster, record: JobRecord) -> bool:
    if record.run:
        return bool(record.run.stop and record.run.stop.action == "CANCEL")
    return cluster.now < cluster.overrides_of(record).cancelled_until


def listed_again(cluster: Cluster, job: Job) -> None:
    del cluster.pending.missing[job.id]
    cluster.jobs[job.id].in_doubt = job.id in cluster.pending.revived


def _holds_nodes(cluster: Cluster, record: JobRecord) -> bool:
    """Whether one of the job's nodes reports more in use than its other running jobs explain."""
    booking = record.run and record.run.booking
    running = cluster.in_state[RunState.RUNNING]
    for index, amounts in booking.pieces.items() if booking else ():
        node = cluster.table.nodes[index]
        if not amounts.get(PROCS) or not (node.state.usable or node.state in _OCCUPIED):
            continue
        if node.free_procs is not None:
            used = node.procs - node.free_procs
        else:
            used = node.procs if node.state is NodeState.BUSY else int(node.state in _OCCUPIED)
        others = (b for b in cluster.planner.occupants[index] if b is not booking)
        if used > sum(b.pieces[index].get(PROCS, 0) for b in others if b.label in running):
            return True
    return False


def _unconfirmed(cluster: Cluster) -> Iterator[tuple[JobRecord, Run]]:
    for state in (RunState.ACCEPTED, RunState.UNCONFIRMED):
        for record in cluster.in_state[state].values():
            assert record.run
            yield record, record.run


def _believed_after(cluster: Cluster, run: Run) -> int:
    """A poll begun after this time that still shows the job waiting is believed."""
    slow_to_show = run.accepted and not run.stored.confirmed
    return run.since + (cluster.policy.jobs.sync_time if slow_to_show else cluster.timeout)


def poll_due(cluster: Cluster, after: int) -> int | None:
    """Return when to poll again to settle something. A poll begun at `after` was too early."""
    pending, sync_time = cluster.pending, cluster.policy.jobs.sync_time
    moments = [*pending.revived.values(), *pending.unlisted.values()]
    moments += (run.since + 1 for run in pending.unanswered)
    for omission in pending.missing.values():
        moments += omission.believed_from, omission.since + sync_time
    for record, run in _unconfirmed(cluster):
        # A job is ended or preempted only once a report has shown it to run.
        moments += _believed_after(cluster, run) + 1, record.end
        if "PREEMPTEE" in record.profile.flags:
            moments.append(run.since + 1)
    return min((moment for moment in moments if moment > after), default=None)


def wants_full_poll(cluster: Cluster) -> bool:
    pending, unconfirmed = cluster.pending, cluster.in_state[RunState.UNCONFIRMED]
    if pending.missing or pending.revived or pending.unlisted or unconfirmed:
        return True
    return any(_believed_after(cluster, run) <= cluster.now for _, run in _unconfirmed(cluster))


def believe(cluster: Cluster, poll_began: int) -> None:
    """Draw the conclusions from a full poll."""
    now, pending = cluster.now, cluster.pending
    for job, omission in list(pending.missing.items()):
        if omission.believed_from <= poll_began:
            record = cluster.jobs[job]
            overdue = now >= omission.since + cluster.policy.jobs.sync_time
            if overdue or not _holds_nodes(cluster, record):
                endings.vanish(cluster, record, omission.since)
    for job in [job for job, moment in pending.revived.items() if moment <= poll_began]:
        del pending.revived[job]
        if not cluster.jobs[job].run and job not in pending.missing:
            queueing.doubt(cluster, cluster.jobs[job], False)
    for job in [job for job, moment in pending.unlisted.items() if moment <= poll_began]:
        del pending.unlisted[job]
        endings.went_unseen(cluster, job)
    # The manager may only now have got to a late start, so the wait for it begins here.
    for run in pending.unanswered:
        if run.state is RunState.UNCONFIRMED:
            run.since = now
    pending.unanswered = []
    for record, run in list(_unconfirmed(cluster)):
        if _believed_after(cluster, run) < poll_began:
            _waits_after_all(cluster, record, run)
    for job, since in list(pending.orphaned_overrides.items()):
        if since + _KEEP_OVERRIDES < now:
            del pending.orphaned_overrides[job]
            cluster.drop_overrides(job)


def _waits_after_all(cluster: Cluster, record: JobRecord, run: Run) -> None:
    if run.stored.confirmed:
        endings.requeued(cluster, record, record.reported)
        queueing.enqueue(cluster, record)
    else:
        runs.undo(cluster, record)
        failed_starts.returned(cluster, record, run)
    cluster.site.warn("job did not start", cluster.name, record.job.id)
