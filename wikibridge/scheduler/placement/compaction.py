"""Moves a job that has been placed to nodes under fewer switches, where such nodes have room."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from wikibridge.scheduler.arrays import Mask
from wikibridge.scheduler.placement.stranding import Scarce, stranded_by
from wikibridge.scheduler.placement.switches import Switches, holding_out
from wikibridge.scheduler.placement.zones import Zone
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.requests import Allocation, Match

if TYPE_CHECKING:
    from wikibridge.scheduler.placement.placer import Attempt, Placer


def compacted(
    placer: "Placer", attempt: "Attempt", zone: Zone, allocation: Allocation, unasked: bool
) -> Allocation | None:
    """Return the allocation or a more compact one, or None if the job holds out for better.

    `unasked` says to try even if the job would accept it as it is. That never costs it the nodes
    that the site prefers, and never strands more.
    """
    record, table, switches = attempt.record, placer.table, placer.table.derived(Switches)
    shape, under = record.shape, switches.under(allocation)
    if under > 1 and unasked:
        given = table.mask(share[1] for share in allocation)
        alike = placer.ranker(zone).as_good_as(given, record, attempt.start)
        masks = (table.derived(Scarce).exposed(need.families) for need in shape.needs)
        exposed = [mask for mask in masks if mask is not None]
        harm = stranded_by(allocation, shape, attempt.level, table)
        pools = [alike] if harm or not exposed else []
        pools += [alike & (given | ~np.logical_and.reduce(exposed))] if exposed else []
        for pool in pools:
            fewer = _within(placer, attempt, zone, pool, under - 1)
            if fewer and stranded_by(fewer, shape, attempt.level, table) <= harm:
                allocation, under = fewer, switches.under(fewer)
                break
    if 0 < record.job.switches < under:
        if fewer := _within(placer, attempt, zone, zone.nodes, under - 1):
            allocation, under = fewer, switches.under(fewer)
        refusal = holding_out(record.job, record.first_seen, under, attempt.start)
        if refusal and _ever_under_its_switches(placer, record):
            attempt.vetoed, attempt.held_out = True, refusal
            return None
    return allocation


def _ever_under_its_switches(placer: "Placer", record: JobRecord) -> bool:
    """Whether as few switches as it asks for would hold it, if their nodes were all up and idle."""
    idle, most = placer.on_idle_nodes(record), record.job.switches
    return any(
        # Each request's room was counted as if the others took none.
        idle.level[PROCS].compress(nodes & zone.nodes).sum() >= record.shape.procs
        for zone in placer.lasting_zones(record)
        for nodes in _choices(placer, idle, partial(_suited_in, placer, zone), most)
    )


def _suited_in(placer: "Placer", zone: Zone, match: Match) -> Mask:
    return zone.nodes & placer.suited(match)


def _choices(
    placer: "Placer", attempt: "Attempt", open_to: Callable[[Match], Mask], most: int
) -> Iterator[Mask]:
    """As `Switches.choices`, where each request may use the nodes that are `open_to` it."""
    needs, every = attempt.record.shape.needs, np.arange(len(placer.table.nodes))
    rooms = [placer.room(attempt, need, every) * open_to(need.match) for need in needs]
    named = [node for need in needs for node in placer.hosts(need) if node >= 0]
    requests = [need.request for need in needs]
    return placer.table.derived(Switches).choices(requests, rooms, named, most)


def _within(
    placer: "Placer", attempt: "Attempt", zone: Zone, pool: Mask, most: int
) -> Allocation | None:
    """Place the job on nodes of the pool, under the fewest switches up to `most`."""
    pool = pool & zone.nodes if attempt.only is None else pool & zone.nodes & attempt.only
    for nodes in _choices(placer, attempt, lambda match: pool & placer.matching(match), most):
        narrower = replace(attempt, only=nodes & pool, obstacles=None)
        if allocation := placer.allocate(narrower, zone):
            return allocation
    return None
