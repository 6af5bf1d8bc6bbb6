"""Keeps a cluster in step with its manager's reports."""

from operator import attrgetter

from wikibridge.model import Job, JobState, NodeState, Report
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import confirmation, endings, failed_starts, queueing, runs
from wikibridge.scheduler.lifecycle.funding import Funding
from wikibridge.scheduler.lifecycle.transitions import Event, move
from wikibridge.scheduler.results import JobsFailedError
from wikibridge.scheduler.state.deferred import Work
from wikibridge.scheduler.state.jobs import Run, RunState


def apply(cluster: Cluster, report: Report, full_poll_began: int | None) -> Work:
    """Raises JobsFailedError, after it has tried every job."""
    changed = _apply_nodes(cluster, report) if report.nodes or report.gone_nodes else set()
    _apply_lists(cluster, report)
    if cluster.intake.outdated:
        yield from queueing.revise_all(cluster)
    endings.correct_comebacks(cluster, report.jobs)
    gone = report.gone_jobs if cluster.reported else _gone_meanwhile(cluster, report)
    waiting: list[Job] = []
    failed: dict[Job, Exception] = {}
    missing = cluster.pending.missing
    for job in report.jobs:
        try:
            if missing and job.id in missing:
                confirmation.listed_again(cluster, job)
            if job.state is JobState.IDLE or job.state is JobState.HOLD:
                waiting.append(job)
            elif job.state.finished:
                endings.finish(cluster, job)
            else:
                _seen_running(cluster, job, changed)
        except Exception as error:
            failed[job] = error
        yield
    if gone:
        confirmation.omitted(cluster, gone)
    if not cluster.reported:
        # Reservations choose their nodes around the running jobs, and the queue needs them.
        cluster.reported = True
        yield from queueing.refreshing(cluster)
        cluster.placer.refresh()
    for job in sorted(waiting, key=attrgetter("queue_time")):
        try:
            _seen_waiting(cluster, job)
        except Exception as error:
            failed[job] = error
        yield
    if failed:
        raise JobsFailedError(failed) from next(iter(failed.values()))
    if changed:
        cluster.table.measure(changed)
    if full_poll_began is not None:
        confirmation.believe(cluster, full_poll_began)
    yield from queueing.tell_dependents(cluster)
    cluster.endings.trim()
    cluster.reported_at = cluster.now


def _apply_nodes(cluster: Cluster, report: Report) -> set[int]:
    """Return the nodes to measure once the jobs have been booked."""
    table = cluster.table
    vocabulary, gone = table.vocabulary, set(report.gone_nodes)
    new = {n.name for n in report.nodes if n.name not in table.index or n.name in gone}
    rates = table.gres_rates if table.has_gres else None
    changed, flipped = table.update(report.nodes, report.gone_nodes)
    repriced = rates is not None and rates != table.gres_rates
    cluster.intake.outdated |= table.vocabulary != vocabulary
    if flipped:
        failed_starts.lift(cluster, [table.nodes[index].name for index in flipped])
    down_since = cluster.pending.down_since
    for name in gone:
        failed_starts.forget_node(cluster, name)
        down_since.pop(name, None)
    for node in report.nodes:
        if node.state is NodeState.DOWN:
            down_since.setdefault(node.name, cluster.now)
        elif down_since:
            down_since.pop(node.name, None)
    for record in cluster.started.values() if new or repriced else ():
        assert record.run
        on_new = any(share.node in new for share in record.run.stored.placement)
        if on_new or (repriced and record.shape.gres):
            runs.amend(cluster, record)
    return set(changed)


def _apply_lists(cluster: Cluster, report: Report) -> None:
    if report.reservations is not None:
        cluster.calendar.managers = report.reservations
        cluster.calendar.invalidate()
    if report.class_limits is not None:
        limits = {each.name: each for each in report.class_limits}
        cluster.intake.outdated |= limits != cluster.class_limits
        cluster.class_limits = limits
    if report.quotas is not None:
        cluster.planner.quotas.relist(report.quotas, cluster.policy.floating)
        cluster.planner.version += 1


def _gone_meanwhile(cluster: Cluster, first: Report) -> list[str]:
    """Deal with what is stored of jobs that the first report does not list. Return their runs."""
    listed, overrides = {job.id for job in first.jobs}, cluster.overrides
    cluster.pending.orphaned_overrides = dict.fromkeys(overrides.keys() - listed, cluster.now)
    for job in {job for each in overrides.values() for job in each.awaited_jobs} - listed:
        if not cluster.capabilities.lagging:
            endings.went_unseen(cluster, job)
        elif job not in cluster.endings.by_job:
            cluster.pending.unlisted[job] = cluster.now + 1
    return [job for job in cluster.started if job not in listed] + list(first.gone_jobs)


def _seen_running(cluster: Cluster, job: Job, to_measure: set[int]) -> None:
    record = cluster.jobs.get(job.id) or queueing.add(cluster, job)
    if runs.observe(cluster, record, job):
        assert record.run
        assert record.run.booking
        # What was in use by no known job may have been this one.
        to_measure.update(filter(cluster.planner.has_outside, record.run.booking.pieces))
    if cluster.pending.revived.pop(job.id, None):
        record.in_doubt = False
    if cluster.policy.jobs.resource_limits:
        cluster.pending.usage_changed.add(job.id)
    cluster.dependents.changed.add(job.id)


def _seen_waiting(cluster: Cluster, job: Job) -> None:
    if (record := cluster.jobs.get(job.id)) is None:
        _arrive(cluster, job)
        return
    if record.run and record.run.state is RunState.DECIDED and job != record.reported:
        runs.withdraw(cluster, record)
    if run := record.run:
        if _was_requeued(job, run):
            endings.requeued(cluster, record, job)
        else:
            move(cluster, record, Event.SEEN_WAITING)
    elif job.requests != record.reported.requests and job.id in cluster.overrides:
        cluster.store_overrides(record, deferred_until=0)
    if job.queue_time != record.reported.queue_time and not record.run:
        cluster.queue.remove(record)
    queueing.revise(cluster, record, job)
    if record.row < 0 and not record.run:
        queueing.enqueue(cluster, record)
        cluster.dependents.changed.add(job.id)


def _was_requeued(job: Job, run: Run) -> bool:
    """Whether a report that a started job waits is certainly newer than its start."""
    before, stop = run.stored.job, run.stop
    return (
        job.attempts > before.attempts
        or job.queue_time >= max(before.queue_time + 1, run.stored.start)
        or bool(stop and stop.action == "REQUEUE" and stop.delivered)
    ) and run.state is not RunState.DECIDED


def _arrive(cluster: Cluster, job: Job) -> None:
    ending, record = endings.earlier_ending(cluster, job), queueing.add(cluster, job)
    if ending:
        endings.distrust_waiting(cluster, record, ending)
    queueing.enqueue(cluster, record)
    if cluster.policy.teller.enabled:
        # A job that its own account cannot pay for queues on the fallback's terms.
        Funding(cluster).move(record)
    cluster.dependents.changed.add(job.id)
