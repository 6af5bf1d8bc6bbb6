"""What the adapter sends to Slurm and when, in virtual time."""

import re
import shutil
import time
import zlib

import pytest
import trio

from tests.slurm.recorded import RecordedSlurm
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.process import NotRunError, TimedOutError
from wikibridge.adapters.slurm.client import TRIES, Client, Update
from wikibridge.adapters.slurm.jobs import Translator
from wikibridge.model import Annotate, Cancel, JobState, NodeState, Share, Start, Status


def start(job, *nodes, each=1):
    return Start(job, tuple(Share(node, each) for node in nodes or ["n2"]))


async def polled(*names):
    slurm = RecordedSlurm().only(*names)
    adapter = slurm.adapter()
    await adapter.poll()
    return slurm, adapter


def accept(slurm, name, **more):
    """Show the last update in the job's record, as Slurm would."""
    fields = dict(word.split("=", 1) for word in slurm.sent.pop().split()[2:])
    slurm.records[name] |= {
        "ReqNodes": fields["ReqNodeList"],
        "admin_comment": fields["AdminComment"],
        "PriorityLong": fields["Priority"],
        "Licenses": fields["Licenses"],
        "Partition": fields.get("Partition", "main"),
        "Reason": "None",
    } | more


@pytest.mark.parametrize("program", ["squeue", "scontrol"])
@pytest.mark.parametrize(
    "answer",
    [
        (0, b"", b""),
        (0, b"JOBID", b""),
        (1, b"", b"Unable to contact slurm controller"),
        TimedOutError("hung"),
    ],
)
async def test_a_command_that_fails_hangs_or_prints_nothing_is_a_failed_poll(program, answer):
    slurm, adapter = await polled("plain", "tasks")
    gone = slurm.records.pop("tasks")
    slurm.answers[program] = answer
    with pytest.raises(ManagerError):
        await adapter.poll()
    slurm.answers.clear()
    report = await adapter.poll()
    assert (report.gone_jobs, report.gone_nodes) == ((gone["JobID"],), ())


async def test_a_listing_that_times_out_gets_longer_up_to_a_limit():
    slurm = RecordedSlurm()
    slurm.answers["squeue"] = TimedOutError("slow")
    for _ in range(5):
        with pytest.raises(ManagerError):
            await slurm.rows(["JobID"])
    assert [timeout for _, timeout in slurm.calls] == [9, 18, 36, 72, 72]


@pytest.mark.parametrize(
    ("text", "old", "new", "named"),
    [
        ("config", "= lua", "= (null)", "JobSubmitPlugins=lua"),
        ("config", "bf_interval=-1", "bf_licenses", "bf_licenses"),
        ("config", "= 22.05.8", "= 21.08.5", "too old"),
        ("licenses", "LicenseName=gate", "LicenseName=door", "Licenses=gate:1"),
        ("reservation", "Licenses=gate:1", "Licenses=(null)", "scontrol create reservation"),
        ("licenses", "gate Total=1", "gate Total=3", "Licenses=gate:2 Flags"),
    ],
)
async def test_the_start_up_check_names_what_is_missing(text, old, new, named):
    slurm = RecordedSlurm()
    slurm.edit(text, old, new)
    with pytest.raises(UnfitManagerError, match=named):
        await slurm.adapter().run()


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("function slurm_job_submit(j, p, u) return slurm.SUCCESS end", "does not add"),
        (
            'function slurm_job_submit(j) j.licenses = "gate" end\n'
            "function slurm_job_modify(j, r, p, u)\n  return slurm.SUCCESS\nend",
            "lets owners take",
        ),
    ],
)
async def test_a_lua_script_that_keeps_no_gate_is_named(tmp_path, script, named):
    slurm = RecordedSlurm()
    slurm.edit("config", "/srv/slurm/slurm.conf", f"{tmp_path}/slurm.conf")
    (tmp_path / "job_submit.lua").write_text(script)
    with pytest.raises(UnfitManagerError, match=named):
        await slurm.adapter().run()


async def test_it_needs_root_and_the_commands():
    slurm = RecordedSlurm()
    with pytest.raises(UnfitManagerError, match="root"):
        await slurm.adapter(uid=1000).run()
    slurm.answers["scontrol"] = NotRunError("cannot run scontrol")
    with pytest.raises(UnfitManagerError, match="PATH"):
        await slurm.adapter().run()


async def test_watching_needs_no_gate_and_changes_nothing():
    slurm = RecordedSlurm()
    slurm.edit("config", "= lua", "= (null)")
    slurm.records["plain"]["Licenses"] = ""
    report = await slurm.adapter(uid=1000, mode="WATCH").poll()
    assert [job.blocked for job in report.jobs if job.name == "plain"] == [""]
    assert slurm.sent == []


async def test_jobs_from_before_the_gate_are_put_behind_it(autojump_clock):
    slurm = RecordedSlurm().only("plain", "licence", "array", "wide", "failed")
    for name, own in {"plain": "gate:0", "licence": "lic:2", "array": "gateway"}.items():
        slurm.records[name]["Licenses"] = own
    adapter = slurm.adapter()
    report = await adapter.poll()
    assert all(job.blocked for job in report.jobs if job.state is JobState.IDLE)
    assert sorted(slurm.sent) == sorted(
        [
            f"update JobId={slurm.id('plain')} Licenses=gate:0,gate",
            f"update JobId={slurm.id('licence')} Licenses=lic:2,gate",
            f"update JobId={slurm.id('array')}_[1,3,5,7,9] Licenses=gateway,gate",
            f"update JobId={slurm.id('wide')} Licenses=gate",
        ]
    )
    await adapter.poll()
    assert len(slurm.sent) == 4, "an update that has no effect must not be sent at every poll"
    await trio.sleep(10)
    await adapter.poll()
    assert len(slurm.sent) == 8


async def test_starts_go_in_one_process_and_each_error_finds_its_job():
    slurm, adapter = await polled("plain", "once", "array", "mincpus")
    jobs = [slurm.id("plain"), slurm.id("once"), f"{slurm.id('array')}_1", slurm.id("mincpus")]
    errors = (
        f"Job is in held state, pending scheduler release for job {jobs[1]}\n"
        f"{jobs[2]}: Invalid job id specified\n"
        f"Socket timed out on send/recv operation for job {jobs[3]}\n"
    )
    slurm.answers["change"] = (1, b"", errors.encode())
    slurm.calls.clear()
    outcomes = await adapter.execute([*map(start, jobs, ["n2", "n2", "n2", "n3"])])
    assert [(each.status, each.passing) for each in outcomes] == [
        (Status.DONE, False),
        (Status.REFUSED, True),
        (Status.REFUSED, True),
        (Status.UNKNOWN, False),
    ]
    assert len(slurm.calls) == 2, "the second has a refused start undone"


async def test_after_a_timeout_the_rest_are_not_sent():
    slurm = RecordedSlurm()
    slurm.answers["change"] = TimedOutError("hung")
    outcomes = await slurm.update([Update(str(n), ("Priority=1",)) for n in range(500)])
    assert [each.status for each in outcomes] == [Status.UNKNOWN] * 200 + [Status.UNSENT] * 300


@pytest.mark.parametrize("text", ["a b", "x\nshutdown", 'q"', "é", "n" * 5000])
async def test_text_that_scontrol_would_misread_on_a_line_goes_as_an_argument(text):
    slurm = RecordedSlurm()
    await slurm.update([Update("1", (f"AdminComment={text}",))])
    assert slurm.calls[0][0] == ["scontrol", "update", "JobId=1", f"AdminComment={text}"]


@pytest.mark.parametrize(
    ("name", "nodes", "words"),
    [
        ("held", ["n2"], "held"),
        ("plain", ["n4"], "drained"),
        ("tasks", ["n2"] * 6, "too few free CPUs"),
        ("plain", ["n2", "n3"], "has 1 tasks, not 2"),
        ("nodes", ["n2", "n2"], "does not allow 1 nodes"),
        ("hosts", ["n2", "n3"], "--nodelist"),
    ],
)
async def test_a_start_that_cannot_work_is_not_sent(name, nodes, words):
    slurm, adapter = await polled(name)
    [outcome] = await adapter.execute([start(slurm.id(name), *nodes)])
    assert outcome.status is Status.REFUSED and words in outcome.message
    assert slurm.sent == []


async def test_other_refusals():
    slurm, adapter = await polled("plain")
    job = slurm.id("plain")
    outcomes = await adapter.execute([start(job), start(job), Cancel("77"), Annotate("7", "x")])
    assert [each.status for each in outcomes] == [Status.DONE, *[Status.REFUSED] * 3]
    assert len(slurm.sent) == 1


async def test_a_start_needs_cpus_that_are_free_or_about_to_be():
    slurm, adapter = await polled("plain", "wide", "failed")
    begin = start(slurm.id("plain"), "n1")
    outcomes = await adapter.execute([begin, Cancel(slurm.id("wide")), begin])
    assert [each.status for each in outcomes] == [Status.REFUSED, Status.DONE, Status.DONE]
    [outcome] = await adapter.execute([Cancel(slurm.id("failed"))])
    assert outcome.message == "the job has ended"


@pytest.mark.parametrize("allocated", [0, 1])
async def test_a_node_shows_a_start_once_whether_or_not_slurm_has_made_it(allocated):
    slurm, adapter = await polled("plain")
    await adapter.execute([start(slurm.id("plain"))])
    accept(slurm, "plain")
    slurm.set_node("n2", CPUAlloc=allocated)
    [node] = (await adapter.poll()).nodes
    assert (node.name, node.state, node.free_procs) == ("n2", NodeState.RUNNING, 3)
    slurm.records["plain"]["Licenses"] = "gate"
    slurm.set_node("n2", CPUAlloc=0)
    assert [node.state for node in (await adapter.poll()).nodes] == [NodeState.IDLE]


async def test_a_start_names_one_partition_and_never_the_number_of_nodes():
    slurm, adapter = await polled("partitions", "tasks", "contiguous")
    await adapter.execute(
        [start(slurm.id(name), "n2", "n3", each=n) for name, n in (("contiguous", 1), ("tasks", 3))]
        + [start(slurm.id("partitions"))]
    )
    assert "NumNodes" not in "".join(slurm.sent)
    narrow, wide, loose = (dict(w.split("=", 1) for w in line.split()[1:]) for line in slurm.sent)
    assert (wide["ReqNodeList"], wide["ExcNodeList"], wide["Licenses"]) == ("n[2-3]", "n[1,4]", "")
    assert narrow["Partition"] == "main" and "ExcNodeList" not in narrow
    assert "ReqNodeList" not in loose
    assert int(narrow["Priority"]) > int(wide["Priority"]) > int(loose["Priority"])


async def test_a_change_of_partition_that_fails_for_no_reason_is_sent_again():
    slurm = RecordedSlurm()
    slurm.answers["change"] = (1, b"", b"Resource temporarily unavailable for job 1")
    [outcome] = await slurm.update([Update("1", ("Partition=main",))])
    assert outcome.passing and len(slurm.sent) == TRIES


async def test_a_job_with_no_choice_of_nodes_is_sent_before_one_that_could_take_its_place():
    slurm, adapter = await polled("nodes", "plain")
    wide, small = slurm.id("nodes"), slurm.id("plain")
    await adapter.execute([start(wide, "n2", "n3"), start(small, "n2")])
    assert [line.split()[1] for line in slurm.sent] == [f"JobId={small}", f"JobId={wide}"]


async def test_a_start_that_the_first_release_left_unfinished_is_undone():
    slurm = RecordedSlurm().only("range")
    slurm.records["range"] |= {
        "ReqNodes": "n[2-3]",
        "PriorityLong": "4294930000",
        "admin_comment": "site wikibridge(partition=main;nodes=;count=1-3;prefer=;priority=1;"
        f"restarts=0;given=main;{zlib.crc32(b'n[2-3]'):x};2)",
    }
    slurm.set_details("range", NumNodes="2-2", TRES="cpu=12,node=2")
    [job] = (await slurm.adapter().poll()).jobs
    assert (job.requests[0].nodes, job.requests[0].more_nodes, job.requests[0].hosts) == (1, 3, ())
    assert slurm.sent[-1].endswith("ReqNodeList= AdminComment=site  NumNodes=1-3")


@pytest.mark.parametrize(("reason", "patience"), [("Resources", 3), ("None", 75)])
async def test_a_start_is_undone_in_two_steps(autojump_clock, reason, patience):
    slurm, adapter = await polled("partitions")
    job = slurm.id("partitions")
    await adapter.execute([start(job)])
    accept(slurm, "partitions", Reason=reason)
    await trio.sleep(patience - 0.1)
    assert [each.state for each in (await adapter.poll()).jobs] == [JobState.RUNNING]
    assert slurm.sent == []
    await trio.sleep(0.2)
    assert not (await adapter.poll()).jobs, "its nodes stay booked until it is seen gated"
    assert slurm.sent == [f"update JobId={job} Licenses=gate"]

    slurm.records["partitions"]["Licenses"] = "gate"
    [waiting] = (await adapter.poll()).jobs
    assert (waiting.state, waiting.attempts) == (JobState.IDLE, 1)
    assert "did not start it on n2" in waiting.blocked
    assert slurm.sent[1:] == [
        f"update JobId={job} Priority=1 Nice=0",
        f"update JobId={job} Partition=other,main ReqNodeList= AdminComment=",
    ]
    await trio.sleep(2)
    assert [each.blocked for each in (await adapter.poll()).jobs] == [""]


async def test_a_job_that_starts_while_being_undone_is_not_shrunk(autojump_clock):
    slurm, adapter = await polled("plain")
    await adapter.execute([start(slurm.id("plain"))])
    accept(slurm, "plain", Reason="Resources")
    await trio.sleep(5)
    await adapter.poll()
    slurm.records["plain"] |= {"Licenses": "gate", "State": "RUNNING", "NodeList": "n2"}
    [job] = (await adapter.poll()).jobs
    assert (job.state, job.attempts, job.blocked) == (JobState.RUNNING, 0, "")
    assert slurm.sent == [
        f"update JobId={job.id} {each}" for each in ("Licenses=gate", "Priority=1 Nice=0")
    ]


async def test_what_the_owner_changed_after_a_start_is_kept():
    slurm, adapter = await polled("partitions")
    await adapter.execute([start(slurm.id("partitions"))])
    accept(slurm, "partitions", Licenses="gate", ReqNodes="n3")
    [job] = (await slurm.adapter().poll()).jobs
    assert job.requests[0].hosts == (("n3", 1),)
    assert slurm.sent[-1].endswith(f"{job.id} Partition=other,main AdminComment=")


@pytest.mark.parametrize(("wait", "lifted"), [(121, True), (86400, False)])
async def test_only_slurms_own_wait_after_a_requeue_is_lifted(wait, lifted):
    slurm, adapter = await polled("plain")
    await adapter.execute([start(slurm.id("plain"))])
    accept(
        slurm, "plain", Licenses="gate", RestartCnt="1", SubmitTime="9", EligibleTime=str(9 + wait)
    )
    await adapter.poll()
    assert ("StartTime=" in slurm.sent[-1]) == lifted


async def test_a_start_that_never_arrived_comes_back_as_an_attempt():
    slurm, adapter = await polled("plain")
    slurm.answers["change"] = TimedOutError("hung")
    [outcome] = await adapter.execute([start(slurm.id("plain"))])
    assert outcome.status is Status.UNKNOWN
    [job] = (await adapter.poll(full=True)).jobs
    assert (job.state, job.attempts, job.blocked) == (JobState.IDLE, 1, "")


async def test_only_counters_of_changes_are_news(autojump_clock, nursery):
    slurm, adapter = await polled("plain", "dependent")
    slurm.calm = True
    await nursery.start(adapter.run)
    await adapter.poll()
    slurm.counters["REQUEST_JOB_INFO"] = 9
    await trio.sleep(10)
    slurm.calls.clear()
    with trio.move_on_after(60) as calm:
        await adapter.changed()
    assert calm.cancelled_caught
    assert {argv[0] for argv, _ in slurm.calls} == {"sdiag"} and len(slurm.calls) < 50
    for counter in ("Jobs submitted", "REQUEST_UPDATE_NODE", "Total cycles"):
        slurm.edit("sdiag", "Server thread", f"{counter}: 999\nServer thread")
        with trio.fail_after(1.5):
            await adapter.changed()
        await adapter.poll()


@pytest.mark.parametrize(
    ("release", "how"), [("22.05", "--noconvert"), ("26.05", "--only-job-state")]
)
async def test_a_new_job_in_a_long_queue_is_fetched_by_itself(autojump_clock, release, how):
    slurm = RecordedSlurm(release).only("plain")
    for number in range(100, 400):
        slurm.copy("plain", number)
    adapter, slurm.calm = slurm.adapter(), True
    await adapter.poll()
    slurm.calls.clear()
    assert not (await adapter.poll()).jobs
    assert [argv[0] for argv, _ in slurm.calls] == ["sdiag", "scontrol"]

    slurm.copy("plain", 400)
    del slurm.records["123"]
    slurm.edit("sdiag", "Jobs submitted: ", "Jobs submitted: 9")
    slurm.calls.clear()
    report = await adapter.poll()
    assert ([job.id for job in report.jobs], report.gone_jobs) == (["400"], ("123",))
    assert [argv[1] for argv, _ in slurm.calls if argv[0] == "squeue"] == [how, "--jobs=400"]


async def test_our_own_updates_are_not_news_and_reasons_stay_text(autojump_clock, nursery):
    slurm, adapter = await polled("plain", "array")
    slurm.calm = True
    await nursery.start(adapter.run)
    await adapter.poll()
    text = '"x" wikibridge(partition=a)\n'
    tasks = [Annotate(f"{slurm.id('array')}_{index}", f"task {index}") for index in (1, 3)]
    await adapter.execute([Annotate(slurm.id("plain"), text), *tasks])
    with trio.move_on_after(10) as calm:
        await adapter.changed()
    assert calm.cancelled_caught
    assert [line.partition(" ")[2] for line in slurm.sent] == [
        f'JobId={slurm.id("plain")} AdminComment=wikibridge:"`x` wikibridge (partition=a)\\n"',
        f'JobId={slurm.id("array")}_[1,3,5,7,9] AdminComment=wikibridge:"task 1"',
    ]


@pytest.mark.parametrize("step", [-400 * 86400, 400 * 86400])
async def test_a_step_of_this_machines_clock_changes_nothing(monkeypatch, step):
    slurm, adapter = await polled("plain")
    stepped = time.time() + step
    monkeypatch.setattr(time, "time", lambda: stepped)
    assert not (await adapter.poll()).jobs and slurm.sent == []


@pytest.mark.parametrize(
    ("version", "named"),
    [("25.05.0", True), ("25.11.6", True), ("25.11.7", False), ("24.11.5", False)],
)
async def test_the_check_knows_the_releases_that_lose_licences(version, named):
    slurm = RecordedSlurm()
    slurm.edit("config", "= 22.05.8", f"= {version}")
    assert any("requeued job" in each for each in await slurm.adapter().check()) == named


async def test_the_check_refuses_what_would_start_no_job():
    slurm = RecordedSlurm()
    with pytest.raises(UnfitManagerError, match="PARTITIONS names nowhere"):
        await slurm.adapter(partitions=["nowhere"]).check()
    with pytest.raises(UnfitManagerError, match="never lifts"):
        await slurm.adapter(mode="PRIORITY").check()
    slurm.edit("config", "= 22.05.8", "= 23.11.11")
    with pytest.raises(UnfitManagerError, match="only by backfill"):
        await slurm.adapter().check()


@pytest.mark.parametrize(
    ("prolog", "ours", "excused"),
    [("wikibridge-prolog", 1, 1), ("wikibridge-prolog", 0, 0), ("the-sites-own", 1, 0)],
)
async def test_only_our_prologs_update_of_our_start_spares_a_full_reading(prolog, ours, excused):
    slurm = RecordedSlurm().only("plain")
    slurm.texts["config"] += f"PrologSlurmctld = /nowhere/{prolog}\n"
    adapter, slurm.calm = slurm.adapter(), True
    await adapter.poll()
    await adapter.execute([start(slurm.id("plain"))] * ours)
    slurm.edit("sdiag", "Server thread", "Jobs started: 5\nServer thread")
    for reads_all in [False] * excused + [True]:
        slurm.counters["REQUEST_UPDATE_JOB"] += 1
        slurm.calls.clear()
        await adapter.poll()
        assert any("--format=%A %x" in argv for argv, _ in slurm.calls) == reads_all


async def test_without_sdiag_only_the_periodic_polls_go_on(autojump_clock, nursery):
    slurm = RecordedSlurm().only("plain")
    slurm.answers["sdiag"] = (1, b"", b"Access/permission denied")
    adapter = slurm.adapter()
    await nursery.start(adapter.run)
    await adapter.poll()
    slurm.copy("plain", 400)
    with trio.move_on_after(60) as calm:
        await adapter.changed()
    assert calm.cancelled_caught
    assert [job.id for job in (await adapter.poll()).jobs] == ["400"]


async def test_a_start_that_slurm_ignores_is_news_by_itself(autojump_clock, nursery):
    slurm, adapter = await polled("plain")
    slurm.calm = True
    await nursery.start(adapter.run)
    await adapter.poll()
    await adapter.execute([start(slurm.id("plain"))])
    with trio.fail_after(5):
        await adapter.changed()


async def test_personal_defaults_do_not_reach_the_commands(monkeypatch):
    monkeypatch.setenv("SQUEUE_USERS", "alice")
    monkeypatch.setenv("SLURM_JOBID", "7")
    done = await Client(9).run(["env"], "", 9)
    assert b"SLURM_BITSTR_LEN=0" in done.stdout
    assert b"SQUEUE_USERS" not in done.stdout and b"SLURM_JOBID" not in done.stdout


async def test_slow_polls_of_a_restless_cluster_take_a_third_of_the_time(autojump_clock, nursery):
    class Restless(RecordedSlurm):
        async def rows(self, columns, jobs=()):
            await trio.sleep(2)
            return await super().rows(columns, jobs)

        def _print(self, argv, stdin, env):
            self.calm = True
            self.counters["REQUEST_KILL_JOB"] = int(trio.current_time() * 1000)
            return super()._print(argv, stdin, env)

    adapter, polls = Restless().only("plain").adapter(), 0
    await nursery.start(adapter.run)
    with trio.move_on_after(400):
        while True:
            await adapter.changed()
            await adapter.poll()
            polls += 1
    assert 62 <= polls <= 74


@pytest.mark.parametrize("reason", ["Priority", "Licenses"])
async def test_slurms_reason_excuses_a_job_from_a_limit_only_after_a_pass(autojump_clock, reason):
    slurm = RecordedSlurm().only("tasks")
    slurm.edit("partition", "MaxTime=UNLIMITED", "MaxTime=00:05:00")
    slurm.records["tasks"]["Reason"] = reason
    adapter, slurm.calm = slurm.adapter(), True

    async def after_a_pass():
        await trio.sleep(1)
        slurm.texts["sdiag"] = re.sub(r"Total cycles: *", "Total cycles: 9", slurm.texts["sdiag"])
        return (await adapter.poll()).jobs

    [job] = (await adapter.poll()).jobs
    assert (job.blocked, job.wclimit) == ("partition main allows a job only 00:05:00", 600)
    assert not await after_a_pass(), "that pass may have come before the job"
    [job] = await after_a_pass()
    assert (job.blocked, job.wclimit) == ("", 600)


async def test_a_floating_reservation_changes_no_job(monkeypatch):
    slurm, adapter = await polled("plain", "reserved")
    start = re.search(r"=course StartTime=(\d+)", slurm.texts["reservation"])[1]
    slurm.edit("reservation", f"=course StartTime={start}", f"=course StartTime={int(start) + 1}")
    monkeypatch.delattr(Translator, "entry")
    assert [span.start for span in (await adapter.poll()).reservations] == [int(start) + 1]


async def test_a_change_that_only_the_details_spell_out_is_read():
    slurm, adapter = await polled("plain")
    slurm.records["plain"]["OverSubscribe"] = "NO"
    slurm.set_details("plain", OverSubscribe="NO")
    assert [job.node_access for job in (await adapter.poll()).jobs] == ["SINGLEJOB"]


@pytest.mark.parametrize(
    ("name", "task", "edit"),
    [
        ("plain", "", {"Licenses": "lic,gate"}),
        ("plain", "", {"admin_comment": "the site's"}),
        ("array", "_1", {"Licenses": "lic,gate"}),
    ],
)
async def test_a_start_overwrites_no_edit_that_is_yet_to_be_polled(
    autojump_clock, nursery, name, task, edit
):
    slurm = RecordedSlurm().only(name)
    adapter, slurm.calm = slurm.adapter(), True
    await nursery.start(adapter.run)
    await adapter.poll()
    slurm.records[name] |= edit
    slurm.counters["REQUEST_UPDATE_JOB"] += 1
    await adapter.changed()
    begin = start(slurm.id(name) + task)
    [outcome] = await adapter.execute([begin])
    assert (outcome.message, slurm.sent) == ("it has just been changed", [])
    await adapter.poll()
    assert [each.status for each in await adapter.execute([begin])] == [Status.DONE]


async def test_a_start_ends_when_its_job_is_moved_to_a_partition_of_slurms():
    slurm = RecordedSlurm().only("plain")
    adapter = slurm.adapter(partitions=["main"])
    await adapter.poll()
    await adapter.execute([start(slurm.id("plain"))])
    accept(slurm, "plain", Partition="other", State="RUNNING", NodeList="n2")
    await adapter.poll()
    assert adapter.details()["unconfirmed starts"] == 0


@pytest.mark.parametrize("spelling", ["lic:+2", "lic: 2"])
async def test_a_count_of_licences_is_read_as_slurm_reads_it(spelling):
    slurm = RecordedSlurm().only("plain")
    slurm.records["plain"]["Licenses"] = f"{spelling},gate"
    [job] = (await slurm.adapter().poll()).jobs
    assert job.quotas == (("licence lic", 2),)


async def test_an_update_too_long_for_a_command_line_holds_up_no_other(tmp_path, monkeypatch):
    (tmp_path / "scontrol").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path))
    sparse = f"5_[{','.join(map(str, range(0, 90_000, 3)))}]"
    outcomes = await Client(9).update([Update(job, ("Licenses=",)) for job in (sparse, "6")])
    assert [each.status for each in outcomes] == [Status.REFUSED, Status.DONE]
