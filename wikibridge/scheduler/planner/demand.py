"""What a task takes from a node, and so how many tasks a node has room for."""

import numpy as np
from msgspec import Struct

from wikibridge.scheduler.arrays import PLENTY, Ints

PROCS = 0
"""Processors are the first row of every matrix of resources."""


class Demand(Struct, frozen=True, cache_hash=True):
    """Resources are row numbers. The first of `per_task` is processors."""

    per_task: tuple[tuple[int, int], ...]
    per_node: tuple[tuple[int, int], ...] = ()
    whole: tuple[int, ...] = ()
    """Those of which it takes all that the node has."""
    most: int = 0
    """The most tasks that one node may hold; 0 for any number."""

    def room(self, level: Ints, nodes: Ints, capacity: Ints) -> Ints:
        """Count the tasks that fit on each of `nodes`; `level` has a column for each of them."""
        amount = self.per_task[0][1]
        room: Ints = level[PROCS] // amount if amount > 1 else level[PROCS]
        for resource, amount in self.per_task[1:]:
            room = np.minimum(room, level[resource] // amount)
        for resource, amount in self.per_node:
            left = level[resource] - amount
            room = np.minimum(room, left // each) if (each := self._each(resource)) else room
            room = room * (left >= 0)
        for resource in self.whole:
            room = room * (level[resource] >= capacity[resource].take(nodes))
        return room.clip(0, self.most) if self.most else np.maximum(room, 0)

    def amounts(self, tasks: int, node: int, capacity: Ints) -> dict[int, int]:
        """What that many tasks take from the node."""
        taken = {}
        for resource, amount in self.per_task:
            # A manager may report a job that no node could hold.
            taken[resource] = amount * tasks if amount * tasks < PLENTY else PLENTY
        for resource, amount in self.per_node:
            taken[resource] = taken.get(resource, 0) + amount
        for resource in self.whole:
            taken[resource] = max(taken.get(resource, 0), int(capacity[resource, node]))
        return taken

    def _each(self, resource: int) -> int:
        return dict(self.per_task).get(resource, 0)
