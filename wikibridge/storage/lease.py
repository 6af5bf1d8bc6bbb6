"""The right to write a PostgreSQL database, which one process has at a time.

The leader holds an advisory lock. The server frees it when the leader's session ends, and ends a
session that has been silent for too long. The table `leader` has one row, for the rest:

- `term` grows with each new leader. One that reconnects learns from it whether another has led.
- `beat` grows with each commit, and an idle leader commits nothing but that. So a leader that lost
  the answer to a commit can tell whether it happened, and others can tell that the leader lives.

The lock may be freed before its holder knows, as by a restart of the server. So the holder acts
only for a part of `seconds` after each commit, and no other asks for the lock until it has seen
`beat` stand still for all of them. Each measures on its own clock, so the clocks need not agree.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from wikibridge.errors import StoreError
from wikibridge.storage.database import Schema
from wikibridge.storage.postgres import AwayError, Postgres

if TYPE_CHECKING:
    from wikibridge.storage.session import Session

HELD_FOR = 0.6
"""The part of a lease's time for which its holder may act."""
OVER_AT = 0.8
"""The part after which it must have stopped. The rest is for what is still on its way."""

_CREATE = """
    CREATE TABLE leader AS SELECT 0 AS version, 0::bigint AS term, 0::bigint AS beat,
        ''::text AS holder, 0::float8 AS seconds
"""
_LOCK = "SELECT pg_try_advisory_lock(?, 'leader'::regclass::oid::int)"


class DeposedError(StoreError):
    """The database is no longer as this process left it, so what it remembers is out of date."""


class Leader(NamedTuple):
    term: int
    beat: int
    holder: str
    """Empty if the last one gave the lease up."""
    seconds: float


def uptime() -> float:
    """Unlike the monotonic clock, this goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    """One thread calls the methods, which block and raise StoreError. Any may read the rest."""

    def __init__(self, database: Postgres, schema: Schema, name: str, seconds: float) -> None:
        self.database, self.seconds = database, seconds
        self.leader = Leader(0, 0, "", 0)
        """The row as it was last seen or written."""
        self.renewed = -math.inf
        """The uptime at which this holder's last commit began."""
        self._schema, self._name = schema, name
        self._session: Session | None = None
        self._locked = False
        self._still_since = math.inf

    @property
    def held(self) -> bool:
        return uptime() < self.renewed + HELD_FOR * self.seconds

    def contend(self) -> bool:
        """Look at the leader once, and take its place if it is gone. Return whether we lead."""
        with self._connected() as session:
            if self._still_since == math.inf:
                self._create(session)
            before, seen = self.leader, self._read(session)
            self.leader = seen
            if seen != before or self._still_since == math.inf:
                self._still_since = uptime()
            if seen.holder and uptime() < self._still_since + seen.seconds:
                return False
            if not self._lock(session):
                return False
            if self._read(session) != seen:
                self.close()
                return False
            ours = Leader(seen.term + 1, seen.beat + 1, self._name, self.seconds)
            self._advance(session, ours, self._migrate)
            return True

    def commit(self, write: Callable[["Session"], None], *, last: bool = False) -> None:
        """Do `write` in one transaction, and renew the lease or, if it is the `last`, give it up.

        After a failure, call this with the same `write`: it takes effect exactly once.
        """
        after = self.leader._replace(beat=self.leader.beat + 1, holder="" if last else self._name)
        with self._connected() as session:
            if not self._locked:
                # Only with the lock is it certain that our last session can commit no more.
                locked, found = self._lock(session), self._read(session)
                if found.term != after.term or found.beat not in (self.leader.beat, after.beat):
                    raise DeposedError(self._why_deposed(found))
                if not locked:
                    raise AwayError(f"an earlier session still holds the lock in {self.database}")
                if found.beat == after.beat:
                    self.leader = found
                    return
            self._advance(session, after, write)

    def close(self) -> None:
        if self._session:
            self._session.close()
        # After an outage the old leader gets its full time to come back.
        self._session, self._locked, self._still_since = None, False, math.inf

    @contextlib.contextmanager
    def _connected(self) -> Iterator["Session"]:
        try:
            if self._session is None:
                self._session = self.database.connect(HELD_FOR * self.seconds)
                silence = OVER_AT * self.seconds
                self._session.configure(
                    idle_session_timeout=silence, idle_in_transaction_session_timeout=silence
                )
                # A commit must outlast a crash of the server, whatever its own default.
                self._session.execute(
                    "SELECT set_config('synchronous_commit', 'on', false)"
                    " WHERE current_setting('synchronous_commit') = 'off'"
                )
            yield self._session
        except BaseException:
            self.close()
            raise

    def _create(self, session: "Session") -> None:
        if not session.has_table("leader"):
            # Two daemons may be starting together.
            session.execute("SELECT pg_advisory_lock(?, 0)", [self._schema.application_id])
            session.execute("BEGIN")
            if not session.has_table("leader"):
                session.execute(_CREATE)
            session.execute("COMMIT; SELECT pg_advisory_unlock_all()")
        self.database.version(session, self._schema)

    def _migrate(self, session: "Session") -> None:
        for migration in self._schema.migrations[self.database.version(session, self._schema) :]:
            for statement in migration.statements:
                session.execute(statement)
        session.execute("UPDATE leader SET version = ?", [len(self._schema.migrations)])

    def _read(self, session: "Session") -> Leader:
        return Leader(
            *session.execute(f"SELECT {', '.join(Leader._fields)} FROM leader").fetchone()
        )

    def _lock(self, session: "Session") -> bool:
        self._locked = bool(session.execute(_LOCK, [self._schema.application_id]).fetchone()[0])
        return self._locked

    def _advance(self, session: "Session", to: Leader, write: Callable[["Session"], None]) -> None:
        began = uptime()
        changed = session.execute(
            "BEGIN; UPDATE leader SET term = ?, beat = ?, holder = ?, seconds = ?"
            " WHERE term = ? AND beat = ?",
            [*to, self.leader.term, self.leader.beat],
        )
        changed.nextset()
        if changed.rowcount != 1:
            raise DeposedError(self._why_deposed(self._read(session)))
        write(session)
        session.execute("COMMIT")
        self.leader, self.renewed = to, began if to.holder else -math.inf

    def _why_deposed(self, found: Leader) -> str:
        if found.term > self.leader.term:
            return f"{found.holder or 'another process'} has taken over {self.database}"
        return f"{self.database} has gone back to an earlier state, and has lost commits"
