import pytest

from tests.support.slurm import private_cluster


@pytest.fixture(scope="module")
def shared_cluster():
    with private_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(shared_cluster, monkeypatch):
    """A real cluster with the gate and no unfinished jobs, whose commands are on PATH."""
    monkeypatch.setenv("PATH", shared_cluster.path)
    yield shared_cluster
    shared_cluster.clear()


@pytest.fixture
def own_slurm(monkeypatch):
    """The same, for a test that changes the cluster itself."""
    with private_cluster() as cluster:
        monkeypatch.setenv("PATH", cluster.path)
        yield cluster
