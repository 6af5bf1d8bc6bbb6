"""`showconfig`: the settings that the daemon has in force."""

import argparse

from wikibridge.cli import client, display
from wikibridge.control.requests import ShowConfig


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-v", dest="everything", action="store_true", help="also list the settings that are off"
    )
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    settings = client.ask(client.find_daemon(args), ShowConfig(args.everything), dict[str, str])
    if args.json:
        client.print_json(settings)
    else:
        display.show(f"{name:<33} {value}".rstrip() for name, value in settings.items())
    return 0
