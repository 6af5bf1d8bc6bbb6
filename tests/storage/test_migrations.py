import contextlib
import sqlite3
import subprocess

import msgspec
import pytest

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, free_port
from wikibridge.adapters.local import store as queue
from wikibridge.daemon import database, store
from wikibridge.daemon.history import query_history, read_history
from wikibridge.errors import ManagerError, StoreError
from wikibridge.protocol.jobs import parse_job
from wikibridge.scheduler import Changes, FinishedJob
from wikibridge.storage.database import Migration, Schema, open_database

TAGS = {"Marks", "Run", "AdminReservation", "FairshareWindow", "Balance", "Lien", "Pause"}


def tag(record):
    return record.__struct_config__.tag


def contents(folder):
    """SQLite's shared memory is no part of the state, nor is an empty write-ahead log."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.stat().st_size)
    return {file: file.read_bytes() for file in files if not file.name.endswith("-shm")}


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def stored_runs(folder):
    return {
        it.job.id: it
        for it in store.load(folder).records
        if tag(it) == "Run" and it.manager == "site"
    }


def test_a_new_field_of_the_history_needs_a_migration(tmp_path):
    with store.open_store(tmp_path) as opened:
        columns = query_history(opened.path, "SELECT name FROM pragma_table_info('finished')")
    assert {name for (name,) in columns} == set(FinishedJob.__struct_fields__)
    assert set(database.FINISHED_FIELDS) == set(FinishedJob.__struct_fields__)


def test_every_stored_field_is_still_read(released):
    """A field of a record that was renamed or removed would be dropped without a word."""

    def assert_kept(stored, value):
        if isinstance(value, msgspec.Struct) and isinstance(stored, dict):
            fields = {field.encode_name: field.name for field in msgspec.structs.fields(value)}
            for name in stored.keys() - {value.__struct_config__.tag_field}:
                assert_kept(stored[name], getattr(value, fields[name]))
        elif isinstance(value, tuple):
            for pair in zip(stored, value, strict=True):
                assert_kept(*pair)

    bodies = query_history(released / "wikibridge.db", "SELECT body FROM records ORDER BY rowid")
    for (body,), record in zip(bodies, store.load(released).records, strict=True):
        assert_kept(msgspec.msgpack.decode(body), record)


def test_migration_keeps_every_record_and_erases_environments(released):
    before = store.load(released)
    assert set(map(tag, before.records)) == TAGS
    assert len(before.finished) >= 5
    assert any(b"hunter2" in data for data in contents(released).values())
    with store.open_store(released) as opened:
        assert query_history(opened.path, "PRAGMA user_version")[0][0] >= 2
        # Other processes look, since closing a file here would drop SQLite's locks.
        assert subprocess.run(["grep", "-rq", "hunter2", released]).returncode == 1
    after = store.load(released)
    assert after.finished == before.finished
    changed = [new for old, new in zip(before.records, after.records, strict=True) if old != new]
    assert {it.job.id: it.job.extra for it in changed} == {"1": (("IWD", "/home/alice"),), "4": ()}


def test_migration_erases_free_pages(released):
    script = """
        PRAGMA secure_delete = OFF;
        INSERT INTO records VALUES ('x', printf('%.99999c', 'Z'));
        DELETE FROM records WHERE key = 'x';
    """
    sql(released / "wikibridge.db", script)
    assert b"Z" * 9 in (released / "wikibridge.db").read_bytes()
    with store.open_store(released):
        pass
    assert b"Z" * 9 not in (released / "wikibridge.db").read_bytes()


@pytest.mark.parametrize(
    "fields",
    ["ENV=A=s3", "env=s3", "X.Env=s3", "A47=s3", "a47=s3", "R1.ENV=s3", "ENV=A=1;TOKEN=s3",
     "ENVIRONMENT=s3", "Variable_List=s3", "SUBMITSTRING=export A=s3", "JOBENV=s3", "EXPORT=s3"],
)  # fmt: skip
def test_an_environment_is_never_stored(released, fields):
    run = stored_runs(released)["1"]
    with store.open_store(released) as opened:
        for name, more in (("1", fields), ("4", "WATTS=30")):
            job = parse_job(f"{name}:STATE=Idle;IWD=/x;{more};".encode())
            opened.write(Changes({f"run site {name}": msgspec.structs.replace(run, job=job)}, []))
    extras = {name: dict(it.job.extra) for name, it in stored_runs(released).items()}
    assert extras == {"1": {"IWD": "/x"}, "4": {"IWD": "/x", "WATTS": "30"}}


def test_readers_leave_an_old_file_as_it_is(released):
    before = contents(released)
    with store.open_store(released, read_only=True):
        assert store.load(released).finished
    assert len(list(read_history(released / "wikibridge.db"))) >= 5
    simulate = [*WIKIBRIDGE, "simulate", released / "wikibridge.db", "--policy", "fcfs"]
    subprocess.run(simulate, check=True, capture_output=True)
    assert contents(released) == before


def test_a_daemon_carries_on_where_the_release_stopped(released, tmp_path):
    config = (
        f"STATEDIR {released}\nSERVERPORT {free_port()}\nAMCFG[bank] TYPE=BUILTIN\n"
        "RMCFG[local] TYPE=LOCAL PROCS=2\nRMCFG[pool] TYPE=PILOT\nSITECFG[me] PROVIDER=local\n"
    )

    def endings():
        history = read_history(released / "wikibridge.db")
        ended = (job for job in history if job.state != "Requeued" and job.manager != "site")
        return sorted((job.manager, int(job.id), job.exit_code) for job in ended)

    with DaemonProcess(released, config) as daemon:
        assert daemon.health().paused
        daemon.until(lambda: not daemon.command("canceljob", "3@pool").returncode)
        daemon.command("schedctl", "-r", check=True)
        daemon.until(lambda: len(endings()) >= 11)
        assert (
            daemon.command("submit", "--manager", "local", "--", "true", cwd=tmp_path).stdout
            == "7\n"
        )
    exits = {"local": [0, 3, None, 7, 0, 0], "pool": [0, 3, None, 0, 0]}
    assert [it for it in endings() if it[1] < 7] == [
        (manager, job, code) for manager in exits for job, code in enumerate(exits[manager], 1)
    ]


def test_a_failed_migration_changes_nothing(tmp_path):
    first, second = Migration(["CREATE TABLE one (a)"]), Migration(["CREATE TABLE two (a)"])

    def interrupt(_):
        raise KeyboardInterrupt

    open_database(tmp_path / "db", Schema(7, [first])).close()
    with pytest.raises(KeyboardInterrupt):
        open_database(tmp_path / "db", Schema(7, [first, second, Migration(convert=interrupt)]))
    with contextlib.closing(open_database(tmp_path / "db", Schema(7, [first]))) as connection:
        assert connection.execute("SELECT name FROM sqlite_master").fetchall() == [("one",)]
    open_database(tmp_path / "db", Schema(7, [first, second])).close()
    with pytest.raises(StoreError, match="newer"):
        open_database(tmp_path / "db", Schema(7, [first]))


def test_a_newer_queue_is_refused(tmp_path):
    queue.Store(tmp_path / "jobs.db").close()
    sql(tmp_path / "jobs.db", "PRAGMA user_version = 99")
    with pytest.raises(ManagerError, match="newer wikibridge"):
        queue.Store(tmp_path / "jobs.db")
