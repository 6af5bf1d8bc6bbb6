import pytest

from tests.storage.conftest import released  # noqa: F401
from tests.support.postgres import PostgresServer


@pytest.fixture(scope="session")
def server():
    with PostgresServer(flushes=False) as running:
        yield running
