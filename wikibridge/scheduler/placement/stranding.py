"""Keeps jobs from stranding GPUs, or any generic resource, by using up the rest of their nodes.

Each unit is owed its share of its node: a GPU of four, a quarter of the processors and memory.
A free unit is stranded so far as less than that is left, and doubly if no processor is.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from wikibridge.scheduler.arrays import PLENTY, Floats, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Allocation, Need, Shape

Offer: TypeAlias = tuple[Ints, Ints]
"""Nodes, and the tasks that fit on each."""

_BULK = 1000
"""This many on a node are no devices, but an amount, such as kilobytes of scratch space, or a mark
that jobs cannot use up. Counted by the unit, they would outweigh every GPU."""


class Scarce:
    """The generic resources of one manager's nodes. Get it with `table.derived(Scarce)`."""

    def __init__(self, table: NodeTable) -> None:
        self.sizes: dict[str, Ints] = {}
        """By family, what each node has."""
        for index, node in enumerate(table.nodes):
            for name, count in node.gres:
                if ":" not in name and 0 < count < _BULK:
                    if name not in self.sizes:
                        self.sizes[name] = np.zeros(len(table.nodes), np.int64)
                    self.sizes[name][index] = count
        self._exposed: dict[frozenset[str], Mask | None] = {}

    def exposed(self, families: frozenset[str]) -> Mask | None:
        """The nodes that have something other than these; None if there are none."""
        if families not in self._exposed:
            others = [sizes > 0 for name, sizes in self.sizes.items() if name not in families]
            self._exposed[families] = np.logical_or.reduce(others) if others else None
        return self._exposed[families]


class Stranding:
    """What one request would strand, where `level` is free."""

    def __init__(self, table: NodeTable, need: Need, level: Ints, family: str = "") -> None:
        """With a `family`, only that resource counts."""
        self._table, self._need, self._level, self._family = table, need, level, family
        self._scarce = table.derived(Scarce)
        memory = table.resources.get("memory")
        self._shared = [PROCS] if memory is None else [PROCS, memory]

    def _units(self, nodes: Ints, own: bool) -> Iterator[tuple[Ints, Ints]]:
        """What the nodes have and have free of each resource that it needs, or of each other."""
        for name, sizes in self._scarce.sizes.items():
            if (name in self._need.families) == own and self._family in ("", name):
                size, row = sizes.take(nodes), self._table.resources.get(f"gres:{name}")
                free = size if row is None else np.maximum(self._level[row].take(nodes), 0)
                yield size, np.minimum(free, size)

    def harm(self, nodes: Ints, tasks: Ints) -> Floats:
        """The units that this many tasks would strand on each node."""
        demand, capacity = self._need.demand, self._table.planner.capacity
        each, once = dict(demand.per_task), dict(demand.per_node)
        share, left = np.ones((2, len(nodes))), {}
        for row in self._shared:
            # The first row is after the job has started, and the second before.
            amounts = left[row] = np.maximum(self._level[row].take((nodes, nodes)), 0)
            taken = PLENTY if row in demand.whole else tasks * each.get(row, 0) + once.get(row, 0)
            np.maximum(amounts[0] - taken, 0, out=amounts[0])
            has = capacity[row].take(nodes)
            np.minimum(share, amounts / np.maximum(has, 1), out=share, where=has > 0)
        harm = np.zeros((2, len(nodes)))
        for size, free in self._units(nodes, own=False):
            harm += np.maximum(free - size * share, 0) + np.maximum(free - left[PROCS], 0)
        added: Floats = harm[0] - harm[1]
        return added

    def cost(self, nodes: Ints, room: Ints) -> Floats:
        """For each node, the harm for each of the tasks that it would be given."""
        request = self._need.request
        most = request.tasks_per_node or -(-request.tasks // (request.nodes or 1))
        tasks = np.minimum(np.maximum(room, 1), most)
        # Even where it strands nothing now, it might once other jobs have ended.
        exposed = self._scarce.exposed(self._need.families)
        later = 0 if exposed is None else exposed.take(nodes) * 1e-7
        cost: Floats = (self.harm(nodes, tasks) / tasks).round(6) + later
        return cost

    def harmless_room(self, nodes: Ints, room: Ints) -> Ints:
        """The part of each node's room that no free unit is owed."""
        capacity, level = self._table.planner.capacity, self._level.take(nodes, axis=1)
        owed = np.zeros(len(nodes))
        for size, free in self._units(nodes, own=False):
            np.maximum(owed, free / np.maximum(size, 1), out=owed)
        for row in self._shared:
            level[row] -= np.ceil(capacity[row].take(nodes) * owed - 1e-9).astype(np.int64)
        room = np.minimum(room, self._need.demand.room(level, nodes, capacity))
        return room - room % group if (group := self._need.request.task_group) else room

    def fullness(self, nodes: Ints) -> list[Ints]:
        """Keys for packing, the weakest first: little left free, and whole nodes last."""
        keys = [self._level[PROCS].take(nodes) >= self._table.planner.capacity[PROCS].take(nodes)]
        for size, free in self._units(nodes, own=True):
            keys += free, free >= size
        return [key.astype(np.int64) for key in keys]


def stranded_by(
    allocation: Allocation, shape: Shape, level: Ints, table: NodeTable, family: str = ""
) -> float:
    """What a whole job would strand. Any use of a node that it could harm counts for a little."""
    total, scarce = 0.0, table.derived(Scarce)
    for need in shape.needs:
        exposed = scarce.exposed(need.families)
        own = [(node, tasks) for index, node, tasks, _ in allocation if index == need.index]
        if exposed is not None and (risky := [pair for pair in own if exposed[pair[0]]]):
            nodes, tasks = np.array(risky, np.int64).T
            total += Stranding(table, need, level, family).harm(nodes, tasks).sum() + 1e-4
    return round(total, 6)
