"""QUEUEPOLICY RECOMMENDED: jobs that are likely to be small go first, until others have aged.

The prediction only orders the queue. Limits and reservations are planned on wallclock limits.
docs/simulator.md has the formula, how its constants were found, and its measured effect.
"""

import math

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.interfaces import Gap
from wikibridge.scheduler.queue import JobColumns
from wikibridge.scheduler.records import FinishedJob

POINTS = 60
"""Priority for one unit of score: what an hour in the queue earns under Maui's default weights."""
_BASE = 30
"""Keeps the score positive, as people expect a priority to be."""
_AGEING = 10
_WIDTH_BONUS = 2
_FRESH = 60
"""Seconds. The head start of a new job, which may yet start without a wait, fades from here."""

_SHORTEST = 10
_LIMIT_POWER = 0.75
"""Run time grows more slowly than the limit that a user asks for."""
_LEARNING_RATE = 0.1

_LEAST_LONG_WAIT = 12 * 3600
_MOST_GROWTH = 1.5
_HALF_LIFE = 365 * 86400


def _log_seconds(seconds: int) -> float:
    return math.log(max(seconds, _SHORTEST))


class RunTimes:
    """Predicts a run time from the job's limit and the use that its user made of earlier ones."""

    def __init__(self) -> None:
        # Slot 0 is everyone's habit, which stands in for a user who has finished no job.
        self._habits = np.zeros(1)
        self._runs = np.zeros(1, np.int64)

    def learn(self, user: int, wclimit: int, runtime: int) -> None:
        if (missing := user + 2 - len(self._runs)) > 0:
            self._habits = np.pad(self._habits, (0, missing + user))
            self._runs = np.pad(self._runs, (0, missing + user))
        habit = _log_seconds(runtime) - _LIMIT_POWER * _log_seconds(wclimit)
        for slot in (0, user + 1):
            runs = self._runs[slot] = self._runs.item(slot) + 1
            known = self._habits.item(slot)
            self._habits[slot] = known + max(_LEARNING_RATE, 1 / runs) * (habit - known)

    def log_seconds(self, users: Ints, wclimits: Ints) -> Floats:
        slots = users + 1
        slots *= slots < len(self._runs)
        slots *= self._runs.take(slots) > 0
        limits = np.log(np.maximum(wclimits, _SHORTEST))
        predicted: Floats = np.minimum(limits, _LIMIT_POWER * limits + self._habits.take(slots))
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
