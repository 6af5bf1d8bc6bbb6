"""Keeps the scheduler's records through restarts and crashes.

The functions here work on either database. `Store` writes SQLite, and `SharedStore` PostgreSQL.
"""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import structlog
import trio
from msgspec.structs import replace

from wikibridge.daemon import history
from wikibridge.daemon.database import (
    FILE_NAME,
    FINISHED_COLUMNS,
    FINISHED_FIELDS,
    SCHEMA,
    Location,
    reading_state,
    without_environment,
)
from wikibridge.errors import StoreError
from wikibridge.model import Job
from wikibridge.scheduler import Changes, FinishedJob, Record, Saved
from wikibridge.storage.database import (
    Connection,
    check_header,
    check_pages,
    damaged,
    open_database,
    reading,
    reporting,
    transaction,
)
from wikibridge.storage.postgres import Postgres

RECALLED_JOBS = 20_000
"""How many finished jobs the scheduler is reminded of, for dependencies and predictions."""
PRUNE_STEP = 1000
COPY_STEP = 5000
FULL_CHECK_BYTES = 64 << 20
"""The history in a larger file is not checked at start-up, which would take seconds."""

_PUT = (
    "INSERT INTO records (key, body) VALUES (?, ?)"
    " ON CONFLICT (key) DO UPDATE SET body = excluded.body"
)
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

    def __init__(self, path: Location, connection: sqlite3.Connection | None) -> None:
        self.path = path
        self._connection = connection
        self._failure = ""
        self._pending = Changes({}, [])

    @property
    def problem(self) -> str:
        """Why the last write failed. Its changes are kept, and go with the next."""
        return self._failure

    @property
    def leads(self) -> bool:
        """Whether it is certain that no other daemon acts on this state."""
        return True

    @property
    def standby(self) -> str:
        """What this daemon is doing instead, if it does not lead."""
        return ""

    def write(self, changes: Changes, *, to_disk: bool = False) -> None:
        """Store everything or nothing. Raises StoreError.

        Once it is `committed`, it survives the death of this process; with `to_disk`, that of the
        machine.
        """
        if self._connection is None:
            return
        self._pending = merge(self._pending, changes)
        if not is_empty(self._pending):
            try:
                with self._transaction(self._connection, "write", to_disk):
                    put(self._connection, self._pending)
            except StoreError as error:
                self._failure = str(error)
                raise
        self._pending, self._failure = Changes({}, []), ""

    async def committed(self) -> None:
        """Wait for all that has been written so far. Raises StoreError."""

    async def news(self) -> None:
        """Wait until `leads` may have changed."""
        await trio.sleep_forever()

    def prune(self, before: int) -> bool:
        """Delete some of the jobs that ended before a time, and say whether to call again."""
        if self._connection is None:
            return False
        with self._transaction(self._connection, "prune"):
            return prune(self._connection, before)

    def note_changed(self, lines: Sequence[str]) -> None:
        """Tell a standby what `changeparam` has changed, in case this daemon fails."""

    def claim_queue(self, manager: str) -> None:
        """Note that a local or pilot queue is this daemon's. Raises StoreError if not."""

    @contextlib.contextmanager
    def _transaction(
        self, connection: sqlite3.Connection, action: str, to_disk: bool = False
    ) -> Iterator[None]:
        assert isinstance(self.path, Path)
        with reporting(self.path, action), transaction(connection, to_disk=to_disk):
            yield


def is_empty(changes: Changes) -> bool:
    return not (changes.records or changes.finished or changes.retracted)


def merge(earlier: Changes, later: Changes) -> Changes:
    """Return changes with the effect of both. `earlier` is used up."""
    retracted = list(earlier.retracted)
    for job in later.retracted:
        if job in earlier.finished:
            earlier.finished.remove(job)
        else:
            retracted.append(job)
    earlier.records.update(later.records)
    earlier.finished.extend(later.finished)
    return replace(earlier, retracted=retracted)


def put(connection: Connection, changes: Changes) -> None:
    """Make the changes, inside the caller's transaction."""
    if is_empty(changes) or not _refusal(connection, changes):
        return
    # A number beyond 64 bits in one job must not keep all the others from being stored.
    singles = [(key, Changes({key: record}, [])) for key, record in changes.records.items()]
    singles += [(job.id, Changes({}, [], [job])) for job in changes.retracted]
    singles += [(job.id, Changes({}, [job])) for job in changes.finished]
    for key, single in singles:
        if problem := _refusal(connection, single):
            structlog.get_logger().error("record not stored", key=key, problem=problem)


def prune(connection: Connection, before: int) -> bool:
    """Delete some of the jobs that ended before a time, and say whether more may remain."""
    return bool(connection.execute(_PRUNE, [before, PRUNE_STEP]).rowcount == PRUNE_STEP)


def _refusal(connection: Connection, changes: Changes) -> str:
    """Make all of the changes, or none and say which value the database cannot hold."""
    connection.execute("SAVEPOINT changes")
    try:
        _insert(connection, changes)
    except _UNSTORABLE as error:
        connection.execute("ROLLBACK TO changes")
        problem = str(error)
    else:
        problem = ""
    connection.execute("RELEASE changes")
    return problem


def _insert(connection: Connection, changes: Changes) -> None:
    encode, items = msgspec.msgpack.encode, changes.records.items()
    connection.executemany(_DROP, [(key,) for key, record in items if record is None])
    connection.executemany(
        _PUT, [(key, encode(_storable(record))) for key, record in items if record is not None]
    )
    if changes.retracted:
        _retract(connection, changes.retracted)
    if changes.finished:
        connection.executemany(_FINISH, map(_row, changes.finished))


def _retract(connection: Connection, jobs: Sequence[FinishedJob]) -> None:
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


def load(source: Path | Postgres) -> Saved:
    """Read and check the state in a folder or a database, unchanged. Raises StoreError.

    It may be of this version or an earlier.
    """
    if isinstance(source, Postgres):
        with reading_state(source) as session:
            return read_saved(source, session) if session else Saved()
    path = source / FILE_NAME
    with reporting(path, "read"):
        if not path.exists():
            return Saved()
    check_header(path, SCHEMA)
    with reading(path, SCHEMA) as connection:
        check_pages(path, connection, "records" if path.stat().st_size > FULL_CHECK_BYTES else "")
        return read_saved(path, connection)


def read_saved(location: Location, connection: Connection) -> Saved:
    decode = msgspec.msgpack.Decoder(Record).decode
    bodies = connection.execute("SELECT body FROM records ORDER BY rowid")
    try:
        records = [decode(body) for (body,) in bodies]
        return Saved(records, history.latest(connection, RECALLED_JOBS))
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise damaged(location, error) from None


def copy_state(source: Connection, target: Connection) -> None:
    """Copy the state to an empty database of either kind, inside the caller's transaction."""
    for table, columns, insert in (
        ("records", "key, body", _PUT),
        ("finished", FINISHED_COLUMNS, _FINISH),
    ):
        page, after = f"SELECT rowid, {columns} FROM {table} WHERE rowid > ? ORDER BY rowid", 0
        while rows := source.execute(f"{page} LIMIT ?", [after, COPY_STEP]).fetchall():
            target.executemany(insert, [row[1:] for row in rows])
            after = rows[-1][0]


@contextlib.contextmanager
def open_store(folder: Path, *, read_only: bool = False) -> Iterator[Store]:
    """Open for writing the state that `load` has checked, under the lock. Raises StoreError."""
    path = folder / FILE_NAME
    if read_only:
        yield Store(path, None)
        return
    with contextlib.closing(open_database(path, SCHEMA)) as connection:
        yield Store(path, connection)
