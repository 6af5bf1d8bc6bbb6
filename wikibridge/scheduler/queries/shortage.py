"""Says which nodes or resources a job lacks."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from wikibridge.model import with_totals
from wikibridge.scheduler.arrays import FOREVER, Ints, Mask
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.placement.placer import Attempt, Placer
from wikibridge.scheduler.placement.zones import partitions_of
from wikibridge.scheduler.planner.demand import PROCS, Demand
from wikibridge.scheduler.planner.windows import ReservationWindow
from wikibridge.scheduler.queries.layout_shortage import layout_lack
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.nodes import ABSENT
from wikibridge.scheduler.state.requests import Need
from wikibridge.scheduler.state.reservations import NODE_BACKOFF
from wikibridge.text import counted, format_duration

_NOUNS = {
    "procs": "processor",
    "memory": "MB of memory",
    "disk": "MB of disk",
    "swap": "MB of swap",
    "jobs": "slot for a job (the node's MAXJOB or ACCESS)",
    "tasks": "slot for a task (the node's MAXTASK or ACCESS)",
    "gres": "of generic resource {}",
    "class": "slot of class {}",
    "class procs": "processor under the MAXPROCPERNODE of class {}",
}


def resource_name(cluster: Cluster, need: Need, row: int) -> str:
    """Resources that no node has share one row, so for that the request gives the name."""
    name = list(cluster.table.resources)[row]
    if name == ABSENT:
        wanted = (f"gres:{gres}" for gres, _ in need.request.gres + need.request.node_gres)
        known = cluster.table.vocabulary.counted
        name = next((gres for gres in wanted if gres not in known), "gres:")
    return name


def _resource(cluster: Cluster, need: Need, row: int) -> tuple[str, str]:
    """Its kind, and the words for an amount of it."""
    kind, _, detail = resource_name(cluster, need, row).partition(":")
    return kind, _NOUNS[kind].format(detail)


def lack(
    cluster: Cluster, placer: Placer, attempt: Attempt, within: list[Mask], state: str
) -> tuple[str, str]:
    """The rule and the words for why the job fits in none of these groups of nodes.

    `state` says what the attempt's level is: "free", or "in all".
    """
    record = attempt.record
    if layout := record.shape.layout:
        best = max(within, key=lambda nodes: int(np.maximum(attempt.level[PROCS], 0).dot(nodes)))
        return layout_lack(placer, attempt, layout, best, state, partial(_resource, cluster))
    for need in record.shape.needs:
        groups = [(placer.matching(need.match) & nodes).nonzero()[0] for nodes in within]
        nodes = max(groups, key=lambda nodes: (placer.room(attempt, need, nodes).sum(), len(nodes)))
        if words := _lack_of(cluster, attempt, need, nodes, state):
            rule, text = words
            if len(within) > 1:
                text += f" in the best of {len(within)} partitions or node sets"
                text += ", which it may not span"
            several = len(record.shape.needs) > 1
            return rule, f"in its request {need.index + 1}, {text}" if several else text
    if len(record.shape.needs) == 1:
        return "nodes", "its tasks cannot be spread over the nodes as it asks"
    return "resources", f"its {len(record.shape.needs)} requests do not all fit at once"


def _lack_of(
    cluster: Cluster, attempt: Attempt, need: Need, nodes: Ints, state: str
) -> tuple[str, str] | None:
    request, demand = need.request, need.demand
    where = f"the {counted(len(nodes), 'node')} that it can use"
    room = cluster.placer.room(attempt, need, nodes)
    if room.sum() >= request.tasks:
        return _wrong_shape(cluster, need, dict(zip(nodes.tolist(), room.tolist(), strict=True)))
    level = np.maximum(attempt.level.take(nodes, axis=1), 0)
    for row, amount in (*demand.per_task, *demand.per_node):
        per = "task" if (row, amount) in demand.per_task else "node"
        rule, noun = _resource(cluster, need, row)
        most, total = int(level[row].max(initial=0)), int(level[row].sum())
        if most < amount and (amount > 1 or per == "node"):
            largest = f"no node that it can use has more than {most} {state}"
            who = "each task" if per == "task" else "on each node it"
            return rule, f"{who} needs {counted(amount, noun)}, and {largest}"
        if per == "task" and total < amount * request.tasks:
            wanted = counted(amount * request.tasks, noun)
            return rule, f"it needs {wanted}, with {total} {state} on {where}"
    fit = f"{int(room.sum())} of its {counted(request.tasks, 'task')} fit on {where}"
    sharing = Demand(demand.per_task, demand.per_node).room(level, nodes, cluster.planner.capacity)
    group = request.task_group
    if group and (sharing - sharing % group).sum() < request.tasks <= sharing.sum():
        return "nodes", f"its tasks go {group} at a time to a node, so {fit}"
    if sharing.sum() >= request.tasks:
        cause = "it needs nodes to itself" if demand.whole else "nodes limit each user's share"
        return "node access", f"{cause}, so {fit}"
    # A type brings its untyped total with it, which would read as a further request.
    typed = with_totals(pair for pair in request.gres if ":" in pair[0])
    totals = with_totals(request.gres).items()
    implied = {f"gres:{name}" for name, n in totals if ":" not in name and typed.get(name) == n}
    asked = [(r, n) for r, n in demand.per_task if resource_name(cluster, need, r) not in implied]
    each = (counted(amount, _resource(cluster, need, row)[1]) for row, amount in asked)
    return "resources", f"each task needs {' and '.join(each)} on one node, so {fit}"


def _wrong_shape(cluster: Cluster, need: Need, room: dict[int, int]) -> tuple[str, str] | None:
    request = need.request
    for (name, tasks), node in zip(request.hosts, cluster.placer.hosts(need), strict=False):
        if (space := room.get(node, 0)) < tasks:
            wanted = f"{counted(tasks, 'task')} on node {name}"
            return "host list", f"it needs {wanted}, which can take {space}"
    if request.nodes:
        each = request.tasks_per_node or -(-request.tasks // (request.more_nodes or request.nodes))
        if (roomy := sum(space >= each for space in room.values())) < request.nodes:
            wanted = f"{counted(request.nodes, 'node')} that can each take {counted(each, 'task')}"
            return "nodes", f"it needs {wanted}, and can use only {roomy} such"
        most = request.more_nodes or request.nodes
        if (best := sum(sorted(room.values())[-most:])) < request.tasks:
            nodes = counted(most, "node")
            return "nodes", f"it may use {nodes}, and only {best} of its tasks fit on that many"
    return None


def impossibility(cluster: Cluster, record: JobRecord) -> Refusal:
    """Why a job would not fit even if nothing else ran."""
    table, placer, context = cluster.table, cluster.placer, record.context
    present = table.present
    if not present.any() and cluster.capabilities.elastic:
        return Refusal("nodes", "it waits for nodes to be started; see `wikibridge diagnose`")
    if not present.any():
        return Refusal("nodes", "its resource manager has no nodes")
    if not (zones := list(placer.lasting_zones(record))):
        return _no_zone(cluster, record)
    within = np.logical_or.reduce([zone.nodes for zone in zones])
    for need in record.shape.needs:
        left, narrowed = present & within, bool((present & ~within).any())
        for words, mask in need.match.tests(table):
            if not (left & mask).any():
                among = " that it may otherwise use" if narrowed and (present & mask).any() else ""
                never = not cluster.capabilities.elastic
                return Refusal("node match", f"no node{among} {words}", never=never)
            narrowed |= bool((left & ~mask).any())
            left = left & mask
    whole = Attempt(record, FOREVER, cluster.planner.capacity)
    down = present & within & ~table.usable
    hopeful = Placer(table, cluster.policy.plugins, cluster.accounting.running, all_up=True)
    hopeful.refresh()
    if down.any() and hopeful.feasible(record):
        return _nodes_down(cluster, record, down)
    if hopeful.place_anywhere(whole):
        reserved = Refusal("reservation", "its nodes are reserved")
        return lasting_obstacle(cluster, record, hopeful) or reserved
    rule, text = lack(cluster, hopeful, whole, [zone.nodes for zone in zones], "in all")
    return Refusal(
        rule, text, never=context.confined_to is None and not cluster.capabilities.elastic
    )


def _nodes_down(cluster: Cluster, record: JobRecord, down: Mask) -> Refusal:
    suited = np.logical_or.reduce(
        [cluster.placer.suited(need.match) for need in record.shape.needs]
    )
    nodes = [cluster.table.nodes[index] for index in (suited & down).nonzero()[0].tolist()]
    names = ", ".join(f"{node.name} is {node.state}" for node in nodes[:3])
    more = f", and {len(nodes) - 3} more" if len(nodes) > 3 else ""
    return Refusal("nodes down", f"it needs nodes that are not up: {names}{more}")


def _no_zone(cluster: Cluster, record: JobRecord) -> Refusal:
    context, name = record.context, record.context.confined_to
    allowed = context.queue_class.partitions
    if name and name not in cluster.calendar.terms:
        text = f"it asks for reservation {name}, which does not exist"
        return Refusal("reservation", text, never=True)
    if name and not context.access.admitted(name):
        return Refusal("reservation", f"reservation {name} does not admit it", never=True)
    if allowed is not None and allowed.isdisjoint(cluster.table.values("partition")):
        text = f"no node is in partition {' or '.join(sorted(allowed))}"
        return Refusal("partition", text, never=True)
    if not partitions_of(context.queue_class, cluster.table):
        known = context.queue_class.too_large_for.intersection(cluster.table.values("partition"))
        first = min(known if allowed is None else known & allowed)
        rule, text = cluster.policy.within(first).bound_passed(record.shape.procs, record.wclimit)
        return Refusal(rule, f"{text} in partition {first}, and no other is open to it", never=True)
    if name is None:
        return Refusal("node set", "no node is in any of its node sets", never=True)
    period = f"coming period of {format_duration(record.wclimit)} for it"
    if name:
        own = [window for window in cluster.planner.windows.given if window.name == name]
        lengths = [end - start for window in own for start, end in window.periods]
        if any(window.later for window in own) and max(lengths) < record.wclimit:
            text = f"its limit is {format_duration(record.wclimit)}, and no period of reservation"
            text += f" {name} is longer than {format_duration(max(lengths))}"
            return Refusal("reservation", text, never=True)
        return Refusal("reservation", f"reservation {name} has no {period}")
    return Refusal("reservation", f"it must run in a reservation, and none has a {period}")


def lasting_obstacle(cluster: Cluster, record: JobRecord, placer: Placer) -> Refusal | None:
    """The reservation that keeps the job off the most nodes, however long it waits."""
    windows = cluster.planner.windows
    met = frozenset().union(*windows.obstacles(cluster.now, record.wclimit, record.context.access))
    pieces = windows.pieces_of(met) & placer.suitable(record).take(windows.node)
    if not pieces.any():
        return None
    counts = np.bincount(windows.owner[pieces])
    window, nodes = windows.given[counts.argmax()], counted(int(counts.max()), "node")
    if not window.later:
        return _kept_out(cluster, record, window, nodes)
    names = [windows.given[number].name for number in counts.nonzero()[0].tolist()]
    which = f"reservation {names[0]}" if len(names) == 1 else f"reservations {', '.join(names[:5])}"
    text = f"its limit of {format_duration(record.wclimit)} fits in no gap between the periods of"
    return Refusal("reservation", f"{text} {which}, on {nodes}", never=True)


def in_the_way(cluster: Cluster, record: JobRecord) -> Refusal | None:
    """The reservation that keeps the job off the most of the idle nodes that suit it."""
    planner, windows = cluster.planner, cluster.planner.windows
    span = (cluster.now, cluster.now + record.wclimit, record.context.access)
    pieces = windows.in_the_way(*span) & (planner.free[PROCS].take(windows.node) > 0)
    pieces &= cluster.placer.suitable(record).take(windows.node)
    if not pieces.any():
        return None
    counts = np.bincount(windows.owner[pieces])
    window = windows.period_in_the_way(int(counts.argmax()), *span)
    refusal = _kept_out(cluster, record, window, counted(int(counts.max()), "node"))
    return replace(refusal, never=False)


def _kept_out(
    cluster: Cluster, record: JobRecord, window: ReservationWindow, nodes: str
) -> Refusal:
    now = cluster.now
    if window.name not in cluster.calendar.terms:
        if window.name == NODE_BACKOFF:
            return Refusal("node rest", f"it needs {nodes} on which starts have just failed")
        left, limit = format_duration(max(window.start - now, 0)), format_duration(record.wclimit)
        text = f"it may run for {limit}, and the nodes that suit it end in {left}"
        return Refusal("node lifetime", text)
    if window.start > now:
        keeps = f"takes {nodes} in {format_duration(window.start - now)}, before this job would end"
    elif window.end < FOREVER:
        keeps = f"keeps {nodes} for another {format_duration(window.end - now)}"
    else:
        keeps = f"keeps {nodes} for good"
    grant = record.context.access.by_name.get(window.name)
    door = f"admits it for only {format_duration(grant.overlap)}" if grant else "does not admit it"
    text = f"reservation {window.name} {keeps}, and {door}"
    return Refusal("reservation", text, never=window.end >= FOREVER)
