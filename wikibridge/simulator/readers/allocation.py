"""What an accounting record says that a job held, as a request for the same again."""

from functools import lru_cache

from wikibridge.model import Request
from wikibridge.simulator.workload import GPU, MAX_NUMBER


@lru_cache(4096)
def requests_for(procs: int, nodes: int, memory: int, gpus: int) -> tuple[Request, ...]:
    """The amounts are the whole job's, and 0 where unknown. Raises ValueError.

    Shares round down, so that a job that once fitted the nodes still does.
    """
    if not all(0 <= amount < MAX_NUMBER for amount in (procs, nodes, memory, gpus)):
        raise ValueError("a count is out of range")
    nodes = min(nodes or bool(gpus), procs)
    per_node = ((GPU, max(gpus // max(nodes, 1), 1)),) if gpus else ()
    return (Request(procs, memory=memory // max(procs, 1), node_gres=per_node, nodes=nodes),)
