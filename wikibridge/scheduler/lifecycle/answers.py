"""Commands on their way: letting each go, and taking the manager's answer to it."""

from wikibridge.model import Cancel, Command, Outcome, Requeue, Resume, Start, Status, Suspend
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import failed_starts, runs
from wikibridge.scheduler.lifecycle.transitions import Event, move
from wikibridge.scheduler.results import Decision
from wikibridge.scheduler.state.jobs import JobRecord, Run, RunState

_RETRY_AFTER = 60
_SPARED_FOR = 600
"""How long a job is left alone after its manager has refused to suspend or requeue it."""


def _run_of(cluster: Cluster, start: Start) -> JobRecord | None:
    """The job, unless this start was withdrawn: it may have another by now."""
    record = cluster.started.get(start.job)
    same = record and record.run and record.run.stored.placement is start.placement
    return record if same else None


def dispatch(cluster: Cluster, decision: Decision) -> bool:
    """Return whether the command may still be sent. If so, it cannot be withdrawn any more."""
    if cluster.site.paused and not decision.by_hand:
        return False
    if (
        not isinstance(command := decision.command, Start)
        or command.job in cluster.calendar.answers
    ):
        return True
    record = _run_of(cluster, command)
    if not (record and record.run and record.run.state is RunState.DECIDED):
        return False
    move(cluster, record, Event.SEND)
    return True


def settle(cluster: Cluster, command: Command, outcome: Outcome) -> None:
    if isinstance(command, Start):
        if (record := _run_of(cluster, command)) and record.run:
            _settle_start(cluster, record, record.run, outcome)
    elif (record := cluster.jobs.get(command.job)) and record.run:
        if isinstance(command, Resume):
            _settle_resume(cluster, record, record.run, outcome.status)
        elif isinstance(command, Suspend | Requeue | Cancel):
            _settle_stop(cluster, record, record.run, outcome.status)


def _settle_start(cluster: Cluster, record: JobRecord, run: Run, outcome: Outcome) -> None:
    status = outcome.status
    if status is Status.UNSENT and run.state is RunState.DECIDED:
        runs.undo(cluster, record)
    elif run.state is not RunState.SENT:
        return  # A report has overtaken the answer.
    elif status is Status.DONE:
        move(cluster, record, Event.ACCEPT)
        runs.note_accepted(cluster, record, run)
        failed_starts.accepted(cluster, run.stored.placement)
    elif status is Status.UNKNOWN:
        move(cluster, record, Event.NO_ANSWER)
        cluster.pending.unanswered.append(run)
    else:
        runs.undo(cluster, record)
        if status is Status.REFUSED:
            failed_starts.refused(cluster, record, run.stored.placement, outcome)


def _settle_resume(cluster: Cluster, record: JobRecord, run: Run, status: Status) -> None:
    if status is Status.DONE or run.state is not RunState.RESUMING:
        return
    if status is Status.UNKNOWN:
        # Its processors stay booked while it is not known to be suspended.
        run.resume_again_at = cluster.now + cluster.timeout
    else:
        runs.follow_suspension(cluster, record, Event.REFUSE_RESUME)
        run.spared_until = cluster.now + _RETRY_AFTER
    cluster.accounting.deadlines.add(record.job.id, cluster.now)


def _settle_stop(cluster: Cluster, record: JobRecord, run: Run, status: Status) -> None:
    if not run.stop:
        return
    if status is Status.DONE or status is Status.UNKNOWN:
        run.stop.delivered = True
        return
    if status is Status.REFUSED:
        run.spared_until = cluster.now + (
            _RETRY_AFTER if run.stop.action == "CANCEL" else _SPARED_FOR
        )
        # To ask again would cost the other victims of the same plan their work again.
        if cluster.overrides_of(record).preempted:
            runs.amend(cluster, record, refused_stop=run.stop.action)
    run.stop = None
    if not run.stored.suspended_since:
        runs.clear_preempted(cluster, record)
    cluster.accounting.deadlines.add(record.job.id, cluster.now)
