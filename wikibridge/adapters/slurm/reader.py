"""Decides how much of Slurm each poll reads.

There are three ways to read jobs, and each sees more than the one before: fetching some by their
numbers, a brief listing of all, and a scan of every column. In a long queue the last two take
seconds. So there each is paced by itself and runs beside the polls, which fetch just the jobs that
are new, starting or likely to have ended.
"""

import math
from collections import Counter
from collections.abc import Callable
from itertools import filterfalse
from typing import Literal

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.cluster import Cluster
from wikibridge.adapters.slurm.listing import Listing, Snapshot
from wikibridge.adapters.slurm.queue import Queue
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.watch import COMPLETED, SHARE, STARTED, SUBMITTED, News, Pace, Watch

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
        self._edits_unread, self._failed = True, False
        self._aside: Literal["", "listing", "scan"] = ""
        """What `run` is reading, or has read and left in the snapshot."""
        self._snapshot: Snapshot | None = None
        self._has_task = False
        self._idle = trio.lowlevel.ParkingLot()
        self._aside_scope = trio.CancelScope()
        self._listings = Pace()
        self._listing_owed = False
        self._starts_unseen = 0
        self._site_stands_until = math.inf

    @property
    def unsure(self) -> bool:
        """Whether somebody may have changed a job since it was read."""
        return self._edits_unread or self._aside == "scan" or self._watch.news is News.EDITS

    @property
    def least_news(self) -> News:
        """The least that may mean that a job has changed by itself."""
        return News.PASS if self._queue.unsettled or self._queue.in_transit else News.ARRIVALS

    @property
    def due(self) -> float:
        """When a poll is needed for news that is yet to be read."""
        if self._snapshot or self._failed:
            return -math.inf
        if self._aside:
            return math.inf
        scan = self._scan_after if self._edits_unread else math.inf
        return min(scan, self._listings.until if self._listing_owed else math.inf)

    async def run(self) -> None:
        """Make the listings and scans of a long queue. Without this task, the polls make them."""
        self._has_task = True
        while True:
            while not self._aside or self._snapshot or self._failed:
                await self._idle.park()
            with trio.CancelScope() as self._aside_scope:
                try:
                    snapshot = await self._read_aside()
                    await trio.lowlevel.checkpoint_if_cancelled()
                    self._snapshot = snapshot
                except ManagerError:
                    self._failed = True  # The next poll tries, and says what is wrong.
                self._watch.stir()

    async def read(self, flights: dict[str, JobRecord], *, full: bool) -> None:
        """Read what the news calls for. `flights` are the jobs whose starts are unconfirmed."""
        began = trio.current_time()
        news, counts = self._watch.take_news()
        self._edits_unread |= news is News.EDITS or began >= self._scan_at
        wants_scan = self._edits_unread and began >= self._scan_after
        is_long = len(self._listing.records) >= LONG_QUEUE
        runs_aside = is_long and self._has_task
        try:
            if full or self._failed or (wants_scan and not runs_aside):
                await self._read_everything()
            else:
                await self._take_snapshot(flights)
                await self._read_news(news, counts, flights, is_long=is_long)
                if runs_aside and not self._aside:
                    self._start_aside(wants_scan)
                elif not runs_aside and self._listing_is_due():
                    await self._list(flights)
        except BaseException:
            self._edits_unread = self._failed = True
            raise
        spans = (each.span for each in self._cluster.site.reservations.values())
        # A reservation that recurs moves on when it ends.
        self._site_stands_until = min((span.end for span in spans), default=math.inf)
        took = trio.current_time() - began
        self._watch.polls.spend(min(took, QUICK_ENOUGH) if is_long or wants_scan or full else took)

    async def _read_news(
        self, news: News, counts: Counter[str], flights: dict[str, JobRecord], *, is_long: bool
    ) -> None:
        # A task that starts gets a new number, and changes its array's row too.
        if is_long and not any(record.is_array for record in flights.values()):
            await self._read_little(news, counts, flights)
            return
        if news >= self.least_news or flights or self._listing.stale or self._listing_owed:
            await self._list(flights)
        # Nodes come last: what a job has freed must not look taken until the next poll.
        await self._read_nodes(news)

    def _listing_is_due(self) -> bool:
        return self._listing_owed and trio.current_time() >= self._listings.until

    def _start_aside(self, wants_scan: bool) -> None:
        if wants_scan:
            self._aside, self._edits_unread, self._scan_at = "scan", False, math.inf
        elif self._listing_is_due():
            self._aside = "listing"
        else:
            return
        self._listing_owed, self._starts_unseen = False, 0
        self._idle.unpark()

    async def _read_aside(self) -> Snapshot:
        began = trio.current_time()
        if self._aside == "scan":
            snapshot = await self._listing.scan()
            self._pace_scans(began)
        else:
            snapshot = await self._listing.skim(reasons=bool(self._queue.unsettled))
            self._listings.spend(trio.current_time() - began)
        return snapshot

    def _drop_aside(self) -> None:
        self._aside_scope.cancel()
        self._snapshot, self._aside = None, ""

    async def _take_snapshot(self, flights: dict[str, JobRecord]) -> None:
        if snapshot := self._snapshot:
            if self._aside == "scan":
                await self._read_setup()
                self._listing.stale.update(record.number for record in flights.values())
            await self._listing.take(snapshot)
            self._snapshot, self._aside = None, ""

    async def _read_everything(self) -> None:
        began = trio.current_time()
        self._drop_aside()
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
        self, news: News, counts: Counter[str], flights: dict[str, JobRecord]
    ) -> None:
        """Fetch the jobs that the news is likely to be of. List all only if that falls short."""
        listing = self._listing
        self._listing_owed |= news >= (News.PASS if self._queue.unsettled else News.STATES)
        self._starts_unseen += counts[STARTED]
        found = await listing.read_new(counts[SUBMITTED])
        starting = {record.number for record in flights.values()}
        moving = starting | self._queue.in_transit
        live = self._queue.running.keys() | set(filterfalse(self._has_ended, moving))
        await listing.read_some(moving)
        await self._read_nodes(news)
        if news >= News.ENDS:
            suspects = set(filterfalse(self._has_ended, self._suspects() - moving))
            if listing.are_few(len(suspects)):
                await listing.read_some(suspects)
            else:
                self._listing_owed = True  # Slurm counts no job that runs out of time.
        self._starts_unseen -= sum(map(self._has_nodes, starting))
        ended = sum(map(self._has_ended, listing.changed & live))
        self._listing_owed |= (
            found < counts[SUBMITTED] or ended < counts[COMPLETED] or self._starts_unseen > 0
        )

    def _suspects(self) -> set[int]:
        """The running jobs on the nodes whose CPUs in use are not what those jobs add up to."""
        busy, nodes = self._queue.busy, self._cluster.nodes.values()
        odd = {
            node.name for node in nodes if node.procs - (node.free_procs or 0) != busy[node.name]
        }
        return {number for number, held in self._queue.running.items() if not odd.isdisjoint(held)}

    def _has_nodes(self, number: int) -> bool:
        record = self._listing.records.get(number)
        return bool(record and record.nodes and not record.waits)

    def _has_ended(self, number: int) -> bool:
        record = self._listing.records.get(number)
        return bool(
            record and (record.state == "COMPLETING" or (record.phase and record.phase.finished))
        )

    async def _list(self, flights: dict[str, JobRecord]) -> None:
        began = trio.current_time()
        if self._aside == "listing":
            self._drop_aside()
        await self._listing.read_changes(flights, reasons=bool(self._queue.unsettled))
        self._listings.spend(trio.current_time() - began)
        # A scan that began earlier may yet bring older rows of the jobs that seemed unchanged.
        self._listing_owed, self._starts_unseen = self._aside == "scan", 0

    async def _read_nodes(self, news: News) -> None:
        with_site = news >= News.ENDS or self._watch.now() >= self._site_stands_until
        await self._cluster.read_nodes(with_site=with_site)
        if with_site:
            self._check()
