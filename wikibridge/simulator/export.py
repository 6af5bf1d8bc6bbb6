"""Results for other programs: JSON of the figures, and CSV of every job."""

import csv
from collections.abc import Sequence
from typing import Any, TextIO

import msgspec

from wikibridge.simulator.results import Result
from wikibridge.simulator.workload import Workload
from wikibridge.text import printable

CSV_COLUMNS = (
    *("policy", "job", "user", "group", "procs", "limit_s", "run_s", "submit"),
    *("start", "end", "wait_s", "bounded_slowdown", "never_ran"),
)


def as_json(workload: Workload, results: Sequence[Result]) -> dict[str, Any]:
    """The figures of a single policy are repeated at the top level."""
    policies = {
        result.name: msgspec.to_builtins(result.summary) | {"notes": list(result.notes)}
        for result in results
    }
    document = {
        "trace": workload.name,
        "procs": results[0].cluster_procs,
        "jobs": len(workload.jobs),
        "input": dict(workload.counts),
        "input_notes": workload.notes,
    }
    if len(results) == 1:
        document |= {"policy": results[0].name, **policies[results[0].name]}
    return document | {"policies": policies}


def write_csv(file: TextIO, workload: Workload, results: Sequence[Result]) -> None:
    """One row for each job under each policy. Times count as the trace counts them."""
    writer = csv.writer(file)
    writer.writerow(CSV_COLUMNS)
    origin = workload.origin
    for result in results:
        finished = zip(result.ran.wait.tolist(), result.ran.slowdown.round(3).tolist(), strict=True)
        for index, entry in enumerate(result.jobs):
            job = entry.job
            row: list[object] = [*map(_text, (result.name, job.id, job.user, job.group))]
            row += entry.procs, job.wclimit, entry.runtime, job.queue_time - origin
            if end := result.ends[index]:
                row += result.starts[index] - origin, end - origin, *next(finished), ""
            else:
                row += "", "", "", "", _text(result.stopped[index][1])
            writer.writerow(row)


def _text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
