"""The built-in allocation bank, and what jobs owe to it or to a plugin's."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from wikibridge.config.parameters.policy import BankSettings
from wikibridge.scheduler.interfaces import Bank
from wikibridge.scheduler.policy.plugins import Fault, Plugins
from wikibridge.scheduler.state.stored import Balance, Journal, Lien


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


class Teller:
    """Applies the charge policy, and deals with whichever bank is in use."""

    def __init__(self, settings: BankSettings, ledger: Ledger, plugins: Plugins) -> None:
        self.settings, self._plugins = settings, plugins
        self._bank: Bank = plugins.banks[-1] if plugins.banks else ledger
        self.enabled = bool(plugins.banks) or settings.type != "NONE"
        self.by_equivalents = settings.charge_policy.endswith("PE")

    def funds(self, account: str) -> float | None:
        """None if the bank fails, and JFACTION says that this stops jobs."""
        funds = self._plugins.call(self._bank, lambda: float(self._bank.funds(account)))
        if isinstance(funds, Fault):
            return math.inf if self.settings.failure_action == "NONE" else None
        return funds

    def fallback(self, account: str) -> str:
        name = self.settings.fallback_account
        return account + name[1:] if name.startswith("+") else name

    def lien(self, manager: str, job: str, account: str, amount: float) -> None:
        self._plugins.call(self._bank, self._bank.lien, manager, job, account, amount)

    def debit(self, manager: str, job: str, account: str, amount: float) -> None:
        self._plugins.call(self._bank, self._bank.debit, manager, job, account, amount)

    def price(
        self, procs: int, equivalents: float, seconds: int, cpu_seconds: int, success: bool
    ) -> float:
        policy = self.settings.charge_policy
        if policy.startswith("DEBITSUCCESSFUL") and not success:
            return 0.0
        if policy.endswith("CPU"):
            return float(cpu_seconds)
        return float((equivalents if self.by_equivalents else procs) * seconds)
