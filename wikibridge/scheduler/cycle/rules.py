"""The policies that may refuse an eligible job now. A pass and `checkjob` ask the same ones."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from wikibridge.scheduler.arrays import Floats, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.pruning import PES
from wikibridge.scheduler.lifecycle.funding import Funding, lien_for
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.policy.limits import JOB, NODE, PS, Cap
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.requests import Allocation


class Objection(NamedTuple):
    """A refusal, worded only on demand, and how much the job's credentials have left."""

    refusal: Callable[[], Refusal]
    metric: int | None = None
    room: float = 0
    unfunded: bool = False


class Rules:
    """Good for one pass."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._site = cluster, cluster.site
        self._usage = self._site.fairshare.usage() if self._site.has_share_caps else None
        self.funding = Funding(cluster)

    def objection(self, entry: Entry, hard: bool) -> Objection | None:
        cluster, limits = self._cluster, entry.standing.profile.limits
        if limits.node_caps and (objection := self._too_wide(entry)):
            return objection
        if limits.active and (objection := self._over_limit(entry, hard)):
            return objection
        if entry.job.end_date and cluster.now + entry.wclimit > entry.job.end_date:
            text = "it could not run for its whole limit before its end date"
            return Objection(lambda: Refusal("end date", text, never=True))
        if self._usage is not None and (objection := self._over_share(entry, self._usage)):
            return objection
        if self._site.teller.enabled and (objection := self._unfunded(entry)):
            return objection
        if refusal := self._site.plugins.check(entry.job, cluster.now):
            return Objection(lambda: refusal)
        return None

    def _over_limit(self, entry: Entry, hard: bool) -> Objection | None:
        amounts = self._cluster.books.amounts(entry)
        if not (excess := entry.standing.profile.limits.exceeded(amounts, self._cluster.now, hard)):
            return None
        cap, room = excess
        limit, amount = cap.hard if hard else cap.soft, amounts[cap.metric]
        return Objection(lambda: cap.refusal(amount, limit - room, limit), cap.metric, room)

    def _too_wide(self, entry: Entry) -> Objection | None:
        """A job that names no number of nodes, and would pass MAXNODE even on the largest."""
        if entry.shape.totals[1]:
            return None
        largest = int(self._cluster.table.size("procs").max(initial=0))
        fewest = -(-entry.shape.procs // largest) if largest else 0
        cap = min(entry.profile.limits.node_caps, key=lambda cap: cap.hard)
        return Objection(lambda: cap.refusal(fewest, 0, cap.hard)) if fewest > cap.hard else None

    def _over_share(self, entry: Entry, usage: Floats) -> Objection | None:
        for kind, name in entry.profile.members:
            target = entry.profile.settings[kind].fs_target
            index = self._site.fairshare.keys.get(f"{kind}:{name}", len(usage))
            if target and target.kind == "cap" and index < len(usage) and usage[0]:
                unit, scale = ("", 1) if target.absolute else ("%", 100 / usage[0])
                if (share := usage[index] * scale) >= target.percent:
                    text = f"{kind} {name} has had {share:.1f}{unit} of recent usage"
                    text += f", and its cap is {target.percent:g}{unit}"
                    return Objection(partial(Refusal, "FSTARGET", text), JOB)
        return None

    def _unfunded(self, entry: Entry) -> Objection | None:
        (account, funds), needed = self.funding.payer(entry), lien_for(self._cluster, entry)
        if funds is None:
            silent = Refusal("bank", "the bank does not answer")
            return Objection(lambda: silent, JOB, unfunded=True)
        if funds >= needed:
            return None
        whose = f"account {account} has {funds:.0f}" if account else "it names no account"
        refusal = Refusal("bank", f"it needs a lien of {needed:.0f} processor-seconds and {whose}")
        metric = PES if self._site.teller.by_equivalents else PS
        return Objection(lambda: refusal, metric, funds, unfunded=True)

    def node_excess(
        self, entry: Entry, allocation: Allocation, hard: bool
    ) -> tuple[Cap, int] | None:
        """For a job that asks for no number of nodes: a MAXNODE that these nodes would pass."""
        if entry.shape.totals[1] or not entry.standing.profile.limits.node_caps:
            return None
        nodes = {(self._cluster.name, node) for _, node, _ in allocation}
        for cap in entry.standing.profile.limits.node_caps:
            more = len([node for node in nodes if node not in cap.meter.nodes])
            if cap.meter.used(NODE, self._cluster.now) + more > (cap.hard if hard else cap.soft):
                return cap, more
        return None

    def nodes_within(self, cap: Cap, attempt: Attempt, hard: bool) -> Mask:
        """The nodes that count against the limit already, and the roomiest that it still allows."""
        cluster, entry = self._cluster, attempt.entry
        within = cluster.table.mask(node for name, node in cap.meter.nodes if name == cluster.name)
        others = (cluster.placer.suitable(entry) & ~within).nonzero()[0]
        room = cluster.placer.room(attempt, entry.shape.needs[0], others)
        spare = (cap.hard if hard else cap.soft) - cap.meter.used(NODE, cluster.now)
        within[others.take((-room).argsort(kind="stable")[: max(0, int(spare))])] = True
        return within
