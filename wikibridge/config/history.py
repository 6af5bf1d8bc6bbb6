"""Reads the FS.<time> files in which Maui keeps fairshare usage.

Each holds one window: a comment that gives its length, then lines of `kind name usage`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from wikibridge.config.errors import ConfigError
from wikibridge.config.parameters.kinds import number
from wikibridge.config.parser.files import read_text
from wikibridge.config.parser.syntax import MAX_SIZE
from wikibridge.text import printable

_KINDS = {kind: kind for kind in ("user", "group", "account", "class", "qos")} | {"acct": "account"}
_TOTALS = ("total", "sched")


class UsageWindow(NamedTuple):
    start: int
    until: int
    usage: dict[str, float]
    """By keys like `user:alice`; `total` is everyone's."""


def read_fairshare(folder: str | Path, problems: list[str] | None = None) -> list[UsageWindow]:
    """Give the windows in a STATDIR, oldest first.

    A file that cannot be read is left out and named in `problems`; without that list, it raises
    ConfigError.
    """
    windows: list[UsageWindow] = []
    for path in Path(folder).glob("FS.*"):
        if not re.fullmatch(r"FS\.[0-9]{1,11}", path.name):
            continue
        try:
            windows.append(parse_fairshare(read_text(path), int(path.suffix[1:])))
        except (OSError, ValueError) as error:
            message = printable(f"cannot import {path}: {getattr(error, 'strerror', error)}")
            if problems is None:
                raise ConfigError(message) from None
            problems.append(message)
    return sorted(windows, key=lambda window: window.start)


def parse_fairshare(text: str, start: int) -> UsageWindow:
    """Read one file. With no length in its comment, `until` is `start`. Raises ValueError."""
    if len(text) > MAX_SIZE:
        raise ValueError(f"it is larger than {MAX_SIZE >> 20} MiB")
    usage: dict[str, float] = {}
    for line_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if words := line.partition("#")[0].split():
            try:
                key, amount = _entry(words)
            except ValueError as error:
                raise ValueError(f"line {line_number}: {error}") from None
            usage[key] = amount
    if "total" not in usage:
        usage["total"] = sum(amount for key, amount in usage.items() if key.startswith("user:"))
    length = re.search(r"Duration:\s*([0-9]{1,10})", text, re.IGNORECASE)
    return UsageWindow(start, start + (int(length[1]) if length else 0), usage)


def _entry(words: list[str]) -> tuple[str, float]:
    kind = words[0].lower()
    if kind in _TOTALS and len(words) in (2, 3):
        key = "total"
    elif kind in _KINDS and len(words) == 3:
        key = f"{_KINDS[kind]}:{words[1]}"
    else:
        raise ValueError("expected a kind of credential, a name and its usage")
    if (amount := number(words[-1])) < 0:
        raise ValueError("usage cannot be negative")
    return key, amount
