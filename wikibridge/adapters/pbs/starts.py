"""The checks that qrun leaves out, made just before each start."""

import contextlib
import math
import time
from collections.abc import Sequence

import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.placement import Room
from wikibridge.adapters.pbs.reader import Reader
from wikibridge.adapters.pbs.site import Listed
from wikibridge.model import Job, JobState, Outcome, Placement, Start, Status

LOOK_AHEAD = 8
"""Jobs read again at a time. Fewer would narrow the gap before each qrun, and slow the starts."""
_STALE_AFTER = 1
_LOOK_AGAIN_AFTER = 0.4
_EXTRA_LOOKS = 5
"""In one batch, for jobs whose time has come by our clock and not yet by the server's."""


class StartChecks:
    """Serves one batch of commands."""

    def __init__(self, flavour: Flavour, reader: Reader) -> None:
        self._flavour = flavour
        self._reader = reader
        self._current: dict[str, Listed] = {}
        self._read_at = -math.inf
        self._room: Room | None = None
        self._looks_left = _EXTRA_LOOKS

    def distrust(self) -> None:
        """Forget what was read, because time has passed or something has changed."""
        self._current, self._room = {}, None

    async def refusal(self, command: Start, upcoming: Sequence[str]) -> Outcome | None:
        """Return None if a listed job may start, and count it as started.

        `upcoming` are the next to start. Raises ManagerError if PBS does not answer.
        """
        planned = self._reader.listed[command.job]
        job = planned.job
        if fault := self._fault(job, command):
            return Outcome(Status.REFUSED, fault)
        current, room = await self._look(job.id, upcoming)
        # The scheduler acts on the second, and the server may take a moment longer.
        while current.too_soon and self._looks_left:
            self._looks_left -= 1
            await trio.sleep(_LOOK_AGAIN_AFTER)
            self.distrust()
            current, room = await self._look(job.id, upcoming)
        objection = _objection(planned, current)
        if room and not objection:
            objection = self._newly_reserved(job, command.placement)
            objection = objection or room.claim(job, command.placement)
        return Outcome(Status.REFUSED, objection, passing=True) if objection else None

    async def _look(self, job_id: str, upcoming: Sequence[str]) -> tuple[Listed, Room | None]:
        if self._room is None and not self._flavour.checks_starts:
            await self._reader.survey()
            self._room = Room(self._reader.nodes())
        # A start that is under way may call `distrust` during the next wait.
        room = self._room
        if job_id not in self._current or trio.current_time() - self._read_at > _STALE_AFTER:
            await self._look_again([job_id, *upcoming[: LOOK_AHEAD - 1]])
        return self._current.pop(job_id), room

    async def look_ahead(self, upcoming: Sequence[str]) -> None:
        """Read the next jobs, if that is due, while a qrun is under way."""
        if upcoming and not self._current:
            # The next start tries again, and reports it.
            with contextlib.suppress(ManagerError, UnfitManagerError):
                await self._look_again(upcoming)

    async def _look_again(self, ids: Sequence[str]) -> None:
        """qrun starts even a held job, so the last poll is not recent enough."""
        found = await self._reader.current_jobs(ids)
        self._current = {each: found.get(each, self._reader.listed[each]) for each in ids}
        self._read_at = trio.current_time()

    def _fault(self, job: Job, command: Start) -> str:
        if not command.placement:
            return "no nodes were given"
        for share in command.placement:
            if share.node not in self._reader.tracker.nodes:
                return f"PBS has no node {share.node}"
            if (share.tasks < 1 and not share.amounts) or share.request >= len(job.requests):
                return f"the tasks given to {share.node} are not among the job's"
        given = [0] * len(job.requests)
        for share in command.placement:
            given[share.request] += share.tasks
        # OpenPBS would accept the start, and its mom then send the job back.
        if job.layout and given != [request.tasks for request in job.requests]:
            return f"it was given {sum(given)} tasks, which are not its {job.tasks} chunks"
        return ""

    def _newly_reserved(self, job: Job, placement: Placement) -> str:
        """Name a reservation in the job's way that was made since the last poll."""
        known = {period.name for period in self._reader.tracker.reservations}
        end = time.time() + (job.wclimit or math.inf)
        nodes = {share.node for share in placement}
        for name, reservation in self._reader.site.reservations.items():
            periods = () if name in known else reservation.periods
            if any(each.start < end and not nodes.isdisjoint(each.nodes) for each in periods):
                return f"reservation {reservation.id} has just been made on its nodes"
        return ""


def _objection(planned: Listed, current: Listed) -> str:
    if current.job.blocked:
        return current.job.blocked
    if current.job.state is not JobState.IDLE:
        return f"the job is {current.job.state.lower()}"
    # A subjob that is read alone lacks its array's quota, so only new ones count.
    if _demands(current.job) != _demands(planned.job) or not set(current.quotas) <= set(
        planned.quotas
    ):
        return "the job or its limits were altered after its start was planned"
    return current.too_soon


def _demands(job: Job) -> tuple[object, ...]:
    return (
        job.requests,
        job.layout,
        job.wclimit,
        job.job_class,
        job.account,
        job.qos,
        job.node_access,
    )
