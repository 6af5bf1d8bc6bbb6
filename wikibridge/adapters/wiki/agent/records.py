"""An agent's records, written once for each change and kept in the order of their changes."""

import time
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

FAREWELL_SECONDS = 600


class _Entry(NamedTuple):
    updated: int
    record: bytes


class RecordTable:
    """The protocol cannot say that something is gone, except by leaving it out of a full listing.

    So what is gone leaves a farewell record, for pushes and for queries with a time.
    """

    def __init__(self) -> None:
        self._listed: dict[str, bytes] = {}
        self._changes: dict[str, _Entry] = {}
        self._farewells: dict[str, int] = {}
        self._unsent: dict[str, bytes] = {}
        self._latest = 0

    def now(self) -> int:
        """The time for a record that changes now. It never runs backwards."""
        self._latest = max(self._latest, int(time.time()))
        return self._latest

    def put(self, name: str, record: bytes) -> None:
        self._listed[name] = record
        self._farewells.pop(name, None)
        self._note(name, record)

    def drop(self, name: str, farewell: bytes) -> None:
        self._listed.pop(name, None)
        self._note(name, farewell)
        self._farewells[name] = self._latest
        horizon = self._latest - FAREWELL_SECONDS
        for old in list(takewhile(lambda each: self._farewells[each] < horizon, self._farewells)):
            del self._farewells[old], self._changes[old]
            self._unsent.pop(old, None)

    def query(self, since: int, names: Sequence[str] = ()) -> list[bytes]:
        """The records changed after a time. They need no push after this."""
        if names:
            known = (self._changes[name] for name in dict.fromkeys(names) if name in self._listed)
            return [entry.record for entry in known if entry.updated > since]
        if not since:
            self._unsent.clear()
            return list(self._listed.values())
        changes = reversed(self._changes.items())
        recent = list(takewhile(lambda change: change[1].updated > since, changes))
        for name, _ in recent:
            self._unsent.pop(name, None)
        return [entry.record for _, entry in reversed(recent)]

    def take_unsent(self) -> tuple[bytes, ...]:
        records = tuple(self._unsent.values())
        self._unsent.clear()
        return records

    def _note(self, name: str, record: bytes) -> None:
        self._changes.pop(name, None)
        self._changes[name] = _Entry(self._latest, record)
        self._unsent[name] = record
