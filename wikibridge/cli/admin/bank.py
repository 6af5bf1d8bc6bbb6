"""`bank`: the accounts of the built-in allocation bank."""

import argparse
import re
from collections.abc import Iterator

from wikibridge.cli import client, display
from wikibridge.control.requests import Deposit, ShowBalances
from wikibridge.control.views import Account

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def configure(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser)
    parser.set_defaults(action="balance", accounts=[], liens=False)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    balance = actions.add_parser("balance", help="show accounts (the default)")
    balance.add_argument("accounts", nargs="*", metavar="ACCOUNT")
    balance.add_argument(
        "-v", dest="liens", action="store_true", help="list what is reserved for each job"
    )
    changes = [
        actions.add_parser("deposit", help="add to an account, and open it if it is new"),
        actions.add_parser("withdraw", help="take back what is neither spent nor reserved"),
    ]
    for change in changes:
        change.add_argument("account", metavar="ACCOUNT")
        change.add_argument(
            "amount", type=_amount, metavar="AMOUNT", help="processor-seconds; 100h for hours"
        )
    for action in (balance, *changes):
        # Without defaults of their own, these keep what was given before the action.
        action.add_argument("--config", default=argparse.SUPPRESS, metavar="FILE")
        action.add_argument("--json", default=argparse.SUPPRESS, action="store_true")


def _amount(text: str) -> float:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([smhd]?)", text.lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an amount: write processor-seconds above 0, or hours as in 100h"
        )
    return float(found[1]) * _UNITS[found[2]]


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)
    if args.action in ("deposit", "withdraw"):
        amount = args.amount if args.action == "deposit" else -args.amount
        accounts = [client.ask(server, Deposit(args.account, amount), Account)]
    else:
        accounts = client.ask(server, ShowBalances(args.accounts), list[Account])
    if args.json:
        client.print_json(accounts)
    else:
        display.show(_lines(accounts, args.liens))
    return 0


def _lines(accounts: list[Account], liens: bool) -> Iterator[str]:
    heads = "".join(f" {head:>14}" for head in ("Deposited", "Spent", "Reserved", "Available"))
    yield f"{'Account':<20}{heads}  (processor-seconds)"
    for each in accounts:
        figures = (each.deposited, each.spent, each.reserved, each.available)
        yield f"{each.account:<20}" + "".join(f" {figure:>14.0f}" for figure in figures)
        if liens:
            yield from (f"  job {job:<44} {amount:>14.0f}" for job, amount in each.liens.items())
