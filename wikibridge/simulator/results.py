"""What became of each job in one simulation, and the figures drawn from that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from wikibridge.model import Placement
from wikibridge.simulator.workload import TraceJob

SLOWDOWN_THRESHOLD = 10
"""Shorter runs count as this many seconds, or they would swamp the mean slowdown."""
SIZE_STEP = 4

Column = NDArray[np.int64]


class Waits(Struct, frozen=True):
    """The figures of a group of jobs that ran. They are None if none did."""

    jobs: int = 0
    mean_wait_s: float | None = None
    median_wait_s: int | None = None
    p90_wait_s: int | None = None
    p99_wait_s: int | None = None
    max_wait_s: int | None = None
    total_wait_s: int = 0
    mean_bounded_slowdown: float | None = None
    utilisation: float = 0.0
    """The share of the cluster that these jobs used, from the first arrival to the last end."""
    gpu_jobs: int = 0
    gpu_hours: float = 0.0
    gpu_utilisation: float | None = None
    gpu_mean_wait_s: float | None = None
    """Of the jobs that use GPUs."""


class Forecast(NamedTuple):
    """What a job was told when it arrived. With too little history it was told only the first."""

    limit_wait_s: int
    forecast_wait_s: int | None = None
    forecast_low_s: int | None = None
    forecast_high_s: int | None = None


class Accuracy(Struct, frozen=True):
    """Over the jobs that were given a likely start."""

    jobs: int
    mean_error_s: float
    limit_mean_error_s: float
    within_range: float


class Summary(Waits, frozen=True):
    never_ran: dict[str, int] = {}
    """The jobs that the figures leave out, by the rule that stopped them."""
    preemptions: int = 0
    forecast: Accuracy | None = None
    by_size: dict[str, Waits] = {}
    by_user: dict[str, Waits] = {}


@dataclass
class Result:
    name: str
    cluster_procs: int
    jobs: Sequence[TraceJob]
    starts: Sequence[int]
    ends: Sequence[int]
    """For each job; 0 if it never finished."""
    stopped: dict[int, tuple[str, str]]
    """The rule and the words that explain each job that never finished, by its index."""
    preemptions: int = 0
    notes: Sequence[str] = ()
    cluster_gpus: int = 0
    placements: Sequence[Placement] = ()
    """For each job; empty in a pool."""
    forecasts: Mapping[int, Forecast] = field(default_factory=dict)

    @cached_property
    def ran(self) -> "Runs":
        finished = [entry for entry, end in zip(self.jobs, self.ends, strict=True) if end]
        ends = np.array(self.ends, np.int64)
        return Runs(
            submit=np.array([entry.job.queue_time for entry in finished], np.int64),
            end=ends[ends > 0],
            runtime=np.array([entry.runtime for entry in finished], np.int64),
            procs=np.array([entry.procs for entry in finished], np.int64),
            users=[entry.job.user for entry in finished],
            gpus=np.array([entry.gpus for entry in finished], np.int64),
            cluster_procs=self.cluster_procs,
            cluster_gpus=self.cluster_gpus,
        )

    @cached_property
    def never_ran(self) -> list[TraceJob]:
        return [self.jobs[index] for index in self.stopped]

    def never_ran_by_size(self) -> Counter[str]:
        classes = size_classes(self.cluster_procs)
        return Counter(
            label
            for job in self.never_ran
            for label, low, high in classes
            if low <= job.procs <= high
        )

    def never_ran_by_user(self) -> Counter[str]:
        return Counter(entry.job.user for entry in self.never_ran)

    @cached_property
    def summary(self) -> Summary:
        runs = self.ran
        whole = runs.figures(np.arange(len(runs.end)))
        return Summary(
            **{name: getattr(whole, name) for name in Waits.__struct_fields__},
            never_ran=dict(Counter(rule for rule, _ in self.stopped.values()).most_common()),
            preemptions=self.preemptions,
            forecast=self._accuracy(),
            by_size=runs.by_size(),
            by_user=runs.by_user(),
        )

    def _accuracy(self) -> Accuracy | None:
        told = [
            (self.starts[index] - self.jobs[index].job.queue_time, *forecast)
            for index, forecast in self.forecasts.items()
            if forecast.forecast_wait_s is not None
        ]
        if not told:
            return None
        wait, on_limits, likely, low, high = np.array(told).T
        return Accuracy(
            jobs=len(told),
            mean_error_s=round(float(abs(likely - wait).mean()), 2),
            limit_mean_error_s=round(float(abs(on_limits - wait).mean()), 2),
            within_range=round(float(((low <= wait) & (wait <= high)).mean()), 4),
        )


@dataclass
class Runs:
    """The jobs that ran to their end, as columns."""

    submit: Column
    end: Column
    runtime: Column
    procs: Column
    users: list[str]
    gpus: Column
    cluster_procs: int
    cluster_gpus: int

    @cached_property
    def wait(self) -> Column:
        """This includes the time that a job lost to preemption."""
        return self.end - self.submit - self.runtime

    @cached_property
    def slowdown(self) -> NDArray[np.float64]:
        runtime = np.maximum(self.runtime, SLOWDOWN_THRESHOLD)
        bounded: NDArray[np.float64] = np.maximum((self.end - self.submit) / runtime, 1.0)
        return bounded

    @cached_property
    def _span(self) -> int:
        return int(self.end.max() - self.submit.min())

    def figures(self, rows: NDArray[np.intp]) -> Waits:
        if not len(rows):
            return Waits()
        wait = self.wait[rows]
        median, p90, p99 = np.percentile(wait, (50, 90, 99), method="inverted_cdf")
        used = np.sum(self.runtime[rows] * self.procs[rows].astype(float))
        gpu_seconds = float(np.sum(self.runtime[rows] * self.gpus[rows].astype(float)))
        gpu_waits, gpu_capacity = wait[self.gpus[rows] > 0], self.cluster_gpus * self._span
        return Waits(
            jobs=len(rows),
            mean_wait_s=round(float(wait.mean()), 2),
            median_wait_s=int(median),
            p90_wait_s=int(p90),
            p99_wait_s=int(p99),
            max_wait_s=int(wait.max()),
            total_wait_s=int(wait.sum()),
            mean_bounded_slowdown=round(float(self.slowdown[rows].mean()), 3),
            utilisation=round(float(used / (self.cluster_procs * self._span)), 4),
            gpu_jobs=len(gpu_waits),
            gpu_hours=round(gpu_seconds / 3600, 3),
            gpu_utilisation=round(gpu_seconds / gpu_capacity, 4) if gpu_capacity else None,
            gpu_mean_wait_s=round(float(gpu_waits.mean()), 2) if len(gpu_waits) else None,
        )

    def by_size(self) -> dict[str, Waits]:
        groups = {}
        for label, low, high in size_classes(self.cluster_procs):
            if len(rows := np.flatnonzero((self.procs >= low) & (self.procs <= high))):
                groups[label] = self.figures(rows)
        return groups

    def by_user(self) -> dict[str, Waits]:
        """The users with the most jobs come first."""
        rows: dict[str, list[int]] = {}
        for row, user in enumerate(self.users):
            rows.setdefault(user, []).append(row)
        busiest = sorted(rows, key=lambda user: -len(rows[user]))
        return {user: self.figures(np.array(rows[user])) for user in busiest}


def size_classes(cluster_procs: int) -> list[tuple[str, int, int]]:
    """Label and bounds of each class: powers of four, then the jobs above half the cluster."""
    half = cluster_procs // 2
    highs = [size for power in range(20) if (size := SIZE_STEP**power) < half]
    highs += [half, cluster_procs] if half else [cluster_procs]
    lows = [1, *(high + 1 for high in highs)]
    return [
        (f"{low}-{high}" if low < high else str(low), low, high)
        for low, high in zip(lows, highs, strict=False)
    ]
