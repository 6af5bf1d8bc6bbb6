"""`diagnose`: the figures behind the scheduler's decisions."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from wikibridge.cli import client, display
from wikibridge.cli.maui import diagnosis
from wikibridge.control import requests, views
from wikibridge.control.messages import Query
from wikibridge.daemon.health import DaemonHealth, Health
from wikibridge.errors import WikibridgeError

_SUBJECTS = {
    "priority": (["-p"], "each eligible job's priority, by component"),
    "fairshare": (["-f"], "fairshare usage and targets"),
    "queue": (["-q"], "why jobs are blocked"),
    "nodes": (["-n"], "nodes"),
    "reservations": (["-r"], "reservations and whom they admit"),
    "managers": (["-R", "-S"], "the daemon and its resource managers (the default)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group()
    for subject, (flags, meaning) in _SUBJECTS.items():
        one.add_argument(*flags, dest="subject", action="store_const", const=subject, help=meaning)
    parser.add_argument("name", nargs="?", default="", help="with -n or -r: only this one")
    parser.add_argument("-v", action="store_true", help="accepted for Maui's scripts")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)

    def listing(request: Query, row: type, lines: Callable[[Any], Iterator[str]]) -> None:
        if args.json:
            display.print_json_rows(server, request)
        else:
            display.show(lines(display.rows(server, request, row)))

    def whole(answer: Any, lines: Callable[[Any], Iterator[str]]) -> None:
        if args.json:
            client.print_json(answer)
        else:
            display.show(lines(answer))

    if args.name and args.subject not in ("nodes", "reservations"):
        raise WikibridgeError("only -n and -r take a name")
    match args.subject:
        case "priority":
            weights = client.ask(server, requests.ShowWeights(), list[views.Component])
            request = requests.ShowPriorities()
            listing(request, views.PriorityRow, lambda rows: diagnosis.priorities(weights, rows))
        case "fairshare":
            table = client.ask(server, requests.ShowFairshare(), views.FairshareTable)
            whole(table, diagnosis.fairshare)
        case "queue":
            listing(requests.ShowQueue(frozenset(["blocked"])), views.JobRow, diagnosis.blocked)
        case "nodes":
            listing(requests.ShowNodes(args.name), views.NodeRow, diagnosis.nodes)
        case "reservations":
            wanted = requests.ShowReservations(args.name)
            listing(wanted, views.ReservationRow, diagnosis.reservations)
        case _:
            whole(client.ask(server, Health(), DaemonHealth), diagnosis.health)
    return 0
