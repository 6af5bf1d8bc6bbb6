"""Keeps a job's nodes within MAXNODE and MAXGRES, the limits that depend on where it goes."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np
from msgspec.structs import replace

from wikibridge.model.gres import family_of
from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.placement.placer import Attempt
from wikibridge.scheduler.policy.accounting import gres_columns, units_asked
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Allocation, most_on_a_node
from wikibridge.scheduler.state.usage import Cap

Place: TypeAlias = Callable[[Attempt], Allocation | None]


def caps_on_placement(record: JobRecord) -> tuple[Cap, ...]:
    """Each MAXGRES if it needs such resources, and each MAXNODE if it names no number of nodes."""
    shape, limits = record.shape, record.context.profile.limits
    return (limits.gres_caps if shape.gres else ()) + (
        () if shape.totals.nodes else limits.node_caps
    )


class Allowance:
    """What those limits leave one job."""

    def __init__(
        self, cluster: Cluster, record: JobRecord, room: Callable[[Cap], float] | None = None
    ) -> None:
        """Without `room` it has the whole of each hard limit, as if no other job ran."""
        self._cluster, self._record, self.alone = cluster, record, room is None
        self.room = {cap: room(cap) if room else cap.hard for cap in caps_on_placement(record)}

    def _counted(self, cap: Cap) -> Collection[tuple[str, int]]:
        """The nodes that count against a MAXNODE already."""
        return () if self.alone else self._cluster.accounting.meter(cap).nodes

    def excess(
        self, allocation: Allocation, cleared: Ints | None = None, start: int = 0
    ) -> tuple[Cap, int] | None:
        """A limit that these nodes would pass, and what they would add to it."""
        cluster, record, held = self._cluster, self._record, {}
        if any(cap.gres for cap in self.room):
            pieces = record.shape.pieces(allocation, cluster.table, start, cleared)
            held = cluster.accounting.gres_of(record, pieces)
        for cap, room in self.room.items():
            if cap.gres:
                amount = held.get(cap.gres, 0)
            else:
                nodes, counted = {share[1] for share in allocation}, self._counted(cap)
                amount = sum((cluster.name, node) not in counted for node in nodes)
            if amount > room:
                return cap, amount
        return None

    def place(
        self, attempt: Attempt, place: Place, cleared: Ints | None = None
    ) -> Allocation | None:
        """Call `place`, and again on fewer nodes if its choice would pass a limit."""
        allocation = place(attempt)
        if not allocation or not (first := self.excess(allocation, cleared, attempt.start)):
            return allocation
        for zone in self._cluster.placer.zones(self._record):
            only = zone.nodes if attempt.only is None else zone.nodes & attempt.only
            narrower = replace(attempt, only=only)
            excess: tuple[Cap, int] | None = first
            tried = set[Cap]()
            while excess and excess[0] not in tried:
                tried.add(cap := excess[0])
                narrower = self._within(cap, narrower)
                if not (allocation := place(narrower)):
                    # A job that is merely holding out says nothing about others like it.
                    attempt.held_out = narrower.held_out or attempt.held_out
                    attempt.vetoed |= narrower.vetoed or narrower.held_out is not None
                    break
                if not (excess := self.excess(allocation, cleared, attempt.start)):
                    return allocation
        attempt.throttled = first
        return None

    def would_do(self) -> bool:
        """Whether the job could be placed within it, if every node that is up were free."""
        placer = self._cluster.placer
        idle = placer.on_idle_nodes(self._record)
        return self.place(idle, placer.place_anywhere, idle.level) is not None

    def _within(self, cap: Cap, attempt: Attempt) -> Attempt:
        """Keep the nodes that add nothing to the limit, and the roomiest others that it allows.

        What that leaves of a MAXGRES may be taken from a part of one more node.
        """
        cluster, needs, family = self._cluster, self._record.shape.needs, family_of(cap.gres)
        if cap.gres:
            within: Mask = cluster.table.derived(gres_columns)[cap.gres] == 0
            need = max(needs, key=lambda need: any(units_asked(need.request, family)))
            each, once = units_asked(need.request, family)
        else:
            within = cluster.table.mask(n for name, n in self._counted(cap) if name == cluster.name)
            need, each, once = needs[0], 0, 1
        others = (cluster.placer.suitable(self._record) & ~within).nonzero()[0]
        room = cluster.placer.room(attempt, need, others)
        order = (-room).argsort(kind="stable")
        others = others.take(order)
        costs = np.minimum(room.take(order), most_on_a_node(need.request)) * each + once
        whole = costs <= self.room[cap]
        whole &= (costs * whole).cumsum() <= self.room[cap]
        within[others.compress(whole)] = True
        level, left = attempt.level, self.room[cap] - costs.compress(whole).sum()
        if each and left >= each + once and not whole.all():
            level, node = level.copy(), others[whole.argmin()]
            within[node] = True
            for row in cluster.table.gres_rows(family):
                level[row, node] = min(level[row, node], int(left))
        only = within if attempt.only is None else within & attempt.only
        return replace(attempt, level=level, only=only, obstacles=None)
