"""`checknode`: one node, and what holds it."""

import argparse
from collections.abc import Iterator

from msgspec import to_builtins

from wikibridge.cli import arguments, client, display
from wikibridge.cli.display import NONE, amounts, bracketed, duration, until
from wikibridge.cli.maui.showres import label
from wikibridge.control.requests import ShowNodes, ShowReservations
from wikibridge.control.views import NodeRow, ReservationRow
from wikibridge.errors import WikibridgeError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE")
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
        display.show(_lines(node, reservations, display.now(), args.for_people))
    return 0


def _lines(
    node: NodeRow, reservations: list[ReservationRow], now: int, for_people: bool
) -> Iterator[str]:
    yield from (f"checking node {node.name}", "")
    yield f"State: {node.state:>9}{f'  ({node.note})' * bool(node.note)}"
    for figure in ("configured", "dedicated", "available"):
        each = {name: getattr(resource, figure) for name, resource in node.resources.items()}
        yield f"{figure.capitalize():<10} Resources: {amounts(each)}"
    if for_people and (gpus := node.gpus):
        use = f"{gpus.dedicated} in use, {gpus.available} available"
        yield f"GPUs:       {gpus.configured}  ({use})"
    yield f"Opsys: {node.os or NONE:>13}  Arch: {node.arch or NONE:>11}"
    yield f"Speed: {node.speed:>9.2f}  Load: {node.load:>11.3f}"
    yield f"Partition:  {node.partition}  Manager: {node.manager}"
    if node.node_type:
        yield f"NodeType:   {node.node_type}"
    yield f"Network:    {bracketed(node.networks)}"
    yield f"Features:   {bracketed(node.features)}"
    slots = (f"{name} {each.available}:{each.configured}" for name, each in node.classes.items())
    yield f"Classes:    {bracketed(slots)}"
    yield from ("", "Reservations:")
    for row in reservations:
        name, kind = label(row)
        span = f"{duration(row.start - now)} -> {until(row.end, now)} ({until(row.end, row.start)})"
        yield f"  {kind} '{name}'(x{row.procs[node.name]})  {span}"
    if not reservations:
        yield "NOTE:  no reservations on node"
    if node.jobs:
        yield f"JobList:  {','.join(node.jobs)}"
    if node.rests_until:
        yield f"ALERT:  starts keep failing here, so it rests for {until(node.rests_until, now)}"
