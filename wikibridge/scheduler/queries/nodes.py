"""Nodes, as `checknode` and `diagnose -n` describe them."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from wikibridge.control.views import NodeRow, NodeUse, Resource
from wikibridge.model.gres import common_name, with_totals
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.queries.dry_run import DryRuns
from wikibridge.scheduler.results import SchedulerError
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.nodes import DEFAULT_PARTITION, SIZES


def node_rows(dry_runs: DryRuns, now: int, only: str = "") -> Iterator[NodeRow]:
    """The scheduler may be used between one row and the next. `only` may lack its domain."""
    found = False
    for name in list(dry_runs.clusters):
        if not (cluster := dry_runs.clusters.get(name)):
            continue
        explainer = dry_runs.of(cluster, now)
        cluster, reserved = explainer.snapshot, explainer.dry_run.reserved.values()
        table, planner = cluster.table, cluster.planner
        claims = np.zeros(len(table.nodes), np.int64)
        for window in planner.windows.all:
            claims[window.nodes] += 1
        for booking in reserved:
            claims[list(booking.pieces)] += 1
        free_gpus = table.gpus(planner.free)
        for node, index in list(table.index.items()):
            if not only or only in (node, node.partition(".")[0]):
                found = True
                yield _row(cluster, index, int(claims[index]), int(free_gpus[index]))
    if only and not found:
        raise SchedulerError(f"there is no node {only}")


def _resource(cluster: Cluster, index: int, name: str, configured: int) -> Resource:
    """The planner has no row for a resource until some job needs it."""
    table, planner = cluster.table, cluster.planner
    if (row := table.resources.get(name)) is None:
        seen = getattr(table.nodes[index], f"free_{name}", None)
        dedicated, free = 0, configured if seen is None else seen
    else:
        dedicated, free = planner.booked(row, index), int(planner.free[row, index])
    return Resource(configured, dedicated, max(free, 0) if table.usable[index] else 0)


def _row(cluster: Cluster, index: int, claims: int, free_gpus: int) -> NodeRow:
    node, occupants = cluster.table.nodes[index], cluster.planner.occupants[index]
    resources = {name: _resource(cluster, index, name, getattr(node, name)) for name in SIZES}
    for name, count in node.gres:
        resources.setdefault(name, _resource(cluster, index, f"gres:{name}", count))
    state, procs = node.state.value, resources["procs"]
    if node.state.usable and procs.dedicated:
        state = "Running" if procs.available else "Busy"
    gpus = Resource(node.gpus, node.gpus - free_gpus, free_gpus * node.state.usable)
    rests_until = cluster.calendar.backing_off.get(node.name, 0)
    return NodeRow(
        name=node.name,
        manager=cluster.name,
        state=state,
        resources=resources,
        speed=node.speed,
        load=node.load,
        os=node.os,
        arch=node.arch,
        partition=node.partition or DEFAULT_PARTITION,
        node_type=cluster.table.configs[index].node_type,
        features=sorted(node.features),
        networks=sorted(node.networks),
        classes={n: _resource(cluster, index, f"class:{n}", slots) for n, slots in node.classes},
        jobs=[booking.label for booking in occupants],
        reservations=claims + len(occupants),
        rests_until=rests_until if rests_until > cluster.now else 0,
        note=node.note,
        gpus=gpus if node.gpus else None,
    )


def node_sizes(cluster: Cluster) -> list[tuple[str, int, bool]]:
    """Each node's name and processors, and whether it is up."""
    sizes, usable = cluster.planner.capacity[PROCS].tolist(), cluster.table.usable.tolist()
    return [(node, sizes[index], usable[index]) for node, index in cluster.table.index.items()]


class NodeSamples:
    """Counts how often each node was found up, and found in use."""

    def __init__(self, clusters: Mapping[str, Cluster]) -> None:
        self._clusters = clusters
        self._counts: dict[tuple[str, str], tuple[int, int, int]] = {}

    def sample(self) -> None:
        self._counts = self._with_present()

    def _with_present(self) -> dict[tuple[str, str], tuple[int, int, int]]:
        counts = {}
        for name, cluster in self._clusters.items():
            usable, occupants = cluster.table.usable.tolist(), cluster.planner.occupants
            for node, index in cluster.table.index.items():
                seen, up, busy = self._counts.get((name, node), (0, 0, 0))
                counts[name, node] = seen + 1, up + usable[index], busy + bool(occupants[index])
        return counts

    def shares(self, rows: Iterator[NodeRow]) -> Iterator[NodeUse]:
        counts = self._with_present()
        for row in rows:
            seen, up, busy = counts.get((row.manager, row.name), (1, 0, 0))
            memory = row.resources["memory"].configured
            yield NodeUse(row.name, row.manager, row.state, memory, up / seen, busy / seen)


def unmatched_settings(site: Site, clusters: Collection[Cluster]) -> list[str]:
    """There are none until all nodes are known. Those of a pool that grows never are."""
    if any(not cluster.reported or cluster.capabilities.elastic for cluster in clusters):
        return []
    return _unmatched_limits(site, clusters) + [
        f"SRCFG[{standing.name}] reserves nothing, since its HOSTLIST matches no node"
        for standing in site.settings.standing
        if standing.hosts and not any(each.table.listed(standing.hosts).any() for each in clusters)
    ]


def _unmatched_limits(site: Site, clusters: Iterable[Cluster]) -> list[str]:
    known = {common_name(name) for name in with_totals(site.settings.nodes.floating)}
    for cluster in clusters:
        counted = (each.partition(":") for each in cluster.table.vocabulary.counted)
        known.update(common_name(name) for kind, _, name in counted if kind == "gres")
    there = f"there is only {', '.join(sorted(known))}" if known else "there are none"
    return [
        f"the limit on the generic resource {name} has no effect, since no node has it; {there}"
        for name in site.policy.throttle.gres
        if name not in known
    ]
