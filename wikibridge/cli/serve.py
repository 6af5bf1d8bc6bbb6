"""`wikibridge serve`: run the scheduler in the foreground."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-C",
        "--config",
        type=Path,
        metavar="FILE",
        help="a maui.cfg; with none, this machine is scheduled",
    )


def run(args: argparse.Namespace) -> int:
    from wikibridge.daemon.process import serve

    return serve(args.config)
