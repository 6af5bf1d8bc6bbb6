"""`wikibridge backup`: copy the state, also while the daemon runs."""

import argparse
import json
from pathlib import Path

from wikibridge.cli import client
from wikibridge.daemon.backup import make_backup
from wikibridge.daemon.database import FILE_NAME
from wikibridge.daemon.shared_backup import find_state
from wikibridge.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser, host=False)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")


def run(args: argparse.Namespace) -> int:
    state, shared = find_state(args.config)
    if shared and (state / FILE_NAME).exists():
        shared = None  # STATEDB has only just been set: no daemon uses it until this file is moved.
    files = make_backup(state, args.folder, shared)
    if args.json:
        print(json.dumps({"folder": str(args.folder), "files": list(map(str, files))}))
    else:
        print(printable(f"backed up the state in {shared or state} to {args.folder}"))
    return 0
