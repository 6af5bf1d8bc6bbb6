"""Two real daemons on a real PostgreSQL. `benchmarks/failover.py` runs many more rounds."""

import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, ScriptedManager, free_port, job
from tests.support.hosts import Munged, open_folder, require
from tests.support.pair import FAULTS, Member, pair, run_rounds, thorough
from tests.support.postgres import PASSWORD
from tests.support.status import StatusPort
from wikibridge.cli import client
from wikibridge.control.requests import CancelJobs, Deposit
from wikibridge.daemon import store
from wikibridge.daemon.history import read_history
from wikibridge.errors import WikibridgeError
from wikibridge.scheduler.state.stored import Balance, Overrides

QUICK = "TAKEOVERTIME 3\n"
NODES = ["n1:STATE=Idle;CPROC=64;"]


@thorough
def test_no_fault_loses_or_doubles_anything(server, tmp_path):
    faults = ["kill", "freeze", "restart", "cut"]
    assert [fault for fault, _ in run_rounds(tmp_path, server, faults, QUICK)] == faults


@thorough
def test_with_the_defaults_jobs_start_again_within_30_seconds(server, tmp_path):
    seconds = dict(run_rounds(tmp_path, server, FAULTS))
    assert max(seconds.values()) < 30, seconds


class Freezer(ScriptedManager):
    """Freezes the daemon as the first command of a kind arrives, with the others in its hand."""

    victim, command = None, ""

    def answer(self, request):
        if self.victim and self.command in request:
            self.victim.process.send_signal(signal.SIGSTOP)
            self.victim = None
        return super().answer(request)

    def count(self):
        return sum(self.command in request for request in self.requests)


@thorough
@pytest.mark.parametrize("command", ["STARTJOB", "CANCELJOB"])
def test_a_frozen_leader_wakes_and_sends_nothing_more(server, tmp_path, command):
    names = [str(number) for number in range(20)]
    with Freezer(NODES) as manager, ThreadPoolExecutor(1) as pool:
        # The manager's own timeout must not be what stops the rest of the batch.
        config = f"{manager.config}{QUICK}RMCFG[base] TIMEOUT=600"
        with pair(tmp_path, server, config, manager.private) as (_, leader, standby):
            manager.victim, manager.command = leader.until_up(), command
            manager.add(*map(job, names))
            if command == "CANCELJOB":
                leader.until(lambda: len(manager.started) == len(names))
                pool.submit(client.tell, leader.server, CancelJobs(tuple(names)))
            standby.becomes("leader").until_up()
            leader.process.send_signal(signal.SIGCONT)
            leader.becomes("standby")
            assert manager.count() == 1
            assert "stalled" in leader.events("restarted itself")[0]["cause"]


@thorough
def test_while_the_database_hangs_nothing_starts_and_the_daemon_says_why(server, tmp_path):
    with ScriptedManager(NODES) as manager:
        config = f"{manager.config}{QUICK}AMCFG[bank] TYPE=BUILTIN"
        with Member(tmp_path / "a", server, db := server.database(), config, manager.private) as it:
            it.becomes("leader").until_up()
            client.tell(it.server, Deposit("lab", 10**9))
            it.relay.cut = True
            manager.add(job("1", ACCOUNT="lab"))
            with pytest.raises(WikibridgeError, match="database"):
                client.tell(it.server, Deposit("unsure", 1))
            it.until(lambda: it.health().standby)
            with pytest.raises(WikibridgeError, match="nothing was changed"):
                client.tell(it.server, Deposit("refused", 1))
            assert "database" in it.command("diagnose").stdout
            assert it.command("showq").returncode == 0
            assert not manager.started
            it.relay.cut = False
            it.until(lambda: manager.started)
            assert not it.events("restarted itself") and manager.violations == []
    assert "refused" not in [each.account for each in store.load(db).of_type(Balance)]


@thorough
def test_a_standby_says_so_and_takes_over_from_a_leader_that_is_stopped(server, tmp_path):
    ports = StatusPort(), StatusPort()
    with (
        ScriptedManager(NODES) as manager,
        pair(
            tmp_path,
            server,
            f"{manager.config}TAKEOVERTIME 75\n",
            manager.private,
            [port.config for port in ports],
        ) as (_, leader, standby),
    ):
        leader.until_up()
        assert '"role":"leader"' in ports[0].fetch("/health").text
        assert '"role":"standby"' in ports[1].fetch("/health").text
        paths = ("/health", "/health/leader", "/api/jobs", "/metrics")
        assert [ports[1].fetch(path).status for path in paths] == [200, 503, 503, 200]
        named = f"standby, and the leader is {socket.gethostname()}:{leader.home}"
        assert named in standby.command("diagnose").stdout
        assert named in standby.command("showq").stderr
        assert standby.reload(standby.config.read_text() + "DEFERCOUNT 5")["event"] == "reloaded"
        manager.add(job("1"))
        leader.until(lambda: manager.started)
        assert leader.stop() == 0
        standby.becomes("leader").until_up()
        assert ports[1].fetch("/health/leader").status == 200
        assert "Running" in standby.command("checkjob", "1").stdout
        assert (standby.stop(), manager.violations) == (0, [])


@thorough
def test_agents_and_commands_follow_the_leader(server, tmp_path):
    require("munged", "munge")
    ports = free_port(), free_port()
    private = "CLIENTCFG[RM:far] CSKEY=0123456789abcdef0123"
    with open_folder() as folder, Munged(folder / "munge.sock"):
        config = (
            f"{QUICK}RMCFG[far] TYPE=WIKI DIRECTION=IN TIMEOUT=1\nCLIENTAUTH MUNGE\n"
            f"MUNGESOCKET {folder}/munge.sock\n"
            f"SERVERHOST 127.0.0.1:{ports[0]} 127.0.0.1:{ports[1]}\n"
        )
        own = [f"SERVERPORT {port}" for port in ports]
        with pair(tmp_path, server, config, private, own) as (database, leader, standby):
            (tmp_path / "far").mkdir()
            far = DaemonProcess(tmp_path / "far", config, private)
            argv = [*WIKIBRIDGE, "agent", "LOCAL", "PROCS=2", "--config", far.config]
            with far.output.open("w") as log, subprocess.Popen(argv, stderr=log) as agent:
                try:
                    leader.until_up()
                    leader.process.send_signal(signal.SIGSTOP)
                    script = f"echo ran >> {tmp_path}/runs"
                    done = far.command("submit", "--wait", "--", "sh", "-c", script, cwd=tmp_path)
                    assert done.returncode == 0, done.stderr
                    standby.until(lambda: list(read_history(database)))
                    assert "it completed" in far.command("checkjob", "1").stdout
                    leader.process.send_signal(signal.SIGCONT)
                    leader.becomes("standby")
                    assert "RM[far]" in far.command("diagnose").stdout
                finally:
                    agent.terminate()
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert not standby.events("registration failed")


@thorough
def test_a_local_queue_stays_on_its_host(server, tmp_path):
    with pair(tmp_path, server, f"{QUICK}RMCFG[here] TYPE=LOCAL PROCS=2") as (_, leader, standby):
        assert "local queue here stays on one host" in leader.command("check-config").stderr
        leader.until_up()
        assert leader.command("submit", "--wait", "--", "true", cwd=tmp_path).returncode == 0
        shutil.copytree(leader.home / "queue-here", standby.home / "queue-here")
        leader.stop()
        standby.becomes("leader").until(
            lambda: f":{leader.home}, and runs only" in standby.health().managers[0].problem
        )
        leader.start().becomes("standby")
        standby.stop()
        leader.becomes("leader").until_up().stop()
        assert leader.command("backup", tmp_path / "moving").returncode == 0
        assert standby.command("restore", tmp_path / "moving").returncode == 0
        standby.start().becomes("leader").until_up()


@pytest.mark.parametrize("abstract", [False, pytest.param(True, marks=thorough)])
def test_systemd_hears_that_a_daemon_is_ready_though_its_database_is_away(tmp_path, abstract):
    address = f"@{tmp_path}" if abstract else str(tmp_path / "notify")
    config = f"RMCFG[a] TYPE=LOCAL\nSTATEDB postgresql://u:{PASSWORD}@127.0.0.1:{free_port()}/x"
    pytest.importorskip("psycopg")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0"))
        systemd.settimeout(60)
        with DaemonProcess(tmp_path, config, env=os.environ | {"NOTIFY_SOCKET": address}) as daemon:
            heard = b""
            while b"READY=1" not in heard or b"refused" not in heard:
                heard += systemd.recv(4096)
            assert not daemon.health().well
            assert daemon.stop() == 0
    assert PASSWORD not in daemon.output.read_text() + heard.decode()


@thorough
def test_a_frozen_leader_that_was_told_to_stop_does_so_on_waking(server, tmp_path):
    with (
        ScriptedManager(NODES) as manager,
        pair(tmp_path, server, manager.config + QUICK, manager.private) as (_, leader, standby),
    ):
        leader.until_up().process.send_signal(signal.SIGSTOP)
        standby.becomes("leader")
        leader.process.send_signal(signal.SIGTERM)
        assert leader.stop(signal.SIGCONT) == 0


@thorough
def test_a_watcher_reads_the_state_beside_its_leader(server, tmp_path):
    with ScriptedManager(NODES, [job("1", TASKS=99)]) as manager:
        database, config = server.database(), manager.config
        with Member(tmp_path / "a", server, database, config, manager.private) as leader:
            assert leader.becomes("leader").command("sethold", "1").returncode == 0
            config += "SERVERMODE TEST"
            with Member(tmp_path / "b", server, database, config, manager.private) as watcher:
                assert "hold" in watcher.until_up().command("checkjob", "1").stdout.lower()
                assert watcher.command("releasehold", "1").returncode == 0
            assert leader.role() == "leader"
    assert [bool(each.holds) for each in store.load(database).of_type(Overrides)] == [True]


@thorough
def test_a_pilot_job_outlives_the_database_and_a_lone_daemon(server, tmp_path):
    config = (
        f"{QUICK}SERVERPORT {free_port()}\nRMCFG[pool] TYPE=PILOT\nSITECFG[here] PROVIDER=local"
    )
    database, runs = server.database(), tmp_path / "runs"
    script = f"echo ran >> {runs}; until [ -e {tmp_path}/end ]; do sleep 0.1; done"
    with Member(tmp_path / "a", server, database, config, "") as daemon:
        daemon.becomes("leader").until_up()
        daemon.relay.cut = True
        daemon.until(lambda: daemon.health().standby)
        assert daemon.command("submit", "--", "sh", "-c", script, cwd=tmp_path).returncode == 0
        assert "database" in daemon.command("diagnose").stdout and not runs.exists()
        daemon.relay.cut = False
        daemon.until(runs.exists)
        daemon.kill()
        (tmp_path / "end").touch()
        [ended] = daemon.start().until(lambda: list(read_history(database)))
        assert daemon.stop() == 0
    assert (ended.exit_code, runs.read_text()) == (0, "ran\n")


def limits_of(daemon):
    lines = daemon.command("showconfig").stdout.splitlines()
    shown = dict(line.split(None, 1) for line in lines if line.startswith("DEFER"))
    return shown["DEFERCOUNT"], shown["DEFERSTARTCOUNT"]


@thorough
def test_a_new_leader_has_the_settings_of_the_one_that_failed(server, tmp_path):
    with (
        ScriptedManager(NODES) as manager,
        pair(tmp_path, server, manager.config + QUICK, manager.private) as (_, leader, standby),
    ):
        # `schedctl -R` reaches only the leader.
        for daemon in (leader, standby):
            daemon.config.write_text(daemon.config.read_text() + "DEFERCOUNT 5\n")
        assert leader.command("schedctl", "-R").returncode == 0
        for count in "787":
            assert leader.command("changeparam", "DEFERSTARTCOUNT", count).returncode == 0
        for _ in range(2):
            leader.kill()
            assert limits_of(standby.becomes("leader")) == ("5", "7")
            leader, standby = standby, leader.start().becomes("standby")
        standby.config.write_text(standby.config.read_text() + "DEFERCOUNT many\n")
        assert leader.stop() == 0
        assert limits_of(standby.becomes("leader")) == ("5", "1")
        assert "many" in standby.health().reload_problem
