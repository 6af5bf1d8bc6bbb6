"""Finds nodes for a job, now or at the earliest time."""

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from wikibridge.scheduler.allocation import TightestInTime, built_in_choice, fixed_order
from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask
from wikibridge.scheduler.distribution import choose, fill
from wikibridge.scheduler.entries import Allocation, Entry
from wikibridge.scheduler.interfaces import NodeChoice, NodeOffer
from wikibridge.scheduler.limits import Cap
from wikibridge.scheduler.nodes import NodeTable
from wikibridge.scheduler.planner import Booking, Pieces
from wikibridge.scheduler.plugins import Plugins
from wikibridge.scheduler.shapes import Match, Need
from wikibridge.scheduler.zones import Zone, zones_of

T = TypeVar("T")
_CACHED_CELLS = 4_000_000
_LOOK_AHEAD = 8


@dataclass(slots=True)
class Attempt:
    """One try at placing a job, and what a failure showed."""

    entry: Entry
    start: int
    """FOREVER asks only whether it could fit, so preferences among nodes play no part."""
    level: Ints
    """What is free throughout its run."""
    only: Mask | None = None
    window: Hashable = None
    """Equal for the attempts of one pass that face the same holds and fences."""
    sparing: Ints | None = None
    """What is free now, and so is best left out of a later start."""
    most_tasks: int = 0
    """The most room that any zone had."""
    vetoed: bool = False
    """A plugin ruled out nodes, so the failure says nothing about other jobs."""
    throttled: tuple[Cap, int] | None = None
    """Nodes were found, but this MAXNODE forbids that many more."""


class Placer:
    def __init__(self, table: NodeTable, plugins: Plugins, *, all_up: bool = False) -> None:
        self._all_up = all_up
        self._usable = table.usable
        self.table, self.planner, self._plugins = table, table.planner, plugins
        self._choice = built_in_choice(table)
        self._versions = (-1, self.planner.fences)
        self._cache: dict[Hashable, object] = {}
        self._feasible: dict[Hashable, bool] = {}
        self._shortlists: dict[Hashable, Ints] = {}

    def refresh(self) -> None:
        """Call when anything may have come free, or holds have changed."""
        self._shortlists = {}
        if self._versions != (self.table.version, self.planner.fences):
            self._versions = (self.table.version, self.planner.fences)
            self._cache, self._feasible = {}, {}
            table = self.table
            self._usable = table.mask(table.index.values()) if self._all_up else table.usable

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if (value := self._cache.get(key)) is None:
            if len(self._cache) * (len(self.table.nodes) + 100) > _CACHED_CELLS:
                self._cache.clear()
            value = self._cache[key] = make()
        return value  # type: ignore[return-value]

    def zones(self, entry: Entry) -> list[Zone]:
        standing = entry.standing
        confinement = None if standing.confined_to is None else standing.kind
        key = (standing.lane_number, confinement, entry.shape.node_set)
        return self.cached(key, lambda: zones_of(entry, self.table))

    def suited(self, match: Match) -> Mask:
        """The nodes that meet every condition, up or not."""
        everywhere = np.ones(len(self.table.nodes), np.bool_)
        mask: Mask = np.logical_and.reduce([everywhere, *(m for _, m in match.tests(self.table))])
        return mask

    def matching(self, match: Match) -> Mask:
        return self.cached(match, lambda: self.suited(match) & self._usable)

    def candidates(self, match: Match, zone: Zone) -> Ints:
        def ranked() -> Ints:
            policy = self.table.settings.nodes.allocation
            order = self.cached(policy, lambda: fixed_order(self.table, policy))
            return order.compress((self.matching(match) & zone.nodes).take(order))

        return self.cached((match, zone), ranked)

    def attempt(self, entry: Entry, start: int, extra: Ints | None = None) -> Attempt:
        level = self.planner.available(start, start + entry.wclimit, entry.standing.access, extra)
        return Attempt(entry, start, level)

    def place(self, attempt: Attempt, closed: Container[str] = ()) -> Allocation | None:
        """Place the job in the first zone that has room, outside the closed partitions."""
        entry = attempt.entry
        end = attempt.start + entry.wclimit
        zones = self.zones(entry)
        if len(zones) > 1 and entry.shape.node_set:
            zones = self._by_fit(attempt, zones)
        for zone in zones:
            if (
                zone.not_before <= attempt.start
                and end <= zone.end_by
                and zone.partition not in closed
            ):
                if allocation := self._place_in(attempt, zone):
                    return allocation
        return None

    def _by_fit(self, attempt: Attempt, zones: list[Zone]) -> list[Zone]:
        settings, shape = self.table.settings.nodes, attempt.entry.shape
        sign = {"BESTFIT": 1, "WORSTFIT": -1}.get(settings.set_priority)
        if not sign or (shape.node_set and shape.node_set.policy == "FIRSTOF"):
            return zones

        def size(zone: Zone) -> tuple[bool, int]:
            nodes = self.candidates(shape.needs[0].match, zone)
            return not zone.preferred, sign * int(self.room(attempt, shape.needs[0], nodes).sum())

        return sorted(zones, key=size)

    def _place_in(self, attempt: Attempt, zone: Zone) -> Allocation | None:
        needs = attempt.entry.shape.needs
        if len(needs) == 1:
            shares = self._shares(attempt, needs[0], zone)
            return [(0, node, tasks) for node, tasks in shares.items()] if shares else None
        # The most particular request goes first, lest another take the only nodes that suit it.
        unused = np.ones(len(zone.nodes), np.bool_) if attempt.only is None else attempt.only.copy()
        level, allocation = attempt.level.copy(), []
        for need in sorted(needs, key=lambda need: self._latitude(need, zone)):
            only = unused if need.request.nodes else attempt.only
            part = Attempt(attempt.entry, attempt.start, level, only, sparing=attempt.sparing)
            shares = self._shares(part, need, zone)
            attempt.vetoed |= part.vetoed
            if not shares:
                return None
            for node, tasks in shares.items():
                allocation.append((need.index, node, tasks))
                unused[node] = False
                for row, amount in need.demand.amounts(tasks, node, self.planner.capacity).items():
                    level[row, node] -= amount
        return sorted(allocation, key=lambda share: share[0])

    def _latitude(self, need: Need, zone: Zone) -> tuple[bool, bool, int, int]:
        request = need.request
        suitable = len(self.candidates(need.match, zone))
        return not request.hosts, not request.nodes, suitable, -request.tasks_per_node

    def room(self, attempt: Attempt, need: Need, nodes: Ints) -> Ints:
        room = need.demand.room(attempt.level.take(nodes, axis=1), nodes, self.planner.capacity)
        if self.table.vocabulary.by_user:
            room = np.minimum(room, self._allowance(attempt, need).take(nodes))
        return room if attempt.only is None else room * attempt.only.take(nodes)

    def _allowance(self, attempt: Attempt, need: Need) -> Ints:
        """The tasks that each node's limits for one user leave to this job's."""
        table = self.table
        jobs = table.column("user jobs", lambda _, config: config.max_jobs_per_user or PLENTY)
        procs = table.column("user procs", lambda _, config: config.max_procs_per_user or PLENTY)
        if attempt.start <= self.planner.now:
            own_jobs, own_procs = self.planner.held_by(attempt.entry.standing.access.owner)
            jobs, procs = jobs - own_jobs, np.maximum(procs - own_procs, 0)
        return (procs // need.request.procs * (jobs > 0)).astype(np.int64)

    def _choices(self) -> list[NodeChoice]:
        own, planner = self._choice, self.planner
        idle = not own or (
            isinstance(own, TightestInTime) and not (planner.holds or planner.fences.all)
        )
        return self._plugins.node_choices if idle or not own else [own, *self._plugins.node_choices]

    def _shares(self, attempt: Attempt, need: Need, zone: Zone) -> dict[int, int] | None:
        request, grants, choices = (
            need.request,
            attempt.entry.standing.access.grants,
            self._choices(),
        )
        # Within a pass nodes only fill up, so those found full need no second look.
        key = attempt.window and (attempt.window, need.match, need.demand, zone)
        nodes = self._shortlists.get(key)
        if nodes is None:
            nodes = self.candidates(need.match, zone)
        elif need.plain and not (choices or grants or self._plugins.distributions):
            head = nodes[: request.tasks + _LOOK_AHEAD]
            spaces = self.room(attempt, need, head).tolist()
            if shares := fill(dict(zip(head.tolist(), spaces, strict=True)), request.tasks):
                if not spaces[0]:
                    self._shortlists[key] = nodes[next(i for i, s in enumerate(spaces) if s) :]
                return shares
        room = self.room(attempt, need, nodes)
        roomy = room.nonzero()[0]
        nodes, room = nodes.take(roomy), room.take(roomy)
        if key:
            self._shortlists[key] = nodes
        total = int(room.sum())
        attempt.most_tasks = max(attempt.most_tasks, total)
        if total < request.tasks:
            return None
        if attempt.start < FOREVER and (len(nodes) > 1 or self._plugins.node_choices):
            nodes, room = self._preferred_first(attempt, need, nodes, room, choices)
        if attempt.sparing is not None and len(nodes) > 1:
            nodes, room = self._busy_first(attempt.sparing, need, nodes, room)
        return self._distribute(attempt, need, nodes, room)

    def _preferred_first(
        self, attempt: Attempt, need: Need, nodes: Ints, room: Ints, choices: list[NodeChoice]
    ) -> tuple[Ints, Ints]:
        entry, end = attempt.entry, attempt.start + attempt.entry.wclimit
        if not choices and not entry.standing.access.grants:
            return nodes, room
        affinity = self._affinity(attempt, end)
        for choice in choices:
            offer = NodeOffer(
                entry.job,
                need.request,
                attempt.start,
                end,
                nodes,
                room,
                affinity.take(nodes),
                self.table,
            )
            if (scores := self._plugins.score_nodes(choice, offer)) is not None:
                order = (-scores).argsort(kind="stable")[: np.count_nonzero(scores > -np.inf)]
                attempt.vetoed |= len(order) < len(nodes)
                nodes, room = nodes.take(order), room.take(order)
        order = (-affinity.take(nodes)).argsort(kind="stable")
        return nodes.take(order), room.take(order)

    def _affinity(self, attempt: Attempt, end: int) -> Ints:
        affinity, fences = np.zeros(len(self.table.nodes), np.int64), self.planner.fences
        if attempt.entry.standing.access.grants:
            pull = fences.terms(attempt.entry.standing.access)[1] * (
                fences.overlap(attempt.start, end) > 0
            )
            affinity[fences.node[pull > 0]] = 1
            affinity[fences.node[pull < 0]] = -1
        return affinity

    def _busy_first(self, free: Ints, need: Need, nodes: Ints, room: Ints) -> tuple[Ints, Ints]:
        """A reservation takes as little as it can of what is idle, leaving that to backfill."""
        idle = need.demand.room(free.take(nodes, axis=1), nodes, self.planner.capacity)
        idle = np.minimum(idle, room)
        if need.plain:
            busy = room - idle
            short = need.request.tasks - int(busy.sum())
            room = busy + (short - idle.cumsum() + idle).clip(0, idle)
            order = room.nonzero()[0]
        else:
            order = (
                (idle - room).clip(-(need.request.tasks_per_node or PLENTY)).argsort(kind="stable")
            )
        return nodes.take(order), room.take(order)

    def _distribute(
        self, attempt: Attempt, need: Need, nodes: Ints, room: Ints
    ) -> dict[int, int] | None:
        request = need.request
        if need.plain:
            nodes, room = nodes[: request.tasks], room[: request.tasks]
        spaces = dict(zip(nodes.tolist(), room.tolist(), strict=True))
        shares = (
            fill(spaces, request.tasks) if need.plain else choose(request, spaces, self.hosts(need))
        )
        if shares and self._plugins.distributions and not (request.hosts or request.tasks_per_node):
            counts = self._plugins.distribute(
                attempt.entry.job, request, [spaces[n] for n in shares]
            )
            return dict(zip(shares, counts, strict=True)) if counts else shares
        return shares

    def hosts(self, need: Need) -> dict[int, int]:
        """The nodes that the request names. One that does not exist gets an index with no room."""
        named = enumerate(need.request.hosts, 1)
        return {self.table.index.get(name, -place): tasks for place, (name, tasks) in named}

    def pieces(self, entry: Entry, allocation: Allocation) -> Pieces:
        pieces: Pieces = {}
        for request, node, tasks in allocation:
            amounts = entry.shape.needs[request].demand.amounts(tasks, node, self.planner.capacity)
            for resource, amount in pieces.get(node, {}).items():
                amounts[resource] = amounts.get(resource, 0) + amount
            pieces[node] = amounts
        return pieces

    def booking(self, entry: Entry, start: int, allocation: Allocation) -> Booking:
        pieces = self.pieces(entry, allocation)
        return Booking(entry.job.id, start, start + entry.wclimit, pieces, entry.standing.access)

    def feasible(self, entry: Entry) -> bool:
        """Whether the job would fit if nothing else ran on the nodes that are up."""
        timed = self.planner.fences.endless or entry.standing.confined_to is not None
        when = (entry.wclimit, self.planner.now // 60) if timed else None
        key = (entry.shape.kind, entry.shape.sizes, entry.standing.kind, when)
        if (fits := self._feasible.get(key)) is None:
            if len(self._feasible) > 200_000:
                self._feasible.clear()
            level = self.planner.lasting(entry.wclimit, entry.standing.access)
            fits = self._feasible[key] = self.fits_anywhere(Attempt(entry, FOREVER, level))
        return fits

    def fits_anywhere(self, attempt: Attempt) -> bool:
        return any(self._place_in(attempt, zone) for zone in self.lasting_zones(attempt.entry))

    def lasting_zones(self, entry: Entry) -> Iterator[Zone]:
        """The zones that the job would wait for, and that last long enough for it."""
        for zone in self.zones(entry):
            if (
                not zone.preferred
                and max(zone.not_before, self.planner.now) + entry.wclimit <= zone.end_by
            ):
                yield zone

    def earliest(self, entry: Entry, not_before: int) -> tuple[int, Allocation] | None:
        found = [
            result
            for zone in self.lasting_zones(entry)
            if (result := self._earliest_in(entry, zone, max(not_before, zone.not_before)))
        ]
        return min(found, key=lambda result: result[0], default=None)

    def _earliest_in(self, entry: Entry, zone: Zone, start: int) -> tuple[int, Allocation] | None:
        """The sweep is exact for most requests; for the rest it is a bound to search on from."""
        for need in entry.shape.needs:
            if (bound := self._sweep(entry, need, zone, start)) is None:
                return None
            start = bound
        if result := self._at(entry, zone, start):
            return result
        later = self.planner.changes(
            zone.nodes & self.table.usable, entry.wclimit, entry.standing.access
        )
        times = later[later > start].tolist()
        position, failed = 0, -1
        while position < len(times) and not (result := self._at(entry, zone, times[position])):
            failed, position = position, max(position + 1, min(2 * position, len(times) - 1))
        while result and position - failed > 1:
            middle = (position + failed) // 2
            if sooner := self._at(entry, zone, times[middle]):
                result, position = sooner, middle
            else:
                failed = middle
        return result

    def _at(self, entry: Entry, zone: Zone, start: int) -> tuple[int, Allocation] | None:
        if start + entry.wclimit > zone.end_by:
            return None
        attempt = self.attempt(entry, start)
        attempt.sparing = self.planner.free
        allocation = self._place_in(attempt, zone)
        return (start, allocation) if allocation else None

    def _sweep(self, entry: Entry, need: Need, zone: Zone, not_before: int) -> int | None:
        request, capacity = need.request, self.planner.capacity
        most: int | Ints = request.tasks_per_node or request.tasks - max(request.nodes - 1, 0)
        least = request.tasks if request.nodes == 1 and not request.more_nodes else 0
        if request.tasks_per_node:
            least = request.tasks % request.tasks_per_node or request.tasks_per_node
        hosts = {node: tasks for node, tasks in self.hosts(need).items() if node >= 0}
        if hosts and sum(tasks for _, tasks in request.hosts) >= request.tasks:
            most, least = np.zeros(len(zone.nodes), np.int64), 0
            most[list(hosts)] = list(hosts.values())

        def room(level: Ints, nodes: Ints) -> Ints:
            fits = need.demand.room(level, nodes, capacity)
            if need.plain:
                return fits
            return np.minimum(fits, most if isinstance(most, int) else most.take(nodes)) * (
                fits >= least
            )

        usable = self.matching(need.match) & zone.nodes
        access = entry.standing.access
        return self.planner.earliest(usable, room, request.tasks, not_before, entry.wclimit, access)
