"""Places a job that has a `Layout`: by hosts, whose nodes may pool what one task needs.

Each task goes on a single node where it can. Those that are left then draw on several nodes of
one host, each resource from wherever it is free. Packing and grouping only narrow the nodes: the
same search is made within each host or group in turn.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from wikibridge.model import Layout
from wikibridge.scheduler.arrays import PLENTY, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Planner
from wikibridge.scheduler.planner.windows import ReservationWindow
from wikibridge.scheduler.state.requests import Allocation, Need, Shape


def within_window(level: Ints, window: ReservationWindow, start: int, planner: Planner) -> Ints:
    """Lower the level to what is left of a reservation that keeps only parts of its nodes."""
    level = level.copy()
    for place, node in enumerate(window.nodes.tolist() if window.amounts else ()):
        left = {row: int(amounts[place]) for row, amounts in (window.amounts or {}).items()}
        if left.get(PROCS, 0) < PLENTY:
            inside = [
                booking.pieces[node]
                for booking in planner.occupants[node]
                if booking.access.admitted(window.name)
                and max(booking.end, planner.now + 1) > start
            ]
            for row, amount in left.items():
                used = sum(amounts.get(row, 0) for amounts in inside)
                level[row, node] = min(level[row, node], max(amount - used, 0))
    return level


def tasks_that_fit(amounts: Sequence[tuple[int, int]], level: Ints) -> Ints:
    """For each column of the level, how many times it holds these amounts."""
    room = np.full(level.shape[1], PLENTY, np.int64)
    for row, amount in amounts:
        room = np.minimum(room, level[row] // amount)
    return room


def by_host(level: Ints, hosts: Ints) -> Ints:
    """Add up the columns of each host. The result has a column for each number up to theirs."""
    totals = np.zeros((len(level), int(hosts.max(initial=-1)) + 1), np.int64)
    for row, amounts in zip(totals, level, strict=True):
        np.add.at(row, hosts, amounts)
    return totals


class Search:
    """Looks for one job's place in a level.

    `choices` has, for each request, the nodes that it may use, the best first.
    """

    def __init__(
        self, shape: Shape, layout: Layout, level: Ints, hosts: Ints, choices: Sequence[Ints]
    ) -> None:
        self._needs, self._arrangement = shape.needs, layout.arrangement
        self._level, self._hosts, self._choices = np.maximum(level, 0), hosts, choices
        self._ranks = np.full((len(choices), len(hosts)), PLENTY, np.int64)
        for ranks, nodes in zip(self._ranks, choices, strict=True):
            ranks[nodes] = np.arange(len(nodes))
        # One request may take the only nodes that suit another, so several orders are tried.
        largest = sorted(shape.needs, key=lambda need: [-amount for _, amount in need.draws])
        particular = sorted(largest, key=lambda need: len(choices[need.index]))
        orders = [particular, largest, list(shape.needs)]
        if len(largest) > 1:
            orders.append(sorted(largest, key=self._hosts_with_room))
        self._orders = list(dict.fromkeys(map(tuple, orders)))
        self._packs = layout.arrangement == "pack" and sum(n.request.tasks for n in shape.needs) > 1

    def within(self, nodes: Ints) -> Allocation | None:
        """Place the job on some of these nodes."""
        nodes = nodes.compress(self._ranks[:, nodes].min(axis=0) < PLENTY)
        if not self._suffice(self._level.take(nodes, axis=1).sum(axis=1, keepdims=True)).all():
            return None
        for scope in self._roomy_hosts(nodes) if self._packs else [nodes]:
            for order in self._orders:
                if allocation := self._fill(scope, order):
                    return allocation
        return None

    def _hosts_with_room(self, need: Need) -> int:
        nodes = self._choices[need.index]
        totals = by_host(self._level.take(nodes, axis=1), self._hosts.take(nodes))
        return int(np.count_nonzero(tasks_that_fit(need.draws, totals)))

    def _suffice(self, totals: Ints) -> Mask:
        wanted: dict[int, int] = {}
        for need in self._needs:
            for row, amount in need.draws:
                wanted[row] = min(wanted.get(row, 0) + amount * need.request.tasks, 1 << 62)
        return tasks_that_fit(list(wanted.items()), totals) > 0

    def _roomy_hosts(self, nodes: Ints) -> Iterator[Ints]:
        hosts = self._hosts.take(nodes)
        roomy = self._suffice(by_host(self._level.take(nodes, axis=1), hosts))
        ranked = hosts.take(self._ranks[0].take(nodes).argsort(kind="stable"))
        for host in dict.fromkeys(ranked.compress(roomy.take(ranked)).tolist()):
            yield nodes.compress(hosts == host)

    def _fill(self, nodes: Ints, order: Sequence[Need]) -> Allocation | None:
        level, allocation = self._level.take(nodes, axis=1), []
        hosts, free = self._hosts.take(nodes), np.ones(len(nodes), np.bool_)
        for need in order:
            ranks = self._ranks[need.index].take(nodes)
            places = ranks.argsort(kind="stable")
            places = places.compress((ranks.take(places) < PLENTY) & free.take(places))
            part = _Part(need, level.take(places, axis=1), hosts.take(places), self._arrangement)
            if not part.place():
                return None
            used = part.used()
            for place in used.tolist():
                tasks, amounts = int(part.tasks[place]), part.amounts(place)
                allocation.append((need.index, int(nodes[places[place]]), tasks, amounts))
            level[:, places] = part.level
            if self._arrangement == "vscatter":
                free[places.take(used)] = False
            elif self._arrangement == "scatter":
                free &= ~np.isin(hosts, hosts.take(places.take(used)))
        return sorted(allocation, key=lambda share: share[0])


class _Part:
    """One request's tasks on the nodes that it may use, which are columns in order of choice."""

    def __init__(self, need: Need, level: Ints, hosts: Ints, arrangement: str) -> None:
        self._need, self._hosts, self._arrangement = need, hosts, arrangement
        self.level = level
        self.tasks = np.zeros(len(hosts), np.int64)
        self._before = level.copy()
        self._pooled: set[int] = set()

    def place(self) -> bool:
        left = self._need.request.tasks - self._place_whole()
        if left and self._arrangement != "vscatter":
            left -= self._place_pooled(left)
        return not left

    def used(self) -> Ints:
        used = self.tasks > 0
        used[list(self._pooled)] = True
        return used.nonzero()[0]

    def amounts(self, place: int) -> tuple[tuple[str, int], ...]:
        """What is taken of the node, if that is not simply its tasks' due."""
        if place not in self._pooled:
            return ()
        taken = self._before[:, place] - self.level[:, place]
        named = zip(self._need.drawn, self._need.draws, strict=True)
        return tuple((name, int(taken[row])) for name, (row, _) in named)

    def _slots(self) -> Ints:
        """How many more tasks may count as each node's own."""
        slots = tasks_that_fit(self._need.slots, self.level)
        return (
            np.minimum(slots, self._need.demand.most - self.tasks)
            if self._need.demand.most
            else slots
        )

    def _place_whole(self) -> int:
        need, wanted = self._need, self._need.request.tasks
        room = np.minimum(tasks_that_fit(need.draws, self.level), self._slots()).clip(0, wanted)
        if self._arrangement == "vscatter":
            room = np.minimum(room, 1)
        elif self._arrangement == "scatter":
            roomy = room.nonzero()[0]
            firsts = roomy.take(np.unique(self._hosts.take(roomy), return_index=True)[1])
            room = np.zeros_like(room)
            room[firsts] = 1
        self.tasks = (wanted - room.cumsum() + room).clip(0, room)
        for row, amount in (*need.draws, *need.slots):
            self.level[row] -= self.tasks * amount
        return int(self.tasks.sum())

    def _place_pooled(self, wanted: int) -> int:
        hosts, placed = self._hosts, 0
        room = tasks_that_fit(self._need.draws, by_host(self.level, hosts))
        if self._arrangement == "scatter":
            room = np.minimum(room, 1)
            room[hosts.compress(self.tasks > 0)] = 0
        for host in dict.fromkeys(hosts.compress(room.take(hosts) > 0).tolist()):
            places = (hosts == host).nonzero()[0]
            for _ in range(min(int(room[host]), wanted - placed)):
                if not self._pool(places):
                    break
                placed += 1
            if placed == wanted:
                break
        return placed

    def _pool(self, places: Ints) -> bool:
        """Draw one task from these nodes, which together have enough: first from the emptiest."""
        places = places.take((-self.level[PROCS].take(places)).argsort(kind="stable"))
        taken = np.zeros((len(self.level), len(places)), np.int64)
        for row, amount in self._need.draws:
            free = self.level[row].take(places)
            taken[row] = (amount - free.cumsum() + free).clip(0, free)
        givers = places.compress(taken.any(axis=0))
        homes = givers.compress(self._slots().take(givers) > 0)
        if not len(homes):
            return False
        self.level[:, places] -= taken
        for row, amount in self._need.slots:
            self.level[row, homes[0]] -= amount
        self.tasks[homes[0]] += 1
        self._pooled.update(givers.tolist())
        return True
