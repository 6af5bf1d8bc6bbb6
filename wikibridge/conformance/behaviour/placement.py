"""Where to start a job, and where it cannot be right to."""

from collections import Counter

from msgspec.structs import replace

from wikibridge.conformance.cluster import STARTED, Poll, holding
from wikibridge.conformance.options import Options
from wikibridge.model import Job, JobState, Node, NodeState, Placement, Request, Share
from wikibridge.model.jobs import COMPARISONS


def place(
    job: Job, poll: Poll, options: Options, *, spread: bool = False, displacing: str = ""
) -> Placement:
    """Put a job on free processors, or return nothing if there are too few.

    It avoids other people's jobs and seeks the named ones, the same owner's first, so that a
    command which harms its neighbours shows. Otherwise it fills the fullest nodes first. With
    `spread` it uses two nodes if it may. What a suspended job held counts as taken, so that it
    can resume, except for the processors of the job `displacing`.
    """
    procs: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    used: Counter[tuple[str, str]] = Counter()

    def take(owner: Job, share: Share) -> None:
        request = owner.requests[share.request]
        if owner.id != displacing or owner.state is not JobState.SUSPENDED:
            procs[share.node] += share.procs or share.tasks * request.procs
        memory[share.node] += share.memory or share.tasks * request.memory + request.node_memory
        for name, each, once in _other_needs(request):
            used[share.node, name] += share.tasks * each + once

    def free(node: Node) -> int:
        unheld = node.procs - procs[node.name]
        return unheld if node.free_procs is None else min(unheld, node.free_procs)

    company: Counter[str] = Counter()
    for other in poll.jobs.values():
        for share in other.placement if other.state in STARTED else ():
            take(other, share)
            company[share.node] = max(company[share.node], 1 + (other.user == job.user))
    nodes, shares = allowed_nodes(poll, options), []
    shared = shared_nodes(poll, options)
    nodes.sort(key=lambda node: (node.name in shared, -company[node.name], free(node)))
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
            limits = _other_limits(node)
            for name, each, once in _other_needs(request):
                if name in limits:
                    room = limits[name] - used[node.name, name] - once
                    tasks = 0 if room < 0 else min(tasks, room // each if each else tasks)
            if left and tasks >= min(left, fewest) and _suits(node, job, request):
                shares.append(Share(node.name, tasks, index))
                take(job, shares[-1])
                left -= tasks
        if left:
            return place(job, poll, options, displacing=displacing) if spread else ()
    return tuple(shares)


def elsewhere(job: Job, poll: Poll, options: Options, earlier: Placement) -> Placement:
    """Place a job that has run before, in another way than then if there is one."""
    tasks = place(job, poll, options, spread=True)
    if tasks and {*tasks} == {*earlier}:
        others = {node.name for node in allowed_nodes(poll, options)} - {tasks[0].node}
        if others:
            return place(job, poll, replace(options, nodes=tuple(others)), spread=True) or tasks
    return tasks


def apart(job: Job, poll: Poll, options: Options) -> Placement:
    """Place a job on nodes that have no other, if there are such."""
    taken = {
        s.node for other in poll.jobs.values() if other.state in STARTED for s in other.placement
    }
    empty = tuple(node.name for node in allowed_nodes(poll, options) if node.name not in taken)
    return (empty and place(job, poll, replace(options, nodes=empty))) or place(job, poll, options)


def lacking_room(job: Job, poll: Poll) -> set[str]:
    """The nodes on which a suspended job's processors are held by others."""
    needs = holding(replace(job, state=JobState.RUNNING)).items()
    known = ((name, procs) for name, procs in needs if name in poll.nodes)
    return {name for name, procs in known if poll.held[name] + procs > poll.nodes[name].procs}


def takes_whole_nodes(job: Job) -> bool:
    return job.node_access not in ("", "SHARED")


def allowed_nodes(poll: Poll, options: Options) -> list[Node]:
    return [node for node in poll.nodes.values() if node.name in options.nodes or not options.nodes]


def shared_nodes(poll: Poll, options: Options) -> set[str]:
    """Those with a job that may end at any time: somebody else's, or a short one."""
    others = (job for job in poll.jobs.values() if job.id not in options.jobs)
    return {share.node for job in others if job.state in STARTED for share in job.placement}


def _other_needs(request: Request) -> list[tuple[str, int, int]]:
    """What it takes besides processors and memory: a name, for each task, and for each node."""
    each, once = dict(request.gres), dict(request.node_gres)
    gres = [(f"gres:{name}", each.get(name, 0), once.get(name, 0)) for name in each | once]
    return [("tasks", 1, 0), ("disk", request.disk, 0), ("swap", request.swap, 0), *gres]


def _other_limits(node: Node) -> dict[str, int]:
    sizes = {"tasks": node.max_tasks, "disk": node.disk, "swap": node.swap}
    known = {name: size for name, size in sizes.items() if size}
    return known | {f"gres:{name}": count for name, count in node.gres}


def _suits(node: Node, job: Job, request: Request) -> bool:
    return (
        node.state in (NodeState.IDLE, NodeState.RUNNING)
        and (not request.features or any(wanted <= node.features for wanted in request.features))
        and (not (node.classes and job.job_class) or job.job_class in dict(node.classes))
        and (not (node.partition and job.partitions) or node.partition in job.partitions)
        and (not request.hosts or request.other_hosts or node.name in dict(request.hosts))
        and (not (node.arch and request.arch) or node.arch == request.arch)
        and (not (node.os and request.os) or node.os == request.os)
        and (not (node.networks and request.network) or request.network in node.networks)
        and all(
            COMPARISONS[bound.comparison](size, bound.amount)
            for bound in request.bounds
            if (size := getattr(node, bound.resource))
        )
        and node.name not in request.excluded_hosts
        and {name for name, _ in request.gres + request.node_gres} <= dict(node.gres).keys()
    )
