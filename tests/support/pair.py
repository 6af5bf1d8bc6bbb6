"""Two real daemons with one config and one database, and the faults that can strike them."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest

from tests.support import load
from tests.support.daemon import DaemonProcess, eventually
from tests.support.postgres import PASSWORD, Relay
from wikibridge.cli import client
from wikibridge.control.requests import Deposit
from wikibridge.daemon import store
from wikibridge.daemon.history import read_history
from wikibridge.errors import WikibridgeError

FAULTS = ("kill", "freeze", "cut", "restart", "crash", "hang")
"""The first three strike the leader, and the others the database."""
thorough = pytest.mark.skipif(
    not os.environ.get("WIKIBRIDGE_THOROUGH"), reason="set WIKIBRIDGE_THOROUGH=1"
)


class Member(DaemonProcess):
    """A daemon that reaches the database by a relay of its own."""

    def __init__(self, home, server, database, config, private):
        home.mkdir()
        self.relay = Relay(server.port)
        config += f"\nSTATEDB {database.url.replace(f':{server.port}/', '/')}\n"
        private += f"\nCLIENTCFG[STATEDB] PASSWORD={PASSWORD}\n"
        super().__init__(home, config, private, os.environ | {"PGPORT": str(self.relay.port)})

    def __enter__(self):
        self.relay.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.kill()
        self.relay.__exit__()

    def command(self, name, *words, **options):
        """The config names no port for the database, so a command needs the relay's too."""
        return super().command(name, *words, env=self._env, **options)

    def role(self):
        """`leader` or `standby`, or None while it is neither in good order."""
        health = self._answers()
        if health and not health.store_problem and "taking over" not in health.standby:
            return "standby" if health.standby else "leader"
        return None

    def becomes(self, role):
        self.until(lambda: self.role() == role, f"{self.home.name} to be {role}")
        return self

    def starts(self):
        health = self._answers()
        return sum(manager.starts for manager in health.managers) if health else 0


@contextlib.contextmanager
def pair(folder, server, config, private="", own=("", "")):
    """Yield the database, its leader and a standby. `own` has further lines for each daemon."""
    database = server.database()
    with Member(folder / "a", server, database, config + own[0], private) as first:
        first.becomes("leader")
        with Member(folder / "b", server, database, config + own[1], private) as second:
            yield database, first, second.becomes("standby")


def strike(fault, server, leader, standby):
    """Return the leader and the standby after a fault, and the seconds until a job started again.

    These count from the fault or, if it struck the database, from when that is back.
    """
    if fault == "kill":
        leader.kill()
    elif fault == "freeze":
        leader.process.send_signal(signal.SIGSTOP)
    elif fault == "cut":
        leader.relay.cut = True
    elif fault == "hang":
        leader.relay.cut = standby.relay.cut = True
        leader.until(lambda: leader.health().standby and standby.health().store_problem)
        leader.relay.cut = standby.relay.cut = False
    else:
        server.stop(signal.SIGINT if fault == "restart" else signal.SIGQUIT)
        server.start()
    began = time.monotonic()
    if fault in FAULTS[:3]:
        standby.until(standby.starts, "the standby to start a job")
    else:
        leader.until(lambda: not leader.role() or time.monotonic() > began + 1)
        before = leader.starts()
        leader.until(lambda: leader.starts() > before or standby.starts(), "a job to start")
    seconds = time.monotonic() - began
    if fault == "kill":
        leader.start()
    leader.process.send_signal(signal.SIGCONT)
    leader.relay.cut = False
    if standby.starts():
        leader, standby = standby, leader
    return leader.becomes("leader"), standby.becomes("standby"), seconds


def run_rounds(folder, server, faults, config="", seed=1):
    """Strike with each fault under load, and yield it with its seconds. Then check the state."""
    pick, done = random.Random(seed), threading.Event()
    with (
        load.BusyManager(lists_ended_for=90) as manager,
        pair(folder, server, manager.config + load.CONFIG + config, manager.private) as daemons,
    ):
        database, leader, standby = daemons
        servers = [client.Server(each.server.path, 3) for each in (leader, standby)]
        admin = load.Administrator(leader.server, manager)

        def give_commands():
            while not done.wait(0.02):
                try:
                    admin.work()
                except WikibridgeError:
                    admin.server = servers[admin.server.path == servers[0].path]

        client.tell(leader.server, Deposit("lab", load.FUNDS))
        leader.until_up()
        admin.work()
        commands = threading.Thread(target=give_commands)
        commands.start()
        try:
            for fault in faults:
                load.wait_for_a_moment(pick, manager)
                leader, standby, seconds = strike(fault, server, leader, standby)
                assert manager.violations == []
                yield fault, seconds
            assert commands.is_alive()
        finally:
            done.set()
            commands.join()
        manager.submitting = False
        eventually(lambda: {it.id for it in read_history(database)} >= set(manager.work))
        for daemon in (standby, leader):
            daemon.stop()
            assert PASSWORD not in daemon.output.read_text()
    load.check_state(list(read_history(database)), store.load(database).records, manager, admin)
