"""One scheduling cycle: start jobs by priority, reserve for the blocked, then backfill."""

from collections.abc import Callable, Container, Hashable, Iterable
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace

from wikibridge.model import Resume
from wikibridge.scheduler.arrays import FOREVER, Ints, Mask, least
from wikibridge.scheduler.cycle import resumption
from wikibridge.scheduler.cycle.allowance import Place
from wikibridge.scheduler.cycle.competition import Competition
from wikibridge.scheduler.cycle.effects import Effects
from wikibridge.scheduler.cycle.eligibility import Eligibility, within_limits
from wikibridge.scheduler.cycle.leeway import Leeway
from wikibridge.scheduler.cycle.overtaking import Overtaking
from wikibridge.scheduler.cycle.preemption import Preemptions
from wikibridge.scheduler.cycle.pruning import Headroom, Pruner
from wikibridge.scheduler.cycle.reserving import ReservationBudget, Reserver
from wikibridge.scheduler.cycle.rules import Objection, Rules
from wikibridge.scheduler.interfaces import Gap
from wikibridge.scheduler.placement.patience import patient_jobs
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.placement.switches import holds_out_until
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.results import Decision, JobsFailedError, Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.credentials import QueueClass
from wikibridge.scheduler.state.jobs import JobRecord, RunState
from wikibridge.scheduler.state.misfits import Misfits
from wikibridge.scheduler.state.nodes import DEFAULT_PARTITION
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.requests import Allocation


def _place_elsewhere(place: Place, shunned: Mask, attempt: Attempt) -> Allocation | None:
    """Use the nodes that have refused the job only if no others will do."""
    only = ~shunned if attempt.only is None else attempt.only & ~shunned
    return place(replace(attempt, only=only, obstacles=None)) or place(attempt)


class Cycle:
    def __init__(self, effects: Effects, policy: Policy, ready: Jobs) -> None:
        cluster = self.cluster = effects.cluster
        self.now, self._effects, self._policy = cluster.now, effects, policy
        self._placer, self._planner = cluster.placer, cluster.planner
        self._promises = cluster.promises
        self.eligibility = Eligibility(cluster, policy, ready)
        self.rules = Rules(cluster, policy, effects.funding)
        self.budget = ReservationBudget(cluster, policy)
        self._reserver = Reserver(cluster, self.rules)
        self.decisions: list[Decision] = []
        self.started: dict[JobRecord, None] = {}
        self.reserved = self._reserver.reserved
        self.preemptions = Preemptions(cluster, policy, self.rules, self._reserver)
        eligible = self.eligibility.unordered
        self.overtaking = Overtaking(cluster, self.rules, eligible, self.reserved)
        self.refused_after_move: dict[JobRecord, Refusal] = {}
        """Jobs that only their other account can pay for, and what stops them there."""
        self.free_before = cluster.table.free_procs()
        self._leeway = Leeway(self.free_before)
        self._undecided = np.zeros(len(cluster.queue.records), np.bool_)
        """By row of the queue: the eligible jobs that this cycle is not done with."""
        self._undecided[eligible.rows] = True
        self._misfits: Misfits | None = None
        """What backfill has found not to fit. Nodes only fill up, so that holds to the end."""
        self._sized_up: set[Hashable] = set()
        self._narrowest: int | None = None
        self._at_hand: JobRecord | None = None
        self._any_suspended = bool(cluster.in_state[RunState.SUSPENDED])
        self._to_resume = resumption.awaiting_resumption(cluster) if self._any_suspended else {}
        """Suspended jobs for whose return nothing is reserved yet."""
        # Reservations matter only to jobs that could start, unless they are to be shown or kept.
        self._thorough = (
            effects.plans_everything or cluster.intake.has_privileged or policy.keeps_reservations
        )

    def run(self) -> "Cycle":
        """Raises JobsFailedError, naming the job that was being tried."""
        try:
            self._decide()
        except Exception as error:
            if self._at_hand is None:
                raise
            raise JobsFailedError({self._at_hand.reported: error}) from error
        if claims := self.preemptions.claims:
            self.decisions[:0] = self._effects.evict(self.preemptions.finish())
        self._promises.claims = claims
        self._effects.finish(self.eligibility)
        self.overtaking.forget()
        # A later start may have changed the best place for an earlier reservation.
        self._reserver.save(reusable=not (self.started or self._any_suspended or claims))
        return self

    def _decide(self) -> None:
        intake, promises, backfills = self.cluster.intake, self._promises, self._policy.backfills
        if promises.claims or promises.keep_reserving or self._to_resume or intake.has_privileged:
            self._honour_promises()
        soft = Headroom()
        if self._by_priority(soft, hard=False) and self._by_nodes(soft):
            if backfills:
                self._backfill(soft, hard=False)
            if intake.profiles.has_soft:
                (self._backfill if backfills else self._by_priority)(Headroom(), hard=True)

    def _honour_promises(self) -> None:
        """Preemptors get what they cleared, then suspended jobs, then RESERVEALWAYS and HIGHEST."""
        cluster, jobs, promises = self.cluster, self.eligibility.unordered, self._promises

        def still_due(record: JobRecord, claimed: bool = False) -> bool:
            if record.row < 0 or not self._undecided[record.row]:
                return False
            self._at_hand = record
            return not (self.rules.objection if claimed else self.objection)(record, hard=False)

        claims = {
            record: claim
            for record, claim in promises.claims.items()
            if claim.until > self.now and still_due(record, claimed=True)
        }
        keeping = promises.keep_reserving if self._policy.keeps_reservations else {}
        holders = promises.keep_reserving = dict.fromkeys(filter(still_due, keeping))
        # Each gets its own place back first, so that none can start in another's.
        for record in claims:
            self.preemptions.renew(record, claims[record])
        for record in claims:
            claim = self.preemptions.release(record)
            if still_due(record, claimed=True) and not self._try(record, "preemption", False)[0]:
                if claim and self.preemptions.renew(record, claim):
                    self._undecided[record.row] = False
                else:
                    self._preempt(record)
        for record, needs in list(self._to_resume.items()):
            if resumption.may_resume(cluster, record, needs):
                self._effects.resume(record, self._to_resume.pop(record))
                why = "its processors are free again"
                self.decisions.append(Decision(Resume(record.job.id), why))
                self._leeway = Leeway(cluster.table.free_procs())
        privileged = jobs.where(self._in_classes(jobs, lambda each: each.always_reserves))
        privileged = self.eligibility.in_order(privileged)
        for record in filter(still_due, [*holders, *privileged.records()]):
            if self._placer.feasible(record) and not self._try(record, "priority", hard=False)[0]:
                self._reserve(record)

    def objection(self, record: JobRecord, hard: bool) -> Objection | None:
        return self.rules.objection(record, hard) or self.overtaking.objection(record)

    def _pruner(self, parts: Iterable[Jobs], headroom: Headroom) -> Pruner:
        misfits = Misfits(self.cluster.queue.footprints)
        return Pruner(parts, headroom, misfits, self.overtaking.aside)

    def _in_classes(self, jobs: Jobs, test: Callable[[QueueClass], bool]) -> Mask:
        queue_classes = np.array(
            [test(queue_class) for queue_class in self.cluster.intake.queue_classes], np.bool_
        )
        return queue_classes.take(jobs.column(queue.QUEUE_CLASS))

    def _reserve_for_suspended(self) -> None:
        resumption.reserve_for_suspended(self.cluster, self._to_resume.values())
        self._to_resume = {}
        self._placer.refresh()

    def _by_priority(self, headroom: Headroom, hard: bool) -> bool:
        """Return False once it is certain that nothing more can start."""
        budget, pruner = self.budget, self._pruner(self.eligibility.in_parts(), headroom)
        for record in pruner:
            queue_class = record.context.queue_class
            if not budget.is_open(queue_class):
                if not any(map(budget.is_open, self.cluster.intake.queue_classes)):
                    break
                pruner.keep(lambda jobs: self._in_classes(jobs, budget.is_open))
            elif not self._undecided[record.row]:
                if record in self.reserved and not hard:
                    budget.reserved(queue_class)
            elif self._allowed(record, pruner, hard):
                if self._to_resume and not queue_class.preempts:
                    self._reserve_for_suspended()
                why = "backfill" if self.reserved or budget.closed else "priority"
                decided, attempt = self._try(record, why, hard, budget.closed_to(queue_class))
                if decided or self._waits_for_limit(attempt, pruner, hard):
                    continue
                if not (self._thorough or self._anything_fits()):
                    return False
                self._blocked(record, pruner)
        return True

    def _by_nodes(self, headroom: Headroom) -> bool:
        """Go on with the jobs that are first in line for nodes of their own. Returns as above."""
        if not (self._policy.depth_by_nodes and self.budget.closed and self.reserved):
            return True
        jobs = self.eligibility.jobs
        competition = Competition(self.cluster, jobs, self._reserver)
        if not competition.matters:
            return True
        pruner = self._pruner([jobs.where(self._undecided.take(jobs.rows))], headroom)
        pruner.keep(competition.first_in_line)
        for record in pruner:
            if self._allowed(record, pruner, hard=False):
                if self._to_resume:
                    self._reserve_for_suspended()
                closed = self.budget.strictly_closed()
                decided, attempt = self._try(record, "backfill", False, closed)
                if decided or self._waits_for_limit(attempt, pruner, hard=False):
                    continue
                if not (self._thorough or self._anything_fits()):
                    return False
                if self._is_feasible(record, pruner) and self._reserve_or_drop(record, pruner):
                    pruner.keep(competition.first_in_line)
        return True

    def _is_feasible(self, record: JobRecord, pruner: Pruner) -> bool:
        if not (feasible := self._placer.feasible(record)):
            shortest = record.wclimit if self._placer.length_matters(record) else 0
            pruner.drop_like(record, record.shape.sizes.tasks, 0, shortest)
        return feasible and self.rules.allowed_somewhere(record)

    def _drop_alike(self, record: JobRecord, pruner: Pruner, duration: int, wclimit: int) -> None:
        """Drop the jobs that would fail as this one has, if they are at least as long."""
        job, limits = record.job, record.profile.limits
        if (
            self._policy.plugins.choose_nodes
            or job.end_date
            or holds_out_until(job, record.first_seen) > self.now
            or record in self.preemptions.own_fault
        ):
            return
        if job.quotas and any(self._planner.quotas.changes(job.quotas)):
            return
        if limits.node_caps or (limits.gres_caps and record.shape.gres):
            pruner.drop_same(record, duration, wclimit)
        else:
            pruner.drop_like(record, record.shape.sizes.tasks, duration, wclimit)

    def _reserve_or_drop(self, record: JobRecord, pruner: Pruner) -> bool:
        if not (reserved := self._reserve(record)):
            self._drop_alike(record, pruner, 0, record.wclimit)
        return reserved

    def _blocked(self, record: JobRecord, pruner: Pruner) -> None:
        queue_class = record.context.queue_class
        if not self._is_feasible(record, pruner) or (
            queue_class.preempts and self._preempt(record)
        ):
            return
        if self.budget.may_reserve(queue_class):
            if self._reserve_or_drop(record, pruner):
                self.budget.reserved(queue_class)
            return
        # A job that waits for its own reservation keeps nobody else waiting.
        confined = record.context.confined_to is not None
        if not confined:
            self.budget.close(record)
        if confined or queue_class.preempts:
            self._drop_alike(record, pruner, *self._placer.shortest_alike(record))

    def _anything_fits(self) -> bool:
        if self._narrowest is None:
            self._narrowest = least(self.cluster.queue.table[queue.PROCS].compress(self._undecided))
        return self._narrowest <= self._leeway.free

    def _allowed(self, record: JobRecord, pruner: Pruner, hard: bool) -> bool:
        self._at_hand, promises = record, self._promises
        if (objection := self.objection(record, hard)) is None:
            return True
        if objection.unfunded and self._policy.cancels_unfunded:
            self._undecided[record.row] = False
            self.decisions.append(Decision(self._effects.dismiss(record), objection.refusal().text))
        elif objection.metric is not None:
            promises.throttled = True
            pruner.over_limit(record, objection.metric, objection.room)
        elif objection.set_aside:
            promises.throttled = True
            objection.set_aside()
        elif objection.by_quota:
            pruner.drop_same_quotas(record)
        elif objection.retry_at:
            self._retry_at(objection.retry_at)
        return False

    def _retry_at(self, moment: int) -> None:
        self._promises.retry_at = min(self._promises.retry_at or FOREVER, moment)

    def _backfill(self, headroom: Headroom, hard: bool) -> None:
        cluster, policy, self._at_hand = self.cluster, self._policy, None
        jobs = self._backfill_candidates(headroom, hard)
        if not len(jobs.rows):
            return
        if self._to_resume:
            self._reserve_for_suspended()
        if not (hopeful := jobs.where(self._leeway.allows(jobs))):
            return
        if self._misfits is None:
            self._misfits = self._known_misfits()
        if self._misfits and not (hopeful := hopeful.where(self._misfits.allows(hopeful))):
            return
        # Where the others have no bearing on the order, they need not be sorted.
        chosen = hopeful if policy.backfills_each_alone else jobs
        if len(chosen.rows) > 1 or len(policy.plugins.backfills) > 1:
            gap, running = Gap(self._leeway.free, self._windows), cluster.accounting.running
            chosen = policy.plugins.backfill(self.eligibility.in_order(chosen), gap, running)
        if len(chosen) > 1 and not policy.backfills_each_alone:
            chosen = chosen.among(hopeful)
        before = len(self.started)
        self._fill(Pruner([chosen], headroom, self._misfits, self.overtaking.aside), hard)
        if policy.weighs_bypass:
            rows = self.eligibility.jobs.rows
            overtakers = np.isin(rows, [record.row for record in list(self.started)[before:]])
            self._effects.bypassed(rows, overtakers[::-1].cumsum()[::-1])

    def _backfill_candidates(self, headroom: Headroom, hard: bool) -> Jobs:
        """In the queue's order."""
        cluster, depth = self.cluster, self._policy.backfill_depth
        narrow = cluster.queue.table[queue.PROCS, : len(self._undecided)] <= self._leeway.free
        jobs = cluster.jobs_in((self._undecided & narrow).nonzero()[0])
        if not all(queue_class.backfills for queue_class in cluster.intake.queue_classes):
            jobs = jobs.where(self._in_classes(jobs, lambda queue_class: queue_class.backfills))
        if depth and cluster.intake.profiles.has_limits:
            # Jobs at their limits must not use up the depth, whether or not any was tried yet.
            jobs = jobs.where(within_limits(cluster, jobs, hard))
        elif headroom:
            jobs = jobs.where(headroom.allows(jobs))
        return jobs.among(self.eligibility.in_order(jobs).between(0, depth)) if depth else jobs

    def _known_misfits(self) -> Misfits:
        """What did not fit in the last cycle fits no better now, if nothing else has changed."""
        cluster, planner, promises = self.cluster, self._planner, self._promises
        # As such a reservation runs out, it admits longer jobs.
        timed = any(terms.time_limit for terms in cluster.calendar.terms.values())
        basis = (
            *(planner.stamp, tuple(planner.job_reservations), self.budget.strictly_closed()),
            *(self._placer, cluster.table.version, cluster.queue.footprints, timed and self.now),
        )
        if not promises.misfits or promises.misfits[0] != basis:
            promises.misfits = basis, Misfits(cluster.queue.footprints)
        return promises.misfits[1]

    def _fill(self, pruner: Pruner, hard: bool) -> None:
        closed = self.budget.strictly_closed()
        for record in pruner:
            if not self._leeway.admits(record):
                if not self._leeway.free:
                    break
                pruner.leeway = self._leeway
            elif self._placer.names_only_full_nodes(record):
                pruner.misfits.add(np.array([record.footprint]), 0, 0)
            elif self._undecided[record.row] and self._allowed(record, pruner, hard):
                decided, attempt = self._try(record, "backfill", hard, closed)
                if attempt and attempt.short_of_quota:
                    pruner.drop_same_quotas(record, record.duration)
                elif decided or not attempt or self._throttled(attempt, pruner):
                    continue
                elif attempt.held_out and not attempt.vetoed:
                    self._drop_patient(record, pruner)
                elif not attempt.vetoed:
                    tasks = min(record.shape.sizes.tasks, attempt.most_tasks + 1)
                    lone = len(record.shape.needs) == 1
                    span = self._placer.shortest_alike(record)
                    pruner.drop_like(record, tasks if lone else 0, *span)
                    if pruner.has_far_to_go:
                        self._rule_out_sizes(attempt, span, pruner.misfits)

    def _rule_out_sizes(self, attempt: Attempt, span: tuple[int, int], misfits: Misfits) -> None:
        """What was free for this job shows which others are too large, whatever else they ask."""
        record, table = attempt.record, self.cluster.table
        if (seen := (record.context.kind, span, self._leeway.free)) in self._sized_up:
            return
        self._sized_up.add(seen)
        level = attempt.level.compress((attempt.level[PROCS] > 0) & table.usable, axis=1)
        # Memory has no row only while no job asks for any.
        memory = level[table.resources.get("memory", PROCS)]
        footprints = self.cluster.queue.footprints
        misfits.add(footprints.too_large(record, level[PROCS], memory), *span)

    def _drop_patient(self, record: JobRecord, pruner: Pruner) -> None:
        """The job waits rather than strand something, and so will the patient ones like it."""
        duration, wclimit = self._placer.shortest_alike(record)

        def alike(jobs: Jobs) -> Mask:
            larger = self.cluster.queue.footprints.no_smaller(record, record.shape.sizes.tasks)
            like = np.isin(jobs.column(queue.FOOTPRINT), larger) & self._patient.take(jobs.rows)
            like &= (jobs.duration >= duration) & (jobs.wclimit >= wclimit)
            first = least(jobs.column(queue.ARRIVED).compress(like))
            if first < FOREVER:
                self._retry_at(first + self._placer.stranding_wait)
            return like

        pruner.drop(alike)

    @cached_property
    def _patient(self) -> Mask:
        """By row of the queue."""
        jobs, patient = self.eligibility.unordered, np.zeros(len(self._undecided), np.bool_)
        patient[jobs.rows] = patient_jobs(self._placer, jobs)
        return patient

    def _waits_for_limit(self, attempt: Attempt | None, pruner: Pruner, hard: bool) -> bool:
        """If its limits would allow it on nodes that are busy, it waits for those as others do."""
        if not (attempt and attempt.throttled) or self.rules.has_room(attempt.record, hard):
            return False
        return self._throttled(attempt, pruner)

    def _throttled(self, attempt: Attempt | None, pruner: Pruner) -> bool:
        """Whether a limit ruled out the nodes with room. A MAXGRES does so for its like too."""
        if attempt and attempt.throttled and attempt.throttled[0].gres and not attempt.vetoed:
            pruner.drop_same(attempt.record, *self._placer.shortest_alike(attempt.record))
        return bool(attempt and attempt.throttled)

    def _windows(self) -> Ints:
        idle = (self._planner.free[PROCS] > 0) & self.cluster.table.usable
        claims = self._planner.next_claims(self.now + 1).compress(idle) - self.now
        limits = [t.time_limit for t in self.cluster.calendar.terms.values() if t.time_limit]
        return np.unique(np.append(claims, limits) if limits else claims)

    def find(
        self, record: JobRecord, hard: bool, closed: Container[str] = ()
    ) -> tuple[Allocation | None, Attempt]:
        """Nodes on which the job could start now."""
        cluster, placer = self.cluster, self._placer
        attempt = placer.attempt(record, self.now)
        if attempt.short_of_quota:
            return None, attempt
        attempt.obstacles = (record.context.kind, *placer.shortest_alike(record))
        overrides = cluster.overrides.get(record.job.id)
        place: Place = partial(placer.place, closed=closed) if closed else placer.place
        if overrides and overrides.refused_nodes:
            place = partial(_place_elsewhere, place, cluster.table.named(overrides.refused_nodes))
        allocation = self.rules.place(attempt, hard, place)
        if attempt.throttled:
            self._promises.throttled = True
        return allocation, attempt

    def _try(
        self, record: JobRecord, why: str, hard: bool, closed: Container[str] = ()
    ) -> tuple[bool, Attempt | None]:
        """Start the job if it fits. Return whether this cycle is done with it."""
        if record.shape.procs > self._leeway.free:
            return False, None
        job = record
        if self._policy.teller.enabled and (moved := self._effects.change_account(record)):
            job, objection = moved, self.rules.objection(moved, hard)
            if refusal := moved.barrier or (objection and objection.refusal()):
                self.refused_after_move[record], self._undecided[record.row] = refusal, False
                return True, None
        if not self._leeway.admits(job):
            return False, None
        allocation, attempt = self.find(job, hard, closed)
        if not allocation:
            if attempt.held_out:
                self._retry_at(attempt.held_out.retry_at)
            return False, attempt
        booked = self.cluster.accounting.procs
        self.decisions.append(
            Decision(self._effects.start(job, allocation, why == "backfill"), why)
        )
        self.started[record] = None
        self.overtaking.note_start(job)
        # On faster nodes it may end sooner than planned. With a layout it may take no processor.
        unsure = self.cluster.table.settings.nodes.scales_limits or job.shape.layout
        duration = 0 if unsure else job.duration
        self._leeway.take(self.cluster.accounting.procs - booked, duration)
        self._undecided[record.row], self._narrowest = False, None
        return True, attempt

    def _reserve(self, record: JobRecord) -> bool:
        if not self._reserver.reserve(record):
            return False
        self._undecided[record.row] = False
        self.overtaking.note_less_room()
        if len(self._planner.job_reservations) == 1:
            start = self.reserved[record].start
            spare = self.cluster.table.procs_in(self._planner.unreserved(self.now, start + 1))
            self._leeway.reserve(start - self.now, spare)
        if self._policy.keeps_reservations and record not in self._promises.keep_reserving:
            node = self.cluster.table.nodes[next(iter(self.reserved[record].pieces))]
            if self._policy.within(node.partition or DEFAULT_PARTITION).keeps_reservations:
                self._promises.keep_reserving = self._promises.keep_reserving | {record: None}
        return True

    def _preempt(self, record: JobRecord) -> bool:
        if placed := self.preemptions.make_room(record, self.eligibility.priority(record) or 0):
            self._undecided[record.row] = False
            self.overtaking.note_less_room()
        return placed
