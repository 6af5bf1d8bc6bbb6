"""`wikibridge serve` as a real process."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest

from tests.support.daemon import PATIENCE, WIKIBRIDGE, DaemonProcess, ScriptedManager, job
from wikibridge.cli import client
from wikibridge.control.messages import daemon_socket
from wikibridge.daemon import store
from wikibridge.scheduler.state.stored import FairshareWindow

CRASHER = """
from wikibridge.daemon.store import Store

def prune(*_):
    raise ZeroDivisionError

Store.prune = prune

class Crasher:
    handlers = ()
"""


@pytest.fixture
def manager():
    with ScriptedManager(["n1:STATE=Idle;CPROC=2;"], [job(1)]) as manager:
        yield manager
    assert not manager.violations


def refusal(daemon):
    result = daemon.command("serve")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_decision_is_logged_and_a_signal_stops_it_cleanly(tmp_path, manager, number):
    with manager.daemon(tmp_path) as daemon:
        (start,) = daemon.until(lambda: daemon.events("start"))
        assert daemon.stop(number) == 0
    assert (start["job"], start["nodes"], start["outcome"]) == ("1", "n1*1", "done")
    assert daemon.events()[-1]["event"] == "stopped"
    assert not daemon.server.path.exists()


def test_sighup_takes_good_settings_and_keeps_the_old_for_bad(tmp_path, manager):
    manager.add(job(2))
    with manager.daemon(tmp_path, "USERCFG[alice] MAXJOB=1") as daemon:
        daemon.until(lambda: manager.started)
        refused = daemon.reload(manager.config + "BACKFILLPOLICY BESTFTI")
        assert "maui.cfg:3" in refused["problem"]
        assert daemon.health().reload_problem
        assert len(manager.started) == 1
        assert daemon.reload(manager.config)["event"] == "reloaded"
        daemon.until(lambda: len(manager.started) == 2)


@pytest.mark.parametrize("redirection", ["", "2>&-", "<&- >&- 2>&-"])
def test_losing_standard_error_stops_nothing(tmp_path, manager, redirection):
    daemon = manager.daemon(tmp_path)
    daemon.output.touch()
    shell = ("sh", "-c", f'exec "$@" {redirection}', "sh")
    argv = [*shell, *WIKIBRIDGE, "serve", "--config", daemon.config]
    daemon.process = subprocess.Popen(argv, stderr=subprocess.PIPE)
    daemon.process.stderr.close()
    try:
        daemon.until(lambda: manager.started)
        daemon.process.send_signal(signal.SIGHUP)
        manager.add(job(2))
        daemon.until(lambda: len(manager.started) == 2)
        assert daemon.health().well
        assert os.readlink(f"/proc/{daemon.process.pid}/fd/2").startswith(("pipe:", os.devnull))
        assert daemon.stop() == 0
    finally:
        daemon.kill()


def test_a_second_daemon_on_the_same_state_refuses_to_start(tmp_path, manager):
    with manager.daemon(tmp_path) as daemon:
        assert f"another daemon (process {daemon.process.pid})" in refusal(daemon)
        daemon.until_up()


def test_damaged_state_is_reported_and_kept(tmp_path, manager):
    (tmp_path / "wikibridge.db").write_text("not a database")
    assert "wikibridge.db is damaged" in refusal(manager.daemon(tmp_path))
    assert (tmp_path / "wikibridge.db").read_text() == "not a database"
    assert not manager.requests


def test_the_server_port_is_bound_only_for_a_manager_that_dials_in(tmp_path, manager):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = f"SERVERPORT {taken.getsockname()[1]}\n"
        with manager.daemon(tmp_path, line) as daemon:
            daemon.until_up()
        key = "CLIENTCFG[RM:in] CSKEY=" + "k" * 16
        inbound = DaemonProcess(tmp_path, line + "RMCFG[in] TYPE=WIKI DIRECTION=IN", key)
        assert "resource manager in: cannot listen on" in refusal(inbound)


def test_a_crash_exits_non_zero_with_its_traceback_in_the_log(tmp_path, manager):
    (tmp_path / "crasher.py").write_text(CRASHER)
    daemon = manager.daemon(tmp_path, "PLUGIN crasher.py:Crasher\nLOGFILE maui.log")
    assert "crashed" in refusal(daemon)
    last = json.loads((tmp_path / "log/maui.log").read_text().splitlines()[-1])
    assert "ZeroDivisionError" in last["exception"]


def test_test_mode_sends_only_queries_and_leaves_no_state(tmp_path, manager):
    with manager.daemon(tmp_path, "SERVERMODE TEST") as daemon:
        daemon.until(lambda: manager.polls >= 2)
    assert {request.split()[0] for request in manager.requests} == {"CMD=GETNODES", "CMD=GETJOBS"}
    assert len(daemon.events("would start")) == 1
    assert not list(tmp_path.glob("*.db*"))


def test_mauis_fairshare_files_are_imported_once(tmp_path, manager):
    yesterday = (int(time.time()) // 86400 - 1) * 86400
    (tmp_path / "stats").mkdir()
    (tmp_path / f"stats/FS.{yesterday}").write_text("user bob 500.0\nsched NONE 500.0\n")
    for _ in range(2):
        with manager.daemon(tmp_path, "FSPOLICY DEDICATEDPS\nFSINTERVAL 24:00:00") as daemon:
            daemon.until_up()
    records = store.load(tmp_path).records
    usage = {each.start: each.usage for each in records if isinstance(each, FairshareWindow)}
    assert usage[yesterday] == {"user:bob": 500, "total": 500}


def test_with_no_config_it_schedules_this_machine(tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen([*WIKIBRIDGE, "serve"], env=env, stderr=subprocess.PIPE) as daemon:
        try:
            assert any(b"manager up" in line for line in daemon.stderr)
            assert client.listens(daemon_socket(tmp_path / "wikibridge"))
            submit = [*WIKIBRIDGE, "submit", "--wait", "--", "touch", "ran"]
            subprocess.run(submit, env=env, cwd=tmp_path, check=True, timeout=PATIENCE)
        finally:
            daemon.terminate()
    assert (tmp_path / "ran").exists()
    assert daemon.returncode == 0


def test_a_reload_cannot_bring_a_suspend_policy_to_slurm(tmp_path, manager):
    listings = {"GETNODES": '1#n1:STATE=Down;CAT="off";CMEMORY=1;CDISK=1;CPROC=2;', "GETJOBS": "0#"}
    manager.answer = lambda request: "SC=0 ARG=" + listings[request.split()[0][4:]]
    with manager.daemon(tmp_path) as daemon:
        refused = daemon.until_up().reload(manager.config + "PREEMPTPOLICY SUSPEND")
        assert "maui.cfg:3: the policy suspends jobs" in refused["problem"]
        assert daemon.health().managers[0].state == "up"


def test_under_servermode_simulation_it_replays_the_trace(tmp_path):
    (tmp_path / "log.swf").write_text(
        "; MaxProcs: 4\n1 0 0 100 3 -1 -1 3 100 -1 1 1 1 -1 7 -1 -1 -1\n"
    )
    daemon = DaemonProcess(tmp_path, "SERVERMODE SIMULATION\nSIMWORKLOADTRACEFILE log.swf")
    assert daemon.command("check-config").returncode == 0
    served = daemon.command("serve")
    assert (served.returncode, "75.0%" in served.stdout) == (0, True)
