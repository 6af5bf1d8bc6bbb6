"""`showres`: the reservations, by name or by node."""

import argparse
from collections.abc import Iterator

from wikibridge.cli import client, display
from wikibridge.cli.display import date, duration, short_id, until
from wikibridge.control.requests import ShowReservations
from wikibridge.control.views import ReservationRow
from wikibridge.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", default="", metavar="NAME")
    parser.add_argument("-n", dest="by_node", action="store_true", help="a line for each node")
    parser.add_argument("-g", "-r", action="store_true", help="accepted for Maui's scripts")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server, request = client.find_daemon(args), ShowReservations(args.name)
    if args.json:
        return display.print_json_rows(server, request)
    reservations = list(display.rows(server, request, ReservationRow))
    display.show((_by_node if args.by_node else _by_name)(reservations, display.now()))
    return 0


def label(row: ReservationRow) -> tuple[str, str]:
    """Its name and its type, as Maui's tables have them."""
    return (short_id(row.id), "Job") if row.kind == "job" else (row.id, "User")


def _by_name(reservations: list[ReservationRow], now: int) -> Iterator[str]:
    yield from ("Reservations", "")
    yield "ReservationID       Type S       Start         End    Duration    N/P    StartTime"
    yield ""
    for row in reservations:
        name, kind = label(row)
        yield (
            f"{name:<18} {kind:>5} {row.job_state[:1] or '-'} {duration(row.start - now):>11}"
            f" {until(row.end, now):>11} {until(row.end, row.start):>11}"
            f" {len(row.procs):>4}/{sum(row.procs.values()):<4} {date(row.start)}"
        )
    yield from ("", f"{counted(len(reservations), 'reservation')} located")


def _by_node(reservations: list[ReservationRow], now: int) -> Iterator[str]:
    yield from (f"reservations on {date(now)}", "")
    yield (
        "            NodeName       Type      ReservationID   JobState Task       Start"
        "    Duration            StartTime"
    )
    yield ""
    pieces = sorted(
        ((node, row) for row in reservations for node in row.procs),
        key=lambda piece: (len(piece[0]), piece[0]),
    )
    for node, row in pieces:
        name, kind = label(row)
        yield (
            f"{node:>20} {kind:>10} {name:>18} {row.job_state or 'N/A':>10} {row.procs[node]:>4}"
            f" {duration(row.start - now):>11} {until(row.end, row.start):>11}"
            f" {date(row.start):>20}"
        )
    yield f"{counted(len({node for node, _ in pieces}), 'node')} reserved"
