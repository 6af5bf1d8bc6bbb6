"""Polls Slurm and carries out the scheduler's commands."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from itertools import groupby

import structlog
import trio
from msgspec import Raw, Struct
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.adapters.process import NotRunError
from wikibridge.adapters.registry import Context
from wikibridge.adapters.slurm.checks import find_faults, find_script_faults, find_slowness
from wikibridge.adapters.slurm.client import Client, Update
from wikibridge.adapters.slurm.gate import Gate
from wikibridge.adapters.slurm.jobs import Rules
from wikibridge.adapters.slurm.nodes import threads_by_partition, to_node
from wikibridge.adapters.slurm.original_request import own_wishes
from wikibridge.adapters.slurm.queue import Queue
from wikibridge.adapters.slurm.records import NodeRecord, Unreadable, read_each
from wikibridge.adapters.slurm.site import Config, Site
from wikibridge.adapters.slurm.starts import REFUSAL_STANDS, Starts
from wikibridge.adapters.slurm.watch import Watch
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import ManagerSettings
from wikibridge.model import (
    Cancel,
    Command,
    JobState,
    Node,
    NodeState,
    Outcome,
    Report,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)

RENEW_WITHIN = 180 * 86400
"""An "infinite" reservation lasts 365 days."""

log = structlog.get_logger()


class _NodeName(Struct):
    name: str


def create(manager: ManagerSettings, context: Context) -> Adapter:
    watch_only = context.settings.server.mode == "TEST"
    return SlurmAdapter(Client(manager.timeout), manager.gate, os.geteuid(), watch_only=watch_only)


async def check(client: Client, gate: str, uid: int) -> tuple[Config, Site]:
    """Raise UnfitManagerError, naming all that is missing, unless the gate will work."""
    try:
        config, site = await client.setup()
    except NotRunError as error:
        raise UnfitManagerError(f"{error}; Slurm's commands must be on PATH") from None
    faults = find_faults(config, site, gate, time.time()) + find_script_faults(config, gate)
    if uid != 0:
        faults.append("only root can let jobs through the gate, so this must run as root")
    if faults:
        lines = "".join(f"\n- {fault}" for fault in faults)
        raise UnfitManagerError(f"Slurm is not ready (see `wikibridge setup slurm`):{lines}")
    return config, site


class SlurmAdapter(Adapter):
    def __init__(self, client: Client, gate: str, uid: int, *, watch_only: bool = False) -> None:
        self._client = client
        self._gate = Gate(gate)
        self._uid = uid
        self._watch_only = watch_only
        self._config = Config()
        self._site = Site()
        self._tracker = Tracker()
        self._starts = Starts(self._gate, watch_only=watch_only)
        self._queue = Queue(self._gate, self._starts)
        self._watch = Watch(client, lambda: self._jobs_wait, lambda: self._starts.due)
        self._jobs_wait = False
        self._nodes: dict[NodeRecord, Node] = {}
        self._next_renewal = -math.inf

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            config, _ = await self._read_setup()
            for advice in [] if self._watch_only else find_slowness(config):
                log.warning("Slurm will be slow to start jobs", cause=advice)
        except ManagerError:
            pass  # slurmctld may come up later, and every poll checks again.
        task_status.started()
        await self._watch.run()

    async def changed(self) -> None:
        await self._watch.changed()

    def details(self) -> Mapping[str, object]:
        return {
            "version": self._config.version,
            "gate": self._gate.licence,
            "unconfirmed starts": len(self._starts),
            "undone starts": self._starts.undone,
            "unreadable jobs": self._queue.unreadable,
        }

    async def poll(self, *, full: bool = False) -> Report:
        await self._watch.before_poll()
        began = trio.current_time()
        config, site = await self._read_setup()
        # Nodes last: what a job has freed must not look taken until the next poll.
        raw_jobs, raw_nodes = await self._client.jobs(), await self._client.nodes()
        if site.partitions != self._site.partitions:
            self._nodes = {}
        self._config, self._site = config, site
        self._list_nodes(raw_nodes)
        self._list_jobs(raw_jobs)
        self._watch.after_poll(trio.current_time() - began)
        await self._mend(self._starts.take_updates())
        await self._renew_gate()
        return self._tracker.take()

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for kind, group in groupby(commands, type):
            run = list(group)
            if kind is Start:
                outcomes += await self._start([each for each in run if isinstance(each, Start)])
            elif kind is Cancel:
                outcomes += await self._cancel([each.job for each in run])
            else:
                outcomes += [await self._control(each) for each in run]
        return outcomes

    async def _read_setup(self) -> tuple[Config, Site]:
        if self._watch_only:
            return await self._client.setup()
        return await check(self._client, self._gate.licence, self._uid)

    def _list_nodes(self, raws: list[Raw]) -> None:
        known, self._nodes = self._nodes, {}
        unreadable = []
        for record in read_each(raws, NodeRecord):
            if not isinstance(record, Unreadable):
                self._nodes[record] = known.get(record) or to_node(record, self._site.partitions)
            elif named := record.as_(_NodeName):
                old = self._tracker.nodes.get(named.name, Node(named.name))
                note = f"its record in Slurm cannot be read: {record.problem}"
                unreadable.append(replace(old, state=NodeState.UNKNOWN, note=note))
        self._tracker.list_nodes([*self._nodes.values(), *unreadable])

    def _list_jobs(self, raws: list[Raw]) -> None:
        site, now = self._site, time.time()
        spans = [each.span for each in site.reservations.values() if each.span.nodes]
        rules = Rules(
            self._config,
            threads_by_partition(self._nodes) if self._config.whole_cores else {},
            frozenset(span.name for span in spans),
            frozenset(name for name, each in site.partitions.items() if not each.starts_jobs),
            frozenset(self._tracker.nodes),
        )
        free = {
            name: licence.free - sum(holder.licences[name] for holder in site.holders(name, now))
            for name, licence in site.licences.items()
        }
        self._queue.read(raws, rules, self._tracker.nodes, free)
        self._tracker.list_jobs(self._queue.jobs.values())
        self._tracker.list_reservations(spans)
        self._jobs_wait = any(job.state is JobState.IDLE for job in self._queue.jobs.values())

    async def _mend(self, updates: list[Update]) -> None:
        for update, outcome in zip(updates, await self._client.update(updates), strict=True):
            if outcome.status is not Status.DONE:
                log.debug("Slurm did not update a job", job=update.job, cause=outcome.message)

    async def _renew_gate(self) -> None:
        now = time.time()
        if self._watch_only or trio.current_time() < self._next_renewal:
            return
        for holder in self._site.holders(self._gate.licence, now):
            if holder.span.end - now < RENEW_WITHIN:
                self._next_renewal = trio.current_time() + 3600
                name = f"ReservationName={holder.span.name}"
                outcome = await self._client.control("update", name, "EndTime=now+365days")
                if outcome.status is not Status.DONE:
                    log.error("cannot renew the gate's reservation", cause=outcome.message)

    async def _start(self, starts: list[Start]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        updates: dict[int, Update] = {}
        taken: set[str] = set()
        for index, start in enumerate(starts):
            plan = (
                _refusal("it is being started") if start.job in taken else self._plan(start, index)
            )
            if isinstance(plan, Update):
                updates[index] = plan
                taken.add(start.job)
                self._queue.free_licences.subtract(self._queue.entries[start.job].licences)
            else:
                outcomes[index] = plan
        sent = await self._client.update(list(updates.values()))
        for index, outcome in zip(updates, sent, strict=True):
            outcomes[index] = outcome
            if outcome.status in (Status.DONE, Status.UNKNOWN):
                start = starts[index]
                job, record = self._tracker.jobs[start.job], self._queue.entries[start.job].record
                self._tracker.put_job(self._starts.begin(job, record, start.placement))
        return [outcomes[index] for index in range(len(starts))]

    def _plan(self, start: Start, rank: int) -> Update | Outcome:
        """Slurm accepts nearly any update, so what cannot work is refused here."""
        job, entry = self._tracker.jobs.get(start.job), self._queue.entries.get(start.job)
        if job is None or entry is None:
            return _refusal(f"Slurm lists no job {start.job}")
        if job.state is not JobState.IDLE or job.blocked:
            return _refusal(job.blocked or f"the job is {job.state.lower()}", passing=True)
        if lack := self._queue.lacks_licence(entry):
            return _refusal(lack, passing=True)
        nodes = list(dict.fromkeys(share.node for share in start.placement))
        partitions = [job.job_class, *entry.partitions]
        for name in nodes:
            node = self._tracker.nodes.get(name)
            if node is None:
                return _refusal(f"Slurm lists no node {name}")
            if not node.state.usable:
                return _refusal(f"node {name} is {node.state.lower()}", passing=True)
            partitions = [each for each in partitions if each in dict(node.classes)]
        if not partitions:
            return _refusal("no partition of the job has all of these nodes")
        wishes, request = own_wishes(entry.record), job.requests[0]
        if not wishes.fewest <= len(nodes) <= min(wishes.most or request.tasks, request.tasks):
            return _refusal(f"the job's request does not allow {len(nodes)} nodes")
        if request.excluded_hosts.intersection(nodes) or dict(request.hosts).keys() - nodes:
            return _refusal("these nodes go against the job's --nodelist or --exclude")
        return self._gate.start(start.job, entry.record, partitions[0], nodes, rank)

    async def _cancel(self, jobs: list[str]) -> list[Outcome]:
        # scancel of an unknown job succeeds, and of a bare number may end a whole array.
        known = [job for job in dict.fromkeys(jobs) if job in self._queue.entries]
        outcomes = dict(zip(known, await self._client.cancel(known), strict=True))
        return [outcomes.get(job) or _refusal(f"Slurm lists no job {job}") for job in jobs]

    async def _control(self, command: Command) -> Outcome:
        if not isinstance(command, Suspend | Resume | Requeue):
            return _refusal("Slurm has no place for this")
        if command.job not in self._queue.entries:
            return _refusal(f"Slurm lists no job {command.job}")
        if isinstance(command, Resume) and (refusal := await self._check_room(command.job)):
            return refusal
        # A job is reported as running up to a second or so before Slurm agrees.
        starting = command.job in self._starts.placements()
        deadline = trio.current_time() + (REFUSAL_STANDS if starting else 0)
        while True:
            outcome = await self._client.control(type(command).__name__.lower(), command.job)
            if not outcome.passing or trio.current_time() >= deadline:
                return outcome
            await trio.sleep(0.1)

    async def _check_room(self, job_id: str) -> Outcome | None:
        """Slurm would resume a job on CPUs that others are using."""
        try:
            self._list_nodes(await self._client.nodes())
        except ManagerError as error:
            return Outcome(Status.UNSENT, str(error))
        free = {node.name: node.free_procs or 0 for node in self._tracker.nodes.values()}
        for starting, placement in self._starts.placements().items():
            procs = self._tracker.jobs[starting].requests[0].procs
            for share in () if starting == job_id else placement:
                free[share.node] = free.get(share.node, 0) - share.tasks * procs
        job = self._tracker.jobs[job_id]
        for share in job.placement:
            if free.get(share.node, 0) < (share.procs or share.tasks * job.requests[0].procs):
                return _refusal(f"its CPUs on {share.node} are in use", passing=True)
        return None


def _refusal(message: str, *, passing: bool = False) -> Outcome:
    return Outcome(Status.REFUSED, message, passing)
