"""How the client commands fetch listings and print them."""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import TypeVar

import msgspec

from wikibridge.cli import client
from wikibridge.control.messages import Query
from wikibridge.control.views import Result
from wikibridge.errors import WikibridgeError
from wikibridge.text import format_duration, printable

T = TypeVar("T")

NONE = "[NONE]"
_FEW_JOBS = 10
"""A manager may need longer than CLIENTTIMEOUT for more than this."""
_SIZE_NAMES = {"procs": "PROCS", "memory": "MEM", "disk": "DISK", "swap": "SWAP"}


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
        write(page)
    write(b"]\n")
    return 0


def change(args: argparse.Namespace, request: Query) -> int:
    """Print what was done. If anything was not, raise with the causes."""
    jobs = getattr(request, "jobs", ())
    lengthy = "ALL" in jobs or len(jobs) > _FEW_JOBS
    results = client.ask(client.find_daemon(args), request, list[Result], patient=lengthy)
    if args.json:
        client.print_json(results)
    else:
        show(result.message for result in results if result.ok)
    if failures := [printable(result.message) for result in results if not result.ok]:
        sys.stdout.flush()
        raise WikibridgeError("\n".join(failures))
    return 0


def now() -> int:
    return int(time.time())


@cache
def date(moment: int | None) -> str:
    return time.ctime(moment).rpartition(" ")[0] if moment else "-"


@cache
def duration(seconds: int | None) -> str:
    """As in Maui's tables, a single digit of hours stands alone."""
    if seconds is None:
        return "INFINITY"
    text = format_duration(seconds)
    return text.replace("0", "", 1) if 3600 <= abs(seconds) < 36000 else text


def until(moment: int | None, present: int) -> str:
    return duration(None if moment is None else moment - present)


def short_id(job: str) -> str:
    """Leave the server's name off a PBS id, which every command accepts."""
    number, _, server = job.partition(".")
    return number if server[:1].isalpha() and number.partition("[")[0].isdigit() else job


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0


def bracketed(names: Iterable[str]) -> str:
    return "".join(f"[{name}]" for name in names) or NONE


def amounts(resources: Mapping[str, int]) -> str:
    words = [
        f"{_SIZE_NAMES.get(name, name)}: {amount}{'M' * (name in _SIZE_NAMES and name != 'procs')}"
        for name, amount in resources.items()
        if amount
    ]
    return "  ".join(words) or NONE
