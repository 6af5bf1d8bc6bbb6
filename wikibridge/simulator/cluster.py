"""The simulated machine: the nodes of a resource trace, or a plain pool of processors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import Credential
from wikibridge.model import Job, Node, Request
from wikibridge.simulator import maui
from wikibridge.simulator.files import read_lines
from wikibridge.simulator.workload import TraceError, Workload

MAX_SPLIT = 200_000
"""The largest pool that is turned into one node for each processor."""


@dataclass(frozen=True)
class Cluster:
    procs: int
    nodes: Sequence[Node] = ()
    """Empty for a pool."""

    def nodes_under(self, settings: Settings, notes: list[str]) -> Sequence[Node]:
        """A pool is one large node, unless rules about nodes would make nonsense of that."""
        if self.nodes:
            return self.nodes
        if not _has_node_rules(settings):
            return [Node("pool", procs=self.procs)]
        if self.procs > MAX_SPLIT:
            raise TraceError(f"rules about nodes need --resources above {MAX_SPLIT:,} processors")
        notes.append(
            f"it has rules about nodes, so each processor is a node (n1 to n{self.procs});"
            " --resources gives the real ones."
        )
        return [Node(f"n{number + 1}") for number in range(self.procs)]

    def jobs_of(self, workload: Workload) -> list[Job]:
        """In a pool, a job asks for nothing but processors."""
        if self.nodes:
            return [entry.job for entry in workload.jobs]
        plain = cache(lambda procs: (Request(tasks=procs),))
        return [
            replace(entry.job, requests=plain(entry.procs), node_access="")
            for entry in workload.jobs
        ]


def suit_classes(cluster: Cluster, workload: Workload) -> Cluster:
    """Drop the nodes' classes if no job names one, as where an SWF log numbers its queues."""
    offered = {name for node in cluster.nodes for name, _ in node.classes}
    if not offered or any(entry.job.job_class in offered for entry in workload.jobs):
        return cluster
    workload.notes.append("The nodes' classes are ignored, since no job names any of them.")
    return Cluster(cluster.procs, [replace(node, classes=()) for node in cluster.nodes])


def read_cluster(path: Path, ignore: frozenset[str], most: int, notes: list[str]) -> Cluster:
    """Read a resource trace; only its first `most` nodes, unless that is 0."""
    nodes, unusable = maui.read_nodes(read_lines(path), ignore)
    nodes = nodes[: most or None]
    if not (procs := sum(node.procs for node in nodes if node.state.usable)):
        raise TraceError(f"{path}: no AVAILABLE COMPUTENODE line of {maui.NODE_FIELDS} fields")
    left_out = f"; lines left out as malformed or not nodes: {unusable:,}" if unusable else ""
    notes.append(f"Nodes in {path.name}: {len(nodes):,}{left_out}.")
    return Cluster(procs, nodes)


def _has_node_rules(settings: Settings) -> bool:
    nodes, credentials = settings.nodes, settings.credentials
    return bool(
        settings.standing
        or nodes.named
        or nodes.match
        or nodes.access != "SHARED"
        or any(map(_limits_nodes, (credentials.system, *credentials.named.values())))
    )


def _limits_nodes(credential: Credential) -> bool:
    tables = (credential.limits, credential.overrides, *credential.member_limits.values())
    return bool(
        credential.node_access not in (None, "SHARED")
        or credential.max_procs_per_node
        or credential.max_nodes_per_job
        or "DEDICATED" in credential.flags
        or any(metric == "NODE" for table in tables for _, metric in table)
    )
