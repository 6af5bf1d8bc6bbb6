"""A quick estimate of whether requests fit on some nodes. It only guides a choice."""

from collections.abc import Iterable

from wikibridge.model import Node, Request


def fits(requests: Iterable[Request], nodes: Iterable[Node], *, now: bool, whole: bool) -> bool:
    """`now` counts only what is free, and `whole` only the nodes on which nothing runs."""
    unused = {
        node.name: node for node in nodes if not (now and whole) or node.free_procs == node.procs
    }
    for request in requests:
        if (chosen := _choose(request, unused, now)) is None:
            return False
        for name in chosen:
            del unused[name]
    return True


def suits(node: Node, request: Request) -> bool:
    if node.name in request.excluded_hosts:
        return False
    if request.hosts and not request.other_hosts and node.name not in dict(request.hosts):
        return False
    return not request.features or any(each <= node.features for each in request.features)


def _choose(request: Request, nodes: dict[str, Node], now: bool) -> list[str] | None:
    if not all(name in nodes and _room(nodes[name], request, now) for name, _ in request.hosts):
        return None
    most = request.more_nodes or request.nodes or request.tasks
    rooms, total = {}, 0
    for node in nodes.values():
        if suits(node, request) and (room := _room(node, request, now)):
            rooms[node.name] = room
            total += room
            if total >= request.tasks and request.nodes <= len(rooms) <= most:
                return list(rooms)
    best = sorted(rooms, key=rooms.__getitem__, reverse=True)[:most]
    enough = len(best) >= request.nodes and sum(map(rooms.__getitem__, best)) >= request.tasks
    return best if enough else None


def _room(node: Node, request: Request, now: bool) -> int:
    """How many of the request's tasks the node can take."""
    room = ((node.free_procs or 0) if now else node.procs) // request.procs
    memory = ((node.free_memory or 0) if now else node.memory) - request.node_memory
    if not room or memory < 0 or (request.all_memory and memory < node.memory):
        return 0
    if request.memory:
        room = min(room, memory // request.memory)
    if request.gres or request.node_gres:
        gres = dict(node.free_gres if now else node.gres)
        if any(gres.get(name, 0) < count for name, count in request.node_gres):
            return 0
        room = min([room, *(gres.get(name, 0) // count for name, count in request.gres)])
    each = request.tasks_per_node
    return room if not each else each if room >= each else 0
