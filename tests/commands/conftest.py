import pytest

from tests.support.office import open_office


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """For tests that only look."""
    with open_office(tmp_path_factory.mktemp("office")) as office:
        office.daemon.until(lambda: office.jobs()["210"]["state"] == "Running")
        yield office


@pytest.fixture
def office(tmp_path):
    with open_office(tmp_path) as office:
        yield office
