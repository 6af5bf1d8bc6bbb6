"""A cluster whose commands print what was recorded, but for the one that an input replaces.

An input is a command's name, a newline and its output. The seeds named `base-*` give the others.
"""

from functools import cache

from fuzz import corpus


@cache
def recorded(harness: str) -> dict[bytes, bytes]:
    seeds = (path.read_bytes() for path in sorted(corpus.seeds(harness).glob("base-*")))
    return dict(seed.split(b"\n", 1) for seed in seeds)


def with_input(harness: str, data: bytes) -> dict[bytes, bytes]:
    name, _, output = data.partition(b"\n")
    return recorded(harness) | {name: output}
