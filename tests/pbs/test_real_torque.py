"""Real Torque under the real daemon. These run as root, when TORQUE_PREFIX is set."""

import pytest

from tests.support.daemon import eventually
from tests.support.real_cluster import (
    ENDED,
    PREEMPTION,
    RUNNING,
    RealClusterScenarios,
)
from tests.support.torque import RealPbs, private_cluster


@pytest.fixture
def cluster():
    with private_cluster() as cluster:
        cluster.qmgr("set server scheduling = True")
        yield cluster


@pytest.fixture
def site(cluster, tmp_path):
    return RealPbs(cluster, tmp_path)


class TestTorque(RealClusterScenarios):
    pass


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ("-l nodes=2:ppn=2:fast+1:ppn=1", [4, 1]),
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
