"""The policies that may refuse an eligible job now. A pass and `checkjob` ask the same ones."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from wikibridge.scheduler.arrays import Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.entries import Allocation, Entry
from wikibridge.scheduler.limits import JOB, NODE, PS, Cap
from wikibridge.scheduler.runs import lien_for
from wikibridge.scheduler.sieve import PES
from wikibridge.scheduler.verdicts import Refusal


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

    def objection(self, entry: Entry, hard: bool) -> Objection | None:
        cluster, limits = self._cluster, entry.standing.profile.limits
        if limits.active:
            amounts = cluster.amounts(entry)
            if excess := limits.exceeded(amounts, cluster.now, hard):
                cap, room = excess
                limit = cap.hard if hard else cap.soft
                return Objection(
                    lambda: cap.refusal(amounts[cap.metric], limit - room, limit), cap.metric, room
                )
        if entry.job.end_date and cluster.now + entry.wclimit > entry.job.end_date:
            text = "it could not run for its whole limit before its end date"
            return Objection(lambda: Refusal("end date", text, never=True))
        if self._usage is not None and (objection := self._over_share(entry)):
            return objection
        if self._site.teller.enabled and (objection := self._unfunded(entry)):
            return objection
        if self._site.plugins.rules and (
            refusal := self._site.plugins.check(entry.job, cluster.now)
        ):
            return Objection(lambda: refusal)
        return None

    def _over_share(self, entry: Entry) -> Objection | None:
        assert self._usage is not None
        for kind, name in entry.profile.members:
            target = entry.profile.settings[kind].fs_target
            index = self._site.fairshare.keys.get(f"{kind}:{name}", len(self._usage))
            if target and target.kind == "cap" and index < len(self._usage) and self._usage[0]:
                unit, scale = ("", 1) if target.absolute else ("%", 100 / self._usage[0])
                if (share := self._usage[index] * scale) >= target.percent:
                    text = f"{kind} {name} has had {share:.1f}{unit} of recent usage"
                    refusal = Refusal(
                        "FSTARGET", f"{text}, and its cap is {target.percent:g}{unit}"
                    )
                    return Objection(lambda: refusal, JOB)  # noqa: B023
        return None

    def payer(self, entry: Entry) -> tuple[str, float | None]:
        """The account that would pay (its own unless only the fallback can), and its funds."""
        teller, account = self._site.teller, entry.profile.names.get("account", "")
        funds = teller.funds(account)
        moved = self._cluster.marks_of(entry).account
        if funds is not None and funds < lien_for(self._cluster, entry) and not moved:
            if (fallback := teller.fallback(account)) and (
                other := teller.funds(fallback) or 0
            ) > funds:
                return fallback, other
        return account, funds

    def _unfunded(self, entry: Entry) -> Objection | None:
        (account, funds), needed = self.payer(entry), lien_for(self._cluster, entry)
        if funds is None:
            return Objection(
                lambda: Refusal("bank", "the bank does not answer"), JOB, unfunded=True
            )
        if funds >= needed:
            return None
        whose = f"account {account} has {funds:.0f}" if account else "it names no account"
        refusal = Refusal("bank", f"it needs a lien of {needed:.0f} processor-seconds and {whose}")
        return Objection(
            lambda: refusal, PES if self._site.teller.by_equivalents else PS, funds, True
        )

    def node_excess(
        self, entry: Entry, allocation: Allocation, hard: bool
    ) -> tuple[Cap, int] | None:
        """For a job that asks for no number of nodes: a MAXNODE that these nodes would pass."""
        if entry.shape.totals[1]:
            return None
        nodes = {(self._cluster.name, node) for _, node, _ in allocation}
        for cap in entry.standing.profile.limits.node_caps:
            more = len(nodes - cap.meter.shared_nodes.keys())
            if cap.meter.used(NODE, self._cluster.now) + more > (cap.hard if hard else cap.soft):
                return cap, more
        return None

    def nodes_in_use(self, cap: Cap) -> Mask:
        """Those that count against this limit already."""
        held: Iterable[tuple[str, int]] = cap.meter.shared_nodes  # type: ignore[assignment]
        return self._cluster.table.mask(node for name, node in held if name == self._cluster.name)
