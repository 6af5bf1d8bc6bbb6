"""The array types of the core, and the two numbers that stand for "no bound"."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

FOREVER = 1 << 38
"""Later than any real time, yet small enough to share an integer with a node's index."""
PLENTY = 1 << 40
"""More than any node has of anything."""
ZERO: Ints = np.array(0)
"""NumPy takes longer to convert a plain number than to go through a short array."""
_LONG = 2000


def grown(matrix: Ints, rows: int, columns: int) -> Ints:
    """Return a copy with that many more rows and columns of zeros."""
    return np.pad(matrix, ((0, rows), (0, columns))) if rows or columns else matrix.copy()


def row_views(matrix: Ints) -> list[memoryview]:
    """One view for each row: reading or writing a single cell is much quicker through these."""
    return [row.data for row in matrix]


def least(values: Ints) -> int:
    """FOREVER if there are none. On a short array `min` takes several times as long."""
    return values.item(values.argmin()) if len(values) else FOREVER


def stable_order(numbers: Ints, most: int) -> Ints:
    """For numbers from 0 to `most`. NumPy sorts short integers in linear time."""
    return numbers.astype(np.min_scalar_type(most)).argsort(kind="stable")


def is_falling(values: Floats) -> bool:
    """Whether none is above the one before, as where jobs only have their waits to go by."""
    return not np.count_nonzero(values[1:] > values[:-1])


def highest_first(values: Floats) -> Ints:
    """The order of the values, with ties as they stand."""
    if len(values) < _LONG:
        return (-values).argsort(kind="stable")
    # To sort integers is several times quicker, so each value's last bits give way to its place.
    places = (1 << len(values).bit_length()) - 1
    order: Ints = (0.0 - values).view(np.int64)
    order ^= (order >> 63) & ~(-1 << 63)
    order &= ~places
    order |= np.arange(len(values))
    order.sort()
    order &= places
    ranked = values.take(order)
    if not is_falling(ranked):
        # Some differed only in those bits. What is nearly in order is quickly sorted.
        return order.take((-ranked).argsort(kind="stable"))
    return order
