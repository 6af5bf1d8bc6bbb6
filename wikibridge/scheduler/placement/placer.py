"""Finds nodes for a job at a given time."""

from collections.abc import Callable, Container, Hashable, Iterator
from typing import TypeVar, TypeVarTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.model import Layout
from wikibridge.scheduler.arrays import FOREVER, PLENTY, Ints, Mask
from wikibridge.scheduler.interfaces import Running
from wikibridge.scheduler.placement.compaction import compacted
from wikibridge.scheduler.placement.layouts import Search, tasks_that_fit, within_window
from wikibridge.scheduler.placement.patience import refusal_to_strand, stranding_wait, unexposed
from wikibridge.scheduler.placement.ranking import Ranker, busy_first
from wikibridge.scheduler.placement.shortlists import FEW_NODES, shortlist
from wikibridge.scheduler.placement.stranding import Offer, Scarce, stranded_by
from wikibridge.scheduler.placement.zones import Zone, is_first_choice, zones_of
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking, Vacancy
from wikibridge.scheduler.policy.distribution import choose, fill
from wikibridge.scheduler.policy.node_choice import fixed_order
from wikibridge.scheduler.policy.plugins import Plugins
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.hosts import groups_of, host_numbers, open_nodes
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable
from wikibridge.scheduler.state.requests import Allocation, Match, Need, Shape
from wikibridge.scheduler.state.usage import Cap

T = TypeVar("T")
A = TypeVarTuple("A")
_CACHED_CELLS = 4_000_000


class Attempt(Struct, gc=False):
    """One try at placing a job, and what a failure showed."""

    record: JobRecord
    start: int
    """FOREVER asks only whether it could fit, so preferences among nodes play no part."""
    level: Ints
    """What is free throughout its run."""
    only: Mask | None = None
    obstacles: Hashable = None
    """Equal for the attempts of one cycle that face the same reservations."""
    sparing: Ints | None = None
    """What is free now, and so is best left out of a later start."""
    most_tasks: int = 0
    """The most room that any zone had."""
    vetoed: bool = False
    """A plugin or the job ruled out nodes, so the failure says nothing about other jobs."""
    held_out: Refusal | None = None
    """Nodes were found, but for now the job waits for ones that strand less or lie closer."""
    patient: bool = True
    """False sets STRANDINGWAIT aside."""
    short_of_quota: bool = False
    """No node is on offer, since too little of a licence or the like is free."""
    throttled: tuple[Cap, int] | None = None
    """Nodes were found, but this MAXNODE or MAXGRES forbids that many more."""
    late: int = 0
    """It must end in time even if it starts this much later."""


class Placer:
    def __init__(
        self, table: NodeTable, plugins: Plugins, running: Running, *, all_up: bool = False
    ) -> None:
        self._all_up = all_up
        self._usable = table.usable
        self.table, self.planner, self._plugins = table, table.planner, plugins
        usual, partitions = table.settings.nodes.allocation, table.settings.partitions
        self._rankers = {
            name: Ranker(table, plugins, running, policy)
            for name, policy in [("", usual), *((n, p.allocation) for n, p in partitions.items())]
            if policy
        }
        self._compacts = table.settings.queue.policy == "RECOMMENDED"
        self.stranding_wait = stranding_wait(table.settings, bool(plugins.choose_nodes))
        self._versions = (-1, self.planner.windows)
        self._cache: dict[Hashable, object] = {}
        self._feasible: dict[Hashable, bool] = {}
        self.shortlists: dict[Hashable, Ints] = {}
        """What `shortlist` keeps."""
        self._spans: dict[tuple[int, int, int], tuple[int, int]] = {}

    def snapshot(self, table: NodeTable, running: Running) -> "Placer":
        """Return a placer for a snapshot of the table. The two share what they find out."""
        twin = Placer(table, self._plugins, running)
        twin._versions, twin._cache, twin._feasible = self._versions, self._cache, self._feasible
        return twin

    def refresh(self) -> None:
        """Call when anything may have come free, or job reservations have changed."""
        self.shortlists, self._spans = {}, {}
        if self._versions != (self.table.version, self.planner.windows):
            self._versions = (self.table.version, self.planner.windows)
            self._cache, self._feasible = {}, {}
            table = self.table
            self._usable = table.present if self._all_up else table.usable

    def cached(self, key: Hashable, make: Callable[[*A], T], *arguments: *A) -> T:
        if (value := self._cache.get(key)) is None:
            if len(self._cache) * (len(self.table.nodes) + 100) > _CACHED_CELLS:
                self._cache.clear()
            value = self._cache[key] = make(*arguments)
        return value  # type: ignore[return-value]

    def zones(self, record: JobRecord) -> list[Zone]:
        context = record.context
        confinement = None if context.confined_to is None else context.kind
        key = (context.queue_class, confinement, record.shape.node_set)
        return self.cached(key, zones_of, record, self.table)

    def suited(self, match: Match) -> Mask:
        """The nodes that meet every condition, up or not."""
        everywhere = np.ones(len(self.table.nodes), np.bool_)
        mask: Mask = np.logical_and.reduce([everywhere, *(m for _, m in match.tests(self.table))])
        return mask

    def matching(self, match: Match) -> Mask:
        return self.cached(match, lambda: self.suited(match) & self._usable)

    def suitable(self, record: JobRecord) -> Mask:
        """The nodes that are up, and on which some task of the job might go."""
        within = np.logical_or.reduce([self.table.mask(()), *(z.nodes for z in self.zones(record))])
        matching = np.logical_or.reduce([self.matching(need.match) for need in record.shape.needs])
        mask: Mask = within & matching
        return mask

    def ranker(self, zone: Zone) -> Ranker:
        return self._rankers.get(zone.partition) or self._rankers[""]

    def candidates(self, need: Need, zone: Zone) -> Ints:
        """The nodes that suit the request. Those where it might strand something come last."""

        def ranked() -> Ints:
            policy = self.ranker(zone).policy
            order = self.cached(policy, lambda: fixed_order(self.table, policy))
            order = order.compress((self.matching(need.match) & zone.nodes).take(order))
            if (exposed := self.table.derived(Scarce).exposed(need.families)) is not None:
                order = order.take(exposed.take(order).argsort(kind="stable"))
            return order

        return self.cached((need.match, need.families, zone), ranked)

    def attempt(
        self, record: JobRecord, start: int, vacancy: Vacancy | None = None, late: int = 0
    ) -> Attempt:
        """A start now is planned on the job's duration, and a later one on its limit.

        It must clear the reservation windows even if it starts `late` seconds after that.
        """
        planner, limit = self.planner, start + record.wclimit + late
        end = start + record.duration if start <= planner.now else limit
        if record.job.quotas and planner.quotas.shortage(
            record.job.quotas, planner.now, start, end
        ):
            return Attempt(record, start, planner.free, self.table.mask(()), short_of_quota=True)
        level = planner.available(start, end, record.context.access, vacancy, limit)
        return Attempt(record, start, level, late=late)

    def shortest_alike(self, record: JobRecord) -> tuple[int, int]:
        """The least duration and limit of a job that, starting now, would fare as this one does."""
        context, duration, wclimit = record.context, record.duration, record.wclimit
        if (span := self._spans.get(key := (context.kind, duration, wclimit))) is None:
            if context.confined_to is None:
                duration, wclimit = self.planner.shortest_alike(duration, wclimit, context.access)
            # Unless a plugin plans durations they are the limits, and one comparison is enough.
            span = (duration, wclimit) if self._plugins.durations else (0, max(duration, wclimit))
            self._spans[key] = span
        return span

    def on_idle_nodes(self, record: JobRecord) -> Attempt:
        """A try as if no job ran, beside the reservations that this one can never get past."""
        return Attempt(record, FOREVER, self.planner.lasting(record.wclimit, record.context.access))

    def place(self, attempt: Attempt, closed: Container[str] = ()) -> Allocation | None:
        """Place the job in the first zone that has room, outside the closed partitions."""
        if (prefer := attempt.record.job.prefer) and attempt.start <= self.planner.now:
            for features in prefer:
                only = self.matching(Match((features,)))
                only = only if attempt.only is None else only & attempt.only
                if allocation := self._place(replace(attempt, only=only, obstacles=None), closed):
                    return allocation
        return self._place(attempt, closed)

    def _place(self, attempt: Attempt, closed: Container[str]) -> Allocation | None:
        record = attempt.record
        end = attempt.start + attempt.late + record.wclimit
        zones, shape = self.zones(record), record.shape
        if len(zones) > 1 and shape.node_set:
            zones = self._by_fit(attempt, zones)
        best, least = None, 0.0
        for zone in zones:
            in_time = zone.not_before <= attempt.start and end <= zone.end_by
            if in_time and zone.partition not in closed:
                if allocation := self.place_in(attempt, zone):
                    if len(zones) == 1 or (not best and is_first_choice(zone, record)):
                        return allocation
                    # Another zone may have room where it strands less.
                    if not (harm := stranded_by(allocation, shape, attempt.level, self.table)):
                        return allocation
                    if not best or harm < least:
                        best, least = allocation, harm
        return best

    def _by_fit(self, attempt: Attempt, zones: list[Zone]) -> list[Zone]:
        settings, shape = self.table.settings.nodes, attempt.record.shape
        sign = {"BESTFIT": 1, "WORSTFIT": -1}.get(settings.set_priority)
        if not sign or (shape.node_set and shape.node_set.policy == "FIRSTOF"):
            return zones

        def size(zone: Zone) -> tuple[bool, int]:
            nodes = self.candidates(shape.needs[0], zone)
            return not zone.preferred, sign * int(self.room(attempt, shape.needs[0], nodes).sum())

        return sorted(zones, key=size)

    def place_in(self, attempt: Attempt, zone: Zone) -> Allocation | None:
        allocation = self.allocate(attempt, zone)
        if not allocation or attempt.start == FOREVER:
            return allocation
        if self.stranding_wait and (refusal := refusal_to_strand(self, attempt, allocation)):
            attempt.held_out = refusal
            return None
        if len(allocation) == 1:
            return allocation
        now = attempt.start <= self.planner.now
        unasked = self._compacts and now and not self._plugins.choose_nodes
        if unasked or attempt.record.job.switches:
            return compacted(self, attempt, zone, allocation, unasked)
        return allocation

    def allocate(self, attempt: Attempt, zone: Zone) -> Allocation | None:
        """Share the job out in the zone, whatever the switches."""
        needs = attempt.record.shape.needs
        if layout := attempt.record.shape.layout:
            return self._lay_out(attempt, layout, zone)
        if len(needs) == 1:
            shares = self._shares(attempt, needs[0], zone)
            return [(0, node, tasks, ()) for node, tasks in shares.items()] if shares else None
        # The most particular request goes first, lest another take the only nodes that suit it.
        unused = np.ones(len(zone.nodes), np.bool_) if attempt.only is None else attempt.only.copy()
        level, allocation = attempt.level.copy(), []
        for need in sorted(needs, key=lambda need: self._latitude(need, zone)):
            only = unused if need.request.nodes or need.request.task_group else attempt.only
            part = Attempt(attempt.record, attempt.start, level, only, sparing=attempt.sparing)
            shares = self._shares(part, need, zone)
            attempt.vetoed |= part.vetoed
            if not shares:
                return None
            for node, tasks in shares.items():
                allocation.append((need.index, node, tasks, ()))
                unused[node] = False
                for row, amount in need.demand.amounts(tasks, node, self.planner.capacity).items():
                    level[row, node] -= amount
        return sorted(allocation, key=lambda share: share[0])

    def _latitude(self, need: Need, zone: Zone) -> tuple[bool, bool, int, int]:
        request = need.request
        suitable = len(self.candidates(need, zone))
        each = request.tasks_per_node or request.task_group
        return not request.hosts, not (request.nodes or request.task_group), suitable, -each

    def _lay_out(self, attempt: Attempt, layout: Layout, zone: Zone) -> Allocation | None:
        shape, level = attempt.record.shape, attempt.level
        # A failure shows only that this many tasks do not fit.
        attempt.most_tasks = max(attempt.most_tasks, shape.sizes.tasks - 1)
        usable = open_nodes(layout, self.table, level)
        if attempt.only is not None:
            usable &= attempt.only
        if zone.window:
            level = within_window(level, zone.window, attempt.start, self.planner)
        if once := shape.once:
            level = level.copy()
            for row, amount in once.items():
                level[row] -= amount
                usable &= level[row] >= 0
        if self.table.vocabulary.by_user:
            jobs, procs = self._left_to_user(attempt)
            level, usable = level.copy(), usable & (jobs > 0)
            level[PROCS] = np.minimum(level[PROCS], procs)
        choices = [self._choices(attempt, need, zone, usable, level) for need in shape.needs]
        search = Search(shape, layout, level, host_numbers(self.table), choices)
        scopes = self.cached((shape, zone), lambda: self._scopes(shape, layout, zone))
        return next(filter(None, map(search.within, scopes)), None)

    def _choices(self, attempt: Attempt, need: Need, zone: Zone, usable: Mask, level: Ints) -> Ints:
        """The nodes that a request with a layout may draw on, the best first."""
        nodes, ranker = self.candidates(need, zone), self.ranker(zone)
        nodes = nodes.compress(usable.take(nodes))
        matters = ranker.matters(attempt.record, need) or ranker.exposes(need, nodes[-1:])
        if len(nodes) and attempt.start < FOREVER and matters:
            room = tasks_that_fit(need.draws, level.take(nodes, axis=1)).clip(1, need.request.tasks)
            ranked = ranker.rank(attempt.record, need, attempt.start, level, (nodes, room))[0]
            attempt.vetoed |= len(ranked) < len(nodes)
            nodes = ranked
        if attempt.sparing is not None:
            nodes = nodes.take(attempt.sparing[PROCS].take(nodes).argsort(kind="stable"))
        return nodes

    def _scopes(self, shape: Shape, layout: Layout, zone: Zone) -> list[Ints]:
        """The sets of nodes that a job with a layout must stay within, in the order to try them."""
        table, anywhere = self.table, [zone.nodes.nonzero()[0]]
        if not layout.groups:
            return anywhere
        groups = self.cached(layout, lambda: groups_of(layout, table))
        within = zone.nodes & table.present
        suited = [(self.suited(need.match) & within).nonzero()[0] for need in shape.needs]
        # As in OpenPBS, only a group's resources and number of nodes say whether it is too small.
        idle = Search(shape, Layout(), self.planner.capacity, host_numbers(table), suited)
        large = (nodes for nodes in groups if len(nodes) >= shape.totals.nodes)
        return anywhere if layout.outgrows_groups and not any(map(idle.within, large)) else groups

    def room(self, attempt: Attempt, need: Need, nodes: Ints) -> Ints:
        room = need.demand.room(attempt.level.take(nodes, axis=1), nodes, self.planner.capacity)
        if self.table.vocabulary.by_user:
            room = np.minimum(room, self._allowance(attempt, need).take(nodes))
        if group := need.request.task_group:
            room = room - room % group
        return room if attempt.only is None else room * attempt.only.take(nodes)

    def _allowance(self, attempt: Attempt, need: Need) -> Ints:
        """The tasks that each node's limits for one user leave to this job's."""
        jobs, procs = self._left_to_user(attempt)
        return procs // need.request.procs * (jobs > 0)

    def _left_to_user(self, attempt: Attempt) -> tuple[Ints, Ints]:
        table = self.table
        jobs = table.column("user jobs", lambda _, config: config.max_jobs_per_user or PLENTY)
        procs = table.column("user procs", lambda _, config: config.max_procs_per_user or PLENTY)
        if attempt.start <= self.planner.now:
            own_jobs, own_procs = self.planner.held_by(attempt.record.context.access.owner)
            jobs, procs = jobs - own_jobs, np.maximum(procs - own_procs, 0)
        return jobs.astype(np.int64), procs.astype(np.int64)

    def _shares(self, attempt: Attempt, need: Need, zone: Zone) -> dict[int, int] | None:
        record, ranker = attempt.record, self.ranker(zone)
        reorders = ranker.goes_beyond_affinity(need)
        unranked = attempt.start == FOREVER
        if attempt.sparing is None and (unranked or not reorders) and self._fills_in_turn(need):
            # Stranding only sends some nodes to the back, and mostly the job does not get to them.
            shares = self._in_turn(attempt, need, zone)
            if unranked or not (shares and ranker.exposes(need, shares)):
                return shares
        if not (offer := self._offer(attempt, need, zone, by_affinity=False)):
            return None
        if unranked or (len(offer[0]) == 1 and not self._plugins.choose_nodes):
            return self._distribute(attempt, need, *offer)
        ranks = ranker if reorders or record.context.access.grants else None
        if not ranker.exposes(need, offer[0][-1:]):
            return self._take_best(attempt, need, offer, ranks)
        for part in ranker.harmless(record, need, attempt.start, attempt.level, offer):
            if shares := self._take_best(attempt, need, part, ranks):
                return shares
        return self._take_best(attempt, need, offer, ranker)

    def _fills_in_turn(self, need: Need) -> bool:
        """Whether it takes the first nodes that have room, whatever the later ones have."""
        return (need.plain and not self._plugins.distributions) or need.equal_shares

    def _in_turn(self, attempt: Attempt, need: Need, zone: Zone) -> dict[int, int] | None:
        """Mostly the first few nodes will do, and often the very first that has room."""
        tasks, (key, nodes) = need.request.tasks, shortlist(self, attempt, need, zone, True)
        head = nodes[: (need.request.nodes or tasks) + FEW_NODES]
        room = self.room(attempt, need, head)
        if len(roomy := room.nonzero()[0]):
            if (first := roomy.item(0)) and key:
                self.shortlists[key] = nodes[first:]
            if need.plain and room.item(first) >= tasks:
                return {head.item(first): tasks}
            if shares := self._distribute(attempt, need, head.take(roomy), room.take(roomy)):
                return shares
        if len(head) == len(nodes):
            attempt.most_tasks = max(attempt.most_tasks, sum(room.tolist()))
            return None
        offer = self._offer(attempt, need, zone, by_affinity=True)
        return self._distribute(attempt, need, *offer) if offer else None

    def _offer(self, attempt: Attempt, need: Need, zone: Zone, by_affinity: bool) -> Offer | None:
        """The candidates that have room, if that is enough in all."""
        tasks, (key, nodes) = need.request.tasks, shortlist(self, attempt, need, zone, by_affinity)
        room = self.room(attempt, need, nodes)
        if len(roomy := room.nonzero()[0]) < len(nodes):
            nodes, room = nodes.take(roomy), room.take(roomy)
        if key:
            self.shortlists[key] = nodes
        # Each of the nodes holds a task at least.
        total = tasks if len(nodes) >= tasks else sum(room.tolist())
        attempt.most_tasks = max(attempt.most_tasks, total)
        return (nodes, room) if total >= tasks else None

    def _take_best(
        self, attempt: Attempt, need: Need, offer: Offer, ranker: Ranker | None
    ) -> dict[int, int] | None:
        nodes, room = offer
        if ranker:
            nodes, room = ranker.rank(attempt.record, need, attempt.start, attempt.level, offer)
            attempt.vetoed |= len(nodes) < len(offer[0])
        if attempt.sparing is not None and len(nodes) > 1:
            free = attempt.sparing.take(nodes, axis=1)
            idle = need.demand.room(free, nodes, self.planner.capacity)
            nodes, room = busy_first(need, nodes, room, np.minimum(idle, room))
        return self._distribute(attempt, need, nodes, room)

    def _distribute(
        self, attempt: Attempt, need: Need, nodes: Ints, room: Ints
    ) -> dict[int, int] | None:
        request = need.request
        if need.plain:
            nodes, room = nodes[: request.tasks], room[: request.tasks]
        elif need.equal_shares:
            enough = (room >= request.tasks_per_node).nonzero()[0][: request.nodes]
            nodes, room = nodes.take(enough), room.take(enough)
        spaces = dict(zip(nodes.tolist(), room.tolist(), strict=True))
        if request.task_group:
            return fill(spaces, request.tasks)
        if need.plain:
            shares = fill(spaces, request.tasks)
        else:
            shares = choose(request, spaces, self.hosts(need))
        if shares and self._plugins.distributions and not (request.hosts or request.tasks_per_node):
            chosen = [spaces[node] for node in shares]
            if counts := self._plugins.distribute(attempt.record.job, request, chosen):
                return dict(zip(shares, counts, strict=True))
        return shares

    def names_only_full_nodes(self, record: JobRecord) -> bool:
        """A quick test, since each job that names its nodes is of a kind of its own."""
        request = record.shape.needs[0].request
        if not request.hosts or request.other_hosts or not request.procs:
            return False
        free, index = self.planner.free[PROCS], self.table.index
        return not any(free[index[name]] > 0 for name, _ in request.hosts if name in index)

    def hosts(self, need: Need) -> dict[int, int]:
        """The nodes that the request names. One that does not exist gets an index with no room."""
        named = enumerate(need.request.hosts, 1)
        return {self.table.index.get(name, -place): tasks for place, (name, tasks) in named}

    def booking(self, record: JobRecord, start: int, allocation: Allocation) -> Booking:
        pieces = record.shape.pieces(allocation, self.table, start)
        return record.booking(start, start + record.wclimit, pieces)

    def feasible(self, record: JobRecord, harmless: bool = False) -> bool:
        """Whether the job would fit if nothing else ran on the nodes that are up.

        `harmless` leaves out the nodes on which it could strand something.
        """
        planner, context = self.planner, record.context
        obstacles = planner.windows.obstacles(planner.now, record.wclimit, context.access)
        # The period of its own reservation runs out by the second.
        when = None if context.confined_to is None else (record.wclimit, planner.now)
        key = (record.shape.kind, record.shape.sizes, context.kind, obstacles, when, harmless)
        if (fits := self._feasible.get(key)) is None:
            if len(self._feasible) > 200_000:
                self._feasible.clear()
            levels = map(planner.capacity_beside, obstacles)
            only = unexposed(record, self.table) if harmless else None
            fits = any(self.place_anywhere(Attempt(record, FOREVER, each, only)) for each in levels)
            self._feasible[key] = fits
        return fits

    def length_matters(self, record: JobRecord) -> bool:
        """Whether a shorter job might be feasible where this one is not."""
        return self.planner.windows.lasting or record.context.confined_to is not None

    def place_anywhere(self, attempt: Attempt) -> Allocation | None:
        """In any zone that the job would wait for, whenever that opens."""
        placed = (self.place_in(attempt, zone) for zone in self.lasting_zones(attempt.record))
        return next(filter(None, placed), None)

    def lasting_zones(self, record: JobRecord) -> Iterator[Zone]:
        """The zones that the job would wait for, and that last long enough for it."""
        for zone in self.zones(record):
            start = max(zone.not_before, self.planner.now)
            if not zone.preferred and start + record.wclimit <= zone.end_by:
                yield zone
