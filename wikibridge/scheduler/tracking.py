"""Keeps a cluster in step with its manager's reports, and with the outcomes of commands."""

from collections.abc import Iterable

from wikibridge.model import (
    Cancel,
    Command,
    Job,
    JobState,
    Outcome,
    Report,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)
from wikibridge.scheduler import runs
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.deferrals import Deferrals
from wikibridge.scheduler.dependencies import Ending
from wikibridge.scheduler.entries import Activity, Entry
from wikibridge.scheduler.records import Run

_KEEP_MARKS = 86400
"""How long the marks of a job that vanished are kept, in case it is listed again."""
_RETRY_AFTER = 60


class Tracker:
    def __init__(self, cluster: Cluster, stored_runs: Iterable[Run]) -> None:
        self.cluster = cluster
        self.deferrals = Deferrals(cluster)
        self._stored = {run.job.id: run for run in stored_runs}
        self._doubted: dict[str, Entry] = {}
        self._vanished: dict[str, int] = {}
        self.missing: dict[str, int] = {}
        """Young started jobs that a listing left out, and from when a full poll is believed."""
        self._moved_onto: set[int] = set()
        self.changed_runs: set[str] = set()
        """The running jobs whose use of resources is yet to be checked."""

    def apply(self, report: Report, full_poll_began: int | None) -> None:
        cluster, table = self.cluster, self.cluster.table
        changed = self._apply_nodes(report) if report.nodes or report.gone_nodes else []
        if report.reservations is not None:
            cluster.calendar.managers = report.reservations
            cluster.calendar.invalidate()
        if report.class_limits is not None:
            cluster.class_limits = {limits.name: limits for limits in report.class_limits}
            cluster.needs_rebuild = True
        if cluster.needs_rebuild:
            cluster.rebuild()
        gone = (
            [*report.gone_jobs, *self._restore(report)]
            if not cluster.reported
            else report.gone_jobs
        )
        waiting = []
        for reported in report.jobs:
            self.missing.pop(reported.id, None)
            if reported.state is JobState.IDLE or reported.state is JobState.HOLD:
                waiting.append(reported)
            elif reported.state.finished:
                self._finish(reported)
            else:
                self._run(reported)
        for job in gone:
            self._vanish(job)
        if not cluster.reported:
            # Reservations choose their nodes around the running jobs, and the queue needs them.
            cluster.reported = True
            cluster.refresh()
        for reported in (
            sorted(waiting, key=lambda job: job.queue_time) if len(waiting) > 1 else waiting
        ):
            self._wait(reported)
        if changed or self._moved_onto:
            table.measure(self._moved_onto.union(changed))
            self._moved_onto = set()
        if full_poll_began is not None:
            self._give_up_on_missing(full_poll_began)
            self._settle_doubts(full_poll_began)

    def _apply_nodes(self, report: Report) -> list[int]:
        cluster, table = self.cluster, self.cluster.table
        vocabulary, unknown = (
            table.vocabulary,
            {n.name for n in report.nodes if n.name not in table.index},
        )
        changed, flipped = table.update(report.nodes, report.gone_nodes)
        cluster.needs_rebuild |= table.vocabulary != vocabulary
        if flipped:
            self.deferrals.lift([table.nodes[index].name for index in flipped])
        for name in report.gone_nodes:
            self.deferrals.node_scores.pop(name, None)
        for entry in cluster.started.values() if unknown else ():
            if entry.activity and any(
                share.node in unknown for share in entry.activity.run.placement
            ):
                runs.amend(cluster, entry)
        return changed

    def _restore(self, first: Report) -> list[str]:
        """Book the runs that were stored. Return those that the manager no longer lists."""
        cluster, listed = self.cluster, {job.id for job in first.jobs}
        self._vanished = {job: cluster.now for job in cluster.marks if job not in listed}
        for run in self._stored.values():
            entry = cluster.entries[run.job.id] = cluster.admit(run.job)
            entry.first_seen = run.start
            self._doubt(entry, runs.adopt(cluster, entry, run), Status.UNKNOWN)
        gone, self._stored = [job for job in self._stored if job not in listed], {}
        return gone

    def _entry(self, job: Job) -> Entry:
        cluster = self.cluster
        if (marks := cluster.marks.get(job.id)) and marks.owner != job.user:
            cluster.drop_marks(job.id)
        self._vanished.pop(job.id, None)
        entry = cluster.entries[job.id] = cluster.admit(job)
        return entry

    def _seen_to_end(self, job: Job) -> Ending | None:
        """The job's ending, if this report is of the same submission and so may be stale."""
        ending = self.cluster.dependencies.endings.get(job.id)
        same = ending and ending.queue_time == job.queue_time and ending.attempts >= job.attempts
        return ending if same else None

    def _wait(self, job: Job) -> None:
        cluster = self.cluster
        if (entry := cluster.entries.get(job.id)) is None:
            ending = self._seen_to_end(job)
            cluster.enqueue(self._entry(job), ending.noticed + cluster.timeout if ending else 0)
            self._tell_dependents(job.id)
            return
        if activity := entry.activity:
            before = activity.run.job
            requeued_since = (
                job.queue_time > before.queue_time and job.queue_time >= activity.run.start
            )
            if job.attempts > before.attempts or requeued_since or activity.requeued:
                self._requeued(entry, job)
            elif not activity.doubted_since and activity.outcome is not None:
                self._doubt(entry, activity, Status.UNKNOWN)
        elif job.requests != entry.reported.requests and job.id in cluster.marks:
            cluster.mark(entry, deferred_until=0)
        if job.queue_time != entry.reported.queue_time and not entry.activity:
            cluster.queue.remove(entry)
        cluster.revise(entry, job)
        if entry.row < 0 and not entry.activity:
            cluster.enqueue(entry)

    def _requeued(self, entry: Entry, job: Job) -> None:
        self._doubted.pop(job.id, None)
        runs.close(self.cluster, entry, job, runs.REQUEUED)
        self.cluster.queue.remove(entry)
        if (marks := self.cluster.marks.get(job.id)) and marks.preempted:
            self.cluster.mark(entry, preempted=False)

    def _run(self, job: Job) -> None:
        cluster = self.cluster
        entry = cluster.entries.get(job.id) or self._entry(job)
        stale = entry.activity is None and self._seen_to_end(job) is not None
        if runs.observe(cluster, entry, job, charged=stale):
            nodes = (node for _, node, _ in cluster.allocation_of(entry))
            self._moved_onto.update(filter(cluster.planner.has_outside, nodes))
        assert entry.activity
        entry.activity.outcome = Status.DONE
        self._doubted.pop(job.id, None)
        if cluster.site.settings.jobs.resource_limits:
            self.changed_runs.add(job.id)
        self._tell_dependents(job.id)

    def _finish(self, job: Job) -> None:
        cluster = self.cluster
        if entry := cluster.entries.pop(job.id, None):
            if entry.activity or not self._seen_to_end(job):
                runs.close(cluster, entry, job, job.state.value)
            self._forget(entry)
        cluster.drop_marks(job.id)
        succeeded = job.state is JobState.COMPLETED and not job.exit_code
        cluster.dependencies.ended(
            job.id, Ending(succeeded, job.queue_time, job.attempts, cluster.now)
        )
        self._tell_dependents(job.id)

    def _vanish(self, job: str) -> None:
        """A job that ran is taken to have completed, though not to have succeeded."""
        cluster = self.cluster
        if (entry := cluster.entries.get(job)) is None:
            return
        if (
            entry.activity
            and cluster.staleness
            and cluster.now <= entry.first_seen + cluster.staleness
        ):
            # The listing may be older than the job.
            self.missing[job] = entry.first_seen + cluster.staleness + 1
            return
        del cluster.entries[job]
        ran = entry.activity is not None and not entry.activity.stopping_since
        last = Job(job, completion_time=min(cluster.now, entry.end) if entry.activity else 0)
        runs.close(cluster, entry, last, (JobState.COMPLETED if ran else JobState.REMOVED).value)
        self._forget(entry)
        if job in cluster.marks:
            self._vanished[job] = cluster.now
        ending = Ending(
            None if ran else False, entry.job.queue_time, entry.job.attempts, cluster.now
        )
        cluster.dependencies.ended(job, ending)
        self._tell_dependents(job)

    def _give_up_on_missing(self, poll_began: int) -> None:
        for job in [job for job, until in self.missing.items() if until <= poll_began]:
            del self.missing[job]
            self._vanish(job)

    def _forget(self, entry: Entry) -> None:
        cluster = self.cluster
        cluster.queue.remove(entry)
        cluster.dependencies.forget(entry.job)
        self._doubted.pop(entry.job.id, None)

    def _tell_dependents(self, job: str) -> None:
        for other in self.cluster.dependencies.waiting_for(job):
            if (entry := self.cluster.entries[other]).row >= 0 and not entry.activity:
                self.cluster.enqueue(entry)

    def _doubt(self, entry: Entry, activity: Activity, outcome: Status) -> None:
        activity.outcome, activity.doubted_since = outcome, self.cluster.now
        self._doubted[entry.job.id] = entry

    def _due(self, activity: Activity) -> int:
        """From when a poll that still shows the job waiting is believed.

        A lost command may arrive late, and a manager that said yes may be slow to show it.
        """
        cluster = self.cluster
        said_yes = activity.outcome is Status.DONE
        return activity.doubted_since + (
            cluster.site.settings.jobs.sync_time if said_yes else cluster.timeout
        )

    def poll_due(self, after: int) -> int | None:
        moments = list(self.missing.values())
        for entry in self._doubted.values():
            if activity := entry.activity:
                # A job is ended or preempted only once a report has shown it to run.
                moments += self._due(activity) + 1, entry.end
                if "PREEMPTEE" in entry.profile.flags:
                    moments.append(activity.doubted_since + 1)
        return min((moment for moment in moments if moment > after), default=None)

    def wants_full_poll(self) -> bool:
        return bool(self.missing) or any(
            activity.outcome is Status.UNKNOWN or self._due(activity) <= self.cluster.now
            for entry in self._doubted.values()
            if (activity := entry.activity)
        )

    def _settle_doubts(self, poll_began: int) -> None:
        cluster = self.cluster
        for job, entry in list(self._doubted.items()):
            if (
                entry.activity
                and self._due(entry.activity) < poll_began
                and job not in self.missing
            ):
                if entry.activity.run.confirmed:
                    self._requeued(entry, entry.reported)
                    cluster.enqueue(entry)
                else:
                    del self._doubted[job]
                    runs.undo(cluster, entry)
                cluster.site.note("job is waiting after all", cluster.name, job)
        for job in [
            job for job, since in self._vanished.items() if since + _KEEP_MARKS < cluster.now
        ]:
            del self._vanished[job]
            cluster.drop_marks(job)

    def settle(self, command: Command, outcome: Outcome) -> None:
        cluster, status = self.cluster, outcome.status
        entry = cluster.entries.get(command.job)
        if entry is None or (activity := entry.activity) is None:
            return
        match command:
            case Start() if activity.outcome is None:
                self._settle_start(entry, activity, command, outcome)
            case Resume() if status is not Status.DONE:
                # Its processors stay booked while it is not known to be suspended.
                if status is Status.UNKNOWN:
                    activity.resume_again_at = cluster.now + cluster.timeout
                else:
                    activity.resuming = False
                    runs.set_suspended(cluster, entry, entry.job.state is JobState.SUSPENDED)
                    activity.spared_until = cluster.now + _RETRY_AFTER
                cluster.next_deadline = cluster.now
            case Suspend() | Requeue() | Cancel() if status in (Status.REFUSED, Status.UNSENT):
                activity.stopping_since = 0
                if status is Status.REFUSED:
                    activity.spared_until = cluster.now + _RETRY_AFTER * (
                        10 - 9 * isinstance(command, Cancel)
                    )
                cluster.next_deadline = cluster.now
            case Requeue():
                activity.requeued = True

    def _settle_start(
        self, entry: Entry, activity: Activity, start: Start, outcome: Outcome
    ) -> None:
        if outcome.status is Status.DONE or outcome.status is Status.UNKNOWN:
            self._doubt(entry, activity, outcome.status)
            if outcome.status is Status.DONE:
                self.cluster.queue.remove(entry)
                self.deferrals.started(start.job, start.placement)
            return
        runs.undo(self.cluster, entry)
        if outcome.status is Status.REFUSED:
            self.deferrals.refused(entry, start.placement, outcome)
