"""What a task takes from a node, and so how many tasks a node has room for."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from wikibridge.scheduler.arrays import PLENTY, ZERO, Ints

PROCS = 0
"""Processors are the first row of every matrix of resources."""


class Demand(Struct, frozen=True, cache_hash=True, dict=True):
    """Resources are row numbers. The first of `per_task` is processors."""

    per_task: tuple[tuple[int, int], ...]
    per_node: tuple[tuple[int, int], ...] = ()
    whole: tuple[int, ...] = ()
    """Those of which it takes all that the node has."""
    most: int = 0
    """The most tasks that one node may hold; 0 for any number."""

    def room(self, level: Ints, nodes: Ints, capacity: Ints) -> Ints:
        """Count the tasks that fit on each of `nodes`; `level` has a column for each of them."""
        procs, others = self._divisors
        room: Ints = level[PROCS] if procs is None else level[PROCS] // procs
        for resource, divisor in others:
            room = np.minimum(room, level[resource] // divisor)
        for resource, amount in self.per_node:
            left = level[resource] - amount
            room = np.minimum(room, left // each) if (each := self._each(resource)) else room
            room = room * (left >= 0)
        for resource in self.whole:
            room = room * (level[resource] >= capacity[resource].take(nodes))
        return room.clip(0, self.most) if self.most else np.maximum(room, ZERO)

    @cached_property
    def _divisors(self) -> tuple[Ints | None, list[tuple[int, Ints]]]:
        """`per_task` as arrays, like `ZERO`. None stands for one processor."""
        (_, procs), *others = [(resource, np.array(n)) for resource, n in self.per_task]
        return procs if procs > 1 else None, others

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
