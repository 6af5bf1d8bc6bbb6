"""`showstats`: usage in all, or by credential."""

import argparse
from collections.abc import Iterator

from msgspec import to_builtins

from wikibridge.cli import arguments, client, display
from wikibridge.cli.display import percent
from wikibridge.control.requests import ShowStatistics, ShowUsage
from wikibridge.control.views import Statistics, Usage

_HOUR = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    by = parser.add_mutually_exclusive_group()
    for kind in ("user", "group", "account", "class", "qos"):
        by.add_argument(f"-{kind[0]}", dest=kind, nargs="?", const="", help=f"by {kind}")
    by.add_argument("-s", action="store_true", help="the summary (the default)")
    parser.add_argument("-v", action="store_true", help="accepted for Maui's scripts")
    parser.add_argument(
        "-t", dest="span", type=arguments.duration, help="only jobs that ended within this long"
    )
    client.add_options(parser)


def run(args: argparse.Namespace) -> int:
    server, given = client.find_daemon(args), vars(args)
    kinds = ("user", "group", "account", "class", "qos")
    by = next((kind for kind in kinds if given[kind] is not None), None)
    since = 0 if args.span is None else max(display.now() - args.span, 0)
    rows = client.ask(server, ShowStatistics(by, since), list[Statistics])  # type: ignore[arg-type]
    if by:
        wanted = [row for row in rows if given[by] in ("", row.name)]
        if args.json:
            client.print_json(wanted)
        else:
            display.show(_table(by, wanted, rows))
        return 0
    usage = client.ask(server, ShowUsage(), Usage)
    if args.json:
        client.print_json(to_builtins(rows[0]) | to_builtins(usage))
    else:
        display.show(_summary(rows[0], usage))
        display.warn(usage.warnings)
    return 0


def _since(rows: list[Statistics]) -> str:
    first = min((row.first_start for row in rows if row.first_start), default=0)
    return f"statistics initialized {display.date(first)}" if first else "no job has ended yet"


def _ratio(part: int, whole: int) -> str:
    return f"{part:>9}/{whole:<9} ({percent(part, whole):.3f}%)"


def _summary(total: Statistics, usage: Usage) -> Iterator[str]:
    figures = {
        "Idle Jobs": f"{total.waiting_jobs:>9}",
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
    yield from (_since([total]), "")
    yield from (f"{name + ':':<28}{text}" for name, text in figures.items())


def _table(by: str, rows: list[Statistics], everyone: list[Statistics]) -> Iterator[str]:
    jobs, requested, dedicated = (
        sum(getattr(row, name) for row in everyone) for name in ("jobs", "requested", "dedicated")
    )
    yield from (_since(everyone), "")
    yield f"{'':<12} |{' Running ':-^20}|{' Completed ':-^81}|"
    yield (
        f"{by:<12}  Jobs Procs ProcHours   Jobs      %     PHReq      %     PHDed      %   FSTgt"
        "  AvgXF  MaxXF  AvgQH  WCAcc"
    )
    for row in rows:
        yield (
            f"{row.name or display.NONE:<12} {row.running_jobs:>5} {row.running_procs:>5}"
            f" {row.running_work / _HOUR:>9.2f} {row.jobs:>6} {percent(row.jobs, jobs):>6.2f}"
            f" {row.requested / _HOUR:>9.1f} {percent(row.requested, requested):>6.2f}"
            f" {row.dedicated / _HOUR:>9.1f} {percent(row.dedicated, dedicated):>6.2f}"
            f" {row.target or '-----':>7} {row.mean_xfactor:>6.2f} {row.max_xfactor:>6.2f}"
            f" {row.mean_wait / _HOUR:>6.2f} {100 * row.accuracy:>6.2f}"
        )
