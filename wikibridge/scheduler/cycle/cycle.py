"""One scheduling pass: start jobs by priority, reserve for the blocked, then backfill."""

from collections.abc import Callable, Container

import numpy as np

from wikibridge.model import Cancel, Resume
from wikibridge.scheduler.arrays import Ints, Mask, least
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle import preemption
from wikibridge.scheduler.cycle.eligibility import Eligibility, within_limits
from wikibridge.scheduler.cycle.moves import Moves, RehearsedMoves
from wikibridge.scheduler.cycle.pruning import Headroom, Sieve
from wikibridge.scheduler.cycle.reserving import Reserver
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.cycle.turns import Turns
from wikibridge.scheduler.interfaces import Gap
from wikibridge.scheduler.lifecycle.enforcement import ASK_AGAIN_AFTER, dismiss
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.results import Decision, Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import Entry, Lane
from wikibridge.scheduler.state.queue import JobColumns
from wikibridge.scheduler.state.requests import Allocation

_CLAIM_LASTS = 10 * ASK_AGAIN_AFTER


class Round:
    """A pass that is not `acting` changes nothing but the planner's holds."""

    def __init__(self, cluster: Cluster, ready: JobColumns, *, acting: bool) -> None:
        self.cluster, self.now, self._acting = cluster, cluster.now, acting
        self._placer, self._planner = cluster.placer, cluster.planner
        self._settings = cluster.site.settings.queue
        self.eligibility = Eligibility(cluster, ready)
        self.rules, self.turns = Rules(cluster), Turns(cluster)
        self._moves = (Moves if acting else RehearsedMoves)(cluster, self.rules.funding)
        self._reserver = Reserver(cluster)
        self.decisions: list[Decision] = []
        self.started: dict[Entry, None] = {}
        self.reserved = self._reserver.reserved
        self.preempting: dict[Entry, list[Entry]] = {}
        self.refused_after_move: dict[Entry, Refusal] = {}
        """Jobs that only their other account can pay for, and what stops them there."""
        self.throttled = False
        self._free = self.free_before = cluster.table.free_procs()
        self._undecided = np.ones(len(cluster.queue.entries), np.bool_)
        self._narrowest: int | None = None
        self._victims: preemption.Victims | None = None
        self._unheld = preemption.awaiting_resumption(cluster) if cluster.suspended else {}
        """Suspended jobs for whose return nothing is held yet."""
        self._keeps = self._settings.reservation_policy == "HIGHEST"
        # Reservations matter only to jobs that could start, unless they are to be shown or kept.
        self._thorough = not acting or cluster.intake.has_privileged or self._keeps

    def run(self) -> "Round":
        cluster = self.cluster
        promised = cluster.claims or cluster.keep_reserving or self._unheld
        if promised or cluster.intake.has_privileged:
            self._honour_promises()
        soft = Headroom()
        if self._by_priority(soft, hard=False):
            backfills = self._settings.backfill != "NONE"
            if backfills:
                self._backfill(soft, hard=False)
            if cluster.site.throttle.has_soft:
                (self._backfill if backfills else self._by_priority)(Headroom(), hard=True)
        self._moves.finish()
        if self._acting:
            self.eligibility.stall_the_rest()
            self._reserver.save(bool(self.started), not (cluster.suspended or self.preempting))
        return self

    def _honour_promises(self) -> None:
        """Preemptors get what they cleared, then suspended jobs, then RESERVEALWAYS and HIGHEST."""
        cluster, jobs = self.cluster, self.eligibility.jobs
        eligible = np.zeros(len(self._undecided), np.bool_)
        eligible[jobs.rows] = True

        def still_due(entry: Entry) -> bool:
            if entry.row < 0 or not (eligible[entry.row] and self._undecided[entry.row]):
                return False
            return not self.rules.objection(entry, hard=False)

        claims = {e: t for e, t in cluster.claims.items() if t > self.now and still_due(e)}
        holders = dict.fromkeys(filter(still_due, cluster.keep_reserving)) if self._keeps else {}
        if self._acting:
            cluster.claims, cluster.keep_reserving = dict(claims), holders
        for entry in filter(still_due, claims):
            if not self._try(entry, "preemption", hard=False)[0]:
                self._preempt(entry)
        for entry, needs in list(self._unheld.items()):
            if preemption.may_resume(cluster, entry, needs):
                self._moves.resume(entry, self._unheld.pop(entry))
                why = "its processors are free again"
                self.decisions.append(Decision(Resume(entry.job.id), why))
                self._free = cluster.table.free_procs()
        privileged = self._in_lanes(jobs, lambda lane: lane.always_reserves).nonzero()[0].tolist()
        for entry in filter(still_due, [*holders, *map(jobs.entry, privileged)]):
            if self._placer.feasible(entry) and not self._try(entry, "priority", hard=False)[0]:
                self._reserve(entry)

    def _in_lanes(self, jobs: JobColumns, test: Callable[[Lane], bool]) -> Mask:
        lanes = np.array([test(lane) for lane in self.cluster.intake.lanes], np.bool_)
        return lanes.take(jobs.column(queue.LANE))

    def _hold_for_suspended(self) -> None:
        preemption.hold_for_suspended(self.cluster, self._unheld.values())
        self._unheld = {}
        self._placer.refresh()

    def _by_priority(self, headroom: Headroom, hard: bool) -> bool:
        """Return False once it is certain that nothing more can start."""
        turns, sieve = self.turns, Sieve(self.eligibility.jobs, headroom)
        for entry in sieve:
            lane = entry.standing.lane
            if not turns.is_open(lane):
                if not any(map(turns.is_open, self.cluster.intake.lanes)):
                    break
                sieve.keep(lambda jobs: self._in_lanes(jobs, turns.is_open))
            elif not self._undecided[entry.row]:
                if entry in self.reserved and not hard:
                    turns.reserved(lane)
            elif self._allowed(entry, sieve, hard):
                if self._unheld and not lane.preempts:
                    self._hold_for_suspended()
                why = "backfill" if self.reserved or turns.closed else "priority"
                decided, attempt = self._try(entry, why, hard, turns.closed_to(lane))
                if decided or (attempt and attempt.throttled):
                    continue
                if not (self._thorough or self._anything_fits()):
                    return False
                self._blocked(entry, sieve)
        return True

    def _blocked(self, entry: Entry, sieve: Sieve) -> None:
        lane, tasks = entry.standing.lane, entry.shape.sizes[0]
        if not self._placer.feasible(entry):
            shortest = entry.wclimit if self._placer.length_matters(entry) else 0
            sieve.drop_like(entry, tasks, shortest)
            return
        if lane.preempts and self._preempt(entry):
            return
        # A plugin's choice of nodes, or a MAXNODE, may fall differently for a job that is alike.
        typical = not (self.cluster.site.plugins.node_choices or entry.profile.limits.node_caps)
        if self.turns.may_reserve(lane):
            if self._reserve(entry):
                self.turns.reserved(lane)
            elif typical:
                sieve.drop_like(entry, tasks, entry.wclimit)
            return
        # A job that waits for its own reservation keeps nobody else waiting.
        confined = entry.standing.confined_to is not None
        if not confined:
            self.turns.close(entry)
        if typical and (confined or lane.preempts):
            sieve.drop_like(entry, tasks, self._shortest_alike(entry))

    def _shortest_alike(self, entry: Entry) -> int:
        if entry.standing.confined_to is not None:
            return entry.wclimit
        return self._planner.shortest_alike(entry.wclimit, entry.standing.access)

    def _anything_fits(self) -> bool:
        if self._narrowest is None:
            jobs = self.eligibility.jobs
            self._narrowest = least(jobs.procs.compress(self._undecided.take(jobs.rows)))
        return self._narrowest <= self._free

    def _allowed(self, entry: Entry, sieve: Sieve, hard: bool) -> bool:
        objection = self.rules.objection(entry, hard)
        if objection is None:
            return True
        if objection.unfunded and self.cluster.site.settings.bank.failure_action == "CANCEL":
            self._undecided[entry.row] = False
            command = dismiss(self.cluster, entry) if self._acting else Cancel(entry.job.id)
            self.decisions.append(Decision(command, objection.refusal().text))
        elif objection.metric is not None:
            self.throttled = True
            sieve.over_limit(entry, objection.metric, objection.room)
        return False

    def _backfill(self, headroom: Headroom, hard: bool) -> None:
        cluster, jobs = self.cluster, self.eligibility.jobs
        fits = self._undecided.take(jobs.rows) & (jobs.procs <= self._free)
        if not all(lane.backfills for lane in cluster.intake.lanes):
            fits &= self._in_lanes(jobs, lambda lane: lane.backfills)
        if self._settings.backfill_depth and cluster.site.throttle.meters:
            # Jobs at their limits must not use up the depth, whether or not any was tried yet.
            fits &= within_limits(cluster, jobs, hard)
        elif headroom:
            fits &= headroom.allows(jobs)
        positions = fits.nonzero()[0][: self._settings.backfill_depth or None]
        if not len(positions):
            return
        if self._unheld:
            self._hold_for_suspended()
        chosen, before = jobs.subset(positions), len(self.started)
        if len(positions) > 1 or len(cluster.site.plugins.backfills) > 1:
            chosen = cluster.site.plugins.backfill(chosen, Gap(self._free, self._windows))
        self._fill(Sieve(chosen, headroom), hard)
        if self._acting and cluster.site.settings.priority.bypass.weight:
            overtakers = np.isin(jobs.rows, [entry.row for entry in list(self.started)[before:]])
            cluster.queue.table[queue.BYPASS, jobs.rows] += overtakers[::-1].cumsum()[::-1]

    def _fill(self, sieve: Sieve, hard: bool) -> None:
        for entry in sieve:
            if entry.shape.totals[0] > self._free:
                if not self._free:
                    break
                sieve.keep(lambda jobs: jobs.procs <= self._free)
            elif self._undecided[entry.row] and self._allowed(entry, sieve, hard):
                decided, attempt = self._try(entry, "backfill", hard)
                if not decided and attempt and not (attempt.vetoed or attempt.throttled):
                    tasks = min(entry.shape.sizes[0], attempt.most_tasks + 1)
                    lone = len(entry.shape.needs) == 1
                    sieve.drop_like(entry, tasks if lone else 0, self._shortest_alike(entry))

    def _windows(self) -> Ints:
        idle = (self._planner.free[PROCS] > 0) & self.cluster.table.usable
        claims = self._planner.next_claims(self.now + 1).compress(idle) - self.now
        limits = [t.time_limit for t in self.cluster.calendar.terms.values() if t.time_limit]
        return np.unique(np.append(claims, limits) if limits else claims)

    def find(
        self, entry: Entry, hard: bool, closed: Container[str] = ()
    ) -> tuple[Allocation | None, Attempt]:
        """Nodes on which the job could start now."""
        cluster, placer = self.cluster, self._placer
        attempt, allocation = placer.attempt(entry, self.now), None
        if (marks := cluster.marks.get(entry.job.id)) and marks.refused_nodes:
            elsewhere = ~cluster.table.named(marks.refused_nodes)
            allocation = placer.place(Attempt(entry, self.now, attempt.level, elsewhere), closed)
        if not allocation:
            attempt.window = (entry.standing.kind, self._shortest_alike(entry))
            allocation = placer.place(attempt, closed)
        if allocation and (excess := self.rules.node_excess(entry, allocation, hard)):
            fewer = self.rules.nodes_within(excess[0], attempt, hard)
            allocation = placer.place(Attempt(entry, self.now, attempt.level, fewer), closed)
            if not allocation or self.rules.node_excess(entry, allocation, hard):
                allocation, attempt.throttled, self.throttled = None, excess, True
        return allocation, attempt

    def _try(
        self, entry: Entry, why: str, hard: bool, closed: Container[str] = ()
    ) -> tuple[bool, Attempt | None]:
        """Start the job if it fits. Return whether this pass is done with it."""
        if entry.shape.totals[0] > self._free:
            return False, None
        if self.cluster.site.teller.enabled and self._moves.change_account(entry):
            objection = self.rules.objection(entry, hard)
            if refusal := entry.barrier or (objection and objection.refusal()):
                self.refused_after_move[entry], self._undecided[entry.row] = refusal, False
                return True, None
        allocation, attempt = self.find(entry, hard, closed)
        if not allocation:
            return False, attempt
        start = self._moves.start(entry, allocation, backfilled=why == "backfill")
        self.decisions.append(Decision(start, why))
        assert entry.activity
        self.started[entry] = None
        self._free -= entry.activity.procs
        self._undecided[entry.row], self._narrowest = False, None
        return True, attempt

    def _reserve(self, entry: Entry) -> bool:
        if not self._reserver.reserve(entry):
            return False
        self._undecided[entry.row] = False
        if self._acting and self._keeps:
            self.cluster.keep_reserving[entry] = None
        return True

    def _preempt(self, entry: Entry) -> bool:
        cluster = self.cluster
        self._victims = self._victims or preemption.Victims(cluster, self.rules)
        if not (choice := self._victims.choose(entry, self.eligibility.priority(entry) or 0)):
            return False
        self.preempting[entry], allocation = choice
        self._undecided[entry.row] = False
        self._reserver.hold(entry, self._placer.booking(entry, self.now, allocation))
        if self._acting:
            cluster.claims[entry] = self.now + _CLAIM_LASTS
            self.decisions += preemption.evict(cluster, self.preempting[entry], entry)
        return True
