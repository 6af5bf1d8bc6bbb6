"""Reads the history of finished jobs, in either store. This is safe while a daemon writes it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from wikibridge.daemon.database import Location, reading_state
from wikibridge.scheduler import FinishedJob
from wikibridge.storage.database import Connection


def read_history(location: Location, since: int = 0) -> Iterator[FinishedJob]:
    """Yield the jobs that ended at or after `since`, oldest first. Raises StoreError."""
    with reading_state(location) as database:
        if database:
            yield from _select(database, 'WHERE "end" >= ? ORDER BY "end", rowid', since)


def query_history(location: Location, sql: str, *values: object) -> list[Any]:
    """Return the rows of a query on `finished`, whose columns are FinishedJob's fields.

    Write what both SQLite and PostgreSQL understand. It blocks, so the daemon calls it in a thread.
    """
    with reading_state(location) as database:
        return list(database.execute(sql, values)) if database else []


def latest(database: Connection, count: int) -> list[FinishedJob]:
    """Return the jobs that were stored last, oldest first."""
    return list(_select(database, "ORDER BY rowid DESC LIMIT ?", count))[::-1]


def _select(database: Connection, clauses: str, value: int) -> Iterator[FinishedJob]:
    """A field that a file of an earlier version has no column for takes its default."""
    rows = database.execute(f"SELECT * FROM finished {clauses}", [value])
    names = [column[0] for column in rows.description]
    for row in rows:
        yield msgspec.convert(dict(zip(names, row, strict=True)), FinishedJob, strict=False)
