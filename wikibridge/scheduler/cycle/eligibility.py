"""Which waiting jobs a cycle considers, and in what order."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints, Mask, highest_first, is_falling
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle import idle_totals
from wikibridge.scheduler.cycle.pruning import Headroom, Pruner, SetAside
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.policy.priority import with_adjustments
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.misfits import Misfits
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.usage import NODE, Cap, Meter

_FRONT = 1000


def priorities(
    cluster: Cluster, jobs: Jobs, over_soft: Mask | None = None, ran: Ints | None = None
) -> tuple[Floats, Floats]:
    """What Maui's formula gives, and the priority after plugins and `setspri`."""
    base = cluster.priority.total(jobs, over_soft, ran)
    priority = cluster.policy.plugins.prioritize(jobs, base, cluster.accounting.running)
    return base, with_adjustments(jobs, priority) if cluster.queue.adjusted else priority


def within_limits(cluster: Cluster, jobs: Jobs, hard: bool) -> Mask:
    headroom = Headroom()
    for number in np.unique(jobs.column(queue.PROFILE)).tolist():
        least: dict[int, float] = {}
        for cap in cluster.intake.profiles.all[number].limits.active:
            room = cluster.accounting.room(cap, hard)
            least[cap.metric] = min(room, least.get(cap.metric, room))
        for metric, room in least.items():
            headroom.note(number, metric, room)
    return headroom.allows(jobs)


class Eligibility:
    """The ready jobs, less those that idle limits shut out. It sorts only what is asked for."""

    def __init__(self, cluster: Cluster, policy: Policy, ready: Jobs) -> None:
        self._cluster, self._policy = cluster, policy
        self.over_soft = None
        if policy.weighs_soft_limits:
            self.over_soft = ~within_limits(cluster, ready, hard=False)
        base, priority = priorities(cluster, ready, self.over_soft)
        self.ready, self._base = ready, base
        self._by_row = np.empty(len(cluster.queue.records))
        self._by_row[ready.rows] = priority
        self.unordered = ready
        """The eligible jobs, as they stand in the queue."""
        if policy.rejects_negative:
            self.unordered = ready.where((base >= 0) | (priority >= 0))
        self._idle: defaultdict[tuple[Meter, int], float] = defaultdict(float)
        self._eligible: Mask | None = None
        if cluster.intake.profiles.has_idle:
            self._apply_idle_limits()

    @cached_property
    def jobs(self) -> Jobs:
        """In order of priority."""
        return self.in_order(self.unordered)

    def in_order(self, jobs: Jobs) -> Jobs:
        """Sort some of `unordered`."""
        priority = self._by_row.take(jobs.rows)
        return jobs if is_falling(priority) else jobs.subset(highest_first(priority))

    def in_parts(self) -> Iterator[Jobs]:
        """`jobs`, with the front of a long queue by itself, since few cycles get beyond that."""
        jobs, priority = self.unordered, self._by_row.take(self.unordered.rows)
        if is_falling(priority):
            yield jobs
        elif len(priority) <= 4 * _FRONT:
            yield jobs.subset(highest_first(priority))
        else:
            front = self.in_order(jobs.where(priority >= np.partition(priority, -_FRONT)[-_FRONT]))
            yield front
            yield self.jobs.between(len(front), len(jobs))

    def priority(self, record: JobRecord) -> float | None:
        """None for a job that is not ready."""
        position = int(self.ready.rows.searchsorted(record.row))
        found = position < len(self.ready) and self.ready.rows[position] == record.row
        return self._by_row.item(record.row) if found else None

    def ordered_priorities(self) -> Floats:
        """Those of `jobs`."""
        return self._by_row.take(self.jobs.rows)

    def _amounts(self, record: JobRecord) -> list[float]:
        amounts = list(self._cluster.accounting.amounts(record))
        amounts[NODE] = amounts[NODE] or 1
        return amounts

    def _idle_excess(self, record: JobRecord, amounts: list[float]) -> Cap | None:
        for cap in record.context.profile.limits.idle:
            if self._idle[cap.meter, cap.metric] + amounts[cap.metric] > cap.hard:
                return cap
        return None

    def _apply_idle_limits(self) -> None:
        cluster, settled = self._cluster, idle_totals.settle(self._cluster, self.jobs)
        self._idle.update(settled.used)
        eligible = self._eligible = np.zeros(len(cluster.queue.records), np.bool_)
        eligible[self.jobs.rows] = settled.eligible
        misfits = Misfits(cluster.queue.footprints)
        pruner = Pruner([self.jobs.where(settled.undecided)], Headroom(), misfits, SetAside(0))
        for record in pruner:
            amounts, caps = self._amounts(record), record.context.profile.limits.idle
            if cap := self._idle_excess(record, amounts):
                pruner.over_limit(record, cap.metric, cap.hard - self._idle[cap.meter, cap.metric])
            elif not caps or cluster.placer.feasible(record):
                eligible[record.row] = True
                for cap in caps:
                    self._idle[cap.meter, cap.metric] += amounts[cap.metric]
        self.jobs = self.jobs.where(eligible.take(self.jobs.rows))
        self.unordered = self.unordered.where(eligible.take(self.unordered.rows))

    def refusal(self, record: JobRecord) -> Refusal | None:
        """Why a ready job is not among `jobs`."""
        if self._policy.rejects_negative:
            priority = self.priority(record) or 0
            if priority < 0 and self._base[self.ready.rows.searchsorted(record.row)] < 0:
                text = f"its priority is {priority:.0f}, and REJECTNEGPRIOJOBS is on"
                return Refusal("REJECTNEGPRIOJOBS", text)
        if (
            self._eligible is None
            or record.row >= len(self._eligible)
            or self._eligible[record.row]
        ):
            return None
        return self.idle_refusal(record)

    def idle_refusal(self, record: JobRecord) -> Refusal | None:
        """The idle limit that a job would pass if it joined those that are eligible."""
        amounts = self._amounts(record)
        if not (cap := self._idle_excess(record, amounts)):
            return None
        used = self._idle[cap.meter, cap.metric]
        return cap.refusal(amounts[cap.metric], used, cap.hard, "eligible")

    def stall_the_rest(self) -> None:
        """JOBPRIOACCRUALPOLICY: the time since the last cycle does not count for those shut out."""
        cluster = self._cluster
        elapsed, cluster.accrued_at = cluster.now - cluster.accrued_at, cluster.now
        if elapsed <= 0 or not accrual_matters(cluster):
            return
        accrues = np.ones(len(self.ready), np.bool_)
        if self._eligible is not None:
            accrues = self._eligible.take(self.ready.rows)
        if self._policy.accrual == "FULLPOLICY":
            accrues &= within_limits(cluster, self.ready, hard=True)
        since, stalled = cluster.queue.table[queue.SINCE], self.ready.rows[~accrues]
        since[stalled] = np.minimum(since.take(stalled) + elapsed, cluster.now)


def accrual_matters(cluster: Cluster) -> bool:
    accrual = cluster.policy.accrual
    return accrual == "FULLPOLICY" or (
        accrual == "QUEUEPOLICY" and cluster.intake.profiles.has_idle
    )
