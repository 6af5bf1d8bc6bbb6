import pytest

from tests.support.pbs import OpenPbsStandIn, TorqueStandIn
from tests.support.pbs_sessions import session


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


def _session(kind, request, tmp_path, monkeypatch, **options):
    name = request.node.originalname.removeprefix("test_")
    return session(kind, request.param, name, tmp_path, monkeypatch, **options)


@pytest.fixture(params=["real", "recorded"])
def on_openpbs(request, tmp_path, monkeypatch):
    with _session("openpbs", request, tmp_path, monkeypatch) as live:
        yield live


@pytest.fixture(params=["real", "recorded"])
def on_torque(request, tmp_path, monkeypatch):
    nodes = "node01 np=8\nnode02 np=6\nnode03 np=4"
    with _session("torque", request, tmp_path, monkeypatch, nodes=nodes) as live:
        yield live
