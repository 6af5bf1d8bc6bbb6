"""Maui's backfill policies: the order in which to try the jobs behind the blocked ones.

All go through the gaps as Maui does, the shortest (and so the widest) first.
"""

import numpy as np

from wikibridge.config.parameters.policy import QueueSettings
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.interfaces import Backfill, Gap, JobColumns


def _window(jobs: JobColumns, gap: Gap) -> Ints:
    """The number of the first gap that is long enough for each job."""
    windows = gap.windows()
    # NumPy sorts short integers in linear time.
    return windows.searchsorted(jobs.duration).astype(np.min_scalar_type(len(windows)))


def _worth(jobs: JobColumns, metric: str) -> Floats:
    size = np.ones(len(jobs))
    if metric.startswith("PROC"):
        size = size * jobs.procs
    elif metric.startswith("PE"):
        size = jobs.equivalents
    elif metric == "NODES":
        size = size * np.maximum(jobs.nodes, 1)
    return size * jobs.duration if metric.endswith("SECONDS") else size


class FirstFit:
    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        return _window(jobs, gap).argsort(kind="stable")


class BestFit:
    def __init__(self, metric: str) -> None:
        self._metric = metric

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        return np.lexsort((-_worth(jobs, self._metric), _window(jobs, gap)))


class Greedy:
    """Leads with the set of jobs that is worth the most in the first gap that any job fits."""

    _MOST_CELLS = 2_000_000

    def __init__(self, metric: str, most_jobs: int) -> None:
        self._metric, self._most_jobs = metric, most_jobs

    def backfill(self, jobs: JobColumns, gap: Gap) -> Ints:
        window = _window(jobs, gap)
        most = min(self._most_jobs, 500, self._MOST_CELLS // (gap.procs + 1) + 1)
        first = (window == window.min()).nonzero()[0][:most]
        worth, procs = _worth(jobs, self._metric).take(first), jobs.procs.take(first)
        later = np.ones(len(jobs), np.bool_)
        later[first.take(_knapsack(worth, procs, gap.procs))] = False
        return np.lexsort((window, later))


def _knapsack(worth: Floats, procs: Ints, free: int) -> Ints:
    """The most valuable set that fits; among equals, the one with the earlier jobs."""
    if procs.sum() <= free:
        return np.arange(len(procs))
    best = np.zeros(free + 1)
    improves = np.zeros((len(procs), free + 1), np.bool_)
    for job, (value, width) in enumerate(zip(worth.tolist(), procs.tolist(), strict=True)):
        with_it = best[: free + 1 - width] + value
        improves[job, width:] = with_it > best[width:]
        np.maximum(best[width:], with_it, out=best[width:])
    chosen = []
    for job in reversed(range(len(procs))):
        if improves[job, free]:
            chosen.append(job)
            free -= int(procs[job])
    return np.array(chosen, np.int64)


def built_in_backfill(settings: QueueSettings) -> Backfill:
    if settings.backfill == "BESTFIT":
        return BestFit(settings.backfill_metric)
    if settings.backfill == "GREEDY":
        return Greedy(settings.backfill_metric, settings.backfill_max_schedules)
    return FirstFit()
