"""`changeparam`: apply one line of maui.cfg to the running daemon."""

import argparse

from wikibridge.cli import client, display
from wikibridge.control.requests import ChangeParameter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parameter", metavar="PARAMETER", help="such as 'USERCFG[bob]'")
    parser.add_argument("value", nargs="*", metavar="VALUE", help="such as MAXJOB=4")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    line = " ".join([args.parameter, *args.value])
    client.tell(client.find_daemon(args), ChangeParameter(line))
    if args.json:
        client.print_json({"changed": line})
    else:
        display.show(
            ["parameter changed until the next reload or restart; edit maui.cfg to keep it"]
        )
    return 0
