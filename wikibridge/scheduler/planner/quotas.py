"""Amounts that jobs share wherever they run, such as licences, over time."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain
from typing import NamedTuple

from wikibridge.model import Counts, Quota
from wikibridge.scheduler.arrays import FOREVER


class _Draw(NamedTuple):
    start: int
    end: int
    amount: int


class Quotas:
    """What is drawn is counted even for a quota that is not listed, since it may be later."""

    def __init__(self) -> None:
        self.listed: Mapping[str, Quota] = {}
        self.reported: Sequence[Quota] = ()
        """Those of the listed that are the manager's, and not the site's."""
        self.used: dict[str, int] = {}
        self._holders: dict[str, dict[Hashable, _Draw]] = {}
        self._reserved: dict[str, list[_Draw]] = {}
        self._shared: set[str] = set()
        """In a snapshot, the quotas whose holders are still the original's."""

    def snapshot(self) -> "Quotas":
        twin = copy(self)
        twin.used, twin._holders = self.used.copy(), self._holders.copy()
        twin._reserved, twin._shared = {}, set(self._holders)
        return twin

    def relist(self, reported: Sequence[Quota], floating: Sequence[Quota]) -> None:
        self.reported = reported
        self.listed = {quota.name: quota for quota in (*reported, *floating)}

    def take(self, holder: Hashable, draws: Counts, end: int) -> None:
        for name, amount in draws:
            if name in self._shared:
                self._shared.remove(name)
                self._holders[name] = self._holders[name].copy()
            self._holders.setdefault(name, {})[holder] = _Draw(0, end, amount)
            self.used[name] = self.used.get(name, 0) + amount

    def give_back(self, holder: Hashable, draws: Counts) -> None:
        for name, _ in draws:
            self.used[name] -= self._holders[name].pop(holder).amount
            if not self._holders[name]:
                del self._holders[name], self.used[name]

    def reserve(self, draws: Counts, start: int, end: int) -> None:
        for name, amount in draws:
            self._reserved.setdefault(name, []).append(_Draw(start, end, amount))

    def unreserve(self, draws: Counts, start: int, end: int) -> None:
        for name, amount in draws:
            self._reserved[name].remove(_Draw(start, end, amount))

    def drop_reservations(self) -> None:
        self._reserved = {}

    def shortage(self, draws: Counts, now: int, start: int, end: int) -> tuple[Quota, int] | None:
        """The first planned quota with too little free throughout the span, and the amount."""
        for name, amount in draws:
            if (quota := self.listed.get(name)) and quota.planned:
                later = (d.start for d in self._reserved.get(name, ()) if start < d.start < end)
                if any(self._held(name, now, t) + amount > quota.size for t in (start, *later)):
                    return quota, amount
        return None

    def _held(self, name: str, now: int, time: int) -> int:
        held = sum(d.amount for d in self._reserved.get(name, ()) if d.start <= time < d.end)
        if time <= now:
            return held + self.used.get(name, 0)
        return held + sum(d.amount for d in self._holders.get(name, {}).values() if d.end > time)

    def decline(self, name: str, now: int) -> Iterator[tuple[int, float]]:
        """What is drawn now, and from each holder's end on."""
        used = self.used.get(name, 0)
        yield now, used
        for _, end, amount in sorted(self._holders.get(name, {}).values()):
            used -= amount
            yield max(end, now + 1), used

    def changes(self, draws: Counts) -> Iterator[int]:
        """Every time at which some of these planned quotas comes free."""
        return (
            draw.end
            for name, _ in draws
            if (quota := self.listed.get(name)) and quota.planned
            for draw in chain(self._holders.get(name, {}).values(), self._reserved.get(name, ()))
            if draw.end < FOREVER
        )
