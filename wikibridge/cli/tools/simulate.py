"""`wikibridge simulate`: try policies on a recorded workload."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from msgspec.structs import replace
from rich import box
from rich.console import Console, JustifyMethod
from rich.markup import escape
from rich.progress import Progress, TaskID
from rich.table import Table

from wikibridge.config import load_settings
from wikibridge.config.parameters.server import SimulationSettings
from wikibridge.daemon.database import FILE_NAME
from wikibridge.daemon.history import read_history
from wikibridge.daemon.plugins import load_plugins, plugin_warnings
from wikibridge.errors import WikibridgeError
from wikibridge.simulator import export, maui, report, tables
from wikibridge.simulator.cluster import Cluster, read_cluster, suit_classes
from wikibridge.simulator.driver import simulate
from wikibridge.simulator.files import add_traces
from wikibridge.simulator.policies import NAMED, Policy, named_policy, site_policy
from wikibridge.simulator.results import Result
from wikibridge.simulator.workload import MAX_NUMBER, Workload, add_finished
from wikibridge.storage.database import MAGIC
from wikibridge.text import printable

_DEFAULT_POLICIES = ("easy", "recommended")
_UNWRAPPED = 10_000


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "traces",
        nargs="*",
        type=Path,
        metavar="TRACE",
        help=f"an SWF log, Maui's workload traces (plain or gzipped), or a {FILE_NAME};"
        " by default the config's SIMWORKLOADTRACEFILE",
    )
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
    machine("--resources", type=Path, metavar="FILE", help="run on the nodes of a resource trace")
    add("--users", type=_count, default=10, metavar="N", help="users to list (default: 10)")
    add("--json", action="store_true", help="print every figure as JSON")
    add("--csv", type=Path, metavar="FILE", help="write a row for each job")
    add("--html", type=Path, metavar="FILE", help="write a report with plots")


def run(args: argparse.Namespace) -> int:
    chosen = list(dict.fromkeys(args.policies or _DEFAULT_POLICIES))
    policies = [_policy(choice, chosen) for choice in chosen]
    given = (policy.settings.simulation for policy in policies)
    defaults = next((each for each in given if each != SimulationSettings()), SimulationSettings())
    if not args.traces and not defaults.workload:
        raise WikibridgeError("give a TRACE, or a --config that sets SIMWORKLOADTRACEFILE")
    if not args.procs and not args.resources and defaults.resources:
        args.resources = Path(defaults.resources)
    traces = [
        path / FILE_NAME if (path / FILE_NAME).is_file() else path
        for path in args.traces or [Path(defaults.workload)]
    ]
    configs = [choice for choice in chosen if isinstance(choice, Path)]
    _check_outputs([args.csv, args.html], [*traces, *configs, args.resources])

    workload, cluster = _read(traces, args, defaults)
    results = _simulate_all(workload, cluster, policies)
    if args.csv:
        with _writing(args.csv) as file:
            export.write_csv(file, workload, results)
    if args.html:
        with _writing(args.html) as file:
            file.write(report.render(workload, results, args.users))
    if args.json:
        print(json.dumps(export.as_json(workload, results), indent=1))
    else:
        _show(workload, results, args.users)
    return 0


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < MAX_NUMBER):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from 1 to {MAX_NUMBER - 1}"
        )
    return int(text)


def _policy(choice: str | Path, everything: Sequence[str | Path]) -> Policy:
    if isinstance(choice, str):
        return named_policy(choice)
    settings = load_settings(choice, keys=False)
    namesakes = sum(Path(other).name == choice.name for other in everything)
    name = choice.name if namesakes == 1 else str(choice.absolute())
    plugins = load_plugins(settings, {})
    settings = replace(settings, warnings=(*settings.warnings, *plugin_warnings(plugins)))
    return site_policy(name, settings, list(plugins.values()))


def _check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse now what would otherwise fail, or do harm, after a long run."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise WikibridgeError(f"{path}: writing it would replace an input or the other output")
        if path.is_dir() or not path.parent.is_dir():
            raise WikibridgeError(f"{path}: not a file in a folder that exists")
        taken.add(path.resolve())


def _read(
    traces: Sequence[Path], args: argparse.Namespace, defaults: SimulationSettings
) -> tuple[Workload, Cluster]:
    others = f" and {len(traces) - 1} more" if len(traces) > 1 else ""
    workload = Workload(traces[0].name + others, procs=args.procs or 0)
    ignore = maui.IGNORABLE if "IGNALL" in defaults.flags else frozenset(defaults.flags)
    cluster = None
    if args.resources:
        cluster = read_cluster(args.resources, ignore, defaults.node_count, workload.notes)
        workload.procs = cluster.procs
    databases = [path for path in traces if _is_database(path)]
    for path in databases:
        add_finished(workload, read_history(path))
    add_traces(workload, [path for path in traces if path not in databases], ignore)
    workload.finish()
    if not workload.procs:
        workload.procs = workload.peak_procs()
        workload.notes.append(
            "The pool is the most that the recorded jobs held at once;"
            " --procs or --resources gives the real cluster."
        )
    return workload, suit_classes(cluster, workload) if cluster else Cluster(workload.procs)


def _is_database(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise WikibridgeError(f"{path}: {error.strerror}") from error


def _simulate_all(workload: Workload, cluster: Cluster, policies: Sequence[Policy]) -> list[Result]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bars:

        def show(task: TaskID, finished: int) -> None:
            bars.update(task, completed=finished)

        tasks = [
            bars.add_task(escape(printable(policy.name)), total=len(workload.jobs))
            for policy in policies
        ]
        return [
            simulate(workload, cluster, policy, partial(show, task))
            for policy, task in zip(policies, tasks, strict=True)
        ]


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise WikibridgeError(f"{path}: {error.strerror}") from error


def _show(workload: Workload, results: Sequence[Result], users: int) -> None:
    width = None if sys.stdout.isatty() else _UNWRAPPED
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(*tables.introduce(workload, results), sep="\n", soft_wrap=True)
    for table in tables.compare(results, users):
        shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for place, heading in enumerate(table.header):
            justify: JustifyMethod = "left" if place < table.labels else "right"
            shown.add_column(heading, justify=justify, overflow="fold")
        for row in table.rows:
            shown.add_row(*row)
        console.print(f"\n{table.title}", style="bold")
        console.print(shown)
