"""Works out what each job is entitled to and needs. Alike jobs share the answer."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from wikibridge.model import ClassLimits, Job
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.policy.entitlements import Profiles
from wikibridge.scheduler.policy.limits import floating_quota
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.policy.speeds import asked_limit, at_speed, slowest_suited
from wikibridge.scheduler.state.credentials import JobContext, Profile, QueueClass
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Shapes
from wikibridge.scheduler.state.reservations import Calendar
from wikibridge.scheduler.state.stored import Overrides

_PREEMPTING = frozenset({"PREEMPTOR", "RESTARTPREEMPT"})


class Intake:
    """Good until the settings or the nodes' vocabulary change."""

    def __init__(
        self,
        manager: str,
        policy: Policy,
        table: NodeTable,
        calendar: Calendar,
        class_limits: Mapping[str, ClassLimits],
        user_number: Callable[[str], int],
        private_users: Iterable[int] = (),
    ) -> None:
        settings = self._settings = table.settings
        self._policy, self._plugins, self._calendar = policy, policy.plugins, calendar
        self._by_user = table.vocabulary.by_user
        self.private_users = set(private_users)
        """Those who have asked to share nodes with no other user. Each is a kind of their own."""
        self._newly_private: set[int] = set()
        self.terms_changed = False
        """Reservations have changed whom they admit."""
        self.outdated = False
        """Every job must be worked out again."""
        self.profiles = Profiles(manager, settings, policy.throttle, class_limits, user_number)
        self.contexts: dict[tuple[Profile, str, bool, frozenset[str]], JobContext] = {}
        self.queue_classes: dict[QueueClass, int] = {}
        self._shared: dict[Hashable, Any] = {}
        self.has_privileged = False
        """Whether any job may preempt, or reserve out of turn."""
        self._shapes = Shapes(settings, table)
        self._slowest = lru_cache(4096)(partial(slowest_suited, table))

    def admit(self, reported: Job, overrides: Overrides | None, now: int) -> JobRecord:
        """Work out a record for the job. This books nothing."""
        plugins, job, rejection = self._plugins, reported, None
        if plugins.admissions:
            job, rejection = plugins.admit(reported)
        profile = self.profiles.of(job, overrides)
        shape = self._shapes.of(job, "DEDICATED" in profile.flags)
        if shape.floating:
            draws = dict(job.quotas) | {floating_quota(name): n for name, n in shape.floating}
            job = replace(job, quotas=tuple(draws.items()))
        wclimit = asked_limit(job, profile, self._settings.jobs)
        too_large = self._policy.too_large_for(shape.procs, wclimit)
        key = (profile, job.reservation, shape.private, too_large)
        if (context := self.contexts.get(key)) is None:
            context = self.contexts[key] = self._context(*key)
        duration = plugins.plan_duration(job, wclimit) if plugins.durations else wclimit
        if self._settings.nodes.scales_limits:
            speed = self._slowest(shape, profile.partitions)
            wclimit, duration = at_speed(wclimit, speed), at_speed(duration, speed)
        return JobRecord(reported, job, context, shape, wclimit, duration, rejection, now)

    @property
    def has_news(self) -> bool:
        return self.outdated or self.terms_changed or bool(self._newly_private)

    def renew_contexts(self) -> Iterator[JobContext | None]:
        """Check those that may be out of date. Yield each that has been replaced, else None."""
        users, self._newly_private = self._newly_private, set()
        everyone, self.terms_changed = self.terms_changed, False
        for key, context in list(self.contexts.items()):
            if everyone or context.profile.user_number in users:
                if stale := (renewed := self._context(*key)).kind != context.kind:
                    self.contexts[key] = renewed
                yield context if stale else None

    def _context(
        self, profile: Profile, reservation: str, private: bool, too_large: frozenset[str]
    ) -> JobContext:
        flags, user = profile.flags, profile.user_number
        if private and user not in self.private_users:
            self.private_users.add(user)
            self._newly_private.add(user)
        asked_for = self._calendar.full_name(reservation or profile.only_reservation)
        grants = self._calendar.grants(profile, asked_for)
        queue_class = self._queue_class(profile, any(grant.owns for grant in grants), too_large)
        access = Access(grants, user if self._by_user or user in self.private_users else 0, private)
        # A cycle looks these up for each job, which is quickest if equal ones are identical.
        access = self._shared.setdefault(access, access)
        queue_class = self._shared.setdefault(queue_class, queue_class)
        confined_to = asked_for if asked_for or flags & {"USERESERVED", "ADVRES"} else None
        self.has_privileged |= queue_class.preempts or queue_class.always_reserves
        number = self.queue_classes.setdefault(queue_class, len(self.queue_classes))
        kind = hash((access, confined_to, queue_class, flags & _PREEMPTING))
        return JobContext(profile, access, confined_to, queue_class, number, kind)

    def _queue_class(self, profile: Profile, owner: bool, too_large: frozenset[str]) -> QueueClass:
        flags, buckets = profile.flags, self._settings.queue.buckets
        takers = (i for i, b in enumerate(buckets) if not b.qos or profile.names["qos"] in b.qos)
        return QueueClass(
            profile.partitions,
            profile.first_partition,
            spans="SPAN" in flags,
            bucket=None if "NORESERVATION" in flags else next(takers, None),
            always_reserves="RESERVEALWAYS" in flags,
            preempts=owner or bool(flags & _PREEMPTING),
            backfills="NOBF" not in flags,
            too_large_for=too_large,
        )
