"""The jobs of a local queue or a pilot pool: their states, dependencies and results."""

import time
from collections import deque

from msgspec.structs import replace

from wikibridge.adapters.local import salvage
from wikibridge.adapters.local.arrays import JobArray
from wikibridge.adapters.local.records import boot_id
from wikibridge.adapters.local.requests import (
    MAX_JOBS,
    Program,
    Receipt,
    Submit,
    sweep_name,
    sweep_number,
)
from wikibridge.adapters.local.store import Batch, QueuedJob, Store
from wikibridge.adapters.tracker import Tracker
from wikibridge.errors import WikibridgeError
from wikibridge.model import Dependency, JobState
from wikibridge.storage.files import shortage

FINISHED_SHOWN = 10_000
FINISHED_SHOWN_FOR = 300
FORGOTTEN = "ended so long ago that the queue no longer knows whether it succeeded"


class JobQueue:
    """A change shows in the tracker at once, and is on disk after `commit`."""

    def __init__(self, store: Store, tracker: Tracker) -> None:
        self.entries: dict[str, QueuedJob] = {}
        self.with_waiting_jobs: dict[int, JobArray] = {}
        self.store = store
        self._tracker = tracker
        self.arrays: dict[int, JobArray] = {}
        self._sweeps: dict[int, dict[int, JobArray]] = {}
        """The same arrays, by their sweeps."""
        self._dependents: dict[str, list[JobArray]] = {}
        self._finished: deque[tuple[float, QueuedJob]] = deque()
        """Each with the monotonic time from which it has been shown as finished."""
        self._unsaved_entries: dict[int, QueuedJob] = {}
        self._unsaved_batches: dict[int, Batch] = {}
        batches, entries = salvage.load(store)
        for batch in batches:
            array = self._admit_batch(batch)
            for failure in store.failures(batch.first, batch.last, -1)[1]:
                array.count_failure(failure.why)
        for entry in entries:
            self._admit_entry(entry)
        self._finished = deque(sorted(self._finished, key=lambda pair: pair[1].completion_time))
        # A stored batch keeps all its dependencies until the last is met.
        for job in list(self._dependents):
            self._recall(job)

    def submission(self, entry: QueuedJob) -> Submit:
        return self.arrays[entry.batch].batch.submit

    def program(self, entry: QueuedJob) -> Program:
        return self.submission(entry).program_of(entry.id - entry.batch)

    def batches_of(self, sweep: int) -> list[Batch]:
        """Return a sweep's submission and then its retries, or raise WikibridgeError."""
        live = [array.batch for array in self._sweeps.get(sweep, {}).values()]
        batches = sorted(live + self.store.past_batches(sweep=sweep), key=lambda it: it.first)
        if not batches or batches[0].first != sweep:
            raise WikibridgeError(
                f"there is no sweep {sweep_name(sweep)}, or it ended too long ago"
            )
        return batches

    def look_up(self, name: str) -> QueuedJob:
        """Return a job, or a job that stands for a whole sweep. Raises WikibridgeError."""
        if name in self.entries:
            return self.entries[name]
        if sweep := sweep_number(name):
            batch = self.batches_of(sweep)[-1]
            if array := self.arrays.get(batch.first):
                return _summary(array)
            first, last = batch.first, batch.last
            if batch.submit.left_out:
                first = last = batch.submit.left_out[-1]
        else:
            first = last = int(name) if name.isascii() and name.isdigit() and len(name) < 19 else 0
            if not 0 < first <= self.store.last_id or name != str(first):
                raise WikibridgeError(f"there is no job {name[:40]!r} in this queue")
        _, failures = self.store.failures(first, last, 1)
        if not failures and first <= self.store.last_forgotten:
            raise WikibridgeError(f"{_called(name)} {FORGOTTEN}")
        why, code = (failures[0].why, failures[0].exit_code) if failures else ("", 0)
        return QueuedJob(first, 0, JobState.COMPLETED, exit_code=code, failure=why)

    def started(self) -> list[QueuedJob]:
        """The jobs that are running or suspended."""
        return [entry for entry in self.entries.values() if entry.node and not entry.state.finished]

    def add(self, submit: Submit, user: str, group: str, retry_of: int = 0) -> Receipt:
        """Store the jobs, or raise WikibridgeError and store none."""
        if len(self.entries) - len(self._finished) + submit.count > MAX_JOBS:
            raise WikibridgeError(f"the queue holds at most {MAX_JOBS:,} unfinished jobs")
        # Dependencies are looked up on disk.
        self.commit()
        submit = replace(submit, depends=self._unmet(submit.depends))
        first = self.store.last_id + 1
        batch = Batch(first, submit, user, group, int(time.time()), retry_of)
        entries = [QueuedJob(number, first) for number in range(first, first + submit.count)]
        self.store.add(batch, entries)
        self._admit_batch(batch)
        for entry in entries:
            self._admit_entry(entry)
        return Receipt(first, batch.last, submit.wclimit, sweep_name(batch.sweep))

    def start(self, entry: QueuedJob, node: str) -> None:
        entry.state, entry.node, entry.start_time = JobState.RUNNING, node, int(time.time())
        entry.boot, entry.start_tick, entry.retrying = boot_id(), int(time.monotonic()), False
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
        entry.not_before, entry.gpus = not_before, ()
        self.save(entry)
        self._heed_max_fails(self.arrays[entry.batch])

    def retry(self, entry: QueuedJob, exit_code: int | None) -> bool:
        """Make a job whose run failed wait again, if it has a retry left."""
        array = self.arrays[entry.batch]
        if array.stopped or entry.failed_runs >= array.batch.submit.retries:
            return False
        entry.failed_runs += 1
        entry.retrying, entry.last_exit_code = True, exit_code
        self.put_back(entry)
        return True

    def finish(self, entry: QueuedJob, state: JobState, failure: str) -> None:
        """End the job, and with it those that wait for an outcome that it can no longer have."""
        self._close(entry, state, failure)
        self._release_dependents(entry)
        self._heed_max_fails(self.arrays[entry.batch])

    def save(self, entry: QueuedJob) -> None:
        self._unsaved_entries[entry.id] = entry
        self._show(entry)

    def commit(self) -> None:
        """Raises ManagerError, and then keeps the changes for the next call."""
        if self._unsaved_entries or self._unsaved_batches:
            self.store.update(self._unsaved_batches.values(), self._unsaved_entries.values())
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
        if shortage(self.store.path.parent):
            return
        entries, batches = [], []
        while finished and (len(finished) > FINISHED_SHOWN or finished[0][0] < oldest):
            _, entry = finished.popleft()
            entries.append(entry.id)
            del self.entries[str(entry.id)]
            self._tracker.drop_job(str(entry.id))
            self.arrays[entry.batch].shown -= 1
            if not self.arrays[entry.batch].shown:
                batches.append(batch := self.arrays.pop(entry.batch).batch)
                del self._sweeps[batch.sweep][batch.first]
                if not self._sweeps[batch.sweep]:
                    del self._sweeps[batch.sweep]
        self.store.retire(batches, entries, self._sweeps)

    def _admit_batch(self, batch: Batch) -> JobArray:
        array = self.arrays[batch.first] = JobArray(batch)
        self._sweeps.setdefault(batch.sweep, {})[batch.first] = array
        for job in array.unmet:
            self._dependents.setdefault(job, []).append(array)
        return array

    def _admit_entry(self, entry: QueuedJob) -> None:
        self.entries[str(entry.id)] = entry
        array = self.arrays[entry.batch]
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
        array = self.arrays[entry.batch]
        array.unfinished -= 1
        if failure:
            array.count_failure(failure)
        if not array.unfinished:
            array.done.set()
            self._unsaved_batches[entry.batch] = array.batch = array.batch.without_secrets()

    def _heed_max_fails(self, array: JobArray) -> None:
        if array.stopped and array.waiting:
            cause = f"the sweep was stopped by --max-fails {array.batch.submit.max_fails}"
            tried = [entry for entry in self._waiting_in(array) if entry.failed_runs]
            for entry in tried:
                code = entry.exit_code = entry.last_exit_code
                ending = "lost" if code is None else f"exit code {code}"
                self._close(entry, JobState.REMOVED, f"{ending}; not run again: {cause}")
            self._release_dependents(*tried, *self._cancel_waiting(array, f"not run: {cause}"))

    def _show(self, entry: QueuedJob) -> None:
        array, job = self.arrays[entry.batch], str(entry.id)
        if entry.state is JobState.IDLE:
            array.waiting.add(job)
            self.with_waiting_jobs[entry.batch] = array
        else:
            array.waiting.discard(job)
            if not array.waiting:
                self.with_waiting_jobs.pop(entry.batch, None)
        self._tracker.put_job(array.describe(entry))

    def _unmet(self, depends: tuple[Dependency, ...]) -> tuple[Dependency, ...]:
        unmet = []
        for dependency in depends:
            met = _is_met(dependency, self.look_up(dependency.job))
            if met is None:
                unmet.append(dependency)
            elif not met:
                raise WikibridgeError(_never_met(dependency))
        return tuple(unmet)

    def _recall(self, job: str) -> None:
        """After a restart, settle the stored dependencies on one job or sweep."""
        if job in self.entries:
            self._release_dependents(self.entries[job])
            return
        if arrays := self._sweeps.get(sweep_number(job)):
            summary = _summary(arrays[max(arrays)])
            self._release_dependents(*self._settle(job, summary))
            return
        # It left the queue without cancelling them, so it had the outcome that they wanted.
        for array in self._dependents.pop(job, []):
            self._drop_met(array, job, [])

    def _release_dependents(self, *changed: QueuedJob) -> None:
        # A loop, not recursion: one failure may bring down a chain of thousands.
        pending = list(changed) if self._dependents else []
        while pending:
            entry = pending.pop()
            pending += self._settle(str(entry.id), entry)
            array = self.arrays[entry.batch]
            if not array.waiting and entry.batch == max(self._sweeps[array.batch.sweep]):
                pending += self._settle(sweep_name(array.batch.sweep), _summary(array))

    def _settle(self, name: str, other: QueuedJob) -> list[QueuedJob]:
        take = self._dependents.pop if other.state.finished else self._dependents.get
        return [job for array in take(name, []) for job in self._reconsider(array, name, other)]

    def _reconsider(self, array: JobArray, job: str, other: QueuedJob) -> list[QueuedJob]:
        """Drop the dependencies that `other` has met, and return the jobs that this cancels."""
        depends = array.unmet.get(job, [])
        if broken := [each for each in depends if _is_met(each, other) is False]:
            return self._cancel_waiting(array, _never_met(broken[0]))
        self._drop_met(array, job, [each for each in depends if _is_met(each, other) is None])
        return []

    def _drop_met(self, array: JobArray, job: str, still_open: list[Dependency]) -> None:
        if still_open:
            array.unmet[job] = still_open
        # A retry can change a sweep's outcome, so that this one was met must be stored at once.
        elif array.unmet.pop(job, None) and (not array.unmet or sweep_number(job)):
            left = tuple(each for depends in array.unmet.values() for each in depends)
            array.batch.submit = replace(array.batch.submit, depends=left)
            self._unsaved_batches[array.batch.first] = array.batch
        if array.show_awaited():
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


def _summary(array: JobArray) -> QueuedJob:
    """A sweep has started once none of its tasks waits, and has failed if any has."""
    going = JobState.IDLE if array.waiting else JobState.RUNNING
    state = going if array.unfinished else JobState.COMPLETED
    failed = bool(array.failed or array.batch.submit.left_out)
    return QueuedJob(0, array.batch.first, state, failure="a task failed" * failed)


def _called(name: str) -> str:
    return f"sweep {name}" if sweep_number(name) else f"job {name}"


def _is_met(dependency: Dependency, other: QueuedJob) -> bool | None:
    """Whether the dependency is met, or None if that is still open."""
    if dependency.kind == "after" and other.state is not JobState.IDLE:
        return True
    if not other.state.finished:
        return None
    return dependency.kind == "afterany" or bool(other.failure) == (dependency.kind == "afternotok")


def _never_met(dependency: Dependency) -> str:
    outcome = "failed" if dependency.kind == "afterok" else "succeeded"
    return (
        f"{dependency.kind}:{dependency.job} can never be met: {_called(dependency.job)} {outcome}"
    )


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
