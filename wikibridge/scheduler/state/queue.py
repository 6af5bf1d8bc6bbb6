"""The waiting jobs, in columns, in order of arrival."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from wikibridge.scheduler.arrays import (
    FOREVER,
    ZERO,
    Floats,
    Ints,
    Mask,
    grown,
    least,
    row_views,
    stable_order,
)
from wikibridge.scheduler.state.footprints import Footprints
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.stored import Overrides

(
    READY_AT,
    SINCE,
    ARRIVED,
    FOOTPRINT,
    BYPASS,
    TICKET,
    SYSTEM_PRIORITY,
    RELATIVE_PRIORITY,
    PROFILE,
    USER,
    QUEUE_CLASS,
    QUOTAS,
    GRES,
    HURRIED,
    WCLIMIT,
    DURATION,
    PROCS,
    NODES,
    MEMORY,
    DISK,
    SWAP,
    WIDTH,
) = range(22)
"""A job's TICKET rises with its row, but stays the same when rows are renumbered."""


def row_of(
    record: JobRecord,
    overrides: Overrides | None,
    ready_at: int,
    since: int,
    bypass: int = 0,
    ticket: int = 0,
) -> tuple[int, ...]:
    context, shape = record.context, record.shape
    system, relative = (
        (overrides.system_priority, overrides.relative_priority) if overrides else (None, 0)
    )
    return (
        *(ready_at, since, record.arrived, record.footprint),
        *(bypass, ticket, -1 if system is None else system, relative - record.job.nice),
        *(context.profile.number, context.profile.user_number, context.class_number),
        *(hash(record.job.quotas), hash(shape.gres) if shape.gres else 0),
        *(record.is_hurried, record.wclimit, record.duration),
        *shape.totals,
    )


class Queue:
    def __init__(self) -> None:
        self.records: list[JobRecord | None] = []
        self.table: Ints = np.zeros((WIDTH, 0), np.int64)
        self.count = 0
        self.adjusted = False
        """Whether any job has ever had its priority set by hand, or been given a nice value."""
        self.footprints = Footprints()
        """Renumbering replaces it."""
        self._cells = row_views(self.table)
        self._tickets = itertools.count()
        self._all_ready_by = 0
        """The latest time for which any job has ever waited."""

    def put(
        self, record: JobRecord, overrides: Overrides | None, ready_at: int, since: int
    ) -> None:
        if record.row < 0:
            bypass, ticket = 0, next(self._tickets)
            record.row = len(self.records)
            if record.row == self.table.shape[1]:
                self._use(grown(self.table, 0, record.row // 2 + 64))
            self.records.append(record)
            self.count += 1
        else:
            bypass, ticket = self._cells[BYPASS][record.row], self._cells[TICKET][record.row]
        record.footprint = self.footprints.number(record)
        self.table[:, record.row] = row_of(record, overrides, ready_at, since, bypass, ticket)
        if self._all_ready_by < ready_at < FOREVER:
            self._all_ready_by = ready_at
        by_hand = overrides and (
            overrides.system_priority is not None or overrides.relative_priority
        )
        if by_hand or record.job.nice:
            self.adjusted = True

    def _use(self, table: Ints) -> None:
        self.table, self._cells = table, row_views(table)

    def get(self, record: JobRecord, column: int) -> int:
        return self._cells[column][record.row]

    def set_aside(self, record: JobRecord) -> None:
        """Keep the job's place, but offer it to no cycle."""
        self._cells[READY_AT][record.row] = FOREVER

    def remove(self, record: JobRecord) -> None:
        if record.row >= 0:
            # A gap is never ready, not even for those who ask for the barred jobs too.
            self._cells[READY_AT][record.row] = FOREVER + 1
            self.records[record.row], record.row = None, -1
            self.count -= 1

    def tidy(self) -> None:
        """Close the gaps once they are many. This renumbers the rows."""
        if len(self.records) > self.count * 3 // 2 + 256:
            live = [record for record in self.records if record]
            kept = self.table.take([record.row for record in live], axis=1)
            self._use(grown(kept, 0, len(live) // 2 + 320))
            for row, record in enumerate(live):
                record.row = row
            self.records = list(live)
            if len(self.footprints) > 2 * len(live) + 1000:
                self.footprints = Footprints()
                for record in live:
                    record.footprint = self.footprints.number(record)
                    self._cells[FOOTPRINT][record.row] = record.footprint

    def ready(self, now: int) -> Ints:
        return (self.table[READY_AT, : len(self.records)] <= now).nonzero()[0]

    def next_ready(self, now: int) -> int:
        if now >= self._all_ready_by:
            return FOREVER
        times = self.table[READY_AT, : len(self.records)]
        return least(times.compress(times > now))


class Jobs:
    """Some rows of the queue. Each figure is a new array, with an element for each job."""

    def __init__(
        self,
        table: Ints,
        records: Sequence[JobRecord | None],
        rows: Ints,
        now: int,
        nodes: NodeTable,
    ) -> None:
        self._table, self._records, self._nodes = table, records, nodes
        self.rows, self.now = rows, now

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, column: int) -> Ints:
        values: Ints = self._table[column].take(self.rows)
        return values

    def subset(self, positions: Ints) -> "Jobs":
        return Jobs(self._table, self._records, self.rows.take(positions), self.now, self._nodes)

    def where(self, wanted: Mask) -> "Jobs":
        return Jobs(self._table, self._records, self.rows.compress(wanted), self.now, self._nodes)

    def among(self, others: "Jobs") -> "Jobs":
        wanted = np.zeros(len(self._records), np.bool_)
        wanted[others.rows] = True
        return self.where(wanted.take(self.rows))

    def between(self, first: int, end: int) -> "Jobs":
        return Jobs(self._table, self._records, self.rows[first:end], self.now, self._nodes)

    def record(self, position: int) -> JobRecord:
        record = self._records[self.rows.item(position)]
        assert record
        return record

    def records(self) -> list[JobRecord]:
        return list(filter(None, self.records_or_gaps()))

    def records_or_gaps(self) -> Iterator[JobRecord | None]:
        """None for each job that has left the queue since."""
        return map(self._records.__getitem__, self.rows.tolist())

    @property
    def cluster_size(self) -> dict[str, float]:
        return self._nodes.totals.copy()

    @property
    def free_procs(self) -> int:
        return self._nodes.free_procs()

    @property
    def waited(self) -> Ints:
        seconds = self.now - self.column(SINCE)
        np.maximum(seconds, ZERO, out=seconds)
        return seconds

    @property
    def wclimit(self) -> Ints:
        return self.column(WCLIMIT)

    @property
    def duration(self) -> Ints:
        return self.column(DURATION)

    @property
    def procs(self) -> Ints:
        return self.column(PROCS)

    @property
    def nodes(self) -> Ints:
        return self.column(NODES)

    @property
    def memory(self) -> Ints:
        return self.column(MEMORY)

    @property
    def user(self) -> Ints:
        return self.column(USER)

    @property
    def equivalents(self) -> Floats:
        most = self.procs.astype(np.float64)
        for column, name in ((MEMORY, "memory"), (DISK, "disk"), (SWAP, "swap")):
            if worth := self._nodes.procs_per_mb[name]:
                np.maximum(most, self.column(column) * worth, out=most)
        return np.maximum(most, self.by_gres(self._nodes.gres_equivalents), out=most)

    def by_gres(self, figure: Callable[[dict[str, int]], float]) -> Floats:
        """A figure of each job's generic resources, worked out once for alike jobs; 0 for none."""
        figures, keys = np.zeros(len(self.rows)), self.column(GRES)
        if len(asking := keys.nonzero()[0]):
            _, first, same = np.unique(keys.take(asking), return_index=True, return_inverse=True)
            examples = map(self.record, asking.take(first).tolist())
            figures[asking] = np.array([figure(dict(r.shape.gres)) for r in examples]).take(same)
        return figures

    def limited_gres(self, number: int) -> Floats:
        """What each asks for of the generic resource that has this place in `Limits.gres`."""
        names = self.record(0).profile.limits.gres if len(self.rows) else ()
        return self.by_gres(lambda counts: counts.get(names[number], 0))


class ByProfile:
    """Finds the jobs of some profiles, without a pass over all the others."""

    def __init__(self, jobs: Jobs) -> None:
        profiles = jobs.column(PROFILE)
        self._ends = [0, *np.bincount(profiles).cumsum().tolist()]
        self._order = stable_order(profiles, len(self._ends))

    def positions(self, profiles: Iterable[int]) -> Ints:
        """In rising order."""
        ends, order = self._ends, self._order
        parts = [order[ends[each] : ends[each + 1]] for each in profiles if each + 1 < len(ends)]
        return np.sort(np.concatenate([order[:0], *parts]))
