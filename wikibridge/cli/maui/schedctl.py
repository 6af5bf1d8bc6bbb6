"""`schedctl`: pause, resume, reload or stop the daemon."""

import argparse

from wikibridge.cli import client, display
from wikibridge.cli.maui import showconfig
from wikibridge.control.requests import ControlScheduler

_ACTIONS = {
    "pause": ("-s", "start and cancel nothing until resumed", "scheduling is paused"),
    "resume": ("-r", "go on scheduling", "scheduling has resumed"),
    "reload": ("-R", "read maui.cfg again, as on SIGHUP", "the settings are reloaded"),
    "stop": ("-k", "end the daemon; running jobs go on", "the daemon is stopping"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group(required=True)
    for action, (flag, meaning, _) in _ACTIONS.items():
        one.add_argument(
            flag, f"--{action}", dest="action", action="store_const", const=action, help=meaning
        )
    one.add_argument("-l", dest="listing", action="store_true", help="list the settings")
    parser.add_argument("-v", dest="everything", action="store_true", help="with -l, all of them")
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.listing:
        return showconfig.run(args)
    warnings = client.ask(client.find_daemon(args), ControlScheduler(args.action), list[str])
    if args.json:
        client.print_json({"done": args.action, "warnings": warnings})
    else:
        display.show([_ACTIONS[args.action][2]])
        display.warn(warnings)
    return 0
