"""Real workers, started by the local provider."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import trustme

from tests.support.contract import WAYS, AdapterContract
from tests.support.daemon import WIKIBRIDGE, eventually
from tests.support.pilots import PoolDaemon
from tests.support.queues import UNTIL_TOLD, QueueCluster, lines, process_state, processes_in
from wikibridge.adapters.pilot.adapter import PilotAdapter
from wikibridge.adapters.registry import Context
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.config import ManagerSettings, Settings, SiteSettings

HERE = "SITECFG[here] PROVIDER=local JOBSPERNODE=2 MAXBLOCKS=2"
RULES = [name for name in vars(AdapterContract) if "test_" in name and "failed_poll" not in name]


class PoolWithItsOwnPort(PilotAdapter):
    async def open(self, nursery):
        await nursery.start(self._listener.run)
        await super().open(nursery)


@pytest.mark.parametrize("rule", RULES)
async def test_the_adapter_contract(tmp_path, rule):
    """Each test starts a worker, which takes a while, so the rules take turns with the ways."""
    settings = Settings(sites=(SiteSettings("here", jobs_per_node=2, max_blocks=1),))
    context = Context(settings, tmp_path, Listener("127.0.0.1", 0))
    pool = PoolWithItsOwnPort(ManagerSettings("pool", "PILOT"), context)
    await getattr(AdapterContract(), rule)(
        QueueCluster(pool, tmp_path), WAYS[RULES.index(rule) % len(WAYS)]
    )
    # A worker that has a job would wait minutes for the pool to return.
    for ticket in tmp_path.glob("queue-pool/blocks/*.ticket"):
        ticket.unlink()


def workers(folder):
    return [pid for pid, words in processes_in(folder).items() if "worker" in words]


def first_pid(folder):
    return int(eventually(lambda: lines(folder / "pid.1"))[0])


@pytest.mark.parametrize("how", ["kill", "end the block"])
def test_a_job_whose_worker_dies_runs_again(tmp_path, how):
    with PoolDaemon(tmp_path, HERE) as daemon:
        submitter = daemon.submit(f"trap 'exit 0' TERM; {UNTIL_TOLD}")
        first, [worker] = first_pid(tmp_path), workers(tmp_path)
        if how == "kill":
            os.kill(worker, signal.SIGKILL)
        else:
            os.killpg(os.getpgid(first), signal.SIGTERM)
            os.kill(worker, signal.SIGTERM)
        eventually(lambda: len(lines(tmp_path / "pid.1")) == 2)
        assert not process_state(first)
        (tmp_path / "end.1").touch()
        daemon.succeeds(submitter)
    eventually(lambda: not processes_in(tmp_path))
    assert not list(tmp_path.glob("queue-pool/*/*"))


def test_jobs_that_ended_before_their_worker_was_killed_do_not_run_again(tmp_path):
    with PoolDaemon(tmp_path, HERE) as daemon:
        submitter = daemon.submit(f"{UNTIL_TOLD}; exit 7")
        first, [worker] = first_pid(tmp_path), workers(tmp_path)
        os.kill(worker, signal.SIGSTOP)
        (tmp_path / "end.1").touch()
        eventually(lambda: not process_state(first))
        os.kill(worker, signal.SIGKILL)
        assert b"exit code 7" in submitter.communicate(timeout=120)[1]
    assert len(lines(tmp_path / "pid.1")) == 1


def test_a_worker_without_a_daemon_leaves_and_its_results_are_not_lost(tmp_path):
    with PoolDaemon(tmp_path, f"{HERE} RECONNECTTIME=10") as daemon:
        daemon.command("submit", "--count=2", "--", "sh", "-c", UNTIL_TOLD, cwd=tmp_path)
        eventually(lambda: lines(tmp_path / "pid.1") and lines(tmp_path / "pid.2"))
        daemon.kill()
        (tmp_path / "end.1").touch()
        eventually(lambda: not processes_in(tmp_path))
        (tmp_path / "end.2").touch()
        daemon.start().command("wait", "s1", check=True)
    assert [len(lines(tmp_path / f"pid.{job}")) for job in "12"] == [1, 2]


@pytest.mark.parametrize("how", ["kill", "stop", "reload"])
def test_jobs_run_on_through_a_restart(tmp_path, how):
    with PoolDaemon(tmp_path, HERE.replace("JOBSPERNODE=2", "JOBSPERNODE=3")) as daemon:
        text = f"{UNTIL_TOLD}; exit $id"
        daemon.command("submit", "--count=3", "--", "sh", "-c", text, cwd=tmp_path)
        eventually(lambda: all(lines(tmp_path / f"pid.{job}") for job in "123"))
        if how == "reload":
            daemon.config.write_text(daemon.config.read_text().replace("NODE=3", "NODE=1"))
            daemon.process.send_signal(signal.SIGHUP)
            (tmp_path / "end.1").touch()
            daemon.until(lambda: daemon.events("worker connected again"))
        else:
            getattr(daemon, how)()
            (tmp_path / "end.1").touch()
            eventually(lambda: not process_state(first_pid(tmp_path)))
            daemon.start()
        daemon.until(lambda: not daemon.command("canceljob", "3").returncode)
        (tmp_path / "end.2").touch()
        tasks = json.loads(daemon.command("wait", "--json", "s1").stdout)["tasks"]
    assert [task["failure"] for task in tasks] == ["exit code 1", "exit code 2", "cancelled"]
    assert [len(lines(tmp_path / f"pid.{job}")) for job in "123"] == [1, 1, 1]
    eventually(lambda: not processes_in(tmp_path))


def test_a_job_that_cannot_start_at_one_site_runs_at_another(tmp_path):
    # The program exists only once the job has been to the first site.
    sites = "SITECFG[a] PROVIDER=local MAXBLOCKS=1\nSITECFG[b] PROVIDER=local MAXBLOCKS=1"
    with PoolDaemon(tmp_path, sites) as daemon:
        blocker = daemon.submit(UNTIL_TOLD, "--feature=b")
        first_pid(tmp_path)
        daemon.command("submit", "--", "./late", cwd=tmp_path, check=True)
        eventually(lambda: lines(tmp_path / "wikibridge-2.out"))
        eventually(lambda: "waiting" in daemon.command("tasks", "2").stdout)
        (tmp_path / "late").symlink_to("/bin/true")
        assert daemon.sites()["a"]["score"] == 0
        (tmp_path / "end.1").touch()
        daemon.succeeds(blocker)
        daemon.command("wait", "2", check=True)
        assert daemon.sites()["a"]["score"] < 0
        assert "there is no program './late'" in daemon.sites()["a"]["last_problem"]

        nowhere = daemon.command("submit", "--wait", "--directory=/no/such", "--", "true")
        assert "there is no directory" in nowhere.stderr
        own = ("--", "sh", "-c", "echo ran >>log; exit 127")
        assert daemon.command("submit", "--wait", *own, cwd=tmp_path).returncode
        assert lines(tmp_path / "log") == ["ran"]


@pytest.mark.parametrize("setting", ["JOBTHROTTLE=0", "INITIALSCORE=-10"])
def test_a_job_that_a_score_holds_back_says_so(tmp_path, setting):
    with PoolDaemon(tmp_path, f"{HERE} {setting}") as daemon:
        submitted = daemon.command("submit", "--count=2", "--", "sleep", "100", cwd=tmp_path)
        assert "time limit 00:10:00" in submitted.stderr
        eventually(lambda: setting.partition("=")[0] in daemon.command("checkjob", "2").stdout)
        daemon.command("canceljob", "s1", check=True)
        daemon.command("wait", "s1")


def test_the_workers_on_this_machine_share_out_its_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")
    claim = "mkdir $CUDA_VISIBLE_DEVICES && sleep 1 && rmdir $CUDA_VISIBLE_DEVICES"
    with PoolDaemon(tmp_path, HERE) as daemon:
        text = f"echo $CUDA_VISIBLE_DEVICES >>seen; {claim}"
        daemon.succeeds(daemon.submit(text, "--count=12", "--gpus=1"))
        daemon.succeeds(daemon.submit("echo $CUDA_VISIBLE_DEVICES >>seen", "--gpus=3"))
    assert set(lines(tmp_path / "seen")) == {"3", "5", "7", "3,5,7"}


def test_work_over_tls_beside_a_site_that_fails_every_block(tmp_path):
    identity = trustme.CA().issue_cert("some.other.name")
    identity.private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    bad = "SITECFG[bad] PROVIDER=local WORKER=/no/such/wikibridge"
    with PoolDaemon(tmp_path, f"TLSCERTFILE both.pem\n{bad}\n{HERE}") as daemon:
        daemon.succeeds(daemon.submit("echo $WIKIBRIDGE_NODE >>log", "--count", "30"))
        eventually(lambda: daemon.sites()["bad"]["score"] < 0)
        assert "/no/such/wikibridge" in daemon.sites()["bad"]["last_problem"]
        tickets = [path.read_text() for path in tmp_path.glob("queue-pool/blocks/*.ticket")]
    assert [node.split(".")[0] for node in lines(tmp_path / "log")] == ["here"] * 30
    assert tickets and all("CERTIFICATE" in text and "PRIVATE" not in text for text in tickets)


def test_a_wrong_key_is_refused_and_the_right_one_shows_nowhere(tmp_path):
    with PoolDaemon(tmp_path, HERE) as daemon:
        daemon.succeeds(daemon.submit("env >seen"))
        [ticket] = tmp_path.glob("queue-pool/blocks/*.ticket")
        key = json.loads(ticket.read_text())["key"]
        [worker] = workers(tmp_path)
        shown = [Path(f"/proc/{worker}/{name}") for name in ("cmdline", "environ")]
        assert not any(key in path.read_text() for path in [*shown, tmp_path / "seen"])

        (tmp_path / "forged").write_text(ticket.read_text().replace(key, key[::-1]))
        forged = subprocess.run([*WIKIBRIDGE, "worker", tmp_path / "forged"], capture_output=True)
        assert forged.returncode == 1 and daemon.sites()["here"]["workers"] == 1
    assert key not in daemon.output.read_text()
