"""A count of processors that rules jobs out before any node is looked at."""

from wikibridge.scheduler.arrays import FOREVER, Mask
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import Jobs


class Leeway:
    """A job that runs into the first job reservation has only the processors that that leaves."""

    def __init__(self, free: int) -> None:
        self.free = self._spare = free
        self._gap = FOREVER

    def reserve(self, gap: int, spare: int) -> None:
        """The reservation begins in `gap` seconds."""
        self._gap, self._spare = gap, spare

    def take(self, procs: int, duration: int) -> None:
        self.free -= procs
        if duration > self._gap:
            self._spare -= procs

    @property
    def _widest_long(self) -> int:
        # A job that needs no processor counts as needing one.
        return min(max(self._spare, 1), self.free)

    def admits(self, record: JobRecord) -> bool:
        procs = record.shape.procs
        return procs <= self.free and (record.duration <= self._gap or procs <= self._widest_long)

    def allows(self, jobs: Jobs) -> Mask:
        procs = jobs.procs
        allowed: Mask = procs <= self._widest_long
        if self._widest_long < self.free:
            allowed |= (jobs.duration <= self._gap) & (procs <= self.free)
        return allowed
