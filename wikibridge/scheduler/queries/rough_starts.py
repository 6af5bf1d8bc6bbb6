"""When each waiting job should start on limits, found cheaply enough to tell them all."""

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.queries.dry_run import DryRuns
from wikibridge.scheduler.queries.forecast import competes, in_order, knowable
from wikibridge.scheduler.queries.turns import Turns
from wikibridge.scheduler.results import Refusal


class RoughStarts:
    """For the queue as it stood when first asked. The scheduler may be used between calls."""

    def __init__(self, dry_runs: DryRuns, cluster: Cluster) -> None:
        self._dry_runs, self._cluster = dry_runs, cluster
        self._turns: Turns | None = None
        self._finished = False

    def of(self, job: str, reason: Refusal) -> int | None:
        """Return 0 if it cannot be known, or None after a little work towards the answer."""
        cluster = self._cluster
        record = cluster.jobs.get(job)
        if not record or cluster.capabilities.starts_jobs:
            return 0
        if not knowable(record, reason.rule, reason.never):
            return 0
        if booking := self._dry_runs.of(cluster, cluster.now).dry_run.reserved.get(record):
            return booking.start
        turns = self._turns = self._turns or Turns(
            cluster, list(filter(competes, in_order(cluster)))
        )
        if job in turns.starts or self._finished:
            start = turns.starts.get(job) or 0
            # The count is too rough to see what keeps this job from starting now.
            return start if start > cluster.now else 0
        self._finished = bool(next(turns.steps, True))
        return None
