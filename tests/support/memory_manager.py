"""A resource manager that lives in a dictionary, for testing what stands in front of adapters."""

import time
from itertools import count

import trio
from msgspec.structs import replace

from tests.support.contract import Cluster
from wikibridge.adapters.base import Adapter, ManagerError
from wikibridge.adapters.tracker import Tracker
from wikibridge.model import (
    DONE,
    Annotate,
    Cancel,
    Job,
    JobState,
    Node,
    Outcome,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)

MOVES = {
    Start: ({JobState.IDLE}, JobState.RUNNING),
    Cancel: ({JobState.IDLE, JobState.RUNNING, JobState.SUSPENDED}, JobState.REMOVED),
    Suspend: ({JobState.RUNNING}, JobState.SUSPENDED),
    Resume: ({JobState.SUSPENDED}, JobState.RUNNING),
    Requeue: ({JobState.RUNNING}, JobState.IDLE),
    Annotate: ({JobState.IDLE}, JobState.IDLE),
}


class MemoryManager(Adapter, Cluster):
    def __init__(self, nodes=2):
        self.adapter = self
        self.truth = Tracker()
        self.truth.list_nodes(Node(f"n{number}", procs=4) for number in range(nodes))
        self.commands = []
        self.broken = False
        self._ids = count(1)

    async def submit(self):
        job = Job(str(next(self._ids)), user="alice", group="lab", queue_time=int(time.time()))
        self.truth.put_job(job)
        return job.id

    async def finish(self, job_id):
        self.truth.put_job(replace(self.truth.jobs[job_id], state=JobState.COMPLETED, exit_code=0))

    async def break_down(self):
        self.broken = True

    async def recover(self):
        self.broken = False

    async def poll(self, *, full=False):
        await trio.lowlevel.checkpoint()
        if self.broken:
            raise ManagerError("it is broken")
        return self.truth.take()

    async def changed(self):
        await self.truth.changed()

    def pushed(self):
        return self.truth.take()

    async def execute(self, commands):
        await trio.lowlevel.checkpoint()
        self.commands += commands
        return [self._obey(command) for command in commands]

    def _obey(self, command):
        job, (before, after) = self.truth.jobs.get(command.job), MOVES[type(command)]
        if job is None or job.state not in before:
            return Outcome(Status.REFUSED, "no such job is in a state for that")
        if isinstance(command, Start):
            if any(share.node not in self.truth.nodes for share in command.placement):
                return Outcome(Status.REFUSED, "no such node")
            job = replace(job, placement=command.placement, start_time=int(time.time()))
        elif isinstance(command, Requeue):
            job = replace(job, placement=(), start_time=0, attempts=job.attempts + 1)
        self.truth.put_job(replace(job, state=after))
        return DONE
