"""Usage accounting: what started jobs hold in the planner, under limits and in fairshare."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from copy import copy
from operator import itemgetter

import numpy as np

from wikibridge.model import Request
from wikibridge.model.gres import common_name
from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.interfaces import RunningJob
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Pieces
from wikibridge.scheduler.policy.fairshare import Fairshare
from wikibridge.scheduler.policy.speeds import asked_limit, at_speed, node_speeds
from wikibridge.scheduler.state.deadlines import Deadlines
from wikibridge.scheduler.state.jobs import JobRecord, Run
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.usage import Cap, Meter, Use

_KEPT_WHILE_SUSPENDED = ("memory", "disk", "swap", "gres:")
_procs = itemgetter(PROCS)


class Accounting:
    """For one manager. To change a run, detach it and attach it again."""

    def __init__(
        self,
        manager: str,
        table: NodeTable,
        fairshare: Fairshare,
        every: Mapping[str, "Accounting"],
    ) -> None:
        """`every` is each manager's accounting, by its name."""
        self._manager, self._table, self._fairshare = manager, table, fairshare
        self.runs: MutableMapping[Run, JobRecord] = {}
        self.procs = 0
        self._every = every
        self.deadlines = Deadlines()
        self._own_meters: dict[Meter, Meter] | None = None
        """In a snapshot, its copies of the meters that it has counted on."""
        self._while_waiting: dict[Run, tuple[int, int]] = {}
        """Under USEMACHINESPEED, the limit and duration that each job had before it started."""

    def snapshot(self, table: NodeTable) -> "Accounting":
        """Return a copy on which runs can be attached with no effect on this one."""
        twin = copy(self)
        twin._table, twin._own_meters, twin.runs = table, {}, ChainMap({}, self.runs)
        twin._while_waiting = {}
        return twin

    @property
    def next_deadline(self) -> int:
        """No started job needs attention before this."""
        return self.deadlines.next

    @property
    def running(self) -> "RunningJobs":
        """Not kept, since a snapshot that referred to itself would outlive its last use."""
        live = self._own_meters is None
        return RunningJobs(self._every if live else {**self._every, self._manager: self})

    def attach(self, record: JobRecord, run: Run, since: int, pieces: Pieces | None = None) -> None:
        """Count the run, and in fairshare from `since`. `pieces` saves working those out again."""
        pieces = pieces or self.pieces_of(record, run)
        self._attach(record, run, since, pieces)
        if record.shape.typed and self._own_meters is None:
            self._retype_neighbours(record, pieces)

    def _attach(self, record: JobRecord, run: Run, since: int, pieces: Pieces) -> None:
        stored, profile, planner = run.stored, record.context.profile, self._table.planner
        live = self._own_meters is None
        if self._table.settings.nodes.scales_limits and pieces:
            record = self._scale_limit(record if live else copy(record), run, pieces)
        end = record.end_of(stored)
        procs = run.procs = sum(map(_procs, pieces.values())) or record.shape.procs
        until = end - record.wclimit + record.duration
        # A job that has outlived its planned duration is planned to its limit.
        until = until if until > planner.now else end
        if live:
            self.deadlines.add(record.job.id, until)
        if stored.suspended_since:
            pieces, until = self.split_by_suspension(pieces)[0], FOREVER
        run.booking = record.booking(stored.start, until, pieces)
        planner.book(run.booking)
        self.runs[run] = record
        self.procs += procs
        gres = self.gres_of(record, pieces)
        least = 0 if pieces else stored.equivalents
        if (limits := profile.limits).meters:
            asked = record.shape.totals
            # As in Maui, whole nodes count against MAXPROC once the job is seen to hold them.
            held = max(procs, asked.procs) if stored.confirmed else asked.procs
            worth = max(self.equivalents(record, gres), least) if limits.by_equivalents else 0
            sums: tuple[float, ...] = (1, held, asked.nodes, held * end, worth, end, asked.memory)
            if limits.gres:
                sums += tuple([gres.get(name, 0) for name in limits.gres])
            run.counted = Use(sums, self._manager, tuple(pieces))
        policy = self._fairshare.settings.policy
        if policy.startswith("DEDICATED") and live and not stored.suspended_since:
            by_procs = policy == "DEDICATEDPS"
            size = procs if by_procs else max(procs, self.equivalents(record, gres), least)
            run.rate = size * self.usage_factor(record)
        self._count(record, run, 1, since)

    def named_gres(self, pieces: Pieces) -> tuple[tuple[str, str, int], ...]:
        """As `StoredRun.gres`."""
        return tuple(
            (self._table.nodes[node].name, name, amounts[row])
            for name, row in self._table.resources.items()
            if name.startswith("gres:")
            for node, amounts in pieces.items()
            if amounts.get(row)
        )

    def _scale_limit(self, record: JobRecord, run: Run, pieces: Pieces) -> JobRecord:
        wclimit, duration = self._while_waiting[run] = record.wclimit, record.duration
        speed = float(node_speeds(self._table).take(list(pieces)).min())
        asked = asked_limit(record.job, record.profile, self._table.settings.jobs)
        record.wclimit = at_speed(asked, speed)
        record.duration = max(duration * record.wclimit // wclimit, 1)
        return record

    def _retype_neighbours(self, record: JobRecord, pieces: Pieces) -> None:
        """A job has turned out to hold a type on which we had booked others that named none."""
        planner, types = self._table.planner, [r for _, rows in record.shape.typed for r in rows]
        short = [n for n in pieces if (planner.free[types, n] < -planner.outside[types, n]).any()]
        for run, other in list(self.runs.items()) if short else ():
            beside = run.booking and not run.booking.pieces.keys().isdisjoint(short)
            if beside and other is not record and other.shape.typed:
                self.detach(other, run, planner.now)
                self._attach(other, run, planner.now, self.pieces_of(other, run))

    def detach(self, record: JobRecord, run: Run, until: int) -> None:
        assert run.booking
        self._table.planner.release(run.booking)
        del self.runs[run]
        self.procs -= run.procs
        self._count(record, run, -1, until)
        run.booking, run.counted, run.rate = None, None, 0
        if self._while_waiting and run in self._while_waiting:
            record.wclimit, record.duration = self._while_waiting.pop(run)

    def recount(self, now: int) -> None:
        """Add every run to the meters and the fairshare rates, after those have been cleared."""
        for run, record in self.runs.items():
            self._count(record, run, 1, now)

    def _count(self, record: JobRecord, run: Run, sign: int, moment: int) -> None:
        own = self._own_meters
        for meter in record.context.profile.limits.meters if run.counted else ():
            assert run.counted
            if own is not None:
                meter = own.get(meter) or own.setdefault(meter, meter.copy())
            meter.count(run.counted, sign)
        if run.rate:
            self._fairshare.change(record.context.profile, sign * run.rate, moment)

    def meter(self, cap: Cap) -> Meter:
        """What counts against the limit."""
        return self.counted_on(cap.meter)

    def counted_on(self, meter: Meter) -> Meter:
        return self._own_meters.get(meter, meter) if self._own_meters else meter

    def room(self, cap: Cap, hard: bool) -> float:
        """How much more the limit allows."""
        room = (cap.hard if hard else cap.soft) - self.used(cap)
        # To be over MAXGRES must not stop the jobs that need none of that resource.
        return max(room, 0) if cap.gres else room

    def used(self, cap: Cap) -> float:
        meter = self.meter(cap) if self._own_meters else cap.meter
        return meter.used(cap.metric, self._table.planner.now)

    def usage_factor(self, record: JobRecord) -> float:
        """What a started job's fairshare usage is multiplied by."""
        factor, run = record.context.profile.fs_scaling, record.run
        if self._fairshare.settings.by_speed and run and run.booking and run.booking.pieces:
            factor *= float(node_speeds(self._table).take(list(run.booking.pieces)).mean())
        return factor

    def gres_of(self, record: JobRecord, pieces: Pieces | None = None) -> dict[str, int]:
        """The generic resources that a job holds in these pieces, or its own, or else asks for.

        Only nodes show its types, and how often it takes what it needs once on each node.
        """
        if not record.shape.gres:
            return {}
        if pieces is None:
            pieces = record.run.booking.pieces if record.run and record.run.booking else {}
        held = Counter[str]()
        for name, row in self._table.resources.items() if pieces else ():
            if name.startswith("gres:"):
                amount = sum(amounts.get(row, 0) for amounts in pieces.values())
                held[common_name(name.removeprefix("gres:"))] += amount
        asked = dict(record.shape.gres)
        return asked | {name: n for name, n in held.items() if n > asked.get(name, 0)}

    def pieces_of(self, record: JobRecord, run: Run) -> Pieces:
        """What a started job takes while it runs, on those of its nodes that are known."""
        table, index, last = self._table, self._table.index, len(record.shape.needs) - 1
        shares = [share for share in run.stored.placement if share.node in index]
        allocation = [(min(s.request, last), index[s.node], s.tasks, s.amounts) for s in shares]
        earlier: Pieces = {}
        for node, name, amount in run.stored.gres:
            if node in index and name in table.resources:
                earlier.setdefault(index[node], {})[table.resources[name]] = amount
        pieces = record.shape.pieces(allocation, table, earlier=earlier)
        for share in shares:
            if share.procs or share.memory:
                amounts = pieces[index[share.node]]
                amounts[PROCS] = max(amounts[PROCS], share.procs)
                if share.memory:
                    amounts[table.row("memory")] = share.memory
        return pieces

    def split_by_suspension(self, pieces: Pieces) -> tuple[Pieces, Pieces]:
        """What a suspended job keeps, and what it gives up."""
        resources = self._table.resources.items()
        stays = {row for name, row in resources if name.startswith(_KEPT_WHILE_SUSPENDED)}
        kept: Pieces = {node: {} for node in pieces}
        freed: Pieces = {node: {} for node in pieces}
        for node, amounts in pieces.items():
            for row, amount in amounts.items():
                (kept if row in stays else freed)[node][row] = amount
        return kept, freed

    def needs_to_resume(self, record: JobRecord) -> Pieces:
        assert record.run
        return self.split_by_suspension(self.pieces_of(record, record.run))[1]

    def equivalents(self, record: JobRecord, gres: Mapping[str, int] | None = None) -> float:
        """Its largest share of any of the cluster's resources, in processors."""
        asked, worth = record.shape.totals, self._table.procs_per_mb
        return max(
            asked.procs,
            asked.memory * worth["memory"],
            asked.disk * worth["disk"],
            asked.swap * worth["swap"],
            self._table.gres_equivalents(gres or self.gres_of(record)) if record.shape.gres else 0,
        )

    def amounts(self, record: JobRecord) -> tuple[float, ...]:
        """What starting a job would add to each metric of a limit."""
        asked, wclimit, limits = record.shape.totals, record.wclimit, record.context.profile.limits
        procs, worth = asked.procs, self.equivalents(record) if limits.by_equivalents else 0
        sums = (1, procs, asked.nodes, procs * wclimit, worth, wclimit, asked.memory)
        if not (limited := limits.gres):
            return sums
        gres = self.gres_of(record)
        return *sums, *[gres.get(name, 0) for name in limited]


def units_asked(request: Request, family: str) -> tuple[int, int]:
    """What a request takes of a resource for each task, and once on each node."""
    each, once = (
        sum(n for name, n in counts if common_name(name) == family)
        for counts in (request.gres, request.node_gres)
    )
    return each, once


def gres_columns(table: NodeTable) -> dict[str, Ints]:
    """What each node has of each generic resource, by its common name."""
    columns = defaultdict[str, Ints](lambda: np.zeros(len(table.nodes), np.int64))
    for index, node in enumerate(table.nodes):
        for name, count in node.gres:
            columns[common_name(name)][index] = count
    return columns


def running_job(record: JobRecord, run: Run) -> RunningJob:
    stored = run.stored
    return RunningJob(
        *(stored.manager, record.job, stored.placement, run.procs),
        *(stored.start, record.end_of(stored), bool(stored.suspended_since)),
    )


class RunningJobs:
    """Plugins' view of every manager's started jobs."""

    def __init__(self, every: Mapping[str, Accounting]) -> None:
        self._every = every

    def __iter__(self) -> Iterator[RunningJob]:
        for accounting in self._every.values():
            for run, record in accounting.runs.items():
                yield running_job(record, run)

    def __len__(self) -> int:
        return sum(len(accounting.runs) for accounting in self._every.values())

    @property
    def procs(self) -> int:
        return sum(accounting.procs for accounting in self._every.values())
