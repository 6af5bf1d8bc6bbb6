"""Changes that take long in a deep queue, and so are made a few jobs at a time."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeAlias

Work: TypeAlias = Iterator[None]
"""A change that may be paused at each `yield`, about once for each job."""

_JOBS_AT_A_TIME = 250


def complete(work: Work) -> None:
    deque(work, maxlen=0)


class DeferredWork:
    """The state is half changed while any is left, so whoever needs it calls `finish` first."""

    def __init__(self) -> None:
        self._queue: deque[Work] = deque()
        self._under_way = False

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, work: Work) -> None:
        """`work` must not raise, since anyone may be the one to finish it."""
        self._queue.append(work)

    def advance(self) -> None:
        self._under_way = True
        try:
            if len(list(islice(self._queue[0], _JOBS_AT_A_TIME))) < _JOBS_AT_A_TIME:
                self._queue.popleft()
        finally:
            self._under_way = False

    def finish(self) -> None:
        """This does nothing when the work itself calls it."""
        while self._queue and not self._under_way:
            self.advance()
