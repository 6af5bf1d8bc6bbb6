"""When a job will start, if every job runs to its limit and no other arrives."""

import heapq
from collections.abc import Generator, Iterable

import numpy as np
from msgspec import Struct

from wikibridge.scheduler import queue
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.demand import PROCS
from wikibridge.scheduler.eligibility import priorities
from wikibridge.scheduler.entries import Entry
from wikibridge.scheduler.explanation import Explainer
from wikibridge.scheduler.limits import PS, WC, Cap
from wikibridge.scheduler.shortage import suitable
from wikibridge.scheduler.verdicts import Refusal

_PLANNED_JOBS = 24
_JOBS_PER_STEP = 2000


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
        self._running: dict[object, list[Entry]] = {}
        for entry in cluster.started.values():
            for meter in entry.profile.limits.meters:
                self._running.setdefault(meter, []).append(entry)
        self._ends = {entry: entry.end for entry in cluster.started.values()}

    def _amount(self, entry: Entry, cap: Cap, seconds: int) -> float:
        amount = self._cluster.amounts(entry)[cap.metric]
        return amount * seconds / entry.wclimit if cap.metric in (PS, WC) else amount

    def claims(self, entry: Entry) -> list[tuple[_Pool, float]]:
        claims = []
        for cap in entry.profile.limits.active:
            if (key := (cap.meter, cap.metric)) not in self._pools:
                running = [
                    (
                        self._ends[other],
                        self._amount(other, cap, self._ends[other] - self._cluster.now),
                    )
                    for other in self._running.get(cap.meter, ())
                ]
                self._pools[key] = _Pool(cap.hard, running)
            claims.append((self._pools[key], self._amount(entry, cap, entry.wclimit)))
        return claims


def forecast(
    cluster: Cluster, entry: Entry, explainer: Explainer
) -> Generator[None, None, Forecast]:
    """Pauses now and then, so that a long queue holds up nothing else.

    A few jobs ahead are planned on nodes. Many are counted as processors, taken in turn.
    """
    now, reason = cluster.now, explainer.explain(entry)
    if entry.activity:
        nodes = tuple(share.node for share in entry.activity.run.placement)
        return Forecast(
            entry.activity.run.start, reason.text if reason else "it is running", nodes=nodes
        )
    assert reason
    if _unknowable(cluster, entry, reason):
        return Forecast(None, reason.text)
    rehearsal = explainer.rehearsal
    if entry in rehearsal.started or entry in rehearsal.preempting:
        return Forecast(now, reason.text)
    ahead = _jobs_ahead(cluster, entry)
    if booking := rehearsal.reserved.get(entry):
        nodes = tuple(cluster.table.nodes[node].name for node in booking.pieces)
        return Forecast(booking.start, "it has a reservation", len(ahead), nodes)

    cluster.advance(now)
    limits, usable, count = _Limits(cluster), suitable(cluster, entry), len(ahead)
    ready = max(now, cluster.queue.get(entry, queue.READY_AT))
    running = [
        (max(b.end, now), b.pieces[node].get(PROCS, 0))
        for node in usable.nonzero()[0].tolist()
        for b in cluster.planner.occupants[node]
    ]
    processors = _Pool(int(cluster.planner.capacity[PROCS].dot(usable)), running)
    passes = entry.standing.lane.backfills and cluster.site.settings.queue.backfill != "NONE"
    shut_out = rehearsal.eligibility.refusal(entry)
    in_line = {cap.meter for cap in entry.profile.limits.idle if shut_out}
    rivals: dict[object, float] = {}
    for place, (other, ready_at) in enumerate(ahead):
        if (kind := (other.shape, other.standing.kind)) not in rivals:
            theirs = suitable(cluster, other)
            rivals[kind] = (
                cluster.placer.feasible(other) * (theirs & usable).sum() / max(theirs.sum(), 1)
            )
        claims, procs = limits.claims(other), other.shape.procs * float(rivals[kind])
        start = max([now, ready_at, *(pool.opens(amount) for pool, amount in claims)])
        crowded = processors.opens(procs)
        if count > _PLANNED_JOBS:
            start = max(start, crowded)
        elif found := cluster.placer.earliest(other, start):
            start = found[0]
            cluster.planner.hold(cluster.placer.booking(other, *found))
        if (procs and not passes) or not in_line.isdisjoint(other.profile.limits.meters):
            ready = max(ready, start)
        for pool, amount in (*claims, (processors, procs)):
            pool.take(amount, start + other.wclimit)
        if place % _JOBS_PER_STEP == _JOBS_PER_STEP - 1:
            yield
            if cluster.entries.get(entry.job.id) is not entry:
                return Forecast(None, "it has ended")
    start = max([ready, *(pool.opens(amount) for pool, amount in limits.claims(entry))])
    if count > _PLANNED_JOBS:
        start = max(start, processors.opens(entry.shape.procs))
        cluster.advance(cluster.now)
        cluster.refresh()
    found = cluster.placer.earliest(entry, max(start, cluster.now))
    cluster.advance(cluster.now)
    if not found:
        return Forecast(None, reason.text, count)
    nodes = tuple(dict.fromkeys(cluster.table.nodes[node].name for _, node, _ in found[1]))
    basis = f"an estimate that counts running jobs, limits and the {count} waiting ahead of it"
    return Forecast(found[0], basis, count, nodes if count <= _PLANNED_JOBS else ())


def _unknowable(cluster: Cluster, entry: Entry, reason: Refusal) -> bool:
    if reason.never or entry.barrier or not cluster.placer.feasible(entry):
        return True
    by_plugin = cluster.site.plugins.check(entry.job, cluster.now)
    return bool(by_plugin) or reason.rule in (
        "bank",
        "FSTARGET",
        "REJECTNEGPRIOJOBS",
        "paused",
        "unreachable",
    )


def _jobs_ahead(cluster: Cluster, entry: Entry) -> list[tuple[Entry, int]]:
    """Those of higher priority that nothing bars, each with the time at which it is ready."""
    horizon = max(cluster.now, cluster.queue.get(entry, queue.READY_AT))
    jobs = cluster.columns(cluster.queue.ready(horizon))
    ordered = jobs.subset((-priorities(cluster, jobs)[1]).argsort(kind="stable"))
    ahead = ordered.subset(np.arange((ordered.rows == entry.row).argmax()))
    entries = [cluster.queue.entries[row] for row in ahead.rows.tolist()]
    return [
        (e, at) for e, at in zip(entries, ahead.column(queue.READY_AT).tolist(), strict=True) if e
    ]
