"""The wall clock, and its steps.

A step is found by comparing the wall clock with the monotonic one, which never steps. Their offset
is stored, so that a step is found even if it came while no daemon ran.
"""

import time
from collections.abc import Callable
from pathlib import Path

from wikibridge.scheduler import ClockReading

LEAST_STEP = 2
"""Seconds. Smaller changes add up until they come to this."""
_LONGEST_READING = 0.5
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Clock:
    def __init__(
        self,
        wall: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._wall, self._monotonic = wall, monotonic
        self.reading = ClockReading(_BOOT_ID.read_text().strip(), wall() - monotonic())

    def resume(self, stored: ClockReading) -> bool:
        """Go on from an earlier daemon's reading. Return False if that is of another boot."""
        if same_boot := stored.boot == self.reading.boot:
            self.reading = stored
        return same_boot

    def unstepped(self) -> float:
        """What the wall clock would say, but for a step that `read` has yet to find."""
        return self._monotonic() + self.reading.offset

    def read(self) -> tuple[float, int]:
        """Return epoch seconds, and by how many the clock has stepped since the last reading."""
        before, wall, after = self._monotonic(), self._wall(), self._monotonic()
        old = self.reading
        step = wall - after - old.offset
        if abs(step) < LEAST_STEP:
            return wall, 0
        if after - before > _LONGEST_READING:
            # The process was held up between the two clocks, which looks like a step.
            return self.read()
        self.reading = ClockReading(old.boot, wall - after, old.stepped + round(step))
        return wall, round(step)
