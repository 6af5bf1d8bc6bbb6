"""Hosts that consist of several nodes, as jobs with a `Layout` see them."""

import numpy as np

from wikibridge.model import Layout
from wikibridge.scheduler.arrays import Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Pieces
from wikibridge.scheduler.state.nodes import SIZES, NodeTable

SHARED, OWN_NODE, OWN_HOST = range(3)
_EXCLUSIONS = {"": SHARED, "excl": OWN_NODE, "exclhost": OWN_HOST}


def is_divisible(resource: str) -> bool:
    """Whether one task may draw its amount from several nodes of a host."""
    return resource in SIZES or resource.startswith("gres:")


def host_numbers(table: NodeTable) -> Ints:
    """For each node, a number below the count of nodes that only its host's nodes have."""
    numbers: dict[tuple[str, str], int] = {}
    column = table.column(
        "host", lambda n, _: numbers.setdefault((n.host, "" if n.host else n.name), len(numbers))
    )
    return column.astype(np.int64)


def exclusions(layout: Layout, table: NodeTable) -> Ints:
    """For each node, what the job keeps to itself if it uses that node."""
    name = f"exclusion {layout.sharing}"
    return table.column(name, lambda n, _: _EXCLUSIONS[layout.excludes(n.sharing)]).astype(np.int64)


def open_nodes(layout: Layout, table: NodeTable, level: Ints) -> Mask:
    """The nodes that no reservation closes, and that are idle enough for the job's exclusion."""
    wanted = exclusions(layout, table)
    usable: Mask = level[PROCS] >= 0
    if wanted.any():
        hosts = host_numbers(table)
        in_use = (level < table.planner.capacity).any(axis=0) & table.present
        host_in_use = np.bincount(hosts, in_use, len(hosts)).take(hosts) > 0
        usable &= ~np.where(wanted == OWN_HOST, host_in_use, in_use & (wanted == OWN_NODE))
    return usable


def add_exclusion(pieces: Pieces, layout: Layout, table: NodeTable) -> None:
    """Make a job's pieces cover the whole of each node and host that it keeps to itself."""
    wanted, capacity = exclusions(layout, table), table.planner.capacity
    whole = [node for node in pieces if wanted[node]]
    if owners := [node for node in whole if wanted[node] == OWN_HOST]:
        hosts = host_numbers(table)
        whole += (np.isin(hosts, hosts[owners]) & table.present).nonzero()[0].tolist()
    rows = [row for name, row in table.resources.items() if name == "jobs" or is_divisible(name)]
    for node in whole:
        amounts = pieces.setdefault(node, {})
        for row in rows:
            amounts[row] = max(amounts.get(row, 0), int(capacity[row, node]))


def groups_of(layout: Layout, table: NodeTable) -> list[Ints]:
    """The nodes of each group that the job may stay within, the smallest first."""
    groups = []
    for name in layout.groups:
        features = [each for each in table.values("feature") if each.startswith(f"{name}=")]
        named = [np.array(table.with_trait("feature", each), np.int64) for each in features]
        groups += named
        if layout.ungrouped:
            rest = table.present.copy()
            rest[np.concatenate([np.zeros(0, np.int64), *named])] = False
            groups += [rest.nonzero()[0]] if rest.any() else []
    return sorted(groups, key=lambda nodes: int(table.planner.capacity[PROCS].take(nodes).sum()))
