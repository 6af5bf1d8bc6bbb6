"""`setres`: set nodes aside for a time."""

import argparse
import re
from collections.abc import Iterator

from msgspec.structs import replace

from wikibridge.cli import arguments, client, display
from wikibridge.control.requests import SetReservation
from wikibridge.control.views import Reserved
from wikibridge.errors import WikibridgeError
from wikibridge.text import counted

_ACCESS = {"user": "-u", "group": "-g", "account": "-a", "class": "-q", "qos": "-Q"}
_RESOURCES = {"PROCS": "procs", "MEM": "memory", "DISK": "disk", "SWAP": "swap"}
_NO_END = ("INFINITY", "INFINITE")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("nodes", nargs="+", metavar="NODES", help="ALL, TASKS==N, names, a range or a regex")
    add("-n", dest="name", default="", help="its name, to which a number is added")
    add("-s", dest="start", type=arguments.moment, default=0, help="default: now")
    end = parser.add_mutually_exclusive_group()
    end.add_argument("-e", dest="end", type=_end, default=0, help="its end (default: never)")
    end.add_argument(
        "-d", dest="duration", type=_duration, default=0, help="its length: [[[DD:]HH:]MM:]SS"
    )
    for kind, flag in _ACCESS.items():
        add(flag, dest=kind, type=arguments.names, metavar="LIST", help=f"admit by {kind}")
    add("-f", dest="features", type=arguments.names, default=(), help="only nodes that have these")
    add("-p", dest="partition", default="", help="only nodes in this partition")
    add("-r", dest="resources", type=_resources, default={}, help="on each node: PROCS=2:MEM=512")
    add(
        "-c",
        dest="charge",
        default="",
        metavar="ACCOUNT",
        help="the account that pays for idle time",
    )
    add("-x", dest="flags", type=str.upper, choices=["BYNAME"], help="only for jobs that name it")
    add("--manager", default="", help="only this resource manager's nodes")
    client.add_options(parser)


def _end(text: str) -> int:
    return 0 if text.upper() in _NO_END else arguments.moment(text)


def _duration(text: str) -> int:
    if text.upper() in _NO_END:
        return 0
    if not (seconds := arguments.duration(text)):
        raise argparse.ArgumentTypeError("a reservation lasts at least a second")
    return seconds


def _resources(text: str) -> dict[str, int]:
    resources = {}
    for pair in arguments.names(text.upper()):
        name, _, amount = pair.partition("=")
        if name not in _RESOURCES:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(_RESOURCES)}")
        if pair in ("PROCS=-1", "PROCS=ALL"):
            return {}
        resources[_RESOURCES[name]] = arguments.count(amount)
    if not all(resources.values()):
        raise argparse.ArgumentTypeError("each amount is at least 1")
    return resources


def run(args: argparse.Namespace) -> int:
    request = SetReservation(
        start=args.start,
        end=args.end,
        duration=args.duration,
        name=args.name,
        manager=args.manager,
        partition=args.partition,
        features=args.features,
        resources=args.resources,
        access={kind: vars(args)[kind] for kind in _ACCESS if vars(args)[kind]},  # type: ignore[misc]
        by_name=bool(args.flags),
        charge_account=args.charge.partition(",")[0],
    )
    expression = " ".join(args.nodes)
    if tasks := re.fullmatch(r"TASKS *(?:==|>=|=) *(.*)", expression, re.IGNORECASE):
        if not re.fullmatch(r"[1-9][0-9]{0,8}", tasks[1]):
            raise WikibridgeError(f"{tasks[1]!r} is not a number of tasks")
        request = replace(request, tasks=int(tasks[1]))
    else:
        words = re.findall(r"(?:\[[^][]*\]|\{[^{}]*\}|[^\s,])+", expression)
        request = replace(request, hosts=tuple(words))
    made = client.ask(client.find_daemon(args), request, list[Reserved])
    if args.json:
        client.print_json(made)
    else:
        display.show(line for each in made for line in _lines(each))
    display.warn(f"{each.name}: {warning}" for each in made for warning in each.warnings)
    return 0


def _lines(made: Reserved) -> Iterator[str]:
    size = f"{counted(len(made.procs), 'node')} ({counted(sum(made.procs.values()), 'task')})"
    yield from ("reservation created", "", f"reservation '{made.name}' created on {size}")
    yield from (f"{node}:1" for node in made.procs)
