"""Goes through jobs in order, dropping at once all those that one refusal also covers."""

from collections.abc import Callable, Iterator

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints, Mask
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.usage import METRICS

_ROWS_PER_TRY = 3200
"""Pruning this many rows takes about as long as trying one job."""

_AMOUNTS: tuple[Callable[[Jobs], int | Ints | Floats], ...] = (
    lambda jobs: 1,
    lambda jobs: jobs.procs,
    lambda jobs: jobs.nodes,
    lambda jobs: jobs.procs * jobs.wclimit.astype(np.float64),
    lambda jobs: jobs.equivalents,
    lambda jobs: jobs.wclimit,
    lambda jobs: jobs.memory,
    lambda jobs: jobs.equivalents * jobs.wclimit,
)
"""By metric of a limit, and last in equivalent-seconds, for the bank."""
PES = -1


def amounts_of(jobs: Jobs, metric: int) -> int | Ints | Floats:
    """What starting each job would add to a metric."""
    if metric >= len(METRICS):
        return jobs.limited_gres(metric - len(METRICS))
    return _AMOUNTS[metric](jobs)


class Headroom:
    """What refusals have shown to be left under each profile's limits."""

    def __init__(self) -> None:
        self._room: dict[int, Floats] = {}

    def __bool__(self) -> bool:
        return bool(self._room)

    def note(self, profile: int, metric: int, room: float) -> None:
        self._wide(metric, profile + 1)[profile] = room

    def _wide(self, metric: int, profiles: int) -> Floats:
        room = self._room.get(metric, np.zeros(0))
        if len(room) < profiles:
            room = self._room[metric] = np.concatenate((room, np.full(2 * profiles, np.inf)))
        return room

    def allows(self, jobs: Jobs) -> Mask:
        profiles, allowed = jobs.column(queue.PROFILE), np.ones(len(jobs), np.bool_)
        for metric in list(self._room):
            room = self._wide(metric, int(profiles.max(initial=0)) + 1)
            allowed &= room.take(profiles) >= amounts_of(jobs, metric)
        return allowed


class Pruner:
    def __init__(self, jobs: Jobs, headroom: Headroom) -> None:
        self._jobs, self._next, self.headroom = jobs, 0, headroom
        self._refusals = 0
        self._wasted = 0
        if headroom:
            self.keep(headroom.allows)

    def __iter__(self) -> Iterator[JobRecord]:
        while self._next < len(self._jobs.rows):
            self._next += 1
            yield self._jobs.record(self._next - 1)

    def keep(self, test: Callable[[Jobs], Mask]) -> int:
        """Return how many were dropped."""
        rest = self._jobs.after(self._next)
        if not len(rest.rows):
            return 0
        self._jobs, self._next = rest.subset(test(rest).nonzero()[0]), 0
        return len(rest.rows) - len(self._jobs.rows)

    def over_limit(self, record: JobRecord, metric: int, room: float) -> None:
        self.headroom.note(record.context.profile.number, metric, room)
        self._refusals += 1
        # Prune for many profiles at once, and the more of them the longer the queue.
        if self._refusals >= 4 + (len(self._jobs.rows) - self._next) // 200:
            self._refusals = 0
            self.keep(self.headroom.allows)

    def drop_like(
        self,
        record: JobRecord,
        tasks: int,
        duration: int,
        wclimit: int,
        same_credentials: bool = False,
    ) -> None:
        """Drop the jobs of this one's kind and sizes that are at least as wide and as long."""

        def unlike(jobs: Jobs) -> Mask:
            like: Mask = jobs.column(queue.KIND) == record.shape.kind ^ record.context.kind
            if same_credentials:
                like &= jobs.column(queue.PROFILE) == record.profile.number
            for column, least in enumerate((tasks, *record.shape.sizes[1:]), queue.SIZES):
                # Every job has at least one task and one processor, and no less than 0 of the rest.
                if least > (column <= queue.SIZES + 1):
                    like &= jobs.column(column) >= least
            if duration > 1:
                like &= jobs.duration >= duration
            if wclimit > 1:
                like &= jobs.wclimit >= wclimit
            return ~like

        self._drop(unlike)

    def drop_same_quotas(self, record: JobRecord, duration: int = 0) -> None:
        """Drop the jobs that draw what this one does, for at least as long."""
        quotas = hash(record.job.quotas)
        self._drop(lambda jobs: (jobs.column(queue.QUOTAS) != quotas) | (jobs.duration < duration))

    def drop(self, covered: Callable[[Jobs], Mask]) -> None:
        self._drop(lambda jobs: ~covered(jobs))

    def _drop(self, keep: Callable[[Jobs], Mask]) -> None:
        # Where jobs have little in common, pruning costs more than it saves: do it less often.
        if self._wasted > 0:
            self._wasted -= 1
        else:
            self._wasted = (len(self._jobs.rows) - self._next) // _ROWS_PER_TRY - self.keep(keep)
