"""`wikibridge serve`: run the scheduler in the foreground."""

import argparse
import signal
import sys
from pathlib import Path

from wikibridge.cli.main import main
from wikibridge.config import load_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-C",
        "--config",
        type=Path,
        metavar="FILE",
        help="a maui.cfg; with none, this machine is scheduled",
    )


def run(args: argparse.Namespace) -> int:
    # The daemon takes the signals over once it is loaded, and reads the file after that.
    signal.signal(signal.SIGHUP, lambda *_: None)
    settings = load_settings(args.config)
    if settings.server.mode == "SIMULATION" and settings.simulation.workload:
        return main(["simulate", "--config", settings.path])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from wikibridge.daemon.process import serve

    return serve(args.config)
