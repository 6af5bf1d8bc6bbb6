"""`wikibridge backup`: copy the state, also while the daemon runs."""

import argparse
import json
from pathlib import Path

from wikibridge.cli import client
from wikibridge.config import locate
from wikibridge.daemon.backup import make_backup
from wikibridge.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")


def run(args: argparse.Namespace) -> int:
    state = locate(args.config).state_dir
    files = make_backup(state, args.folder)
    if args.json:
        print(json.dumps({"folder": str(args.folder), "files": list(map(str, files))}))
    else:
        print(printable(f"backed up the state in {state} to {args.folder}"))
    return 0
