import pytest

from tests.support.conform import sample_manager


@pytest.fixture
def manager():
    with sample_manager() as fake:
        yield fake
