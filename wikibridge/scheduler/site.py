"""What all managers' jobs share: the policy, fairshare, the bank and the history."""

from collections import deque
from collections.abc import Sequence

from wikibridge.config import Settings
from wikibridge.scheduler.policy.accounting import Accounting
from wikibridge.scheduler.policy.bank import Backlog, Ledger
from wikibridge.scheduler.policy.fairshare import Fairshare
from wikibridge.scheduler.policy.plugins import PluginCalls, Plugins
from wikibridge.scheduler.policy.policy import Policy
from wikibridge.scheduler.results import Notice
from wikibridge.scheduler.state.deferred import DeferredWork
from wikibridge.scheduler.state.endings import REMEMBERED_JOBS
from wikibridge.scheduler.state.stored import (
    Balance,
    BankCall,
    ClockReading,
    FairshareWindow,
    FinishedJob,
    Journal,
    Lien,
    Pause,
    Saved,
)


class Site:
    def __init__(
        self,
        settings: Settings,
        now: int,
        saved: Saved,
        plugins: Sequence[object],
        calls: PluginCalls,
    ) -> None:
        self.journal, self.calls, self.notices = Journal(), calls, calls.notices
        self.recent = deque(saved.finished, REMEMBERED_JOBS)
        """The latest history, for dependencies and for plugins that learn."""
        self.paused = bool(saved.of_type(Pause))
        self.clock = next(iter(saved.of_type(ClockReading)), ClockReading())
        self.ledger = Ledger(self.journal, saved.of_type(Balance), saved.of_type(Lien))
        self._backlog = Backlog(self.journal, saved.of_type(BankCall))
        self.fairshare = Fairshare(settings.fairshare, self.journal, now)
        self.fairshare.load(saved.of_type(FairshareWindow), imported=False)
        self.accounting: dict[str, Accounting] = {}
        """By manager."""
        self.user_numbers: dict[str, int] = {}
        self.deferred = DeferredWork()
        self._observers: Sequence[object] = ()
        self.configure(settings, now, plugins)

    def configure(self, settings: Settings, now: int, plugins: Sequence[object]) -> None:
        self.settings = settings
        self.policy = Policy(settings, plugins, self.ledger, self._backlog, self.calls)
        self.fairshare.configure(settings.fairshare, now)
        informed, self._observers = set(map(id, self._observers)), self.policy.plugins.observers
        newcomers = Plugins((p for p in self._observers if id(p) not in informed), self.calls)
        for job in self.recent:
            self._tell(newcomers, job)

    def recount(self, now: int) -> None:
        """Count usage afresh, after a failure may have left a change half made."""
        self.fairshare.advance(now)
        self.fairshare.stop_all()
        for meter in self.policy.throttle.meters.values():
            meter.clear()
        for accounting in self.accounting.values():
            accounting.recount(now)

    def add_history(self, job: FinishedJob) -> None:
        self.journal.finished.append(job)
        self.recent.append(job)
        self._tell(self.policy.plugins, job)

    def retract_history(self, jobs: Sequence[FinishedJob]) -> None:
        untrue = set(map(id, jobs))
        self.recent = deque((job for job in self.recent if id(job) not in untrue), REMEMBERED_JOBS)
        self.journal.retract(jobs)

    def _tell(self, plugins: Plugins, job: FinishedJob) -> None:
        if plugins.observers:
            plugins.job_finished(job, self.user_number(job.user))

    def user_number(self, user: str) -> int:
        """From 1. It never changes, since plugins keep figures by it."""
        return self.user_numbers.setdefault(user, self.peek_user_number(user))

    def peek_user_number(self, user: str) -> int:
        """The number that a user has, or would be given."""
        return self.user_numbers.get(user) or len(self.user_numbers) + 1

    def warn(self, event: str, manager: str, job: str, **details: object) -> None:
        self.notices.append(Notice("warning", event, {"manager": manager, "job": job, **details}))
