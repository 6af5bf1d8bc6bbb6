"""Reads the record of finished jobs. This is safe while a daemon writes it."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from wikibridge.daemon.database import FINISHED_COLUMNS, reading
from wikibridge.scheduler import FinishedJob

_SELECT = f"SELECT {FINISHED_COLUMNS} FROM finished"


def read_history(path: Path, since: int = 0) -> Iterator[FinishedJob]:
    """Yield the jobs that ended at or after `since`, oldest first. Raises StoreError."""
    with reading(path) as database:
        yield from map(
            _job, database.execute(f'{_SELECT} WHERE "end" >= ? ORDER BY "end"', [since])
        )


def query_history(path: Path, sql: str, *values: object) -> list[Any]:
    """Return the rows of a query on `finished`, whose columns are FinishedJob's fields.

    SQLite lets other threads run meanwhile, so the daemon calls this from a worker thread.
    """
    if not path.exists():
        return []
    with reading(path) as database:
        return database.execute(sql, values).fetchall()


def latest(database: sqlite3.Connection, count: int) -> list[FinishedJob]:
    rows = database.execute(f"{_SELECT} ORDER BY rowid DESC LIMIT ?", [count]).fetchall()
    return [_job(row) for row in reversed(rows)]


def _job(row: tuple[object, ...]) -> FinishedJob:
    fields = dict(zip(FinishedJob.__struct_fields__, row, strict=True))
    return msgspec.convert(fields, FinishedJob, strict=False)
