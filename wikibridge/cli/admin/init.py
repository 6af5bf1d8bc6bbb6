"""`wikibridge init`: writes a starter maui.cfg and a private key file."""

import argparse
import shlex
from pathlib import Path

from wikibridge.config.parser.files import CONFIG_FILE
from wikibridge.config.starter import MANAGERS, write_starter
from wikibridge.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("folder", nargs="?", metavar="FOLDER", help="default: the current one")
    where.add_argument("--config", metavar="FILE", help="the config to write")
    parser.add_argument(
        "--type",
        type=str.upper,
        choices=list(MANAGERS),
        default="LOCAL",
        help="the resource manager (default: LOCAL, this machine)",
    )


def run(args: argparse.Namespace) -> int:
    path = Path(args.config or args.folder or ".")
    is_file = not path.is_dir() and (args.config or path.suffix == ".cfg")
    config = path if is_file else path / CONFIG_FILE
    for written in write_starter(config, args.type):
        print(printable(f"wrote {written}"))
    print(printable(f"start with: wikibridge serve --config {shlex.quote(str(config))}"))
    if args.type == "SLURM":
        print("It only watches Slurm at first. The file says how to go further.")
    return 0
