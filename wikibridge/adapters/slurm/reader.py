"""Decides how much of Slurm each poll reads.

There are three ways to read jobs, and each sees more than the one before: fetching some by their
numbers, a brief listing of all, and a scan of every column. In a long queue the last two take
seconds. So there each is paced by itself, a new job is fetched without waiting for either, and
the scan runs beside the polls.
"""

import math
from collections.abc import Callable

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.cluster import Cluster
from wikibridge.adapters.slurm.listing import Listing, Scan
from wikibridge.adapters.slurm.queue import Queue
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.watch import SHARE, STARTED, SUBMITTED, News, Pace, Watch

SCAN_EVERY = 300
"""Seconds after which everything is read again, in case a change has moved no counter."""
QUICK_ENOUGH = 0.5
"""A scan that takes longer than this is paced apart from the other polls."""
LONG_QUEUE = 2000


class Reader:
    def __init__(
        self,
        cluster: Cluster,
        listing: Listing,
        queue: Queue,
        watch: Watch,
        check: Callable[[], None],
    ) -> None:
        """`check` raises if the setup that has just been read is unfit."""
        self._cluster, self._listing, self._queue = cluster, listing, queue
        self._watch, self._check = watch, check
        self._scan_at = self._scan_after = -math.inf
        self._edits_unread, self._scanning, self._failed = True, False, False
        self._scan: Scan | None = None
        self._scanner = trio.lowlevel.ParkingLot()
        self._scan_scope = trio.CancelScope()
        self._listings = Pace()
        self._listing_owed = self._listing_put_off = False
        self._starts_unseen = 0
        self._site_stands_until = math.inf

    @property
    def unsure(self) -> bool:
        """Whether somebody may have changed a job since it was read."""
        return self._edits_unread or self._scanning

    @property
    def least_news(self) -> News:
        """The least that may mean that a job has changed by itself."""
        return News.PASS if self._queue.unsettled or self._queue.in_transit else News.ARRIVALS

    @property
    def due(self) -> float:
        """When a poll is needed for news that is yet to be read."""
        if self._scan or self._failed:
            return -math.inf
        scan = self._scan_after if self._edits_unread and not self._scanning else math.inf
        return min(scan, self._listings.until if self._listing_owed else math.inf)

    async def run(self) -> None:
        """Make the scans of a long queue. Without this task, the polls make them."""
        while True:
            with trio.CancelScope() as self._scan_scope:
                await self._scanner.park()
                began = trio.current_time()
                try:
                    self._scan = await self._listing.scan()
                except ManagerError:
                    self._failed = True  # The next poll tries, and says what is wrong.
                self._pace_scans(began)
                self._watch.stir()

    async def read(self, flights: dict[str, JobRecord], *, full: bool) -> None:
        """Read what the news calls for. `flights` are the jobs whose starts are unconfirmed."""
        began = trio.current_time()
        news, counts = self._watch.take_news()
        self._edits_unread |= news is News.EDITS or began >= self._scan_at
        wants_scan = self._edits_unread and began >= self._scan_after
        is_long = len(self._listing.records) >= LONG_QUEUE
        try:
            if full or self._failed or (wants_scan and not (is_long and self._can_scan_aside())):
                await self._read_everything()
            else:
                if scan := self._scan:
                    await self._read_setup()
                    self._listing.stale.update(record.number for record in flights.values())
                    await self._listing.take_scan(scan)
                    self._scan, self._scanning = None, False
                elif wants_scan and not self._scanning:
                    self._edits_unread, self._scanning, self._scan_at = False, True, math.inf
                    self._scanner.unpark()
                if is_long:
                    await self._read_little(news, counts[SUBMITTED], counts[STARTED], flights)
                elif (
                    news >= self.least_news or flights or self._listing.stale or self._listing_owed
                ):
                    await self._list(flights)
                # Nodes come last: what a job has freed must not look taken until the next poll.
                await self._read_nodes(with_site=news >= News.STATES)
        except BaseException:
            self._edits_unread = self._failed = True
            raise
        spans = (each.span for each in self._cluster.site.reservations.values())
        # A reservation that recurs moves on when it ends.
        self._site_stands_until = min((span.end for span in spans), default=math.inf)
        took = trio.current_time() - began
        self._watch.polls.spend(min(took, QUICK_ENOUGH) if is_long or wants_scan or full else took)

    def _can_scan_aside(self) -> bool:
        return self._scanning or bool(self._scanner)

    async def _read_everything(self) -> None:
        began = trio.current_time()
        self._scan_scope.cancel()
        self._scan, self._scanning = None, False
        await self._read_setup()
        await self._listing.read_all()
        await self._cluster.read_nodes()
        self._starts_unseen = 0
        self._edits_unread = self._failed = self._listing_owed = False
        self._pace_scans(began)

    def _pace_scans(self, began: float) -> None:
        ended = trio.current_time()
        self._scan_at = ended + SCAN_EVERY
        self._scan_after = began + max(ended - began - QUICK_ENOUGH, 0) / SHARE

    async def _read_setup(self) -> None:
        await self._cluster.read_setup()
        self._check()
        await self._cluster.read_limits()

    async def _read_little(
        self, news: News, submitted: int, started: int, flights: dict[str, JobRecord]
    ) -> None:
        """Fetch the jobs that the news is likely to be of. List all only if that falls short."""
        listing, now = self._listing, trio.current_time()
        self._listing_owed |= news >= (News.PASS if self._queue.unsettled else News.STATES)
        self._starts_unseen += started
        may_list = now >= self._listings.until
        # A task that starts gets a new number, and changes its array's row too.
        if any(record.is_array for record in flights.values()):
            return await self._list(flights)
        # New jobs go first, since they may be able to start. But not twice in a row.
        if self._listing_owed and may_list and (self._listing_put_off or not submitted):
            return await self._list(flights)
        found = await listing.read_new(submitted)
        starting = {record.number for record in flights.values()}
        await listing.read_some(starting | self._queue.in_transit)
        records = filter(None, map(listing.records.get, starting))
        self._starts_unseen -= sum(not record.waits for record in records)
        self._listing_owed |= found < submitted or self._starts_unseen > 0
        self._listing_put_off = self._listing_owed and may_list
        if self._listing_put_off and not found:
            await self._list(flights)
        return None

    async def _list(self, flights: dict[str, JobRecord]) -> None:
        began = trio.current_time()
        await self._listing.read_changes(flights, reasons=bool(self._queue.unsettled))
        self._listings.spend(trio.current_time() - began)
        self._listing_owed = self._listing_put_off = False
        self._starts_unseen = 0

    async def _read_nodes(self, *, with_site: bool) -> None:
        with_site |= self._watch.now() >= self._site_stands_until
        await self._cluster.read_nodes(with_site=with_site)
        if with_site:
            self._check()
