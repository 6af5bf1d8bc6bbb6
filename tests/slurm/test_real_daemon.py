"""Real Slurm under the real daemon, with a maui.cfg of one line."""

import subprocess

import pytest

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, eventually, free_port
from tests.support.real_cluster import (
    ENDED,
    PREEMPTION,
    RUNNING,
    WAITING,
    RealClusterScenarios,
    Site,
)
from wikibridge.protocol.hosts import expand_hosts

CONFIG = "RMCFG[x] TYPE=SLURM GATE=gate\n"


class SlurmSite(Site):
    def __init__(self, slurm, home):
        self.slurm, self.home = slurm, home
        self.stop_server, self.start_server = slurm.stop_controller, slurm.start_controller

    def daemon(self, lines=""):
        return DaemonProcess(self.home, CONFIG + lines)

    def submit(self, *, nodes=1, minutes=60, user="alice", held=False, after=None, script=None):
        options = [f"-N{nodes}", "--ntasks-per-node=4", f"-t{minutes}", *["-H"] * held]
        options += [f"--dependency=afterok:{after}"] if after else []
        return self.slurm.sbatch(*options, user=user, script=script or "sleep 600")

    def submit_array(self, size, at_once):
        array = self.slurm.sbatch(f"--array=1-{size}%{at_once}", "-t10")
        return [f"{array}_{index + 1}" for index in range(size)]

    def states(self):
        meaning = {"PENDING": WAITING, "RUNNING": RUNNING, "COMPLETING": RUNNING}
        return {job: meaning.get(state, ENDED) for job, state in self.slurm.states().items()}

    def nodes_of(self, job):
        return set(expand_hosts(self.slurm.show(job)["NodeList"]))

    def starts_of(self, job):
        return int(self.slurm.show(job)["Restarts"]) + 1

    def release(self, job):
        self.slurm.scontrol(f"release {job}", user="alice")

    def cancel(self, job):
        self.slurm.run("scancel", job)

    def requeue(self, job):
        self.slurm.scontrol(f"requeue {job}", user="alice")


@pytest.fixture
def site(own_slurm, tmp_path):
    return SlurmSite(own_slurm, tmp_path)


class TestSlurm(RealClusterScenarios):
    pass


def test_what_users_ask_for_runs_as_they_asked(site, own_slurm):
    wanted = {
        "-C fast&x86 -x n3": "n4",
        "-w n[1-2] --gres=widget:2": "n[1-2]",
        "-p other -N2 --mem=3000": "n[3-4]",
        "-p other,main -N3 -x n4 --ntasks-per-node=2": "n[1-3]",
        "--exclusive --mem=0 -w n2": "n2",
        "-n8 -c2 --mem-per-cpu=900": "n[1-4]",
    }
    script = "echo $USER $(id -un) $SLURM_JOB_NODELIST"
    jobs = {options: own_slurm.sbatch("-t1", *options.split(), script=script) for options in wanted}
    with site.daemon() as daemon:
        assert own_slurm.run("srun", "-n2", "id", "-un", user="bob").stdout == "bob\nbob\n"
        own_slurm.wait_for("COMPLETED", *jobs.values())
        assert not daemon.events("undoing a start")
    for options, job in jobs.items():
        output = (own_slurm.work / f"slurm-{job}.out").read_text()
        assert output.split()[-2:] == ["alice", wanted[options]]


def test_slurms_reservation_is_kept_for_the_jobs_that_name_it(site, own_slurm):
    own_slurm.scontrol("create res ReservationName=r Users=bob Nodes=n[2-4] Start=now Duration=99")
    outside, waiting = site.submit(), site.submit()
    inside = own_slurm.sbatch("--reservation=r", "-N3", "-t10", user="bob")
    with site.daemon() as daemon:
        site.wait_for(RUNNING, outside, inside)
        assert site.nodes_of(outside) == {"n1"} and site.are(WAITING, waiting)
        assert len(daemon.events("start")) == 2


def test_preemption_by_suspending(site, own_slurm):
    victim = site.submit(nodes=4)
    with site.daemon(f"{PREEMPTION}PREEMPTPOLICY SUSPEND"):
        site.wait_for(RUNNING, victim)
        urgent = site.submit(nodes=4, user="bob")
        site.wait_for(RUNNING, urgent)
        assert own_slurm.states()[victim] == "SUSPENDED"
        site.cancel(urgent)
        own_slurm.wait_for("RUNNING", victim)


def test_serve_refuses_a_slurm_without_the_gate(site, own_slurm):
    own_slurm.scontrol("delete ReservationName=gate")
    daemon = site.daemon().launch()
    try:
        eventually(lambda: daemon.process.poll() is not None, "the daemon to give up")
    finally:
        daemon.kill()
    assert daemon.process.returncode == 1
    assert "scontrol create reservation" in daemon.output.read_text()


def test_the_agent_serves_a_daemon_elsewhere(site, tmp_path):
    port = free_port()
    config = f"RMCFG[x] TYPE=WIKI DIRECTION=IN\nSERVERPORT {port}\n"
    first, second = site.submit(nodes=4), site.submit(nodes=4, user="bob")
    with DaemonProcess(tmp_path, config, f"CLIENTCFG[RM:x] CSKEY={'k' * 16}\n") as daemon:
        argv = [
            *WIKIBRIDGE,
            "agent",
            "SLURM",
            "GATE=gate",
            "--name",
            "x",
            "--config",
            daemon.config,
        ]
        with subprocess.Popen([*argv, "--connect", f"127.0.0.1:{port}"]) as agent:
            try:
                site.wait_for(RUNNING, first)
                site.cancel(first)
                site.wait_for(RUNNING, second)
            finally:
                agent.terminate()
