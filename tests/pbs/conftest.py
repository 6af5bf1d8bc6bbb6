import pytest

from tests.support.pbs import OpenPbsStandIn, TorqueStandIn


@pytest.fixture
def torque(tmp_path):
    return TorqueStandIn(tmp_path)


@pytest.fixture
def idle(tmp_path):
    """Torque with the recorded nodes and queues, and no jobs."""
    return TorqueStandIn(tmp_path, empty=True)


@pytest.fixture
def openpbs(tmp_path):
    return OpenPbsStandIn(tmp_path)
