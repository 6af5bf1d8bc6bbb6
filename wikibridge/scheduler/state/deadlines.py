"""When each started job next needs attention, so that no cycle has to look through them all."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from wikibridge.scheduler.arrays import FOREVER

_SPARE_ENTRIES = 64


class Deadlines:
    def __init__(self) -> None:
        self.next = FOREVER
        """No job is due before this."""
        self._due: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []
        """Entries that `_due` no longer agrees with stay until they reach the top, or are many."""

    def add(self, job: str, moment: int) -> None:
        """Have the job looked at by then."""
        if moment < self._due.get(job, FOREVER):
            self._due[job] = moment
            heappush(self._heap, (moment, job))
            if moment < self.next:
                self.next = moment
            if len(self._heap) > 2 * len(self._due) + _SPARE_ENTRIES:
                self._heap = [(due, each) for each, due in self._due.items()]
                heapify(self._heap)

    def drop(self, job: str) -> None:
        self._due.pop(job, None)

    def take_due(self, now: int) -> Iterator[str]:
        """Yield the jobs that are due, the earliest first. Each is forgotten unless added again."""
        while self._heap:
            moment, job = self._heap[0]
            current = self._due.get(job) == moment
            if current and moment > now:
                break
            heappop(self._heap)
            if current:
                del self._due[job]
                yield job
        self.next = self._heap[0][0] if self._heap else FOREVER
