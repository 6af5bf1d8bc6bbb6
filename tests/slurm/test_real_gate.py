"""Nothing passes the gate unseen, and the daemon is light on slurmctld."""

import re
import shutil
import signal
import time
import urllib.request

import pytest

from tests.slurm.test_real_adapter import DONE, IDLE, confirmed, run, start, watching
from tests.support.contract import reach
from tests.support.daemon import DaemonProcess, eventually, free_port
from tests.support.slurm import THOROUGH, USERS, release
from wikibridge.adapters.slurm import SlurmAdapter
from wikibridge.adapters.slurm.checks import LOSES_LICENCES, lua_script
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.handback import hand_back
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.model import Annotate, JobState, Requeue

pytestmark = THOROUGH
CONFIG = "RMCFG[x] TYPE=SLURM\n"


def stays_behind_the_gate(slurm, job):
    slurm.scontrol(f"update JobId={job} StartTime=now")
    untried = ("None", "BeginTime")
    eventually(lambda: slurm.show(job)["Reason"] not in untried or slurm.states()[job] != "PENDING")
    return slurm.states()[job] == "PENDING"


@pytest.mark.parametrize("script", ["sleep 600", "sleep 2"], ids=["running", "finished"])
async def test_a_job_that_is_requeued_while_we_are_paused_waits(slurm, script):
    async with watching() as watcher:
        job = await run(slurm, watcher, "--nice=7", script=script, n1=1)
        if script == "sleep 2":
            slurm.wait_for("COMPLETED", job)
        slurm.scontrol(f"requeue {job}", user="alice")
        slurm.wait_for("PENDING", job)
        await watcher.until(lambda: slurm.show(job)["ReqNodeList"] == "(null)")
    assert stays_behind_the_gate(slurm, job)
    assert slurm.show(job)["Nice"] == "7" and int(slurm.show(job)["Priority"]) < 1000


@pytest.mark.skipif(LOSES_LICENCES[0] <= release() <= LOSES_LICENCES[1], reason="a faulty release")
async def test_with_the_prolog_a_short_job_cannot_be_requeued_past_the_gate(new_slurm):
    slurm = new_slurm(prolog=True)
    job, array = slurm.sbatch("-L", "lic", script="true"), slurm.sbatch("-a1-2", script="true")
    async with watching() as watcher:
        await watcher.job(f"{array}_1", IDLE)
        assert await watcher.do(start(job, n1=1), start(f"{array}_1", n1=1)) == DONE * 2
    for each in (job, f"{array}_1"):
        slurm.wait_for("COMPLETED", each)
        slurm.scontrol(f"requeue {each}", user="alice")
        assert stays_behind_the_gate(slurm, each)
    assert re.findall("[a-z]+", slurm.show(job)["Licenses"]) == ["lic", "gate"]


async def test_the_prolog_makes_its_one_update_though_the_gate_is_back_already(slurm):
    def updates():
        return int(re.search(r"REQUEST_UPDATE_JOB .*?count:(\d+)", slurm.run("sdiag").stdout)[1])

    async with watching() as watcher:
        job = await run(slurm, watcher, "-L", "lic", n1=1)
    before, licences = updates(), slurm.show(job)["Licenses"]
    slurm.run("env", f"SLURM_JOB_ID={job}", slurm.folder / "prolog")
    assert "gate" in licences
    assert (updates() - before, slurm.show(job)["Licenses"]) == (1, licences)


async def test_a_requeued_task_is_seen_though_squeue_merges_it_into_its_array(slurm):
    array = slurm.sbatch("-a1-4%3")
    task = f"{array}_2"
    async with watching() as watcher:
        await watcher.job(task, IDLE)
        for attempt in (1, 2):
            assert await watcher.do(start(task, n2=1)) == DONE
            await confirmed(watcher)
            assert slurm.states()[task] == "RUNNING"
            slurm.scontrol(f"requeue {task}", user="alice")
            assert (await watcher.job(task, IDLE)).attempts == attempt
            await watcher.until(lambda: watcher.view.jobs[task].start_date <= time.time())
        assert slurm.show(task)["ReqNodeList"] == "(null)"
        slurm.scontrol(f"hold {task}", user="alice")
        await watcher.job(task, JobState.HOLD)
    async with watching() as watcher:
        await watcher.poll()
        states = {job.id: job.state for job in watcher.view.jobs.values() if not job.state.finished}
    assert states == {f"{array}_{n}": JobState.HOLD if n == 2 else IDLE for n in (1, 2, 3, 4)}


async def test_an_owners_change_to_a_waiting_job_is_seen(slurm):
    job = slurm.sbatch("-n2")
    async with watching() as watcher:
        await watcher.job(job, IDLE)
        for change, seen in {
            "ExcNodeList=n2": lambda now: now.requests[0].excluded_hosts == {"n2"},
            "MinMemoryNode=300": lambda now: now.requests[0].node_memory == 300,
            "TimeLimit=7": lambda now: now.wclimit == 420,
            "Nice=9": lambda now: now.nice == 9,
        }.items():
            slurm.scontrol(f"update JobId={job} {change}", user="alice")
            await watcher.until(lambda seen=seen: seen(watcher.view.jobs[job]))


async def test_what_an_owner_writes_in_a_job_changes_no_other(slurm):
    victim = slurm.sbatch("-n2", "--mem-per-cpu=300")
    record = slurm.scontrol(f"-d -o show job {victim}").stdout.replace("MemoryCPU", "MemoryNode")
    forger = slurm.sbatch("--comment", "\n" + record[: record.index("Licenses=")], user="bob")
    async with watching() as watcher:
        assert (await watcher.job(victim, IDLE)).requests[0].memory == 300
        assert (await watcher.job(forger, IDLE)).user == "bob"


async def test_slurm_user_can_work_the_gate(new_slurm):
    slurm, uid = new_slurm(user="warden"), USERS["warden"]

    class AsWarden(Client):
        async def run(self, argv, stdin, timeout, **env):
            become = [shutil.which("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
            program = slurm.program(argv[0])
            return await super().run(
                [*slurm.prefix, *become, program, *argv[1:]], stdin, timeout, **env
            )

    async with reach(SlurmAdapter(AsWarden(30), Gate("gate"), uid), "in-process") as watcher:
        job = await run(slurm, watcher, n2=1)
        assert (slurm.show(job)["NodeList"], slurm.show(job)["Licenses"]) == ("n2", "gate")


def test_a_job_that_starts_without_us_is_logged_and_counted(slurm, tmp_path):
    port, job = free_port(), slurm.sbatch("-t9")
    with DaemonProcess(tmp_path, f"{CONFIG}STATUSPORT {port}\n") as daemon:
        slurm.wait_for("RUNNING", job)
        daemon.command("schedctl", "-s", check=True)
        escaped = slurm.sbatch("-t9")
        daemon.process.send_signal(signal.SIGSTOP)
        slurm.scontrol(f"update JobId={escaped} Licenses=")
        slurm.wait_for("RUNNING", escaped)
        daemon.process.send_signal(signal.SIGCONT)
        [event] = daemon.until(lambda: daemon.events("a job started without the scheduler"))
        assert (event["job"], event["level"]) == (escaped, "warning")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            assert b'wikibridge_manager_escaped_jobs_total{manager="x"} 1.0' in page.read()


def test_with_nothing_happening_slurmctld_gets_at_most_a_call_a_second(slurm, tmp_path):
    def calls():
        by_type = slurm.run("sdiag").stdout.partition("by message type")[2].partition("by user")[0]
        return sum(map(int, re.findall(r"REQUEST_\w+ +\( *\d+\) count:(\d+)", by_type)))

    def is_calm():
        before, began = calls(), time.monotonic()
        time.sleep(10)
        return calls() - before - 1 <= time.monotonic() - began

    hog = slurm.sbatch("-N4", "--exclusive", "-t60")
    waiting = slurm.sbatch("-t9")
    with DaemonProcess(tmp_path, CONFIG):
        slurm.wait_for("RUNNING", hog)
        eventually(lambda: "AdminComment" in slurm.show(waiting))
        eventually(is_calm, "ten calm seconds", timeout=120)


@pytest.mark.parametrize("ask", ["-n5 --ntasks-per-node=2", "-n3 -N2 --ntasks-per-node=2"])
async def test_no_update_makes_slurm_count_the_tasks_afresh(slurm, ask):
    job = slurm.sbatch(*ask.split())
    tasks = slurm.show(job)["NumTasks"]
    shares = dict(zip(["n1", "n2", "n3"], [1, 2, 2][: -(-int(tasks) // 2)], strict=False))
    async with watching() as watcher:
        await watcher.job(job, IDLE)
        await watcher.do(Annotate(job, "it waits"))
        await watcher.until(lambda: "AdminComment" in slurm.show(job))
        assert slurm.show(job)["NumTasks"] == tasks
        assert await watcher.do(start(job, **shares)) == DONE
        await confirmed(watcher)
        assert slurm.show(job)["Licenses"] == "gate"
        assert await watcher.do(Requeue(job)) == DONE
        await watcher.job(job, IDLE)
        shown = slurm.show(job)
        # 22.05 itself rounds the tasks up when it allocates.
        assert shown["NumTasks"] == tasks or release() < (23,)
        assert shown["ReqNodeList"] == "(null)" and int(shown["Priority"]) < 1000


async def test_a_lua_that_makes_no_release_leaves_the_old_priority_and_the_nice_value(new_slurm):
    slurm = new_slurm(
        files={"job_submit.lua": lua_script(Gate("gate")).replace("if lowers", "if false")}
    )
    async with watching() as watcher:
        job = await run(slurm, watcher, "--nice=7", n1=1)
        assert await watcher.do(Requeue(job)) == DONE
        await watcher.job(job, IDLE)
    async with watching() as watcher:
        assert (await watcher.job(job, IDLE)).nice == 7
    assert slurm.show(job)["Priority"] == "1"
    client = Client(30)
    await hand_back(client, Gate("gate"), Listing(client))
    assert slurm.show(job)["Nice"] == "7" and not slurm.show(job).get("AdminComment")
