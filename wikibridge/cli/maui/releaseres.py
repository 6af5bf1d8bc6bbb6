"""`releaseres`: remove reservations that `setres` made."""

import argparse

from wikibridge.cli import client, display
from wikibridge.control.requests import ReleaseReservations


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help="such as maint.0")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    return display.change(args, ReleaseReservations(args.names))
