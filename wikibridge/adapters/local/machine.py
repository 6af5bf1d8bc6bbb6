"""This machine as a cluster of one node."""

import os
import socket
import time
from functools import partial

import trio

from wikibridge.adapters.local.group import has_begun
from wikibridge.adapters.local.orders import Ended, Signal
from wikibridge.adapters.local.pool import Pool, Worker
from wikibridge.adapters.local.requests import Submit
from wikibridge.adapters.local.runner import Runner
from wikibridge.adapters.local.store import QueuedJob
from wikibridge.adapters.registry import Context
from wikibridge.config import ManagerSettings, Settings
from wikibridge.errors import WikibridgeError
from wikibridge.model import JobState, Node


def machine_procs() -> int:
    return len(os.sched_getaffinity(0))


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


class MachineAdapter(Pool):
    """Its jobs outlive it, and it takes them back when it starts again."""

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
        records = self.folder / "running"
        records.mkdir(exist_ok=True)
        self._runner = Runner(nursery, records, self._on_end)
        self._worker = self.workers[self.node.name] = Worker(self.node, self._runner.obey)
        for entry in self.queue.started():
            self._recover(entry)
        needed = {self._runner.record(job, e.attempts) for job, e in self._worker.jobs.items()}
        self.commit()
        self.show_nodes()
        for record in set(records.iterdir()) - needed:
            record.unlink()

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
        return submit

    def show_nodes(self) -> None:
        self.tracker.put_node(self._worker.describe())

    def _recover(self, entry: QueuedJob) -> None:
        job = str(entry.id)
        booted = time.time() - time.monotonic()
        never_ran = entry.start_time > booted and not has_begun(
            self._runner.record(job, entry.attempts)
        )
        if never_ran and not entry.fate:
            self.queue.put_back(entry)
            return
        # The machine may have been given another name meanwhile.
        entry.node = self.node.name
        self.queue.save(entry)
        self.occupy(self._worker, entry)
        self._runner.adopt(job, entry.attempts, self.queue.submission(entry).program)
        if entry.fate:
            self._runner.obey(Signal(job, "stop"))
        elif entry.state is JobState.SUSPENDED:
            self._runner.obey(Signal(job, "suspend"))

    def _on_end(self, ended: Ended) -> None:
        entry = self._worker.jobs[ended.job]
        self.vacate(self._worker, entry)
        self.conclude(entry, ended)
        self.after_commit(partial(self._runner.forget, ended))
