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


def highest_first(values: Floats) -> Ints:
    """The order of the values, with ties as they stand."""
    if len(values) < _LONG:
        return (-values).argsort(kind="stable")
    # NumPy's other sort is several times quicker, even if the ties must then be put right.
    order = (-values).argsort()
    ranked = values.take(order)
    ranks = np.concatenate(((0,), ranked[1:] != ranked[:-1])).cumsum()
    settled: Ints = np.sort(ranks << 32 | order) & 0xFFFF_FFFF
    return settled
