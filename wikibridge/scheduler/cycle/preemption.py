"""Chooses the jobs that make way for a preemptor, and resumes those that were suspended."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import priorities
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.lifecycle.enforcement import is_leaving
from wikibridge.scheduler.planner.planner import Booking, Pieces, Vacancy
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord, RunState
from wikibridge.scheduler.state.queue import Jobs, row_of
from wikibridge.scheduler.state.requests import Allocation

_MOST_TRIES = 200
_MOST_PREEMPTORS = 64
"""In one cycle; the others follow as these start."""


def started_priorities(cluster: Cluster, records: Sequence[JobRecord]) -> Floats:
    """A started job keeps the wait that it had, and gains the usage component."""
    now, rows, ran = cluster.now, [], []
    for record in records:
        assert record.run
        start = record.run.stored.start
        # One that may itself preempt goes on ageing, or two such jobs would take turns for ever.
        until = now if record.context.queue_class.preempts else start
        waited = max(0, until - (record.job.queue_time or start))
        rows.append(row_of(record, cluster.overrides.get(record.job.id), 0, now - waited, 0))
        ran.append(now - start)
    table = np.array(rows, np.int64).reshape(len(rows), queue.WIDTH).T
    jobs = Jobs(table, records, np.arange(len(rows)), now, cluster.table)
    return priorities(cluster, jobs, ran=np.array(ran, np.int64))[1]


class Victims:
    """The jobs that could be preempted in this cycle, numbered from the most expendable."""

    def __init__(self, cluster: Cluster, rules: Rules, method: str) -> None:
        self._cluster, self._rules, now = cluster, rules, cluster.now
        self._method = method
        records = [
            record
            for record in cluster.started.values()
            if not record.profile.flags.isdisjoint(("PREEMPTEE", "RESTARTABLE"))
            and not (method == "REQUEUE" and "NOREQUEUE" in record.job.flags)
            and record.run
            and record.run.state is RunState.RUNNING
            and record.run.spared_until <= now
        ]
        priority = started_priorities(cluster, records)
        starts = np.array([record.run.stored.start for record in records if record.run])
        staying = np.array([not is_leaving(record.run, now) for record in records if record.run])
        order = np.lexsort((-starts, priority, staying))
        self._records = [records[index] for index in order.tolist()]
        self._priority = priority.take(order)
        self._flagged = {
            flag: np.array([flag in record.profile.flags for record in self._records], np.bool_)
            for flag in ("PREEMPTEE", "RESTARTABLE")
        }
        self._left = np.ones(len(records), np.bool_)
        self._served = 0
        cells = [
            (number, resource, node, amount)
            for number, record in enumerate(self._records)
            for node, amounts in self._would_free(record).items()
            for resource, amount in amounts.items()
        ]
        self._cells: Ints = np.array(cells, np.int64).reshape(-1, 4).T

    def _would_free(self, record: JobRecord) -> Pieces:
        assert record.run
        assert record.run.booking
        pieces = record.run.booking.pieces
        if self._method == "SUSPEND":
            return self._cluster.accounting.split_by_suspension(pieces)[1]
        return pieces

    def _cells_of(self, victims: Ints) -> Ints:
        """Rows of victim, resource, node and amount."""
        chosen = np.zeros(len(self._records), np.bool_)
        chosen[victims] = True
        cells = self._cells[:, : self._cells[0].searchsorted(victims[-1] + 1)]
        return cells.compress(chosen.take(cells[0]), axis=1)

    def _place(self, record: JobRecord, victims: Ints) -> Allocation | None:
        if not len(victims):
            return None
        placer = self._cluster.placer
        cells = self._cells_of(victims)
        freed = np.concatenate((cells[1:], np.full((1, cells.shape[1]), FOREVER)))
        vacancy = Vacancy(freed, () if self._method == "SUSPEND" else self._bookings(victims))
        allocation = placer.place(placer.attempt(record, self._cluster.now, vacancy))
        if allocation and self._rules.node_excess(record, allocation, hard=False):
            return None
        return allocation

    def _bookings(self, victims: Ints) -> Iterator[Booking]:
        for number in victims.tolist():
            if (run := self._records[number].run) and run.booking:
                yield run.booking

    def _open_to(self, record: JobRecord, priority: float) -> Ints:
        flags, requeues = record.profile.flags, self._method == "REQUEUE"
        allowed = self._flagged["PREEMPTEE"] & ("PREEMPTOR" in flags)
        allowed |= self._flagged["RESTARTABLE"] & (requeues and "RESTARTPREEMPT" in flags)
        return (allowed & self._left & (self._priority < priority)).nonzero()[0]

    def choose(
        self, record: JobRecord, priority: float
    ) -> tuple[list[JobRecord], Allocation] | None:
        """Jobs whose going lets this one start, none of which could be spared."""
        if self._served >= _MOST_PREEMPTORS:
            return None
        lower, count = self._open_to(record, priority), 1
        while not (allocation := self._place(record, lower[:count])):
            if count >= len(lower):
                return None
            count *= 2
        # Spare whoever can be spared: in ever smaller groups, the least expendable first.
        victims, tries = lower[:count], 0
        step = (len(victims) + 1) // 2
        while step and tries < _MOST_TRIES:
            for end in range(len(victims), 0, -step)[: _MOST_TRIES - tries]:
                tries += 1
                rest = np.concatenate((victims[: max(0, end - step)], victims[end:]))
                if fewer := self._place(record, rest):
                    victims, allocation = rest, fewer
            step = (step + 1) // 2 if step > 1 else 0
        numbers, _, nodes, _ = self._cells_of(victims)
        needed = list(record.shape.pieces(allocation, self._cluster.table))
        victims = np.unique(numbers[np.isin(nodes, needed)])
        if not len(victims):
            return None
        self._left[victims] = False
        self._served += 1
        return [self._records[number] for number in victims.tolist()], allocation


def awaiting_resumption(cluster: Cluster) -> dict[JobRecord, Booking]:
    """The jobs that preemption suspended, the highest first, with what each needs back now."""
    suspended = cluster.in_state[RunState.SUSPENDED].values()
    marked = [record for record in suspended if cluster.overrides_of(record).preempted]
    now, accounting, needs = cluster.now, cluster.accounting, {}
    for place in (-started_priorities(cluster, marked)).argsort(kind="stable").tolist():
        record = marked[place]
        assert record.run
        left = max(1, record.end - record.run.stored.suspended_since)
        pieces = accounting.needs_to_resume(record)
        needs[record] = Booking(record.job.id, now, now + left, pieces, record.context.access)
    return needs


def may_resume(cluster: Cluster, record: JobRecord, needs: Booking) -> bool:
    assert record.run
    if record.run.spared_until > cluster.now:
        return False
    level = cluster.planner.available(needs.start, needs.end, needs.access)
    return all(
        level[row, node] >= amount
        for node, amounts in needs.pieces.items()
        for row, amount in amounts.items()
    )


def reserve_for_suspended(cluster: Cluster, all_needs: Iterable[Booking]) -> None:
    """Keep ordinary jobs from taking, bit by bit, what the suspended ones are waiting for."""
    planner = cluster.planner
    for needs in all_needs:
        ends = [b.end for node in needs.pieces for b in planner.occupants[node] if b.end < FOREVER]
        start = max([cluster.now + 1, *ends])
        if needs.pieces:
            end = start + needs.end - needs.start
            planner.reserve(Booking(needs.label, start, end, needs.pieces, needs.access))
