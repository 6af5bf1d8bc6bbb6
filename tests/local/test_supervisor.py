"""The supervisor, and the records through which its jobs are followed once it is out of reach."""

import fcntl
import os
import signal
import subprocess
from pathlib import Path

import pytest
import trio

from tests.support.contract import reach
from tests.support.queues import (
    UNTIL_TOLD,
    eventually,
    launch,
    lines,
    pid_of,
    process_state,
    script,
    start,
)
from wikibridge.adapters.local import records
from wikibridge.adapters.local.orders import Launch
from wikibridge.adapters.local.records import Record
from wikibridge.adapters.local.runner import Runner
from wikibridge.model import Cancel, JobState, Status

RELEASE_0_1_SHELL = """\
_told=0; trap _told=1 HUP INT TERM; echo $$
([ $_told = 0 ] || exit 143; exec "$@" >/dev/null)
echo $? $_told; times; [ $_told = 1 ] || kill 0"""


def supervisor_of(pid):
    parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    words = Path(f"/proc/{parent}/cmdline").read_text().split("\0")
    # `pkill -9 -f wikibridge` is meant for the daemon.
    assert "job-supervisor" in words and "wikibridge" not in "".join(words[1:])
    return parent


def record_of(folder, job):
    return folder / f"state/queue-here/running/{job}.0"


@pytest.fixture
def signals(monkeypatch):
    """Those that would have been sent."""
    sent = []
    monkeypatch.setattr(os, "killpg", lambda *arguments: sent.append(arguments))
    return sent


@pytest.mark.parametrize("locked", [False, True])
def test_no_part_of_a_record_names_a_stranger(tmp_path, signals, locked):
    us, boot = os.getpid(), records.boot_id()
    pids = 0, 1, -1, -us
    texts = [Record(pid, boot, records.birth_of(pid) or 0, pid).encode() for pid in pids]
    texts += [bytes(records.SIZE), b"9" * records.SIZE + b"\n", b"0\n0 0\n", b"\xff\n"]
    texts = [text[:cut] for text in texts for cut in (0, 1, 2, 3, 64, 70, records.SIZE + 1)]
    texts.append(Record(us, boot, records.birth_of(us) - 1).encode())
    texts.append(Record(us, "otherone", records.birth_of(us)).encode())
    # The group of a job that left nothing behind goes to the next.
    texts.append(Record(us, boot, records.birth_of(us), us, exit_code=0).encode())
    texts += [] if locked else [b"%d\n" % us]
    for text in texts:
        with (tmp_path / "record").open("wb", buffering=0) as file:
            file.write(text)
            fcntl.flock(file, fcntl.LOCK_EX if locked else fcntl.LOCK_UN)
            record = records.read(tmp_path / "record")
        assert record.is_running() == locked
        assert not record.signal(signal.SIGTERM)
    assert not signals
    assert Record(us, boot, records.birth_of(us)).signal(0) and signals == [(us, 0)]


async def test_a_tidy_exit_after_a_signal_to_the_group_is_told_from_success(tmp_path):
    ends, lock = [], os.open(tmp_path, os.O_RDONLY)
    async with trio.open_nursery() as nursery:
        runner = Runner(nursery, tmp_path, lock, ends.append)
        tidy = "trap 'exit 0' TERM; kill 0"
        for job, text in enumerate(["true", tidy, "true"]):
            runner.obey(Launch(str(job), 0, script(tmp_path, text).program, {}))
            await eventually(lambda job=job: ends[job:])
        nursery.cancel_scope.cancel()
    os.close(lock)
    assert [(end.exit_code, end.signalled) for end in ends] == [(0, False), (0, True), (0, False)]


@pytest.mark.parametrize("wrapper", ["setsid", "timeout 120"])
async def test_a_command_that_leaves_its_group_is_still_followed(machine, tmp_path, wrapper):
    submit = script(tmp_path, f"exec {wrapper} sh -c '{UNTIL_TOLD}; exit 7'")
    async with reach(machine(), "in-process") as watcher:
        jobs = [await launch(watcher, submit) for _ in range(2)]
        pids = [await pid_of(tmp_path, job) for job in jobs]
        (tmp_path / "end.1").touch()
        assert (await watcher.job("1", JobState.COMPLETED)).exit_code == 7
        await watcher.do(Cancel("2"))
        await watcher.job("2", JobState.REMOVED)
        assert not process_state(pids[1])


async def test_a_group_is_used_again_only_once_no_signal_can_be_on_its_way(tmp_path):
    ends, lock = [], os.open(tmp_path, os.O_RDONLY)
    async with trio.open_nursery() as nursery:
        runner, held = Runner(nursery, tmp_path, lock, ends.append), []

        async def run(job):
            variables = {"WIKIBRIDGE_JOB_ID": job}
            runner.obey(Launch(job, 0, script(tmp_path, UNTIL_TOLD).program, variables))
            return os.getpgid(await pid_of(tmp_path, job))

        first = await run("1")
        hear, runner._supervisor._hear = runner._supervisor._hear, held.append
        (tmp_path / "end.1").touch()
        await eventually(lambda: records.read(tmp_path / "1.0").exit_code == 0)
        assert await run("2") != first
        runner._supervisor._hear = hear
        for report in held:
            hear(report)
        await eventually(lambda: ends)
        assert await run("3") == first
        await runner.stop_all(5)
        nursery.cancel_scope.cancel()
    os.close(lock)


async def test_only_sigkill_ends_the_supervisor(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        job = await launch(watcher, script(tmp_path, f"{UNTIL_TOLD}; exit 7"))
        supervisor = supervisor_of(await pid_of(tmp_path, job))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
            os.kill(supervisor, number)
        (tmp_path / "end.1").touch()
        assert (await watcher.job(job, JobState.COMPLETED)).exit_code == 7


async def test_jobs_outlive_a_killed_supervisor_and_never_run_again(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        jobs = [await launch(watcher, script(tmp_path, UNTIL_TOLD)) for _ in range(2)]
        pids = [await pid_of(tmp_path, job) for job in jobs]
        await eventually(lambda: records.read(record_of(tmp_path, 2)).leader)
        os.kill(supervisor := supervisor_of(pids[0]), signal.SIGKILL)
        await eventually(lambda: not Path(f"/proc/{supervisor}").exists())
        await watcher.do(Cancel("1"))
        await watcher.job("1", JobState.REMOVED)
        assert not process_state(pids[0]) and process_state(pids[1])
    async with reach(machine(), "in-process") as watcher:
        await watcher.job(await launch(watcher, script(tmp_path, "true")), JobState.COMPLETED)
        await watcher.job("2", JobState.RUNNING)
        (tmp_path / "end.2").touch()
        assert "lost" in dict((await watcher.job("2", JobState.REMOVED)).extra)["FAILURE"]
    assert len(lines(tmp_path / "pid.2")) == 1


async def test_a_restart_waits_for_the_starts_that_are_on_their_way(machine, tmp_path):
    async def continue_later():
        await trio.sleep(0.2)
        os.kill(supervisor, signal.SIGCONT)

    async with reach(machine(), "in-process") as watcher:
        first = await launch(watcher, script(tmp_path, UNTIL_TOLD))
        os.kill(supervisor := supervisor_of(await pid_of(tmp_path, first)), signal.SIGSTOP)
        job = await launch(watcher, script(tmp_path, "echo ran >>log"))
        await trio.sleep(0.02)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(continue_later)
        async with reach(machine(), "in-process") as watcher:
            assert await watcher.do(start(watcher, job)) == [Status.REFUSED]
            await watcher.job(job, JobState.COMPLETED)
            (tmp_path / f"end.{first}").touch()
    await eventually(lambda: not process_state(supervisor))
    assert lines(tmp_path / "log") == ["ran"]


async def test_the_jobs_of_the_first_release_are_taken_over(machine, tmp_path):
    async with reach(machine(), "in-process") as watcher:
        watcher.adapter.workers[watcher.adapter.node.name].send = lambda order: None
        jobs = [await launch(watcher, script(tmp_path, "true")) for _ in range(2)]
    shells = []
    for job in jobs:
        with record_of(tmp_path, job).open("wb") as record:
            fcntl.flock(record, fcntl.LOCK_EX)
            shells.append(
                await trio.lowlevel.open_process(
                    ["sh", "-c", RELEASE_0_1_SHELL, "job", "sh", "-c", f"{UNTIL_TOLD}; exit 7"],
                    stdout=record,
                    stderr=subprocess.DEVNULL,
                    cwd=tmp_path,
                    env={"PATH": os.environ["PATH"], "WIKIBRIDGE_JOB_ID": job},
                    start_new_session=True,
                )
            )
        await pid_of(tmp_path, job)
    async with reach(machine(), "in-process") as watcher:
        (tmp_path / "end.1").touch()
        assert (await watcher.job("1", JobState.COMPLETED)).exit_code == 7
        await watcher.do(Cancel("2"))
        assert (await watcher.job("2", JobState.REMOVED)).exit_code == 128 + signal.SIGTERM
    for shell in shells:
        await shell.wait()
