"""The format of the state, in `wikibridge.db` or PostgreSQL, and what is never put into it.

`records` holds the scheduler's records as msgpack, by key. `finished` is the history, with a column
for each field of FinishedJob. A new field there, or a new kind of record, needs a new migration
in both schemas.
"""

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from msgspec import msgpack

from wikibridge.config.parameters.server import ServerSettings
from wikibridge.errors import StoreError
from wikibridge.storage.database import Connection, Migration, Schema, reading, reporting
from wikibridge.storage.postgres import Postgres

FILE_NAME = "wikibridge.db"
SIGNPOST = "statedb.url"
"""In the state folder of a daemon with STATEDB, it says where the state is."""

Location = Path | Postgres
"""Where the state is: a SQLite file, or the database that STATEDB names."""

FINISHED_FIELDS = (
    *("manager", "id", "state", "user", "group", "account", "job_class", "qos", "procs", "nodes"),
    *("memory", "wclimit", "queue_time", "start", "end", "exit_code", "backfilled", "charge"),
    *("name", "failure", "gpus"),
)
FINISHED_COLUMNS = ", ".join(f'"{name}"' for name in FINISHED_FIELDS)

# A47 and A52 are ENV and SUBMITSTRING, the job's script, where Maui's numbering is in use.
_ENVIRONMENT = re.compile(
    r"(?<![A-Z])(ENV(VARS?)?|ENVIRON(MENT)?|VARIABLES?|EXPORT|SUBMITSTRING|A47|A52)(?![A-Z0-9])"
    r"|ENV\s*$",
    re.IGNORECASE,
)
_KNOWN_FIELDS = frozenset(
    {"EXEC", "ARGS", "IWD", "INPUT", "OUTPUT", "ERROR", "COMMENT", "FAILURE", "PARTITIONMASK"}
    | {"REJMESSAGE", "SUBMITHOST", "WCKEY", "NALLOCPOLICY", "SGE", "SID", "TRL"}
)

Fields = tuple[tuple[str, str], ...]


def without_environment(extra: Fields) -> Fields:
    """Return a job's `extra` fields without its environment, which may hold secrets.

    A manager that does not escape the `;` between variables turns each into a field of its own.
    So a job that has an environment also loses every field of an unknown name.
    """
    if not any(_ENVIRONMENT.search(name) for name, _ in extra):
        return extra
    return tuple(field for field in extra if field[0] in _KNOWN_FIELDS)


def _erase_environments(database: sqlite3.Connection) -> None:
    rows = database.execute("SELECT key, body FROM records ORDER BY rowid").fetchall()
    # Emptying the table zeroes its pages whole. An update may leave copies in their gaps.
    database.execute("DELETE FROM records")
    for key, body in rows:
        record = msgpack.decode(body)
        if record["type"] == "Run":
            record["job"]["extra"] = without_environment(record["job"].get("extra", ()))
        database.execute("INSERT INTO records VALUES (?, ?)", (key, msgpack.encode(record)))


SCHEMA = Schema(
    application_id=int.from_bytes(b"wkbr"),
    migrations=(
        # 1: release 0.1.
        Migration(
            [
                "CREATE TABLE records (key TEXT NOT NULL UNIQUE, body BLOB NOT NULL)",
                """CREATE TABLE finished (
                    manager, id, state, user, "group", account, job_class, qos, procs, nodes,
                    memory, wclimit, queue_time, start, "end", exit_code, backfilled, charge,
                    name, failure
                )""",
                'CREATE INDEX finished_by_end ON finished ("end")',
            ]
        ),
        # 2: no environments, and kinds of record that release 0.1 cannot read.
        Migration(convert=_erase_environments, erases=True),
        # 3: GPUs in the history.
        Migration(["ALTER TABLE finished ADD COLUMN gpus INTEGER NOT NULL DEFAULT 0"]),
    ),
)

SHARED_SCHEMA = Schema(
    application_id=SCHEMA.application_id,
    migrations=(
        # 1: the file's tables, with the order of rows and of text that SQLite has.
        Migration(
            [
                """CREATE TABLE records (
                    key text PRIMARY KEY, body bytea NOT NULL,
                    rowid bigint GENERATED ALWAYS AS IDENTITY UNIQUE
                )""",
                """CREATE TABLE finished (
                    manager text, id text COLLATE "C", state text, "user" text, "group" text,
                    account text, job_class text, qos text, procs bigint, nodes bigint,
                    memory bigint, wclimit bigint, queue_time bigint, start bigint, "end" bigint,
                    exit_code bigint, backfilled integer, charge double precision, name text,
                    failure text, gpus bigint NOT NULL DEFAULT 0,
                    rowid bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY
                )""",
                'CREATE INDEX finished_by_end ON finished ("end")',
                # The host and state folder that each local or pilot queue is in.
                "CREATE TABLE queues (manager text PRIMARY KEY, home text NOT NULL)",
            ]
        ),
        # 2: the lines of `changeparam` that are in force, all in one row.
        Migration(["CREATE TABLE parameters AS SELECT ''::text AS changed"]),
    ),
)


def refuse_lost_statedb(folder: Path, advice: str) -> None:
    """For a config without STATEDB: raise StoreError if the folder's state is in PostgreSQL."""
    signpost = folder / SIGNPOST
    with reporting(signpost, "read"):
        if signpost.exists() and not (folder / FILE_NAME).exists():
            raise StoreError(
                "STATEDB is not set, but this daemon has kept its state in"
                f" {signpost.read_text(errors='replace').strip()}. {advice}"
            )


def shared_database(server: ServerSettings) -> Postgres | None:
    """The database that STATEDB names, if it is set."""
    secret = server.state_db_password.reveal() if server.state_db_password else None
    return Postgres(server.state_db, secret) if server.state_db else None


@contextlib.contextmanager
def reading_state(location: Location) -> Iterator[Connection | None]:
    """Yield the state as it is at this moment, or None if there is none. Raises StoreError."""
    if isinstance(location, Postgres):
        with location.reading(SHARED_SCHEMA) as session:
            yield session
    elif location.exists():
        with reading(location, SCHEMA) as connection:
            yield connection
    else:
        yield None
