"""Usage accounting: what started jobs hold in the planner, under limits and in fairshare."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from copy import copy

from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.interfaces import RunningJob
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Pieces
from wikibridge.scheduler.policy.fairshare import Fairshare
from wikibridge.scheduler.state.jobs import JobRecord, Run
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.usage import Cap, Meter, Use

_KEPT_WHILE_SUSPENDED = ("memory", "disk", "swap", "gres:")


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
        self._every, self.running = every, RunningJobs(every)
        self.next_deadline = FOREVER
        """No started job needs attention before this."""
        self._own_meters: dict[Meter, Meter] | None = None
        """In a snapshot, its copies of the meters that it has counted on."""

    def snapshot(self, table: NodeTable) -> "Accounting":
        """Return a copy on which runs can be attached with no effect on this one."""
        twin = copy(self)
        twin._table, twin._own_meters, twin.runs = table, {}, ChainMap({}, self.runs)
        twin.running = RunningJobs({**self._every, self._manager: twin})
        return twin

    def attach(self, record: JobRecord, run: Run, since: int, pieces: Pieces | None = None) -> None:
        """Count the run, and in fairshare from `since`. `pieces` saves working those out again."""
        stored, profile, planner = run.stored, record.context.profile, self._table.planner
        pieces, end = pieces or self.pieces_of(record, run), record.end_of(stored)
        procs = run.procs = sum([each[PROCS] for each in pieces.values()]) or record.shape.procs
        until = end - record.wclimit + record.duration
        # A job that has outlived its planned duration is planned to its limit.
        until = until if until > planner.now else end
        self.next_deadline = min(self.next_deadline, until)
        if stored.suspended_since:
            pieces, until = self.split_by_suspension(pieces)[0], FOREVER
        run.booking = record.booking(stored.start, until, pieces)
        planner.book(run.booking)
        self.runs[run] = record
        self.procs += procs
        if profile.limits.meters:
            asked = record.shape.totals
            # As in Maui, whole nodes count against MAXPROC once the job is seen to hold them.
            held = max(procs, asked.procs) if stored.confirmed else asked.procs
            sums = (1, held, asked.nodes, held * end, self.equivalents(record), end, asked.memory)
            run.counted = Use(sums, self._manager, tuple(pieces))
        policy = self._fairshare.settings.policy
        live = self._own_meters is None
        if policy.startswith("DEDICATED") and live and not stored.suspended_since:
            run.rate = procs if policy == "DEDICATEDPS" else max(procs, self.equivalents(record))
        self._count(record, run, 1, since)

    def detach(self, record: JobRecord, run: Run, until: int) -> None:
        assert run.booking
        self._table.planner.release(run.booking)
        del self.runs[run]
        self.procs -= run.procs
        self._count(record, run, -1, until)
        run.booking, run.counted, run.rate = None, None, 0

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
        return self._own_meters.get(cap.meter, cap.meter) if self._own_meters else cap.meter

    def room(self, cap: Cap, hard: bool) -> float:
        """How much more the limit allows."""
        used = self.meter(cap).used(cap.metric, self._table.planner.now)
        return (cap.hard if hard else cap.soft) - used

    def pieces_of(self, record: JobRecord, run: Run) -> Pieces:
        """What a started job takes while it runs, on those of its nodes that are known."""
        table, index, last = self._table, self._table.index, len(record.shape.needs) - 1
        shares = [share for share in run.stored.placement if share.node in index]
        allocation = [(min(s.request, last), index[s.node], s.tasks, s.amounts) for s in shares]
        pieces = record.shape.pieces(allocation, table)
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

    def equivalents(self, record: JobRecord) -> float:
        """Its largest share of any of the cluster's resources, in processors."""
        asked, worth = record.shape.totals, self._table.procs_per_mb
        return max(
            asked.procs,
            asked.memory * worth["memory"],
            asked.disk * worth["disk"],
            asked.swap * worth["swap"],
        )

    def amounts(self, record: JobRecord) -> tuple[float, ...]:
        """What starting a job would add to each metric of a limit."""
        asked, wclimit, equivalents = record.shape.totals, record.wclimit, self.equivalents(record)
        return (
            1,
            asked.procs,
            asked.nodes,
            asked.procs * wclimit,
            equivalents,
            wclimit,
            asked.memory,
        )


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
