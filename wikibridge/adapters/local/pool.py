"""A durable queue and the workers that run its jobs: one for TYPE=LOCAL, many for TYPE=PILOT."""

import contextlib
import math
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.adapters.local import reserve
from wikibridge.adapters.local.desk import Desk
from wikibridge.adapters.local.orders import Ended, Launch, Signal
from wikibridge.adapters.local.queue import FINISHED_SHOWN_FOR, JobQueue, seconds_run
from wikibridge.adapters.local.requests import Receipt, Submit
from wikibridge.adapters.local.store import FILE_NAME, QueuedJob, Store
from wikibridge.adapters.local.workers import Worker
from wikibridge.adapters.registry import Context
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import ManagerSettings
from wikibridge.control.messages import submit_socket
from wikibridge.control.server import serve_control
from wikibridge.control.users import group_name, user_name
from wikibridge.errors import StoreError, WikibridgeError
from wikibridge.model import (
    DONE,
    Cancel,
    Command,
    JobState,
    Outcome,
    Report,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)
from wikibridge.storage.backup import refuse_unfinished_restore
from wikibridge.storage.files import shortage
from wikibridge.storage.lock import LockedError, locked

_STOPPED = {"cancel": "cancelled", "wallclock": "cancelled at its time limit"}
_COMMIT_DELAY = 0.05
_CLOCK_SLACK = 4
"""Seconds by which two clocks that are read in whole seconds may differ without a step."""
NO_ROOM_DELAY = 5
"""Seconds before a job is tried again that found its node's disk full."""
START_NEWS_DELAY = 0.05
"""Seconds for which the news that a job runs waits for other news, such as that it has ended."""


class Pool(Adapter):
    """Nothing is sent to a worker, or reported, before it is on disk."""

    queue: JobQueue
    reruns = False
    """Whether a job is run again if its worker is lost."""

    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        self.tracker = Tracker()
        self.workers: dict[str, Worker] = {}
        self.folder = context.state / f"queue-{manager.name}"
        self.watching = context.settings.server.mode == "TEST"
        self.log = structlog.get_logger(manager=manager.name)
        self._socket = submit_socket(context.state, manager.name)
        self._launches: list[tuple[Worker, Launch]] = []
        self._after_commit: list[Callable[[], None]] = []
        self._unsaved_ends: list[reserve.UnsavedEnd] = []
        self._commit_due = trio.Event()
        self._quiet_until = -math.inf
        self._listeners = trio.lowlevel.ParkingLot()

    @abstractmethod
    async def open(self, nursery: trio.Nursery) -> None:
        """Deal with the jobs that were running at the last stop, and start finding workers."""

    @abstractmethod
    def accept(self, submit: Submit) -> Submit:
        """Fill in the defaults, or raise WikibridgeError if no worker could ever run it."""

    @abstractmethod
    def show_nodes(self) -> None:
        """Bring the tracker's nodes up to date."""

    def troubles(self) -> Mapping[str, str]:
        """What is failing, and how, for the users who wait."""
        return {"the queue": cause} if (cause := self._shortage()) else {}

    def submit(self, submit: Submit, retry_of: int = 0) -> Receipt:
        """Queue jobs as the user who runs this process. Raises WikibridgeError."""
        if self.watching:
            raise WikibridgeError("no job is taken under SERVERMODE TEST")
        if cause := self._shortage():
            raise WikibridgeError(f"no job is taken: {cause}")
        owner = user_name(os.geteuid()), group_name(os.getegid())
        receipt = self.queue.add(self.accept(submit), *owner, retry_of)
        self.log.info("jobs submitted", first=receipt.first, last=receipt.last)
        self._end_quiet()
        return receipt

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with contextlib.ExitStack() as held:
            with self._starting_up():
                refuse_unfinished_restore(self.folder.parent)
                held.enter_context(locked(self.folder, 0o700))
                store = Store(self.folder / FILE_NAME, sure_starts=not self.reruns)
                held.callback(store.close)
                self.queue = JobQueue(store, self.tracker)
                held.callback(self._commit_at_exit)
                if self.reruns:
                    self._recall_unsaved_ends()
            async with trio.open_nursery() as nursery:
                with self._starting_up():
                    await self.open(nursery)
                await nursery.start(serve_control, self._socket, Desk(self).routes())
                task_status.started()
                await self._commit_when_due()

    async def poll(self, *, full: bool = False) -> Report:
        await trio.lowlevel.checkpoint()
        return self._report()

    async def changed(self) -> None:
        if trio.current_time() < self._quiet_until:
            with trio.move_on_at(self._quiet_until):
                await self._listeners.park()
            if self.tracker.pending:
                return
        await self.tracker.changed()

    def pushed(self) -> Report | None:
        try:
            return self._report()
        except ManagerError:
            return None

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        await trio.lowlevel.checkpoint()
        # Whoever starts a job knows of it from the outcome, and is in no hurry to hear it again.
        if not self.tracker.pending and all(type(command) is Start for command in commands):
            self._quiet_until = trio.current_time() + START_NEWS_DELAY
        else:
            self._end_quiet()
        outcomes = [self._carry_out(command) for command in commands]
        try:
            self.commit()
        except ManagerError as error:
            self._undo_starts()
            failure = partial(self._uncommitted, str(error))
            pairs = zip(commands, outcomes, strict=True)
            return [failure(each) if outcome is DONE else outcome for each, outcome in pairs]
        return outcomes

    def _report(self) -> Report:
        """Raises ManagerError."""
        self.commit()
        # The error becomes each waiting job's reason. While jobs run, they must stay in reach.
        if self.queue.with_waiting_jobs and (cause := self._shortage()):
            if not any(worker.jobs for worker in self.workers.values()):
                raise ManagerError(cause)
        self.show_nodes()
        report = self.tracker.take()
        with contextlib.suppress(ManagerError):
            self.queue.drop_old()
        return report

    def commit(self) -> None:
        """Store the queue's changes, then send the orders that waited. Raises ManagerError."""
        try:
            self.queue.commit()
        except ManagerError:
            if self._unsaved_ends:
                reserve.keep(self.folder, self._unsaved_ends)
            raise
        launches, actions = self._launches, self._after_commit
        self._launches, self._after_commit, self._unsaved_ends = [], [], []
        for worker, launch in launches:
            worker.send(launch)
        for action in actions:
            action()

    def after_commit(self, action: Callable[[], None]) -> None:
        self._after_commit.append(action)

    def commit_soon(self) -> None:
        self._commit_due.set()
        self._end_quiet()

    def occupy(self, worker: Worker, entry: QueuedJob) -> None:
        worker.jobs[str(entry.id)] = entry
        worker.gpus.taken.update(entry.gpus)
        self._count(worker, entry, +1)

    def vacate(self, worker: Worker, entry: QueuedJob) -> None:
        del worker.jobs[str(entry.id)]
        worker.gpus.taken.difference_update(entry.gpus)
        self._count(worker, entry, -1)

    def conclude(self, entry: QueuedJob, ended: Ended) -> None:
        """Record how a run ended."""
        self.commit_soon()
        if self.reruns:
            end_time = int(time.time()) - ended.seconds_ago
            self._unsaved_ends.append(reserve.UnsavedEnd(entry.start_time, end_time, ended))
        if ended.exit_code == 0 and not ended.signalled:
            entry.fate = ""  # It had succeeded before the order to stop reached it.
        if not ended.began:
            self.log.warning(
                "job could not start, and will be tried again", job=ended.job, cause=ended.note
            )
        if entry.fate == "requeue" or not (ended.began or entry.fate):
            self.queue.put_back(entry, 0 if ended.began else int(time.time()) + NO_ROOM_DELAY)
            return
        if ended.exit_code != 0 and not entry.fate and self.queue.retry(entry, ended.exit_code):
            return
        entry.exit_code, entry.cpu_seconds = ended.exit_code, ended.cpu_seconds
        entry.completion_time = max(entry.start_time, int(time.time()) - ended.seconds_ago)
        if entry.fate or ended.exit_code is None:
            self.queue.finish(entry, JobState.REMOVED, _STOPPED.get(entry.fate, ended.note))
        else:
            failure = ended.note or (f"exit code {ended.exit_code}" if ended.exit_code else "")
            self.queue.finish(entry, JobState.COMPLETED, failure)

    def repeat_orders(self, worker: Worker, entry: QueuedJob) -> None:
        """Tell a worker again what it should be doing with a job that it has."""
        action: Literal["stop", "suspend", "resume"] = "resume"
        if entry.fate or entry.state is JobState.SUSPENDED:
            action = "stop" if entry.fate else "suspend"
        worker.send(Signal(str(entry.id), action))

    def _end_quiet(self) -> None:
        self._quiet_until = -math.inf
        self._listeners.unpark_all()

    def _count(self, worker: Worker, entry: QueuedJob, sign: int) -> None:
        if entry.state is JobState.RUNNING:
            submit = self.queue.submission(entry)
            worker.used_procs += sign * submit.procs
            worker.used_memory += sign * submit.memory

    def _shortage(self) -> str:
        """Say why no job can be taken or started, if the disk is full."""
        cause = shortage(self.folder)
        return cause and f"cannot write in {self.folder}: {cause}"

    @contextlib.contextmanager
    def _starting_up(self) -> Iterator[None]:
        try:
            yield
        except LockedError as error:
            cause = f"another process ({error.pid}) is serving it"
            raise UnfitManagerError(f"cannot use the queue {self.folder}: {cause}") from None
        except (OSError, ManagerError, StoreError) as error:
            raise UnfitManagerError(str(error)) from error

    def _recall_unsaved_ends(self) -> None:
        reserve.set_aside(self.folder)
        for unsaved in reserve.recall(self.folder):
            ended = replace(unsaved.ended, seconds_ago=max(0, int(time.time()) - unsaved.end_time))
            entry = self.queue.entries.get(ended.job)
            run = entry and not entry.state.finished and (entry.attempts, entry.start_time)
            if entry and run == (ended.attempt, unsaved.start_time):
                self.conclude(entry, ended)

    def _undo_starts(self) -> None:
        """A job that waited for the disk as a running one would use up its time limit."""
        launches, self._launches = self._launches, []
        for worker, launch in launches:
            entry = worker.jobs[launch.job]
            self.vacate(worker, entry)
            if entry.fate in _STOPPED:
                self.queue.finish(entry, JobState.REMOVED, _STOPPED[entry.fate])
            else:
                self.queue.put_back(entry, counts=False)

    def _uncommitted(self, cause: str, command: Command) -> Outcome:
        """A start has been undone. Other commands take effect once the disk accepts them."""
        if isinstance(command, Start):
            return Outcome(Status.REFUSED, cause, passing=True)
        return Outcome(Status.UNKNOWN, cause)

    def _commit_at_exit(self) -> None:
        self._launches, self._after_commit = [], []
        with contextlib.suppress(ManagerError):
            self.commit()

    async def _commit_when_due(self) -> None:
        problem = ""
        while True:
            with trio.move_on_after(1 if problem else FINISHED_SHOWN_FOR):
                await self._commit_due.wait()
            # A report usually commits first, so this need not wake for each job.
            await trio.sleep(_COMMIT_DELAY)
            self._commit_due = trio.Event()
            try:
                self.commit()
                problem = ""
            except ManagerError as error:
                if str(error) != problem:
                    self.log.error("cannot store the queue", cause=str(error))
                problem = str(error)

    def _carry_out(self, command: Command) -> Outcome:
        entry = self.queue.entries.get(command.job)
        if entry is None:
            return Outcome(Status.REFUSED, "there is no such job")
        match command, entry.state:
            case Start(), JobState.IDLE:
                return self.start(entry, command)
            case Cancel(), JobState.IDLE:
                self.queue.finish(entry, JobState.REMOVED, _STOPPED["cancel"])
            case Cancel(wallclock=True), JobState.RUNNING | JobState.SUSPENDED if _clock_misleads(
                entry, self.queue.submission(entry)
            ):
                cause = f"the clock was stepped: the job has run for {seconds_run(entry)} s"
                return Outcome(Status.REFUSED, cause, passing=True)
            case Cancel(wallclock=True), JobState.RUNNING if self.workers[entry.node].closed:
                cause = f"it may have ended in time: {self.workers[entry.node].closed}"
                return Outcome(Status.REFUSED, cause, passing=True)
            case Cancel(wallclock=wallclock), JobState.RUNNING | JobState.SUSPENDED:
                self._stop(entry, "wallclock" if wallclock else "cancel")
            case _ if entry.fate and not entry.state.finished:
                return Outcome(Status.REFUSED, "the job is being stopped", passing=True)
            case Requeue(), JobState.RUNNING | JobState.SUSPENDED:
                self._stop(entry, "requeue")
            case Suspend(), JobState.RUNNING:
                self._count(self.workers[entry.node], entry, -1)
                self.queue.suspend(entry)
                self._signal(entry, "suspend")
            case Resume(), JobState.SUSPENDED:
                return self._resume(entry)
            case _:
                return Outcome(Status.REFUSED, f"the job is {entry.state}")
        return DONE

    def start(self, entry: QueuedJob, command: Start) -> Outcome:
        submit = self.queue.submission(entry)
        nodes = {share.node for share in command.placement}
        if submit.depends:
            return Outcome(Status.REFUSED, "it waits for another job", passing=True)
        if sum(share.tasks for share in command.placement) != 1 or len(nodes) != 1:
            return Outcome(Status.REFUSED, "a job is one task, on one node")
        worker = self.workers.get(name := nodes.pop())
        if worker is None:
            return Outcome(Status.REFUSED, f"there is no node {name}", passing=True)
        if refusal := worker.refusal(submit):
            return refusal
        if cause := self._shortage():
            return Outcome(Status.REFUSED, cause, passing=True)
        entry.gpus = tuple(worker.gpus.free[: submit.gpus]) if submit.gpus else ()
        self.queue.start(entry, name)
        self.occupy(worker, entry)
        variables = {
            "WIKIBRIDGE_JOB_ID": command.job,
            "WIKIBRIDGE_INDEX": str(submit.index(entry.id - entry.batch)),
            "WIKIBRIDGE_ATTEMPT": str(entry.failed_runs + 1),
            "WIKIBRIDGE_PROCS": str(submit.procs),
            "WIKIBRIDGE_NODE": name,
        }
        if entry.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(entry.gpus)
        launch = Launch(command.job, entry.attempts, self.queue.program(entry), variables)
        self._launches.append((worker, launch))
        return DONE

    def _resume(self, entry: QueuedJob) -> Outcome:
        worker = self.workers[entry.node]
        if refusal := worker.refusal(self.queue.submission(entry), resuming=True):
            return refusal
        self.queue.resume(entry)
        self._count(worker, entry, +1)
        self._signal(entry, "resume")
        return DONE

    def _stop(self, entry: QueuedJob, fate: Literal["cancel", "wallclock", "requeue"]) -> None:
        if entry.fate not in _STOPPED:
            entry.fate = fate
            self.queue.save(entry)
            self._signal(entry, "stop")

    def _signal(self, entry: QueuedJob, action: Literal["stop", "suspend", "resume"]) -> None:
        self.after_commit(partial(self.workers[entry.node].send, Signal(str(entry.id), action)))


def _clock_misleads(entry: QueuedJob, submit: Submit) -> bool:
    """Whether a job that is within its time limit seems past it by the wall clock."""
    apparent = time.time() - entry.start_time - entry.suspended_for
    return seconds_run(entry) + _CLOCK_SLACK < submit.wclimit < apparent + _CLOCK_SLACK / 2
