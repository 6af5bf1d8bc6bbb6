"""What administrators and owners do to jobs and nodes. Callers check who may."""

import re
from collections.abc import Collection, Sequence
from itertools import count
from typing import Literal

import numpy as np
from msgspec.structs import replace

from wikibridge.model import Command, JobState, Requeue, Start, Suspend
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.lifecycle import runs
from wikibridge.scheduler.lifecycle.enforcement import dismiss, stop
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.policy.barriers import timed_barrier
from wikibridge.scheduler.policy.entitlements import DEFAULT_QOS
from wikibridge.scheduler.policy.priority import HIGHEST
from wikibridge.scheduler.results import SchedulerError
from wikibridge.scheduler.scheduler import Scheduler
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.stored import AdminReservation

Hold = Literal["user", "system", "batch"]
_FORCE = " (runjob -f overrides that)"


class Operations:
    """Each takes effect at `now`. Store the journal before acknowledging one."""

    def __init__(self, scheduler: Scheduler, now: int) -> None:
        self._scheduler, self._now = scheduler, now

    def _job(self, job: str) -> tuple[Cluster, Entry]:
        cluster, entry = self._scheduler.find(job)
        cluster.advance(self._now)
        return cluster, entry

    def hold(self, job: str, holds: Collection[Hold], message: str = "") -> None:
        """A user hold does not replace the message of an administrator's."""
        cluster, entry = self._job(job)
        marks = cluster.marks_of(entry)
        if marks.holds - {"user"} and set(holds) == {"user"}:
            message = marks.hold_message
        cluster.mark(entry, holds=marks.holds.union(holds), hold_message=message)

    def release(self, job: str, holds: Collection[Hold], deferral: bool) -> bool:
        """Return whether there was anything to release."""
        cluster, entry = self._job(job)
        marks = cluster.marks_of(entry)
        left = marks.holds.difference(holds)
        if left == marks.holds and not (deferral and (marks.deferred_until or marks.refusals)):
            return False
        cluster.mark(entry, holds=left, hold_message=marks.hold_message if left else "")
        if deferral or "batch" in marks.holds - left:
            cluster.mark(entry, deferred_until=0, deferrals=0, refusals=0, refused_nodes=())
        return left != marks.holds or (deferral and marks.deferred_until > self._now)

    def set_priority(self, job: str, priority: int, relative: bool = False) -> None:
        """An absolute priority outranks every calculated one; 0 clears it."""
        if abs(priority) > HIGHEST or (priority < 0 and not relative):
            raise SchedulerError(f"a priority is from {-HIGHEST if relative else 0} to {HIGHEST}")
        cluster, entry = self._job(job)
        system = None if relative or not priority else priority
        cluster.mark(entry, system_priority=system, relative_priority=priority if relative else 0)

    def set_qos(self, job: str, qos: str, privileged: bool) -> None:
        cluster, entry = self._job(job)
        allowed, _ = cluster.intake.profiles.qos_choice(entry.job, entry.profile.account)
        defined = ("qos", qos) in self._scheduler.settings.credentials.named
        job = entry.job.id
        if entry.activity and not privileged:
            raise SchedulerError(f"job {job} has started, so only an administrator may do this")
        if not (qos in (allowed or ()) or defined or qos == DEFAULT_QOS):
            raise SchedulerError(f"there is no QOS {qos}")
        if not privileged and allowed is not None and qos not in allowed:
            raise SchedulerError(f"job {job} may use QOS {', '.join(sorted(allowed))}, not {qos}")
        cluster.mark(entry, qos=qos)

    def run(
        self,
        job: str,
        nodes: Sequence[str] = (),
        partition: str = "",
        *,
        ignore_policies: bool = False,
        ignore_reservations: bool = False,
    ) -> tuple[str, Start]:
        """Book a start ahead of the queue; return the manager and the command.

        Policies are limits, holds and whatever else bars a job. Nothing overcommits a node.
        """
        cluster, entry = self._job(job)
        cluster.refresh()
        job, rules = entry.job.id, Rules(cluster)
        if not entry.activity:
            rules.funding.move(entry)
        if obstacle := self._obstacle(cluster, entry, None if ignore_policies else rules):
            raise SchedulerError(f"job {job} cannot start: {obstacle}")
        if unknown := [name for name in nodes if name not in cluster.table.index]:
            raise SchedulerError(f"there is no node {unknown[0]}")
        if partition and partition not in cluster.table.values("partition"):
            raise SchedulerError(f"there is no partition {partition}")
        attempt = cluster.placer.attempt(entry, self._now)
        if ignore_reservations:
            attempt = Attempt(entry, self._now, cluster.planner.free)
        attempt.only = cluster.table.named(nodes or cluster.table.index)
        if partition:
            attempt.only &= cluster.table.having("partition", partition)
        if not (allocation := cluster.placer.place(attempt)):
            reason = self._scheduler.explain(cluster, entry, self._now)
            vague = nodes or partition or ignore_policies or not reason
            cause = reason.text if reason and not vague else "the nodes are in use or reserved"
            raise SchedulerError(f"job {job} does not fit now: {cause}")
        if not ignore_policies and (excess := rules.node_excess(entry, allocation, hard=True)):
            raise SchedulerError(f"job {job} would pass {excess[0].name}{_FORCE}")
        return cluster.name, runs.begin(cluster, entry, allocation, backfilled=False)

    def _obstacle(self, cluster: Cluster, entry: Entry, rules: Rules | None) -> str:
        if entry.activity:
            return "it has been started already"
        if entry.job.blocked or entry.job.state is JobState.HOLD:
            return entry.job.blocked or "it is held in its resource manager"
        barrier = entry.barrier or timed_barrier(entry, cluster.marks_of(entry), self._now)
        if not barrier and entry.not_before > self._now:
            return "it was seen to end or told to"
        if rules and not barrier and (objection := rules.objection(entry, hard=True)):
            barrier = objection.refusal()
        return barrier.text + _FORCE if rules and barrier else ""

    def keep(self, manager: str, job: str) -> None:
        """Let a waiting job compete again, since its manager did not cancel it."""
        cluster = self._scheduler.cluster(manager, self._now)
        if (entry := cluster.entries.get(job)) and not entry.activity:
            cluster.keep_out(entry, 0)

    def control(
        self, job: str, action: Literal["cancel", "suspend", "resume", "requeue"]
    ) -> tuple[str, Command]:
        """Return the manager and the command. A job is resumed only onto free processors."""
        cluster, entry = self._job(job)
        activity, name = entry.activity, entry.job.id
        if action == "cancel":
            command = stop(cluster, entry, "CANCEL") if activity else dismiss(cluster, entry)
            return cluster.name, command
        if not activity or (action == "resume") != bool(activity.run.suspended_since):
            state = "suspended" if action == "resume" else "running"
            raise SchedulerError(f"job {name} is not {state}")
        if action != "resume":
            # What was preempted resumes by itself; what an administrator suspends must not.
            cluster.store_marks(replace(cluster.marks_of(entry), preempted=False))
            return cluster.name, Suspend(name) if action == "suspend" else Requeue(name)
        _, needs = cluster.books.split_by_suspension(cluster.books.pieces_of(entry))
        for node, amounts in needs.items():
            if any(cluster.planner.free[row, node] < amount for row, amount in amounts.items()):
                busy = cluster.table.nodes[node].name
                raise SchedulerError(f"job {name} cannot resume: {busy} is in use")
        return cluster.name, runs.resume(cluster, entry)

    def deposit(self, account: str, amount: float) -> None:
        """A negative amount withdraws, but never what is spent or under a lien."""
        site = self._scheduler.site
        if site.plugins.banks:
            raise SchedulerError("a plugin keeps the accounts, so the built-in bank is not in use")
        if not re.fullmatch(r"\S+", account):
            raise SchedulerError("an account's name is one word")
        if amount < 0 and -amount > (funds := site.ledger.funds(account)):
            raise SchedulerError(f"account {account} has only {funds:.0f} available")
        site.ledger.deposit(account, amount)

    def reserve(
        self, wanted: AdminReservation, tasks: int = 0
    ) -> tuple[AdminReservation, list[str]]:
        """Reserve `wanted.nodes`, or `tasks` of them that no other reservation has.

        Its name gets a number. Return it, and the running jobs that will still be in it.
        """
        if not re.fullmatch(r"[\w-]{1,64}", wanted.name):
            raise SchedulerError("a reservation's name is up to 64 letters, digits, - and _")
        cluster = self._scheduler.cluster(wanted.manager, self._now)
        cluster.refresh()
        start, end = max(wanted.start, self._now), min(wanted.end, FOREVER)
        if end <= self._now:
            raise SchedulerError("the reservation would end in the past")
        if end <= start:
            raise SchedulerError("the reservation would end before it begins")
        nodes = self._choose_nodes(cluster, replace(wanted, start=start, end=end), tasks)
        clusters = self._scheduler.clusters.values()
        taken = {name for each in clusters for name in each.calendar.administrative}
        name = next(f"{wanted.name}.{n}" for n in count() if f"{wanted.name}.{n}" not in taken)
        reservation = replace(wanted, name=name, nodes=nodes, start=start, end=end)
        cluster.calendar.administrative[name] = reservation
        self._scheduler.journal.records[f"reservation {name}"] = reservation
        cluster.calendar.invalidate()
        occupants = (cluster.planner.occupants[cluster.table.index[node]] for node in nodes)
        inside = {b.label for bookings in occupants for b in bookings if b.end > start}
        return reservation, sorted(inside)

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
        level = calendar.unreserved([(wanted.start, wanted.end)], cluster.planner.fences.all)
        room = np.minimum(calendar.task_room(wanted.resources, level), 1) * (offered & table.usable)
        if room.sum() < tasks:
            raise SchedulerError(
                f"only {room.sum()} of the {tasks} nodes are up and unreserved then"
            )
        return tuple(calendar.pick(room, tasks, offered, wanted.start))

    def release_reservation(self, name: str) -> None:
        for cluster in self._scheduler.clusters.values():
            if cluster.calendar.administrative.pop(name, None):
                cluster.advance(self._now)
                cluster.calendar.invalidate()
                self._scheduler.journal.records[f"reservation {name}"] = None
                return
            terms = cluster.calendar.terms.get(cluster.calendar.full_name(name))
            if terms and terms.kind != "administrative":
                standing = terms.kind == "standing"
                where = "maui.cfg" if standing else f"resource manager {cluster.name}"
                raise SchedulerError(f"reservation {name} is defined in {where}: remove it there")
        raise SchedulerError(f"there is no reservation {name}")
