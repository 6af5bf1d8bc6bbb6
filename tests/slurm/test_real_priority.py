"""MODE=PRIORITY on a real Slurm that has never heard of the gate."""

import re

import pytest

from tests.support.daemon import DaemonProcess, eventually
from tests.support.real_cluster import reason
from tests.support.slurm import THOROUGH
from wikibridge.adapters.slurm import SlurmAdapter
from wikibridge.adapters.slurm.client import Client, Update
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.handback import hand_back
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.cli.main import main

pytestmark = THOROUGH
CONFIG = """\
RMCFG[x] TYPE=SLURM MODE=PRIORITY
CREDWEIGHT 1
USERWEIGHT 1
USERCFG[bob] PRIORITY=1000
"""
# Left to itself, Slurm would put the narrow jobs first.
WEIGHTS = "PriorityWeightJobSize=1000000\nPriorityFavorSmall=YES\n"


def order(slurm):
    return slurm.run("squeue", "-h", "-t", "PENDING", "-S", "-p", "-o", "%i").stdout.split()


@pytest.mark.parametrize("plugin", ["multifactor", "basic"])
def test_jobs_start_in_our_order_and_go_on_without_us(new_slurm, tmp_path, plugin):
    slurm = new_slurm(gate=False, lines=WEIGHTS, edits=[("multifactor", plugin)])

    def submit(*options, user="alice"):
        script = "echo $SLURM_JOB_ID >>order"
        return slurm.sbatch("--exclusive", "-wn1", "-t9", *options, user=user, script=script)

    (slurm.work / "order").touch()
    (slurm.work / "order").chmod(0o666)
    hog = slurm.sbatch("-N4", "--exclusive", "-t60")
    slurm.wait_for("RUNNING", hog)
    nice, first, held = submit("--nice=500"), submit(), submit("-H", user="bob")
    urgent = submit("-N3", user="bob")
    with DaemonProcess(tmp_path, CONFIG) as daemon:
        eventually(lambda: order(slurm) == [urgent, first, nice, held])
        late = submit("-N2", user="bob")
        eventually(lambda: order(slurm).index(late) < order(slurm).index(first))
        daemon.command("setspri", "9", late, check=True)
        eventually(lambda: order(slurm) == [late, urgent, first, nice, held])
        reason(daemon, urgent, "number 2 in the order")
        daemon.kill()
    slurm.run("scancel", hog)
    slurm.wait_for("COMPLETED", nice)
    assert (slurm.work / "order").read_text().split() == [late, urgent, first, nice]
    assert slurm.show(held)["Reason"] == "JobHeldUser"
    slurm.wait_for("COMPLETED", submit())


@pytest.mark.parametrize("plugin", ["multifactor", "basic"])
def test_commands_say_what_they_cannot_know_and_the_order_is_handed_back(
    new_slurm, tmp_path, plugin
):
    slurm = new_slurm(gate=False, edits=[("multifactor", plugin)])
    hog = slurm.sbatch("-N4", "--exclusive", "-t60")
    slurm.wait_for("RUNNING", hog)
    first, second = slurm.sbatch("-t9"), slurm.sbatch("-t9", "--nice=3", user="bob")
    with DaemonProcess(tmp_path, CONFIG) as daemon:
        eventually(lambda: order(slurm) == [second, first])
        for words in (["showstart", first], ["sethold", first], ["runjob", first], ["showbf"]):
            done = daemon.command(*words)
            assert "starts jobs itself" in done.stdout + done.stderr, words
        shown = daemon.command("checkjob", first).stdout
        assert "number 2 in the order" in shown and not re.search("(?i)start (on|in)|likely", shown)
        assert not re.search(r"\d\*", daemon.command("diagnose", "-p").stdout)
        listing = daemon.command("showq")
        assert "only orders them" in listing.stdout + listing.stderr
        assert not daemon.events("start")
    assert main(["setup", "slurm", "--hand-back", "--config", str(tmp_path / "maui.cfg")]) == 0
    shown = slurm.show(second)
    assert shown["Nice"] == "3" and not shown.get("AdminComment")
    assert int(shown["Priority"]) <= int(slurm.show(first)["Priority"])


async def test_a_hold_placed_during_the_hand_back_stays(new_slurm):
    slurm = new_slurm(gate=False, edits=[("multifactor", "basic")])
    slurm.scontrol("update PartitionName=main State=DOWN")
    first, second = (slurm.sbatch("--nice=3") for _ in range(2))
    adapter = SlurmAdapter(Client(30), Gate("gate"), 0, "PRIORITY")
    await adapter.poll()
    await adapter.order([first, second])

    class Overtaken(Client):
        async def update(self, updates):
            if Update(first) in updates:
                slurm.scontrol(f"hold {second}", user="alice")
            return await super().update(updates)

    client = Overtaken(30)
    await hand_back(client, Gate("gate"), Listing(client))
    assert (slurm.show(first)["Nice"], slurm.show(second)["Priority"]) == ("3", "0")
    assert not slurm.show(second).get("AdminComment")
