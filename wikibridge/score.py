"""Swift's site score: trust that grows with success, and a back-off that grows with failure."""

import math
from dataclasses import dataclass

from wikibridge.net.backoff import backoff

FLOOR = -10.0
SUCCESS = 0.2
FAILURE = -0.6
_STEEPNESS = 2 * math.log(100) / math.pi


@dataclass(slots=True)
class Score:
    """The score of a site, a resource manager or a node. Times are in seconds."""

    value: float = 0.0
    delay_base: float = 2.0
    last_used: float = -math.inf

    def add(self, change: float) -> None:
        self.value = max(FLOOR, self.value + change)

    @property
    def weight(self) -> float:
        """Between 0.01 and 100, and 1 for a score of 0."""
        return math.exp(_STEEPNESS * math.atan(0.2 * self.value))

    @property
    def delay(self) -> float:
        """How long to leave it alone after each use."""
        return backoff(1 - self.value, 0.1, base=self.delay_base) if self.value < 0 else 0.0

    @property
    def backoff_until(self) -> float:
        return self.last_used + self.delay
