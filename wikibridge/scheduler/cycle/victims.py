"""The running jobs that could make way for a preemptor, and the cheapest set that is enough."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wikibridge.scheduler.arrays import Floats, Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import priorities
from wikibridge.scheduler.lifecycle.enforcement import is_leaving
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking, Pieces, Vacancy
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord, Run, RunState
from wikibridge.scheduler.state.queue import Jobs, row_of

Enough = Callable[[Ints], Ints | None]
"""Takes victims' numbers. Returns the nodes on which the preemptor would then start, if any."""

_MOST_SPARED = 200
_MOST_COMBINED = 14
_SEARCHES_PER_CYCLE = 600
"""Placements spent on looking for a cheaper set than the first that is found."""
_TIER = 1e15
"""No loss of work outweighs one step in QOS."""


def started_priorities(cluster: Cluster, records: Sequence[JobRecord]) -> Floats:
    """A started job keeps the wait that it had, and gains the usage component."""
    now, rows, ran = cluster.now, [], []
    for record in records:
        assert record.run
        start = record.run.stored.start
        # One that may itself preempt goes on ageing, or two such jobs would take turns for ever.
        until = now if record.context.queue_class.preempts else start
        waited = max(0, until - (record.job.queue_time or start))
        rows.append(row_of(record, cluster.overrides.get(record.job.id), 0, now - waited))
        ran.append(now - start)
    table = np.array(rows, np.int64).reshape(len(rows), queue.WIDTH).T
    jobs = Jobs(table, records, np.arange(len(rows)), now, cluster.table)
    return priorities(cluster, jobs, ran=np.array(ran, np.int64))[1]


def _run(record: JobRecord) -> Run:
    assert record.run
    return record.run


class Victims:
    """Victims go by their number, which is their place in `records`."""

    def __init__(self, cluster: Cluster, method: str, by_priority: bool) -> None:
        """`by_priority` is for a site whose USAGE weights say which job is the most expendable."""
        self._cluster, self._method, now = cluster, method, cluster.now
        records = self.records = [
            record
            for record in cluster.in_state[RunState.RUNNING].values()
            if not record.profile.flags.isdisjoint(("PREEMPTEE", "RESTARTABLE"))
            and (self._may_be_asked(record) or is_leaving(_run(record), now))
        ]
        runs = list(map(_run, records))
        self.leaving: Mask = np.array([is_leaving(run, now) for run in runs], np.bool_)
        """Those that have been told to stop. Any preemptor may count on their room."""
        self._flagged = {
            flag: np.array([flag in record.profile.flags for record in records], np.bool_)
            for flag in ("PREEMPTEE", "RESTARTABLE")
        }
        self._priority = started_priorities(cluster, records)
        self._procs = np.array([run.procs for run in runs], np.float64)
        ran = np.array([now - run.stored.start - run.stored.suspended_for for run in runs])
        self._loss = self._procs * np.maximum(ran, 1)
        self._tier = self._priority.copy() if by_priority else self._lowest_in_qos()
        # Ask one that is slow to stop again, before another is harmed.
        self._tier[np.array([run.stop is not None for run in runs], np.bool_)] = -np.inf
        cells = [
            (number, resource, node, amount, run.booking.end)
            for number, run in enumerate(runs)
            if run.booking
            for node, amounts in self._would_free(run, run.booking).items()
            for resource, amount in amounts.items()
        ]
        table = np.array(cells, np.int64).reshape(-1, 5).T.copy()
        self._owners, self._cells = table[0], table[1:]
        self._searches = _SEARCHES_PER_CYCLE * cluster.search_effort

    def _may_be_asked(self, record: JobRecord) -> bool:
        run, requeues = _run(record), self._method == "REQUEUE"
        refused = run.stored.refused_stop == self._method or run.spared_until > self._cluster.now
        return not (refused or (requeues and "NOREQUEUE" in record.job.flags))

    def _lowest_in_qos(self) -> Floats:
        names = np.array([record.profile.names.get("qos", "") for record in self.records], str)
        qos = np.unique(names, return_inverse=True)[1]
        lowest = np.full(len(qos), np.inf)
        np.minimum.at(lowest, qos, self._priority)
        return lowest.take(qos)

    def _suspends(self, run: Run) -> bool:
        return (run.stop.action if run.stop else self._method) == "SUSPEND"

    def _would_free(self, run: Run, booking: Booking) -> Pieces:
        if self._suspends(run):
            return self._cluster.accounting.split_by_suspension(booking.pieces)[1]
        return booking.pieces

    def vacancy(self, gone: Mask) -> Vacancy:
        def bookings() -> Iterator[Booking]:
            for number in gone.nonzero()[0].tolist():
                if (run := _run(self.records[number])).booking and not self._suspends(run):
                    yield run.booking

        return Vacancy(self._cells.compress(gone.take(self._owners), axis=1), bookings())

    def on(self, nodes: Mask) -> Mask:
        """The victims that hold any of these nodes."""
        found = np.zeros(len(self.records), np.bool_)
        found[self._owners.compress(nodes.take(self._cells[1]))] = True
        return found

    def open_to(self, record: JobRecord, priority: float) -> Mask:
        flags, cluster = record.profile.flags, self._cluster
        allowed = self._flagged["PREEMPTEE"] & ("PREEMPTOR" in flags)
        if self._method == "REQUEUE" and "RESTARTPREEMPT" in flags:
            allowed = allowed | self._flagged["RESTARTABLE"]
        allowed &= self._priority < priority
        for name in [grant.name for grant in record.context.access.grants if grant.owns]:
            inside = np.zeros(len(cluster.table.nodes), np.bool_)
            for window in cluster.planner.windows.given:
                inside[window.nodes] |= window.name == name and window.start <= cluster.now
            guests = [not each.context.access.owns(name) for each in self.records]
            allowed |= self._flagged["PREEMPTEE"] & self.on(inside) & np.array(guests, np.bool_)
        return allowed & self.on(cluster.placer.suitable(record))

    def dearest_first(self, victims: Ints) -> Ints:
        return victims.take(np.lexsort((self._loss.take(victims), self._tier.take(victims))))[::-1]

    def cheapest(self, candidates: Ints, enough: Enough) -> Ints | None:
        """Of the lowest QOS that will do, the set that loses the fewest processor-seconds.

        The search for it is bounded, but none of those returned could be spared.
        """
        if not len(candidates) or enough(candidates) is None:
            return None

        def counted(victims: Ints) -> Ints | None:
            self._searches -= 1
            return enough(victims)

        orders = self._orders(candidates)
        best = self._first_enough(by_loss := next(orders), enough)
        tiers = np.unique(self._tier, return_inverse=True)[1]
        steps = (tiers - tiers.take(best).max(initial=0)).clip(-15, 1)
        cost = self._loss * _TIER ** steps.astype(np.float64)
        seen = [best]
        for order in orders if len(best) < len(candidates) and self._searches > 0 else ():
            seen.append(self._first_enough(order, counted))
            best = min(best, seen[-1], key=lambda victims: cost.take(victims).sum())
        if len(best) > _MOST_COMBINED:
            return best
        pool = dict.fromkeys(np.concatenate((best, *seen, by_loss[:_MOST_COMBINED])).tolist())
        better = self._combine(np.array([*pool][:_MOST_COMBINED], np.int64), best, cost, counted)
        return best if better is best else self._spare(better, enough)

    def _orders(self, candidates: Ints) -> Iterator[Ints]:
        """By loss, by loss for each processor, and by that of whole nodes."""
        tier, loss = self._tier.take(candidates), self._loss.take(candidates)
        yield candidates.take(np.lexsort((loss, tier)))
        each = self._loss / self._procs
        yield candidates.take(np.lexsort((each.take(candidates), tier)))
        cells = np.isin(self._owners, candidates) & (self._cells[0] == PROCS)
        owners, nodes = self._owners.compress(cells), self._cells[1].compress(cells)
        procs = np.bincount(nodes, self._cells[2].compress(cells))
        of_node = np.bincount(nodes, self._loss.take(owners)) / np.maximum(procs, 1)
        node, worst = np.zeros(len(each), np.int64), np.zeros(len(each))
        node[owners] = nodes
        np.maximum.at(worst, owners, of_node.take(nodes))
        keys = (loss, node.take(candidates), worst.take(candidates), tier)
        yield candidates.take(np.lexsort(keys))

    def _first_enough(self, order: Ints, enough: Enough) -> Ints:
        """Take victims in this order until they are enough, and then spare the needless ones."""
        count = bisect_left(range(len(order)), True, 1, key=lambda n: enough(order[:n]) is not None)
        victims = order[:count]
        if (nodes := enough(victims)) is not None:
            useful = self.on(self._cluster.table.mask(nodes.tolist())).take(victims)
            if not useful.all() and enough(victims.compress(useful)) is not None:
                victims = victims.compress(useful)
        return self._spare(victims, enough)

    def _spare(self, victims: Ints, enough: Enough) -> Ints:
        for number in self.dearest_first(victims)[:_MOST_SPARED].tolist():
            if len(victims) > 1 and enough(rest := victims[victims != number]) is not None:
                victims = rest
        return victims

    def _combine(self, pool: Ints, best: Ints, cost: Floats, enough: Enough) -> Ints:
        """Branch and bound over a few victims, who together are enough."""
        least = cost.take(best).sum()

        def decide(taken: Ints, undecided: Ints) -> None:
            nonlocal best, least
            if self._searches <= 0 or (spent := cost.take(taken).sum()) >= least:
                return
            if not len(undecided):
                best, least = taken, spent
                return
            if enough(np.concatenate((taken, undecided[1:]))) is not None:
                decide(taken, undecided[1:])
            decide(np.concatenate((taken, undecided[:1])), undecided[1:])

        decide(pool[:0], self.dearest_first(pool))
        return best
