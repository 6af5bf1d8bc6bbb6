import os
from unittest import mock

import pytest
import trio
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """Two workers to a core, since many tests wait. Named files and `-s` need none."""
    if config.option.capture == "no" or any(".py" in arg for arg in config.args):
        return 0
    return min(2 * len(os.sched_getaffinity(0)), 8)


def pytest_make_parametrize_id(val, argname):
    """Every worker must find the same names, and a signed frame holds the time."""
    return argname if isinstance(val, bytes) else None


_JOB_PROCESSES = []


@pytest.fixture(autouse=True)
def reap_jobs():
    """Local jobs outlive their adapter by design, and here no init process inherits them."""
    open_process = trio.lowlevel.open_process

    async def open_and_note(*args, **options):
        process = await open_process(*args, **options)
        _JOB_PROCESSES.append(process)
        return process

    async def reap():
        _JOB_PROCESSES[:] = [process for process in _JOB_PROCESSES if process.poll() is None]

    with mock.patch.object(trio.lowlevel, "open_process", open_and_note):
        yield
    if _JOB_PROCESSES:
        trio.run(reap)
