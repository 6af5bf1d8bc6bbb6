"""What an agent passes on beside its records."""

import pytest
from msgspec.structs import replace

from tests.support.contract import reach
from tests.support.memory_manager import MemoryManager
from wikibridge.model import Quota


@pytest.mark.parametrize("way", ["inbound", "classic"])
async def test_quotas_and_what_jobs_hold_of_them_cross_the_wire(way):
    manager = MemoryManager()
    licence = Quota("licence matlab@db", 2, "licence", planned=True)
    manager.truth.list_quotas([licence])
    job = manager.truth.jobs[await manager.submit()]
    manager.truth.put_job(replace(job, quotas=((licence.name, 2),)))
    async with reach(manager, way) as watcher:
        await watcher.poll()
        assert watcher.view.quotas == (licence,)
        assert watcher.view.jobs[job.id].quotas == ((licence.name, 2),)
        manager.truth.list_quotas([])
        await watcher.until(lambda: not watcher.view.quotas)
