"""What kind of thing each PBS resource is, and how its amounts are counted."""

import math
from decimal import Decimal, InvalidOperation
from typing import Literal

from msgspec import Struct

from wikibridge.adapters.pbs.values import size
from wikibridge.protocol.limits import MAX_SIZE
from wikibridge.text import parse_duration

_MILLIONTHS = 10**6


class Unit(Struct, frozen=True):
    """The step in which the scheduler counts a resource."""

    suffix: str
    step: int

    def needed(self, amount: int) -> int:
        """Round up. What is too much to count stays too much to fit."""
        return min(-(-amount // self.step), MAX_SIZE)

    def offered(self, amount: int) -> int:
        return min(max(amount, 0) // self.step, MAX_SIZE - 1)


MEGABYTES = Unit(".mb", 1 << 10)
_UNITS = {
    "long": (Unit("", 1), Unit(".thousands", 10**3), Unit(".billions", 10**9)),
    "size": (Unit(".kb", 1), MEGABYTES, Unit(".gb", 1 << 20)),
    "float": (Unit(".millionths", 1), Unit(".thousandths", 10**3), Unit("", _MILLIONTHS)),
}


class Resource(Struct, frozen=True):
    """An amount is a whole number: kb for a size, and millionths for a float."""

    type: Literal["long", "size", "float", "boolean", "string", "string_array"]
    flags: str = ""
    """OpenPBS's: h for a host's; n, f or q if consumed on each vnode, the first, or a queue."""

    @property
    def numeric(self) -> bool:
        return self.type in _UNITS

    @property
    def consumed_on_vnodes(self) -> bool:
        return self.numeric and ("n" in self.flags or "f" in self.flags)

    @property
    def consumed(self) -> bool:
        return self.consumed_on_vnodes or (self.numeric and "q" in self.flags)

    def amount(self, text: str) -> int:
        """Raises ValueError."""
        if self.type == "size":
            return -(-size(text) // 1024)
        if self.type == "long":
            return parse_duration(text) if ":" in text else int(text)
        if self.type != "float":
            raise ValueError(f"a {self.type} is not an amount")
        try:
            number = float(Decimal(text) * _MILLIONTHS)
        except (InvalidOperation, ArithmeticError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"{text!r} is not a number")
        return round(number)

    def text(self, amount: int) -> str:
        """Write an amount as PBS reads it."""
        if self.type == "float":
            return f"{(Decimal(amount) / _MILLIONTHS).normalize():f}"
        return f"{amount}kb" if self.type == "size" else str(amount)

    def unit(self, largest: int) -> Unit:
        """Choose the finest unit in which the scheduler can count this much."""
        units = _UNITS[self.type]
        return next((unit for unit in units if largest // unit.step < MAX_SIZE), units[-1])
