"""The adapter against real Slurm, with the tests in the scheduler's place."""

import os
import time

import pytest
import trio

from tests.support.contract import AdapterContract, Cluster, reach
from tests.support.daemon import eventually
from tests.support.slurm import THOROUGH, private_cluster
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.slurm import SlurmAdapter, reader, starts
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.model import Cancel, JobState, Quota, Requeue, Resume, Share, Start, Status, Suspend

IDLE, HOLD, RUNNING = JobState.IDLE, JobState.HOLD, JobState.RUNNING
DONE, REFUSED = [Status.DONE], [Status.REFUSED]
REQUEST = ("Partition", "ReqNodeList", "ExcNodeList", "NumNodes", "NumTasks", "Licenses")


def adapter(timeout=30):
    return SlurmAdapter(Client(timeout), Gate("gate"), os.geteuid())


def watching():
    return reach(adapter(), "in-process")


def start(job, **tasks):
    return Start(job, tuple(Share(node, count) for node, count in tasks.items()))


def request_of(slurm, job):
    shown = slurm.show(job)
    return {key: shown.get(key, "") for key in (*REQUEST, "Priority", "AdminComment")}


async def run(slurm, watcher, *options, script="sleep 600", **tasks):
    job = slurm.sbatch(*options, script=script)
    await watcher.job(job, IDLE)
    assert await watcher.do(start(job, **tasks)) == DONE
    await confirmed(watcher)
    return job


async def confirmed(watcher):
    await watcher.until(lambda: not watcher.adapter.details()["unconfirmed starts"])


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(starts, "REFUSAL_STANDS", 0)
    monkeypatch.setattr(starts, "FIRST_REST", 1)


class RealCluster(Cluster):
    def __init__(self, slurm):
        self.slurm = slurm
        self.adapter = adapter()

    async def submit(self):
        return self.slurm.sbatch(script="until [ -e end.$SLURM_JOB_ID ]; do sleep 0.1; done")

    async def finish(self, job_id):
        (self.slurm.work / f"end.{job_id}").touch()

    async def break_down(self):
        self._working = {path: path.read_text() for path in (self.slurm.folder / "bin").iterdir()}
        for path in self._working:
            path.write_text("#!/bin/sh\n")

    async def recover(self):
        for path, text in self._working.items():
            path.write_text(text)


class TestContract(AdapterContract):
    @pytest.fixture
    def cluster(self, slurm):
        return RealCluster(slurm)


@THOROUGH
class TestContractOfALongQueue(TestContract):
    @pytest.fixture(autouse=True)
    def long(self, monkeypatch):
        monkeypatch.setattr(reader, "LONG_QUEUE", 0)


async def test_an_owner_can_change_an_array_of_which_some_tasks_run(slurm):
    array = slurm.sbatch("-t9", "--array=1-5")
    for task, licences in ((1, "gate"), (2, "gate:1"), (3, "")):
        slurm.scontrol(f"update JobId={array}_{task} Licenses=")
        slurm.wait_for("RUNNING", f"{array}_{task}")
        slurm.scontrol(f"update JobId={array}_{task} Licenses={licences}")
    slurm.scontrol(f"update JobId={array} Comment=mine", user="alice")
    slurm.scontrol(f"update JobId={array}_1 Licenses=", user="alice", check=False)
    rows = slurm.run("squeue", "-h", "-r", "-S", "i", "-o", "%k %W").stdout.replace("(null)", "")
    assert [row.split() for row in rows.splitlines()] == [
        ["mine", *each.split()] for each in ("gate", "gate:1", "", "gate", "gate")
    ]


async def test_owners_cannot_pass_the_gate(slurm):
    jobs = [slurm.sbatch(*options) for options in [(), ("-L", "gate:0"), ("-L", "lic"), ("-H",)]]
    for change in ("Licenses=", "Licenses=gate:0", "Priority=9", "Reservation=gate"):
        slurm.scontrol(f"update JobId={jobs[0]} {change}", user="alice", check=False)
    slurm.scontrol(f"top {jobs[1]}", user="alice", check=False)
    slurm.scontrol(f"release {jobs[3]}", user="alice")
    reserved = slurm.run("sbatch", "--reservation=gate", "--wrap=true", user="alice", check=False)
    assert reserved.returncode
    assert slurm.run("srun", "-I1", "true", user="alice", check=False).returncode
    eventually(lambda: all(slurm.show(job)["Reason"] == "Licenses" for job in jobs))


async def test_what_slurm_really_allocated_is_reported(slurm):
    async with watching() as watcher:
        job = await run(slurm, watcher, "-n6", "-N1-4", "-L", "lic", n2=3, n4=3)
        placement = watcher.view.jobs[job].placement
        assert placement == (Share("n2", 4, 0, 4, 400), Share("n4", 2, 0, 2, 200))
        assert slurm.show(job)["Licenses"] == "lic,gate"
        whole = await run(slurm, watcher, "--exclusive", "--mem=0", "--gres=widget:1", n1=1)
        assert watcher.view.jobs[whole].placement == (Share("n1", 1, 0, 4, 4000),)
        node = watcher.view.nodes["n1"]
        assert (node.free_procs, node.free_memory, node.free_gres) == (0, 0, (("widget", 0),))


async def test_jobs_that_share_a_node_in_one_batch_all_start(slurm):
    """Left to itself, Slurm would fill n1 with the wide job."""
    wide, small = slurm.sbatch("-n6"), slurm.sbatch("-n2", "-N1")
    async with watching() as watcher:
        await watcher.job(small, IDLE)
        assert await watcher.do(start(wide, n1=2, n2=4), start(small, n1=2)) == DONE * 2
        await confirmed(watcher)
        assert [slurm.show(job)["NodeList"] for job in (wide, small)] == ["n[1-2]", "n1"]


async def test_a_job_starts_against_its_wishes_and_has_them_again_after_a_requeue(slurm):
    async with watching() as watcher:
        job = await run(slurm, watcher, "-N2", "--prefer=fast", "--switches=1@2", n1=1, n2=1)
        assert slurm.states()[job] == "RUNNING"
        assert await watcher.do(Requeue(job)) == DONE
        await watcher.job(job, IDLE)
        shown = slurm.show(job)
        assert (shown["Prefer"], shown["Switches"]) == ("fast", "1@00:02:00")
    async with watching() as watcher:
        seen = await watcher.job(job, IDLE)
        assert (seen.prefer, seen.switches, seen.switch_wait) == (({"fast"},), 1, 120)


async def test_only_our_own_requeue_keeps_a_jobs_place(slurm):
    async with watching() as watcher:
        ours, owners = await run(slurm, watcher, n1=1), await run(slurm, watcher, n1=1)
        queued = {job: watcher.view.jobs[job].queue_time for job in (ours, owners)}
        await trio.sleep(1.1)
        assert await watcher.do(Requeue(ours)) == DONE
        slurm.scontrol(f"requeue {owners}", user="alice")
        await watcher.job(ours, IDLE)
    async with watching() as watcher:
        assert (await watcher.job(ours, IDLE)).queue_time == queued[ours]
        assert (await watcher.job(owners, IDLE)).queue_time > queued[owners]


async def test_a_hold_that_comes_just_before_we_take_back_a_priority_stays(slurm):
    class Overtaken(Client):
        async def update(self, updates):
            if any(update.words[0] == "release" or "Nice=7" in update.words for update in updates):
                slurm.scontrol(f"hold {job}", user="alice")
            return await super().update(updates)

    async with reach(SlurmAdapter(Overtaken(30), Gate("gate"), 0), "in-process") as watcher:
        job = slurm.sbatch("--nice=7")
        await watcher.job(job, IDLE)
        assert await watcher.do(start(job, n1=1)) == DONE
        await confirmed(watcher)
        slurm.scontrol(f"requeue {job}", user="alice")
        assert (await watcher.job(job, HOLD)).nice == 7
        assert slurm.show(job)["Priority"] == "0"


async def test_a_start_on_busy_nodes_is_undone_and_holds_up_no_other(slurm, impatient):
    async with watching() as watcher:
        hog = slurm.sbatch("-n4", "-wn4")
        job = slurm.sbatch("-p", "other,main", "-N1-3", "-n5", "-w", "n3", "-x", "n1", "-L", "lic")
        slurm.run("scontrol", "update", f"JobId={job}", 'AdminComment=the "site\'s" text')
        other = slurm.sbatch()
        await watcher.job(other, IDLE)
        before = request_of(slurm, job)
        request = watcher.view.jobs[job].requests
        slurm.scontrol(f"update JobId={hog} Licenses=")
        slurm.wait_for("RUNNING", hog)

        assert await watcher.do(start(job, n4=1, n3=4), start(other, n1=1)) == DONE * 2
        waiting = await watcher.job(job, IDLE)
        assert (waiting.attempts, waiting.requests) == (1, request)
        assert "Slurm did not start it on n[3-4] (Resources)" in waiting.blocked
        slurm.wait_for("RUNNING", other)
        after = request_of(slurm, job)
        assert after | {"NumNodes": ""} == before | {"NumNodes": ""}
        shown = slurm.scontrol(f"show job {job}").stdout.splitlines()
        assert 'AdminComment=the "site\'s" text' in map(str.strip, shown)

        assert await watcher.do(Cancel(hog)) == DONE
        await watcher.ended(hog)
        await watcher.until(lambda: not watcher.view.jobs[job].blocked)
        assert watcher.view.jobs[job].requests == request
        assert await watcher.do(start(job, n3=4, n4=1)) == DONE
        slurm.wait_for("RUNNING", job)


async def test_a_start_on_too_few_nodes_does_not_leave_the_job_held(slurm, impatient):
    job = slurm.sbatch("-n2", "--mem-per-cpu=3000")
    async with watching() as watcher:
        await watcher.job(job, IDLE)
        assert await watcher.do(start(job, n1=2)) == DONE
        assert "BadConstraints" in (await watcher.job(job, IDLE)).blocked
        await watcher.until(lambda: not watcher.view.jobs[job].blocked)
        assert await watcher.do(start(job, n1=1, n2=1)) == DONE
        slurm.wait_for("RUNNING", job)


async def test_a_start_is_undone_after_a_crash(slurm, impatient):
    job = slurm.sbatch("-N2", "-w", "n1")
    before = request_of(slurm, job)
    async with watching() as watcher:
        await watcher.job(job, IDLE)
        slurm.scontrol("update NodeName=n2 State=DRAIN Reason=test")
        assert await watcher.do(start(job, n1=1, n2=1)) == DONE
    assert request_of(slurm, job)["ReqNodeList"] == "n[1-2]"
    async with watching() as watcher:
        await watcher.poll()
        assert watcher.view.jobs[job].state is RUNNING
        assert (await watcher.job(job, IDLE)).attempts == 1
        assert request_of(slurm, job) == before
        assert watcher.view.nodes["n2"].note == "test"


async def test_a_job_held_since_the_last_poll_stays_held(slurm):
    job, other = slurm.sbatch("-n2"), slurm.sbatch()
    async with watching() as watcher:
        await watcher.job(other, IDLE)
        slurm.scontrol(f"hold {job}", user="alice")
        assert await watcher.do(start(job, n1=2), start(other, n2=1)) == REFUSED + DONE
        assert "owner" in (await watcher.job(job, HOLD)).blocked
        shown = slurm.show(job)
        assert (shown["ReqNodeList"], shown["Licenses"]) == ("(null)", "gate")
        slurm.scontrol(f"release {job}", user="alice")
        assert not (await watcher.job(job, IDLE)).requests[0].hosts


async def test_a_requeued_job_waits_at_the_gate_with_its_own_request(slurm):
    async with watching() as watcher:
        job = await run(slurm, watcher, "-N2", "-n5", n1=4, n2=1)
        request = watcher.view.jobs[job].requests
        slurm.scontrol(f"requeue {job}", user="alice")
        await watcher.job(job, IDLE)
        await watcher.until(lambda: watcher.view.jobs[job].start_date <= time.time())
        waiting = watcher.view.jobs[job]
        assert (waiting.attempts, waiting.requests, waiting.blocked) == (1, request, "")
        assert slurm.show(job)["ReqNodeList"] == "(null)"
        assert await watcher.do(start(job, n2=4, n3=1)) == DONE
        await confirmed(watcher)
        assert slurm.show(job)["NodeList"] == "n[2-3]"

        slurm.scontrol("update NodeName=n3 State=DOWN Reason=test")
        assert (await watcher.job(job, IDLE)).attempts == 2
        assert slurm.show(job)["Licenses"] in ("gate", "gate:1")


async def test_a_job_that_ends_unseen_and_is_requeued_is_gated_again(slurm):
    job = slurm.sbatch(script="true")
    async with watching() as watcher:
        await watcher.job(job, IDLE)
        assert await watcher.do(start(job, n1=1)) == DONE
        slurm.wait_for("COMPLETED", job)
        slurm.scontrol(f"requeue {job}", user="alice")
        assert slurm.show(job)["Licenses"] in ("", "(null)")
        await watcher.until(lambda: slurm.show(job)["ReqNodeList"] == "(null)")
        assert slurm.show(job)["Licenses"] in ("gate", "gate:1")
        assert watcher.view.jobs[job].state is IDLE


async def test_one_task_of_a_huge_array_starts_alone(slurm):
    sparse = ",".join(str(n * n) for n in range(40))
    array = slurm.sbatch(f"--array={sparse},5000-999999%2")
    async with watching() as watcher:
        await watcher.job(f"{array}_0", IDLE)

        def tasks(state):
            jobs = watcher.view.jobs.values()
            return [job.id for job in jobs if job.id.startswith(f"{array}_") and job.state is state]

        assert len(tasks(IDLE)) == 1000 and f"{array}_1521" in tasks(IDLE)
        [(limit, _)] = watcher.view.jobs[f"{array}_0"].quotas
        assert Quota(limit, 2, "array_limit") in watcher.view.quotas
        assert await watcher.do(start(f"{array}_1", n3=1), Cancel(f"{array}_0")) == DONE * 2
        await confirmed(watcher)
        assert (tasks(RUNNING), tasks(IDLE)[0]) == ([f"{array}_1"], f"{array}_4")
        assert await watcher.do(Cancel(array)) == REFUSED
        listing = slurm.run("squeue", "-h", "-o", "%T %W %N").stdout.splitlines()
        assert sorted(listing) == ["PENDING gate ", "RUNNING gate n3"]
        slurm.run("scancel", array)


async def test_a_jobs_own_licences_are_quotas(slurm):
    jobs = [slurm.sbatch("-L", "lic:2"), slurm.sbatch("-L", "lic")]
    async with watching() as watcher:
        await watcher.job(jobs[1], IDLE)
        assert await watcher.do(start(jobs[0], n1=1)) == DONE
        await confirmed(watcher)
        assert [watcher.view.jobs[job].quotas for job in jobs] == [
            (("licence lic", n),) for n in (2, 1)
        ]
        assert Quota("licence lic", 2, "licence", planned=True) in watcher.view.quotas


async def test_a_job_is_not_resumed_on_cpus_that_are_in_use(slurm):
    async with watching() as watcher:
        first = await run(slurm, watcher, "-n4", n1=4)
        assert await watcher.do(Suspend(first)) == DONE
        await watcher.job(first, JobState.SUSPENDED)
        node = watcher.view.nodes["n1"]
        assert (node.free_procs, node.free_memory) == (4, 3600)
        second = slurm.sbatch()
        await watcher.job(second, IDLE)
        assert await watcher.do(start(second, n1=1), Resume(first)) == DONE + REFUSED
        await confirmed(watcher)
        assert await watcher.do(Resume(first), Cancel(second)) == REFUSED + DONE
        await watcher.ended(second)
        assert await watcher.do(Resume(first), Requeue("987654")) == DONE + REFUSED
        assert (await watcher.job(first, RUNNING)).suspended_for >= 0


async def test_a_job_that_is_resumed_on_anothers_cpu_counts_though_slurm_misses_it(slurm):
    async with watching() as watcher:
        first = await run(slurm, watcher, n1=1)
        assert await watcher.do(Suspend(first)) == DONE
        await watcher.job(first, JobState.SUSPENDED)
        await run(slurm, watcher, n1=1)
        assert await watcher.do(Resume(first)) == DONE
        await watcher.job(first, RUNNING)
        assert watcher.view.nodes["n1"].free_procs == 2


async def test_a_job_runs_in_one_of_slurms_reservations(own_slurm):
    own_slurm.scontrol("create res ReservationName=r Users=alice Nodes=n2 Start=now Duration=9")
    async with watching() as watcher:
        job = await run(own_slurm, watcher, "--reservation=r", n2=1)
        [span] = watcher.view.reservations
        assert (span.name, span.nodes, span.end - span.start) == ("r", ("n2",), 540)
        assert watcher.view.jobs[job].reservation == "r"
        assert own_slurm.states()[job] == "RUNNING"


async def test_whole_cores_are_asked_for_and_booked(monkeypatch):
    edits = [("CR_CPU_Memory", "CR_Core_Memory"), ("CPUs=4", "CoresPerSocket=2 ThreadsPerCore=2")]
    with private_cluster(edits=edits) as slurm:
        monkeypatch.setenv("PATH", slurm.path)
        async with watching() as watcher:
            job = watcher.view.jobs[await run(slurm, watcher, "-N2", n1=1, n2=1)]
            cores = watcher.view.jobs[
                await run(slurm, watcher, "-n2", "--hint=nomultithread", n3=2)
            ]
    assert (cores.procs, cores.requests[0].memory) == (4, 100)
    assert cores.placement == (Share("n3", 2, 0, 4, 200),)
    assert (job.requests[0].procs, job.requests[0].memory) == (2, 200)
    assert job.placement == (Share("n1", 1, 0, 2, 200), Share("n2", 1, 0, 2, 200))


async def test_a_change_is_announced_and_calm_is_not(slurm):
    async with watching() as watcher:
        job = slurm.sbatch()
        with trio.fail_after(30):
            await watcher.adapter.changed()
        for _ in range(10):
            await watcher.poll()
            with trio.move_on_after(1.2) as calm:
                await watcher.adapter.changed()
            if calm.cancelled_caught:
                break
        assert calm.cancelled_caught
        slurm.scontrol(f"hold {job}", user="alice")
        with trio.fail_after(30):
            await watcher.adapter.changed()


async def test_the_reservation_is_renewed_and_its_loss_is_noticed(own_slurm):
    async with watching() as watcher:
        await run(own_slurm, watcher, n1=1)
        await run(own_slurm, watcher, n1=1)
        own_slurm.scontrol("update ReservationName=gate Duration=10")
        await watcher.poll()
        assert "Duration=364-" in own_slurm.scontrol("show reservation").stdout
        own_slurm.scontrol("delete ReservationName=gate")
        with pytest.raises(UnfitManagerError, match="scontrol create reservation"):
            await watcher.poll()


async def test_a_dead_controller_is_a_failed_poll(own_slurm):
    job = own_slurm.sbatch()
    own_slurm.conf.write_text(own_slurm.conf.read_text() + "MessageTimeout=2\n")
    async with watching() as watcher:
        await watcher.job(job, IDLE)
        own_slurm.stop_controller()
        with pytest.raises(ManagerError, match="squeue failed"):
            await Client(30).rows(["JobID"])
        assert await watcher.do(start(job, n1=1)) == [Status.UNSENT]
        own_slurm.start_controller()
        assert not (await watcher.poll()).gone_jobs
        assert own_slurm.show(job)["Licenses"] == "gate:1"
        await watcher.until(lambda: watcher.view.nodes["n1"].state.usable)
        assert await watcher.do(start(job, n1=1)) == DONE
        own_slurm.wait_for("RUNNING", job)


async def test_only_a_job_that_has_not_ended_is_requeued_and_it_is_not_left_held(slurm):
    async with watching() as watcher:
        paused, ended = await run(slurm, watcher, n1=1), await run(slurm, watcher, n1=1)
        assert await watcher.do(Suspend(paused), Suspend(paused)) == DONE + REFUSED
        assert await watcher.do(Cancel(ended), Requeue(ended)) == DONE + REFUSED
        assert await watcher.do(Requeue(paused)) == DONE
        assert not (await watcher.job(paused, IDLE)).blocked
