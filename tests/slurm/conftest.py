import contextlib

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
def new_slurm(monkeypatch):
    """Starts a cluster with the options of `private_cluster`, and puts its commands on PATH."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            cluster = stack.enter_context(private_cluster(**options))
            monkeypatch.setenv("PATH", cluster.path)
            return cluster

        yield start


@pytest.fixture
def own_slurm(new_slurm):
    """A cluster like `slurm`, for a test that changes the cluster itself."""
    return new_slurm()
