"""Where to start a job, and where it cannot be right to."""

from collections import Counter

from wikibridge.conformance.behaviour.moves import STARTED
from wikibridge.conformance.cluster import Poll
from wikibridge.conformance.options import Options
from wikibridge.model import Job, Node, NodeState, Placement, Request, Share


def place(job: Job, poll: Poll, options: Options, *, spread: bool = False) -> Placement:
    """Put a job on free processors, or return nothing if there are too few.

    It avoids other people's jobs, and otherwise fills the fullest nodes first. With `spread` it
    uses two nodes if it may. What a suspended job held counts as taken, so that it can resume.
    """
    procs: Counter[str] = Counter()
    memory: Counter[str] = Counter()

    def take(owner: Job, share: Share) -> None:
        request = owner.requests[share.request]
        procs[share.node] += share.procs or share.tasks * request.procs
        memory[share.node] += share.memory or share.tasks * request.memory + request.node_memory

    def free(node: Node) -> int:
        unheld = node.procs - procs[node.name]
        return unheld if node.free_procs is None else min(unheld, node.free_procs)

    for other in poll.jobs.values():
        for share in other.placement if other.state in STARTED else ():
            take(other, share)
    nodes, shares = allowed_nodes(poll, options), []
    nodes.sort(key=lambda node: (is_shared(node, poll, options), free(node)))
    for index, request in enumerate(job.requests):
        left = request.tasks
        free_to_choose = not (request.nodes or request.more_nodes or request.hosts)
        parts = 2 if spread and free_to_choose else request.nodes or 1
        most = request.tasks_per_node or -(-left // parts)
        fewest = most if request.tasks_per_node or request.nodes else 1
        for node in nodes:
            tasks = min(left, most, free(node) // request.procs)
            if node.memory:
                room = node.memory - memory[node.name] - request.node_memory
                tasks = 0 if room < 0 else min(tasks, room // (request.memory or 1))
            if left and tasks >= min(left, fewest) and _suits(node, job, request):
                shares.append(Share(node.name, tasks, index))
                take(job, shares[-1])
                left -= tasks
        if left:
            return place(job, poll, options) if spread else ()
    return tuple(shares)


def allowed_nodes(poll: Poll, options: Options) -> list[Node]:
    return [node for node in poll.nodes.values() if node.name in options.nodes or not options.nodes]


def is_shared(node: Node, poll: Poll, options: Options) -> bool:
    """Whether a job that was not named runs on it."""
    return any(job not in options.jobs for job in poll.holders.get(node.name, ()))


def _suits(node: Node, job: Job, request: Request) -> bool:
    return (
        node.state in (NodeState.IDLE, NodeState.RUNNING)
        and (not request.features or any(wanted <= node.features for wanted in request.features))
        and (not (node.classes and job.job_class) or job.job_class in dict(node.classes))
        and (not (node.partition and job.partitions) or node.partition in job.partitions)
        and (not request.hosts or request.other_hosts or node.name in dict(request.hosts))
        and node.name not in request.excluded_hosts
        and {name for name, _ in request.gres + request.node_gres} <= dict(node.gres).keys()
    )
