"""How the client commands fetch listings and print them."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec

from wikibridge.cli import client
from wikibridge.control.messages import Query
from wikibridge.control.requests import CancelJobs, ControlJobs, NameJobs, RunJob
from wikibridge.control.views import Named, Result
from wikibridge.errors import WikibridgeError
from wikibridge.text import printable, printable_json

T = TypeVar("T")

_FEW_JOBS = 10
"""A manager may need longer than CLIENTTIMEOUT for more than this."""


def show(lines: Iterable[str]) -> None:
    """Every line passes through here, so nobody's text can command the terminal."""
    text = "\n".join([*map(printable, lines), ""])
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))


def warn(warnings: Iterable[str]) -> None:
    sys.stdout.flush()
    for warning in warnings:
        print("WARNING: ", printable(warning), file=sys.stderr)


def rows(server: client.Server, request: Query, row: type[T]) -> Iterator[T]:
    for page in client.stream(server, request, list[row]):  # type: ignore[valid-type]
        yield from page


def print_json_rows(server: client.Server, request: Query) -> int:
    """Join the pages of a listing into one list, without building its rows."""
    pages = [memoryview(page)[1:-1] for page in client.stream(server, request, msgspec.Raw)]
    sys.stdout.flush()
    write = sys.stdout.buffer.write
    write(b"[")
    for number, page in enumerate(filter(None, pages)):
        write(b"," if number else b"")
        write(printable_json(bytes(page)))
    write(b"]\n")
    return 0


def change(args: argparse.Namespace, request: Query) -> int:
    """Print what was done. If anything was not, raise with the causes."""
    jobs = getattr(request, "jobs", ())
    server, lengthy = client.find_daemon(args), "ALL" in jobs or len(jobs) > _FEW_JOBS
    if isinstance(request, CancelJobs | ControlJobs | RunJob):
        lengthy = lengthy or any(_is_array(server, word) for word in jobs)
    results = client.ask(server, request, list[Result], patient=lengthy)
    if args.json:
        client.print_json(results)
    else:
        show(result.message for result in results if result.ok)
    if failures := [printable(result.message) for result in results if not result.ok]:
        sys.stdout.flush()
        raise WikibridgeError("\n".join(failures))
    return 0


def _is_array(server: client.Server, word: str) -> bool:
    return not client.ask(server, NameJobs(word, strict=False), Named).is_one


def each_named(
    args: argparse.Namespace,
    answer: Callable[[client.Server, str], T],
    lines: Callable[[T], Iterable[str]],
    *,
    ended_too: bool = True,
) -> int:
    """Describe `args.job`, or each element of the array that it names. Then the JSON is a list.

    If `answer` or `lines` raises for one element, the others are still described.
    """
    server = client.find_daemon(args)
    named = client.ask(server, NameJobs(args.job, ended_too=ended_too), Named)
    answers, failures = [], []
    for job in named.jobs:
        try:
            answers.append(answer(server, job))
            text = [*[""] * (len(answers) > 1), *lines(answers[-1])]
            show(() if args.json else text)
        except (client.NotRunningError, client.HungUpError):
            raise
        except WikibridgeError as error:
            failures.append(str(error))
    if args.json and (answers or not named.is_one):
        client.print_json(answers[0] if named.is_one else answers)
    warn(named.warnings)
    if failures:
        raise WikibridgeError("\n".join(failures))
    return 0


def now() -> int:
    return int(time.time())


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0
