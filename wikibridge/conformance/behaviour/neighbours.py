"""Guesses the ids that a full listing may have left out."""

import re
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest

MOST = 60
_COUNTER = re.compile(r"(?<![0-9])[0-9]{1,18}(?![0-9])|[a-yA-Y]\Z")


def neighbours(ids: Collection[str]) -> tuple[str, ...]:
    """Those in the gaps of a series, and beyond its ends. The nearest come first."""
    ranks = zip_longest(*map(_near, reversed([*ids])))
    unlisted = (name for rank in ranks for name in rank if name and name not in ids)
    return tuple(islice(dict.fromkeys(unlisted), MOST))


def _near(name: str) -> Iterator[str]:
    for step in (1, -1, 2, 3):
        for found in _COUNTER.finditer(name):
            old = found[0]
            if not old.isdigit():
                new = chr(ord(old) + 1)
            elif int(old) + step >= 0:
                new = str(int(old) + step).zfill(len(old) if old[0] == "0" else 0)
            else:
                continue
            yield name[: found.start()] + new + name[found.end() :]
