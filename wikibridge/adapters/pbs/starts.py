"""Starts jobs, making the checks that qrun leaves out."""

import contextlib
import math
from collections.abc import Sequence

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs.client import Client
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.placement import Room, usage
from wikibridge.adapters.pbs.reader import Reader
from wikibridge.model import Job, JobState, Outcome, Placement, Start, Status

LOOK_AHEAD = 8
"""Jobs read again at a time. Fewer would narrow the gap before each qrun, and slow the starts."""
_STALE_AFTER = 1


class Starter:
    """Serves one batch of commands."""

    def __init__(self, client: Client, flavour: Flavour, reader: Reader, *, wait: bool) -> None:
        self._client = client
        self._flavour = flavour
        self._reader = reader
        self._qrun = ("qrun",) if wait else ("qrun", "-a")
        self._current: dict[str, Job] = {}
        self._read_at = -math.inf
        self._room: Room | None = None

    def distrust(self) -> None:
        """Forget what was read, because time has passed or something has changed."""
        self._current, self._room = {}, None

    async def start(self, command: Start, upcoming: Sequence[str]) -> Outcome:
        """Start a listed job; `upcoming` are the next. Raises ManagerError if nothing was sent."""
        job = self._reader.listed[command.job].job
        if fault := self._fault(job, command):
            return Outcome(Status.REFUSED, fault)
        if self._room is None and not self._flavour.checks_starts:
            self._room = Room(await self._reader.current_nodes())
        if job.id not in self._current or trio.current_time() - self._read_at > _STALE_AFTER:
            await self._look_again([job.id, *upcoming[: LOOK_AHEAD - 1]])
        wanted = usage(job, command.placement)
        objection = _objection(job, self._current.pop(job.id))
        if self._room and not objection:
            objection = self._room.shortage(wanted)
        if objection:
            return Outcome(Status.REFUSED, objection, passing=True)

        async with trio.open_nursery() as nursery:
            if upcoming and not self._current:
                nursery.start_soon(self._look_ahead, upcoming)
            outcome = await self._run(job, command.placement)
        if outcome.status is Status.DONE and self._room:
            self._room.claim(wanted)
        return outcome

    async def _look_again(self, ids: Sequence[str]) -> None:
        """qrun starts even a held job, so the last poll is not recent enough."""
        found = await self._reader.current_jobs(ids)
        self._current = {each: found.get(each, self._reader.listed[each].job) for each in ids}
        self._read_at = trio.current_time()

    async def _look_ahead(self, ids: Sequence[str]) -> None:
        with contextlib.suppress(ManagerError):  # The next start tries again, and reports it.
            await self._look_again(ids)

    async def _run(self, job: Job, placement: Placement) -> Outcome:
        hosts = self._flavour.host_list(job, placement)
        outcome = await self._client.act([*self._qrun, "-H", hosts, job.id])
        if "allocated nodes must match" in outcome.message and job.requests[0].hosts:
            # For a job whose files are staged in, Torque takes only the name of its first node.
            first = job.requests[0].hosts[0][0]
            outcome = await self._client.act([*self._qrun, "-H", first, job.id])
        return outcome

    def _fault(self, job: Job, command: Start) -> str:
        if not command.placement:
            return "no nodes were given"
        for share in command.placement:
            if share.node not in self._reader.tracker.nodes:
                return f"PBS has no node {share.node}"
            if share.tasks < 1 or share.request >= len(job.requests):
                return f"the tasks given to {share.node} are not among the job's"
        return ""


def _objection(planned: Job, current: Job) -> str:
    if current.blocked:
        return current.blocked
    if current.state is not JobState.IDLE:
        return f"the job is {current.state.lower()}"
    if _demands(current) != _demands(planned):
        return "the job was altered after its start was planned"
    return ""


def _demands(job: Job) -> tuple[object, ...]:
    return job.requests, job.wclimit, job.job_class, job.account, job.qos, job.node_access
