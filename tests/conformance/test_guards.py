"""A real daemon, under a 512 MiB memory cap, and what strangers and bad managers send it.

`pytest -s` shows how long each step took; the tests do not depend on it.
"""

import contextlib
import re
import resource
import socket
import sys
import time

import pytest

from tests.support.conform import KEY, NODES
from tests.support.daemon import DaemonProcess, eventually, free_port
from wikibridge.conformance.fake import FakeManager, Fault
from wikibridge.model import JobState
from wikibridge.net import acceptor

CROWD = 1000
GARBAGE = (
    b"",
    b"",
    b"0000",
    b"00000900\nCMD=REGISTER",
    b"GET / HTTP/1.1\r\n\r\n",
    bytes(range(256)),
)
CAPPED = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (512 << 20,) * 2);"
    "from wikibridge.cli.main import main; sys.exit(main())"
)


def waiting(name, more=""):
    return f"{name}:STATE=Idle;UNAME=alice;GNAME=users;WCLIMIT=60;{more}"


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    port = free_port()
    names = ("crowded", "ranges")
    config = "".join(f"RMCFG[{name}] TYPE=WIKI DIRECTION=IN\n" for name in names)
    private = "".join(f'CLIENTCFG[RM:{name}] CSKEY="{KEY}"\n' for name in names)
    process = DaemonProcess(
        tmp_path_factory.mktemp("home"), f"SERVERPORT {port}\n{config}", private
    )
    process.port = port
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.support.daemon.WIKIBRIDGE", (sys.executable, "-c", CAPPED))
        with process:
            eventually(lambda: is_open(port), "SERVERPORT")
            yield process
            assert process.process.poll() is None


@contextlib.contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"\n{what}: {time.monotonic() - began:.3f} s")


def until_running(manager, job):
    eventually(lambda: manager.cluster.jobs[job].state is JobState.RUNNING, f"job {job} to start")


def test_a_crowd_of_strangers_keeps_no_manager_from_being_served(daemon):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack, FakeManager(NODES, [waiting(1)], KEY) as manager:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 3 * CROWD), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))

        def crowd_in():
            for number in range(CROWD):
                stranger = stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
                with contextlib.suppress(ConnectionError):
                    stranger.sendall(GARBAGE[number % len(GARBAGE)])

        crowd_in()
        with timed("from dialling to a start, behind 1,000 strangers"):
            manager.dial(daemon.port, "crowded")
            until_running(manager, "1")
        crowd_in()
        with timed("from a new job to its start, after 1,000 more"):
            manager.cluster.put_job(waiting(2))
            until_running(manager, "2")
    assert [e["manager"] for e in daemon.events("manager connected")].count("crowded") == 1


def test_a_huge_header_is_refused_before_any_of_its_body(daemon):
    # Past this timeout the daemon drops any stranger, whatever it has sent.
    with socket.create_connection(("127.0.0.1", daemon.port), acceptor.PATIENCE - 1) as stranger:
        with timed("from a header of 99 MB to the close"):
            stranger.sendall(b"99999999\n")
            said = stranger.makefile("rb").read()
        assert re.fullmatch(rb"[0-9]{8}\nCMD=HELLO ARG=1 NONCE=\w+", said)


@pytest.mark.parametrize("field", ["HOSTLIST", "EXCLUDE_HOSTLIST", "TASKLIST"])
def test_a_huge_range_costs_only_its_record(daemon, field):
    bad, good = f"bad-{field}", f"good-{field}"
    with FakeManager(NODES, [waiting(bad, "IWD=here;"), waiting(good)], KEY) as manager:
        manager.script("GETJOBS", Fault(replace=("IWD=here", f"{field}=n[1-999999999]")))
        with timed(f"from dialling with a huge {field} to the next job's start"):
            manager.dial(daemon.port, "ranges")
            until_running(manager, good)
        assert manager.cluster.jobs[bad].state is JobState.IDLE
    [event] = daemon.until(
        lambda: [e for e in daemon.events("bad record ignored") if bad in str(e)]
    )
    assert "more than 131072 hosts" in str(event)
