"""Recorded jobs, whichever format they came in, and the rules that make them usable."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from wikibridge.errors import WikibridgeError
from wikibridge.model import Job
from wikibridge.model.allocation import Allocation, requests_for
from wikibridge.model.jobs import REQUEUED
from wikibridge.scheduler import FinishedJob
from wikibridge.text import counted

MAX_RECORDS = 10_000_000
MAX_NUMBER = 10**10
"""No time, duration or count in a trace reaches this."""
EPOCH = 946_684_800
"""Where the clock starts when a trace counts from 0, which the scheduler reads as 'unset'."""


class TraceError(WikibridgeError):
    """A trace cannot be simulated."""


class TraceJob(Struct, frozen=True, gc=False):
    job: Job
    """All that the scheduler is told. It has one request."""
    procs: int
    runtime: int
    recorded_start: int = 0
    """When it really started; 0 if the trace does not say."""
    memory: int = 0
    gpus: int = 0
    """This and the last are the whole job's as recorded, where its request has rounded shares."""


@dataclass
class Workload:
    name: str
    jobs: list[TraceJob] = field(default_factory=list)
    procs: int = 0
    """The size of the machine, if the trace gives it."""
    origin: int = 0
    """The epoch time that the trace calls 0."""
    counts: Counter[str] = field(default_factory=Counter)
    """`records`, and how many were dropped or mended for each cause."""
    notes: list[str] = field(default_factory=list)
    _ids: Counter[str] = field(default_factory=Counter)
    _accounted: set[tuple[str, int]] = field(default_factory=set)
    _unlimited: list[int] = field(default_factory=list)
    """The places in `jobs` of those whose limit is yet to be guessed."""
    _first_fault: str = ""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def reject(self, error: Exception) -> None:
        """Count a malformed record, and remember what was wrong with the first."""
        self.drop("malformed")
        if not self._first_fault:
            self._first_fault = f"The first malformed record: {str(error)[:200]}."
            self.note(self._first_fault)

    def add_accounted(self, job: Job, held: Allocation, start: int, runtime: int) -> None:
        """Take a run from a manager's accounting, where 0 s is a run and a limit of 0 is none."""
        if max(start, runtime, job.wclimit, job.queue_time) >= MAX_NUMBER:
            raise ValueError("a time is out of range")
        if not all(0 <= amount < MAX_NUMBER for amount in held):
            raise ValueError("a count is out of range")
        # sacct ends an id with + where it cuts it short, and an array's tasks then look alike.
        if job.id.endswith("+"):
            self.note("Some job ids are cut short, so a run that is listed twice counts twice.")
        elif (job.id, start) in self._accounted:
            self.drop("duplicate")
            return
        self._accounted.add((job.id, start))
        runtime, kept = max(runtime, 1), len(self.jobs)
        if not job.queue_time:
            self.drop("submit")
            return
        whole = replace(job, requests=requests_for(held), wclimit=job.wclimit or runtime)
        self.add(whole, runtime, start, held)
        if not job.wclimit and len(self.jobs) > kept:
            self._unlimited.append(kept)

    def drop(self, cause: str) -> None:
        self._count_record()
        self.counts[f"dropped_{cause}"] += 1

    def add(
        self, job: Job, runtime: int, recorded_start: int = 0, held: Allocation | None = None
    ) -> None:
        """Keep a record, or count it under the first cause that makes it unusable."""
        procs = job.procs
        if job.queue_time < self.origin:
            return self.drop("submit")
        if runtime <= 0:
            return self.drop("runtime")
        if procs <= 0 or 0 < self.procs < procs:
            return self.drop("width")
        self._count_record()
        if job.wclimit <= 0:
            self.counts["estimate_missing"] += 1
            job = replace(job, wclimit=runtime)
        if runtime > job.wclimit:
            self.counts["runtime_cut"] += 1
            runtime = job.wclimit
        self._ids[job.id] += 1
        if (uses := self._ids[job.id]) > 1:
            job = replace(job, id=f"{job.id} ({uses})")
        start = recorded_start and max(recorded_start, job.queue_time)
        request = job.requests[0]
        memory, gpus = (held.memory, held.gpus) if held else (request.memory * request.tasks, 0)
        self.jobs.append(TraceJob(job, procs, runtime, start, memory, gpus))
        return None

    def finish(self) -> None:
        """Put the jobs in order of arrival. Raises TraceError if there are none."""
        if not self.jobs:
            problem = f"{self.name}: no usable job ({describe_counts(self.counts)})"
            raise TraceError(f"{problem}. {self._first_fault}" if self._first_fault else problem)
        if self._unlimited:
            self._guess_limits()
        self.jobs.sort(key=lambda entry: entry.job.queue_time)
        self._ids.clear()
        self._accounted.clear()

    def _guess_limits(self) -> None:
        """A job's own run time as its limit would give backfill knowledge that nobody had."""
        longest: Counter[str] = Counter()
        for entry in self.jobs:
            longest[entry.job.job_class] = max(longest[entry.job.job_class], entry.job.wclimit)
        for place in self._unlimited:
            job = self.jobs[place].job
            job = replace(job, wclimit=longest[job.job_class])
            self.jobs[place] = replace(self.jobs[place], job=job)
        self.counts["unlimited"] = len(self._unlimited)

    def peak(self, amount: Callable[[TraceJob], int]) -> int:
        """The most that the recorded runs held at once."""
        changes: Counter[int] = Counter()
        for entry in self.jobs:
            changes[entry.recorded_start] += amount(entry)
            changes[entry.recorded_start + entry.runtime] -= amount(entry)
        held = peak = 0
        for moment in sorted(changes):
            held += changes[moment]
            peak = max(peak, held)
        return peak

    def _count_record(self) -> None:
        self.counts["records"] += 1
        if self.counts["records"] > MAX_RECORDS:
            raise TraceError(f"{self.name}: more than {MAX_RECORDS:,} records; simulate a part")


_CAUSES = {
    "dropped_malformed": "dropped as malformed",
    "dropped_submit": "dropped for no submit time",
    "dropped_runtime": "dropped for no run time",
    "dropped_width": "dropped for no processors or more than there are",
    "dropped_requeued": "dropped as runs that were requeued",
    "dropped_unfinished": "dropped as still running",
    "dropped_duplicate": "dropped as repeats",
    "unlimited": "given the longest limit or run of their queue, for having no limit",
    "estimate_missing": "given their run time as a limit",
    "runtime_cut": "cut short at their limit",
}


def describe_counts(counts: Counter[str]) -> str:
    parts = [f"{counts[cause]:,} {words}" for cause, words in _CAUSES.items() if counts[cause]]
    records = counted(counts["records"], "record", ",") if counts["records"] else "no records"
    return "; ".join([records, *parts])


def add_finished(workload: Workload, history: Iterable[FinishedJob]) -> None:
    """Take the jobs from wikibridge's own record."""
    for run in history:
        if run.state == REQUEUED:
            workload.drop("requeued")
            continue
        # Times are whole seconds, so a job that did run may show none.
        runtime = max(run.end - run.start, 1) if run.start else 0
        workload.add(run.as_job(), runtime, run.start, run.held)
