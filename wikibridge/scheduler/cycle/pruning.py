"""Goes through jobs in order, dropping at once all those that one refusal also covers."""

from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints, Mask
from wikibridge.scheduler.cycle.leeway import Leeway
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.misfits import ROWS_PER_TRY, Misfits
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.usage import METRICS

_AHEAD = 48
_NOT_WORTH_PRUNING = 1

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


class SetAside:
    """Jobs that a refusal covers for as long as its cause lasts, which a start may end."""

    def __init__(self, rows: int) -> None:
        self._size = rows
        self._by_cause: dict[Hashable, list[Ints]] = {}
        self.rows: Mask | None = None
        """By row of the queue, once there have been any."""
        self.returns = 0
        """How often some have been brought back."""

    def add(self, cause: Hashable, rows: Ints) -> None:
        if self.rows is None:
            self.rows = np.zeros(self._size, np.bool_)
        self.rows[rows] = True
        self._by_cause.setdefault(cause, []).append(rows)

    def bring_back(self, cause: Hashable) -> None:
        """Those that another cause covers too will be refused again."""
        for rows in self._by_cause.pop(cause, ()):
            assert self.rows is not None
            self.rows[rows] = False
            self.returns += 1


class Pruner:
    """Looks a little way ahead at a time, so that a refusal does not cost a pass over the queue."""

    def __init__(
        self, parts: Iterable[Jobs], headroom: Headroom, misfits: Misfits, aside: SetAside
    ) -> None:
        """The parts follow each other. `keep` and the `drop`s may reach only the present one."""
        self._parts = iter(parts)
        self._jobs, self._next = next(self._parts), 0
        self._headroom, self.misfits, self._aside = headroom, misfits, aside
        self._span, self._wasted = _AHEAD, 0
        self.leeway: Leeway | None = None
        """If it is given, jobs that it rules out are dropped from the next look ahead on."""

    def __iter__(self) -> Iterator[JobRecord]:
        while self._next < len(self._jobs.rows) or self._next_part():
            jobs, (positions, end) = self._jobs, self._look_ahead()
            aside, returns = self._aside, self._aside.returns
            for position in positions:
                self._next, record = position + 1, jobs.record(position)
                if aside.rows is not None and aside.rows[record.row]:
                    continue
                if not self.misfits.has(record):
                    yield record
                    if self._jobs is not jobs or aside.returns != returns:
                        break
            else:
                self._next = end

    def _next_part(self) -> bool:
        if jobs := next(self._parts, None):
            self._jobs, self._next = jobs, 0
        return bool(jobs)

    def _look_ahead(self) -> tuple[Iterable[int], int]:
        """The positions of the next few jobs that are left, and where to go on after them."""
        first = self._next
        end = min(first + self._span, len(self._jobs.rows))
        if end <= _AHEAD:
            return range(first, end), end
        ahead = self._jobs.between(first, end)
        left = self.misfits.allows(ahead).nonzero()[0] if self.misfits else np.arange(end - first)
        if self._aside.rows is not None:
            left = left.compress(~self._aside.rows.take(ahead.rows.take(left)))
        if self.leeway:
            left = left.compress(self.leeway.allows(ahead.subset(left)))
        if self._headroom:
            left = left.compress(self._headroom.allows(ahead.subset(left)))
        if len(left) > _AHEAD:
            left, end = left[:_AHEAD], first + left.item(_AHEAD)
        self._span = 2 * (end - first)
        return (left + first).tolist(), end

    @property
    def has_far_to_go(self) -> bool:
        return len(self._jobs.rows) - self._next > 2 * _AHEAD

    def keep(self, test: Callable[[Jobs], Mask]) -> int:
        """Return how many were dropped."""
        rest = self._jobs.between(self._next, len(self._jobs.rows))
        if not len(rest.rows):
            return 0
        self._jobs, self._next = rest.where(test(rest)), 0
        return len(rest.rows) - len(self._jobs.rows)

    def over_limit(self, record: JobRecord, metric: int, room: float) -> None:
        self._headroom.note(record.context.profile.number, metric, room)

    def drop_like(self, record: JobRecord, tasks: int, duration: int, wclimit: int) -> None:
        """Drop the jobs of this one's kind and sizes that are at least as wide and as long."""
        if len(self._jobs.rows) - self._next > _NOT_WORTH_PRUNING:
            self.misfits.note(record, tasks, duration, wclimit)

    def drop_same(self, record: JobRecord, duration: int, wclimit: int) -> None:
        """Drop the jobs with this one's footprint and credentials that are at least as long."""

        def same(jobs: Jobs) -> Mask:
            like: Mask = jobs.column(queue.FOOTPRINT) == record.footprint
            like &= jobs.column(queue.PROFILE) == record.profile.number
            like &= (jobs.duration >= duration) & (jobs.wclimit >= wclimit)
            return like

        self.drop(same)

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
            self._wasted = (len(self._jobs.rows) - self._next) // ROWS_PER_TRY - self.keep(keep)
