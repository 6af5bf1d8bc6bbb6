"""What is free, where, between which times. It knows spans and amounts, and nothing of jobs."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask, row_views, widened
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.sweep import Steps, first_fit
from wikibridge.scheduler.planner.windows import Access, Fence, Fences

Pieces: TypeAlias = dict[int, dict[int, int]]
"""By node and then by resource, an amount."""

_NODE, _START, _END, _OWNER, _PRIVATE, _AMOUNTS = range(6)


@dataclass(slots=True, eq=False)
class Booking:
    label: str
    start: int
    end: int
    pieces: Pieces
    access: Access
    slots: list[int] = field(default_factory=list)


class Vacancy(NamedTuple):
    """What would come free if some running jobs were preempted."""

    amounts: Ints
    leaving: Iterable[Booking]


class Planner:
    """Matrices have a row for each resource and a column for each node.

    Three things take resources: bookings, which are running now; holds, which keep a later
    start open for a waiting job; and fences, which keep out the jobs that they do not admit.
    """

    def __init__(self) -> None:
        self.now = 0
        self.version = 0
        """Rises whenever something might fit that did not before."""
        self._booked = 0
        self.capacity: Ints = np.zeros((1, 0), np.int64)
        self.free = self.capacity.copy()
        self.outside = self.capacity.copy()
        """In use by something that is no known job; planned to last `outside_lasts` seconds."""
        self._outside_count = 0
        self.outside_lasts = 600
        self.one_user: Mask = np.zeros(0, np.bool_)
        """The nodes that hold only one user's jobs at a time."""
        self.occupants: list[dict[Booking, None]] = []
        self.fences = Fences((), 1)
        self.holds: list[Booking] = []
        self._running: Ints = np.zeros((_AMOUNTS + 1, 0), np.int64)
        self._spare_slots: list[int] = []
        self._slots_used = 0
        self._held: Ints
        self._slack: Ints
        """For each held piece, what is still free on its node at the moment it begins."""
        self._hold_starts: list[int] = []
        self._holds_on: dict[int, list[int]] = {}
        self._windows: dict[int, Ints] = {}
        self.resize(1, 0)

    def resize(self, resources: int, nodes: int) -> None:
        """Make room for more resources or nodes. This drops the holds."""
        rows, columns = resources - len(self.free), nodes - self.free.shape[1]
        self.capacity, self.free, self.outside = (
            np.pad(matrix, ((0, rows), (0, columns)))
            for matrix in (self.capacity, self.free, self.outside)
        )
        self._running = np.pad(self._running, ((0, rows), (0, 0)))
        self._free_cells, self._running_cells = row_views(self.free), row_views(self._running)
        self._capacity_cells = row_views(self.capacity)
        self._outside_cells = row_views(self.outside)
        self.occupants += [{} for _ in range(columns)]
        self._no_holds: Ints = np.zeros((_AMOUNTS + resources, 0), np.int64)
        self.drop_holds()
        if rows:
            self.set_fences(self.fences.all)

    def booked(self, resource: int, node: int) -> int:
        taken = self._capacity_cells[resource][node] - self._free_cells[resource][node]
        return taken - self._outside_cells[resource][node]

    def has_outside(self, node: int) -> bool:
        return any(cells[node] for cells in self._outside_cells)

    def set_node(self, resource: int, node: int, size: int, unused: int | None) -> None:
        """Take a node's size, and what its manager sees unused (None to trust the bookings)."""
        unbooked = size - self.booked(resource, node)
        outside = 0 if unused is None or unused >= unbooked else max(0, unbooked - max(0, unused))
        sizes, outsides = self._capacity_cells[resource], self._outside_cells[resource]
        if sizes[node] != size or outsides[node] != outside:
            self._outside_count += bool(outside) - bool(outsides[node])
            sizes[node], outsides[node] = size, outside
            self._free_cells[resource][node] = unbooked - outside
            self.version += 1

    def set_fences(self, fences: Sequence[Fence]) -> None:
        self.fences = Fences(fences, len(self.free))
        for node in {n for fence in fences if fence.amounts for n in fence.nodes.tolist()}:
            for booking in self.occupants[node]:
                self.fences.count_use(node, booking.pieces[node], booking.end, booking.access, 1)
        self.version += 1

    @property
    def stamp(self) -> tuple[int, int, int]:
        """While this stays the same, so does every answer about a time after now."""
        return self.version, self._booked, self.now if self._outside_count else 0

    def book(self, booking: Booking) -> None:
        self._booked += 1
        owner, private = booking.access.owner, booking.access.private
        for node, amounts in booking.pieces.items():
            slot = self._spare_slots.pop() if self._spare_slots else self._new_slot()
            booking.slots.append(slot)
            cells = self._running_cells
            cells[_NODE][slot], cells[_END][slot] = node, booking.end
            cells[_OWNER][slot], cells[_PRIVATE][slot] = owner, private
            for resource, amount in amounts.items():
                cells[_AMOUNTS + resource][slot] = amount
            self.occupants[node][booking] = None
            self._take(node, amounts, booking, 1)

    def release(self, booking: Booking) -> None:
        cells = self._running_cells
        for (node, amounts), slot in zip(booking.pieces.items(), booking.slots, strict=True):
            cells[_END][slot], cells[_OWNER][slot] = FOREVER, 0
            for resource in amounts:
                cells[_AMOUNTS + resource][slot] = 0
            del self.occupants[node][booking]
            self._take(node, amounts, booking, -1)
        self._spare_slots += booking.slots
        booking.slots = []
        self.version += 1

    def _new_slot(self) -> int:
        if self._slots_used == self._running.shape[1]:
            self._running = widened(self._running, 2 * self._slots_used + 16)
            self._running_cells = row_views(self._running)
        self._slots_used += 1
        return self._slots_used - 1

    def _take(self, node: int, amounts: dict[int, int], booking: Booking, sign: int) -> None:
        for resource, amount in amounts.items():
            self._free_cells[resource][node] -= sign * amount
        if self.holds:
            self._windows.clear()
            for piece in self._holds_on.get(node, ()):
                if self._held[_START, piece] < max(booking.end, self.now + 1):
                    for resource, amount in amounts.items():
                        self._slack[resource, piece] -= sign * amount
        if self.fences.all:
            self.fences.count_use(node, amounts, booking.end, booking.access, sign)

    def hold(self, booking: Booking) -> None:
        """Keep these resources free from `booking.start`."""
        resources = range(len(self.free))
        head = (booking.start, booking.end, booking.access.owner, booking.access.private)
        columns = np.array(
            [
                (node, *head, *[amounts.get(resource, 0) for resource in resources])
                for node, amounts in booking.pieces.items()
            ],
            np.int64,
        ).T
        slack = self._free_at(booking.start).take(columns[_NODE], axis=1) - columns[_AMOUNTS:]
        for piece, (node, amounts) in enumerate(booking.pieces.items(), self._held.shape[1]):
            earlier = self._holds_on.setdefault(node, [])
            for other in earlier:
                if booking.start <= self._held[_START, other] < booking.end:
                    for resource, amount in amounts.items():
                        self._slack[resource, other] -= amount
            earlier.append(piece)
        self._held = np.concatenate((self._held, columns), axis=1)
        self._slack = np.concatenate((self._slack, slack), axis=1)
        self.holds.append(booking)
        insort(self._hold_starts, booking.start)
        self._windows.clear()

    def drop_holds(self) -> None:
        self.holds, self._hold_starts, self._holds_on, self._windows = [], [], {}, {}
        self._held = self._no_holds
        self._slack = self._no_holds[_AMOUNTS:]

    def available(
        self, start: int, end: int, access: Access, vacancy: Vacancy | None = None
    ) -> Ints:
        """The least that is free at any moment of the span. Do not write to the result."""
        if vacancy:
            level = self._least(self._free_at(start) + vacancy.amounts, start, end)
        else:
            level = self.unheld(start, end)
        if self.fences.all:
            pieces = self.fences.in_the_way(start, end, access).nonzero()[0]
            if len(pieces):
                kept = self.fences.amount.take(pieces, axis=1)
                if start <= self.now:
                    kept = np.maximum(kept - self.fences.used.take(pieces, axis=1), 0)
                level = self._less(level, pieces, kept)
        if access.owner:
            level, others = (
                level.copy(),
                self._strangers(access, vacancy.leaving if vacancy else ()),
            )
            level[PROCS, others[_NODE, (others[_START] < end) & (others[_END] > start)]] = 0
        return level

    def unheld(self, start: int, end: int) -> Ints:
        """As `available`, for a job that every fence admits."""
        if start > self.now:
            return self._least(self._free_at(start), start, end)
        count = bisect_left(self._hold_starts, end)
        if not count:
            return self.free
        if count not in self._windows:
            self._windows[count] = self._least(self.free, start, end)
        return self._windows[count]

    def _least(self, level: Ints, start: int, end: int) -> Ints:
        if not self.holds:
            return level
        begins = self._held[_START]
        pieces = ((begins >= start) & (begins < end)).nonzero()[0]
        level, nodes = level.copy(), self._held[_NODE].take(pieces)
        for resource in range(len(level)):
            np.minimum.at(level[resource], nodes, self._slack[resource].take(pieces))
        return level

    def _free_at(self, time: int) -> Ints:
        level = self.free.copy()
        if time > self.now:
            running = self._running[:, : self._slots_used]
            self._add(level, running.compress(running[_END] <= time, axis=1), np.add)
            if self._outside_count and time >= self.now + self.outside_lasts:
                level += self.outside
        if self.holds:
            active = (self._held[_START] <= time) & (self._held[_END] > time)
            self._add(level, self._held.compress(active, axis=1), np.subtract)
        return level

    @staticmethod
    def _add(level: Ints, pieces: Ints, operation: np.ufunc) -> None:
        for resource in range(len(level)):
            operation.at(level[resource], pieces[_NODE], pieces[_AMOUNTS + resource])

    def lasting(self, duration: int, access: Access) -> Ints:
        """The nodes' sizes, less the fences that will never open to such a job."""
        if not self.fences.endless:
            return self.capacity
        barred = self.fences.in_the_way(self.now, self.now + duration, access)
        pieces = (barred & (self.fences.end >= FOREVER)).nonzero()[0]
        return self._less(self.capacity, pieces, self.fences.amount.take(pieces, axis=1))

    def _less(self, level: Ints, pieces: Ints, kept: Ints) -> Ints:
        level, nodes = level.copy(), self.fences.node.take(pieces)
        for row, amounts in zip(level, kept, strict=True):
            np.subtract.at(row, nodes, amounts)
        return level

    def _strangers(self, access: Access, leaving: Iterable[Booking] = ()) -> Ints:
        """The pieces, running or held, with which this job may not share a node."""
        pieces = np.concatenate((self._running[:, : self._slots_used], self._held), axis=1)
        pieces[_OWNER, [slot for booking in leaving for slot in booking.slots]] = 0
        foreign = (pieces[_OWNER] != 0) & (pieces[_OWNER] != access.owner)
        private = (pieces[_PRIVATE] != 0) | access.private | self.one_user.take(pieces[_NODE])
        pieces = pieces.compress(foreign & private, axis=1)
        np.maximum(pieces[_END], self.now + 1, out=pieces[_END])
        return pieces

    def held_by(self, owner: int) -> tuple[Ints, Ints]:
        """The owner's running jobs and processors on each node."""
        own = self._running.compress(self._running[_OWNER] == owner, axis=1)
        size = self.free.shape[1]
        procs = np.bincount(own[_NODE], own[_AMOUNTS + PROCS], size).astype(np.int64)
        return np.bincount(own[_NODE], minlength=size), procs

    def shortest_alike(self, duration: int, access: Access) -> int:
        """The shortest job that, starting now, meets all that one of `duration` does."""
        end, edge = self.now + duration, self.now
        if access.grants and access.timed:
            return duration
        for starts in (self._hold_starts, self.fences.starts):
            if starts and (count := bisect_left(starts, end)):
                edge = max(edge, starts[count - 1])
        return edge - self.now + 1

    def next_claims(self, after: int) -> Ints:
        """For each node, when a hold or fence next needs what is free on it now."""
        first = np.full(self.free.shape[1], FOREVER, np.int64)
        if self.holds:
            node, start = self._held[_NODE], self._held[_START]
            bites = (start >= after) & (self._slack[PROCS] < self.free[PROCS].take(node))
            np.minimum.at(first, node[bites], start[bites])
        if self.fences.all:
            coming = self.fences.start >= after
            np.minimum.at(first, self.fences.node[coming], self.fences.start[coming])
        return first

    def earliest(
        self,
        usable: Mask,
        room: Callable[[Ints, Ints], Ints],
        tasks: int,
        not_before: int,
        duration: int,
        access: Access,
    ) -> int | None:
        """The first start at which the usable nodes have room for `tasks` throughout."""
        steps = self._steps(usable, duration, access)
        return first_fit(self.free, usable.nonzero()[0], steps, room, tasks, not_before, duration)

    def changes(self, usable: Mask, duration: int, access: Access) -> Ints:
        """Every time at which something may come free on these nodes, in order."""
        return np.unique(self._steps(usable, duration, access).time)

    def _steps(self, usable: Mask, duration: int, access: Access) -> Steps:
        running = self._running[:, : self._slots_used]
        # An overdue job may end at any moment.
        parts = [Steps(running[_NODE], np.maximum(running[_END], self.now + 1), running[_AMOUNTS:])]

        def span(node: Ints, start: Ints, end: Ints, amount: Ints) -> None:
            parts.extend((Steps(node, start, -amount), Steps(node, end, amount)))

        if self._outside_count:
            nodes = self.outside.max(axis=0).nonzero()[0]
            ends = np.full(len(nodes), self.now + self.outside_lasts)
            parts.append(Steps(nodes, ends, self.outside.take(nodes, axis=1)))
        if self.holds:
            span(self._held[_NODE], self._held[_START], self._held[_END], self._held[_AMOUNTS:])
        if (fences := self.fences).all:
            allowed = fences.terms(access)[0]
            barred = np.minimum(fences.end - fences.start, duration) > allowed
            start = (fences.start + allowed)[barred]
            end = np.where(fences.end < FOREVER, fences.end - allowed, FOREVER)[barred]
            span(fences.node[barred], start, np.maximum(end, start + 1), fences.amount[:, barred])
        if access.owner:
            others = self._strangers(access)
            others[_AMOUNTS + PROCS] = PLENTY
            others[_AMOUNTS + PROCS + 1 :] = 0
            span(others[_NODE], others[_START], others[_END], others[_AMOUNTS:])
        joined = (np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
        node, time, amount = parts[0] if len(parts) == 1 else joined
        wanted = (usable.take(node) & (time < FOREVER)).nonzero()[0]
        return Steps(node.take(wanted), time.take(wanted), amount.take(wanted, axis=1))
