"""Orders the nodes that have room for a job, beyond what their fixed properties tell."""

from collections.abc import Iterable, Iterator

import numpy as np

from wikibridge.scheduler.arrays import PLENTY, Ints, Mask
from wikibridge.scheduler.interfaces import NodeOffer, Running
from wikibridge.scheduler.placement.stranding import Offer, Scarce, Stranding
from wikibridge.scheduler.planner.windows import Access
from wikibridge.scheduler.policy.node_choice import ByFormula, TightestInTime, built_in_choice
from wikibridge.scheduler.policy.plugins import Fault, Plugins, score_nodes
from wikibridge.scheduler.policy.priority import Values
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Need


class Ranker:
    """Affinity to a reservation counts most, then plugins' scores, then the nodes' priorities.

    Next comes what the job would strand, then the packing of generic resources, and last any other
    allocation policy. A plugin that chooses a set of nodes has the last word.
    """

    def __init__(self, table: NodeTable, plugins: Plugins, running: Running, policy: str) -> None:
        self.policy = policy
        self._table, self._planner = table, table.planner
        self._plugins, self._running = plugins, running
        self._built_in = built_in_choice(table, policy)
        self._needs_claims = isinstance(self._built_in, TightestInTime)
        self._packs = table.settings.queue.policy == "RECOMMENDED"

    def _built_in_matters(self) -> bool:
        if self._needs_claims:
            return bool(self._planner.job_reservations or self._planner.windows.all)
        return self._built_in is not None

    def matters(self, record: JobRecord, need: Need) -> bool:
        """Whether `rank` might reorder nodes on which the request strands nothing."""
        return bool(record.context.access.grants) or self.goes_beyond_affinity(need)

    def goes_beyond_affinity(self, need: Need) -> bool:
        if need.families and self._packs:
            return True
        return self._plugins.choose_nodes or self._built_in_matters()

    def by_affinity(self, record: JobRecord, start: int, nodes: Ints) -> Ints:
        """The order that puts first the nodes to which reservations draw the job."""
        affinity = self._affinity(record.context.access, start, start + record.wclimit)
        return (-affinity.take(nodes)).argsort(kind="stable")

    def exposes(self, need: Need, nodes: Iterable[int]) -> bool:
        """Whether the request might strand something on any of the nodes.

        Such nodes come last among the candidates, so of those the last one tells.
        """
        if not self._table.has_gres:
            return False
        exposed = self._table.derived(Scarce).exposed(need.families)
        return exposed is not None and any(map(exposed.item, nodes))

    def harmless(
        self, record: JobRecord, need: Need, start: int, level: Ints, offer: Offer
    ) -> Iterator[Offer]:
        """Parts of the offer that have room, and on which the request strands nothing.

        First come the nodes that have nothing to strand, and then those with what others can spare.
        """
        exposed = self._table.derived(Scarce).exposed(need.families)
        if exposed is None or self._plugins.choose_nodes:
            return
        (nodes, room), tasks = offer, need.request.tasks
        for key in self._standing(record, need, start, nodes)[::-1]:
            room = room * (key >= key.compress(room > 0).max())
        clean = room * ~exposed.take(nodes)
        if clean.sum() >= tasks:
            yield nodes.compress(clean), clean.compress(clean)
        spare = np.maximum(clean, Stranding(self._table, need, level).harmless_room(nodes, room))
        if spare.sum() >= tasks:
            yield nodes.compress(spare), spare.compress(spare)

    def as_good_as(self, given: Mask, record: JobRecord, start: int) -> Mask:
        """The nodes that the site ranks no lower than the worst of those given."""
        alike = np.ones(len(given), np.bool_)
        for key in self._standing(record, record.shape.needs[0], start, np.arange(len(given))):
            alike &= key >= key.compress(given).min()
        return alike

    def _standing(self, record: JobRecord, need: Need, start: int, nodes: Ints) -> list[Values]:
        """What the site's settings say for each node: its priority, and then its affinity."""
        by_formula = self._built_in if isinstance(self._built_in, ByFormula) else None
        access, keys = record.context.access, list[Values]()
        if by_formula or access.grants:
            affinity = self._affinity(access, start, start + record.wclimit)
            if by_formula:
                offer = self._offer(record, need, start, (nodes, nodes), affinity)
                keys.append(by_formula.score_nodes(offer))
            keys.append(affinity.take(nodes))
        return keys

    def _offer(
        self, record: JobRecord, need: Need, start: int, offer: Offer, affinity: Ints
    ) -> NodeOffer:
        nodes, room = offer
        return NodeOffer(
            *(record.job, need.request, start, start + record.wclimit, nodes.copy(), room.copy()),
            *(affinity.take(nodes), self._running, self._table.nodes.__getitem__),
        )

    def rank(self, record: JobRecord, need: Need, start: int, level: Ints, on: Offer) -> Offer:
        """The nodes and their room, the best first, less those that a plugin rules out."""
        (nodes, room), access, plugins = on, record.context.access, self._plugins
        exposes, packs = self.exposes(need, nodes[-1:]), self._packs and need.families
        built_in = self._built_in if self._built_in_matters() else None

        def offer() -> NodeOffer:
            affinity = self._affinity(access, start, start + record.wclimit)
            return self._offer(record, need, start, (nodes, room), affinity)

        def keep(positions: Ints | Fault) -> None:
            nonlocal nodes, room
            if not isinstance(positions, Fault):
                nodes, room = nodes.take(positions), room.take(positions)

        if built_in and not isinstance(built_in, ByFormula):
            keep(score_nodes(built_in, offer()))
        if exposes or packs:
            stranding = Stranding(self._table, need, level)
            keys: list[Values] = [*stranding.fullness(nodes)] if packs else []
            keep(np.lexsort(keys + ([stranding.cost(nodes, room)] if exposes else [])))
        if isinstance(built_in, ByFormula):
            keep(score_nodes(built_in, offer()))
        for scorer in plugins.node_scores:
            keep(plugins.rank_nodes(scorer, offer()))
        if access.grants:
            keep(self.by_affinity(record, start, nodes))
        for chooser in plugins.node_sets:
            if len(nodes):
                keep(plugins.choose_node_set(chooser, offer()))
        return nodes, room

    def _affinity(self, access: Access, start: int, end: int) -> Ints:
        return self._planner.windows.affinity(start, end, access, len(self._table.nodes))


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
