"""QUEUEPOLICY RECOMMENDED: jobs that are likely to be small go first, until others have aged.

The prediction only orders the queue. Limits and reservations are planned on wallclock limits.
docs/simulator.md has the formula, how its constants were found, and its measured effect.
"""

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.interfaces import Gap, JobColumns
from wikibridge.scheduler.policy.run_times import SHORTEST, Likeness, RunTimes
from wikibridge.scheduler.state.stored import FinishedJob

POINTS = 60
"""Priority for one unit of score: what an hour in the queue earns under Maui's default weights."""
_BASE = 45
"""Keeps the score positive, as people expect a priority to be."""
_URGENCY = 0.65
_LENGTH = 0.5
_LIMIT = 0.1
_WIDTH = 1.2
_WIDTH_BONUS = 1.3
_HEAD_START = 0.45
_FRESH = 220
"""Seconds. The head start of a new job, which may yet start without a wait, fades from here."""
_AGEING = 8.5
_WIDE_AGEING = 1.2

LIKENESS = Likeness(runs=12, fading=0.8, same_limit=4.0, same_width=3.0, limit_power=0.3)
_SLOTS = 131_071
_MIXER = 0x9E37_79B9_7F4A_7C1

_LEAST_LONG_WAIT = 12 * 3600
_MOST_GROWTH = 1.5
_HALF_LIFE = 365 * 86400


class Merits:
    """How much it is worth to start a job early, before its wait is counted.

    A second's delay costs a job 1 / run in slowdown, and its run delays the others. So merit rises
    with the expected value of that inverse, and falls with the expected run and the width.
    """

    def __init__(self) -> None:
        self._run_times = RunTimes(LIKENESS)
        self._runs: Ints = np.zeros(1, np.int64)
        """How many each user has finished. The last place is for all who have finished none."""
        # A merit lasts until its user finishes a job, and a long queue is ranked in every cycle.
        self._keys: Ints = np.zeros(_SLOTS, np.int64)
        self._merits: Floats = np.zeros(_SLOTS)

    def learn(self, user: int, wclimit: int, procs: int, runtime: int) -> None:
        self._run_times.learn(user, wclimit, procs, runtime)
        if user + 1 >= len(self._runs):
            self._runs = np.pad(self._runs, (0, user + 1))
        self._runs[user] += 1

    def of(self, users: Ints, wclimits: Ints, procs: Ints) -> Floats:
        keys = ((users * _MIXER + wclimits) * _MIXER + procs) * _MIXER
        keys += self._runs.take(users, mode="clip")
        slots = keys % _SLOTS
        merits = self._merits.take(slots)
        if len(stale := (self._keys.take(slots) != keys).nonzero()[0]):
            _, first, same = np.unique(keys.take(stale), return_index=True, return_inverse=True)
            new = stale.take(first)
            fresh = self._work_out(users.take(new), wclimits.take(new), procs.take(new))
            self._keys[slots.take(new)], self._merits[slots.take(new)] = keys.take(new), fresh
            merits[stale] = fresh.take(same)
        return merits

    def _work_out(self, users: Ints, wclimits: Ints, procs: Ints) -> Floats:
        seconds, weights = self._run_times.outcomes(users, wclimits, procs)
        weights /= weights.sum(axis=1, keepdims=True)
        merits: Floats = _URGENCY * np.log((weights / seconds).sum(axis=1))
        merits -= _LENGTH * np.log((weights * seconds).sum(axis=1))
        merits -= _WIDTH * np.log(procs) + _LIMIT * np.log(np.maximum(wclimits, SHORTEST))
        return merits


class LongWait:
    """What counts as a long wait on this cluster: about the longest that it has lately shown."""

    def __init__(self) -> None:
        self.seconds: float = _LEAST_LONG_WAIT
        self._updated = 0

    def learn(self, waited: int, now: int) -> None:
        faded = self.seconds * 0.5 ** (max(now - self._updated, 0) / _HALF_LIFE)
        faded = max(faded, _LEAST_LONG_WAIT)
        # One job that sat on hold for months must not switch ageing off.
        self.seconds = max(faded, min(waited, faded * _MOST_GROWTH))
        self._updated = max(now, self._updated)


class Recommended:
    """A priority policy, a backfill policy and an observer, in one plugin."""

    def __init__(self, keep_negative: bool = False) -> None:
        """`keep_negative` is for REJECTNEGPRIOJOBS: a job that the site rejects stays rejected."""
        self._keep_negative = keep_negative
        self._merits = Merits()
        self._long_wait = LongWait()

    def job_finished(self, job: FinishedJob, user: int) -> None:
        if not job.start or job.state == "Requeued":
            return
        self._merits.learn(user, job.wclimit, job.procs, job.end - job.start)
        self._long_wait.learn(job.start - job.queue_time, job.end)

    def prioritize(self, jobs: JobColumns, priority: Floats) -> Floats:
        waited, procs = jobs.waited, np.maximum(jobs.procs, 1)
        share = np.minimum(procs / max(jobs.cluster_size["procs"], 1), 1)
        # A wide job ages faster, since the cluster must still drain once it is at the front.
        age = waited * (1 + _WIDE_AGEING * share) / self._long_wait.seconds
        age *= age
        score = _BASE + _AGEING * age * age + _WIDTH_BONUS * share
        score += self._merits.of(jobs.user, jobs.wclimit, procs)
        score -= _HEAD_START * np.log(waited + float(_FRESH))
        total: Floats = priority + POINTS * np.maximum(score, 0)
        return np.where(priority < 0, priority, total) if self._keep_negative else total

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        """In order of priority, which already puts short jobs first, after the site's weights."""
        return np.arange(len(jobs))
