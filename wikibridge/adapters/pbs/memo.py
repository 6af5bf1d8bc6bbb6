"""Spares a poll from parsing the records that it has met before."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import trio

T = TypeVar("T")

_RECORDS_BETWEEN_YIELDS = 200


class Memo(Generic[T]):
    """Remembers what each record meant by its hash: jobs' environments make records large."""

    def __init__(self) -> None:
        self._meanings: dict[int, T] = {}
        self._context: object = None

    async def read(
        self, records: Iterable[bytes], parse: Callable[[bytes], T], context: object = None
    ) -> Iterable[T]:
        """`context` is all else that the meanings depend on. A new one starts afresh."""
        known, meanings = self._meanings if context == self._context else {}, {}
        for number, record in enumerate(records, 1):
            key = hash(record)
            meanings[key] = known[key] if key in known else parse(record)
            if number % _RECORDS_BETWEEN_YIELDS == 0:
                await trio.lowlevel.checkpoint()
        self._meanings, self._context = meanings, context
        return meanings.values()
