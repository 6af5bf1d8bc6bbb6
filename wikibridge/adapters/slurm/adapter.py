"""Polls Slurm, reading no more than its news calls for, and hands on the scheduler's commands."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Literal, TypeAlias

import structlog
import trio

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.adapters.process import NotRunError
from wikibridge.adapters.registry import Context
from wikibridge.adapters.slurm import checks
from wikibridge.adapters.slurm.admission import Excuses
from wikibridge.adapters.slurm.client import Client
from wikibridge.adapters.slurm.cluster import Cluster
from wikibridge.adapters.slurm.commenter import Commenter
from wikibridge.adapters.slurm.comments import REASON
from wikibridge.adapters.slurm.control import Control, refusal
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.listing import Listing
from wikibridge.adapters.slurm.ordering import reorder
from wikibridge.adapters.slurm.queue import Queue
from wikibridge.adapters.slurm.reader import Reader
from wikibridge.adapters.slurm.starts import LONGEST_SILENCE, Starts
from wikibridge.adapters.slurm.watch import Watch
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import ManagerSettings
from wikibridge.model import (
    DONE,
    Annotate,
    Cancel,
    Capabilities,
    Command,
    Outcome,
    Report,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)

Mode: TypeAlias = Literal["WATCH", "PRIORITY", "GATE"]

RENEW_WITHIN = 180 * 86400
"""An "infinite" reservation lasts 365 days."""
NEW_FOR = 120
"""Seconds after submitting a job in which its owner is likely to ask why it waits."""

log = structlog.get_logger()


def create(manager: ManagerSettings, context: Context) -> Adapter:
    mode: Mode = "WATCH" if context.settings.server.mode == "TEST" else manager.mode
    gate = Gate(manager.gate, manager.partitions)
    return SlurmAdapter(
        Client(manager.timeout), gate, os.geteuid(), mode, comments=manager.comments
    )


class SlurmAdapter(Adapter):
    def __init__(
        self, client: Client, gate: Gate, uid: int, mode: Mode = "GATE", *, comments: bool = True
    ) -> None:
        self.annotates = comments and mode != "WATCH"
        self.capabilities = Capabilities(starts_jobs=mode == "PRIORITY")
        self._client, self._gate, self._uid, self._mode = client, gate, uid, mode
        self._lock = trio.Lock()
        self._tracker, self._cluster = Tracker(), Cluster(client)
        self._listing = Listing(client, follows_priorities=mode == "PRIORITY")
        self._starts: Starts = Starts(gate, lambda: self._watch.now(), active=mode == "GATE")
        self._watch: Watch = Watch(
            client, self._lock, lambda: self._reader.least_news, self._due, self._starts.flights
        )
        excuses = Excuses(lambda: self._watch.last_pass)
        self._queue = Queue(gate, self._starts, excuses, self._tracker, orders=mode == "PRIORITY")
        self._control = Control(
            client, gate, self._cluster, self._listing, self._queue, self._starts, self._tracker
        )
        self._reader = Reader(
            self._cluster, self._listing, self._queue, self._watch, self._check_setup
        )
        self._commenter = Commenter(
            client, self._listing, self._lock, self._is_changing, self._watch.is_eventful
        )
        self._next_renewal = -math.inf

    async def check(self) -> list[str]:
        """Return warnings, or raise UnfitManagerError, naming all that is missing."""
        async with self._lock:
            try:
                await self._cluster.read_setup()
            except NotRunError as error:
                raise UnfitManagerError(f"{error}; Slurm's commands must be on PATH") from None
            await self._watch.before_poll()
        self._check_setup()
        config, site = self._cluster.config, self._cluster.site
        if self._mode == "GATE":
            return list(checks.gate_warnings(config, site))
        return list(checks.tier_warnings(site)) if self._mode == "PRIORITY" else []

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            for warning in await self.check():
                log.warning("Slurm's setup works, but needs attention", cause=warning)
        except ManagerError:
            pass  # slurmctld may come up later, and the polls check again.
        task_status.started()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._commenter.run)
            # Without the gate no start waits for us, and a scan would miss our changes of order.
            if self._mode != "PRIORITY":
                nursery.start_soon(self._reader.run)
            await self._watch.run()

    async def changed(self) -> None:
        await self._watch.changed()

    def details(self) -> Mapping[str, object]:
        return {
            "version": self._cluster.config.version,
            "mode": self._mode.lower(),
            "gate": self._gate.licence if self._mode == "GATE" else "",
            "unconfirmed starts": len(self._starts.flights),
            "undone starts": self._starts.undone,
            "jobs started without the scheduler": self._starts.escaped,
            "unreadable jobs": len(self._listing.unreadable),
        }

    async def poll(self, *, full: bool = False) -> Report:
        async with self._lock:
            await self._watch.before_poll()
            flights = {job: self._queue.entries[job].record for job in self._starts.flights}
            await self._reader.read(flights, full=full)
            self._control.leaving.clear()
            self._translate()
            await self._repair()
            await self._renew_gate()
        return self._tracker.take()

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for kind, group in groupby(commands, type):
            run = list(group)
            if kind is Annotate:
                outcomes += [self._annotate(each) for each in run if isinstance(each, Annotate)]
                continue
            async with self._lock:
                if kind is Cancel:
                    outcomes += await self._control.cancel([each.job for each in run])
                elif kind is Start and self._mode != "GATE":
                    outcomes += [refusal("without the gate, Slurm itself starts jobs")] * len(run)
                elif kind is Start:
                    starts = [each for each in run if isinstance(each, Start)]
                    outcomes += await self._control.start(starts, recheck=self._reader.unsure)
                else:
                    moves = [each for each in run if isinstance(each, Suspend | Resume | Requeue)]
                    outcomes += [await self._control.move(each) for each in moves]
            self._watch.stir()
        return outcomes

    async def order(self, jobs: Sequence[str]) -> None:
        async with self._lock:
            entries = filter(None, map(self._queue.entries.get, jobs))
            numbers = dict.fromkeys(entry.record.number for entry in entries)
            records = filter(None, map(self._listing.records.get, numbers))
            waiting = [
                record
                for record in records
                if record.waits and record.priority and not record.details.cron
                if record.number not in self._listing.stale
            ]
            changes = reorder(waiting, by_factor=self._cluster.config.has_site_factor)
            outcomes = await self._client.update([change.update for change in changes])
            for change, outcome in zip(changes, outcomes, strict=True):
                if outcome.status is Status.DONE:
                    fields = {"priority": change.priority, "admin_comment": change.comment}
                    self._listing.amend(change.record, **fields)
                else:
                    self._listing.stale.add(change.record.number)

    def _due(self) -> float:
        return min(self._starts.due, self._reader.due)

    def _is_changing(self, number: int) -> bool:
        flights = map(self._queue.entries.get, self._starts.flights)
        return (
            self._reader.unsure
            or number in self._listing.stale
            or any(e and e.record.number == number for e in flights)
        )

    def _check_setup(self) -> None:
        config, site, now = self._cluster.config, self._cluster.site, self._watch.now()
        faults = [] if self._mode == "WATCH" else list(checks.common_faults(config, self._uid))
        if self._mode == "GATE":
            self._watch.has_prolog = checks.has_prolog(config, if_unreadable=False)
            faults += checks.gate_faults(config, site, self._gate, self._uid, now)
        elif self._mode == "PRIORITY":
            faults += checks.ordering_faults(config, site, self._gate, now)
        if faults:
            lines = "".join(f"\n- {fault}" for fault in faults)
            raise UnfitManagerError(f"Slurm is not ready (see `wikibridge setup slurm`):{lines}")

    def _translate(self) -> None:
        cluster, now = self._cluster, self._watch.now()
        spans = [each.span for each in cluster.site.reservations.values()]
        self._starts.silence = max(LONGEST_SILENCE, 2 * cluster.config.backfill_interval + 15)
        self._starts.only_backfills = checks.only_backfills(cluster.config)
        if self._mode == "PRIORITY":
            for record in filter(None, map(self._listing.records.get, self._listing.changed)):
                running = record.phase and not (record.waits or record.phase.finished)
                if running and REASON.read(record.admin_comment):
                    self._commenter.explain(record.number, "")
        self._tracker.list_reservations(span for span in spans if span.nodes)
        self._queue.update(self._listing, cluster.rules(), cluster.nodes, now)
        self._tracker.list_nodes(self._control.nodes())

    async def _repair(self) -> None:
        repairs = self._starts.take_repairs()
        self._listing.stale.update(record.number for record, _ in repairs)
        updates = [update for _, each in repairs for update in each]
        for update, outcome in zip(updates, await self._client.update(updates), strict=True):
            if outcome.status is not Status.DONE:
                log.debug("Slurm did not update a job", job=update.job, cause=outcome.message)
        if any(record.waits for record, _ in repairs):
            self._watch.stir()

    async def _renew_gate(self) -> None:
        now = self._watch.now()
        if self._mode != "GATE" or trio.current_time() < self._next_renewal:
            return
        for holder in self._cluster.site.holders(self._gate.licence, now):
            if holder.span.end - now < RENEW_WITHIN:
                self._next_renewal = trio.current_time() + 3600
                name = f"ReservationName={holder.span.name}"
                # Not "now+365days", which scontrol would reckon by this machine's clock.
                duration = f"Duration={int(now - holder.span.start) // 60 + 364 * 1440}"
                outcome = await self._client.control("update", name, duration)
                if outcome.status is not Status.DONE:
                    log.error("cannot renew the gate's reservation", cause=outcome.message)

    def _annotate(self, note: Annotate) -> Outcome:
        entry = self._queue.entries.get(note.job)
        if entry is None or not self.annotates:
            return refusal(
                f"Slurm lists no job {note.job}" if self.annotates else "COMMENTS is off"
            )
        record = self._listing.records.get(entry.record.number, entry.record)
        # The waiting tasks of an array share a comment, which speaks for the first of them.
        speaks = not record.is_array or self._queue.first_id(record.number) == note.job
        if speaks and (self._mode != "GATE" or self._gate.governs(record)):
            is_new = self._watch.now() - record.submit_time < NEW_FOR
            misleads = bool(REASON.read(record.admin_comment))
            self._commenter.explain(record.number, note.text, urgent=is_new or misleads)
        return DONE
