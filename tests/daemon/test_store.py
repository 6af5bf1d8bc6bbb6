import contextlib
import os
import sqlite3

import msgspec
import pytest
from msgspec.structs import replace

from wikibridge.daemon import store
from wikibridge.daemon.database import FILE_NAME
from wikibridge.daemon.history import query_history, read_history
from wikibridge.errors import StoreError
from wikibridge.model import Job, Request, Share
from wikibridge.scheduler.state.stored import Balance, Changes, FinishedJob, Overrides, StoredRun
from wikibridge.storage.lock import locked

RUN = StoredRun(
    "rm", Job("7", requests=(Request(features=(frozenset("ab"),)),)), (Share("n1", 2),), 50
)
HOLD = Overrides("rm", "8", holds=frozenset({"user"}))
ENDED = FinishedJob("rm", "007", "Completed", "é", "g", "", "", "", 2, 1, 0, 60, 1, 2, 3, 0, True)


def write(folder, records, finished=()):
    with store.open_store(folder) as opened:
        opened.write(Changes(records, list(finished)))


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / FILE_NAME)) as database, database:
        database.execute(statement)


def test_records_come_back_as_last_written(tmp_path):
    write(tmp_path, {"run": RUN, "hold": HOLD, "bank": Balance("a", 1)}, [ENDED])
    write(tmp_path, {"hold": None, "bank": Balance("a", 2.5), "never written": None})
    saved = store.load(tmp_path)
    assert saved.records == [RUN, Balance("a", 2.5)]
    assert saved.finished == [ENDED]


def test_files_are_private(tmp_path):
    with locked(tmp_path), store.open_store(tmp_path) as opened:
        opened.write(Changes({"hold": HOLD}, []), to_disk=True)
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert len(modes) == 4
    assert set(modes.values()) == {0o600}


def test_the_lock_names_its_holder(tmp_path):
    second = locked(tmp_path)
    with locked(tmp_path), pytest.raises(StoreError, match=f"process {os.getpid()}"):
        second.__enter__()
    with locked(tmp_path):
        pass


def spoil(change):
    return lambda folder: (folder / FILE_NAME).write_bytes(
        change((folder / FILE_NAME).read_bytes())
    )


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (spoil(lambda data: b""), "damaged"),
        (spoil(lambda data: b"garbage" * 999), "damaged"),
        (spoil(lambda data: data[: len(data) // 2]), "damaged"),
        (spoil(lambda data: data[:4096] + b"\xff" * 4096 + data[8192:]), "damaged"),
        (spoil(lambda data: data[:-4096] + bytes(4096)), "damaged"),
        (lambda folder: sql(folder, "UPDATE records SET body = 'x'"), "damaged"),
        (lambda folder: sql(folder, "DROP TABLE finished"), "damaged"),
        (lambda folder: sql(folder, "PRAGMA user_version = 99"), "newer wikibridge"),
        (lambda folder: sql(folder, "PRAGMA application_id = 0"), "not wikibridge's"),
    ],
)
def test_a_bad_file_is_reported_and_left_alone(tmp_path, harm, message):
    write(tmp_path, {"run": RUN}, [ENDED] * 500)
    harm(tmp_path)
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(StoreError, match=message):
        store.load(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_a_failed_write_goes_with_the_next_and_only_once(tmp_path):
    with store.open_store(tmp_path) as opened:
        with contextlib.closing(sqlite3.connect(opened.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="cannot write"):
                opened.write(Changes({"run": RUN}, [ENDED]))
        assert "locked" in opened.problem
        opened.write(Changes({"hold": HOLD}, []))
        opened.write(Changes({}, []))
        assert not opened.problem
    saved = store.load(tmp_path)
    assert (saved.records, saved.finished) == ([RUN, HOLD], [ENDED])


def test_one_unstorable_job_does_not_keep_the_others_out(tmp_path):
    huge = replace(RUN, job=Job("9", wclimit=10**30))
    write(tmp_path, {"huge": huge, "run": RUN}, [ENDED, replace(ENDED, wclimit=10**30)])
    saved = store.load(tmp_path)
    assert (saved.records, saved.finished) == ([RUN], [ENDED])


def test_pruning_takes_only_older_jobs(tmp_path):
    write(tmp_path, {}, [replace(ENDED, end=end) for end in range(2500)])
    with store.open_store(tmp_path) as opened:
        while opened.prune(2400):
            pass
        assert [job.end for job in read_history(opened.path)] == list(range(2400, 2500))
        assert len(list(read_history(opened.path, since=2490))) == 10
        assert query_history(opened.path, "SELECT user, sum(procs) FROM finished") == [("é", 200)]


def test_a_read_only_store_makes_no_file(tmp_path):
    with store.open_store(tmp_path, read_only=True) as opened:
        opened.write(Changes({"run": RUN}, [ENDED]))
    assert not list(tmp_path.iterdir())


def test_a_retracted_row_goes_before_its_correction_is_added(tmp_path):
    unknown = replace(ENDED, exit_code=None, charge=0.1)
    write(tmp_path, {}, [ENDED, unknown, ENDED])
    with store.open_store(tmp_path) as opened:
        opened.write(Changes({}, [], [ENDED]))
        opened.write(Changes({}, [replace(ENDED, end=9)], [unknown, replace(ENDED, end=9)]))
    assert store.load(tmp_path).finished == [ENDED, replace(ENDED, end=9)]


def test_a_row_is_retracted_while_it_waits_for_the_disk(tmp_path):
    waiting = replace(ENDED, id="8")
    write(tmp_path, {}, [ENDED])
    with store.open_store(tmp_path) as opened:
        with contextlib.closing(sqlite3.connect(opened.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            for changes in (Changes({}, [waiting]), Changes({}, [], [waiting, ENDED])):
                with pytest.raises(StoreError):
                    opened.write(changes)
        opened.write(Changes({}, []))
    assert store.load(tmp_path).finished == []


def test_a_retraction_does_not_scan_the_history(tmp_path):
    with store.open_store(tmp_path) as opened:
        plan = query_history(opened.path, f"EXPLAIN QUERY PLAN {store._ENDED_AT}", ENDED.end)
    assert "finished_by_end" in str(plan)


def test_the_defaults_that_stored_jobs_leave_out_never_change():
    def not_blank(kind):
        fields = msgspec.structs.fields(kind)
        return {each.name: each.default for each in fields if each.default and not each.required}

    assert not_blank(Job) == {"state": "Idle", "requests": (Request(),), "class_slots": 1}
    assert not_blank(Request) == {"tasks": 1, "procs": 1}
    assert not_blank(Share) == {}
