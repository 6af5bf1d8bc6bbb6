"""Chooses the time in each query: 0 for everything, or just before the last poll."""

import math
import time
from collections.abc import Sequence

import trio

from wikibridge.protocol.records import update_time

MARGIN = 2
"""Seconds asked for twice: times are whole seconds, and managers compare with > or >=."""
FULL_POLLS = 10
RECORDS_PER_EXTRA_POLL = 5000
FULL_SECONDS = 60
CLOCK_STEP = 2
_SAMPLES = 32


class Cursor:
    """The time is on the manager's clock, of which we keep estimates that err on the early side.

    Each estimate is that clock less ours: one from the time of its replies, one from its records.
    Only a full listing shows what has vanished, so anything amiss makes the next one full.
    """

    def __init__(self) -> None:
        self._reply_offset = self._record_offset = math.inf
        self._began = self._full_by = -math.inf
        self._polls_left = 0

    def since(self, *, full: bool) -> int:
        if full or self._polls_left <= 0 or trio.current_time() >= self._full_by:
            return 0
        offset = min(self._reply_offset, self._record_offset)
        return max(0, math.floor(self._began + offset) - MARGIN)

    def invalidate(self) -> None:
        """Make the next query a full one."""
        self._polls_left = 0

    def saw(self, changed: Sequence[bytes]) -> None:
        """Learn from records that have just arrived: the manager's clock is past their times."""
        sample = changed[:: -(len(changed) // _SAMPLES + 1)]
        if latest := max(map(update_time, sample), default=0):
            self._record_offset = latest - trio.current_time()

    def answered(self, since: int, began: float, stamp: int | None, size: int, known: int) -> bool:
        """Note a listing of `size` records. `stamp` is the time on its envelope.

        Return False if it may lack changes, because the clock has stepped since the last one.
        """
        now = trio.current_time()
        offset = (time.time() if stamp is None else stamp) - now
        stepped = abs(offset - self._reply_offset) > CLOCK_STEP + now - began
        self._reply_offset, self._began = offset, began
        if not since:
            self._polls_left = FULL_POLLS - 1 + size // RECORDS_PER_EXTRA_POLL
            self._full_by = began + FULL_SECONDS
        elif stepped or size > known / 2:
            # A manager that sends most records anyway may be ignoring the time.
            self.invalidate()
        else:
            self._polls_left -= 1
        return not (since and stepped)
