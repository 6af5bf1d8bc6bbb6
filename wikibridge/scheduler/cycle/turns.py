"""Whose turn it still is in a pass: the reservations left to give, partition by partition."""

from collections.abc import Collection

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.placement.zones import partitions_of
from wikibridge.scheduler.state.jobs import Entry, Lane


class Turns:
    """Once a blocked job goes without a reservation, only backfill may pass it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, settings = cluster, cluster.site.settings.queue
        self._reserving = settings.backfill != "NONE" and settings.reservation_policy != "NEVER"
        self._buckets = settings.buckets
        self._given: dict[tuple[str, int], int] = {}
        self._partitions: dict[Lane, list[str]] = {}
        self.closed: dict[str, Entry] = {}
        """Partitions, and the job that closed each."""

    def partitions(self, lane: Lane) -> list[str]:
        if (names := self._partitions.get(lane)) is None:
            placer = self._cluster.placer
            names = placer.cached(lane, lambda: partitions_of(lane, placer.table))
            self._partitions[lane] = names
        return names

    def may_reserve(self, lane: Lane) -> bool:
        if lane.bucket is None or not self._reserving:
            return False
        depth = self._buckets[lane.bucket].depth
        for partition in self.partitions(lane):
            if self._given.get((partition, lane.bucket), 0) < depth:
                return True
        return False

    def reserved(self, lane: Lane) -> None:
        if lane.bucket is not None:
            for partition in self.partitions(lane):
                key = (partition, lane.bucket)
                self._given[key] = self._given.get(key, 0) + 1

    def close(self, entry: Entry) -> None:
        for partition in self.partitions(entry.standing.lane):
            self.closed.setdefault(partition, entry)

    def closed_to(self, lane: Lane) -> Collection[str]:
        """The partitions in which such a job's turn has passed."""
        return () if not self.closed or lane.preempts or self.may_reserve(lane) else self.closed

    def is_open(self, lane: Lane) -> bool:
        closed = self.closed_to(lane)
        return not closed or any(partition not in closed for partition in self.partitions(lane))
