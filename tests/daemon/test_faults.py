"""The whole daemon, in virtual time, against a manager that misbehaves.

Meanwhile the clock steps, and an administrator pauses, holds and cancels between any two starts.

WIKIBRIDGE_FAULT_SEEDS sets how many seeds are run.
"""

import os
import random
import time
from collections import Counter

import pytest
import trio

from tests.daemon.faulty import ENDED, KEY, TIMEOUT, FaultyManager
from tests.support.daemon import free_port
from tests.support.invariants import check_invariants
from tests.support.virtual import EPOCH, ask, virtual_daemon
from wikibridge.adapters.batches import BatchSize
from wikibridge.control.requests import CancelJobs, ControlScheduler, ReleaseHold, SetHold
from wikibridge.daemon import sender, store
from wikibridge.daemon.guard import Guard
from wikibridge.model import Start

SEEDS = int(os.environ.get("WIKIBRIDGE_FAULT_SEEDS", 12))
JOBS = 20
CONFIG = f"""
RMCFG[rm] TYPE=WIKI TIMEOUT={TIMEOUT}
DEFERTIME 20
"""


async def connect(manager, inbound, nursery):
    """Start the manager, and return the lines that join the daemon to it."""
    if inbound:
        port = free_port()
        nursery.start_soon(manager.serve_inbound, port)
        return f"RMCFG[rm] DIRECTION=IN\nSERVERPORT {port}"
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, manager.serve_classic, listeners)
    return f"RMCFG[rm] HOST=127.0.0.1 PORT={listeners[0].socket.getsockname()[1]}"


async def submit_then_behave(manager):
    for _ in range(JOBS):
        manager.submit()
        await trio.sleep(manager.random.expovariate(1 / 4))
    manager.fault_rate = 0


class Administrator:
    """Gives commands just as a start leaves, and checks that none leaves against them."""

    def __init__(self, pick, manager, monkeypatch):
        self.pick, self.manager = pick, manager
        self.paused, self.stopped = False, set()
        self._start_left = trio.Event()
        execute = Guard.execute

        async def watched(guard, commands):
            if starts := {command.job for command in commands if isinstance(command, Start)}:
                self.disobeyed |= starts if self.paused else starts & self.stopped
                self._start_left.set()
            return await execute(guard, commands)

        self.disobeyed = set()
        monkeypatch.setattr(Guard, "execute", watched)
        monkeypatch.setattr(sender, "BatchSize", lambda *_, **__: BatchSize(1, most=1))

    async def meddle(self, daemon):
        await self.let_go(daemon)
        while True:
            self._start_left = trio.Event()
            await self._start_left.wait()
            waiting = [name for name, job in self.manager.jobs.items() if job.state == "Idle"]
            kind = self.pick.choice((ControlScheduler, SetHold, SetHold, CancelJobs, None, None))
            if kind is ControlScheduler:
                await ask(daemon, ControlScheduler("pause"))
                self.paused = True
            elif kind and waiting:
                results = await ask(daemon, kind((self.pick.choice(waiting),)))
                self.stopped |= {result.id for result in results if result.ok}
            await trio.sleep(self.pick.uniform(0, 10))
            await self.let_go(daemon)

    async def let_go(self, daemon):
        self.paused = False
        await ask(daemon, ControlScheduler("resume"))
        self.stopped = {name for name in self.stopped if self.manager.jobs[name].state == "Removed"}
        await ask(daemon, ReleaseHold(("ALL",)))


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_no_fault_overcommits_or_repeats_and_every_job_runs(
    seed, tmp_path, autojump_clock, monkeypatch
):
    pick, daemon, stepped = random.Random(seed), None, 0
    monkeypatch.setattr(time, "time", lambda: EPOCH + stepped + autojump_clock.current_time())
    manager = FaultyManager(
        pick,
        check=lambda: daemon and check_invariants(daemon.scheduler),
        may_omit=lambda: daemon and not daemon.scheduler.clusters["rm"].pending.missing,
    )
    administrator = Administrator(pick, manager, monkeypatch)
    (tmp_path / "maui-private.cfg").write_text(f"CLIENTCFG[RM:rm] CSKEY={KEY}\n")

    def all_ended():
        return [job.state in ENDED for job in manager.jobs.values()] == [True] * JOBS

    async def step_the_clock():
        nonlocal stepped
        for _ in range(pick.randint(0, 3)):
            await trio.sleep(pick.uniform(0, 40))
            stepped += pick.choice((-1, 1)) * pick.choice((20, 3600, 3 * 86400))

    async def live(seconds):
        nonlocal daemon
        async with virtual_daemon(tmp_path, config, wall=time.time) as daemon:
            with trio.move_on_after(seconds) as scope:
                async with trio.open_nursery() as tasks:
                    tasks.start_soon(administrator.meddle, daemon)
                    while not all_ended() or daemon.scheduler.known("rm")[1]:
                        await trio.sleep(10)
                        # A job that was omitted at the time has missed its release.
                        if not manager.fault_rate:
                            await administrator.let_go(daemon)
                    scope.cancel()
            check_invariants(daemon.scheduler)
            assert not daemon.health().managers[0].rebuilds
            return daemon.scheduler.known("rm")[1]

    async with trio.open_nursery() as nursery:
        config = CONFIG + f"RMPOLLINTERVAL {pick.choice((1, 3, 10))}\n"
        config += await connect(manager, seed % 2, nursery)
        nursery.start_soon(manager.end_jobs)
        nursery.start_soon(step_the_clock)
        nursery.start_soon(submit_then_behave, manager)
        for _crash in range(pick.randint(0, 2)):
            await live(pick.uniform(0, 40))
        assert await live(3600) == []
        nursery.cancel_scope.cancel()
    assert all_ended(), manager.jobs
    assert not administrator.disobeyed
    history = [job for job in store.load(tmp_path).finished if job.state != "Requeued"]
    assert max(Counter(job.id for job in history).values()) == 1, "recorded twice"
    completed = {name for name, job in manager.jobs.items() if job.state == "Completed"}
    assert completed == {job.id for job in history if job.state == "Completed"}
