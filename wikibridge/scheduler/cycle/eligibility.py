"""Which waiting jobs a pass considers, and in what order."""

from collections import defaultdict

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import Headroom, Sieve
from wikibridge.scheduler.policy.limits import METRICS, NODE, Cap, Meter
from wikibridge.scheduler.policy.priority import with_adjustments
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.queue import JobColumns


def priorities(
    cluster: Cluster, jobs: JobColumns, over_soft: Mask | None = None, ran: Ints | None = None
) -> tuple[Floats, Floats]:
    """What Maui's formula gives, and the priority after plugins and `setspri`."""
    base = cluster.priority.total(jobs, over_soft, ran)
    priority = cluster.site.plugins.prioritize(jobs, base)
    return base, with_adjustments(jobs, priority) if cluster.queue.adjusted else priority


def within_limits(cluster: Cluster, jobs: JobColumns, hard: bool) -> Mask:
    headroom = Headroom()
    for number in np.unique(jobs.column(queue.PROFILE)).tolist():
        least: dict[int, float] = {}
        for cap in cluster.intake.profiles.all[number].limits.active:
            room = (cap.hard if hard else cap.soft) - cap.meter.used(cap.metric, cluster.now)
            least[cap.metric] = min(room, least.get(cap.metric, room))
        for metric, room in least.items():
            headroom.note(number, metric, room)
    return headroom.allows(jobs)


class Eligibility:
    """The ready jobs in order of priority, less those that idle limits shut out."""

    def __init__(self, cluster: Cluster, ready: JobColumns) -> None:
        self._cluster = cluster
        settings = cluster.site.settings.priority
        self.over_soft = None
        if settings.soft_violation.weight:
            self.over_soft = ~within_limits(cluster, ready, hard=False)
        base, self._priorities = priorities(cluster, ready, self.over_soft)
        self.ready, self._base = ready, base
        order = (-self._priorities).argsort(kind="stable")
        if settings.reject_negative:
            order = order[(base.take(order) >= 0) | (self._priorities.take(order) >= 0)]
        self.jobs = ready.subset(order)
        self._idle: defaultdict[Meter, list[float]] = defaultdict(lambda: [0.0] * len(METRICS))
        self._eligible: Mask | None = None
        if cluster.site.throttle.has_idle:
            self._apply_idle_limits()

    def priority(self, entry: Entry) -> float | None:
        """None for a job that is not ready."""
        position = int(self.ready.rows.searchsorted(entry.row))
        found = position < len(self.ready) and self.ready.rows[position] == entry.row
        return float(self._priorities[position]) if found else None

    def ordered_priorities(self) -> Floats:
        """Those of `jobs`."""
        return self._priorities.take(self.ready.rows.searchsorted(self.jobs.rows))

    def _amounts(self, entry: Entry) -> list[float]:
        amounts = list(self._cluster.books.amounts(entry))
        amounts[NODE] = amounts[NODE] or 1
        return amounts

    def _idle_excess(self, entry: Entry, amounts: list[float]) -> Cap | None:
        for cap in entry.standing.profile.limits.idle:
            if self._idle[cap.meter][cap.metric] + amounts[cap.metric] > cap.hard:
                return cap
        return None

    def _apply_idle_limits(self) -> None:
        cluster, profiles = self._cluster, self._cluster.intake.profiles.all
        limited = np.array([bool(profile.limits.idle) for profile in profiles], np.bool_)
        subject = limited.take(self.jobs.column(queue.PROFILE))
        eligible = self._eligible = np.zeros(len(cluster.queue.entries), np.bool_)
        eligible[self.jobs.rows[~subject]] = True
        sieve = Sieve(self.jobs.subset(subject.nonzero()[0]), Headroom())
        for entry in sieve:
            amounts = self._amounts(entry)
            if cap := self._idle_excess(entry, amounts):
                sieve.over_limit(entry, cap.metric, cap.hard - self._idle[cap.meter][cap.metric])
            elif cluster.placer.feasible(entry):
                eligible[entry.row] = True
                for cap in entry.standing.profile.limits.idle:
                    self._idle[cap.meter][cap.metric] += amounts[cap.metric]
        self.jobs = self.jobs.subset(eligible.take(self.jobs.rows).nonzero()[0])

    def refusal(self, entry: Entry) -> Refusal | None:
        """Why a ready job is not among `jobs`."""
        if self._cluster.site.settings.priority.reject_negative:
            priority = self.priority(entry) or 0
            if priority < 0 and self._base[self.ready.rows.searchsorted(entry.row)] < 0:
                text = f"its priority is {priority:.0f}, and REJECTNEGPRIOJOBS is on"
                return Refusal("REJECTNEGPRIOJOBS", text)
        if self._eligible is None or entry.row >= len(self._eligible) or self._eligible[entry.row]:
            return None
        return self.idle_refusal(entry)

    def idle_refusal(self, entry: Entry) -> Refusal | None:
        """The idle limit that a job would pass if it joined those that are eligible."""
        amounts = self._amounts(entry)
        if not (cap := self._idle_excess(entry, amounts)):
            return None
        used = self._idle[cap.meter][cap.metric]
        return cap.refusal(amounts[cap.metric], used, cap.hard, "eligible")

    def stall_the_rest(self) -> None:
        """JOBPRIOACCRUALPOLICY: the time since the last pass does not count for those shut out."""
        cluster, settings = self._cluster, self._cluster.site.settings.priority
        elapsed, cluster.accrued_at = cluster.now - cluster.accrued_at, cluster.now
        if elapsed <= 0 or not accrual_matters(cluster):
            return
        accrues = np.ones(len(self.ready), np.bool_)
        if self._eligible is not None:
            accrues = self._eligible.take(self.ready.rows)
        if settings.accrual == "FULLPOLICY":
            accrues &= within_limits(cluster, self.ready, hard=True)
        since, stalled = cluster.queue.table[queue.SINCE], self.ready.rows[~accrues]
        since[stalled] = np.minimum(since.take(stalled) + elapsed, cluster.now)


def accrual_matters(cluster: Cluster) -> bool:
    accrual = cluster.site.settings.priority.accrual
    return accrual == "FULLPOLICY" or (accrual == "QUEUEPOLICY" and cluster.site.throttle.has_idle)
