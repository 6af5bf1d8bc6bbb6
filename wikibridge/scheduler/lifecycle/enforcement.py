"""Stops the jobs that outrun their limit, use more than they asked for, or have lost a node."""

from collections.abc import Iterator

from wikibridge.model import Cancel, Command, Requeue, Resume, Suspend
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import queueing, runs
from wikibridge.scheduler.policy.plugins import FAILED
from wikibridge.scheduler.results import Decision
from wikibridge.scheduler.state.jobs import JobRecord, Run, RunState, Stop, StopAction
from wikibridge.scheduler.state.queue import READY_AT
from wikibridge.text import format_duration

ASK_AGAIN_AFTER = 120
"""How long a job that was told to stop may take over it."""
DOWN_FOR = 300
"""How long a node must have been down before JOBMAXSTARTTIME ends its jobs, as in Maui."""


def stop(
    cluster: Cluster, record: JobRecord, action: StopAction, wallclock: bool = False
) -> Command:
    assert record.run
    record.run.stop = Stop(action, cluster.now)
    if action == "SUSPEND":
        return Suspend(record.job.id)
    return Requeue(record.job.id) if action == "REQUEUE" else Cancel(record.job.id, wallclock)


def is_leaving(run: Run, now: int) -> bool:
    return run.stop is not None and now < run.stop.asked_at + ASK_AGAIN_AFTER


def evict(cluster: Cluster, victim: JobRecord, preemptor: JobRecord) -> Decision:
    cluster.store_overrides(victim, preempted=True)
    command = stop(cluster, victim, cluster.policy.preemption)
    return Decision(command, f"preempted by job {preemptor.job.id}")


def dismiss(cluster: Cluster, record: JobRecord) -> Command:
    """Cancel a job. No cycle may start it before a report can show it gone."""
    cluster.store_overrides(record, cancelled_until=cluster.now + ASK_AGAIN_AFTER)
    if record.run:
        return stop(cluster, record, "CANCEL")
    queueing.enqueue(cluster, record)
    return Cancel(record.job.id)


def unqueued(cluster: Cluster) -> Iterator[Decision]:
    """After a cycle: the NOQUEUE jobs that had their chance in it."""
    impatient, claims = cluster.pending.impatient, cluster.promises.claims
    for job in sorted(impatient):
        record = cluster.jobs.get(job)
        if not record or record.run or record.row < 0 or "NOQUEUE" not in record.job.flags:
            impatient.remove(job)
        elif cluster.queue.get(record, READY_AT) <= cluster.now and record not in claims:
            yield Decision(
                dismiss(cluster, record), "it has the NOQUEUE flag, and cannot start now"
            )


def _may_ask_at(run: Run) -> int:
    return max(run.stop.asked_at + ASK_AGAIN_AFTER if run.stop else 0, run.spared_until)


def overruns(cluster: Cluster) -> Iterator[Decision]:
    """Look at the started jobs that are due, and note when each is due again."""
    now, policy, deadlines = cluster.now, cluster.policy, cluster.accounting.deadlines
    if now < deadlines.next:
        return
    action = "CANCEL" if policy.jobs.overrun_action == "CANCEL" else policy.preemption
    for job in deadlines.take_due(now):
        record = cluster.started[job]
        run = record.run
        assert run
        assert run.booking
        if run.state is RunState.RESUMING and 0 < run.resume_again_at <= now:
            run.resume_again_at = 0
            yield Decision(Resume(job), "its manager did not answer the last request to resume it")
        if run.booking.end <= now and run.booking.end < record.end:
            runs.amend(cluster, record)
        if (due := min(run.booking.end, record.end)) <= now:
            due = _overdue(cluster, record, run)
        if due <= now:
            limit, over = format_duration(record.wclimit), format_duration(now - record.end)
            why = f"it is {over} past its limit of {limit}"
            cluster.site.warn("job is over time limit", cluster.name, job, cause=why)
            yield Decision(stop(cluster, record, action, wallclock=True), why)
            due = now + ASK_AGAIN_AFTER
        if run.state is RunState.RESUMING and run.resume_again_at:
            due = min(due, run.resume_again_at)
        # If it was booked again just now, that noted an end which is past.
        deadlines.drop(job)
        deadlines.add(job, due)


def _overdue(cluster: Cluster, record: JobRecord, run: Run) -> int:
    """When to act on a job that has reached its limit."""
    if run.stored.suspended_since:
        return FOREVER
    if run.state is not RunState.RUNNING and run.state is not RunState.RESUMING:
        return cluster.now + ASK_AGAIN_AFTER
    if record.rejection and record.rejection.rule == FAILED:
        # The admission plugin that failed might have raised its limit.
        queueing.revise(cluster, record, record.reported)
        failed = record.rejection and record.rejection.rule == FAILED
        return cluster.now + (ASK_AGAIN_AFTER if failed else 1)
    if not record.has_kill_limit:
        more = cluster.now - record.end + record.wclimit
        runs.amend(cluster, record, extension=run.stored.extension + more)
        return record.end
    own = record.profile.overrun
    grace = cluster.policy.jobs.max_overrun if own is None else own
    return FOREVER if grace < 0 else max(record.end + grace + 1, _may_ask_at(run))


def on_down_nodes(cluster: Cluster) -> Iterator[Decision]:
    """JOBMAXSTARTTIME. Every poll is followed by a cycle, so this needs no wake-up of its own."""
    now, running = cluster.now, cluster.in_state[RunState.RUNNING]
    started_before = now - cluster.policy.jobs.max_start_time
    for node, since in cluster.pending.down_since.items() if started_before > 0 else ():
        if now - since <= DOWN_FOR:
            continue
        for booking in cluster.planner.occupants[cluster.table.index[node]]:
            if (record := running.get(booking.label)) and (run := record.run):
                if run.stored.start < started_before and now >= _may_ask_at(run):
                    why = f"its node {node} has been down for {format_duration(now - since)}"
                    cluster.site.warn("job has lost a node", cluster.name, record.job.id, cause=why)
                    yield Decision(stop(cluster, record, "CANCEL"), why)


def excesses(cluster: Cluster) -> Iterator[Decision]:
    """RESOURCELIMITPOLICY. A job stays among the suspects while it is over."""
    now, suspects = cluster.now, cluster.pending.usage_changed
    for job in sorted(suspects):
        record = cluster.started.get(job)
        if not record or not record.run or record.run.stored.suspended_since:
            suspects.discard(job)
            continue
        asked, run = record.shape.totals, record.run
        use = {
            "PROC": (record.job.used_procs, asked.procs),
            "MEM": (record.job.used_memory, asked.memory),
            "DISK": (record.job.used_disk, asked.disk),
            "SWAP": (record.job.used_swap, asked.swap),
        }
        limits = cluster.policy.jobs.resource_limits
        broken = [limit for limit in limits if use[limit.resource][0] > use[limit.resource][1] > 0]
        run.over_limit_since = (run.over_limit_since or now) if broken else 0
        if not broken:
            suspects.discard(job)
        for limit in broken:
            grace = limit.grace if limit.policy == "EXTENDEDVIOLATION" else 0
            if now >= max(run.over_limit_since + grace, _may_ask_at(run)):
                used, allowed = use[limit.resource]
                why = f"it uses {used} of {limit.resource} and asked for {allowed}"
                cluster.site.warn("job is over its resources", cluster.name, job, cause=why)
                yield Decision(stop(cluster, record, limit.action), why)
