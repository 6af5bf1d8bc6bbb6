"""When to poll a manager, and when to leave it alone. Times are on trio's clock."""

import math
from collections.abc import Collection

from wikibridge.net.backoff import backoff
from wikibridge.score import FAILURE, Score

LONGEST_RETRY = 4
"""Retries slow down to one in this many seconds, or to one an interval if that is longer."""
EVENT_GAP = 0.1
ODD_POLL_GAP = 1.0
"""The longest gap after a slow poll that followed a quick one."""
LONGEST_EVENT_GAP = 10.0
FAILED_EVENT_GAP = 0.5
FOLLOW_UP = 1.0
SHORTEST_BACKOFF = 1.0


def retry_delay(failures: int, interval: float) -> float:
    return backoff(failures, 1, max(interval, LONGEST_RETRY))


class Pace:
    """Polls keep a steady beat. News may bring one forward, but a burst of it brings only one."""

    def __init__(self) -> None:
        self.poll_at = -math.inf
        self.news_at = math.inf
        """When to fetch the news that has been announced."""
        self.quiet_until = -math.inf
        """News that needs a poll waits until then."""
        self._failures = 0
        self._last_took = 0.0
        self._follow_ups = 0
        self._follow_up_at = -math.inf

    def poll_by(self, moment: float) -> None:
        self.poll_at = min(self.poll_at, moment)

    def hold_off(self, until: float) -> None:
        """Poll then, and not before, whatever the news."""
        self.poll_at = self.quiet_until = until

    def follow_up(self, now: float, *, again: bool = False) -> None:
        """Poll soon, to see a job stop. Each time `again`, wait twice as long."""
        self._follow_ups = self._follow_ups + 1 if again else 1
        self._follow_up_at = now + backoff(self._follow_ups, FOLLOW_UP, 3600)
        self.poll_by(self._follow_up_at)

    def polled(self, began: float, ended: float, interval: float, *, answered: bool) -> None:
        early = began < self.poll_at
        self.news_at = math.inf
        self._failures = 0 if answered else self._failures + 1
        if not answered:
            self.poll_at = ended + retry_delay(self._failures, interval)
        elif early or began - self.poll_at > interval / 2:
            self.poll_at = began + interval
        else:
            self.poll_at += interval
        if answered and began + EVENT_GAP < self._follow_up_at:
            self.poll_by(self._follow_up_at)
        if early:
            # A stream of events leaves the manager half of its time, but news never waits long.
            gap = min(ended - began, max(self._last_took, ODD_POLL_GAP), LONGEST_EVENT_GAP)
            self.quiet_until = ended + (max(gap, EVENT_GAP) if answered else FAILED_EVENT_GAP)
        self._last_took = ended - began


class StartBackoff:
    """Leaves a manager alone for longer after each cycle in which every start failed.

    A job that is refused again and again counts once: that says more of the job.
    """

    def __init__(self) -> None:
        self.score = Score()
        self.cause = ""
        self._refused: set[str] = set()

    @property
    def until(self) -> float:
        return self.score.backoff_until if self.score.delay >= SHORTEST_BACKOFF else -math.inf

    def succeeded(self) -> None:
        self.score.value = 0.0
        self._refused.clear()

    def failed(self, now: float, cause: str, refused: Collection[str]) -> None:
        """`refused` is empty if the manager did not answer for some job."""
        if refused and self._refused.issuperset(refused):
            return
        self._refused.update(refused)
        self.cause = cause
        self.score.add(FAILURE)
        self.score.last_used = now
