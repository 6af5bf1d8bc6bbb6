"""The queue on disk: a SQLite file that only its owner can read, as it holds environments.

Of a job that has left the queue only a failure is kept. Ids count upwards and are never used
again, so a job that is neither here nor among the failures succeeded.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct, msgpack

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.requests import Failure, Submit
from wikibridge.model import JobState

FAILURES_KEPT = 100_000

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 8000000;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS batches (first INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS failures (serial INTEGER PRIMARY KEY, id INTEGER UNIQUE, why TEXT);
CREATE TABLE IF NOT EXISTS marks (last_id INTEGER, last_forgotten INTEGER);
INSERT INTO marks SELECT 0, 0 WHERE NOT EXISTS (SELECT * FROM marks);
COMMIT;
"""


class Batch(Struct):
    """One submission. This and `QueuedJob` are the stored format."""

    first: int
    submit: Submit
    user: str
    group: str
    queue_time: int


class QueuedJob(Struct, omit_defaults=True, gc=False):
    """One job of a batch."""

    id: int
    batch: int
    state: JobState = JobState.IDLE
    node: str = ""
    start_time: int = 0
    not_before: int = 0
    attempts: int = 0
    lost_workers: int = 0
    fate: Literal["", "cancel", "wallclock", "requeue"] = ""
    """Why it is being stopped."""
    suspended_at: int = 0
    suspended_for: int = 0
    completion_time: int = 0
    exit_code: int | None = None
    cpu_seconds: int = 0
    failure: str = ""


class Store:
    """Every method raises ManagerError if the disk fails it."""

    def __init__(self, path: Path, *, sure_starts: bool = True) -> None:
        """Without `sure_starts`, a power cut may erase that a job was started."""
        self._sure_starts = sure_starts
        self._path = path
        with self._reporting():
            path.touch(0o600)
            self._db = sqlite3.connect(path, timeout=0)
            self._db.executescript(_SCHEMA)
            self.last_id, self.last_forgotten = self._db.execute("SELECT * FROM marks").fetchone()

    def close(self) -> None:
        self._db.close()

    def load(self) -> tuple[list[Batch], list[QueuedJob]]:
        with self._reporting():
            batches = self._db.execute("SELECT body FROM batches ORDER BY first")
            entries = self._db.execute("SELECT body FROM entries ORDER BY id")
            return (
                [msgpack.decode(body, type=Batch) for (body,) in batches],
                [msgpack.decode(body, type=QueuedJob) for (body,) in entries],
            )

    def add(self, batch: Batch, entries: list[QueuedJob]) -> None:
        with self._transaction(sync=True):
            self._put([batch], entries)
            self._db.execute("UPDATE marks SET last_id = ?", (entries[-1].id,))
        self.last_id = entries[-1].id

    def update(self, batches: Iterable[Batch], entries: Iterable[QueuedJob]) -> None:
        entries = list(entries)
        failures = [(entry.id, entry.failure) for entry in entries if entry.failure]
        with self._transaction(sync=any(map(self._must_survive_power_cut, entries))):
            self._put(batches, entries)
            if failures:
                self._db.executemany("REPLACE INTO failures (id, why) VALUES (?, ?)", failures)
                self._forget_old_failures()

    def delete(self, batches: Iterable[int], entries: Iterable[int]) -> None:
        with self._transaction(sync=False):
            self._db.executemany("DELETE FROM batches WHERE first = ?", zip(batches))
            self._db.executemany("DELETE FROM entries WHERE id = ?", zip(entries))

    def failures(self, first: int, last: int, most: int) -> tuple[int, list[Failure]]:
        """Count the failures among these ids, and describe the first few."""
        among = "FROM failures WHERE id BETWEEN ? AND ?"
        with self._reporting():
            (count,) = self._db.execute(f"SELECT count(*) {among}", (first, last)).fetchone()
            rows = self._db.execute(
                f"SELECT id, why {among} ORDER BY id LIMIT ?", (first, last, most)
            )
            return count, [Failure(str(job), why) for job, why in rows]

    def _must_survive_power_cut(self, entry: QueuedJob) -> bool:
        """An end need not: its job is then one of those that the cut interrupted."""
        started = self._sure_starts and entry.state is JobState.RUNNING
        return started or bool(entry.fate) or entry.state is JobState.REMOVED

    def _put(self, batches: Iterable[Batch], entries: Iterable[QueuedJob]) -> None:
        self._db.executemany(
            "REPLACE INTO batches VALUES (?, ?)", ((b.first, msgpack.encode(b)) for b in batches)
        )
        self._db.executemany(
            "REPLACE INTO entries VALUES (?, ?)", ((e.id, msgpack.encode(e)) for e in entries)
        )

    def _forget_old_failures(self) -> None:
        old = f"FROM failures WHERE serial <= (SELECT max(serial) FROM failures) - {FAILURES_KEPT}"
        if forgotten := [job for (job,) in self._db.execute(f"SELECT id {old}")]:
            self.last_forgotten = max(self.last_forgotten, *forgotten)
            self._db.execute(f"DELETE {old}")
            self._db.execute("UPDATE marks SET last_forgotten = ?", (self.last_forgotten,))

    @contextlib.contextmanager
    def _transaction(self, *, sync: bool) -> Iterator[None]:
        with self._reporting(), self._db:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            yield

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            busy = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY
            cause = "another process is serving it" if busy else error
            raise ManagerError(f"cannot use the queue {self._path}: {cause}") from error
