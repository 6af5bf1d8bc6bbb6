"""The policies that may refuse an eligible job now. A cycle and `checkjob` ask the same ones."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from wikibridge.model import Quota, Request
from wikibridge.model.gres import family_of
from wikibridge.scheduler.arrays import Floats, Ints
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.allowance import Allowance, Place, caps_on_placement
from wikibridge.scheduler.cycle.pruning import PES
from wikibridge.scheduler.lifecycle.funding import Funding, lien_for
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.policy.accounting import gres_columns, units_asked
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Allocation, most_on_a_node
from wikibridge.scheduler.state.usage import JOB, NODE, PS, Cap

_TOO_LATE = Refusal("end date", "its time limit would take it past its end date", never=True)


class Objection(NamedTuple):
    """A refusal, worded only on demand, and how much the job's credentials have left."""

    refusal: Callable[[], Refusal]
    metric: int | None = None
    room: float = 0
    unfunded: bool = False
    retry_at: int = 0
    by_quota: bool = False
    set_aside: Callable[[], None] | None = None
    """Keeps the other jobs that would get the same refusal from being tried."""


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
    """What a job would add to each metric of a limit, on the nodes where that is least."""
    amounts, shape, limits = cluster.accounting.amounts(record), record.shape, record.profile.limits
    gres_caps = limits.gres_caps if shape.gres else ()
    if not (gres_caps or (limits.node_caps and not shape.totals.nodes)):
        return amounts
    least = list(amounts)
    for metric, name in [(NODE, ""), *((cap.metric, cap.gres) for cap in gres_caps)]:
        key = (shape, record.context.kind, name)
        fewest = cluster.placer.cached(key, partial(_fewest, cluster, record, name))
        least[metric] = max(least[metric], fewest)
    return least


def _fewest(cluster: Cluster, record: JobRecord, name: str) -> int:
    """Units of this generic resource, or with no name nodes. Nodes that are down count too."""
    shape, capacity, need = record.shape, cluster.planner.capacity, record.shape.needs[0]
    room, wanted = capacity[PROCS], shape.procs
    if len(shape.needs) == 1 and not shape.layout:
        room = need.demand.room(capacity, np.arange(len(room)), capacity)
        room, wanted = room * cluster.placer.suited(need.match), need.request.tasks
    elif name:
        return 0
    found = []
    for zone in cluster.placer.zones(record):
        within = room * zone.nodes
        if within.sum() >= wanted and np.count_nonzero(within) >= need.request.nodes:
            nodes = (
                shape.totals.nodes or int(np.sort(within)[::-1].cumsum().searchsorted(wanted)) + 1
            )
            found.append(_units(cluster, need.request, within, nodes, name) if name else nodes)
    return min(found, default=0)


def _units(cluster: Cluster, request: Request, room: Ints, nodes: int, name: str) -> int:
    """On at least that many nodes. Of a type, it takes only what other types cannot supply."""
    family, columns = family_of(name), cluster.table.derived(gres_columns)
    each, once = units_asked(request, family)
    room = np.minimum(room, most_on_a_node(request))
    alone = request.nodes == 1 and not request.more_nodes
    others = np.minimum(columns[family] - columns[name], room * each + once)
    others = np.sort(others.compress(room >= (request.tasks if alone else 1)))[::-1]
    # What is taken once on each node costs more on every further node.
    most = (request.more_nodes or request.nodes or None) if each else nodes
    return max(request.tasks * each + nodes * once - int(others[:most].sum()), 0)


def hopeless(cluster: Cluster, record: JobRecord) -> Refusal | None:
    """The end date, limit or quota that would stop the job even if no other job ran."""
    if record.job.end_date and cluster.now + record.wclimit > record.job.end_date:
        return _TOO_LATE
    if caps := record.context.profile.limits.active:
        amounts = least_amounts(cluster, record)
        for cap in caps:
            if amounts[cap.metric] > cap.hard:
                return cap.refusal(amounts[cap.metric], 0, cap.hard)
    for name, amount in record.job.quotas:
        if (quota := cluster.planner.quotas.listed.get(name)) and amount > quota.size:
            return quota_refusal(quota, amount, 0)
    return None


class Rules:
    """Good for one cycle."""

    def __init__(self, cluster: Cluster, policy: Policy, funding: Funding) -> None:
        self._cluster, self._policy, self._funding = cluster, policy, funding
        self._accounting, self._fairshare = cluster.accounting, cluster.site.fairshare
        self._usage = self._fairshare.usage() if policy.has_share_caps else None
        self._pledged: dict[JobRecord, Booking] = {}
        self._would_do: dict[Hashable, bool] = {}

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
        if limits.node_caps and (objection := self._too_wide(record)):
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
            return Objection(lambda: _TOO_LATE)
        if self._usage is not None and (objection := self._over_share(record, self._usage)):
            return objection
        if self._policy.teller.enabled and (objection := self._unfunded(record)):
            return objection
        plugins = self._policy.plugins
        if plugins.rules and (
            refusal := plugins.check(record.job, cluster.now, self._accounting.running)
        ):
            return Objection(lambda: refusal, retry_at=refusal.retry_at)
        return None

    def _over_limit(self, record: JobRecord, hard: bool) -> Objection | None:
        asked, limits = self._accounting.amounts(record), record.context.profile.limits
        # Under MAXNODE a job may share nodes that count already, so only its placement tells.
        least = least_amounts(self._cluster, record) if limits.gres_caps else asked
        for cap in limits.active:
            if (amount := (least if cap.gres else asked)[cap.metric]) > (
                room := self._room(cap, hard, record)
            ):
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
        """A MAXNODE that the job would pass even on the fewest nodes that hold it."""
        amounts, limits = least_amounts(self._cluster, record), record.profile.limits
        for cap in limits.node_caps:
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
        refusal = Refusal("bank", f"it may cost {needed:.0f} processor-seconds, and {whose}")
        metric = PES if self._policy.teller.by_equivalents else PS
        return Objection(lambda: refusal, metric, funds, unfunded=True)

    def allowance(self, record: JobRecord, hard: bool) -> Allowance:
        return Allowance(self._cluster, record, lambda cap: self._room(cap, hard, record))

    def allowed_somewhere(self, record: JobRecord) -> bool:
        """Whether its hard limits would allow it on some nodes, if no other job ran."""
        return not caps_on_placement(record) or self._suffices(
            record, Allowance(self._cluster, record)
        )

    def _suffices(self, record: JobRecord, allowance: Allowance) -> bool:
        key = (record.shape, record.context, record.wclimit, allowance.alone)
        if (asked := (*key, *allowance.room.values())) not in self._would_do:
            self._would_do[asked] = allowance.would_do()
        return self._would_do[asked]

    def has_room(self, record: JobRecord, hard: bool) -> bool:
        """Whether its limits have room for it now on some nodes, which may be busy."""
        if not caps_on_placement(record):
            return True
        allowance, least = self.allowance(record, hard), least_amounts(self._cluster, record)
        if any(least[cap.metric] > room for cap, room in allowance.room.items()):
            return False
        # That is only a bound, and a job that no nodes would suit must not stand in others' way.
        return self._suffices(record, allowance)

    def place(
        self, attempt: Attempt, hard: bool, place: Place, cleared: Ints | None = None
    ) -> Allocation | None:
        """Call `place`, and keep its choice within MAXNODE and MAXGRES."""
        if not caps_on_placement(attempt.record):
            return place(attempt)
        return self.allowance(attempt.record, hard).place(attempt, place, cleared)
