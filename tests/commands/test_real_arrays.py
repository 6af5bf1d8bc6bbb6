"""Arrays in commands, on real Slurm, Torque and OpenPBS. Each skips where its server is absent."""

import json
import os

import pytest

from tests.pbs.test_real_openpbs import RealOpenPbs
from tests.slurm.test_real_daemon import SlurmSite
from tests.support import openpbs, slurm, torque
from tests.support.daemon import eventually
from tests.support.real_cluster import ENDED, RUNNING, WAITING

pytestmark = pytest.mark.skipif(
    not os.environ.get("WIKIBRIDGE_THOROUGH"), reason="WIKIBRIDGE_THOROUGH is not set"
)


@pytest.fixture(params=["slurm", "torque", "openpbs"])
def site(request, tmp_path, monkeypatch):
    servers = {"slurm": (slurm, SlurmSite), "torque": (torque, torque.RealPbs)}
    server, kind = servers.get(request.param, (openpbs, RealOpenPbs))
    with server.private_cluster() as cluster:
        if server is slurm:
            monkeypatch.setenv("PATH", cluster.path)
        yield kind(cluster, tmp_path)


def answer(daemon, *words):
    done = daemon.command(*words, "--json")
    assert done.returncode == 0, done
    return json.loads(done.stdout)


def listed(daemon):
    return {row["id"] for row in answer(daemon, "showq")}


def test_a_range_and_then_the_whole_array(site):
    elements, other = site.submit_array(6, 6), site.submit(held=True)
    array = elements[0].replace("_", "[").partition("[")[0]
    with site.daemon("USERCFG[alice] MAXJOB=1\n") as daemon:
        site.wait_for(RUNNING, elements[0])
        assert [each["id"] for each in answer(daemon, "sethold", f"{array}[2-3]")] == elements[1:3]
        assert [each["id"] for each in answer(daemon, "checkjob", array)] == elements
        assert [each["id"] for each in answer(daemon, "canceljob", f"{array}_[1,4]")] == elements[
            :4:3
        ]
        site.wait_for(RUNNING, elements[4])
        assert site.are(WAITING, *elements[1:3], elements[5])
        answer(daemon, "canceljob", f"{array}[]")
        eventually(lambda: listed(daemon) == {other})


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_cancelling_reaches_the_tasks_that_are_not_listed_yet(site):
    array, other = site.slurm.sbatch("--array=0-1000", "-t10", "-H"), site.submit(held=True)
    with site.daemon() as daemon:
        eventually(lambda: len(listed(daemon)) == 1001)
        assert "does not list the elements after" in daemon.command("sethold", array).stderr
        assert len(answer(daemon, "canceljob", array)) == 1001
        eventually(lambda: listed(daemon) == {other})


@pytest.mark.parametrize("site", ["torque"], indirect=True)
def test_a_job_waits_for_a_whole_array(site):
    script = "until [ -e go$PBS_ARRAYID ]; do sleep 0.2; done"
    array = site.cluster.qsub("-t 1-2 -l walltime=600", script=script)
    child = site.cluster.qsub(f"-l walltime=600 -W 'x=DEPEND:afterok:{array.partition('.')[0]}'")
    with site.daemon() as daemon:
        for index in (1, 2):
            element = array.replace("[]", f"[{index}]")
            site.wait_for(RUNNING, element)
            eventually(lambda e=element: e in answer(daemon, "checkjob", child)["reason"])
            site.cluster.run(f"touch go{index}", user="alice")
            site.wait_for(ENDED, element)
        site.wait_for(RUNNING, child)
