"""What a backup of the state folder holds, and how a restore treats each file.

The folder may also hold the config and the logs, so the state's files are known by their names.
"""

import contextlib
import fcntl
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from wikibridge.adapters.local import store as queue
from wikibridge.adapters.local.restore import History, catch_up
from wikibridge.daemon import database, shared_backup, store
from wikibridge.daemon.history import read_history
from wikibridge.errors import ManagerError, StoreError
from wikibridge.model import JobState
from wikibridge.model.jobs import REQUEUED
from wikibridge.storage import backup
from wikibridge.storage.database import (
    JOURNALS,
    Schema,
    check_header,
    check_pages,
    open_database,
    reading,
    reporting,
)
from wikibridge.storage.lock import LOCK_NAME, LockedError, locked
from wikibridge.storage.postgres import Postgres

REPLACED_DATABASE = "statedb.db"
"""Among the replaced files, what was in PostgreSQL."""
_QUEUES = f"queue-*/{queue.FILE_NAME}"
_ADAPTER_FILES = ("hosts-*.json", "adapter-*", "adapter-*/**/*")
_RUN_FILES = ("queue-*/running/*", "queue-*/ledger/*.json", "queue-*/reserve")
"""These describe processes and batch jobs that may still exist, so a restore replaces none."""


@dataclass
class Restored:
    time: int
    """When the backup was made."""
    queues: dict[str, Counter[str]] = field(default_factory=dict)
    """The jobs of each queue that was restored, counted as `catch_up` does."""
    replaced: Path | None = None
    """The folder that now holds the files that were there before."""


def make_backup(state: Path, target: Path, shared: Postgres | None = None) -> list[Path]:
    """Copy the state, which may be in use, and return the files' names. Raises StoreError.

    The scheduler's part comes from the `shared` database, if one is given.
    """
    with _explaining(f"cannot back up {state}"), contextlib.ExitStack() as snapshots:
        backup.refuse_unfinished_restore(state)
        if not shared:
            database.refuse_lost_statedb(state, "Set it again for the backup")
        databases = _databases(state)
        session = snapshots.enter_context(database.reading_state(shared)) if shared else None
        if shared and not session:
            raise StoreError(f"there is no state in {shared}")
        if not (session or databases) and not _names(state, *_ADAPTER_FILES):
            raise StoreError(f"there is no state in {state}, or this user may not read it")
        for name, schema in databases.items():
            check_header(state / name, schema)
        store.load(state)  # A backup must not succeed if its restore would be refused.
        # All are frozen before any is copied, the scheduler's first. So each queue knows of
        # every end that the scheduler's history has, and each run's file is no older than that.
        frozen = {
            name: snapshots.enter_context(reading(state / name, schema))
            for name, schema in databases.items()
        }
        others = _names(state, *_RUN_FILES, *_ADAPTER_FILES)
        with _explaining(f"cannot write {target}"), backup.new_backup(target):
            if session:
                shared_backup.export(session, target / database.FILE_NAME)
                store.load(target)
            for name in others:
                with contextlib.suppress(FileNotFoundError):
                    backup.copy_file(name, state, target)
            for name, snapshot in frozen.items():
                with reporting(state / name, "read"):
                    check_pages(state / name, snapshot)
                    if databases[name] is queue.SCHEMA:
                        queue.read_jobs(snapshot)
                _copy_database(snapshot, target / name)
    return [file.relative_to(target) for file in backup.files_in(target)]


def restore(
    source: Path, state: Path, shared: Postgres | None = None, *, keep_queues: bool = False
) -> Restored:
    """Put a backup in the state's place. Raises StoreError.

    The scheduler's part goes into the `shared` database, if one is given.
    """
    with _explaining(f"cannot restore {source}"), contextlib.ExitStack() as locks:
        manifest = backup.check_backup(source)
        if state.resolve().is_relative_to(source.resolve()):
            raise StoreError(f"{state} is the backup itself: name another STATEDIR")
        state.mkdir(parents=True, exist_ok=True)
        marks = (state / database.FILE_NAME, state / LOCK_NAME, state)
        owner = next(path for path in marks if path.exists()).stat()
        for folder in [state, *sorted({path.parent for path in state.glob(_QUEUES)})]:
            locks.enter_context(locked(folder))
            backup.give(folder / LOCK_NAME, owner)
        for name in _databases(state):
            _refuse_if_open(state / name)
        restored = Restored(manifest.time, replaced=backup.finish_restore(state))
        kept = _names(state, *_RUN_FILES, *([_QUEUES] if keep_queues else []))
        wanted = {*_databases(source), *_names(source, *_ADAPTER_FILES, *_RUN_FILES)} - set(kept)
        file, lease = Path(database.FILE_NAME), None
        with backup.staging(state, owner) as staged:
            for name in wanted & set(map(Path, manifest.files)):
                backup.copy_file(name, source, staged)
            store.load(staged)
            for name in _names(staged, _QUEUES):
                history = _history(shared or state / file, name, manifest.time)
                restored.queues[name.parent.name] = _catch_up(name, staged, state, history)
            if shared and (staged / file).exists():
                open_database(staged / file, database.SCHEMA).close()
                (staged / file).rename(staged.parent / file)
                lease = locks.enter_context(contextlib.closing(shared_backup.take_lease(shared)))
        if lease:
            pending, old = backup.pending_folders(state)
            queues = [name.parent.name.removeprefix("queue-") for name in _names(source, _QUEUES)]
            shared_backup.replace_state(
                lease, pending / file, old / REPLACED_DATABASE, state, queues
            )
            for suffix in ("", *JOURNALS):
                with contextlib.suppress(FileNotFoundError):
                    Path(f"{state / file}{suffix}").rename(f"{old / file}{suffix}")
        restored.replaced = backup.finish_restore(state) or restored.replaced
    return restored


def _catch_up(name: Path, staged: Path, state: Path, history: History) -> Counter[str]:
    present, later = state / name, None
    with contextlib.ExitStack() as stack:
        try:
            snapshot = stack.enter_context(reading(present, queue.SCHEMA))
            with reporting(present, "read"):
                check_pages(present, snapshot)
                queue.read_jobs(snapshot)
        except StoreError:
            pass  # It is missing or damaged, which is what a restore is for.
        else:
            _copy_database(snapshot, later := staged / "later.db")
    counts = catch_up(staged / name, later, history, state / name.parent / "running")
    (staged / "later.db").unlink(missing_ok=True)
    return counts


def _history(location: database.Location, queue_file: Path, since: int) -> History:
    """Find ended jobs in as much of the present history as can be read."""
    manager, ended = queue_file.parent.name.removeprefix("queue-"), {}
    with contextlib.suppress(StoreError):
        # A day's margin, in case the clock has been set back.
        for job in read_history(location, since - 86400):
            if job.manager == manager and job.state != REQUEUED:
                ended[job.id, job.queue_time] = job

    def find(number: int, batch: queue.Batch) -> queue.QueuedJob | None:
        job = ended.get((str(number), batch.queue_time))
        if job is None or not (job.exit_code == 0 or job.failure):
            return None
        return queue.QueuedJob(
            number,
            batch.first,
            JobState(job.state),
            start_time=job.start,
            completion_time=job.end,
            exit_code=job.exit_code,
            failure=job.failure,
        )

    return find


def _databases(folder: Path) -> dict[Path, Schema]:
    kinds = {database.FILE_NAME: database.SCHEMA, _QUEUES: queue.SCHEMA}
    return {name: schema for pattern, schema in kinds.items() for name in _names(folder, pattern)}


def _names(folder: Path, *patterns: str) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path.relative_to(folder) for path in found if path.is_file()]


def _copy_database(snapshot: sqlite3.Connection, target: Path) -> None:
    """Copy a database to a single file that needs no write-ahead log."""
    target.parent.mkdir(0o700, exist_ok=True)
    with reporting(target, "write"), contextlib.closing(sqlite3.connect(target)) as copy:
        snapshot.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")


def _refuse_if_open(path: Path) -> None:
    """Catch those who use a database without the folder's lock, such as release 0.1's agent."""
    with path.open("r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise StoreError(f"another program has {path} open: stop it first") from None


@contextlib.contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except LockedError as error:
        running = f"a daemon or agent (process {error.pid}) is running"
        raise StoreError(f"{running}: stop it first") from None
    except (OSError, ManagerError) as error:
        raise StoreError(f"{failure}: {error}") from None
