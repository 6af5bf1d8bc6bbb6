"""Reads the history of finished jobs. This is safe while a daemon writes it."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from wikibridge.daemon.database import SCHEMA
from wikibridge.scheduler import FinishedJob
from wikibridge.storage.database import reading


def read_history(path: Path, since: int = 0) -> Iterator[FinishedJob]:
    """Yield the jobs that ended at or after `since`, oldest first. Raises StoreError."""
    with reading(path, SCHEMA) as database:
        yield from _select(database, 'WHERE "end" >= ? ORDER BY "end"', since)


def query_history(path: Path, sql: str, *values: object) -> list[Any]:
    """Return the rows of a query on `finished`, whose columns are FinishedJob's fields.

    SQLite lets other threads run meanwhile, so the daemon calls this from a worker thread.
    """
    if not path.exists():
        return []
    with reading(path, SCHEMA) as database:
        return database.execute(sql, values).fetchall()


def latest(database: sqlite3.Connection, count: int) -> list[FinishedJob]:
    """Return the jobs that were stored last, oldest first."""
    return list(_select(database, "ORDER BY rowid DESC LIMIT ?", count))[::-1]


def _select(database: sqlite3.Connection, clauses: str, value: int) -> Iterator[FinishedJob]:
    """A field that a file of an earlier version has no column for takes its default."""
    rows = database.execute(f"SELECT * FROM finished {clauses}", [value])
    names = [column[0] for column in rows.description]
    for row in rows:
        yield msgspec.convert(dict(zip(names, row, strict=True)), FinishedJob, strict=False)
