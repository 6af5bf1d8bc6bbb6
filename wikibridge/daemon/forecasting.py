"""How forecasts share the daemon's one thread with scheduling."""

import time
from typing import TypeVar

import trio

from wikibridge.scheduler import Effort, Steps

T = TypeVar("T")

THOROUGH_SECONDS = 0.5
"""Of processor time, for a question that is only about a start."""
BRIEF_SECONDS = 0.1
"""For one that gives starts beside other things."""
BRIEF_COUNT = 0.02
"""Its rough count gets less, since to count further improves that little."""
_SECONDS_PER_JOB = 1e-5
_SLICE, _REST = 0.003, 0.001

_turn = trio.lowlevel.RunVar[trio.Lock]("turn to forecast")


def thorough(thrifty: bool = False) -> Effort:
    return Effort(THOROUGH_SECONDS, THOROUGH_SECONDS, time.thread_time, thrifty)


def brief(jobs: int = 1) -> Effort:
    """To give this many jobs their starts."""
    more = jobs * _SECONDS_PER_JOB
    return Effort(BRIEF_SECONDS + more, BRIEF_COUNT + more, time.thread_time, thrifty=True)


async def in_slices(steps: Steps[T]) -> T:
    """A start passes many checkpoints, so all who ask share one slice and then rest."""
    _turn.set(turn := _turn.get(trio.Lock()))
    while True:
        async with turn:
            deadline = time.perf_counter() + _SLICE
            try:
                while time.perf_counter() < deadline:
                    next(steps)
            except StopIteration as done:
                result: T = done.value
                return result
            await trio.sleep(_REST)
