"""What an accounting record says that a job held, as a request for the same again."""

from functools import lru_cache
from typing import NamedTuple

from wikibridge.model.jobs import Request

GPU = "gpu"


class Allocation(NamedTuple):
    """The amounts are the whole job's, and 0 where unknown."""

    procs: int
    nodes: int
    memory: int
    gpus: int


@lru_cache(4096)
def requests_for(held: Allocation, gpu: str = GPU) -> tuple[Request, ...]:
    """Shares round down, so that a job that once fitted the nodes still does.

    `gpu` is what the nodes call a GPU.
    """
    procs, nodes, memory, gpus = held
    nodes = min(nodes or bool(gpus), procs)
    per_node = ((gpu, max(gpus // max(nodes, 1), 1)),) if gpus else ()
    if nodes and procs % nodes:
        # Shared by processor, the memory might be too much for the node that has one more.
        return (Request(procs, node_memory=memory // nodes, node_gres=per_node, nodes=nodes),)
    return (Request(procs, memory=memory // max(procs, 1), node_gres=per_node, nodes=nodes),)
