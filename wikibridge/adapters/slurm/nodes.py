"""A node of Slurm's as a `Node`."""

from collections.abc import Iterable

from wikibridge.adapters.slurm.gres import UNCOUNTED, read_gres
from wikibridge.adapters.slurm.records import NodeRecord, number, words
from wikibridge.adapters.slurm.site import Partition
from wikibridge.model import Node, NodeState

_IN_SERVICE = frozenset({"IDLE", "MIXED", "ALLOCATED"})
_ASLEEP = frozenset({"POWERED_DOWN", "POWERING_UP"})
_DRAINED = frozenset(
    {"DRAIN", "FAIL", "INVALID_REG", "POWERING_DOWN", "REBOOT_REQUESTED", "REBOOT_ISSUED"}
)


def to_node(record: NodeRecord, partitions: dict[str, Partition]) -> Node:
    flags = {word.upper() for word in words(record.state) + record.state_flags}
    procs = record.effective_cpus or record.cpus
    # Slurm starts nothing on a node while any job's epilog runs there.
    free_procs = 0 if "COMPLETING" in flags else max(procs - record.alloc_cpus, 0)
    memory = record.real_memory - record.specialized_memory
    gres, used = read_gres(record.gres), read_gres(record.gres_used)
    state = _state(flags, procs, free_procs)
    slots = {
        name: partitions.get(name, Partition()).cpus_per_node for name in words(record.partitions)
    }
    return Node(
        name=record.name,
        state=state,
        procs=procs,
        memory=memory,
        disk=record.temporary_disk,
        gres=tuple(gres.items()),
        classes=tuple((name, min(most or procs, procs)) for name, most in slots.items()),
        features=frozenset(words(record.features)),
        arch=record.architecture or "",
        free_procs=free_procs,
        free_memory=max(memory - record.alloc_memory, 0),
        free_gres=tuple((name, _left(count, used.get(name, 0))) for name, count in gres.items()),
        load=number(record.cpu_load) / 100,
        note="" if state.usable else record.reason or "+".join(sorted(flags)),
    )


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


def threads_by_partition(records: Iterable[NodeRecord]) -> dict[str, int]:
    """The fewest CPUs that a core counts for in each partition."""
    threads: dict[str, int] = {}
    for record in records:
        cores = record.sockets * record.cores
        each = max(record.cpus // cores, 1) if cores else 1
        for name in words(record.partitions):
            threads[name] = min(threads.get(name, each), each)
    return threads
