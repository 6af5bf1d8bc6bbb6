import contextlib
import os
import sqlite3

import pytest
import trio

from tests.support.virtual import PuppetManager, virtual_daemon
from wikibridge.cli import client
from wikibridge.config import parse_settings
from wikibridge.control.messages import Query, daemon_socket
from wikibridge.daemon import handlers, store
from wikibridge.daemon.handlers import Authority, Caller, ForbiddenError, Handler, authority_of
from wikibridge.daemon.health import Health
from wikibridge.errors import WikibridgeError
from wikibridge.scheduler.state.stored import Balance

CONFIG = "RMCFG[a] TYPE=LOCAL\n"
STRANGER = os.geteuid() + 1
PLUGIN = """
from wikibridge.control.messages import Query
from wikibridge.daemon.handlers import Handler

class Greet(Query, frozen=True):
    pass

async def greet(request, caller):
    return f"hello {caller.uid}"

class Greeter:
    handlers = [Handler(Greet, greet)]
"""


class Note(Query, frozen=True):
    account: str


class Greet(Query, frozen=True):
    pass


async def note(request, caller):
    caller.daemon.scheduler.operations(caller.daemon.core.now()).deposit(request.account, 1)
    return "noted"


def run(home, config=CONFIG):
    noting = Handler(Note, note, Authority.ADMIN2, changes=True)
    return virtual_daemon(home, config, {"a": PuppetManager()}, [noting])


async def ask(home, request):
    server = client.Server(daemon_socket(home))
    return await trio.to_thread.run_sync(client.ask, server, request, str)


def balances(home):
    return [each.account for each in store.load(home).records if isinstance(each, Balance)]


@pytest.mark.parametrize(
    ("uid", "user", "lines", "authority"),
    [
        (0, "root", "ADMIN1 alice", Authority.ADMIN1),
        (os.geteuid(), "daemon", "ADMIN1 alice", Authority.ADMIN1),
        (STRANGER, "alice", "ADMIN1 bob alice\nADMIN3 alice", Authority.ADMIN1),
        (STRANGER, "alice", "ADMIN2 alice\nADMIN3 ALL", Authority.ADMIN2),
        (STRANGER, "bob", "ADMIN2 alice\nADMIN3 all", Authority.ADMIN3),
        (STRANGER, "Alice", "ADMIN1 alice", Authority.ANYONE),
    ],
)
def test_authority_follows_the_admin_lines(uid, user, lines, authority):
    assert authority_of(uid, user, parse_settings(lines).server) is authority


def test_a_job_is_changed_by_its_owner_or_an_operator():
    Caller(None, 1, "alice", Authority.ANYONE, None).require_owner("alice")
    Caller(None, 2, "bob", Authority.ADMIN2, None).require_owner("alice")
    with pytest.raises(ForbiddenError, match=r"needs the owner \(alice\) or ADMIN2"):
        Caller(None, 2, "bob", Authority.ADMIN3, None).require_owner("alice")


async def test_a_change_is_stored_before_it_is_acknowledged(tmp_path, monkeypatch):
    async with run(tmp_path) as daemon:
        monkeypatch.setattr(daemon, "wake", lambda: None)
        assert await ask(tmp_path, Note("x")) == "noted"
        assert balances(tmp_path) == ["x"]


async def test_a_caller_without_the_authority_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(handlers, "authority_of", lambda *_: Authority.ADMIN3)
    async with run(tmp_path):
        with pytest.raises(WikibridgeError, match="needs ADMIN2"):
            await ask(tmp_path, Note("x"))
        assert balances(tmp_path) == []


async def test_a_change_that_cannot_be_stored_is_not_acknowledged(tmp_path):
    async with run(tmp_path) as daemon:
        with contextlib.closing(sqlite3.connect(daemon.core.store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(WikibridgeError, match=r"cannot write .* do not repeat it"):
                await ask(tmp_path, Note("x"))
            with pytest.raises(WikibridgeError, match="nothing was changed"):
                await ask(tmp_path, Note("y"))
        await ask(tmp_path, Note("z"))
        assert balances(tmp_path) == ["x", "z"]


async def test_a_plugin_adds_a_request(tmp_path):
    (tmp_path / "greeter.py").write_text(PLUGIN)
    async with run(tmp_path, CONFIG + "PLUGIN greeter.py:Greeter"):
        assert await ask(tmp_path, Greet()) == f"hello {os.getuid()}"


async def test_a_health_check_needs_no_directory_service(tmp_path, monkeypatch):
    monkeypatch.setattr(handlers, "user_name", lambda uid: 1 / 0)
    async with run(tmp_path):
        server = client.Server(daemon_socket(tmp_path))
        health = await trio.to_thread.run_sync(client.ask, server, Health(), dict)
        assert health["pid"] == os.getpid()
