"""What a job of Slurm's asks for, as `Request`s."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.slurm.gres import read_gres
from wikibridge.adapters.slurm.records import Ask
from wikibridge.adapters.slurm.text import read_tres
from wikibridge.model import Bound, Request

MOST_ON_A_NODE = 16
"""How many GPUs on each node are tried, when a job asks only for a total."""


class Need(Struct, frozen=True, cache_hash=True):
    """All that decides a job's requests, but for which nodes suit it."""

    ask: Ask
    tres: str
    fewest: int
    most: int
    """The number of nodes; 0 for any."""
    ranged: bool
    """Whether its own request, and not just its partition, gives a range of nodes."""
    memory_per_cpu: bool
    counts_memory: bool
    threads: int
    """How many CPUs Slurm hands out at a time."""


class Spread(Struct, frozen=True):
    """One way to lay a job out."""

    requests: tuple[Request, ...]
    optional: bool = False
    """It has more nodes than the job needs, so it is not worth waiting for."""


class _Shape(Struct):
    tasks: int
    procs: int
    fewest: int
    most: int
    per_node: int

    def fill_nodes(self, cpus: int) -> None:
        """Take at least that many CPUs on each node: with fewer nodes, or else larger tasks."""
        if cpus <= self.procs * (self.per_node or 1):
            return
        nodes = self.tasks // _ceil(cpus, self.procs)
        if nodes >= self.fewest and not self.per_node:
            self.most = min(self.most, nodes)
            return
        if self.per_node:
            self.fewest = max(self.fewest, _ceil(self.tasks, self.per_node))
        self.most = self.fewest
        self.per_node = self.per_node or _ceil(self.tasks, self.fewest)
        self.procs = max(self.procs, _ceil(cpus, self.per_node))


def count_tasks(need: Need) -> int:
    """With --overcommit there are fewer CPUs than tasks, and the CPUs are what is taken."""
    ask = need.ask
    cpus = read_tres(need.tres).get("cpu", 1)
    return max(min(ask.tasks, _ceil(cpus, ask.cpus_per_task or 1)), need.fewest, 1)


def spreads(need: Need) -> Iterator[Spread]:
    """The ways in which Slurm might lay the job out, in its own order of preference."""
    ask, tasks, fewest = need.ask, count_tasks(need), need.fewest
    each = ask.tasks_per_node or 1
    # Without --ntasks, a job has as many tasks as its nodes make.
    follows_nodes = tasks == fewest * each
    per_task = read_gres(ask.tres_per_task, prefixed=True)
    per_node = read_gres(ask.tres_per_node, prefixed=True)
    in_all = read_gres(ask.tres_per_job, prefixed=True)
    for name in [name for name in in_all if name in per_task or name in per_node]:
        if name in per_node:
            fewest = max(fewest, in_all[name] // per_node[name])
            need, tasks = replace(need, most=fewest), max(tasks, fewest)
        del in_all[name]

    def on(nodes: int) -> tuple[Request, ...]:
        return _on_nodes(need, nodes, nodes * each if follows_nodes else tasks, in_all)

    total = max(in_all.values(), default=0)
    # Recent releases show a maximum of one node for each task where none was asked for.
    ranged = need.ranged and (need.most != tasks or ask.likely_nodes > fewest)
    if follows_nodes and ranged:
        nodes = min(need.most, total or need.most)
        while nodes > fewest:
            yield Spread(on(nodes), optional=not total)
            nodes -= 1 + nodes // 8
    if not any(count % tasks for count in in_all.values()):
        most = min(need.most or tasks, tasks)
        shape = _Shape(tasks, ask.cpus_per_task or 1, fewest, most, ask.tasks_per_node)
        shared = {name: count // tasks for name, count in in_all.items()}
        yield Spread((_request(need, shape, per_task | shared, per_node),))
    if total:
        least = max(fewest, _ceil(tasks, each) if ask.tasks_per_node else 1)
        most = min(need.most or total, total, total if follows_nodes else tasks)
        counts = {least, *(_ceil(total, size) for size in range(1, MOST_ON_A_NODE + 1))}
        for nodes in sorted(count for count in counts if least <= count <= max(most, least)):
            yield Spread(on(nodes))


def _on_nodes(need: Need, nodes: int, tasks: int, in_all: dict[str, int]) -> tuple[Request, ...]:
    """Share the tasks, and what is asked for only in total, as evenly as they will go."""
    ask = need.ask
    per_task = read_gres(ask.tres_per_task, prefixed=True)
    per_node = read_gres(ask.tres_per_node, prefixed=True)

    def part(count: int, tasks: int, *, larger: bool) -> Request:
        shares = {name: _ceil(n, nodes) if larger else n // nodes for name, n in in_all.items()}
        shape = _Shape(tasks, ask.cpus_per_task or 1, count, count, ask.tasks_per_node)
        request = _request(need, shape, per_task, per_node | {k: n for k, n in shares.items() if n})
        return replace(request, nodes=count, more_nodes=0, tasks_per_node=0)

    larger = max((count % nodes for count in in_all.values()), default=0)
    if not larger:
        return (part(nodes, tasks, larger=True),)
    first = min(_ceil(tasks * larger, nodes), tasks - (nodes - larger))
    return part(larger, first, larger=True), part(nodes - larger, tasks - first, larger=False)


def _request(
    need: Need, shape: _Shape, task_gres: dict[str, int], node_gres: dict[str, int]
) -> Request:
    ask, threads = need.ask, need.threads
    cpus_per_gres = read_gres(ask.cpus_per_tres, prefixed=True)
    shape.procs = max(shape.procs, _weigh(cpus_per_gres, task_gres))
    shape.fill_nodes(max(ask.least_cpus, _weigh(cpus_per_gres, node_gres)))
    # With --hint=nomultithread each CPU takes a core, and its idle threads bring no memory.
    idle_factor = threads if ask.threads_per_core == 1 else 1
    if idle_factor == 1 and (
        shape.tasks == shape.fewest or 1 in (shape.per_node, ask.tasks_per_core)
    ):
        shape.procs = _ceil(shape.procs, threads) * threads

    memory_per_gres = read_gres(ask.memory_per_tres, prefixed=True)
    memory = _weigh(memory_per_gres, task_gres)
    node_memory = _weigh(memory_per_gres, node_gres)
    if not (memory or node_memory):
        memory = ask.memory * shape.procs if need.memory_per_cpu else 0
        node_memory = 0 if need.memory_per_cpu else ask.memory
    bounds = []
    if not need.counts_memory:
        bounds.append(Bound("memory", ">=", memory + node_memory))
        memory = node_memory = 0
    bounds.append(Bound("disk", ">=", ask.least_disk))

    nodes, more_nodes, per_node = _spread(shape)
    return Request(
        tasks=shape.tasks,
        procs=shape.procs * idle_factor,
        memory=memory,
        gres=tuple(task_gres.items()),
        node_memory=node_memory,
        node_gres=tuple(node_gres.items()),
        all_memory=need.counts_memory and not (memory or node_memory),
        nodes=nodes,
        more_nodes=more_nodes,
        tasks_per_node=per_node,
        bounds=tuple(bound for bound in bounds if bound.amount),
    )


def _spread(shape: _Shape) -> tuple[int, int, int]:
    """Return `Request.nodes`, `more_nodes` and `tasks_per_node`."""
    if shape.tasks == 1:
        return 0, 0, 0
    if shape.per_node:
        # --ntasks-per-node is a maximum, which gives way to a larger --nodes.
        if _ceil(shape.tasks, shape.per_node) >= shape.fewest:
            return 0, 0, min(shape.per_node, shape.tasks)
        return shape.fewest, 0, 0
    if shape.fewest == shape.tasks or shape.most == 1:
        return shape.fewest, 0, 0
    if shape.fewest == 1 and shape.most == shape.tasks:
        return 0, 0, 0
    return shape.fewest, max(shape.most, shape.fewest), 0


def _weigh(rates: dict[str, int], amounts: dict[str, int]) -> int:
    return max((rate * amounts.get(name, 0) for name, rate in rates.items()), default=0)


def _ceil(total: int, size: int) -> int:
    return -(-total // size)
