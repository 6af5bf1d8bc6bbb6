"""Every shipped adapter conforms on both connections, behind a real `wikibridge agent`.

WIKIBRIDGE_WATCH=4 also watches each job as a default run does.
"""

import os
import re
import subprocess

import pytest
import trio

from tests.support import openpbs, torque
from tests.support.conform import (
    KEY,
    classic_report,
    conform_command,
    failures,
    inbound_report,
    result,
    running,
)
from tests.support.daemon import WIKIBRIDGE, eventually, free_port
from tests.support.memory_manager import MemoryManager
from tests.support.pbs import OpenPbsStandIn, TorqueStandIn
from tests.support.slurm import THOROUGH, private_cluster
from wikibridge.adapters.wiki.agent.service import Service
from wikibridge.conformance.output import text_lines

HOW = {"timeout": 9, "watch": float(os.environ.get("WIKIBRIDGE_WATCH", 0))}
# The open departures that docs/tested.md lists. Any other fails its test.
KNOWN = {
    "torque": {"life.optional"},
    "real torque": {"life.optional", "life.record", "life.full-node", "life.codes"},
}


# An inbound run mostly waits for the agent to dial again, which is the same for every adapter.
@pytest.fixture(params=["classic", pytest.param("inbound", marks=THOROUGH)])
def way(request):
    return request.param


class Agent:
    def __init__(self, home, kind, config, way):
        self.home, self.kind, self.way = home, kind, way
        self.config = home / "maui.cfg"
        self.config.write_text(config)

    def check(self, prepare=lambda: ()):
        """`prepare` runs once the agent does, and returns the jobs for the life cycle."""
        port = free_port()
        how = ("--listen", port) if self.way == "classic" else ("--connect", f"127.0.0.1:{port}")
        argv = [*WIKIBRIDGE, "agent", self.kind, "--config", self.config, *how]
        log = self.home / "log"
        env = os.environ | {"WIKIBRIDGE_KEY": KEY}
        with log.open("w") as output, running(argv, stderr=output, env=env) as agent:
            eventually(
                lambda: re.search("listening|not connected", log.read_text()) or agent.poll()
            )
            assert agent.poll() is None, log.read_text()
            jobs = tuple(prepare())
            if self.way == "classic":
                return classic_report(port, jobs=jobs, **HOW)
            # The commands are the same on both connections, and four jobs take a while.
            jobs = jobs if self.kind == "LOCAL" or HOW["watch"] else jobs[:1]
            return inbound_report(lambda port: None, port=port, jobs=jobs, **HOW)

    def submit(self, count=1):
        words = "submit", "--config", self.config, "--count", str(count), "--", "sleep", "120"
        done = subprocess.run([*WIKIBRIDGE, *words], cwd=self.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()


def assert_lived(report, known=()):
    assert failures(report).keys() <= {*known}, "\n".join(text_lines(report))
    for name in (
        "life.bad-task-list",
        "life.start",
        "life.second-start",
        "life.cancel",
        "cluster.capacity",
    ):
        assert result(report, name).status == "passed", result(report, name)


@pytest.mark.parametrize("way", ["classic", "inbound"])
def test_local(tmp_path, way):
    agent = Agent(tmp_path, "LOCAL", "RMCFG[here] TYPE=LOCAL PROCS=2\n", way)
    report = agent.check(lambda: agent.submit(5)[:4])
    assert_lived(report)
    assert result(report, "life.unfit-start").status == "passed"
    assert result(report, "life.resume").status == "passed"


def test_pilot(tmp_path, way):
    config = f"SERVERPORT {free_port()}\nRMCFG[pool] TYPE=PILOT\n"
    agent = Agent(tmp_path, "PILOT", config + "SITECFG[here] PROVIDER=local MAXBLOCKS=1\n", way)

    def prepare():
        jobs = agent.submit(4)
        eventually(lambda: "worker connected" in (tmp_path / "log").read_text(), "a worker")
        return jobs

    assert_lived(agent.check(prepare))


def test_torque(tmp_path, way):
    server = TorqueStandIn(tmp_path, empty=True)
    agent = Agent(tmp_path, "PBS", server.config("TIMEOUT=60"), way)
    assert_lived(agent.check(lambda: [server.submit() for _ in range(4)]), KNOWN["torque"])


@pytest.mark.parametrize("recording", [TorqueStandIn, OpenPbsStandIn])
def test_recorded_pbs_clusters(tmp_path, way, recording):
    report = Agent(tmp_path, "PBS", recording(tmp_path).config("TIMEOUT=60"), way).check()
    # Torque gives a job no group while it is in a routing queue.
    assert set(failures(report)) <= {"field.required"}
    assert result(report, "cluster.capacity").status == "passed"


@pytest.fixture(scope="module")
def slurm():
    with private_cluster() as cluster:
        yield cluster


def test_slurm(tmp_path, way, slurm, monkeypatch):
    monkeypatch.setenv("PATH", slurm.path)
    jobs = [slurm.sbatch("-n", "2", "-t", "5", "--comment=a;b#c:d") for _ in range(5)]
    agent = Agent(tmp_path, "SLURM", "RMCFG[slurm] TYPE=SLURM TIMEOUT=60\n", way)
    assert_lived(agent.check(lambda: jobs[:4]))


def check_inside(cluster, home, jobs):
    """Run the agent and a default `conform` in a private cluster, which ends the agent."""
    (config := home / "maui.cfg").write_text("RMCFG[pbs] TYPE=PBS\n")
    agent = [*WIKIBRIDGE, "agent", "PBS", "--config", config, "--listen", 7321, "--key", KEY]
    with (home / "log").open("w") as log, running([*cluster.prefix, *agent], stderr=log):
        eventually(lambda: "listening" in (home / "log").read_text())
        named = (word for job in jobs for word in ("--job", job))
        how = "127.0.0.1:7321", "--key", KEY, "--timeout", 9
        return conform_command(*how, *named, prefix=cluster.prefix)


def test_real_torque(tmp_path):
    with torque.private_cluster() as cluster:
        jobs = [cluster.qsub("-l nodes=2,walltime=600") for _ in range(5)]
        assert_lived(check_inside(cluster, tmp_path, jobs[:4]), KNOWN["real torque"])


def test_real_openpbs(tmp_path):
    with openpbs.private_cluster() as cluster:
        jobs = [cluster.qsub("-l select=2:ncpus=1,walltime=600") for _ in range(5)]
        assert_lived(check_inside(cluster, tmp_path, jobs[:4]))


async def test_the_agent_pushes_what_a_command_did_though_a_query_finds_it_first(nursery):
    manager, sent = MemoryManager(), []
    job = await manager.submit()
    manager.changed = trio.sleep_forever  # As when the agent's own watch on it comes second.

    async def send(payloads):
        sent.extend(payloads)

    service = Service(manager)
    await service.start(nursery)
    await service.answer([b"CMD=GETNODES ARG=0:ALL", b"CMD=GETJOBS ARG=0:ALL"], send)
    service.push = send
    await service.answer([f"CMD=CANCELJOB ARG={job}".encode(), b"CMD=GETJOBS ARG=0:ALL"], send)
    assert [b"STATE=Removed" in each for each in sent if b"UPDATEJOBS" in each] == [True]
