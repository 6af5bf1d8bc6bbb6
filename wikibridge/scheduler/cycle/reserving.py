"""The reservations that one pass makes for blocked jobs."""

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.state.jobs import Entry, Plan


class Reserver:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.reserved: dict[Entry, Booking] = {}
        self._reused = 0

    def reserve(self, entry: Entry) -> bool:
        cluster = self._cluster
        booking = self._as_before(entry) or earliest(cluster.placer, entry, cluster.now + 1)
        if booking:
            self.hold(entry, booking)
        return booking is not None

    def hold(self, entry: Entry, booking: Booking) -> None:
        self._cluster.planner.hold(booking)
        self._cluster.placer.refresh()
        self.reserved[entry] = booking

    def save(self, started_any: bool, reusable: bool) -> None:
        """Offer these reservations to the next pass, unless the stored ones still stand."""
        if started_any or len(self.reserved) > self._reused:
            holds = [(e, e.shape, e.standing, booking) for e, booking in self.reserved.items()]
            self._cluster.plan = Plan(self._cluster.planner.stamp, holds if reusable else ())

    def _as_before(self, entry: Entry) -> Booking | None:
        """The last pass's reservation, if all that led up to it is still the same."""
        plan, planner = self._cluster.plan, self._cluster.planner
        if self._reused == len(planner.holds) < len(plan.holds) and plan.stamp == planner.stamp:
            owner, shape, standing, booking = plan.holds[self._reused]
            same = (owner, shape, standing) == (entry, entry.shape, entry.standing)
            if same and planner.now < booking.start == booking.end - entry.wclimit:
                self._reused += 1
                return booking
        return None
