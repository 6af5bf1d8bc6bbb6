"""When the jobs get their turns in a queue that is too long to count job by job."""

from functools import cached_property

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import amounts_of
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.footprints import Footprints
from wikibridge.scheduler.state.queue import ByProfile, Jobs
from wikibridge.scheduler.state.usage import Cap

_LOTS, _LENGTHS, _BISECTIONS = 128, 40, 16


class Backlog:
    """Of the jobs in `ordered` that nothing bars, each taken to run to its limit."""

    def __init__(self, cluster: Cluster, ordered: Jobs, footprints: Footprints) -> None:
        """`footprints` are those by which `ordered` is numbered."""
        self._jobs, self._under = ordered, cluster.intake.profiles.under
        self._footprints, procs = footprints, ordered.procs
        kept = (procs <= ordered.cluster_size["procs"]) & (ordered.column(queue.READY_AT) < FOREVER)
        self._procs, self._seconds = procs * kept, ordered.wclimit * kept.astype(float)
        self.lot = len(ordered) // _LOTS + 1
        """How many jobs are taken together."""
        work = self._procs * self._seconds
        self.usual_length = float(work.dot(self._seconds) / max(work.sum(), 1))
        """The mean time limit, by work."""
        self._counts = np.append(0, kept.cumsum())
        self._limited: dict[Cap, tuple[Ints, Floats]] = {}

    def count(self, first: int, end: int) -> int:
        return int(self._counts[end] - self._counts[first])

    def waits(
        self,
        kinds: frozenset[int],
        known: frozenset[int],
        more: float,
        size: float,
        running: tuple[Ints, Ints],
    ) -> Floats:
        """The seconds until each lot has started, for jobs of `kinds` on `size` processors.

        They take `more` times what they ask for. `running` has the ends, in order, and processors
        of the jobs there. Of the jobs whose kind is not `known`, as many go there as of the rest.
        """
        numbers = self._jobs.column(queue.FOOTPRINT)
        procs = self._procs * self._footprints.having(kinds).take(numbers)
        met = self._procs.dot(self._footprints.having(known).take(numbers))
        scale = more * self._procs.sum() / max(met, 1)
        # By lot and by length, what all the jobs up to there ask for.
        lengths = np.minimum(np.frexp(self._seconds)[1], _LENGTHS - 1)
        cells = np.arange(len(procs)) // self.lot * _LENGTHS + lengths
        widths, work = (
            scale * np.bincount(cells, each, _LOTS * _LENGTHS).reshape(_LOTS, -1).cumsum(axis=0)
            for each in (procs, procs * self._seconds)
        )
        ends, held = running
        left, ends = np.append(held[::-1].cumsum()[::-1], 0), ends - self._jobs.now
        # If they start evenly until some time, those that still run then must fit beside the rest.
        low, high = np.ones(_LOTS), np.full(_LOTS, float(FOREVER))
        for _ in range(_BISECTIONS):
            middle = np.sqrt(low * high)
            used = np.minimum(widths, work / middle[:, None]).sum(axis=1)
            fits = used + left.take(ends.searchsorted(middle.astype(np.int64), "right")) <= size
            low, high = np.where(fits, low, middle), np.where(fits, middle, high)
        return high

    @cached_property
    def _by_profile(self) -> ByProfile:
        return ByProfile(self._jobs)

    def seconds_under(self, cap: Cap, first: int, end: int) -> float:
        """How long it takes those of the jobs that the limit binds, if nothing else is short."""
        if not cap.hard:
            return 0
        if cap not in self._limited:
            own = self._by_profile.positions(self._under.get(cap.meter, ()))
            own = own.compress(list(map(bool, self._jobs.subset(own).records_or_gaps())))
            amounts = amounts_of(self._jobs.subset(own), cap.metric)
            held = self._seconds.take(own) * amounts * (amounts <= cap.hard)
            self._limited[cap] = own, np.append(0, held.cumsum() / cap.hard)
        own, totals = self._limited[cap]
        return float(totals[own.searchsorted(end)] - totals[own.searchsorted(first)])
