"""What administrators and owners do to jobs and nodes. Callers check who may."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Literal

import numpy as np
from msgspec.structs import replace

from wikibridge.control.requests import Hold
from wikibridge.control.views import Reserved
from wikibridge.model import Command, JobState, Start
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster, find_job
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.lifecycle import queueing, runs
from wikibridge.scheduler.lifecycle.enforcement import dismiss, stop
from wikibridge.scheduler.lifecycle.funding import Funding
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.policy.barriers import timed_barrier
from wikibridge.scheduler.policy.entitlements import DEFAULT_QOS
from wikibridge.scheduler.policy.priority import HIGHEST
from wikibridge.scheduler.queries.explanation import SETTLING, Explainer
from wikibridge.scheduler.queries.queue_order import only_orders
from wikibridge.scheduler.queries.reservations import describe_new
from wikibridge.scheduler.results import JobName, Release, SchedulerError
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.jobs import JobRecord, RunState
from wikibridge.scheduler.state.stored import AdminReservation, Pause

_LOT = 2000
_FORCE = " (runjob -f overrides that)"


@cache
def _shared(holds: frozenset[str]) -> frozenset[str]:
    """There are only eight such sets, and each is as large as the rest of a job's overrides."""
    return holds


def _require_control(cluster: Cluster, action: str) -> None:
    if words := only_orders(cluster):
        raise SchedulerError(f"{words}: use its own commands to {action}")


class Operations:
    """Each takes effect at `now`. Store the journal before acknowledging one.

    One that could have changed a decision withdraws the starts concerned, if they are not yet
    sent. The next cycle decides them again.
    """

    def __init__(self, site: Site, clusters: Mapping[str, Cluster], now: int) -> None:
        self._site, self._clusters, self._now = site, clusters, now

    def _cluster(self, manager: str) -> Cluster:
        self._clusters[manager].advance(self._now)
        return self._clusters[manager]

    def _job(self, job: str, withdraw: bool = True) -> tuple[Cluster, JobRecord]:
        cluster, record = find_job(self._clusters, job)
        cluster.advance(self._now)
        if withdraw:
            runs.withdraw(cluster, record)
        return cluster, record

    def find(self, job: str) -> JobName:
        """Raises NoSuchJobError."""
        cluster, record = find_job(self._clusters, job)
        return JobName(cluster.name, record.job.id, record.reported.user)

    def matching(self, glob: str, owner: str | None) -> Iterator[list[JobName]]:
        """The jobs of one owner or of all whose id matches, with or without its server's name.

        The scheduler may be used between one lot and the next.
        """
        matches = re.compile(fnmatch.translate(glob)).match
        for manager, cluster in list(self._clusters.items()):
            ids = list(cluster.jobs)
            for first in range(0, len(ids), _LOT):
                yield [
                    JobName(manager, job, record.reported.user)
                    for job in ids[first : first + _LOT]
                    if (record := cluster.jobs.get(job))
                    and owner in (None, record.reported.user)
                    and (matches(job) or matches(job.partition(".")[0]))
                ]

    def exists(self, job: JobName) -> bool:
        cluster = self._clusters.get(job.manager)
        record = cluster.jobs.get(job.id) if cluster else None
        return record is not None and record.reported.user == job.owner

    def pause(self, paused: bool) -> None:
        for cluster in self._clusters.values() if paused else ():
            _require_control(cluster, "stop jobs from starting")
        self._site.paused, self._site.journal.records["pause"] = paused, Pause() if paused else None
        for manager in self._clusters if paused else ():
            runs.withdraw_all(self._cluster(manager))

    def hold(self, job: str, holds: Collection[Hold], message: str = "") -> None:
        """A user hold does not replace the message of an administrator's."""
        cluster, record = self._job(job)
        _require_control(cluster, "hold a job")
        old = cluster.overrides_of(record)
        if old.holds - {"user"} and set(holds) == {"user"}:
            message = old.hold_message
        held = _shared(old.holds.union(holds))
        queueing.override(cluster, record, holds=held, hold_message=message)

    def release(self, job: str, holds: Collection[Hold], deferral: bool) -> Release:
        cluster, record = self._job(job, withdraw=False)
        old = cluster.overrides_of(record)
        left = _shared(old.holds.difference(holds))
        if left != old.holds:
            queueing.override(
                cluster, record, holds=left, hold_message=old.hold_message * bool(left)
            )
        if (deferral or "batch" in old.holds - left) and (old.deferred_until or old.refusals):
            queueing.override(
                cluster, record, deferred_until=0, deferrals=0, refusals=0, refused_nodes=()
            )
        return Release(
            anything=left != old.holds or (deferral and old.deferred_until > self._now),
            holds=left,
            deferred=cluster.overrides_of(record).deferred_until > self._now,
            held_by_manager=record.job.state is JobState.HOLD,
            barrier=record.barrier.text if record.barrier and not record.run else "",
        )

    def set_priority(self, job: str, priority: int, relative: bool = False) -> None:
        """An absolute priority outranks every calculated one; 0 clears it."""
        if abs(priority) > HIGHEST or (priority < 0 and not relative):
            raise SchedulerError(f"a priority is from {-HIGHEST if relative else 0} to {HIGHEST}")
        cluster, record = self._job(job)
        system = None if relative or not priority else priority
        queueing.override(
            cluster, record, system_priority=system, relative_priority=priority if relative else 0
        )

    def set_qos(self, job: str, qos: str, privileged: bool) -> None:
        cluster, record = self._job(job)
        allowed, _ = cluster.intake.profiles.qos_choice(record.job, record.profile.account)
        defined = ("qos", qos) in self._site.settings.credentials.named
        job = record.job.id
        if record.run and not privileged:
            raise SchedulerError(f"job {job} has started, so only an administrator may do this")
        if not (qos in (allowed or ()) or defined or qos == DEFAULT_QOS):
            raise SchedulerError(f"there is no QOS {qos}")
        if not privileged and allowed is not None and qos not in allowed:
            raise SchedulerError(f"job {job} may use QOS {', '.join(sorted(allowed))}, not {qos}")
        queueing.override(cluster, record, qos=qos)

    def run(
        self,
        job: str,
        nodes: Sequence[str] = (),
        partition: str = "",
        *,
        ignore_policies: bool = False,
        ignore_reservations: bool = False,
    ) -> Start:
        """Book a start ahead of the queue, and return the command.

        Policies are limits, holds and whatever else bars a job. Nothing overcommits a node.
        """
        cluster, record = self._job(job)
        _require_control(cluster, "start a job")
        queueing.refresh(cluster)
        job, funding = record.job.id, Funding(cluster)
        rules = Rules(cluster, cluster.policy, funding)
        if not record.run:
            funding.move(record)
        if obstacle := self._obstacle(cluster, record, None if ignore_policies else rules):
            raise SchedulerError(f"job {job} cannot start: {obstacle}")
        if unknown := [name for name in nodes if name not in cluster.table.index]:
            raise SchedulerError(f"there is no node {unknown[0]}")
        if partition and partition not in cluster.table.values("partition"):
            raise SchedulerError(f"there is no partition {partition}")
        attempt = cluster.placer.attempt(record, self._now)
        if ignore_reservations:
            attempt = Attempt(record, self._now, cluster.planner.free)
        attempt.only = cluster.table.named(
            () if attempt.short_of_quota else nodes or cluster.table.index
        )
        attempt.patient = False
        if partition:
            attempt.only &= cluster.table.having("partition", partition)
        if not (allocation := cluster.placer.place(attempt)):
            reason = Explainer(cluster, None).explain(record)
            vague = nodes or partition or ignore_policies or not reason
            cause = reason.text if reason and not vague else "the nodes are in use or reserved"
            raise SchedulerError(f"job {job} does not fit now: {cause}")
        if not ignore_policies and (excess := rules.allowance(record, True).excess(allocation)):
            raise SchedulerError(f"job {job} would exceed {excess[0].name}{_FORCE}")
        return runs.begin(cluster, record, allocation, backfilled=False)

    def _obstacle(self, cluster: Cluster, record: JobRecord, rules: Rules | None) -> str:
        if record.run:
            return "it has been started already"
        if record.job.blocked or record.job.state is JobState.HOLD:
            return record.job.blocked or "it is held in its resource manager"
        barrier = record.barrier or timed_barrier(record, cluster.overrides_of(record), self._now)
        if not barrier and cluster.settles_at(record) > self._now:
            return SETTLING.text
        if rules and not barrier and (objection := rules.objection(record, hard=True)):
            barrier = objection.refusal()
        return barrier.text + _FORCE if rules and barrier else ""

    def keep(self, manager: str, job: str) -> None:
        """Let a job compete again, since its manager did not cancel it."""
        if manager in self._clusters and (record := self._cluster(manager).jobs.get(job)):
            queueing.override(self._clusters[manager], record, cancelled_until=0)

    def control(
        self, job: str, action: Literal["cancel", "suspend", "resume", "requeue"]
    ) -> Command:
        """Return the command to send. A job is resumed only onto free processors."""
        cluster, record = self._job(job)
        run, name = record.run, record.job.id
        if action == "cancel":
            return dismiss(cluster, record)
        if action != "resume":
            if not run or run.stored.suspended_since:
                raise SchedulerError(f"job {name} is not running")
            # What was preempted resumes by itself; what an administrator suspends must not.
            runs.clear_preempted(cluster, record)
            return stop(cluster, record, "SUSPEND" if action == "suspend" else "REQUEUE")
        if not run or run.state is not RunState.SUSPENDED:
            raise SchedulerError(f"job {name} is not suspended")
        for node, amounts in cluster.accounting.needs_to_resume(record).items():
            if not cluster.planner.fits({node: amounts}):
                busy = cluster.table.nodes[node].name
                raise SchedulerError(f"job {name} cannot resume: {busy} is in use")
        return runs.resume(cluster, record)

    def deposit(self, account: str, amount: float) -> None:
        """A negative amount withdraws, but never what is spent or under a lien."""
        site = self._site
        if site.policy.plugins.banks:
            raise SchedulerError("a plugin keeps the accounts, so the built-in bank is not in use")
        if not re.fullmatch(r"\S+", account):
            raise SchedulerError("an account's name is one word")
        if amount < 0 and -amount > (funds := site.ledger.funds(account)):
            raise SchedulerError(f"account {account} has only {funds:.0f} processor-seconds left")
        site.ledger.deposit(account, amount)

    def reserve(self, wanted: AdminReservation, tasks: int = 0) -> Reserved:
        """Reserve `wanted.nodes`, or `tasks` of them that no other reservation has.

        Its name gets a number.
        """
        if not re.fullmatch(r"[\w-]{1,64}", wanted.name):
            raise SchedulerError("a reservation's name is up to 64 letters, digits, - and _")
        cluster = self._cluster(wanted.manager)
        _require_control(cluster, "reserve nodes")
        runs.withdraw_all(cluster)
        queueing.refresh(cluster)
        start, end = max(wanted.start, self._now), min(wanted.end, FOREVER)
        if end <= self._now:
            raise SchedulerError("the reservation would end in the past")
        if end <= start:
            raise SchedulerError("the reservation would end before it begins")
        nodes = self._choose_nodes(cluster, replace(wanted, start=start, end=end), tasks)
        calendars = [each.calendar for each in self._clusters.values()]
        taken = {name for each in calendars for name in each.administrative}
        if self._site.clock.stepped > 0:
            # These come back if the clock is put back.
            taken.update(name for each in calendars for name in each.lapsed)
        name = next(f"{wanted.name}.{n}" for n in count() if f"{wanted.name}.{n}" not in taken)
        reservation = replace(wanted, name=name, nodes=nodes, start=start, end=end)
        for calendar in calendars:
            calendar.lapsed.pop(name, None)
        cluster.calendar.store(name, reservation)
        queueing.refresh_calendar(cluster)
        occupants = (cluster.planner.occupants[cluster.table.index[node]] for node in nodes)
        inside = {b.label for bookings in occupants for b in bookings if b.end > start}
        return describe_new(cluster, reservation, sorted(inside))

    def _choose_nodes(
        self, cluster: Cluster, wanted: AdminReservation, tasks: int
    ) -> tuple[str, ...]:
        table, calendar = cluster.table, cluster.calendar
        offered = table.named(wanted.nodes)
        if not offered.any():
            raise SchedulerError("no node matches")
        for resource, _ in wanted.resources:
            table.row(resource)
        if not tasks:
            return tuple(name for name in wanted.nodes if name in table.index)
        level = calendar.unreserved([(wanted.start, wanted.end)], cluster.planner.windows.given)
        room = np.minimum(calendar.task_room(wanted.resources, level), 1) * (offered & table.usable)
        if room.sum() < tasks:
            raise SchedulerError(
                f"only {room.sum()} of the {tasks} nodes are up and unreserved then"
            )
        return tuple(calendar.pick(room, tasks, offered, wanted.start))

    def release_reservation(self, name: str) -> None:
        for cluster in self._clusters.values():
            if name in cluster.calendar.administrative:
                cluster.advance(self._now)
                cluster.calendar.store(name, None)
                return
            terms = cluster.calendar.terms.get(cluster.calendar.full_name(name))
            if terms and terms.kind != "administrative":
                standing = terms.kind == "standing"
                where = "maui.cfg" if standing else f"resource manager {cluster.name}"
                raise SchedulerError(f"reservation {name} is defined in {where}: remove it there")
        raise SchedulerError(f"there is no reservation {name}")
