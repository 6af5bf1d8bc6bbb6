"""Converts between the scheduler's tasks and the processors that PBS counts."""

from collections import Counter
from collections.abc import Mapping, Sequence

from wikibridge.model import Job, Node, Placement, Request, Share

# These cannot clash with the name of a generic resource, which has no space.
PROCS = "free processors"
MEMORY = "MB of free memory"


def usage(job: Job, placement: Placement) -> dict[str, Counter[str]]:
    """Add up what a placement takes on each node, in the order of the job's requests."""
    taken: dict[str, Counter[str]] = {}
    for share in sorted(placement, key=lambda share: share.request):
        request = job.requests[share.request]
        here = taken.setdefault(share.node, Counter())
        here[PROCS] += share.procs or share.tasks * request.procs
        here[MEMORY] += share.tasks * request.memory + request.node_memory
        for name, amount in request.gres:
            here[name] += share.tasks * amount
        for name, amount in request.node_gres:
            here[name] += amount
    return taken


def place(requests: Sequence[Request], allocation: Mapping[str, int]) -> Placement:
    """Work out which request has which of a started job's processors; PBS does not say.

    Every processor is accounted for, even if an administrator ran the job on others than it
    asked for.
    """
    left = dict(allocation)
    given: Counter[tuple[str, int]] = Counter()

    def give(node: str, index: int, procs: int) -> None:
        given[node, index] += procs
        left[node] -= procs

    for index, request in enumerate(requests):
        for node, tasks in request.hosts:
            if left.get(node):
                give(node, index, min(left[node], tasks * request.procs))
    for index, request in enumerate(requests):
        wanted = 0 if request.hosts else request.tasks * request.procs
        step = request.tasks_per_node * request.procs
        for node, free in left.items():
            if wanted > 0 and free >= max(step, request.procs, 1):
                procs = min(wanted, step or free - free % request.procs)
                give(node, index, procs)
                wanted -= procs
    owners = dict(given.keys())
    for node, free in left.items():
        if free or node not in owners:
            give(node, owners.get(node, 0), free)

    order = {node: position for position, node in enumerate(allocation)}
    shares = []
    for (node, index), procs in sorted(given.items(), key=lambda item: order[item[0][0]]):
        each = requests[index].procs
        tasks = max(1, -(-procs // max(each, 1)))
        shares.append(Share(node, tasks, index, procs=0 if tasks * each == procs else procs))
    return tuple(shares)


class Room:
    """The checks that a server leaves out, against nodes that were just read."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._claimed: Counter[tuple[str, str]] = Counter()

    def shortage(self, wanted: Mapping[str, Counter[str]]) -> str:
        """Say why this usage does not fit, or nothing if it does."""
        for name, amounts in wanted.items():
            node = self._nodes.get(name)
            if node is None or not node.state.usable:
                return f"node {name} is {node.state.lower() if node else 'gone'}"
            free = {**dict(node.free_gres), PROCS: node.free_procs, MEMORY: node.free_memory}
            for resource, amount in amounts.items():
                # What PBS does not count is the scheduler's to keep track of.
                if (had := free.get(resource)) is not None:
                    has = max(0, had - self._claimed[name, resource])
                    if amount > has:
                        return f"node {name} has {has} {resource}, and the job needs {amount}"
        return ""

    def claim(self, wanted: Mapping[str, Counter[str]]) -> None:
        for name, amounts in wanted.items():
            for resource, amount in amounts.items():
                self._claimed[name, resource] += amount
