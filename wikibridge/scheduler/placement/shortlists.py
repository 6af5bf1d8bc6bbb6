"""Within a cycle nodes only fill up, so those found full need no second look."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from wikibridge.scheduler.arrays import FOREVER, Ints
from wikibridge.scheduler.placement.zones import Zone
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.state.requests import Need

if TYPE_CHECKING:
    from wikibridge.scheduler.placement.placer import Attempt, Placer

FEW_NODES = 100
"""NumPy goes through so many about as quickly as through one."""


def shortlist(
    placer: "Placer", attempt: "Attempt", need: Need, zone: Zone, by_affinity: bool
) -> tuple[Hashable, Ints]:
    """The candidates that may have room, and the key to keep fewer under, if there is one."""
    by_affinity &= attempt.start < FOREVER and bool(attempt.record.context.access.grants)
    if not attempt.obstacles:
        nodes = placer.candidates(need, zone)
        return None, _drawn_first(placer, attempt, zone, nodes) if by_affinity else nodes
    known, group = placer.shortlists, need.request.task_group
    key = (attempt.obstacles, need.match, need.demand, group, zone, by_affinity)
    if (kept := known.get(key)) is not None:
        return key, kept
    if (alike := (need.match, need.families, zone)) not in known:
        nodes = placer.candidates(need, zone)
        if len(nodes) > FEW_NODES:
            nodes = nodes.compress(placer.planner.free[PROCS].take(nodes) > 0)
        known[alike] = nodes
    if not by_affinity:
        return key, known[alike]
    if (drawn := (attempt.obstacles, alike)) not in known:
        known[drawn] = _drawn_first(placer, attempt, zone, known[alike])
    return key, known[drawn]


def _drawn_first(placer: "Placer", attempt: "Attempt", zone: Zone, nodes: Ints) -> Ints:
    return nodes.take(placer.ranker(zone).by_affinity(attempt.record, attempt.start, nodes))
