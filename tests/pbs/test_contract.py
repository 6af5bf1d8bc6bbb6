import pytest

from tests.support.contract import AdapterContract, Cluster, reach
from tests.support.pbs import SERVER_DOWN, read


class RecordedTorque(Cluster):
    def __init__(self, stand_in):
        self.stand_in = stand_in
        self.adapter = stand_in.adapter()

    async def submit(self):
        return self.stand_in.submit()

    async def finish(self, job_id):
        self.stand_in.finish(job_id)

    async def break_down(self):
        self.stand_in.first(SERVER_DOWN)

    async def recover(self):
        self.stand_in.first("")


class TestTorque(AdapterContract):
    @pytest.fixture
    def cluster(self, idle):
        return RecordedTorque(idle)


@pytest.mark.parametrize("way", ["inbound", "classic"])
@pytest.mark.parametrize("recording", ["torque", "openpbs"])
async def test_an_agent_loses_nothing_of_the_recordings(request, recording, way):
    stand_in = request.getfixturevalue(recording)
    direct = await read(stand_in)
    async with reach(stand_in.adapter(), way) as watcher:
        await watcher.poll()
    assert watcher.view.jobs == direct.jobs
    assert watcher.view.class_limits == direct.class_limits
    for name, node in direct.nodes.items():
        assert watcher.view.nodes[name].features == node.features
        assert watcher.view.nodes[name].free_procs == node.free_procs
