"""Follows a step of the wall clock, so that no time seems to have passed in it.

Every time that the scheduler itself has noted moves with the clock: a job has run, waited or been
deferred for as long after the step as before it. Times that people gave, such as a reservation's
or a job's start date, stay as they are.
"""

from msgspec.structs import replace

from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster, Omission, Promises
from wikibridge.scheduler.lifecycle import queueing, runs
from wikibridge.scheduler.state.queue import SINCE

_TIMES = ("deferred_until", "counts_from", "barred_since", "cancelled_until")


def follow_step(cluster: Cluster, seconds: int) -> None:
    def moved(moment: int) -> int:
        """0 stands for no time at all, and FOREVER for no end."""
        return max(moment + seconds, 1) if 0 < moment < FOREVER else moment

    cluster.advance(moved(cluster.now))
    cluster.accrued_at, cluster.charged_at = moved(cluster.accrued_at), moved(cluster.charged_at)
    cluster.earliest_start = cluster.reported_at = moved(cluster.reported_at)
    cluster.queue.table[SINCE] += seconds

    promises, pending, calendar = cluster.promises, cluster.pending, cluster.calendar
    claims = {job: each._replace(until=moved(each.until)) for job, each in promises.claims.items()}
    cluster.promises = Promises(claims, promises.keep_reserving)
    pending.missing = {job: Omission(*map(moved, each)) for job, each in pending.missing.items()}
    pending.readmissions = dict.fromkeys(pending.readmissions, (cluster.now, 0))
    for moments in (
        *(pending.revived, pending.unlisted, pending.orphaned_overrides, pending.down_since),
        *(calendar.backing_off, calendar.lapsed_at),
    ):
        moments.update({key: moved(moment) for key, moment in moments.items()})
    calendar.invalidate()
    for score in cluster.failed_starts.scores.values():
        score.last_used += seconds
    for ending in cluster.endings.by_job.values():
        ending.noticed = moved(ending.noticed)

    for overrides in list(cluster.overrides.values()):
        times = {name: getattr(overrides, name) for name in _TIMES}
        if any(times.values()):
            cluster.put_overrides(replace(overrides, **{n: moved(t) for n, t in times.items()}))
    for record in cluster.jobs.values():
        record.first_seen = moved(record.first_seen)
        record.barred_since = moved(record.barred_since)
        if run := record.run:
            run.since, run.spared_until = moved(run.since), moved(run.spared_until)
            run.resume_again_at = moved(run.resume_again_at)
            run.over_limit_since = moved(run.over_limit_since)
            if run.stop:
                run.stop.asked_at = moved(run.stop.asked_at)
            start, suspended_since = moved(run.stored.start), moved(run.stored.suspended_since)
            runs.amend(cluster, record, start=start, suspended_since=suspended_since)
            cluster.accounting.deadlines.add(record.job.id, cluster.now)
        elif record.job.id in cluster.overrides:
            queueing.enqueue(cluster, record)
