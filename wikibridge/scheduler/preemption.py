"""Chooses the jobs that make way for a preemptor, and resumes those that were suspended."""

from collections.abc import Iterator, Sequence

import numpy as np

from wikibridge.model import JobState
from wikibridge.scheduler import queue, runs
from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.eligibility import priorities
from wikibridge.scheduler.enforcement import ASK_AGAIN_AFTER
from wikibridge.scheduler.entries import Allocation, Entry
from wikibridge.scheduler.planner import Booking, Pieces
from wikibridge.scheduler.queue import JobColumns, row_of
from wikibridge.scheduler.verdicts import Decision

_MOST_TRIES = 200


def started_priorities(cluster: Cluster, entries: Sequence[Entry]) -> list[float]:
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
    result: list[float] = priorities(cluster, jobs, ran=np.array(ran, np.int64))[1].tolist()
    return result


def is_leaving(entry: Entry, now: int) -> bool:
    return bool(entry.activity and now < entry.activity.stopping_since + ASK_AGAIN_AFTER)


class Victims:
    """The jobs that could be preempted in this pass, the most expendable first."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, now = cluster, cluster.now
        entries = [
            entry
            for entry in cluster.started.values()
            if not entry.profile.flags.isdisjoint(("PREEMPTEE", "RESTARTABLE"))
            and entry.activity
            and entry.activity.run.confirmed
            and entry.job.state is JobState.RUNNING
            and entry.activity.spared_until <= now
        ]
        self._priority = dict(zip(entries, started_priorities(cluster, entries), strict=True))
        self._entries = sorted(entries, key=self._expendability)
        self._freed = {entry: self._would_free(entry) for entry in entries}

    def _expendability(self, entry: Entry) -> tuple[bool, float, int]:
        assert entry.activity
        return (
            not is_leaving(entry, self._cluster.now),
            self._priority[entry],
            -entry.activity.run.start,
        )

    def _would_free(self, entry: Entry) -> Ints:
        """Rows of resource, node and amount."""
        assert entry.activity
        assert entry.activity.booking
        pieces = entry.activity.booking.pieces
        if self._cluster.site.settings.queue.preempt == "SUSPEND":
            pieces = self._cluster.split_by_suspension(pieces)[1]
        cells = [(r, node, a) for node, amounts in pieces.items() for r, a in amounts.items()]
        return np.array(cells, np.int64).reshape(-1, 3)

    def _place(self, entry: Entry, victims: Sequence[Entry]) -> Allocation | None:
        if not victims:
            return None
        placer = self._cluster.placer
        extra = np.zeros_like(placer.planner.free)
        resource, node, amount = np.concatenate([self._freed[victim] for victim in victims]).T
        np.add.at(extra, (resource, node), amount)
        return placer.place(placer.attempt(entry, self._cluster.now, extra))

    def _may_preempt(self, entry: Entry, victim: Entry) -> bool:
        own, other = entry.profile.flags, victim.profile.flags
        requeues = self._cluster.site.settings.queue.preempt == "REQUEUE"
        restarts = requeues and "RESTARTPREEMPT" in own and "RESTARTABLE" in other
        return restarts or ("PREEMPTOR" in own and "PREEMPTEE" in other)

    def choose(self, entry: Entry, priority: float) -> tuple[list[Entry], Allocation] | None:
        """Jobs whose going lets this one start, none of which could be spared."""
        lower = [
            v for v in self._entries if self._priority[v] < priority and self._may_preempt(entry, v)
        ]
        count = 1
        while not (allocation := self._place(entry, lower[:count])):
            if count >= len(lower):
                return None
            count *= 2
        victims, tries = lower[:count], 0
        step = (len(victims) + 1) // 2
        while step and tries < _MOST_TRIES:
            for end in range(len(victims), 0, -step)[: _MOST_TRIES - tries]:
                tries += 1
                rest = victims[: max(0, end - step)] + victims[end:]
                if fewer := self._place(entry, rest):
                    victims, allocation = rest, fewer
            step = (step + 1) // 2 if step > 1 else 0
        nodes = {node for _, node, _ in allocation}
        victims = [
            victim for victim in victims if not nodes.isdisjoint(self._freed[victim][:, 1].tolist())
        ]
        taken = set(victims)
        self._entries = [victim for victim in self._entries if victim not in taken]
        return victims, allocation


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
