"""What a new job could have at once, found by trying jobs that do not exist."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from wikibridge.control.requests import ShowBackfill
from wikibridge.control.views import FreeNode, Offer, Window
from wikibridge.model import Bound, Job, Request
from wikibridge.model.gres import family_of
from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.cycle import Cycle
from wikibridge.scheduler.cycle.effects import DryEffects
from wikibridge.scheduler.policy.accounting import gres_columns
from wikibridge.scheduler.policy.barriers import lasting_barrier
from wikibridge.scheduler.queries.dry_run import catch_up
from wikibridge.scheduler.queries.queue_order import only_orders
from wikibridge.scheduler.results import SchedulerError
from wikibridge.scheduler.state.jobs import JobRecord

MOST_WINDOWS = 12
UNLIMITED = 10 * 365 * 86400
"""What a job of this length could have is said to have no time limit."""


def offers(clusters: Mapping[str, Cluster], query: ShowBackfill, now: int) -> Iterator[Offer]:
    """One for each partition. The scheduler may be used between one and the next."""
    places = [
        (name, partition)
        for name, cluster in clusters.items()
        for partition in cluster.table.values("partition")
        if query.partition in ("", "ALL", partition)
    ]
    if query.partition and not places:
        raise SchedulerError(f"there is no partition {query.partition}")
    for manager, partition in places:
        if manager in clusters:
            yield _Probe(catch_up(clusters[manager], now), partition, query).offer()


def _largest(least: int, most: int, holds: Callable[[int], bool]) -> int:
    """`holds` is true up to some number. Return that, or one less than `least`."""
    if most >= least and holds(most):
        return most
    return least - 1 + bisect_left(range(least, most), True, key=lambda n: not holds(n))


class _Probe:
    """Asks the rules and the planner that a cycle asks, about a job at the back of the queue."""

    def __init__(self, cluster: Cluster, partition: str, query: ShowBackfill) -> None:
        effects = DryEffects(cluster)
        self._cluster, self._query, self._partition = effects.cluster, query, partition
        self._request = Request(
            memory=query.task_memory,
            features=(frozenset(query.features),) if query.features else (),
            bounds=(Bound("memory", *query.node_memory),) if query.node_memory else (),
        )
        self._job = Job(
            "",
            user=query.user,
            group=query.group,
            account=query.account,
            job_class=query.job_class,
            qos=query.qos,
            partitions=(partition,),
        )
        # The first job to need a resource makes the planner drop its job reservations.
        self._record(1, 1)
        self._cluster.placer.refresh()
        self._dry_run = Cycle(effects, cluster.policy, cluster.ready_jobs()).run()

    def _record(self, procs: int, duration: int) -> JobRecord:
        requests = (replace(self._request, tasks=procs),)
        job = replace(self._job, requests=requests, wclimit=duration)
        record = self._cluster.trial_intake.admit(job, None, self._cluster.now)
        record.duration = record.wclimit
        return record

    def _room(self, duration: int) -> Ints:
        """The processors on each node, in the best of the groups that a job must stay within."""
        cluster, record = self._cluster, self._record(1, duration)
        placer, need, now = cluster.placer, record.shape.needs[0], cluster.now
        room = placer.room(placer.attempt(record, now), need, np.arange(len(cluster.table.nodes)))
        room = room * placer.matching(need.match)
        zones = [z for z in placer.zones(record) if z.not_before <= now <= z.end_by - duration]
        return max((room * zone.nodes for zone in zones), key=np.sum, default=room * 0)

    def _level(self, duration: int) -> Ints:
        cluster, access = self._cluster, self._record(1, duration).context.access
        return cluster.planner.available(cluster.now, cluster.now + duration, access)

    def _gpus_allowed(self, duration: int, nodes: Mask) -> int:
        """Those free on the nodes, as far as the job's MAXGRES limits have room for them."""
        cluster, table, level = self._cluster, self._cluster.table, self._level(duration)
        free = int(table.gpus(level).dot(nodes))
        rooms: dict[str, float] = {}
        for cap in self._record(1, duration).profile.limits.gres_caps:
            if family_of(cap.gres) == "gpu":
                room = cluster.accounting.room(cap, hard=True)
                rooms[cap.gres] = min(room, rooms.get(cap.gres, room))
        most = rooms.pop("gpu", free)
        for kind, room in rooms.items():
            left = table.derived(gres_columns)[kind]
            for row in table.gres_rows(kind):
                left = left - (cluster.planner.capacity[row] - level[row])
            free -= int(max(left.clip(0).dot(nodes) - room, 0))
        return int(max(min(free, most), 0))

    def _obstacle(self, procs: int, duration: int) -> str:
        record = self._record(procs, duration)
        barrier = lasting_barrier(record, None, self._cluster.policy.jobs)
        if barrier and barrier.rule != "MINPROC":
            return barrier.text
        if objection := self._dry_run.rules.objection(record, hard=True):
            return objection.refusal().text
        if refusal := self._dry_run.eligibility.idle_refusal(record):
            return refusal.text
        if self._room(duration).sum() < procs:
            return "the nodes that suit such a job are busy, down or reserved"
        if record.profile.limits.node_caps and not self._dry_run.find(record, hard=True)[0]:
            return "a MAXNODE limit allows no more nodes"
        return ""

    def _standstill(self) -> str:
        if self._cluster.problem:
            return f"resource manager {self._cluster.name}: {self._cluster.problem}"
        if words := only_orders(self._cluster):
            return f"{words}, so it cannot tell"
        if self._cluster.site.paused:
            return "scheduling is paused"
        queue_class, budget = self._record(1, 1).context.queue_class, self._dry_run.budget
        backfills = queue_class.backfills and self._cluster.policy.backfills
        if backfills or not (ahead := budget.closed.get(self._partition)):
            return ""
        return f"job {ahead.job.id} is waiting, and no job may be backfilled ahead of it"

    def _widest(self, least: int, seconds: int) -> int:
        most = int(self._room(seconds).sum())
        return _largest(least, most, lambda procs: not self._obstacle(procs, seconds))

    def _longest(self, procs: int, least: int) -> int:
        return _largest(least, UNLIMITED, lambda seconds: not self._obstacle(procs, seconds))

    def _windows(self, procs: int, shortest: int) -> Iterator[Window]:
        """Each is narrower and longer than the one before."""
        at_first = self._room(shortest)
        for _ in range(MOST_WINDOWS):
            width = self._widest(procs, shortest)
            if width < procs:
                return
            length = self._longest(width, shortest)
            room = self._room(length)
            nodes = min(width, int(np.count_nonzero(room)))
            too_narrow = lasting_barrier(
                self._record(width, length), None, self._cluster.policy.jobs
            )
            if nodes >= self._query.nodes and not too_narrow:
                yield Window(
                    *(width, nodes, length if length < UNLIMITED else None),
                    gpus=self._gpus_allowed(length, room > 0),
                    unshared_procs=min(width, int(room.dot(room >= at_first))),
                )
            if length == UNLIMITED:
                return
            shortest = length + 1

    def _free_nodes(self, windows: list[Window]) -> list[FreeNode]:
        table, free = self._cluster.table, self._cluster.planner.free
        rooms = [self._room(window.duration or UNLIMITED) for window in windows]

        def unused(name: str, node: int) -> int:
            row = table.resources.get(name)
            return max(0, int(table.size(name)[node] if row is None else free[row, node]))

        gpus = {w.duration: table.gpus(self._level(w.duration or UNLIMITED)) for w in windows}
        nodes = []
        for node in rooms[0].nonzero()[0].tolist():
            procs = int(rooms[0][node])
            lasts = [w for w, room in zip(windows, rooms, strict=True) if room[node] >= procs][-1]
            sizes = (unused("memory", node), unused("disk", node), unused("swap", node))
            name, free_gpus = table.nodes[node].name, int(gpus[lasts.duration][node])
            nodes.append(FreeNode(name, procs, *sizes, lasts.duration, free_gpus))
        return nodes

    def offer(self) -> Offer:
        query = self._query
        procs, shortest = max(query.procs, query.nodes, 1), min(max(query.duration, 1), UNLIMITED)
        offer = Offer(self._cluster.name, self._partition)
        offer.reason = self._standstill() or self._obstacle(procs, shortest)
        if not offer.reason:
            offer.windows = list(self._windows(procs, shortest))
            if not offer.windows:
                offer.reason = "too few nodes are free"
            elif query.by_node:
                offer.nodes = self._free_nodes(offer.windows)
        return offer
