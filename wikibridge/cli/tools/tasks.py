"""`wikibridge tasks`: list the tasks of a sweep."""

import argparse

from wikibridge.cli import client
from wikibridge.cli.tools import sweeps
from wikibridge.client import Task
from wikibridge.text import printable

_HEADINGS = ("INDEX", "JOB", "STATE", "EXIT", "ARGUMENT", "OUTPUT", "")
_WIDEST = 60


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="ID", help="a job, or a sweep such as s12 or 's12[4-6]'")
    parser.add_argument("--failed", action="store_true", help="only those that failed")
    sweeps.add_options(parser)


def run(args: argparse.Namespace) -> int:
    queue, name = sweeps.connect(args, args.name)
    tasks = queue.tasks(name, only_failed=args.failed)
    if args.json:
        client.print_json({"tasks": sweeps.for_json(tasks)})
    elif tasks:
        rows = [_HEADINGS, *map(_row, tasks)]
        widths = [min(_WIDEST, max(map(len, column))) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _row(task: Task) -> tuple[str, ...]:
    code = "-" if task.exit_code is None else str(task.exit_code)
    why = "" if task.failure == f"exit code {code}" else task.failure
    files = task.output if task.error == task.output else f"{task.output} {task.error}"
    texts = (task.argument or "-", files, why and f"({why})")
    return str(task.index), task.job, task.state, code, *map(printable, texts)
