"""Notices that something happened in Slurm, which has no way to tell us.

sdiag's counters cost slurmctld the same however long the queue is, and take no lock on it.
"""

import re
from collections.abc import Callable

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.client import Client

EAGER = 0.2
"""Seconds between looks while a job waits."""
RELAXED = 1.0
REST = 3
"""A poll is followed by this many times its length without one, whatever happens."""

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
        self._quiet_until = 0.0

    async def run(self) -> None:
        while True:
            await trio.sleep(EAGER if self._eager() else RELAXED)
            await trio.sleep_until(self._quiet_until)
            if not self._news.is_set() and (
                trio.current_time() >= self._due() or await self._look()
            ):
                self._news.set()

    async def changed(self) -> None:
        await self._news.wait()

    async def before_poll(self) -> None:
        """Whatever happens from here on is news again."""
        await self._look()
        if self._news.is_set():
            self._news = trio.Event()

    def after_poll(self, took: float) -> None:
        self._quiet_until = trio.current_time() + REST * took

    async def _look(self) -> bool:
        try:
            counters = set(_COUNTER.findall(await self._client.statistics()))
        except ManagerError:
            counters = set()  # The poll says what is wrong.
        before, self._counters = self._counters, counters
        return counters != before
