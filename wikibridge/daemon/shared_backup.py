"""Moves the state between PostgreSQL and a `wikibridge.db`, which is its form in every backup."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from wikibridge.config import ConfigError, load_settings, locate
from wikibridge.daemon.database import FILE_NAME, SCHEMA, SHARED_SCHEMA, shared_database
from wikibridge.daemon.login_host import refuse_login_host
from wikibridge.daemon.shared_store import CLAIM, name_of_daemon
from wikibridge.daemon.store import copy_state
from wikibridge.errors import StoreError
from wikibridge.storage.database import Connection, open_database, reading, reporting, transaction
from wikibridge.storage.lease import Lease
from wikibridge.storage.postgres import Postgres

RESTORE_LEASE = 30
"""After a restore that failed, the next one or a daemon waits for this long."""
_LOOK_EVERY = 0.2


def find_state(config: Path | None) -> tuple[Path, Postgres | None]:
    """Return the state folder, and the database that STATEDB names. Raises WikibridgeError."""
    location = locate(config)
    refuse_login_host(location)
    folder = location.state_dir
    try:
        return folder, shared_database(load_settings(config).server)
    except ConfigError:
        # No daemon uses STATEDB beside this file, so a half-edited config leaves no doubt.
        if (folder / FILE_NAME).exists():
            return folder, None
        raise


def export(source: Connection, file: Path) -> None:
    """Write the state to a new file, which needs no write-ahead log."""
    with contextlib.closing(open_database(file, SCHEMA)) as copy, reporting(file, "write"):
        copy.execute("PRAGMA journal_mode = DELETE")
        with transaction(copy):
            copy_state(source, copy)


def take_lease(database: Postgres) -> Lease:
    """Return the lease, after waiting out a leader that has died. Raises StoreError."""
    lease = Lease(database, SHARED_SCHEMA, "a restore", RESTORE_LEASE)
    try:
        if not lease.contend():
            first, began = lease.leader, time.monotonic()
            while not lease.contend():
                if lease.leader != first or time.monotonic() > began + first.seconds + 5:
                    raise StoreError(
                        f"{lease.leader.holder or 'another process'} is using {database}:"
                        " stop the daemon on every host first"
                    )
                time.sleep(_LOOK_EVERY)
    except BaseException:
        lease.close()
        raise
    return lease


def replace_state(
    lease: Lease, file: Path, keep_as: Path, state: Path, queues: Iterable[str]
) -> None:
    """Put a file's state in the database, in one transaction, and what was there in `keep_as`.

    The named queues then belong to the daemon of the folder `state`.
    """

    def write(session: Connection) -> None:
        if any(session.execute("SELECT 1 FROM records UNION ALL SELECT 1 FROM finished LIMIT 1")):
            export(session, keep_as)
        session.execute("TRUNCATE records, finished")
        session.executemany(CLAIM, [(queue, name_of_daemon(state)) for queue in queues])
        with reading(file, SCHEMA) as source:
            copy_state(source, session)

    lease.commit(write, last=True)
