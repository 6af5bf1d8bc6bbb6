"""`setqos`: give a job another QOS."""

import argparse

from wikibridge.cli import arguments, display
from wikibridge.control.requests import SetQos


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("qos", metavar="QOS", help="the new quality of service")
    arguments.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    return display.change(args, SetQos(args.jobs, args.qos))
