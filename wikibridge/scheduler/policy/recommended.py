"""QUEUEPOLICY RECOMMENDED: jobs that are likely to be small go first, until others have aged.

The prediction only orders the queue. Limits and reservations are planned on wallclock limits.
docs/simulator.md has the formula, how its constants were found, and its measured effect.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.interfaces import Gap, JobColumns
from wikibridge.scheduler.state.stored import FinishedJob

POINTS = 60
"""Priority for one unit of score: what an hour in the queue earns under Maui's default weights."""
_BASE = 30
"""Keeps the score positive, as people expect a priority to be."""
_AGEING = 12
_WIDTH_BONUS = 2
_FRESH = 60
"""Seconds. The head start of a new job, which may yet start without a wait, fades from here."""

_SHORTEST = 10
_LIMIT_POWER = 0.7
"""Run time grows more slowly than the limit that a user asks for."""
_LEARNING_RATE = 0.06
_LATEST_WEIGHT = 0.2
"""Jobs fail in streaks, so the very last run counts for more than its share of the habit."""

_LEAST_LONG_WAIT = 12 * 3600
_MOST_GROWTH = 1.5
_HALF_LIFE = 365 * 86400


def _log_seconds(seconds: int) -> float:
    return math.log(max(seconds, _SHORTEST))


@dataclass(slots=True)
class _Habit:
    """A mean that, after its first runs, gives the older ones less and less weight."""

    use: float = 0.0
    runs: int = 0

    def learn(self, use: float) -> None:
        self.runs += 1
        self.use += max(_LEARNING_RATE, 1 / self.runs) * (use - self.use)


class RunTimes:
    """Predicts a run time from the job's limit and the use that its user made of earlier ones."""

    def __init__(self) -> None:
        self._everyone = _Habit()
        self._users: defaultdict[int, _Habit] = defaultdict(_Habit)
        self._expected = np.full(1, np.nan)
        """By user. It is NaN for those who have finished no job, and always in the last place."""

    def learn(self, user: int, wclimit: int, runtime: int) -> None:
        if user + 1 >= len(self._expected):
            self._expected = np.pad(self._expected, (0, user + 1), constant_values=np.nan)
        use = _log_seconds(runtime) - _LIMIT_POWER * _log_seconds(wclimit)
        self._everyone.learn(use)
        habit = self._users[user]
        habit.learn(use)
        self._expected[user] = habit.use + _LATEST_WEIGHT * (use - habit.use)

    def log_seconds(self, users: Ints, wclimits: Ints) -> Floats:
        use = self._expected.take(users, mode="clip")
        use[np.isnan(use)] = self._everyone.use
        limits = np.log(np.maximum(wclimits, _SHORTEST))
        predicted: Floats = np.minimum(limits, _LIMIT_POWER * limits + use)
        return predicted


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
        self._run_times = RunTimes()
        self._long_wait = LongWait()

    def job_finished(self, job: FinishedJob, user: int) -> None:
        if not job.start or job.state == "Requeued":
            return
        self._run_times.learn(user, job.wclimit, job.end - job.start)
        self._long_wait.learn(job.start - job.queue_time, job.end)

    def prioritize(self, jobs: JobColumns, priority: Floats) -> Floats:
        waited, procs = jobs.waited, np.maximum(jobs.procs, 1)
        share = np.minimum(procs / max(jobs.cluster_size["procs"], 1), 1)
        # A wide job ages faster, since the cluster must still drain once it is at the front.
        age = waited * (1 + share) / self._long_wait.seconds
        cost = self._run_times.log_seconds(jobs.user, jobs.wclimit)
        cost += 0.5 * np.log(procs * (waited + float(_FRESH)))
        score = _BASE + _AGEING * age * age + _WIDTH_BONUS * share - cost
        total: Floats = priority + POINTS * np.maximum(score, 0)
        return np.where(priority < 0, priority, total) if self._keep_negative else total

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        """In order of priority, which already puts short jobs first, after the site's weights."""
        return np.arange(len(jobs))
