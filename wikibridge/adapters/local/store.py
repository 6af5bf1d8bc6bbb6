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

from wikibridge.adapters.local.requests import Failure, Submit
from wikibridge.errors import ManagerError, StoreError
from wikibridge.model import JobState
from wikibridge.storage.database import Migration, Schema, open_database, reporting, transaction

FILE_NAME = "jobs.db"
FAILURES_KEPT = 100_000

SCHEMA = Schema(
    application_id=int.from_bytes(b"wkbq"),
    unmarked=True,
    migrations=(
        # 1: release 0.1, which did not mark its files.
        Migration(
            [
                """CREATE TABLE IF NOT EXISTS batches
                    (first INTEGER PRIMARY KEY, body BLOB NOT NULL)""",
                "CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
                """CREATE TABLE IF NOT EXISTS failures
                    (serial INTEGER PRIMARY KEY, id INTEGER UNIQUE, why TEXT)""",
                "CREATE TABLE IF NOT EXISTS marks (last_id INTEGER, last_forgotten INTEGER)",
                "INSERT INTO marks SELECT 0, 0 WHERE NOT EXISTS (SELECT * FROM marks)",
            ]
        ),
        # 2: a random name, by which a restore knows that two files are copies of one queue.
        Migration(
            [
                "ALTER TABLE marks ADD COLUMN identity TEXT",
                "UPDATE marks SET identity = hex(randomblob(16))",
            ]
        ),
    ),
)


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
    boot: str = ""
    """The boot of the machine in which it started. The next two are on that boot's clock."""
    start_tick: int = 0
    suspend_tick: int = 0


def read_jobs(database: sqlite3.Connection) -> tuple[list[Batch], list[QueuedJob]]:
    batches = database.execute("SELECT CAST(body AS BLOB) FROM batches ORDER BY first")
    entries = database.execute("SELECT CAST(body AS BLOB) FROM entries ORDER BY id")
    return (
        [msgpack.decode(body, type=Batch) for (body,) in batches],
        [msgpack.decode(body, type=QueuedJob) for (body,) in entries],
    )


class Store:
    """The caller holds the folder's lock. Every method raises ManagerError if the disk fails it."""

    def __init__(self, path: Path, *, sure_starts: bool = True) -> None:
        """Without `sure_starts`, a power cut may erase that a job was started."""
        self._sure_starts = sure_starts
        self.path = path
        with self._reporting("open"):
            self._db = open_database(path, SCHEMA)
            marks = self._db.execute("SELECT last_id, last_forgotten, identity FROM marks")
            self.last_id, self.last_forgotten, self.identity = marks.fetchone()

    def close(self) -> None:
        self._db.close()

    def load(self) -> tuple[list[Batch], list[QueuedJob]]:
        with self._reporting("read"):
            return read_jobs(self._db)

    def add(self, batch: Batch, entries: list[QueuedJob]) -> None:
        with self._transaction(to_disk=True):
            self._put([batch], entries)
            self._db.execute("UPDATE marks SET last_id = ?", (entries[-1].id,))
        self.last_id = entries[-1].id

    def update(self, batches: Iterable[Batch], entries: Iterable[QueuedJob]) -> None:
        entries = list(entries)
        failures = [(entry.id, entry.failure) for entry in entries if entry.failure]
        with self._transaction(to_disk=any(map(self._must_survive_power_cut, entries))):
            self._put(batches, entries)
            if failures:
                self._add_failures(failures)

    def delete(self, batches: Iterable[int], entries: Iterable[int]) -> None:
        with self._transaction(to_disk=False):
            self._db.executemany("DELETE FROM batches WHERE first = ?", zip(batches))
            self._db.executemany("DELETE FROM entries WHERE id = ?", zip(entries))

    def skip_ids(self, last_id: int, last_forgotten: int, failures: list[tuple[int, str]]) -> None:
        """Account for ids that another copy of this queue gave out, and for those that failed."""
        with self._transaction(to_disk=True):
            self.last_id = max(self.last_id, last_id)
            self.last_forgotten = max(self.last_forgotten, last_forgotten)
            marks = self.last_id, self.last_forgotten
            self._db.execute("UPDATE marks SET last_id = ?, last_forgotten = ?", marks)
            self._add_failures(failures)

    def failures(self, first: int, last: int, most: int) -> tuple[int, list[Failure]]:
        """Count the failures among these ids, and describe the first few."""
        among = "FROM failures WHERE id BETWEEN ? AND ?"
        with self._reporting("read"):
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

    def _add_failures(self, failures: list[tuple[int, str]]) -> None:
        self._db.executemany("REPLACE INTO failures (id, why) VALUES (?, ?)", failures)
        old = f"FROM failures WHERE serial <= (SELECT max(serial) FROM failures) - {FAILURES_KEPT}"
        if forgotten := [job for (job,) in self._db.execute(f"SELECT id {old}")]:
            self.last_forgotten = max(self.last_forgotten, *forgotten)
            self._db.execute(f"DELETE {old}")
            self._db.execute("UPDATE marks SET last_forgotten = ?", (self.last_forgotten,))

    @contextlib.contextmanager
    def _transaction(self, *, to_disk: bool) -> Iterator[None]:
        with self._reporting("write"), transaction(self._db, to_disk=to_disk):
            yield

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            with reporting(self.path, action):
                yield
        except StoreError as error:
            raise ManagerError(str(error)) from None
