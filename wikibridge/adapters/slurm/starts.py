"""Follows each start until Slurm runs the job, and undoes the ones that it does not."""

import math
import time
from collections.abc import Container

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.slurm.client import Update
from wikibridge.adapters.slurm.gate import Gate, restore
from wikibridge.adapters.slurm.original_request import node_names, read_note
from wikibridge.adapters.slurm.records import JobRecord, number
from wikibridge.model import Job, JobState, Placement, Share

REFUSAL_STANDS = 3
"""Seconds for which Slurm may refuse a start, since a node may be just clearing."""
LONGEST_SILENCE = 75
"""Seconds for which it may ignore one: its full pass comes once a minute."""
FIRST_REST = 2
LONGEST_REST = 300
RETRY = 5
"""Seconds before an update that had no effect is sent again."""

log = structlog.get_logger()


class _Flight(Struct, frozen=True):
    placement: Placement
    restarts: int
    start_time: int
    sent: float


class _Setbacks(Struct):
    undone: int = 0
    cause: str = ""
    rest_until: float = 0


class Starts:
    """A job counts as running from the moment that Slurm accepts its start.

    Whatever must be done next follows from the job's record, so a crash loses nothing.
    """

    def __init__(self, gate: Gate, *, watch_only: bool) -> None:
        self._gate = gate
        self._watch_only = watch_only
        self._flights: dict[str, _Flight] = {}
        self._setbacks: dict[str, _Setbacks] = {}
        self._sent: dict[str, tuple[list[Update], float]] = {}
        self._needed: dict[str, list[Update]] = {}
        self.due = math.inf
        """When a poll is needed even if Slurm does nothing."""
        self.undone = 0

    def __len__(self) -> int:
        return len(self._flights)

    def begin(self, job: Job, record: JobRecord, placement: Placement) -> Job:
        flight = _Flight(placement, record.restart_cnt, int(time.time()), trio.current_time())
        self._flights[job.id] = flight
        self._sent.pop(job.id, None)
        self._wake_at(flight.sent + REFUSAL_STANDS)
        return _in_flight(job, flight)

    def placements(self) -> dict[str, Placement]:
        return {job: flight.placement for job, flight in self._flights.items()}

    def new_listing(self) -> None:
        self._needed = {}
        self.due = math.inf

    def review(self, record: JobRecord, job: Job) -> Job:
        """Return the job as it should be reported, and note the updates that it needs."""
        if self._watch_only:
            return job
        gated = self._gate.holds(record)
        if job.state is not JobState.IDLE and job.state is not JobState.HOLD:
            self._flights.pop(job.id, None)
            # With the gate back on, a requeue lands behind it.
            if not (gated or job.state.finished or "COMPLETING" in record.states):
                self._close(record)
        elif not gated:
            return self._review_ungated(record, self._count_attempts(job))
        else:
            if self._flights.pop(job.id, None):
                self._setbacks.setdefault(job.id, _Setbacks()).undone += 1
            if (note := read_note(record)) and note.given:
                self._needed[job.id] = restore(record, note)
        return self._rest(self._count_attempts(job)) if job.id in self._setbacks else job

    def end_listing(self, listed: Container[str]) -> None:
        """Forget the jobs that have no record of their own."""
        self._flights = {job: each for job, each in self._flights.items() if job in listed}
        self._setbacks = {job: each for job, each in self._setbacks.items() if job in listed}

    def take_updates(self) -> list[Update]:
        """Return the updates that the last listing called for."""
        now = trio.current_time()
        self._sent = {job: each for job, each in self._sent.items() if job in self._needed}
        updates = []
        for job, needed in self._needed.items():
            before, when = self._sent.get(job, ([], now))
            if needed != before or now >= when + RETRY:
                self._sent[job] = (needed, now)
                updates += needed
        return updates

    def _review_ungated(self, record: JobRecord, job: Job) -> Job:
        flight = self._flights.get(job.id) or self._adopt(record, job)
        if flight and flight.restarts != record.restart_cnt:
            del self._flights[job.id]
            flight = None
        if flight is None:
            # It was queued before the gate existed, or requeued before it was gated again.
            self._close(record)
            return replace(job, blocked=job.blocked or "it is being put behind the gate")
        now = trio.current_time()
        considered = record.state_reason not in ("", "None")
        deadline = flight.sent + (REFUSAL_STANDS if considered else LONGEST_SILENCE)
        if number(record.priority) and now < deadline:
            self._wake_at(deadline)
        else:
            # It may yet start before this arrives: only the next listing can tell.
            self._close(record)
            self._set_back(record, now, considered)
        return _in_flight(job, flight)

    def _adopt(self, record: JobRecord, job: Job) -> _Flight | None:
        """Take over a start that was sent before a crash."""
        note = read_note(record)
        if not (note and note.given and note.restarts == record.restart_cnt):
            return None
        if not (nodes := node_names(record.required_nodes)):
            return None
        each, odd = divmod(max(job.tasks, len(nodes)), len(nodes))
        shares = (Share(node, each + (index < odd)) for index, node in enumerate(nodes))
        self.begin(job, record, tuple(shares))
        return self._flights[job.id]

    def _set_back(self, record: JobRecord, now: float, considered: bool) -> None:
        setbacks = self._setbacks.setdefault(record.id, _Setbacks())
        reason = record.state_description or record.state_reason
        reason = reason if considered else f"it did not try within {LONGEST_SILENCE} s"
        rest = min(FIRST_REST << min(setbacks.undone, 16), LONGEST_REST)
        setbacks.cause = f"Slurm did not start it on {record.required_nodes} ({reason})"
        setbacks.rest_until = now + rest
        if record.id not in self._sent:
            self.undone += 1
            log.warning("undoing a start", job=record.id, cause=setbacks.cause, rest=rest)

    def _count_attempts(self, job: Job) -> Job:
        setbacks = self._setbacks.get(job.id)
        return replace(job, attempts=job.attempts + setbacks.undone) if setbacks else job

    def _rest(self, job: Job) -> Job:
        setbacks = self._setbacks[job.id]
        if job.state is not JobState.IDLE or trio.current_time() >= setbacks.rest_until:
            return job
        self._wake_at(setbacks.rest_until)
        return replace(job, blocked=job.blocked or f"{setbacks.cause}; it will be tried again")

    def _close(self, record: JobRecord) -> None:
        # From 23.02 only the leader of a heterogeneous job may hold licences.
        if not (number(record.het_job_id) and number(record.het_job_offset)):
            self._needed[record.id] = [self._gate.close(record)]

    def _wake_at(self, when: float) -> None:
        self.due = min(self.due, when)


def _in_flight(job: Job, flight: _Flight) -> Job:
    return replace(
        job,
        state=JobState.RUNNING,
        blocked="",
        start_time=flight.start_time,
        placement=flight.placement,
    )
