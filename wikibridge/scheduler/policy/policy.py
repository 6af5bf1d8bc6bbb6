"""The settings and plugins, in the form that a cycle and the life cycle use."""

from collections.abc import Sequence
from typing import NamedTuple

from wikibridge.config import Settings
from wikibridge.config.parameters.partitions import PartitionSettings
from wikibridge.model import Quota
from wikibridge.scheduler.policy.backfill import built_in_backfill
from wikibridge.scheduler.policy.bank import Backlog, Ledger, Teller
from wikibridge.scheduler.policy.distribution import Pack, RoundRobin
from wikibridge.scheduler.policy.limits import FLOATING, Throttle, floating_quota
from wikibridge.scheduler.policy.plugins import PluginCalls, Plugins
from wikibridge.scheduler.policy.priority import COMPONENTS
from wikibridge.scheduler.policy.recommended import Recommended
from wikibridge.text import format_duration

_NONE = frozenset[str]()


class PartitionPolicy(NamedTuple):
    backfills: bool
    reserves: bool
    keeps_reservations: bool
    """A job that has had a reservation keeps one, whatever its priority becomes."""
    own: PartitionSettings

    @classmethod
    def of(cls, settings: Settings, own: PartitionSettings) -> "PartitionPolicy":
        backfills = (own.backfill or settings.queue.backfill) != "NONE"
        reservations = own.reservation_policy or settings.queue.reservation_policy
        return cls(backfills, backfills and reservations != "NEVER", reservations == "HIGHEST", own)

    def bound_passed(self, procs: int, wclimit: int) -> tuple[str, str]:
        """The name of a bound on one job that this one passes, and words for that; or neither."""
        own = self.own
        for name, asked, most, show in (
            ("SYSTEMMAXJOBWALLTIME", wclimit, own.max_wclimit, format_duration),
            ("SYSTEMMAXPROCPERJOB", procs, own.max_procs, str),
            ("SYSTEMMAXPROCSECONDPERJOB", procs * wclimit, own.max_proc_seconds, str),
        ):
            if most and asked > most:
                return name, f"it asks for {show(asked)} and {name} is {show(most)}"
        return "", ""


class Policy:
    def __init__(
        self,
        settings: Settings,
        plugins: Sequence[object],
        ledger: Ledger,
        backlog: Backlog,
        calls: PluginCalls,
    ) -> None:
        queue, priority = settings.queue, settings.priority
        self.acts = settings.server.mode != "TEST"
        self.plugins = Plugins([*_built_in(settings), *plugins], calls)

        self.accrual = priority.accrual
        """Which of a job's waiting counts towards its priority."""
        self.rejects_negative = priority.reject_negative
        self.weighs_soft_limits = bool(priority.soft_violation.weight)
        self.weighs_bypass = bool(priority.bypass.weight)

        self._usual = PartitionPolicy.of(settings, PartitionSettings())
        self.partitions = {
            name: PartitionPolicy.of(settings, own) for name, own in settings.partitions.items()
        }
        """Those that have settings of their own."""
        every = [self._usual, *self.partitions.values()]
        self.backfills = any(each.backfills for each in every)
        self.backfill_depth = queue.backfill_depth
        self.backfills_each_alone = queue.backfill != "GREEDY" and len(self.plugins.backfills) == 1
        """Backfill tries every job, and the order of any two does not depend on a third."""
        self.reservation_depths = [bucket.depth for bucket in queue.buckets]
        self.depth_by_nodes = queue.policy == "RECOMMENDED"
        """Only jobs that compete for the same nodes count against each other's depth."""
        self.keeps_reservations = any(each.keeps_reservations for each in every)
        self.overtake_time = queue.overtake_time
        self.preemption = queue.preempt
        usage = (getattr(priority, name).weight for name in COMPONENTS["usage"])
        self.ranks_victims = bool(priority.usage.weight and any(usage))

        self.jobs = settings.jobs
        """Bounds on one job, and what follows a failed start or an overrun."""
        floating = settings.nodes.floating
        self.floating = [Quota(floating_quota(n), size, FLOATING, True) for n, size in floating]
        self.throttle = Throttle(settings.credentials, floating if settings.managers[1:] else ())
        targets = [credential.fs_target for credential in settings.credentials.named.values()]
        capped = any(target and target.kind == "cap" for target in targets)
        self.has_share_caps = capped and settings.fairshare.policy != "NONE"
        self.teller = Teller(settings, ledger, backlog, self.plugins)
        self.cancels_unfunded = settings.bank.failure_action == "CANCEL"

    def within(self, partition: str) -> PartitionPolicy:
        return self.partitions.get(partition, self._usual)

    def too_large_for(self, procs: int, wclimit: int) -> frozenset[str]:
        own = self.partitions.items()
        return (
            frozenset([name for name, each in own if each.bound_passed(procs, wclimit)[0]])
            if own
            else _NONE
        )


def _built_in(settings: Settings) -> list[object]:
    plugins: list[object] = [built_in_backfill(settings.queue)]
    if settings.queue.policy == "RECOMMENDED":
        plugins.append(Recommended(keep_negative=settings.priority.reject_negative))
    if distribution := {"PACK": Pack, "ROUNDROBIN": RoundRobin}.get(settings.nodes.distribution):
        plugins.append(distribution())
    return plugins
