"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterable
from functools import cache
from operator import itemgetter

from msgspec.structs import replace

from wikibridge.model import Job, Request
from wikibridge.simulator.workload import EPOCH, MAX_NUMBER, TraceError, Workload

FIELDS = 18
_NUMBERS = itemgetter(1, 2, 3, 4, 7, 8)
_HEADER = r"(?i);\s*(MaxProcs|MaxNodes|UnixStartTime)\s*:\s*([0-9]{1,10})(?:\s|$)"


def is_swf_line(line: str) -> bool:
    return line.startswith(";") or bool(_read_numbers(line.split()))


def add_jobs(workload: Workload, lines: Iterable[str]) -> None:
    """Take the jobs of a log. A size that `workload` already has overrides the header's."""
    workload.origin = EPOCH
    # Jobs share these objects, which saves both memory and the scheduler's hashing.
    requests = cache(lambda procs: (Request(tasks=procs),))
    name = cache(lambda text: "" if text == "-1" else text)
    header: dict[str, int] = {}
    for line in lines:
        if line.startswith(";"):
            if not workload.counts and (found := re.match(_HEADER, line)):
                header[found[1].lower()] = int(found[2])
            continue
        if header:
            workload.procs = workload.procs or header.get("maxprocs") or header.get("maxnodes", 0)
            workload.origin, header = header.get("unixstarttime") or EPOCH, {}
        fields = line.split()
        if not (numbers := _read_numbers(fields)):
            workload.drop("malformed")
            continue
        if not workload.procs:
            raise TraceError(f"{workload.name}: no '; MaxProcs: N' above the jobs; give --procs")
        submit, wait, runtime, allocated, requested, estimate = numbers
        job = Job(
            id=fields[0],
            user=name(fields[11]),
            group=name(fields[12]),
            job_class=name(fields[14]),
            wclimit=estimate,
            queue_time=workload.origin + submit,
            requests=requests(requested if requested > 0 else allocated),
        )
        workload.add(job, runtime, job.queue_time + wait if wait >= 0 else 0)
    if not any(entry.recorded_start > entry.job.queue_time for entry in workload.jobs):
        # A model's output, or a log whose submit times are really starts.
        workload.jobs = [replace(entry, recorded_start=0) for entry in workload.jobs]


def _read_numbers(fields: list[str]) -> list[int]:
    """Return submit, wait, run time, processors allocated and requested, and estimate."""
    if len(fields) < FIELDS:
        return []
    try:
        numbers = [int(float(text)) for text in _NUMBERS(fields)]
    except (ValueError, OverflowError):
        return []
    return numbers if max(numbers) < MAX_NUMBER else []
