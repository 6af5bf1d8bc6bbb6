"""This machine as a cluster of one node."""

import itertools
import os
import signal
import socket
import time
from functools import partial
from pathlib import Path

import structlog
import trio

from wikibridge.adapters.local import records
from wikibridge.adapters.local.group import WATCH_INTERVAL
from wikibridge.adapters.local.orders import Ended
from wikibridge.adapters.local.pool import Pool
from wikibridge.adapters.local.requests import Submit
from wikibridge.adapters.local.runner import Runner
from wikibridge.adapters.local.salvage import DAMAGED_JOB
from wikibridge.adapters.local.store import QueuedJob
from wikibridge.adapters.local.workers import Gpus, Worker, visible_gpus
from wikibridge.adapters.registry import Context
from wikibridge.config import ManagerSettings, Settings
from wikibridge.errors import WikibridgeError
from wikibridge.model import JobState, Node


def machine_procs() -> int:
    return len(os.sched_getaffinity(0))


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def _started_in_this_boot(entry: QueuedJob) -> bool:
    """If so, no power cut can have erased its record. Release 0.1 noted only the time."""
    if entry.boot:
        return entry.boot == records.boot_id()
    return entry.start_time > time.time() - time.monotonic()


async def _hold(start_lock: int, *, task_status: trio.TaskStatus[None]) -> None:
    """Wait until an earlier daemon's supervisor has started all that it was told to."""
    try:
        for turn in itertools.count():
            if records.try_lock(start_lock):
                break
            if turn == int(1 / WATCH_INTERVAL):
                structlog.get_logger().warning("waiting for the last daemon's job supervisor")
            await trio.sleep(WATCH_INTERVAL)
        task_status.started()
        await trio.sleep_forever()
    finally:
        os.close(start_lock)


class MachineAdapter(Pool):
    """Runs jobs on this machine. They outlive it, and it takes them back at its next start."""

    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        super().__init__(manager, context)
        self.node = Node(
            socket.gethostname().partition(".")[0] or "localhost",
            procs=manager.procs or machine_procs(),
            memory=manager.memory or machine_memory(),
        )

    def built_from(self, settings: Settings) -> object:
        return None

    async def open(self, nursery: trio.Nursery) -> None:
        folder = self.folder / "running"
        folder.mkdir(exist_ok=True)
        start_lock = os.open(folder, os.O_RDONLY)
        await nursery.start(_hold, start_lock)
        self._runner = Runner(nursery, folder, start_lock, self._on_end)
        self._worker = Worker(self.node, self._runner.obey, Gpus(visible_gpus()))
        self.workers[self.node.name] = self._worker
        # A queue that was restored from a backup may not know of the latest starts.
        for record in folder.iterdir():
            job, _, attempt = record.name.partition(".")
            entry = self.queue.entries.get(job)
            waits = entry and entry.state is JobState.IDLE and str(entry.attempts) == attempt
            if entry and waits and records.read(record).begun:
                self.queue.start(entry, self.node.name)
            elif entry and entry.failure == DAMAGED_JOB:
                # Its processors are about to be given away.
                records.read(record).signal(signal.SIGKILL)
        for entry in self.queue.started():
            self._recover(entry)
        jobs = self._worker.jobs
        needed = {Path(self._runner.record_path(job, jobs[job].attempts)).name for job in jobs}
        self.commit()
        self.show_nodes()
        for name in set(os.listdir(folder)) - needed:
            (folder / name).unlink()

    def accept(self, submit: Submit) -> Submit:
        node = self.node
        if submit.procs > node.procs:
            raise WikibridgeError(
                f"the job asks for {submit.procs} processors, and {node.name} has {node.procs}"
            )
        if submit.memory > node.memory:
            raise WikibridgeError(
                f"the job asks for {submit.memory} MB, and {node.name} has {node.memory} MB"
            )
        if submit.gpus > (gpus := len(self._worker.gpus.devices)):
            raise WikibridgeError(
                f"the job asks for --gpus {submit.gpus}, and {node.name} has {gpus};"
                " the daemon's CUDA_VISIBLE_DEVICES names those that it may use"
            )
        return submit

    def show_nodes(self) -> None:
        self.tracker.put_node(self._worker.describe())

    def _recover(self, entry: QueuedJob) -> None:
        """Take back a job that was started before the last stop, or requeue it if it never ran."""
        job = str(entry.id)
        begun = records.read(self._runner.record_path(job, entry.attempts)).begun
        if not begun and _started_in_this_boot(entry) and not entry.fate:
            self.queue.put_back(entry)
            return
        # The machine may have been given another name meanwhile.
        entry.node = self.node.name
        self.queue.save(entry)
        self.occupy(self._worker, entry)
        self._runner.adopt(job, entry.attempts, self.queue.program(entry))
        self.repeat_orders(self._worker, entry)

    def _on_end(self, ended: Ended) -> None:
        entry = self._worker.jobs[ended.job]
        self.vacate(self._worker, entry)
        self.conclude(entry, ended)
        self.after_commit(partial(self._runner.forget, ended.job, ended.attempt))
