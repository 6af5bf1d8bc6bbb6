"""How much work lies between two places in a queue that is too long to count job by job."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import amounts_of
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.usage import Cap, Meter


class _Sums:
    """Running totals of what the jobs at some places ask for."""

    def __init__(self, places: Ints, amounts: Floats) -> None:
        self._places, self._totals = places, np.concatenate(([0], amounts.cumsum(dtype=float)))

    def between(self, first: int, end: int) -> float:
        place = self._places.searchsorted
        return float(self._totals[place(end)] - self._totals[place(first)])


class Backlog:
    """Of the jobs in `ordered` that nothing bars, each taken to run to its limit."""

    def __init__(self, cluster: Cluster, ordered: Sequence[JobRecord]) -> None:
        rows = np.fromiter(map(attrgetter("row"), ordered), np.int64, len(ordered))
        places = (rows >= 0).nonzero()[0]
        jobs = cluster.jobs_in(rows.take(places))
        fits = jobs.procs <= jobs.cluster_size["procs"]
        kept = (fits & (jobs.column(queue.READY_AT) < FOREVER)).nonzero()[0]
        self._places, jobs = places.take(kept), jobs.subset(kept)
        self._seconds = jobs.wclimit.astype(np.float32)
        self._work = _Sums(self._places, jobs.procs * jobs.wclimit.astype(float))
        profiles = jobs.column(queue.PROFILE)
        by_profile, first = profiles.argsort(), 0
        self._bound: defaultdict[Meter, list[Ints]] = defaultdict(list)
        """For each meter, the jobs of each profile that it limits."""
        metrics = set[int]()
        counts = np.bincount(profiles).tolist()
        for profile, count in zip(cluster.intake.profiles.all, counts, strict=False):
            caps = profile.limits.active if count else ()
            for meter in {cap.meter for cap in caps}:
                self._bound[meter].append(by_profile[first : first + count])
            metrics.update(cap.metric for cap in caps)
            first += count
        self._amounts = {m: np.full(len(jobs), amounts_of(jobs, m), np.float32) for m in metrics}
        self._limited: dict[Cap, _Sums] = {}

    def work(self, first: int, end: int) -> float:
        """In processor-seconds."""
        return self._work.between(first, end)

    def seconds_under(self, cap: Cap, first: int, end: int) -> float:
        """How long it takes those of the jobs that the limit binds, if nothing else is short."""
        if cap.meter not in self._bound or cap.metric not in self._amounts or not cap.hard:
            return 0
        if cap not in self._limited:
            own, amounts = (
                np.sort(np.concatenate(self._bound[cap.meter])),
                self._amounts[cap.metric],
            )
            own = own.compress(amounts.take(own) <= cap.hard)
            held = amounts.take(own) * self._seconds.take(own)
            self._limited[cap] = _Sums(self._places.take(own), held / cap.hard)
        return self._limited[cap].between(first, end)
