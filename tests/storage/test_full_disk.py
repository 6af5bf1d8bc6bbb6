"""A real file system fills up, in blocks or in inodes, at each moment of a store's life."""

import json
import os
import shutil

import pytest
import structlog

from tests.support.contract import reach
from tests.support.daemon import DaemonProcess, eventually, free_port
from tests.support.queues import UNTIL_TOLD, launch, lines, pid_of, process_state, script, start
from tests.support.queues import eventually as soon
from wikibridge.adapters.local import pool
from wikibridge.adapters.local import store as queue
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.cli import client
from wikibridge.config import ManagerSettings, Settings
from wikibridge.control.messages import daemon_socket
from wikibridge.daemon import store
from wikibridge.daemon.backup import make_backup
from wikibridge.daemon.history import read_history
from wikibridge.errors import ManagerError, WikibridgeError
from wikibridge.logs import Log
from wikibridge.model import JobState, Status
from wikibridge.storage.lock import locked

WHAT = pytest.mark.parametrize("what", ["blocks", "inodes"])


def machine(disk):
    return open_adapter(ManagerSettings("here", "LOCAL", procs=4), Context(Settings(), disk.path))


def start_up(folder):
    with locked(folder):
        saved = store.load(folder)
        with store.open_store(folder), locked(folder / "queue-local"):
            opened = queue.Store(folder / "queue-local/jobs.db")
            jobs = opened.load()
            opened.close()
    return len(saved.records), list(saved.finished), jobs


@WHAT
@pytest.mark.parametrize("new", [False, True])
def test_creation_and_migration_name_the_cause_and_lose_nothing(disk, released, what, new):
    state, causes = disk.path / "state", []
    shutil.copytree(released, disk.path / "reference")
    expected = start_up(disk.path / ("empty" if new else "reference"))
    for leave in range(0, 70, 3) if what == "blocks" else range(10):
        shutil.rmtree(state, ignore_errors=True)
        if not new:
            shutil.copytree(released, state)
        disk.fill(what, leave)
        try:
            start_up(state)
        except WikibridgeError as error:
            causes.append(str(error))
        disk.free()
        assert start_up(state) == expected
    assert causes
    assert [it for it in causes if "disk is full" not in it and "No space" not in it] == []


@WHAT
def test_the_state_on_a_full_disk_can_be_backed_up(disk, released, tmp_path, what):
    shutil.copytree(released, disk.path / "state")
    disk.fill(what)
    make_backup(disk.path / "state", tmp_path / "backup")
    assert start_up(tmp_path / "backup") == start_up(released)


@WHAT
async def test_a_job_that_ends_on_a_full_disk_keeps_its_exit_code(disk, tmp_path, what):
    async with reach(machine(disk), "in-process") as watcher:
        jobs = [await launch(watcher, script(tmp_path, UNTIL_TOLD + "; exit 7")) for _ in "12"]
        leaders = [os.getpgid(await pid_of(tmp_path, job)) for job in jobs]
        disk.fill(what)
        (tmp_path / "end.1").touch()
        await soon(lambda: watcher.adapter.queue.entries["1"].state.finished)
    (tmp_path / "end.2").touch()
    await soon(lambda: not any(map(process_state, leaders)))
    disk.free()
    async with reach(machine(disk), "in-process") as watcher:
        for job in jobs:
            assert (await watcher.job(job, JobState.COMPLETED)).exit_code == 7
            assert len(lines(tmp_path / f"pid.{job}")) == 1


@WHAT
async def test_nothing_is_taken_or_started_on_a_full_disk(disk, tmp_path, what):
    async with reach(machine(disk), "in-process") as watcher:
        [job] = watcher.adapter.submit(script(tmp_path, "true")).ids
        disk.fill(what)
        with pytest.raises(WikibridgeError, match="disk is full"):
            watcher.adapter.submit(script(tmp_path, "true"))
        with pytest.raises(ManagerError, match="disk is full"):
            await watcher.adapter.poll()
        [outcome] = await watcher.adapter.execute([start(watcher, job)])
        assert (outcome.status, outcome.passing) == (Status.REFUSED, True)


@WHAT
async def test_a_job_waits_again_if_the_disk_fills_as_it_starts(disk, tmp_path, what, monkeypatch):
    monkeypatch.setattr(pool, "NO_ROOM_DELAY", 0)
    async with reach(machine(disk), "in-process") as watcher:
        [job] = watcher.adapter.submit(script(tmp_path, "echo ran >>log")).ids
        await watcher.adapter.execute([start(watcher, job)])
        disk.fill(what)
        await soon(lambda: watcher.adapter.queue.entries[job].state is JobState.IDLE)
        disk.free()
        assert await watcher.do(start(watcher, job)) == [Status.DONE]
        assert (await watcher.job(job, JobState.COMPLETED)).exit_code == 0
    assert lines(tmp_path / "log") == ["ran"]


def test_a_pilot_job_that_ends_on_a_full_disk_does_not_run_again(disk, tmp_path):
    config = f"STATEDIR {disk.path}\nSERVERPORT {free_port()}\nRMCFG[pool] TYPE=PILOT\n"
    daemon = DaemonProcess(tmp_path, config + "SITECFG[me] PROVIDER=local\n")
    daemon.server = client.Server(daemon_socket(disk.path))
    with daemon:
        daemon.command("submit", "--", "sh", "-c", UNTIL_TOLD + "; exit 7", cwd=tmp_path)
        eventually(lambda: lines(tmp_path / "pid.1"))
        disk.fill()
        (tmp_path / "end.1").touch()
        daemon.until(lambda: daemon.events("cannot store the queue"))
        daemon.kill()
        disk.free()
        daemon.start()
        history = daemon.until(lambda: list(read_history(disk.path / "wikibridge.db")))
    assert [(job.state, job.exit_code) for job in history] == [("Completed", 7)]
    assert len(lines(tmp_path / "pid.1")) == 1


def test_a_log_that_fills_the_disk_goes_on_in_whole_lines(disk, capfd):
    log = Log().install()
    log.send_to(disk.path / "log")
    log.flush()
    disk.fill(leave=1)
    for number in range(200):
        structlog.get_logger().info("count", number=number)
        if number == 100:
            log.flush()
            disk.free()
    log.flush()
    structlog.reset_defaults()
    texts = (disk.path / "log").read_text(), capfd.readouterr().err
    numbers = [json.loads(line).get("number", -1) for text in texts for line in text.splitlines()]
    assert sorted(numbers) == list(range(-1, 200))
