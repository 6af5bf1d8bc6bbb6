"""Books a job that names no type of a generic resource on types that its nodes really have."""

from typing import TypeAlias

from wikibridge.model.gres import family_of
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.planner.planner import Pieces, Planner
from wikibridge.scheduler.state.nodes import NodeTable

TypedRows: TypeAlias = tuple[tuple[int, tuple[int, ...]], ...]
"""The planner's row for each of some resources, with the rows of its types."""


def typed_rows(families: frozenset[str], table: NodeTable) -> TypedRows:
    """For those of the resources that have types on some node."""
    types: dict[str, list[int]] = {}
    for resource in sorted(table.vocabulary.counted) if families else ():
        kind, _, name = resource.partition(":")
        if kind == "gres" and ":" in name and family_of(name) in families:
            types.setdefault(family_of(name), []).append(table.row(resource))
    return tuple((table.row(f"gres:{family}"), tuple(rows)) for family, rows in types.items())


def add_types(pieces: Pieces, rows: TypedRows, planner: Planner, start: int) -> None:
    """Give a type to whatever the pieces hold without one.

    It takes first what no reserved job needs, and the type of which most is left.
    """
    levels = planner.unreserved(start, FOREVER), planner.unreserved(start, start + 1)
    for node, amounts in pieces.items():
        for family, types in rows:
            untyped = amounts.get(family, 0) - sum(amounts.get(row, 0) for row in types)
            for level in (*levels, planner.free) if untyped > 0 else ():
                left = {row: int(level[row, node]) - amounts.get(row, 0) for row in types}
                for row in sorted(types, key=left.__getitem__, reverse=True):
                    if (taken := min(untyped, left[row])) > 0:
                        amounts[row] = amounts.get(row, 0) + taken
                        untyped -= taken
