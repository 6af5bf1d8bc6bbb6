"""Notices that something happened in Slurm, which has no way to tell us.

sdiag's counters cost slurmctld the same however long the queue is, and take no lock on it. They
also say what kind of thing happened, and so how much must be read again.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Callable
from enum import IntEnum

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client

EAGER = 0.2
"""Seconds between looks just after news, when more is likely. They then grow longer."""
CALM = 1.3
"""This leaves room for the periodic polls within one call a second."""
PROLOG_TAKES = 5
"""Seconds after a start within which the prolog's update is expected."""
SHARE = 1 / 3
"""The share of the time that the polls which news causes may take, in the long run."""
CREDIT = 10
"""Seconds of calm that can be saved up, so that a burst of quick polls is not held back."""


class News(IntEnum):
    """Each kind calls for more reading than the one before."""

    NONE = 0
    PASS = 1
    """Slurm's scheduler has run, which may clear a dependency or change a reason."""
    STATES = 2
    """Jobs have come, gone or changed their state, or the nodes or the site have changed."""
    EDITS = 3
    """Somebody has changed a job or the limits, or there is no telling what has changed."""


_COUNTER = re.compile(
    r"^\s*(Jobs \w+|Total cycles|\w+)(?::| +\( *\d+\) count:) *(\d+)", re.MULTILINE
)
_CLOCK = re.compile(r"^sdiag output at .*\((\d+)\)$", re.MULTILINE)
_UPDATES = "REQUEST_UPDATE_JOB"
_KINDS = (
    (News.EDITS, re.compile(r"UPDATE_JOB|TOP_JOB|REQUEUE|CRONTAB|RECONFIGURE|ACCOUNTING_UPDATE")),
    (News.STATES, re.compile(r"Jobs (submitted|started|completed|canceled|failed)")),
    (News.STATES, re.compile(r"UPDATE|CREATE|DELETE|SUSPEND|KILL_JOB|COMPLETE|REBOOT|NODE_REG")),
    (News.PASS, re.compile("Total cycles")),
)


class Watch:
    """`lock` keeps a look from falling amid our own updates, which it must tell from others'."""

    def __init__(
        self,
        client: Client,
        lock: trio.Lock,
        least: Callable[[], News],
        due: Callable[[], float],
    ) -> None:
        """`least` gives the least news worth a poll, and `due` when one is needed without any."""
        self._client, self._lock, self._least, self._due = client, lock, least, due
        self.news = News.EDITS
        """The most that has happened since its reader last reset it."""
        self._announced = trio.Event()
        self._counters: Counter[str] = Counter()
        self._updates_sent = 0
        self._looked = self._stirred = self._quiet_until = -math.inf
        self._nap = trio.CancelScope()
        self.has_prolog = False
        self._prologs_owed, self._prologs_by = 0, -math.inf
        self._clock_offset: float | None = None

    def now(self) -> float:
        """The time on slurmctld's clock, which a step of this machine's does not move."""
        offset = self._clock_offset
        return time.time() if offset is None else offset + trio.current_time()

    def stir(self) -> None:
        """Look eagerly for a while."""
        self._stirred = trio.current_time()
        self._nap.cancel()

    async def run(self) -> None:
        self._looked = max(self._looked, trio.current_time())
        while True:
            pause = min(max((self._looked - self._stirred) / 2, EAGER), CALM)
            looked = self._looked
            with trio.CancelScope() as self._nap:
                await trio.sleep_until(looked + pause)
            if self._nap.cancelled_caught or looked != self._looked:
                continue
            if self._announced.is_set():
                self._looked = trio.current_time()
                continue
            could_see = bool(self._counters)
            async with self._lock:
                if looked == self._looked:
                    await self._look()
            # While sdiag keeps failing, only the periodic polls go on.
            news = self.news if could_see or self._counters else News.NONE
            if news >= self._least() or trio.current_time() >= self._due():
                self._announced.set()

    async def changed(self) -> None:
        await self._announced.wait()
        await trio.sleep_until(self._quiet_until)

    async def before_poll(self) -> None:
        """Bring `news` up to date. The caller holds the lock."""
        if self._announced.is_set():
            self._announced = trio.Event()
            if self.news >= News.STATES and trio.current_time() - self._looked < EAGER / 10:
                return
        await self._look()

    def after_poll(self, took: float) -> None:
        began = trio.current_time() - took
        self._quiet_until = min(max(self._quiet_until, began - CREDIT), began) + took / SHARE

    async def _look(self) -> None:
        sent, self._updates_sent = self._updates_sent, self._client.updates_sent
        expected, self._counters = self._counters, Counter()
        expected[_UPDATES] += self._updates_sent - sent
        try:
            text = await self._client.read("sdiag")
        except ManagerError:
            text = ""  # The poll says what is wrong.
        self._looked = trio.current_time()
        for name, count in _COUNTER.findall(text):
            # The second "Total cycles" is backfill's, whose starts are counted with the rest.
            self._counters.setdefault(name, int(count))
        if clock := _CLOCK.search(text):
            self._clock_offset = int(clock[1]) + 0.5 - self._looked
        if self.has_prolog:
            self._excuse_prologs(expected)
        news = _compare(expected, self._counters)
        self.news = max(self.news, news)
        if news >= News.STATES and text:
            self._stirred = self._looked

    def _excuse_prologs(self, expected: Counter[str]) -> None:
        """Our prolog updates each job just after it starts, which is no edit by a person."""
        now, seen = trio.current_time(), self._counters
        if (started := seen["Jobs started"] - expected["Jobs started"]) > 0:
            owed = self._prologs_owed if now < self._prologs_by else 0
            self._prologs_owed, self._prologs_by = owed + started, now + PROLOG_TAKES
        if now < self._prologs_by:
            excused = min(max(seen[_UPDATES] - expected[_UPDATES], 0), self._prologs_owed)
            expected[_UPDATES] += excused
            self._prologs_owed -= excused


def _compare(expected: Counter[str], seen: Counter[str]) -> News:
    # The count of looks falls only if slurmctld has been restarted or its counters reset.
    if (
        not (seen and expected.keys() - {_UPDATES})
        or seen["REQUEST_STATS_INFO"] < expected["REQUEST_STATS_INFO"]
    ):
        return News.EDITS
    moved = [name for name in expected.keys() | seen.keys() if expected[name] != seen[name]]
    return next((news for news, names in _KINDS if any(map(names.search, moved))), News.NONE)
