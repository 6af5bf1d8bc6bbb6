"""Reads the cluster. PBS lists everything each time; only records that changed are parsed."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs.client import Client, outcome_of
from wikibridge.adapters.pbs.flavour import Flavour, Site
from wikibridge.adapters.pbs.jobs import Listed, is_array_parent, read_job
from wikibridge.adapters.pbs.queues import Queue, read_queue, with_classes
from wikibridge.adapters.pbs.torque_requests import GPUS
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import Settings
from wikibridge.model import Job, JobState, Node, NodeState, Status

T = TypeVar("T")
log = structlog.get_logger()

_RECORDS_BETWEEN_YIELDS = 200


class _Memo(Generic[T]):
    """Remembers what each record meant by its hash: jobs' environments make records large."""

    def __init__(self) -> None:
        self._meanings: dict[int, T] = {}

    async def read(self, records: Iterable[bytes], parse: Callable[[bytes], T]) -> Iterable[T]:
        known, meanings = self._meanings, {}
        for number, record in enumerate(records, 1):
            key = hash(record)
            meanings[key] = known[key] if key in known else parse(record)
            if number % _RECORDS_BETWEEN_YIELDS == 0:
                await trio.lowlevel.checkpoint()
        self._meanings = meanings
        return meanings.values()


class Reader:
    """Its coroutines raise ManagerError, and then leave the tracker as it was."""

    def __init__(self, client: Client, flavour: Flavour, settings: Settings) -> None:
        self.tracker = Tracker()
        self.listed: dict[str, Listed] = {}
        self._client = client
        self._flavour = flavour
        self._site = Site(
            exact_nodes="EXACTNODE" in settings.nodes.match,
            exact_procs="EXACTPROC" in settings.nodes.match,
            counts_from_eligible=settings.priority.use_system_queue_time,
        )
        self._jobs: _Memo[Listed] = _Memo()
        self._nodes: _Memo[Node] = _Memo()

    async def refresh(self) -> None:
        # Nodes come last, so that whatever starts or ends meanwhile is still counted as in use.
        output = await self._list(self._flavour.list_jobs)
        nodes = await self.current_nodes()
        try:
            jobs = await self._jobs.read(self._flavour.split_jobs(output), self._job)
        except ValueError as error:
            raise _unreadable(self._flavour.list_jobs, error) from None
        self.listed = {
            each.job.id: each for each in jobs if each.job.id and not is_array_parent(each.job.id)
        }
        await trio.lowlevel.checkpoint()
        self.tracker.list_jobs(each.job for each in self.listed.values())
        self.tracker.list_nodes(self._with_free_gpus(nodes.values()))
        self.tracker.list_class_limits(q.limits for q in self._site.queues.values() if not q.routes)

    async def current_nodes(self) -> dict[str, Node]:
        """Read the queues and the nodes as they are now."""
        queues = await self._queues()
        output = await self._list(self._flavour.list_nodes)
        try:
            read = await self._nodes.read(self._flavour.split_nodes(output), self._node)
        except ValueError as error:
            raise _unreadable(self._flavour.list_nodes, error) from None
        nodes = {node.name: node for node in read if node.name}
        site = replace(
            self._site,
            queues=queues,
            node_names=frozenset(nodes),
            reports_disk=any(node.disk for node in nodes.values()),
        )
        if site != self._site:
            self._site, self._jobs = site, _Memo()
        return with_classes(nodes, queues.values())

    async def current_jobs(self, ids: Sequence[str]) -> dict[str, Job]:
        """Read a few jobs as they are now. Those that PBS does not show are left out."""
        done = await self._client.run([*self._flavour.list_jobs, *ids])
        if outcome_of(done).status is Status.UNSENT:
            raise ManagerError(f"qstat failed: {done.complaint}")
        try:
            jobs = [self._job(record).job for record in self._flavour.split_jobs(done.stdout)]
        except ValueError:
            return {}
        return {job.id: job for job in jobs}

    async def _list(self, argv: Sequence[str]) -> bytes:
        output = (await self._client.run(argv)).output()
        if not output or output.isspace():
            raise ManagerError(f"{' '.join(argv)} printed nothing")
        return output

    async def _queues(self) -> dict[str, Queue]:
        output = await self._list(self._flavour.list_queues)
        try:
            queues = {name: read_queue(name, rest) for name, rest in self._flavour.queues(output)}
        except ValueError as error:
            raise _unreadable(self._flavour.list_queues, error) from None
        if not queues:
            raise _unreadable(self._flavour.list_queues, "it names no queue")
        return queues

    def _job(self, record: bytes) -> Listed:
        job_id = self._flavour.record_name(record)
        try:
            attributes = self._flavour.job_attributes(record)
            return read_job(job_id, attributes, self._flavour, self._site, int(time.time()))
        except ValueError as error:
            log.warning("bad job record", job=job_id, problem=str(error))
            last = self.listed.get(job_id) or Listed(Job(job_id))
            if last.job.start_time:
                return last
            blocked = f"its record in PBS cannot be read: {error}"
            return Listed(replace(last.job, state=JobState.HOLD, blocked=blocked))

    def _node(self, record: bytes) -> Node:
        try:
            return self._flavour.node(record)
        except ValueError as error:
            name = self._flavour.record_name(record)
            log.warning("bad node record", node=name, problem=str(error))
            note = f"its record in PBS cannot be read: {error}"
            last = self.tracker.nodes.get(name) or Node(name)
            return replace(last, state=NodeState.UNKNOWN, classes=(), note=note)

    def _with_free_gpus(self, nodes: Iterable[Node]) -> Iterable[Node]:
        """Torque's nodes show only their total; those in use appear in the jobs."""
        used: Counter[str] = Counter()
        for each in self.listed.values():
            if each.gpus:
                used.update(dict(each.gpus))
        for node in nodes:
            if node.gres and not node.free_gres:
                free = max(0, dict(node.gres).get(GPUS, 0) - used[node.name])
                yield replace(node, free_gres=((GPUS, free),))
            else:
                yield node


def _unreadable(argv: Sequence[str], problem: object) -> ManagerError:
    return ManagerError(f"the output of {' '.join(argv)} cannot be read: {problem}")
