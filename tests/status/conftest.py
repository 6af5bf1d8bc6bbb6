import pytest

from tests.support.browser import Reader, chromium
from tests.support.daemon import ScriptedManager, job
from tests.support.status import MARKUP, SECRET, Site, StatusPort

NODES = [f"n{n}:STATE={'Down' if n == 5 else 'Idle'};CPROC=4;CMEMORY=8000;" for n in range(1, 7)]
POLICY = """
SERVERNAME aurora
FSPOLICY DEDICATEDPS
USERCFG[alice] FSTARGET=30+
SRCFG[debug] PERIOD=INFINITY HOSTLIST=n6 USERLIST=nobody
"""
RUNNING = {"STATE": "Running", "STARTTIME": "{now-600}", "TASKLIST": "n1:n1:n1:n1:n2:n2:n2:n2"}
JOBS = [
    job("long", TASKS=8, WCLIMIT=4200, **RUNNING),
    job("wide", TASKS=16, WCLIMIT=1800, UNAME="bob", QUEUETIME="{now-9000}", NAME=MARKUP),
    job("short", TASKS=4, WCLIMIT=1200, UNAME="carol", NAME=MARKUP),
    job("huge", TASKS=99, UNAME="carol", QUEUETIME="{now-8000}", ENV=f"TOKEN={SECRET}"),
    *(job(f"later{n}", TASKS=4, WCLIMIT=86400, UNAME="dave") for n in range(40)),
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def reader(browser):
    reader = Reader(browser)
    yield reader
    reader.leave()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`wide` has a reservation for when `long` ends, and `short` is backfilled before it."""
    port, home = StatusPort(), tmp_path_factory.mktemp("site")
    with (
        ScriptedManager(NODES, JOBS) as manager,
        manager.daemon(home, POLICY + port.config) as daemon,
    ):
        daemon.until(lambda: "short" in manager.started)
        made = daemon.command("setres", "-n", "repair", "-s", "+2:00:00", "-d", "30:00", "n1")
        assert made.returncode == 0, made.stderr
        yield Site(manager, daemon, port)
