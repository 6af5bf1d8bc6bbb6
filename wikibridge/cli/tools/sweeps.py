"""What `submit`, `wait`, `tasks` and `retry` share: their options, and watching a sweep."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator

from msgspec.structs import asdict

from wikibridge.adapters.local.requests import MAX_AMOUNT, sweep_number
from wikibridge.cli import client
from wikibridge.client import Client, NotRunningError, Progress, Receipt, Result, Task, Trouble
from wikibridge.errors import WikibridgeError
from wikibridge.text import parse_duration, printable

OUTCOME_UNKNOWN = os.EX_TEMPFAIL
"""The exit status if the daemon is away, so that a script does not take the jobs for failed."""


def add_options(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser, host=False)
    parser.add_argument("--manager", metavar="NAME", help="the RMCFG name, if several take jobs")


def add_queueing_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--wait", action="store_true", help="wait for the end; exit 0 if all succeeded")
    add(
        "--max-fails",
        type=amount(int),
        default=0,
        metavar="N",
        help="stop once N tasks have failed",
    )
    add("--memory", type=amount(_megabytes), default=0, metavar="SIZE", help="MB, or such as 4G")
    add(
        "--time",
        type=amount(parse_duration),
        default=0,
        metavar="DURATION",
        help="the time limit: [[[DD:]HH:]MM:]SS",
    )


def connect(args: argparse.Namespace, name: str) -> tuple[Client, str]:
    """Return the queue that has a sweep or job, which may be written ID@MANAGER, and its id."""
    name, _, manager = name.strip().partition("@")
    return Client(args.config, manager or args.manager), name


def acknowledge(
    args: argparse.Namespace, queue: Client, receipt: Receipt, text: str, awaited: str = ""
) -> int:
    """Print what was queued, as `text` or JSON. --wait is for `awaited`, or else its sweep."""
    awaited = awaited or receipt.sweep
    answer = {"sweep": receipt.sweep, "ids": receipt.ids, "wclimit": receipt.wclimit}
    if not args.json:
        print(text, flush=True)
    try:
        if args.wait:
            result = watch(queue, awaited)
            answer |= {"tasks": for_json(queue.tasks(awaited))} if args.json else {}
            if result.failed:
                raise WikibridgeError(complaint(awaited, result))
    except NotRunningError as error:
        return give_up(awaited, error)
    finally:
        if args.json:
            client.print_json(answer)
    return 0


def watch(queue: Client, name: str) -> Result:
    """Wait, with a progress bar if standard error is a terminal."""
    with _progress_bar(name) as show:

        def notify(news: Progress | Trouble) -> None:
            if isinstance(news, Progress):
                show(news)
            else:
                print(f"wikibridge: {printable(news.text)}", file=sys.stderr)

        result = queue.wait(name, notify)
        show(Progress(result.total, result.total, result.failed))
    return result


def give_up(name: str, error: NotRunningError) -> int:
    print(printable(f"wikibridge: the outcome of {name} is not known: {error}"), file=sys.stderr)
    return OUTCOME_UNKNOWN


def complaint(name: str, result: Result) -> str:
    lines = [f"job {failure.job}: {failure.why}" for failure in result.failures]
    if result.total > 1:
        lines.insert(0, f"{result.failed} of {result.total} jobs failed")
    if result.failed > 1 and sweep_number(name):
        lines.append(f"`wikibridge tasks --failed {name}` lists their indices and output files")
    return "\n".join(lines)


def for_json(tasks: list[Task]) -> list[dict[str, object]]:
    """JSON has no way to write bytes that are not UTF-8."""
    return [
        {
            name: os.fsencode(value).decode(errors="replace") if isinstance(value, str) else value
            for name, value in asdict(task).items()
        }
        for task in tasks
    ]


def amount(parse: Callable[[str], int], least: int = 1) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            number = parse(text)
        except ValueError as error:
            cause = f"{text!r} is not a whole number" if parse is int else str(error)
            raise argparse.ArgumentTypeError(cause) from None
        if not least <= number <= MAX_AMOUNT:
            raise argparse.ArgumentTypeError(f"{text!r} is not between {least} and {MAX_AMOUNT}")
        return number

    return convert


def _megabytes(text: str) -> int:
    size = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(?:([MGT])I?B?)?", text.upper())
    if not size:
        raise ValueError(f"{text!r} is not a size: write 500, 500M or 4G")
    return round(float(size[1]) * (1 << 10 * "MGT".index(size[2] or "M")))


@contextlib.contextmanager
def _progress_bar(name: str) -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[failed]} failed"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    ) as bar:
        row = bar.add_task(printable(name), total=None, failed=0)
        yield lambda news: bar.update(
            row, total=news.total, completed=news.finished, failed=news.failed, refresh=True
        )
