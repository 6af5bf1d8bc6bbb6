import contextlib
import itertools
import json
import os
import shutil
import sqlite3

import pytest

from tests.support.contract import reach
from tests.support.daemon import DaemonProcess, eventually
from tests.support.queues import UNTIL_TOLD, launch, lines, outcome, pid_of, script, start
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.config import ManagerSettings, Settings
from wikibridge.daemon import store
from wikibridge.daemon.backup import make_backup, restore
from wikibridge.daemon.history import read_history
from wikibridge.errors import StoreError, UnfitManagerError
from wikibridge.model import Cancel, JobState
from wikibridge.scheduler import Changes
from wikibridge.storage.backup import refuse_unfinished_restore

LOCAL = "RMCFG[local] TYPE=LOCAL PROCS=2\n"


def machine(state):
    adapter = open_adapter(ManagerSettings("here", "LOCAL", procs=4), Context(Settings(), state))
    return reach(adapter, "in-process")


def tree(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def backup(released, tmp_path):
    make_backup(released, tmp_path / "backup")
    return tmp_path / "backup"


def test_a_backup_is_private_and_brings_back_every_store(released, tmp_path):
    (released / "maui-private.cfg").write_text("a key")
    (released / "adapter-mine").mkdir()
    (released / "adapter-mine/notes").write_text("kept")
    names = set(map(str, make_backup(released, tmp_path / "backup")))
    assert names >= {"hosts-site.json", "queue-pool/jobs.db", "queue-local/running/4.0"}
    assert "maui-private.cfg" not in names
    restore(tmp_path / "backup", tmp_path / "new")
    assert store.load(tmp_path / "new") == store.load(released)
    assert (tmp_path / "new/adapter-mine/notes").read_text() == "kept"
    for path in [tmp_path / "backup", *tmp_path.glob("backup/**/*"), *tmp_path.glob("new/**/*")]:
        assert path.stat().st_mode & 0o077 == 0, path


def test_a_backup_overwrites_nothing_and_needs_a_state(released, backup, tmp_path):
    with pytest.raises(StoreError, match="not empty"):
        make_backup(released, backup)
    with pytest.raises(StoreError, match="no state"):
        make_backup(tmp_path / "nothing", tmp_path / "other")
    assert (backup / "backup.json").exists()


@pytest.mark.parametrize(
    ("name", "table"), [("wikibridge.db", "records"), ("queue-pool/jobs.db", "entries")]
)
def test_a_damaged_state_makes_no_backup(released, tmp_path, name, table):
    with contextlib.closing(sqlite3.connect(released / name)) as database, database:
        database.execute(f"UPDATE {table} SET body = 'x'")
    with pytest.raises(StoreError, match=f"{name} is damaged"):
        make_backup(released, tmp_path / "backup")
    assert not list(tmp_path.glob("backup/*"))


@pytest.mark.parametrize("name", ["backup.json", "wikibridge.db", "queue-pool/jobs.db"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 99)])
def test_a_bad_backup_touches_nothing(released, backup, name, harm):
    harm(backup / name)
    before = tree(released)
    with pytest.raises(StoreError, match=name):
        restore(backup, released)
    assert tree(released) == before


def test_a_restore_can_be_interrupted_at_every_step(released, backup, tmp_path, monkeypatch):
    wanted = store.load(released)
    with store.open_store(released) as opened:
        opened.write(Changes({"pause": None}, []))
    later, refusals = store.load(released), 0
    for step in itertools.count():
        state, calls = shutil.copytree(released, tmp_path / f"try{step}"), itertools.count()

        def rename(*paths, step=step, calls=calls, real=os.rename):
            if next(calls) == step:
                raise KeyboardInterrupt
            real(*paths)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "rename", rename)
            restore(backup, state)
            break
        try:
            refuse_unfinished_restore(state)
            assert store.load(state) == later
        except StoreError:
            refusals += 1
        restore(backup, state)
        refuse_unfinished_restore(state)
        assert store.load(state) == wanted
    assert refusals > 10


async def test_a_queue_does_not_open_halfway_through_a_restore(tmp_path):
    (tmp_path / "restore.pending").mkdir()
    with pytest.raises(UnfitManagerError, match="interrupted"):
        async with machine(tmp_path):
            pass


async def test_a_restore_waits_for_agents_and_other_users_of_a_database(backup, tmp_path):
    async with machine(tmp_path / "new"):
        with pytest.raises(StoreError, match="daemon or agent"):
            restore(backup, tmp_path / "new")
    with contextlib.closing(sqlite3.connect(tmp_path / "new/queue-here/jobs.db")) as other:
        other.execute("SELECT * FROM marks")
        daemon = DaemonProcess(tmp_path / "new", "")
        assert "another program" in daemon.command("restore", backup).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_root_restores_for_the_owner_of_the_state(backup, tmp_path):
    (tmp_path / "new").mkdir()
    os.chown(tmp_path / "new", 1234, 1234)
    restore(backup, tmp_path / "new")
    assert {path.stat().st_uid for path in tmp_path.glob("new/**/*")} == {1234}


@pytest.mark.parametrize("forgotten", [False, True])
async def test_what_ran_since_the_backup_stays_as_it_ended(tmp_path, monkeypatch, forgotten):
    state = tmp_path / "state"
    async with machine(state) as watcher:
        watcher.adapter.submit(script(tmp_path, "exit $WIKIBRIDGE_INDEX", count=4))
        DaemonProcess(state, "").command("backup", tmp_path / "backup", check=True)
        await watcher.do(start(watcher, "1"), start(watcher, "2"), Cancel("3"))
        for job in "12":
            await watcher.job(job, JobState.COMPLETED)
        await pid_of(tmp_path, await launch(watcher, script(tmp_path, UNTIL_TOLD)))
        dropped = watcher.adapter.submit(script(tmp_path, "true"))
        with monkeypatch.context() as patch:
            patch.setattr("wikibridge.adapters.local.queue.FINISHED_SHOWN", 0 if forgotten else 9)
            await watcher.adapter.poll()
    counts = restore(tmp_path / "backup", state).queues["queue-here"]
    assert counts == {"ended": 2, "unfinished": 2, "dropped": 1}
    async with machine(state) as watcher:
        assert [(await watcher.job(job, JobState.COMPLETED)).exit_code for job in "12"] == [0, 1]
        for job in "34":
            await watcher.job(job, JobState.IDLE)
        await watcher.job("5", JobState.RUNNING)
        (tmp_path / "end.5").touch()
        assert (await watcher.job("5", JobState.COMPLETED)).exit_code == 0
        assert "restore" in (await outcome(watcher.adapter.queue, dropped)).failures[0].why
        assert watcher.adapter.submit(script(tmp_path, "true")).ids == ["7"]


async def test_sound_queues_can_be_kept(tmp_path):
    async with machine(tmp_path / "state") as watcher:
        DaemonProcess(tmp_path / "state", "").command("backup", tmp_path / "backup", check=True)
        [job] = watcher.adapter.submit(script(tmp_path, "true")).ids
    assert not restore(tmp_path / "backup", tmp_path / "state", keep_queues=True).queues
    async with machine(tmp_path / "state") as watcher:
        await watcher.job(job, JobState.IDLE)


async def test_another_queue_of_the_same_name_says_nothing_about_the_backup(tmp_path):
    async with machine(tmp_path / "first") as watcher:
        watcher.adapter.submit(script(tmp_path, "true", count=2))
    make_backup(tmp_path / "first", tmp_path / "backup")
    async with machine(tmp_path / "second") as watcher:
        await watcher.job(await launch(watcher, script(tmp_path, ":")), JobState.COMPLETED)
        await pid_of(tmp_path, await launch(watcher, script(tmp_path, UNTIL_TOLD)))
    (tmp_path / "end.2").touch()
    restore(tmp_path / "backup", tmp_path / "second")
    async with machine(tmp_path / "second") as watcher:
        for job in "12":
            await watcher.job(job, JobState.IDLE)


async def test_with_only_the_run_records_left_no_started_job_runs_again(tmp_path):
    state = tmp_path / "state"
    async with machine(state) as watcher:
        watcher.adapter.submit(script(tmp_path, UNTIL_TOLD, count=2))
        await watcher.adapter.execute([start(watcher, "1")])
        # Job 1 is stored as started, and has no record yet.
        DaemonProcess(state, "").command("backup", tmp_path / "backup", check=True)
        await watcher.do(start(watcher, "2"))
        await pid_of(tmp_path, "2")
        (tmp_path / "end.1").touch()
        await watcher.job("1", JobState.COMPLETED)
    (state / "queue-here/jobs.db").write_text("ruined")
    restore(tmp_path / "backup", state)
    async with machine(state) as watcher:
        await watcher.job("1", JobState.REMOVED)
        await watcher.job("2", JobState.RUNNING)
        (tmp_path / "end.2").touch()
        await watcher.job("2", JobState.COMPLETED)


@pytest.mark.parametrize("ruined", ["wikibridge.db", "queue-local/jobs.db"])
def test_a_busy_daemon_is_backed_up_and_no_job_runs_twice(tmp_path, ruined):
    def ended():
        history = read_history(tmp_path / "wikibridge.db")
        return [job.id for job in history if job.exit_code == 0]

    work = "id=$WIKIBRIDGE_JOB_ID; echo $id >>ran; until [ $id -lt 9 -o -e go ]; do sleep .05; done"
    with DaemonProcess(tmp_path, LOCAL) as daemon:
        daemon.command("submit", "--count", "30", "--", "sh", "-c", work, cwd=tmp_path, check=True)
        files = json.loads(daemon.command("backup", "--json", tmp_path / "backup").stdout)["files"]
        assert "queue-local/jobs.db" in files
        assert "is running" in daemon.command("restore", tmp_path / "backup").stderr
        (tmp_path / "go").touch()
        daemon.until(lambda: len(ended()) == 30)
        daemon.command("schedctl", "-s", check=True)
        daemon.kill()
        # The write-ahead log of the main store, with the pause in it, is still there.
        for file in tmp_path.glob(f"{ruined}*" if "queue" in ruined else ruined):
            os.truncate(file, 9)
        assert "ended since" in daemon.command("restore", tmp_path / "backup", check=True).stdout
        assert not daemon.start().health().paused
        daemon.until_up()
        eventually(lambda: json.loads(daemon.command("showq", "--json").stdout) == [])
    assert sorted(lines(tmp_path / "ran"), key=int) == [str(job) for job in range(1, 31)]
    assert len(set(ended())) == len(ended()) > 0
