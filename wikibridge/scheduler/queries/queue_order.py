"""What can be said of a waiting job whose manager starts jobs by itself, in our order."""

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.cycle.cycle import Cycle
from wikibridge.scheduler.cycle.effects import DryEffects
from wikibridge.scheduler.policy.barriers import timed_barrier
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord


def only_orders(cluster: Cluster) -> str:
    """Words for why a command or a question is not for this manager; empty if it is."""
    if not cluster.capabilities.starts_jobs:
        return ""
    return f"resource manager {cluster.name} starts jobs itself, and wikibridge only orders them"


class OrderExplainer(Explainer):
    """Its cycle is never run: what that would start or reserve is not what the manager will."""

    def __init__(self, cluster: Cluster) -> None:
        self.dry_run = Cycle(DryEffects(cluster), cluster.policy, cluster.ready_jobs())
        self.snapshot, self.now = self.dry_run.cluster, cluster.now
        self._places = {
            row: n for n, row in enumerate(self.dry_run.eligibility.jobs.rows.tolist(), 1)
        }

    def explain(self, record: JobRecord) -> Refusal | None:
        if record.run:
            return super().explain(record)
        name = self.snapshot.name
        if record.barrier and record.job.blocked:
            return record.barrier
        if later := timed_barrier(record, None, self.now):
            return later
        if self.snapshot.problem:
            text = f"resource manager {name} is out of reach, and keeps the last order it was given"
            return Refusal("unreachable", f"{text}: {self.snapshot.problem}")
        place = self._places.get(record.row)
        order = f"it is number {place} in" if place else "it is left out of"
        return Refusal(
            "order",
            f"{order} the order given to resource manager {name}, which decides when it starts",
        )
