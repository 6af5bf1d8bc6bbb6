"""What a user's latest runs say about how long their next job will run."""

from typing import NamedTuple

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints

SHORTEST = 10
"""Shorter runs count as this many seconds."""

_FAILS_AT_ONCE = 0.0125
_RUNS_TO_LIMIT = 0.25
"""The weights of two outcomes that every job is given, whatever its user has done so far."""

_RUN, _LIMIT, _WIDTH = range(3)


class Likeness(NamedTuple):
    """How much a user's earlier run says about a job. The latest has a weight of 1."""

    runs: int
    fading: float
    """Each older run counts this much less."""
    same_limit: float
    same_width: float
    limit_power: float
    """A run under another limit is scaled by the ratio of the limits, to this power."""


class RunTimes:
    def __init__(self, likeness: Likeness) -> None:
        self._likeness, self._recency = likeness, likeness.fading ** np.arange(likeness.runs)
        self._runs = np.zeros((3, 1, likeness.runs))
        """By figure, user and age. The last user stands for all who have finished no job."""

    def learn(self, user: int, wclimit: int, procs: int, runtime: int) -> None:
        if user + 1 >= self._runs.shape[1]:
            self._runs = np.pad(self._runs, ((0, 0), (0, user + 1), (0, 0)))
        own = self._runs[:, user]
        own[:, 1:] = own[:, :-1]
        own[:, 0] = runtime, max(wclimit, SHORTEST), procs

    def outcomes(self, users: Ints, wclimits: Ints, procs: Ints) -> tuple[Floats, Floats]:
        """A row for each job: the run times that it may have, and their weights.

        The last two are failing at once and reaching the limit. None is above the limit.
        """
        past, likeness = self._runs.take(users, axis=1, mode="clip"), self._likeness
        limits = np.maximum(wclimits, SHORTEST)[:, None]
        seconds, weights = np.empty((2, len(users), likeness.runs + 2))
        scaled = past[_RUN] * (limits / np.maximum(past[_LIMIT], 1)) ** likeness.limit_power
        seconds[:, :-2] = np.minimum(np.maximum(scaled, SHORTEST), limits)
        seconds[:, -2], seconds[:, -1:] = SHORTEST, limits
        alike = np.where(past[_LIMIT] == limits, likeness.same_limit, past[_LIMIT] > 0)
        alike[past[_WIDTH] == procs[:, None]] *= likeness.same_width
        weights[:, :-2], weights[:, -2:] = alike * self._recency, (_FAILS_AT_ONCE, _RUNS_TO_LIMIT)
        return seconds, weights
