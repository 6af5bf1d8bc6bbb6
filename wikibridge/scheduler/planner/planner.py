"""The timeline of one manager's resources."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from copy import copy
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from wikibridge.model import Counts
from wikibridge.scheduler.arrays import FOREVER, Ints, Mask, grown, row_views
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.pieces import AMOUNTS, END, NODE, OWNER, PRIVATE, START, apply_to
from wikibridge.scheduler.planner.quotas import Quotas
from wikibridge.scheduler.planner.windows import (
    Access,
    Kept,
    ReservationWindow,
    ReservationWindows,
)

Pieces: TypeAlias = dict[int, dict[int, int]]
"""By node and then by resource, an amount."""

_MOST_LEVELS = 8


class Booking(Struct, eq=False, gc=False):
    label: str
    start: int
    end: int
    pieces: Pieces
    access: Access
    user: int = 0
    quotas: Counts = ()
    slots: list[int] = []


class Vacancy(NamedTuple):
    """What would come free if some running jobs were preempted."""

    cells: Ints
    """Rows of resource, node, amount, and when it was planned to come free anyway."""
    leaving: Iterable[Booking]

    def added_to(self, level: Ints, at: int = 0) -> Ints:
        """Add to `level` what would not have come free by itself at that time."""
        resource, node, amount, _ = self.cells.compress(self.cells[3] > at, axis=1)
        np.add.at(level, (resource, node), amount)
        return level


class Planner:
    """Matrices have a row for each resource and a column for each node."""

    def __init__(self) -> None:
        self.now = 0
        self.version = 0
        """Rises whenever something might fit that did not before."""
        self._booked = 0
        self.capacity: Ints = np.zeros((1, 0), np.int64)
        self.free = self.capacity.copy()
        self.outside = self.capacity.copy()
        """In use by something that is no known job; planned to last `outside_lasts` seconds."""
        self.outside_count = 0
        self.outside_lasts = 600
        self.one_user: Mask = np.zeros(0, np.bool_)
        """The nodes that hold only one user's jobs at a time."""
        self.occupants: list[dict[Booking, None]] = []
        self.windows = ReservationWindows((), 1)
        self.job_reservations: list[Booking] = []
        self._running: Ints = np.zeros((AMOUNTS + 1, 0), np.int64)
        self._spare_slots: list[int] = []
        self.slots_used = 0
        self._ends: tuple[object, Ints] = None, self._running[END]
        """The running pieces' ends in order, and for which state."""
        self.reserved: Ints
        self._slack: Ints
        """For each reserved piece, what is still free on its node at the moment it begins."""
        self._reservation_starts: list[int] = []
        self._reserved_on: dict[int, list[int]] = {}
        self._first_piece: dict[Booking, int] = {}
        self._levels: dict[tuple[int, int], tuple[Ints, list[memoryview]]] = {}
        """What is free from now, past so many reservations and beside what some windows keep."""
        self._private_bookings = 0
        """How many, running or reserved, share their nodes with no other user."""
        self._private_pieces: Ints | None = None
        self.quotas = Quotas()
        self._is_snapshot = False
        self._window_use = self.windows.amount.copy()
        """For each piece of a window, how much of it admitted jobs hold."""
        self.resize(1, 0)

    def snapshot(self) -> "Planner":
        """Return a copy, without job reservations, that can be changed while this one is not."""
        twin = copy(self)
        twin._is_snapshot, twin._window_use = True, self._window_use.copy()
        twin.occupants, twin._spare_slots = self.occupants.copy(), self._spare_slots.copy()
        twin.quotas = self.quotas.snapshot()
        twin.resize(*self.free.shape)
        return twin

    def resize(self, resources: int, nodes: int) -> None:
        """Make room for more resources or nodes. This drops the job reservations."""
        rows, columns = resources - len(self.free), nodes - self.free.shape[1]
        self.capacity, self.free, self.outside = (
            grown(matrix, rows, columns) for matrix in (self.capacity, self.free, self.outside)
        )
        self._running = grown(self._running, rows, 0)
        self._free_cells, self._running_cells = row_views(self.free), row_views(self._running)
        self._capacity_cells = row_views(self.capacity)
        self._outside_cells = row_views(self.outside)
        self.occupants += [{} for _ in range(columns)]
        self._beside: dict[tuple[int, frozenset[int]], Ints] = {}
        self._vacated: tuple[object, Ints] = None, self.free
        self._soonest: tuple[object, int, Ints] = None, 0, self._running
        self._none_reserved: Ints = np.zeros((AMOUNTS + resources, 0), np.int64)
        self.drop_job_reservations()
        if rows:
            self.set_windows(self.windows.given)

    def booked(self, resource: int, node: int) -> int:
        taken = self._capacity_cells[resource][node] - self._free_cells[resource][node]
        return taken - self._outside_cells[resource][node]

    def procs_held(self, nodes: Mask) -> tuple[Ints, Ints]:
        """For each piece that is booked on these nodes, its end and its processors."""
        running = self._running[:, : self.slots_used]
        there = nodes.take(running[NODE]) & (running[AMOUNTS + PROCS] > 0)
        return running[END].compress(there), running[AMOUNTS + PROCS].compress(there)

    def has_outside(self, node: int) -> bool:
        return any(cells[node] for cells in self._outside_cells)

    def set_node(self, resource: int, node: int, size: int, unused: int | None) -> None:
        """Take a node's size, and what its manager sees unused (None to trust the bookings)."""
        unbooked = size - self.booked(resource, node)
        outside = 0 if unused is None or unused >= unbooked else max(0, unbooked - max(0, unused))
        sizes, outsides = self._capacity_cells[resource], self._outside_cells[resource]
        if sizes[node] != size or outsides[node] != outside:
            self.outside_count += bool(outside) - bool(outsides[node])
            sizes[node], outsides[node] = size, outside
            self._free_cells[resource][node] = unbooked - outside
            self._levels.clear()
            self.version += 1

    def set_windows(self, windows: Sequence[ReservationWindow]) -> None:
        self.windows, self._levels = ReservationWindows(windows, len(self.free)), {}
        used = self._window_use = np.zeros_like(self.windows.amount)
        for node in {n for window in windows if window.amounts for n in window.nodes.tolist()}:
            for each in self.occupants[node]:
                self.windows.count_use(used, node, each.pieces[node], each.end, each.access, 1)
        self.version += 1

    @property
    def stamp(self) -> tuple[int, int, int]:
        """While this stays the same, so does every answer about a time after now."""
        return self.version, self._booked, self.now if self.outside_count else 0

    def fits(self, pieces: Pieces) -> bool:
        """Whether all of these amounts are free now."""
        free = self._free_cells
        for node, amounts in pieces.items():
            for resource, amount in amounts.items():
                if not 0 <= amount <= free[resource][node]:
                    return False
        return True

    def book(self, booking: Booking) -> None:
        self._booked += 1
        if booking.quotas:
            self.quotas.take(booking, booking.quotas, booking.end)
        owner, private = booking.user, booking.access.private
        if private:
            self._count_private(1)
        for node, amounts in booking.pieces.items():
            slot = self._spare_slots.pop() if self._spare_slots else self._new_slot()
            booking.slots.append(slot)
            cells = self._running_cells
            cells[NODE][slot], cells[END][slot] = node, booking.end
            cells[OWNER][slot], cells[PRIVATE][slot] = owner, private
            for resource, amount in amounts.items():
                cells[AMOUNTS + resource][slot] = amount
            if self._is_snapshot:
                # The original still has this node's set.
                self.occupants[node] = self.occupants[node].copy()
            self.occupants[node][booking] = None
            self._take(node, amounts, booking, 1)

    def release(self, booking: Booking) -> None:
        cells = self._running_cells
        for (node, amounts), slot in zip(booking.pieces.items(), booking.slots, strict=True):
            cells[END][slot], cells[OWNER][slot] = FOREVER, 0
            for resource in amounts:
                cells[AMOUNTS + resource][slot] = 0
            del self.occupants[node][booking]
            self._take(node, amounts, booking, -1)
        if booking.quotas:
            self.quotas.give_back(booking, booking.quotas)
        if booking.access.private:
            self._count_private(-1)
        self._spare_slots += booking.slots
        booking.slots = []
        self.version += 1

    def _count_private(self, change: int) -> None:
        if change:
            self._private_bookings += change
            self._private_pieces = None

    def _new_slot(self) -> int:
        if self.slots_used == self._running.shape[1]:
            self._running = grown(self._running, 0, self.slots_used + 16)
            self._running_cells = row_views(self._running)
        self.slots_used += 1
        return self.slots_used - 1

    def _take(self, node: int, amounts: dict[int, int], booking: Booking, sign: int) -> None:
        for resource, amount in amounts.items():
            self._free_cells[resource][node] -= sign * amount
        if pieces := self._reserved_on.get(node):
            self._levels.clear()
            for piece in pieces:
                if self.reserved[START, piece] < max(booking.end, self.now + 1):
                    for resource, amount in amounts.items():
                        self._slack[resource, piece] -= sign * amount
        else:
            for level, cells in self._levels.values():
                if not cells:
                    cells += row_views(level)
                for resource, amount in amounts.items():
                    cells[resource][node] -= sign * amount
        if node in self.windows.partial:
            self.windows.count_use(
                self._window_use, node, amounts, booking.end, booking.access, sign
            )

    def reserve(self, booking: Booking) -> None:
        """Keep these resources free from `booking.start`."""
        resources = range(len(self.free))
        head = (booking.start, booking.end, booking.user, booking.access.private)
        columns = np.array(
            [
                (node, *head, *[amounts.get(resource, 0) for resource in resources])
                for node, amounts in booking.pieces.items()
            ],
            np.int64,
        ).T
        slack = self._free_at(booking.start).take(columns[NODE], axis=1) - columns[AMOUNTS:]
        self._give_way(booking, -1)
        self._first_piece[booking] = self.reserved.shape[1]
        for piece, node in enumerate(booking.pieces, self.reserved.shape[1]):
            self._reserved_on.setdefault(node, []).append(piece)
        if self.reserved.size:
            columns = np.concatenate((self.reserved, columns), axis=1)
            slack = np.concatenate((self._slack, slack), axis=1)
        self.reserved, self._slack = columns, slack
        self.job_reservations.append(booking)
        self._count_private(booking.access.private)
        self.quotas.reserve(booking.quotas, booking.start, booking.end)
        insort(self._reservation_starts, booking.start)
        self._levels.clear()

    def unreserve(self, booking: Booking) -> None:
        for piece, node in enumerate(booking.pieces, self._first_piece.pop(booking)):
            self._reserved_on[node].remove(piece)
            self.reserved[START:, piece] = 0
            self.reserved[START : END + 1, piece] = FOREVER
        self._give_way(booking, 1)
        self.job_reservations.remove(booking)
        self._count_private(-booking.access.private)
        self.quotas.unreserve(booking.quotas, booking.start, booking.end)
        self._reservation_starts.remove(booking.start)
        self._levels.clear()

    def _give_way(self, booking: Booking, sign: int) -> None:
        """Correct the slack of the reservations that begin during this one."""
        for node, amounts in booking.pieces.items() if self._reserved_on else ():
            for other in self._reserved_on.get(node, ()):
                if booking.start <= self.reserved[START, other] < booking.end:
                    for resource, amount in amounts.items():
                        self._slack[resource, other] += sign * amount

    def drop_job_reservations(self) -> None:
        self.quotas.drop_reservations()
        self._count_private(-sum(each.access.private for each in self.job_reservations))
        self.job_reservations, self._reservation_starts = [], []
        self._reserved_on, self._first_piece, self._levels = {}, {}, {}
        self.reserved = self._none_reserved
        self._slack = self._none_reserved[AMOUNTS:]

    def available(
        self, start: int, end: int, access: Access, vacancy: Vacancy | None = None, limit: int = 0
    ) -> Ints:
        """The least that is free at any moment of the span. Do not write to the result.

        `limit` is the latest that the job may end, if that is after its planned `end`. It may
        then delay another job, but it must not run into a reservation window.
        """
        windows, nodes = self.windows, self.free.shape[1]
        kept = windows.kept_from(start, limit or end, access, nodes) if windows.all else None
        level = self.unreserved(start, end, vacancy, kept)
        if kept and len(kept.partial) and start <= self.now:
            held = np.minimum(windows.amount, self._window_use).take(kept.partial, axis=1)
            level = level.copy()
            np.add.at(level.T, windows.node.take(kept.partial), held.T)
        if strangers := self.strangers(access, vacancy.leaving if vacancy else ()):
            node, begins, ends = strangers
            level = level.copy()
            level[PROCS].put(node.compress((begins < end) & (ends > start)), 0)
        return level

    def unreserved(
        self, start: int, end: int, vacancy: Vacancy | None = None, kept: Kept | None = None
    ) -> Ints:
        """As `available`, for a job that only the windows in `kept` keep out."""
        if vacancy or start > self.now:
            level = vacancy.added_to(self._free_at(start)) if vacancy else self._free_at(start)
            level = self._least(level, start, end, vacancy)
            return np.subtract(level, kept.amounts, out=level) if kept else level
        count = bisect_left(self._reservation_starts, end)
        if not (count or kept):
            return self.free
        if (known := self._levels.get(key := (count, kept.number if kept else 0))) is None:
            # Each must be corrected at every start.
            if len(self._levels) >= _MOST_LEVELS:
                self._levels.clear()
            level = self._least(self.free.copy(), start, end)
            if kept:
                level -= kept.amounts
            known = self._levels[key] = level, []
        return known[0]

    def _least(self, level: Ints, start: int, end: int, vacancy: Vacancy | None = None) -> Ints:
        """Lower `level`, in place, to what the reservations that begin in the span leave."""
        if not self.job_reservations:
            return level
        begins = self.reserved[START]
        pieces = ((begins >= start) & (begins < end)).nonzero()[0]
        nodes = self.reserved[NODE].take(pieces)
        slack = self._slack.take(pieces, axis=1)
        if vacancy:
            self._add_vacated(slack, nodes, begins.take(pieces), vacancy)
        for resource in range(len(level)):
            np.minimum.at(level[resource], nodes, slack[resource])
        return level

    def _add_vacated(self, slack: Ints, nodes: Ints, begins: Ints, vacancy: Vacancy) -> None:
        """Add to the slack of some reserved pieces what the vacancy would leave them."""
        place = np.zeros(self.free.shape[1], np.int64)
        place[nodes] = np.arange(1, len(nodes) + 1)
        cells = vacancy.cells.compress(place.take(vacancy.cells[1]), axis=1)
        cells[1], columns = place.take(cells[1]) - 1, place.take(nodes) - 1
        vacated = np.zeros(len(nodes), np.bool_)
        vacated[cells[1]] = True
        for begin in set(begins.compress(vacated.take(columns)).tolist()):
            freed = Vacancy(cells, ()).added_to(np.zeros_like(slack), begin * (begin > self.now))
            slack += freed.take(columns, axis=1) * (begins == begin)

    def _free_at(self, time: int) -> Ints:
        level = (self._vacated_by(time) if time > self.now else self.free).copy()
        if self.job_reservations:
            active = (self.reserved[START] <= time) & (self.reserved[END] > time)
            apply_to(level, self.reserved.compress(active, axis=1), np.subtract)
        return level

    def _vacated_by(self, time: int) -> Ints:
        """What is free then, but for reservations. Placing a job and reserving it both ask."""
        if self._vacated[0] != (asked := (self.stamp, time)):
            level = self.free.copy()
            apply_to(level, self.ended_by(time), np.add)
            if self.outside_count and time >= self.now + self.outside_lasts:
                level += self.outside
            self._vacated = asked, level
        return self._vacated[1]

    def ended_by(self, time: int) -> Ints:
        """The running pieces that end by then. Do not write to the result."""
        state, horizon, pieces = self._soonest
        if state != (self.version, self._booked) or time > horizon:
            pieces = self._running.compress(self._running[END, : self.slots_used] <= time, axis=1)
            self._soonest = (self.version, self._booked), time, pieces
            return pieces
        return pieces.compress(pieces[END] <= time, axis=1)

    def running_on(self, nodes: Mask) -> Ints:
        return self._running.compress(nodes.take(self._running[NODE, : self.slots_used]), axis=1)

    def ends(self) -> Ints:
        """Those of the running pieces, in order."""
        if self._ends[0] != (state := (self.version, self._booked)):
            self._ends = state, np.sort(self._running[END, : self.slots_used])
        return self._ends[1]

    def procs_freed_before(self, time: int) -> int:
        """The most processors that can have come free, on any nodes, before then."""
        running = self._running[:, : self.slots_used]
        outside = int(self.outside[PROCS].sum()) if self.outside_count else 0
        return outside + int(running[AMOUNTS + PROCS].dot(running[END] < time))

    def lasting(self, duration: int, access: Access) -> Ints:
        """The nodes' sizes, less the windows that such a job can never get past."""
        obstacles = self.windows.obstacles(self.now, duration, access)
        return self.capacity_beside(frozenset.intersection(*obstacles))

    def capacity_beside(self, windows: frozenset[int]) -> Ints:
        """Do not write to the result."""
        if not windows:
            return self.capacity
        if (level := self._beside.get(key := (self.version, windows))) is None:
            if len(self._beside) >= _MOST_LEVELS:
                self._beside.clear()
            level = self._beside[key] = self.capacity.copy()
            pieces = self.windows.pieces_of(windows).nonzero()[0]
            kept = self.windows.amount.take(pieces, axis=1)
            np.subtract.at(level.T, self.windows.node.take(pieces), kept.T)
        return level

    def strangers(
        self, access: Access, leaving: Iterable[Booking] = ()
    ) -> tuple[Ints, Ints, Ints] | None:
        """The node, start and end of the pieces with which this job may not share a node."""
        if not (access.owner or self._private_bookings):
            return None
        gone = [slot for booking in leaving for slot in booking.slots]
        if (pieces := None if access.owner or gone else self._private_pieces) is None:
            running = self._running[:AMOUNTS, : self.slots_used]
            pieces = np.concatenate((running, self.reserved[:AMOUNTS]), axis=1)
            pieces[OWNER, gone] = 0
            apart = (pieces[OWNER] != 0) & (pieces[OWNER] != access.owner)
            if not access.private:
                apart &= (pieces[PRIVATE] != 0) | self.one_user.take(pieces[NODE])
            pieces = pieces[:OWNER].compress(apart, axis=1)
            if not (access.owner or gone):
                self._private_pieces = pieces
        return pieces[NODE], pieces[START], np.maximum(pieces[END], self.now + 1)

    def held_by(self, owner: int) -> tuple[Ints, Ints]:
        """The owner's running jobs and processors on each node."""
        own = self._running.compress(self._running[OWNER] == owner, axis=1)
        size = self.free.shape[1]
        procs = np.bincount(own[NODE], own[AMOUNTS + PROCS], size).astype(np.int64)
        return np.bincount(own[NODE], minlength=size), procs

    def shortest_alike(self, duration: int, wclimit: int, access: Access) -> tuple[int, int]:
        """The least duration and limit of a job that, starting now, meets all that this does."""
        now, starts = self.now, self._reservation_starts
        count = bisect_left(starts, now + duration) if starts else 0
        duration = max(starts[count - 1] - now, 0) + 1 if count else 1
        if not (access.grants and access.timed):
            starts = self.windows.starts
            count = bisect_left(starts, now + wclimit) if starts else 0
            wclimit = max(starts[count - 1] - now, 0) + 1 if count else 1
        return duration, wclimit

    def next_claims(self, after: int) -> Ints:
        """For each node, when a reservation next needs what is free on it now."""
        first = np.full(self.free.shape[1], FOREVER, np.int64)
        if self.job_reservations:
            node, start = self.reserved[NODE], self.reserved[START]
            bites = (start >= after) & (self._slack[PROCS] < self.free[PROCS].take(node))
            np.minimum.at(first, node[bites], start[bites])
        if self.windows.all:
            np.minimum.at(first, self.windows.node, self.windows.next_starts(after))
        return first
