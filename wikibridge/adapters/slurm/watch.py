"""Notices that something happened in Slurm, which has no way to tell us.

sdiag's counters cost slurmctld the same however long the queue is, and take no lock on it.
"""

import math
import re
from collections.abc import Callable

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client

EAGER = 0.15
"""Seconds between looks while a job waits."""
RELAXED = 1.0
SHARE = 0.25
"""The share of the time that the polls which news causes may take, in the long run."""
CREDIT = 3
"""Seconds of calm that can be saved up, so that a burst of quick polls is not held back."""

# Passes of Slurm's scheduler count too: those are what start jobs and clear dependencies.
_COUNTER = re.compile(
    r"^(?:Jobs (?:submitted|started|completed|canceled|failed):|\s+Total cycles:"
    r"|\s+\w*(?:UPDATE|CREATE|DELETE|SUSPEND|REQUEUE|KILL_JOB|EPILOG_COMPLETE|RECONFIGURE"
    r"|NODE_REGISTRATION)\w*"
    r" +\( *\d+\) count:) *\d+",
    re.MULTILINE,
)


class Watch:
    def __init__(self, client: Client, eager: Callable[[], bool], due: Callable[[], float]) -> None:
        self._client = client
        self._eager = eager
        self._due = due
        self._news = trio.Event()
        self._counters: set[str] = set()
        self._quiet_until = -math.inf

    async def run(self) -> None:
        while True:
            await trio.sleep(EAGER if self._eager() else RELAXED)
            if not self._news.is_set() and (
                trio.current_time() >= self._due() or await self._look()
            ):
                self._news.set()

    async def changed(self) -> None:
        await self._news.wait()
        await trio.sleep_until(self._quiet_until)

    async def before_poll(self) -> None:
        """Whatever happens from here on is news again."""
        with trio.move_on_after(RELAXED):
            await self._look()
        if self._news.is_set():
            self._news = trio.Event()

    def after_poll(self, took: float) -> None:
        began = trio.current_time() - took
        self._quiet_until = min(max(self._quiet_until, began - CREDIT), began) + took / SHARE

    async def _look(self) -> bool:
        try:
            counters = set(_COUNTER.findall(await self._client.statistics()))
        except ManagerError:
            counters = set()  # The poll says what is wrong.
        before, self._counters = self._counters, counters
        return counters != before
