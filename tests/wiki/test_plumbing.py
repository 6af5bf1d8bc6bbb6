from pathlib import Path

import pytest
import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.process import NotRunError, TimedOutError, run_command
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import ManagerSettings, Settings
from wikibridge.model import ClassLimits, Job, JobState, Report


def test_changes_pile_up_until_they_are_taken():
    tracker = Tracker()
    tracker.list_jobs([Job("1"), Job("2"), Job("3")])
    tracker.take()
    tracker.list_jobs([Job("1"), Job("4")], keep=["3"])
    tracker.list_class_limits([ClassLimits("batch")])
    assert tracker.take() == Report((), (Job("4"),), (), ("2",), None, (ClassLimits("batch"),))
    tracker.drop_job("1")
    tracker.put_job(Job("1"))
    assert tracker.take() == Report(jobs=(Job("1"),))
    assert not tracker.pending and list(tracker.jobs) == ["3", "4", "1"]


def test_how_a_job_ended_is_reported_before_it_is_gone():
    tracker, ended = Tracker(), Job("1", JobState.COMPLETED, exit_code=0)
    tracker.put_job(ended)
    tracker.list_jobs([])
    assert [tracker.take(), tracker.take()] == [Report(jobs=(ended,)), Report(gone_jobs=("1",))]


def test_an_unknown_type_is_refused_with_the_known_ones():
    with pytest.raises(UnfitManagerError, match=r"TYPE=LSF .* WIKI, LOCAL"):
        open_adapter(ManagerSettings(type="LSF"), Context(Settings(), Path()))


async def test_a_command_gets_its_words_and_input_as_they_are():
    done = await run_command(["sh", "-c", 'cat; echo "$1"', "-", "$x;"], timeout=60, stdin=b"a")
    assert done.output() == b"a$x;\n"
    failed = await run_command(["sh", "-c", "echo no way >&2; exit 3"], timeout=60)
    with pytest.raises(ManagerError, match="sh failed: no way"):
        failed.output()
    with pytest.raises(NotRunError, match="cannot run /nonexistent"):
        await run_command(["/nonexistent"], timeout=60)


async def test_a_timeout_ends_the_command_and_its_children(tmp_path, mock_clock, nursery):
    fifo = tmp_path / "alive"
    await run_command(["mkfifo", str(fifo)], timeout=60)
    ended = trio.Event()

    async def outlast():
        async with await trio.open_file(fifo) as held_by_the_child:
            mock_clock.jump(5)
            await held_by_the_child.read()
        ended.set()

    nursery.start_soon(outlast)
    with pytest.raises(TimedOutError):
        await run_command(["sh", "-c", f"sleep 999 >{fifo} & wait"], timeout=5)
    await ended.wait()
