"""A job's --constraint, as the sets of features that would each satisfy it."""

import re
from collections.abc import Iterator
from itertools import product

MOST_ALTERNATIVES = 256

_TOKEN = re.compile(r"[&|,()]|[^&|,()\s]+")
_SAME_ON_ALL = re.compile(r"\[([^\[\]&,()*]+)\]")


class UnsupportedError(Exception):
    """The constraint has no such sets, or too many."""


def read_features(text: str) -> list[tuple[frozenset[str], ...]]:
    """Return the sets for each way to meet it. Raises UnsupportedError.

    `[a|b]` gives two ways, since it means that all the nodes have the same one.
    """
    if not text:
        return [()]
    groups = _SAME_ON_ALL.findall(text)
    plain = _SAME_ON_ALL.sub("", text)
    if len(groups) > 1 or any(mark in plain for mark in "*[]"):
        raise UnsupportedError("constraints with counts or with several bracketed lists")
    if plain.count("(") > MOST_ALTERNATIVES:
        raise UnsupportedError(f"constraints with over {MOST_ALTERNATIVES} parentheses")
    ways = (
        [text.replace(f"[{groups[0]}]", one) for one in groups[0].split("|")] if groups else [text]
    )
    return [tuple(_alternatives(iter(_TOKEN.findall(way)))) for way in ways[:MOST_ALTERNATIVES]]


def _alternatives(tokens: Iterator[str]) -> list[frozenset[str]]:
    """Slurm reads from left to right: AND binds no tighter than OR."""
    result: list[frozenset[str]] = [frozenset()]
    either = False
    for token in tokens:
        if token == ")":
            break
        if token in "&|,":
            either = token == "|"
            continue
        term = _alternatives(tokens) if token == "(" else [frozenset([token])]
        joined = result + term if either else [a | b for a, b in product(result, term)]
        result = list(dict.fromkeys(joined))
        if len(result) > MOST_ALTERNATIVES:
            raise UnsupportedError(f"constraints with over {MOST_ALTERNATIVES} alternatives")
    return result
