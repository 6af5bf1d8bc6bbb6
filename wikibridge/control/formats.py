"""Times, names and amounts, as Maui's commands write them."""

import time
from collections.abc import Iterable, Mapping
from functools import lru_cache

from wikibridge.control.views import ReservationRow
from wikibridge.text import SPACES, format_duration, without_server

NONE = "[NONE]"
_REMEMBERED = 1 << 14
"""The rows of a long queue repeat few times. The bound is for a daemon, which runs for months."""
_SIZE_NAMES = {"procs": "PROCS", "memory": "MEM", "disk": "DISK", "swap": "SWAP"}


@lru_cache(_REMEMBERED)
def date(moment: int | None) -> str:
    return time.ctime(moment).rpartition(" ")[0] if moment else "-"


@lru_cache(_REMEMBERED)
def duration(seconds: int | None) -> str:
    """As in Maui's tables, a single digit of hours stands alone."""
    if seconds is None:
        return "INFINITY"
    text = format_duration(seconds)
    return text.replace("0", "", 1) if 3600 <= abs(seconds) < 36000 else text


def until(moment: int | None, present: int) -> str:
    return duration(None if moment is None else moment - present)


def short_id(job: str) -> str:
    return field(without_server(job))


def field(text: str | None, empty: str = "-") -> str:
    """One word, since scripts split Maui's rows at blanks."""
    return SPACES.sub("_", text) if text else empty


def bracketed(names: Iterable[str]) -> str:
    return "".join(f"[{name}]" for name in names) or NONE


def amounts(resources: Mapping[str, int]) -> str:
    words = [
        f"{_SIZE_NAMES.get(name, name)}: {amount}{'M' * (name in _SIZE_NAMES and name != 'procs')}"
        for name, amount in resources.items()
        if amount
    ]
    return "  ".join(words) or NONE


def label(row: ReservationRow) -> tuple[str, str]:
    """Its name and its type, as Maui's tables have them."""
    return (short_id(row.id), "Job") if row.kind == "job" else (row.id, "User")
