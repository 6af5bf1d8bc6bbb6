"""Plugins that hang."""

import contextlib

import pytest
from structlog.testing import capture_logs

from tests.support.daemon import ScriptedManager, eventually, job
from wikibridge.daemon import watchdog
from wikibridge.logs import Log
from wikibridge.scheduler import PluginCalls

HANGS = """
import pathlib, re, time

def hang(*_):
    pathlib.Path(__file__).with_name("hanging").touch()
    time.sleep(1000)

class Backtracks:
    def check(self, job, now):
        pathlib.Path(__file__).with_name("hanging").touch()
        re.match("(a+)+$", 99 * "a" + "!")

class Sleeps:
    check = hang

class Stubborn:
    def check(self, job, now):
        while True:
            try:
                hang()
            except BaseException:
                pass

class NeverLoads:
    __init__ = check = hang
"""


@pytest.mark.parametrize(
    ("name", "status"), [("Sleeps", 0), ("Backtracks", 0), ("Stubborn", 1), ("NeverLoads", 1)]
)
def test_sigterm_ends_a_daemon_whose_plugin_hangs(name, status, tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    with ScriptedManager(["n1:STATE=Idle;CPROC=4;"], [job("1"), job("2")]) as manager:
        daemon = manager.daemon(tmp_path, f"PLUGIN hangs.py:{name}").launch()
        with contextlib.ExitStack() as stack:
            stack.callback(daemon.kill)
            eventually((tmp_path / "hanging").exists)
            assert daemon.stop() == status
        assert not manager.started
    [event] = daemon.events("plugin interrupted")
    assert event["plugin"].endswith(name)
    assert "hangs.py:" in event["at"]


def test_a_hung_call_is_named_then_interrupted_and_its_plugin_left_alone():
    calls, plugin = PluginCalls(), object()
    dog = watchdog.Watchdog(calls, Log())

    def wait(seconds):
        for _ in range(int(seconds / watchdog.TICK)):
            dog.look()
            dog.interrupt(0, None)
        return "answered"

    with capture_logs() as events:
        assert calls.call(plugin, wait, 19) == "answered"
        wait(1)
        assert "was interrupted" in calls.call(plugin, wait, 1000).error
        assert "is not called" in calls.call(plugin, wait, 0).error
        wait(60)
        assert calls.call(plugin, wait, 0) == "answered"
    assert [(event["event"], event["seconds"]) for event in events] == [
        ("plugin holds up the daemon", 3),
        ("plugin holds up the daemon", 3),
        ("plugin interrupted", 20),
    ]
