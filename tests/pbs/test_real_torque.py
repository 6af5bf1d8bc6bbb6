"""Real Torque under the real daemon. These run as root, when TORQUE_PREFIX is set."""

from pathlib import Path

import pytest

from tests.support.daemon import eventually
from tests.support.real_cluster import (
    ENDED,
    PREEMPTION,
    RUNNING,
    WAITING,
    RealClusterScenarios,
    Site,
)
from tests.support.torque import DaemonInside, private_cluster

STOCK = (Path(__file__).parent.parent / "data/pbs/maui.cfg").read_text()


class TorqueSite(Site):
    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home
        self.stop_server, self.start_server = cluster.stop_server, cluster.start_server

    def daemon(self, lines=""):
        daemon = DaemonInside(self.cluster, self.home, STOCK + lines)
        daemon.output = self.home / "log/maui.log"
        daemon.output.parent.mkdir()
        return daemon

    def submit(self, *, nodes=1, minutes=60, user="alice", held=False, after=None, script=None):
        options = f"-l nodes={nodes}:ppn=4,walltime={minutes}:00" + " -h" * held
        options += f" -W depend=afterok:{after}" if after else ""
        return self.cluster.qsub(options, user=user, script=script or "sleep 600")

    def submit_array(self, size, at_once):
        parent = self.cluster.qsub(f"-t 1-{size}%{at_once} -l walltime=600")
        return [parent.replace("[]", f"[{index + 1}]") for index in range(size)]

    def states(self):
        meaning = {"R": RUNNING, "E": RUNNING, "C": ENDED}
        return {job: meaning.get(state, WAITING) for job, state in self.cluster.states().items()}

    def nodes_of(self, job):
        return {part.partition("/")[0] for part in self.cluster.field(job, "exec_host").split("+")}

    def starts_of(self, job):
        return int(self.cluster.field(job, "start_count"))

    def release(self, job):
        self.cluster.run(f"qrls {job}", user="alice")

    def cancel(self, job):
        self.cluster.run(f"qdel {job}")

    def requeue(self, job):
        self.cluster.run(f"qrerun {job}")


@pytest.fixture
def cluster():
    with private_cluster() as cluster:
        cluster.qmgr("set server scheduling = True")
        yield cluster


@pytest.fixture
def site(cluster, tmp_path):
    return TorqueSite(cluster, tmp_path)


class TestTorque(RealClusterScenarios):
    pass


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ("-l nodes=2:ppn=2:fast+1:ppn=1", [2, 2, 1]),
        ("-l nodes=node01:ppn=2+node03+node01", [3, 1]),
        ("-l procs=16", [4, 4, 4, 4]),
        ("-l ncpus=3,mem=1gb", [3]),
        ("-L tasks=2:lprocs=3", [3, 3]),
    ],
)
def test_a_script_gets_the_processors_that_it_asked_for(site, cluster, options, processors):
    with site.daemon():
        job = cluster.qsub(f"{options} -l walltime=60", script='cp "$PBS_NODEFILE" nodes')
        site.wait_for(ENDED, job)
    names = cluster.run("cat nodes", user="alice").stdout.split()
    assert [names.count(name) for name in dict.fromkeys(names)] == processors


def test_gpus_are_given_and_counted(site, cluster):
    jobs = [cluster.qsub("-l nodes=1:gpus=1:exclusive_process,walltime=600") for _ in range(3)]
    with site.daemon() as daemon:
        site.wait_for(RUNNING, *jobs[:2])
        eventually(lambda: cluster.field(jobs[2], "comment"))
        assert {cluster.field(job, "exec_gpus") for job in jobs[:2]} == {
            "node04-gpu/0",
            "node04-gpu/1",
        }
        assert len(daemon.events("start")) == 2


def test_qstat_shows_the_reason_until_the_job_starts(site, cluster):
    first, second = site.submit(), site.submit()
    with site.daemon("USERCFG[alice] MAXJOB=1"):
        eventually(lambda: "MAXJOB" in cluster.field(second, "comment"))
        site.cancel(first)
        site.wait_for(RUNNING, second)
        eventually(lambda: not cluster.field(second, "comment"))


def test_odd_bytes_and_a_start_time(site, cluster):
    odd = """sh -c 'echo true | qsub -l walltime=60 -A "$(printf "caf\\\\351\\\\033")"'"""
    job = cluster.run(odd.replace("qsub", cluster.run("which qsub").stdout.strip()), user="bob")
    assert "\x1b" in cluster.run("qstat -x").stdout
    soon = cluster.run("date -d '4 seconds' +%Y%m%d%H%M.%S").stdout
    later = cluster.qsub(f"-a {soon} -l walltime=60")
    with site.daemon() as daemon:
        site.wait_for(ENDED, job.stdout.strip())
        site.wait_for(RUNNING, later)
        assert {event["outcome"] for event in daemon.events("start")} == {"done"}


@pytest.mark.parametrize(("policy", "state"), [("SUSPEND", "S"), ("REQUEUE", "Q")])
def test_preemption(site, cluster, policy, state):
    victim = site.submit(nodes=4)
    with site.daemon(f"{PREEMPTION}PREEMPTPOLICY {policy}"):
        site.wait_for(RUNNING, victim)
        urgent = site.submit(nodes=2, user="bob")
        site.wait_for(RUNNING, urgent)
        assert cluster.states()[victim] == state
        site.cancel(urgent)
        site.wait_for(RUNNING, victim)
