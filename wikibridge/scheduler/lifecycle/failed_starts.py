"""What follows a start that is refused, or accepted and sent back.

The job is deferred, and prefers other nodes from then on. A node that keeps failing backs off.
A deferral ends early once there is a sign that the fault has passed.
"""

from collections.abc import Collection, Iterable

from wikibridge.model import Outcome, Placement
from wikibridge.net.backoff import backoff
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle.queueing import override
from wikibridge.scheduler.state.jobs import JobRecord, Run
from wikibridge.score import FAILURE, SUCCESS, Score

_LONGEST_RETRY = 300
_MOST_AVOIDED = 1024
_SUSPECT_AFTER = 3
_BOUNCE_WITHIN = 300
"""A job that waits again this soon after its start never really ran: a prologue failed, say."""


def refused(cluster: Cluster, record: JobRecord, placement: Placement, outcome: Outcome) -> None:
    names = [share.node for share in placement]
    message = f"its resource manager refused to start it: {outcome.message}"
    _defer(cluster, record, names, message, outcome.message, outcome.passing)
    cluster.failed_starts.in_a_row.add(record.job.id)
    if not outcome.passing:
        _blame(cluster, names)


def returned(cluster: Cluster, record: JobRecord, run: Run) -> None:
    """The job waits again after `run`. Unless we asked for that or it ran a while, it bounced."""
    if run.stop or not run.accepted:
        return
    if run.stored.confirmed and cluster.now - run.stored.start > _BOUNCE_WITHIN:
        if cluster.overrides_of(record).refusals:
            cluster.store_overrides(record, refusals=0)
        return
    names = list({share.node: None for share in run.stored.placement})
    where = f" on {', '.join(names[:3])}{', ...' * (len(names) > 3)}" if names else ""
    message = f"it came back to the queue just after it started{where}"
    # The same job coming back again says more of the job than of the node.
    before, failed = cluster.overrides_of(record).refused_nodes, cluster.failed_starts
    suspects = [name for name in names if name in cluster.table.index and name not in before]
    _defer(cluster, record, names, message, message, passing=True)
    failed.bouncing.update(suspects)
    # A node that fails sends all its jobs back at once, and that is one failure.
    scores = failed.scores
    _blame(cluster, [n for n in suspects if n not in scores or scores[n].last_used < cluster.now])


def _defer(
    cluster: Cluster, record: JobRecord, names: list[str], message: str, cause: str, passing: bool
) -> None:
    settings, overrides = cluster.policy.jobs, cluster.overrides_of(record)
    refusals, deferrals, holds = overrides.refusals + 1, overrides.deferrals, overrides.holds
    longest = min(settings.defer_time or _LONGEST_RETRY, _LONGEST_RETRY)
    wait, hold_message = int(backoff(refusals, 1, longest)), overrides.hold_message
    if not passing and settings.defer_time and refusals >= settings.defer_start_count:
        wait, deferrals = settings.defer_time, deferrals + 1
        if deferrals > settings.defer_count:
            wait, holds = 0, holds | {"batch"}
            hold_message = f"after {deferrals} deferrals, {message}"
    override(
        cluster,
        record,
        holds=holds,
        hold_message=hold_message,
        deferred_until=cluster.now + wait,
        defer_message=message,
        deferrals=deferrals,
        refusals=refusals,
        refused_nodes=tuple(dict.fromkeys([*names, *overrides.refused_nodes]))[:_MOST_AVOIDED],
    )
    if not passing:
        watch_nodes(cluster, record.job.id, names)
    event = "job deferred" if wait else "job held"
    cluster.site.warn(event, cluster.name, record.job.id, seconds=wait, cause=cause)


def watch_nodes(cluster: Cluster, job: str, names: Iterable[str]) -> None:
    """End the job's deferral when one of these nodes starts another job."""
    for name in names:
        cluster.failed_starts.deferred_on.setdefault(name, set()).add(job)


def _blame(cluster: Cluster, names: list[str]) -> None:
    backing_off = []
    for name in names:
        score = cluster.failed_starts.scores.setdefault(name, Score())
        score.add(FAILURE)
        score.last_used = cluster.now
        if score.delay >= 1 and name in cluster.table.index:
            cluster.calendar.backing_off[name] = int(score.backoff_until)
            cluster.calendar.invalidate()
            backing_off.append(name)
    if backing_off:
        lift(cluster, backing_off, only_first=True)


def accepted(cluster: Cluster, placement: Placement) -> None:
    """A start on these nodes has succeeded."""
    failed = cluster.failed_starts
    for share in placement if failed.scores or failed.deferred_on else ():
        if share.node not in failed.bouncing:
            _credit(cluster, share.node)
        for job in failed.deferred_on.pop(share.node, ()):
            if overrides := cluster.overrides.get(job):
                # The fault may be the job's own, so each further early return takes longer.
                _shorten(cluster, job, int(backoff(overrides.deferrals, 1)) - 1)
    if failed.in_a_row:
        suspects, failed.in_a_row = failed.in_a_row, set()
        # Job after job failed and now one starts: the fault was not theirs, and is over.
        for job in sorted(suspects) if len(suspects) >= _SUSPECT_AFTER else ():
            if (overrides := cluster.overrides.get(job)) and overrides.deferrals <= 1:
                _shorten(cluster, job, 0)


def completed(cluster: Cluster, placement: Placement) -> None:
    """A job has run to its end on these nodes."""
    for share in placement:
        if share.node in cluster.failed_starts.bouncing:
            cluster.failed_starts.bouncing.remove(share.node)
            _credit(cluster, share.node)


def _credit(cluster: Cluster, name: str) -> None:
    if score := cluster.failed_starts.scores.get(name):
        score.add(SUCCESS - FAILURE)
        if score.value >= 0:
            del cluster.failed_starts.scores[name]


def forget_node(cluster: Cluster, name: str) -> None:
    """A node that comes later, even under the same name, starts with a clean record."""
    failed = cluster.failed_starts
    failed.scores.pop(name, None)
    failed.deferred_on.pop(name, None)
    failed.bouncing.discard(name)
    cluster.calendar.backing_off.pop(name, None)


def lift(cluster: Cluster, nodes: Collection[str] | None = None, only_first: bool = False) -> None:
    """Give another chance to the jobs that failed on these nodes, or to all."""
    suspects = set(nodes or ())
    for job, overrides in list(cluster.overrides.items()):
        blameless = nodes is None or not suspects.isdisjoint(overrides.refused_nodes)
        if blameless and (not only_first or overrides.deferrals <= 1):
            _shorten(cluster, job, 0)


def _shorten(cluster: Cluster, job: str, seconds: int) -> None:
    until = cluster.now + seconds
    if (record := cluster.jobs.get(job)) and cluster.overrides[job].deferred_until > until:
        override(cluster, record, deferred_until=until if seconds else 0)
