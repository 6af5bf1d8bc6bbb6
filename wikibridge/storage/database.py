"""Opens a SQLite file to write or to read, and brings it to the current version."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from wikibridge.errors import StoreError
from wikibridge.storage.files import replacing, shortage

MAGIC = b"SQLite format 3\0"
JOURNALS = ("-wal", "-shm", "-journal")
"""What SQLite appends to a database's name for the files that it keeps beside it."""

_WRONG_CONTENT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_NO_SHARED_MEMORY = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)


class Connection(Protocol):
    """What is common to SQLite's connection and a PostgreSQL `Session`."""

    def execute(self, sql: str, values: Sequence[Any] = ..., /) -> Any: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


@dataclass(frozen=True)
class Migration:
    """One step from a version to the next. Once it is released, it never changes."""

    statements: Sequence[str] = ()
    convert: Callable[[sqlite3.Connection], None] | None = None
    """Runs after the statements, for what SQL cannot do."""
    erases: bool = False
    """No trace of what it or earlier use deleted may stay in the file."""


@dataclass(frozen=True)
class Schema:
    """A kind of database. A file at version N has had the first N migrations."""

    application_id: int
    migrations: Sequence[Migration]
    unmarked: bool = False
    """Whether a file with no id and no version is of this kind, at version 0."""


def open_database(path: Path, schema: Schema) -> sqlite3.Connection:
    """Open a file for writing, creating or migrating it first. Raises StoreError.

    The caller holds the folder's lock, and has no other connection to the file.
    """
    with reporting(path, "open"), contextlib.ExitStack() as on_failure:
        if path.exists():
            check_header(path, schema)
        else:
            _create(path, schema)
        # Waiting for somebody else's write lock would hold up the whole daemon.
        database = sqlite3.connect(path, timeout=0.1)
        on_failure.callback(database.close)
        version = _version(path, database, schema)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        _migrate(database, schema, version)
        # Until this, the file still has the pages that a migration has replaced.
        with contextlib.suppress(sqlite3.OperationalError):
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.execute("PRAGMA synchronous = NORMAL")
        # In KiB. The records of a large cluster's running jobs are changed in no order.
        database.execute("PRAGMA cache_size = -10000")
        # Or a savepoint copies each page that is changed to a temporary file.
        database.execute("PRAGMA temp_store = MEMORY")
        on_failure.pop_all()
    return database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection, *, to_disk: bool = False) -> Iterator[None]:
    """Commit the block, or roll it back if it raises.

    What is committed survives the death of this process; with `to_disk`, that of the machine.
    """
    if to_disk:
        database.execute("PRAGMA synchronous = FULL")
    try:
        with database:
            database.execute("BEGIN")
            yield
    finally:
        if to_disk:
            database.execute("PRAGMA synchronous = NORMAL")


@contextlib.contextmanager
def reading(path: Path, schema: Schema) -> Iterator[sqlite3.Connection]:
    """Yield the file as it is at this moment, at whatever version it has. Raises StoreError."""
    with reporting(path, "read"):
        try:
            database = _snapshot(path, "")
        except sqlite3.Error as error:
            writable = os.access(path.parent, os.W_OK) and not shortage(path.parent)
            if writable or _code(error) not in _NO_SHARED_MEMORY:
                raise
            # A full or read-only disk cannot hold the file that users of a database share.
            # So it has no other user, and can be read without locks.
            has_wal = Path(f"{path.resolve()}-wal").exists()
            database = _snapshot(path, "&vfs=unix-none" if has_wal else "&immutable=1")
        with contextlib.closing(database):
            _version(path, database, schema)
            yield database


@contextlib.contextmanager
def reporting(path: Path, action: str) -> Iterator[None]:
    """Turn what goes wrong with a database in the block into a StoreError that names the cause."""
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(path, error) from None
    except (OSError, sqlite3.Error) as error:
        if _code(error) in _WRONG_CONTENT:
            raise damaged(path, error) from None
        cause = getattr(error, "strerror", None) or error
        if _code(error) != sqlite3.SQLITE_BUSY:
            cause = shortage(path.parent) or cause
        else:
            cause = f"{cause}; stop the program that holds it"
        raise StoreError(f"cannot {action} {path}: {cause}") from None


def damaged(place: object, cause: object) -> StoreError:
    """`place` is a file's path, or a database on a server."""
    afresh = f"move {place.name}* away" if isinstance(place, Path) else "name another database"
    return StoreError(
        f"{place} is damaged ({cause}) and has been left as it is: run `wikibridge restore`,"
        f" or {afresh} to start with empty state"
    )


def check_header(path: Path, schema: Schema) -> None:
    """SQLite would take an empty file for a new one, and mend a ruined header from its journal.

    Call this before any connection is open: closing a file drops SQLite's locks on it.
    """
    with reporting(path, "read"), path.open("rb") as file:
        header = file.read(len(MAGIC))
    if header != MAGIC and (header or not schema.unmarked):
        raise damaged(path, "it is not a SQLite database")


def check_pages(path: Path, database: sqlite3.Connection, table: str = "") -> None:
    """Read every page of one table, or of the whole file, and raise StoreError if one is wrong."""
    (verdict,) = database.execute(f"PRAGMA quick_check({table or 1})").fetchone()
    if verdict != "ok":
        raise damaged(path, verdict.splitlines()[-1])


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _snapshot(path: Path, options: str) -> sqlite3.Connection:
    database = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro{options}", uri=True)
    try:
        if options:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("BEGIN")
        database.execute("PRAGMA user_version")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _version(path: Path, database: sqlite3.Connection, schema: Schema) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    (application,) = database.execute("PRAGMA application_id").fetchone()
    if application != schema.application_id and (application or version or not schema.unmarked):
        raise StoreError(f"{path} is not wikibridge's state, and has been left as it is")
    if version > len(schema.migrations):
        raise StoreError(
            f"{path} was written by a newer wikibridge (schema version {version}; this one reads"
            f" {len(schema.migrations)}) and has been left as it is"
        )
    return version


def _create(path: Path, schema: Schema) -> None:
    """Make an empty database. It appears whole or not at all."""
    for suffix in JOURNALS:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    with (
        replacing(path) as draft,
        reporting(path, "create"),
        contextlib.closing(sqlite3.connect(draft)) as database,
    ):
        database.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF")
        _migrate(database, schema, 0)
        database.execute("PRAGMA journal_mode = WAL")


def _migrate(database: sqlite3.Connection, schema: Schema, version: int) -> None:
    due = schema.migrations[version:]
    if not due:
        return
    if any(migration.erases for migration in due):
        # VACUUM cannot be part of a transaction. Coming first, it is repeated after a crash.
        database.executescript("PRAGMA secure_delete = ON; VACUUM")
    with database:
        database.execute("BEGIN IMMEDIATE")
        for migration in due:
            for statement in migration.statements:
                database.execute(statement)
            if migration.convert:
                migration.convert(database)
        database.execute(f"PRAGMA application_id = {schema.application_id}")
        database.execute(f"PRAGMA user_version = {len(schema.migrations)}")
