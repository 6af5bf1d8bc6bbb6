"""A job's requests, restated in the planner's terms. Equal requests share one shape."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import UNSET, Credential
from wikibridge.model import Bound, Counts, Job, Layout, NodeSet, Request, with_totals
from wikibridge.model.gres import common_name, family_of
from wikibridge.model.jobs import COMPARISONS
from wikibridge.scheduler.arrays import PLENTY, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS, Demand
from wikibridge.scheduler.planner.planner import Pieces
from wikibridge.scheduler.state.gres_types import (
    TypedRows,
    add_types,
    keep_types,
    typed_rows,
    with_sole_types,
)
from wikibridge.scheduler.state.hosts import add_exclusion, is_divisible
from wikibridge.scheduler.state.nodes import NodeTable

Allocation: TypeAlias = list[tuple[int, int, int, Counts]]
"""The request, the node's index, the number of tasks, and any `Share.amounts`."""

_MOST_SHAPES = 20_000
_LARGEST_TOTAL = 1 << 60
"""Products of a job's figures may not fit in the queue's columns."""


class Match(Struct, frozen=True, cache_hash=True):
    """What a node must be, whatever is free on it."""

    features: tuple[frozenset[str], ...] = ()
    bounds: tuple[Bound, ...] = ()
    arch: str = ""
    os: str = ""
    network: str = ""
    job_class: str = ""
    class_hosts: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    excluded_hosts: frozenset[str] = frozenset()

    def tests(self, table: NodeTable) -> Iterator[tuple[str, Mask]]:
        """Each condition in words that follow "no node", and the nodes that meet it."""
        if self.hosts:
            yield f"is named {' or '.join(self.hosts[:8])}", table.named(self.hosts)
        if self.excluded_hosts:
            yield "is outside its excluded hosts", ~table.named(self.excluded_hosts)
        if self.job_class:
            yield f"offers class {self.job_class}", table.having("class", self.job_class)
        if self.class_hosts:
            yield "is in its class's HOSTLIST", table.listed(self.class_hosts)
        if self.features:
            everywhere = np.ones(len(table.nodes), np.bool_)
            sets = [
                np.logical_and.reduce([everywhere, *(table.having("feature", f) for f in names)])
                for names in self.features
            ]
            words = " or ".join(" and ".join(sorted(names)) for names in self.features)
            yield f"has feature {words}", np.logical_or.reduce(sets)
        for trait in ("arch", "os", "network"):
            if value := getattr(self, trait):
                yield f"has {trait} {value}", table.having(trait, value)
        for bound in self.bounds:
            sizes, unit = table.size(bound.resource), "" if bound.resource == "procs" else " MB"
            words = f"has {bound.resource} {bound.comparison} {bound.amount}{unit}"
            if len(present := sizes.compress(table.present)):
                words += f" (nodes have {present.min():.0f} to {present.max():.0f})"
            yield words, COMPARISONS[bound.comparison](sizes, bound.amount)


@dataclass(slots=True, eq=False)
class Need:
    """One request."""

    index: int
    request: Request
    match: Match
    demand: Demand
    plain: bool
    """Its tasks may go anywhere that they fit, in any numbers."""
    equal_shares: bool
    """It takes the same number of tasks on each of its nodes, which may be any."""
    draws: tuple[tuple[int, int], ...] = ()
    """With a layout, the rows and amounts that a task may draw from several nodes of a host."""
    drawn: tuple[str, ...] = ()
    """The names of those."""
    slots: tuple[tuple[int, int], ...] = ()
    """The rest of what it takes, which counts on one node."""
    families: frozenset[str] = frozenset()
    """The generic resources that it takes from nodes, without their types."""


class Totals(NamedTuple):
    """What a job asks for in all. Memory, disk and swap are in MB."""

    procs: int
    nodes: int
    """0 if it asked for no number of them."""
    memory: int
    disk: int
    swap: int


class Sizes(NamedTuple):
    """The figures of a request by which it only gets harder to place."""

    tasks: int
    procs: int
    memory: int
    disk: int
    swap: int
    node_memory: int
    least_memory: int
    least_disk: int


@dataclass(slots=True, eq=False)
class Shape:
    needs: tuple[Need, ...]
    node_set: NodeSet | None
    private: bool
    totals: Totals
    procs: int
    kind: int
    sizes: Sizes
    """If a job does not fit, neither does one of the same kind with no smaller size."""
    layout: Layout | None = None
    gres: Counts = ()
    """The least that it holds in all of each generic resource, by their common names."""
    floating: Counts = ()
    """Those of them that belong to no node."""
    typed: TypedRows = ()

    def pieces(
        self,
        allocation: Allocation,
        table: NodeTable,
        start: int = 0,
        cleared: Ints | None = None,
        earlier: Pieces | None = None,
    ) -> Pieces:
        """What the job takes from each node, if it starts now or at a later `start`.

        For a preemptor, `cleared` is what is free once its victims have left.
        A started job keeps the types on which it was booked `earlier`.
        """
        if self.layout:
            pieces = self._laid_out(allocation, self.layout, table)
        else:
            pieces = self._shared_out(allocation, table)
        if self.typed:
            planner = table.planner
            free = planner.free if cleared is None else cleared
            keep_types(pieces, self.typed, earlier or {}, free)
            add_types(pieces, self.typed, planner, max(start, planner.now), free)
        return pieces

    def _shared_out(self, allocation: Allocation, table: NodeTable) -> Pieces:
        pieces: Pieces = {}
        capacity = table.planner.capacity
        for request, node, tasks, _ in allocation:
            amounts = self.needs[request].demand.amounts(tasks, node, capacity)
            if node in pieces:
                for resource, amount in pieces[node].items():
                    amounts[resource] = amounts.get(resource, 0) + amount
            pieces[node] = amounts
        return pieces

    @property
    def once(self) -> dict[int, int]:
        """With a layout, what the job takes once on each of its nodes, whatever is placed there."""
        return dict(sorted(pair for need in self.needs for pair in need.demand.per_node))

    def _laid_out(self, allocation: Allocation, layout: Layout, table: NodeTable) -> Pieces:
        pieces: Pieces = {}
        once, rows = {PROCS: 0} | self.once, table.resources
        for request, node, tasks, stated in allocation:
            need, amounts = self.needs[request], pieces.setdefault(node, once.copy())
            counted = need.slots if stated else (*need.slots, *need.draws)
            taken = [(row, amount * tasks) for row, amount in counted]
            taken += [(rows[name], amount) for name, amount in stated if name in rows]
            for row, amount in taken:
                amounts[row] = min(amounts.get(row, 0) + amount, PLENTY)
        add_exclusion(pieces, layout, table)
        return pieces


def most_on_a_node(request: Request) -> int:
    """The most of the request's tasks that one node could be given."""
    return request.tasks_per_node or request.tasks - max(request.nodes - 1, 0)


def _takes_equal_shares(request: Request) -> bool:
    each = request.tasks_per_node
    return bool(each) and not (request.hosts or request.tasks % each)


def _sizes(request: Request) -> tuple[Sizes, Request]:
    """Split a request into the numbers by which it only gets harder to place, and the rest."""
    least = {"memory": 0, "disk": 0}
    others = []
    for bound in request.bounds:
        if bound.comparison == ">=" and bound.resource in least:
            least[bound.resource] = max(least[bound.resource], bound.amount)
        else:
            others.append(bound)
    numbers = (request.tasks, request.procs, request.memory, request.disk, request.swap)
    rest = replace(
        request,
        tasks=request.tasks if request.hosts else 0,
        nodes=0 if _takes_equal_shares(request) else request.nodes,
        procs=0,
        memory=0,
        disk=0,
        swap=0,
        node_memory=0,
        bounds=tuple(others),
    )
    return Sizes(*numbers, request.node_memory, least["memory"], least["disk"]), rest


def _consistent(request: Request, multi_node: bool) -> Request:
    """Settle the counts that a manager may leave at odds with each other."""
    tasks, nodes = max(request.tasks, request.nodes, 1), request.nodes
    each, more = request.tasks_per_node, request.more_nodes
    if each and -(-tasks // each) >= nodes:
        nodes, more = -(-tasks // each), 0
    elif each:
        tasks, more = min(nodes * each, PLENTY), 0
    elif more:
        nodes = max(nodes, 1)
        more = max(more, nodes)
    if not multi_node and nodes <= 1:
        nodes, more = 1, 0
    named: Counter[str] = Counter()
    for name, count in request.hosts:
        named[name] += max(count, 1)
    procs, hosts = max(request.procs, 1), tuple(named.items())
    group = 0 if nodes or hosts else request.task_group
    counts = {"tasks": tasks, "procs": procs, "nodes": nodes, "more_nodes": more}
    return replace(request, hosts=hosts, task_group=group, **counts)


def _layout_of(job: Job, access: str, multi_node: bool) -> Layout | None:
    """Add the site's own rules to the job's."""
    layout = job.layout
    if layout and access in ("SINGLEJOB", "SINGLETASK") and layout.sharing != "exclhost":
        layout = replace(layout, sharing="excl")
    if layout and not multi_node and layout.arrangement == "free":
        layout = replace(layout, arrangement="pack")
    return layout


def _counting_nodes(request: Request, layout: Layout) -> Request:
    """Keep of the rules for spreading only the count that limits on nodes go by."""
    nodes = request.tasks if layout.arrangement in ("scatter", "vscatter") else 0
    return replace(request, nodes=nodes, more_nodes=0, tasks_per_node=0, task_group=0)


def _totals(requests: list[Request]) -> Totals:
    totals = (
        sum(r.tasks * r.procs for r in requests),
        sum(r.nodes for r in requests),
        sum(r.tasks * r.memory + max(r.nodes, 1) * r.node_memory for r in requests),
        sum(r.tasks * r.disk for r in requests),
        sum(r.tasks * r.swap for r in requests),
    )
    return Totals._make(min(total, _LARGEST_TOTAL) for total in totals)


def _on_nodes(request: Request, floating: Container[str]) -> Request:
    """Leave out the floating resources, and count each type under its family too."""

    def kept(counts: Counts) -> Counts:
        totals = with_totals(pair for pair in counts if pair[0] not in floating)
        return tuple(totals.items())

    if not (request.gres or request.node_gres):
        return request
    return replace(request, gres=kept(request.gres), node_gres=kept(request.node_gres))


def _floating(requests: Sequence[Request], floating: Container[str]) -> Counter[str]:
    """What is asked for once on each node is drawn once for the whole request."""
    drawn = Counter[str]()
    for request in requests:
        drawn.update({name: n * max(request.tasks, 1) for name, n in request.gres})
        drawn.update(dict(request.node_gres))
    return Counter({name: n for name, n in drawn.items() if n > 0 and name in floating})


class Shapes:
    def __init__(self, settings: Settings, table: NodeTable) -> None:
        self._settings, self._table = settings, table
        self._known: dict[tuple[object, ...], Shape] = {}
        nodes = settings.nodes
        self._floating = dict(nodes.floating)
        self._node_set = (
            NodeSet(nodes.set_policy, nodes.set_attribute, nodes.set_list)
            if nodes.set_attribute
            else None
        )

    def of(self, job: Job, dedicated: bool) -> Shape:
        key = (
            job.requests,
            job.job_class,
            job.class_slots,
            job.node_access,
            job.node_set,
            job.layout,
            job.switches,
            dedicated,
        )
        if (shape := self._known.get(key)) is None:
            if len(self._known) >= _MOST_SHAPES:
                self._known.clear()
            shape = self._known[key] = self._build(job, dedicated)
        return shape

    def _build(self, job: Job, dedicated: bool) -> Shape:
        settings = self._settings
        job_class = settings.credentials.get("class", job.job_class) if job.job_class else UNSET
        access = job.node_access or job_class.node_access or settings.nodes.access
        if dedicated and access != "SINGLETASK":
            access = "SINGLEJOB"
        asked = [_on_nodes(request, self._floating) for request in job.requests or (Request(),)]
        if layout := _layout_of(job, access, settings.jobs.multi_node):
            asked = [_counting_nodes(request, layout) for request in asked]
        requests = [_consistent(r, settings.jobs.multi_node or bool(layout)) for r in asked]
        needs = tuple(self._need(i, r, job, job_class, access) for i, r in enumerate(requests))
        sizes, rest = _sizes(requests[0])
        node_set = job.node_set or self._node_set
        several = tuple(requests) if len(requests) > 1 else ()
        totals = _totals(requests)
        if layout:
            for need, request in zip(needs, asked, strict=True):
                self._divide(need, request)
            totals = totals._replace(procs=max(_totals(asked).procs, 1))
            # A job too large for any group may start where a smaller one waits for its group.
            if layout.groups or not asked[0].procs or len(asked) > 1:
                several = tuple(asked)
        floating = _floating(job.requests, self._floating)
        gres = with_sole_types(Job("", requests=tuple(requests)).gres(), self._table) | floating
        # Most classes have no bearing on where a job fits.
        bears = self._table.vocabulary.classes or job_class.max_procs_per_node
        in_class = (job.job_class, job.class_slots) if bears else None
        alike = (rest, several, in_class, job_class.hosts, job_class.default_features)
        return Shape(
            needs=needs,
            node_set=None if any(request.hosts for request in requests) else node_set,
            private=access == "SINGLEUSER",
            totals=totals,
            procs=totals.procs,
            kind=hash((*alike, access, node_set, layout, job.switches, *floating.items())),
            sizes=sizes,
            layout=layout,
            gres=tuple((common_name(name), min(n, _LARGEST_TOTAL)) for name, n in gres.items()),
            floating=tuple(floating.items()),
            typed=typed_rows(frozenset().union(*(need.families for need in needs)), self._table),
        )

    def _divide(self, need: Need, asked: Request) -> None:
        sizes = {
            "procs": asked.procs,
            "memory": asked.memory,
            "disk": asked.disk,
            "swap": asked.swap,
        }
        amounts = sizes | {f"gres:{name}": count for name, count in asked.gres}
        need.drawn = tuple(name for name, amount in amounts.items() if amount > 0)
        need.draws = tuple((self._table.row(name), amounts[name]) for name in need.drawn)
        names, drawn = list(self._table.resources), dict(need.draws)
        others = (pair for pair in need.demand.per_task if pair[0] not in drawn)
        need.slots = tuple(pair for pair in others if not is_divisible(names[pair[0]]))

    def _need(
        self, index: int, request: Request, job: Job, job_class: Credential, access: str
    ) -> Need:
        table, vocabulary = self._table, self._table.vocabulary
        offered = job.job_class if vocabulary.classes else ""
        per_task = {
            "procs": request.procs,
            "memory": request.memory,
            "disk": request.disk,
            "swap": request.swap,
            "tasks": "tasks" in vocabulary.counted,
            f"class:{offered}": job.class_slots if offered else 0,
            f"class procs:{job.job_class}": request.procs if job_class.max_procs_per_node else 0,
            **{f"gres:{name}": count for name, count in request.gres},
        }
        per_node = {
            "memory": request.node_memory,
            "jobs": "jobs" in vocabulary.counted,
            **{f"gres:{name}": count for name, count in request.node_gres},
        }
        whole = [PROCS] if access in ("SINGLEJOB", "SINGLETASK") else []
        if request.all_memory:
            whole.append(table.row("memory"))
        demand = Demand(
            tuple((table.row(name), int(n)) for name, n in per_task.items() if n > 0),
            tuple((table.row(name), int(n)) for name, n in per_node.items() if n > 0),
            tuple(whole),
            most=int(access == "SINGLETASK"),
        )
        default = (frozenset(job_class.default_features),) if job_class.default_features else ()
        match = Match(
            *(request.features or default, request.bounds, request.arch, request.os),
            *(request.network, offered, job_class.hosts),
            hosts=() if request.other_hosts else tuple(name for name, _ in request.hosts),
            excluded_hosts=request.excluded_hosts,
        )
        plain = not (request.nodes or request.hosts or request.task_group)
        families = frozenset(family_of(name) for name, n in request.gres + request.node_gres if n)
        equal_shares = _takes_equal_shares(request)
        return Need(index, request, match, demand, plain, equal_shares, families=families)
