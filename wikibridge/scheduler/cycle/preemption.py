"""Chooses the jobs that make way for a preemptor, and resumes those that were suspended."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from wikibridge.model import JobState
from wikibridge.scheduler.arrays import FOREVER, Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import priorities
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.lifecycle.enforcement import ASK_AGAIN_AFTER, stop
from wikibridge.scheduler.planner.planner import Booking, Pieces, Vacancy
from wikibridge.scheduler.results import Decision
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.queue import JobColumns, row_of
from wikibridge.scheduler.state.requests import Allocation

_MOST_TRIES = 200
_MOST_PREEMPTORS = 64
"""In one pass; the others follow as these start."""


def started_priorities(cluster: Cluster, entries: Sequence[Entry]) -> Floats:
    """A started job keeps the wait that it had, and gains the usage component."""
    now, rows, ran = cluster.now, [], []
    for entry in entries:
        assert entry.activity
        start = entry.activity.run.start
        # One that may itself preempt goes on ageing, or two such jobs would take turns for ever.
        until = now if entry.standing.lane.preempts else start
        waited = max(0, until - (entry.job.queue_time or start))
        rows.append(row_of(entry, cluster.marks.get(entry.job.id), 0, now - waited, 0))
        ran.append(now - start)
    table = np.array(rows, np.int64).reshape(len(rows), queue.WIDTH).T
    jobs = JobColumns(table, entries, np.arange(len(rows)), now, cluster.table)
    return priorities(cluster, jobs, ran=np.array(ran, np.int64))[1]


def is_leaving(entry: Entry, now: int) -> bool:
    return bool(entry.activity and now < entry.activity.stopping_since + ASK_AGAIN_AFTER)


class Victims:
    """The jobs that could be preempted in this pass, numbered from the most expendable."""

    def __init__(self, cluster: Cluster, rules: Rules) -> None:
        self._cluster, self._rules, now = cluster, rules, cluster.now
        self._method = cluster.site.settings.queue.preempt
        entries = [
            entry
            for entry in cluster.started.values()
            if not entry.profile.flags.isdisjoint(("PREEMPTEE", "RESTARTABLE"))
            and entry.job.state is JobState.RUNNING
            and entry.activity
            and entry.activity.spared_until <= now
        ]
        priority = started_priorities(cluster, entries)
        starts = np.array([entry.activity.run.start for entry in entries if entry.activity])
        staying = np.array([not is_leaving(entry, now) for entry in entries])
        order = np.lexsort((-starts, priority, staying))
        self._entries = [entries[index] for index in order.tolist()]
        self._priority = priority.take(order)
        self._flagged = {
            flag: np.array([flag in entry.profile.flags for entry in self._entries], np.bool_)
            for flag in ("PREEMPTEE", "RESTARTABLE")
        }
        self._left = np.ones(len(entries), np.bool_)
        self._served = 0
        cells = [
            (number, resource, node, amount)
            for number, entry in enumerate(self._entries)
            for node, amounts in self._would_free(entry).items()
            for resource, amount in amounts.items()
        ]
        self._cells: Ints = np.array(cells, np.int64).reshape(-1, 4).T

    def _would_free(self, entry: Entry) -> Pieces:
        assert entry.activity
        assert entry.activity.booking
        pieces = entry.activity.booking.pieces
        if self._method == "SUSPEND":
            return self._cluster.books.split_by_suspension(pieces)[1]
        return pieces

    def _cells_of(self, victims: Ints) -> Ints:
        """Rows of victim, resource, node and amount."""
        chosen = np.zeros(len(self._entries), np.bool_)
        chosen[victims] = True
        cells = self._cells[:, : self._cells[0].searchsorted(victims[-1] + 1)]
        return cells.compress(chosen.take(cells[0]), axis=1)

    def _place(self, entry: Entry, victims: Ints) -> Allocation | None:
        if not len(victims):
            return None
        placer = self._cluster.placer
        freed = np.zeros_like(placer.planner.free)
        _, resource, node, amount = self._cells_of(victims)
        np.add.at(freed, (resource, node), amount)
        vacancy = Vacancy(freed, () if self._method == "SUSPEND" else self._bookings(victims))
        allocation = placer.place(placer.attempt(entry, self._cluster.now, vacancy))
        if allocation and self._rules.node_excess(entry, allocation, hard=False):
            return None
        return allocation

    def _bookings(self, victims: Ints) -> Iterator[Booking]:
        for number in victims.tolist():
            if (activity := self._entries[number].activity) and activity.booking:
                yield activity.booking

    def _open_to(self, entry: Entry, priority: float) -> Ints:
        flags, requeues = entry.profile.flags, self._method == "REQUEUE"
        allowed = self._flagged["PREEMPTEE"] & ("PREEMPTOR" in flags)
        allowed |= self._flagged["RESTARTABLE"] & (requeues and "RESTARTPREEMPT" in flags)
        return (allowed & self._left & (self._priority < priority)).nonzero()[0]

    def choose(self, entry: Entry, priority: float) -> tuple[list[Entry], Allocation] | None:
        """Jobs whose going lets this one start, none of which could be spared."""
        if self._served >= _MOST_PREEMPTORS:
            return None
        lower, count = self._open_to(entry, priority), 1
        while not (allocation := self._place(entry, lower[:count])):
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
                if fewer := self._place(entry, rest):
                    victims, allocation = rest, fewer
            step = (step + 1) // 2 if step > 1 else 0
        numbers, _, nodes, _ = self._cells_of(victims)
        victims = np.unique(numbers[np.isin(nodes, [node for _, node, _ in allocation])])
        if not len(victims):
            return None
        self._left[victims] = False
        self._served += 1
        return [self._entries[number] for number in victims.tolist()], allocation


def evict(cluster: Cluster, victims: Iterable[Entry], preemptor: Entry) -> Iterator[Decision]:
    for victim in victims:
        if not is_leaving(victim, cluster.now):
            cluster.store_marks(replace(cluster.marks_of(victim), preempted=True))
            command = stop(cluster, victim, cluster.site.settings.queue.preempt)
            yield Decision(command, f"preempted by job {preemptor.job.id}")


def awaiting_resumption(cluster: Cluster) -> dict[Entry, Booking]:
    """The jobs that preemption suspended, the highest first, with what each needs back now."""
    marked = [entry for entry in cluster.suspended.values() if cluster.marks_of(entry).preempted]
    now, books, needs = cluster.now, cluster.books, {}
    for place in (-started_priorities(cluster, marked)).argsort(kind="stable").tolist():
        entry = marked[place]
        assert entry.activity
        left = max(1, entry.end - entry.activity.run.suspended_since)
        pieces = books.split_by_suspension(books.pieces_of(entry))[1]
        needs[entry] = Booking(entry.job.id, now, now + left, pieces, entry.standing.access)
    return needs


def may_resume(cluster: Cluster, entry: Entry, needs: Booking) -> bool:
    assert entry.activity
    if entry.activity.spared_until > cluster.now:
        return False
    level = cluster.planner.available(needs.start, needs.end, needs.access)
    return all(
        level[row, node] >= amount
        for node, amounts in needs.pieces.items()
        for row, amount in amounts.items()
    )


def hold_for_suspended(cluster: Cluster, all_needs: Iterable[Booking]) -> None:
    """Keep ordinary jobs from taking, bit by bit, what the suspended ones are waiting for."""
    planner = cluster.planner
    for needs in all_needs:
        ends = [b.end for node in needs.pieces for b in planner.occupants[node] if b.end < FOREVER]
        start = max([cluster.now + 1, *ends])
        if needs.pieces:
            end = start + needs.end - needs.start
            planner.hold(Booking(needs.label, start, end, needs.pieces, needs.access))
