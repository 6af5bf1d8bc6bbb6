"""wikibridge setup slurm, from a Slurm that has never heard of the gate and back again."""

import re
import shlex
import threading

import pytest
import trio

from tests.support.contract import reach
from tests.support.daemon import DaemonProcess
from tests.support.slurm import private_cluster
from wikibridge.adapters.slurm import SlurmAdapter
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.cli.main import main
from wikibridge.model import JobState, Share, Start


@pytest.fixture
def setup(capsys, monkeypatch, tmp_path):
    """Run the command, and return its status and all that it printed."""
    monkeypatch.setenv("MAUIHOMEDIR", str(tmp_path))

    def run(*options):
        return main(["setup", "slurm", *map(str, options)]), "".join(capsys.readouterr())

    return run


def test_the_script_is_printed_with_the_sites_licence(setup, tmp_path):
    assert 'GATE = "gate"' in setup("--lua")[1]
    assert 'PARTITIONS = "a,b"' in setup("--lua", "--partitions", "b,a")[1]
    assert 'GATE="door"' in setup("--prolog", "--gate", "door")[1]
    (tmp_path / "maui.cfg").write_text("RMCFG[x] TYPE=SLURM GATE=Door\n")
    status, text = setup("--config", tmp_path / "maui.cfg")
    assert status == 0 and 'GATE = "Door"' in text and "Licenses=Door:1" in text
    assert setup("--gate", 'a"b')[0] == 1


def test_the_config_is_found_in_its_usual_place(setup, tmp_path):
    (tmp_path / "maui.cfg").write_text("RMCFG[x] TYPE=SLURM GATE=door PARTITIONS=debug\n")
    script = setup("--lua")[1]
    assert 'GATE = "door"' in script and 'PARTITIONS = "debug"' in script
    (tmp_path / "maui.cfg").write_text("RMCFG[x] TYPE=SLURM MODE=NONSENSE\n")
    assert setup("--lua")[0] == 1
    assert 'GATE = "door"' in setup("--lua", "--gate", "door")[1]


def test_without_slurm_the_check_says_so(setup, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    status, text = setup("--check")
    assert status == 1 and "must be on PATH" in text


async def start_and_crash(slurm, job):
    async with reach(SlurmAdapter(Client(30), Gate("door"), 0), "in-process") as watcher:
        await watcher.until(lambda: job in watcher.view.jobs and not watcher.view.jobs[job].blocked)
        slurm.scontrol("update NodeName=n4 State=DRAIN Reason=test")
        await watcher.do(Start(job, (Share("n1", 1), Share("n4", 1))))
        assert (await watcher.job(job, JobState.RUNNING)).placement


def test_installing_and_going_back(setup, monkeypatch, tmp_path):
    with private_cluster(gate=False, edits=[("gate:1,", "")]) as slurm:
        monkeypatch.setenv("PATH", slurm.path)
        plain = slurm.conf.read_text()
        earlier = slurm.sbatch("-H", script="true")
        status, text = setup("--check", "--gate", "door")
        assert status == 1
        assert all(part in text for part in ("Plugins=lua", "Licenses=door:1", "create reserv"))

        steps = setup("--gate", "door")[1]
        (slurm.folder / "job_submit.lua").write_text(setup("--lua", "--gate", "door")[1])
        added = re.findall(r"^(?:JobSubmitPlugins|Licenses)=.*\n", steps, re.MULTILINE)
        added = "".join(added).replace("door:1", "door:1,lic:2,lic2:2")
        slurm.conf.write_text(plain.replace("Licenses=lic:2,lic2:2\n", added))
        slurm.stop_controller()
        slurm.start_controller()
        slurm.run(*shlex.split(re.search(r"^scontrol .*", steps, re.MULTILINE)[0]))
        status, text = setup("--check", "--gate", "door")
        assert status == 0 and "warning: without the PrologSlurmctld" in text

        stuck = slurm.sbatch("-N2", "-w", "n1", "-L", "lic", script="true")
        array = slurm.sbatch("--array=1-3", script="true")
        slurm.run("sbatch", "-H", "--wrap=true", "-n1", ":", "-n1", user="bob")
        slurm.wait_for_nodes()
        trio.run(start_and_crash, slurm, stuck)
        assert slurm.show(earlier)["Licenses"] == "door"

        with DaemonProcess(tmp_path, "RMCFG[x] TYPE=SLURM GATE=door\nSERVERMODE TEST\n"):
            status, text = setup("--hand-back", "--gate", "door")
            assert status == 1 and "stop the daemon" in text
        status, text = setup("--hand-back", "--gate", "door")
        assert status == 0 and "still has lua" in text, text
        slurm.wait_for("COMPLETED", stuck, *(f"{array}_{n}" for n in (1, 2, 3)))
        shown = slurm.show(stuck)
        assert (shown["ReqNodeList"], shown["Licenses"]) == ("n1", "lic")
        assert slurm.show(earlier)["Reason"] == "JobHeldUser"
        assert "door" not in slurm.run("squeue", "-h", "-o%W").stdout


def test_a_job_that_runs_during_the_hand_back_is_as_submitted_when_requeued(
    setup, own_slurm, tmp_path, monkeypatch
):
    monkeypatch.setattr("wikibridge.cli.admin.setup.FOLLOW_EVERY", 0.2)
    job = own_slurm.sbatch("-n2", "--nice=4", "-t9")
    before = own_slurm.show(job)
    with DaemonProcess(tmp_path, "RMCFG[x] TYPE=SLURM\n"):
        own_slurm.wait_for("RUNNING", job)
    status, text = setup("--hand-back")
    assert status == 0 and "1 job would return to the same nodes" in text
    requeue = threading.Timer(1, own_slurm.scontrol, [f"requeue {job}"])
    requeue.start()
    assert setup("--hand-back", "--follow")[0] == 0
    requeue.join()
    after = own_slurm.show(job)
    same = ("Priority", "Nice", "ReqNodeList", "ExcNodeList", "NumTasks", "Partition")
    assert [after[key] for key in same] == [before[key] for key in same]
    assert after["Licenses"] in ("", "(null)")


def test_the_prolog_finds_slurm_conf_where_we_do(setup, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", "/opt/my slurm/slurm.conf")
    assert "export PATH SLURM_CONF='/opt/my slurm/slurm.conf'" in setup("--prolog")[1]
