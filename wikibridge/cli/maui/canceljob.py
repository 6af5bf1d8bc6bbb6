"""`canceljob`: have the resource manager cancel jobs."""

import argparse

from wikibridge.cli import arguments, display
from wikibridge.control.requests import CancelJobs


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_jobs(parser, patterns=False)


def run(args: argparse.Namespace) -> int:
    return display.change(args, CancelJobs(args.jobs))
