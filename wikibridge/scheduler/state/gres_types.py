"""Books a job that names no type of a generic resource on types that its nodes really have."""

from typing import TypeAlias

from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.planner.planner import Pieces, Planner
from wikibridge.scheduler.state.nodes import NodeTable

TypedRows: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]
"""The planner's row for each of some resources, with the rows of its types."""


def _types(family: str, table: NodeTable) -> list[str]:
    names = (name for name in table.vocabulary.counted if name.startswith(f"gres:{family}:"))
    return sorted(name.removeprefix("gres:") for name in names)


def typed_rows(families: frozenset[str], table: NodeTable) -> TypedRows:
    """For those of the resources that have types on some node."""
    return tuple(
        (table.row(f"gres:{family}"), tuple(table.row(f"gres:{name}") for name in types))
        for family in sorted(families)
        if (types := _types(family, table))
    )


def with_sole_types(counts: dict[str, int], table: NodeTable) -> dict[str, int]:
    """Where all of a resource is of one type, a job is sure to get that, and limits can know it."""
    for family in counts.keys() - table.vocabulary.untyped:
        if len(types := _types(family, table)) == 1:
            counts = counts | {types[0]: counts[family]}
    return counts


def keep_types(pieces: Pieces, rows: TypedRows, earlier: Pieces, free: Ints) -> None:
    """Give what has no type the types that it had before, as far as they are still free."""
    for node in earlier.keys() & pieces.keys():
        amounts = pieces[node]
        for family, types in rows:
            for row in types:
                untyped = amounts.get(family, 0) - sum(amounts.get(each, 0) for each in types)
                left = min(earlier[node].get(row, 0), int(free[row, node])) - amounts.get(row, 0)
                if (taken := min(untyped, left)) > 0:
                    amounts[row] = amounts.get(row, 0) + taken


def add_types(pieces: Pieces, rows: TypedRows, planner: Planner, start: int, free: Ints) -> None:
    """Give a type to whatever the pieces hold without one.

    It takes first what no reserved job needs, and the type of which most is left.
    """
    levels = planner.unreserved(start, FOREVER), planner.unreserved(start, start + 1)
    for node, amounts in pieces.items():
        for family, types in rows:
            untyped = amounts.get(family, 0) - sum(amounts.get(row, 0) for row in types)
            for level in (*levels, free) if untyped > 0 else ():
                left = {row: int(level[row, node]) - amounts.get(row, 0) for row in types}
                for row in sorted(types, key=left.__getitem__, reverse=True):
                    if (taken := min(untyped, left[row])) > 0:
                        amounts[row] = amounts.get(row, 0) + taken
                        untyped -= taken
