"""The whole daemon, in virtual time, against a manager that misbehaves.

WIKIBRIDGE_FAULT_SEEDS sets how many seeds are run.
"""

import os
import random
import time
from collections import Counter

import pytest
import trio

from tests.daemon.faulty import KEY, TIMEOUT, FaultyManager
from tests.support.daemon import free_port
from tests.support.invariants import check_invariants
from tests.support.virtual import EPOCH, virtual_daemon
from wikibridge.daemon import store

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


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_no_fault_overcommits_or_repeats_and_every_job_runs(
    seed, tmp_path, autojump_clock, monkeypatch
):
    monkeypatch.setattr(time, "time", lambda: EPOCH + autojump_clock.current_time())
    pick, daemon = random.Random(seed), None
    manager = FaultyManager(pick, check=lambda: daemon and check_invariants(daemon.scheduler))
    (tmp_path / "maui-private.cfg").write_text(f"CLIENTCFG[RM:rm] CSKEY={KEY}\n")

    def all_ran():
        return [job.state for job in manager.jobs.values()] == ["Completed"] * JOBS

    async with trio.open_nursery() as nursery:
        config = CONFIG + f"RMPOLLINTERVAL {pick.choice((1, 3, 10))}\n"
        config += await connect(manager, seed % 2, nursery)
        nursery.start_soon(manager.end_jobs)
        nursery.start_soon(submit_then_behave, manager)
        for _crash in range(pick.randint(0, 2)):
            async with virtual_daemon(tmp_path, config) as daemon:
                await trio.sleep(pick.uniform(0, 40))
        async with virtual_daemon(tmp_path, config) as daemon:
            with trio.move_on_after(3600):
                while not all_ran():
                    await trio.sleep(5)
            check_invariants(daemon.scheduler)
        nursery.cancel_scope.cancel()
    assert all_ran(), manager.jobs
    runs = Counter(job.id for job in store.load(tmp_path).finished if job.start)
    assert [job for job, count in runs.items() if count > 1] == [], "recorded twice"
