"""Snapshots and the pacer, in virtual time and with a pretended cost."""

import contextlib
from types import SimpleNamespace

import pytest
import trio

from tests.support.bench import MANAGER, Bench, job, nodes
from wikibridge.daemon.status import pacing
from wikibridge.daemon.status.pacing import Pacer, Snapshot, UnavailableError
from wikibridge.daemon.status.sources import Sources
from wikibridge.model import Report


class Work:
    """Each step takes 10 ms. The result is the number of the attempt."""

    def __init__(self, clock):
        self.clock, self.cpu, self.taken, self.steps, self.broken = clock, 0.0, 0, 1, False

    def __call__(self):
        self.taken += 1
        for _ in range(self.steps):
            self.cpu += 0.01
            self.clock.jump(0.01)
            yield
        if self.broken:
            raise KeyError("a bug")
        return self.taken


@pytest.fixture
def work(autojump_clock, monkeypatch):
    work = Work(autojump_clock)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(thread_time=lambda: work.cpu))
    return work


@contextlib.asynccontextmanager
async def snapshot_of(work):
    snapshot = Snapshot("queue", work, Pacer())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(snapshot.run)
        yield snapshot
        nursery.cancel_scope.cancel()


async def test_many_requests_together_get_a_third_of_the_time(work, autojump_clock):
    pacer, work.steps = Pacer(), 10
    async with trio.open_nursery() as nursery:
        for _ in range(30):
            nursery.start_soon(pacer.run, work())
    assert work.cpu / trio.current_time() == pytest.approx(1 / 3, abs=0.01)


async def test_nothing_is_read_unasked_and_readers_share_one_reading(work, autojump_clock):
    async with snapshot_of(work) as snapshot:
        await trio.sleep(3600)
        assert work.taken == 0
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(snapshot.get)
        assert await snapshot.get() == 1
        await trio.sleep(pacing.FRESH + 1)
        assert await snapshot.get() == 2


async def test_a_costly_view_is_renewed_seldom_and_keeps_nobody_waiting(work, autojump_clock):
    work.steps = 200
    async with snapshot_of(work) as snapshot:
        with pytest.raises(UnavailableError, match="still being read"):
            await snapshot.get()
        await trio.sleep(30)
        assert await snapshot.get() == 1
        await trio.sleep(30)
        assert await snapshot.get() == 1
        await trio.sleep(10)
        assert await snapshot.get() == 2


async def test_a_failing_view_is_an_answer_and_recovers(work, autojump_clock):
    work.broken = True
    async with snapshot_of(work) as snapshot:
        with pytest.raises(UnavailableError, match="cannot be read"):
            await snapshot.get()
        work.broken = False
        await trio.sleep(pacing.FRESH + 1)
        assert await snapshot.get() == 2


async def test_the_page_does_not_force_a_gradual_change_through_at_once(autojump_clock):
    bench = Bench("", nodes(1))
    scheduler, report = bench.scheduler, Report(jobs=[job(f"j{n}") for n in range(3000)])
    scheduler.apply(MANAGER, report, bench.now, None, gradually=True)
    core = SimpleNamespace(now=lambda: bench.now)
    queue = Sources(SimpleNamespace(scheduler=scheduler, core=core)).queue
    async with trio.open_nursery() as nursery:
        nursery.start_soon(queue.run)
        with pytest.raises(UnavailableError, match="still being read"):
            await queue.get()
        assert scheduler.is_busy
        while scheduler.is_busy:
            scheduler.work()
        await trio.sleep(30)
        assert len((await queue.get()).table.rows) == 3000
        nursery.cancel_scope.cancel()


async def test_work_in_other_threads_gets_a_third_of_the_time_too(autojump_clock):
    pacer = Pacer()

    async def look_up():
        async with pacer.turn(trio.current_time):
            await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(look_up)
    assert trio.current_time() == 4 + 3 * pacing.REST
