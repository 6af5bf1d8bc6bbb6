"""Starting and controlling jobs on Torque."""

import pytest
import trio

from tests.support.daemon import eventually
from tests.support.pbs import SERVER_DOWN, watching
from wikibridge.adapters.pbs import client
from wikibridge.adapters.pbs.client import outcome_of
from wikibridge.adapters.process import Finished
from wikibridge.model import Cancel, JobState, Requeue, Resume, Share, Start, Status, Suspend

DONE, REFUSED, UNKNOWN, UNSENT = Status.DONE, Status.REFUSED, Status.UNKNOWN, Status.UNSENT
UNTIL_RELEASED = "until [ -e released ]; do sleep 0.02; done"


async def called(stand_in, command):
    """Wait in real time, since the test's own clock stands still."""
    await trio.to_thread.run_sync(eventually, lambda: stand_in.calls(command))


def start(job, node="node01", tasks=1):
    return Start(job, (Share(node, tasks),))


@pytest.mark.parametrize(
    ("resources", "shares", "hosts"),
    [
        ("", [Share("node01", 1)], "node01:ppn=1"),
        ("ncpus=4", [Share("node01", 1)], "node01:ppn=4"),
        ("procs=6", [Share("node02", 4), Share("node01", 2)], "node02:ppn=4+node01:ppn=2"),
        ("nodes=1:ppn=2:gpus=2:exclusive_process", [Share("node04", 2)], "node04:ppn=2:gpus=2"),
        ("gres=gpus:1", [Share("node04", 1)], "node04:ppn=1:gpus=1"),
        (
            "nodes=2:ppn=4:fast+1:ppn=2",
            [Share("node01", 2, request=1), Share("node02", 4), Share("node01", 4)],
            "node02:ppn=4+node01:ppn=6",
        ),
    ],
)
async def test_a_start_names_each_node_once_with_all_that_it_gives(idle, resources, shares, hosts):
    job = idle.submit(resources)
    async with watching(idle) as watcher:
        assert await watcher.do(Start(job, tuple(shares))) == [DONE]
    assert idle.calls("qrun") == [["qrun", "-H", hosts, job]]


async def test_asynchronous_starts_do_not_wait_for_each_other(idle):
    slow, quick = idle.submit(), idle.submit()
    idle.first(f'if [ "$3" = {slow} ]; then {UNTIL_RELEASED}; else touch released; fi', "qrun")
    async with watching(idle, attributes="ASYNCJOBSTART=TRUE TIMEOUT=60") as watcher:
        assert await watcher.do(start(slow), start(quick)) == [DONE, DONE]


async def test_a_start_that_cannot_be_sent_holds_up_no_other(idle, monkeypatch):
    monkeypatch.setattr(client, "LONGEST_ARGUMENT", 20)
    wide, other = idle.submit("procs=2"), idle.submit()
    async with watching(idle) as watcher:
        shares = (Share("node01", 1), Share("node02", 1))
        refused, done = await watcher.adapter.execute([Start(wide, shares), start(other)])
    assert (refused.status, done.status) == (REFUSED, DONE)
    assert "its list of nodes has 25 bytes" in refused.message


async def test_what_must_not_start_never_reaches_qrun(torque):
    jobs = ["25", "26", "27", "28", "29", "32", "33[]", "33[4]", "7", "5", "0"]
    commands = [start(f"{job}.localhost", "node02") for job in jobs]
    commands += [Start("14.localhost", ()), start("14.localhost", "node02+node02")]
    commands += [
        start("14.localhost", tasks=0),
        Cancel("all"),
        Cancel("-p"),
        Cancel("33[].localhost"),
    ]
    async with watching(torque) as watcher:
        assert set(await watcher.do(*commands)) == {REFUSED}
    assert torque.calls("qrun", "qdel") == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"job_state": "H", "Hold_Types": "u"}, "held by its owner"), ({"queue": "short"}, "altered")],
)
async def test_a_job_that_changed_since_the_poll_is_not_started(idle, change, cause):
    changed, other = idle.submit(), idle.submit()
    async with watching(idle) as watcher:
        idle.alter(changed, **change)
        refused, done = await watcher.adapter.execute([start(changed), start(other)])
    assert (refused.status, refused.passing, done.status) == (REFUSED, True, DONE)
    assert cause in refused.message
    assert [call[-1] for call in idle.calls("qrun")] == [other]


async def test_jobs_are_looked_at_again_a_few_at_a_time(idle, mock_clock):
    jobs = [idle.submit() for _ in range(12)]
    idle.first("exit 0", "qrun")
    async with watching(idle) as watcher:
        assert set(await watcher.do(*map(start, jobs))) == {DONE}
    assert [call[3:] for call in idle.calls("qstat")[-2:]] == [jobs[:8], jobs[8:]]
    assert [call[-1] for call in idle.calls("qrun")] == jobs


async def test_a_job_whose_files_are_staged_in_goes_back_to_them(idle):
    job = idle.submit("nodes=1:ppn=2", stagein="a@b:c", exec_host="node02/0-1")
    refusal = "qrun: Cannot execute MSG=allocated nodes must match input file stagein location"
    idle.first(f'[ "$2" = node02 ] || {{ echo "{refusal}" >&2; exit 2; }}', "qrun")
    async with watching(idle) as watcher:
        assert watcher.view.jobs[job].requests[0].hosts == (("node02", 2),)
        assert await watcher.do(start(job, "node02", 2)) == [DONE]


@pytest.mark.parametrize(
    ("complaint", "status", "passing"),
    [
        ("Resource temporarily unavailable MSG=job allocation request exceeds", REFUSED, True),
        ("Execution server rejected request MSG=connection to mom timed out", REFUSED, True),
        ("cannot send join job to all sisters MSG=Mom rejected the job.", REFUSED, True),
        ("Invalid request MSG=Cannot run job. Array slot limit is 2", REFUSED, True),
        ("Unknown node in hostlist 'node03:ppn=9...' for job 21.localhost", REFUSED, False),
        ("Request invalid for state of job MSG=job already running", REFUSED, False),
        ("Unknown Job Id Error MSG=cannot locate job 9999.localhost", REFUSED, False),
        ("Invalid request MSG=attempt to start job in non-started queue", REFUSED, False),
        ("Unauthorized Request  21.localhost", REFUSED, False),
        ("could not connect to server  (111) Connection refused", UNSENT, False),
        ("the licence server timed out 21.localhost", REFUSED, False),
        ("cannot connect to server flexlm 21.localhost", REFUSED, False),
        ("End of File 21.localhost", UNKNOWN, False),
        ("Time out 21.localhost", UNKNOWN, False),
    ],
)
def test_only_its_words_tell_one_failure_of_qrun_from_another(complaint, status, passing):
    outcome = outcome_of(Finished("qrun", 2, b"", f"qrun: {complaint}".encode()))
    assert (outcome.status, outcome.passing) == (status, passing)


@pytest.mark.parametrize(
    ("hanging", "expected"), [(1, [UNKNOWN, DONE, DONE, DONE]), (4, [*[UNKNOWN] * 3, UNSENT])]
)
async def test_a_qrun_that_hangs_is_unknown_and_only_several_end_the_batch(
    idle, mock_clock, hanging, expected
):
    jobs = [idle.submit() for _ in range(4)]
    idle.first(f'case "$3" in {"|".join(jobs[:hanging])}) exec sleep 600 ;; esac', "qrun")

    async def time_out():
        for calls in range(expected.count(UNKNOWN)):
            await trio.to_thread.run_sync(eventually, lambda n=calls: idle.calls("qrun")[n:])
            mock_clock.jump(61)

    async with watching(idle) as watcher, trio.open_nursery() as nursery:
        nursery.start_soon(time_out)
        assert await watcher.do(*map(start, jobs)) == expected


async def test_nothing_is_sent_to_a_server_that_is_down(idle):
    job = idle.submit()
    async with watching(idle) as watcher:
        idle.first(SERVER_DOWN)
        assert await watcher.do(start(job)) == [UNSENT]
        assert await watcher.do(Cancel(job)) == [UNSENT]
    assert idle.calls("qrun") == []


async def test_a_slow_suspension_holds_up_no_start(torque):
    torque.first(UNTIL_RELEASED, "qsig")
    async with watching(torque) as watcher:
        suspend = Suspend("9.localhost")
        assert await watcher.do(suspend, suspend, start("14.localhost", "node02")) == [DONE] * 3
        await watcher.job("14.localhost", JobState.RUNNING)
        assert watcher.view.jobs["9.localhost"].state is JobState.RUNNING
        (torque.folder / "released").touch()
        await watcher.adapter.changed()
        await watcher.job("9.localhost", JobState.SUSPENDED)
    assert len(torque.calls("qsig")) == 1


async def test_a_suspension_that_is_refused_at_once_says_so(torque, mock_clock):
    async with watching(torque) as watcher:
        assert await watcher.do(Suspend("14.localhost")) == [REFUSED]


async def test_a_job_resumes_only_onto_free_processors(torque):
    async with watching(torque) as watcher:
        (outcome,) = await watcher.adapter.execute([Resume("5.localhost")])
        assert outcome.message == "node node03 has 2 free processors, and the job needs 4"
        assert torque.calls("qsig") == []
        torque.finish("7.localhost")
        assert await watcher.do(Resume("5.localhost")) == [DONE]


async def test_a_job_resumes_only_onto_free_gpus(torque):
    torque.submit("nodes=1:gpus=2", Job_Id="99.s", job_state="S", exec_host="node04/3")
    async with watching(torque) as watcher:
        (outcome,) = await watcher.adapter.execute([Resume("99.s")])
    assert outcome.message == "node node04 has 1 gpus, and the job needs 2"


async def test_only_a_running_rerunnable_job_is_requeued(torque):
    async with watching(torque) as watcher:
        commands = [Requeue(f"{job}.localhost") for job in (9, 5, 14, 10)]
        assert await watcher.do(*commands) == [REFUSED, REFUSED, REFUSED, DONE]


async def test_polls_follow_a_cancel_until_it_shows(torque, mock_clock):
    async def rings_within(seconds):
        mock_clock.autojump_threshold = 0
        with trio.move_on_after(seconds) as waited:
            await watcher.adapter.changed()
        mock_clock.autojump_threshold = float("inf")
        return not waited.cancelled_caught

    torque.first("exit 0", "qdel")
    async with watching(torque) as watcher:
        assert await watcher.do(Cancel("9.localhost")) == [DONE]
        await watcher.poll()
        assert await rings_within(1)
        torque.finish("9.localhost", 271)
        await watcher.poll()
        assert not await rings_within(100)


async def test_a_hold_placed_during_a_slow_start_is_seen(idle, mock_clock):
    slow, held = idle.submit(), idle.submit()
    idle.first(UNTIL_RELEASED, "qrun")

    async def hold():
        await called(idle, "qrun")
        idle.alter(held, job_state="H", Hold_Types="u")
        mock_clock.jump(2)
        (idle.folder / "released").touch()

    async with watching(idle) as watcher, trio.open_nursery() as nursery:
        nursery.start_soon(hold)
        assert await watcher.do(start(slow), start(held)) == [DONE, REFUSED]


async def test_a_start_waits_a_moment_for_the_server_to_reach_its_time(idle):
    job = idle.submit(job_state="W")
    async with watching(idle) as watcher:
        reach_it = "sed -i 's/<job_state>W/<job_state>Q/' jobs"
        idle.first(f"[ -e looked ] && {reach_it}; touch looked", "qstat")
        assert await watcher.do(start(job)) == [DONE]


async def test_jobs_that_cannot_be_read_or_are_on_their_way_count_against_limits(idle):
    idle.change("server", "query_other_jobs", "max_running = 3\n    query_other_jobs")
    odd = idle.submit("nodes=1:mics=1,walltime=60", job_state="R", exec_host="node01/0")
    idle.submit(job_state="R", substate="40", exec_host="node01/1")
    async with watching(idle) as watcher:
        (quota,), job = watcher.view.quotas, watcher.view.jobs[odd]
    assert (quota.size, job.quotas, job.wclimit) == (2, ((quota.name, 1),), 60)
