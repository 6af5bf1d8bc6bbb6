"""Stops the jobs that outrun their limit or use more than they asked for."""

from collections.abc import Iterator

from wikibridge.model import Cancel, Command, JobState, Requeue, Resume, Suspend
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import runs
from wikibridge.scheduler.results import Decision
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.queue import READY_AT
from wikibridge.text import format_duration

ASK_AGAIN_AFTER = 120
"""How long a job that was told to stop may take over it."""


def stop(cluster: Cluster, entry: Entry, action: str, wallclock: bool = False) -> Command:
    assert entry.activity
    entry.activity.stopping_since = cluster.now
    if action == "SUSPEND":
        return Suspend(entry.job.id)
    return Requeue(entry.job.id) if action == "REQUEUE" else Cancel(entry.job.id, wallclock)


def dismiss(cluster: Cluster, entry: Entry) -> Cancel:
    """Cancel a waiting job. No pass may start it before a report can show it gone."""
    cluster.keep_out(entry, cluster.now + ASK_AGAIN_AFTER)
    return Cancel(entry.job.id)


def unqueued(cluster: Cluster) -> Iterator[Decision]:
    """After a pass: the NOQUEUE jobs that had their chance in it."""
    for entry in list(cluster.impatient):
        if entry.activity or entry.row < 0 or "NOQUEUE" not in entry.job.flags:
            del cluster.impatient[entry]
        elif cluster.queue.get(entry, READY_AT) <= cluster.now and entry not in cluster.claims:
            yield Decision(dismiss(cluster, entry), "it asked not to queue, and cannot start now")


def _may_ask_at(entry: Entry) -> int:
    assert entry.activity
    asked = entry.activity.stopping_since
    return max(asked + ASK_AGAIN_AFTER if asked else 0, entry.activity.spared_until)


def overruns(cluster: Cluster) -> Iterator[Decision]:
    """Looks through the running jobs only when one of them is due."""
    now, settings = cluster.now, cluster.site.settings
    if now < cluster.books.next_deadline:
        return
    action = "CANCEL" if settings.jobs.overrun_action == "CANCEL" else settings.queue.preempt
    soonest = FOREVER
    for entry in cluster.started.values():
        activity = entry.activity
        assert activity
        if activity.resume_again_at and entry.job.state is JobState.SUSPENDED:
            if activity.resume_again_at <= now:
                activity.resume_again_at = 0
                yield Decision(Resume(entry.job.id), "the answer to its resumption was lost")
            soonest = min(soonest, activity.resume_again_at or FOREVER)
        if (due := entry.end) <= now:
            due = _overdue(cluster, entry)
        if due <= now:
            limit, over = format_duration(entry.wclimit), format_duration(now - entry.end)
            why = f"it is {over} past its limit of {limit}"
            yield Decision(stop(cluster, entry, action, wallclock=True), why)
            due = now + ASK_AGAIN_AFTER
        soonest = min(soonest, due)
    cluster.books.next_deadline = soonest


def _overdue(cluster: Cluster, entry: Entry) -> int:
    """When to act on a job that has reached its limit."""
    activity, profile = entry.activity, entry.profile
    assert activity
    if activity.run.suspended_since:
        return FOREVER
    if activity.doubted_since or not activity.run.confirmed:
        return cluster.now + ASK_AGAIN_AFTER
    if not (entry.job.wclimit or profile.default_wclimit):
        # Nobody set this limit: it serves for planning, and is no ground for ending the job.
        more = cluster.now - entry.end + entry.wclimit
        runs.amend(cluster, entry, extension=activity.run.extension + more)
        return entry.end
    grace = cluster.site.settings.jobs.max_overrun if profile.overrun is None else profile.overrun
    return FOREVER if grace < 0 else max(entry.end + grace + 1, _may_ask_at(entry))


def excesses(cluster: Cluster, suspects: set[str]) -> Iterator[Decision]:
    """RESOURCELIMITPOLICY. A job stays among the suspects while it is over."""
    now = cluster.now
    for job in sorted(suspects):
        entry = cluster.started.get(job)
        if not entry or not entry.activity or entry.activity.run.suspended_since:
            suspects.discard(job)
            continue
        procs, _, memory, disk, swap = entry.shape.totals
        use = {
            "PROC": (entry.job.used_procs, procs),
            "MEM": (entry.job.used_memory, memory),
            "DISK": (entry.job.used_disk, disk),
            "SWAP": (entry.job.used_swap, swap),
        }
        limits = cluster.site.settings.jobs.resource_limits
        broken = [limit for limit in limits if use[limit.resource][0] > use[limit.resource][1] > 0]
        entry.activity.over_limit_since = (entry.activity.over_limit_since or now) if broken else 0
        if not broken:
            suspects.discard(job)
        for limit in broken:
            grace = limit.grace if limit.policy == "EXTENDEDVIOLATION" else 0
            if now >= max(entry.activity.over_limit_since + grace, _may_ask_at(entry)):
                used, asked = use[limit.resource]
                why = f"it uses {used} of {limit.resource} and asked for {asked}"
                yield Decision(stop(cluster, entry, limit.action), why)
