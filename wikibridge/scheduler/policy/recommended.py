"""QUEUEPOLICY RECOMMENDED: jobs that are likely to be small go first, until others have aged.

The prediction only orders the queue. Limits and reservations are planned on wallclock limits.
docs/recommended-policy.md has the formula and how its constants were found.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np

from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.interfaces import Gap, JobColumns
from wikibridge.scheduler.policy.run_times import SHORTEST, Likeness, RunTimes
from wikibridge.scheduler.state.stored import FinishedJob


class Weights(NamedTuple):
    """Of the terms of a job's score."""

    urgency: float
    length: float
    limit: float
    width: float
    shortfall: float
    head_start: float
    ageing: float
    wide_ageing: float
    widest: float
    """Given back to a job as wide as the cluster, which no gap will ever take."""


WEIGHTS = Weights(
    urgency=0.9,
    length=1.6,
    limit=0.7,
    width=1,
    shortfall=2.1,
    head_start=0.8,
    ageing=13.6,
    wide_ageing=1.3,
    widest=6.8,
)
LIKENESS = Likeness(runs=12, fading=0.7, same_limit=4.0, same_width=4.0, limit_power=0.7)

POINTS = 60
"""Priority for one unit of score: what an hour in the queue earns under Maui's default weights."""
_BASE = 100
"""Keeps the score positive, as people expect a priority to be."""
_FRESH = 300
"""Seconds. The head start of a new job, which may yet start without a wait, fades from here."""
_GRAINS = 200
"""A shortfall is counted in such parts of the cluster, so that its size does not matter."""
_OVERDUE = 3
"""After so many long waits a job outranks every new one. From there it ages only at Maui's
default rate, so that a site's larger weights still decide."""

_SLOTS_PER_JOB = 16
_MIXER = 0x9E37_79B9_7F4A_7C1

_LEAST_LONG_WAIT = 3 * 3600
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
        self._make_room(0)

    def _make_room(self, jobs: int) -> None:
        # A merit lasts until its user finishes a job, and a long queue is ranked in every cycle.
        slots = _SLOTS_PER_JOB * max(jobs, 256) + 1
        self._keys: Ints = np.zeros(slots, np.int64)
        self._merits: Floats = np.zeros(slots)

    def __deepcopy__(self, _: object) -> "Merits":
        twin = Merits()
        twin._run_times, twin._runs = deepcopy(self._run_times), self._runs.copy()
        return twin

    def learn(self, user: int, wclimit: int, procs: int, runtime: int) -> None:
        self._run_times.learn(user, wclimit, procs, runtime)
        if user + 1 >= len(self._runs):
            self._runs = np.pad(self._runs, (0, user + 1))
        self._runs[user] += 1

    def of(self, users: Ints, wclimits: Ints, procs: Ints) -> Floats:
        if len(users) * _SLOTS_PER_JOB > 2 * len(self._keys):
            self._make_room(len(users))
        keys = ((users * _MIXER + wclimits) * _MIXER + procs) * _MIXER
        keys += self._runs.take(users, mode="clip")
        slots = keys % len(self._keys)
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
        merits: Floats = WEIGHTS.urgency * np.log((weights / seconds).sum(axis=1))
        merits -= WEIGHTS.length * np.log((weights * seconds).sum(axis=1))
        merits -= WEIGHTS.limit * np.log(np.maximum(wclimits, SHORTEST))
        merits -= WEIGHTS.width * np.log(procs)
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
        if not job.start or job.state == REQUEUED:
            return
        self._merits.learn(user, job.wclimit, job.procs, job.end - job.start)
        self._long_wait.learn(job.start - job.queue_time, job.end)

    def prioritize(self, jobs: JobColumns, priority: Floats) -> Floats:
        waited, procs = jobs.waited, np.maximum(jobs.procs, 1)
        size = max(jobs.cluster_size["procs"], 1)
        share = np.minimum(procs, size) / size
        score = self._merits.of(jobs.user, jobs.wclimit, procs) + WEIGHTS.widest * share * share
        # Processors stand idle while the cluster drains for a job that lacks many.
        shortfall = np.maximum(procs - jobs.free_procs, 0)
        score -= WEIGHTS.shortfall * np.log1p(shortfall * (_GRAINS / size))
        score -= WEIGHTS.head_start * np.log(waited + float(_FRESH))
        # A wide job ages faster, since the cluster must still drain once it is at the front.
        age = waited * (1 + WEIGHTS.wide_ageing * share)
        steep = np.minimum(age, _OVERDUE * (long_wait := self._long_wait.seconds))
        score += steep * steep * (WEIGHTS.ageing / long_wait**2) + (age - steep) / 3600 + _BASE
        total: Floats = priority + POINTS * np.maximum(score, 0)
        return np.where(priority < 0, priority, total) if self._keep_negative else total

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        """In order of priority, which already puts short jobs first, after the site's weights."""
        return np.arange(len(jobs))
