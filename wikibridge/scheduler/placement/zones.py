"""The groups of nodes that a job must stay within: partitions, reservations and node sets."""

from dataclasses import dataclass, replace

import numpy as np

from wikibridge.model import NodeSet
from wikibridge.scheduler.arrays import FOREVER, Mask
from wikibridge.scheduler.planner.windows import ReservationWindow
from wikibridge.scheduler.state.credentials import QueueClass
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import NodeTable


@dataclass(slots=True, eq=False)
class Zone:
    nodes: Mask
    partition: str
    """Empty if it spans them."""
    not_before: int = 0
    end_by: int = FOREVER
    preferred: bool = False
    """A node set that the job would like, but does not wait for."""
    window: ReservationWindow | None = None
    """The period of the reservation that it lies in."""


def partitions_of(queue_class: QueueClass, table: NodeTable) -> list[str]:
    allowed = [
        p
        for p in table.values("partition")
        if (queue_class.partitions is None or p in queue_class.partitions)
        and p not in queue_class.too_large_for
    ]
    return sorted(allowed, key=lambda name: name != queue_class.first_partition)


def zones_of(record: JobRecord, table: NodeTable) -> list[Zone]:
    """In the order in which to try them."""
    context = record.context
    names = partitions_of(context.queue_class, table)
    zones = [Zone(table.having("partition", name), name) for name in names]
    if context.queue_class.spans and zones:
        zones = [Zone(np.logical_or.reduce([zone.nodes for zone in zones]), "")]
    if context.confined_to is not None:
        zones = [
            replace(
                zone,
                nodes=zone.nodes & table.mask(window.nodes),
                not_before=window.start,
                end_by=window.end,
                window=window,
            )
            for window in table.planner.windows.all
            if context.confined_to in ("", window.name) and context.access.admitted(window.name)
            for zone in zones
        ]
    if record.shape.node_set:
        optional = not table.settings.nodes.set_delay
        within = [
            replace(zone, nodes=zone.nodes & nodes, preferred=optional)
            for nodes in _node_sets(record.shape.node_set, table)
            for zone in zones
        ]
        zones = within + zones if optional else within
    return [zone for zone in zones if zone.nodes.any()]


def _node_sets(wanted: NodeSet, table: NodeTable) -> list[Mask]:
    settings, trait = table.settings.nodes, wanted.attribute.lower()
    values = list(wanted.values or table.values(trait))
    sets = [table.having(trait, value) for value in values]
    if wanted.policy == "ANYOF":
        return [np.logical_or.reduce(sets)] if sets else []
    if wanted.attribute == "PROCSPEED":
        known = table.values(trait)
        speeds = sorted(int(value) for value in values if value in known)
        alike = [table.having(trait, str(speed)) for speed in speeds]
        reach = [
            sum(s <= slowest * (1 + settings.set_tolerance) for s in speeds) for slowest in speeds
        ]
        mixed = [np.logical_or.reduce(alike[first:last]) for first, last in enumerate(reach)]
        if wanted.policy == "ONEOF":
            # Nodes of one speed lose nothing to a slower partner.
            lossless = (
                alike if settings.set_priority == "MINLOSS" and settings.set_tolerance else []
            )
            return lossless + (mixed[::-1] if settings.set_priority == "BESTRESOURCE" else mixed)
    # Where nothing else tells the sets apart, Maui takes the last that fits.
    by_size = settings.set_priority in ("BESTFIT", "WORSTFIT")
    return sets if wanted.policy == "FIRSTOF" or by_size else sets[::-1]


def is_first_choice(zone: Zone, record: JobRecord) -> bool:
    """Whether the site or the job has said that it belongs there if there is room."""
    node_set = record.shape.node_set
    first_set = node_set is not None and node_set.policy == "FIRSTOF"
    home = zone.partition == record.context.queue_class.first_partition != ""
    return zone.preferred or first_set or (home and node_set is None)
