"""Real OpenPBS under the real daemon. These run as root, when OPENPBS_PREFIX is set."""

import pytest

from tests.support.daemon import eventually
from tests.support.openpbs import private_cluster
from tests.support.real_cluster import ENDED, PREEMPTION, RUNNING, RealClusterScenarios
from tests.support.torque import RealPbs


class RealOpenPbs(RealPbs):
    config = "RMCFG[base] TYPE=PBS\nRMPOLLINTERVAL 1\nLOGFILE maui.log\n"
    whole_nodes = "select={}:ncpus=4"
    array_option = "-J"
    start_count = "run_count"

    def nodes_of(self, job):
        chunks = self.cluster.field(job, "exec_vnode").split("+")
        return {chunk.strip("(").partition(":")[0] for chunk in chunks}


@pytest.fixture
def cluster():
    with private_cluster() as cluster:
        yield cluster


@pytest.fixture
def site(cluster, tmp_path):
    return RealOpenPbs(cluster, tmp_path)


class TestOpenPbs(RealClusterScenarios):
    pass


def test_preemption_by_requeueing(site, cluster):
    victim = site.submit(nodes=4)
    with site.daemon(f"{PREEMPTION}PREEMPTPOLICY REQUEUE"):
        site.wait_for(RUNNING, victim)
        urgent = site.submit(nodes=2, user="bob")
        site.wait_for(RUNNING, urgent)
        site.cancel(urgent)
        site.wait_for(RUNNING, victim)


def test_a_reservation_is_confirmed_and_its_job_runs_and_is_recorded(site, cluster):
    with site.daemon("LOGLEVEL 3") as daemon:
        start = cluster.run("date -d '10 seconds' +%Y%m%d%H%M.%S").stdout
        made = cluster.run(f"pbs_rsub -I 60 -R {start} -D 300 -l select=1:ncpus=6", user="alice")
        name, answer = made.stdout.split()
        assert answer == "CONFIRMED"
        queue = name.partition(".")[0]
        job = cluster.qsub(f"-q {queue} -l select=1:ncpus=6", script="exit 7")
        assert queue in daemon.command("showres").stdout
        site.wait_for(ENDED, job)
        eventually(
            lambda: [event["state"] for event in daemon.events("job ended")] == ["Completed"]
        )
