"""How a field of the settings says which parameter sets it.

A field written as `Annotated[type, Param(names, doc)] = default` is one row of the table that
drives the parser, `showconfig`, `changeparam` and the reference page. Its type says how its value
is read: see `kinds`.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple, TypeAlias


class Param(NamedTuple):
    names: str
    """The name, then any older spellings, separated by spaces."""
    doc: str
    low: float | None = None
    high: float | None = None
    synonyms: Mapping[str, str] | None = None
    """Other words for the values of an enumeration."""
    refused: Mapping[str, str] | None = None
    """Values that Maui knows and wikibridge lacks, each with what to do instead."""
    restart: bool = False
    """A running daemon cannot change it."""
    adds: bool = False
    """A second line adds to the first instead of replacing it."""
    only: str = ""
    """The kinds of credential, or types of manager, that have this attribute."""


class Format(NamedTuple):
    """Names the entry of `kinds` that reads a field, where its type does not tell."""

    name: str


Seconds: TypeAlias = Annotated[int, Format("duration")]
Count: TypeAlias = Annotated[int, Format("count")]
Port: TypeAlias = Annotated[int, Format("port")]
Names: TypeAlias = tuple[str, ...]
Hosts: TypeAlias = Annotated[Names, Format("hosts")]
Text: TypeAlias = Annotated[str, Format("text")]
Words: TypeAlias = Annotated[Names, Format("words")]
File: TypeAlias = Annotated[str, Format("file")]
"""An absolute path once loaded: the config's folder is the base of a relative one."""
MaxCount: TypeAlias = Annotated[int, Format("max count")]
"""This and the next are 0 for no limit."""
MaxSeconds: TypeAlias = Annotated[int, Format("max duration")]

FOREVER = 10**10
"""What INFINITY means as a duration."""
