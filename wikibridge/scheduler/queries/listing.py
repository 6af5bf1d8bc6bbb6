"""The queue as `showq` lists it."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, islice
from typing import TypeAlias

import numpy as np

from wikibridge.control.requests import Section, ShowQueue
from wikibridge.control.views import JobRow, Usage
from wikibridge.model import Job, JobState, Request
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import Eligibility, within_limits
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.lifecycle.funding import Funding
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.queries.dry_run import DryRuns, catch_up
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.queries.queue_order import only_orders
from wikibridge.scheduler.queries.request_view import request_view
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.credentials import JobContext
from wikibridge.scheduler.state.jobs import JobRecord, RunState
from wikibridge.scheduler.state.nodes import DEFAULT_PARTITION
from wikibridge.scheduler.state.usage import PS, WC

PAGE = 1000
"""The rows that are worked out and sent before other tasks get a turn."""
_EXPLAINED_PER_PAGE = 20
"""A page ends sooner if this many of its jobs wait in new ways, since each needs the planner."""
_NO_REASON = Refusal("", "")
_NOT_READY, _SHUT_OUT, _OVER_LIMIT, _OVER_SOFT, _CLEAR = range(5)
"""How far a job gets: past barriers, idle limits, hard limits and soft limits."""

_Verdict: TypeAlias = tuple[str, Section, Refusal]


def usage(dry_runs: DryRuns) -> Usage:
    total = Usage()
    for cluster in dry_runs.clusters.values():
        planner = cluster.planner
        booked = planner.capacity[PROCS] - planner.free[PROCS] - planner.outside[PROCS]
        counted = cluster.table.usable | (booked > 0)
        total.procs += int(planner.capacity[PROCS].dot(counted))
        total.active_procs += int(booked.sum())
        total.nodes += int(counted.sum())
        total.active_nodes += int(np.count_nonzero(booked))
        gpus = cluster.table.gpus()
        total.gpus += int(gpus.dot(counted))
        total.active_gpus += int((gpus - cluster.table.gpus(planner.free)).dot(counted))
        if cluster.problem:
            total.warnings.append(f"resource manager {cluster.name}: {cluster.problem}")
        if not cluster.reported:
            total.warnings.append(
                f"resource manager {cluster.name} has not reported yet, so its nodes, its waiting"
                " jobs and some reservations are not shown"
            )
        if words := only_orders(cluster):
            total.warnings.append(words)
    if dry_runs.site.paused:
        total.warnings.append("scheduling is paused: `schedctl -r` resumes it")
    if dry_runs.site.settings.server.mode == "TEST":
        total.warnings.append("SERVERMODE is TEST: no job is started")
    return total


def partition_of(cluster: Cluster, nodes: Sequence[str]) -> str:
    """That of the first node."""
    index = cluster.table.index.get(nodes[0]) if nodes else None
    return "" if index is None else cluster.table.nodes[index].partition or DEFAULT_PARTITION


def state_of(cluster: Cluster, record: JobRecord) -> str:
    """As Maui's showq names it."""
    if run := record.run:
        if run.stored.suspended_since:
            return "Suspended"
        return "Running" if run.stored.confirmed or run.accepted else "Starting"
    if overrides := cluster.overrides.get(record.job.id):
        for hold in ("batch", "system", "user"):
            if hold in overrides.holds:
                return f"{hold.capitalize()}Hold"
        if overrides.deferred_until > cluster.now:
            return "Deferred"
    return "Hold" if record.job.state is JobState.HOLD else "Idle"


def gpus_of(record: JobRecord) -> int:
    """Those that it holds, or else asks for."""
    if record.run:
        return record.job.gpus(record.run.stored.placement)
    return _gpus_asked(record.job.requests)


@lru_cache(1024)
def _gpus_asked(requests: tuple[Request, ...]) -> int:
    return Job("", requests=requests).gpus()


def _row(manager: str, record: JobRecord, priority: float | None, verdict: _Verdict) -> JobRow:
    job, names, (state, section, reason) = record.job, record.context.profile.names, verdict
    return JobRow(
        job.id,
        state,
        job.user,
        record.wclimit,
        section,
        manager,
        job.name,
        job.group,
        names.get("account", ""),
        job.job_class,
        names["qos"],
        record.shape.procs,
        job.queue_time,
        priority,
        False,
        reason.rule,
        reason.text,
        reason.never,
        gpus=gpus_of(record),
    )


def _verdict(cluster: Cluster, explainer: Explainer, record: JobRecord, eligible: bool) -> _Verdict:
    state, reason = state_of(cluster, record), explainer.explain(record) or _NO_REASON
    if record.run:
        settled = state == "Running" and record.run.state is not RunState.MISSING
        return state, "active", _NO_REASON if settled else reason
    blocked = (
        not eligible
        or reason.never
        or record.barrier
        or explainer.dry_run.rules.objection(record, hard=True)
        or not (cluster.capabilities.elastic or explainer.snapshot.placer.feasible(record))
    )
    return state, "blocked" if blocked else "idle", reason


def job_row(
    cluster: Cluster, explainer: Explainer, record: JobRecord, priority: float | None
) -> JobRow:
    """`priority` is None for a job that is not eligible."""
    verdict = _verdict(cluster, explainer, record, priority is not None)
    row = _row(cluster.name, record, priority, verdict)
    if run := record.run:
        row.procs, row.backfilled, row.priority = run.procs, run.stored.backfilled, None
        row.start_time, row.end_time = run.stored.start, record.end
        row.nodes = tuple({share.node: None for share in run.stored.placement})
        row.partition = partition_of(cluster, row.nodes)
        row.cpu_seconds = record.job.cpu_seconds
    elif booking := explainer.dry_run.reserved.get(record):
        row.reserved_start = booking.start
    return row


class _Listing:
    """One manager's jobs, in the order of one moment.

    Cycles go on between pages, and each spoils the dry run that explains the jobs. So jobs that
    wait alike share one explanation, and a new dry run is made only when a job needs the planner.
    """

    def __init__(self, dry_runs: DryRuns, cluster: Cluster, query: ShowQueue, now: int) -> None:
        self._dry_runs, self._cluster, self._now = dry_runs, cluster, now
        self._verdicts: dict[Hashable, _Verdict] = {}
        self._traits: dict[JobContext, tuple[int, bool]] = {}
        self._run_dry()
        dry_run, windows = self._explainer.dry_run, cluster.planner.windows
        self._singled_out = {*dry_run.started, *dry_run.reserved, *dry_run.preemptions.in_vain}
        self._longest_gap = cache(partial(windows.longest_gap, cluster.now))
        starts = [each.start for each in self._explainer.snapshot.planner.job_reservations]
        starts += windows.starts
        self._claims = sorted(start - cluster.now for start in starts)
        """In how many seconds each reservation begins."""
        self._nodes_end = any(window.name not in cluster.calendar.terms for window in windows.all)
        self.records: list[JobRecord | None] = []
        """Some are gaps."""
        if "active" in query.sections:
            self.records += sorted(cluster.started.values(), key=lambda record: record.end)
        self.priorities: list[float | None] = [None] * len(self.records)
        self.levels = [_NOT_READY] * len(self.records)
        if query.sections != {"active"}:
            self._add_waiting(dry_run.eligibility, "blocked" in query.sections)

    def _add_waiting(self, eligibility: Eligibility, blocked: bool) -> None:
        cluster, jobs = self._cluster, eligibility.jobs
        levels = np.full(len(cluster.queue.records), _NOT_READY)
        levels[eligibility.ready.rows] = _SHUT_OUT
        levels[jobs.rows] = _OVER_LIMIT
        levels[jobs.rows[within_limits(cluster, jobs, hard=True)]] = _OVER_SOFT
        levels[jobs.rows[within_limits(cluster, jobs, hard=False)]] = _CLEAR
        others = (levels <= _SHUT_OUT) & blocked
        others[[record.row for record in cluster.started.values() if record.row >= 0]] = False
        rows = np.concatenate((jobs.rows, others.nonzero()[0]))
        self.records += map(cluster.queue.records.__getitem__, rows.tolist())
        self.priorities += eligibility.ordered_priorities().round(2).tolist()
        self.priorities += [None] * (len(rows) - len(jobs))
        self.levels += levels.take(rows).tolist()

    def _run_dry(self) -> None:
        self._explainer = self._dry_runs.of(self._cluster, self._now)
        self._basis = self._vocabulary()

    def _vocabulary(self) -> object:
        """While this stays the same, an old snapshot can still make sense of every job."""
        cluster = self._cluster
        return cluster.placer, cluster.table.version, len(cluster.table.resources)

    def _by_length(self, context: JobContext) -> tuple[int, bool]:
        """Above what length the exact one decides where a job fits, and whether limits count it."""
        limits, access = context.profile.limits, context.access
        always = self._nodes_end or context.confined_to is not None or access.timed
        return (
            0 if always else self._longest_gap(access),
            any(cap.metric in (PS, WC) for cap in (*limits.active, *limits.idle)),
        )

    def _likeness(self, record: JobRecord, level: int) -> Hashable:
        """Equal for jobs that wait for the same reason; None for one that may have its own."""
        context, job, length = record.context, record.job, record.wclimit
        if record.run or job.end_date or job.id in self._cluster.overrides:
            return None
        if (traits := self._traits.get(context)) is None:
            traits = self._traits[context] = self._by_length(context)
        exact = length > traits[0]
        if level == _NOT_READY:
            return record.barrier and (
                record.shape,
                context,
                exact * length,
                record.barrier,
                job.state,
            )
        if record.barrier or job.switch_wait or record in self._singled_out:
            return None
        if level == _SHUT_OUT and self._cluster.policy.rejects_negative:
            return None
        span = -length if exact else bisect_left(self._claims, length)
        young = record.arrived > self._now - self._cluster.placer.stranding_wait
        if record.duration < length or job.quotas:
            return record.shape, context, length, record.duration, job.quotas, level, young
        limits = context.profile.limits
        if level == _CLEAR and not (limits.node_caps or (limits.gres_caps and record.shape.gres)):
            return record.shape, context.kind, context.class_number, span, young
        return record.shape, context, -length if traits[1] else span, level, young

    def rows(
        self, jobs: Iterator[tuple[JobRecord, float | None, int]]
    ) -> Iterator[tuple[JobRecord, JobRow]]:
        """One page, for which it takes as many of the jobs as it needs."""
        explained = 0
        cluster, verdicts = catch_up(self._cluster, self._now), self._verdicts
        if self._basis != self._vocabulary():
            self._run_dry()
        policy = cluster.policy
        more_rules = policy.teller.enabled or policy.has_share_caps or policy.plugins.rules
        each_its_own = policy.plugins.choose_nodes or cluster.capabilities.starts_jobs
        rules = Rules(cluster, policy, Funding(cluster))
        for record, priority, level in jobs:
            refused = more_rules and level != _OVER_LIMIT and rules.objection(record, hard=True)
            if level >= _OVER_SOFT and not refused:
                refused = self._explainer.dry_run.overtaking.objection(record)
            likeness = None if refused or each_its_own else self._likeness(record, level)
            if verdict := verdicts.get(likeness):
                yield record, _row(cluster.name, record, priority, verdict)
                continue
            if (
                level >= _OVER_SOFT
                and not refused
                and self._explainer.snapshot.changes != cluster.changes
            ):
                self._run_dry()
            if likeness and self._is_ordinary(record):
                verdict = _verdict(cluster, self._explainer, record, priority is not None)
                verdicts[likeness] = verdict
                yield record, _row(cluster.name, record, priority, verdict)
            else:
                yield record, job_row(cluster, self._explainer, record, priority)
            explained += level >= _OVER_SOFT and not refused
            if explained == _EXPLAINED_PER_PAGE:
                return

    def _is_ordinary(self, record: JobRecord) -> bool:
        dry_run = self._explainer.dry_run
        special = dry_run.started, dry_run.reserved, dry_run.preemptions.in_vain
        return not any(record in each for each in special)


def _wanted(cluster: Cluster, query: ShowQueue) -> Callable[[JobRecord], bool]:
    def wanted(record: JobRecord) -> bool:
        if not query.where.items() <= record.profile.names.items():
            return False
        if not query.partition:
            return True
        if record.run:
            nodes = [share.node for share in record.run.stored.placement[:1]]
            return partition_of(cluster, nodes) == query.partition
        allowed = record.profile.partitions
        return here and (allowed is None or query.partition in allowed)

    here = query.partition in cluster.table.values("partition")
    return wanted


def queue_pages(dry_runs: DryRuns, query: ShowQueue, now: int) -> Iterator[list[JobRow]]:
    """The scheduler may be used between pages. No job is listed twice, and none is lost."""
    for name, cluster in list(dry_runs.clusters.items()):
        if dry_runs.clusters.get(name) is not cluster:
            continue
        listing, wanted = _Listing(dry_runs, cluster, query, now), _wanted(cluster, query)
        waiting = zip(listing.records, listing.priorities, listing.levels, strict=True)
        while dry_runs.clusters.get(name) is cluster and (first := next(waiting, None)):
            page = chain([first], islice(waiting, PAGE - 1))
            jobs = ((e, p, n) for e, p, n in page if e and (e.row >= 0 or _is_active(cluster, e)))
            if query.where or query.partition:
                jobs = (job for job in jobs if wanted(job[0]))
            rows = []
            for record, row in listing.rows(jobs):
                if query.requests:
                    row.first_request = request_view(record.job.requests[0])
                if row.section in query.sections:
                    rows.append(row)
            yield rows


def _is_active(cluster: Cluster, record: JobRecord) -> bool:
    return cluster.started.get(record.job.id) is record
