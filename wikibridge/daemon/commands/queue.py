"""The queue as `showq` lists it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from wikibridge.daemon.commands.requests import Section, ShowQueue
from wikibridge.daemon.commands.views import JobRow, Usage
from wikibridge.model import JobState, Status
from wikibridge.scheduler import Scheduler
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.demand import PROCS
from wikibridge.scheduler.entries import Entry
from wikibridge.scheduler.explanation import Explainer
from wikibridge.scheduler.nodes import DEFAULT_PARTITION
from wikibridge.scheduler.verdicts import Refusal

PAGE = 2000
"""The rows that are worked out and sent before other tasks get a turn."""
_NO_REASON = Refusal("", "")

_Verdict: TypeAlias = tuple[str, Section, Refusal]


def usage(scheduler: Scheduler) -> Usage:
    total = Usage()
    for cluster in scheduler.clusters.values():
        planner = cluster.planner
        booked = planner.capacity[PROCS] - planner.free[PROCS] - planner.outside[PROCS]
        counted = cluster.table.usable | (booked > 0)
        total.procs += int(planner.capacity[PROCS].dot(counted))
        total.active_procs += int(booked.sum())
        total.nodes += int(counted.sum())
        total.active_nodes += int(np.count_nonzero(booked))
        if cluster.problem:
            total.warnings.append(f"resource manager {cluster.name}: {cluster.problem}")
    if scheduler.paused:
        total.warnings.append("scheduling is paused: `schedctl -r` resumes it")
    if scheduler.settings.server.mode == "TEST":
        total.warnings.append("SERVERMODE is TEST: no job is started")
    return total


def partition_of(cluster: Cluster, nodes: Sequence[str]) -> str:
    """That of the first node."""
    index = cluster.table.index.get(nodes[0]) if nodes else None
    return "" if index is None else cluster.table.nodes[index].partition or DEFAULT_PARTITION


def state_of(cluster: Cluster, entry: Entry) -> str:
    """As Maui's showq names it."""
    if activity := entry.activity:
        if activity.run.suspended_since:
            return "Suspended"
        return (
            "Running" if activity.run.confirmed or activity.outcome is Status.DONE else "Starting"
        )
    if marks := cluster.marks.get(entry.job.id):
        for hold in ("batch", "system", "user"):
            if hold in marks.holds:
                return f"{hold.capitalize()}Hold"
        if marks.deferred_until > cluster.now:
            return "Deferred"
    return "Hold" if entry.job.state is JobState.HOLD else "Idle"


class Lister:
    """Makes the rows of one manager's jobs. Jobs that are alike are explained once."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._verdicts: dict[Hashable, _Verdict] = {}

    def rows(
        self, explainer: Explainer, jobs: Sequence[tuple[Entry, float | None]]
    ) -> list[JobRow]:
        """Each job comes with its priority, or None if it is not eligible."""
        cluster, verdicts, rehearsal = self._cluster, self._verdicts, explainer.rehearsal
        manager, marks, plugins = cluster.name, cluster.marks, cluster.site.plugins
        singled_out = {*rehearsal.started, *rehearsal.reserved, *rehearsal.preempting}
        each_differs = bool(plugins.rules or plugins.node_choices)
        rows = []
        for entry, priority in jobs:
            job, standing = entry.job, entry.standing
            unusual = (
                (priority is None and not entry.barrier)
                or entry.activity
                or job.end_date
                or job.id in marks
                or entry in singled_out
            )
            if unusual or each_differs:
                verdict = self._judge(explainer, entry, priority)
            else:
                key = (entry.shape, standing, entry.wclimit, entry.barrier, job.state)
                if (known := verdicts.get(key)) is None:
                    known = verdicts[key] = self._judge(explainer, entry, priority)
                verdict = known
            state, section, reason = verdict
            names = standing.profile.names
            row = JobRow(
                job.id,
                state,
                job.user,
                entry.wclimit,
                section,
                manager,
                job.name,
                job.group,
                names.get("account", ""),
                job.job_class,
                names["qos"],
                entry.shape.totals[0],
                job.queue_time,
                priority,
                False,
                reason.rule,
                reason.text,
                reason.never,
            )
            if unusual:
                self._add_plans(explainer, entry, row)
            rows.append(row)
        return rows

    def _judge(self, explainer: Explainer, entry: Entry, priority: float | None) -> _Verdict:
        cluster, reason = self._cluster, explainer.explain(entry) or _NO_REASON
        state = state_of(cluster, entry)
        if entry.activity:
            return state, "active", _NO_REASON if state == "Running" else reason
        blocked = (
            priority is None
            or reason.never
            or entry.barrier
            or explainer.rehearsal.rules.objection(entry, hard=True)
            or not (cluster.elastic or cluster.placer.feasible(entry))
        )
        return state, "blocked" if blocked else "idle", reason

    def _add_plans(self, explainer: Explainer, entry: Entry, row: JobRow) -> None:
        if activity := entry.activity:
            run = activity.run
            row.procs, row.backfilled, row.priority = activity.procs, run.backfilled, None
            row.start_time, row.end_time = run.start, entry.end
            row.nodes = tuple(dict.fromkeys(share.node for share in run.placement))
            row.partition = partition_of(self._cluster, row.nodes)
            row.cpu_seconds = entry.job.cpu_seconds
        elif booking := explainer.rehearsal.reserved.get(entry):
            row.reserved_start = booking.start


def _in_order(
    cluster: Cluster, explainer: Explainer, query: ShowQueue
) -> tuple[list[Entry | None], list[float | None]]:
    """Some of the entries are gaps."""
    entries: list[Entry | None] = []
    if "active" in query.sections:
        entries += sorted(cluster.started.values(), key=lambda entry: entry.end)
    priorities: list[float | None] = [None] * len(entries)
    if query.sections != {"active"}:
        eligibility, queued = explainer.rehearsal.eligibility, cluster.queue.entries
        others = np.ones(len(queued), np.bool_)
        others[eligibility.jobs.rows] = False
        others[[entry.row for entry in cluster.started.values() if entry.row >= 0]] = False
        rest = others.nonzero()[0].tolist() if "blocked" in query.sections else []
        entries += map(queued.__getitem__, eligibility.jobs.rows.tolist() + rest)
        priorities += eligibility.ordered_priorities().round(2).tolist() + [None] * len(rest)
    return entries, priorities


def _wanted(cluster: Cluster, query: ShowQueue) -> Callable[[Entry], bool]:
    def wanted(entry: Entry) -> bool:
        if not query.where.items() <= entry.profile.names.items():
            return False
        if not query.partition:
            return True
        if entry.activity:
            nodes = [share.node for share in entry.activity.run.placement[:1]]
            return partition_of(cluster, nodes) == query.partition
        allowed = entry.profile.partitions
        return here and (allowed is None or query.partition in allowed)

    here = query.partition in cluster.table.values("partition")
    return wanted


def queue_pages(scheduler: Scheduler, query: ShowQueue, now: int) -> Iterator[list[JobRow]]:
    """The scheduler may be used between pages. No job is listed twice, and none is lost."""
    for name, cluster in list(scheduler.clusters.items()):
        if scheduler.clusters.get(name) is not cluster:
            continue
        entries, priorities = _in_order(cluster, scheduler.explainer(name, now), query)
        lister, wanted = Lister(cluster), _wanted(cluster, query)
        for first in range(0, len(entries), PAGE):
            if scheduler.clusters.get(name) is not cluster:
                break
            page = zip(entries[first : first + PAGE], priorities[first : first + PAGE], strict=True)
            jobs = [(e, p) for e, p in page if e and (e.row >= 0 or _is_active(cluster, e))]
            if query.where or query.partition:
                jobs = [job for job in jobs if wanted(job[0])]
            rows = lister.rows(scheduler.explainer(name, now), jobs)
            yield [row for row in rows if row.section in query.sections]


def _is_active(cluster: Cluster, entry: Entry) -> bool:
    return cluster.started.get(entry.job.id) is entry
