"""The values that Slurm's commands print."""

import re

from wikibridge.protocol.hosts import expand_hosts
from wikibridge.text import parse_duration

_NOTHING = frozenset({"(null)", "N/A"})
_FIELD = re.compile(r"(?:^| )([\w/:]+)=(.*?)(?= +[\w/:]+=| *$)")
_DURATION = re.compile(r"\d{1,9}(?:[-:]\d{1,9}){0,3}", re.ASCII)
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,9})?)([KMGTP]?)")
_LICENCE = re.compile(r"([^,;:*=]+)(?:[:*=]\s*\+?(\d+))?")


def plain(text: str) -> str:
    return "" if text in _NOTHING else text


def number(text: str) -> int:
    """Zero for any of Slurm's words for unset and unlimited."""
    return int(text) if text.isdecimal() and len(text) <= 20 else 0


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split(",")) if plain(text) else ()


def duration(text: str) -> int:
    """Seconds in `[D-][HH:]MM:SS`; zero if it is unset or unlimited."""
    return parse_duration(text.replace("-", ":")) if _DURATION.fullmatch(text) else 0


def megabytes(text: str) -> int:
    found = _SIZE.match(text)
    return round(float(found[1]) * 1024 ** "KMGTP".index(found[2] or "M") / 1024) if found else 0


def read_fields(line: str) -> dict[str, str]:
    """Read `Name=value` pairs. The first wins, since free text such as a comment comes last."""
    return {name: plain(value) for name, value in reversed(_FIELD.findall(line))}


def read_tres(text: str) -> dict[str, int]:
    """Read `cpu=4,mem=2G,gres/gpu=1`, with memory in MB. What has no number is left out."""
    amounts = {}
    for item in words(text):
        name, _, amount = item.partition("=")
        if found := _SIZE.match(amount):
            scale = 1024 ** " KMGTP".index(found[2] or " ")
            amounts[name] = megabytes(amount) if name == "mem" else round(float(found[1]) * scale)
    return amounts


def read_licences(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, count in _LICENCE.findall(text):
        counts[name] = counts.get(name, 0) + int(count or 1)
    return counts


def node_names(text: str) -> list[str]:
    """Slurm keeps a user's list as typed, and lets spaces separate names too.

    Raises RemoteProtocolError.
    """
    return list(dict.fromkeys(expand_hosts(",".join(text.split())))) if text else []
