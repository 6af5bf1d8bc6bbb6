"""Plays the resource manager and the clock for the real scheduler."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from msgspec.structs import replace

from wikibridge.errors import WikibridgeError
from wikibridge.model import (
    DONE,
    Cancel,
    Command,
    Job,
    JobState,
    Report,
    Requeue,
    Resume,
    Start,
    Suspend,
)
from wikibridge.scheduler import PLUGIN_FAILED, Scheduler
from wikibridge.scheduler.interfaces import Admission
from wikibridge.simulator.cluster import Cluster
from wikibridge.simulator.policies import MANAGER, Policy
from wikibridge.simulator.results import Result
from wikibridge.simulator.workload import Workload

PATIENCE = 15 * 86400
"""How long waiting jobs get on an empty cluster: enough for any weekly reservation to pass."""
_NEVER = 2**62
_CYCLES_PER_UPDATE = 1000


def simulate(
    workload: Workload,
    cluster: Cluster,
    policy: Policy,
    progress: Callable[[int], None] = lambda finished: None,
) -> Result:
    return _Simulation(workload, cluster, policy).run(progress)


def _may_preempt(policy: Policy, jobs: Sequence[Job]) -> bool:
    credentials = policy.settings.credentials
    return (
        any("PREEMPTOR" in each.flags for each in (credentials.system, *credentials.named.values()))
        or any("PREEMPTOR" in job.flags for job in jobs)
        or any(isinstance(plugin, Admission) for plugin in policy.plugins)
    )


class _Simulation:
    """At each instant: completions in order of arrival, then arrivals, then one cycle."""

    def __init__(self, workload: Workload, cluster: Cluster, policy: Policy) -> None:
        self._name, self._procs, self._trace = policy.name, cluster.procs, workload.jobs
        self._notes = list(policy.notes)
        self._jobs = cluster.jobs_of(workload)
        """Each in its present state."""
        self._index = {job.id: index for index, job in enumerate(self._jobs)}
        self._now = self._last_activity = self._jobs[0].queue_time
        self._last_start_date = max(job.start_date for job in self._jobs)
        self._arrived = self._finished = self._preemptions = 0
        self._starts = [0] * len(self._jobs)
        self._ends = [0] * len(self._jobs)
        """When each finished or, while it runs, will."""
        self._endings: list[tuple[int, int]] = []
        self._suspended_at: dict[int, int] = {}
        self._stopped: dict[int, tuple[str, str]] = {}
        # Only a job that was reported running can be preempted; otherwise the outcome is enough.
        self._confirms_starts = _may_preempt(policy, self._jobs)
        self._scheduler = Scheduler(policy.settings, self._now, plugins=list(policy.plugins))
        nodes = cluster.nodes_under(policy.settings, self._notes)
        self._scheduler.apply(MANAGER, Report(nodes=nodes), self._now)

    def run(self, progress: Callable[[int], None]) -> Result:
        cycles = 0
        while True:
            self._report_events()
            self._schedule()
            cycles += 1
            if cycles % _CYCLES_PER_UPDATE == 0:
                self._clear_out()
                progress(self._finished)
            if not self._advance():
                break
        self._explain_leftovers()
        self._clear_out()
        progress(len(self._jobs))
        return Result(
            *(self._name, self._procs, self._trace, self._starts, self._ends, self._stopped),
            preemptions=self._preemptions,
            notes=self._notes,
        )

    def _report_events(self) -> None:
        now, jobs, endings = self._now, self._jobs, self._endings
        changed = []
        while endings and endings[0][0] == now:
            index = heappop(endings)[1]
            if self._ends[index] == now and jobs[index].state is JobState.RUNNING:
                entry = self._trace[index]
                jobs[index] = replace(
                    jobs[index],
                    state=JobState.COMPLETED,
                    completion_time=now,
                    exit_code=0,
                    cpu_seconds=entry.procs * entry.runtime,
                )
                changed.append(jobs[index])
                self._finished += 1
        while self._arrived < len(jobs) and jobs[self._arrived].queue_time == now:
            changed.append(jobs[self._arrived])
            self._arrived += 1
        if changed:
            self._last_activity = now
            self._scheduler.apply(MANAGER, Report(jobs=changed), now)

    def _schedule(self) -> None:
        """Run a cycle, and another whenever one has taken jobs off their nodes."""
        scheduler, now = self._scheduler, self._now
        while decisions := scheduler.decide(MANAGER, now):
            scheduler.dispatch(MANAGER, decisions, now)
            scheduler.settle(MANAGER, [(decision.command, DONE) for decision in decisions], now)
            changed = []
            for decision in decisions:
                command = decision.command
                job = self._obey(command, decision.why)
                if job and (self._confirms_starts or not isinstance(command, Start)):
                    changed.append(job)
            if changed:
                scheduler.apply(MANAGER, Report(jobs=changed), now)
            if all(job.state is JobState.RUNNING for job in changed):
                return

    def _obey(self, command: Command, why: str) -> Job | None:
        """Carry the command out, and return the job if that changed it."""
        now, index = self._now, self._index[command.job]
        job = self._jobs[index]
        match command:
            case Start():
                self._starts[index] = now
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
                self._stopped[index] = ("cancelled", why)
                job = replace(job, state=JobState.REMOVED, completion_time=now)
            case _:
                return None
        if job.state is JobState.RUNNING:
            end = self._ends[index] = (
                job.start_time + job.suspended_for + self._trace[index].runtime
            )
            heappush(self._endings, (end, index))
        elif self._ends[index]:
            self._ends[index] = 0
            self._preemptions += 1
        self._jobs[index] = job
        return job

    def _advance(self) -> bool:
        """Move the clock to the next event, if there is one to wait for."""
        moment = self._endings[0][0] if self._endings else _NEVER
        if self._arrived < len(self._jobs):
            moment = min(moment, self._jobs[self._arrived].queue_time)
        if self._finished + len(self._stopped) < self._arrived:
            wakeup = self._scheduler.next_wakeup(MANAGER, self._now)
            if wakeup is not None and wakeup < moment:
                latest = max(self._last_activity, self._last_start_date) + PATIENCE
                if self._endings or wakeup <= latest:
                    moment = max(wakeup, self._now + 1)
        if moment == _NEVER:
            return False
        self._now = moment
        return True

    def _clear_out(self) -> None:
        """Take what the daemon would store and log. Only a plugin's failure matters here."""
        self._scheduler.take_changes()
        for notice in self._scheduler.take_notices():
            if notice.event == PLUGIN_FAILED:
                raise WikibridgeError(
                    "{policy}: plugin {plugin} failed with {error} at {at}, so the results would"
                    " not be those of the policy".format(policy=self._name, **notice.details)
                )

    def _explain_leftovers(self) -> None:
        reasons = dict(self._scheduler.questions.reasons(MANAGER, self._now))
        for index, job in enumerate(self._jobs):
            if not job.state.finished:
                reason = reasons.get(job.id)
                words = (reason.rule, reason.text) if reason else ("suspended", "never resumed")
                self._stopped[index] = words
