"""Cuts a sequence of inputs down to the least that still does the same harm."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from wikibridge.conformance.fuzzing.inputs import Input

T = TypeVar("T")
Test = Callable[[list[Input]], Awaitable[bool]]


async def shrink(inputs: list[Input], harms: Test) -> None:
    """Try ever smaller sequences. `harms` keeps the best, so this may be cancelled at any time."""
    inputs = await _drop_runs(inputs, harms)
    for at, given in enumerate(inputs):

        async def with_data(data: list[int], at: int = at, given: Input = given) -> bool:
            return await harms([*inputs[:at], given._replace(data=bytes(data)), *inputs[at + 1 :]])

        inputs[at] = given._replace(data=bytes(await _drop_runs(given.data, with_data)))


async def _drop_runs(items: Sequence[T], harms: Callable[[list[T]], Awaitable[bool]]) -> list[T]:
    """Drop halves, then quarters and so on, from the end, while what is left still harms."""
    kept, size = list(items), len(items)
    while size > 1:
        size = -(-size // 2)
        for end in range(len(kept), 0, -size):
            fewer = kept[: max(0, end - size)] + kept[end:]
            if fewer and await harms(fewer):
                kept = fewer
    return kept
