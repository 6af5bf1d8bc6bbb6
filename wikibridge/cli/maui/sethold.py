"""`sethold`: keep jobs from starting."""

import argparse

from wikibridge.cli import arguments, display
from wikibridge.control.requests import SetHold


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no flag, an administrator sets a batch hold and an owner a user hold."
    arguments.add_holds(parser)
    parser.add_argument("-m", dest="message", default="", help="a reason, which checkjob shows")
    arguments.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    return display.change(args, SetHold(args.jobs, frozenset(args.holds), args.message))
