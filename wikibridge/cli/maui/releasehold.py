"""`releasehold`: lift holds and deferrals."""

import argparse

from wikibridge.cli import arguments, display
from wikibridge.control.requests import ReleaseHold


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Releasing the batch hold also ends a deferral."
    parser.add_argument("-a", dest="all", action="store_true", help="every hold (the default)")
    arguments.add_holds(parser)
    arguments.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    return display.change(args, ReleaseHold(args.jobs, frozenset(() if args.all else args.holds)))
