"""The job reservations that one cycle makes for blocked jobs, and how many it may make."""

from collections.abc import Collection
from functools import partial

from wikibridge.scheduler.cluster import Cluster, Plan
from wikibridge.scheduler.cycle.allowance import Allowance
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.placement.zones import Zone, partitions_of
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.state.credentials import QueueClass
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Allocation


class Reserver:
    def __init__(self, cluster: Cluster, rules: Rules) -> None:
        self._cluster, self._rules = cluster, rules
        self.reserved: dict[JobRecord, Booking] = {}
        self._reused = 0

    def reserve(self, record: JobRecord) -> bool:
        cluster = self._cluster
        booking = self._as_before(record) or earliest(
            *(cluster.placer, record, cluster.now + 1, self._reserves_in, self._place_in),
            likely=cluster.promises.reserved_for.get(record, 0),
        )
        # A start that comes too late for the job's end date would never be used.
        if not booking or booking.end > (record.job.end_date or booking.end):
            return False
        self.keep(record, booking)
        return True

    def _place_in(self, attempt: Attempt, zone: Zone) -> Allocation | None:
        """Nodes that the job's limits would forbid are no promise."""
        place = partial(self._cluster.placer.place_in, zone=zone)
        for hard in (False, True):
            if self._rules.has_room(attempt.record, hard):
                return self._rules.place(attempt, hard, place, attempt.level)
        # It is at a limit, but its credential may hold less by then.
        return Allowance(self._cluster, attempt.record).place(attempt, place, attempt.level)

    def _reserves_in(self, partition: str) -> bool:
        policy = self._cluster.policy
        return not policy.partitions or policy.within(partition).reserves

    def give_up(self, record: JobRecord) -> None:
        self._cluster.planner.unreserve(self.reserved.pop(record))
        self._cluster.placer.refresh()

    def keep(self, record: JobRecord, booking: Booking) -> None:
        self._cluster.planner.reserve(booking)
        self._cluster.placer.refresh()
        self.reserved[record] = booking

    def save(self, reusable: bool) -> None:
        """Offer these reservations to the next cycle, unless the stored ones still stand."""
        if self.reserved:
            starts = {record: booking.start for record, booking in self.reserved.items()}
            self._cluster.promises.reserved_for = starts
        if reusable and len(self.reserved) > self._reused:
            made = tuple([(r, r.shape, r.context, booking) for r, booking in self.reserved.items()])
            self._cluster.promises.plan = Plan(self._cluster.planner.stamp, made)

    def _as_before(self, record: JobRecord) -> Booking | None:
        """The last cycle's reservation, if all that led up to it is still the same."""
        plan, planner = self._cluster.promises.plan, self._cluster.planner
        if (
            self._reused == len(planner.job_reservations) < len(plan.reservations)
            and plan.stamp == planner.stamp
        ):
            owner, shape, context, booking = plan.reservations[self._reused]
            same = (owner, shape, context) == (record, record.shape, record.context)
            if same and planner.now < booking.start == booking.end - record.wclimit:
                self._reused += 1
                return booking
        return None


class ReservationBudget:
    """The job reservations left to give, partition by partition.

    Once a blocked job goes without one, its partitions are closed: only backfill may pass it.
    """

    def __init__(self, cluster: Cluster, policy: Policy) -> None:
        self._cluster, self._policy = cluster, policy
        self._given: dict[tuple[str, int], int] = {}
        self._partitions: dict[QueueClass, list[str]] = {}
        self.closed: dict[str, JobRecord] = {}
        """Partitions, and the job that closed each."""

    def partitions(self, queue_class: QueueClass) -> list[str]:
        if (names := self._partitions.get(queue_class)) is None:
            placer = self._cluster.placer
            names = placer.cached(queue_class, lambda: partitions_of(queue_class, placer.table))
            self._partitions[queue_class] = names
        return names

    def may_reserve(self, queue_class: QueueClass) -> bool:
        if queue_class.bucket is None:
            return False
        depth = self._policy.reservation_depths[queue_class.bucket]
        for partition in self.partitions(queue_class):
            if self._given.get((partition, queue_class.bucket), 0) < depth:
                if self._policy.within(partition).reserves:
                    return True
        return False

    def reserved(self, queue_class: QueueClass) -> None:
        if queue_class.bucket is not None:
            for partition in self.partitions(queue_class):
                key = (partition, queue_class.bucket)
                self._given[key] = self._given.get(key, 0) + 1

    def close(self, record: JobRecord) -> None:
        for partition in self.partitions(record.context.queue_class):
            self.closed.setdefault(partition, record)

    def closed_to(self, queue_class: QueueClass) -> Collection[str]:
        """The partitions in which such a job's turn has passed."""
        if not self.closed or queue_class.preempts:
            return ()
        return self.strictly_closed() if self.may_reserve(queue_class) else self.closed

    def strictly_closed(self) -> Collection[str]:
        """Those in which not even backfill may pass the blocked job."""
        return [name for name in self.closed if not self._policy.within(name).backfills]

    def is_open(self, queue_class: QueueClass) -> bool:
        closed = self.closed and self.closed_to(queue_class)
        return not closed or any(
            partition not in closed for partition in self.partitions(queue_class)
        )
