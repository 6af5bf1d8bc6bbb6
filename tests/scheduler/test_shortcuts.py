"""On random mixed clusters, the shortcuts that save work change no decision."""

import os
import random

import pytest

from benchmarks.cliffs import CONFIGS, JOBS, NODES
from benchmarks.mixed import Mixed
from wikibridge.model import Report
from wikibridge.scheduler.cycle import eligibility, idle_totals, pruning
from wikibridge.scheduler.cycle.leeway import Leeway
from wikibridge.scheduler.cycle.overtaking import Overtaking
from wikibridge.scheduler.cycle.pruning import Pruner
from wikibridge.scheduler.cycle.reserving import Reserver
from wikibridge.scheduler.placement import earliest, placer, shortlists
from wikibridge.scheduler.placement.placer import Placer
from wikibridge.scheduler.planner import planner, search
from wikibridge.scheduler.state.misfits import Misfits

SEEDS = range(int(os.environ.get("WIKIBRIDGE_SHORTCUT_SEEDS", 6)))


class Random(Mixed):
    def __init__(self, seed):
        pick = random.Random(seed)
        policy = "\n".join(["NODECFG[GLOBAL] GRES=matlab:9", *pick.sample([*CONFIGS.values()], 2)])
        super().__init__(40, pick.choice([10, 40, 120]), policy)
        self.random, self._changes, self.decided = pick, [], []
        self.fill()
        self.first_running = list(self.running)
        self._changes = pick.sample([*JOBS.values()], 3)
        change = pick.choice([*NODES.values()])
        self.nodes = [change(node, self) if pick.random() < 0.3 else node for node in self.nodes]

    def job(self, wanted=None):
        job = super().job(wanted)
        if self._changes and self.random.random() < 0.4:
            return self.random.choice(self._changes)(job, self)
        return job

    def decisions(self):
        """What follows from each cycle. Every other one has no end, so reservations are reused."""
        history = [self.poll(Report(self.nodes, [*self.running.values(), *self.top_up()]))[1]]
        for _ in range(8):
            history.append(self.poll(self.turn_over(history[-1], share=8))[1])
            self.now += self.random.choice([1, 60, 900])
            history.append(self.poll(Report(jobs=history[-1]))[1])
            history.append(self.poll(Report(jobs=[*history[-1], *self.top_up()]))[1])
        return [[(job.id, job.state, job.placement) for job in cycle] for cycle in history]


def take_no_shortcuts(monkeypatch):
    place = Placer.place

    def place_afresh(self, attempt, closed=()):
        attempt.obstacles = None
        return place(self, attempt, closed)

    note_start = Overtaking.note_start

    def forget_everything(self, record):
        note_start(self, record)
        self.forget()

    def settle_none(cluster, jobs):
        return idle_totals.Settled(jobs.rows < 0, jobs.rows >= 0, {})

    monkeypatch.setattr(idle_totals, "settle", settle_none)
    monkeypatch.setattr(Overtaking, "note_start", forget_everything)
    monkeypatch.setattr(Overtaking, "_set_aside", lambda *_: None)
    monkeypatch.setattr(Leeway, "reserve", lambda *_: None)
    monkeypatch.setattr(earliest, "_too_few_procs", lambda *_, until: False)
    monkeypatch.setattr(eligibility, "_FRONT", 10**9)
    monkeypatch.setattr(Placer, "place", place_afresh)
    monkeypatch.setattr(Placer, "_fills_in_turn", lambda *_: False)
    monkeypatch.setattr(Misfits, "add", lambda *_: 0)
    monkeypatch.setattr(Pruner, "over_limit", lambda *_: None)
    # The test is still made, since it may ask for a cycle at a later time.
    monkeypatch.setattr(Pruner, "_drop", lambda self, keep: keep(self._jobs))
    monkeypatch.setattr(Reserver, "_as_before", lambda *_: None)
    monkeypatch.setattr(search, "_FIRST_ENDS", 10**9)
    monkeypatch.setattr(planner, "_MOST_LEVELS", 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_shortcuts_change_no_decision(seed, monkeypatch):
    # So that a small cluster takes the shortcuts of a large one.
    monkeypatch.setattr(pruning, "_AHEAD", 3)
    monkeypatch.setattr(search, "_FIRST_ENDS", 2)
    monkeypatch.setattr(eligibility, "_FRONT", 4)
    monkeypatch.setattr(placer, "FEW_NODES", 2)
    monkeypatch.setattr(shortlists, "FEW_NODES", 2)
    quick = Random(seed).decisions()
    take_no_shortcuts(monkeypatch)
    assert quick == Random(seed).decisions()
    if not any(quick):
        pytest.skip("no job could start on this cluster")
