"""Notices that something happened in Slurm, which has no way to tell us.

sdiag's counters cost slurmctld the same however long the queue is, and take no lock on it. They
also say what kind of thing happened, and so how much must be read again.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Callable, Sized
from enum import IntEnum

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client

EAGER = 0.2
"""Seconds between looks just after news, when more is likely. They then double."""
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
    ARRIVALS = 2
    """Jobs have been submitted or started."""
    ENDS = 3
    """Running jobs have ended by themselves."""
    STATES = 4
    """Jobs have been cancelled or suspended, or the nodes or the site have changed."""
    EDITS = 5
    """Somebody has changed a job or the limits, or there is no telling what has changed."""


_COUNTER = re.compile(
    r"^\s*(Jobs \w+|Total cycles|\w+)(?::| +\( *\d+\) count:) *(\d+)", re.MULTILINE
)
_CLOCK = re.compile(r"^sdiag output at .*\((\d+)\)$", re.MULTILINE)
_UPDATES = "REQUEST_UPDATE_JOB"
SUBMITTED, STARTED, COMPLETED = "Jobs submitted", "Jobs started", "Jobs completed"
_PASSES = "Total cycles"
_KINDS = (
    (News.EDITS, re.compile(r"UPDATE_JOB|TOP_JOB|REQUEUE|CRONTAB|RECONFIGURE|ACCOUNTING_UPDATE")),
    (News.STATES, re.compile(r"Jobs (canceled|failed)")),
    (News.STATES, re.compile(r"UPDATE|CREATE|DELETE|SUSPEND|KILL_JOB|REBOOT|NODE_REG")),
    (News.ENDS, re.compile(f"{COMPLETED}|COMPLETE")),
    (News.ARRIVALS, re.compile(f"{SUBMITTED}|{STARTED}")),
    (News.PASS, re.compile(_PASSES)),
)
_WITHIN_A_JOB = re.compile("STEP_CREATE|STEP_COMPLETE|COMPLETE_PROLOG")


class Pace:
    """Keeps some work to its share of the time."""

    def __init__(self) -> None:
        self.until = -math.inf
        """When it may next be done."""

    def spend(self, took: float) -> None:
        began = trio.current_time() - took
        self.until = min(max(self.until, began - CREDIT), began) + took / SHARE


class Watch:
    """`lock` keeps a look from falling amid our own updates, which it must tell from others'."""

    def __init__(
        self,
        client: Client,
        lock: trio.Lock,
        least: Callable[[], News],
        due: Callable[[], float],
        starting: Sized,
    ) -> None:
        """`least` gives the least news worth a poll, and `due` when one is needed without any.

        `starting` holds the jobs whose starts are yet to be confirmed.
        """
        self._client, self._lock, self._least, self._due = client, lock, least, due
        self._starting = starting
        self.news = News.EDITS
        """The most that has happened since it was last taken."""
        self._rises: Counter[str] = Counter()
        self.polls = Pace()
        self.last_pass = -math.inf
        """Slurm's scheduler has made a pass since this time."""
        self._announced = trio.Event()
        self._counters: Counter[str] = Counter()
        self._updates_sent = 0
        self._asked = self._looked = self._stirred = -math.inf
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
            pause = min(max(self._looked - self._stirred, EAGER), CALM)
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
        await trio.sleep_until(self.polls.until)

    async def before_poll(self) -> None:
        """Bring `news` up to date. The caller holds the lock."""
        if self._announced.is_set():
            self._announced = trio.Event()
            if trio.current_time() - self._looked < EAGER / 4:
                return
        await self._look()

    def take_news(self) -> tuple[News, Counter[str]]:
        """Return what has happened since the last call, and how far each counter has risen."""
        taken = self.news, self._rises
        self.news, self._rises = News.NONE, Counter()
        return taken

    def is_eventful(self) -> bool:
        """Whether a poll or a start is likely to need Slurm within moments."""
        return self._announced.is_set() or trio.current_time() < self._stirred + CALM

    async def _look(self) -> None:
        sent, self._updates_sent = self._updates_sent, self._client.updates_sent
        expected, self._counters = self._counters, Counter()
        last_asked, self._asked = self._asked, trio.current_time()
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
        if _PASSES in expected and self._counters[_PASSES] > expected[_PASSES]:
            self.last_pass = last_asked
        if self.has_prolog:
            self._excuse_prologs(expected)
        news = _compare(expected, self._counters)
        self.news = max(self.news, news)
        self._rises += self._counters - expected
        if news >= News.ARRIVALS and text:
            self._stirred = self._looked

    def _excuse_prologs(self, expected: Counter[str]) -> None:
        """Our prolog updates each job that we start, which is no edit by a person.

        To expect an update that never comes would hide somebody else's.
        """
        now, seen = trio.current_time(), self._counters
        if (started := min(seen[STARTED] - expected[STARTED], len(self._starting))) > 0:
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
    moved = [name for name in moved if not _WITHIN_A_JOB.search(name)]
    return next((news for news, names in _KINDS if any(map(names.search, moved))), News.NONE)
