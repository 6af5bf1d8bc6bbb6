"""The whole daemon against the stand-in commands."""

import json
import time

from tests.support.daemon import DaemonProcess


def test_the_recorded_queue_is_scheduled_around_what_must_not_start(torque, tmp_path):
    # The recorded jobs began long ago, and must not be cancelled for that.
    config = torque.config("TIMEOUT=60") + "JOBMAXOVERRUN 36500:00:00:00\n"
    # One waits for its start time, which the calendar has overtaken.
    torque.alter("28.localhost", Execution_Time=int(time.time()) + 86400)
    with DaemonProcess(tmp_path, config) as daemon:
        daemon.until(lambda: torque.field("32.localhost", "comment"), "a comment")
        shown = json.loads(daemon.command("showq", "--json", check=True).stdout)
    assert "its queue closed is stopped" in torque.field("29.localhost", "comment")
    assert len(shown) == 32
    starts = daemon.events("start")
    assert starts and {event["outcome"] for event in starts} == {"done"}
    barred = {f"{job}.localhost" for job in (25, 26, 27, 28, 29, 32, "33[4]", "33[5]")}
    assert not barred & {event["job"] for event in starts}


def test_openpbs_with_a_suspend_policy_does_not_start(openpbs, tmp_path):
    daemon = DaemonProcess(tmp_path, openpbs.config("TIMEOUT=60") + "PREEMPTPOLICY SUSPEND")
    try:
        assert daemon.launch().process.wait(60) != 0
    finally:
        daemon.kill()
    assert "use REQUEUE or CANCEL" in daemon.output.read_text()


def test_openpbs_stays_up_when_a_reload_asks_for_suspension(openpbs, tmp_path):
    config = openpbs.config("TIMEOUT=60")
    with DaemonProcess(tmp_path, config) as daemon:
        refused = daemon.until_up().reload(config + "PREEMPTPOLICY SUSPEND")
        assert refused["event"].startswith("reload refused")
        line = config.count("\n") + 1
        assert f"maui.cfg:{line}: PREEMPTPOLICY SUSPEND cannot be used" in refused["problem"]
        assert not daemon.health().managers[0].problem
        assert daemon.reload(config + "PREEMPTPOLICY CANCEL")["event"] == "reloaded"


def test_torque_takes_a_suspend_policy_at_a_reload(idle, tmp_path):
    config = idle.config("TIMEOUT=60")
    with DaemonProcess(tmp_path, config) as daemon:
        assert daemon.until_up().reload(config + "PREEMPTPOLICY SUSPEND")["event"] == "reloaded"
