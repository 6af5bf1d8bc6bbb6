"""The accounts of the built-in bank."""

from wikibridge.control.requests import Deposit, ShowBalances
from wikibridge.control.views import Account
from wikibridge.daemon.handlers import Caller
from wikibridge.scheduler.operations import Operations
from wikibridge.scheduler.policy.bank import Ledger
from wikibridge.scheduler.results import SchedulerError
from wikibridge.scheduler.state.stored import Balance


def accounts(ledger: Ledger, names: list[str]) -> list[Account]:
    liens: dict[str, dict[str, float]] = {}
    for lien in ledger.liens.values():
        liens.setdefault(lien.account, {})[lien.job] = lien.amount
    balances = (ledger.balances.get(name) or Balance(name) for name in names)
    return [
        Account(
            *(each.account, each.deposited, each.spent, ledger.promised.get(each.account, 0)),
            *(ledger.funds(each.account), liens.get(each.account, {})),
        )
        for each in balances
    ]


async def show_balances(request: ShowBalances, caller: Caller) -> list[Account]:
    ledger = caller.daemon.scheduler.site.ledger
    known = {*ledger.balances, *ledger.promised}
    if unknown := [name for name in request.accounts if name not in known]:
        raise SchedulerError(f"the bank has no account {unknown[0]}: a deposit opens one")
    return accounts(ledger, list(request.accounts) or sorted(known))


async def deposit(request: Deposit, caller: Caller) -> Account:
    scheduler = caller.daemon.scheduler
    Operations(scheduler, caller.daemon.core.now()).deposit(request.account, request.amount)
    return accounts(scheduler.site.ledger, [request.account])[0]
