import pytest

from tests.support.contract import AdapterContract
from tests.support.memory_manager import MemoryManager


class TestTheWikiConnections(AdapterContract):
    @pytest.fixture
    def cluster(self):
        return MemoryManager()
