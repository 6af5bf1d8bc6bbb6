"""`wikibridge restore`: put a backup in place of the state."""

import argparse
import json
import time
from pathlib import Path

from wikibridge.cli import client
from wikibridge.daemon.backup import restore
from wikibridge.daemon.shared_backup import find_state
from wikibridge.text import printable

_COUNTS = {
    "unfinished": "jobs that wait or run",
    "ended": "jobs that have ended since, and will not run again",
    "dropped": "waiting jobs submitted since, and now dropped",
}


def configure(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser, host=False)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="what `backup` wrote")
    parser.add_argument(
        "--keep-queues", action="store_true", help="leave local and pilot queues as they are"
    )


def run(args: argparse.Namespace) -> int:
    state, shared = find_state(args.config)
    restored = restore(args.folder, state, shared, keep_queues=args.keep_queues)
    if args.json:
        print(json.dumps(vars(restored), default=str))
        return 0
    lines = [f"restored the state in {shared or state} as of {time.ctime(restored.time)}"]
    for queue, counts in restored.queues.items():
        lines += [f"{queue}: {_COUNTS[kind]}: {count}" for kind, count in counts.items() if count]
    if restored.replaced:
        lines.append(f"the files that were replaced are in {restored.replaced}")
    print("\n".join(map(printable, lines)))
    return 0
