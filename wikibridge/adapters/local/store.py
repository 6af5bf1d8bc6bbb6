"""The queue on disk: a SQLite file that only its owner can read, as it holds environments.

Of a job that has left the queue only its batch and its failure are kept. Ids count upwards and are
never used again, so a job that is neither here nor among the failures succeeded.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import DecodeError, Struct, msgpack
from msgspec.structs import replace

from wikibridge.adapters.local.requests import Failure, Submit
from wikibridge.errors import ManagerError, StoreError
from wikibridge.model import Dependency, JobState
from wikibridge.storage.database import Migration, Schema, open_database, reporting, transaction

T = TypeVar("T")

FILE_NAME = "jobs.db"
FAILURES_KEPT = 1_000_000
PAST_JOBS_KEPT = 1_000_000
PAST_BATCHES_KEPT = 10_000
"""A batch that has left the queue is kept until either this or the last is exceeded."""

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
        # 3: what it takes to list and retry a sweep after its jobs have left the queue.
        Migration(
            [
                """CREATE TABLE past_batches (first INTEGER PRIMARY KEY, last INTEGER NOT NULL,
                    sweep INTEGER NOT NULL, retired INTEGER NOT NULL, body BLOB NOT NULL)""",
                "CREATE INDEX past_batches_by_sweep ON past_batches (sweep)",
                "ALTER TABLE failures ADD COLUMN exit_code INTEGER",
                """UPDATE failures SET exit_code = CAST(substr(why, 11) AS INTEGER)
                    WHERE why GLOB 'exit code [0-9]*'""",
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
    retry_of: int = 0
    """The sweep whose failed tasks it runs again."""
    never_met: tuple[Dependency, ...] = ()
    """What it was still waiting for when it ended. A retry waits for the same."""

    @property
    def last(self) -> int:
        return self.first + self.submit.count - 1

    @property
    def sweep(self) -> int:
        return self.retry_of or self.first

    def without_secrets(self) -> "Batch":
        """Return what is kept once its jobs have finished. An environment may hold secrets."""
        program = replace(self.submit.program, environment=())
        submit = replace(self.submit, depends=(), program=program)
        return replace(self, submit=submit, never_met=self.submit.depends or self.never_met)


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
    failed_runs: int = 0
    last_exit_code: int | None = None
    """That of the last of its failed runs."""
    retrying: bool = False
    """It waits again on purpose: after a failed run, or for another site."""
    gpus: tuple[str, ...] = ()
    unfit_sites: tuple[str, ...] = ()
    """The pilot sites where it could not start. `other_sites` are those that are left to try."""
    other_sites: tuple[str, ...] = ()
    unfit_note: str = ""


def read_jobs(
    database: sqlite3.Connection, *, strict: bool = True
) -> tuple[dict[int, Batch | None], dict[int, QueuedJob | None]]:
    """Return the rows by their keys, in order. Unless `strict`, an undecodable one is None."""
    batches = database.execute("SELECT first, CAST(body AS BLOB) FROM batches ORDER BY first")
    entries = database.execute("SELECT id, CAST(body AS BLOB) FROM entries ORDER BY id")
    return (
        {first: _decoded(body, Batch, strict) for first, body in batches},
        {job: _decoded(body, QueuedJob, strict) for job, body in entries},
    )


def _decoded(body: bytes, kind: type[T], strict: bool) -> T | None:
    try:
        return msgpack.decode(body, type=kind)
    except (DecodeError, UnicodeError, RecursionError):
        if strict:
            raise
        return None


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

    def load(self) -> tuple[dict[int, Batch | None], dict[int, QueuedJob | None]]:
        """Return what `read_jobs` does, for `salvage` to check."""
        with self._reporting("read"):
            return read_jobs(self._db, strict=False)

    def past_batches(self, *, sweep: int = 0, job: int = 0, after: int = 0) -> list[Batch]:
        """Of the batches that have left the queue: a sweep's, a job's, or those after a job."""
        if sweep:
            which = "sweep = :sweep"
        elif job:
            which = "first = (SELECT max(first) FROM past_batches WHERE first <= :job)"
            which += " AND last >= :job"
        else:
            which = "first > :after"
        with self._reporting("read"):
            rows = self._db.execute(
                f"SELECT CAST(body AS BLOB) FROM past_batches WHERE {which} ORDER BY first",
                {"sweep": sweep, "job": job, "after": after},
            )
            return [msgpack.decode(body, type=Batch) for (body,) in rows]

    def add(self, batch: Batch, entries: list[QueuedJob]) -> None:
        with self._transaction(to_disk=True):
            self._put([batch], entries)
            self._db.execute("UPDATE marks SET last_id = ?", (entries[-1].id,))
        self.last_id = entries[-1].id

    def update(self, batches: Iterable[Batch], entries: Iterable[QueuedJob]) -> None:
        entries = list(entries)
        failures = [Failure(str(e.id), e.failure, e.exit_code) for e in entries if e.failure]
        with self._transaction(to_disk=any(map(self._must_survive_power_cut, entries))):
            self._put(batches, entries)
            if failures:
                self._add_failures(failures)

    def retire(self, batches: list[Batch], entries: Iterable[int], live: Iterable[int]) -> None:
        """Take finished jobs out of the queue, and the batches that have no others.

        The sweeps that left longest ago are forgotten, unless they are among the `live` ones.
        """
        with self._transaction(to_disk=False):
            self._db.executemany("DELETE FROM entries WHERE id = ?", zip(entries))
            for batch in batches:
                self._db.execute("DELETE FROM batches WHERE first = ?", (batch.first,))
                row = batch.first, batch.last, batch.sweep, msgpack.encode(batch)
                self._db.execute("REPLACE INTO past_batches VALUES (?, ?, ?, 0, ?)", row)
                self._db.execute(
                    "UPDATE past_batches SET retired = ? WHERE sweep = ?",
                    (self.last_id, batch.sweep),
                )
            if batches:
                old = self._db.execute(
                    f"""SELECT DISTINCT sweep FROM past_batches WHERE retired < ? - {PAST_JOBS_KEPT}
                    OR retired < (SELECT retired FROM past_batches ORDER BY retired DESC
                    LIMIT 1 OFFSET {PAST_BATCHES_KEPT})""",
                    (self.last_id,),
                )
                forgotten = {sweep for (sweep,) in old}.difference(live)
                self._db.executemany("DELETE FROM past_batches WHERE sweep = ?", zip(forgotten))

    def skip_ids(self, last_id: int, last_forgotten: int, failures: list[Failure]) -> None:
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
                f"SELECT id, why, exit_code {among} ORDER BY id LIMIT ?", (first, last, most)
            )
            return count, [Failure(str(job), why, code) for job, why, code in rows]

    def _must_survive_power_cut(self, entry: QueuedJob) -> bool:
        """An end need not: its job is then one of those that the cut interrupted."""
        started = self._sure_starts and entry.state is JobState.RUNNING
        return started or bool(entry.fate) or entry.state is JobState.REMOVED

    def _put(self, batches: Iterable[Batch], entries: Iterable[QueuedJob]) -> None:
        for batch in batches:
            row = batch.first, msgpack.encode(batch)
            self._db.execute("REPLACE INTO batches VALUES (?, ?)", row)
        self._db.executemany(
            "REPLACE INTO entries VALUES (?, ?)", ((e.id, msgpack.encode(e)) for e in entries)
        )

    def _add_failures(self, failures: list[Failure]) -> None:
        rows = ((int(each.job), each.why, each.exit_code) for each in failures)
        self._db.executemany("REPLACE INTO failures (id, why, exit_code) VALUES (?, ?, ?)", rows)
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
