import os
import signal

import pytest
from msgspec.structs import replace

from tests.support.contract import AdapterContract, reach
from tests.support.queues import (
    UNTIL_TOLD,
    QueueCluster,
    eventually,
    launch,
    lines,
    pid_of,
    process_state,
    script,
    start,
)
from wikibridge.adapters.local import runner
from wikibridge.adapters.local.requests import Program, Submit
from wikibridge.errors import WikibridgeError
from wikibridge.model import Cancel, JobState, Requeue, Resume, Status, Suspend


class TestContract(AdapterContract):
    @pytest.fixture
    def cluster(self, machine, tmp_path):
        return QueueCluster(machine(), tmp_path)


async def run(watcher, submit):
    job = await launch(watcher, submit)
    await watcher.until(lambda: job in watcher.view.jobs)
    await watcher.ended(job)
    return watcher.view.jobs[job]


@pytest.fixture
async def watcher(machine):
    async with reach(machine(), "in-process") as watcher:
        yield watcher


async def test_output_and_exit_code(watcher, tmp_path):
    job = await run(watcher, script(tmp_path, "pwd; echo oops >&2; cat; exit 3"))
    assert (job.state, job.exit_code) == (JobState.COMPLETED, 3)
    assert lines(tmp_path / "wikibridge-1.out") == [str(tmp_path), "oops"]


async def test_only_a_default_output_file_is_removed_when_empty(watcher, tmp_path):
    submit = script(tmp_path, "true")
    await run(watcher, submit)
    await run(watcher, replace(submit, program=replace(submit.program, output=b"o%j", errors=b"e")))
    assert {path.name for path in tmp_path.iterdir()} == {"state", "o2", "e"}


async def test_arguments_are_never_read_by_a_shell(watcher, tmp_path):
    words = (b"$(touch x)", b"a  b", b"", b"*", b"\xff\n'")
    await run(watcher, Submit(Program((b"/usr/bin/printf", b"%s|", *words), bytes(tmp_path))))
    assert (tmp_path / "wikibridge-1.out").read_bytes() == b"|".join(words) + b"|"


@pytest.mark.parametrize("name", [b"PLAIN", b"BASH_FUNC_module%%"])
async def test_the_environment_is_the_submitters_alone(watcher, tmp_path, monkeypatch, name):
    monkeypatch.setenv("OF_THE_DAEMON", "1")
    await run(watcher, Submit(Program((b"/usr/bin/env",), bytes(tmp_path), ((name, b"() \xff"),))))
    seen = (tmp_path / "wikibridge-1.out").read_bytes().splitlines()
    assert {name + b"=() \xff", b"WIKIBRIDGE_JOB_ID=1", b"WIKIBRIDGE_INDEX=0"} <= set(seen)
    assert b"OF_THE_DAEMON=1" not in seen


async def test_a_missing_program_or_directory_fails_only_its_job(watcher, tmp_path):
    assert (await run(watcher, Submit(Program((b"nonesuch",), bytes(tmp_path))))).exit_code == 127
    assert "nonesuch" in (tmp_path / "wikibridge-1.out").read_text()
    job = await run(watcher, script(tmp_path / "gone", "true"))
    assert job.exit_code == 126 and "no directory" in dict(job.extra)["FAILURE"]
    assert (await run(watcher, script(tmp_path, "true"))).exit_code == 0


async def test_a_script_needs_no_first_line_and_inherits_nothing_of_ours(watcher, tmp_path):
    (tmp_path / "bare").write_text("exec ls /proc/self/fd")
    (tmp_path / "bare").chmod(0o755)
    await run(watcher, Submit(Program((b"./bare",), bytes(tmp_path), umask=0o027)))
    assert lines(tmp_path / "wikibridge-1.out") == ["0", "1", "2", "3"]
    assert (tmp_path / "wikibridge-1.out").stat().st_mode & 0o777 == 0o640
    await run(watcher, Submit(Program((b"cat", b"/proc/self/status"), bytes(tmp_path))))
    status = dict(line.split(":", 1) for line in lines(tmp_path / "wikibridge-2.out"))
    assert not int(status["SigBlk"], 16)
    assert not int(status["SigIgn"], 16) & 1 << signal.SIGPIPE - 1


@pytest.mark.parametrize("victim", ["$$", "0"])
async def test_death_by_a_signal(watcher, tmp_path, victim):
    assert (await run(watcher, script(tmp_path, f"kill -9 {victim}"))).exit_code == 137


async def test_background_processes_end_with_their_job(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE", 0.2)
    await run(watcher, script(tmp_path, "trap '' TERM; sleep 100 & echo $! >pid.1"))
    pid = await pid_of(tmp_path, 1)
    await eventually(lambda: not process_state(pid))


async def test_cancel_lets_the_job_tidy_up(watcher, tmp_path):
    tidy = "trap 'sleep 0.1; touch tidied; exit 0' TERM; "
    job = await launch(watcher, script(tmp_path, tidy + UNTIL_TOLD))
    assert os.getpgid(await pid_of(tmp_path, job)) != os.getpgrp()
    assert await watcher.do(Cancel(job)) == [Status.DONE]
    await watcher.job(job, JobState.REMOVED)
    assert (tmp_path / "tidied").exists()


async def test_cancel_kills_a_job_that_ignores_sigterm(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE", 0.2)
    job = await launch(watcher, script(tmp_path, "trap '' TERM; " + UNTIL_TOLD))
    pid = await pid_of(tmp_path, job)
    await watcher.do(Cancel(job, wallclock=True))
    ended = await watcher.job(job, JobState.REMOVED)
    assert ended.exit_code == 128 + signal.SIGKILL
    assert "time limit" in dict(ended.extra)["FAILURE"]
    await eventually(lambda: not process_state(pid))


async def test_a_cancel_right_behind_the_start(watcher, tmp_path):
    [job] = watcher.adapter.submit(script(tmp_path, UNTIL_TOLD)).ids
    assert await watcher.do(start(watcher, job), Cancel(job)) == [Status.DONE] * 2
    await watcher.job(job, JobState.REMOVED)


async def test_a_suspended_job_lends_its_processors(watcher, tmp_path):
    low = await launch(watcher, script(tmp_path, f"exec sh -c '{UNTIL_TOLD}'", procs=4))
    pid = await pid_of(tmp_path, low)
    [high] = watcher.adapter.submit(script(tmp_path, UNTIL_TOLD)).ids
    assert await watcher.do(start(watcher, high)) == [Status.REFUSED]

    outcomes = await watcher.do(Suspend(low), start(watcher, high), Resume(low))
    assert outcomes == [Status.DONE, Status.DONE, Status.REFUSED]
    await eventually(lambda: process_state(os.getpgid(pid)) == "T")

    await watcher.do(Cancel(high))
    await watcher.job(high, JobState.REMOVED)
    assert await watcher.do(Resume(low)) == [Status.DONE]
    (tmp_path / f"end.{low}").touch()
    assert (await watcher.job(low, JobState.COMPLETED)).exit_code == 0


async def test_a_requeued_job_waits_only_once_its_processes_are_gone(watcher, tmp_path):
    job = await launch(watcher, script(tmp_path, UNTIL_TOLD))
    pid = await pid_of(tmp_path, job)
    assert await watcher.do(Requeue(job), start(watcher, job)) == [Status.DONE, Status.REFUSED]
    assert (await watcher.job(job, JobState.IDLE)).attempts == 1
    assert not process_state(pid)
    assert await watcher.do(start(watcher, job)) == [Status.DONE]
    assert await pid_of(tmp_path, job, run=1) != pid


async def test_the_node_shows_how_full_it_is(watcher, tmp_path):
    states = []
    for _ in range(2):
        await watcher.poll()
        states += [node.state for node in watcher.view.nodes.values()]
        await launch(watcher, script(tmp_path, UNTIL_TOLD, procs=2))
    await watcher.poll()
    states += [node.state for node in watcher.view.nodes.values()]
    assert states == ["Idle", "Running", "Busy"]
    await watcher.do(Cancel("1"), Cancel("2"))
    await watcher.until(lambda: all(node.state == "Idle" for node in watcher.view.nodes.values()))


async def test_memory_is_never_overcommitted(watcher, tmp_path):
    jobs = watcher.adapter.submit(script(tmp_path, "true", count=2, memory=600)).ids
    outcomes = await watcher.do(*(start(watcher, job) for job in jobs))
    assert outcomes == [Status.DONE, Status.REFUSED]


@pytest.mark.parametrize("size", [{"procs": 5}, {"memory": 1001}, {"count": 1_000_001}])
async def test_what_could_never_run_is_refused_at_once(watcher, tmp_path, size):
    with pytest.raises(WikibridgeError, match=r"asks for|at most"):
        watcher.adapter.submit(script(tmp_path, "true", **size))
