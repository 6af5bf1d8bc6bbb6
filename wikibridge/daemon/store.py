"""Keeps the scheduler's records through restarts and crashes."""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from wikibridge.daemon import history
from wikibridge.daemon.database import (
    FILE_NAME,
    FINISHED_COLUMNS,
    FINISHED_FIELDS,
    SCHEMA,
    without_environment,
)
from wikibridge.errors import StoreError
from wikibridge.model import Job
from wikibridge.scheduler import Changes, FinishedJob, Record, Saved
from wikibridge.storage.database import (
    check_header,
    check_pages,
    open_database,
    reading,
    reporting,
    transaction,
)

RECALLED_JOBS = 20_000
"""How many finished jobs the scheduler is reminded of, for dependencies and predictions."""
PRUNE_STEP = 1000
FULL_CHECK_BYTES = 64 << 20
"""The history in a larger file is not checked at start-up, which would take seconds."""

_PUT = "INSERT INTO records VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET body = excluded.body"
_DROP = "DELETE FROM records WHERE key = ?"
_FINISH = (
    f"INSERT INTO finished ({FINISHED_COLUMNS}) VALUES ({', '.join('?' * len(FINISHED_FIELDS))})"
)
_ENDED_AT = f'SELECT rowid, {FINISHED_COLUMNS} FROM finished WHERE "end" = ?'
_PRUNE = 'DELETE FROM finished WHERE rowid IN (SELECT rowid FROM finished WHERE "end" < ? LIMIT ?)'
_UNSTORABLE = (OverflowError, UnicodeError)
_row = attrgetter(*FINISHED_FIELDS)


class Store:
    """Writes `wikibridge.db`. With no connection, as under SERVERMODE TEST, it writes nothing."""

    def __init__(self, path: Path, connection: sqlite3.Connection | None) -> None:
        self.path = path
        self.problem = ""
        """Why the last write failed. Its changes are kept, and go with the next."""
        self._connection = connection
        self._encode = msgspec.msgpack.Encoder().encode
        self._records: dict[str, Record | None] = {}
        self._finished: list[FinishedJob] = []
        self._retracted: list[FinishedJob] = []

    def write(self, changes: Changes, *, to_disk: bool = False) -> None:
        """Store everything or nothing. Raises StoreError.

        What is written survives the death of this process; with `to_disk`, that of the machine.
        """
        if self._connection is None:
            return
        self._records |= changes.records
        for job in changes.retracted:
            if job in self._finished:
                self._finished.remove(job)
            else:
                self._retracted.append(job)
        self._finished += changes.finished
        if self._records or self._finished or self._retracted:
            try:
                with reporting(self.path, "write"):
                    self._commit(self._connection, to_disk)
            except StoreError as error:
                self.problem = str(error)
                raise
        self._records, self._finished, self._retracted, self.problem = {}, [], [], ""

    def prune(self, before: int) -> bool:
        """Delete some of the jobs that ended before a time, and say whether more may remain."""
        if self._connection is None:
            return False
        with reporting(self.path, "prune"), self._connection:
            return self._connection.execute(_PRUNE, [before, PRUNE_STEP]).rowcount == PRUNE_STEP

    def _commit(self, connection: sqlite3.Connection, to_disk: bool) -> None:
        try:
            with transaction(connection, to_disk=to_disk):
                self._insert(connection, Changes(self._records, self._finished, self._retracted))
        except _UNSTORABLE:
            with transaction(connection, to_disk=to_disk):
                self._insert_singly(connection)

    def _insert(self, connection: sqlite3.Connection, changes: Changes) -> None:
        encode, items = self._encode, changes.records.items()
        connection.executemany(_DROP, [(key,) for key, record in items if record is None])
        connection.executemany(
            _PUT, [(key, encode(_storable(record))) for key, record in items if record is not None]
        )
        if changes.retracted:
            _retract(connection, changes.retracted)
        if changes.finished:
            connection.executemany(_FINISH, map(_row, changes.finished))

    def _insert_singly(self, connection: sqlite3.Connection) -> None:
        """A number beyond 64 bits in one job must not keep all the others from being stored."""
        singles = [(key, Changes({key: record}, [])) for key, record in self._records.items()]
        singles += [(job.id, Changes({}, [], [job])) for job in self._retracted]
        singles += [(job.id, Changes({}, [job])) for job in self._finished]
        for key, single in singles:
            try:
                self._insert(connection, single)
            except _UNSTORABLE as error:
                structlog.get_logger().error("record not stored", key=key, problem=str(error))


def _retract(connection: sqlite3.Connection, jobs: Sequence[FinishedJob]) -> None:
    """Jobs that vanish together share their end, so the rows of each end are read only once."""
    untrue = Counter(map(_row, jobs))
    for end in {job.end for job in jobs}:
        for row in connection.execute(_ENDED_AT, [end]).fetchall():
            if untrue[row[1:]]:
                untrue[row[1:]] -= 1
                connection.execute("DELETE FROM finished WHERE rowid = ?", row[:1])


def _storable(record: Any) -> Any:
    """Return the record, without the environment of the job in it if it has one."""
    job = getattr(record, "job", None)
    if isinstance(job, Job) and job.extra:
        return replace(record, job=replace(job, extra=without_environment(job.extra)))
    return record


def load(folder: Path) -> Saved:
    """Read and check the state, of this version or an earlier, unchanged. Raises StoreError."""
    path = folder / FILE_NAME
    with reporting(path, "read"):
        if not path.exists():
            return Saved()
    check_header(path, SCHEMA)
    with reading(path, SCHEMA) as connection:
        check_pages(path, connection, "records" if path.stat().st_size > FULL_CHECK_BYTES else "")
        decode = msgspec.msgpack.Decoder(Record).decode
        bodies = connection.execute("SELECT CAST(body AS BLOB) FROM records ORDER BY rowid")
        return Saved(
            [decode(body) for (body,) in bodies], history.latest(connection, RECALLED_JOBS)
        )


@contextlib.contextmanager
def open_store(folder: Path, *, read_only: bool = False) -> Iterator[Store]:
    """Open for writing the state that `load` has checked, under the lock. Raises StoreError."""
    path = folder / FILE_NAME
    if read_only:
        yield Store(path, None)
        return
    with contextlib.closing(open_database(path, SCHEMA)) as connection:
        yield Store(path, connection)
