"""The store in PostgreSQL, which several daemons share and one of them writes.

One thread does all the talking, so a slow or silent server never holds up the event loop. It waits
for the lease. From then on it commits whatever has been handed to it, or nothing, to keep that.
"""

import contextlib
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import trio

from wikibridge.daemon import store
from wikibridge.daemon.database import SHARED_SCHEMA
from wikibridge.errors import StoreError
from wikibridge.scheduler import Changes, Saved
from wikibridge.storage.database import Connection
from wikibridge.storage.lease import OVER_AT, DeposedError, Lease, uptime
from wikibridge.storage.postgres import AwayError, Postgres

BEATS = 15
"""How often in each TAKEOVERTIME the leader commits, and a standby looks."""
WEDGED_AFTER = 60
"""An event loop that has not run for this long loses the lease. A plugin is interrupted sooner."""
CLOSING_PATIENCE = 3

NO_ANSWER_YET = "the database has not answered yet"
CLAIM = "INSERT INTO queues VALUES (?, ?) ON CONFLICT (manager) DO UPDATE SET home = excluded.home"


def name_of_daemon(folder: Path) -> str:
    return f"{socket.gethostname()}:{folder.resolve()}"


class SharedStore(store.Store):
    """Until it has `loaded` the state, this daemon is a standby and what it writes is dropped."""

    def __init__(self, database: Postgres, folder: Path, seconds: float) -> None:
        super().__init__(database, None)
        self.name = name_of_daemon(folder)
        self.lease = Lease(database, SHARED_SCHEMA, self.name, seconds)
        self.won = self.loaded = self.ready = False
        """The steps of a take-over: it has the lease, it has the state, and it may act."""
        self.fatal: Exception | None = None
        """Why the thread has ended: a DeposedError, a database that we cannot use, or a bug."""
        self.sets_alarm = False
        """Have SIGALRM sent whenever the lease has gone unrenewed until it is over."""
        self._failure = NO_ANSWER_YET
        self._homes: dict[str, str] = {}
        self._claims: dict[str, str] = {}
        self._changed: str | None = None
        """The lines of `changeparam`, until they are taken to be committed."""
        self._prune_before = 0
        self._handed = self._committed = 0
        self._closing = False
        self._loop_ran = uptime()
        self._mutex, self._work = threading.Lock(), threading.Event()
        self._news, self._token = trio.Event(), trio.lowlevel.current_trio_token()
        self._thread = threading.Thread(target=self._run, name="store", daemon=True)

    @property
    def problem(self) -> str:
        if self._failure or self.lease.held or not self.won:
            return self._failure
        return f"the database {self.path} has confirmed no commit for too long"

    @property
    def leads(self) -> bool:
        return self.ready and self.lease.held and not self.fatal

    @property
    def standby(self) -> str:
        if self.ready:
            return "" if self.leads else "this daemon has lost its lease as leader"
        if self.won:
            return "this daemon is taking over"
        leader = self.lease.leader.holder
        known = leader and not self._failure
        return "this daemon is a standby" + (f", and the leader is {leader}" if known else "")

    def write(self, changes: Changes, *, to_disk: bool = False) -> None:
        """Hand the changes to the thread. Raises StoreError if that is known to be failing."""
        if not self.loaded:
            return
        if not store.is_empty(changes):
            with self._mutex:
                self._pending = store.merge(self._pending, changes)
                self._handed += 1
            self._work.set()
        if problem := self.problem:
            raise StoreError(problem)

    async def committed(self) -> None:
        wanted = self._handed
        while self._committed < wanted:
            if problem := self.problem:
                raise StoreError(problem)
            await self.news()

    def prune(self, before: int) -> bool:
        """The thread takes a step with each commit."""
        self._prune_before = before
        return False

    def note_changed(self, lines: Sequence[str]) -> None:
        if self.loaded:
            with self._mutex:
                self._changed = "\n".join(lines)
                self._handed += 1
            self._work.set()

    def claim_queue(self, manager: str) -> None:
        if (home := self._homes.get(manager, self.name)) != self.name:
            raise StoreError(
                f"its queue is on {home}, and runs only while the daemon there leads. To move it"
                " here, use `wikibridge backup` and `restore`"
            )
        with self._mutex:
            self._homes[manager] = self._claims[manager] = self.name

    def use(self, database: Postgres) -> None:
        """Take up a new password, from the next connection on."""
        self.path = self.lease.database = database

    async def news(self) -> None:
        """Return when the thread has got further, and soon in any case."""
        self._loop_ran = uptime()
        with trio.move_on_after(self.lease.seconds / BEATS / 4):
            await self._news.wait()

    async def load(self) -> tuple[Saved, list[str]]:
        """Read the state, and what the last leader had `note_changed`. Raises StoreError."""
        return await trio.to_thread.run_sync(self._read, abandon_on_cancel=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """At the end, store what is left, or raise StoreError, and give the lease up."""
        self._thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._work.set()
            self._thread.join(CLOSING_PATIENCE if self.won else 0)
        if self._committed < self._handed:
            raise StoreError(self.problem or f"the database {self.path} did not answer in time")

    def _read(self) -> tuple[Saved, list[str]]:
        with self.lease.database.reading(SHARED_SCHEMA) as session:
            assert session
            self._homes = dict(session.execute("SELECT manager, home FROM queues"))
            (changed,) = session.execute("SELECT changed FROM parameters").fetchone()
            return store.read_saved(self.path, session), [*filter(None, changed.split("\n"))]

    def _run(self) -> None:
        try:
            while not (self.won or self._closing):
                self._contend()
            while self.won and not self._commit_next():
                self._work.wait(self.lease.seconds / BEATS)
        except Exception as error:
            self.fatal, self._failure = error, str(error)
        finally:
            self.lease.close()
            self._tell()

    def _contend(self) -> None:
        try:
            self.won, self._failure = self.lease.contend(), ""
        except AwayError as error:
            self._failure = str(error)
        self._tell()
        if not self.won:
            self._work.wait(self.lease.seconds / BEATS)

    def _commit_next(self) -> bool:
        """Commit all that has been handed over, trying until it works. Return True at the end."""
        self._work.clear()
        last = self._closing
        if uptime() > self._loop_ran + WEDGED_AFTER and not last:
            return False
        with self._mutex:
            # To stop the daemon undoes `changeparam`, as it does without a standby.
            changed = "" if last and self.loaded else self._changed
            write = partial(self._write, self._pending, self._claims, changed)
            self._pending, self._claims, self._changed = Changes({}, []), {}, None
            handed = self._handed
        while True:
            try:
                self.lease.commit(write, last=last)
            except DeposedError:
                raise
            except StoreError as error:
                self._failure = str(error)
                self._tell()
                if self._closing:
                    return True
                self._work.clear()
                self._work.wait(self.lease.seconds / BEATS)
                self._work.set()
            else:
                break
        left = self.lease.renewed + OVER_AT * self.lease.seconds - uptime()
        if self.sets_alarm and left > 0:
            signal.setitimer(signal.ITIMER_REAL, left)
        self._committed, self._failure = handed, ""
        self._tell()
        return last

    def _write(
        self, changes: Changes, claims: dict[str, str], changed: str | None, connection: Connection
    ) -> None:
        store.put(connection, changes)
        if changed is not None:
            connection.execute("UPDATE parameters SET changed = ?", [changed])
        connection.executemany(CLAIM, claims.items())
        if self._prune_before and not store.prune(connection, self._prune_before):
            self._prune_before = 0

    def _tell(self) -> None:
        def announce() -> None:
            self._news.set()
            self._news = trio.Event()

        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(announce)
