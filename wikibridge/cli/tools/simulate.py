"""`wikibridge simulate`: try policies on a recorded workload."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console, JustifyMethod
from rich.markup import escape
from rich.progress import Progress, TaskID
from rich.table import Table

from wikibridge.daemon.database import FILE_NAME
from wikibridge.errors import WikibridgeError
from wikibridge.simulation import DEFAULT_SINCE, Study, simulate
from wikibridge.simulator import export, report, tables
from wikibridge.simulator.policies import NAMED
from wikibridge.simulator.workload import MAX_NUMBER
from wikibridge.text import printable

_UNITS = {"h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_UNWRAPPED = 10_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "traces",
        nargs="*",
        type=Path,
        metavar="TRACE",
        help="sacct's output, PBS accounting logs, an SWF log, Maui's workload traces"
        f" or a {FILE_NAME}; by default the config's SIMWORKLOADTRACEFILE",
    )
    add(
        "--from",
        dest="source",
        type=str.lower,
        choices=("slurm", "pbs", "state"),
        help="fetch the records and the nodes from this machine's resource manager, or the"
        " daemon's own history from its state",
    )
    add("--since", type=_period, metavar="90d", help="how far back --from goes (default: 90d)")
    add(
        "--policy",
        dest="policies",
        action="append",
        type=str.lower,
        choices=list(NAMED),
        help="repeat to compare; with no policy or config, easy and recommended",
    )
    add(
        "--config",
        dest="policies",
        action="append",
        type=Path,
        metavar="FILE",
        help="schedule by this maui.cfg; repeat to compare",
    )
    machine = parser.add_mutually_exclusive_group().add_argument
    machine("--procs", type=_count, metavar="N", help="run on a pool of this many processors")
    machine(
        "--resources", type=Path, metavar="FILE", help="run on the nodes that this file describes"
    )
    add("--users", type=_count, default=10, metavar="N", help="users to list (default: 10)")
    add("--forecast", type=_count, metavar="N", help="forecast the starts of N jobs that wait")
    add("--json", action="store_true", help="print every figure as JSON")
    add("--csv", type=Path, metavar="FILE", help="write a row for each job")
    add("--html", type=Path, metavar="FILE", help="write a report with plots")


def run(args: argparse.Namespace) -> int:
    if args.since and not args.source:
        raise WikibridgeError("--since goes with --from slurm, pbs or state")
    with _bars() as show:
        study = simulate(
            *args.traces,
            policies=args.policies or (),
            procs=args.procs or 0,
            resources=args.resources,
            source=args.source,
            since=args.since or DEFAULT_SINCE,
            forecast=args.forecast or 0,
            progress=show,
            outputs=[path for path in (args.csv, args.html) if path],
        )
    if args.csv:
        with _writing(args.csv) as file:
            export.write_csv(file, study)
    if args.html:
        with _writing(args.html) as file:
            file.write(report.render(study, args.users))
    if args.json:
        print(json.dumps(study.figures(), indent=1))
    else:
        _show(study, args.users)
    return 0


def _period(text: str) -> int:
    if not (
        found := re.fullmatch(
            r"([1-9][0-9]{0,4}) ?(h|d|w|y)(?:ours?|ays?|eeks?|ears?)?", text.lower()
        )
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a period such as 12h, 90d, 8w or 1y")
    return int(found[1]) * _UNITS[found[2]]


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < MAX_NUMBER):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from 1 to {MAX_NUMBER - 1}"
        )
    return int(text)


@contextmanager
def _bars() -> Iterator[Callable[[str, float], None]]:
    tasks: dict[str, TaskID] = {}
    # With no thread of its own to redraw it, since the simulations fork.
    bars = Progress(
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=not sys.stderr.isatty(),
    )

    def show(policy: str, part: float) -> None:
        if policy not in tasks:
            tasks[policy] = bars.add_task(escape(printable(policy)), total=1)
        bars.update(tasks[policy], completed=part, refresh=True)

    with bars:
        yield show


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise WikibridgeError(f"{path}: {error.strerror}") from error


def _show(study: Study, users: int) -> None:
    width = None if sys.stdout.isatty() else _UNWRAPPED
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(*tables.introduce(study), sep="\n", soft_wrap=True)
    for line in tables.conclude(study):
        console.print(f"\n{line}")
    for table in tables.compare(study, users, users):
        shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for place, heading in enumerate(table.header):
            justify: JustifyMethod = "left" if place < table.labels else "right"
            shown.add_column(heading, justify=justify, overflow="fold")
        for row in table.rows:
            shown.add_row(*row)
        console.print(f"\n{table.title}", style="bold")
        console.print(shown)
    console.print("\nTimes are [days:]hours:minutes:seconds.")
