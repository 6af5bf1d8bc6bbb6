"""The state file: its schema, and how it is made and checked."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from wikibridge.errors import WikibridgeError
from wikibridge.scheduler import FinishedJob

FILE_NAME = "wikibridge.db"
SCHEMA_VERSION = 1
APPLICATION_ID = int.from_bytes(b"wkbr")
MAGIC = b"SQLite format 3\0"
FULL_CHECK_BYTES = 64 << 20
"""The history in a larger file is not checked at start-up, which would take seconds."""

FINISHED_COLUMNS = ", ".join(f'"{name}"' for name in FinishedJob.__struct_fields__)
_SCHEMA = f"""
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {SCHEMA_VERSION};
    CREATE TABLE records (key TEXT NOT NULL UNIQUE, body BLOB NOT NULL);
    CREATE TABLE finished ({FINISHED_COLUMNS});
    CREATE INDEX finished_by_end ON finished ("end");
    PRAGMA journal_mode = WAL;
"""


class StoreError(WikibridgeError):
    """The state cannot be read or written."""


def damaged(path: Path, cause: object) -> StoreError:
    return StoreError(
        f"{path} is damaged ({cause}) and has been left as it is: restore a backup,"
        f" or move {path.name}* away to start with empty state"
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the file so that it cannot be changed, and turn whatever goes wrong into a message."""
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            _check_kind(path, database)
            yield database
    except sqlite3.Error as error:
        unreadable = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_READONLY)
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in unreadable:
            raise StoreError(f"cannot read {path}: {error}") from None
        raise damaged(path, error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise damaged(path, error) from None


def check_header(path: Path) -> None:
    """SQLite would take an empty file for a new one, and mend a ruined header from its journal.

    Call this before any connection is open: closing a file drops SQLite's locks on it.
    """
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise damaged(path, "it is not a SQLite database")


def check_pages(path: Path, database: sqlite3.Connection) -> None:
    part = "1" if path.stat().st_size <= FULL_CHECK_BYTES else "records"
    (verdict,) = database.execute(f"PRAGMA quick_check({part})").fetchone()
    if verdict != "ok":
        raise damaged(path, verdict.splitlines()[-1])


def create(path: Path) -> None:
    """Make an empty store. It appears whole or not at all."""
    draft = path.with_suffix(".new")
    for leftover in ("", "-journal", "-wal", "-shm"):
        Path(f"{draft}{leftover}").unlink(missing_ok=True)
        Path(f"{path}{leftover}").unlink(missing_ok=True)
    draft.touch(0o600)
    with contextlib.closing(sqlite3.connect(draft)) as database:
        database.executescript("PRAGMA synchronous = OFF;" + _SCHEMA)
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.rename(path)


def _check_kind(path: Path, database: sqlite3.Connection) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    (application,) = database.execute("PRAGMA application_id").fetchone()
    if application != APPLICATION_ID:
        raise StoreError(f"{path} is not wikibridge's state, and has been left as it is")
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"{path} was written by a newer wikibridge (schema version {version}; this one reads"
            f" {SCHEMA_VERSION}) and has been left as it is"
        )
