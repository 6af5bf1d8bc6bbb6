"""What Slurm really gave a job, as the requests and the placement to book."""

from collections import Counter
from itertools import groupby

from msgspec.structs import replace

from wikibridge.adapters.slurm.gres import read_gres
from wikibridge.adapters.slurm.records import JobRecord, NodePart
from wikibridge.adapters.slurm.text import node_names
from wikibridge.model import Job, Placement, Request, Share
from wikibridge.protocol.errors import RemoteProtocolError


def booking(record: JobRecord, request: Request) -> tuple[tuple[Request, ...], Placement]:
    """Slurm says what it gave on each node, but not how many tasks it put there."""
    parts = _parts(record)
    request = replace(request, tasks=max(request.tasks, len(parts)))
    spare = request.tasks - len(parts)
    shares = []
    for index, part in enumerate(parts):
        room = part.cpus // request.procs if part.cpus else 1 + spare // (len(parts) - index)
        more = max(min(spare, (request.tasks_per_node or room) - 1), 0)
        more = spare if index == len(parts) - 1 else more
        spare -= more
        shares.append(Share(part.nodes, 1 + more, procs=part.cpus, memory=part.memory))
    given = {part.nodes: tuple(read_gres(part.gres).items()) for part in parts}
    if not any(given.values()):
        return (request,), tuple(shares)
    # Generic resources need not lie evenly, so the nodes that hold alike make a request each.
    requests: list[Request] = []
    placement: list[Share] = []
    shares.sort(key=lambda share: given[share.node])
    for gres, group in groupby(shares, lambda share: given[share.node]):
        alike = [replace(share, request=len(requests)) for share in group]
        tasks, count = sum(share.tasks for share in alike), len(alike)
        spread = {"nodes": count, "more_nodes": 0, "tasks_per_node": 0, "hosts": ()}
        requests.append(replace(request, tasks=tasks, gres=(), node_gres=gres, **spread))
        placement += alike
    return tuple(requests), tuple(placement)


def procs_by_node(job: Job) -> Counter[str]:
    procs: Counter[str] = Counter()
    for share in job.placement:
        procs[share.node] += share.procs or share.tasks * job.requests[share.request].procs
    return procs


def _parts(record: JobRecord) -> list[NodePart]:
    """One for each node. Its CPUs and memory are 0 where Slurm does not say."""
    try:
        known = {name: part for part in record.details.parts for name in node_names(part.nodes)}
        names = node_names(record.nodes)
    except RemoteProtocolError:
        return []
    return [replace(known.get(name, NodePart("", 0, 0, "")), nodes=name) for name in names]
