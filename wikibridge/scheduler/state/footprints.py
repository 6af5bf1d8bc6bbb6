"""Numbers the different things that waiting jobs ask of nodes, whoever asks and for how long."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from wikibridge.scheduler.arrays import PLENTY, Ints, Mask, grown
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Sizes

_MOST_CELLS = 10_000
_MOST_KEPT, _LONGEST_KEPT = 4000, 250


def kind_of(record: JobRecord) -> int:
    """Equal for jobs that differ only in their sizes, their length and their limits."""
    return record.shape.kind ^ record.context.kind


class _Columns:
    """A table that grows by a column at a time."""

    def __init__(self) -> None:
        self._table: Ints = np.zeros((0, 0), np.int64)
        self.filled = self._table

    def add(self, *column: int) -> None:
        rows, count = self.filled.shape
        if count == self._table.shape[1]:
            self._table = grown(self._table, len(column) - rows, count + 1)
        self._table[:, count] = column
        self.filled = self._table[:, : count + 1]


class _Sizes:
    """Some footprints by their tasks, processors and memory, of which there are fewer still."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], int] = {}
        self.distinct, self.members = _Columns(), _Columns()

    def add(self, number: int, *sizes: int) -> None:
        if sizes not in self._places:
            self._places[sizes] = len(self._places)
            self.distinct.add(*sizes)
        self.members.add(number, self._places[sizes])


class Footprints:
    """Jobs with one footprint fit in the same places. A long queue has far fewer than jobs."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, Sizes], int] = {}
        self._by_kind = defaultdict[int, _Columns](_Columns)
        self._no_smaller: dict[tuple[int, int], tuple[int, Ints]] = {}
        """By footprint and tasks: how many of its kind there were, and the answer."""
        self._by_context = defaultdict[int, _Sizes](_Sizes)

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, record: JobRecord) -> int:
        kind, sizes = key = kind_of(record), record.shape.sizes
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = len(self._numbers)
            self._by_kind[kind].add(number, *sizes)
            # A task with a layout may span nodes, so no one node's room tells anything.
            tasks = 0 if record.shape.layout else sizes.tasks
            self._by_context[record.context.kind].add(number, tasks, sizes.procs, sizes.memory)
        return number

    def of_kind(self, record: JobRecord) -> int:
        """How many differ from the job's only in their sizes."""
        return self._by_kind[kind_of(record)].filled.shape[1]

    def having(self, kinds: Iterable[int]) -> Mask:
        """By number, whether each is of one of these kinds."""
        found = np.zeros(len(self), np.bool_)
        for kind in kinds:
            if kind in self._by_kind:
                found[self._by_kind[kind].filled[:1]] = True
        return found

    def no_smaller(self, record: JobRecord, tasks: int) -> Ints:
        """Those that would not fit if the job did not with this many tasks."""
        columns = self._by_kind[kind_of(record)].filled
        if not columns.size:
            return np.zeros(0, np.int64)
        count, key = columns.shape[1], (record.footprint, tasks)
        if (known := self._no_smaller.get(key)) and known[0] == count:
            return known[1]
        least = np.array((0, tasks, *record.shape.sizes[1:]))[:, None]
        numbers: Ints = columns[0].compress((columns >= least).all(axis=0))
        if len(self._no_smaller) >= _MOST_KEPT:
            self._no_smaller.clear()
        if len(numbers) <= _LONGEST_KEPT:
            self._no_smaller[key] = count, numbers
        return numbers

    def too_large(self, record: JobRecord, procs: Ints, memory: Ints) -> Ints:
        """Those with the job's access whose tasks do not fit in what these nodes have free."""
        sizes = self._by_context[record.context.kind]
        columns = sizes.distinct.filled
        if not columns.size or columns.shape[1] * len(procs) > _MOST_CELLS:
            return np.zeros(0, np.int64)
        (tasks, task_procs, task_memory), (numbers, places) = columns, sizes.members.filled
        room = procs[:, None] // np.maximum(task_procs, 1)
        by_memory = np.maximum(memory, 0)[:, None] // np.maximum(task_memory, 1)
        np.minimum(room, np.where(task_memory > 0, by_memory, PLENTY), out=room)
        found: Ints = numbers.compress((room.sum(axis=0) < tasks).take(places))
        return found
