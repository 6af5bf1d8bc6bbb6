"""One manager's nodes, with the site's settings applied, in columns."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.config.parameters.nodes import NodeConfig, match_hosts
from wikibridge.model import GPU_NAMES, Counts, Node, NodeState, with_totals
from wikibridge.model.gres import common_name, family_of, worth
from wikibridge.model.nodes import SWITCH
from wikibridge.scheduler.arrays import PLENTY, ZERO, Floats, Ints, Mask
from wikibridge.scheduler.planner.demand import PROCS
from wikibridge.scheduler.planner.planner import Planner

T = TypeVar("T")
DEFAULT_PARTITION = "DEFAULT"
SIZES = ("procs", "memory", "disk", "swap")
ABSENT = "absent"
"""Stands for every resource that no node has, so that jobs cannot add rows at will."""


class Vocabulary(Struct, frozen=True):
    """What nodes count. Jobs' shapes must be worked out again when it grows."""

    counted: frozenset[str] = frozenset(SIZES)
    classes: bool = False
    by_user: bool = False
    untyped: frozenset[str] = frozenset()
    """The generic resources of which some node has units that have no type."""
    speeds: frozenset[Hashable] = frozenset()
    """Under USEMACHINESPEED, the nodes, since waiting jobs' limits depend on them."""


def _fixed(node: Node) -> tuple[object, ...]:
    """The part of a node that jobs coming and going do not change."""
    return (
        *(node.procs, node.memory, node.disk, node.swap, node.gres, node.classes, node.features),
        *(node.arch, node.os, node.networks, node.partition, node.speed, node.max_tasks),
        *(node.available_until, node.host, node.sharing),
    )


def _free_totals(node: Node) -> dict[str, int]:
    """A total that the manager does not give is the sum of the types, where it gives them all."""
    free = dict(node.free_gres)
    unknown = {family_of(name) for name, _ in node.gres if name not in free}
    return {n: count for n, count in with_totals(node.free_gres).items() if n not in unknown} | free


def _configured(reported: Counts, given: Counts) -> Counts:
    """A total follows a type whose count the site replaces, and types stay within its total."""
    counts, totals = dict(reported), {name: count for name, count in given if ":" not in name}
    for name, count in given:
        if ":" in name and name in counts and family_of(name) in counts:
            counts[family_of(name)] += count - counts[name]
    counts.update(given)
    for name, count in counts.items():
        if ":" in name and (family := family_of(name)) in totals:
            counts[name] = min(count, totals[family])
            totals[family] -= counts[name]
    return tuple(counts.items())


def _untyped(node: Node) -> list[str]:
    typed = with_totals(pair for pair in node.gres if ":" in pair[0])
    return [name for name, count in node.gres if count > typed.get(name, 0)]


class NodeTable:
    """A node's index is its place in the manager's listing, and its column in the planner."""

    def __init__(self, settings: Settings, planner: Planner) -> None:
        self.settings, self.planner = settings, planner
        self.nodes: list[Node] = []
        self.configs: list[NodeConfig] = []
        self.index: dict[str, int] = {}
        self.resources = {"procs": PROCS}
        """The planner's rows. One is added when a job first needs it."""
        self.vocabulary = Vocabulary()
        self.present: Mask = np.zeros(0, np.bool_)
        """False at an index whose node has gone, until a new node takes it."""
        self.usable: Mask = np.zeros(0, np.bool_)
        self._up: Ints = np.zeros(0, np.int64)
        self.has_gres = False
        """Whether any node has ever had a generic resource."""
        self.version = 0
        """Rises when a node appears, changes its fixed part, or goes up or down."""
        self.totals = dict.fromkeys(SIZES, 0.0)
        self.procs_per_mb = dict.fromkeys(("memory", "disk", "swap"), 0.0)
        """The processors that one MB of memory, of disk and of swap is worth."""
        self._reported: list[Node] = []
        self._capacities: list[list[int]] = []
        self._busy: Floats = np.zeros(0)
        self._watched: tuple[int, int] | None = None
        self._free_procs: tuple[object, int] = (None, 0)
        self._vacant: list[int] = []
        self._memo: dict[Hashable, Any] = {}
        """What follows from the nodes' fixed parts. Snapshots share it, so it is replaced whole."""

    def snapshot(self) -> "NodeTable":
        """Return a copy on a snapshot of the planner. Jobs may add rows to it."""
        twin = copy(self)
        twin.planner, twin.resources = self.planner.snapshot(), self.resources.copy()
        twin.nodes, twin.configs = self.nodes.copy(), self.configs.copy()
        twin.index, twin._capacities = self.index.copy(), self._capacities.copy()
        return twin

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._reshape(list(enumerate(self._reported)))

    def update(self, nodes: Iterable[Node], gone: Iterable[str]) -> tuple[list[int], list[int]]:
        """Return the nodes to `measure`, and those that went up or down."""
        changed, flipped, reshaped, count = [], [], [], len(self.index)
        leaving = [self.index.pop(name) for name in gone if name in self.index]
        for index in leaving:
            reshaped.append((index, Node(self.nodes[index].name, NodeState.DOWN, procs=0)))
        for node in {node.name: node for node in nodes}.values():
            if (known := self.index.get(node.name)) is None:
                known = self._add(node)
                reshaped.append((known, node))
            else:
                old = self._reported[known]
                if old.state.usable != node.state.usable:
                    flipped.append(known)
                if _fixed(old) != _fixed(node):
                    reshaped.append((known, node))
                else:
                    self._store(known, node)
            changed.append(known)
        self._vacant += leaving
        if leaving or len(self.index) != count:
            self.present = self.mask(self.index.values())
        if reshaped:
            self._reshape(reshaped)
        elif flipped:
            self._count_usable()
        if "load" in self._memo:
            self._memo = {key: value for key, value in self._memo.items() if key != "load"}
        return changed + leaving, flipped + leaving

    def _add(self, node: Node) -> int:
        if self._vacant and not self.planner.occupants[self._vacant[0]]:
            index = self._vacant.pop(0)
        else:
            index = len(self.nodes)
            self.nodes.append(node)
            self._reported.append(node)
            self.configs.append(NodeConfig())
            self._capacities.append([])
        self.index[node.name] = index
        return index

    def _store(self, index: int, node: Node) -> None:
        self._reported[index] = node
        config = self.configs[index]
        if config.partition or config.features or config.gres or config.speed or config.switches:
            switches = (SWITCH + name for name in config.switches)
            node = replace(
                node,
                partition=config.partition or node.partition,
                features=node.features.union(config.features, switches),
                gres=_configured(node.gres, config.gres),
                speed=config.speed or node.speed,
            )
        if node.gres and any(":" in name for name, _ in node.gres):
            gres, free = with_totals(node.gres), _free_totals(node)
            node = replace(node, gres=tuple(gres.items()), free_gres=tuple(free.items()))
        self.nodes[index] = node

    def _reshape(self, nodes: Sequence[tuple[int, Node]]) -> None:
        counted, by_user = set(self.vocabulary.counted), self.vocabulary.by_user
        untyped = set(self.vocabulary.untyped)
        for index, reported in nodes:
            config = self.configs[index] = self.settings.nodes.get(reported.name)
            self._store(index, reported)
            node = self.nodes[index]
            counted.update(f"gres:{name}" for name, _ in node.gres)
            untyped.update(_untyped(node) if node.gres else ())
            counted.update(f"class:{name}" for name, _ in node.classes)
            counted.update(name for name in ("jobs", "tasks") if self._size(index, name) < PLENTY)
            # A task on a host may need no processor, so only this shows that it is there.
            counted.update(["jobs"] if node.host else [])
            by_user |= config.access == "SINGLEUSER"
            by_user |= bool(config.max_jobs_per_user or config.max_procs_per_user)
            self._capacities[index] = [self._size(index, name) for name in self.resources]
        self.has_gres = any(name.startswith("gres:") for name in counted)
        classes = any(name.startswith("class:") for name in counted)
        self.vocabulary = Vocabulary(
            frozenset(counted), classes, by_user, frozenset(untyped), self._speeds()
        )
        self.planner.resize(len(self.resources), len(self.nodes))
        self.planner.one_user = np.array([c.access == "SINGLEUSER" for c in self.configs], np.bool_)
        self._memo = {}
        self.totals = {name: float(self.size(name).sum()) for name in SIZES}
        procs, totals = self.totals["procs"], self.totals
        self.procs_per_mb = {n: totals[n] and procs / totals[n] for n in self.procs_per_mb}
        self._count_usable()
        self.measure(index for index, _ in nodes)

    def _speeds(self) -> frozenset[Hashable]:
        if not self.settings.nodes.scales_limits or all(node.speed == 1 for node in self.nodes):
            return frozenset()
        return frozenset((name, _fixed(self.nodes[index])) for name, index in self.index.items())

    def _count_usable(self) -> None:
        self.usable = np.array([node.state.usable for node in self.nodes], np.bool_)
        self._up = self.usable.astype(np.int64)
        self.version += 1
        self.planner.version += 1

    def row(self, resource: str) -> int:
        """The planner's row for procs, memory, gres:NAME, class:NAME and so on."""
        if resource not in self.vocabulary.counted and not resource.startswith("class procs:"):
            resource = ABSENT
        if resource not in self.resources:
            self.resources[resource] = len(self.resources)
            self.planner.resize(len(self.resources), len(self.nodes))
            for index, capacity in enumerate(self._capacities):
                self._capacities[index] = [*capacity, self._size(index, resource)]
            self.measure(range(len(self.nodes)), self.resources[resource])
        return self.resources[resource]

    def _size(self, index: int, resource: str) -> int:
        node, config = self.nodes[index], self.configs[index]
        kind, _, name = resource.partition(":")
        match kind:
            case "procs":
                return min(node.procs, config.max_procs or PLENTY)
            case "memory" | "disk" | "swap":
                return int(getattr(node, kind))
            case "gres":
                return dict(node.gres).get(name, 0)
            case "class":
                return dict(node.classes).get(name, 0)
            case "class procs":
                return self.settings.credentials.get("class", name).max_procs_per_node or PLENTY
            case "jobs":
                alone = config.access in ("SINGLEJOB", "SINGLETASK")
                return 1 if alone else config.max_jobs or PLENTY
            case "tasks":
                return 1 if config.access == "SINGLETASK" else node.max_tasks or PLENTY
        return 0

    def measure(self, indices: Iterable[int], first_row: int = 0) -> None:
        """Tell the planner these nodes' sizes, and what their manager sees in use."""
        planner, availability = self.planner, self.settings.nodes.availability
        rows = [
            (row, name, getattr(availability, name, "COMBINED"))
            for name, row in self.resources.items()
            if row >= first_row
        ]
        for index in indices:
            capacity = self._capacities[index]
            for row, name, policy in rows:
                size, seen = capacity[row], self._unused(index, name, policy)
                if policy == "UTILIZED" and seen is not None:
                    size = max(size, seen + planner.booked(row, index))
                planner.set_node(row, index, size, seen)

    def _unused(self, index: int, resource: str, policy: str) -> int | None:
        node = self.nodes[index]
        if resource == "procs":
            limit = self.configs[index].max_load or self.settings.nodes.max_load
            if limit and node.load >= limit:
                return 0
            if policy == "DEDICATED":
                return None
            if node.state is NodeState.BUSY and policy == "COMBINED":
                return 0
            if policy == "COMBINED" and self.settings.nodes.load_policy == "ADJUSTSTATE":
                return node.free_procs
            idle = math.floor((limit or node.procs) - node.load + 0.5)
            if policy == "UTILIZED" or node.free_procs is None:
                return idle
            return min(idle, node.free_procs)
        if policy == "DEDICATED":
            return None
        if resource in SIZES:
            seen: int | None = getattr(node, f"free_{resource}")
            return seen
        return dict(node.free_gres).get(resource.removeprefix("gres:")) if node.free_gres else None

    def column(self, name: str, read: Callable[[Node, NodeConfig], float]) -> Floats:
        """A figure of every node, kept under `name` until nodes change."""
        if name not in self._memo:
            self._memo[name] = np.array(list(map(read, self.nodes, self.configs)), np.float64)
        figures: Floats = self._memo[name]
        return figures

    def derived(self, make: "Callable[[NodeTable], T]") -> T:
        """What a function makes of the nodes' fixed parts, kept until they change."""
        if make not in self._memo:
            self._memo[make] = make(self)
        made: T = self._memo[make]
        return made

    def gres_rows(self, kind: str) -> list[int]:
        """The rows of the generic resources that have this common name."""
        return [
            row
            for name, row in self.resources.items()
            if name.startswith("gres:") and common_name(name.removeprefix("gres:")) == kind
        ]

    @property
    def gres_rates(self) -> Mapping[str, float]:
        return self.derived(_gres_rates)

    def gres_equivalents(self, counts: Mapping[str, int]) -> float:
        """The processors that the dearest of these generic resources is worth."""
        return max(worth(counts, self.gres_rates).values(), default=0.0)

    def size(self, resource: str) -> Floats:
        return self.column(resource, lambda node, _: getattr(node, resource))

    def gpus(self, level: Ints | None = None) -> Ints:
        """Each node's GPUs of all types, or those of them that a level of the planner has free."""
        sizes = self.column("gpus", lambda node, _: node.gpus).astype(np.int64)
        for name in GPU_NAMES:
            # With no row, no job has yet asked for any.
            if level is not None and (row := self.resources.get(f"gres:{name}")) is not None:
                sizes -= self.planner.capacity[row] - level[row]
        return np.maximum(sizes, 0)

    def having(self, trait: str, value: str) -> Mask:
        """The nodes with this feature, class, network, arch, os, partition, memory or procspeed."""
        return self.mask(self.with_trait(trait, value))

    def with_trait(self, trait: str, value: str) -> Sequence[int]:
        return self._by_trait().get((trait, value), ())

    def values(self, trait: str) -> list[str]:
        """Every value of a trait, in the order of the first node that has it."""
        return [value for kind, value in self._by_trait() if kind == trait]

    def _by_trait(self) -> dict[tuple[str, str], list[int]]:
        traits: dict[tuple[str, str], list[int]] | None = self._memo.get("traits")
        if traits is None:
            traits = {}
            for index in sorted(self.index.values()):
                node = self.nodes[index]
                for trait in (
                    *[("feature", name) for name in sorted(node.features)],
                    *[("network", name) for name in sorted(node.networks)],
                    *[("class", name) for name, _ in node.classes],
                    ("arch", node.arch),
                    ("os", node.os),
                    ("partition", node.partition or DEFAULT_PARTITION),
                    ("memory", str(node.memory)),
                    ("procspeed", str(self.configs[index].proc_speed)),
                ):
                    traits.setdefault(trait, []).append(index)
            self._memo["traits"] = traits
        return traits

    def mask(self, indices: Iterable[int]) -> Mask:
        mask = np.zeros(len(self.nodes), np.bool_)
        mask[list(indices)] = True
        return mask

    def named(self, names: Iterable[str]) -> Mask:
        return self.mask(self.index[name] for name in names if name in self.index)

    def listed(self, patterns: tuple[str, ...]) -> Mask:
        """The nodes that a HOSTLIST setting selects."""
        if patterns not in self._memo:
            self._memo[patterns] = self.named(match_hosts(patterns, self.index))
        mask: Mask = self._memo[patterns]
        return mask

    def busy_percent(self) -> Floats:
        """The share of the time since the first call for which each node has held jobs."""
        now, count = self.planner.now, len(self.nodes)
        first, last = self._watched or (now, now)
        first, last = min(first, now), min(last, now)
        self._busy = np.pad(self._busy, (0, count - len(self._busy)))
        self._busy += (now - last) * (self.planner.free[PROCS] < self.planner.capacity[PROCS])
        self._watched = (first, now)
        return 100 * self._busy / max(now - first, 1)

    def reported(self) -> list[Node]:
        """The nodes as their manager last described them."""
        return [self._reported[index] for index in self.index.values()]

    def free_procs(self) -> int:
        if self._free_procs[0] != (stamp := self.planner.stamp):
            self._free_procs = stamp, self.procs_in(self.planner.free)
        return self._free_procs[1]

    def procs_in(self, level: Ints) -> int:
        """The processors that a level of the planner has on the nodes that are up."""
        return int(np.maximum(level[PROCS], ZERO).dot(self._up))


def _gres_rates(table: NodeTable) -> dict[str, float]:
    """Unless the site sets a rate, all of a resource is worth all of the processors."""
    totals = Counter[str]()
    for node in table.nodes:
        for name, count in node.gres:
            totals[common_name(name)] += count if ":" not in name else 0
    shares = {name: table.totals["procs"] / total for name, total in totals.items() if total}
    return shares | dict(table.settings.nodes.gres_rates)
