"""Orders the nodes that have room for a job, beyond what their fixed properties tell."""

import numpy as np

from wikibridge.model import Request
from wikibridge.scheduler.arrays import PLENTY, Ints
from wikibridge.scheduler.interfaces import NodeChoice, NodeOffer
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.policy.node_choice import TightestInTime, built_in_choice
from wikibridge.scheduler.policy.plugins import Plugins
from wikibridge.scheduler.state.jobs import Entry
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Need


class Ranker:
    """Affinity to a reservation counts most, then plugins, then the allocation policy."""

    def __init__(self, table: NodeTable, plugins: Plugins) -> None:
        self._table, self._planner, self._plugins = table, table.planner, plugins
        own = built_in_choice(table)
        self._all = [own, *plugins.node_choices] if own else plugins.node_choices
        self._needs_claims = isinstance(own, TightestInTime)

    def _choices(self) -> list[NodeChoice]:
        if self._needs_claims and not (self._planner.holds or self._planner.fences.all):
            return self._plugins.node_choices
        return self._all

    def matters(self, entry: Entry) -> bool:
        return bool(entry.standing.access.grants or self._choices())

    def rank(
        self, entry: Entry, request: Request, start: int, nodes: Ints, room: Ints
    ) -> tuple[Ints, Ints]:
        """The nodes and their room, the best first, less those that a plugin rules out."""
        end, access = start + entry.wclimit, entry.standing.access
        affinity = self._affinity(access, start, end)
        for choice in self._choices():
            pull = affinity.take(nodes)
            offer = NodeOffer(entry.job, request, start, end, nodes, room, pull, self._table)
            if (scores := self._plugins.score_nodes(choice, offer)) is not None:
                order = (-scores).argsort(kind="stable")[: np.count_nonzero(scores > -np.inf)]
                nodes, room = nodes.take(order), room.take(order)
        if access.grants:
            order = (-affinity.take(nodes)).argsort(kind="stable")
            nodes, room = nodes.take(order), room.take(order)
        return nodes, room

    def _affinity(self, access: Access, start: int, end: int) -> Ints:
        affinity, fences = np.zeros(len(self._table.nodes), np.int64), self._planner.fences
        if access.grants:
            pull = fences.terms(access)[1] * (fences.overlap(start, end) > 0)
            affinity[fences.node[pull > 0]] = 1
            affinity[fences.node[pull < 0]] = -1
        return affinity


def busy_first(need: Need, nodes: Ints, room: Ints, idle: Ints) -> tuple[Ints, Ints]:
    """A reservation takes as little as it can of what is idle, leaving that to backfill.

    `idle` is the part of each node's `room` that is free already.
    """
    busy = room - idle
    if need.plain:
        short = need.request.tasks - int(busy.sum())
        room = busy + np.minimum(np.maximum(short - idle.cumsum() + idle, 0), idle)
        order = room.nonzero()[0]
    else:
        order = (-np.minimum(busy, need.request.tasks_per_node or PLENTY)).argsort(kind="stable")
    return nodes.take(order), room.take(order)
