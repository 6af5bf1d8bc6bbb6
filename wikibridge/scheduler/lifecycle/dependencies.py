"""Whether the jobs that a job depends on have done what it waits for."""

from collections import OrderedDict
from itertools import chain

from wikibridge.model import Dependency
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.results import Refusal
from wikibridge.scheduler.state.endings import LongWait
from wikibridge.scheduler.state.job_arrays import Elements, read_elements
from wikibridge.scheduler.state.jobs import JobRecord

_LONG = 16
_WANTS = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}
_OUTCOMES = {True: "succeeded", False: "failed", None: "left no exit status"}


def unmet_dependency(cluster: Cluster, record: JobRecord) -> Refusal | None:
    """A dependency that is met is stored as such, so that it stays met."""
    job, overrides = record.job, cluster.overrides_of(record)
    unmet = {
        name: Dependency(dependency.kind, _deciding(cluster, record, dependency))
        for dependency in job.depends
        if (name := f"{dependency.kind}:{dependency.job}") not in overrides.met_dependencies
    }
    others = frozenset(dependency.job for dependency in (*job.depends, *unmet.values()))
    cluster.dependents.watch(job.id, others)
    verdicts = {name: _refusal(cluster, dependency) for name, dependency in unmet.items()}
    met = overrides.met_dependencies.union(name for name, wait in verdicts.items() if not wait)
    unlisted = cluster.pending.unlisted
    awaited = frozenset(other for other in others if other in cluster.jobs or other in unlisted)
    # An element that failed is kept in mind for longer than its ending is.
    awaited |= {each.job for name, each in unmet.items() if name not in met} - {
        dependency.job for dependency in job.depends
    }
    if (met, awaited) != (overrides.met_dependencies, overrides.awaited_jobs):
        cluster.store_overrides(record, met_dependencies=met, awaited_jobs=awaited)
    refusal = max(filter(None, verdicts.values()), key=lambda each: each.never, default=None)
    if refusal and not refusal.never and _LONG <= len(job.depends) == len(others):
        left = OrderedDict((each.job, each) for name, each in unmet.items() if verdicts[name])
        if all(other in cluster.jobs for other in left):
            dependents = cluster.dependents
            dependents.long_waits[job.id] = LongWait(left, cluster.now, dependents.news)
    return refusal


def tick_off(cluster: Cluster, record: JobRecord, others: list[str]) -> bool:
    """Take news of these jobs. Return False if all the job's dependencies must be judged again."""
    if not (wait := cluster.dependents.long_waits.get(record.job.id)):
        return False
    for other in filter(wait.unmet.__contains__, others):
        if not _refusal(cluster, wait.unmet[other]):
            del wait.unmet[other]
            wait.ticked_off = True
        elif other not in cluster.jobs:
            return False
    if wait.unmet and record.barrier and record.barrier.rule == "dependency":
        record.barrier = _refusal(cluster, next(iter(wait.unmet.values())))
    return bool(wait.unmet and record.barrier)


def _deciding(cluster: Cluster, record: JobRecord, dependency: Dependency) -> str:
    """The job by which to judge a dependency: the one named, or an element of that array."""
    name = dependency.job
    if is_known(cluster, name) or not (elements := read_elements(name)):
        return name
    if record.row < 0:
        # The rest of the report that brought the job may hold more of the array.
        cluster.dependents.changed.add(name)
        return name
    if dependency.kind == "afterok":
        for other in cluster.overrides_of(record).awaited_jobs:
            if elements.includes(other) and not is_known(cluster, other):
                return other
    witnesses = cluster.dependents.witnesses
    if dependency not in witnesses:
        witnesses[dependency] = _witness(cluster, elements, dependency.kind)
    return witnesses[dependency] or name


def _witness(cluster: Cluster, elements: Elements, kind: str) -> str | None:
    """All must start, end or succeed. For `afternotok` all must end, and one must have failed."""
    endings = cluster.endings.by_job
    listed = [job for job in cluster.jobs if elements.includes(job)]
    ended = [job for job in endings if elements.includes(job) and job not in cluster.jobs]
    failed = [job for job in ended if endings[job].succeeded is False]
    if kind == "afterok":
        failed += [job for job in ended if endings[job].succeeded is None]
        return next(iter(failed + listed + ended), None)
    unready = (job for job in listed if _refusal(cluster, Dependency("after", job)))
    return next(chain(unready, listed, failed, ended), None)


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
        cluster.dependents.long_waits.pop(record.job.id, None)
        if names & (met := cluster.overrides_of(record).met_dependencies):
            cluster.store_overrides(record, met_dependencies=met - names)
