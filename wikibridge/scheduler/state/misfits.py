"""Remembers which jobs were found not to fit, so that their like need not be tried."""

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, Ints, Mask, row_views
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.footprints import Footprints
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import Jobs

ROWS_PER_TRY = 3200
"""Pruning this many rows takes about as long as trying one job."""


class Misfits:
    """What failures have shown not to fit: for each footprint, from what length on."""

    def __init__(self, footprints: Footprints) -> None:
        self._footprints, self._wasted = footprints, 0
        self._from: Ints | None = None
        """A row of durations and one of limits."""
        self._cells: list[memoryview] = []
        self._by_duration = False

    def __bool__(self) -> bool:
        return self._from is not None

    def note(self, record: JobRecord, tasks: int, duration: int, wclimit: int) -> None:
        """Add the jobs of this one's kind and sizes that are at least as wide and as long."""
        # Where jobs have little in common, this costs more than it saves: do it less often.
        if self._wasted > 0:
            self._wasted -= 1
            return
        added = self.add(self._footprints.no_smaller(record, tasks), duration, wclimit)
        self._wasted = self._footprints.of_kind(record) // ROWS_PER_TRY - added

    def add(self, like: Ints, duration: int, wclimit: int) -> int:
        """Return for how many of these footprints that is news."""
        if self._from is None or self._from.shape[1] <= len(self._footprints):
            # The last column stands for the footprints that come later.
            known, self._from = self._from, np.full((2, len(self._footprints) + 1), FOREVER)
            if known is not None:
                self._from[:, : known.shape[1]] = known
            self._cells = row_views(self._from)
        durations, wclimits = self._from[0], self._from[1]
        wider = wclimits.take(like) >= wclimit
        if duration:
            self._by_duration = True
            wider &= durations.take(like) >= duration
        like = like.compress(wider)
        durations[like], wclimits[like] = duration, wclimit
        return len(like)

    def has(self, record: JobRecord) -> bool:
        if not self._cells or (number := record.footprint) >= len(self._cells[0]):
            return False
        return (
            record.wclimit >= self._cells[1][number] and record.duration >= self._cells[0][number]
        )

    def allows(self, jobs: Jobs) -> Mask:
        assert self._from is not None
        footprints = jobs.column(queue.FOOTPRINT)
        allowed: Mask = jobs.wclimit < self._from[1].take(footprints, mode="clip")
        if self._by_duration:
            allowed |= jobs.duration < self._from[0].take(footprints, mode="clip")
        return allowed
