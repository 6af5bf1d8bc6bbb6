"""`showres`: the reservations, by name or by node."""

import argparse
import sys
import time
from collections.abc import Iterator

from wikibridge.cli import client, display
from wikibridge.control.formats import date, duration, label, until
from wikibridge.control.requests import ShowReservations, ShowUsage
from wikibridge.control.views import ReservationRow, Usage
from wikibridge.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", default="", metavar="NAME", help="only this reservation")
    parser.add_argument("-n", dest="by_node", action="store_true", help="a line for each node")
    parser.add_argument("-v", dest="verbose", action="store_true", help="give the year too")
    parser.add_argument(
        "-g", dest="for_grep", action="store_true", help="with -n -v, name the node on every line"
    )
    parser.add_argument("-s", "-r", action="store_true", help="accepted for Maui's scripts")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server, request = client.find_daemon(args), ShowReservations(args.name)
    if args.json:
        return display.print_json_rows(server, request)
    reservations = list(display.rows(server, request, ReservationRow))
    if args.by_node:
        display.show(_by_node(reservations, display.now(), args.verbose, args.for_grep))
    else:
        display.show(_by_name(reservations, display.now(), args.verbose))
    display.warn(client.ask(server, ShowUsage(), Usage).warnings)
    return 0


def _start(row: ReservationRow, verbose: bool) -> str:
    return time.ctime(row.start) if verbose else date(row.start)


def _by_name(reservations: list[ReservationRow], now: int, verbose: bool) -> Iterator[str]:
    yield from ("Reservations", "")
    yield "ReservationID       Type S       Start         End    Duration    N/P    StartTime"
    yield ""
    for row in reservations:
        name, kind = label(row)
        yield (
            f"{name:<18} {kind:>5} {row.job_state[:1] or '-'} {duration(row.start - now):>11}"
            f" {until(row.end, now):>11} {until(row.end, row.start):>11}"
            f" {len(row.procs):>4}/{sum(row.procs.values()):<4} {_start(row, verbose)}"
        )
    yield from ("", f"{counted(len(reservations), 'reservation')} located", "")


def _by_node(
    reservations: list[ReservationRow], now: int, verbose: bool, for_grep: bool
) -> Iterator[str]:
    yield from (f"reservations on {date(now)}", "")
    yield (
        "            NodeName       Type      ReservationID   JobState Task       Start"
        f"    Duration {'StartTime':>{25 if verbose else 20}}"
    )
    yield ""
    pieces = sorted(
        ((node, row) for row in reservations for node in row.procs),
        key=lambda piece: (len(piece[0]), piece[0]),
    )
    previous, named = "", 0
    for node, row in pieces:
        (name, kind), shown = label(row), node * (node != previous or for_grep or not verbose)
        previous, named = node, named + bool(shown)
        length = "INFINITE" if row.end is None else duration(row.end - row.start)
        each = row.per_task.get("procs", 0)
        tasks = row.procs[node] if row.kind == "job" else row.procs[node] // each if each > 0 else 1
        yield (
            f"{shown:>20} {kind:>10} {name:>18} {row.job_state or 'N/A':>10} {tasks:>4}"
            f" {duration(row.start - now):>11} {length:>11}  {_start(row, verbose)}"
        )
    # Maui counts the lines that name a node.
    count = len({node for node, _ in pieces}) if sys.stdout.isatty() else named
    yield f"{counted(count, 'node')} reserved"
