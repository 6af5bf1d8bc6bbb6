"""`setspri`: set a job's priority by hand."""

import argparse

from wikibridge.cli import arguments, display
from wikibridge.control.requests import SetPriority


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-r", dest="relative", action="store_true", help="add to the calculated priority"
    )
    parser.add_argument(
        "priority", type=int, metavar="PRIORITY", help="outranks calculated ones; 0 clears it"
    )
    arguments.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    return display.change(args, SetPriority(args.jobs, args.priority, args.relative))
