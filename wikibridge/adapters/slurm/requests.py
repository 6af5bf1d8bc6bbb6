"""What a job of Slurm's asks for, as a `Request`."""

import re

from msgspec import Struct

from wikibridge.adapters.slurm.features import UnsupportedError, read_features
from wikibridge.adapters.slurm.gres import read_gres
from wikibridge.adapters.slurm.original_request import Wishes, node_names
from wikibridge.adapters.slurm.records import Boxed, JobRecord, number
from wikibridge.adapters.slurm.site import Config
from wikibridge.model import Bound, NodeSet, Request
from wikibridge.protocol.limits import MAX_COUNT

_CPUS = re.compile(r"\bcpu=(\d+)\b")


class _Shape(Struct):
    tasks: int
    procs: int
    fewest: int
    most: int
    per_node: int

    def fix_nodes(self) -> int:
        """Settle on the fewest nodes allowed, and return the most tasks on one of them."""
        if self.per_node:
            self.fewest = max(self.fewest, _ceil(self.tasks, self.per_node))
        self.most = self.fewest
        self.per_node = self.per_node or _ceil(self.tasks, self.fewest)
        return self.per_node

    def fill_nodes(self, cpus: int) -> None:
        """Take at least that many CPUs on each node: with fewer nodes, or else larger tasks."""
        if cpus <= self.procs * (self.per_node or 1):
            return
        nodes = self.tasks // _ceil(cpus, self.procs)
        if nodes >= self.fewest and not self.per_node:
            self.most = min(self.most, nodes)
        else:
            self.procs = max(self.procs, _ceil(cpus, self.fix_nodes()))


def count_tasks(record: JobRecord, wishes: Wishes) -> tuple[int, int]:
    """Return the tasks and the CPUs of each. 22.05 leaves cpus_per_task null."""
    # Once the job runs, `cpus` is what it was given.
    asked = _CPUS.search(record.tres_req_str)
    cpus = max(int(asked[1]) if asked else number(record.cpus), 1)
    each = number(record.cpus_per_task)
    tasks = number(record.tasks) or number(record.tasks_per_node) * wishes.fewest
    tasks = tasks or cpus // (each or 1)
    each = each or max(cpus // max(tasks, 1), 1)
    # With --overcommit there are fewer CPUs than tasks, and the CPUs are what is taken.
    return max(min(tasks, _ceil(cpus, each)), wishes.fewest, 1), each


def to_request(
    record: JobRecord, wishes: Wishes, config: Config, threads: int, everywhere: frozenset[str]
) -> tuple[Request, NodeSet | None]:
    """Raises UnsupportedError.

    `threads` is how many CPUs Slurm hands out at a time, and `everywhere` names all its nodes.
    """
    _check_kind(record)
    hosts = node_names(wishes.nodes)
    tasks, procs = count_tasks(record, wishes)
    if tasks * procs > MAX_COUNT:
        raise UnsupportedError(f"jobs of over {MAX_COUNT} CPUs")
    excluded = frozenset(node_names(record.excluded_nodes))
    if len(hosts) > (wishes.most or tasks):  # Recent releases take such a list as a choice.
        hosts, excluded = [], excluded | everywhere.difference(hosts)
    fewest = max(wishes.fewest, len(hosts), 1)
    tasks = max(tasks, fewest)
    shape = _Shape(
        tasks, procs, fewest, min(wishes.most or tasks, tasks), number(record.tasks_per_node)
    )
    task_gres = read_gres(record.tres_per_task, prefixed=True)
    node_gres = read_gres(record.tres_per_node, prefixed=True)
    _spread_gres(read_gres(record.tres_per_job, prefixed=True), shape, task_gres, node_gres)

    cpus_per_gres = read_gres(record.cpus_per_tres, prefixed=True)
    shape.procs = max(shape.procs, _weigh(cpus_per_gres, task_gres))
    least_cpus = max(number(record.minimum_cpus_per_node), _weigh(cpus_per_gres, node_gres))
    shape.fill_nodes(least_cpus)
    # With --hint=nomultithread each CPU takes a core, and its idle threads bring no memory.
    idle_factor = threads if number(record.threads_per_core) == 1 else 1
    if idle_factor == 1 and (
        tasks == fewest or 1 in (shape.per_node, number(record.tasks_per_core))
    ):
        shape.procs = _ceil(shape.procs, threads) * threads

    memory_per_gres = read_gres(record.memory_per_tres, prefixed=True)
    memory = _weigh(memory_per_gres, task_gres)
    node_memory = _weigh(memory_per_gres, node_gres)
    if not (memory or node_memory):
        memory = number(record.memory_per_cpu) * shape.procs
        node_memory = number(record.memory_per_node)
    bounds = []
    if not config.counts_memory:
        bounds.append(Bound("memory", ">=", memory + node_memory))
        memory = node_memory = 0
    bounds.append(Bound("disk", ">=", number(record.minimum_tmp_disk_per_node)))

    features, node_set = read_features(record.features)
    nodes, more_nodes, per_node = _spread(shape)
    request = Request(
        tasks=tasks,
        procs=shape.procs * idle_factor,
        memory=memory,
        gres=tuple(task_gres.items()),
        node_memory=node_memory,
        node_gres=tuple(node_gres.items()),
        all_memory=config.counts_memory and not (memory or node_memory),
        nodes=nodes,
        more_nodes=more_nodes,
        tasks_per_node=per_node,
        features=features,
        bounds=tuple(bound for bound in bounds if bound.amount),
        hosts=tuple((host, 1) for host in hosts),
        other_hosts=0 < len(hosts) < max(shape.most, fewest),
        excluded_hosts=excluded,
    )
    return request, node_set


def _check_kind(record: JobRecord) -> None:
    if number(record.het_job_id):
        raise UnsupportedError("heterogeneous jobs")
    if record.cron:
        raise UnsupportedError("scrontab jobs")
    if record.burst_buffer:
        raise UnsupportedError("burst buffers")
    if record.tres_per_socket:
        raise UnsupportedError("generic resources per socket")
    if record.contiguous in (True, Boxed(True, 1)):
        raise UnsupportedError("requests for contiguous nodes")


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


def _spread_gres(
    per_job: dict[str, int], shape: _Shape, per_task: dict[str, int], per_node: dict[str, int]
) -> None:
    """Turn --gpus, which may be spread in any way, into an even spread."""
    for name, count in per_job.items():
        if name in per_task:
            continue
        if name in per_node:
            shape.fewest = min(max(shape.fewest, count // per_node[name]), shape.tasks)
            shape.fix_nodes()
        elif count % shape.tasks == 0:
            per_task[name] = count // shape.tasks
        else:
            shape.fix_nodes()
            per_node[name] = _ceil(count, shape.fewest)


def _weigh(rates: dict[str, int], amounts: dict[str, int]) -> int:
    return max((rate * amounts.get(name, 0) for name, rate in rates.items()), default=0)


def _ceil(total: int, size: int) -> int:
    return -(-total // size)
