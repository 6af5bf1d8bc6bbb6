"""Plays the resource manager and the clock for a scheduler: in a simulation, or a forecast."""

from collections.abc import Iterable, Iterator, Mapping
from heapq import heappop, heappush
from typing import Protocol

from msgspec.structs import replace

from wikibridge.model import (
    DONE,
    Cancel,
    Command,
    Job,
    JobState,
    Outcome,
    Report,
    Requeue,
    Resume,
    Start,
    Suspend,
)
from wikibridge.scheduler.arrays import FOREVER
from wikibridge.scheduler.cluster import Cluster
from wikibridge.scheduler.results import Decision

PATIENCE = 15 * 86400
"""How long waiting jobs get on an empty cluster: enough for any weekly reservation to pass."""


class Driven(Protocol):
    """The part of `Scheduler` that a playback uses."""

    @property
    def clusters(self) -> Mapping[str, Cluster]: ...
    def apply(self, manager: str, report: Report, now: int) -> None: ...
    def decide(self, manager: str, now: int) -> list[Decision]: ...
    def dispatch(self, manager: str, decisions: Iterable[Decision], now: int) -> list[bool]: ...
    def next_wakeup(self, manager: str, now: int) -> int | None: ...
    def settle(
        self, manager: str, answered: Iterable[tuple[Command, Outcome]], now: int
    ) -> None: ...


class Playback:
    """At each instant: completions in order of arrival, then arrivals, then one cycle.

    `add` the jobs in order of arrival. Then call `step`, and `advance`, until that returns False.
    """

    def __init__(self, scheduler: Driven, manager: str, now: int, confirms_starts: bool) -> None:
        """Without `confirms_starts` it is quicker, but no job is ever seen running or preempted."""
        self._scheduler, self._manager, self._confirms_starts = scheduler, manager, confirms_starts
        self.now = self._last_activity = now
        self.jobs: list[Job] = []
        """Each in its present state. The next two lists, and all keys, follow this order."""
        self.starts: list[int] = []
        """When each last started or resumed; 0 if it has not."""
        self.ends: list[int] = []
        """When each finished or, while it runs, will; otherwise 0."""
        self.cancelled: dict[int, str] = {}
        self.index: dict[str, int] = {}
        self.arrived = self.finished = self.preemptions = 0
        self._runtimes: list[int] = []
        self._endings: list[tuple[int, int]] = []
        self._suspended_at: dict[int, int] = {}

    def add(self, job: Job, runtime: int) -> None:
        """Take a job that arrives at its queue time, and needs `runtime` seconds in all."""
        self.index[job.id] = len(self.jobs)
        self.jobs.append(job)
        self._runtimes.append(runtime)
        self.starts.append(0)
        self.ends.append(0)
        self._last_activity = max(self._last_activity, job.start_date)

    def add_present(self, job: Job, runtime: int) -> None:
        """Take a job, waiting or started, that the scheduler knows. These precede all others."""
        self.add(job, runtime)
        if job.state is JobState.RUNNING:
            self._plan_end(self.arrived, job)
        elif job.state is JobState.SUSPENDED:
            self._suspended_at[self.arrived] = self.now
        self.arrived += 1

    def step(self) -> None:
        """Play the present instant."""
        for _ in self.step_in_parts(FOREVER):
            pass

    def step_in_parts(self, most: int) -> Iterator[int]:
        """The same, with a pause after each `most` jobs that change. It yields their cost."""
        scheduler, manager, now, cost = self._scheduler, self._manager, self.now, most // 10 + 1
        while changed := self._news(most):
            self._last_activity = max(self._last_activity, now)
            scheduler.apply(manager, Report(jobs=changed), now)
            if len(changed) < most:
                break
            yield cost
        while decisions := scheduler.decide(manager, now):
            only_starts = True
            for first in range(0, len(decisions), most):
                if len(decisions) > most:
                    yield cost
                only_starts &= self._carry_out(decisions[first : first + most])
            # As in the daemon, a cycle follows each change. After mere starts it would decide
            # nothing, unless priorities depend on what runs, or a limit on what waits.
            cluster = scheduler.clusters[manager]
            again = cluster.policy.plugins.priorities or cluster.intake.profiles.has_idle
            if only_starts and not (again and isinstance(decisions[-1].command, Start)):
                return
            yield 1

    def _news(self, most: int) -> list[Job]:
        """Some of the jobs that end or arrive now."""
        now, jobs, endings = self.now, self.jobs, self._endings
        changed: list[Job] = []
        while endings and endings[0][0] == now and len(changed) < most:
            index = heappop(endings)[1]
            if self.ends[index] == now and jobs[index].state is JobState.RUNNING:
                jobs[index] = replace(
                    jobs[index],
                    state=JobState.COMPLETED,
                    completion_time=now,
                    exit_code=0,
                    cpu_seconds=jobs[index].procs * self._runtimes[index],
                )
                changed.append(jobs[index])
                self.finished += 1
        last = min(len(jobs), self.arrived + most - len(changed))
        while self.arrived < last and jobs[self.arrived].queue_time <= now:
            changed.append(jobs[self.arrived])
            self.arrived += 1
        return changed

    def _carry_out(self, decisions: list[Decision]) -> bool:
        """Return whether no job was taken off its nodes or out of the queue."""
        scheduler, manager, now = self._scheduler, self._manager, self.now
        scheduler.dispatch(manager, decisions, now)
        scheduler.settle(manager, [(decision.command, DONE) for decision in decisions], now)
        changed = []
        for decision in decisions:
            command = decision.command
            job = self._obey(command, decision.why) if command.job in self.index else None
            if job and (self._confirms_starts or not isinstance(command, Start)):
                changed.append(job)
        if not changed:
            return True
        scheduler.apply(manager, Report(jobs=changed), now)
        return all(job.state is JobState.RUNNING for job in changed)

    def _obey(self, command: Command, why: str) -> Job | None:
        """Carry the command out, and return the job if that changed it."""
        now, index = self.now, self.index[command.job]
        job = self.jobs[index]
        match command:
            case Start():
                job = replace(
                    job, state=JobState.RUNNING, start_time=now, placement=command.placement
                )
            case Resume():
                paused = job.suspended_for + now - self._suspended_at.pop(index)
                job = replace(job, state=JobState.RUNNING, suspended_for=paused)
            case Suspend():
                self._suspended_at[index] = now
                job = replace(job, state=JobState.SUSPENDED)
            case Requeue():
                job = replace(job, state=JobState.IDLE, start_time=0, placement=())
                job = replace(job, attempts=job.attempts + 1, suspended_for=0)
            case Cancel():
                self.cancelled[index] = why
                job = replace(job, state=JobState.REMOVED, completion_time=now)
            case _:
                return None
        if job.state is JobState.RUNNING:
            self.starts[index] = now
            self._plan_end(index, job)
        elif self.ends[index]:
            self.ends[index] = 0
            self.preemptions += 1
        self.jobs[index] = job
        return job

    def _plan_end(self, index: int, job: Job) -> None:
        end = max(job.start_time + job.suspended_for + self._runtimes[index], self.now + 1)
        self.ends[index] = end
        heappush(self._endings, (end, index))

    def advance(self) -> bool:
        """Move the clock to the next event, if there is one to wait for."""
        moment = self._endings[0][0] if self._endings else FOREVER
        if self.arrived < len(self.jobs):
            moment = min(moment, self.jobs[self.arrived].queue_time)
        if moment > self.now + 1 and self.finished + len(self.cancelled) < self.arrived:
            wakeup = self._scheduler.next_wakeup(self._manager, self.now)
            if wakeup is not None and wakeup < moment:
                if self._endings or wakeup <= self._last_activity + PATIENCE:
                    moment = max(wakeup, self.now + 1)
        if moment == FOREVER:
            return False
        self.now = max(moment, self.now)
        return True
