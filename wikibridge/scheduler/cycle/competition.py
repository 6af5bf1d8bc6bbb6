"""Reservation depth among the jobs that compete for the same nodes.

A job reservation counts against a later job if its holder could use every node that the later one
can, and it lies on some of them. So a job that waits for a GPU node does not use up the depth of
the jobs for the other nodes, nor the other way round.
"""

from typing import NamedTuple

import numpy as np

from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.reserving import Reserver
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import Jobs

_MOST_POOLS = 16
"""That get reservations in one cycle. Jobs that each name a host would make one each."""


class _Pool(NamedTuple):
    nodes: Mask
    bucket: int | None


class NodePools:
    """The different sets of nodes that jobs can use. Good until the nodes change."""

    def __init__(self) -> None:
        self.all: list[_Pool] = []
        self._numbers: dict[tuple[bytes, int | None], int] = {}
        self._of_footprint: Ints = np.zeros(0, np.int64)

    def of(self, cluster: Cluster, jobs: Jobs) -> Ints:
        """Each job's place in `all`."""
        footprints = jobs.column(queue.FOOTPRINT)
        if (more := len(cluster.queue.footprints) - len(self._of_footprint)) > 0:
            self._of_footprint = np.append(self._of_footprint, np.full(more, -1))
        if len(new := (self._of_footprint.take(footprints) < 0).nonzero()[0]):
            for position in new.take(
                np.unique(footprints.take(new), return_index=True)[1]
            ).tolist():
                self._of_footprint[footprints[position]] = self._number(
                    cluster, jobs.record(position)
                )
        return self._of_footprint.take(footprints)

    def of_job(self, record: JobRecord) -> int:
        return int(self._of_footprint[record.footprint])

    def _number(self, cluster: Cluster, record: JobRecord) -> int:
        pool = _Pool(_could_hold(cluster, record), record.context.queue_class.bucket)
        number = self._numbers.setdefault(
            (np.packbits(pool.nodes).tobytes(), pool.bucket), len(self.all)
        )
        if number == len(self.all):
            self.all.append(pool)
        return number


def _could_hold(cluster: Cluster, record: JobRecord) -> Mask:
    """The nodes on which some of the job could go, if nothing else ran."""
    placer, sizes = cluster.placer, cluster.planner.lasting(1, record.context.access)
    every, found = np.arange(sizes.shape[1]), np.zeros(sizes.shape[1], np.bool_)
    for need in record.shape.needs:
        request = need.request
        if record.shape.layout:
            fits = (sizes.take([row for row, _ in need.draws], axis=0) > 0).all(axis=0)
        else:
            least = request.tasks // (request.more_nodes or request.nodes or request.tasks)
            fits = need.demand.room(sizes, every, cluster.planner.capacity) >= max(least, 1)
        found |= placer.matching(need.match) & (fits if fits.any() else True)
    return found & placer.suitable(record)


class Competition:
    """Good for one cycle. It tells which jobs are still first in line for their nodes."""

    def __init__(self, cluster: Cluster, eligible: Jobs, reserver: Reserver) -> None:
        self._cluster, self._reserved = cluster, reserver.reserved
        self._pools = cluster.placer.cached(cluster.queue.footprints, NodePools)
        self._pools.of(cluster, eligible)
        self.matters = len(self._pools.all) > 1
        self._rivals: dict[int, int] = {}
        self._served: set[int] = set()
        self._counted = 0

    def first_in_line(self, jobs: Jobs) -> Mask:
        """Call again after each job reservation."""
        cluster, pools = self._cluster, self._pools.all
        numbers = self._pools.of(cluster, jobs)
        wanted = np.bincount(numbers, minlength=len(pools)).nonzero()[0].tolist()
        for record, booking in list(self._reserved.items())[self._counted :]:
            self._served.add(own := self._pools.of_job(record))
            elsewhere, held = ~pools[own].nodes, list(booking.pieces)
            for number in wanted:
                nodes, bucket = pools[number]
                if bucket == pools[own].bucket and nodes.take(held).any():
                    self._rivals[number] = self._rivals.get(number, 0) + (
                        number == own or not (nodes & elsewhere).any()
                    )
        self._counted = len(self._reserved)
        depths, is_open = cluster.policy.reservation_depths, np.zeros(len(pools), np.bool_)
        for number in wanted:
            if (bucket := pools[number].bucket) is not None:
                room = number in self._served or len(self._served) < _MOST_POOLS
                is_open[number] = room and self._rivals.get(number, 0) < depths[bucket]
        return is_open.take(numbers)
