"""Converts between the scheduler's tasks and the processors that PBS counts."""

from collections import Counter
from collections.abc import Mapping, Sequence

from wikibridge.model import Job, Node, NodeState, Placement, Request, Share

_NOUNS = {"procs": "free processors", "memory": "MB of free memory", "swap": "MB of free vmem"}


def amounts_of(request: Request, share: Share) -> Counter[str]:
    """What a share takes of procs, memory, swap and each `gres:NAME`."""
    if share.amounts:
        return Counter(dict(share.amounts))
    taken = Counter(
        procs=share.procs or share.tasks * request.procs,
        memory=share.tasks * request.memory + request.node_memory,
        swap=share.tasks * request.swap,
    )
    taken.update({f"gres:{name}": share.tasks * amount for name, amount in request.gres})
    taken.update({f"gres:{name}": amount for name, amount in request.node_gres})
    return taken


def usage(job: Job, placement: Placement) -> dict[str, Counter[str]]:
    """Add up what a placement takes on each node, in the order of the job's requests."""
    taken: dict[str, Counter[str]] = {}
    for share in sorted(placement, key=lambda share: share.request):
        taken.setdefault(share.node, Counter()).update(
            amounts_of(job.requests[share.request], share)
        )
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
        group = max(request.task_group * request.procs, request.procs, 1)
        for node, free in left.items():
            if wanted > 0 and free >= max(step, group):
                procs = min(wanted, step or free - free % group)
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

    def claim(self, job: Job, placement: Placement) -> str:
        """Count what the placement takes as used, or else say why it does not fit."""
        wanted = usage(job, placement)
        for name, amounts in wanted.items():
            if shortage := self._shortage(job, name, amounts):
                return shortage
        for name, amounts in wanted.items():
            self._claimed.update({(name, row): amount for row, amount in amounts.items()})
        return ""

    def _shortage(self, job: Job, name: str, amounts: Counter[str]) -> str:
        node = self._nodes.get(name)
        if node is None or not node.state.usable:
            return f"node {name} is {node.state.lower() if node else 'gone'}"
        if job.layout and job.layout.excludes(node.sharing) and node.state is not NodeState.IDLE:
            return f"node {name} has other jobs"
        free = {f"gres:{gres}": amount for gres, amount in node.free_gres}
        # Torque's figure for swap is a measurement, and no account of what jobs were given.
        swap = node.free_swap if job.layout else None
        for row, had in {
            **free,
            "procs": node.free_procs,
            "memory": node.free_memory,
            "swap": swap,
        }.items():
            # What PBS does not count is the scheduler's to keep track of.
            if had is not None and amounts[row] > (has := max(0, had - self._claimed[name, row])):
                noun = _NOUNS.get(row, row.removeprefix("gres:"))
                return f"node {name} has {has} {noun}, and the job needs {amounts[row]}"
        return ""
