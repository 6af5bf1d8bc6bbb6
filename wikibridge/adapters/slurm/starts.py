"""Follows each start until Slurm runs the job, and undoes the ones that it does not."""

import math
from collections.abc import Callable

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.slurm.client import Update
from wikibridge.adapters.slurm.gate import Gate, lower, restore
from wikibridge.adapters.slurm.original_request import read_note
from wikibridge.adapters.slurm.records import JobRecord
from wikibridge.adapters.slurm.text import node_names
from wikibridge.model import Job, JobState, Placement, Share
from wikibridge.net.backoff import backoff

REFUSAL_STANDS = 3
"""Seconds for which Slurm may refuse a start, since a node may be just clearing."""
LONGEST_SILENCE = 75
"""Seconds for which it may ignore one, at the least: its full pass comes once a minute."""
FIRST_REST = 2
LONGEST_REST = 300
RETRY = 5
"""Seconds before an update that had no effect is first sent again."""

_UNTRIED = ("None", "Priority", "Cleaning", "BeginTime")
_STAGING = ("BurstBufferStageIn", "BurstBufferResources")
_MISJUDGED = ("BadConstraints", "Constraints")

log = structlog.get_logger()


class _Flight(Struct, frozen=True):
    job: Job
    """As it is reported meanwhile."""
    restarts: int
    sent: float


class _Setbacks(Struct):
    undone: int = 0
    misses: int = 0
    misjudged: bool = False
    cause: str = ""
    rest_until: float = 0
    undoing: bool = False


class _Repair(Struct):
    """Updates that a job's record calls for."""

    record: JobRecord
    updates: list[Update]
    tries: int = 0
    again_at: float = -math.inf

    @property
    def kind(self) -> list[str]:
        return [field.partition("=")[0] for update in self.updates for field in update.fields]


class Starts:
    """A job counts as running from the moment that Slurm accepts its start.

    Whatever must be done next follows from the job's record, so a crash loses nothing.
    """

    def __init__(self, gate: Gate, clock: Callable[[], float], *, active: bool) -> None:
        """Unless it is `active`, jobs are reported as they are, and nothing is changed."""
        self._gate, self._clock, self._active = gate, clock, active
        self.flights: dict[str, _Flight] = {}
        self._setbacks: dict[str, _Setbacks] = {}
        self._repairs: dict[str, _Repair] = {}
        self._regated: dict[str, int] = {}
        self._runs_seen: dict[str, int] = {}
        self._first_listing = True
        self.silence: float = LONGEST_SILENCE
        self.only_backfills = False
        """Whether Slurm's main scheduler starts nothing, so that its reasons mean nothing."""
        self.due = math.inf
        """When a poll is needed even if Slurm does nothing."""
        self.undone = self.escaped = 0

    def begin(self, job: Job, record: JobRecord, placement: Placement) -> Job:
        started = int(self._clock())
        job = replace(
            job, state=JobState.RUNNING, blocked="", start_time=started, placement=placement
        )
        self.flights[job.id] = _Flight(job, record.restarts, trio.current_time())
        self._repairs.pop(job.id, None)
        self.wake_at(trio.current_time() + REFUSAL_STANDS)
        return job

    def refused(self, job: str) -> None:
        """Slurm would not take the update, so the next time it is to choose the nodes itself."""
        self._setbacks.setdefault(job, _Setbacks()).misjudged = True

    def misses(self, job: str) -> tuple[int, bool]:
        """How often Slurm found no room for the job, and if it ruled out the nodes given."""
        setbacks = self._setbacks.get(job)
        return (setbacks.misses, setbacks.misjudged) if setbacks else (0, False)

    def watched(self) -> set[str]:
        """Begin a listing. Return the jobs to review even if their records are the same."""
        self.due = math.inf
        return {*self.flights, *self._setbacks, *self._repairs}

    def end_listing(self) -> None:
        self._first_listing = False

    def forget(self, job: str) -> None:
        for table in (self.flights, self._setbacks, self._repairs, self._regated, self._runs_seen):
            table.pop(job, None)

    def wake_at(self, when: float) -> None:
        self.due = min(self.due, when)

    def review(self, record: JobRecord, job: Job) -> Job:
        """Return the job as it should be reported, and note the updates that it needs."""
        if not self._active or record.follows or record.phase is None:
            return job
        gated, updates = self._gate.holds(record), []
        changeable = not (job.state.finished or record.state == "COMPLETING")
        if not self._gate.governs(record):
            self.flights.pop(job.id, None)
            if gated and changeable and not record.details.cron:
                updates = [self._gate.remove(record)]
            if record.waits:
                job = replace(job, blocked=job.blocked or _outsider(record, gated))
        elif not record.waits:
            self.flights.pop(job.id, None)
            self._check_origin(record, job)
            job = self._count_attempts(job)
            if changeable:
                # With the gate back on, a requeue lands behind it.
                updates = [self._gate.close(record)] * (not gated) + lower(record)
        elif gated:
            job, updates = self._review_gated(record, job)
        else:
            job, updates = self._review_ungated(record, self._count_attempts(job))
        self._need(job.id, record, updates)
        return job

    def take_repairs(self) -> list[tuple[JobRecord, list[Update]]]:
        """Return the updates that are due, with the records that called for them."""
        now, due = trio.current_time(), {}
        for repair in self._repairs.values():
            if now >= repair.again_at:
                repair.tries += 1
                repair.again_at = now + backoff(repair.tries, RETRY, LONGEST_REST)
                # The waiting tasks of an array share a record.
                due[repair.record.number] = (repair.record, repair.updates)
                if repair.record.waits:
                    self.wake_at(now)
            elif repair.record.waits:
                self.wake_at(repair.again_at)
        return list(due.values())

    def _need(self, job: str, record: JobRecord, updates: list[Update]) -> None:
        old, new = self._repairs.pop(job, None), _Repair(record, updates)
        if updates:
            same = old and old.kind == new.kind and old.record.restarts == record.restarts
            self._repairs[job] = (
                replace(old, record=record, updates=updates) if old and same else new
            )

    def _check_origin(self, record: JobRecord, job: Job) -> None:
        """Warn of a run that no start of ours accounts for."""
        if not record.nodes or record.state == "COMPLETING":
            return
        if self._runs_seen.get(job.id) == record.restarts:
            return
        self._runs_seen[job.id] = record.restarts
        note = read_note(record)
        # What was running when we first looked may be from before there was a gate.
        if (note.given and note.restarts == record.restarts) if note else self._first_listing:
            return
        self.escaped += 1
        log.warning("a job started without the scheduler", job=job.id, nodes=record.nodes)

    def _review_gated(self, record: JobRecord, job: Job) -> tuple[Job, list[Update]]:
        flight = self.flights.pop(job.id, None)
        if flight and flight.restarts == record.restarts:
            self._setbacks.setdefault(job.id, _Setbacks()).undone += 1
        note, updates = read_note(record), []
        # From 25.05 to 25.11.6 a requeued job shows its licences but needs none, until they change.
        if record.restarts and (
            self._regated.get(job.id) != record.restarts or (note and note.given)
        ):
            updates.append(self._gate.close(record))
            self._regated[job.id] = record.restarts
        if note and (note.given or (note.nice and record.nice)):
            updates += [*lower(record), restore(record, note)]
        if not (setbacks := self._setbacks.get(job.id)):
            return job, updates
        job, setbacks.undoing = self._count_attempts(job), False
        if job.state is JobState.IDLE and trio.current_time() < setbacks.rest_until:
            self.wake_at(setbacks.rest_until)
            job = replace(job, blocked=job.blocked or f"{setbacks.cause}; it will be tried again")
        return job, updates

    def _review_ungated(self, record: JobRecord, job: Job) -> tuple[Job, list[Update]]:
        flight = self.flights.get(job.id) or self._adopt(record, job)
        if flight is None or flight.restarts != record.restarts:
            # It was queued before the gate existed, or requeued before it was gated again.
            self.flights.pop(job.id, None)
            job = replace(job, blocked=job.blocked or "it is being put behind the gate")
            return job, [self._gate.close(record)]
        if record.reason in _STAGING:
            return flight.job, []
        # Only Slurm's backfill starts a heterogeneous job.
        tried = record.reason not in _UNTRIED and not (record.leader or self.only_backfills)
        deadline = flight.sent + (REFUSAL_STANDS if tried else self.silence)
        if record.priority and trio.current_time() < deadline:
            self.wake_at(min(deadline, trio.current_time() + REFUSAL_STANDS))
            return flight.job, []
        # It may yet start before the gate is back on: only the next listing can tell.
        self._set_back(record, job)
        return flight.job, [self._gate.close(record)]

    def _adopt(self, record: JobRecord, job: Job) -> _Flight | None:
        """Take over a start that was sent before a crash. Without nodes to book, it is undone."""
        note = read_note(record)
        if not (note and note.given and note.restarts == record.restarts):
            return None
        if not (nodes := node_names(record.required_nodes)):
            return None
        request = replace(job.requests[0], tasks=max(job.tasks, len(nodes)))
        each, odd = divmod(request.tasks, len(nodes))
        shares = (Share(node, each + (index < odd)) for index, node in enumerate(nodes))
        self.begin(replace(job, requests=(request,)), record, tuple(shares))
        return self.flights[job.id]

    def _set_back(self, record: JobRecord, job: Job) -> None:
        setbacks = self._setbacks.setdefault(job.id, _Setbacks())
        rest = backoff(setbacks.undone + 1, FIRST_REST, LONGEST_REST)
        setbacks.rest_until = trio.current_time() + rest
        if setbacks.undoing:
            return
        reason = "its scheduler never got to the job" if record.reason == "None" else record.reason
        where = record.required_nodes and f" on {record.required_nodes}"
        setbacks.cause, setbacks.undoing = f"Slurm did not start it{where} ({reason})", True
        setbacks.misses += record.reason == "Resources" or bool(record.leader)
        setbacks.misjudged |= record.reason in _MISJUDGED
        self.undone += 1
        log.warning("undoing a start", job=job.id, cause=setbacks.cause, rest=rest)

    def _count_attempts(self, job: Job) -> Job:
        setbacks = self._setbacks.get(job.id)
        return replace(job, attempts=job.attempts + setbacks.undone) if setbacks else job


def _outsider(record: JobRecord, gated: bool) -> str:
    if not record.details.cron:
        return f"Slurm itself schedules partition {record.partition}"
    if gated:
        return "it is a scrontab job from under an older job_submit.lua; save the scrontab again"
    return "Slurm itself starts scrontab jobs"
