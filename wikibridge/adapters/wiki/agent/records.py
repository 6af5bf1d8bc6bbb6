"""An agent's records, written once for each change and kept in the order of their changes."""

import math
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

MEMORY_SECONDS = 600
"""How long it allows for a client that has not yet seen a removal, or a step of the clock."""


class _Change(NamedTuple):
    at: float
    """On the monotonic clock."""
    record: bytes


class RecordTable:
    """Answers queries for what changed after a time, whatever the wall clock has done since.

    Changes are timed on the monotonic clock. A client may have taken the time in its query from
    the wall clock before a step or after it, so a change counts as made at the later of the two.

    The protocol cannot say that something is gone, except by leaving it out of a full listing.
    So what is gone leaves a tombstone record, for pushes and for queries with a time.
    """

    def __init__(self) -> None:
        self._listed: dict[str, bytes] = {}
        self._changes: dict[str, _Change] = {}
        self._tombstones: dict[str, float] = {}
        self._unsent: dict[str, bytes] = {}
        self._last_offset = self._offset = self._hold_offset_until = -math.inf
        """How far the wall clock is ahead of the monotonic one, or was before a step back."""

    def now(self) -> int:
        """Return the time for a record that changes now, and notice a step of the clock."""
        steady, wall = time.monotonic(), time.time()
        offset = wall - steady
        if offset < self._last_offset - 0.5:
            self._hold_offset_until = steady + MEMORY_SECONDS
        self._offset = max(offset, self._offset) if steady < self._hold_offset_until else offset
        self._last_offset = offset
        return int(wall)

    def put(self, name: str, record: bytes) -> None:
        self._listed[name] = record
        self._tombstones.pop(name, None)
        self._note(name, record)

    def drop(self, name: str, tombstone: bytes, *, listed: bool = False) -> None:
        """If `listed`, full listings have the tombstone too, for as long as it lasts."""
        if listed:
            self._listed[name] = tombstone
        else:
            self._listed.pop(name, None)
        self._tombstones.pop(name, None)
        self._note(name, tombstone)
        self._tombstones[name] = now = time.monotonic()
        horizon = now - MEMORY_SECONDS
        for old in list(takewhile(lambda each: self._tombstones[each] < horizon, self._tombstones)):
            del self._tombstones[old], self._changes[old]
            self._listed.pop(old, None)
            self._unsent.pop(old, None)

    def query(self, since: int, names: Sequence[str] = ()) -> list[bytes]:
        """The records changed after a second. They need no push after this."""
        self.now()
        first = since + 1 - self._offset if since else -math.inf
        if names:
            known = (self._changes[name] for name in dict.fromkeys(names) if name in self._listed)
            return [change.record for change in known if change.at >= first]
        if not since:
            self._unsent.clear()
            return list(self._listed.values())
        recent = list(takewhile(lambda item: item[1].at >= first, reversed(self._changes.items())))
        for name, _ in recent:
            self._unsent.pop(name, None)
        return [change.record for _, change in reversed(recent)]

    def take_unsent(self) -> tuple[bytes, ...]:
        records = tuple(self._unsent.values())
        self._unsent.clear()
        return records

    def _note(self, name: str, record: bytes) -> None:
        self._changes.pop(name, None)
        self._changes[name] = _Change(time.monotonic(), record)
        self._unsent[name] = record
