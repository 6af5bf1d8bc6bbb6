"""Durations and other people's text, as they are written for people."""

import re

SPACES = re.compile(r"[ \xa0\u2000-\u2009\u202f\u205f\u3000]")
"""Those that are wide enough to be seen."""
_JOINING_SCRIPTS = r"\u0620-\u0dff\u1000-\u109f\u1780-\u18af"
_EMOJI = r"\u2190-\u2bff\U0001f000-\U0001faff"
_HONEST = (
    SPACES.pattern,
    # Python does not know the latest emoji.
    r"[\U0001f300-\U0001faff]",
    # A joiner is part of the spelling in Persian and Indic words, and of some emoji.
    rf"(?<=[{_JOINING_SCRIPTS}])[\u200c\u200d](?=[{_JOINING_SCRIPTS}])",
    rf"(?<=[{_EMOJI}\ufe0f])\u200d(?=[{_EMOJI}])",
    # The flag of a region, such as Wales.
    r"(?<=\U0001f3f4)[\U000e0061-\U000e007a]{5}\U000e007f",
)
_UNUSUAL = rf"({'|'.join(_HONEST)})|[^ -~]"
_BLANK_LETTERS = "\u034f\u115f\u1160\u3164\uffa0"
"""Unicode counts these as printable, but they show nothing."""


def printable(text: str) -> str:
    """Spell out what can deceive: whatever a terminal obeys, reverses a line or is invisible."""
    if text.isascii() and text.isprintable():
        return text
    return re.sub(_UNUSUAL, _as_shown, text)


def _as_shown(found: re.Match[str]) -> str:
    return found[0] if found[1] or _is_visible(found[0]) else ascii(found[0])[1:-1]


def _is_visible(character: str) -> bool:
    return character.isprintable() and character not in _BLANK_LETTERS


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
    """Write as `\\uXXXX` the unprintable characters that JSON allows. The value stays the same."""
    if encoded.isascii() and b"\x7f" not in encoded:
        return encoded
    return re.sub(r"[^\0-~]", _json_character, encoded.decode()).encode()


def _json_character(found: re.Match[str]) -> str:
    if _is_visible(found[0]):
        return found[0]
    return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
