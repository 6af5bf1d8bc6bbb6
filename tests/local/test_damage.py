"""A queue whose jobs.db has rows that cannot be decoded."""

import contextlib
import sqlite3

import pytest
from msgspec import msgpack

from tests.support.contract import reach
from tests.support.queues import (
    UNTIL_TOLD,
    eventually,
    launch,
    outcome,
    pid_of,
    process_state,
    script,
    start,
)
from wikibridge.adapters.local.requests import Retry
from wikibridge.adapters.local.salvage import DAMAGED_BATCH, DAMAGED_JOB
from wikibridge.adapters.local.store import QueuedJob
from wikibridge.adapters.local.sweeps import Subject
from wikibridge.errors import WikibridgeError
from wikibridge.model import Dependency, JobState, Status

RUBBISH = [b"", b"\xc1", "text", 7, msgpack.encode({"id": "x"}), msgpack.encode(QueuedJob(9, 9))]


def spoil(folder, sql, *values):
    path = folder / "state/queue-here/jobs.db"
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        assert database.execute(sql, values).rowcount


@pytest.mark.parametrize("body", RUBBISH)
async def test_a_damaged_job_fails_alone_and_can_be_retried(machine, tmp_path, body):
    async with reach(machine(), "in-process") as watcher:
        receipt = watcher.adapter.submit(script(tmp_path, "true", count=2))
        watcher.adapter.submit(script(tmp_path, "true", depends=(Dependency("afterok", "1"),)))
    spoil(tmp_path, "UPDATE entries SET body = ? WHERE id = 1", body)
    async with reach(machine(), "in-process") as watcher:
        await watcher.job("3", JobState.REMOVED)
        assert await watcher.do(start(watcher, "1"), start(watcher, "2")) == [
            Status.REFUSED,
            Status.DONE,
        ]
        [failure] = (await outcome(watcher.adapter.queue, receipt)).failures
        assert (failure.job, failure.why) == ("1", DAMAGED_JOB)
        assert Subject(watcher.adapter.queue, "s1").retry(Retry("s1", ())).indices == (0,)


async def test_a_damaged_job_that_runs_is_killed(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        pid = await pid_of(tmp_path, await launch(watcher, script(tmp_path, UNTIL_TOLD)))
    spoil(tmp_path, "UPDATE entries SET body = x'c1'")
    async with reach(machine(), "in-process") as watcher:
        await watcher.job("1", JobState.REMOVED)
        await eventually(lambda: not process_state(pid))


@pytest.mark.parametrize("harm", ["UPDATE batches SET body = x'c1'", "DELETE FROM batches"])
@pytest.mark.parametrize("before", [0, 1])
async def test_a_damaged_sweep_loses_only_its_waiting_jobs(machine, tmp_path, harm, before):
    async with reach(machine(), "in-process") as watcher:
        others = [watcher.adapter.submit(script(tmp_path, "true")) for _ in range(before)]
        receipt = watcher.adapter.submit(script(tmp_path, UNTIL_TOLD, count=2))
        others.append(watcher.adapter.submit(script(tmp_path, "true")))
        running, waiting = receipt.ids
        await watcher.do(start(watcher, running))
        await pid_of(tmp_path, running)
    spoil(tmp_path, f"{harm} WHERE first = ?", receipt.first)
    async with reach(machine(), "in-process"):
        pass
    async with reach(machine(), "in-process") as watcher:
        (tmp_path / f"end.{running}").touch()
        [failure] = (await outcome(watcher.adapter.queue, receipt)).failures
        assert (failure.job, failure.why) == (waiting, DAMAGED_BATCH)
        with pytest.raises(WikibridgeError, match="submit it again"):
            Subject(watcher.adapter.queue, receipt.sweep).retry(Retry(receipt.sweep, ()))
        for other in others:
            await watcher.do(start(watcher, other.ids[0]))
            assert not (await outcome(watcher.adapter.queue, other)).failed
