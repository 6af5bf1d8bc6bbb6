"""Orders the nodes that have room for a job, beyond what their fixed properties tell."""

import numpy as np

from wikibridge.model import Request
from wikibridge.scheduler.arrays import PLENTY, Ints
from wikibridge.scheduler.interfaces import NodeOffer, Running
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.policy.node_choice import TightestInTime, built_in_choice
from wikibridge.scheduler.policy.plugins import Fault, Plugins, score_nodes
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Need


class Ranker:
    """Affinity to a reservation counts most, then plugins' scores, then the allocation policy.

    A plugin that chooses a set of nodes has the last word.
    """

    def __init__(self, table: NodeTable, plugins: Plugins, running: Running) -> None:
        self._table, self._planner = table, table.planner
        self._plugins, self._running = plugins, running
        self._built_in = built_in_choice(table)
        self._needs_claims = isinstance(self._built_in, TightestInTime)

    def _built_in_matters(self) -> bool:
        if self._needs_claims:
            return bool(self._planner.job_reservations or self._planner.windows.all)
        return self._built_in is not None

    def matters(self, record: JobRecord) -> bool:
        grants = record.context.access.grants
        return bool(grants) or self._plugins.choose_nodes or self._built_in_matters()

    def rank(
        self, record: JobRecord, request: Request, start: int, nodes: Ints, room: Ints
    ) -> tuple[Ints, Ints]:
        """The nodes and their room, the best first, less those that a plugin rules out."""
        end, access, plugins = start + record.wclimit, record.context.access, self._plugins
        affinity = self._affinity(access, start, end)

        def offer() -> NodeOffer:
            return NodeOffer(
                *(record.job, request, start, end, nodes.copy(), room.copy()),
                *(affinity.take(nodes), self._running, self._table.nodes.__getitem__),
            )

        def keep(positions: Ints | Fault) -> None:
            nonlocal nodes, room
            if not isinstance(positions, Fault):
                nodes, room = nodes.take(positions), room.take(positions)

        if self._built_in and self._built_in_matters():
            keep(score_nodes(self._built_in, offer()))
        for scorer in plugins.node_scores:
            keep(plugins.rank_nodes(scorer, offer()))
        if access.grants:
            keep((-affinity.take(nodes)).argsort(kind="stable"))
        for chooser in plugins.node_sets:
            if len(nodes):
                keep(plugins.choose_node_set(chooser, offer()))
        return nodes, room

    def _affinity(self, access: Access, start: int, end: int) -> Ints:
        affinity, windows = np.zeros(len(self._table.nodes), np.int64), self._planner.windows
        if access.grants:
            pull = windows.pull(start, end, access)
            affinity[windows.node[pull > 0]] = 1
            affinity[windows.node[pull < 0]] = -1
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
