"""Reservation windows: nodes set aside for a time, and who may use them."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS

Obstacles: TypeAlias = frozenset[frozenset[int]]
Spans: TypeAlias = tuple[Ints, Ints, Ints, Ints]

_NO_OBSTACLES: Obstacles = frozenset([frozenset()])
_START, _END, _WINDOW = range(3)
_MOST_CACHED = 2048
_MOST_CACHED_CELLS = 400_000
REPEATS_WITHIN = 8 * 86400
"""Recurring windows have shown every gap that they leave within this long."""


class ReservationWindow(Struct, frozen=True):
    """One period of a reservation, which may recur. The periods of one name never overlap."""

    name: str
    start: int
    end: int
    nodes: Ints
    amounts: dict[int, Ints] | None = None
    """By resource, what it keeps on each of the nodes; None keeps them whole."""
    later: tuple[tuple[int, int], ...] = ()
    """The start and end of each time that it recurs."""
    listed: int = 0
    """How many of those are shown, and open to the jobs that must run inside."""

    @property
    def periods(self) -> tuple[tuple[int, int], ...]:
        return ((self.start, self.end), *self.later)

    def during(self, start: int, end: int) -> "ReservationWindow":
        return replace(self, start=start, end=end, later=(), listed=0)

    @property
    def kept(self) -> Mapping[int, Ints | int]:
        return self.amounts if self.amounts else {PROCS: PLENTY}


class Grant(Struct, frozen=True):
    name: str
    overlap: int = FOREVER
    """The most seconds that the job may spend inside."""
    affinity: int = 1
    """1 draws the job to these nodes, -1 makes them its last resort."""
    owns: bool = False
    """It may preempt the other jobs inside."""


class Access(Struct, frozen=True, cache_hash=True, dict=True):
    """All that the planner knows of the job that is asking."""

    grants: tuple[Grant, ...] = ()
    owner: int = 0
    """Its user's number, if some nodes may be open to that user alone; otherwise 0."""
    private: bool = False
    """It shares nodes only with its owner's jobs."""

    @cached_property
    def timed(self) -> bool:
        """Whether some window admits the job only for a while."""
        return any(grant.overlap < FOREVER for grant in self.grants)

    @cached_property
    def by_name(self) -> Mapping[str, Grant]:
        return {grant.name: grant for grant in self.grants}

    @cached_property
    def anonymous(self) -> "Access":
        """All that matters to windows, so that users share their answers."""
        return Access(self.grants)

    def admitted(self, name: str) -> bool:
        return name in self.by_name

    def owns(self, name: str) -> bool:
        return name in self.by_name and self.by_name[name].owns


class Kept(NamedTuple):
    number: int
    """No other of these windows' answers has it."""
    amounts: Ints
    """By resource and node."""
    partial: Ints
    """The pieces that keep only a share, which admitted jobs may be holding already."""


class ReservationWindows:
    """Every window in columns: as one piece for each of its nodes, and as its periods.

    A question is put to the periods, and the answer spread over the pieces. So a window that
    recurs for a year costs hardly more than one that does not.
    """

    def __init__(self, windows: Sequence[ReservationWindow], resources: int) -> None:
        self.given = sorted(windows, key=lambda window: window.start)
        listed = (w.during(*period) for w in self.given for period in w.periods[: w.listed + 1])
        self.all = sorted(listed, key=lambda window: window.start)
        """The listed periods, each as a window of its own."""
        self._endless = np.array([window.end >= FOREVER for window in self.given], np.bool_)
        self._recurs = np.array([bool(window.later) for window in self.given], np.bool_)
        self._is_partial = np.array([bool(window.amounts) for window in self.given], np.bool_)
        self.recur = bool(self._recurs.any())
        self.lasting = self.recur or bool(self._endless.any())
        """Whether a job may be too long ever to get past them."""

        self._sizes = np.array([len(window.nodes) for window in self.given], np.int64)
        self._firsts = self._sizes.cumsum() - self._sizes
        self.owner: Ints = np.repeat(np.arange(len(self.given)), self._sizes)
        """For each piece, its window's place in `given`."""
        self.node: Ints = np.concatenate([np.zeros(0, np.int64), *(w.nodes for w in self.given)])
        self.amount: Ints = np.zeros((resources, len(self.node)), np.int64)
        self.partial: dict[int, list[tuple[int, ReservationWindow]]] = {}
        """By node, the pieces that keep only a share of it, each with its window."""
        last_end: dict[str, int] = {}
        periods = []
        for number, (window, first) in enumerate(
            zip(self.given, self._firsts.tolist(), strict=True)
        ):
            previous_end = last_end.get(window.name, 0) if window.amounts else 0
            periods += [(*period, number, previous_end) for period in window.periods]
            last_end[window.name] = window.end
            for resource, amounts in window.kept.items():
                self.amount[resource, first : first + len(window.nodes)] = amounts
            if window.amounts:
                for piece, node in enumerate(window.nodes.tolist(), first):
                    self.partial.setdefault(node, []).append((piece, window))
        periods.sort()
        self.starts = [period[0] for period in periods]
        self._ends = sorted(period[_END] for period in periods)
        self._periods: Ints = np.array(periods, np.int64).reshape(-1, 4).T.copy()
        self._by_access: dict[Access, tuple[Ints, Ints]] = {}
        self._kept: dict[tuple[int, int, Access, int], Kept | None] = {}
        self._by_barring: dict[tuple[bytes, int], Kept | None] = {}
        self._numbers = count(1)
        self._affinities: dict[tuple[int, int, Access, int], Ints] = {}
        self._obstacles: dict[tuple[int, int, Access], Obstacles] = {}
        self._closed: dict[Hashable, Spans] = {}
        self._closed_cells = 0

    def _terms(self, access: Access) -> tuple[Ints, Ints]:
        """For each window: how long the job may be inside a period, and its affinity."""
        if (terms := self._by_access.get(access := access.anonymous)) is None:
            if len(self._by_access) >= _MOST_CACHED:
                self._by_access.clear()
            found = [access.by_name.get(window.name) for window in self.given]
            terms = self._by_access[access] = (
                np.array([grant.overlap if grant else 0 for grant in found], np.int64),
                np.array([grant.affinity if grant else 0 for grant in found], np.int64),
            )
        return terms

    def _crossed(self, start: int, end: int, allowed: Ints) -> Ints:
        """The periods that the span overlaps for longer than their windows allow."""
        begins, ends, window, previous_end = self._periods[:, : bisect_left(self.starts, end)]
        overlap = np.minimum(ends, end) - np.maximum(begins, start)
        # A partial window keeps its share once, however many of its periods the job spans.
        crossed: Mask = (overlap > allowed.take(window)) & (previous_end <= start)
        return crossed.nonzero()[0]

    def _windows_of(self, periods: Ints) -> Mask:
        windows = np.zeros(len(self.given), np.bool_)
        windows[self._periods[_WINDOW].take(periods)] = True
        return windows

    def _barring(self, start: int, end: int, access: Access) -> Mask:
        return self._windows_of(self._crossed(start, end, self._terms(access)[0]))

    def in_the_way(self, start: int, end: int, access: Access) -> Mask:
        """The pieces that keep such a job out."""
        return self._barring(start, end, access).take(self.owner)

    def kept_from(self, start: int, end: int, access: Access, nodes: int) -> Kept | None:
        """What the windows in the way keep. A cycle asks this of few spans, many times over."""
        access = access.anonymous
        key = (start, end if access.timed else bisect_left(self.starts, end), access, nodes)
        if key not in self._kept:
            if len(self._kept) >= _MOST_CACHED:
                self._kept, self._by_barring = {}, {}
            barring = self._barring(start, end, access)
            if (same := (barring.tobytes(), nodes)) not in self._by_barring:
                if len(self._by_barring) * nodes > _MOST_CACHED_CELLS:
                    self._kept, self._by_barring = {}, {}
                self._by_barring[same] = self._sum(barring, nodes) if barring.any() else None
            self._kept[key] = self._by_barring[same]
        return self._kept[key]

    def _sum(self, windows: Mask, nodes: int) -> Kept:
        pieces = windows.take(self.owner).nonzero()[0]
        amounts = np.zeros((len(self.amount), nodes), np.int64)
        np.add.at(amounts.T, self.node.take(pieces), self.amount.take(pieces, axis=1).T)
        partial = (windows & self._is_partial).take(self.owner).nonzero()[0]
        return Kept(next(self._numbers), amounts, partial)

    def period_in_the_way(
        self, number: int, start: int, end: int, access: Access
    ) -> ReservationWindow:
        """The first one of the window at this place in `given`, which must be in the way."""
        periods = self._periods.take(self._crossed(start, end, self._terms(access)[0]), axis=1)
        begin, stop = periods[:_WINDOW, periods[_WINDOW] == number][:, 0].tolist()
        return self.given[number].during(begin, stop)

    def affinity(self, start: int, end: int, access: Access, nodes: int) -> Ints:
        """The job's affinity to each node during the span. Do not write to the result."""
        key = (start, bisect_left(self.starts, end), access.anonymous, nodes)
        if (affinity := self._affinities.get(key)) is None:
            if len(self._affinities) * (nodes + 200) > _MOST_CACHED_CELLS:
                self._affinities.clear()
            met = self._windows_of(self._crossed(start, end, np.zeros_like(self._sizes)))
            pull = (self._terms(access)[1] * met).take(self.owner)
            affinity = self._affinities[key] = np.zeros(nodes, np.int64)
            affinity[self.node[pull > 0]] = 1
            affinity[self.node[pull < 0]] = -1
        return affinity

    def next_starts(self, after: int) -> Ints:
        """For each piece, when a period next begins."""
        first, skipped = np.full(len(self.given), FOREVER), bisect_left(self.starts, after)
        np.minimum.at(first, self._periods[_WINDOW, skipped:], self._periods[_START, skipped:])
        starts: Ints = first.take(self.owner)
        return starts

    def obstacles(self, now: int, duration: int, access: Access) -> Obstacles:
        """What such a job meets however long it waits: one of these sets of windows."""
        if not self.lasting:
            return _NO_OBSTACLES
        # Time only moves the end of a node's life closer, and for that a minute will do.
        key = (now // 60, duration, access.anonymous)
        if (found := self._obstacles.get(key)) is None:
            if len(self._obstacles) >= _MOST_CACHED:
                self._obstacles.clear()
            endless = self._barring(now, now + duration, access) & self._endless
            sets: list[frozenset[int]] = []
            for start in [now, *self.openings(now, now + REPEATS_WITHIN, access).tolist()]:
                end = start + min(duration, 2 * REPEATS_WITHIN)
                recurring = self._barring(start, end, access) & self._recurs
                met = frozenset((recurring | endless).nonzero()[0].tolist())
                if not any(other <= met for other in sets):
                    sets = [*(other for other in sets if not met <= other), met]
                if not recurring.any():
                    break
            found = self._obstacles[key] = frozenset(sets)
        return found

    def longest_gap(self, now: int, access: Access) -> int:
        """The longest that such a job can run, at some time, without meeting a recurring window."""

        def too_long(duration: int) -> bool:
            met = self.obstacles(now, duration, access)
            return any(self._recurs[number] for windows in met for number in windows)

        if not (self.recur and too_long(2 * REPEATS_WITHIN)):
            return FOREVER
        return bisect_left(range(2 * REPEATS_WITHIN), True, key=too_long) - 1

    def pieces_of(self, windows: frozenset[int]) -> Mask:
        chosen = np.zeros(len(self.given), np.bool_)
        chosen[list(windows)] = True
        return chosen.take(self.owner)

    def openings(self, after: int, until: int, access: Access) -> Ints:
        """When recurring windows stop keeping the job out, in order."""
        _, ends, window, _ = self._periods[:, : bisect_left(self.starts, until)]
        times = ends - self._terms(access)[0].take(window)
        return np.unique(times[(times > after) & self._recurs.take(window)])

    def closed_spans(
        self, now: int, duration: int, access: Access, after: int, until: int
    ) -> Spans:
        """The node, start, end and amounts of each span in which such a job cannot be there.

        Of recurring windows it has only the periods between `after` and `until`. Do not write to
        the result.
        """
        always = frozenset.intersection(*self.obstacles(now, duration, access))
        periods = bisect_right(self._ends, after), bisect_left(self.starts, until)
        key = duration, access.anonymous, always, periods
        if (spans := self._closed.get(key)) is None:
            spans = self._closed_spans(duration, access, always, after, until)
            self._closed_cells += spans[3].size + 100
            if self._closed_cells > _MOST_CACHED_CELLS:
                self._closed, self._closed_cells = {}, 0
            else:
                self._closed[key] = spans
        return spans

    def _closed_spans(
        self, duration: int, access: Access, always: frozenset[int], after: int, until: int
    ) -> Spans:
        allowed = self._terms(access)[0]
        begins, ends, window, _ = self._periods
        barred = np.minimum(ends - begins, duration) > allowed.take(window)
        once = np.zeros(0, np.int64)
        if self.recur:
            once = np.array([number for number in always if self._recurs[number]], np.int64)
            wanted = (ends > after) & (begins < until) & ~np.isin(window, once)
            barred &= wanted | ~self._recurs.take(window)
        begins, ends, window, _ = self._periods.compress(barred, axis=1)
        begins = begins + allowed.take(window)
        ends = np.maximum(
            np.where(ends < FOREVER, ends - allowed.take(window), FOREVER), begins + 1
        )
        # One that the job can never get past is as good as endless.
        window = np.concatenate((window, once))
        begins = np.concatenate((begins, np.zeros_like(once)))
        ends = np.concatenate((ends, np.full_like(once, FOREVER)))
        sizes = self._sizes.take(window)
        shift = self._firsts.take(window) - sizes.cumsum() + sizes
        pieces = shift.repeat(sizes) + np.arange(sizes.sum())
        amounts = self.amount.take(pieces, axis=1)
        return self.node.take(pieces), begins.repeat(sizes), ends.repeat(sizes), amounts

    def count_use(
        self, used: Ints, node: int, amounts: dict[int, int], end: int, access: Access, sign: int
    ) -> None:
        """Add a job to `used`: one that a partial window admits draws on that share first."""
        for piece, window in self.partial.get(node, ()):
            if end > window.start and access.admitted(window.name):
                for resource, amount in amounts.items():
                    used[resource, piece] += sign * amount
