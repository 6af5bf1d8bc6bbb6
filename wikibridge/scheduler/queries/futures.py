"""Futures that the cluster's history makes plausible: how long jobs run, and which arrive."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import count
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from wikibridge.model import GPU_NAMES, Job, JobState
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.policy.run_times import Likeness, RunTimes
from wikibridge.scheduler.queries.replica import Present
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.stored import FinishedJob

FUTURES = 9
"""One more like them would fall between the first and the last of nine 80% of the time."""
LEAST_HISTORY = 50

LIKENESS = Likeness(runs=50, fading=0.96, same_limit=10.0, same_width=3.0, limit_power=0.9)
"""The long runs decide a wait, so this looks further back than the recommended policy does."""
_FRESH, _LEAST_BATCH = 600, 5
"""A user who has submitted this many jobs in this many seconds may not have finished."""
_STILL_TO_COME = (0, 1, 0, 2, 0, 0.5, 4, 1, 8)
"""In each future, the rest of such a batch, as a multiple of what has come so far."""
_DAY = 86400
_PER_STEP, _STEP_COST = 250, 5
_PACE_FROM = 5000


class Futures:
    def __init__(self, cluster: Cluster, now: int) -> None:
        self._now, history, manager = now, cluster.site.recent, cluster.name
        self._runs = [
            j for j in history if j.start and j.manager == manager and j.state != REQUEUED
        ]
        counted = cluster.table.vocabulary.counted
        self._gpu = next((name for name in GPU_NAMES if f"gres:{name}" in counted), GPU_NAMES[0])
        self.known = len(self._runs)

    def runtimes(self, jobs: Sequence[Present]) -> Generator[int, None, list[list[int]]]:
        """For each future, how long each job runs in all: longer than it has so far."""
        numbers = {user: n for n, user in enumerate(dict.fromkeys(each.job.user for each in jobs))}
        times, seen, latest = RunTimes(LIKENESS), Counter[str](), []
        for run in reversed(self._runs):
            if run.user in numbers and seen[run.user] < LIKENESS.runs:
                seen[run.user] += 1
                latest.append((numbers[run.user], run.wclimit, run.procs, run.end - run.start))
        yield from _learn(times, reversed(latest))
        rows = [(numbers[each.job.user], each.wclimit, each.procs, each.ran) for each in jobs]
        figures = np.array(rows, np.int64).reshape(-1, 4)
        # The same draws for an hour, so that asking again gives much the same answer.
        random = np.random.default_rng(self._now // 3600)
        # Over the futures, each user has every degree of luck once: batches end alike.
        degrees = random.permuted(np.tile(np.arange(FUTURES), (len(numbers), 1)), axis=1)
        luck = (degrees[figures[:, 0]] + random.random((len(jobs), FUTURES))) / FUTURES
        drawn, ran = np.empty((len(jobs), FUTURES), np.int64), figures[:, 3]

        def draw(chosen: Ints) -> Iterator[int]:
            for first in range(0, len(chosen), _PER_STEP):
                some = chosen[first : first + _PER_STEP]
                drawn[some] = _draw(times, figures[some], luck[some], random)
                yield _STEP_COST

        started = np.flatnonzero(ran)[(-ran[ran != 0]).argsort(kind="stable")]
        yield from draw(started)
        # The first jobs of a batch to finish are its shortest. Those still running tell the rest.
        likely = drawn[started, random.integers(FUTURES, size=len(started))]
        yield from _learn(times, np.column_stack((figures[started, :3], likely)).tolist())
        yield from draw(np.flatnonzero(ran == 0))
        futures: list[list[int]] = drawn.T.tolist()
        return futures

    def arrivals(
        self, future: int, present: Sequence[Present], runtimes: Sequence[int]
    ) -> Iterator[tuple[Job, int]]:
        """The jobs that are yet to come in that future, in order, each with its run time."""
        sources = self._daily(future), self._more_of_batches(future, present, runtimes)
        return heapq.merge(*sources, key=lambda arrival: arrival[0].queue_time)

    def _more_of_batches(
        self, future: int, present: Sequence[Present], runtimes: Sequence[int]
    ) -> Iterator[tuple[Job, int]]:
        """A batch that is being submitted may go on, at the pace that it has had."""
        now, pairs = self._now, zip(present, runtimes, strict=True)
        fresh = [
            (each.job, run) for each, run in pairs if now - _FRESH < each.job.queue_time <= now
        ]
        sizes = Counter(job.user for job, _ in fresh)
        batch = [(job, run) for job, run in fresh if sizes[job.user] >= _LEAST_BATCH]
        batch.sort(key=lambda pair: -pair[0].queue_time)
        for number in range(int(_STILL_TO_COME[future] * len(batch))):
            turn, place = divmod(number, len(batch))
            job, runtime = batch[place]
            delay = 1 + now - job.queue_time + turn * (1 + now - batch[-1][0].queue_time)
            again = replace(job, id=f"expected {number}", queue_time=now + delay, suspended_for=0)
            yield replace(again, state=JobState.IDLE, start_time=0, placement=()), runtime

    def _daily(self, future: int) -> Iterator[tuple[Job, int]]:
        """The jobs of the last days come again at the same time of day.

        The first future repeats the last day, the second the last two, and so on. A history that
        is shorter than a day is not repeated: a burst says nothing of the days to come.
        """
        days = (self._now - self._runs[0].queue_time) // _DAY
        if days < 1:
            return
        period = (future % days + 1) * _DAY
        again = [run for run in self._runs if self._now - period < run.queue_time <= self._now]
        again.sort(key=attrgetter("queue_time"))
        for turn in count(1) if again else ():
            for number, run in enumerate(again):
                arrives = run.queue_time + turn * period
                job = replace(
                    run.as_job(self._gpu), id=f"expected {turn}.{number}", queue_time=arrives
                )
                yield job, max(min(run.end - run.start, run.wclimit), 1)

    def pace(self, jobs: Sequence[JobRecord]) -> float:
        """The part of their limits that these jobs will use, going by their users' last runs."""
        runs, by_user = self._runs[-_PACE_FROM:], defaultdict[str, list[FinishedJob]](list)
        for run in runs:
            by_user[run.user].append(run)
        work = Counter[str]()
        for record in jobs:
            work[record.job.user] += record.shape.procs * record.wclimit
        anyone = _part_used(runs)
        own = {user: _part_used(by_user[user][-LIKENESS.runs :]) for user in work.keys() & by_user}
        used = sum(amount * own.get(user, anyone) for user, amount in work.items())
        return used / work.total() if work.total() else anyone


def _learn(times: RunTimes, runs: Iterable[Sequence[int]]) -> Iterator[int]:
    for number, run in enumerate(runs, 1):
        times.learn(*run)
        if not number % _PER_STEP:
            yield _STEP_COST


def _draw(times: RunTimes, figures: Ints, luck: Floats, random: np.random.Generator) -> Floats:
    """For each job and future, the run time that stands at that part of its distribution."""
    users, limits, procs, ran = figures.T
    seconds, weights = times.outcomes(users, limits, procs)
    rows, drawn = np.arange(len(figures)), np.empty(luck.shape)
    for future, parts in enumerate(luck.T):
        # What no earlier run foretells may end at any time that is left.
        seconds[:, -1] = ran + np.maximum(limits - ran, 1) * (1 - random.random(len(rows)))
        order = seconds.argsort(axis=1)
        ranked = np.take_along_axis(seconds, order, 1)
        mass = (np.take_along_axis(weights, order, 1) * (ranked > ran[:, None])).cumsum(axis=1)
        picks = (mass > parts[:, None] * mass[:, -1:]).argmax(axis=1)
        drawn[:, future] = np.minimum(np.ceil(ranked[rows, picks]), limits)
    return drawn


def _part_used(runs: Sequence[FinishedJob]) -> float:
    used = sum(run.procs * (run.end - run.start) for run in runs)
    return min(used / max(sum(run.procs * run.wclimit for run in runs), 1), 1)
