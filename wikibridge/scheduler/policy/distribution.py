"""How many of a request's tasks go on which of the nodes on offer."""

from collections.abc import Mapping, Sequence

from wikibridge.model import Job, Request


def choose(
    request: Request, room: Mapping[int, int], hosts: Mapping[int, int]
) -> dict[int, int] | None:
    """Return tasks by node, or None if they do not fit.

    `room` is in order of preference. `hosts` are the nodes that the request names.
    """
    if hosts and sum(hosts.values()) >= request.tasks:
        named = {node: min(room.get(node, 0), tasks) for node, tasks in hosts.items()}
        return fill({node: tasks for node, tasks in named.items() if tasks}, request.tasks)
    if any(room.get(node, 0) < tasks for node, tasks in hosts.items()):
        return None
    if hosts:
        room = {node: room[node] for node in hosts} | dict(room)
    if request.tasks_per_node:
        return _fixed_shares(request, room, hosts)
    if not (nodes := _enough_nodes(request, room, hosts)):
        return None
    spaces = [room[node] for node in nodes]
    least = [hosts.get(node, 1) for node in nodes]
    if sum(least) > request.tasks:
        return None
    deal = _evenly if request.nodes and not request.more_nodes else _in_turn
    return dict(zip(nodes, deal(request.tasks, least, spaces), strict=True))


def fill(room: Mapping[int, int], tasks: int) -> dict[int, int] | None:
    """Fill each node in turn."""
    shares = {}
    for node, space in room.items():
        if space >= tasks:
            shares[node] = tasks
            return shares
        if space:
            shares[node] = space
            tasks -= space
    return None


def _fixed_shares(
    request: Request, room: Mapping[int, int], hosts: Mapping[int, int]
) -> dict[int, int] | None:
    each = request.tasks_per_node
    full, remainder = divmod(request.tasks, each)
    shares = {}
    for node, space in room.items():
        if full and space >= each:
            shares[node], full = each, full - 1
        elif 0 < remainder <= space:
            shares[node], remainder = remainder, 0
        if not full and not remainder:
            return shares if hosts.keys() <= shares.keys() else None
    return None


def _enough_nodes(request: Request, room: Mapping[int, int], hosts: Mapping[int, int]) -> list[int]:
    """The first nodes that hold the tasks within the request's node counts."""
    fewest = max(request.nodes, len(hosts))
    most = max(request.more_nodes or request.nodes or request.tasks, len(hosts))

    def first(candidates: Sequence[int]) -> list[int]:
        total = 0
        for count, node in enumerate(candidates[:most], 1):
            total += room[node]
            if count >= fewest and total >= request.tasks:
                return list(candidates[:count])
        return []

    even_share = -(-request.tasks // most)
    roomy = [node for node, space in room.items() if space >= even_share or node in hosts]
    return first(roomy) or first(sorted(room, key=lambda node: (node not in hosts, -room[node])))


def _in_turn(tasks: int, least: Sequence[int], room: Sequence[int]) -> list[int]:
    left, counts = tasks - sum(least), []
    for low, high in zip(least, room, strict=True):
        counts.append(min(high, low + left))
        left -= counts[-1] - low
    return counts


def _evenly(tasks: int, least: Sequence[int], room: Sequence[int]) -> list[int]:
    counts = list(least)
    while left := tasks - sum(counts):
        unfilled = [index for index, count in enumerate(counts) if count < room[index]]
        for index in unfilled[:left]:
            counts[index] = min(room[index], counts[index] + max(1, left // len(unfilled)))
    return counts


class RoundRobin:
    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> Sequence[int]:
        return _evenly(request.tasks, [1] * len(room), room)


class Pack:
    def distribute(self, job: Job, request: Request, room: Sequence[int]) -> Sequence[int]:
        return _in_turn(request.tasks, [1] * len(room), room)
