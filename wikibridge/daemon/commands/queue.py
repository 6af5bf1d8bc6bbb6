"""The queue as `showq` lists it."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np

from wikibridge.control.requests import Section, ShowQueue
from wikibridge.control.views import JobRow, Usage
from wikibridge.model import JobState, Status
from wikibridge.scheduler import Scheduler
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import Eligibility, within_limits
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.policy.limits import PS, WC
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import Entry, Standing
from wikibridge.scheduler.state.nodes import DEFAULT_PARTITION

PAGE = 1000
"""The rows that are worked out and sent before other tasks get a turn."""
_NO_REASON = Refusal("", "")
_NOT_READY, _SHUT_OUT, _OVER_LIMIT, _OVER_SOFT, _CLEAR = range(5)
"""How far a job gets: past barriers, idle limits, hard limits and soft limits."""

_Verdict: TypeAlias = tuple[str, Section, Refusal]


def usage(scheduler: Scheduler) -> Usage:
    total = Usage()
    for cluster in scheduler.clusters.values():
        planner = cluster.planner
        booked = planner.capacity[PROCS] - planner.free[PROCS] - planner.outside[PROCS]
        counted = cluster.table.usable | (booked > 0)
        total.procs += int(planner.capacity[PROCS].dot(counted))
        total.active_procs += int(booked.sum())
        total.nodes += int(counted.sum())
        total.active_nodes += int(np.count_nonzero(booked))
        if cluster.problem:
            total.warnings.append(f"resource manager {cluster.name}: {cluster.problem}")
    if scheduler.paused:
        total.warnings.append("scheduling is paused: `schedctl -r` resumes it")
    if scheduler.settings.server.mode == "TEST":
        total.warnings.append("SERVERMODE is TEST: no job is started")
    return total


def partition_of(cluster: Cluster, nodes: Sequence[str]) -> str:
    """That of the first node."""
    index = cluster.table.index.get(nodes[0]) if nodes else None
    return "" if index is None else cluster.table.nodes[index].partition or DEFAULT_PARTITION


def state_of(cluster: Cluster, entry: Entry) -> str:
    """As Maui's showq names it."""
    if activity := entry.activity:
        if activity.run.suspended_since:
            return "Suspended"
        return (
            "Running" if activity.run.confirmed or activity.outcome is Status.DONE else "Starting"
        )
    if marks := cluster.marks.get(entry.job.id):
        for hold in ("batch", "system", "user"):
            if hold in marks.holds:
                return f"{hold.capitalize()}Hold"
        if marks.deferred_until > cluster.now:
            return "Deferred"
    return "Hold" if entry.job.state is JobState.HOLD else "Idle"


def _row(manager: str, entry: Entry, priority: float | None, verdict: _Verdict) -> JobRow:
    job, names, (state, section, reason) = entry.job, entry.standing.profile.names, verdict
    return JobRow(
        job.id,
        state,
        job.user,
        entry.wclimit,
        section,
        manager,
        job.name,
        job.group,
        names.get("account", ""),
        job.job_class,
        names["qos"],
        entry.shape.totals[0],
        job.queue_time,
        priority,
        False,
        reason.rule,
        reason.text,
        reason.never,
    )


def _verdict(cluster: Cluster, explainer: Explainer, entry: Entry, eligible: bool) -> _Verdict:
    state, reason = state_of(cluster, entry), explainer.explain(entry) or _NO_REASON
    if entry.activity:
        return state, "active", _NO_REASON if state == "Running" else reason
    blocked = (
        not eligible
        or reason.never
        or entry.barrier
        or explainer.rehearsal.rules.objection(entry, hard=True)
        or not (cluster.elastic or cluster.placer.feasible(entry))
    )
    return state, "blocked" if blocked else "idle", reason


def job_row(cluster: Cluster, explainer: Explainer, entry: Entry, priority: float | None) -> JobRow:
    """`priority` is None for a job that is not eligible."""
    verdict = _verdict(cluster, explainer, entry, priority is not None)
    row = _row(cluster.name, entry, priority, verdict)
    if activity := entry.activity:
        run = activity.run
        row.procs, row.backfilled, row.priority = activity.procs, run.backfilled, None
        row.start_time, row.end_time = run.start, entry.end
        row.nodes = tuple({share.node: None for share in run.placement})
        row.partition = partition_of(cluster, row.nodes)
        row.cpu_seconds = entry.job.cpu_seconds
    elif booking := explainer.rehearsal.reserved.get(entry):
        row.reserved_start = booking.start
    return row


class _Listing:
    """One manager's jobs, in the order of one moment.

    Passes go on between pages, and each spoils the rehearsal that explains the jobs. So jobs that
    wait alike share one explanation, and a new rehearsal is made only when a job needs the planner.
    """

    def __init__(self, scheduler: Scheduler, cluster: Cluster, query: ShowQueue, now: int) -> None:
        self._scheduler, self._cluster, self._now = scheduler, cluster, now
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._traits: dict[Standing, tuple[bool, bool]] = {}
        self._rehearse()
        rehearsal, fences = self._explainer.rehearsal, cluster.planner.fences
        self._singled_out = {*rehearsal.started, *rehearsal.reserved, *rehearsal.preempting}
        starts = [hold.start for hold in cluster.planner.holds] + [f.start for f in fences.all]
        self._claims = sorted(start - cluster.now for start in starts)
        """In how many seconds each reservation begins."""
        self._nodes_end = any(fence.name not in cluster.calendar.terms for fence in fences.all)
        self.entries: list[Entry | None] = []
        """Some are gaps."""
        if "active" in query.sections:
            self.entries += sorted(cluster.started.values(), key=lambda entry: entry.end)
        self.priorities: list[float | None] = [None] * len(self.entries)
        self.levels = [_NOT_READY] * len(self.entries)
        if query.sections != {"active"}:
            self._add_waiting(rehearsal.eligibility, "blocked" in query.sections)

    def _add_waiting(self, eligibility: Eligibility, blocked: bool) -> None:
        cluster, jobs = self._cluster, eligibility.jobs
        levels = np.full(len(cluster.queue.entries), _NOT_READY)
        levels[eligibility.ready.rows] = _SHUT_OUT
        levels[jobs.rows] = _OVER_LIMIT
        levels[jobs.rows[within_limits(cluster, jobs, hard=True)]] = _OVER_SOFT
        levels[jobs.rows[within_limits(cluster, jobs, hard=False)]] = _CLEAR
        others = (levels <= _SHUT_OUT) & blocked
        others[[entry.row for entry in cluster.started.values() if entry.row >= 0]] = False
        rows = np.concatenate((jobs.rows, others.nonzero()[0]))
        self.entries += map(cluster.queue.entries.__getitem__, rows.tolist())
        self.priorities += eligibility.ordered_priorities().round(2).tolist()
        self.priorities += [None] * (len(rows) - len(jobs))
        self.levels += levels.take(rows).tolist()

    def _rehearse(self) -> None:
        self._explainer = self._scheduler.explainer(self._cluster.name, self._now)
        self._basis = (self._cluster.placer, self._cluster.table.version)

    def _by_length(self, standing: Standing) -> tuple[bool, bool]:
        """Whether a job's exact length matters to where it fits, and to its limits."""
        limits, grants = standing.profile.limits, standing.access.grants
        return (
            self._nodes_end
            or standing.confined_to is not None
            or any(grant.overlap < FOREVER for grant in grants),
            any(cap.metric in (PS, WC) for cap in (*limits.active, *limits.idle)),
        )

    def _likeness(self, entry: Entry, level: int) -> Hashable:
        """Equal for jobs that wait for the same reason; None for one that may have its own."""
        standing, job, length = entry.standing, entry.job, entry.wclimit
        if entry.activity or job.end_date or job.id in self._cluster.marks:
            return None
        if (traits := self._traits.get(standing)) is None:
            traits = self._traits[standing] = self._by_length(standing)
        if level == _NOT_READY:
            return entry.barrier and (
                entry.shape,
                standing,
                traits[0] * length,
                entry.barrier,
                job.state,
            )
        if entry.barrier or entry in self._singled_out:
            return None
        if level == _SHUT_OUT and self._scheduler.settings.priority.reject_negative:
            return None
        span = length if traits[0] else bisect_left(self._claims, length)
        if level == _CLEAR and not standing.profile.limits.node_caps:
            return entry.shape, standing.kind, standing.lane_number, span
        return entry.shape, standing, length if traits[1] else span, level

    def rows(self, jobs: Iterable[tuple[Entry, float | None, int]]) -> list[JobRow]:
        cluster, verdicts, site = self._cluster, self._verdicts, self._cluster.site
        cluster.refresh()
        if self._basis != (cluster.placer, cluster.table.version):
            self._rehearse()
        more_rules = site.teller.enabled or site.has_share_caps or site.plugins.rules
        rules, rows = Rules(cluster), []
        for entry, priority, level in jobs:
            refused = more_rules and level != _OVER_LIMIT and rules.objection(entry, hard=True)
            likeness = (
                None if refused or site.plugins.node_choices else self._likeness(entry, level)
            )
            if verdict := verdicts.get(likeness):
                rows.append(_row(cluster.name, entry, priority, verdict))
                continue
            if level >= _OVER_SOFT and not refused and self._explainer.changes != cluster.changes:
                self._rehearse()
            if likeness and self._is_ordinary(entry):
                verdict = _verdict(cluster, self._explainer, entry, priority is not None)
                verdicts[likeness] = verdict
                rows.append(_row(cluster.name, entry, priority, verdict))
            else:
                rows.append(job_row(cluster, self._explainer, entry, priority))
        return rows

    def _is_ordinary(self, entry: Entry) -> bool:
        rehearsal = self._explainer.rehearsal
        return not (entry in rehearsal.started or entry in rehearsal.reserved)


def _wanted(cluster: Cluster, query: ShowQueue) -> Callable[[Entry], bool]:
    def wanted(entry: Entry) -> bool:
        if not query.where.items() <= entry.profile.names.items():
            return False
        if not query.partition:
            return True
        if entry.activity:
            nodes = [share.node for share in entry.activity.run.placement[:1]]
            return partition_of(cluster, nodes) == query.partition
        allowed = entry.profile.partitions
        return here and (allowed is None or query.partition in allowed)

    here = query.partition in cluster.table.values("partition")
    return wanted


def queue_pages(scheduler: Scheduler, query: ShowQueue, now: int) -> Iterator[list[JobRow]]:
    """The scheduler may be used between pages. No job is listed twice, and none is lost."""
    for name, cluster in list(scheduler.clusters.items()):
        if scheduler.clusters.get(name) is not cluster:
            continue
        listing, wanted = _Listing(scheduler, cluster, query, now), _wanted(cluster, query)
        waiting = zip(listing.entries, listing.priorities, listing.levels, strict=True)
        while scheduler.clusters.get(name) is cluster and (page := list(islice(waiting, PAGE))):
            jobs = [(e, p, n) for e, p, n in page if e and (e.row >= 0 or _is_active(cluster, e))]
            if query.where or query.partition:
                jobs = [job for job in jobs if wanted(job[0])]
            yield [row for row in listing.rows(jobs) if row.section in query.sections]


def _is_active(cluster: Cluster, entry: Entry) -> bool:
    return cluster.started.get(entry.job.id) is entry
