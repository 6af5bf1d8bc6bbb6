"""A scheduler of its own that stands where the live one does, and can be played forward."""

from collections.abc import Callable, Generator, Sequence
from copy import copy, deepcopy
from functools import wraps
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from wikibridge.config import Settings
from wikibridge.model import Job, JobState, Node, NodeState, Report
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle.recovery import Listing
from wikibridge.scheduler.policy.plugins import Fault, plugin_name
from wikibridge.scheduler.policy.recommended import Recommended
from wikibridge.scheduler.queries.playback import Driven, Playback
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.jobs import JobRecord
from wikibridge.scheduler.state.stored import FairshareWindow, Record, Saved

NewScheduler: TypeAlias = Callable[[Settings, int, Saved], Driven]

_BATCH = 50
_BATCH_COST = 5
"""Reporting a batch of jobs or nodes takes about as long as this many cycles."""
_SEARCH_EFFORT = 0.025
"""A cycle cannot pause, and the full search for the cheapest victims would hold up real starts."""


class Present(NamedTuple):
    """A job as it stood, with its limit made explicit."""

    job: Job
    wclimit: int
    procs: int
    ran: int = 0
    since: int = 0
    bypass: int = 0


def _present(cluster: Cluster, record: JobRecord) -> Present:
    job, run, now = record.job, record.run, cluster.now
    if not run and record.row < 0:
        return Present(job, record.wclimit, record.shape.procs, 0, now)
    if not run:
        since, bypass = (cluster.queue.get(record, each) for each in (queue.SINCE, queue.BYPASS))
        if (settles_at := cluster.settles_at(record)) > now:
            job = replace(job, start_date=settles_at)
        return Present(job, record.wclimit, record.shape.procs, 0, since, bypass)
    stored = run.stored
    paused = max(stored.suspended_for, job.suspended_for)
    paused += now - (stored.suspended_since or now)
    job = replace(
        job,
        state=JobState.SUSPENDED if stored.suspended_since else JobState.RUNNING,
        start_time=stored.start,
        placement=stored.placement,
        suspended_for=paused,
    )
    return Present(job, record.wclimit + stored.extension, run.procs, now - stored.start - paused)


def _unmeasured(node: Node) -> Node:
    """Nobody will report this node again, so only the bookings may say what is in use."""
    return replace(
        node,
        state=NodeState.IDLE if node.state.usable else node.state,
        **dict.fromkeys(("free_procs", "free_memory", "free_disk", "free_swap")),
        free_gres=(),
        load=0.0,
    )


class Original:
    """What replicas are built from. It is taken at one moment, and the live state may move on."""

    def __init__(self, cluster: Cluster, waiting: Sequence[JobRecord]) -> None:
        site, fairshare = cluster.site, cluster.site.fairshare
        self.manager, self.now = cluster.name, cluster.now
        self.jobs = [_present(cluster, each) for each in (*cluster.started.values(), *waiting)]
        jobless = copy(cluster)
        jobless.jobs = {}
        self._listing = Listing(jobless).whole()
        self._plugins, self._users = site.policy.plugins, site.user_numbers.copy()
        self._chosen = cluster.calendar.chosen.copy()
        self._keep_reserving = [each.job.id for each in cluster.promises.keep_reserving]
        settings = site.settings
        self._settings = replace(
            settings,
            server=replace(settings.server, mode="NORMAL"),
            # A site's own bank must not be charged for runs that never happen.
            bank=replace(settings.bank, type="NONE") if self._plugins.banks else settings.bank,
        )
        overrides = filter(None, (cluster.overrides.get(each.job.id) for each in self.jobs))
        self._records: list[Record] = [
            # An awaited job that is left out of the replica must not be taken to have ended.
            *(replace(each, awaited_jobs=frozenset()) for each in overrides),
            *cluster.calendar.administrative.values(),
            *site.ledger.balances.values(),
        ]
        for start, usage in fairshare.windows.items() if fairshare.enabled else ():
            amounts = dict(zip(fairshare.keys, usage.tolist(), strict=False))
            self._records.append(FairshareWindow(start, self.now, amounts))

    def replica(self, new: NewScheduler, runtimes: Sequence[int]) -> Generator[int, None, Playback]:
        """Build one in which `jobs` run for these times. Each step yields its cost in cycles."""
        manager, now, nodes = self.manager, self.now, self._listing.nodes
        scheduler = new(self._settings, now, Saved(self._records))
        scheduler.apply(manager, replace(self._listing, nodes=()), now)
        cluster = scheduler.clusters[manager]
        self._lend_plugins(cluster)
        cluster.search_effort = _SEARCH_EFFORT
        for first in range(0, len(nodes), 4 * _BATCH):
            batch = list(map(_unmeasured, nodes[first : first + 4 * _BATCH]))
            scheduler.apply(manager, Report(nodes=batch), now)
            yield _BATCH_COST
        # With no job in it yet, this is cheap. Later it would work every job out again.
        cluster.calendar.chosen = self._chosen.copy()
        cluster.calendar.invalidate()
        scheduler.decide(manager, now)
        jobs = [each.job for each in self.jobs]
        for first in range(0, len(jobs), _BATCH):
            scheduler.apply(manager, Report(jobs=jobs[first : first + _BATCH]), now)
            yield _BATCH_COST
        confirms = cluster.intake.has_privileged or any(job.depends for job in jobs)
        playback = Playback(scheduler, manager, now, confirms)
        for each, runtime in zip(self.jobs, runtimes, strict=True):
            playback.add_present(each.job, runtime)
            if (record := cluster.jobs.get(each.job.id)) and record.row >= 0:
                cluster.queue.table[queue.SINCE, record.row] = each.since
                cluster.queue.table[queue.BYPASS, record.row] = each.bypass
        # Or the first cycle would work this out for all of them in one step.
        waiting = [record for record in cluster.jobs.values() if record.row >= 0]
        for first in range(0, len(waiting), _BATCH) if cluster.intake.profiles.has_idle else ():
            for record in waiting[first : first + _BATCH]:
                cluster.placer.feasible(record)
            yield _BATCH_COST
        holders = filter(None, map(cluster.jobs.get, self._keep_reserving))
        cluster.promises.keep_reserving = dict.fromkeys(holders)
        return playback

    def _lend_plugins(self, cluster: Cluster) -> None:
        """The site's plugins advise the replica, but are told nothing of what happens in it."""
        lent, live = cluster.policy.plugins, self._plugins
        vars(lent).update(vars(live), admissions=[], start_observers=[], banks=[], observers=[])
        vars(lent).update(call=self._call_plugin)
        for plugin in live.observers:
            if isinstance(plugin, Recommended):
                learner = deepcopy(plugin)
                lent.observers = [learner]
                lent.priorities = [learner if each is plugin else each for each in live.priorities]
        cluster.site.user_numbers = self._users.copy()
        cluster.renew_policy()

    def _call_plugin(self, plugin: object, hook: Callable[..., object], *args: Any) -> object:
        """A hang is watched for as ever. A fault is not logged, since its job may be invented."""

        @wraps(hook)
        def unlogged() -> object:
            try:
                return hook(*args)
            except Exception as error:
                return Fault(plugin_name(plugin), repr(error))

        return self._plugins.call(plugin, unlogged)
