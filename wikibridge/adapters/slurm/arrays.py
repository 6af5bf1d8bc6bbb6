"""Slurm lists the waiting tasks of an array as one record; the scheduler needs each."""

import re
from collections.abc import Iterator
from itertools import islice

MOST_TASKS = 1000
"""Waiting tasks shown of one array. The rest come into view as these start."""
MOST_IN_ALL = 50_000
FEWEST_TASKS = 10

_SPAN = re.compile(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?")


def window(arrays: int) -> int:
    """How many tasks to show of each of that many arrays. It changes only in large steps."""
    shown = MOST_TASKS
    while shown > FEWEST_TASKS and shown * arrays > MOST_IN_ALL:
        shown //= 10
    return shown


def first_tasks(text: str, count: int) -> list[int]:
    """The first indices of a list such as `1-99:2,200%4`."""
    return list(islice(_tasks(text.partition("%")[0]), count))


def _tasks(text: str) -> Iterator[int]:
    for span in _SPAN.finditer(text):
        yield from range(int(span[1]), int(span[2] or span[1]) + 1, int(span[3] or 1))
