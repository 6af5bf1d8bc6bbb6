"""One page of a long table, after a search."""

from collections.abc import Callable, Sequence
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Struct

from wikibridge.daemon.status.pacing import Steps

Row = TypeVar("Row")
_SEARCHED_AT_ONCE = 1000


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
    """The rows in each group, before the search."""
    total: int
    offset: int
    rows: list[Row]


class Table(Generic[Row]):
    """Rows in order, each in some named groups."""

    def __init__(self, time: int, text_of: Callable[[Row], str]) -> None:
        self.time, self._text_of = time, text_of
        self.rows: list[Row] = []
        self.groups: dict[str, list[Row]] = {}

    def add(self, row: Row, *groups: str) -> None:
        self.rows.append(row)
        for group in groups:
            self.groups.setdefault(group, []).append(row)

    def page(self, selection: Selection) -> Steps[Page[Row]]:
        rows = self.groups.get(selection.only, []) if selection.only else self.rows
        if selection.search:
            rows = yield from matching(selection.search, rows, self._text_of)
        offset = last_page_at_most(selection.offset, len(rows), selection.limit)
        sizes = {name: len(group) for name, group in self.groups.items()}
        return Page(self.time, sizes, len(rows), offset, rows[offset : offset + selection.limit])


def matching(search: str, rows: Sequence[Row], text_of: Callable[[Row], str]) -> Steps[list[Row]]:
    """The rows whose text has every word of the search, in any case."""
    words = set(search.casefold().split())
    found: list[Row] = []
    for start in range(0, len(rows), _SEARCHED_AT_ONCE):
        some = rows[start : start + _SEARCHED_AT_ONCE]
        for word in words:
            some = [row for row in some if word in text_of(row).casefold()]
            yield
        found += some
    return found


def last_page_at_most(offset: int, total: int, limit: int) -> int:
    """A table may have shrunk since its reader turned to a page."""
    return offset if offset < total else max(total - 1, 0) // limit * limit
