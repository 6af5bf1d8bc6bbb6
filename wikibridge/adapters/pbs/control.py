"""Carries out the scheduler's commands."""

import itertools
from collections.abc import Sequence

import structlog
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs.client import Client
from wikibridge.adapters.pbs.comments import Commenter
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.placement import Room, usage
from wikibridge.adapters.pbs.reader import Reader
from wikibridge.adapters.pbs.starts import LOOK_AHEAD, Starter
from wikibridge.adapters.pbs.wakeups import Alarm
from wikibridge.model import (
    DONE,
    Annotate,
    Cancel,
    Command,
    JobState,
    Outcome,
    Requeue,
    Resume,
    Start,
    Status,
    Suspend,
)

log = structlog.get_logger()

_SUSPEND_TAKES = 5
_REFUSAL_TAKES = 0.3
"""A qsig that has not failed by then has been accepted."""
_SUSPENSIONS_AT_ONCE = 32
_WATCH_FOR = 30
_LOOK_AGAIN_AFTER = 0.25


class _Suspension:
    def __init__(self) -> None:
        self.ended = trio.Event()
        self.outcome = DONE


class Controller:
    def __init__(
        self,
        client: Client,
        flavour: Flavour,
        reader: Reader,
        commenter: Commenter,
        alarm: Alarm,
        background: trio.Nursery,
        *,
        waits_for_starts: bool,
    ) -> None:
        self._client = client
        self._flavour = flavour
        self._reader = reader
        self._commenter = commenter
        self._alarm = alarm
        self._background = background
        self._waits_for_starts = waits_for_starts
        self._suspensions: dict[str, _Suspension] = {}
        self._suspension_slots = trio.CapacityLimiter(_SUSPENSIONS_AT_ONCE)
        self._watched: dict[str, tuple[JobState, float]] = {}
        """Jobs that are about to leave a state, and since when."""

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        starter = Starter(self._client, self._flavour, self._reader, wait=self._waits_for_starts)
        outcomes: list[Outcome] = []
        suspensions: dict[int, _Suspension] = {}
        silence = ""
        with self._commenter.paused():
            for index, command in enumerate(commands):
                if silence:
                    # Each would wait out its own timeout, and add to what is unknown.
                    outcomes.append(Outcome(Status.UNSENT, silence))
                    continue
                try:
                    outcome = await self._one(commands, index, starter)
                except ManagerError as error:
                    outcome = Outcome(Status.UNSENT, str(error))
                if outcome.status is Status.UNSENT or outcome.status is Status.UNKNOWN:
                    silence = f"not tried, because {outcome.message}"
                elif isinstance(command, Suspend) and outcome.status is Status.DONE:
                    suspensions[index] = self._suspensions[command.job]
                outcomes.append(outcome)
        with trio.move_on_after(_REFUSAL_TAKES):
            for suspension in suspensions.values():
                await suspension.ended.wait()
        for index, suspension in suspensions.items():
            outcomes[index] = suspension.outcome
        return outcomes

    def watch(self) -> None:
        """After a poll: ask for another soon if a command has yet to show its effect."""
        now = trio.current_time()
        jobs = self._reader.tracker.jobs
        self._watched = {
            job_id: (state, since)
            for job_id, (state, since) in self._watched.items()
            if job_id in jobs and jobs[job_id].state is state and now - since < _WATCH_FOR
        }
        if self._watched:
            newest = max(since for _, since in self._watched.values())
            self._alarm.ring(max(_LOOK_AGAIN_AFTER, (now - newest) / 2))

    async def _one(self, commands: Sequence[Command], index: int, starter: Starter) -> Outcome:
        command = commands[index]
        listed = self._reader.listed.get(command.job)
        # This also keeps array parents, `all` and options off the command line.
        if listed is None:
            return Outcome(Status.REFUSED, f"PBS has no job {command.job}")
        if isinstance(command, Annotate):
            if listed.job.state is JobState.IDLE or listed.job.state is JobState.HOLD:
                self._commenter.explain(listed, command.text)
            return DONE
        self._alarm.ring()
        if isinstance(command, Start):
            return await starter.start(command, self._starts_after(commands, index))
        starter.distrust()
        if isinstance(command, Suspend | Resume) and not self._flavour.suspends:
            return Outcome(Status.REFUSED, f"{self._flavour.name} cannot resume a suspended job")
        if suspension := self._suspensions.get(command.job):
            if isinstance(command, Suspend):
                return DONE
            await suspension.ended.wait()
        match command:
            case Cancel():
                outcome = await self._client.act(["qdel", command.job])
            case Requeue():
                outcome = await self._requeue(command.job)
            case Resume():
                return await self._resume(command.job)
            case Suspend():
                self._suspensions[command.job] = _Suspension()
                self._background.start_soon(self._suspend, command.job)
                return DONE
        if outcome.status is Status.DONE:
            # qdel and qrerun return before the state changes, and not every change is announced.
            self._watched[command.job] = (listed.job.state, trio.current_time())
        return outcome

    def _starts_after(self, commands: Sequence[Command], index: int) -> list[str]:
        following = commands[index + 1 : index + 1 + LOOK_AHEAD]
        starts = itertools.takewhile(lambda command: isinstance(command, Start), following)
        return [start.job for start in starts if start.job in self._reader.listed]

    async def _requeue(self, job_id: str) -> Outcome:
        """qrerun reports success for a job that it leaves as it is."""
        job = (await self._reader.current_jobs([job_id])).get(job_id)
        if job and job.state is not JobState.RUNNING:
            return Outcome(Status.REFUSED, f"the job is {job.state.lower()}, not running")
        return await self._client.act(["qrerun", job_id])

    async def _suspend(self, job_id: str) -> None:
        """The mom pauses for five seconds before it answers, so this runs in the background."""
        suspension = self._suspensions[job_id]
        async with self._suspension_slots:
            outcome = await self._client.act(["qsig", "-s", "suspend", job_id], _SUSPEND_TAKES)
        if outcome.status is not Status.DONE:
            log.warning("cannot suspend a job", job=job_id, problem=outcome.message)
        suspension.outcome = outcome
        suspension.ended.set()
        del self._suspensions[job_id]
        self._alarm.ring()

    async def _resume(self, job_id: str) -> Outcome:
        """Torque would resume a job onto processors that another now has."""
        await self._reader.refresh()
        job = self._reader.tracker.jobs.get(job_id)
        if job is None or job.state is not JobState.SUSPENDED:
            return Outcome(Status.REFUSED, "the job is not suspended")
        if shortage := Room(self._reader.tracker.nodes).shortage(usage(job, job.placement)):
            return Outcome(Status.REFUSED, shortage, passing=True)
        return await self._client.act(["qsig", "-s", "resume", job_id])
