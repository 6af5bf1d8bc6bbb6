"""A pool whose workers come and go with the blocks that it submits to its sites."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import islice

import trio
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.local.orders import Ended
from wikibridge.adapters.local.pool import Pool, Worker
from wikibridge.adapters.local.requests import Submit
from wikibridge.adapters.local.store import QueuedJob
from wikibridge.adapters.pilot.address import callback_host, own_certificate
from wikibridge.adapters.pilot.fleet import Fleet
from wikibridge.adapters.pilot.messages import (
    LEAVING_GRACE,
    FromWorker,
    Ready,
    Ticket,
    WorkerConnection,
)
from wikibridge.adapters.pilot.sites import Block, Site
from wikibridge.adapters.pilot.sizing import Need
from wikibridge.adapters.registry import Context
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.config import ManagerSettings, Settings
from wikibridge.config.parameters.policy import JobSettings
from wikibridge.errors import WikibridgeError
from wikibridge.model import DONE, Capabilities, JobState, Node, Outcome, Start
from wikibridge.score import SUCCESS
from wikibridge.text import format_duration

DEFAULT_WCLIMIT = 600
RERUN_DELAY = LEAVING_GRACE + 2
"""Seconds after which a lost worker has certainly ended what was left of its jobs."""


class PilotAdapter(Pool):
    capabilities = Capabilities(elastic=True)
    reruns = True

    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        super().__init__(manager, context)
        settings = context.settings
        self.sites = [Site(site) for site in settings.sites if site.manager in ("", manager.name)]
        if not self.sites:
            raise UnfitManagerError(f"no SITECFG serves the pilot pool {manager.name}")
        if context.listener is None:
            raise UnfitManagerError("TYPE=PILOT needs a port for its workers to dial")
        self._listener = context.listener
        self._settings = settings
        self._tries = manager.tries
        self._site_of: dict[str, Site] = {}
        self._started_at: dict[int, float] = {}
        """When each job on a worker began, on trio's clock."""
        self._clock_offset = 0.0

    def built_from(self, settings: Settings) -> object:
        return settings.sites

    async def open(self, nursery: trio.Nursery) -> None:
        self._certificate = own_certificate(self._settings.server)
        self._clock_offset = time.time() - trio.current_time()
        self._move_times(0)
        for entry in self.queue.started():
            self._take_back(entry, blame=False)
        if not self.watching:
            self._fleet = Fleet(self.sites, self.folder, self._waiting, self._issue, self._evict)
            nursery.start_soon(self._fleet.run)

    def accept(self, submit: Submit) -> Submit:
        sites = [s for s in self.sites if s.holds(submit.procs, submit.memory, 1, submit.features)]
        if not sites:
            raise WikibridgeError(self._why_no_site(submit))
        longest = max(site.longest_job for site in sites)
        if submit.wclimit > longest:
            raise WikibridgeError(
                f"the job asks for {format_duration(submit.wclimit)}, and MAXTIME allows"
                f" at most {format_duration(longest)}"
            )
        self._fleet.wake()
        return replace(submit, wclimit=submit.wclimit or self._default_wclimit(submit, sites))

    def details(self) -> Mapping[str, object]:
        return {"sites": [site.describe(trio.current_time()) for site in self.sites]}

    def troubles(self) -> Mapping[str, str]:
        return {f"site {site.name}": site.problem for site in self.sites if site.failing}

    def show_nodes(self) -> None:
        self._follow_clock()
        now = trio.current_time()
        for site in self.sites:
            for node in site.throttled_nodes(now):
                self.tracker.put_node(node)

    def start(self, entry: QueuedJob, command: Start) -> Outcome:
        outcome = super().start(entry, command)
        if outcome is DONE:
            self._site_of[entry.node].score.last_used = trio.current_time()
        return outcome

    def occupy(self, worker: Worker, entry: QueuedJob) -> None:
        super().occupy(worker, entry)
        self._site_of[worker.node.name].load += 1
        self._started_at[entry.id] = trio.current_time()

    def vacate(self, worker: Worker, entry: QueuedJob) -> None:
        super().vacate(worker, entry)
        self._site_of[worker.node.name].load -= 1
        del self._started_at[entry.id]

    def _follow_clock(self) -> None:
        """Keep the times that lie ahead the same distance away when the wall clock is stepped."""
        step = round(time.time() - trio.current_time() - self._clock_offset)
        if step:
            self._clock_offset += step
            self._move_times(step)

    def _move_times(self, step: int) -> None:
        for worker in self.workers.values():
            worker.node = replace(worker.node, available_until=worker.node.available_until + step)
        latest = int(time.time()) + RERUN_DELAY
        for entry in self.queue.entries.values():
            if entry.not_before and entry.state is JobState.IDLE:
                entry.not_before = min(entry.not_before + step, latest)
                self.queue.save(entry)

    def _default_wclimit(self, submit: Submit, sites: list[Site]) -> int:
        """The scheduler's own default, ten days, would ask for blocks that no site grants."""
        jobs = self._settings.jobs
        job_class = self._settings.credentials.get("class", submit.job_class)
        system = (
            jobs.default_wclimit if jobs.default_wclimit != JobSettings().default_wclimit else 0
        )
        lengths = [site.longest_job for site in sites]
        usual = min(DEFAULT_WCLIMIT, math.ceil(min(lengths) / 2))
        wanted = job_class.default_wclimit or system or usual
        return min(filter(None, [wanted, max(lengths), job_class.max_wclimit, jobs.max_wclimit]))

    def _why_no_site(self, submit: Submit) -> str:
        if not any(submit.features <= {site.name} for site in self.sites):
            names = ", ".join(site.name for site in self.sites)
            return f"a worker's only feature is the name of its site: {names}"
        offers = ", ".join(
            f"{site.name} has JOBSPERNODE={site.settings.jobs_per_node} MEMORY={site.memory}"
            for site in self.sites
            if submit.features <= {site.name}
        )
        return f"no worker can hold {submit.procs} processors and {submit.memory} MB: {offers}"

    def _waiting(self) -> Counter[Need]:
        """The jobs that want nothing but a worker, counted no further than the sites could take."""
        # A back-off may have ended since the last report.
        self.show_nodes()
        waiting: Counter[Need] = Counter()
        held_back = self.held_back() if self.queue.with_waiting_jobs else ()
        enough = sum(site.limit for site in self.sites)
        for family in self.queue.with_waiting_jobs.values():
            submit = family.batch.submit
            if not submit.depends:
                need = Need(submit.wclimit, submit.procs, submit.memory, tuple(submit.features))
                ready = (1 for job in family.waiting if job not in held_back)
                waiting[need] += sum(islice(ready, enough))
        return +waiting

    async def _issue(self, site: Site, block: Block) -> Ticket:
        name = block.shape.name
        await self._listener.admit(name, block.key, partial(self._attend, site, block), family=True)
        host = callback_host(self._settings.server, site.settings)
        port = site.settings.callback_port or self._listener.port
        return Ticket(name, block.key, host, port, self._certificate)

    def _evict(self, site: Site, block: Block) -> None:
        for worker in list(block.workers):
            self._remove(block, worker, blame=False)
        self._listener.revoke(block.shape.name)

    async def _attend(self, site: Site, block: Block, channel: Channel) -> None:
        connection = WorkerConnection(channel)
        worker: Worker | None = None

        def hear(message: FromWorker) -> None:
            nonlocal worker
            if isinstance(message, Ready) and worker is None:
                worker = self._add(site, block, message.host, connection)
            elif isinstance(message, Ended) and worker is not None:
                self._on_end(site, block, worker, message)

        cause = await connection.serve(hear)
        if worker is not None and worker in block.workers:
            self._on_loss(site, block, worker, cause)

    def _add(self, site: Site, block: Block, host: str, connection: WorkerConnection) -> Worker:
        if block.shape.name not in site.blocks or block.arrivals >= block.shape.nodes:
            raise ManagerError("its block expects no more workers")
        self._follow_clock()
        now = block.wanted = trio.current_time()
        block.began = min(block.began, now)
        block.arrivals += 1
        site.failing = False
        node = Node(
            f"{site.name}.{block.shape.name}.{block.arrivals}",
            procs=site.settings.jobs_per_node,
            memory=site.memory,
            features=frozenset({site.name}),
            available_until=math.ceil(time.time() + site.time_left(block, now)),
            extra=(("HOST", host[:255]),),
        )
        worker = self.workers[node.name] = Worker(node, connection.send)
        block.workers.append(worker)
        self._site_of[node.name] = site
        self.show_nodes()
        self.log.info("worker connected", node=node.name, host=host[:255])
        return worker

    def _on_end(self, site: Site, block: Block, worker: Worker, ended: Ended) -> None:
        entry = worker.jobs.get(ended.job)
        if entry is not None and entry.attempts == ended.attempt:
            self.vacate(worker, entry)
            self.conclude(entry, ended)
            block.wanted = trio.current_time()
            # A job that fails by itself says nothing about the site, either way.
            if ended.exit_code == 0:
                site.score.add(SUCCESS)

    def _on_loss(self, site: Site, block: Block, worker: Worker, cause: str) -> None:
        if site.time_left(block, trio.current_time()) > 0:
            site.fail(f"a worker was lost: {cause}")
            self.log.warning("worker lost", node=worker.node.name, cause=cause)
        self._remove(block, worker, blame=True)
        if block.workers or block.arrivals < block.shape.nodes:
            self._fleet.check(site)
        else:
            self._fleet.release(site, block)

    def _remove(self, block: Block, worker: Worker, *, blame: bool) -> None:
        self._follow_clock()
        for entry in list(worker.jobs.values()):
            if blame and not entry.fate and self._overran(entry):
                entry.fate = "wallclock"
            self.vacate(worker, entry)
            self._take_back(entry, blame=blame)
        block.workers.remove(worker)
        del self.workers[worker.node.name], self._site_of[worker.node.name]
        self.tracker.drop_node(worker.node.name)

    def _overran(self, entry: QueuedJob) -> bool:
        """The wall clock knows of suspensions and trio's of no steps, so both must say so."""
        ran = (entry.suspended_at or time.time()) - entry.start_time - entry.suspended_for
        elapsed = trio.current_time() - self._started_at[entry.id]
        return min(ran, elapsed) > self.queue.submission(entry).wclimit

    def _take_back(self, entry: QueuedJob, *, blame: bool) -> None:
        """Deal with a job whose worker is gone. A stop of the daemon does not use up a try."""
        entry.lost_workers += blame
        if entry.fate in ("cancel", "wallclock") or entry.lost_workers >= self._tries:
            entry.fate = "" if entry.fate == "requeue" else entry.fate
            note = f"lost its worker in each of {entry.lost_workers} tries"
            self.conclude(entry, Ended(str(entry.id), entry.attempts, None, note=note))
        else:
            self.queue.put_back(entry, not_before=int(time.time()) + RERUN_DELAY)
            self.commit_soon()
