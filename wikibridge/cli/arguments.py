"""The kinds of value that the client commands' options take, as argparse types."""

import argparse
import re
import sys
import time
from datetime import datetime

from wikibridge.cli import client
from wikibridge.text import parse_duration

_LATEST = 1 << 36
_MAUI_TIME = r"(?:(\d\d?)(?::(\d\d?)(?::(\d\d?))?)?)?(?:_(\d\d?)(?:/(\d\d?)(?:/(\d\d|\d{4}))?)?)?"


def add_jobs(parser: argparse.ArgumentParser, *, patterns: bool = True) -> None:
    meaning = "an id, an array or a range of one such as '81[1-6]', or ALL"
    meaning += "; or a pattern such as '81*'" * patterns
    parser.add_argument("jobs", nargs="+", metavar="JOB", help=meaning)
    client.add_options(parser)


def add_reasons(parser: argparse.ArgumentParser) -> None:
    """Scripts count Maui's columns and search them for ids, so a pipe gets those alone."""
    parser.add_argument(
        "--reasons",
        dest="for_people",
        action="store_true",
        default=sys.stdout.isatty(),
        help="print reasons and GPUs, as on a terminal, also in a pipe",
    )


def add_holds(parser: argparse.ArgumentParser) -> None:
    for hold in ("user", "system", "batch"):
        parser.add_argument(
            f"-{hold[0]}", dest="holds", action="append_const", const=hold, help=f"a {hold} hold"
        )
    parser.set_defaults(holds=[])


def names(text: str) -> tuple[str, ...]:
    if not (found := tuple(filter(None, re.split(r"[:,\s]", text)))):
        raise argparse.ArgumentTypeError("give at least one name")
    return found


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 11):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to ten digits")
    return int(text)


def duration(text: str) -> int:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if seconds > _LATEST:
        raise argparse.ArgumentTypeError(f"{text} is too long")
    return seconds


def moment(text: str) -> int:
    """Read local time as Maui's [HH[:MM[:SS]]][_MO[/DD[/YY]]], +DURATION, or ISO 8601."""
    if text.upper() == "NOW" or text.startswith("+"):
        return int(time.time()) + (duration(text[1:]) if text[0] == "+" else 0)
    try:
        if not text or not (found := re.fullmatch(_MAUI_TIME, text)):
            seconds = int(datetime.fromisoformat(text).timestamp())
        else:
            seconds = _maui_time(*(None if part is None else int(part) for part in found.groups()))
        if not 0 < seconds < _LATEST:
            raise ValueError
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time: write HH[:MM[:SS]][_MO/DD[/YY]], +[[[DD:]HH:]MM:]SS"
            " or YYYY-MM-DDTHH:MM"
        ) from None
    return seconds


def _maui_time(*parts: int | None) -> int:
    hour, minute, second, month, day, year = parts
    today = datetime.now()
    if month is None:
        month, day = today.month, today.day
    year = today.year if year is None else year + 2000 * (year < 100)
    when = datetime(year, month, 1 if day is None else day, hour or 0, minute or 0, second or 0)
    return int(when.timestamp())
