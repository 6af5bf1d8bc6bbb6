"""A PostgreSQL database that holds state, and how to connect to it."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from wikibridge.errors import StoreError
from wikibridge.storage.database import Schema

if TYPE_CHECKING:
    from wikibridge.storage.session import Session

READER_PATIENCE = 60


class AwayError(StoreError):
    """The server is down, slow, full or turning us away. That may pass without a restart."""


def require_driver() -> None:
    """Raise StoreError unless psycopg, which is an extra, loads."""
    try:
        importlib.import_module("psycopg")
    except ImportError:
        raise StoreError("STATEDB needs psycopg: pip install 'wikibridge[postgresql]'") from None


@dataclass(frozen=True)
class Postgres:
    url: str
    """Without the password, so it is fit for messages."""
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.url

    def connect(self, patience: float) -> "Session":
        """Open a session that waits this many seconds for each answer. Raises StoreError."""
        require_driver()
        from wikibridge.storage.session import Session

        return Session(self, patience)

    @contextlib.contextmanager
    def reading(self, schema: Schema) -> Iterator["Session | None"]:
        """Yield the state as it is at this moment, or None if there is none. Raises StoreError."""
        with contextlib.closing(self.connect(READER_PATIENCE)) as session:
            session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield session if self.version(session, schema) else None

    def version(self, session: "Session", schema: Schema) -> int:
        """Return how many migrations the database has had. Raises StoreError if too many."""
        if not session.has_table("leader"):
            return 0
        version: int = session.execute("SELECT version FROM leader").fetchone()[0]
        if version > len(schema.migrations):
            raise StoreError(
                f"{self} was written by a newer wikibridge (schema version {version}; this one"
                f" reads {len(schema.migrations)}) and has been left as it is"
            )
        return version
