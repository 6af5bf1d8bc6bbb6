"""The ways in which a run ends, and the correction when a job proves not to have ended."""

from collections.abc import Iterable

from msgspec.structs import replace

from wikibridge.model import Job, JobState
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import failed_starts, queueing, runs
from wikibridge.scheduler.lifecycle.dependencies import is_known, judge_afresh, unmeet
from wikibridge.scheduler.lifecycle.transitions import Event
from wikibridge.scheduler.state.endings import Ending, succeeded
from wikibridge.scheduler.state.jobs import JobRecord, Run
from wikibridge.scheduler.state.stored import FinishedJob, StoredRun


def earlier_ending(cluster: Cluster, job: Job) -> Ending | None:
    """How the job was taken to have ended, if this report is of that same submission."""
    ending = cluster.endings.by_job.get(job.id)
    if ending is None or (ending.queue_time != job.queue_time and ending.was_seen):
        return None
    return ending if ending.vanished or ending.attempts >= job.attempts else None


def finish(cluster: Cluster, job: Job) -> None:
    """The manager reports that the job has ended."""
    record, earlier = cluster.jobs.get(job.id), earlier_ending(cluster, job)
    history = earlier.history if earlier else None
    if record:
        if record.run and cluster.failed_starts.bouncing and job.state is JobState.COMPLETED:
            failed_starts.completed(cluster, record.run.stored.placement)
        if record.run or not earlier or earlier.vanished:
            history = runs.close(cluster, record, job, job.state.value)
        queueing.remove(cluster, record)
    cluster.drop_overrides(job.id)
    outcome = succeeded(job.state, job.exit_code)
    corrected = earlier and not record and earlier.succeeded != outcome
    if corrected:
        # Some managers give the exit status only in a later report.
        unmeet(cluster, job.id)
        if history:
            cluster.site.retract_history([history])
            history = replace(history, state=job.state.value, exit_code=job.exit_code)
            cluster.site.add_history(history)
    if record or not earlier or corrected:
        ending = Ending(
            outcome,
            job.queue_time,
            job.attempts,
            cluster.now,
            history=history,
            start_time=job.start_time,
        )
        _note(cluster, job.id, ending)


def vanish(cluster: Cluster, record: JobRecord, since: int) -> None:
    """The job left the listing at `since`, with no last report.

    One that ran is taken to have completed, though not to have succeeded.
    """
    job, run = record.job, record.run
    if end := record.earlier_end:
        last = replace(job, state=JobState(end.state), completion_time=end.end)
        finish(cluster, replace(last, exit_code=end.exit_code))
        return
    ran = run is not None and not run.stop
    last = Job(job.id, completion_time=min(since, record.end) if run else since)
    history = runs.close(
        cluster, record, last, (JobState.COMPLETED if ran else JobState.REMOVED).value
    )
    queueing.remove(cluster, record)
    if job.id in cluster.overrides:
        cluster.pending.orphaned_overrides[job.id] = cluster.now
    ending = Ending(
        *(None if ran else False, job.queue_time, job.attempts, cluster.now),
        vanished=True,
        history=history,
        run=run.stored if run else None,
        start_time=run.stored.job.start_time if run else 0,
    )
    _note(cluster, job.id, ending)


def went_unseen(cluster: Cluster, job: str) -> None:
    """A job that others wait for has gone while no daemon ran, unless it was listed after all."""
    if not is_known(cluster, job):
        _note(cluster, job, Ending(None, 0, 0, cluster.now, vanished=True))


def _note(cluster: Cluster, job: str, ending: Ending) -> None:
    cluster.endings.add(job, ending)
    cluster.dependents.changed.add(job)


def requeued(cluster: Cluster, record: JobRecord, job: Job) -> None:
    """The run is over, and the job waits again. The caller puts it in the queue."""
    run = record.run
    assert run
    runs.close(cluster, record, job, REQUEUED)
    cluster.queue.remove(record)
    record.earlier_end = None
    runs.clear_preempted(cluster, record)
    if "RETRY" not in job.flags:
        failed_starts.returned(cluster, record, run)


def correct_comebacks(cluster: Cluster, jobs: Iterable[Job]) -> None:
    """Take back the end, the history and the charge of each job that has not ended after all.

    This comes before any of the jobs is looked at, so that none sees another as ended.
    """
    ended, untrue = cluster.endings.by_job, []
    for job in jobs:
        if job.id in ended and job.id not in cluster.started:
            if (ending := earlier_ending(cluster, job)) and _contradicts(job, ending):
                untrue += [ending.history] if ending.history else []
                _revive(cluster, job, ending)
    if untrue:
        cluster.site.retract_history(untrue)


def _contradicts(job: Job, ending: Ending) -> bool:
    if ending.vanished:
        return True
    # After a last report, one that it waits is stale or is news of a requeue; neither undoes it.
    active = job.state is JobState.RUNNING or job.state is JobState.SUSPENDED
    return active and ending.history is not None and not _started_anew(job, ending)


def _started_anew(job: Job, ending: Ending) -> bool:
    """The manager's clock may differ from ours, so its own earlier word is the better guide."""
    if ending.start_time:
        return bool(job.start_time) and job.start_time != ending.start_time
    return ending.history is not None and job.start_time > ending.history.end


def _revive(cluster: Cluster, job: Job, ending: Ending) -> None:
    history, site = ending.history, cluster.site
    cluster.endings.drop(job.id)
    unmeet(cluster, job.id)
    record = cluster.jobs.get(job.id) or queueing.add(cluster, job)
    cluster.queue.remove(record)
    judge_afresh(cluster, record)
    site.warn("job reappeared", cluster.name, job.id)
    if not ending.vanished:
        record.earlier_end = history
    if history is None or not history.start:
        return
    waits = job.state is JobState.IDLE or job.state is JobState.HOLD
    ran_again = job.attempts > ending.attempts or _started_anew(job, ending)
    if waits:
        distrust_waiting(cluster, record, ending)
    if ran_again or (waits and (not ending.run or ending.run.confirmed)):
        # That run did end, but the job did not.
        site.add_history(replace(history, state=REQUEUED))
        return
    if history.charge:
        site.policy.teller.debit(cluster.name, job.id, history.account, -history.charge)
    if not waits:
        stored = ending.run or _run_from(history, job)
        start, end = cluster.plausible(stored.start), cluster.plausible(history.end)
        run = Run(replace(stored, start=start), accepted=True)
        runs.adopt(cluster, record, run, Event.RESTORE, end)
        runs.take_lien(cluster, record)


def distrust_waiting(cluster: Cluster, record: JobRecord, ending: Ending) -> None:
    """A report that a job waits, just after it ended, may be stale. A later full poll decides."""
    if cluster.now <= ending.noticed + cluster.timeout:
        cluster.pending.revived[record.job.id] = ending.noticed + cluster.timeout + 1
        record.in_doubt = True


def _run_from(history: FinishedJob, job: Job) -> StoredRun:
    return StoredRun(history.manager, job, job.placement, history.start, True, history.backfilled)
