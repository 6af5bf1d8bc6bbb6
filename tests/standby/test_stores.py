"""Both stores give back the same, and `backup` and `restore` move state between them."""

import contextlib
import json
import re
import time
from types import SimpleNamespace

import pytest
import trio
from msgspec.structs import astuple, replace

from tests.daemon.test_store import ENDED, HOLD, RUN
from tests.support.daemon import DaemonProcess, ScriptedManager, eventually, job
from tests.support.pair import thorough
from tests.support.postgres import PASSWORD, sql
from wikibridge.config import parse_settings
from wikibridge.control.requests import ShowStatistics
from wikibridge.daemon import shared_store, store
from wikibridge.daemon.backup import make_backup, restore
from wikibridge.daemon.commands.jobs import ended_job
from wikibridge.daemon.commands.statistics import show_statistics
from wikibridge.daemon.database import FINISHED_FIELDS
from wikibridge.daemon.history import query_history, read_history
from wikibridge.daemon.shared_store import SharedStore
from wikibridge.daemon.startup import open_core
from wikibridge.errors import StoreError
from wikibridge.logs import Log
from wikibridge.model import Job
from wikibridge.scheduler.state.stored import Balance, Changes

ODD = "'; DROP TABLE finished; -- %s ?1 \\ \\x00 $$ é 𝄞\n"
HISTORY = [
    replace(ENDED, id="7.head", user=ODD, name=ODD, charge=0.1 + 0.2, exit_code=-9),
    replace(ENDED, id="70", state="Requeued", wclimit=0, queue_time=0, exit_code=None),
    replace(ENDED, id="7-b", start=0, state="Removed", backfilled=False),
    replace(ENDED, id="8", procs=2**40, wclimit=2**40, end=500, queue_time=9, user="bob"),
    replace(ENDED, id="9", wclimit=7, end=400, user="bob", manager="other"),
]
STEPS = [
    Changes({"run": RUN, ODD: HOLD, "bank": Balance("a", 1)}, [*HISTORY, ENDED, ENDED]),
    Changes({"run": None, "bank": Balance(ODD, 2.5), "never": None}, [], [ENDED]),
    Changes({"huge": replace(RUN, job=Job("9", wclimit=10**30)), "run": RUN}, []),
    Changes({}, [replace(ENDED, wclimit=10**30), replace(ENDED, name="\udc80"), HISTORY[3]]),
]


@contextlib.asynccontextmanager
async def leading(database, folder, seconds=60):
    opened = SharedStore(database, folder, seconds)
    with opened.running():
        while not opened.won:
            assert not opened.fatal
            await opened.news()
        opened.loaded = True
        yield opened


@pytest.fixture
async def both(server, tmp_path):
    database = server.database()
    async with leading(database, tmp_path) as shared:
        with store.open_store(tmp_path) as local:
            for changes in STEPS:
                for each in (shared, local):
                    each.write(changes)
                    await each.committed()
    return database, tmp_path / "wikibridge.db"


async def test_the_same_changes_leave_the_same_state(both):
    database, file = both
    saved = store.load(database)
    assert saved == store.load(file.parent)
    assert saved.records == [HOLD, Balance(ODD, 2.5), RUN]
    assert saved.finished == [*HISTORY, ENDED, HISTORY[3]]
    assert list(read_history(database, 3)) == list(read_history(file, 3))
    columns = "SELECT attname FROM pg_attribute WHERE attrelid = 'finished'::regclass"
    assert {name for (name,) in sql(database, columns)} >= set(FINISHED_FIELDS)


def core_of(location):
    async def query(text, *values):
        return query_history(location, text, *values)

    questions = SimpleNamespace(add_unfinished=lambda *_: iter(()))
    return SimpleNamespace(
        query_history=query, now=lambda: 0, scheduler=SimpleNamespace(questions=questions)
    )


async def test_the_commands_get_the_same_from_either_history(both):
    cores = [core_of(location) for location in both]
    for by in (None, "user", "group", "account", "class", "qos"):
        callers = [SimpleNamespace(daemon=SimpleNamespace(core=core)) for core in cores]
        shared, local = [await show_statistics(ShowStatistics(by), each) for each in callers]
        for ours, theirs in zip(map(astuple, shared), map(astuple, local), strict=True):
            assert ours == pytest.approx(theirs) and [*map(type, ours)] == [*map(type, theirs)]
        assert sum(row.jobs for row in shared) == 5
    for word, found in {"7": "7.head", "9@other": "9", "9@rm": None, ODD: None, "\0": None}.items():
        shared, local = [await ended_job(core, word) for core in cores]
        assert shared == local and (shared and shared.id) == found


async def test_what_only_postgresql_cannot_hold_stops_nothing_else(server, tmp_path):
    database, long = server.database(), "".join(map(str, range(9999)))
    async with leading(database, tmp_path) as opened:
        opened.write(Changes({long: RUN, "hold\0": HOLD}, [replace(ENDED, name="a\0b")]))
        await opened.committed()
    saved = store.load(database)
    assert (saved.records, saved.finished) == ([HOLD], [replace(ENDED, name="a␀b")])


async def test_pruning_takes_only_older_jobs(server, tmp_path):
    database = server.database()
    async with leading(database, tmp_path) as opened:
        opened.write(Changes({}, [replace(ENDED, end=end) for end in range(2500)]))
        await opened.committed()
        opened.prune(2400)
        for _ in range(3):
            opened.write(Changes({"hold": HOLD}, []))
            await opened.committed()
    assert [each.end for each in read_history(database)] == list(range(2400, 2500))


async def test_a_daemon_whose_loop_is_stuck_lets_its_lease_lapse(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_store, "WEDGED_AFTER", 0.5)
    async with leading(server.database(), tmp_path, seconds=2) as opened:
        eventually(lambda: not opened.lease.held)
        with trio.fail_after(60):
            while not opened.lease.held:
                await opened.news()


def test_released_state_goes_into_postgresql_and_back_whole(server, released, tmp_path):
    database, wanted = server.database(), store.load(released)
    history = list(read_history(released / "wikibridge.db"))
    make_backup(released, tmp_path / "first")
    restored = restore(tmp_path / "first", released, database)
    assert not list(released.glob("wikibridge.db*"))
    assert store.load(restored.replaced) == wanted
    restore(tmp_path / "first", tmp_path / "plain")
    with store.open_store(tmp_path / "plain"):
        assert store.load(database) == store.load(tmp_path / "plain")
    assert len(store.load(database).records) == len(wanted.records)
    assert list(read_history(database)) == history
    make_backup(released, tmp_path / "second", database)
    restore(tmp_path / "second", tmp_path / "back")
    assert store.load(tmp_path / "back") == store.load(database)
    assert (tmp_path / "back" / "queue-pool" / "jobs.db").exists()


async def test_a_restore_keeps_what_it_replaces_and_spares_a_leader(server, both, tmp_path):
    database, before = both[0], store.load(both[0])
    (other := tmp_path / "other").mkdir()
    with store.open_store(other) as opened:
        opened.write(Changes({"bank": Balance("other")}, []))
    make_backup(other, tmp_path / "backup")
    home = tmp_path / "home"
    async with leading(database, tmp_path):
        with pytest.raises(StoreError, match="stop the daemon on every host"):
            await trio.to_thread.run_sync(restore, tmp_path / "backup", home, database)
    assert store.load(database) == before and not list(home.glob("restore.*"))
    replaced = restore(tmp_path / "backup", home, database).replaced
    assert store.load(database) == store.load(other)
    assert list(read_history(replaced / "statedb.db")) == list(read_history(both[1]))


@thorough
def test_a_site_moves_to_postgresql_by_what_the_messages_say(server, tmp_path):
    database = server.database()
    with ScriptedManager(["n1:STATE=Idle;CPROC=2;"], [job("1"), job("2", TASKS=9)]) as manager:
        with manager.daemon(tmp_path) as daemon:
            daemon.until(lambda: manager.started)
            assert daemon.command("sethold", "2").returncode == 0
            time.sleep(1)  # A job that ran for no time is not replayed.
            manager.finish("1")
            daemon.until(lambda: list(read_history(tmp_path / "wikibridge.db")))
        private = f"{manager.private}CLIENTCFG[STATEDB] PASSWORD={PASSWORD}"
        daemon = DaemonProcess(tmp_path, f"{manager.config}STATEDB {database}", private)
        assert "run `wikibridge backup FOLDER` and then" in daemon.command("serve").stderr
        for step in ("backup", "restore"):
            assert daemon.command(step, tmp_path / "moving").returncode == 0
        with daemon:
            daemon.until(lambda: daemon.health().managers and daemon.health().well)
            shown = [
                daemon.command(*words)
                for words in (
                    ("checkjob", "2"),
                    ("checkjob", "1"),
                    ("showstats", "-u"),
                    ("simulate", "--from", "state", "--json"),
                    ("backup", tmp_path / "nightly"),
                    ("showconfig", "-v"),
                    ("check-config", "--show"),
                )
            ]
    assert [each.stderr for each in shown] == [""] * len(shown)
    held, ended, statistics, replay, *_ = (each.stdout for each in shown)
    assert "hold" in held.lower() and "it completed" in ended and "alice" in statistics
    assert json.loads(replay)["jobs"] == 1
    assert list(read_history(tmp_path / "nightly" / "wikibridge.db")) == list(
        read_history(database)
    )
    assert PASSWORD not in "".join(each.stdout for each in shown) + daemon.output.read_text()


def test_a_folder_that_has_used_statedb_does_not_start_afresh_without_it(server, tmp_path):
    """As when STATEDB is misspelt, or is in a maui-private.cfg that has gone."""
    database, home = server.database(), tmp_path / "home"
    plain = parse_settings("RMCFG[a] TYPE=LOCAL", path=home / "maui.cfg")
    shared = parse_settings(f"RMCFG[a] TYPE=LOCAL\nSTATEDB {database}", path=home / "maui.cfg")

    async def start(settings):
        with open_core(settings, {}, Log()):
            pass

    trio.run(start, shared)
    with pytest.raises(StoreError, match=re.escape(f"has kept its state in {database}")):
        trio.run(start, plain)
    (home / "hosts-a.json").write_text("{}")
    with pytest.raises(StoreError, match="Set it again for the backup"):
        make_backup(home, tmp_path / "incomplete")
    with store.open_store(tmp_path) as opened:
        opened.write(Changes({"bank": Balance("lab")}, []))
    make_backup(tmp_path, tmp_path / "backup")
    restore(tmp_path / "backup", home)
    trio.run(start, plain)
    (home / "wikibridge.db").unlink()
    trio.run(start, plain)
