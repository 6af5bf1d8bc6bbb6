"""A workload's results under each policy, beside what really happened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from wikibridge.simulator import findings
from wikibridge.simulator.cluster import Cluster
from wikibridge.simulator.results import Forecast, Result
from wikibridge.simulator.workload import Workload

RECORDED = "what happened"
COLUMNS = (
    *("policy", "job", "user", "group", "procs", "limit_s", "run_s", "submit"),
    *("start", "end", "wait_s", "bounded_slowdown", "never_ran"),
    *("account", "class", "qos", "gpus", "memory_mb", "nodes", "switches", "recorded_wait_s"),
    *Forecast._fields,
)


@dataclass
class Study:
    workload: Workload
    cluster: Cluster
    results: Sequence[Result]

    @cached_property
    def recorded(self) -> Result | None:
        """None if the trace does not say when its jobs started."""
        jobs = self.workload.jobs
        starts = [entry.recorded_start for entry in jobs]
        if not any(starts):
            return None
        ends = [entry.recorded_start and entry.recorded_start + entry.runtime for entry in jobs]
        return Result(
            RECORDED, self.cluster.procs, jobs, starts, ends, {}, cluster_gpus=self.cluster.gpus
        )

    @property
    def columns(self) -> list[Result]:
        """What tables and plots set side by side."""
        return [self.recorded, *self.results] if self.recorded else list(self.results)

    @cached_property
    def fit(self) -> findings.Fit | None:
        return findings.closest(self.recorded, self.results) if self.recorded else None

    def figures(self) -> dict[str, Any]:
        """What `--json` prints. The figures of a single policy are repeated at the top level."""
        workload, results = self.workload, self.results
        policies = {
            result.name: msgspec.to_builtins(result.summary) | {"notes": list(result.notes)}
            for result in results
        }
        document = {
            "trace": workload.name,
            "procs": self.cluster.procs,
            "gpus": self.cluster.gpus,
            "jobs": len(workload.jobs),
            "input": dict(workload.counts),
            "input_notes": workload.notes,
            "findings": findings.in_words(self.fit, results),
            "recorded": msgspec.to_builtins(self.recorded and self.recorded.summary),
            "closest": msgspec.to_builtins(self.fit),
            "effects": msgspec.to_builtins(findings.effects(results)),
        }
        if len(results) == 1:
            document |= {"policy": results[0].name, **policies[results[0].name]}
        return document | {"policies": policies}

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each job under each policy, with None for what it lacks."""
        return [dict(zip(COLUMNS, values, strict=True)) for values in self.values()]

    def values(self) -> Iterator[list[object]]:
        """The rows, in the order of COLUMNS. Times count as the trace counts them."""
        origin = self.workload.origin
        switch_of = self.cluster.nearest_switches()
        for result in self.results:
            ran = zip(result.ran.wait.tolist(), result.ran.slowdown.round(3).tolist(), strict=True)
            for index, entry in enumerate(result.jobs):
                job, end = entry.job, result.ends[index]
                row: list[object] = [result.name, job.id, job.user, job.group, entry.procs]
                row += job.wclimit, entry.runtime, job.queue_time - origin
                if end:
                    row += result.starts[index] - origin, end - origin, *next(ran), None
                else:
                    row += None, None, None, None, result.stopped[index][1]
                shares = result.placements[index] if result.placements and end else ()
                nodes = [f"{s.node}:{s.tasks * job.requests[s.request].procs}" for s in shares]
                switches = dict.fromkeys(filter(None, (switch_of.get(s.node) for s in shares)))
                row += job.account, job.job_class, job.qos, entry.gpus, entry.memory
                row += " ".join(nodes) or None, " ".join(switches) or None
                row.append(entry.recorded_start - job.queue_time if entry.recorded_start else None)
                yield [*row, *result.forecasts.get(index, [None] * len(Forecast._fields))]
