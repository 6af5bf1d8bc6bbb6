"""The built-in allocation bank, and what jobs owe to it or to a plugin's."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from operator import attrgetter

from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.model.gres import worth
from wikibridge.scheduler.interfaces import Bank
from wikibridge.scheduler.policy.plugins import Fault, Plugins
from wikibridge.scheduler.state.stored import Balance, BankCall, BankEntry, Hook, Journal, Lien


class Ledger:
    """Balances and liens, in processor-seconds."""

    def __init__(
        self, journal: Journal, balances: Iterable[Balance], liens: Iterable[Lien]
    ) -> None:
        self._journal = journal
        self.balances = {balance.account: balance for balance in balances}
        self.liens: dict[tuple[str, str], Lien] = {}
        self.promised: dict[str, float] = {}
        for lien in liens:
            self._note(lien)

    def funds(self, account: str) -> float:
        balance = self.balances.get(account) or Balance(account)
        return balance.deposited - balance.spent - self.promised.get(account, 0)

    def deposit(self, account: str, amount: float) -> Balance:
        """A negative amount withdraws."""
        old = self.balances.get(account) or Balance(account)
        return self._store(replace(old, deposited=old.deposited + amount))

    def lien(self, manager: str, job: str, account: str, amount: float) -> None:
        self.debit(manager, job, account, 0)
        lien = self._journal.records[f"lien {manager} {job}"] = Lien(manager, job, account, amount)
        self._note(lien)

    def debit(self, manager: str, job: str, account: str, amount: float) -> None:
        if lien := self.liens.pop((manager, job), None):
            self.promised[lien.account] = round(self.promised.get(lien.account, 0) - lien.amount, 3)
            if not self.promised[lien.account]:
                del self.promised[lien.account]
            self._journal.records[f"lien {manager} {job}"] = None
        if amount:
            old = self.balances.get(account) or Balance(account)
            self._store(replace(old, spent=old.spent + amount))

    def _note(self, lien: Lien) -> None:
        self.liens[lien.manager, lien.job] = lien
        self.promised[lien.account] = self.promised.get(lien.account, 0) + lien.amount

    def _store(self, balance: Balance) -> Balance:
        self.balances[balance.account] = self._journal.records[f"bank {balance.account}"] = balance
        return balance


class Backlog:
    """The calls that a bank could not take yet, oldest first."""

    def __init__(self, journal: Journal, stored: Iterable[BankCall]) -> None:
        self._journal = journal
        self.calls = deque(sorted(stored, key=attrgetter("number")))

    def add(self, hook: Hook, arguments: BankEntry) -> None:
        call = BankCall(self.calls[-1].number + 1 if self.calls else 0, hook, arguments)
        self.calls.append(call)
        self._journal.records[f"bank-call {call.number}"] = call

    def take(self) -> BankCall:
        call = self.calls.popleft()
        self._journal.records[f"bank-call {call.number}"] = None
        return call


class Teller:
    """Applies the charge policy, and deals with whichever bank is in use."""

    def __init__(
        self, settings: Settings, ledger: Ledger, backlog: Backlog, plugins: Plugins
    ) -> None:
        self.settings, self._backlog, self._plugins = settings.bank, backlog, plugins
        self._bank: Bank = plugins.banks[-1] if plugins.banks else ledger
        self.enabled = bool(plugins.banks) or settings.bank.type != "NONE"
        self.by_equivalents = settings.bank.charge_policy.endswith("PE")
        # Equivalents hold the rates already.
        self._rates = {} if self.by_equivalents else dict(settings.nodes.gres_rates)

    def surcharge(self, gres: Mapping[str, int]) -> float:
        """What GRESRATES adds for each second that a job holds these generic resources."""
        return sum(worth(gres, self._rates).values()) if self._rates else 0

    def funds(self, account: str) -> float | None:
        """None if the bank fails, and JFACTION says that this stops jobs."""
        self.clear_backlog()
        funds = self._plugins.call(self._bank, _funds, self._bank, account)
        if isinstance(funds, Fault):
            return math.inf if self.settings.failure_action == "NONE" else None
        return funds

    def fallback(self, account: str) -> str:
        name = self.settings.fallback_account
        return account + name[1:] if name.startswith("+") else name

    def lien(self, manager: str, job: str, account: str, amount: float) -> None:
        self._tell("lien", (manager, job, account, amount))

    def debit(self, manager: str, job: str, account: str, amount: float) -> None:
        self._tell("debit", (manager, job, account, amount))

    def _tell(self, hook: Hook, arguments: BankEntry) -> None:
        self.clear_backlog()
        if self._plugins.is_suspended(self._bank):
            self._backlog.add(hook, arguments)
        else:
            self._call(hook, arguments)

    def clear_backlog(self) -> None:
        while self._backlog.calls and not self._plugins.is_suspended(self._bank):
            call = self._backlog.take()
            self._call(call.hook, call.arguments)

    def _call(self, hook: Hook, arguments: BankEntry) -> None:
        method = self._bank.lien if hook == "lien" else self._bank.debit
        self._plugins.call(self._bank, method, *arguments)

    def price(
        self, size: float, gres: Mapping[str, int], seconds: int, cpu_seconds: int, success: bool
    ) -> float:
        """`size` is the job's processors or, under a policy that charges them, its equivalents."""
        policy = self.settings.charge_policy
        if policy.startswith("DEBITSUCCESSFUL") and not success:
            return 0.0
        used = cpu_seconds if policy.endswith("CPU") else size * seconds
        return float(used + self.surcharge(gres) * seconds)


def _funds(bank: Bank, account: str) -> float:
    return float(bank.funds(account))
