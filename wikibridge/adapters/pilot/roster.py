"""Follows a pool's workers as they come, drop out of touch, return and leave.

A worker that is out of touch may still be running its jobs. They go back to the queue only on
proof that it is not: its block is gone, its log says that it left, or its patience has run out.
"""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Ended, Signal
from wikibridge.adapters.local.workers import Gpus
from wikibridge.adapters.pilot.messages import (
    FromWorker,
    Left,
    LogLine,
    Ready,
    WorkerConnection,
)
from wikibridge.adapters.pilot.sites import Block, PilotWorker, Site
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.model import Node

if TYPE_CHECKING:
    from wikibridge.adapters.pilot.adapter import PilotAdapter

_MARGIN = 30
"""Seconds beyond a worker's patience, in which it leaves and its last results are read."""
_OUT_OF_TOUCH = "its worker is not connected; its jobs are kept until RECONNECTTIME has passed"
_HAS_STRAYS = "its worker has reconnected, and must first stop jobs that are no longer its own"


class Roster:
    def __init__(self, pool: "PilotAdapter", local_gpus: Gpus) -> None:
        self._pool = pool
        self._local_gpus = local_gpus
        self.workers: dict[str, PilotWorker] = {}

    def inherit(self, sites: Iterable[Site]) -> None:
        """Expect the workers that had jobs at the last stop. Other started jobs wait again."""
        blocks = {name: (site, block) for site in sites for name, block in site.blocks.items()}
        for entry in self._pool.queue.started():
            name = ".".join(entry.node.split(".")[-2:])
            if not (place := blocks.get(name.partition(".")[0])):
                self._pool.take_back(entry, blame=False)
                continue
            worker = self.workers.get(name) or self._add(*place, name)
            worker.inherited = True
            self._await_return(worker, "it did not dial the restarted daemon")
            if not worker.site.here:
                worker.gpus.devices += entry.gpus
            self._pool.occupy(worker, entry)

    async def attend(self, site: Site, block: Block, channel: Channel) -> None:
        connection = WorkerConnection(channel, site.settings.reconnect_time)
        worker: PilotWorker | None = None

        def hear(message: FromWorker) -> None:
            nonlocal worker
            if isinstance(message, Ready) and worker is None:
                worker = self._greet(site, block, channel.name, message, connection)
            elif isinstance(message, Ended) and worker and worker.connection is connection:
                self._on_end(worker, message)

        cause = await connection.serve(hear)
        if worker is not None and worker.connection is connection:
            self._await_return(worker, cause)
            self._pool.fleet.check(site)

    def read_log(self, block: Block, lines: Iterable[LogLine]) -> None:
        """Take the results that a block's workers could not report, and note who has left."""
        for line in sorted(lines, key=lambda line: isinstance(line, Left)):
            worker = self.workers.get(line.worker)
            if worker is None or worker.connection or worker.block is not block:
                continue
            if isinstance(line, Left):
                self._give_up(worker)
            else:
                ago = max(0, int(time.time()) - line.end_time)
                self._on_end(worker, replace(line.ended, seconds_ago=ago))

    def give_up_on_the_overdue(self) -> None:
        now = trio.current_time()
        for worker in list(self.workers.values()):
            if now > worker.expected_until + _MARGIN:
                self._give_up(worker)
            elif now > worker.expected_until:
                self._pool.fleet.check(worker.site)

    def evict(self, block: Block) -> None:
        for worker in list(block.workers):
            self._remove(worker)

    def disconnect(self) -> None:
        """Hear nothing more, because the queue is closing."""
        for worker in self.workers.values():
            worker.connection = None

    def _add(self, site: Site, block: Block, name: str) -> PilotWorker:
        block.began = min(block.began, trio.current_time())
        block.arrivals += 1
        node = Node(
            f"{site.name}.{name}",
            procs=site.settings.jobs_per_node,
            memory=site.memory,
            features=frozenset({site.name}),
        )
        gpus = self._local_gpus if site.here else Gpus()
        worker = PilotWorker(node, _drop, gpus, name=name, site=site, block=block)
        self._describe(worker, "")
        self.workers[name] = self._pool.workers[node.name] = worker
        block.workers.append(worker)
        return worker

    def _describe(self, worker: PilotWorker, host: str) -> None:
        self._pool.follow_clock()
        left = worker.site.time_left(worker.block, trio.current_time())
        until = math.ceil(time.time() + left)
        worker.node = replace(worker.node, available_until=until, extra=(("HOST", host),))

    def _greet(
        self, site: Site, block: Block, name: str, ready: Ready, connection: WorkerConnection
    ) -> PilotWorker:
        known = name in self.workers
        if block.shape.name not in site.blocks or not (known or block.arrivals < block.shape.nodes):
            raise ManagerError("its block expects no more workers")
        worker, host = self.workers.get(name) or self._add(site, block, name), ready.host[:255]
        block.wanted = trio.current_time()
        block.began = min(block.began, block.wanted - ready.age)
        site.failing = False
        self._describe(worker, host)
        if not site.here:
            count = site.gpus
            worker.gpus.devices = (ready.gpus or tuple(map(str, range(count))))[:count]
        worker.connection, worker.send = connection, connection.send
        worker.expected_until, worker.inherited = math.inf, False
        for ended in ready.results:
            self._on_end(worker, ended)
        self._reconcile(worker, ready)
        self._pool.show_nodes()
        event = "worker connected again" if known else "worker connected"
        self._pool.log.info(event, node=worker.node.name, host=host)
        return worker

    def _reconcile(self, worker: PilotWorker, ready: Ready) -> None:
        """Make up for the orders that were lost with a connection."""
        worker.strays = set(ready.running)
        for job, entry in list(worker.jobs.items()):
            if (job, entry.attempts) in worker.strays:
                worker.strays.remove((job, entry.attempts))
                self._pool.after_commit(partial(self._pool.repeat_orders, worker, entry))
            else:
                self._pool.vacate(worker, entry)
                self._pool.take_back(entry, blame=False, delay=0)
        for job, _ in worker.strays:
            worker.send(Signal(job, "stop"))
        worker.closed = _HAS_STRAYS if worker.strays else ""
        self._pool.commit_soon()

    def _on_end(self, worker: PilotWorker, ended: Ended) -> None:
        entry, run = worker.jobs.get(ended.job), (ended.job, ended.attempt)
        if entry is not None and entry.attempts == ended.attempt:
            worker.block.wanted = trio.current_time()
            self._pool.on_end(worker, entry, ended)
        if worker.connection:
            self._pool.after_commit(partial(worker.connection.confirm, run))
            worker.strays.discard(run)
            if worker.closed and not worker.strays:
                worker.closed = ""
                self._pool.show_nodes()

    def _await_return(self, worker: PilotWorker, cause: str) -> None:
        worker.connection, worker.send = None, _drop
        worker.closed, worker.loss = _OUT_OF_TOUCH, cause
        worker.lost_at = trio.current_time()
        worker.expected_until = worker.lost_at + worker.site.settings.reconnect_time

    def _give_up(self, worker: PilotWorker) -> None:
        site, block = worker.site, worker.block
        self._remove(worker)
        if block.workers or block.arrivals < block.shape.nodes:
            self._pool.fleet.check(site)
        else:
            self._pool.fleet.release(site, block)

    def _remove(self, worker: PilotWorker) -> None:
        """One that left while the daemon was away is nobody's fault."""
        site, pool, blame = worker.site, self._pool, not worker.inherited
        if blame and not worker.connection and site.time_left(worker.block, worker.lost_at) > 0:
            site.fail(f"a worker was lost: {worker.loss}")
            pool.log.warning("worker lost", node=worker.node.name, cause=worker.loss)
        pool.follow_clock()
        for entry in list(worker.jobs.values()):
            if blame and not entry.fate and pool.overran(worker, entry):
                entry.fate = "wallclock"
            pool.vacate(worker, entry)
            pool.take_back(entry, blame=blame)
        worker.connection = None
        worker.block.workers.remove(worker)
        del self.workers[worker.name], pool.workers[worker.node.name]
        pool.tracker.drop_node(worker.node.name)


def _drop(order: object) -> None:
    """An order for a worker that is out of touch is repeated when it returns."""
