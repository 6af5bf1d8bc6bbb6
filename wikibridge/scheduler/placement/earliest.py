"""Finds the first time at which a job would fit, if every job runs to its limit."""

from collections.abc import Callable
from functools import partial

import numpy as np

from wikibridge.scheduler.arrays import Ints
from wikibridge.scheduler.placement.patience import patient_until
from wikibridge.scheduler.placement.placer import Attempt, Placer
from wikibridge.scheduler.placement.switches import holds_out_until
from wikibridge.scheduler.placement.zones import Zone
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Booking
from wikibridge.scheduler.planner.search import Search
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Allocation, Need, most_on_a_node

PlaceIn = Callable[[Attempt, Zone], Allocation | None]


def earliest(
    placer: Placer,
    record: JobRecord,
    not_before: int,
    allowed: Callable[[str], bool] = lambda _: True,
    place_in: PlaceIn | None = None,
    likely: int = 0,
) -> Booking | None:
    """`allowed` says in which partitions to look, and `place_in` replaces the placer's own.

    A `likely` start may save the search, and makes no other difference.
    """
    place_in = place_in or placer.place_in
    zones = [zone for zone in placer.lasting_zones(record) if allowed(zone.partition)]
    if len(zones) == 1 and likely > max(not_before, zones[0].not_before):
        if _too_few_procs(placer, record, until=likely):
            if found := _at(placer, record, zones[0], place_in, likely):
                return found
    bookings = (_earliest_in(placer, record, zone, not_before, place_in) for zone in zones)
    return min(filter(None, bookings), key=lambda booking: booking.start, default=None)


def _too_few_procs(placer: Placer, record: JobRecord, until: int) -> bool:
    """Whether all the nodes together have too few free at every time before then."""
    most = placer.table.free_procs() + placer.planner.procs_freed_before(until)
    return not record.shape.layout and most < record.shape.procs


def _earliest_in(
    placer: Placer, record: JobRecord, zone: Zone, start: int, place_in: PlaceIn
) -> Booking | None:
    """The sweep is exact for most requests; for the rest it is a bound to search on from."""
    start, at = max(start, zone.not_before), partial(_at, placer, record, zone, place_in)
    for need in record.shape.needs:
        if (bound := _sweep(placer, record, need, zone, start)) is None:
            return None
        start = bound
    if found := at(start):
        return found
    usable = zone.nodes & placer.table.usable
    later = Search(placer.planner, record.wclimit, record.context.access).changes(usable)
    later = np.union1d(
        later, np.fromiter(placer.planner.quotas.changes(record.job.quotas), np.int64)
    )
    deadlines = holds_out_until(record.job, record.first_seen), patient_until(placer, record)
    later = np.union1d(later, deadlines)
    times = later[later > start].tolist()
    # Stride ahead to some time that works, then bisect back.
    position, failed = 0, -1
    while position < len(times) and not (found := at(times[position])):
        failed, position = position, max(position + 1, min(2 * position, len(times) - 1))
    while found and position - failed > 1:
        middle = (position + failed) // 2
        if sooner := at(times[middle]):
            found, position = sooner, middle
        else:
            failed = middle
    return found


def _at(
    placer: Placer, record: JobRecord, zone: Zone, place_in: PlaceIn, start: int
) -> Booking | None:
    if start + record.wclimit > zone.end_by:
        return None
    attempt = placer.attempt(record, start)
    attempt.sparing = placer.planner.free
    allocation = place_in(attempt, zone)
    return placer.booking(record, start, allocation) if allocation else None


def _sweep(
    placer: Placer, record: JobRecord, need: Need, zone: Zone, not_before: int
) -> int | None:
    planner = placer.planner
    least, most = (0, 0) if need.plain else _useful_room(placer, need)

    def room(level: Ints, nodes: Ints) -> Ints:
        if record.shape.layout:
            procs: Ints = np.maximum(level[PROCS], 0)
            return procs
        fits = need.demand.room(level, nodes, planner.capacity)
        if group := need.request.task_group:
            return fits - fits % group
        if need.plain:
            return fits
        useful = np.minimum(fits, most if isinstance(most, int) else most.take(nodes))
        return useful * (fits >= least)

    usable, tasks = placer.matching(need.match) & zone.nodes, need.request.tasks
    # A task with a layout may span nodes, so only the sum of their processors tells anything.
    if record.shape.layout and not (tasks := tasks * dict(need.draws).get(PROCS, 0)):
        return not_before
    search = Search(planner, record.wclimit, record.context.access)
    return search.earliest(usable, room, tasks, not_before)


def _useful_room(placer: Placer, need: Need) -> tuple[int, int | Ints]:
    """The fewest and the most of the request's tasks that a node could be given."""
    request, hosts = need.request, placer.hosts(need)
    if hosts and sum(hosts.values()) >= request.tasks:
        most = np.zeros(len(placer.table.nodes), np.int64)
        for node, tasks in hosts.items():
            if node >= 0:
                most[node] = tasks
        return 0, most
    if each := request.tasks_per_node:
        return request.tasks % each or each, each
    alone = request.nodes == 1 and not request.more_nodes and len(hosts) <= 1
    return request.tasks if alone else 0, most_on_a_node(request)
