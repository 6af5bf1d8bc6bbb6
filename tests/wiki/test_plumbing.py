from pathlib import Path

import pytest
import trio
import trio.testing

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.process import NotRunError, TimedOutError, run_command
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.config import ManagerSettings, Settings
from wikibridge.model import ClassLimits, Job, JobState, Report
from wikibridge.net.link import Link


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


async def test_replies_that_trickle_in_are_read_many_at_a_time(autojump_clock, monkeypatch):
    ours, theirs = map(Link, trio.testing.memory_stream_pair())
    channel, reads, receive = Channel(ours, "site", "peer"), [], ours.receive

    async def counted():
        reads.append(await receive())
        return reads[-1]

    async def answer_slowly():
        for request in await theirs.receive():
            await trio.sleep(0.0001)
            await theirs.send([request.lower()])

    monkeypatch.setattr(ours, "receive", counted)
    requests = [b"R%d" % number for number in range(500)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(channel.serve, print)
        nursery.start_soon(answer_slowly)
        assert await channel.ask(requests, timeout=0.002) == [each.lower() for each in requests]
        assert trio.current_time() == pytest.approx(0.05, abs=0.001)
        channel.close("done")
    assert len(reads) < 50
