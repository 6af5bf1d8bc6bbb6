"""The policies that may refuse an eligible job now. A cycle and `checkjob` ask the same ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from wikibridge.model import Quota
from wikibridge.model.gres import common_name
from wikibridge.scheduler.arrays import Floats, Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import PES
from wikibridge.scheduler.lifecycle.funding import Funding, lien_for
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.queue import Jobs
from wikibridge.scheduler.state.requests import Allocation, Shape
from wikibridge.scheduler.state.usage import JOB, NODE, PS, Cap


class Objection(NamedTuple):
    """A refusal, worded only on demand, and how much the job's credentials have left."""

    refusal: Callable[[], Refusal]
    metric: int | None = None
    room: float = 0
    unfunded: bool = False
    retry_at: int = 0
    by_quota: bool = False
    covers: Callable[[Jobs], Mask] | None = None
    """Finds the other jobs that would get the same refusal."""


def quota_refusal(quota: Quota, amount: int, used: int) -> Refusal:
    if amount > quota.size:
        return Refusal(
            quota.rule, f"it needs {amount} and {quota.name} is {quota.size}", never=True
        )
    if used + amount <= quota.size:
        return Refusal(quota.rule, f"what is free of {quota.name} is reserved for a job ahead")
    text = (
        f"{quota.name} is {quota.size}: running jobs hold {used}, and this one needs {amount} more"
    )
    return Refusal(quota.rule, text)


def least_amounts(cluster: Cluster, record: JobRecord) -> Sequence[float]:
    """What a job would add to each metric of a limit, on the fewest nodes that could hold it."""
    amounts, shape, limits = cluster.accounting.amounts(record), record.shape, record.profile.limits
    if shape.totals.nodes or not (limits.node_caps or (limits.gres_caps and shape.gres)):
        return amounts
    least = list(amounts)
    least[NODE] = nodes = cluster.placer.cached(
        (shape, NODE), lambda: _fewest_nodes(cluster, shape)
    )
    if len(shape.needs) == 1 and not shape.layout:
        each = {common_name(name): n for name, n in shape.needs[0].request.node_gres}
        for cap in limits.gres_caps:
            least[cap.metric] = max(least[cap.metric], nodes * each.get(cap.gres, 0))
    return least


def _fewest_nodes(cluster: Cluster, shape: Shape) -> int:
    """Nodes that are down count too. 0 if there are too few."""
    capacity, need = cluster.planner.capacity, shape.needs[0]
    room, wanted = capacity[PROCS], shape.procs
    if len(shape.needs) == 1 and not shape.layout:
        nodes = cluster.placer.suited(need.match).nonzero()[0]
        room = need.demand.room(capacity.take(nodes, axis=1), nodes, capacity)
        wanted = need.request.tasks
    fewest = int(np.sort(room)[::-1].cumsum().searchsorted(wanted)) + 1
    return fewest if fewest <= len(room) else 0


class Rules:
    """Good for one cycle."""

    def __init__(self, cluster: Cluster, policy: Policy, funding: Funding) -> None:
        self._cluster, self._policy, self._funding = cluster, policy, funding
        self._accounting, self._fairshare = cluster.accounting, cluster.site.fairshare
        self._usage = self._fairshare.usage() if policy.has_share_caps else None
        self._pledged: dict[JobRecord, Booking] = {}

    def pledge(self, record: JobRecord, booking: Booking | None) -> None:
        """Count a preemptor as started, or with None no longer: its limits and funds must last."""
        if booking:
            self._pledged[record] = booking
        else:
            del self._pledged[record]

    def _others_pledged(self, record: JobRecord) -> list[JobRecord]:
        return [other for other in self._pledged if other is not record]

    def _room(self, cap: Cap, hard: bool, record: JobRecord) -> float:
        room = self._accounting.room(cap, hard)
        for other in self._others_pledged(record) if self._pledged else ():
            if cap.meter in other.profile.limits.meters:
                pieces = self._pledged[other].pieces
                if cap.gres:
                    room = max(room - self._accounting.gres_of(other, pieces).get(cap.gres, 0), 0)
                elif cap.metric == NODE:
                    room -= len(pieces)
                else:
                    room -= self._accounting.amounts(other)[cap.metric]
        return room

    def objection(self, record: JobRecord, hard: bool) -> Objection | None:
        limits = record.context.profile.limits
        if (limits.node_caps or limits.gres_caps) and (objection := self._too_wide(record)):
            return objection
        if limits.active and (objection := self._over_limit(record, hard)):
            return objection
        if record.job.quotas and (objection := self._over_quota(record)):
            return objection
        return self.beyond_limits(record)

    def beyond_limits(self, record: JobRecord) -> Objection | None:
        """What would stop the job even if all its limits had room."""
        cluster = self._cluster
        if record.job.end_date and cluster.now + record.wclimit > record.job.end_date:
            text = "it could not run for its whole limit before its end date"
            return Objection(lambda: Refusal("end date", text, never=True))
        if self._usage is not None and (objection := self._over_share(record, self._usage)):
            return objection
        if self._policy.teller.enabled and (objection := self._unfunded(record)):
            return objection
        if refusal := self._policy.plugins.check(record.job, cluster.now, self._accounting.running):
            return Objection(lambda: refusal, retry_at=refusal.retry_at)
        return None

    def _over_limit(self, record: JobRecord, hard: bool) -> Objection | None:
        amounts = self._accounting.amounts(record)
        for cap in record.context.profile.limits.active:
            if (amount := amounts[cap.metric]) > (room := self._room(cap, hard, record)):
                pledged = self._accounting.room(cap, hard) - room if self._pledged else 0
                used, limit = self._accounting.used(cap) + pledged, cap.hard if hard else cap.soft
                state = "running or preempting" if pledged > 0 else "running"
                return Objection(partial(cap.refusal, amount, used, limit, state), cap.metric, room)
        return None

    def _over_quota(self, record: JobRecord) -> Objection | None:
        """A planned quota is waited for as nodes are, unless it can never be enough."""
        quotas = self._cluster.planner.quotas
        for name, amount in record.job.quotas:
            if quota := quotas.listed.get(name):
                used = 0 if quota.planned else quotas.used.get(name, 0)
                for other in () if quota.planned else self._others_pledged(record):
                    used += dict(other.job.quotas).get(name, 0)
                if used + amount > quota.size:
                    return Objection(partial(quota_refusal, quota, amount, used), by_quota=True)
        return None

    def _too_wide(self, record: JobRecord) -> Objection | None:
        """A MAXNODE or MAXGRES that the job would pass even on the fewest nodes that hold it."""
        amounts, limits = least_amounts(self._cluster, record), record.profile.limits
        for cap in (*limits.node_caps, *limits.gres_caps):
            if amounts[cap.metric] > cap.hard:
                return Objection(partial(cap.refusal, amounts[cap.metric], 0, cap.hard))
        return None

    def _over_share(self, record: JobRecord, usage: Floats) -> Objection | None:
        for kind, name in record.profile.members:
            target = record.profile.settings[kind].fs_target
            index = self._fairshare.keys.get(f"{kind}:{name}", len(usage))
            if target and target.kind == "cap" and index < len(usage) and usage[0]:
                unit, scale = ("", 1) if target.absolute else ("%", 100 / usage[0])
                if (share := usage[index] * scale) >= target.percent:
                    text = f"{kind} {name} has had {share:.1f}{unit} of recent usage"
                    text += f", and its cap is {target.percent:g}{unit}"
                    return Objection(partial(Refusal, "FSTARGET", text), JOB)
        return None

    def _unfunded(self, record: JobRecord) -> Objection | None:
        (account, funds), needed = self._funding.payer(record), lien_for(self._cluster, record)
        if funds is None:
            silent = Refusal("bank", "the bank does not answer")
            return Objection(lambda: silent, JOB, unfunded=True)
        for other in self._others_pledged(record):
            funds -= lien_for(self._cluster, other) * (self._funding.payer(other)[0] == account)
        if funds >= needed:
            return None
        whose = f"account {account} has {funds:.0f}" if account else "it names no account"
        refusal = Refusal("bank", f"it needs a lien of {needed:.0f} processor-seconds and {whose}")
        metric = PES if self._policy.teller.by_equivalents else PS
        return Objection(lambda: refusal, metric, funds, unfunded=True)

    def node_excess(
        self, record: JobRecord, allocation: Allocation, hard: bool, cleared: Ints | None = None
    ) -> tuple[Cap, int] | None:
        """A MAXGRES, or the MAXNODE of a job that names no number, that these nodes would pass."""
        if record.shape.gres and record.context.profile.limits.gres_caps:
            pieces = record.shape.pieces(allocation, self._cluster.table, cleared=cleared)
            held = self._accounting.gres_of(record, pieces)
            for cap in record.context.profile.limits.gres_caps:
                if (amount := held.get(cap.gres, 0)) > self._room(cap, hard, record):
                    return cap, amount
        if record.shape.totals.nodes or not record.context.profile.limits.node_caps:
            return None
        nodes = {(self._cluster.name, node) for _, node, _, _ in allocation}
        for cap in record.context.profile.limits.node_caps:
            more = len([node for node in nodes if node not in self._accounting.meter(cap).nodes])
            if more > self._room(cap, hard, record):
                return cap, more
        return None

    def nodes_within(self, cap: Cap, attempt: Attempt, hard: bool) -> Mask:
        """The nodes that count against the limit already, and the roomiest that it still allows."""
        cluster, record = self._cluster, attempt.record
        if cap.gres:
            every = np.arange(len(cluster.table.nodes))
            room = cluster.placer.room(attempt, record.shape.needs[0], every)
            room = room * cluster.placer.suitable(record)
            return self._accounting.nodes_within_gres(cap, record, room, hard)
        counted = self._accounting.meter(cap).nodes
        within = cluster.table.mask(node for name, node in counted if name == cluster.name)
        others = (cluster.placer.suitable(record) & ~within).nonzero()[0]
        room = cluster.placer.room(attempt, record.shape.needs[0], others)
        spare = self._accounting.room(cap, hard)
        within[others.take((-room).argsort(kind="stable")[: max(0, int(spare))])] = True
        return within
