"""Whether the jobs that a job depends on have done what it waits for."""

from wikibridge.model import Dependency
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.jobs import JobRecord

_WANTS = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}
_OUTCOMES = {True: "succeeded", False: "failed", None: "left no exit status"}


def unmet_dependency(cluster: Cluster, record: JobRecord) -> Refusal | None:
    """A dependency that is met is stored as such, so that it stays met."""
    job, overrides = record.job, cluster.overrides_of(record)
    others = frozenset(dependency.job for dependency in job.depends)
    cluster.dependents.watch(job.id, others)
    verdicts = {
        name: _refusal(cluster, dependency)
        for dependency in job.depends
        if (name := f"{dependency.kind}:{dependency.job}") not in overrides.met_dependencies
    }
    met = overrides.met_dependencies.union(name for name, wait in verdicts.items() if not wait)
    unlisted = cluster.pending.unlisted
    awaited = frozenset(other for other in others if other in cluster.jobs or other in unlisted)
    if (met, awaited) != (overrides.met_dependencies, overrides.awaited_jobs):
        cluster.store_overrides(record, met_dependencies=met, awaited_jobs=awaited)
    return max(filter(None, verdicts.values()), key=lambda refusal: refusal.never, default=None)


def _refusal(cluster: Cluster, dependency: Dependency) -> Refusal | None:
    kind, other = dependency.kind, dependency.job
    wait = f"it waits for job {other} to {_WANTS[kind]}"
    if record := cluster.jobs.get(other):
        started = record.run and record.run.stored.confirmed
        return None if started and kind == "after" else Refusal("dependency", wait)
    if (ending := cluster.endings.by_job.get(other)) is None:
        return Refusal("dependency", f"{wait}, and no such job is known")
    if kind in ("after", "afterany") or ending.succeeded == (kind == "afterok"):
        return None
    outcome = _OUTCOMES[ending.succeeded]
    return Refusal("dependency", f"{wait}, but that job {outcome}", never=True)


def judge_afresh(cluster: Cluster, record: JobRecord) -> None:
    """The job is back, and was not told meanwhile if those that it waits for came back too."""
    met = cluster.overrides_of(record).met_dependencies
    known = {name for name in met if is_known(cluster, name.partition(":")[2])}
    if known:
        cluster.store_overrides(record, met_dependencies=met - known)


def is_known(cluster: Cluster, job: str) -> bool:
    return job in cluster.jobs or job in cluster.endings.by_job


def unmeet(cluster: Cluster, job: str) -> None:
    """The job has not ended after all, so those that wait for it must judge it afresh."""
    names = {f"{kind}:{job}" for kind in _WANTS}
    for record in map(cluster.jobs.__getitem__, cluster.dependents.of(job)):
        if names & (met := cluster.overrides_of(record).met_dependencies):
            cluster.store_overrides(record, met_dependencies=met - names)
