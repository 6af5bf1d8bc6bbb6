"""`showbf`: what a new job could have at once."""

import argparse
import contextlib
import grp
import os
import pwd
import re
from collections.abc import Iterable, Iterator

from wikibridge.cli import arguments, client, display
from wikibridge.control import formats
from wikibridge.control.formats import duration
from wikibridge.control.requests import ShowBackfill, ShowUsage
from wikibridge.control.views import FreeNode, Offer, Usage, Window
from wikibridge.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, arguments.count
    add("-u", dest="user", default="", help="for this user (default: you)")
    add("-g", dest="group", default="", help="in this group (default: the user's own)")
    add("-A", dest="anyone", action="store_true", help="for no user or group in particular")
    add("-a", dest="account", default="", help="with this account")
    add("-c", dest="job_class", default="", metavar="CLASS", help="in this class")
    add("-q", dest="qos", default="", help="with this QOS")
    add("-p", dest="partition", default="", help="in this partition")
    add("-f", dest="features", type=arguments.names, default=(), help="on nodes that have these")
    add("-m", dest="memory", type=_bound, help="on nodes of this size in MB, such as '>=4096'")
    add(
        "-M",
        dest="task_memory",
        type=count,
        default=0,
        metavar="MB",
        help="with this much memory for each processor",
    )
    add("-d", dest="duration", type=arguments.duration, default=0, help="for at least this long")
    add("-r", dest="procs", type=count, default=0, help="at least this many processors")
    add("-n", dest="nodes", type=count, default=0, help="at least this many nodes")
    add("-S", "-v", dest="by_node", action="store_true", help="list the nodes")
    arguments.add_reasons(parser)
    client.add_options(parser)


def _bound(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(>=|<=|==|>|<|=|) *([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size in MB, such as '>=4096'")
    return {"": ">=", "=": "=="}.get(found[1], found[1]), arguments.count(found[2])


def identity(user: str = "", group: str = "", anyone: bool = False) -> tuple[str, str]:
    """The user and group to ask for: by default the caller's own."""
    if not anyone:
        with contextlib.suppress(KeyError):
            account = pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())
            user = account.pw_name
            group = group or grp.getgrgid(account.pw_gid).gr_name
    return user, group


def run(args: argparse.Namespace) -> int:
    server = client.find_daemon(args)
    request = ShowBackfill(
        *identity(args.user, args.group, args.anyone),
        account=args.account,
        job_class=args.job_class,
        qos=args.qos,
        partition=args.partition,
        features=args.features,
        node_memory=args.memory,
        task_memory=args.task_memory,
        duration=args.duration,
        procs=args.procs,
        nodes=args.nodes,
        by_node=args.by_node,
    )
    if args.json:
        return display.print_json_rows(server, request)
    offers = list(display.rows(server, request, Offer))
    display.show((_for_people if args.for_people else _for_scripts)(request, offers))
    if not args.for_people and not any(offer.windows for offer in offers):
        display.warn(client.ask(server, ShowUsage(), Usage).warnings)
    return 0


def _title(request: ShowBackfill) -> str:
    return (
        f"backfill window (user: '{request.user or '[ALL]'}' group: '{request.group or '[ALL]'}'"
        f" partition: {request.partition or 'ALL'}) {formats.date(display.now())}"
    )


def _window(procs: int, seconds: int | None) -> str:
    limit = f"for {duration(seconds):>13}" if seconds else "with no timelimit"
    return f"{counted(procs, 'proc').rjust(8 + (procs != 1))} available {limit}"


def _for_people(request: ShowBackfill, offers: list[Offer]) -> Iterator[str]:
    yield _title(request)
    if not offers:
        yield from ("", "no procs available: no node has been reported")
    several = len({offer.manager for offer in offers}) > 1
    for offer in offers:
        yield ""
        if len(offers) > 1:
            yield f"partition {offer.partition}{f' of {offer.manager}' * several}:"
        if offer.reason:
            yield f"no procs available: {offer.reason}"
        elif request.by_node:
            yield from _nodes(offer.nodes, for_people=True)
        else:
            for window in offer.windows:
                gpus = f", with {window.gpus} GPU{'s' * (window.gpus > 1)}"
                yield _window(window.procs, window.duration) + gpus * bool(window.gpus)


def _for_scripts(request: ShowBackfill, offers: list[Offer]) -> Iterator[str]:
    """As in Maui, the whole cluster comes first, and then each partition if there are several."""
    if request.by_node:
        yield from _nodes([node for offer in offers for node in offer.nodes], for_people=False)
        return
    yield from (_title(request), "")
    everywhere = [window for offer in offers for window in offer.windows]
    yield from _unshared(everywhere, request.procs) or ["no procs available"]
    for offer in offers if len(offers) > 1 else ():
        if lines := _unshared(offer.windows, request.procs):
            yield from ("", f"partition {offer.partition}:", *lines)
    yield from ("", "", "")


def _unshared(windows: Iterable[Window], least: int) -> list[str]:
    """Maui's windows end for a whole node when a reservation wants any part of it."""
    lines, widest = [], max(least, 1) - 1
    for each in sorted(
        windows, key=lambda w: (w.duration is not None, -(w.duration or 0), -w.procs)
    ):
        if each.unshared_procs > widest:
            widest = each.unshared_procs
            lines.append(_window(widest, each.duration))
    return lines[::-1]


def _nodes(nodes: list[FreeNode], *, for_people: bool) -> Iterator[str]:
    gpus = " {:>5}" if for_people and any(node.gpus for node in nodes) else ""
    yield "            HostName Procs Memory    Disk    Swap   Time Available" + gpus.format("GPUs")
    yield "          ---------- ----- ------ ------- -------   --------------" + gpus.format("----")
    for node in nodes:
        yield from [""] * (not for_people)
        yield (
            f"{node.name:>20} {node.procs:>5} {node.memory:>6} {node.disk:>7} {node.swap:>7}"
            f" {duration(node.duration):>16}{gpus.format(node.gpus)}"
        )
