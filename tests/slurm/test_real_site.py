"""What Slurm enforces is planned with, not found by failed starts. Real Slurm, real daemon."""

import re
import shutil
import time

import pytest

from tests.support.daemon import DaemonProcess, eventually
from tests.support.real_cluster import reason, started
from tests.support.slurm import BACKFILL, THOROUGH, release
from wikibridge.protocol.hosts import expand_hosts

pytestmark = THOROUGH
TREE = "SwitchName=s1 Nodes=n[1-2]\nSwitchName=s2 Nodes=n[3-4]\n"


@pytest.fixture
def serve(tmp_path):
    """Runs the daemon, and afterwards checks that no start was undone."""

    class Daemon(DaemonProcess):
        def __exit__(self, kind, *rest):
            super().__exit__(kind, *rest)
            if not kind:
                assert not self.events("undoing a start")
                assert not self.events("a job started without the scheduler")

    return lambda lines="": Daemon(tmp_path, f"RMCFG[x] TYPE=SLURM {lines}\n")


def running(slurm, jobs):
    states = slurm.states()
    return [job for job in jobs if states[job] == "RUNNING"]


def comment(slurm, job):
    return slurm.run("squeue", "-h", "-j", job, "-O", "admin_comment:0").stdout


def test_limits_of_qos_and_associations(new_slurm, serve):
    slurm = new_slurm(database=True)
    slurm.sacctmgr("modify qos normal set MaxJobsPerUser=2")
    slurm.sacctmgr("modify account proj set GrpTRES=cpu=7")
    alices = [slurm.sbatch("-t9") for _ in range(6)]
    bobs = [slurm.sbatch("-t9", "-n3", user="bob") for _ in range(2)]
    with serve() as daemon:
        slurm.wait_for("RUNNING", *alices[:2], bobs[0])
        reason(daemon, alices[2], "maxjobsperuser for user alice in qos normal")
        reason(daemon, bobs[1], "grptres cpu in account proj")
        assert started(daemon) == [*alices[:2], bobs[0]]
        slurm.run("scancel", alices[0])
        slurm.wait_for("RUNNING", alices[2])
        slurm.sacctmgr("modify qos normal set MaxJobsPerUser=3")
        slurm.wait_for("RUNNING", alices[3])
        assert running(slurm, alices + bobs) == [*alices[1:4], bobs[0]]


def test_a_partitions_access_lists_and_its_qos(new_slurm, serve):
    slurm = new_slurm(database=True)
    slurm.sacctmgr("add qos brief MaxWall=5 MaxJobsPerUser=1")
    for name, rule in {
        "acct": "DenyAccounts=proj",
        "club": "AllowGroups=bob",
        "few": "QOS=brief",
    }.items():
        slurm.scontrol(f"create PartitionName={name} Nodes=n1 {rule}")
    job = slurm.sbatch("-p", "acct,club,main", "-t9")
    first, second = (slurm.sbatch("-p", "few", "-t5", user="bob") for _ in range(2))
    with serve() as daemon:
        slurm.wait_for("RUNNING", job, first)
        assert slurm.show(job)["Partition"] == "main"
        reason(daemon, second, "in qos brief")


def test_a_partitions_limits_on_time_and_nodes(own_slurm, serve):
    own_slurm.scontrol("update PartitionName=other MaxTime=10 MaxNodes=1")
    long, wide = (own_slurm.sbatch("-p", "other,main", *ask) for ask in (["-t60"], ["-t5", "-N2"]))
    never = own_slurm.sbatch("-p", "other", "-t60")
    with serve() as daemon:
        own_slurm.wait_for("RUNNING", long, wide)
        reason(daemon, never, "partition other allows a job only 00:10:00")
        own_slurm.scontrol("update PartitionName=other MaxTime=60")
        own_slurm.wait_for("RUNNING", never)


def test_a_job_that_an_administrator_lets_past_a_limit_runs_for_all_its_time(new_slurm, serve):
    slurm = new_slurm(edits=[("bf_interval=-1", "bf_interval=-1,sched_interval=2")])
    slurm.scontrol("update PartitionName=other MaxTime=10")
    with serve() as daemon:
        daemon.until_up()
        job = [slurm.sbatch("-p", "other", "-t60") for _ in range(5)][-1]
        reason(daemon, job, "partition other allows a job only 00:10:00")
        assert "of 1:00:00" in daemon.command("checkjob", job).stdout
        slurm.scontrol(f"update JobId={job} TimeLimit=70")
        slurm.wait_for("RUNNING", job)
        assert started(daemon) == [job] and "of 1:10:00" in daemon.command("checkjob", job).stdout


def test_licences_are_planned_ahead(own_slurm, serve):
    first = own_slurm.sbatch("-L", "lic", "-t10")
    with serve() as daemon:
        own_slurm.wait_for("RUNNING", first)
        both, long, short = (
            own_slurm.sbatch(*ask.split()) for ask in ("-Llic:2 -t10", "-Llic -t60", "-Llic -t5")
        )
        own_slurm.wait_for("RUNNING", short)
        reason(daemon, both, "licence lic")
        own_slurm.run("scancel", first, short)
        own_slurm.wait_for("RUNNING", both)
        assert long not in started(daemon)


def test_alternative_licences(own_slurm, serve):
    jobs = [own_slurm.sbatch("-L", "lic:2|lic2:2", "-t10") for _ in range(3)]
    with serve() as daemon:
        own_slurm.wait_for("RUNNING", *jobs[:2])
        held = {own_slurm.show(job)["Licenses"].partition(":")[0] for job in jobs[:2]}
        assert held == {"lic", "lic2"}
        reason(daemon, jobs[2], "licence")
        own_slurm.run("scancel", jobs[1])
        own_slurm.wait_for("RUNNING", jobs[2])


def test_a_magnetic_reservation_takes_in_the_jobs_that_it_admits(own_slurm, serve):
    own_slurm.scontrol(
        "create res Reservation=m Users=alice Nodes=ALL Start=now Duration=60 Flags=MAGNETIC"
    )
    other, own = own_slurm.sbatch("-t5", user="bob"), own_slurm.sbatch("-t5", "-N2")
    with serve() as daemon:
        own_slurm.wait_for("RUNNING", own)
        assert own_slurm.show(own)["Reservation"] == "m"
        reason(daemon, other, "reservation")


@pytest.mark.parametrize("top", ["", "SwitchName=top Switches=s[1-2]\n"], ids=["islands", "tree"])
def test_the_switch_topology(new_slurm, serve, top):
    slurm = new_slurm(lines="TopologyPlugin=topology/tree\n", files={"topology.conf": TREE + top})
    hogs = [slurm.sbatch("-w", node, "--exclusive", "-t10") for node in ("n2", "n3")]
    pair = slurm.sbatch("-N2", "-t10", *["--switches=1@4"] * bool(top))
    with serve() as daemon:
        slurm.wait_for("RUNNING", *hogs)
        eventually(lambda: "wikibridge" in comment(slurm, pair))
        assert pair not in started(daemon)
        slurm.run("scancel", hogs[1])
        slurm.wait_for("RUNNING", pair)
        assert slurm.show(pair)["NodeList"] == "n[3-4]"


def test_a_job_holds_out_for_its_switches_only_as_long_as_it_says(new_slurm, serve):
    files = {"topology.conf": TREE + "SwitchName=top Switches=s[1-2]\n"}
    slurm = new_slurm(lines="TopologyPlugin=topology/tree\n", files=files)
    hogs = [slurm.sbatch("-w", node, "--exclusive", "-t10") for node in ("n2", "n3")]
    with serve() as daemon:
        slurm.wait_for("RUNNING", *hogs)
        patient, hasty, two = (
            slurm.sbatch("-N2", "-t10", f"--switches={ask}") for ask in ("1@4", "1@0", "2@4")
        )
        slurm.wait_for("RUNNING", hasty, two)
        reason(daemon, patient, "it will wait for another")
        slurm.scontrol(f"update JobId={patient} wait-for-switch=1")
        slurm.wait_for("RUNNING", patient)
        assert {slurm.show(job)["NodeList"] for job in (patient, hasty, two)} == {"n[1,4]"}
        ranged = slurm.sbatch("-N1-2", "-t10", "--switches=1@4")
        slurm.wait_for("RUNNING", ranged)
        assert slurm.show(ranged)["NumNodes"] == "1"


@pytest.mark.parametrize("feature", ["fast", "slow"])
def test_a_job_gets_the_nodes_that_it_prefers_if_they_have_room(new_slurm, serve, feature):
    slurm = new_slurm(edits=[("Features=x86\n", "Features=x86,slow\n")])
    wanted = {"fast": {"n3", "n4"}, "slow": {"n1", "n2"}}[feature]
    with serve():
        ranged = slurm.sbatch("-N1-4", "-t9", f"--prefer={feature}")
        slurm.wait_for("RUNNING", ranged)
        assert set(expand_hosts(slurm.show(ranged)["NodeList"])) == wanted
        jobs = [slurm.sbatch("-N1", "-n3", "-t9", f"--prefer={feature}") for _ in range(3)]
        slurm.wait_for("RUNNING", *jobs)
        assert [slurm.show(job)["NodeList"] in wanted for job in jobs] == [True, True, False]


def test_an_exclusive_job_goes_to_an_idle_node(new_slurm, serve):
    slurm = new_slurm(lines="PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE\n")
    small = slurm.sbatch("-t9", user="bob")
    jobs = [slurm.sbatch("-t9", ask) for ask in ("--exclusive", "--exclusive=user", "-pwhole")]
    with serve():
        slurm.wait_for("RUNNING", small, *jobs)
        assert len({slurm.show(job)["NodeList"] for job in (small, *jobs)}) == 4


def test_a_range_of_nodes_gets_as_many_as_are_free(slurm, serve):
    hog = slurm.sbatch("-w", "n2", "--exclusive", "-t9")
    with serve():
        slurm.wait_for("RUNNING", hog)
        job = slurm.sbatch("-N2-4", "--ntasks-per-node=2", "-t9")
        slurm.wait_for("RUNNING", job)
        assert (slurm.show(job)["NumNodes"], slurm.show(job)["NumCPUs"]) == ("3", "6")


def test_a_job_that_slurm_must_place_is_not_starved(own_slurm, tmp_path):
    hogs = [own_slurm.sbatch("-w", node, "--exclusive", "-t9") for node in ("n2", "n4")]
    job = own_slurm.sbatch("-N2", "--contiguous", "-t9")
    with DaemonProcess(tmp_path, "RMCFG[x] TYPE=SLURM\n") as daemon:
        daemon.until(lambda: daemon.events("undoing a start"))
        own_slurm.run("scancel", hogs[1])
        own_slurm.wait_for("RUNNING", job)
        daemon.until(lambda: "n3" in daemon.command("checkjob", job).stdout)
        assert own_slurm.show(job)["NodeList"] == "n[3-4]"


def test_a_heterogeneous_job_waits_its_turn_and_is_booked(new_slurm, serve):
    slurm = new_slurm(edits=[BACKFILL])
    parts = ("--parsable", "--wrap=sleep 600", "-t9", "-N1", "-n4", ":", "-t9", "-N2", "-n8")
    job = slurm.run("sbatch", *parts, user="bob").stdout.strip()
    for verb in ("hold", "release"):
        slurm.scontrol(f"{verb} {int(job) + 1}", user="bob")
    after = slurm.sbatch("-N2", "-t9")
    time.sleep(3)
    assert set(slurm.states().values()) == {"PENDING"}
    with serve() as daemon:
        slurm.wait_for("RUNNING", f"{job}+0", f"{job}+1")
        reason(daemon, after, "it needs")
        slurm.run("scancel", job)
        slurm.wait_for("RUNNING", after)


@pytest.mark.skipif(not shutil.which("scrontab"), reason="Debian leaves scrontab out")
def test_a_scrontab_job_is_left_to_slurm(new_slurm, serve):
    slurm = new_slurm(lines="ScronParameters=enable\n")
    slurm.run("scrontab", "-", user="alice", stdin="0 0 1 1 * true\n")
    [job] = slurm.states()
    with serve() as daemon:
        daemon.until_up()
        reason(daemon, job, "slurm itself starts scrontab jobs")
    assert slurm.show(job)["Licenses"] == "(null)"


def test_only_some_partitions_are_behind_the_gate(new_slurm, serve):
    slurm = new_slurm(partitions=["other"])
    ours, moved = slurm.sbatch("-pother", "-N2", "-n8", "-t9"), slurm.sbatch("-H", "-t1")
    move = f"update JobId={moved} Partition=other"
    eventually(lambda: not slurm.scontrol(move, user="alice", check=False).returncode, "the move")
    slurm.scontrol(f"release {moved}", user="alice")
    parts = ("--wrap=true", "-pmain", ":", "-pother")
    assert "put first" in slurm.run("sbatch", *parts, user="alice", check=False).stderr
    slurms = slurm.sbatch("-wn3", "-n4", "-t9")
    slurm.wait_for("RUNNING", slurms)
    assert running(slurm, [ours, moved]) == []
    with serve("PARTITIONS=other") as daemon:
        slurm.wait_for("RUNNING", moved)
        reason(daemon, ours, "free")
        slurm.run("scancel", slurms, moved)
        slurm.wait_for("RUNNING", ours)


def test_squeue_shows_why_a_job_waits_and_when_it_should_start(slurm, serve):
    hog = slurm.sbatch("-N4", "--exclusive", "-t60")
    job, array = slurm.sbatch("-t9", "--comment=mine"), slurm.sbatch("-a1-3", "-t9")
    slurm.run("scontrol", "update", f"JobId={job}", "AdminComment=site")
    with serve() as daemon:
        shown = eventually(lambda: re.match(r'sitewikibridge:"(.*free.*)"', comment(slurm, job)))
        assert "expected to start" in shown[1] and slurm.show(job)["Comment"] == "mine"
        eventually(lambda: "wikibridge:" in comment(slurm, array))
        daemon.command("sethold", job, check=True)
        eventually(lambda: "hold" in comment(slurm, job))
        daemon.command("releasehold", "-a", job, check=True)
        slurm.run("scancel", hog)
        slurm.wait_for("RUNNING", job, f"{array}_3")
        assert "wikibridge:" not in comment(slurm, job) + comment(slurm, array)


def test_an_immediate_job_runs_if_it_allows_a_few_seconds_and_is_told_so_if_not(slurm, serve):
    with serve() as daemon:
        daemon.until_up()
        hasty = slurm.run("srun", "--immediate", "true", user="alice", check=False)
        assert hasty.returncode and "--immediate=10" in hasty.stderr
        assert slurm.run("srun", "--immediate=50", "echo", "ran", user="alice").stdout == "ran\n"


@pytest.mark.skipif(release() < (26, 5), reason="older releases have no such setting")
def test_a_sites_choice_of_json_does_not_matter(new_slurm, serve):
    slurm = new_slurm(lines="DataParserParameters=v0.0.45+complex\n")
    job = slurm.sbatch("-n6", "-t9")
    with serve():
        slurm.wait_for("RUNNING", job)


@pytest.mark.skipif(release()[:2] != (23, 11), reason="only 23.11 has this fault")
def test_23_11_without_a_database(new_slurm, serve):
    slurm = new_slurm(database=False, edits=[BACKFILL])
    job = slurm.sbatch("-t9")
    with serve() as daemon:
        slurm.wait_for("RUNNING", job)
        assert "only by backfill" in daemon.output.read_text()
