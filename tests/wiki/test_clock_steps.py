"""The wall clock is stepped under an agent and its client."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.contract import reach
from tests.support.memory_manager import MemoryManager
from wikibridge.adapters.wiki.agent.records import MEMORY_SECONDS, RecordTable
from wikibridge.model import JobState


class Clocks:
    def __init__(self, monkeypatch):
        self.steady, self.ahead = 0, 1_800_000_000
        monkeypatch.setattr(time, "monotonic", lambda: self.steady)
        monkeypatch.setattr(time, "time", lambda: self.steady + self.ahead)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(-5000, 5000), st.booleans())))
def test_a_client_that_asks_from_its_last_poll_misses_no_change(events):
    with pytest.MonkeyPatch.context() as monkeypatch:
        clocks, table = Clocks(monkeypatch), RecordTable()
        table.query(0)
        asked = int(time.time())
        for number, (pause, step, change_first) in enumerate(events):
            clocks.steady += pause
            clocks.ahead += step * (not change_first)
            table.put(str(number), record := b"%d at %d" % (number, table.now()))
            clocks.ahead += step * change_first
            assert record in table.query(asked - 1)
            asked = int(time.time())


def test_a_clock_that_was_far_ahead_is_forgotten(monkeypatch):
    clocks, table = Clocks(monkeypatch), RecordTable()
    clocks.ahead += 10**8
    table.now()
    table.drop("old", b"old")
    clocks.ahead -= 10**8
    assert table.now() == time.time()
    clocks.steady += MEMORY_SECONDS + 1
    table.drop("new", b"new")
    assert table.query(1) == [b"new"]
    assert table.query(table.now() + 1) == []


def test_a_step_forward_does_not_hide_a_removal(monkeypatch):
    clocks, table = Clocks(monkeypatch), RecordTable()
    asked = table.now() - 1
    table.drop("first", b"first")
    clocks.ahead += 86400
    table.now()
    table.drop("second", b"second")
    assert table.query(asked) == [b"first", b"second"]


@pytest.mark.parametrize("way", ["inbound", "classic"])
@pytest.mark.parametrize("step", [-86400, -10, 10, 86400])
async def test_each_poll_of_an_agent_has_every_change(monkeypatch, mock_clock, way, step):
    clocks, manager = Clocks(monkeypatch), MemoryManager()
    ids = [await manager.submit() for _ in range(20)]
    async with reach(manager, way) as watcher:
        for turn, change in enumerate([0, 0, step, 0, -step, 0, step, step]):
            mock_clock.jump(5)
            clocks.steady += 5
            clocks.ahead += change
            manager.truth.put_job(replace(manager.truth.jobs[ids[turn]], state=JobState.HOLD))
            await watcher.poll()
            assert watcher.view.jobs == manager.truth.jobs
