"""What a user's latest runs say about how long their next job will run."""

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints

REMEMBERED_RUNS = 12
SHORTEST = 10
"""Shorter runs count as this many seconds."""

_RECENCY = 0.8 ** np.arange(REMEMBERED_RUNS)
_SAME_LIMIT = 4.0
_SAME_WIDTH = 3.0
_LIMIT_POWER = 0.3
"""A run under another limit is scaled to this one, though by much less than their ratio."""
_FAILS_AT_ONCE = 0.015
_RUNS_TO_LIMIT = 0.3
"""The weights of two outcomes that every job is given, whatever its user has done so far."""

_RUN, _LIMIT, _WIDTH = range(3)


class RunTimes:
    def __init__(self) -> None:
        self._runs = np.zeros((3, 1, REMEMBERED_RUNS))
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
        past = self._runs.take(users, axis=1, mode="clip")
        limits = np.maximum(wclimits, SHORTEST)[:, None]
        seconds, weights = np.empty((2, len(users), REMEMBERED_RUNS + 2))
        scaled = past[_RUN] * (limits / np.maximum(past[_LIMIT], 1)) ** _LIMIT_POWER
        seconds[:, :-2] = np.minimum(np.maximum(scaled, SHORTEST), limits)
        seconds[:, -2], seconds[:, -1:] = SHORTEST, limits
        alike = np.where(past[_LIMIT] == limits, _SAME_LIMIT, past[_LIMIT] > 0)
        alike[past[_WIDTH] == procs[:, None]] *= _SAME_WIDTH
        weights[:, :-2], weights[:, -2:] = alike * _RECENCY, (_FAILS_AT_ONCE, _RUNS_TO_LIMIT)
        return seconds, weights
