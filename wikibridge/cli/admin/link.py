"""`link`: make Maui's command names run wikibridge's, so that a site's scripts keep working."""

import argparse
import os
import sys
import sysconfig
from pathlib import Path

from wikibridge.cli import display
from wikibridge.cli.main import PACKAGES
from wikibridge.errors import WikibridgeError

BARE_NAMES = tuple(PACKAGES["maui"])


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="such as /usr/local/bin")
    parser.add_argument(
        "--force", action="store_true", help="rename what is in the way to NAME.maui"
    )


def _program() -> Path:
    for candidate in (Path(sys.argv[0]), Path(sysconfig.get_path("scripts"), "wikibridge")):
        if candidate.name == "wikibridge" and candidate.is_file():
            return candidate.absolute()
    raise WikibridgeError("the wikibridge program is not installed, so there is nothing to link to")


def run(args: argparse.Namespace) -> int:
    program = _program()
    links = [args.folder / name for name in BARE_NAMES]
    missing = [link for link in links if os.path.realpath(link) != os.path.realpath(program)]
    in_the_way = {link: link.with_suffix(".maui") for link in missing if os.path.lexists(link)}
    if in_the_way and not args.force:
        names = ", ".join(link.name for link in in_the_way)
        raise WikibridgeError(f"{args.folder} already has {names}: --force renames each NAME.maui")
    if taken := [spare for spare in in_the_way.values() if os.path.lexists(spare)]:
        raise WikibridgeError(f"{taken[0]} exists, so nothing was changed")
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        for link in missing:
            if link in in_the_way:
                link.rename(in_the_way[link])
            link.symlink_to(program)
    except OSError as error:
        raise WikibridgeError(f"cannot make links in {args.folder}: {error.strerror}") from None
    display.show(
        [
            f"{len(links)} commands in {args.folder} now run {program}",
            "They read $MAUIHOMEDIR/maui.cfg, or else /etc/wikibridge/maui.cfg.",
        ]
    )
    return 0
