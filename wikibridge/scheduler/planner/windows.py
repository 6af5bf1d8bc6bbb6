"""Reservation windows: nodes set aside for a time, and who may use them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS

_MOST_CACHED = 2048


class ReservationWindow(Struct, frozen=True):
    """One period of a reservation. The periods of one name never overlap."""

    name: str
    start: int
    end: int
    nodes: Ints
    amounts: dict[int, Ints] | None = None
    """By resource, what it keeps on each of the nodes; None keeps them whole."""

    @property
    def kept(self) -> Mapping[int, Ints | int]:
        return self.amounts if self.amounts else {PROCS: PLENTY}


class Grant(Struct, frozen=True):
    name: str
    overlap: int = FOREVER
    """The most seconds that the job may spend inside."""
    affinity: int = 1
    """1 draws the job to these nodes, -1 makes them its last resort."""


class Access(Struct, frozen=True, cache_hash=True, dict=True):
    """All that the planner knows of the job that is asking."""

    grants: tuple[Grant, ...] = ()
    owner: int = 0
    """Its user's number, where nodes are shared by user; otherwise 0."""
    private: bool = False
    """It shares nodes only with its owner's jobs."""

    @cached_property
    def timed(self) -> bool:
        """Whether some window admits the job only for a while."""
        return any(grant.overlap < FOREVER for grant in self.grants)

    @cached_property
    def by_name(self) -> Mapping[str, Grant]:
        return {grant.name: grant for grant in self.grants}

    def admitted(self, name: str) -> bool:
        return name in self.by_name


class ReservationWindows:
    """Every window, cut into one piece for each node and laid out in columns."""

    def __init__(self, windows: Sequence[ReservationWindow], resources: int) -> None:
        self.all = sorted(windows, key=lambda window: window.start)
        self.starts = sorted({window.start for window in windows})
        self.endless = any(window.end >= FOREVER for window in windows)
        sizes = [len(window.nodes) for window in self.all]
        self.owner: Ints = np.repeat(np.arange(len(sizes)), sizes)
        self.node: Ints = np.concatenate([np.zeros(0, np.int64), *(f.nodes for f in self.all)])
        self.start = self._spread([window.start for window in self.all])
        self.end = self._spread([window.end for window in self.all])
        self.amount: Ints = np.zeros((resources, len(self.node)), np.int64)
        self._partial: dict[int, list[tuple[int, ReservationWindow]]] = {}
        self._by_access: dict[Access, tuple[Ints, Ints]] = {}
        last_end: dict[str, int] = {}
        previous_ends, first = [], 0
        for window, size in zip(self.all, sizes, strict=True):
            previous_ends.append(last_end.get(window.name, 0) if window.amounts else 0)
            last_end[window.name] = window.end
            for resource, amounts in window.kept.items():
                self.amount[resource, first : first + size] = amounts
            if window.amounts:
                for piece, node in enumerate(window.nodes.tolist(), first):
                    self._partial.setdefault(node, []).append((piece, window))
            first += size
        self._previous_end = self._spread(previous_ends)

    def _spread(self, values: Sequence[int]) -> Ints:
        return np.array(values, np.int64).take(self.owner)

    def terms(self, access: Access) -> tuple[Ints, Ints]:
        """For each piece: how long the job may be inside, and its affinity."""
        if (terms := self._by_access.get(access)) is None:
            if len(self._by_access) >= _MOST_CACHED:
                self._by_access.clear()
            found = [access.by_name.get(window.name) for window in self.all]
            terms = self._by_access[access] = (
                self._spread([grant.overlap if grant else 0 for grant in found]),
                self._spread([grant.affinity if grant else 0 for grant in found]),
            )
        return terms

    def overlap(self, start: int, end: int) -> Ints:
        seconds: Ints = np.minimum(self.end, end) - np.maximum(self.start, start)
        return seconds

    def in_the_way(self, start: int, end: int, access: Access) -> Mask:
        # A partial window keeps its share once, however many of its periods the job spans.
        return (self.overlap(start, end) > self.terms(access)[0]) & (self._previous_end <= start)

    def count_use(
        self, used: Ints, node: int, amounts: dict[int, int], end: int, access: Access, sign: int
    ) -> None:
        """Add a job to `used`: one that a partial window admits draws on that share first."""
        for piece, window in self._partial.get(node, ()):
            if end > window.start and access.admitted(window.name):
                for resource, amount in amounts.items():
                    used[resource, piece] += sign * amount
