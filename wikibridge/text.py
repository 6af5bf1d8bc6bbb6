"""Durations and other people's text, as they are written for people."""

import re


def printable(text: str) -> str:
    """Escape whatever a terminal would obey instead of showing."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_duration(seconds: float) -> str:
    """Write seconds as Maui does: [-][D:]HH:MM:SS."""
    minutes, second = divmod(int(abs(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    clock = f"{hour:02}:{minute:02}:{second:02}"
    return ("-" if seconds <= -1 else "") + (f"{days}:{clock}" if days else clock)


def parse_duration(text: str) -> int:
    """Read [[[D:]HH:]MM:]SS as seconds. Raises ValueError."""
    parts = text.split(":")
    if len(parts) > 4 or not all(part.isascii() and part.isdigit() for part in parts):
        raise ValueError(f"{text!r} is not a duration: write [[[DD:]HH:]MM:]SS")
    units = (1, 60, 3600, 86400)
    return sum(int(part) * unit for part, unit in zip(reversed(parts), units, strict=False))


def counted(number: float, noun: str, spec: str = ".12g") -> str:
    """`noun` is singular; its first word takes the plural unless it is a unit such as MB."""
    first, space, rest = noun.partition(" ")
    plural = "s" if number != 1 and first.islower() and first != "of" else ""
    return f"{round(number, 1):{spec}} {first}{plural}{space}{rest}"


def without_server(job: str) -> str:
    """Leave the server's name off a PBS id, as Maui does. Every command accepts the rest."""
    number, _, server = job.partition(".")
    return number if server[:1].isalpha() and number.partition("[")[0].isdigit() else job


def printable_json(encoded: bytes) -> bytes:
    """Write as `\\uXXXX` what `printable` escapes and JSON need not. The value stays the same."""
    if encoded.isascii() and b"\x7f" not in encoded:
        return encoded
    return re.sub(r"[^\0-~]", _json_character, encoded.decode()).encode()


def _json_character(found: re.Match[str]) -> str:
    if found[0].isprintable():
        return found[0]
    return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
