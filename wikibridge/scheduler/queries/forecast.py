"""When a job will start, if every job runs to its limit and no other arrives."""

import heapq
from collections.abc import Generator, Iterable

import numpy as np
from msgspec import Struct

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import priorities
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.queries.dry_run import catch_up
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.usage import PS, WC, Cap

_PLANNED_JOBS = 24
_JOBS_PER_STEP = 2000
_OPEN_ENDED = ("bank", "FSTARGET", "REJECTNEGPRIOJOBS", "paused", "unreachable", "settling")
"""Rules that lift at no known time."""


class Forecast(Struct, frozen=True):
    start: int | None
    """None if it cannot be known; `basis` then says why."""
    basis: str
    jobs_ahead: int = 0
    nodes: tuple[str, ...] = ()


class _Pool:
    """An amount that jobs take in turn, and give back when they end."""

    def __init__(self, size: float, running: Iterable[tuple[int, float]]) -> None:
        self._size, self._ends = size, sorted(running)
        self._used, self._last = sum(amount for _, amount in self._ends), 0

    def opens(self, amount: float) -> int:
        while self._ends and self._used + amount > self._size:
            self._last, freed = heapq.heappop(self._ends)
            self._used -= freed
        return self._last

    def take(self, amount: float, end: int) -> None:
        heapq.heappush(self._ends, (end, amount))
        self._used += amount


class _Limits:
    """A pool for each limit, filled when a job first meets it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pools: dict[tuple[object, int], _Pool] = {}
        self._running: dict[object, list[JobRecord]] = {}
        for record in cluster.started.values():
            for meter in record.profile.limits.meters:
                self._running.setdefault(meter, []).append(record)
        self._ends = {record: record.end for record in cluster.started.values()}

    def _amount(self, record: JobRecord, cap: Cap, seconds: int) -> float:
        amount = self._cluster.accounting.amounts(record)[cap.metric]
        return amount * seconds / record.wclimit if cap.metric in (PS, WC) else amount

    def claims(self, record: JobRecord) -> list[tuple[_Pool, float]]:
        claims = []
        for cap in record.profile.limits.active:
            if (key := (cap.meter, cap.metric)) not in self._pools:
                ends = ((other, self._ends[other]) for other in self._running.get(cap.meter, ()))
                now = self._cluster.now
                running = [(end, self._amount(other, cap, end - now)) for other, end in ends]
                self._pools[key] = _Pool(cap.hard, running)
            claims.append((self._pools[key], self._amount(record, cap, record.wclimit)))
        return claims


def forecast(
    live: Cluster, record: JobRecord, explainer: Explainer
) -> Generator[None, None, Forecast]:
    """Pauses now and then, so that a long queue holds up nothing else.

    A few jobs ahead are planned on nodes. Many are counted as processors, taken in turn.
    """
    cluster, now, reason = explainer.snapshot, explainer.now, explainer.explain(record)
    if record.run:
        run = record.run.stored
        nodes = tuple(share.node for share in run.placement)
        return Forecast(run.start, reason.text if reason else "it is running", nodes=nodes)
    assert reason
    if _unknowable(cluster, record, reason):
        return Forecast(None, reason.text)
    dry_run = explainer.dry_run
    if record in dry_run.started or record in dry_run.preempting:
        return Forecast(now, reason.text)
    ahead = _jobs_ahead(cluster, record)
    if booking := dry_run.reserved.get(record):
        return Forecast(booking.start, "it has a reservation", len(ahead), _names(cluster, booking))

    on_nodes, shut_out = len(ahead) <= _PLANNED_JOBS, bool(dry_run.eligibility.refusal(record))
    start, cluster = yield from _turn(live, record, ahead, shut_out)
    if cluster.jobs.get(record.job.id) is not record:
        return Forecast(None, "it has ended")
    if record.run:
        return Forecast(record.run.stored.start, "it has just been started")
    booking = earliest(cluster.placer, record, max(start, cluster.now))
    if not booking:
        return Forecast(None, reason.text, len(ahead))
    basis = f"an estimate that counts running jobs, limits and the {len(ahead)} waiting ahead of it"
    return Forecast(booking.start, basis, len(ahead), _names(cluster, booking) if on_nodes else ())


def _turn(
    live: Cluster, record: JobRecord, ahead: list[tuple[JobRecord, int]], shut_out: bool
) -> Generator[None, None, tuple[int, Cluster]]:
    """The time before which the jobs ahead and limits leave no chance, and the snapshot then."""
    cluster = live.snapshot()
    now, limits, on_nodes = cluster.now, _Limits(cluster), len(ahead) <= _PLANNED_JOBS
    ready = max(now, cluster.queue.get(record, queue.READY_AT))
    processors = _processors(cluster, record)
    passes = record.context.queue_class.backfills and cluster.policy.backfills
    in_line = {cap.meter for cap in record.profile.limits.idle if shut_out}
    rivalry: dict[object, float] = {}
    for place, (other, ready_at) in enumerate(ahead, 1):
        if (kind := (other.shape, other.context.kind)) not in rivalry:
            rivalry[kind] = _rivalry(cluster, record, other)
        claims, procs = limits.claims(other), other.shape.procs * rivalry[kind]
        start = max([now, ready_at, *(pool.opens(amount) for pool, amount in claims)])
        crowded = processors.opens(procs)
        if not on_nodes:
            start = max(start, crowded)
        elif booking := earliest(cluster.placer, other, start):
            start = booking.start
            cluster.planner.reserve(booking)
        if (procs and not passes) or not in_line.isdisjoint(other.profile.limits.meters):
            ready = max(ready, start)
        for pool, amount in (*claims, (processors, procs)):
            pool.take(amount, start + other.wclimit)
        if not on_nodes and not place % _JOBS_PER_STEP:
            yield
            # Anything may have changed meanwhile, even the number of nodes.
            cluster = catch_up(live, live.now).snapshot()
    start = max([ready, *(pool.opens(amount) for pool, amount in limits.claims(record))])
    return start if on_nodes else max(start, processors.opens(record.shape.procs)), cluster


def _processors(cluster: Cluster, record: JobRecord) -> _Pool:
    planner, usable = cluster.planner, cluster.placer.suitable(record)
    running = [
        (max(booking.end, cluster.now), booking.pieces[node].get(PROCS, 0))
        for node in usable.nonzero()[0].tolist()
        for booking in planner.occupants[node]
    ]
    return _Pool(int(planner.capacity[PROCS].dot(usable)), running)


def _rivalry(cluster: Cluster, record: JobRecord, other: JobRecord) -> float:
    """The part of the other job that is likely to land on nodes that suit this one."""
    if not cluster.placer.feasible(other):
        return 0
    ours, theirs = cluster.placer.suitable(record), cluster.placer.suitable(other)
    return float((theirs & ours).sum() / max(theirs.sum(), 1))


def _names(cluster: Cluster, booking: Booking) -> tuple[str, ...]:
    return tuple(cluster.table.nodes[node].name for node in booking.pieces)


def _unknowable(cluster: Cluster, record: JobRecord, reason: Refusal) -> bool:
    if reason.never or reason.rule in _OPEN_ENDED or record.barrier:
        return True
    by_plugin = cluster.policy.plugins.check(record.job, cluster.now, cluster.accounting.running)
    return bool(by_plugin) or not cluster.placer.feasible(record)


def _jobs_ahead(cluster: Cluster, record: JobRecord) -> list[tuple[JobRecord, int]]:
    """Those of higher priority that nothing bars, each with the time at which it is ready."""
    horizon = max(cluster.now, cluster.queue.get(record, queue.READY_AT))
    jobs = cluster.ready_jobs(horizon)
    ordered = jobs.subset((-priorities(cluster, jobs)[1]).argsort(kind="stable"))
    ahead = ordered.subset(np.arange((ordered.rows == record.row).argmax()))
    entries = [cluster.queue.records[row] for row in ahead.rows.tolist()]
    times = ahead.column(queue.READY_AT).tolist()
    return [(other, at) for other, at in zip(entries, times, strict=True) if other]
