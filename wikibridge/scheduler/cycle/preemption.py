"""One cycle's plan for its preemptors: where each will start, and who must make way.

Preemptors share the room that any of them clears. Each keeps its place with a job reservation
until it starts, and claims that place again in the next cycle. Nobody is told to stop before the
cycle ends, since a later preemptor's victim may make an earlier one's needless.
"""

from functools import cached_property

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, Ints, Mask
from wikibridge.scheduler.cluster import Claim, Cluster
from wikibridge.scheduler.cycle.reserving import Reserver
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.cycle.victims import Victims
from wikibridge.scheduler.lifecycle.enforcement import ASK_AGAIN_AFTER
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord

_CLAIM_LASTS = 10 * ASK_AGAIN_AFTER
_MOST_PREEMPTORS = 64
"""At a time; the others follow as these start."""
_MOST_FAILED_STARTS = 3
"""For a passing cause, such as a node that is still clearing up after a victim."""
_MOST_REARRANGED = 8
_MOST_SPARED = 200
_MOST_RETRIES = 40
_RETRIES_PER_CYCLE = 400
"""Other places tried for preemptors, to spare one victim and to spare them all."""
_NO_VICTIM = "no job on its nodes can be preempted"


class Preemptions:
    def __init__(self, cluster: Cluster, policy: Policy, rules: Rules, reserver: Reserver) -> None:
        self._cluster, self._policy, self._rules, self._reserver = cluster, policy, rules, reserver
        self.claims: dict[JobRecord, Claim] = {}
        self.in_vain: dict[JobRecord, str] = {}
        """The preemptors that were tried and got no place, each with the cause."""
        self.own_fault: set[JobRecord] = set()
        """Those of them whose failure says nothing about others that ask for the same."""
        self._chosen_by: dict[int, JobRecord] = {}
        """This cycle's victims, and for whom each goes."""
        self._tries, self._retries = 0, _RETRIES_PER_CYCLE * cluster.search_effort
        self._held_out: Refusal | None = None
        """From the last place that was sought in vain."""

    @cached_property
    def _victims(self) -> Victims:
        return Victims(self._cluster, self._policy.preemption, self._policy.ranks_victims)

    def _gone(self) -> Mask:
        gone = self._victims.leaving.copy()
        gone[list(self._chosen_by)] = True
        return gone

    def _place(self, record: JobRecord, gone: Mask, only: Mask | None = None) -> Booking | None:
        placer, now = self._cluster.placer, self._cluster.now
        attempt = placer.attempt(record, now, self._victims.vacancy(gone), late=ASK_AGAIN_AFTER)
        attempt.only = attempt.only if attempt.short_of_quota else only
        if not (allocation := self._rules.place(attempt, False, placer.place, attempt.level)):
            self._held_out = attempt.held_out
            return None
        pieces = record.shape.pieces(allocation, placer.table, now, attempt.level)
        return record.booking(now, now + record.wclimit, pieces)

    def _keep(self, record: JobRecord, until: int, booking: Booking) -> None:
        self.claims[record] = Claim(until, record.shape, booking.pieces)
        self._reserver.keep(record, booking)
        self._rules.pledge(record, booking)

    def release(self, record: JobRecord) -> Claim | None:
        if claim := self.claims.pop(record, None):
            self._reserver.give_up(record)
            self._rules.pledge(record, None)
        return claim

    def renew(self, record: JobRecord, claim: Claim) -> bool:
        """Keep the same place for the job, if that is still on its way to being free."""
        cluster, now = self._cluster, self._cluster.now
        if claim.shape is not record.shape:
            return False
        vacancy = self._victims.vacancy(self._gone())
        # A victim that has left may still show in its node's figures.
        resources, nodes = (outside := cluster.planner.outside).nonzero()
        lagging = (resources, nodes, outside[resources, nodes], np.full(len(nodes), FOREVER))
        vacancy = vacancy._replace(cells=np.concatenate((vacancy.cells, lagging), axis=1))
        attempt = cluster.placer.attempt(record, now, vacancy)
        suitable = cluster.placer.suitable(record)
        if attempt.short_of_quota or not all(
            suitable[node] and attempt.level[resource, node] >= amount
            for node, amounts in claim.pieces.items()
            for resource, amount in amounts.items()
        ):
            return False
        self._keep(record, claim.until, record.booking(now, now + record.wclimit, claim.pieces))
        return True

    def make_room(self, record: JobRecord, priority: float) -> bool:
        """Return whether the job now has a place."""
        self.in_vain.pop(record, None)
        if cause := self._claim_place(record, priority):
            self.in_vain[record] = cause
        return not cause

    def _claim_place(self, record: JobRecord, priority: float) -> str:
        """Return why the job gets none, or nothing if it does."""
        if len(self.claims) >= _MOST_PREEMPTORS:
            return f"{_MOST_PREEMPTORS} other jobs are already waiting to preempt"
        if not self._victims.records:
            return _NO_VICTIM
        if 0 < record.job.end_date < self._cluster.now + ASK_AGAIN_AFTER + record.wclimit:
            return "its end date is too near to wait for other jobs to stop"
        gone, self._held_out = self._gone(), None

        def place(victims: Ints) -> Booking | None:
            also = gone.copy()
            also[victims] = True
            return self._place(record, also)

        def enough(victims: Ints) -> Ints | None:
            booking = place(victims)
            return np.array([*booking.pieces]) if booking else None

        if not (gone.any() and (booking := self._place(record, gone))):
            overrides = self._cluster.overrides_of(record)
            # Its start would fail again, and each try would cost more jobs their work.
            if overrides.deferrals or overrides.refusals >= _MOST_FAILED_STARTS:
                self.own_fault.add(record)
                return "its own starts have failed"
            candidates = (self._victims.open_to(record, priority) & ~gone).nonzero()[0]
            victims = self._victims.cheapest(candidates, enough)
            if victims is None or not (booking := place(victims)):
                return self._too_few(record, priority)
            self._chosen_by |= dict.fromkeys(victims.tolist(), record)
        self._keep(record, self._cluster.now + _CLAIM_LASTS, booking)
        return ""

    def _too_few(self, record: JobRecord, priority: float) -> str:
        """Why the jobs that could make way are not enough."""
        if self._cluster.placer.attempt(record, self._cluster.now).short_of_quota:
            return "preemption frees only nodes, not licences or limits"
        if self._held_out:
            return "the nodes that it could free lie under more switches than it asks for"
        allowed, any_priority = (self._victims.open_to(record, p) for p in (priority, np.inf))
        if not any_priority.any():
            return _NO_VICTIM
        if not allowed.any():
            return "no preemptible job on its nodes has a lower priority"
        text = "it could not start even without the jobs that it may preempt"
        if self._policy.preemption == "SUSPEND":
            text += " (a suspended job keeps its memory and GPUs)"
        return text

    def finish(self) -> dict[JobRecord, JobRecord]:
        """Spare whoever can be spared, and return each victim with its preemptor."""
        if self._chosen_by and len(self.claims) > 1:
            chosen = self._victims.dearest_first(np.array([*self._chosen_by]))
            for number in chosen[: int(_MOST_SPARED * self._cluster.search_effort)].tolist():
                preemptor = self._chosen_by.pop(number)
                if not self._rearrange(self._victims.records[number]):
                    self._chosen_by[number] = preemptor
        return {self._victims.records[n]: preemptor for n, preemptor in self._chosen_by.items()}

    def _rearrange(self, spared: JobRecord) -> bool:
        """Move the preemptors so that they do without this job's room, or leave all as it is."""
        assert spared.run
        assert spared.run.booking
        nodes, gone = spared.run.booking.pieces.keys(), self._gone()
        few = len(self.claims) <= _MOST_REARRANGED
        movers = [r for r, claim in self.claims.items() if few or nodes & claim.pieces.keys()]
        before = {
            record: (self.claims[record], self._reserver.reserved[record]) for record in movers
        }
        for record in movers:
            self.release(record)
        self._tries = len(movers) + (_MOST_RETRIES if self._retries > 0 else 0)
        widest_first = sorted(movers, key=lambda record: -record.shape.procs)
        if self._place_all([(record, before[record][0].until) for record in widest_first], gone):
            return True
        for record, (claim, booking) in before.items():
            self._keep(record, claim.until, booking)
        return False

    def _place_all(self, movers: list[tuple[JobRecord, int]], gone: Mask) -> bool:
        """Where one's place leaves none for the rest, try it on other nodes."""
        if not movers:
            return True
        (record, until), only = movers[0], np.ones(len(self._cluster.table.nodes), np.bool_)
        while self._tries > 0 and (booking := self._place(record, gone, only)):
            self._tries -= 1
            self._keep(record, until, booking)
            if self._place_all(movers[1:], gone):
                return True
            self.release(record)
            self._retries -= 1
            only[next(iter(booking.pieces))] = False
        return False

    def awaited(self, record: JobRecord) -> list[JobRecord]:
        """The jobs that have yet to leave a preemptor's nodes."""
        nodes = self._cluster.table.mask(self.claims[record].pieces)
        numbers = (self._victims.on(nodes) & self._gone()).nonzero()[0].tolist()
        return [self._victims.records[number] for number in numbers]
