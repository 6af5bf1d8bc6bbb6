"""Numbers the different things that waiting jobs ask of nodes, whoever asks and for how long."""

import numpy as np

from wikibridge.scheduler.arrays import Ints, grown
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Sizes

_NO_JOBS: Ints = np.zeros((1 + len(Sizes._fields), 0), np.int64)


class Footprints:
    """Jobs with one footprint fit in the same places. A long queue has far fewer than jobs."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Sizes], int] = {}
        self._by_kind: dict[int, tuple[Ints, int]] = {}
        """A column for each: its number and then its sizes. And how many columns are filled."""

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, record: JobRecord) -> int:
        kind, sizes = key = record.shape.kind ^ record.context.kind, record.shape.sizes
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self._numbers)
            columns, count = self._by_kind.get(kind, (_NO_JOBS, 0))
            if count == columns.shape[1]:
                columns = grown(columns, 0, count + 1)
            columns[:, count] = number, *sizes
            self._by_kind[kind] = columns, count + 1
        return number

    def of_kind(self, record: JobRecord) -> int:
        """How many differ from the job's only in their sizes."""
        return self._by_kind.get(record.shape.kind ^ record.context.kind, (_NO_JOBS, 0))[1]

    def no_smaller(self, record: JobRecord, tasks: int) -> Ints:
        """Those that would not fit if the job did not with this many tasks."""
        columns, count = self._by_kind.get(record.shape.kind ^ record.context.kind, (_NO_JOBS, 0))
        least = np.array((0, tasks, *record.shape.sizes[1:]))[:, None]
        return columns[0, :count].compress(np.logical_and.reduce(columns[:, :count] >= least))
