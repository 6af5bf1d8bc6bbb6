"""Keeps room under a limit for a job that has waited long, so that small ones cannot starve it.

A job that has waited LIMITOVERTAKETIME is a *senior*. While a limit keeps it waiting, a later job
under that limit must end before the limit would let the senior start, or leave it enough room
then. Once the limit lets it, the room is kept only if it fits or holds a job reservation: a senior
that waits for its turn at the nodes holds nobody back. Limits here include the manager's quotas.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain, islice
from operator import neg
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from wikibridge.scheduler.arrays import FOREVER, Floats, Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import SetAside, amounts_of
from wikibridge.scheduler.cycle.rules import Objection, Rules, least_amounts
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import ByProfile, Jobs
from wikibridge.scheduler.state.requests import Allocation
from wikibridge.scheduler.state.usage import NODE, PS, WC, Meter
from wikibridge.text import format_duration

_MOST_LOOKED_AT = 16
"""Of the seniors under one limit."""

Tally = tuple[Meter, int] | str
"""What a limit counts: a metric of a meter, or a quota by its name."""


class _Share(NamedTuple):
    """What a job needs of one limit."""

    amount: float
    limit: float
    name: str


class _Decline:
    """What is used of one limit from each time on. It is worked out only as far as is asked."""

    def __init__(self, steps: Iterator[tuple[int, float]]) -> None:
        self._steps, self._times, self._used = steps, list[int](), list[float]()
        self._extend()

    def _extend(self) -> bool:
        """Return whether there was more."""
        known = len(self._times)
        for time, used in islice(self._steps, known // 4 + 2):
            self._times.append(time)
            self._used.append(used)
        return len(self._times) > known

    def down_to(self, most: float) -> int:
        """When no more than this is used, or else the last job has ended."""
        while self._used[-1] > most and self._extend():
            pass
        return self._times[bisect_left(self._used, -most, hi=len(self._used) - 1, key=neg)]

    def at(self, time: int) -> float:
        while self._times[-1] <= time and self._extend():
            pass
        return self._used[bisect_right(self._times, time) - 1]


class _Findings(Struct):
    """What has been worked out about one meter or quota. A start under it may change that."""

    declines: dict[Tally, _Decline] = {}
    leaders: dict[Tally, list[JobRecord]] = {}
    seniors: dict[JobRecord, int] = {}
    """Those whose room follows from it, and by when a job must end to leave that as it is."""


class Overtaking:
    """Good for one cycle. It works nothing out until a job comes near a limit."""

    def __init__(
        self, cluster: Cluster, rules: Rules, eligible: Jobs, reserved: Collection[JobRecord]
    ) -> None:
        """`eligible` is in the queue's order. `reserved` is the cycle's own, and grows."""
        self._cluster, self._rules, self._eligible = cluster, rules, eligible
        self._reserved = reserved
        self._started: list[int] = []
        self.aside = SetAside(len(cluster.queue.records))
        self._arrived_by = cluster.now - cluster.policy.overtake_time
        self._largest: dict[int, float] = {}
        self._queues: dict[Tally, tuple[Jobs, Floats]] = {}
        self._fitting: set[JobRecord] = set()
        self._not_fitting: set[JobRecord] = set()
        self._types: dict[tuple[int, int, int], dict[str, int]] = {}
        self._needs: dict[JobRecord, dict[Tally, _Share]] = {}
        self._funded: dict[str, list[JobRecord]] = {}
        """By account, those in `_needs` for which the bank has enough."""
        self._room: dict[JobRecord, tuple[int, dict[Tally, float]]] = {}
        self._findings: dict[Meter | str, _Findings] = {}

    @cached_property
    def _seniors(self) -> Jobs:
        return self._eligible.where(self._eligible.column(queue.ARRIVED) <= self._arrived_by)

    def objection(self, record: JobRecord) -> Objection | None:
        if not (record.context.profile.limits.active or record.job.quotas) or not self._seniors:
            return None
        if not record.job.quotas and not self._is_near_a_limit(record):
            return None
        overrides = self._cluster.overrides.get(record.job.id)
        if overrides and overrides.system_priority is not None:
            return None
        for tally, share in self._shares(record, self._types_now(record)).items():
            holders = (each for each in self._reserved if each.arrived <= self._arrived_by)
            for senior in chain(self._leading(tally), holders):
                if (senior.arrived, senior.row) >= (record.arrived, record.row):
                    continue
                start, spare = self._room_for(senior)
                if share.amount > spare.get(tally, np.inf):
                    if self._cluster.now + record.wclimit > start and self._is_due(senior, start):
                        return self._refuse(record, senior, tally, share)
        return None

    def note_start(self, record: JobRecord) -> None:
        """Forget what that may have changed. `record` is under the account that pays."""
        self._started.append(record.row)
        self.note_less_room()
        if not self._findings:
            return
        if self._may_stop_a_senior(record):
            self.forget()
            return
        sources: list[Meter | str] = [*record.profile.limits.meters, *dict(record.job.quotas)]
        was_senior = self._cluster.queue.records[record.row] in self._needs
        for found in filter(None, map(self._findings.get, sources)):
            self._revise(found, self._cluster.now + record.wclimit, was_senior)

    def _may_stop_a_senior(self, started: JobRecord) -> bool:
        """By a plugin's rule that looks at the running jobs, or by using up its funds."""
        if any(wants_running for _, wants_running in self._cluster.policy.plugins.rules):
            return True
        return any(map(self._rules.beyond_limits, self._funded.get(started.profile.account, ())))

    def note_less_room(self) -> None:
        """After a start or a job reservation, what fitted may not."""
        self._types.clear()
        while self._fitting:
            self.aside.bring_back(self._fitting.pop())

    def _revise(self, found: _Findings, end: int, was_senior: bool) -> None:
        if was_senior:
            found.leaders.clear()
        found.declines.clear()
        # A job that ends before a senior can start changes nothing for it.
        for senior in [each for each, start in found.seniors.items() if was_senior or end > start]:
            del found.seniors[senior]
            self._room.pop(senior, None)
            self.aside.bring_back(senior)

    def forget(self) -> None:
        """All that follows from the jobs that run."""
        for found in self._findings.values():
            self._revise(found, FOREVER, was_senior=True)
        self._needs, self._funded, self._not_fitting = {}, {}, set()
        self.note_less_room()

    def _about(self, tally: Tally) -> _Findings:
        source = tally if isinstance(tally, str) else tally[0]
        return self._findings.get(source) or self._findings.setdefault(source, _Findings())

    def _types_now(self, record: JobRecord) -> dict[str, int]:
        """What it would hold if it started now. A job that names no type still takes one."""
        if not (record.shape.typed and any(":" in c.gres for c in record.profile.limits.gres_caps)):
            return {}
        if (key := (record.footprint, record.profile.number, record.wclimit)) not in self._types:
            pieces = record.shape.pieces(self._place_now(record) or [], self._cluster.table)
            self._types[key] = self._cluster.accounting.gres_of(record, pieces)
        return self._types[key]

    def _place_now(self, record: JobRecord) -> Allocation | None:
        placer = self._cluster.placer
        return self._rules.place(placer.attempt(record, self._cluster.now), True, placer.place)

    def _shares(self, record: JobRecord, gres: Mapping[str, int]) -> dict[Tally, _Share]:
        cluster, shares = self._cluster, dict[Tally, _Share]()
        amounts = least_amounts(cluster, record)
        for cap in record.context.profile.limits.active:
            amount = max(amounts[cap.metric], gres.get(cap.gres, 0))
            limit = cap.soft if amount <= cap.soft else cap.hard
            shares[cap.meter, cap.metric] = _Share(
                amount, limit, f"{cap.name} for {cap.meter.label}"
            )
        for name, amount in record.job.quotas:
            if (quota := cluster.planner.quotas.listed.get(name)) and not quota.planned:
                shares[name] = _Share(amount, quota.size, quota.name)
        return {tally: share for tally, share in shares.items() if share.amount}

    def _decline(self, tally: Tally) -> _Decline:
        if tally not in (declines := self._about(tally).declines):
            cluster = self._cluster
            if isinstance(tally, str):
                steps = cluster.planner.quotas.decline(tally, cluster.now)
            else:
                steps = cluster.accounting.counted_on(tally[0]).decline(tally[1], cluster.now)
            declines[tally] = _Decline(steps)
        return declines[tally]

    def _amounts(self, jobs: Jobs, metric: int) -> Floats:
        """No more than `least_amounts`."""
        amounts: Floats = np.zeros(len(jobs)) + amounts_of(jobs, metric)
        if metric != NODE:
            return amounts
        largest = self._cluster.table.size("procs").max(initial=1)
        return np.where(amounts, amounts, np.ceil(jobs.procs / largest))

    def _is_near_a_limit(self, record: JobRecord) -> bool:
        """Whether starting the job could leave any senior short. Few jobs get further than this."""
        accounting, largest = self._cluster.accounting, self._largest
        amounts = accounting.amounts(record)
        for cap in record.context.profile.limits.active:
            if cap.metric not in largest:
                largest[cap.metric] = float(self._amounts(self._seniors, cap.metric).max())
            needed = largest[cap.metric] + amounts[cap.metric]
            by_nodes = cap.metric == NODE or (cap.gres and record.shape.gres)
            if by_nodes or accounting.used(cap) + needed > cap.soft:
                return True
        return False

    def _queue(self, tally: Tally) -> tuple[Jobs, Floats]:
        """The seniors under a limit, the oldest first, and what each needs of it."""
        if tally not in self._queues:
            if isinstance(tally, str):
                needs = self._draws.get(tally, np.zeros(len(self._seniors)))
                jobs, needs = self._seniors.where(needs > 0), needs.compress(needs > 0)
            else:
                jobs = self._of_profiles(self._cluster.intake.profiles.under.get(tally[0], []))
                jobs = jobs.where(jobs.column(queue.ARRIVED) <= self._arrived_by)
                needs = self._amounts(jobs, tally[1])
            by_age = jobs.column(queue.ARRIVED).argsort(kind="stable")
            jobs, needs = jobs.subset(by_age), needs.take(by_age)
            self._queues[tally] = jobs, needs
        return self._queues[tally]

    def _of_profiles(self, numbers: Iterable[int]) -> Jobs:
        return self._eligible.subset(self._by_profile.positions(numbers))

    @cached_property
    def _by_profile(self) -> ByProfile:
        return ByProfile(self._eligible)

    @cached_property
    def _draws(self) -> dict[str, Floats]:
        """By quota, what the oldest senior with each set of draws takes; 0 for the others."""
        jobs, draws = self._seniors, dict[str, Floats]()
        by_age = jobs.column(queue.ARRIVED).argsort(kind="stable")
        firsts = np.unique(jobs.column(queue.QUOTAS).take(by_age), return_index=True)[1]
        for position in by_age.take(firsts).tolist():
            for record in jobs.subset(np.array([position])).records():
                for name, amount in record.job.quotas:
                    draws.setdefault(name, np.zeros(len(jobs)))[position] = amount
        return draws

    def _leading(self, tally: Tally) -> list[JobRecord]:
        """Each senior that could run and needs more than all before it. The rest follow those."""
        if tally not in (known := self._about(tally).leaders):
            (jobs, needs), leaders = self._queue(tally), list[JobRecord]()
            left: Ints = self._unstarted().take(jobs.rows).nonzero()[0]
            for _ in range(_MOST_LOOKED_AT):
                if not len(left):
                    break
                first, left = left[:1], left[1:]
                for senior in jobs.subset(first).records():
                    if self._needs_of(senior):
                        leaders.append(senior)
                        left = left[needs.take(left) > needs[first[0]]]
                    else:
                        left = left[~self._alike(jobs.subset(left), senior)]
            known[tally] = leaders
        return known[tally]

    def _unstarted(self) -> Mask:
        """By row of the queue."""
        self._waiting[self._started] = False
        self._started = []
        return self._waiting

    @cached_property
    def _waiting(self) -> Mask:
        return np.ones(len(self._cluster.queue.records), np.bool_)

    @staticmethod
    def _alike(jobs: Jobs, record: JobRecord) -> Mask:
        same: Mask = jobs.column(queue.PROFILE) == record.profile.number
        same &= jobs.column(queue.FOOTPRINT) == record.footprint
        same &= jobs.wclimit == record.wclimit
        return same

    def _needs_of(self, senior: JobRecord) -> dict[Tally, _Share]:
        """None at all if it could not start even with all of its limits to itself."""
        if senior not in self._needs:
            shares = self._shares(senior, {})
            could = self._cluster.placer.feasible(senior) and self._rules.allowed_somewhere(senior)
            could = could and all(share.amount <= share.limit for share in shares.values())
            self._needs[senior] = shares if could and not self._rules.beyond_limits(senior) else {}
            if self._needs[senior] and self._cluster.policy.teller.enabled:
                self._funded.setdefault(senior.profile.account, []).append(senior)
        return self._needs[senior]

    def _room_for(self, senior: JobRecord) -> tuple[int, dict[Tally, float]]:
        """When its limits would let it start, and what it would leave of each."""
        if senior not in self._room:
            needs, start = self._needs_of(senior), self._cluster.now
            for tally, share in needs.items():
                start = max(start, self._decline(tally).down_to(share.limit - share.amount))
            for tally in needs:
                # What is left to run falls by the second, so any job's end may be the first chance.
                timed = not isinstance(tally, str) and tally[1] in (PS, WC)
                seniors = self._about(tally).seniors
                seniors[senior] = min(seniors.get(senior, start), 0 if timed else start)
            left = {t: s.limit - s.amount - self._decline(t).at(start) for t, s in needs.items()}
            self._room[senior] = start, left
        return self._room[senior]

    def _is_due(self, senior: JobRecord, start: int) -> bool:
        """Whether its limits are what it waits for."""
        if start > self._cluster.now or senior in self._reserved:
            return True
        if senior not in self._fitting and senior not in self._not_fitting:
            (self._fitting if self._place_now(senior) else self._not_fitting).add(senior)
        return senior in self._fitting

    def _refuse(
        self, record: JobRecord, senior: JobRecord, tally: Tally, share: _Share
    ) -> Objection:
        def refusal() -> Refusal:
            waited = format_duration(self._cluster.now - senior.arrived)
            text = f"it would delay job {senior.job.id}, which has waited {waited}"
            return Refusal("LIMITOVERTAKETIME", f"{text} and shares {share.name}")

        return Objection(refusal, set_aside=partial(self._set_aside, record, senior, tally))

    def _set_aside(self, record: JobRecord, senior: JobRecord, tally: Tally) -> None:
        """All the jobs that would take the senior's room under that limit, as this one would."""
        (start, spare), profiles = self._room_for(senior), self._cluster.intake.profiles
        if isinstance(tally, str):
            jobs = self._eligible
            jobs = jobs.where(jobs.column(queue.QUOTAS) == hash(record.job.quotas))
        else:
            # Those whose QOS has a higher limit may not be near it.
            limit = self._needs_of(senior)[tally].limit
            jobs = self._of_profiles(
                number
                for number in profiles.under[tally[0]]
                for cap in profiles.all[number].limits.active
                if (cap.meter, cap.metric) == tally and cap.soft <= limit
            )
            jobs = jobs.where(self._amounts(jobs, tally[1]) > max(spare[tally], 0))
        arrived = jobs.column(queue.ARRIVED)
        later = (arrived > senior.arrived) | (arrived == senior.arrived) & (jobs.rows > senior.row)
        later &= jobs.wclimit > start - self._cluster.now
        later &= jobs.column(queue.SYSTEM_PRIORITY) < 0
        if self._reserved:
            later &= ~np.isin(jobs.rows, [holder.row for holder in self._reserved], kind="table")
        self.aside.add(senior, jobs.rows.compress(later))
