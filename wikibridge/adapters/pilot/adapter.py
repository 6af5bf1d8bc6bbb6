"""A pool whose workers come and go with the blocks that it submits to its sites."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import islice

import trio
from msgspec.structs import replace

from wikibridge.adapters.base import UnfitManagerError
from wikibridge.adapters.local.orders import Ended
from wikibridge.adapters.local.pool import Pool
from wikibridge.adapters.local.queue import seconds_run
from wikibridge.adapters.local.requests import Submit
from wikibridge.adapters.local.store import QueuedJob
from wikibridge.adapters.local.workers import Gpus, Worker, visible_gpus
from wikibridge.adapters.pilot.address import callback_host, own_certificate
from wikibridge.adapters.pilot.fleet import Fleet
from wikibridge.adapters.pilot.messages import LEAVING_GRACE, Ticket
from wikibridge.adapters.pilot.roster import Roster
from wikibridge.adapters.pilot.sites import Block, PilotWorker, Site
from wikibridge.adapters.pilot.sizing import Need
from wikibridge.adapters.registry import Context
from wikibridge.config import ManagerSettings, Settings
from wikibridge.config.parameters.policy import JobSettings
from wikibridge.errors import WikibridgeError
from wikibridge.model import DONE, Capabilities, JobState, Node, NodeState, Outcome, Start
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
        declared = max((site.gpus for site in self.sites if site.here), default=0)
        self.roster = Roster(self, Gpus(visible_gpus() or tuple(map(str, range(declared)))))
        self._started_at: dict[int, float] = {}
        """When each job on a worker began, on trio's clock."""
        self._clock_offset = 0.0
        self._hopeless: set[str] = set()

    def built_from(self, settings: Settings) -> object:
        return settings.sites

    async def open(self, nursery: trio.Nursery) -> None:
        self._certificate = own_certificate(self._settings.server)
        self._clock_offset = time.time() - trio.current_time()
        self._move_times(0)
        self.fleet = Fleet(self)
        self.roster.inherit(self.fleet.sites)
        for entry in self.queue.entries.values():
            if entry.other_sites and entry.state is JobState.IDLE:
                entry.other_sites = self._sites_left(entry)
                self.queue.save(entry)
        if not self.watching:
            for site in self.fleet.sites:
                for block in list(site.blocks.values()):
                    await self.issue(site, block)
            nursery.start_soon(self.fleet.run)

    def accept(self, submit: Submit) -> Submit:
        sites = list(filter(_need(submit)._replace(wclimit=1).fits, self.sites))
        if not sites or len(submit.features) > 1:
            raise WikibridgeError(self._why_no_site(submit))
        longest = max(site.longest_job for site in sites)
        if submit.wclimit > longest:
            raise WikibridgeError(
                f"the job asks for {format_duration(submit.wclimit)}, and MAXTIME allows"
                f" at most {format_duration(longest)}"
            )
        self.fleet.wake()
        return replace(submit, wclimit=submit.wclimit or self._default_wclimit(submit, sites))

    def details(self) -> Mapping[str, object]:
        return {"sites": [site.describe(trio.current_time()) for site in self.sites]}

    def troubles(self) -> Mapping[str, str]:
        failing = {f"site {site.name}": site.problem for site in self.sites if site.failing}
        return {**super().troubles(), **failing}

    def show_nodes(self) -> None:
        self.follow_clock()
        now, offered = trio.current_time(), set[Gpus]()
        for site in self.fleet.sites:
            for node in site.throttled_nodes(now, offered):
                self.tracker.put_node(node)
        for site in self.sites:
            self._show_if_resting(site, now)

    def start(self, entry: QueuedJob, command: Start) -> Outcome:
        outcome = super().start(entry, command)
        if outcome is DONE:
            _site_of(self.workers[entry.node]).score.last_used = trio.current_time()
        return outcome

    def occupy(self, worker: Worker, entry: QueuedJob) -> None:
        super().occupy(worker, entry)
        _site_of(worker).load += 1
        self._started_at[entry.id] = trio.current_time() - seconds_run(entry)

    def vacate(self, worker: Worker, entry: QueuedJob) -> None:
        super().vacate(worker, entry)
        _site_of(worker).load -= 1
        del self._started_at[entry.id]

    def follow_clock(self) -> None:
        """Keep the times that lie ahead the same distance away when the wall clock is stepped."""
        step = round(time.time() - trio.current_time() - self._clock_offset)
        if step:
            self._clock_offset += step
            self._move_times(step)

    def waiting(self) -> Counter[Need]:
        """The jobs that want nothing but a worker, counted no further than the sites could take."""
        # A back-off may have ended since the last report.
        self.show_nodes()
        self._fail_stranded_jobs()
        waiting: Counter[Need] = Counter()
        held_back = self.held_back() if self.queue.with_waiting_jobs else ()
        enough = sum(site.limit for site in self.sites)
        for array in self.queue.with_waiting_jobs.values():
            if not array.batch.submit.depends:
                need = _need(array.batch.submit)
                ready = islice((job for job in array.waiting if job not in held_back), enough)
                diversions = Counter(self.queue.entries[job].other_sites for job in ready)
                for sites, count in diversions.items():
                    waiting[need._replace(sites=sites or need.sites)] += count
        return waiting

    async def issue(self, site: Site, block: Block) -> Ticket:
        """Let a block's workers in, and return their ticket."""
        name, settings = block.shape.name, site.settings
        attend = partial(self.roster.attend, site, block)
        await self._listener.admit(name, block.key, attend, family=True)
        host = callback_host(self._settings.server, settings)
        port = settings.callback_port or self._listener.port
        times = block.shape.seconds, settings.reconnect_time
        return Ticket(name, block.key, host, port, self._certificate, *times)

    def revoke(self, block: Block) -> None:
        self._listener.revoke(block.shape.name)

    def on_end(self, worker: PilotWorker, entry: QueuedJob, ended: Ended) -> None:
        """A job that fails says nothing about its site, unless it then succeeds at another."""
        self.vacate(worker, entry)
        if ended.unfit and not entry.fate:
            entry.unfit_sites = tuple(sorted({*entry.unfit_sites, worker.site.name}))
            entry.other_sites = self._sites_left(entry)
            if set(entry.other_sites) - self._hopeless:
                worker.site.unfit = entry.unfit_note = ended.note
                entry.retrying = True
                self.take_back(entry, blame=False, delay=0)
                return
            entry.unfit_sites = entry.other_sites = ()
        elif ended.exit_code == 0:
            worker.site.score.add(SUCCESS)
            for site in self.sites if entry.unfit_sites else ():
                if site.name in entry.unfit_sites:
                    site.fail(f"a job that ran at {worker.site.name} {site.unfit}")
        self.conclude(entry, ended)

    def overran(self, worker: PilotWorker, entry: QueuedJob) -> bool:
        """Whether a job was past its limit when its worker was last in touch.

        The wall clock knows of suspensions and trio's of no steps, so both must say so.
        """
        now = trio.current_time()
        unseen = 0 if worker.connection else now - worker.lost_at
        ran = (entry.suspended_at or time.time()) - entry.start_time - entry.suspended_for
        elapsed = now - unseen - self._started_at[entry.id]
        return min(ran, elapsed) > self.queue.submission(entry).wclimit

    def take_back(self, entry: QueuedJob, *, blame: bool, delay: int = RERUN_DELAY) -> None:
        """Deal with a started job that no worker has any longer. Only blame uses up a try."""
        entry.lost_workers += blame
        if entry.fate in ("cancel", "wallclock") or (blame and entry.lost_workers >= self._tries):
            entry.fate = "" if entry.fate == "requeue" else entry.fate
            note = f"lost its worker in each of {entry.lost_workers} tries"
            self.conclude(entry, Ended(str(entry.id), entry.attempts, None, note=note))
        else:
            self.queue.put_back(entry, not_before=delay and int(time.time()) + delay)
            self.commit_soon()

    def _fail_stranded_jobs(self) -> None:
        """End the jobs that could not start, once every site that is left to try is down."""
        before, self._hopeless = self._hopeless, {site.name for site in self.sites if site.hopeless}
        for entry in list(self.queue.entries.values()) if self._hopeless - before else ():
            stranded = entry.other_sites and self._hopeless.issuperset(entry.other_sites)
            if stranded and entry.state is JobState.IDLE:
                why = f"{entry.unfit_note}; and {', '.join(entry.other_sites)} cannot be reached"
                self.queue.finish(entry, JobState.REMOVED, why)
                self.commit_soon()

    def _sites_left(self, entry: QueuedJob) -> tuple[str, ...]:
        sites = filter(_need(self.queue.submission(entry)).fits, self.sites)
        return tuple(site.name for site in sites if site.name not in entry.unfit_sites)

    def _show_if_resting(self, site: Site, now: float) -> None:
        """A site that has no worker needs a node, in whose note to tell the jobs why they wait."""
        resting = site.backing_off(now) and bool(self.queue.with_waiting_jobs)
        if resting and not any(block.workers for block in site.blocks.values()):
            features, note = frozenset({site.name}), site.restraint(now)
            self.tracker.put_node(
                Node(site.name, NodeState.DRAINED, procs=0, features=features, note=note)
            )
        elif site.name in self.tracker.nodes:
            self.tracker.drop_node(site.name)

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
        sites = [site for site in self.sites if submit.features <= {site.name}]
        if any(map(_need(submit)._replace(wclimit=1, asked_for_site=True).fits, sites)):
            return "only sites with GPUS can hold the job: give --gpus, or name one with --feature"
        offers = ", ".join(
            f"{site.name} has JOBSPERNODE={site.settings.jobs_per_node} MEMORY={site.memory}"
            f" GPUS={site.gpus}"
            for site in sites
        )
        wanted = f"{submit.procs} processors, {submit.memory} MB and {submit.gpus} GPUs"
        return f"no worker can hold {wanted}: {offers}"


def _need(submit: Submit) -> Need:
    sites = tuple(submit.features)
    return Need(submit.wclimit, submit.procs, submit.memory, submit.gpus, sites, bool(sites))


def _site_of(worker: Worker) -> Site:
    assert isinstance(worker, PilotWorker)
    return worker.site
