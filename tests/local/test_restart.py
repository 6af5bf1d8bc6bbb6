import os
import signal

import pytest

from tests.support.contract import reach
from tests.support.queues import (
    UNTIL_TOLD,
    eventually,
    launch,
    lines,
    pid_of,
    process_state,
    script,
    start,
)
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.model import Cancel, JobState, Resume, Status, Suspend


async def test_a_running_job_is_taken_back_with_its_processors(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        job = await launch(watcher, script(tmp_path, UNTIL_TOLD + "; exit 7", procs=4))
        [queued] = watcher.adapter.submit(script(tmp_path, "true")).ids
        await pid_of(tmp_path, job)
    async with reach(machine(), "in-process") as watcher:
        await watcher.job(job, JobState.RUNNING)
        outcomes = await watcher.do(start(watcher, job), start(watcher, queued))
        assert outcomes == [Status.REFUSED] * 2
        (tmp_path / f"end.{job}").touch()
        assert (await watcher.job(job, JobState.COMPLETED)).exit_code == 7
        assert await watcher.do(start(watcher, queued)) == [Status.DONE]
        await watcher.job(queued, JobState.COMPLETED)
    assert len(lines(tmp_path / f"pid.{job}")) == 1
    assert not list(tmp_path.glob("state/*/running/*"))


async def test_jobs_that_end_meanwhile_are_not_run_again(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        jobs = [await launch(watcher, script(tmp_path, UNTIL_TOLD + "; exit 7")) for _ in range(2)]
        leaders = [os.getpgid(await pid_of(tmp_path, job)) for job in jobs]
    (tmp_path / "end.1").touch()
    os.killpg(leaders[1], signal.SIGKILL)
    await eventually(lambda: not any(map(process_state, leaders)))
    async with reach(machine(), "in-process") as watcher:
        assert (await watcher.job("1", JobState.COMPLETED)).exit_code == 7
        assert (await watcher.job("2", JobState.COMPLETED)).exit_code == 137


async def test_a_start_that_was_stored_but_never_made_is_undone(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        watcher.adapter.workers[watcher.adapter.node.name].send = lambda order: None
        job = await launch(watcher, script(tmp_path, "true"))
    async with reach(machine(), "in-process") as watcher:
        assert (await watcher.job(job, JobState.IDLE)).attempts == 1


async def test_signals_that_were_stored_but_never_sent_are_sent(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        jobs = [await launch(watcher, script(tmp_path, UNTIL_TOLD)) for _ in range(3)]
        leaders = [os.getpgid(await pid_of(tmp_path, job)) for job in jobs]
        await watcher.do(Suspend("3"))
        watcher.adapter.workers[watcher.adapter.node.name].send = lambda order: None
        await watcher.do(Cancel("1"), Suspend("2"), Resume("3"))
    async with reach(machine(), "in-process") as watcher:
        await watcher.job("1", JobState.REMOVED)
        await eventually(lambda: [process_state(pid) for pid in leaders] == [None, "T", "S"])
        await watcher.do(Cancel("2"), Cancel("3"))
        await watcher.job("2", JobState.REMOVED)


async def test_nothing_starts_until_the_disk_has_it(machine, tmp_path, monkeypatch):
    def full_disk():
        raise ManagerError("the disk is full")

    async with reach(machine(), "in-process") as watcher:
        [job] = watcher.adapter.submit(script(tmp_path, "echo ran >>log")).ids
        with monkeypatch.context() as patch:
            patch.setattr(watcher.adapter.queue, "commit", full_disk)
            assert await watcher.do(start(watcher, job)) == [Status.REFUSED]
            assert watcher.adapter.pushed() is None
            assert not list(tmp_path.glob("state/*/running/*"))
        assert await watcher.do(start(watcher, job)) == [Status.DONE]
        assert (await watcher.job(job, JobState.COMPLETED)).attempts == 0
    assert lines(tmp_path / "log") == ["ran"]


async def test_one_process_at_a_time_has_the_queue_whatever_is_removed(machine, tmp_path):
    async with reach(machine(), "in-process"):
        for file in tmp_path.glob("state/queue-here/*.*"):
            file.unlink()
        with pytest.raises(UnfitManagerError, match=rf"another process \({os.getpid()}\)"):
            await machine().run()
