"""Scheduling goes on while a command works through a long queue."""

import trio

from tests.support.memory_manager import MemoryManager
from tests.support.virtual import ask, virtual_daemon
from wikibridge.control.requests import SetHold
from wikibridge.daemon.commands import job_changes

CONFIG = "RMCFG[rm] TYPE=WIKI PORT=7321"


async def test_all_does_not_fail_for_a_job_that_ends_meanwhile(
    tmp_path, autojump_clock, monkeypatch
):
    manager, select = MemoryManager(nodes=0), job_changes.select
    stays, ends = await manager.submit(), await manager.submit()

    async def select_and_wait(*arguments, **options):
        selected = await select(*arguments, **options)
        await manager.finish(ends)
        await trio.sleep(5)
        return selected

    monkeypatch.setattr(job_changes, "select", select_and_wait)
    async with virtual_daemon(tmp_path, CONFIG, {"rm": lambda: manager}) as daemon:
        await trio.sleep(5)
        results = await ask(daemon, SetHold(("ALL",)))
    assert [(result.id, result.ok) for result in results] == [(stays, True)]
