"""Answers all who ask when a job will start, from forecasts that they share."""

from collections.abc import Iterable

from wikibridge.control.requests import ShowStart
from wikibridge.control.views import Estimate, JobRow
from wikibridge.model import Job, Request
from wikibridge.scheduler.cluster import Cluster, find_job
from wikibridge.scheduler.cycle.rules import Rules
from wikibridge.scheduler.lifecycle.funding import Funding
from wikibridge.scheduler.placement.earliest import earliest
from wikibridge.scheduler.policy.barriers import lasting_barrier
from wikibridge.scheduler.queries.dry_run import DryRuns, catch_up, standstill
from wikibridge.scheduler.queries.effort import CYCLES_PER_SECOND, Effort, Steps
from wikibridge.scheduler.queries.forecast import Forecast, Outlook
from wikibridge.scheduler.queries.listing import partition_of
from wikibridge.scheduler.queries.queue_order import only_orders
from wikibridge.scheduler.queries.replica import NewScheduler
from wikibridge.scheduler.queries.shortage import impossibility
from wikibridge.scheduler.results import NoSuchJobError, Notice, SchedulerError
from wikibridge.scheduler.state.jobs import JobRecord

_KEPT, _KEPT_BY_THRIFTY, _LONGEST_KEPT = 3, 20, 60
"""A forecast serves for so many times what it cost, up to a minute."""
_ROWS_PER_STEP = 100
_OPEN_ENDED = (
    *("bank", "FSTARGET", "REJECTNEGPRIOJOBS", "paused", "unreachable", "settling", "suspended"),
)
"""Rules that lift at no known time."""


class Forecasts:
    """The latest forecast for each cluster. One that was dear serves for a few seconds more."""

    def __init__(self, dry_runs: DryRuns, new: NewScheduler) -> None:
        self._dry_runs, self._new = dry_runs, new
        self._latest: dict[str, Forecast] = {}

    def current(self, cluster: Cluster, record: JobRecord, thrifty: bool) -> Forecast:
        last = self._latest.get(cluster.name)
        if last and last.cluster is cluster and last.policy is cluster.policy:
            kept = last.spent * (_KEPT_BY_THRIFTY if thrifty else _KEPT) // CYCLES_PER_SECOND
            young = 0 <= cluster.now - last.now < min(kept, _LONGEST_KEPT)
            if last.changes == cluster.changes or (young and last.covers(record)):
                return last
        self._latest = {n: f for n, f in self._latest.items() if n in self._dry_runs.clusters}
        self._latest[cluster.name] = Forecast(cluster, self._new)
        return self._latest[cluster.name]

    def start(self, query: ShowStart, now: int, effort: Effort) -> Steps[Estimate]:
        """Raises SchedulerError."""
        try:
            cluster, record = find_job(self._dry_runs.clusters, query.job)
        except NoSuchJobError:
            if not query.procs:
                raise
            return (yield from self._if_submitted(query, now, effort))
        if not record.run and (words := only_orders(cluster)):
            raise SchedulerError(f"job {record.job.id} has no start time here: {words}")
        return _estimate(cluster, record, (yield from self._outlook(cluster, record, now, effort)))

    def _outlook(
        self, cluster: Cluster, record: JobRecord, now: int, effort: Effort
    ) -> Steps[Outlook]:
        explainer = self._dry_runs.of(cluster, now)
        reason, run = explainer.explain(record), record.run
        if run and not run.stored.suspended_since:
            nodes = tuple(share.node for share in run.stored.placement)
            return Outlook(run.stored.start, reason.text if reason else "it is running", 0, nodes)
        assert reason
        if not _knowable(record, reason.rule, reason.never):
            return Outlook(None, reason.text)
        if reason.rule == "preempting" or record in explainer.dry_run.started:
            return Outlook(explainer.now, reason.text)
        yield
        if cluster.jobs.get(record.job.id) is not record:
            return Outlook(None, "it has ended")
        if record.run and not run:
            return Outlook(record.run.stored.start, "it has just been started")
        forecast = self.current(cluster, record, effort.thrifty)
        return (yield from _ask(forecast, record, reason.text, effort))

    def _if_submitted(self, query: ShowStart, now: int, effort: Effort) -> Steps[Estimate]:
        """Under the manager where such a job would start first."""
        job = Job(
            query.job,
            user=query.user,
            group=query.group,
            wclimit=max(query.duration, 1),
            queue_time=now,
            requests=(Request(query.procs),),
        )
        estimates = []
        for cluster in list(self._dry_runs.clusters.values()):
            twin = catch_up(cluster, now).snapshot()
            record = twin.trial_intake.admit(job, None, cluster.now)
            twin.placer.refresh()
            found = Outlook(None, _obstacle(twin, record))
            if not found.basis:
                found = yield from self._with_newcomer(cluster, twin, record, effort)
            estimates.append(_estimate(cluster, record, found))
            yield
        if not estimates:
            raise SchedulerError("there is no resource manager")
        return min(estimates, key=lambda each: (each.start is None, each.start))

    def _with_newcomer(
        self, cluster: Cluster, twin: Cluster, record: JobRecord, effort: Effort
    ) -> Steps[Outlook]:
        if not (booking := earliest(twin.placer, record, twin.now)):
            return Outlook(None, "no nodes will be free for that long")
        yield
        forecast = Forecast(cluster, self._new, record)
        reason = "a limit or a plugin's rule would keep it waiting"
        return (yield from _ask(forecast, record, reason, effort, not_before=booking.start))

    def survey(self, effort: Effort) -> "Survey":
        return Survey(self, self._dry_runs, effort)


class Survey:
    """Many jobs' starts for one effort, from one forecast for each cluster."""

    def __init__(self, forecasts: Forecasts, dry_runs: DryRuns, effort: Effort) -> None:
        self._forecasts, self._clusters, self._effort = forecasts, dry_runs.clusters, effort
        self._chosen: dict[Cluster, tuple[Forecast, bool]] = {}
        """Each with whether it was up to date then."""

    def of(self, manager: str, job: str, rule: str, reason: str, never: bool) -> Steps[Outlook]:
        """The last three say why it waits. Only a job that waits is given a start."""
        cluster = self._clusters.get(manager)
        record = cluster.jobs.get(job) if cluster else None
        if not cluster or not record or record.run or cluster.capabilities.starts_jobs:
            return Outlook(None, "")
        if not _knowable(record, rule, never):
            return Outlook(None, "")
        if rule in ("ready", "preempting"):
            return Outlook(cluster.now, reason)
        forecast, new = self._chosen.get(cluster, (None, False))
        if not forecast or not (new or forecast.covers(record)):
            forecast = self._forecasts.current(cluster, record, self._effort.thrifty)
            self._chosen[cluster] = forecast, forecast.changes == cluster.changes
        return (yield from _ask(forecast, record, reason, self._effort))

    def fill(self, rows: Iterable[JobRow]) -> Steps[None]:
        """Give the rows their starts."""
        for number, row in enumerate(rows, 1):
            if row.section != "active":
                found = yield from self.of(row.manager, row.id, row.rule, row.reason, row.never)
                if found.start:
                    row.limit_start, row.limit_basis = found.start, found.basis
                row.likely, row.likely_basis = found.likely, found.likely_basis
            if not number % _ROWS_PER_STEP:
                yield


def _ask(
    forecast: Forecast, record: JobRecord, reason: str, effort: Effort, not_before: int = 0
) -> Steps[Outlook]:
    """A fault is a replica's. It is logged once, and costs the asker only the start."""
    if not forecast.failed:
        try:
            found = yield from forecast.outlook(record, reason, effort, not_before)
        except Exception as error:
            forecast.failed = True
            details = {"manager": forecast.cluster.name, "job": record.job.id}
            notice = Notice("error", "forecast failed", {**details, "exc_info": error})
            forecast.cluster.site.notices.append(notice)
        # Another asker may have met a fault while this one paused.
        if not forecast.failed:
            return found
    return Outlook(None, "the forecast failed, and the daemon's log says why")


def _knowable(record: JobRecord, rule: str, never: bool) -> bool:
    return not (never or rule in _OPEN_ENDED or record.barrier)


def _obstacle(twin: Cluster, record: JobRecord) -> str:
    """What leaves a job that might be submitted with no start, if anything does."""
    if words := only_orders(twin):
        return words
    if (refusal := standstill(twin)) and refusal.rule in _OPEN_ENDED:
        return refusal.text
    if refusal := lasting_barrier(record, None, twin.policy.jobs):
        return refusal.text
    if not twin.placer.feasible(record):
        return impossibility(twin, record).text
    objection = Rules(twin, twin.policy, Funding(twin)).objection(record, hard=True)
    if objection and (refusal := objection.refusal()):
        return "" if _knowable(record, refusal.rule, refusal.never) else refusal.text
    return ""


def _estimate(cluster: Cluster, record: JobRecord, found: Outlook) -> Estimate:
    suspended_since = record.run.stored.suspended_since if record.run else 0
    return Estimate(
        id=record.job.id,
        procs=record.shape.procs,
        wclimit=record.end - suspended_since if suspended_since else record.wclimit,
        start=found.start,
        basis=found.basis,
        jobs_ahead=found.jobs_ahead,
        started=bool(record.run and not suspended_since),
        partition=partition_of(cluster, found.nodes),
        nodes=found.nodes,
        likely=found.likely,
        likely_basis=found.likely_basis,
    )
