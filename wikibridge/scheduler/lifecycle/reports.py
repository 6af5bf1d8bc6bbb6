"""Keeps a cluster in step with its manager's reports, and with the outcomes of commands."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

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
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import runs
from wikibridge.scheduler.lifecycle.dependencies import Ending
from wikibridge.scheduler.lifecycle.failed_starts import Deferrals
from wikibridge.scheduler.lifecycle.funding import Funding
from wikibridge.scheduler.state.jobs import Activity, Entry
from wikibridge.scheduler.state.stored import Run

_KEEP_MARKS = 86400
"""How long the marks of a job that vanished are kept, in case it is listed again."""
_RETRY_AFTER = 60
_SPARED_FOR = 600
"""How long a job is left alone after its manager has refused to suspend or requeue it."""


def _take_due(moments: dict[str, int], now: int) -> list[str]:
    due = [job for job, moment in moments.items() if moment <= now]
    for job in due:
        del moments[job]
    return due


class Tracker:
    def __init__(self, cluster: Cluster, stored_runs: Iterable[Run]) -> None:
        self.cluster = cluster
        self.deferrals = Deferrals(cluster)
        self._doubted: dict[str, Entry] = {}
        self._unheard: list[Activity] = []
        """Starts that got no answer, from a manager that has not answered a poll since."""
        self._vanished: dict[str, int] = {}
        self.missing: dict[str, int] = {}
        """Young started jobs that a listing left out, and from when a full poll is believed."""
        self._revived: dict[str, int] = {}
        """Jobs shown waiting just after they ended, and from when a full poll is believed."""
        self._moved_onto: set[int] = set()
        self.changed_runs: set[str] = set()
        """The running jobs whose use of resources is yet to be checked."""
        # They count towards the limits that all managers share, whether or not this one answers.
        for run in stored_runs:
            entry = cluster.entries[run.job.id] = cluster.admit(run.job)
            entry.first_seen = run.start
            self._unheard.append(runs.adopt(cluster, entry, run))
            self._doubt(entry, self._unheard[-1], Status.UNKNOWN)

    def apply(self, report: Report, full_poll_began: int | None) -> None:
        cluster, table = self.cluster, self.cluster.table
        changed = self._apply_nodes(report) if report.nodes or report.gone_nodes else []
        if report.reservations is not None:
            cluster.calendar.managers = report.reservations
            cluster.calendar.invalidate()
        if report.class_limits is not None:
            cluster.class_limits = {limits.name: limits for limits in report.class_limits}
            cluster.intake.outdated = True
        if cluster.intake.outdated:
            cluster.rebuild()
        gone = report.gone_jobs if cluster.reported else self._gone_meanwhile(report)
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
        for reported in sorted(waiting, key=attrgetter("queue_time")):
            self._wait(reported)
        if changed or self._moved_onto:
            table.measure(self._moved_onto.union(changed))
            self._moved_onto = set()
        if full_poll_began is not None:
            self._believe_listing(full_poll_began)
            self._settle_doubts(full_poll_began)

    def _apply_nodes(self, report: Report) -> list[int]:
        cluster, table = self.cluster, self.cluster.table
        vocabulary, gone = table.vocabulary, set(report.gone_nodes)
        new = {n.name for n in report.nodes if n.name not in table.index or n.name in gone}
        changed, flipped = table.update(report.nodes, report.gone_nodes)
        cluster.intake.outdated |= table.vocabulary != vocabulary
        if flipped:
            self.deferrals.lift([table.nodes[index].name for index in flipped])
        for name in gone:
            self.deferrals.node_scores.pop(name, None)
        for entry in cluster.started.values() if new else ():
            assert entry.activity
            if any(share.node in new for share in entry.activity.run.placement):
                runs.amend(cluster, entry)
        return changed

    def _gone_meanwhile(self, first: Report) -> list[str]:
        """The stored runs that the manager's first report no longer lists."""
        cluster, listed = self.cluster, {job.id for job in first.jobs}
        self._vanished = {job: cluster.now for job in cluster.marks if job not in listed}
        return [job for job in cluster.started if job not in listed] + list(first.gone_jobs)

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
            ending, entry = self._seen_to_end(job), self._entry(job)
            if ending and cluster.now <= ending.noticed + cluster.timeout:
                self._revived[job.id] = ending.noticed + cluster.timeout + 1
            cluster.keep_out(entry, FOREVER if job.id in self._revived else 0)
            if cluster.site.teller.enabled:
                # A job that its own account cannot pay for queues on the fallback's terms.
                Funding(cluster).move(entry)
            self._tell_dependents(job.id)
            return
        if activity := entry.activity:
            before = activity.run.job
            requeued_since = job.queue_time >= max(before.queue_time + 1, activity.run.start)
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
        self._no_longer_preempted(entry)

    def _no_longer_preempted(self, entry: Entry) -> None:
        if (marks := self.cluster.marks_of(entry)).preempted:
            self.cluster.store_marks(replace(marks, preempted=False))

    def _run(self, job: Job) -> None:
        cluster = self.cluster
        entry = cluster.entries.get(job.id) or self._entry(job)
        stale = entry.activity is None and self._seen_to_end(job) is not None
        moved = runs.observe(cluster, entry, job, charged=stale)
        assert entry.activity
        if moved and (booking := entry.activity.booking):
            self._moved_onto.update(filter(cluster.planner.has_outside, booking.pieces))
        entry.activity.outcome = Status.DONE
        self._doubted.pop(job.id, None)
        if self._revived.pop(job.id, None):
            entry.not_before = 0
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
        self._ended(job, succeeded)

    def _vanish(self, job: str) -> None:
        """A job that ran is taken to have completed, though not to have succeeded."""
        cluster = self.cluster
        if (entry := cluster.entries.get(job)) is None:
            return
        young = cluster.staleness and cluster.now <= entry.first_seen + cluster.staleness
        if entry.activity and young:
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
        self._ended(entry.job, None if ran else False)

    def _ended(self, job: Job, succeeded: bool | None) -> None:
        ending = Ending(succeeded, job.queue_time, job.attempts, self.cluster.now)
        self.cluster.dependencies.ended(job.id, ending)
        self._tell_dependents(job.id)

    def _believe_listing(self, poll_began: int) -> None:
        for job in _take_due(self.missing, poll_began):
            self._vanish(job)
        for job in _take_due(self._revived, poll_began):
            if (entry := self.cluster.entries.get(job)) and not entry.activity:
                self.cluster.keep_out(entry, 0)

    def _forget(self, entry: Entry) -> None:
        cluster = self.cluster
        cluster.queue.remove(entry)
        cluster.dependencies.forget(entry.job)
        self._doubted.pop(entry.job.id, None)
        self._revived.pop(entry.job.id, None)
        self.deferrals.forget(entry.job.id)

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
        if activity.outcome is Status.DONE:
            return activity.doubted_since + self.cluster.site.settings.jobs.sync_time
        return activity.doubted_since + self.cluster.timeout

    def poll_due(self, after: int) -> int | None:
        moments = [*self.missing.values(), *self._revived.values()]
        moments += (activity.doubted_since + 1 for activity in self._unheard)
        for entry in self._doubted.values():
            if activity := entry.activity:
                # A job is ended or preempted only once a report has shown it to run.
                moments += self._due(activity) + 1, entry.end
                if "PREEMPTEE" in entry.profile.flags:
                    moments.append(activity.doubted_since + 1)
        return min((moment for moment in moments if moment > after), default=None)

    def wants_full_poll(self) -> bool:
        return bool(self.missing or self._revived) or any(
            activity.outcome is Status.UNKNOWN or self._due(activity) <= self.cluster.now
            for entry in self._doubted.values()
            if (activity := entry.activity)
        )

    def _settle_doubts(self, poll_began: int) -> None:
        cluster = self.cluster
        # The manager may only now have got to a late start, so the wait for it begins here.
        for unheard in self._unheard:
            unheard.doubted_since = unheard.doubted_since and cluster.now
        self._unheard = []
        for job, entry in list(self._doubted.items()):
            activity = entry.activity
            if activity and self._due(activity) < poll_began and job not in self.missing:
                if activity.run.confirmed:
                    self._requeued(entry, entry.reported)
                    cluster.enqueue(entry)
                else:
                    del self._doubted[job]
                    runs.undo(cluster, entry)
                cluster.site.note("job is waiting after all", cluster.name, job)
        for job, since in list(self._vanished.items()):
            if since + _KEEP_MARKS < cluster.now:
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
                cluster.books.next_deadline = cluster.now
            case Suspend() | Requeue() | Cancel() if status in (Status.REFUSED, Status.UNSENT):
                activity.stopping_since = 0
                if status is Status.REFUSED:
                    wait = _RETRY_AFTER if isinstance(command, Cancel) else _SPARED_FOR
                    activity.spared_until = cluster.now + wait
                if not activity.run.suspended_since:
                    self._no_longer_preempted(entry)
                cluster.books.next_deadline = cluster.now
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
            else:
                self._unheard.append(activity)
            return
        runs.undo(self.cluster, entry)
        if outcome.status is Status.REFUSED:
            self.deferrals.refused(entry, start.placement, outcome)
