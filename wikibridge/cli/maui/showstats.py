"""`showstats`: usage in all, or by credential."""

import argparse
from collections.abc import Iterator

from msgspec import to_builtins

from wikibridge.cli import arguments, client, display
from wikibridge.cli.display import percent
from wikibridge.cli.maui.node_statistics import node_statistics
from wikibridge.control import formats
from wikibridge.control.requests import ShowNodeUse, ShowStatistics, ShowUsage
from wikibridge.control.views import NodeUse, Statistics, Usage

_HOUR = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    by = parser.add_mutually_exclusive_group()
    for kind in ("user", "group", "account", "class", "qos"):
        by.add_argument(f"-{kind[0]}", dest=kind, nargs="?", const="", help=f"by {kind}")
    by.add_argument("-s", action="store_true", help="the scheduler's (the default)")
    by.add_argument("-n", dest="nodes", action="store_true", help="by node")
    parser.add_argument("-S", dest="summary", action="store_true", help="with -n, only the sums")
    parser.add_argument("-v", action="store_true", help="accepted for Maui's scripts")
    parser.add_argument(
        "-t", dest="span", type=arguments.duration, help="only jobs that ended within this long"
    )
    arguments.add_reasons(parser)
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server, given = client.find_daemon(args), vars(args)
    if args.nodes and args.json:
        return display.print_json_rows(server, ShowNodeUse())
    if args.nodes:
        nodes = list(display.rows(server, ShowNodeUse(), NodeUse))
        display.show(node_statistics(nodes, summary=args.summary))
        return 0
    kinds = ("user", "group", "account", "class", "qos")
    by = next((kind for kind in kinds if given[kind] is not None), None)
    since = 0 if args.span is None else max(display.now() - args.span, 0)
    rows = client.ask(server, ShowStatistics(by, since), list[Statistics])  # type: ignore[arg-type]
    if by:
        wanted = [row for row in rows if given[by] in ("", row.name)]
        if args.json:
            client.print_json(wanted)
        else:
            display.show(_table(by, wanted, rows, args.for_people))
        return 0
    usage = client.ask(server, ShowUsage(), Usage)
    if args.json:
        client.print_json(to_builtins(rows[0]) | to_builtins(usage))
    else:
        display.show(_summary(rows[0], usage, args.for_people))
        display.warn(usage.warnings)
    return 0


def _since(rows: list[Statistics]) -> str:
    first = min((row.first_start for row in rows if row.first_start), default=0)
    return f"statistics initialized {formats.date(first)}" if first else "no job has ended yet"


def _ratio(part: int, whole: int) -> str:
    return f"{part:>9}/{whole:<9} ({percent(part, whole):.3f}%)"


def _summary(total: Statistics, usage: Usage, for_people: bool) -> Iterator[str]:
    figures = {
        "Eligible/Idle Jobs": _ratio(total.eligible_jobs, total.waiting_jobs),
        "Active Jobs": f"{total.running_jobs:>9}",
        "Successful/Completed Jobs": _ratio(total.successful, total.jobs),
        "Backfilled/Completed Jobs": _ratio(total.backfilled, total.jobs),
        "Requeued Runs": f"{total.requeued:>9}",
        "Avg/Max QTime (Hours)": f"{total.mean_wait / _HOUR:>9.2f}/{total.max_wait / _HOUR:.2f}",
        "Avg/Max XFactor": f"{total.mean_xfactor:>9.2f}/{total.max_xfactor:.2f}",
        "Dedicated ProcHours": f"{total.dedicated / _HOUR:>9.2f}",
        "Current Active/Total Procs": _ratio(usage.active_procs, usage.procs),
        "Current Active/Total Nodes": _ratio(usage.active_nodes, usage.nodes),
        "Avg WallClock Accuracy": f"{100 * total.accuracy:>9.3f}%",
        "Est Backlog (Hours)": f"{total.waiting_work / max(usage.procs, 1) / _HOUR:>9.2f}",
    }
    if for_people and (usage.gpus or total.gpu_seconds):
        figures["Current Active/Total GPUs"] = _ratio(usage.active_gpus, usage.gpus)
        figures["GPUs Wanted by Waiting Jobs"] = f"{total.waiting_gpus:>9}"
        figures["Dedicated GPUHours"] = f"{total.gpu_seconds / _HOUR:>9.2f}"
    yield from (_since([total]), "")
    yield from (f"{name + ':':<31}{text}" for name, text in figures.items())


def _table(
    by: str, rows: list[Statistics], everyone: list[Statistics], for_people: bool
) -> Iterator[str]:
    jobs, requested, dedicated = (
        sum(getattr(row, name) for row in everyone) for name in ("jobs", "requested", "dedicated")
    )
    gpus = for_people and any(row.running_gpus or row.gpu_seconds for row in everyone)
    yield from (_since(everyone), "")
    yield f"{'':<12} |{' Running ':-^20}|{' Completed ':-^81}|"
    yield (
        f"{by:<12}  Jobs Procs ProcHours   Jobs      %     PHReq      %     PHDed      %   FSTgt"
        "  AvgXF  MaxXF  AvgQH  WCAcc" + "  GPUs  GPUHours" * gpus
    )
    for row in rows:
        yield (
            f"{row.name or formats.NONE:<12} {row.running_jobs:>5} {row.running_procs:>5}"
            f" {row.running_work / _HOUR:>9.2f} {row.jobs:>6} {percent(row.jobs, jobs):>6.2f}"
            f" {row.requested / _HOUR:>9.1f} {percent(row.requested, requested):>6.2f}"
            f" {row.dedicated / _HOUR:>9.1f} {percent(row.dedicated, dedicated):>6.2f}"
            f" {row.target or '-----':>7} {row.mean_xfactor:>6.2f} {row.max_xfactor:>6.2f}"
            f" {row.mean_wait / _HOUR:>6.2f} {100 * row.accuracy:>6.2f}"
        ) + f" {row.running_gpus:>5} {row.gpu_seconds / _HOUR:>9.1f}" * gpus
