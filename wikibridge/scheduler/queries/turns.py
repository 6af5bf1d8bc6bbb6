"""A rough start on limits for every job, where the queue is too long to be played.

Jobs take processors and their limits' allowances in order of priority. There is no backfill.
"""

import heapq
from collections.abc import Hashable, Iterable, Iterator

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.queries.dry_run import catch_up
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.usage import PS, WC, Cap

_JOBS_PER_STEP = 500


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


class Turns:
    def __init__(self, live: Cluster, ordered: Iterable[JobRecord]) -> None:
        self.starts: dict[str, int | None] = {}
        """Of the jobs that `steps` has reached; None for one that no nodes will ever take."""
        self.places: dict[str, int] = {}
        self._live, self._pools = live, dict[Hashable, _Pool]()
        self._kinds: dict[Hashable, tuple[int, _Pool, int] | None] = {}
        self._running: dict[object, list[JobRecord]] = {}
        self.steps = self._take_turns(ordered)

    def _take_turns(self, ordered: Iterable[JobRecord]) -> Iterator[None]:
        live = self._live
        for record in live.started.values():
            for meter in record.profile.limits.meters:
                self._running.setdefault(meter, []).append(record)
        for place, record in enumerate(ordered):
            if not place % _JOBS_PER_STEP:
                yield
            length = record.wclimit if live.planner.windows.all else 0
            if (kind := (record.shape, record.context.kind, length)) not in self._kinds:
                yield
                self._kinds[kind] = self._first_chance(record)
            if not (chance := self._kinds[kind]) or record.row < 0 or record.run:
                self.starts[record.job.id] = None
                continue
            claims = [(chance[1], chance[2]), *self._allowances(record)]
            ready = 0 if record.barrier else live.queue.get(record, queue.READY_AT)
            start = max(chance[0], ready, *[pool.opens(amount) for pool, amount in claims])
            for pool, amount in claims:
                pool.take(amount, start + record.wclimit)
            self.starts[record.job.id], self.places[record.job.id] = start, place

    def _first_chance(self, record: JobRecord) -> tuple[int, _Pool, int] | None:
        """When such a job would start if none were ahead, its pool, and how much it takes."""
        # Anything may have changed since the last step, even the number of nodes.
        cluster = catch_up(self._live, self._live.now).snapshot()
        if not (booking := earliest(cluster.placer, record, cluster.now)):
            return None
        planner, usable = cluster.planner, cluster.placer.suitable(record)
        if (key := usable.tobytes()) not in self._pools:
            running = [
                (max(each.end, cluster.now), each.pieces[node].get(PROCS, 0))
                for node in usable.nonzero()[0].tolist()
                for each in planner.occupants[node]
            ]
            self._pools[key] = _Pool(int(planner.capacity[PROCS].dot(usable)), running)
        # A job that needs whole nodes holds more than it asks for.
        held = sum(amounts.get(PROCS, 0) for amounts in booking.pieces.values())
        return booking.start, self._pools[key], held

    def _allowances(self, record: JobRecord) -> Iterator[tuple[_Pool, float]]:
        for cap in record.profile.limits.active:
            if (key := (cap.meter, cap.metric)) not in self._pools:
                others = [other for other in self._running.get(cap.meter, ()) if other.run]
                held = [(o.end, self._amount(o, cap, o.end - self._live.now)) for o in others]
                self._pools[key] = _Pool(cap.hard, held)
            yield self._pools[key], self._amount(record, cap, record.wclimit)

    def _amount(self, record: JobRecord, cap: Cap, seconds: int) -> float:
        amount = self._live.accounting.amounts(record)[cap.metric]
        return amount * seconds / record.wclimit if cap.metric in (PS, WC) else amount
