"""Carries out the scheduler's commands."""

import itertools
from collections.abc import Sequence

import structlog
import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.pbs.comments import Commenter
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.jobs import array_of
from wikibridge.adapters.pbs.placement import Room
from wikibridge.adapters.pbs.reader import Reader
from wikibridge.adapters.pbs.site import Listed, Reservation
from wikibridge.adapters.pbs.starts import LOOK_AHEAD, StartChecks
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
_STARTS_AT_ONCE = 8
"""With ASYNCJOBSTART. `qrun -a` would be as quick, but reports success before the mom answers."""
_MOST_UNANSWERED = 3
_WATCH_FOR = 30
_LOOK_AGAIN_AFTER = 0.25


class _Suspension:
    def __init__(self) -> None:
        self.ended = trio.Event()
        self.outcome = DONE


class _Batch:
    """The commands of one call, and how far they have got."""

    def __init__(self, commands: Sequence[Command], checks: StartChecks, at_once: int) -> None:
        self.commands = commands
        self.checks = checks
        self.turns = trio.Semaphore(at_once)
        """One is taken for each command, and given back when it is settled."""
        self.outcomes = [DONE] * len(commands)
        self.suspensions: dict[int, _Suspension] = {}
        self.silence: Outcome | None = None
        """The outcome of all the rest, once the server has stopped answering."""
        self._unanswered = 0

    def settle(self, index: int, outcome: Outcome) -> None:
        self.outcomes[index] = outcome
        if outcome.status is Status.UNKNOWN:
            # The fault may lie with this job alone. The next look at the server will tell.
            self._unanswered += 1
            self.checks.distrust()
        if outcome.status is Status.UNSENT or self._unanswered >= _MOST_UNANSWERED:
            # Each would wait out its own timeout, and add to what is unknown.
            untried = Outcome(Status.UNSENT, f"not tried, because {outcome.message}")
            self.silence = self.silence or untried
        self.turns.release()


class Controller:
    def __init__(
        self,
        flavour: Flavour,
        reader: Reader,
        commenter: Commenter,
        alarm: Alarm,
        background: trio.Nursery,
        *,
        waits_for_starts: bool,
    ) -> None:
        self._client = flavour.client
        self._flavour = flavour
        self._reader = reader
        self._commenter = commenter
        self._alarm = alarm
        self._background = background
        self._starts_at_once = 1 if waits_for_starts else _STARTS_AT_ONCE
        self._suspensions: dict[str, _Suspension] = {}
        self._suspension_slots = trio.CapacityLimiter(_SUSPENSIONS_AT_ONCE)
        self._watched: dict[str, tuple[JobState, float]] = {}
        """Jobs that are about to leave a state, and since when."""

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        batch = _Batch(commands, StartChecks(self._flavour, self._reader), self._starts_at_once)
        with self._commenter.paused():
            async with trio.open_nursery() as nursery:
                for index in range(len(commands)):
                    await batch.turns.acquire()
                    try:
                        outcome = batch.silence or await self._one(batch, index, nursery)
                    except (ManagerError, UnfitManagerError) as error:
                        outcome = Outcome(Status.UNSENT, str(error))
                    if outcome:
                        batch.settle(index, outcome)
        outcomes, suspensions = batch.outcomes, batch.suspensions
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

    async def _one(self, batch: _Batch, index: int, nursery: trio.Nursery) -> Outcome | None:
        """Return None for a start that is under way, and will settle itself."""
        command = batch.commands[index]
        listed = self._reader.listed.get(command.job)
        # This also keeps array parents, `all` and options off the command line.
        if listed is None:
            return await self._answer(command)
        if isinstance(command, Annotate):
            waits = listed.job.state is JobState.IDLE or listed.job.state is JobState.HOLD
            if waits and (self._flavour.alters_subjobs or not array_of(command.job)):
                self._commenter.explain(listed, command.text)
            return DONE
        self._alarm.ring()
        if isinstance(command, Start):
            tasks = sum(share.tasks for share in command.placement)
            if tasks != listed.job.tasks:
                return Outcome(Status.REFUSED, f"the job has {listed.job.tasks} tasks, not {tasks}")
            upcoming = self._starts_after(batch.commands, index)
            if refusal := await batch.checks.refusal(command, upcoming):
                return refusal
            nursery.start_soon(self._start, batch, index, listed, command)
            await batch.checks.look_ahead(upcoming)
            return None
        batch.checks.distrust()
        if isinstance(command, Suspend | Resume) and not self._flavour.suspends:
            return Outcome(Status.REFUSED, f"{self._flavour.name} cannot resume a suspended job")
        stopped = listed.job.state.finished or listed.job.state is JobState.SUSPENDED
        if isinstance(command, Suspend) and (stopped or command.job in self._watched):
            # qsig's own refusal may come after this batch has been answered.
            return Outcome(Status.REFUSED, "the job is not running")
        if suspension := self._suspensions.get(command.job):
            if isinstance(command, Suspend):
                batch.suspensions[index] = suspension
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
                # A slow qsig is taken to succeed, so the state is checked first.
                if listed.job.state is not JobState.RUNNING:
                    await self._reader.refresh()
                    job = self._reader.tracker.jobs.get(command.job)
                    if job is None or job.state is not JobState.RUNNING:
                        return Outcome(Status.REFUSED, "the job is not running")
                batch.suspensions[index] = self._suspensions[command.job] = _Suspension()
                self._background.start_soon(self._suspend, command.job)
                return DONE
        if outcome.status is Status.DONE:
            # qdel and qrerun return before the state changes, and not every change is announced.
            self._watched[command.job] = (listed.job.state, trio.current_time())
        return outcome

    async def _start(self, batch: _Batch, index: int, listed: Listed, command: Start) -> None:
        batch.settle(index, await self._flavour.start(listed, command.placement, self._reader.site))

    async def _answer(self, command: Command) -> Outcome:
        """Confirm or deny the reservation that a command names in place of a job."""

        def asking() -> Reservation | None:
            known = self._reader.site.reservations.values()
            return next((each for each in known if each.id == command.job and each.asked), None)

        if not isinstance(command, Start | Cancel) or (planned := asking()) is None:
            return Outcome(Status.REFUSED, f"PBS has no job {command.job}")
        self._alarm.ring()
        # The server would give one that is confirmed twice its nodes twice.
        await self._reader.survey()
        if asking() != planned:
            return Outcome(Status.REFUSED, "the reservation has changed", passing=True)
        placement = command.placement if isinstance(command, Start) else ()
        return await self._flavour.answer(planned, placement, self._reader.site)

    def _starts_after(self, commands: Sequence[Command], index: int) -> list[str]:
        following = commands[index + 1 : index + 1 + LOOK_AHEAD]
        starts = itertools.takewhile(lambda command: isinstance(command, Start), following)
        return [start.job for start in starts if start.job in self._reader.listed]

    async def _requeue(self, job_id: str) -> Outcome:
        """qrerun reports success for a job that it leaves as it is."""
        listed = (await self._reader.current_jobs([job_id])).get(job_id)
        if listed and listed.job.state is not JobState.RUNNING:
            return Outcome(Status.REFUSED, f"the job is {listed.job.state.lower()}, not running")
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
        if shortage := Room(self._reader.tracker.nodes).claim(job, job.placement):
            return Outcome(Status.REFUSED, shortage, passing=True)
        return await self._client.act(["qsig", "-s", "resume", job_id])
