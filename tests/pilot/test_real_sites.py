"""Blocks on real Slurm, Torque and OpenPBS. Each test skips where its cluster cannot start."""

import os
import shlex
import sys
from collections import Counter
from pathlib import Path

import pytest

import wikibridge
from tests.support import openpbs, slurm, torque
from tests.support.daemon import eventually
from tests.support.pilots import PoolDaemon
from tests.support.queues import UNTIL_TOLD, lines


def listed(cluster, *options):
    return cluster.run("squeue", "--noheader", "--format=%i", *options).stdout.split()


def test_500_jobs_run_once_each_inside_a_few_slurm_jobs(tmp_path):
    site = "SITECFG[hpc] PROVIDER=slurm JOBSPERNODE=4"
    with slurm.private_cluster(gate=False) as cluster:
        with PoolDaemon(tmp_path, site, cluster.prefix) as daemon:
            text = "echo $WIKIBRIDGE_INDEX $SLURM_JOB_ID >>log"
            daemon.succeeds(daemon.submit(text, "--count", "500"))
        assert not listed(cluster)
        blocks = listed(cluster, "--states=all")
    indices, hosts = zip(*(line.split() for line in lines(tmp_path / "log")), strict=True)
    assert sorted(map(int, indices)) == list(range(500))
    assert set(hosts) <= set(blocks) and len(blocks) <= 20


def test_a_cancelled_slurm_block_of_several_nodes_loses_no_job(tmp_path):
    site = "SITECFG[hpc] PROVIDER=slurm QUEUE=other MAXNODES=2 MEMORY=200 MAXTIME=30:00"
    with (
        slurm.private_cluster(gate=False) as cluster,
        PoolDaemon(tmp_path, site, cluster.prefix) as daemon,
    ):
        submitter = daemon.submit(
            f"echo $SLURM_JOB_ID $SLURM_NODEID >>log; {UNTIL_TOLD}", "--count=2"
        )
        eventually(lambda: len(lines(tmp_path / "log")) == 2)
        assert sorted(lines(tmp_path / "log")) == ["1 0", "1 1"]
        block = cluster.show("1")
        assert (block["NodeList"], block["TimeLimit"]) == ("n[3-4]", "00:30:00")
        cluster.run("scancel", "1")
        eventually(lambda: len(lines(tmp_path / "log")) == 4)
        for job in "12":
            (tmp_path / f"end.{job}").touch()
        daemon.succeeds(submitter)


def test_a_restart_keeps_a_queued_slurm_block_and_a_stop_cancels_it(tmp_path):
    site = 'SITECFG[hpc] PROVIDER=slurm OPTIONS="--hold"'
    # A user's own defaults would hide the block from squeue, and spare it from scancel.
    defaults = ["SQUEUE_NAMES=x", "SQUEUE_LICENSES=lic", "SCANCEL_STATE=RUNNING"]
    with (
        slurm.private_cluster(gate=False) as cluster,
        PoolDaemon(tmp_path, site, [*cluster.prefix, *defaults]) as daemon,
    ):
        stranger = cluster.sbatch("--hold", user=None)
        daemon.command("submit", "--", "true", cwd=tmp_path)
        [left] = eventually(lambda: set(listed(cluster)) - {stranger})
        daemon.kill()
        daemon.start()
        eventually(lambda: daemon.sites()["hpc"]["queued_blocks"] == 1)
        assert set(listed(cluster)) == {stranger, left}
        assert daemon.stop() == 0
        assert listed(cluster) == [stranger]


def wikibridge_for_alice(cluster):
    """The Python that runs the tests may lie in root's home, where she cannot reach it."""
    libraries = os.pathsep.join([str(Path(wikibridge.__file__).parents[1]), *sys.path])
    for python in (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info)):
        command = shlex.join(["env", f"PYTHONPATH={libraries}", python, "-m", "wikibridge"])
        if cluster.run(f"{command} worker --help", user="alice", check=False).returncode == 0:
            return command
    return pytest.skip("needs a Python that other users may run")


def test_a_torque_block_of_several_nodes_reached_through_a_prefix(tmp_path):
    """Torque takes no job from root, so the prefix changes user. wikibridge also schedules it."""
    scheduler = tmp_path / "scheduler"
    scheduler.mkdir()
    with (
        torque.private_cluster() as cluster,
        torque.DaemonInside(cluster, scheduler, "RMCFG[t] TYPE=PBS\nRMPOLLINTERVAL 1"),
    ):
        home = cluster.run("pwd", user="alice").stdout.strip()
        site = (
            "SITECFG[hpc] PROVIDER=pbs JOBSPERNODE=4 MAXNODES=2 QUEUE=batch INITIALSCORE=100"
            f' PREFIX="as alice env PATH={os.environ["TORQUE_PREFIX"]}/bin:/usr/bin:/bin"'
            f' WORKER="{wikibridge_for_alice(cluster)}"'
        )
        with PoolInside(tmp_path, site, cluster.prefix) as daemon:
            text = 'echo $PBS_JOBID $PBS_NODENUM; until [ "$(wc -l <log)" = 8 ]; do sleep 0.1; done'
            options = ("--count=8", f"--directory={home}", "--output=log")
            daemon.succeeds(daemon.submit(text, *options))
        [(block, state)] = cluster.states().items()
        assert state == "C" and not cluster.run(f"ls {home}/.wikibridge").stdout
        seen = cluster.run(f"sort {home}/log").stdout.splitlines()
    assert seen == [f"{block} 0"] * 4 + [f"{block} 1"] * 4


def test_an_openpbs_block_has_a_worker_on_each_host(tmp_path):
    scheduler = tmp_path / "scheduler"
    scheduler.mkdir()
    with (
        openpbs.private_cluster() as cluster,
        torque.DaemonInside(cluster, scheduler, "RMCFG[t] TYPE=PBS\nRMPOLLINTERVAL 1"),
    ):
        home = cluster.run("pwd", user="alice").stdout.strip()
        site = (
            "SITECFG[hpc] PROVIDER=pbs JOBSPERNODE=4 MAXNODES=2 INITIALSCORE=100"
            f' PREFIX="as alice" WORKER="{wikibridge_for_alice(cluster)}"'
        )
        with PoolInside(tmp_path, site, cluster.prefix) as daemon:
            text = 'hostname; until [ "$(wc -l <log)" = 8 ]; do sleep 0.1; done'
            daemon.succeeds(daemon.submit(text, "--count=8", f"--directory={home}", "--output=log"))
        hosts = Counter(cluster.run(f"cat {home}/log").stdout.split())
    assert list(hosts.values()) == [4, 4]


class PoolInside(PoolDaemon):
    stop = torque.DaemonInside.stop
