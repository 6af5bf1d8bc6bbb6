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


def test_a_worker_that_loses_the_daemon_ends_its_jobs_and_exits(tmp_path):
    with PoolDaemon(tmp_path, HERE) as daemon:
        daemon.command("submit", "--", "sh", "-c", UNTIL_TOLD, cwd=tmp_path)
        first_pid(tmp_path)
        daemon.kill()
        eventually(lambda: not processes_in(tmp_path))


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
