"""`mjobctl`: the commands on jobs, under the one name that Maui also has for them."""

import argparse
from typing import cast, get_args

from wikibridge.cli import arguments, display
from wikibridge.control import requests
from wikibridge.control.requests import Hold
from wikibridge.errors import WikibridgeError

_ACTIONS = {
    "-c": "cancel",
    "-s": "suspend",
    "-r": "resume",
    "-R": "requeue",
    "-x": "start",
    "-h": "hold",
    "-u": "release",
}
_HOLDS = {hold: hold for hold in get_args(Hold)} | {"defer": "batch"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "After -h or -u may come user, system, batch or all, joined by colons."
    one = parser.add_mutually_exclusive_group(required=True)
    for flag, action in _ACTIONS.items():
        one.add_argument(flag, dest="action", action="store_const", const=action, help=action)
    one.add_argument("-m", dest="change", metavar="NAME=VALUE", help="set qos, priority or hold")
    arguments.add_jobs(parser, patterns=False)


def _holds(text: str) -> frozenset[Hold] | None:
    """None unless the text names kinds of hold."""
    names = list(_HOLDS) if text.lower() == "all" else text.lower().split(":")
    if not _HOLDS.keys() >= set(names):
        return None
    return frozenset(cast(Hold, _HOLDS[name]) for name in names)


def _modification(change: str, jobs: tuple[str, ...]) -> requests.JobChange:
    name, _, value = change.partition("=")
    match name.lower():
        case "qos" if value:
            return requests.SetQos(jobs, value)
        case "priority" | "sysprio" if value.isdecimal():
            return requests.SetPriority(jobs, int(value))
        case "hold" if holds := _holds(value):
            return requests.SetHold(jobs, holds)
    raise WikibridgeError("-m takes qos=NAME, priority=NUMBER, or hold=user, system or batch")


def _request(args: argparse.Namespace) -> requests.JobChange:
    jobs = tuple(args.jobs)
    if args.change is not None:
        return _modification(args.change, jobs)
    if args.action in ("hold", "release"):
        holds = _holds(jobs[0]) if len(jobs) > 1 else None
        if args.action == "hold":
            return requests.SetHold(jobs[bool(holds) :], holds or frozenset(["user"]))
        return requests.ReleaseHold(jobs[bool(holds) :], holds or frozenset())
    if args.action == "cancel":
        return requests.CancelJobs(jobs)
    return (
        requests.RunJob(jobs) if args.action == "start" else requests.ControlJobs(jobs, args.action)
    )


def run(args: argparse.Namespace) -> int:
    return display.change(args, _request(args))
