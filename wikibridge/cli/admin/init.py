"""`wikibridge init`: writes a starter maui.cfg and a private key file, or a certificate."""

import argparse
import os
import shlex
from pathlib import Path

from wikibridge.config.parser.files import CONFIG_FILE
from wikibridge.config.starter import MANAGERS, prepare_login_hosts, write_starter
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
    parser.add_argument(
        "--login-hosts",
        action="store_true",
        help="take commands from other hosts: make a certificate, and add the lines for it to the"
        " config, which may exist",
    )


def run(args: argparse.Namespace) -> int:
    path = Path(args.config or args.folder or ".")
    is_file = not path.is_dir() and (args.config or path.suffix == ".cfg")
    config = path if is_file else path / CONFIG_FILE
    is_new = not (args.login_hosts and os.path.lexists(config))
    if is_new:
        for written in write_starter(config, args.type):
            print(printable(f"wrote {written}"))
    if args.login_hosts:
        for line in prepare_login_hosts(config):
            print(printable(line))
    verb = "start" if is_new else "start, or restart,"
    print(printable(f"{verb} with: wikibridge serve --config {shlex.quote(str(config))}"))
    if is_new and args.type == "SLURM":
        print("It only watches Slurm at first. The file says how to go further.")
    return 0
