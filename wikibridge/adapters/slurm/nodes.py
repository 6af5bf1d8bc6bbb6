"""Slurm's nodes as `Node`s."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.slurm.gres import UNCOUNTED, read_gres
from wikibridge.adapters.slurm.site import Partition, Topology
from wikibridge.adapters.slurm.text import number, read_fields, words
from wikibridge.model import Node, NodeState

_LINE = re.compile(r"^(?:scontrol: )*(NodeName=(\S+) .*)", re.MULTILINE)
_SIGNATURE = re.compile(r" \[[^\[\]]*@[^\[\]]*\]$")
_IN_SERVICE = frozenset({"IDLE", "MIXED", "ALLOCATED"})
_ASLEEP = frozenset({"POWERED_DOWN", "POWERING_UP"})
_DRAINED = frozenset(
    {"DRAIN", "FAIL", "INVALID_REG", "POWERING_DOWN", "REBOOT_REQUESTED", "REBOOT_ISSUED"}
)


class NodeReader:
    """Reads `scontrol show nodes`, but not the lines that are the same as the last time."""

    def __init__(self, partitions: Mapping[str, Partition], topology: Topology) -> None:
        self._partitions = partitions
        self._switches: dict[str, list[str]] = {}
        for switch, names in topology.nodes.items():
            for name in names:
                self._switches.setdefault(name, []).append(switch)
        self._known: dict[str, Node] = {}
        self.threads: dict[str, int] = {}
        """The fewest CPUs that a core counts for in each partition."""

    def read(self, text: str, before: Mapping[str, Node]) -> dict[str, Node]:
        """Raises ManagerError. A node that makes no sense is as `before`, but out of service."""
        known, self._known = self._known, {}
        nodes: dict[str, Node] = {}
        for line, name in _LINE.findall(text):
            try:
                node = self._known[line] = known.get(line) or self._to_node(read_fields(line))
            except (KeyError, ValueError) as error:
                note = f"its record in Slurm cannot be read: {error}"
                node = replace(before.get(name, Node(name)), state=NodeState.UNKNOWN, note=note)
            nodes.setdefault(name, node)
        if not nodes:
            raise ManagerError("scontrol listed no nodes")
        return nodes

    def _to_node(self, fields: dict[str, str]) -> Node:
        name, flags = fields["NodeName"], set(fields["State"].split("+"))
        procs = int(fields.get("CPUEfctv") or fields["CPUTot"])
        # Slurm starts nothing on a node while any job's epilog runs there.
        free_procs = 0 if "COMPLETING" in flags else max(procs - int(fields["CPUAlloc"]), 0)
        memory = int(fields["RealMemory"]) - number(fields.get("MemSpecLimit", ""))
        gres, used = read_gres(fields.get("Gres")), read_gres(fields.get("GresUsed"))
        state = _state(flags, procs, free_procs)
        cores = number(fields.get("Sockets", "")) * number(fields.get("CoresPerSocket", ""))
        threads = max(int(fields["CPUTot"]) // cores, 1) if cores else 1
        classes = []
        for partition in words(fields.get("Partitions", "")):
            most = self._partitions.get(partition, Partition()).cpus_per_node
            classes.append((partition, min(most or procs, procs)))
            self.threads[partition] = min(self.threads.get(partition, threads), threads)
        features = [*words(fields.get("AvailableFeatures", "")), *self._switches.get(name, ())]
        reason = _SIGNATURE.sub("", fields.get("Reason", ""))
        return Node(
            name=name,
            state=state,
            procs=procs,
            memory=memory,
            disk=number(fields.get("TmpDisk", "")),
            gres=tuple(gres.items()),
            classes=tuple(classes),
            features=frozenset(features),
            arch=fields.get("Arch", ""),
            free_procs=free_procs,
            free_memory=max(memory - int(fields["AllocMem"]), 0),
            free_gres=tuple((key, _left(count, used.get(key, 0))) for key, count in gres.items()),
            load=float(fields.get("CPULoad") or 0),
            note="" if state.usable else reason or fields["State"],
        )


def with_busy(node: Node, procs: int) -> Node:
    """The node with at least that many CPUs in use."""
    free = max(node.procs - procs, 0)
    if free >= (node.free_procs or 0):
        return node
    state = _state({"IDLE"}, node.procs, free) if node.state.usable else node.state
    return replace(node, free_procs=free, state=state)


def _left(count: int, used: int) -> int:
    return count if used >= UNCOUNTED else max(count - used, 0)


def _state(flags: set[str], procs: int, free_procs: int) -> NodeState:
    silent = "NOT_RESPONDING" in flags and not flags & _ASLEEP
    if "UNKNOWN" in flags:  # Not yet heard from since slurmctld started.
        return NodeState.UNKNOWN
    if silent or not flags & _IN_SERVICE:
        return NodeState.DOWN
    if flags & _DRAINED:
        return NodeState.DRAINED if free_procs == procs else NodeState.DRAINING
    if free_procs == procs:
        return NodeState.IDLE
    return NodeState.RUNNING if free_procs else NodeState.BUSY
