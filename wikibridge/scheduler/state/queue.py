"""The waiting jobs, in columns, in order of arrival."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from wikibridge.model import Job
from wikibridge.scheduler.arrays import FOREVER, Floats, Ints, least, row_views, widened
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import SIZE_COUNT
from wikibridge.scheduler.state.stored import Marks

(
    READY_AT,
    SINCE,
    BYPASS,
    SYSTEM_PRIORITY,
    RELATIVE_PRIORITY,
    PROFILE,
    USER,
    LANE,
    KIND,
    WCLIMIT,
    PROCS,
    NODES,
    MEMORY,
    DISK,
    SWAP,
    SIZES,
) = range(16)
WIDTH = SIZES + SIZE_COUNT


def row_of(
    entry: Entry, marks: Marks | None, ready_at: int, since: int, bypass: int
) -> tuple[int, ...]:
    standing, shape = entry.standing, entry.shape
    system, relative = (marks.system_priority, marks.relative_priority) if marks else (None, 0)
    return (
        *(ready_at, since, bypass, -1 if system is None else system, relative),
        *(standing.profile.number, standing.profile.user_number, standing.lane_number),
        *(shape.kind ^ standing.kind, entry.wclimit, *shape.totals, *shape.sizes),
    )


class Queue:
    def __init__(self) -> None:
        self.entries: list[Entry | None] = []
        self.table: Ints = np.zeros((WIDTH, 0), np.int64)
        self.count = 0
        self.adjusted = False
        """Whether any job has ever had its priority set by hand."""
        self._cells = row_views(self.table)

    def put(self, entry: Entry, marks: Marks | None, ready_at: int, since: int) -> None:
        bypass = 0
        if entry.row < 0:
            entry.row = len(self.entries)
            if entry.row == self.table.shape[1]:
                self._use(widened(self.table, entry.row * 3 // 2 + 64))
            self.entries.append(entry)
            self.count += 1
        else:
            bypass = self._cells[BYPASS][entry.row]
        self.table[:, entry.row] = row_of(entry, marks, ready_at, since, bypass)
        if marks and (marks.system_priority is not None or marks.relative_priority):
            self.adjusted = True

    def _use(self, table: Ints) -> None:
        self.table, self._cells = table, row_views(table)

    def get(self, entry: Entry, column: int) -> int:
        return self._cells[column][entry.row]

    def set_aside(self, entry: Entry) -> None:
        """Keep the job's place, but offer it to no pass."""
        self._cells[READY_AT][entry.row] = FOREVER

    def remove(self, entry: Entry) -> None:
        if entry.row >= 0:
            self.set_aside(entry)
            self.entries[entry.row], entry.row = None, -1
            self.count -= 1

    def tidy(self) -> None:
        """Close the gaps once they are many. This renumbers the rows."""
        if len(self.entries) > self.count * 3 // 2 + 256:
            live = [entry for entry in self.entries if entry]
            kept = self.table.take([entry.row for entry in live], axis=1)
            self._use(widened(kept, len(live) * 3 // 2 + 320))
            for row, entry in enumerate(live):
                entry.row = row
            self.entries = list(live)

    def ready(self, now: int) -> Ints:
        return (self.table[READY_AT, : len(self.entries)] <= now).nonzero()[0]

    def next_ready(self, now: int) -> int:
        times = self.table[READY_AT, : len(self.entries)]
        return least(times.compress(times > now))


class JobColumns:
    """Some jobs, as one array for each of their figures. Do not write to the arrays."""

    def __init__(
        self,
        table: Ints,
        entries: Sequence[Entry | None],
        rows: Ints,
        now: int,
        nodes: NodeTable,
    ) -> None:
        self._table, self._entries, self.rows = table, entries, rows
        self.now = now
        self._nodes = nodes

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, column: int) -> Ints:
        values: Ints = self._table[column].take(self.rows)
        return values

    def subset(self, positions: Ints) -> "JobColumns":
        rows = self.rows.take(positions)
        return JobColumns(self._table, self._entries, rows, self.now, self._nodes)

    def after(self, count: int) -> "JobColumns":
        rows = self.rows[count:]
        return JobColumns(self._table, self._entries, rows, self.now, self._nodes)

    def entry(self, position: int) -> Entry:
        entry = self._entries[self.rows.item(position)]
        assert entry
        return entry

    @cached_property
    def jobs(self) -> list[Job]:
        """The jobs themselves. On a long queue the arrays are far quicker."""
        return [entry.job for row in self.rows.tolist() if (entry := self._entries[row])]

    @property
    def cluster_size(self) -> Mapping[str, float]:
        """The procs, memory, disk and swap of all the manager's nodes."""
        return self._nodes.totals

    @property
    def waited(self) -> Ints:
        """Seconds in the queue, as JOBPRIOACCRUALPOLICY counts them."""
        seconds = self.now - self.column(SINCE)
        np.maximum(seconds, 0, out=seconds)
        return seconds

    @property
    def wclimit(self) -> Ints:
        return self.column(WCLIMIT)

    @property
    def procs(self) -> Ints:
        return self.column(PROCS)

    @property
    def nodes(self) -> Ints:
        """0 for a job that asked for no number of nodes."""
        return self.column(NODES)

    @property
    def memory(self) -> Ints:
        """MB in all."""
        return self.column(MEMORY)

    @property
    def user(self) -> Ints:
        """A small number for each user, as given to `Observer.job_finished`."""
        return self.column(USER)

    @property
    def equivalents(self) -> Floats:
        """The largest share of any of the cluster's resources, in processors."""
        most = self.procs.astype(np.float64)
        for column, per_unit in zip((MEMORY, DISK, SWAP), self._nodes.procs_per_unit, strict=True):
            if per_unit:
                np.maximum(most, self.column(column) * per_unit, out=most)
        return most
