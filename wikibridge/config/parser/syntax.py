"""Splits the text of a maui.cfg into statements. It knows no parameter."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wikibridge.config.errors import Problems

MAX_SIZE = 16 << 20
INCLUDE = "#INCLUDE"

_QUOTED = r"""(?<=[=\s])(?:'[^']*'|"[^"]*")"""
_STATEMENT = re.compile(r"([^\s\[\]=]+)(?:\s*+\[(?!(?:ALL|NONE)\]$)([^\[\]]*)\])?\s*=?\s*(.*)")
_ATTRIBUTE = re.compile(rf"{_QUOTED}|(?<!\S)([A-Za-z][\w.-]*+(?:\[[^\[\]]*+\])?)\s*+=(?!=)")
_COMMENT = re.compile(rf"{_QUOTED}|(#)")
_SPACED_COMMENT = re.compile(rf"{_QUOTED}|(?<!\S)(#)")


class Statement(NamedTuple):
    """`NAME[index] value`, where the value may be a list of `ATTRIBUTE=value`."""

    where: str
    name: str
    """In upper case."""
    subject: str
    """What stands in the brackets."""
    value: str
    replaces: bool = False
    """It comes from `changeparam`, so it is meant to replace what the file says."""
    spelling: str = ""
    """The name as it was typed, after a space if the line is indented."""


class Source:
    """What settings were made from, so that one of them can be changed and the rest made again.

    Two files that differ only in form give equal settings, so all sources are equal.
    """

    def __init__(
        self, statements: Sequence[Statement] = (), private: Sequence[Statement] = ()
    ) -> None:
        self.statements = statements
        self.private = private

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "..."


def split_statements(
    text: str, path: str, problems: Problems, private: bool = False
) -> Iterator[Statement]:
    """In a private file, a `#` inside a word belongs to it: keys are often generated."""
    if len(text) > MAX_SIZE:
        problems.error(path, f"is larger than {MAX_SIZE >> 20} MiB")
    elif "\0" in text:
        problems.error(path, "holds NUL bytes, as UTF-16 does: save it as UTF-8")
    else:
        for number, line in _logical_lines(text, _SPACED_COMMENT if private else _COMMENT):
            where = f"{path}:{number}"
            if "\ufffd" in line:
                problems.error(where, "has bytes that are not UTF-8 outside a comment")
            elif match := _STATEMENT.fullmatch(line.lstrip()):
                index = unquote((match[2] or "").strip())
                spelling = " " * line.startswith(" ") + match[1]
                yield Statement(where, match[1].upper(), index, match[3], spelling=spelling)
            else:
                problems.error(where, "does not begin with the name of a parameter")


def _logical_lines(text: str, comment: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Drop comments, and join a line that ends in a backslash to the next. Keep an indent."""
    parts: list[str] = []
    first, indent = 0, ""
    for number, raw in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = raw.lstrip("\ufeff").strip()
        if line.startswith((f"{INCLUDE} ", f"{INCLUDE}\t")):
            yield number, line
            continue
        if "#" in line:
            end = next((found.start() for found in comment.finditer(line) if found[1]), None)
            line = line[:end].rstrip()
            if not line:
                continue
        if not parts:
            first, indent = number, " " * raw[:1].isspace()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := " ".join(parts).strip():
                yield first, indent + joined
            parts.clear()


def leading_words(text: str) -> str:
    """What stands before the first `NAME=`."""
    return text[: next((found.start() for found in _ATTRIBUTE.finditer(text) if found[1]), None)]


def split_attributes(text: str) -> list[tuple[str, str]]:
    """Read `A=1 B='x y' C=p q`: a value runs up to the next name. Raises ValueError."""
    names = [found for found in _ATTRIBUTE.finditer(text) if found[1]]
    if text and (not names or names[0].start()):
        raise ValueError("write each attribute as NAME=VALUE")
    ends = [found.start() for found in names[1:]] + [len(text)]
    return [
        (found[1], text[found.end() : end].strip()) for found, end in zip(names, ends, strict=False)
    ]


def unquote(text: str) -> str:
    if len(text) > 1 and text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1:
        return text[1:-1]
    return text


def read_value(text: str) -> str:
    """Raises ValueError for one that no quotes could hold, since its end is then a guess."""
    value = unquote(text)
    if "'" in value and '"' in value:
        raise ValueError("a value may hold ' or \", but not both: is a quote left open?")
    return value


def quote(text: str) -> str:
    """Write a value so that it is read back whole."""
    if not re.search(r"""[\s#'"]|^=|\\$""", text):
        return text
    return f'"{text}"' if "'" in text else f"'{text}'"
