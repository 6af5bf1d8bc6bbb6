"""A rough start on limits for every job, where the queue is too long to be played.

Jobs take processors and their limits' allowances in order of priority. There is no backfill.
Only the front of the queue is counted so. The rest is extrapolated from its `backlog` of work.
"""

import heapq
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

from wikibridge.model import JobState
from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.rules import least_amounts
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.queries.backlog import Backlog
from wikibridge.scheduler.queries.dry_run import catch_up
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.footprints import kind_of
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import Jobs

_JOBS_PER_STEP, _NEW_SHAPES_PER_STEP, _STEP_COST = 250, 8, 4
_LEAST_SAMPLE = 100
MOST_COUNTED = 10_000
"""Each job that is counted takes memory, for as long as the forecast is kept."""
_SIZES_TRIED = 12
"""After so many trials on the nodes, a job has those of one that differs from it only in size."""
_KINDS_TRIED = 60
"""After so many, a job that is like no other has every node that is up."""


_Returns: TypeAlias = Iterator[tuple[int, float]]
"""Times, and the amount that comes free at each."""


class _Pool:
    """An amount that jobs take in turn, and give back when they end."""

    def __init__(self, size: float, used: float, running: _Returns, nodes: int = 1) -> None:
        """`running` is what the running jobs give back, in order. It is read only as needed."""
        self.size, self.nodes, self.last = size, nodes, 0
        self.asked = self.held = 0.0
        """In processor-seconds: of all its jobs, and held by those that waited only for it."""
        self.kinds = frozenset[int]()
        self._used, self._running, self._returns = used, running, list[tuple[int, float]]()

    def opens(self, amount: float) -> int:
        while self._used + amount > self.size:
            if following := next(self._running, None):
                heapq.heappush(self._returns, following)
            if not self._returns:
                break
            self.last, freed = heapq.heappop(self._returns)
            self._used -= freed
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


def in_steps(live: Cluster, ordered: Jobs) -> Iterator[tuple[int, Iterable[JobRecord]]]:
    """The jobs that compete, a step's worth at a time, each lot with how far it reaches."""
    known, first = set[Hashable](), 0
    while first < len(ordered):
        end, most = first, len(known) + _NEW_SHAPES_PER_STEP
        for record in ordered.between(first, first + _JOBS_PER_STEP).records_or_gaps():
            known.add(record and record.shape)
            end += 1
            if len(known) == most:
                break
        catch_up(live, live.now)
        yield end, [each for each in ordered.between(first, end).records() if competes(live, each)]
        first = end


class Turns:
    """Take `steps()` until `starts` has the job. The cluster may change between them."""

    def __init__(self, live: Cluster, ordered: Jobs) -> None:
        self.starts: dict[str, int] = {}
        self.ahead: dict[str, int] = {}
        """Of the jobs that will run: when, and behind how many others."""
        self.passed = 0
        """How many of `ordered` have been counted."""
        self._live, self._ordered, self._pools = live, ordered, dict[Hashable, _Pool]()
        self._kinds: dict[Hashable, _Chance | None] = {}
        self._families: dict[int, tuple[_Pool, bool]] = {}
        """For jobs that differ only in size: their pool, and whether they hold whole nodes."""
        self._footprints, self._known = live.queue.footprints, frozenset[int]()
        self._whole_nodes = False
        self._dependents: dict[str, list[JobRecord]] = {}
        self._running: dict[_Pool, tuple[Ints, Ints]] = {}
        """The ends and processors of the running jobs in each pool of nodes."""
        self._flows: dict[_Pool, tuple[int, list[float]]] = {}
        """The backlog's waits for each, and how many jobs were counted when it gave them."""
        self._rooms: dict[_Pool, int] = {}
        """When each pool of nodes had room for the last job that it took."""

    def tells_of(self, place: int) -> bool:
        """Whether enough are counted to extrapolate the start of a job in that place."""
        return self.passed >= min(_LEAST_SAMPLE, max(place // 4, 1), len(self._ordered))

    def beyond(self, record: JobRecord, place: int) -> int | None:
        """A start for a job that is not counted."""
        backlog, now = self._backlog, self._live.now
        if not (chance := self._chance(record)):
            return None
        wait = max(self._rooms.get(chance.pool, now), self._flow(chance.pool, place), now) - now
        # Once its turn has come, a wide job waits for many of those ahead to end.
        wait += min(wait, backlog.usual_length * chance.procs / chance.pool.size)
        start = max(chance.start, now + wait)
        for cap in record.profile.limits.active:
            limit = self._pools.get((cap.meter, cap.metric))
            opened = max(limit.last if limit else 0, now)
            start = max(start, opened + backlog.seconds_under(cap, self.passed, place + 1))
        return max(int(start), record.job.start_date)

    def ahead_of(self, place: int) -> int:
        """Of a job that is not counted."""
        return min(len(self.starts), self.passed) + self._backlog.count(self.passed, place)

    def _flow(self, pool: _Pool, place: int) -> float:
        """When the pool has taken all its jobs up to that place."""
        backlog, (passed, waits) = self._backlog, self._flows.get(pool, (-1, [0.0]))
        if passed != self.passed:
            # Jobs that take whole nodes hold more, and those that a limit delays hold less.
            more = pool.held / pool.asked if pool.asked else 1
            found = backlog.waits(pool.kinds, self._known, more, pool.size, self._running[pool])
            self._flows[pool] = self.passed, (waits := [0.0, *found.tolist()])
        lot, part = divmod(min(place, len(self._ordered) - 1), backlog.lot)
        return self._ordered.now + waits[lot] + (waits[lot + 1] - waits[lot]) * part / backlog.lot

    @cached_property
    def _backlog(self) -> Backlog:
        return Backlog(self._live, self._ordered, self._footprints)

    def at_the_back(self, record: JobRecord) -> int | None:
        """The start of a job that is not in the queue, once all others are counted."""
        return self.starts[record.job.id] if self._take_turn(record) else None

    def steps(self) -> Iterator[int]:
        for end, lot in in_steps(self._live, self._ordered.between(0, MOST_COUNTED)):
            due, taken = deque(lot), 0
            while due:
                record, tried = due.popleft(), len(self._kinds)
                if record.row >= 0 and not record.run and self._take_turn(record):
                    due += self._dependents.pop(record.job.id, ())
                taken += 1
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
        chance.pool.asked += record.shape.procs * record.wclimit
        if start == room:
            chance.pool.held += chance.procs * record.wclimit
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
        known = self._families.get(family := kind_of(record))
        if len(self._kinds) < (_SIZES_TRIED if known else _KINDS_TRIED):
            if chance := self._kinds.setdefault(kind, self._try(record)):
                self._whole_nodes = chance.procs > shape.procs or bool(known and known[1])
                self._meet(family, chance.pool)
            return chance
        if not known:
            known = self._meet(family, self._pool(live, live.table.usable))
        pool, whole_nodes = known
        unit = pool.size / pool.nodes if whole_nodes else 1
        return _Chance(live.now, pool, max(-(-shape.procs // unit), shape.totals.nodes) * unit)

    def _meet(self, family: int, pool: _Pool) -> tuple[_Pool, bool]:
        if family not in self._families:
            pool.kinds, self._known = pool.kinds | {family}, self._known | {family}
        self._families[family] = pool, self._whole_nodes
        return self._families[family]

    def _try(self, record: JobRecord) -> _Chance | None:
        cluster = catch_up(self._live, self._live.now)
        if cluster.planner.job_reservations:
            cluster = cluster.snapshot()
        if not (booking := earliest(cluster.placer, record, cluster.now)):
            return None
        # A job that needs whole nodes holds more than it asks for.
        held = sum(amounts.get(PROCS, 0) for amounts in booking.pieces.values())
        return _Chance(booking.start, self._pool(cluster, cluster.placer.suitable(record)), held)

    def _pool(self, cluster: Cluster, nodes: Mask) -> _Pool:
        planner = cluster.planner
        if (key := nodes.tobytes()) not in self._pools:
            ends, procs = planner.procs_held(nodes)
            order, size = ends.argsort(), max(int(planner.capacity[PROCS].dot(nodes)), 1)
            # They stay in arrays, which are small.
            ends, procs = ends.take(order).clip(cluster.now), procs.take(order)
            running = zip(ends.data, procs.data, strict=True)
            self._pools[key] = _Pool(size, int(procs.sum()), running, max(int(nodes.sum()), 1))
            self._running[self._pools[key]] = ends, procs
        return self._pools[key]

    def _allowances(self, record: JobRecord) -> Iterator[tuple[_Pool, float]]:
        accounting = self._live.accounting
        amounts = accounting.amounts(record)
        for cap in record.profile.limits.active:
            if (key := (cap.meter, cap.metric)) not in self._pools:
                # Jobs may have ended, or started, by the time that the decline is first read.
                now, used = self._live.now, accounting.used(cap)
                steps = pairwise(chain([(now, used)], cap.meter.decline(cap.metric, now)))
                running = ((end, max(before - after, 0)) for (_, before), (end, after) in steps)
                self._pools[key] = _Pool(cap.hard, used, running)
            yield self._pools[key], amounts[cap.metric]
