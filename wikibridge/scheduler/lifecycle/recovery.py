"""Builds a cluster from stored records: at start-up, and again after a bug has struck it."""

from collections.abc import Mapping, Sequence

from msgspec.structs import asdict, replace

from wikibridge.model import Job, Report
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import failed_starts, queueing, runs
from wikibridge.scheduler.lifecycle.transitions import Event
from wikibridge.scheduler.results import JobsFailedError
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state.endings import Endings
from wikibridge.scheduler.state.jobs import Run, RunState
from wikibridge.scheduler.state.stored import (
    AdminReservation,
    ClusterRecord,
    Overrides,
    Saved,
    StoredEnding,
    StoredRun,
)


def restore(
    name: str,
    site: Site,
    now: int,
    records: Sequence[ClusterRecord],
    quarantine: "Quarantine",
    counted_until: int = 0,
) -> Cluster:
    """Fairshare has already counted the stored runs until `counted_until`, if that is given."""
    try:
        return _restore(name, site, now, quarantine.screen_stored(records), counted_until)
    except JobsFailedError as failure:
        # One stored job must not keep the daemon from starting.
        for job, error in failure.errors.items():
            site.warn("job cannot be scheduled", name, job.id, error=repr(error))
            quarantine.set_aside(job, error)
        del site.accounting[name]
        site.recount(now)
        return _restore(name, site, now, quarantine.screen_stored(records), now)


def _restore(
    name: str, site: Site, now: int, records: Sequence[ClusterRecord], counted_until: int
) -> Cluster:
    saved = Saved(records)
    endings = Endings(name, site.journal, site.recent, saved.of_type(StoredEnding))
    cluster = Cluster(name, site, now, endings)
    cluster.calendar.administrative = {each.name: each for each in saved.of_type(AdminReservation)}
    for overrides in saved.of_type(Overrides):
        cluster.overrides[overrides.job] = overrides
        if overrides.deferrals and overrides.deferred_until > now:
            failed_starts.watch_nodes(cluster, overrides.job, overrides.refused_nodes)
        for job in overrides.vanished_dependencies & endings.by_job.keys():
            endings.by_job[job].succeeded, endings.by_job[job].vanished = None, True
            endings.add(job, endings.by_job[job])
        if overrides.vanished_dependencies:
            cluster.put_overrides(replace(overrides, vanished_dependencies=frozenset()))
    # They count towards the limits that all managers share, whether or not this one answers.
    failed = {}
    for stored in saved.of_type(StoredRun):
        try:
            record, run = queueing.add(cluster, stored.job), Run(stored)
            record.first_seen = min(stored.start, now)
            runs.adopt(cluster, record, run, Event.RESTORE, counted_until or stored.start)
            cluster.pending.unanswered.append(run)
        except Exception as error:
            failed[stored.job] = error
    if failed:
        raise JobsFailedError(failed)
    return cluster


def dismantle(cluster: Cluster) -> list[ClusterRecord]:
    """Take the cluster out of the site's usage, and return what `restore` needs to rebuild it.

    It relies on little, since a failure may have left a change half made.
    """
    site, calendar = cluster.site, cluster.calendar
    del site.accounting[cluster.name]
    site.recount(cluster.now)
    records: list[ClusterRecord] = [
        *cluster.overrides.values(),
        *cluster.endings.stored.values(),
        *(calendar.administrative | calendar.lapsed).values(),
    ]
    for job, record in cluster.jobs.items():
        if record.run and record.run.state is RunState.DECIDED:
            site.journal.records[f"run {cluster.name} {job}"] = None
            site.policy.teller.debit(cluster.name, job, record.profile.account, 0)
        elif record.run:
            records.append(record.run.stored)
    return records


def carry_over(broken: Cluster, rebuilt: Cluster) -> None:
    """Keep what the manager has said, and what it has been asked, though neither is stored."""
    rebuilt.capabilities, rebuilt.problem = broken.capabilities, broken.problem
    rebuilt.earliest_start = broken.earliest_start
    for job, record in rebuilt.started.items():
        if record.run and (old := broken.jobs[job].run):
            record.run.accepted, record.run.stop = old.accepted, old.stop


class Listing:
    """All that a manager has reported, which a rebuilt cluster is told again.

    An adapter reports only changes, even in a full poll, so it cannot supply this.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._nodes = {node.name: node for node in cluster.table.reported()}
        listed = cluster.jobs.keys() - cluster.pending.missing.keys() if cluster.reported else ()
        self._jobs = {job: r.reported for job, r in cluster.jobs.items() if job in listed}
        self._lists = Report(
            reservations=cluster.calendar.managers,
            class_limits=list(cluster.class_limits.values()),
            quotas=cluster.planner.quotas.reported,
        )

    def add(self, report: Report) -> None:
        for name in report.gone_nodes:
            self._nodes.pop(name, None)
        self._nodes |= {node.name: node for node in report.nodes}
        self._jobs |= {job.id: job for job in report.jobs}
        for name in report.gone_jobs:
            # How a job ended must still be told, though its manager has forgotten it since.
            if name in self._jobs and not self._jobs[name].state.finished:
                del self._jobs[name]
        lists = {name: new for name, new in asdict(report).items() if new is not None}
        self._lists = replace(self._lists, **lists)

    def names(self) -> tuple[list[str], list[str]]:
        return list(self._nodes), [i for i, job in self._jobs.items() if not job.state.finished]

    def whole(self) -> Report:
        nodes, jobs = list(self._nodes.values()), list(self._jobs.values())
        return replace(self._lists, nodes=nodes, jobs=jobs, gone_nodes=(), gone_jobs=())


class Quarantine:
    """Keeps a job on which the scheduler fails twice from stopping the others.

    One failure may owe nothing to the job, and a rebuild cures most. After the second, a plain
    stand-in takes the job's place until its record changes.
    """

    def __init__(self) -> None:
        self._suspects: set[str] = set()
        self._stand_ins: dict[Job, Job] = {}

    def blame(self, errors: Mapping[Job, Exception]) -> None:
        for job, error in errors.items():
            if job.id in self._suspects:
                self.set_aside(job, error)
            self._suspects.add(job.id)

    def set_aside(self, job: Job, error: Exception) -> None:
        self._stand_ins[job] = Job(
            *(job.id, job.state, job.user, job.group),
            queue_time=job.queue_time,
            blocked=f"the scheduler fails on its record with {type(error).__name__}; see the log",
            placement=job.placement,
            # If it runs, its size and limit are unknown: it keeps its nodes until it ends.
            node_access="SINGLEJOB",
            wclimit=FOREVER,
            exit_code=job.exit_code,
        )

    def screen(self, report: Report) -> Report:
        if not self._stand_ins:
            return report
        return replace(report, jobs=[self._stand_ins.get(job, job) for job in report.jobs])

    def screen_stored(self, records: Sequence[ClusterRecord]) -> list[ClusterRecord]:
        if not self._stand_ins:
            return list(records)
        return [
            replace(each, job=self._stand_ins.get(each.job, each.job))
            if isinstance(each, StoredRun)
            else each
            for each in records
        ]
