"""What `diagnose -p` and `diagnose -f` show."""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from wikibridge.config import Settings
from wikibridge.config.parameters.credentials import FairshareTarget
from wikibridge.control.requests import Credential
from wikibridge.control.views import Component, FairshareTable, PriorityRow, Share
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.queries.dry_run import DryRuns
from wikibridge.scheduler.site import Site
from wikibridge.scheduler.state import queue
from wikibridge.scheduler.state.stored import FairshareWindow

_TARGET_MARKS = {"target": "", "floor": "+", "ceiling": "-", "cap": "%"}


def weights(dry_runs: DryRuns) -> list[Component]:
    """Every manager has the same."""
    for cluster in dry_runs.clusters.values():
        factors = cluster.priority.weights
        return [
            Component(
                name, getattr(factors, name).weight, {p: getattr(factors, p).weight for p in parts}
            )
            for name, parts in cluster.priority.used.items()
        ]
    return []


def priority_rows(dry_runs: DryRuns, now: int) -> Iterator[PriorityRow]:
    """Of the eligible jobs, in order. The scheduler may be used between one and the next."""
    for name in list(dry_runs.clusters):
        if cluster := dry_runs.clusters.get(name):
            yield from _rows(dry_runs, cluster, now)


def _rows(dry_runs: DryRuns, cluster: Cluster, now: int) -> Iterator[PriorityRow]:
    eligibility = dry_runs.of(cluster, now).dry_run.eligibility
    jobs, over_soft = eligibility.jobs, eligibility.over_soft
    if over_soft is not None:
        over_soft = over_soft.take(eligibility.ready.rows.searchsorted(jobs.rows))
    breakdown = [
        (name, total.astype(np.float64), {part: v.astype(np.float64) for part, v in parts.items()})
        for name, total, parts in cluster.priority.breakdown(jobs, over_soft)
    ]
    # The column of relative priorities also has what each owner's nice value takes off.
    nice = np.array([record.job.nice for record in jobs.records()], np.int64)
    by_hand = (jobs.column(queue.SYSTEM_PRIORITY) >= 0) | (
        jobs.column(queue.RELATIVE_PRIORITY) != -nice
    )
    priorities = eligibility.ordered_priorities()
    other = priorities - sum(total for _, total, _ in breakdown)
    for place, record in enumerate(jobs.records()):
        components = [
            Component(name, total.item(place), {p: v.item(place) for p, v in parts.items()})
            for name, total, parts in breakdown
        ]
        yield PriorityRow(
            *(record.job.id, cluster.name, priorities.item(place), by_hand.item(place), components),
            other=round(other.item(place), 6),
        )


def target_of(settings: Settings, kind: Credential, name: str) -> str:
    """As FSTARGET writes it, or empty."""
    if not (target := settings.credentials.get(kind, name).fs_target):
        return ""
    return f"{target.percent:.2f}{'^' if target.absolute else _TARGET_MARKS[target.kind]}"


def _excess(target: FairshareTarget | None, percent: float, everyones: float) -> float:
    if not target or target.kind == "floor":
        return 0
    used = percent * everyones / 100 if target.absolute else percent
    # Rounded as the shares are shown, so that one who is on target is not over it by a hair.
    return max(round(used, 2) - target.percent, 0) / (target.percent or 1)


def fairshare_table(dry_runs: DryRuns, now: int) -> FairshareTable:
    fairshare, settings = dry_runs.site.fairshare, dry_runs.site.settings
    fairshare.advance(now)
    percents, own = fairshare.percents(), settings.fairshare
    by_age: dict[int, list[float]] = {}
    for start, usage in fairshare.windows.items():
        by_age[fairshare.age(start)] = (usage + by_age.get(fairshare.age(start), 0)).tolist()
    windows = [by_age.get(age) for age in range(min(max(by_age) + 1, own.depth))]
    used = (key for key, usage in zip(fairshare.keys, fairshare.usage(), strict=False) if usage)
    members = {(key.partition(":")[0], key.partition(":")[2]) for key in used}
    named = settings.credentials.named.items()
    members |= {key for key, each in named if each.fs_target and key[1] != "DEFAULT"}
    for cluster in dry_runs.clusters.values():
        for profile in {record.context.profile for record in cluster.jobs.values()}:
            members.update(profile.members)
    shares, everyones = [], fairshare.usage().item(0)
    for kind in get_args(Credential):
        for name in sorted(name for of, name in members if of == kind):
            index = fairshare.keys.get(f"{kind}:{name}")
            percent = 0.0 if index is None or percents is None else percents.item(index)
            each = [100 * w[index] / w[0] if index and w and w[0] > 0 else None for w in windows]
            excess = _excess(settings.credentials.get(kind, name).fs_target, percent, everyones)
            shares.append(Share(kind, name, percent, target_of(settings, kind, name), each, excess))
    totals = [window[0] if window else 0.0 for window in windows]
    return FairshareTable(own.policy, own.interval, own.depth, own.decay, totals, shares)


def fairshare_windows(site: Site, now: int) -> list[FairshareWindow]:
    """Those that count and have any usage, up to now."""
    fairshare = site.fairshare
    fairshare.advance(now)
    return [
        FairshareWindow(start, now, dict(zip(fairshare.keys, usage.tolist(), strict=False)))
        for start, usage in fairshare.windows.items()
        if fairshare.enabled and usage.any()
    ]
