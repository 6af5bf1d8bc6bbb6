"""What all managers' jobs share: settings, plugins, limits, fairshare and the bank."""

from collections import deque
from collections.abc import Sequence

from wikibridge.config import Settings
from wikibridge.scheduler.policy.backfill import built_in_backfill
from wikibridge.scheduler.policy.bank import Ledger, Teller
from wikibridge.scheduler.policy.distribution import Pack, RoundRobin
from wikibridge.scheduler.policy.fairshare import Fairshare
from wikibridge.scheduler.policy.limits import Throttle
from wikibridge.scheduler.policy.plugins import Plugins
from wikibridge.scheduler.policy.recommended import Recommended
from wikibridge.scheduler.results import Notice
from wikibridge.scheduler.state.stored import (
    Balance,
    FairshareWindow,
    FinishedJob,
    Journal,
    Lien,
    Record,
)

REMEMBERED_JOBS = 20_000
"""The finished jobs that are kept in memory, for dependencies and for plugins that learn."""


def _built_in(settings: Settings) -> list[object]:
    plugins: list[object] = [built_in_backfill(settings.queue)]
    if settings.queue.policy == "RECOMMENDED":
        plugins.append(Recommended(keep_negative=settings.priority.reject_negative))
    if distribution := {"PACK": Pack, "ROUNDROBIN": RoundRobin}.get(settings.nodes.distribution):
        plugins.append(distribution())
    return plugins


class Site:
    def __init__(
        self,
        settings: Settings,
        now: int,
        records: Sequence[Record],
        finished: Sequence[FinishedJob],
        plugins: Sequence[object],
    ) -> None:
        self.journal = Journal()
        self.notices: list[Notice] = []
        self._user_numbers: dict[str, int] = {}
        self.recent = deque(finished, REMEMBERED_JOBS)
        balances = [record for record in records if isinstance(record, Balance)]
        self.ledger = Ledger(self.journal, balances, [r for r in records if isinstance(r, Lien)])
        self.fairshare = Fairshare(settings.fairshare, self.journal, now)
        self.fairshare.load([r for r in records if isinstance(r, FairshareWindow)], imported=False)
        self.plugins = Plugins((), self.notices)
        self.configure(settings, now, plugins)

    def configure(self, settings: Settings, now: int, plugins: Sequence[object]) -> None:
        self.settings, informed = settings, self.plugins.observers
        self.plugins = Plugins([*_built_in(settings), *plugins], self.notices)
        self.throttle = Throttle(settings.credentials)
        self.teller = Teller(settings.bank, self.ledger, self.plugins)
        self.fairshare.configure(settings.fairshare, now)
        targets = [credential.fs_target for credential in settings.credentials.named.values()]
        self.has_share_caps = self.fairshare.enabled and any(t and t.kind == "cap" for t in targets)
        known = set(map(id, informed))
        newcomers = Plugins((p for p in self.plugins.observers if id(p) not in known), self.notices)
        for job in self.recent:
            self._tell(newcomers, job)

    def record(self, job: FinishedJob) -> None:
        self.journal.finished.append(job)
        self.recent.append(job)
        self._tell(self.plugins, job)

    def _tell(self, plugins: Plugins, job: FinishedJob) -> None:
        if plugins.observers:
            plugins.job_finished(job, self.user_number(job.user))

    def user_number(self, user: str) -> int:
        """From 1. It never changes, since plugins keep figures by it."""
        return self._user_numbers.setdefault(user, len(self._user_numbers) + 1)

    def note(self, event: str, manager: str, job: str, **details: object) -> None:
        self.notices.append(Notice("warning", event, {"manager": manager, "job": job, **details}))
