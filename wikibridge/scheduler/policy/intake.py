"""Works out what each job is entitled to and needs. Alike jobs share the answer."""

from collections.abc import Mapping

from wikibridge.model import ClassLimits, Job
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.policy.entitlements import Profile, Profiles
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.jobs import Entry, Lane, Standing
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Shapes
from wikibridge.scheduler.state.reservations import Calendar
from wikibridge.scheduler.state.stored import Marks

_LONGEST_JOB = FOREVER >> 6
_PREEMPTING = frozenset({"PREEMPTOR", "RESTARTPREEMPT"})


class Intake:
    """Good until the settings, the nodes' vocabulary or the reservations' terms change."""

    def __init__(
        self,
        manager: str,
        site: Site,
        table: NodeTable,
        calendar: Calendar,
        class_limits: Mapping[str, ClassLimits],
        by_user: bool,
    ) -> None:
        settings = site.settings
        self._site, self._calendar = site, calendar
        self.by_user = by_user or table.vocabulary.by_user or settings.nodes.access == "SINGLEUSER"
        """Whether the planner must know whose each job is. That costs time, so it is rare."""
        self.outdated = False
        """Every job must be worked out again."""
        self.profiles = Profiles(manager, settings, site.throttle, class_limits, site.user_number)
        self.standings: dict[tuple[Profile, str, bool], Standing] = {}
        self.lanes: dict[Lane, int] = {}
        self.has_privileged = False
        """Whether any job may preempt, or reserve out of turn."""
        self._shapes = Shapes(settings, table)

    def admit(self, reported: Job, marks: Marks | None, now: int) -> Entry:
        site, job, rejection = self._site, reported, None
        if site.plugins.admissions:
            job, rejection = site.plugins.admit(reported)
        profile = self.profiles.of(job, marks)
        shape = self._shapes.of(job, "DEDICATED" in profile.flags)
        key = (profile, job.reservation, shape.private)
        if (standing := self.standings.get(key)) is None:
            standing = self.standings[key] = self._standing(*key)
        wclimit = job.wclimit or profile.default_wclimit or site.settings.jobs.default_wclimit
        wclimit = min(max(wclimit, 1), _LONGEST_JOB)
        return Entry(reported, job, standing, shape, wclimit, rejection, now)

    def check_terms(self) -> None:
        """Call when reservations have changed whom they admit."""
        for key, standing in self.standings.items():
            if self._standing(*key).kind != standing.kind:
                self.outdated = True
                return

    def _standing(self, profile: Profile, reservation: str, private: bool) -> Standing:
        if private and not self.by_user:
            self.by_user = self.outdated = True
        flags, lane = profile.flags, self._lane(profile)
        asked_for = self._calendar.full_name(reservation or profile.only_reservation)
        grants = self._calendar.grants(profile, asked_for)
        access = Access(grants, profile.user_number if self.by_user else 0, private)
        confined_to = asked_for if asked_for or flags & {"USERESERVED", "ADVRES"} else None
        self.has_privileged |= lane.preempts or lane.always_reserves
        number = self.lanes.setdefault(lane, len(self.lanes))
        kind = hash((access, confined_to, lane, flags & _PREEMPTING))
        return Standing(profile, access, confined_to, lane, number, kind)

    def _lane(self, profile: Profile) -> Lane:
        flags, buckets = profile.flags, self._site.settings.queue.buckets
        takers = (i for i, b in enumerate(buckets) if not b.qos or profile.names["qos"] in b.qos)
        return Lane(
            profile.partitions,
            profile.first_partition,
            spans="SPAN" in flags,
            bucket=None if "NORESERVATION" in flags else next(takers, None),
            always_reserves="RESERVEALWAYS" in flags,
            preempts=bool(flags & _PREEMPTING),
            backfills="NOBF" not in flags,
        )
