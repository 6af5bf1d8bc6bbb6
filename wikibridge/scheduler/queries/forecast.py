"""When waiting jobs will start: on limits, and in all likelihood.

The cluster is copied into a `replica`, which is played forward by the real scheduler. In one play
every job runs to its limit and none arrives. In up to nine more, run times and arrivals are drawn
from the history (`futures`), and their median is the likely start. What is too far
off for the asker's `effort` is estimated by `turns`.

A `Forecast` serves all who ask. Its plays go only as far as someone has needed, one cycle a step.
"""

from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from itertools import islice
from statistics import median
from typing import NamedTuple

import numpy as np

from wikibridge.control.views import LikelyStart
from wikibridge.model import Job
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.queries.dry_run import catch_up
from wikibridge.scheduler.queries.effort import Budget, Effort, Steps
from wikibridge.scheduler.queries.futures import FUTURES, LEAST_HISTORY, Futures
from wikibridge.scheduler.queries.line import Line
from wikibridge.scheduler.queries.playback import Playback
from wikibridge.scheduler.queries.replica import NewScheduler, Original
from wikibridge.scheduler.queries.turns import Turns, in_steps
from wikibridge.scheduler.state.jobs import JobRecord

MOST_RUNNING = 2000
MOST_WAITING = 1000
MOST_CYCLES = 3000
"""With the two above, the bounds of one play."""

_CHANGES_PER_STEP, _PACE_SAMPLE = 50, 1000
WIDENING = 3
"""The real future strays from one drawn future by this factor, and from n by its nth root."""
BATCH, _MOST_STRETCH = 50, 4
"""A long queue is mostly a few batches, which may fail at once as their users' last runs did not.
So the range reaches down as far again, in ratio, for each so many jobs ahead."""


class Outlook(NamedTuple):
    start: int | None
    """On limits. None if it cannot be known; `basis` then says why."""
    basis: str
    jobs_ahead: int = 0
    nodes: tuple[str, ...] = ()
    likely: LikelyStart | None = None
    likely_basis: str = ""


class _Play:
    def __init__(
        self, building: Generator[int, None, Playback], arrivals: Iterator[tuple[Job, int]]
    ) -> None:
        self.playback: Playback | None = None
        self.ran_out = False
        """Nothing more would ever have happened in it."""
        self.steps = self._run(building, arrivals)

    def _run(
        self, building: Generator[int, None, Playback], arrivals: Iterator[tuple[Job, int]]
    ) -> Iterator[int]:
        playback = self.playback = yield from building
        for _ in range(MOST_CYCLES):
            yield from playback.step_in_parts(_CHANGES_PER_STEP)
            if playback.arrived == len(playback.jobs) and (arrival := next(arrivals, None)):
                playback.add(*arrival)
            if not playback.advance():
                self.ran_out = True
                return
            yield 1

    def start(self, job: str) -> int:
        """0 until the job has started or resumed."""
        return self.playback.starts[self.playback.index[job]] if self.playback else 0

    def nodes(self, job: str) -> tuple[str, ...]:
        assert self.playback
        return tuple(share.node for share in self.playback.jobs[self.playback.index[job]].placement)

    @property
    def reached(self) -> int:
        return self.playback.now if self.playback else 0


class Forecast:
    """For one cluster, as it stood at one moment. `newcomer` is a job that might be submitted."""

    def __init__(
        self, cluster: Cluster, new: NewScheduler, newcomer: JobRecord | None = None
    ) -> None:
        self.cluster, self.now, self.spent, self._new = cluster, cluster.now, 0, new
        self.changes, self.policy = cluster.changes, cluster.policy
        self.failed = False
        """A step has raised, so what is left of the plays and the count cannot be trusted."""
        self._newcomer, self._line = newcomer, Line(catch_up(cluster, cluster.now))
        self._turns = Turns(cluster, self._line.jobs)
        self._counting = self._turns.steps()
        self._played: dict[str, int] = {}
        """The jobs in the plays, each with how many are ahead of it."""
        self._on_limits: _Play | None = None
        self._likely: list[_Play] = []
        self._drawing: Iterator[int] = iter(())
        self._copying = self._copy([newcomer] if newcomer else [])

    @cached_property
    def _futures(self) -> Futures:
        return Futures(self.cluster, self.now)

    @cached_property
    def _pace(self) -> float:
        started, waiting = self.cluster.started.values(), self._line.jobs
        stride = (len(started) + len(waiting)) // _PACE_SAMPLE + 1
        some = waiting.subset(np.arange(-len(started) % stride, len(waiting), stride))
        return self._futures.pace([*islice(started, 0, None, stride), *some.records()])

    def covers(self, record: JobRecord) -> bool:
        """False for a job that has arrived, or been released, since."""
        if record.job.id in self._played or record.job.id in self._turns.starts:
            return True
        return self._line.place(record, -1) >= max(self._turns.passed, len(self._played))

    def _copy(self, newcomers: Sequence[JobRecord]) -> Iterator[int]:
        cluster, front = self.cluster, list[JobRecord]()
        if len(cluster.started) > MOST_RUNNING:
            return
        for _, lot in in_steps(cluster, self._line.jobs):
            front += lot
            yield 1
            if len(front) >= MOST_WAITING:
                break
        front = [record for record in front[:MOST_WAITING] if record.row >= 0 and not record.run]
        self._played, ahead = dict.fromkeys(cluster.started, 0), 0
        for record in (*front, *newcomers):
            self._played[record.job.id] = ahead
            ahead += not record.barrier
        original = Original(cluster, [*sorted(front, key=lambda record: record.row), *newcomers])
        limits = [each.wclimit for each in original.jobs]
        self._on_limits = _Play(original.replica(self._new, limits), iter(()))
        self._drawing = self._draw_futures(original)
        yield 1 + len(limits) // 100

    def _draw_futures(self, original: Original) -> Iterator[int]:
        futures = yield from self._futures.runtimes(original.jobs)
        self._likely = [
            _Play(
                original.replica(self._new, runtimes),
                self._futures.arrivals(number, original.jobs, runtimes),
            )
            for number, runtimes in enumerate(futures)
        ]

    def _spend(self, steps: Iterator[int], budget: Budget, overdraw: bool = False) -> bool:
        cost = budget.take(steps, overdraw)
        self.spent += cost
        return bool(cost)

    def _play(self, play: _Play, job: str, effort: Effort) -> Steps[int]:
        while not play.start(job) and self._spend(play.steps, effort.playing):
            yield
        return play.start(job)

    def outlook(
        self, record: JobRecord, reason: str, effort: Effort, not_before: int = 0
    ) -> Steps[Outlook]:
        """`reason` is why it waits now, which is all there is to say if it never starts."""
        job = record.job.id
        while not self._on_limits and self._spend(self._copying, effort.playing):
            yield
        play = self._on_limits if job in self._played else None
        if play and (start := (yield from self._play(play, job, effort))):
            basis = "the queue played forward, with every job running to its limit"
            found = Outlook(
                start, reason if record.run else basis, self._played[job], play.nodes(job)
            )
        elif record.run or (play and play.ran_out):
            return Outlook(None, reason)
        else:
            found = yield from self._count(record, reason, effort)
            if found.start is None:
                return found
            start = max(found.start, play.reached if play else 0, not_before)
        # An older forecast, or a count, may name a time that has come though the job still waits.
        start = max(start, self.cluster.now)
        likely, likely_basis = yield from self._guess(record, start, found.jobs_ahead, effort)
        return Outlook(start, found.basis, found.jobs_ahead, found.nodes, likely, likely_basis)

    def _count(self, record: JobRecord, reason: str, effort: Effort) -> Steps[Outlook]:
        turns, cluster, job = self._turns, self.cluster, record.job
        place = self._line.place(record, len(self._line))
        while job.id not in turns.starts and turns.passed <= place:
            # Every job gets an answer, so a sample is counted whatever it costs.
            if not self._spend(self._counting, effort.counting, not turns.tells_of(place)):
                break
            yield
        # Turns know nothing of a plugin's rule.
        plugins = cluster.policy.plugins
        if plugins.rules and plugins.check(job, cluster.now, cluster.accounting.running):
            return Outlook(None, reason)
        if job.id in turns.starts:
            start, ahead = turns.starts[job.id], turns.ahead[job.id]
        elif record is self._newcomer and turns.passed == place:
            return Outlook(turns.at_the_back(record), _rough(len(turns.starts)), len(turns.starts))
        elif turns.passed > place or (later := turns.beyond(record, place)) is None:
            return Outlook(None, reason)
        else:
            start, ahead = later, turns.ahead_of(place)
        basis = _rough(ahead)
        if job.id not in turns.starts and ahead > len(turns.starts):
            basis += f", extrapolated from the first {len(turns.starts)}"
        # A count may not see what keeps the job waiting, but nothing will change before this.
        if start <= cluster.now and (start := cluster.accounting.next_deadline) >= FOREVER:
            return Outlook(None, reason)
        yield
        return Outlook(start, basis, ahead)

    def _guess(
        self, record: JobRecord, on_limits: int, ahead: int, effort: Effort
    ) -> Steps[tuple[LikelyStart | None, str]]:
        job, known = record.job.id, self._futures.known
        if known < LEAST_HISTORY:
            finished = f"{known} finished job{'s' * (known != 1)}"
            return None, f"too little history: {finished}, and {LEAST_HISTORY} are needed"
        # Nothing that ends early brings a start date forward.
        ready, starts, not_by = max(self.cluster.now, record.job.start_date), [], 0
        if job in self._played:
            while self._spend(self._drawing, effort.playing):
                yield
            for play in self._likely:
                if start := (yield from self._play(play, job, effort)):
                    starts.append(max(start, ready))
                else:
                    not_by = max(not_by, play.reached)
        rough = len(starts) < FUTURES
        basis = f"{'roughly, from' if rough else 'from'} the last {known:,} finished jobs"
        starts = starts or [max(ready + int((on_limits - ready) * self._pace), not_by)]
        middle, low, high = _spread([start - ready for start in starts], ahead)
        high = max(ready + high, not_by)
        # Where no future is later than the start on limits, nothing suggests that one could be.
        if not rough and max(starts) <= on_limits:
            high = min(high, on_limits)
        return LikelyStart(ready + middle, ready + low, high, rough), basis


def _rough(ahead: int) -> str:
    return f"a rough count of running jobs, limits and the {ahead} waiting ahead of it"


def _spread(waits: list[int], ahead: int) -> tuple[int, int, int]:
    """The median, which has the least absolute error, and the range."""
    middle, widening = median(waits), WIDENING ** (1 / len(waits))
    low = middle and middle * (min(waits) / middle) ** min(1 + ahead / BATCH, _MOST_STRETCH)
    return int(middle), int(low / widening), int(max(waits) * widening)
