"""`checknode`: one node, and what holds it."""

import argparse

from msgspec import to_builtins

from wikibridge.cli import arguments, client, display
from wikibridge.control.descriptions import node_lines
from wikibridge.control.requests import ShowNodes, ShowReservations
from wikibridge.control.views import NodeRow, ReservationRow
from wikibridge.errors import WikibridgeError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help="the node's name")
    parser.add_argument("--manager", help="whose node, if several have one of that name")
    parser.add_argument("-v", action="store_true", help="accepted for Maui's scripts")
    arguments.add_reasons(parser)
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)
    found = display.rows(server, ShowNodes(args.node), NodeRow)
    nodes = [node for node in found if args.node and args.manager in (None, node.manager)]
    if len(nodes) != 1:
        choices = " or ".join(f"{node.name} --manager {node.manager}" for node in nodes[:5])
        raise WikibridgeError(f"write {choices}" if nodes else f"there is no node {args.node}")
    node = nodes[0]
    listed = display.rows(server, ShowReservations(node=node.name), ReservationRow)
    reservations = [row for row in listed if row.manager == node.manager]
    if args.json:
        client.print_json(to_builtins(node) | {"reservations": reservations})
    else:
        display.show(node_lines(node, reservations, display.now(), args.for_people))
    return 0
