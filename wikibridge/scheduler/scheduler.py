"""The scheduler as the daemon and the simulator see it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from wikibridge.config import Settings
from wikibridge.model import Capabilities, Command, Outcome, Report
from wikibridge.scheduler.arrays import FOREVER, least
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.cycle import Cycle
from wikibridge.scheduler.cycle.effects import DryEffects, Effects
from wikibridge.scheduler.cycle.eligibility import accrual_matters
from wikibridge.scheduler.lifecycle import (
    answers,
    clock_steps,
    confirmation,
    enforcement,
    failed_starts,
    queueing,
    recovery,
    reports,
    requested_reservations,
    runs,
)
from wikibridge.scheduler.operations import Operations
from wikibridge.scheduler.policy.plugins import PluginCalls
from wikibridge.scheduler.queries.questions import Questions
from wikibridge.scheduler.results import Decision, JobsFailedError, Notice
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.deferred import Work, complete
from wikibridge.scheduler.state.jobs import RunState
from wikibridge.scheduler.state.stored import (
    Changes,
    ClockReading,
    ClusterRecord,
    FairshareWindow,
    Saved,
)

_ACCRUE_EVERY = 60
_RECHECK_SHARED = 5
"""Another manager's job may free a limit or funds, and this manager's reports do not show that."""
_SPARE_CONTEXTS = 10_000


class Scheduler:
    """Reports and outcomes go in, decisions come out. It does no I/O and reads no clock.

    If `apply`, `decide`, `dispatch` or `settle` raises, `rebuild` that manager's cluster.
    """

    def __init__(
        self,
        settings: Settings,
        now: int,
        saved: Saved | None = None,
        plugins: Sequence[object] = (),
        calls: PluginCalls | None = None,
    ) -> None:
        saved = saved or Saved()
        self._site = Site(settings, now, saved, plugins, calls or PluginCalls())
        self.clusters: dict[str, Cluster] = {}
        """By manager. Outside this package, use only its keys."""
        self.questions = Questions(self._site, self.clusters, Scheduler)
        self._unclaimed = [record for record in saved.records if isinstance(record, ClusterRecord)]
        """What is stored for managers that are not in the settings, in case they return."""
        self._untold: dict[str, recovery.Listing] = {}
        """What a rebuilt cluster must be told again with its next report."""
        self._quarantines: dict[str, recovery.Quarantine] = defaultdict(recovery.Quarantine)
        self._failures: dict[str, Exception] = {}
        for manager in settings.managers:
            self._open(manager.name, now)

    @property
    def settings(self) -> Settings:
        return self._site.settings

    @property
    def paused(self) -> bool:
        return self._site.paused

    @property
    def is_busy(self) -> bool:
        """Whether a change that was begun `gradually` is unfinished. Any other use finishes it."""
        return bool(self._site.deferred)

    def work(self) -> None:
        """Go on with that change, for some milliseconds."""
        if self._site.deferred:
            self._site.deferred.advance()

    def check(self, manager: str) -> None:
        """Raise what went wrong in a change that was made `gradually`."""
        if error := self._failures.pop(manager, None):
            raise error

    def _begin(self, manager: str, work: Work, gradually: bool) -> None:
        def guarded() -> Work:
            try:
                yield from work
            except Exception as error:
                self._failures[manager] = error

        if gradually:
            self._site.deferred.add(guarded())
        else:
            complete(work)

    def operations(self, now: int) -> Operations:
        self._site.deferred.finish()
        return Operations(self._site, self.clusters, now)

    def _open(self, manager: str, now: int, counted_until: int = 0) -> Cluster:
        own = [record for record in self._unclaimed if record.manager == manager]
        quarantine = self._quarantines[manager]
        cluster = recovery.restore(manager, self._site, now, own, quarantine, counted_until)
        self._unclaimed = [record for record in self._unclaimed if record.manager != manager]
        self.clusters[manager] = cluster
        return cluster

    def _at(self, manager: str, now: int) -> Cluster:
        """The manager's cluster, moved to `now` and about to be changed."""
        self._site.deferred.finish()
        cluster = self.clusters.get(manager) or self._open(manager, now, counted_until=now)
        cluster.advance(now)
        return cluster

    def configure(
        self, settings: Settings, now: int, plugins: Sequence[object] = (), gradually: bool = False
    ) -> None:
        wanted = [manager.name for manager in settings.managers]
        for name in list(self.clusters):
            runs.withdraw_all(self._at(name, now))
            if name not in wanted:
                self._unclaimed += recovery.dismantle(self.clusters.pop(name))
                self._untold.pop(name, None)
        self._site.configure(settings, now, plugins)
        for cluster in [self._at(name, now) for name in wanted]:
            self._begin(cluster.name, self._reconfigure(cluster), gradually)

    def _reconfigure(self, cluster: Cluster) -> Work:
        try:
            cluster.configure()
            yield from queueing.revise_all(cluster)
            cluster.table.measure(range(len(cluster.table.nodes)))
        except Exception as error:
            details: dict[str, object] = {"manager": cluster.name, "exc_info": error}
            self._site.notices.append(Notice("error", "scheduling failed", details))
            self.rebuild(cluster.name, error, cluster.now)

    def declare(self, manager: str, capabilities: Capabilities) -> None:
        self.clusters[manager].capabilities = capabilities

    def apply(
        self,
        manager: str,
        report: Report,
        now: int,
        full_poll_began: int | None = None,
        gradually: bool = False,
    ) -> None:
        """Take what has changed. Only a full poll can show that something has not happened."""
        cluster = self._at(manager, now)
        self._begin(manager, self._apply(cluster, report, full_poll_began), gradually)

    def _apply(self, cluster: Cluster, report: Report, full_poll_began: int | None) -> Work:
        manager = cluster.name
        if untold := self._untold.pop(manager, None):
            untold.add(report)
            report = untold.whole()
        try:
            screened = self._quarantines[manager].screen(report)
            yield from reports.apply(cluster, screened, full_poll_began)
        except Exception:
            self._untold[manager] = untold or recovery.Listing(cluster)
            self._untold[manager].add(report)
            raise

    def prepare(self, manager: str, now: int) -> None:
        """Begin `gradually` what the next cycle would have to do first, if that may take long."""
        cluster = self._at(manager, now)
        if cluster.reported and (cluster.intake.has_news or cluster.calendar.is_due(now)):
            self._begin(manager, queueing.refreshing(cluster), gradually=True)

    def decide(self, manager: str, now: int) -> list[Decision]:
        """Run one cycle. Starts are booked at once: `dispatch` them in order, and `settle` each."""
        cluster, policy = self._at(manager, now), self._site.policy
        cluster.check_booked()
        if not self._schedules(cluster):
            if cluster.reported:
                # Or where a floating reservation goes would depend on when someone asks.
                queueing.refresh(cluster)
            return []
        cluster.queue.tidy()
        if len(cluster.intake.contexts) > 2 * len(cluster.jobs) + _SPARE_CONTEXTS:
            self._forget_departed(now)
        if cluster.pending.readmissions:
            queueing.readmit_due(cluster)
        queueing.refresh(cluster)
        if cluster.capabilities.starts_jobs:
            return []
        decisions = list(enforcement.overruns(cluster))
        if cluster.calendar.managers and policy.acts:
            decisions += requested_reservations.answer_all(cluster)
        if cluster.pending.usage_changed:
            decisions += enforcement.excesses(cluster)
        if cluster.pending.down_since:
            decisions += enforcement.on_down_nodes(cluster)
        if policy.teller.enabled and policy.acts:
            policy.teller.clear_backlog()
            seconds = max(0, now - cluster.charged_at)
            for account, procs in cluster.calendar.idle_charges(now).items():
                policy.teller.debit(manager, "", account, procs * seconds)
        cluster.charged_at = max(now, cluster.charged_at)
        cluster.promises.throttled, cluster.promises.retry_at = False, 0
        ready = cluster.ready_jobs()
        suspended = cluster.in_state[RunState.SUSPENDED]
        if suspended or (len(ready) and self._worth_a_cycle(cluster, least(ready.procs))):
            effects = (Effects if policy.acts else DryEffects)(cluster)
            decisions += Cycle(effects, policy, ready).run().decisions
        elif not len(ready):
            cluster.accrued_at = now
        if cluster.pending.impatient and policy.acts:
            decisions += enforcement.unqueued(cluster)
        return decisions

    def _schedules(self, cluster: Cluster) -> bool:
        return cluster.reported and not (cluster.problem or self._site.paused)

    def _forget_departed(self, now: int) -> None:
        """Drop what was worked out for credentials that have neither jobs nor recent usage."""
        self._site.fairshare.forget_unused()
        for name in self.clusters:
            complete(queueing.revise_all(self._at(name, now)))

    def _worth_a_cycle(self, cluster: Cluster, narrowest: int) -> bool:
        return (
            narrowest <= cluster.table.free_procs()
            or cluster.intake.has_privileged
            or cluster.policy.keeps_reservations
            or (cluster.now >= cluster.accrued_at + _ACCRUE_EVERY and accrual_matters(cluster))
        )

    def dispatch(self, manager: str, decisions: Iterable[Decision], now: int) -> list[bool]:
        """Call just before sending. Send those that are true: the others have been withdrawn."""
        cluster = self._at(manager, now)
        return [answers.dispatch(cluster, decision) for decision in decisions]

    def settle(self, manager: str, answered: Iterable[tuple[Command, Outcome]], now: int) -> None:
        """Every decision needs an outcome, if only that it was not sent."""
        cluster = self._at(manager, now)
        for command, outcome in answered:
            answers.settle(cluster, command, outcome)

    def rebuild(self, manager: str, error: Exception, now: int) -> None:
        """Start afresh from what would survive a restart. The next report must be a full poll."""
        self._site.deferred.finish()
        if isinstance(error, JobsFailedError):
            self._quarantines[manager].blame(error.errors)
        broken = self.clusters[manager]
        if manager not in self._untold:
            self._untold[manager] = recovery.Listing(broken)
        self._site.fairshare.advance(now)
        self._unclaimed += recovery.dismantle(broken)
        recovery.carry_over(broken, self._open(manager, now, counted_until=now))

    def step_clock(self, seconds: int, reading: ClockReading) -> None:
        """The wall clock has jumped by this much, and now stands as in `reading`."""
        self._site.deferred.finish()
        self._site.clock = self._site.journal.records["clock"] = reading
        if seconds:
            self._site.fairshare.step_clock(seconds)
            for cluster in self.clusters.values():
                clock_steps.follow_step(cluster, seconds)

    def set_unreachable(self, manager: str, problem: str) -> None:
        """Say why no job can start there, or with an empty text that they can again."""
        self._site.deferred.finish()
        if cluster := self.clusters.get(manager):
            if cluster.problem and not problem:
                failed_starts.lift(cluster, only_first=True)
            cluster.problem = problem

    def next_wakeup(self, manager: str, now: int) -> int | None:
        """When a cycle is due even if nothing is reported."""
        cluster = self.clusters.get(manager)
        if cluster is None or not self._schedules(cluster):
            return None
        shares_limits = cluster.promises.throttled and len(self.clusters) > 1
        soonest = min(
            cluster.queue.next_ready(now),
            cluster.accounting.next_deadline,
            cluster.calendar.valid_until,
            cluster.promises.retry_at or FOREVER,
            now + _RECHECK_SHARED if shares_limits else FOREVER,
            *[moment for moment, _ in cluster.pending.readmissions.values()],
        )
        return max(soonest, now + 1) if soonest < FOREVER - 1 else None

    def poll_due(self, manager: str, after: int) -> int | None:
        """When to poll again to confirm a start or an end. A poll begun at `after` could not."""
        return confirmation.poll_due(self.clusters[manager], after)

    def wants_full_poll(self, manager: str) -> bool:
        cluster = self.clusters[manager]
        return not cluster.reported or confirmation.wants_full_poll(cluster)

    def awaits_victims(self, manager: str) -> bool:
        """Whether a preemptor is waiting for other jobs to stop."""
        return bool(self.clusters[manager].promises.claims)

    def has_reported(self, manager: str) -> bool:
        return self.clusters[manager].reported

    def known(self, manager: str) -> tuple[list[str], list[str]]:
        """The names of the manager's nodes, and the ids of its unfinished jobs."""
        self._site.deferred.finish()
        if untold := self._untold.get(manager):
            return untold.names()
        cluster = self.clusters[manager]
        return list(cluster.table.index), list(cluster.jobs)

    def import_fairshare(self, windows: Iterable[FairshareWindow]) -> None:
        self._site.fairshare.load(windows, imported=True)

    def flush(self, now: int) -> None:
        """Put in the journal what is otherwise stored only once a minute."""
        self._site.fairshare.advance(now)
        self._site.fairshare.save()

    @property
    def unsaved(self) -> int:
        """How many changes `take_changes` would return."""
        return len(self._site.journal.records) + len(self._site.journal.finished)

    def take_changes(self) -> Changes:
        """Return what must be stored, in one transaction, since the last call."""
        return self._site.journal.take()

    def take_notices(self) -> list[Notice]:
        notices = self._site.notices.copy()
        self._site.notices.clear()
        return notices
