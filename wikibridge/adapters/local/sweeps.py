"""Answers questions about a sweep or a job, whether or not it is still in the queue.

A retry takes each failed task of a sweep, or notes that it has left it out. So all other tasks
have succeeded, and the sweep's latest batch alone says how far the sweep is.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote_from_bytes

import trio
from msgspec.structs import replace

from wikibridge.adapters.local.queue import FORGOTTEN, JobQueue
from wikibridge.adapters.local.requests import (
    FAILURES_DESCRIBED,
    Failure,
    Progress,
    Result,
    Retry,
    Submit,
    Task,
    sweep_number,
)
from wikibridge.adapters.local.salvage import NO_PROGRAM
from wikibridge.adapters.local.store import Batch
from wikibridge.errors import WikibridgeError
from wikibridge.model import JobState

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
        self._left_out = self._batches[-1].submit.left_out if sweep else ()

    def progress(self) -> Progress:
        if not self._batches:
            job = self._queue.look_up(self._name)
            return Progress(1, int(job.state.finished), int(bool(job.failure)))
        if array := self._queue.arrays.get(self._first):
            failed = array.failed + len(self._left_out)
            return Progress(self._total, self._total - array.unfinished, failed)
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
        """Return a submission of the failed tasks that are asked for, if there are any."""
        if not self._batches:
            raise WikibridgeError(f"{self._name} is a job: name its sweep, such as s{self._name}")
        progress = self.progress()
        if left := progress.total - progress.finished:
            raise WikibridgeError(
                f"{left} of the tasks of {self._name} have yet to finish: wait, or cancel them"
            )
        chosen: list[tuple[Submit, int]] = []
        sources: dict[int, Batch] = {}
        left_out = []
        for job in (int(each.job) for each in self._failures(-1)[1]):
            batch = self._batches[bisect_right(self._batches, job, key=lambda it: it.first) - 1]
            if request.wants(batch.submit.index(job - batch.first)):
                chosen.append((batch.submit, job - batch.first))
                sources[batch.first] = batch
            else:
                left_out.append(job)
        if not chosen:
            return None
        if any(batch.submit.program.argv == NO_PROGRAM.argv for batch in self._batches):
            raise WikibridgeError(f"the command of {self._name} was lost: submit it again")
        # Tasks that last ran in different batches share one now, so it gives each enough.
        batches, submit = sources.values(), self._batches[-1].submit
        return replace(
            submit,
            program=replace(submit.program, environment=request.environment),
            count=len(chosen),
            indices=tuple(source.index(offset) for source, offset in chosen),
            lines=tuple(source.lines[offset] for source, offset in chosen if source.lines),
            wclimit=request.wclimit or max(batch.submit.wclimit for batch in batches),
            memory=request.memory or max(batch.submit.memory for batch in batches),
            max_fails=request.max_fails,
            depends=tuple(dict.fromkeys(each for batch in batches for each in batch.never_met)),
            left_out=tuple(left_out),
        )

    def _failures(self, most: int) -> tuple[int, list[Failure]]:
        queue = self._queue
        queue.commit()
        count, failures = queue.store.failures(self._first, self._last, most)
        forgotten = False
        if self._first <= queue.store.last_forgotten and self._batches:
            array = queue.arrays.get(self._first)
            forgotten = not array or array.failed != count
        if left_out := set(self._left_out):
            among = queue.store.failures(self._left_out[0], self._left_out[-1], -1)[1]
            earlier = [each for each in among if int(each.job) in left_out]
            forgotten |= len(earlier) < len(left_out)
            count, failures = count + len(earlier), earlier + failures
        if forgotten:
            raise WikibridgeError(f"sweep {self._name} {FORGOTTEN}")
        return count, failures if most < 0 else failures[:most]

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
