"""Keeps the scheduler's records through restarts and crashes."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import astuple

from wikibridge.daemon import database, history
from wikibridge.daemon.database import FINISHED_COLUMNS, StoreError
from wikibridge.scheduler import Changes, FinishedJob, Record, Saved

RECALLED_JOBS = 20_000
"""How many finished jobs the scheduler is reminded of, for dependencies and predictions."""
PRUNE_STEP = 1000

_PUT = "INSERT INTO records VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET body = excluded.body"
_DROP = "DELETE FROM records WHERE key = ?"
_SLOTS = ", ".join("?" * len(FinishedJob.__struct_fields__))
_FINISH = f"INSERT INTO finished ({FINISHED_COLUMNS}) VALUES ({_SLOTS})"
_SAME = " AND ".join(f'"{name}" IS ?' for name in FinishedJob.__struct_fields__)
_RETRACT = f"DELETE FROM finished WHERE rowid = (SELECT max(rowid) FROM finished WHERE {_SAME})"
_PRUNE = 'DELETE FROM finished WHERE rowid IN (SELECT rowid FROM finished WHERE "end" < ? LIMIT ?)'
_UNSTORABLE = (OverflowError, UnicodeError)


class Store:
    """Without a connection, as under SERVERMODE TEST, it forgets whatever it is given."""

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
        if not (self._records or self._finished or self._retracted):
            return
        try:
            self._commit(self._connection, to_disk)
        except sqlite3.Error as error:
            self.problem = f"cannot write {self.path}: {error}"
            raise StoreError(self.problem) from None
        self._records, self._finished, self._retracted, self.problem = {}, [], [], ""

    def prune(self, before: int) -> bool:
        """Delete some of the jobs that ended before a time, and say whether more may remain."""
        if self._connection is None:
            return False
        try:
            with self._connection:
                return self._connection.execute(_PRUNE, [before, PRUNE_STEP]).rowcount == PRUNE_STEP
        except sqlite3.Error as error:
            raise StoreError(f"cannot prune {self.path}: {error}") from None

    def _commit(self, connection: sqlite3.Connection, to_disk: bool) -> None:
        if to_disk:
            connection.execute("PRAGMA synchronous = FULL")
        try:
            try:
                with connection:
                    self._insert(
                        connection, Changes(self._records, self._finished, self._retracted)
                    )
            except _UNSTORABLE:
                with connection:
                    self._insert_singly(connection)
        finally:
            if to_disk:
                connection.execute("PRAGMA synchronous = NORMAL")

    def _insert(self, connection: sqlite3.Connection, changes: Changes) -> None:
        encode, items = self._encode, changes.records.items()
        connection.executemany(_DROP, [(key,) for key, record in items if record is None])
        connection.executemany(_PUT, [(key, encode(it)) for key, it in items if it is not None])
        if changes.retracted:
            connection.executemany(_RETRACT, map(astuple, changes.retracted))
        if changes.finished:
            connection.executemany(_FINISH, map(astuple, changes.finished))

    def _insert_singly(self, connection: sqlite3.Connection) -> None:
        """A number beyond 64 bits in one job must not keep all the others from being stored."""
        singles = [Changes({key: record}, []) for key, record in self._records.items()]
        singles += [Changes({}, [], [job]) for job in self._retracted]
        for single in singles + [Changes({}, [job]) for job in self._finished]:
            try:
                self._insert(connection, single)
            except _UNSTORABLE as error:
                key = (
                    next(iter(single.records), None) or [*single.finished, *single.retracted][0].id
                )
                structlog.get_logger().error("record not stored", key=key, problem=str(error))


def load(folder: Path) -> Saved:
    """Read and check the state without changing it. Raises StoreError."""
    path = folder / database.FILE_NAME
    try:
        database.check_header(path)
    except FileNotFoundError:
        return Saved()
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from None
    with database.reading(path) as connection:
        database.check_pages(path, connection)
        decode = msgspec.msgpack.Decoder(Record).decode
        bodies = connection.execute("SELECT CAST(body AS BLOB) FROM records ORDER BY rowid")
        return Saved(
            [decode(body) for (body,) in bodies], history.latest(connection, RECALLED_JOBS)
        )


@contextlib.contextmanager
def open_store(folder: Path, *, read_only: bool = False) -> Iterator[Store]:
    """Open for writing the state that `load` has checked, under the lock. Raises StoreError."""
    path = folder / database.FILE_NAME
    if read_only:
        yield Store(path, None)
        return
    try:
        if not path.exists():
            database.create(path)
        # Waiting for somebody else's write lock would hold up the whole daemon.
        connection = sqlite3.connect(path, timeout=0.1)
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA journal_size_limit = {16 << 20}")
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot open {path}: {error}") from None
    with contextlib.closing(connection):
        yield Store(path, connection)
