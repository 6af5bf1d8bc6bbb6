"""The jobs of a local queue or a pilot pool: their states, dependencies and results."""

import os
import time
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import trio
from msgspec.structs import replace

from wikibridge.adapters.local.requests import MAX_JOBS, Receipt, Result, Submit
from wikibridge.adapters.local.store import Batch, QueuedJob, Store
from wikibridge.adapters.tracker import Tracker
from wikibridge.errors import WikibridgeError
from wikibridge.model import Dependency, Job, JobState, Request, Share
from wikibridge.storage.files import shortage

FINISHED_SHOWN = 10_000
FINISHED_SHOWN_FOR = 300
FAILURES_DESCRIBED = 10


@dataclass(eq=False)
class JobArray:
    """The jobs of one submission, in memory."""

    batch: Batch
    template: Job
    waiting: set[str] = field(default_factory=set)
    unfinished: int = 0
    shown: int = 0
    done: trio.Event = field(default_factory=trio.Event)
    unmet: dict[str, list[Dependency]] = field(default_factory=dict)
    """By the job that they name."""

    @property
    def awaited(self) -> tuple[Dependency, ...]:
        """The scheduler is shown one job to wait for, since there may be thousands."""
        return tuple(next(reversed(self.unmet.values()), ()))


class JobQueue:
    """A change shows in the tracker at once, and is on disk after `commit`."""

    def __init__(self, store: Store, tracker: Tracker) -> None:
        self.entries: dict[str, QueuedJob] = {}
        self.with_waiting_jobs: dict[int, JobArray] = {}
        self._store = store
        self._tracker = tracker
        self._arrays: dict[int, JobArray] = {}
        self._dependents: dict[str, list[JobArray]] = {}
        self._finished: deque[tuple[float, QueuedJob]] = deque()
        """Each with the monotonic time from which it has been shown as finished."""
        self._unsaved_entries: dict[int, QueuedJob] = {}
        self._unsaved_batches: dict[int, Batch] = {}
        batches, entries = store.load()
        for batch in batches:
            self._admit_batch(batch)
        for entry in entries:
            self._admit_entry(entry)
        self._finished = deque(sorted(self._finished, key=lambda pair: pair[1].completion_time))
        # A stored batch keeps all its dependencies until the last is met.
        for job in list(self._dependents):
            self._recall(job)

    def submission(self, entry: QueuedJob) -> Submit:
        return self._arrays[entry.batch].batch.submit

    def started(self) -> list[QueuedJob]:
        """The jobs that are running or suspended."""
        return [entry for entry in self.entries.values() if entry.node and not entry.state.finished]

    def add(self, submit: Submit, user: str, group: str) -> Receipt:
        """Store the jobs, or raise WikibridgeError and store none."""
        if len(self.entries) - len(self._finished) + submit.count > MAX_JOBS:
            raise WikibridgeError(f"the queue holds at most {MAX_JOBS:,} unfinished jobs")
        # Dependencies are looked up on disk.
        self.commit()
        submit = replace(submit, depends=self._unmet(submit.depends))
        first = self._store.last_id + 1
        batch = Batch(first, submit, user, group, int(time.time()))
        entries = [QueuedJob(number, first) for number in range(first, first + submit.count)]
        self._store.add(batch, entries)
        self._admit_batch(batch)
        for entry in entries:
            self._admit_entry(entry)
        return Receipt(first, entries[-1].id, submit.wclimit)

    async def result(self, receipt: Receipt) -> Result:
        if not 0 < receipt.first <= receipt.last <= self._store.last_id:
            raise WikibridgeError(f"this queue has no job {receipt.last}")
        if (array := self._arrays.get(receipt.first)) and array.unfinished:
            await array.done.wait()
        self.commit()
        failed, failures = self._store.failures(receipt.first, receipt.last, FAILURES_DESCRIBED)
        if not failed and not array and receipt.first <= self._store.last_forgotten:
            raise WikibridgeError(f"job {receipt.first} ended too long ago to know how")
        return Result(failed, failures)

    def start(self, entry: QueuedJob, node: str) -> None:
        entry.state, entry.node, entry.start_time = JobState.RUNNING, node, int(time.time())
        entry.boot, entry.start_tick = boot_id(), int(time.monotonic())
        self.save(entry)
        self._release_dependents(entry)

    def suspend(self, entry: QueuedJob) -> None:
        entry.state, entry.suspended_at = JobState.SUSPENDED, int(time.time())
        entry.suspend_tick = int(time.monotonic())
        self.save(entry)

    def resume(self, entry: QueuedJob) -> None:
        _end_suspension(entry)
        entry.state = JobState.RUNNING
        self.save(entry)

    def put_back(self, entry: QueuedJob, not_before: int = 0, *, counts: bool = True) -> None:
        """Make a started job wait again. A start that nobody was told of is not counted."""
        entry.state, entry.node, entry.fate, entry.boot = JobState.IDLE, "", "", ""
        entry.start_time = entry.suspended_at = entry.suspended_for = 0
        entry.start_tick = entry.suspend_tick = 0
        entry.attempts += counts
        entry.not_before = not_before
        self.save(entry)

    def finish(self, entry: QueuedJob, state: JobState, failure: str) -> None:
        """End the job, and with it those that wait for an outcome that it can no longer have."""
        self._close(entry, state, failure)
        self._release_dependents(entry)

    def save(self, entry: QueuedJob) -> None:
        self._unsaved_entries[entry.id] = entry
        self._show(entry)

    def commit(self) -> None:
        """Raises ManagerError, and then keeps the changes for the next call."""
        if self._unsaved_entries or self._unsaved_batches:
            self._store.update(self._unsaved_batches.values(), self._unsaved_entries.values())
            self._unsaved_entries, self._unsaved_batches = {}, {}

    def drop_old(self) -> None:
        """Forget finished jobs. Call it only when all of them are committed and reported."""
        oldest = time.monotonic() - FINISHED_SHOWN_FOR
        finished = self._finished
        # Letting a tenth pile up spares a write to the disk for each job.
        if not finished or (
            len(finished) <= 1.1 * FINISHED_SHOWN
            and finished[0][0] >= oldest - FINISHED_SHOWN_FOR / 10
        ):
            return
        # On a full disk the daemon may not have stored these ends, and will need them again.
        if shortage(self._store.path.parent):
            return
        entries, batches = [], []
        while finished and (len(finished) > FINISHED_SHOWN or finished[0][0] < oldest):
            _, entry = finished.popleft()
            entries.append(entry.id)
            del self.entries[str(entry.id)]
            self._tracker.drop_job(str(entry.id))
            self._arrays[entry.batch].shown -= 1
            if not self._arrays[entry.batch].shown:
                del self._arrays[entry.batch]
                batches.append(entry.batch)
        self._store.delete(batches, entries)

    def _admit_batch(self, batch: Batch) -> None:
        array = self._arrays[batch.first] = JobArray(batch, _template(batch))
        for dependency in batch.submit.depends:
            array.unmet.setdefault(dependency.job, []).append(dependency)
        array.template = replace(array.template, depends=array.awaited)
        for job in array.unmet:
            self._dependents.setdefault(job, []).append(array)

    def _admit_entry(self, entry: QueuedJob) -> None:
        self.entries[str(entry.id)] = entry
        array = self._arrays[entry.batch]
        array.shown += 1
        if entry.state.finished:
            self._finished.append((time.monotonic(), entry))
        else:
            array.unfinished += 1
        self._show(entry)

    def _close(self, entry: QueuedJob, state: JobState, failure: str) -> None:
        _end_suspension(entry)
        entry.state, entry.failure = state, failure
        entry.completion_time = entry.completion_time or int(time.time())
        self._finished.append((time.monotonic(), entry))
        self.save(entry)
        array = self._arrays[entry.batch]
        array.unfinished -= 1
        if not array.unfinished:
            array.done.set()
            # An environment may hold secrets, and is most of a batch's size.
            submit = array.batch.submit
            self._amend(array, depends=(), program=replace(submit.program, environment=()))

    def _amend(self, array: JobArray, **changes: object) -> None:
        array.batch.submit = replace(array.batch.submit, **changes)
        self._unsaved_batches[array.batch.first] = array.batch

    def _show(self, entry: QueuedJob) -> None:
        array, job = self._arrays[entry.batch], str(entry.id)
        if entry.state is JobState.IDLE:
            array.waiting.add(job)
            self.with_waiting_jobs[entry.batch] = array
        else:
            array.waiting.discard(job)
            if not array.waiting:
                self.with_waiting_jobs.pop(entry.batch, None)
        self._tracker.put_job(_describe(entry, array))

    def _unmet(self, depends: tuple[Dependency, ...]) -> tuple[Dependency, ...]:
        unmet = []
        for dependency in depends:
            met = _is_met(dependency, self._look_up(dependency.job))
            if met is None:
                unmet.append(dependency)
            elif not met:
                raise WikibridgeError(_never_met(dependency))
        return tuple(unmet)

    def _look_up(self, job: str) -> QueuedJob:
        if job in self.entries:
            return self.entries[job]
        number = int(job) if job.isascii() and job.isdigit() and len(job) < 19 else 0
        if not 0 < number <= self._store.last_id or job != str(number):
            raise WikibridgeError(f"there is no job {job[:40]!r} to depend on")
        _, failures = self._store.failures(number, number, 1)
        if not failures and number <= self._store.last_forgotten:
            raise WikibridgeError(f"job {job} ended too long ago to know how")
        return QueuedJob(number, 0, JobState.COMPLETED, failure=failures[0].why if failures else "")

    def _recall(self, job: str) -> None:
        """After a restart, settle the stored dependencies on one job."""
        if job in self.entries:
            self._release_dependents(self.entries[job])
            return
        # It left the queue without cancelling them, so it had the outcome that they wanted.
        for array in self._dependents.pop(job, []):
            self._drop_met(array, job, [])

    def _release_dependents(self, changed: QueuedJob) -> None:
        # A loop, not recursion: one failure may bring down a chain of thousands.
        pending = [changed]
        while pending:
            entry = pending.pop()
            job = str(entry.id)
            take = self._dependents.pop if entry.state.finished else self._dependents.get
            for array in take(job, []):
                pending += self._reconsider(array, entry)

    def _reconsider(self, array: JobArray, other: QueuedJob) -> list[QueuedJob]:
        """Drop the dependencies that `other` has met, and return the jobs that this cancels."""
        job = str(other.id)
        depends = array.unmet.get(job, [])
        if broken := [each for each in depends if _is_met(each, other) is False]:
            return self._cancel_waiting(array, _never_met(broken[0]))
        self._drop_met(array, job, [each for each in depends if _is_met(each, other) is None])
        return []

    def _drop_met(self, array: JobArray, job: str, still_open: list[Dependency]) -> None:
        if still_open:
            array.unmet[job] = still_open
        elif array.unmet.pop(job, None) and not array.unmet:
            self._amend(array, depends=())
        if array.awaited != array.template.depends:
            array.template = replace(array.template, depends=array.awaited)
            for entry in self._waiting_in(array):
                self._show(entry)

    def _cancel_waiting(self, array: JobArray, why: str) -> list[QueuedJob]:
        array.unmet.clear()
        cancelled = self._waiting_in(array)
        for entry in cancelled:
            self._close(entry, JobState.REMOVED, why)
        return cancelled

    def _waiting_in(self, array: JobArray) -> list[QueuedJob]:
        return [self.entries[job] for job in sorted(array.waiting, key=int)]


def _is_met(dependency: Dependency, other: QueuedJob) -> bool | None:
    """Whether the dependency is met, or None if that is still open."""
    if dependency.kind == "after" and other.state is not JobState.IDLE:
        return True
    if not other.state.finished:
        return None
    return dependency.kind == "afterany" or bool(other.failure) == (dependency.kind == "afternotok")


def _never_met(dependency: Dependency) -> str:
    outcome = "failed" if dependency.kind == "afterok" else "succeeded"
    return f"{dependency.kind}:{dependency.job} can never be met: job {dependency.job} {outcome}"


@cache
def boot_id() -> str:
    """Return a name for the present boot of this machine."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def seconds_run(entry: QueuedJob) -> int:
    """Return how long a started job has run, without its suspensions."""
    elapsed = _since(entry, entry.start_time, entry.start_tick)
    return elapsed - entry.suspended_for - _since(entry, entry.suspended_at, entry.suspend_tick)


def _since(entry: QueuedJob, moment: int, tick: int) -> int:
    """Return the seconds since an event, or 0 if there was none. No step of the clock counts."""
    if entry.boot == boot_id() and moment:
        return int(time.monotonic()) - tick
    return max(0, int(time.time()) - moment) if moment else 0


def _end_suspension(entry: QueuedJob) -> None:
    entry.suspended_for += _since(entry, entry.suspended_at, entry.suspend_tick)
    entry.suspended_at = entry.suspend_tick = 0


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _template(batch: Batch) -> Job:
    submit, program = batch.submit, batch.submit.program
    features = (submit.features,) if submit.features else ()
    return Job(
        "",
        user=batch.user,
        group=batch.group,
        wclimit=submit.wclimit,
        queue_time=batch.queue_time,
        requests=(Request(procs=submit.procs, memory=submit.memory, features=features),),
        account=submit.account,
        job_class=submit.job_class,
        qos=submit.qos,
        name=submit.name or _text(os.path.basename(program.argv[0]))[:255],
        reservation=submit.reservation,
        flags=frozenset({"RESTARTABLE"}),
        extra=(("IWD", _text(program.directory)),),
    )


def _describe(entry: QueuedJob, array: JobArray) -> Job:
    template = array.template
    return replace(
        template,
        id=str(entry.id),
        state=entry.state,
        start_date=entry.not_before,
        start_time=entry.start_time,
        placement=(Share(entry.node, 1),) if entry.node else (),
        attempts=entry.attempts,
        suspended_for=entry.suspended_for,
        completion_time=entry.completion_time,
        exit_code=entry.exit_code,
        cpu_seconds=entry.cpu_seconds,
        extra=(*template.extra, ("FAILURE", entry.failure)) if entry.failure else template.extra,
    )
