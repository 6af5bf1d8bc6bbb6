import pytest

from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.config import ManagerSettings, Settings


@pytest.fixture
def machine(tmp_path):
    """Makes adapters for one queue. The jobs that a test leaves running end with it."""

    def make(settings=None):
        manager = ManagerSettings("here", "LOCAL", procs=4, memory=1000)
        return open_adapter(manager, Context(settings or Settings(), tmp_path / "state"))

    yield make
    for note in tmp_path.glob("pid.*"):
        note.unlink()
