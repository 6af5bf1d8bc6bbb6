"""One page of a long table, after a search."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Generic, NamedTuple, TypeVar

from msgspec import Meta, Struct

from wikibridge.scheduler import Steps

Row = TypeVar("Row")
_AT_ONCE = 1000


class Selection(Struct, frozen=True):
    """The query string of a table."""

    only: Annotated[str, Meta(max_length=200)] = ""
    """One of the table's groups."""
    search: Annotated[str, Meta(max_length=200)] = ""
    offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 15


class Page(Struct, Generic[Row]):
    time: int
    groups: dict[str, int]
    """The rows in each group that the search found. The group with no name has them all."""
    total: int
    offset: int
    rows: list[Row]


class Wording(NamedTuple, Generic[Row]):
    """What a search looks at."""

    names: Callable[[Row], str]
    """Those that must be typed in full, with blanks between them."""
    text: Callable[[Row], str]
    """Of this, any part will do."""


class Table(Generic[Row]):
    """Rows in order, each in some named groups."""

    def __init__(self, time: int, wording: Wording[Row]) -> None:
        self.time, self._wording = time, wording
        self.rows: list[Row] = []
        self.groups: dict[str, list[Row]] = {}
        self._groups_of: list[tuple[str, ...]] = []

    def add(self, row: Row, *groups: str) -> None:
        self.rows.append(row)
        self._groups_of.append(groups)
        for group in groups:
            self.groups.setdefault(group, []).append(row)

    def page(self, selection: Selection) -> Steps[Page[Row]]:
        found = (yield from self._search(selection.search)) if selection.search else self
        rows = found.groups.get(selection.only, []) if selection.only else found.rows
        offset = last_page_at_most(selection.offset, len(rows), selection.limit)
        sizes = {"": len(found.rows)} | {name: len(group) for name, group in found.groups.items()}
        return Page(self.time, sizes, len(rows), offset, rows[offset : offset + selection.limit])

    def _search(self, search: str) -> Steps["Table[Row]"]:
        found = Table(self.time, self._wording)
        for places in in_lots((yield from matching(search, self.rows, self._wording))):
            for place in places:
                found.add(self.rows[place], *self._groups_of[place])
            yield
        return found


def both_ids(full: str) -> str:
    """As the commands do, a search takes `12` for `12.server`."""
    return f"{full} {full.partition('.')[0]}"


def in_lots(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """As many at a time as make one step."""
    return (rows[start : start + _AT_ONCE] for start in range(0, len(rows), _AT_ONCE))


def matching(search: str, rows: Sequence[Row], wording: Wording[Row]) -> Steps[Sequence[int]]:
    """The places of the rows that have every word of the search, in any case.

    A word that is some row's name means just that, so that `u1` does not find `u11`.
    """

    def having(part: str, read: Callable[[Row], str], among: Sequence[int]) -> Steps[list[int]]:
        found: list[int] = []
        for some in in_lots(among):
            found += [place for place in some if part in f" {read(rows[place])} ".casefold()]
            yield
        return found

    every = range(len(rows))
    places: Sequence[int] = every
    for word in dict.fromkeys(search.casefold().split()):
        named = yield from having(f" {word} ", wording.names, places)
        if not named and places is not every:
            if not places or (yield from having(f" {word} ", wording.names, every)):
                return []
        places = named or (yield from having(word, wording.text, places))
    return places


def last_page_at_most(offset: int, total: int, limit: int) -> int:
    """A table may have shrunk since its reader turned to a page."""
    return offset if offset < total else max(total - 1, 0) // limit * limit
