import pytest

from tests.support.contract import AdapterContract, Cluster
from tests.support.pbs import SERVER_DOWN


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
