"""Chooses the jobs that make way for a preemptor, and resumes those that were suspended."""

from collections.abc import Iterator, Sequence

import numpy as np

from wikibridge.model import JobState
from wikibridge.scheduler import queue, runs
from wikibridge.scheduler.arrays import FOREVER, Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.eligibility import priorities
from wikibridge.scheduler.enforcement import ASK_AGAIN_AFTER
from wikibridge.scheduler.entries import Allocation, Entry
from wikibridge.scheduler.planner import Booking, Pieces
from wikibridge.scheduler.queue import JobColumns, row_of
from wikibridge.scheduler.verdicts import Decision

_MOST_TRIES = 200
_MOST_PREEMPTORS = 64
"""In one pass; the others follow as these start."""


def started_priorities(cluster: Cluster, entries: Sequence[Entry]) -> Floats:
    """A started job keeps the wait that it had, and gains the usage component."""
    now, rows, ran = cluster.now, [], []
    for entry in entries:
        assert entry.activity
        start = entry.activity.run.start
        waited = max(0, start - (entry.job.queue_time or start))
        rows.append(row_of(entry, cluster.marks.get(entry.job.id), 0, now - waited, 0))
        ran.append(now - start)
    table = np.array(rows, np.int64).reshape(len(rows), queue.WIDTH).T
    jobs = JobColumns(table, entries, np.arange(len(rows)), now, cluster.table)
    return priorities(cluster, jobs, ran=np.array(ran, np.int64))[1]


def is_leaving(entry: Entry, now: int) -> bool:
    return bool(entry.activity and now < entry.activity.stopping_since + ASK_AGAIN_AFTER)


class Victims:
    """The jobs that could be preempted in this pass, numbered from the most expendable."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, now = cluster, cluster.now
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
        suspends = self._cluster.site.settings.queue.preempt == "SUSPEND"
        return self._cluster.split_by_suspension(pieces)[1] if suspends else pieces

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
        extra = np.zeros_like(placer.planner.free)
        _, resource, node, amount = self._cells_of(victims)
        np.add.at(extra, (resource, node), amount)
        return placer.place(placer.attempt(entry, self._cluster.now, extra))

    def _open_to(self, entry: Entry, priority: float) -> Ints:
        flags, requeues = (
            entry.profile.flags,
            self._cluster.site.settings.queue.preempt == "REQUEUE",
        )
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
        self._left[victims] = False
        self._served += 1
        return [self._entries[number] for number in victims.tolist()], allocation


def _awaiting_resumption(cluster: Cluster) -> Iterator[tuple[Entry, Pieces, int]]:
    """Each job that preemption suspended, what it needs back, and for how long."""
    marked = [
        e
        for job, e in cluster.suspended.items()
        if cluster.marks.get(job) and cluster.marks[job].preempted
    ]
    ranks = dict(zip(marked, started_priorities(cluster, marked), strict=True))
    for entry in sorted(marked, key=lambda entry: -ranks[entry]):
        assert entry.activity
        left = max(1, entry.end - entry.activity.run.suspended_since)
        yield entry, cluster.split_by_suspension(cluster.pieces_of(entry))[1], left


def resume(cluster: Cluster) -> Iterator[Decision]:
    now = cluster.now
    for entry, pieces, left in _awaiting_resumption(cluster):
        level = cluster.planner.available(now, now + left, entry.standing.access)
        free = all(
            level[r, node] >= a for node, amounts in pieces.items() for r, a in amounts.items()
        )
        if free and entry.activity and entry.activity.spared_until <= now:
            yield Decision(runs.resume(cluster, entry), "its processors are free again")


def hold_for_suspended(cluster: Cluster) -> None:
    """Keep ordinary jobs from taking, bit by bit, what the suspended ones are waiting for."""
    planner = cluster.planner
    for entry, pieces, left in _awaiting_resumption(cluster):
        ends = [b.end for node in pieces for b in planner.occupants[node] if b.end < FOREVER]
        start = max([cluster.now + 1, *ends])
        if pieces:
            planner.hold(Booking(entry.job.id, start, start + left, pieces, entry.standing.access))
