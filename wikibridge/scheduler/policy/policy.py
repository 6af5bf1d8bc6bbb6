"""The settings and plugins, in the form that a cycle and the life cycle use."""

from collections.abc import Sequence

from wikibridge.config import Settings
from wikibridge.model import Quota
from wikibridge.scheduler.policy.backfill import built_in_backfill
from wikibridge.scheduler.policy.bank import Backlog, Ledger, Teller
from wikibridge.scheduler.policy.distribution import Pack, RoundRobin
from wikibridge.scheduler.policy.limits import FLOATING, Throttle, floating_quota
from wikibridge.scheduler.policy.plugins import PluginCalls, Plugins
from wikibridge.scheduler.policy.recommended import Recommended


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

        self.backfills = queue.backfill != "NONE"
        self.backfill_depth = queue.backfill_depth
        self.reserves = self.backfills and queue.reservation_policy != "NEVER"
        self.reservation_depths = [bucket.depth for bucket in queue.buckets]
        self.keeps_reservations = queue.reservation_policy == "HIGHEST"
        """A job that has had a reservation keeps one, whatever its priority becomes."""
        self.preemption = queue.preempt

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


def _built_in(settings: Settings) -> list[object]:
    plugins: list[object] = [built_in_backfill(settings.queue)]
    if settings.queue.policy == "RECOMMENDED":
        plugins.append(Recommended(keep_negative=settings.priority.reject_negative))
    if distribution := {"PACK": Pack, "ROUNDROBIN": RoundRobin}.get(settings.nodes.distribution):
        plugins.append(distribution())
    return plugins
