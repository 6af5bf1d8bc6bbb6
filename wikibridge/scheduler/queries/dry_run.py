"""Makes a dry run of a cluster's next cycle when a question needs one."""

from collections.abc import Mapping

from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.lifecycle import queueing
from wikibridge.scheduler.queries.explanation import Explainer
from wikibridge.scheduler.queries.queue_order import OrderExplainer
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.site import Site


def standstill(cluster: Cluster) -> Refusal | None:
    """What keeps the scheduler from starting anything at all."""
    if cluster.problem:
        text = f"resource manager {cluster.name} is out of reach: {cluster.problem}"
        return Refusal("unreachable", text)
    if cluster.site.paused:
        return Refusal("paused", "an administrator has paused scheduling")
    if not cluster.policy.acts:
        return Refusal("test mode", "it would start now, but SERVERMODE is TEST")
    return None


def catch_up(cluster: Cluster, now: int) -> Cluster:
    """Let time pass, exactly as the next report or cycle would."""
    cluster.site.deferred.finish()
    if now > cluster.now:
        cluster.advance(now)
    queueing.refresh(cluster)
    return cluster


class DryRuns:
    def __init__(self, site: Site, clusters: Mapping[str, Cluster]) -> None:
        self.site, self._clusters = site, clusters
        self._latest: dict[str, tuple[object, Explainer]] = {}

    @property
    def clusters(self) -> Mapping[str, Cluster]:
        """With no change half made."""
        self.site.deferred.finish()
        return self._clusters

    def of(self, cluster: Cluster, now: int) -> Explainer:
        self.site.deferred.finish()
        basis, explainer = self._latest.get(cluster.name, (None, None))
        if not explainer or basis != self._basis(cluster) or now > explainer.now:
            catch_up(cluster, now)
            if cluster.capabilities.starts_jobs:
                explainer = OrderExplainer(cluster)
            else:
                explainer = Explainer(cluster, standstill(cluster))
            self._latest = {
                name: each for name, each in self._latest.items() if name in self.clusters
            }
            self._latest[cluster.name] = self._basis(cluster), explainer
        return explainer

    @staticmethod
    def _basis(cluster: Cluster) -> object:
        return cluster, cluster.changes, standstill(cluster)
