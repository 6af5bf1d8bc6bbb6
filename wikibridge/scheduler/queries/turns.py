"""A rough start on limits for every job, where the queue is too long to be played.

Jobs take processors and their limits' allowances in order of priority. There is no backfill.
Only the front of the queue is counted so. The rest is extrapolated from its `backlog` of work.
"""

import heapq
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from wikibridge.model import JobState
from wikibridge.scheduler.arrays import Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.rules import least_amounts
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.queries.backlog import Backlog
from wikibridge.scheduler.queries.dry_run import catch_up
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.usage import JOB, PROC, PS, WC, Cap

_JOBS_PER_STEP, _NEW_SHAPES_PER_STEP, _STEP_COST = 250, 8, 4
_RUNNING_PER_STEP = 2500
_LEAST_SAMPLE = 1000
MOST_COUNTED = 10_000
"""Each job that is counted takes memory, for as long as the forecast is kept."""
_SIZES_TRIED = 12
"""After so many trials on the nodes, a job has those of one that differs from it only in size."""
_KINDS_TRIED = 60
"""After so many, a job that is like no other has every node that is up."""


class _Pool:
    """An amount that jobs take in turn, and give back when they end."""

    def __init__(self, size: float, ends: ArrayLike, amounts: ArrayLike, nodes: int = 1) -> None:
        """`ends` and `amounts` are those of the running jobs."""
        self.size, self.nodes, self.last = size, nodes, 0
        self.work = 0.0
        """The amounts, times their seconds, of the jobs that waited for nothing but this."""
        order, held = np.argsort(ends), np.asarray(amounts, float)
        # They stay in arrays, which are small, and join the heap one ahead of need.
        self._running = zip(map(int, np.take(ends, order)), map(float, held[order]), strict=True)
        self._returns, self._used = list(islice(self._running, 1)), float(held.sum())

    def opens(self, amount: float) -> int:
        while self._returns and self._used + amount > self.size:
            self.last, freed = heapq.heappop(self._returns)
            self._used -= freed
            if following := next(self._running, None):
                heapq.heappush(self._returns, following)
        return self.last

    def take(self, amount: float, end: int, later: int = 0) -> None:
        """What is taken only from a `later` time is left to the jobs behind until then."""
        heapq.heappush(self._returns, (end, amount))
        if later:
            heapq.heappush(self._returns, (later, -amount))
        else:
            self._used += amount


class _Chance(NamedTuple):
    start: int
    """If no job were ahead."""
    pool: _Pool
    procs: float


def competes(cluster: Cluster, record: JobRecord) -> bool:
    """Whether the job waits, and will be given nodes without anyone's doing anything."""
    job, barrier = record.job, record.barrier
    if record.run or record.row < 0 or job.state is not JobState.IDLE:
        return False
    if barrier and (barrier.never or barrier.rule != "dependency"):
        return False
    if job.end_date and cluster.now + record.wclimit > job.end_date:
        return False
    if caps := record.context.profile.limits.active:
        amounts = least_amounts(cluster, record)
        if any(amounts[cap.metric] > cap.hard for cap in caps):
            return False
    for name, amount in job.quotas:
        if (quota := cluster.planner.quotas.listed.get(name)) and amount > quota.size:
            return False
    return cluster.placer.feasible(record)


def in_steps(
    live: Cluster, ordered: Sequence[JobRecord]
) -> Iterator[tuple[int, Iterable[JobRecord]]]:
    """The jobs that compete, a step's worth at a time, each lot with how far it reaches."""
    known, first = set[Hashable](), 0
    while first < len(ordered):
        end, most = first, len(known) + _NEW_SHAPES_PER_STEP
        for record in ordered[first : first + _JOBS_PER_STEP]:
            known.add(record.shape)
            end += 1
            if len(known) == most:
                break
        catch_up(live, live.now)
        yield end, [record for record in ordered[first:end] if competes(live, record)]
        first = end


class Turns:
    """Take `steps()` until `starts` has the job. The cluster may change between them."""

    def __init__(self, live: Cluster, ordered: Sequence[JobRecord]) -> None:
        self.starts: dict[str, int] = {}
        self.ahead: dict[str, int] = {}
        """Of the jobs that will run: when, and behind how many others."""
        self.passed = 0
        """How many of `ordered` have been counted."""
        self._live, self._ordered, self._pools = live, ordered, dict[Hashable, _Pool]()
        self._kinds: dict[Hashable, _Chance | None] = {}
        self._families: dict[Hashable, tuple[_Pool, bool]] = {}
        """For jobs that differ only in size: their pool, and whether they hold whole nodes."""
        self._whole_nodes = False
        self._running: dict[object, list[JobRecord]] = {}
        self._gathered = 0
        """How many of those have been put into the pools of their limits."""
        self._dependents: dict[str, list[JobRecord]] = {}
        self._rooms: dict[_Pool, int] = {}
        """When each pool of nodes had room for the last job that it took."""

    def tells_of(self, place: int) -> bool:
        """Whether enough are counted to extrapolate the start of a job in that place."""
        return self.passed >= min(_LEAST_SAMPLE, max(place // 4, 1), len(self._ordered))

    def beyond(self, record: JobRecord, place: int) -> int:
        """A start for a job that is not counted.

        Its nodes get the same share of the work between as they got of the work that is counted.
        """
        backlog, now = self._backlog, self._live.now
        family = self._families.get((record.shape.kind, record.context.kind))
        pools = [family[0]] if family and family[0] in self._rooms else list(self._rooms)
        start: float = max((self._rooms[pool] for pool in pools), default=now)
        if counted := backlog.work(0, self.passed):
            pace = max((pool.work / pool.size for pool in pools), default=0) / counted
            start += pace * backlog.work(self.passed, place)
        for cap in record.profile.limits.active:
            pool = self._pools.get((cap.meter, cap.metric))
            opened = max(pool.last if pool else 0, now)
            start = max(start, opened + backlog.seconds_under(cap, self.passed, place + 1))
        return int(start)

    @cached_property
    def _backlog(self) -> Backlog:
        return Backlog(self._live, self._ordered)

    def at_the_back(self, record: JobRecord) -> int | None:
        """The start of a job that is not in the queue, once all others are counted."""
        return self.starts[record.job.id] if self._take_turn(record) else None

    def steps(self) -> Iterator[int]:
        live = self._live
        for number, record in enumerate(list(live.started.values()), 1):
            for meter in record.profile.limits.meters:
                self._running.setdefault(meter, []).append(record)
            if not number % _RUNNING_PER_STEP:
                yield _STEP_COST
        for end, lot in in_steps(live, self._ordered[:MOST_COUNTED]):
            due, taken = deque(lot), 0
            while due:
                record, tried, gathered = due.popleft(), len(self._kinds), self._gathered
                if record.row >= 0 and not record.run and self._take_turn(record):
                    due += self._dependents.pop(record.job.id, ())
                taken += 1 + (self._gathered - gathered) * _JOBS_PER_STEP // _RUNNING_PER_STEP
                if tried < len(self._kinds) or taken > _JOBS_PER_STEP:
                    taken = 0
                    yield _STEP_COST
            self.passed = end
            yield _STEP_COST

    def _take_turn(self, record: JobRecord) -> bool:
        queued = record.row >= 0 and not record.barrier
        ready = self._live.queue.get(record, queue.READY_AT) if queued else self._after(record)
        if ready is None or not (chance := self._chance(record)):
            return False
        allowances = list(self._allowances(record)) if record.profile.limits.active else []
        for pool, amount in allowances:
            ready = max(ready, pool.opens(amount))
        room = max(chance.start, chance.pool.opens(chance.procs))
        start = max(room, ready)
        chance.pool.take(chance.procs, start + record.wclimit, start if start > room else 0)
        for pool, amount in allowances:
            pool.take(amount, start + record.wclimit)
        self.starts[record.job.id], self.ahead[record.job.id] = start, len(self.ahead)
        self._rooms[chance.pool] = room
        if start == room:
            chance.pool.work += chance.procs * record.wclimit
        return True

    def _after(self, record: JobRecord) -> int | None:
        """When its dependencies are met. Or None, and it is tried again if one of them is run."""
        ready = record.job.start_date
        for dependency in record.job.depends:
            if not (other := self._live.jobs.get(dependency.job)):
                continue
            if dependency.kind == "afternotok":
                return None
            if other.run:
                start, end = other.run.stored.start, other.end
            elif turn := self.starts.get(dependency.job):
                start, end = turn, turn + other.wclimit
            else:
                self._dependents.setdefault(dependency.job, []).append(record)
                return None
            ready = max(ready, start if dependency.kind == "after" else end)
        return ready

    def _chance(self, record: JobRecord) -> _Chance | None:
        live, shape = self._live, record.shape
        length = record.wclimit if live.planner.windows.all else 0
        if (kind := (shape, record.context.kind, length)) in self._kinds:
            return self._kinds[kind]
        known = self._families.get(family := (shape.kind, record.context.kind))
        if len(self._kinds) < (_SIZES_TRIED if known else _KINDS_TRIED):
            if chance := self._kinds.setdefault(kind, self._try(record)):
                self._whole_nodes = chance.procs > shape.procs or bool(known and known[1])
                self._families[family] = chance.pool, self._whole_nodes
            return chance
        if not known:
            known = self._families[family] = self._pool(live, live.table.usable), self._whole_nodes
        pool, whole_nodes = known
        unit = pool.size / pool.nodes if whole_nodes else 1
        return _Chance(live.now, pool, max(-(-shape.procs // unit), shape.totals.nodes) * unit)

    def _try(self, record: JobRecord) -> _Chance | None:
        cluster = catch_up(self._live, self._live.now).snapshot()
        if not (booking := earliest(cluster.placer, record, cluster.now)):
            return None
        # A job that needs whole nodes holds more than it asks for.
        held = sum(amounts.get(PROCS, 0) for amounts in booking.pieces.values())
        return _Chance(booking.start, self._pool(cluster, cluster.placer.suitable(record)), held)

    def _pool(self, cluster: Cluster, nodes: Mask) -> _Pool:
        planner = cluster.planner
        if (key := nodes.tobytes()) not in self._pools:
            ends, procs = planner.procs_held(nodes)
            size = max(int(planner.capacity[PROCS].dot(nodes)), 1)
            self._pools[key] = _Pool(size, ends.clip(cluster.now), procs, max(int(nodes.sum()), 1))
        return self._pools[key]

    def _allowances(self, record: JobRecord) -> Iterator[tuple[_Pool, float]]:
        for cap in record.profile.limits.active:
            if (key := (cap.meter, cap.metric)) not in self._pools:
                others = [other for other in self._running.get(cap.meter, ()) if other.run]
                ends = [other.end for other in others]
                held = self._amounts(others, cap, (end - self._live.now for end in ends))
                self._pools[key] = _Pool(cap.hard, ends, held)
                self._gathered += len(others)
            yield self._pools[key], self._amounts([record], cap, [record.wclimit])[0]

    def _amounts(self, jobs: list[JobRecord], cap: Cap, seconds: Iterable[int]) -> list[float]:
        """What each job holds of the limit, if it has those seconds left to run."""
        if cap.metric == JOB:
            return [1] * len(jobs)
        if cap.metric == PROC:
            return [job.shape.totals.procs for job in jobs]
        amounts = [self._live.accounting.amounts(job)[cap.metric] for job in jobs]
        if cap.metric not in (PS, WC):
            return amounts
        left = zip(amounts, seconds, jobs, strict=True)
        return [amount * part / job.wclimit for amount, part, job in left]
