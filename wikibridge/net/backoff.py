"""How long to leave something alone after it has failed."""

import math


def backoff(failures: float, first: float, longest: float = math.inf, base: float = 2) -> float:
    """Return `first` after one failure and `base` times more after each further one."""
    return min(first * math.pow(base, min(failures - 1, 64)), longest)
