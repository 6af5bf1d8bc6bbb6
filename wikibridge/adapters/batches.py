"""How many commands to give an adapter at a time."""

import sys

BATCH_SECONDS = 0.5
"""Batches are sized to take about this long, so that other work gets its turn between them."""


class BatchSize:
    def __init__(self, first: int, least: int = 1, most: int = sys.maxsize) -> None:
        self.size = first
        self._least, self._most = least, most

    def learn(self, commands: int, seconds: float) -> None:
        """Halve after a slow batch, and double after a quick one that was full."""
        if seconds > 2 * BATCH_SECONDS:
            self.size = max(self.size // 2, self._least)
        elif seconds < BATCH_SECONDS / 2 and commands == self.size:
            self.size = min(self.size * 2, self._most)
