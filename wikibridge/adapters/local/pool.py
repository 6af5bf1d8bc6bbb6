"""A durable queue and the workers that run its jobs: one for TYPE=LOCAL, many for TYPE=PILOT."""

import contextlib
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.adapters.local.orders import Ended, Launch, Order, Signal
from wikibridge.adapters.local.queue import FINISHED_SHOWN_FOR, JobQueue
from wikibridge.adapters.local.requests import Receipt, Result, Submit, Trouble, Wait
from wikibridge.adapters.local.store import QueuedJob, Store
from wikibridge.adapters.registry import Context
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import ManagerSettings
from wikibridge.control.messages import submit_socket
from wikibridge.control.server import Call, Route, routes, serve_control
from wikibridge.control.users import group_name, user_name
from wikibridge.errors import WikibridgeError
from wikibridge.model import (
    DONE,
    Cancel,
    Command,
    JobState,
    Node,
    NodeState,
    Outcome,
    Report,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)

_STOPPED = {"cancel": "cancelled", "wallclock": "cancelled at its time limit"}


@dataclass(eq=False)
class Worker:
    node: Node
    send: Callable[[Order], None]
    jobs: dict[str, QueuedJob] = field(default_factory=dict)
    """Running or suspended."""
    used_procs: int = 0
    used_memory: int = 0

    def describe(self) -> Node:
        if not self.jobs:
            return self.node
        full = self.used_procs >= self.node.procs
        return replace(self.node, state=NodeState.BUSY if full else NodeState.RUNNING)


class Pool(Adapter):
    """Nothing is sent to a worker, or reported, before it is on disk."""

    queue: JobQueue
    reruns = False
    """Whether the jobs that a crash interrupts are run again."""

    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        self.tracker = Tracker()
        self.workers: dict[str, Worker] = {}
        self.folder = context.state / f"queue-{manager.name}"
        self.watching = context.settings.server.mode == "TEST"
        self.log = structlog.get_logger(manager=manager.name)
        self._socket = submit_socket(context.state, manager.name)
        self._after_commit: list[Callable[[], None]] = []
        self._commit_due = trio.Event()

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
        return {}

    def submit(self, submit: Submit) -> Receipt:
        """Queue jobs as the user who runs this process. Raises WikibridgeError."""
        if self.watching:
            raise WikibridgeError("no job is taken under SERVERMODE TEST")
        owner = user_name(os.geteuid()), group_name(os.getegid())
        receipt = self.queue.add(self.accept(submit), *owner)
        self.log.info("jobs submitted", first=receipt.first, last=receipt.last)
        return receipt

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            store = Store(self.folder / "jobs.db", sure_starts=not self.reruns)
        except (OSError, ManagerError) as error:
            raise UnfitManagerError(str(error)) from error
        with contextlib.closing(store):
            self.queue = JobQueue(store, self.tracker)
            try:
                async with trio.open_nursery() as nursery:
                    await self.open(nursery)
                    table = routes(Route(Submit, self._on_submit), Route(Wait, self._on_wait))
                    await nursery.start(serve_control, self._socket, table)
                    task_status.started()
                    await self._commit_when_due()
            finally:
                with contextlib.suppress(ManagerError):
                    self.queue.commit()

    async def poll(self, *, full: bool = False) -> Report:
        await trio.lowlevel.checkpoint()
        return self._report()

    async def changed(self) -> None:
        await self.tracker.changed()

    def pushed(self) -> Report | None:
        try:
            return self._report()
        except ManagerError:
            return None

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        await trio.lowlevel.checkpoint()
        outcomes = [self._carry_out(command) for command in commands]
        try:
            self.commit()
        except ManagerError as error:
            # They take effect once the disk accepts them.
            unknown = Outcome(Status.UNKNOWN, str(error))
            return [unknown if outcome is DONE else outcome for outcome in outcomes]
        return outcomes

    def _report(self) -> Report:
        """Raises ManagerError."""
        self.commit()
        self.show_nodes()
        report = self.tracker.take()
        with contextlib.suppress(ManagerError):
            self.queue.drop_old()
        return report

    def commit(self) -> None:
        """Raises ManagerError."""
        self.queue.commit()
        actions, self._after_commit = self._after_commit, []
        for action in actions:
            action()

    def after_commit(self, action: Callable[[], None]) -> None:
        self._after_commit.append(action)

    def commit_soon(self) -> None:
        self._commit_due.set()

    def occupy(self, worker: Worker, entry: QueuedJob) -> None:
        worker.jobs[str(entry.id)] = entry
        self._count(worker, entry, +1)

    def vacate(self, worker: Worker, entry: QueuedJob) -> None:
        del worker.jobs[str(entry.id)]
        self._count(worker, entry, -1)

    def conclude(self, entry: QueuedJob, ended: Ended) -> None:
        """Record how a run ended."""
        self.commit_soon()
        if entry.fate == "requeue":
            self.queue.put_back(entry)
            return
        entry.exit_code, entry.cpu_seconds = ended.exit_code, ended.cpu_seconds
        entry.completion_time = max(entry.start_time, int(time.time()) - ended.seconds_ago)
        if entry.fate or ended.exit_code is None:
            self.queue.finish(entry, JobState.REMOVED, _STOPPED.get(entry.fate, ended.note))
        else:
            failure = ended.note or (f"exit code {ended.exit_code}" if ended.exit_code else "")
            self.queue.finish(entry, JobState.COMPLETED, failure)

    def _count(self, worker: Worker, entry: QueuedJob, sign: int) -> None:
        if entry.state is JobState.RUNNING:
            submit = self.queue.submission(entry)
            worker.used_procs += sign * submit.procs
            worker.used_memory += sign * submit.memory

    async def _commit_when_due(self) -> None:
        while True:
            with trio.move_on_after(FINISHED_SHOWN_FOR):
                await self._commit_due.wait()
            self._commit_due = trio.Event()
            try:
                self.commit()
            except ManagerError as error:
                self.log.error("cannot store the queue", cause=str(error))

    async def _on_submit(self, submit: Submit, call: Call) -> Receipt:
        _check_caller(call)
        return self.submit(submit)

    async def _on_wait(self, wait: Wait, call: Call) -> Result:
        _check_caller(call)
        told: set[str] = set()
        while True:
            with trio.move_on_after(1):
                return await self.queue.result(wait.receipt)
            troubles = self.troubles()
            for source in troubles.keys() - told:
                await call.send(Trouble(f"{source}: {troubles[source]}"))
            told = set(troubles)

    def _carry_out(self, command: Command) -> Outcome:
        entry = self.queue.entries.get(command.job)
        if entry is None:
            return Outcome(Status.REFUSED, "there is no such job")
        match command, entry.state:
            case Start(), JobState.IDLE:
                return self.start(entry, command)
            case Cancel(), JobState.IDLE:
                self.queue.finish(entry, JobState.REMOVED, _STOPPED["cancel"])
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
        if len(nodes) != 1:
            return Outcome(Status.REFUSED, "a job runs on exactly one node")
        worker = self.workers.get(name := nodes.pop())
        if worker is None:
            return Outcome(Status.REFUSED, f"there is no node {name}", passing=True)
        if refusal := _lack_of_room(worker, submit):
            return refusal
        self.queue.start(entry, name)
        self.occupy(worker, entry)
        variables = {
            "WIKIBRIDGE_JOB_ID": command.job,
            "WIKIBRIDGE_INDEX": str(entry.id - entry.batch),
            "WIKIBRIDGE_PROCS": str(submit.procs),
            "WIKIBRIDGE_NODE": name,
        }
        launch = Launch(command.job, entry.attempts, submit.program, variables)
        self.after_commit(partial(worker.send, launch))
        return DONE

    def _resume(self, entry: QueuedJob) -> Outcome:
        worker = self.workers[entry.node]
        if refusal := _lack_of_room(worker, self.queue.submission(entry)):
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


def _lack_of_room(worker: Worker, submit: Submit) -> Outcome | None:
    node = worker.node
    if worker.used_procs + submit.procs > node.procs:
        return Outcome(Status.REFUSED, f"{node.name} has too few free processors", passing=True)
    if worker.used_memory + submit.memory > node.memory:
        return Outcome(Status.REFUSED, f"{node.name} has too little free memory", passing=True)
    return None


def _check_caller(call: Call) -> None:
    if call.uid != os.geteuid():
        raise WikibridgeError(f"only {user_name(os.geteuid())}, who runs this queue, may use it")
