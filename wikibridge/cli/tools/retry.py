"""`wikibridge retry`: run the failed tasks of a sweep again."""

import argparse
import sys

from wikibridge.cli.tools import sweeps
from wikibridge.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The tasks keep their indices, lines and options, and get this environment."
    parser.add_argument(
        "sweep", metavar="SWEEP", help="a finished sweep, such as s12 or 's12[4-6]'"
    )
    sweeps.add_queueing_options(parser)
    sweeps.add_options(parser)


def run(args: argparse.Namespace) -> int:
    queue, sweep = sweeps.connect(args, args.sweep)
    receipt = queue.retry(sweep, time=args.time, memory=args.memory, max_fails=args.max_fails)
    print(f"{counted(len(receipt.ids), 'task')} queued again", file=sys.stderr)
    return sweeps.acknowledge(args, queue, receipt, receipt.sweep, sweep)
