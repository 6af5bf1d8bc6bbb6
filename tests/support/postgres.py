"""A private PostgreSQL server, and a relay that can cut its clients off."""

import contextlib
import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from tests.support.daemon import eventually, free_port
from wikibridge.storage.postgres import AwayError, Postgres

PASSWORD = "s3cret-Pa55"


class PostgresServer:
    """`with PostgresServer() as server:` runs one on loopback, or skips the test."""

    def __init__(self, flushes=True):
        """Without `flushes`, a busy disk cannot pass for an outage. It still survives a crash."""
        self._flushes = flushes
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        try:
            import psycopg  # noqa: F401
        except ImportError:
            found = []
        if not found:
            verdict = pytest.fail if os.environ.get("WIKIBRIDGE_REQUIRE_PEERS") else pytest.skip
            verdict("needs Debian's postgresql package, and psycopg")
        self._programs, self._names = found[-1].parent, itertools.count()
        self.port, self.process = free_port(), None
        root = os.geteuid() == 0
        self._user = {"user": "postgres", "group": "postgres", "extra_groups": []} if root else {}

    def __enter__(self):
        self._home = Path(tempfile.mkdtemp(prefix="wikibridge-postgres-"))
        try:
            (self._home / "password").write_text(PASSWORD)
            if self._user:
                shutil.chown(self._home, "postgres")
            options = (
                "-D data -U postgres --pwfile password -A scram-sha-256 -E UTF8 -N --no-locale"
            )
            assert self._launch("initdb", *options.split()).wait() == 0, self.log
            self.start()
            self.sql(f"CREATE ROLE maui LOGIN PASSWORD '{PASSWORD}'")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._home)

    @property
    def log(self):
        return (self._home / "log").read_text()

    def start(self):
        def answers():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(AwayError):
                return self.sql("SELECT 1")

        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        options += ["-c", f"fsync={self._flushes}"]
        self.process = self._launch("postgres", *options)
        eventually(answers, "PostgreSQL")

    def stop(self, number=signal.SIGINT):
        """SIGINT is a fast shutdown, and SIGQUIT as good as a crash."""
        if self.process:
            self.process.send_signal(number)
            self.process.wait()

    def database(self, options=""):
        """Make an empty place for state, owned by a role with no other rights.

        It is a schema, which is quicker to make, unless there are options for CREATE DATABASE.
        """
        name, start = f"state{next(self._names)}", f"postgresql://maui@127.0.0.1:{self.port}"
        if options:
            self.sql(f"CREATE DATABASE {name} OWNER maui {options}")
            return Postgres(f"{start}/{name}", PASSWORD)
        self.sql(f"CREATE SCHEMA {name} AUTHORIZATION maui")
        return Postgres(f"{start}/postgres?options=-csearch_path%3D{name}", PASSWORD)

    def sql(self, statement):
        return sql(Postgres(f"postgresql://postgres@127.0.0.1:{self.port}", PASSWORD), statement)

    def _launch(self, program, *arguments):
        with (self._home / "log").open("a") as log:
            argv = [self._programs / program, *arguments]
            return subprocess.Popen(argv, cwd=self._home, stdout=log, stderr=log, **self._user)


def sql(database, statement):
    with contextlib.closing(database.connect(60)) as session:
        rows = session.execute(statement)
        return rows.description and rows.fetchall()


class Relay:
    """Passes connections on to a server. While `cut`, they stay open and nothing gets through.

    Set `drop_answer_to` to some bytes: the next message that has them arrives, and its sender is
    then disconnected without the answer.
    """

    def __init__(self, port):
        self.cut, self.drop_answer_to = False, None
        self._target, self._open = port, True
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._open = False
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def before(self, database):
        """The same database, by way of this relay."""
        url = database.url.replace(f":{self._target}/", f":{self.port}/")
        return Postgres(url, database.password)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                threading.Thread(target=self._pass, args=(client,), daemon=True).start()

    def _pass(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._target)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._open:
                for source in select.select([] if self.cut else [client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (server if source is client else client).sendall(data)
                    if source is client and self.drop_answer_to and self.drop_answer_to in data:
                        self.drop_answer_to = None
                        server.recv(1 << 16)
                        return
