"""The simulated machine: the nodes of a file, or a plain pool of processors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import Credential
from wikibridge.config.parameters.nodes import GLOBAL
from wikibridge.model import Job, Node, Request
from wikibridge.model.allocation import GPU
from wikibridge.model.nodes import SWITCH, leaf_switches
from wikibridge.simulator.readers import maui
from wikibridge.simulator.readers import nodes as described
from wikibridge.simulator.readers.files import read_lines
from wikibridge.simulator.workload import TraceError, Workload

MAX_SPLIT = 200_000
"""The largest pool that is turned into one node for each processor."""


@dataclass(frozen=True)
class Cluster:
    procs: int
    nodes: Sequence[Node] = ()
    """Empty for a pool."""
    gpus: int = 0
    of_today: bool = False
    """The nodes are as a manager has them now, which the older records may not match."""

    def nodes_under(self, settings: Settings, notes: list[str]) -> Sequence[Node]:
        """A pool is one large node, unless rules about nodes would make nonsense of that."""
        if self.nodes:
            return self.nodes
        if not _has_node_rules(settings):
            return [Node("pool", procs=self.procs, gres=((GPU, self.gpus),) if self.gpus else ())]
        if self.procs > MAX_SPLIT:
            raise TraceError(f"rules about nodes need --resources above {MAX_SPLIT:,} processors")
        notes.append(
            f"it has rules about nodes, so each processor is a node (n1 to n{self.procs});"
            " --resources gives the real ones."
        )
        return [Node(f"n{number + 1}") for number in range(self.procs)]

    def jobs_of(self, workload: Workload, nodes: Sequence[Node]) -> list[Job]:
        """In a pool, a job asks for nothing but processors, and GPUs if the pool has any."""
        if self.of_today and all(node.memory <= 1 for node in nodes):
            # Memory is not counted there. Slurm gives such a node 1 MB.
            unweighed = cache(
                lambda requests: tuple(replace(each, memory=0, node_memory=0) for each in requests)
            )
            return [replace(e.job, requests=unweighed(e.job.requests)) for e in workload.jobs]
        if self.nodes:
            return [entry.job for entry in workload.jobs]

        @cache
        def plain(procs: int, gpus: int) -> tuple[Request]:
            return (Request(tasks=procs, node_gres=((GPU, gpus),) if gpus else ()),)

        counted = bool(nodes[0].gres)
        return [
            replace(entry.job, requests=plain(entry.procs, counted and entry.gpus), node_access="")
            for entry in workload.jobs
        ]

    def nearest_switches(self) -> dict[str, str]:
        """For each node that has any, the switch above it that has the fewest nodes."""
        leaves = zip(self.nodes, leaf_switches(self.nodes), strict=True)
        return {node.name: leaf.removeprefix(SWITCH) for node, leaf in leaves if leaf}

    def suited_to(self, workload: Workload) -> "Cluster":
        """Let the nodes take the jobs of classes that they do not know, where that is meant."""
        offered = {name for node in self.nodes for name, _ in node.classes}
        named = {entry.job.job_class for entry in workload.jobs}
        nodes = self.nodes
        if self.gpus and not any(entry.gpus for entry in workload.jobs):
            workload.note(
                "No record names a GPU, so no job waits for one here."
                " Slurm records them only with AccountingStorageTRES=gres/gpu."
            )
        if offered and offered.isdisjoint(named):
            # As where an SWF log numbers its queues.
            workload.note("The nodes' classes are ignored, since no job names any of them.")
            nodes = [replace(node, classes=()) for node in nodes]
        elif offered and self.of_today and (gone := sorted(named - offered - {""})):
            workload.note(f"No node is in {', '.join(gone[:10])}, so those jobs may run on any.")
            nodes = [
                replace(node, classes=(*node.classes, *((name, node.procs) for name in gone)))
                for node in nodes
            ]
        elif offered and self.of_today and "" not in named and not all(n.classes for n in nodes):
            # As login nodes are. They would count in the size of the cluster, and stand idle.
            nodes = [node for node in nodes if node.classes]
            workload.note(f"Nodes left out as in no partition: {len(self.nodes) - len(nodes):,}.")
            return Cluster(sum(n.procs for n in nodes), nodes, sum(n.gpus for n in nodes), True)
        return Cluster(self.procs, nodes, self.gpus, self.of_today)


def pool_for(workload: Workload) -> Cluster:
    if workload.procs:
        return Cluster(workload.procs)
    workload.note(
        "The pool is the most that the recorded jobs held at once;"
        " --procs or --resources gives the real cluster."
    )
    return Cluster(workload.peak(attrgetter("procs")), gpus=workload.peak(attrgetter("gpus")))


def read_cluster(path: Path, ignore: frozenset[str], most: int, notes: list[str]) -> Cluster:
    """Read a file of nodes; only its first `most`, unless that is 0."""
    lines, unusable = read_lines(path), 0
    slurm, pbs = described.is_slurm(lines), described.is_pbs(lines)
    try:
        if slurm or pbs:
            nodes = described.read_slurm(lines) if slurm else described.read_pbs(lines)
        else:
            nodes, unusable = maui.read_nodes(lines, ignore)
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from error
    nodes = nodes[: most or None]
    usable = [node for node in nodes if node.state.usable]
    if not (procs := sum(node.procs for node in usable)):
        raise TraceError(
            f"{path}: no NodeName= line, no node as pbsnodes prints it, and no AVAILABLE"
            f" COMPUTENODE line of {maui.NODE_FIELDS} fields"
        )
    left_out = f"; lines left out as malformed or not nodes: {unusable:,}" if unusable else ""
    notes.append(f"Nodes in {path.name}: {len(nodes):,}{left_out}.")
    return Cluster(procs, nodes, sum(node.gpus for node in usable), slurm or pbs)


def _has_node_rules(settings: Settings) -> bool:
    nodes, credentials = settings.nodes, settings.credentials
    return bool(
        settings.standing
        or nodes.named.keys() - {GLOBAL}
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
