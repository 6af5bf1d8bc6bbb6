"""Writes why each job waits where squeue shows it, without ever delaying a start."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import chain, filterfalse, islice, zip_longest

import structlog
import trio

from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.comments import with_reason
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.original_request import change
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.model import Status

JOBS_AT_ONCE = 20
"""At most. A start may have to wait for a batch, so they are smaller while Slurm is slow."""
BURST = 0.5
"""Seconds of writing between rests. Any update sets off a pass, so they are kept together."""
LONGEST_YIELD = 5
"""Seconds for which a backlog of reasons gives way to polls and starts."""
GATHER = 0.2
"""Seconds for which reasons collect, so that one process serves many."""
RETRY_AFTER = 5
LOOK_AHEAD = 200
"""How many reasons may be passed over because their jobs are being changed."""

log = structlog.get_logger()


class Commenter:
    """Reasons go in the order given, but every other turn is for the newest urgent job."""

    def __init__(
        self,
        client: Client,
        listing: Listing,
        lock: trio.Lock,
        busy: Callable[[int], bool],
        eventful: Callable[[], bool],
    ) -> None:
        """`busy` tells if a record is being changed, so that what is known of it is out of date.

        `eventful` tells if Slurm is about to be needed for more urgent work.
        """
        self._eventful = eventful
        self._client, self._listing, self._lock, self._busy = client, listing, lock, busy
        self._unsent: dict[int, str] = {}
        self._urgent: list[int] = []
        """Sorted."""
        self._urgent_first = False
        self._size = 1
        self._idle = trio.lowlevel.ParkingLot()

    def explain(self, number: int, reason: str, *, urgent: bool = True) -> None:
        """An empty reason takes the last one away."""
        self._unsent[number] = reason
        if urgent and len(self._unsent) > JOBS_AT_ONCE:
            self._urgent[self._place(number)] = [number]
        self._idle.unpark_all()

    async def run(self) -> None:
        while True:
            while not self._unsent:
                await self._idle.park()
            if len(self._unsent) < JOBS_AT_ONCE or not self._next(1):
                await trio.sleep(GATHER)
            with trio.move_on_after(LONGEST_YIELD) as patience:
                while len(self._unsent) > JOBS_AT_ONCE and self._eventful():
                    await trio.sleep(GATHER)
            began, reached = trio.current_time(), True
            while self._unsent:
                async with self._lock:
                    reached = await self._send()
                overtaken = self._eventful() and not patience.cancelled_caught
                spent = trio.current_time() > began + BURST
                if overtaken or spent or not reached or not self._next(1):
                    break
            # slurmctld has better things to do for at least half of the time.
            await trio.sleep(trio.current_time() - began if reached else RETRY_AFTER)

    def _next(self, count: int) -> list[int]:
        lanes = [iter(self._unsent), reversed(self._urgent)]
        turns = zip_longest(*(lanes[::-1] if self._urgent_first else lanes))
        numbers = dict.fromkeys(islice(filter(None, chain.from_iterable(turns)), LOOK_AHEAD))
        return list(islice(filterfalse(self._busy, numbers), count))

    def _finish(self, number: int, reason: str) -> None:
        """Another reason may have come meanwhile."""
        if self._unsent[number] == reason:
            del self._unsent[number]
            del self._urgent[self._place(number)]

    def _place(self, number: int) -> slice:
        return slice(bisect_left(self._urgent, number), bisect_right(self._urgent, number))

    async def _send(self) -> bool:
        """Return False if Slurm did not answer."""
        batch = []
        self._urgent_first = not self._urgent_first
        for number in self._next(self._size):
            reason, record = self._unsent[number], self._listing.records.get(number)
            if record and (text := _comment(record, reason)) != record.admin_comment:
                batch.append((record, reason, text))
            else:
                self._finish(number, reason)
        updates = [change(record, f"AdminComment={text}") for record, _, text in batch]
        began, reached = trio.current_time(), True
        outcomes = await self._client.update(updates)
        if (took := trio.current_time() - began) > BURST:
            self._size = max(int(len(updates) * BURST / took), 1)
        elif len(updates) == self._size:
            self._size = min(2 * self._size, JOBS_AT_ONCE)
        for (record, reason, text), outcome in zip(batch, outcomes, strict=True):
            if outcome.status is Status.UNSENT:
                reached = False
                continue
            self._finish(record.number, reason)
            if outcome.status is Status.DONE:
                self._listing.amend(record, admin_comment=text)
            else:
                self._listing.stale.add(record.number)
                log.debug("cannot write a job's comment", job=record.id, cause=outcome.message)
        return reached


def _comment(record: JobRecord, reason: str) -> str:
    """The AdminComment that the job is to have."""
    # Slurm takes no update of a scrontab job, and any update ends a hold for constraints.
    if record.details.cron or record.reason == "BadConstraints" or (reason and not record.waits):
        return record.admin_comment
    return with_reason(record.admin_comment, reason)
