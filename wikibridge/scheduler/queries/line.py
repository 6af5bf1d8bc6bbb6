"""The queue in order of priority, as it stood when a forecast was begun."""

import numpy as np

from wikibridge.scheduler.arrays import FOREVER, highest_first
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.eligibility import priorities
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord


class Line:
    """It has every job, barred or not. One that leaves the queue leaves a gap."""

    def __init__(self, cluster: Cluster) -> None:
        self._queue, jobs = cluster.queue, cluster.ready_jobs(FOREVER)
        order = highest_first(priorities(cluster, jobs)[1])
        self.jobs, self._tickets = jobs.subset(order), jobs.column(queue.TICKET)
        self._places = np.empty_like(order)
        self._places[order] = np.arange(len(order))

    def __len__(self) -> int:
        return len(self._places)

    def place(self, record: JobRecord, default: int) -> int:
        ticket = self._queue.get(record, queue.TICKET) if record.row >= 0 else -1
        at = self._tickets.searchsorted(ticket)
        return self._places.item(at) if at < len(self) and self._tickets[at] == ticket else default
