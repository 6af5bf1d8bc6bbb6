"""A connection to PostgreSQL that is used like one to SQLite, and never waits without limit.

Each statement goes as one whole message, with its values in it. So between any two the server
counts the session as idle, and can end it however its client comes to be frozen.
"""

import contextlib
import itertools
import math
import os
import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg import errors

from wikibridge.errors import StoreError
from wikibridge.storage.postgres import AwayError, Postgres

OLDEST_SERVER = 14
"""The first that can end an idle session."""
ROWS_AT_ONCE = 500

_TICK = 0.25
_MARK = re.compile(r"\?(\d*)")
_INSERT = re.compile(r"(INSERT .* VALUES )(\([?, ]+\))(.*)", re.DOTALL)
_PASSING = (psycopg.OperationalError, psycopg.InterfaceError, psycopg.InternalError)
_UNSTORABLE = (psycopg.DataError, errors.ProgramLimitExceeded)


class UnstorableError(StoreError, OverflowError):
    """A value is too large for its column or index."""


class Session:
    """Commits each statement by itself until one says BEGIN. Every method raises StoreError."""

    def __init__(self, database: Postgres, patience: float) -> None:
        self._database, self._patience = database, patience
        self._deadline = math.inf
        self._gave_up = False
        self._closed = threading.Event()
        with self._reporting():
            self._connection = psycopg.connect(
                database.url,
                password=database.password,
                autocommit=True,
                cursor_factory=psycopg.ClientCursor,
                client_encoding="UTF8",
                connect_timeout=min(math.ceil(patience / 2), 5),
                fallback_application_name="wikibridge",
                target_session_attrs="read-write",
            )
        wire = socket.socket(fileno=os.dup(self._connection.fileno()))
        threading.Thread(target=self._watch, args=(wire,), daemon=True).start()
        try:
            self._check_server()
            self.configure(statement_timeout=patience, tcp_user_timeout=patience)
            self.execute("SET extra_float_digits = 3")
        except StoreError:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()
        self._closed.set()

    def configure(self, **timeouts: float) -> None:
        """Set some of the server's timeouts, in seconds."""
        self._run(";".join(f"SET {name} = {int(1000 * s)}" for name, s in timeouts.items()))

    def execute(self, sql: str, values: Sequence[object] = (), /) -> Any:
        """`?` stands for the next value, and `?2` for the second."""
        return self._run(self._bind(sql, [values])[0])

    def executemany(self, sql: str, rows: Iterable[Sequence[object]], /) -> None:
        """Send many rows in each message, as one statement if it is an insert."""
        insert, rows = _INSERT.fullmatch(sql), iter(rows)
        while some := list(itertools.islice(rows, ROWS_AT_ONCE)):
            if insert:
                self._run(insert[1] + ",".join(self._bind(insert[2], some)) + insert[3])
            else:
                self._run(";".join(self._bind(sql, some)))

    def has_table(self, name: str) -> bool:
        return any(self.execute("SELECT 1 WHERE to_regclass(?) IS NOT NULL", [name]))

    def _check_server(self) -> None:
        info = self._connection.info
        if info.server_version < OLDEST_SERVER * 10_000:
            raise StoreError(f"{self._database} needs PostgreSQL {OLDEST_SERVER} or later")
        if (encoding := info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"{self._database} is in {encoding}, which cannot hold every name:"
                " make it with `createdb --encoding UTF8 --template template0`"
            )

    def _bind(self, sql: str, rows: Iterable[Sequence[object]]) -> list[str]:
        order: list[int] = []

        def placeholder(mark: re.Match[str]) -> str:
            order.append(int(mark[1]) - 1 if mark[1] else len(order))
            return "%s"

        template = _MARK.sub(placeholder, sql.replace("%", "%%"))
        with self._reporting():
            bind = psycopg.ClientCursor(self._connection).mogrify
            return [bind(template, [_as_stored(row[at]) for at in order]) for row in rows]

    def _run(self, text: str) -> psycopg.Cursor[Any]:
        self._deadline = time.monotonic() + self._patience
        try:
            with self._reporting():
                return self._connection.execute(text.encode())
        finally:
            self._deadline = math.inf

    def _watch(self, wire: socket.socket) -> None:
        """No timeout of libpq's or the kernel's notices a server that is there but says nothing."""
        with wire, contextlib.suppress(OSError):
            while not self._closed.wait(_TICK):
                if time.monotonic() > self._deadline:
                    self._gave_up = True
                    wire.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # The details of an error may quote a row, and libpq's later lines are only hints.
            cause = error.diag.message_primary or " ".join(str(error).partition("\n")[0].split())
            if self._gave_up:
                cause = f"no answer came within {self._patience:g} s"
            kind = AwayError if isinstance(error, _PASSING) else StoreError
            message = f"cannot use the database {self._database}: {cause}"
            raise (UnstorableError if isinstance(error, _UNSTORABLE) else kind)(message) from None


def _as_stored(value: object) -> object:
    """SQLite keeps a truth value as a number. PostgreSQL's text can hold no NUL."""
    if isinstance(value, str):
        return value.replace("\0", "\N{SYMBOL FOR NULL}")
    return int(value) if isinstance(value, bool) else value
