"""Writes why each job waits where squeue shows it, without ever delaying a start."""

import itertools
from collections.abc import Callable

import structlog
import trio

from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.comments import with_reason
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.original_request import change
from wikibridge.model import Status

JOBS_AT_ONCE = 100
GATHER = 0.2
"""Seconds for which reasons collect, so that one process serves many."""
RETRY_AFTER = 5

log = structlog.get_logger()


class Commenter:
    def __init__(
        self, client: Client, listing: Listing, lock: trio.Lock, busy: Callable[[int], bool]
    ) -> None:
        """`busy` tells if a record is being changed, so that what is known of it is out of date."""
        self._client, self._listing, self._lock, self._busy = client, listing, lock, busy
        self._unsent: dict[int, str] = {}
        self._idle = trio.lowlevel.ParkingLot()

    def explain(self, number: int, reason: str) -> None:
        """An empty reason takes the last one away."""
        self._unsent[number] = reason
        self._idle.unpark_all()

    async def run(self) -> None:
        while True:
            while not self._unsent:
                await self._idle.park()
            if len(self._unsent) < JOBS_AT_ONCE or self._busy(next(iter(self._unsent))):
                await trio.sleep(GATHER)
            async with self._lock:
                began = trio.current_time()
                reached = await self._send()
            # slurmctld has better things to do for at least half of the time.
            await trio.sleep(trio.current_time() - began if reached else RETRY_AFTER)

    async def _send(self) -> bool:
        """Return False if Slurm did not answer."""
        batch = []
        for number in list(itertools.islice(self._unsent, JOBS_AT_ONCE)):
            reason, record = self._unsent.pop(number), self._listing.records.get(number)
            if record is None or (reason and not record.waits):
                continue
            # Slurm takes no update of a scrontab job, and any update ends a hold for constraints.
            if record.details.cron or record.reason == "BadConstraints":
                continue
            if self._busy(number):
                self._unsent[number] = reason
            elif (text := with_reason(record.admin_comment, reason)) != record.admin_comment:
                batch.append((record, reason, text))
        updates = [change(record, f"AdminComment={text}") for record, _, text in batch]
        reached = True
        for (record, reason, text), outcome in zip(
            batch, await self._client.update(updates), strict=True
        ):
            if outcome.status is Status.DONE:
                self._listing.amend(record, admin_comment=text)
            elif outcome.status is Status.UNSENT:
                self._unsent.setdefault(record.number, reason)
                reached = False
            else:
                self._listing.stale.add(record.number)
                log.debug("cannot write a job's comment", job=record.id, cause=outcome.message)
        return reached
