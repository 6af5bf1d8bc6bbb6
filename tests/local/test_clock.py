"""The wall clock is stepped under a queue."""

import time

import pytest

from tests.support.contract import reach
from tests.support.queues import UNTIL_TOLD, launch, pid_of, script
from wikibridge.model import Cancel, JobState, Resume, Status, Suspend

STEPS = pytest.mark.parametrize("seconds", [-10_000_000, 10_000_000])


@pytest.fixture
def step(monkeypatch):
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


@STEPS
async def test_a_suspension_keeps_its_true_length(machine, tmp_path, step, seconds):
    async with reach(machine(), "in-process") as watcher:
        job = await launch(watcher, script(tmp_path, UNTIL_TOLD))
        await pid_of(tmp_path, job)
        await watcher.do(Suspend(job))
    step(seconds)
    async with reach(machine(), "in-process") as watcher:
        await watcher.do(Resume(job))
        assert 0 <= (await watcher.job(job, JobState.RUNNING)).suspended_for < 100


async def test_a_step_forgets_no_finished_job(machine, tmp_path, step):
    async with reach(machine(), "in-process") as watcher:
        job = await launch(watcher, script(tmp_path, "true"))
        await watcher.job(job, JobState.COMPLETED)
        step(10_000_000)
        await watcher.adapter.poll()
        assert job in watcher.adapter.tracker.jobs


async def test_a_step_is_no_reason_to_cancel_at_the_time_limit(machine, tmp_path, step):
    async with reach(machine(), "in-process") as watcher:
        job = await launch(watcher, script(tmp_path, UNTIL_TOLD, wclimit=1800))
        await pid_of(tmp_path, job)
    step(3600)
    async with reach(machine(), "in-process") as watcher:
        assert await watcher.do(Cancel(job, wallclock=True)) == [Status.REFUSED]
        assert await watcher.do(Cancel(job)) == [Status.DONE]
        await watcher.job(job, JobState.REMOVED)


@STEPS
@pytest.mark.parametrize("rebooted", [False, True])
async def test_a_step_is_not_taken_for_a_reboot(machine, tmp_path, step, seconds, rebooted):
    async with reach(machine(), "in-process") as watcher:
        watcher.adapter.workers[watcher.adapter.node.name].send = lambda order: None
        job = await launch(watcher, script(tmp_path, "true"))
        if rebooted:
            watcher.adapter.queue.entries[job].boot = "earlier"
            watcher.adapter.queue.save(watcher.adapter.queue.entries[job])
    step(seconds)
    async with reach(machine(), "in-process") as watcher:
        await watcher.job(job, JobState.REMOVED if rebooted else JobState.IDLE)
