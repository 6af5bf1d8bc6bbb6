"""The classic adapter against replies recorded from Slurm 16.05."""

import re
from contextlib import asynccontextmanager

import pytest
import trio
from msgspec.structs import replace

from tests.support.contract import background, wiki_adapter
from tests.support.transcripts import exchange, transcript
from tests.support.wiki_peers import ClassicPeer, classic, signed, start
from wikibridge.adapters.base import UnfitManagerError
from wikibridge.config import parse_settings
from wikibridge.model import Cancel, JobState, Requeue, Resume, Share, Start, Status, Suspend
from wikibridge.protocol.envelope import unseal
from wikibridge.protocol.frames import HEADER_SIZE, encode_frame

ON_WIKI, ON_WIKI2 = "wiki-consres", "wiki2-hf0-consres"
BOTH = pytest.mark.parametrize("recording", [ON_WIKI, ON_WIKI2])
SUSPENDING = "PREEMPTPOLICY SUSPEND\nQOSCFG[urgent] QFLAGS=PREEMPTOR"
IDS = "GETJOBS ARG=4294967295"


def payload(frame):
    return unseal(frame[HEADER_SIZE:]).payload.decode()


class Slurm(ClassicPeer):
    def __init__(self, recording, jobs="getjobs-pending", nodes="getnodes-full", cluster=None):
        super().__init__()
        self.recording = recording
        self.script["GETNODES"] = self.reply(nodes, cluster)
        self.script[IDS] = "SC=0 ARG=0#"
        self.lists(jobs)

    def reply(self, name, recording=None):
        """The recorded reply, signed afresh."""
        recorded = payload(exchange(recording or self.recording, name).reply)
        return encode_frame(signed(recorded)[HEADER_SIZE:] + b"\0")

    def lists(self, name):
        self.script["GETJOBS ARG=0:ALL"] = self.reply(name)

    def answers(self, job, name):
        self.script[f"STARTJOB ARG={job} "] = self.reply(name)

    @property
    def commands(self):
        return [request for request in self.requests if not request.startswith("GET")]


@pytest.fixture
def polled(tmp_path):
    @asynccontextmanager
    async def connect(slurm, **options):
        async with classic(slurm, state=tmp_path, **options) as adapter:
            yield adapter, await jobs_of(adapter)

    return connect


async def jobs_of(adapter):
    return {job.id: job for job in (await adapter.poll()).jobs}


async def statuses(adapter, *commands):
    return [outcome.status for outcome in await adapter.execute(commands)]


@pytest.mark.parametrize(
    ("recording", "dialect"),
    [
        (ON_WIKI, "wiki"),
        ("wiki-linear", "wiki"),
        (ON_WIKI2, "wiki2"),
        ("wiki2-hf2-linear", "wiki2"),
    ],
)
async def test_the_plugin_is_recognised_and_polled_only_in_full(polled, recording, dialect):
    slurm = Slurm(recording)
    async with polled(slurm) as (adapter, jobs):
        assert adapter.details()["dialect"] == dialect
        assert jobs["3"].user == "alice" and adapter.details()["records_set_aside"] == 0
        assert await jobs_of(adapter) == {}
    assert slurm.requests == ["GETNODES ARG=0:ALL", "GETJOBS ARG=0:ALL"] * 2


async def test_dialect_overrules_recognition(polled):
    async with polled(Slurm(ON_WIKI2), dialect="WIKI") as (adapter, _):
        assert adapter.details()["dialect"] == "wiki"


async def test_nodes_that_are_grouped_anew_are_not_gone(polled):
    slurm = Slurm("wiki2-hf2-linear")
    async with polled(slurm) as (adapter, _):
        slurm.script["GETNODES"] = slurm.reply("getnodes-running")
        report = await adapter.poll()
    assert ([node.name for node in report.nodes], report.gone_nodes) == (
        [f"n0{number}" for number in range(1, 10)],
        (),
    )


@BOTH
@pytest.mark.parametrize("listing", ["getjobs-empty", "getjobs-pending"])
async def test_a_suspend_policy_is_refused_at_the_first_poll(polled, recording, listing):
    with pytest.raises(UnfitManagerError, match="crash slurmctld"):
        async with polled(Slurm(recording, listing), settings=parse_settings(SUSPENDING)):
            pass


async def test_a_suspend_policy_is_refused_unasked_if_the_dialect_is_given():
    adapter = wiki_adapter(port=1, dialect="WIKI2", settings=parse_settings(SUSPENDING))
    with pytest.raises(UnfitManagerError, match="crash slurmctld"):
        await adapter.run()


@BOTH
async def test_suspend_and_resume_are_never_sent(polled, recording):
    slurm = Slurm(recording, "getjobs-running")
    async with polled(slurm) as (adapter, _):
        assert await statuses(adapter, Suspend("2"), Resume("2")) == [Status.REFUSED] * 2
    assert slurm.commands == []


@pytest.mark.parametrize(
    ("recording", "cluster"), [("wiki-user-text", ON_WIKI), ("wiki2-user-text", ON_WIKI2)]
)
async def test_false_records_are_found_by_asking_again(polled, recording, cluster):
    slurm = Slurm(recording, "all", cluster=cluster)
    slurm.script[IDS] = slurm.reply("all-ids-only")
    for each in transcript(recording):
        if alone := re.fullmatch(r"CMD=(GETJOBS ARG=0:\d+)", payload(each.request)):
            slurm.script[alone[1]] = slurm.reply(each.name)
    async with polled(slurm) as (adapter, jobs):
        assert list(jobs) == [str(number) for number in range(2, 17)]
        assert {(job.user, job.procs, job.wclimit) for job in jobs.values()} == {("alice", 1, 600)}
        # A job that is purged before it is asked for comes back as `(null)`.
        slurm.script["GETJOBS ARG=0:15"] = slurm.reply("getjobs-unknown-id", cluster)
        report = await adapter.poll()
        assert (report.jobs, report.gone_jobs) == ((), ("15",))


async def test_an_exclusion_outlives_a_refused_start_and_a_restart(polled):
    slurm = Slurm("wiki2-placement", "exclude-before", "getnodes")
    slurm.answers(3, "start-refused")
    async with polled(slurm) as (adapter, jobs):
        [outcome] = await adapter.execute([Start("3", (Share("n1", 4),))])
        assert (outcome.status, outcome.passing) == (Status.REFUSED, True)
        slurm.lists("exclude-after-refused-start")
        assert await jobs_of(adapter) == {}
    async with polled(slurm) as (_, later):
        assert later == jobs and later["3"].requests[0].excluded_hosts == {"login"}


async def test_an_array_that_starts_in_part_is_not_refused(polled):
    slurm = Slurm("wiki2-arrays", "array-pending", cluster=ON_WIKI2)
    slurm.answers(2, "start-array-larger-than-node")
    slurm.script[IDS] = slurm.reply("array-ten-seconds-later")
    async with polled(slurm) as (adapter, _):
        assert await statuses(adapter, start(2, "n01"), start(9, "n01")) == [Status.UNSENT] * 2
        assert len(slurm.commands) == 1
        await adapter.changed()
        slurm.lists("array-after-start")
        assert len(await jobs_of(adapter)) == 5

        slurm.answers(2, "start-array-rest")
        batch = start(2, "n07"), start(8, "n08"), start(9, "n07"), start(10, "n09")
        assert await statuses(adapter, *batch) == [Status.DONE] * 2 + [Status.UNSENT] * 2
        await adapter.poll()
        assert await statuses(adapter, start(9, "n07")) == [Status.DONE]


@pytest.mark.parametrize("recording", ["wiki-memory-holds", "wiki2-memory-holds"])
async def test_a_job_is_not_blamed_for_a_neighbour_that_took_all_memory(polled, recording):
    slurm = Slurm(recording, "getjobs-task-shapes", "getnodes")
    slurm.answers(9, "start-beside-no-mem")
    async with polled(slurm) as (adapter, _):
        assert await statuses(adapter, start(8, "t1"), start(9, "t1")) == ["done", "unsent"]
        slurm.lists("getjobs-running")
        greedy = (await jobs_of(adapter))["2"]
        assert (greedy.procs, greedy.requests[0].node_memory) == (2, 8000)


async def test_the_placement_that_slurm_made_is_the_one_reported(polled):
    slurm = Slurm("wiki2-placement", "layout-name-is-suffix", "getnodes")
    async with polled(slurm) as (_, jobs):
        assert jobs["2"].placement == (Share("gn1", 2), Share("n1", 2))


async def test_whole_node_allocation_is_learnt_from_the_states(polled):
    slurm = Slurm("wiki-linear")
    async with polled(slurm) as (adapter, jobs):
        assert jobs["2"].node_access == ""
        slurm.script["GETNODES"] = slurm.reply("getnodes-running")
        slurm.lists("getjobs-running")
        await adapter.poll()
        slurm.lists("getjobs-pending")
        assert {job.node_access for job in (await jobs_of(adapter)).values()} == {"SINGLEJOB"}
        slurm.script["GETNODES"] = slurm.reply("getnodes-running", ON_WIKI)
        assert (await jobs_of(adapter))["2"].node_access == ""


@BOTH
@pytest.mark.parametrize(
    "refusal", ["start-or-feature-wrong", "start-gres-missing", "start-dependency-unmet"]
)
async def test_a_need_that_cannot_be_seen_is_worth_another_try(polled, recording, refusal):
    slurm = Slurm(recording)
    slurm.answers(10, refusal)
    async with polled(slurm) as (adapter, _):
        [outcome] = await adapter.execute([start(10, "n09")])
    assert (outcome.status, outcome.passing) == (Status.REFUSED, True)


async def test_a_job_of_two_partitions_keeps_the_first(polled):
    slurm = Slurm("wiki2-arrays", "two-partitions", cluster=ON_WIKI2)
    switched = slurm.script["GETJOBS ARG=0:ALL"]
    slurm.script["GETJOBS ARG=0:ALL"] = payload(switched).replace('"gpu"', '"batch"')
    slurm.answers(12, "start-two-partitions-second-only")
    async with polled(slurm) as (adapter, jobs):
        assert await statuses(adapter, start(12, "n11")) == [Status.REFUSED]
        slurm.script["GETJOBS ARG=0:ALL"] = switched
        assert b'RCLASS="gpu"' in switched
        assert (jobs["12"].job_class, await jobs_of(adapter)) == ("batch", {})


async def test_a_partition_binds_on_sched_wiki_only_if_nodecfg_names_it(polled):
    async with polled(Slurm(ON_WIKI)) as (_, jobs):
        assert jobs["2"].partitions == ()
    async with polled(Slurm(ON_WIKI), settings=parse_settings("NODECFG[n01] PARTITION=batch")) as (
        _,
        jobs,
    ):
        assert jobs["2"].partitions == ("batch",)


@BOTH
async def test_a_wallclock_cancel_that_would_not_end_the_job_is_sent_as_admin(polled, recording):
    slurm, overrun = Slurm(recording), Cancel("2", wallclock=True)
    async with polled(slurm) as (adapter, _):
        await adapter.execute([overrun])
        slurm.lists("getjobs-running")
        await adapter.poll()
        await adapter.execute([overrun, overrun])
    assert [sent.partition("TYPE=")[2] for sent in slurm.commands] == [
        "ADMIN",
        "WALLCLOCK",
        "ADMIN",
    ]


async def test_a_requeued_job_holds_its_nodes_until_it_waits_again(polled):
    slurm = Slurm(ON_WIKI2, "getjobs-running")
    async with polled(slurm) as (adapter, _):
        assert await statuses(adapter, Requeue("3")) == [Status.DONE]
        slurm.lists("getjobs-requeue-completing")
        leaving = (await jobs_of(adapter))["3"]
        assert (leaving.state, leaving.placement) == (JobState.RUNNING, ())
        slurm.lists("getjobs-requeued")
        back = (await jobs_of(adapter))["3"]
        assert replace(back, state=JobState.IDLE, attempts=1) == back


@pytest.mark.parametrize("cause", ["timeout", "stop"])
async def test_sched_wiki_can_always_write_its_reply(tmp_path, mock_clock, cause):
    asked, written = trio.Event(), trio.Event()

    class Slow(Slurm):
        async def attend(self, stream):
            while await stream.receive_some():
                asked.set()
            for _ in range(3):
                await stream.send_all(b"late")
                await trio.testing.wait_all_tasks_blocked(0.005)
            await stream.aclose()
            written.set()
            mock_clock.autojump_threshold = 0

    slurm = Slow(ON_WIKI)
    async with classic(slurm), background() as nursery:
        adapter = wiki_adapter(port=slurm.port, state=tmp_path, dialect="WIKI")
        await nursery.start(adapter.run)
        nursery.start_soon(adapter.execute, [Cancel("2")])
        await asked.wait()
        if cause == "timeout":
            mock_clock.jump(60)
            await written.wait()
    assert written.is_set()
