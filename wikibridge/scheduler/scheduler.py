"""The scheduler as the daemon and the simulator see it."""

from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from wikibridge.config import Settings
from wikibridge.model import Command, JobState, Outcome, Report
from wikibridge.scheduler.arrays import FOREVER, least
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.cycle import Round
from wikibridge.scheduler.cycle.eligibility import accrual_matters, within_limits
from wikibridge.scheduler.lifecycle import enforcement
from wikibridge.scheduler.lifecycle.dependencies import Ending
from wikibridge.scheduler.lifecycle.reports import Tracker
from wikibridge.scheduler.lifecycle.runs import REQUEUED
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.queries.forecast import Forecast, forecast
from wikibridge.scheduler.results import Decision, NoSuchJobError, Notice, Refusal, SchedulerError
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.stored import (
    AdminReservation,
    FairshareWindow,
    Marks,
    Pause,
    Run,
    Saved,
)

_ACCRUE_EVERY = 60
_RECHECK_SHARED = 5
"""Another manager's job may free a limit or funds, and this manager's reports do not show that."""
_SPARE_STANDINGS = 10_000


class Scheduler:
    """Reports and outcomes go in, decisions come out. It does no I/O and reads no clock."""

    def __init__(
        self,
        settings: Settings,
        now: int,
        saved: Saved | None = None,
        plugins: Sequence[object] = (),
    ) -> None:
        saved = saved or Saved()
        records = list(saved.records)
        self.site = Site(settings, now, records, saved.finished, plugins)
        self.journal = self.site.journal
        self._paused = Pause() in records
        self.clusters: dict[str, Cluster] = {}
        self.trackers: dict[str, Tracker] = {}
        self._explainers: dict[str, tuple[Explainer, Refusal | None]] = {}
        self._unclaimed = [r for r in records if isinstance(r, Marks | Run | AdminReservation)]
        for manager in settings.managers:
            self._open(manager.name, now)

    @property
    def settings(self) -> Settings:
        return self.site.settings

    @property
    def paused(self) -> bool:
        return self._paused

    @paused.setter
    def paused(self, paused: bool) -> None:
        self._paused, self.journal.records["pause"] = paused, Pause() if paused else None

    def _open(self, manager: str, now: int) -> Cluster:
        cluster = self.clusters[manager] = Cluster(manager, self.site, now)
        own = [record for record in self._unclaimed if record.manager == manager]
        self._unclaimed = [record for record in self._unclaimed if record.manager != manager]
        cluster.marks = {r.job: r for r in own if isinstance(r, Marks)}
        reservations = (r for r in own if isinstance(r, AdminReservation))
        cluster.calendar.administrative = {r.name: r for r in reservations}
        self.trackers[manager] = Tracker(cluster, [r for r in own if isinstance(r, Run)])
        vanished = {job for marks in cluster.marks.values() for job in marks.vanished_dependencies}
        for job in self.site.recent:
            if job.manager == manager and job.state != REQUEUED:
                succeeded = job.state == JobState.COMPLETED and not job.exit_code
                outcome = None if job.id in vanished else succeeded
                cluster.dependencies.ended(job.id, Ending(outcome, job.queue_time, 0, job.end))
        return cluster

    def cluster(self, manager: str, now: int) -> Cluster:
        """The manager's cluster, moved to `now` and about to be changed."""
        cluster = self.clusters.get(manager) or self._open(manager, now)
        cluster.advance(now)
        return cluster

    def configure(self, settings: Settings, now: int, plugins: Sequence[object] = ()) -> None:
        wanted = [manager.name for manager in settings.managers]
        for manager in self.settings.managers:
            if manager.name not in wanted:
                self._close(self.cluster(manager.name, now))
        self.site.configure(settings, now, plugins)
        for name in dict.fromkeys([*self.clusters, *wanted]):
            self.cluster(name, now).configure()

    def _close(self, cluster: Cluster) -> None:
        """What is stored for a manager that was removed waits in case it returns."""
        for entry in cluster.started.values():
            assert entry.activity
            if not entry.activity.charged:
                self._unclaimed.append(entry.activity.run)
            cluster.books.detach(entry, cluster.now)
        self._unclaimed += [*cluster.marks.values(), *cluster.calendar.administrative.values()]
        del self.clusters[cluster.name], self.trackers[cluster.name]
        self._explainers.pop(cluster.name, None)

    def apply(
        self, manager: str, report: Report, now: int, full_poll_began: int | None = None
    ) -> None:
        """Only a full poll can show that a start with an unknown outcome did not happen."""
        self.cluster(manager, now)
        self.trackers[manager].apply(report, full_poll_began)

    def poll_due(self, manager: str, after: int) -> int | None:
        """When a poll can next settle a doubt that one begun at `after` could not."""
        return self.trackers[manager].poll_due(after) if manager in self.trackers else None

    def wants_full_poll(self, manager: str) -> bool:
        return manager in self.trackers and self.trackers[manager].wants_full_poll()

    def settle(self, manager: str, command: Command, outcome: Outcome, now: int) -> None:
        self.cluster(manager, now)
        self.trackers[manager].settle(command, outcome)

    def set_unreachable(self, manager: str, problem: str) -> None:
        if cluster := self.clusters.get(manager):
            if cluster.problem and not problem:
                self.trackers[manager].deferrals.lift(only_first=True)
            cluster.problem = problem

    def _standstill(self, cluster: Cluster) -> Refusal | None:
        if cluster.problem:
            text = f"resource manager {cluster.name} is out of reach: {cluster.problem}"
            return Refusal("unreachable", text)
        if self.paused:
            return Refusal("paused", "an administrator has paused scheduling")
        if self.settings.server.mode == "TEST":
            return Refusal("test mode", "it would start now, but SERVERMODE is TEST")
        return None

    def decide(self, manager: str, now: int) -> list[Decision]:
        """One pass. Starts are booked at once: carry them out in order, and `settle` each."""
        cluster = self.cluster(manager, now)
        if cluster.problem or self.paused or not cluster.reported:
            return []
        cluster.queue.tidy()
        if len(cluster.intake.standings) > 2 * len(cluster.entries) + _SPARE_STANDINGS:
            self._forget_departed(now)
        cluster.refresh()
        acting = self.settings.server.mode != "TEST"
        decisions = list(enforcement.overruns(cluster))
        if suspects := self.trackers[manager].changed_runs:
            decisions += enforcement.excesses(cluster, suspects)
        if self.site.teller.enabled and acting:
            seconds = max(0, now - cluster.charged_at)
            for account, procs in cluster.calendar.idle_charges(now).items():
                self.site.teller.debit(manager, "", account, procs * seconds)
        cluster.charged_at, cluster.throttled = max(now, cluster.charged_at), False
        ready = cluster.columns(cluster.queue.ready(now))
        if cluster.suspended or (len(ready) and self._worth_a_pass(cluster, least(ready.procs))):
            done = Round(cluster, ready, acting=acting).run()
            decisions += done.decisions
            cluster.throttled = done.throttled
        elif not len(ready):
            cluster.accrued_at = now
        if cluster.impatient and acting:
            decisions += enforcement.unqueued(cluster)
        return decisions

    def _forget_departed(self, now: int) -> None:
        """Drop what was worked out for credentials that have neither jobs nor recent usage."""
        self.site.fairshare.forget_unused()
        for name in self.clusters:
            self.cluster(name, now).rebuild()

    def _worth_a_pass(self, cluster: Cluster, narrowest: int) -> bool:
        return (
            narrowest <= cluster.table.free_procs()
            or cluster.intake.has_privileged
            or self.settings.queue.reservation_policy == "HIGHEST"
            or (cluster.now >= cluster.accrued_at + _ACCRUE_EVERY and accrual_matters(cluster))
        )

    def next_wakeup(self, manager: str, now: int) -> int | None:
        """When a pass is due even if nothing is reported."""
        cluster = self.clusters.get(manager)
        if cluster is None or cluster.problem or self.paused or not cluster.reported:
            return None
        soonest = min(
            cluster.queue.next_ready(now),
            cluster.books.next_deadline,
            cluster.calendar.valid_until,
            now + _RECHECK_SHARED if cluster.throttled and len(self.clusters) > 1 else FOREVER,
        )
        return max(soonest, now + 1) if soonest < FOREVER - 1 else None

    def explainer(self, manager: str, now: int) -> Explainer:
        """A rehearsal of the next pass: its order, its reservations and each job's reason.

        While it is current, the cluster's planner holds those reservations.
        """
        cluster = self.clusters[manager]
        standstill = self._standstill(cluster)
        explainer, earlier = self._explainers.get(manager, (None, None))
        current = (cluster.changes, standstill)
        if not explainer or (explainer.changes, earlier) != current or now > explainer.now:
            cluster.advance(max(now, cluster.now))
            cluster.refresh()
            explainer = Explainer(cluster, standstill)
            self._explainers[manager] = explainer, standstill
        return explainer

    def explain(self, cluster: Cluster, entry: Entry, now: int) -> Refusal | None:
        return self.explainer(cluster.name, now).explain(entry)

    def reasons(self, manager: str, now: int) -> Iterator[tuple[str, Refusal]]:
        """Each waiting job and why. The scheduler may be used between one and the next."""
        cluster = self.clusters.get(manager)
        for entry in [entry for entry in cluster.queue.entries if entry] if cluster else ():
            if entry.row >= 0 and self.clusters.get(manager) is cluster:
                if refusal := self.explainer(manager, now).explain(entry):
                    yield entry.job.id, refusal

    def reason(self, manager: str, job: str, now: int) -> Refusal | None:
        """None for a job that is running or unknown."""
        entry = self.clusters[manager].entries.get(job)
        return self.explainer(manager, now).explain(entry) if entry else None

    def held_back(self, manager: str, now: int) -> set[str]:
        """The waiting jobs that more nodes would not help."""
        cluster = self.clusters[manager]
        cluster.refresh()
        ready = cluster.columns(cluster.queue.ready(now))
        allowed = set(ready.rows[within_limits(cluster, ready, hard=True)].tolist())
        waiting = (entry for entry in cluster.queue.entries if entry and not entry.activity)
        return {entry.job.id for entry in waiting if self.paused or entry.row not in allowed}

    def known(self, manager: str) -> tuple[list[str], list[str]]:
        """The names of the manager's nodes, and the ids of its unfinished jobs."""
        cluster = self.clusters[manager]
        return list(cluster.table.index), list(cluster.entries)

    def flush(self, now: int) -> None:
        """Put in the journal what is otherwise stored only once a minute."""
        self.site.fairshare.advance(now)
        self.site.fairshare.save()

    def forecast(self, cluster: Cluster, entry: Entry, now: int) -> Generator[None, None, Forecast]:
        return (yield from forecast(cluster, entry, self.explainer(cluster.name, now)))

    def find(self, job: str) -> tuple[Cluster, Entry]:
        """Look up an unfinished job by its id, or by ID@MANAGER where managers share ids."""
        name, _, manager = job.rpartition("@")
        clusters = self.clusters.values()
        found = [(c, c.entries[job]) for c in clusters if job in c.entries]
        if not found and manager in self.clusters and name in self.clusters[manager].entries:
            found = [(self.clusters[manager], self.clusters[manager].entries[name])]
        if not found:
            # PBS users leave off the server's name.
            stem = f"{job}."
            found = [(c, e) for c in clusters for i, e in c.entries.items() if i.startswith(stem)]
        if not found:
            raise NoSuchJobError(f"no unfinished job {job}")
        if len(found) > 1:
            choices = " or ".join(f"{entry.job.id}@{cluster.name}" for cluster, entry in found[:5])
            raise SchedulerError(f"job {job} is ambiguous: write {choices}")
        return found[0]

    def import_fairshare(self, windows: Iterable[FairshareWindow]) -> None:
        self.site.fairshare.load(windows, imported=True)

    def take_notices(self) -> list[Notice]:
        notices = self.site.notices.copy()
        self.site.notices.clear()
        return notices

    def check_invariants(self) -> None:
        """Recount what is kept current step by step, and compare."""
        for cluster in self.clusters.values():
            planner = cluster.planner
            booked = np.zeros_like(planner.free)
            for job, entry in cluster.entries.items():
                assert (entry.activity is not None) == (job in cluster.started), job
                assert entry.activity or cluster.queue.entries[entry.row] is entry, job
                if entry.activity:
                    assert entry.activity.booking, job
                    for node, amounts in entry.activity.booking.pieces.items():
                        for resource, amount in amounts.items():
                            booked[resource, node] += amount
            assert (planner.capacity - planner.outside - booked == planner.free).all()
            assert cluster.started.keys() <= cluster.entries.keys()
            assert cluster.queue.count == sum(entry.row >= 0 for entry in cluster.entries.values())
        started = [e for cluster in self.clusters.values() for e in cluster.started.values()]
        for meter in self.site.throttle.meters.values():
            assert meter.sums[0] == sum(meter in entry.profile.limits.meters for entry in started)
