"""Answers questions about a sweep or a job, whether or not it is still in the queue.

A retry takes all the failed tasks of a sweep. So the tasks that have no job in the sweep's latest
batch have succeeded, and that batch alone says how far the sweep is.
"""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote_from_bytes

import trio
from msgspec.structs import replace

from wikibridge.adapters.local.queue import JobQueue
from wikibridge.adapters.local.requests import (
    Failure,
    Progress,
    Result,
    Retry,
    Submit,
    Task,
    sweep_number,
)
from wikibridge.adapters.local.store import Batch
from wikibridge.errors import WikibridgeError
from wikibridge.model import JobState

FAILURES_DESCRIBED = 10
PAGE = 500
_JOB_WATCH_INTERVAL = 0.1


class Subject:
    """The sweep or job that a name stands for. Every method may raise WikibridgeError."""

    def __init__(self, queue: JobQueue, name: str) -> None:
        self._queue, self._name = queue, name
        sweep = sweep_number(name)
        self._batches = queue.batches_of(sweep) if sweep else []
        self._total = self._batches[0].submit.count if sweep else 1
        self._first = self._batches[-1].first if sweep else queue.look_up(name).id
        self._last = self._batches[-1].last if sweep else self._first

    def progress(self) -> Progress:
        if not self._batches:
            job = self._queue.look_up(self._name)
            return Progress(1, int(job.state.finished), int(bool(job.failure)))
        if array := self._queue.arrays.get(self._first):
            return Progress(self._total, self._total - array.unfinished, array.failed)
        return Progress(self._total, self._total, self._failures(0)[0])

    async def finished(self) -> None:
        if self._batches and (array := self._queue.arrays.get(self._first)) and array.unfinished:
            await array.done.wait()
        while not self._batches and not self.progress().finished:
            await trio.sleep(_JOB_WATCH_INTERVAL)

    async def result(self) -> Result:
        await self.finished()
        return Result(self._total, *self._failures(FAILURES_DESCRIBED))

    def tasks(self, only_failed: bool) -> Iterator[list[Task]]:
        """Yield the tasks in pages, in the order in which they were submitted."""
        batches = self._batches or [self._batch_of_job()]
        original, retries = batches[0], batches[1:]
        retried = {
            batch.submit.index(offset): (batch, batch.first + offset)
            for batch in retries
            for offset in range(batch.submit.count)
        }
        failures = {int(each.job): each for each in self._failures(-1)[1]}
        last = original.last if self._batches else self._first
        first = original.first if self._batches else self._first
        for start in range(first, last + 1, PAGE):
            jobs = (
                retried.get(original.submit.index(job - original.first), (original, job))
                for job in range(start, min(start + PAGE, last + 1))
            )
            yield [
                self._task(batch, job, failures.get(job))
                for batch, job in jobs
                if job in failures or not only_failed
            ]

    def retry(self, request: Retry) -> Submit | None:
        """Return a submission of the failed tasks, if there are any."""
        if not self._batches:
            raise WikibridgeError(f"{self._name} is a job: name its sweep, such as s{self._name}")
        progress = self.progress()
        if left := progress.total - progress.finished:
            raise WikibridgeError(
                f"{left} of the tasks of {self._name} have yet to finish: wait, or cancel them"
            )
        submit = self._batches[-1].submit
        if not (offsets := [int(each.job) - self._first for each in self._failures(-1)[1]]):
            return None
        return replace(
            submit,
            program=replace(submit.program, environment=request.environment),
            count=len(offsets),
            indices=tuple(map(submit.index, offsets)),
            lines=tuple(submit.lines[offset] for offset in offsets) if submit.lines else (),
            wclimit=request.wclimit or submit.wclimit,
            memory=request.memory or submit.memory,
            max_fails=request.max_fails,
            depends=self._batches[-1].never_met,
        )

    def _failures(self, most: int) -> tuple[int, list[Failure]]:
        queue = self._queue
        queue.commit()
        count, failures = queue.store.failures(self._first, self._last, most)
        if self._first <= queue.store.last_forgotten and self._batches:
            array = queue.arrays.get(self._first)
            if not array or array.failed != count:
                raise WikibridgeError(f"sweep {self._name} ended too long ago to know how")
        return count, failures

    def _batch_of_job(self) -> Batch:
        live = (array.batch for array in self._queue.arrays.values())
        batches = [batch for batch in live if batch.first <= self._first <= batch.last]
        for batch in batches or self._queue.store.past_batches(job=self._first):
            return batch
        raise WikibridgeError(f"job {self._name} ended too long ago to describe it")

    def _task(self, batch: Batch, number: int, failure: Failure | None) -> Task:
        job, submit, offset = str(number), batch.submit, number - batch.first
        entry = self._queue.entries.get(job)
        why, code = (failure.why, failure.exit_code) if failure else ("", 0)
        if entry:
            why, code = entry.failure, entry.exit_code
        state: Literal["waiting", "running", "succeeded", "failed"]
        state = "failed" if why else "succeeded"
        if entry and not entry.state.finished:
            state = "waiting" if entry.state is JobState.IDLE else "running"
        program = submit.program_of(offset)
        line = quote_from_bytes(submit.lines[offset]) if submit.lines else None
        output, error = map(quote_from_bytes, (program.output_path(job), program.errors_path(job)))
        return Task(submit.index(offset), job, state, line, code, why, output, error)
