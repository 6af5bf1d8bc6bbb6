"""Bounds the work that one question may put into a forecast."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""Work that pauses often, so that it holds up nothing else, and then returns a T."""

CYCLES = 4000
"""What a budget holds. Each step yields its cost, as the number of cycles that take as long."""
CYCLES_PER_SECOND = 4000
"""A slow step is reported as at least so dear."""


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self._cycles, self._seconds, self._clock = CYCLES, seconds, clock

    def take(self, steps: Iterator[int], overdraw: bool = False) -> int:
        """Take a step and return its cost: 0 if there is none, or nothing is left to pay for it."""
        if (self._cycles <= 0 or self._seconds <= 0) and not overdraw:
            return 0
        began, cost = self._clock(), next(steps, 0)
        taken = self._clock() - began
        self._cycles -= cost
        self._seconds -= taken
        return cost and max(cost, int(taken * CYCLES_PER_SECOND))


class Effort:
    """One budget to play the queue forward, and one to count turns for what that leaves over.

    A cycle may be dear, so the daemon also allows each only some seconds of its `clock`.
    One who is `thrifty` makes do with an older forecast.
    """

    def __init__(
        self,
        playing: float = math.inf,
        counting: float = math.inf,
        clock: Callable[[], float] = float,
        thrifty: bool = False,
    ) -> None:
        self.playing, self.counting = Budget(playing, clock), Budget(counting, clock)
        self.thrifty = thrifty
