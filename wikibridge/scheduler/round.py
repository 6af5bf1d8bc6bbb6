"""One scheduling pass: start jobs by priority, reserve for the blocked, then backfill."""

from collections.abc import Container

import numpy as np
from msgspec.structs import replace

from wikibridge.model import Cancel, Start
from wikibridge.scheduler import preemption, queue, runs
from wikibridge.scheduler.arrays import Ints, least
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.demand import PROCS
from wikibridge.scheduler.eligibility import Eligibility
from wikibridge.scheduler.enforcement import ASK_AGAIN_AFTER, stop
from wikibridge.scheduler.entries import Activity, Allocation, Entry, Plan
from wikibridge.scheduler.interfaces import Gap
from wikibridge.scheduler.placement import Attempt
from wikibridge.scheduler.planner import Booking
from wikibridge.scheduler.queue import JobColumns
from wikibridge.scheduler.records import Run
from wikibridge.scheduler.rules import Rules
from wikibridge.scheduler.sieve import Headroom, Sieve
from wikibridge.scheduler.turns import Turns
from wikibridge.scheduler.verdicts import Decision


class Round:
    """A pass that is not `acting` changes nothing but the planner's holds."""

    def __init__(self, cluster: Cluster, ready: JobColumns, *, acting: bool) -> None:
        self.cluster, self.now, self._acting = cluster, cluster.now, acting
        self._placer, self._planner, self._settings = (
            cluster.placer,
            cluster.planner,
            cluster.site.settings.queue,
        )
        self.eligibility = Eligibility(cluster, ready)
        self.rules, self.turns = Rules(cluster), Turns(cluster)
        self.decisions: list[Decision] = []
        self.started: dict[Entry, None] = {}
        self.reserved: dict[Entry, Booking] = {}
        self.preempting: dict[Entry, list[Entry]] = {}
        self._free = self.free_before = cluster.table.free_procs()
        self._undecided = np.ones(len(cluster.queue.entries), np.bool_)
        self._narrowest: int | None = None
        self._as_planned = 0
        self._victims: preemption.Victims | None = None
        self._suspended_unheld = bool(cluster.suspended)
        # Reservations matter only to jobs that could start, unless they are to be shown or kept.
        self._thorough = (
            not acting or cluster.has_privileged or self._settings.reservation_policy == "HIGHEST"
        )

    def run(self) -> "Round":
        cluster = self.cluster
        if cluster.claims or cluster.suspended or cluster.keep_reserving or cluster.has_privileged:
            self._honour_promises()
        soft = Headroom()
        if self._by_priority(soft, hard=False):
            backfills = self._settings.backfill != "NONE"
            if backfills:
                self._backfill(soft, hard=False)
            if cluster.site.throttle.has_soft:
                (self._backfill if backfills else self._by_priority)(Headroom(), hard=True)
        if self._acting:
            self.eligibility.stall_the_rest()
            if self.started or len(self.reserved) > self._as_planned:
                holds = [(e, e.shape, e.standing, booking) for e, booking in self.reserved.items()]
                cluster.plan = Plan(
                    self._planner.stamp, () if cluster.suspended or self.preempting else holds
                )
        else:
            for entry in self.started:
                cluster.detach(entry, self.now)
                entry.activity = None
            self._placer.refresh()
        return self

    def _honour_promises(self) -> None:
        """Preemptors get what they cleared, then suspended jobs, then RESERVEALWAYS and HIGHEST."""
        cluster, eligible = self.cluster, np.zeros(len(self._undecided), np.bool_)
        eligible[self.eligibility.jobs.rows] = True

        def still_due(entry: Entry) -> bool:
            return (
                entry.row >= 0
                and eligible[entry.row]
                and not self.rules.objection(entry, hard=False)
            )

        cluster.claims = {e: t for e, t in cluster.claims.items() if t > self.now and still_due(e)}
        for entry in list(cluster.claims):
            if not self._try(entry, "preemption", hard=False)[0]:
                self._preempt(entry)
        if self._acting and cluster.suspended:
            self.decisions += preemption.resume(cluster)
            self._free = cluster.table.free_procs()
        cluster.keep_reserving = dict.fromkeys(filter(still_due, cluster.keep_reserving))
        jobs, always = (
            self.eligibility.jobs,
            np.array([lane.always_reserves for lane in cluster.lanes]),
        )
        privileged = map(jobs.entry, always.take(jobs.column(queue.LANE)).nonzero()[0].tolist())
        for entry in [*cluster.keep_reserving, *privileged]:
            if self._undecided[entry.row] and still_due(entry) and cluster.placer.feasible(entry):
                if not self._try(entry, "priority", hard=False)[0]:
                    self._reserve(entry)

    def _hold_for_suspended(self) -> None:
        self._suspended_unheld = False
        preemption.hold_for_suspended(self.cluster)
        self._placer.refresh()

    def _by_priority(self, headroom: Headroom, hard: bool) -> bool:
        """Return False once it is certain that nothing more can start."""
        turns, sieve = self.turns, Sieve(self.eligibility.jobs, headroom)
        for entry in sieve:
            lane = entry.standing.lane
            if not turns.is_open(lane):
                if not (lanes := turns.open_lanes()).any():
                    break
                sieve.keep(lambda jobs: lanes.take(jobs.column(queue.LANE)))
            elif not self._undecided[entry.row]:
                if entry in self.reserved and not hard:
                    turns.reserved(lane)
            elif self._allowed(entry, sieve, hard):
                if self._suspended_unheld and not lane.preempts:
                    self._hold_for_suspended()
                closed = (
                    turns.closed
                    if turns.closed and not (lane.preempts or turns.may_reserve(lane))
                    else ()
                )
                why = "backfill" if self.reserved or turns.closed else "priority"
                started, attempt = self._try(entry, why, hard, closed)
                if started or (attempt and attempt.throttled):
                    continue
                if not (self._thorough or self._anything_fits()):
                    return False
                self._blocked(entry, sieve)
        return True

    def _blocked(self, entry: Entry, sieve: Sieve) -> None:
        lane = entry.standing.lane
        if not self._placer.feasible(entry):
            timed = self._planner.fences.endless or entry.standing.confined_to is not None
            sieve.drop_like(entry, entry.shape.sizes[0], entry.wclimit if timed else 0)
        elif lane.preempts and self._preempt(entry):
            pass
        elif self.turns.may_reserve(lane):
            if self._reserve(entry):
                self.turns.reserved(lane)
            elif not self.cluster.site.plugins.node_choices:
                sieve.drop_like(entry, entry.shape.sizes[0], entry.wclimit)
        elif entry.standing.confined_to is not None:
            sieve.drop_like(entry, entry.shape.sizes[0], entry.wclimit)
        else:
            self.turns.close(entry)
            if lane.preempts:
                sieve.drop_like(entry, entry.shape.sizes[0], self._shortest_alike(entry))

    def _shortest_alike(self, entry: Entry) -> int:
        if entry.standing.confined_to is not None:
            return entry.wclimit
        return self._planner.shortest_alike(entry.wclimit, entry.standing.access)

    def _anything_fits(self) -> bool:
        if self._narrowest is None:
            jobs = self.eligibility.jobs
            procs = jobs.procs.compress(self._undecided.take(jobs.rows))
            self._narrowest = least(procs)
        return self._narrowest <= self._free

    def _allowed(self, entry: Entry, sieve: Sieve, hard: bool) -> bool:
        objection = self.rules.objection(entry, hard)
        if objection is None:
            return True
        if objection.unfunded and self.cluster.site.settings.bank.failure_action == "CANCEL":
            self._undecided[entry.row] = False
            self.decisions.append(Decision(Cancel(entry.job.id), objection.refusal().text))
            if self._acting:
                self.cluster.enqueue(entry, self.now + ASK_AGAIN_AFTER)
        elif objection.metric is not None:
            sieve.over_limit(entry, objection.metric, objection.room)
        return False

    def _backfill(self, headroom: Headroom, hard: bool) -> None:
        cluster, jobs = self.cluster, self.eligibility.jobs
        fits = self._undecided.take(jobs.rows) & (jobs.procs <= self._free)
        if not all(lane.backfills for lane in cluster.lanes):
            fits &= np.array([lane.backfills for lane in cluster.lanes]).take(
                jobs.column(queue.LANE)
            )
        if headroom:
            fits &= headroom.allows(jobs)
        positions = fits.nonzero()[0][: self._settings.backfill_depth or None]
        if not len(positions):
            return
        if self._suspended_unheld:
            self._hold_for_suspended()
        chosen = jobs.subset(positions)
        if len(positions) > 1 or len(cluster.site.plugins.backfills) > 1:
            chosen = cluster.site.plugins.backfill(chosen, Gap(self._free, self._windows))
        before, sieve = len(self.started), Sieve(chosen, headroom)
        for entry in sieve:
            if entry.shape.totals[0] > self._free:
                if not self._free:
                    break
                sieve.keep(lambda jobs: jobs.procs <= self._free)
            elif self._undecided[entry.row] and self._allowed(entry, sieve, hard):
                started, attempt = self._try(entry, "backfill", hard)
                if not started and attempt and not (attempt.vetoed or attempt.throttled):
                    tasks = min(entry.shape.sizes[0], attempt.most_tasks + 1)
                    lone = len(entry.shape.needs) == 1
                    sieve.drop_like(entry, tasks if lone else 0, self._shortest_alike(entry))
        if (
            self._acting
            and len(self.started) > before
            and cluster.site.settings.priority.bypass.weight
        ):
            overtakers = np.isin(jobs.rows, [entry.row for entry in list(self.started)[before:]])
            cluster.queue.table[queue.BYPASS, jobs.rows] += overtakers[::-1].cumsum()[::-1]

    def _windows(self) -> Ints:
        idle = (self._planner.free[PROCS] > 0) & self.cluster.table.usable
        limits = [
            terms.time_limit for terms in self.cluster.calendar.terms.values() if terms.time_limit
        ]
        claims = self._planner.next_claims(self.now + 1).compress(idle) - self.now
        return np.unique(np.append(claims, limits) if limits else claims)

    def find(
        self, entry: Entry, hard: bool, closed: Container[str] = ()
    ) -> tuple[Allocation | None, Attempt]:
        """Nodes on which the job could start now."""
        cluster, placer = self.cluster, self._placer
        attempt = placer.attempt(entry, self.now)
        allocation = None
        if (marks := cluster.marks.get(entry.job.id)) and marks.refused_nodes:
            elsewhere = Attempt(
                entry, self.now, attempt.level, ~cluster.table.named(marks.refused_nodes)
            )
            allocation = placer.place(elsewhere, closed)
        if not allocation:
            attempt.window = (entry.standing.kind, self._shortest_alike(entry))
            allocation = placer.place(attempt, closed)
        if allocation and entry.standing.profile.limits.node_caps:
            if excess := self.rules.node_excess(entry, allocation, hard):
                inside = Attempt(entry, self.now, attempt.level, self.rules.nodes_in_use(excess[0]))
                allocation = placer.place(inside, closed)
                if not allocation or self.rules.node_excess(entry, allocation, hard):
                    allocation, attempt.throttled = None, excess
        return allocation, attempt

    def _try(
        self, entry: Entry, why: str, hard: bool, closed: Container[str] = ()
    ) -> tuple[bool, Attempt | None]:
        cluster = self.cluster
        if entry.shape.totals[0] > self._free:
            return False, None
        if cluster.site.teller.enabled and self._acting:
            account = self.rules.payer(entry)[0]
            if account != entry.profile.names.get("account", ""):
                cluster.mark(entry, account=account)
                cluster.site.note(
                    "job moved to the fallback account", cluster.name, entry.job.id, account=account
                )
                if entry.barrier or self.rules.objection(entry, hard):
                    self._undecided[entry.row] = False
                    return True, None
        allocation, attempt = self.find(entry, hard, closed)
        if not allocation:
            return False, attempt
        if self._acting:
            command = runs.begin(cluster, entry, allocation, why == "backfill")
        else:
            command = Start(entry.job.id, runs.placement_of(cluster, allocation))
            entry.activity = Activity(
                Run(cluster.name, entry.reported, command.placement, self.now)
            )
            cluster.attach(entry, self.now)
        assert entry.activity
        self.decisions.append(Decision(command, why))
        self.started[entry] = None
        self._free -= entry.activity.procs
        self._undecided[entry.row], self._narrowest = False, None
        return True, attempt

    def _hold(self, entry: Entry, booking: Booking) -> None:
        self._planner.hold(booking)
        self._placer.refresh()
        self.reserved[entry] = booking
        self._undecided[entry.row] = False

    def _reserve(self, entry: Entry) -> bool:
        if booking := self._as_before(entry):
            self._hold(entry, booking)
        elif found := self._placer.earliest(entry, self.now + 1):
            self._hold(entry, self._placer.booking(entry, *found))
        if (
            entry in self.reserved
            and self._acting
            and self._settings.reservation_policy == "HIGHEST"
        ):
            self.cluster.keep_reserving[entry] = None
        return entry in self.reserved

    def _as_before(self, entry: Entry) -> Booking | None:
        """The last pass's reservation, if all that led up to it is still the same."""
        plan, place = self.cluster.plan, len(self._planner.holds)
        if self._as_planned == place < len(plan.holds) and plan.stamp == self._planner.stamp:
            owner, shape, standing, booking = plan.holds[place]
            same = (owner, shape, standing) == (entry, entry.shape, entry.standing)
            if same and booking.end - booking.start == entry.wclimit and booking.start > self.now:
                self._as_planned += 1
                return booking
        return None

    def _preempt(self, entry: Entry) -> bool:
        cluster, action = self.cluster, self._settings.preempt
        self._victims = self._victims or preemption.Victims(cluster)
        if not (choice := self._victims.choose(entry, self.eligibility.priority(entry) or 0)):
            return False
        victims, allocation = choice
        for victim in victims if self._acting else ():
            if not preemption.is_leaving(victim, self.now):
                self.decisions.append(
                    Decision(stop(cluster, victim, action), f"preempted by job {entry.job.id}")
                )
                cluster.store_marks(replace(cluster.marks_of(victim), preempted=True))
        if self._acting:
            cluster.claims[entry] = self.now + 10 * ASK_AGAIN_AFTER
        self.preempting[entry] = victims
        self._hold(entry, self._placer.booking(entry, self.now, allocation))
        return True
