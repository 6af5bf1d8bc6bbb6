"""Keeps each job's record and its row in the queue true to its reports and to the settings."""

from wikibridge.model import Job
from wikibridge.net.backoff import backoff
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle.dependencies import tick_off, unmet_dependency
from wikibridge.scheduler.policy.barriers import lasting_barrier
from wikibridge.scheduler.policy.plugins import FAILED
from wikibridge.scheduler.state.deferred import Work, complete
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import SINCE

_FIRST_READMISSION, _LONGEST_READMISSION = 2, 300


def add(cluster: Cluster, job: Job) -> JobRecord:
    """Make the record of a job that is new. It is neither queued nor booked yet."""
    if (overrides := cluster.overrides.get(job.id)) and overrides.owner != job.user:
        cluster.drop_overrides(job.id)
    cluster.pending.orphaned_overrides.pop(job.id, None)
    record = cluster.jobs[job.id] = cluster.admit(job)
    return record


def remove(cluster: Cluster, record: JobRecord) -> None:
    """Forget a job that has no run."""
    job, pending = record.job.id, cluster.pending
    del cluster.jobs[job]
    cluster.queue.remove(record)
    cluster.dependents.forget(job)
    cluster.failed_starts.in_a_row.discard(job)
    pending.missing.pop(job, None)
    pending.revived.pop(job, None)


def revise(cluster: Cluster, record: JobRecord, reported: Job) -> None:
    """Take a new report of a job, or new settings for it, and correct the accounting."""
    new, run = cluster.admit(reported), record.run
    if run:
        cluster.accounting.detach(record, run, cluster.now)
    record.reported, record.job, record.context = reported, new.job, new.context
    record.shape, record.rejection = new.shape, new.rejection
    record.wclimit, record.duration = new.wclimit, new.duration
    if run:
        cluster.accounting.attach(record, run, cluster.now)
    elif record.row >= 0:
        enqueue(cluster, record)


def override(cluster: Cluster, record: JobRecord, **changes: object) -> None:
    """Change a job's overrides, and all that follows from them."""
    cluster.store_overrides(record, **changes)
    revise(cluster, record, record.reported)


def enqueue(cluster: Cluster, record: JobRecord) -> None:
    """Put a waiting job in the queue, or bring its row up to date."""
    job, pending = record.job, cluster.pending
    barrier = lasting_barrier(record, cluster.overrides.get(job.id), cluster.policy.jobs)
    if job.depends:
        unmet = unmet_dependency(cluster, record)
        barrier = barrier or unmet
    else:
        cluster.dependents.forget(job.id)
    if "NOQUEUE" in job.flags:
        pending.impatient.add(job.id)
    if record.rejection or pending.readmissions:
        _plan_readmission(cluster, record)
    record.barrier = barrier
    since, overrides = _counts_from(cluster, record), cluster.overrides.get(job.id)
    # Unlike `since`, this goes on counting while a limit keeps the job waiting.
    counts_from = overrides.counts_from if overrides else 0
    record.arrived = max(job.queue_time or record.first_seen, job.start_date, counts_from)
    ready_at = FOREVER if record.in_doubt else job.start_date
    if overrides:
        ready_at = max(ready_at, overrides.deferred_until, overrides.cancelled_until)
    cluster.queue.put(record, overrides, FOREVER if barrier else min(ready_at, FOREVER - 1), since)


def doubt(cluster: Cluster, record: JobRecord, in_doubt: bool) -> None:
    record.in_doubt = in_doubt
    enqueue(cluster, record)


def tell_dependents(cluster: Cluster) -> Work:
    """Once for each report, however many of the jobs that one waits for have changed."""
    for job, others in cluster.dependents.take_affected(cluster.now):
        record = cluster.jobs[job]
        if record.row >= 0 and not record.run and not tick_off(cluster, record, others):
            enqueue(cluster, record)
        yield


def _counts_from(cluster: Cluster, record: JobRecord) -> int:
    """When the job's wait began, moved on by the time that it has spent barred."""
    job, now, new = record.job, cluster.now, record.row < 0
    if new:
        overrides = cluster.overrides.get(job.id)
        record.barred_since = overrides.barred_since if overrides else 0
        since = min(max(job.queue_time or now, overrides.counts_from if overrides else 0), now)
    else:
        since = cluster.queue.get(record, SINCE)
    eligible = min(job.eligible_time, now)
    if cluster.policy.accrual == "ALWAYS":
        return max(since, eligible)
    if new and record.barrier:
        record.barred_since = record.barred_since or since
    elif bool(record.barrier) != bool(record.barred_since):
        if record.barred_since:
            since += max(0, now - max(record.barred_since, since))
        record.barred_since = now if record.barrier else 0
        cluster.store_overrides(record, counts_from=since, barred_since=record.barred_since)
    since = max(since, eligible)
    return max(since, job.start_date) if job.start_date > now else min(since, now)


def _plan_readmission(cluster: Cluster, record: JobRecord) -> None:
    """Admission plugins are asked again at the time that they name, and after they have failed."""
    due, job, rejection = cluster.pending.readmissions, record.job.id, record.rejection
    moment, failures = due.pop(job, (0, 0))
    if rejection and rejection.rule == FAILED:
        if moment <= cluster.now:
            failures += 1
            moment = cluster.now + int(backoff(failures, _FIRST_READMISSION, _LONGEST_READMISSION))
        due[job] = moment, failures
    elif rejection and rejection.retry_at:
        due[job] = max(rejection.retry_at, cluster.now + 1), 0


def readmit_due(cluster: Cluster) -> None:
    due = cluster.pending.readmissions
    for job in [job for job, (moment, _) in due.items() if moment <= cluster.now]:
        if (record := cluster.jobs.get(job)) and record.row >= 0 and not record.run:
            revise(cluster, record, record.reported)
        else:
            del due[job]


def refresh(cluster: Cluster) -> None:
    """Bring reservations, and all that follows from them, up to date."""
    if cluster.intake.has_news or cluster.calendar.is_due(cluster.now):
        complete(refreshing(cluster))
    cluster.placer.refresh()


def refresh_calendar(cluster: Cluster) -> None:
    """Bring reservations up to date. What follows for the jobs is left to `refresh`."""
    cluster.intake.terms_changed |= cluster.calendar.refresh(cluster.now)


def refreshing(cluster: Cluster) -> Work:
    refresh_calendar(cluster)
    if cluster.intake.outdated:
        yield from revise_all(cluster)
    elif cluster.intake.has_news:
        yield from _follow_contexts(cluster)


def _follow_contexts(cluster: Cluster) -> Work:
    """Work out again only the jobs whose access to nodes has changed."""
    stale = set()
    for context in cluster.intake.renew_contexts():
        if context:
            stale.add(context)
        yield
    if stale:
        for record in [each for each in cluster.jobs.values() if each.context in stale]:
            revise(cluster, record, record.reported)
            yield


def revise_all(cluster: Cluster) -> Work:
    """Work out every job again, after a change to what that depends on."""
    cluster.renew_policy()
    for record in list(cluster.jobs.values()):
        revise(cluster, record, record.reported)
        yield
    yield from _follow_contexts(cluster)
