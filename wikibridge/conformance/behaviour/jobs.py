"""The model of the jobs that the caller named."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import trio
from msgspec.structs import replace

from wikibridge.conformance.behaviour.effects import Change, departures
from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.moves import ACCOUNT, STARTED, Move, Route, longer_limit
from wikibridge.conformance.checks import MUST, Check
from wikibridge.conformance.cluster import ALL_JOBS
from wikibridge.conformance.listings import ListedRecord
from wikibridge.model import Job, JobState, Placement

_EVERY_MOVE = Check.LIFE_IDENTITY, Check.LIFE_TIMES, Check.LIFE_RECORD, Check.LIFE_LASTS


class Pending(NamedTuple):
    """A move that the manager has accepted, and that no listing has shown yet."""

    move: Move
    placement: Placement
    earliest: int
    """When it was sent, at the earliest, on the manager's clock."""
    sent_at: float
    patience: float
    mistaken: bool = False
    """It should have been refused, so its details are not judged."""


class Blame(NamedTuple):
    """The step that came just before a listing, and what a change in that listing breaks."""

    step: Step
    move: Move | None
    check: Check


@dataclass
class Subject:
    """A named job."""

    job: Job
    """What the manager must list, unless a move is pending."""
    route: Route
    ahead: deque[Move]
    """The moves that it has yet to make."""
    made: list[tuple[JobState, Move]] = field(default_factory=list)
    """The moves that the manager accepted, each with the state that the job was in."""
    pending: Pending | None = None
    changed_at: float = float("-inf")
    watch: float = 0
    """Seconds for which it is left alone after that."""
    lost: bool = False
    """The model no longer knows it, after a breach or since it is no longer listed."""
    wants_room: bool = False
    """Its start was refused while other named jobs ran, so it waits for them to end."""

    @property
    def active(self) -> bool:
        return not self.lost and bool(self.pending or self.job.state in STARTED)


class JobJudge:
    def __init__(self, history: History, *, slurm: bool, tells_time: bool) -> None:
        self._tells_time = tells_time
        self._history, self._findings, self._slurm = history, history.findings, slurm

    def judge(
        self, subject: Subject, entry: ListedRecord | None, now: int, blame: Blame | None
    ) -> None:
        """Compare a job's entry in a full listing with the model, and bring the model up to date.

        `now` is the time on the manager's clock.
        """
        if entry is None or not isinstance(entry.value, Job):
            # The bystanders' judge reports a job that vanishes, and the listing's a bad record.
            if entry is None and subject.pending and subject.pending.move.after.finished:
                self._findings.ran(subject.pending.move.check_in(subject.job.state))
            subject.pending, subject.lost = None, True
        elif subject.pending:
            self._judge_move(subject, subject.pending, entry, entry.value, now)
        else:
            self._judge_rest(subject, entry, entry.value, now, blame)

    def _judge_move(
        self, subject: Subject, pending: Pending, entry: ListedRecord, job: Job, now: int
    ) -> None:
        before, move = subject.job, pending.move
        check, waited = move.check_in(before.state), trio.current_time() - pending.sent_at
        if move is Move.START:
            before = replace(before, placement=pending.placement)
        elif move is Move.MODIFY:
            before = replace(before, wclimit=longer_limit(before), account=ACCOUNT)
        if _shows(move, before, job):
            self._findings.ran(check, *_EVERY_MOVE)
            known = self._tells_time or bool(entry.updated)
            change = Change(before, job, move, pending.earliest, max(now, entry.updated), known)
            for broken, message in departures(change, slurm=self._slurm):
                if not pending.mistaken:
                    self._fail(subject, broken, message, entry)
            if move is Move.RESUME and b";SUSPENDTIME=" in entry.raw and not job.suspended_for:
                if pending.sent_at - subject.changed_at > 2:
                    self._fail(subject, Check.LIFE_RECORD, "has SUSPENDTIME=0", entry)
        elif move.after is JobState.RUNNING and job.state.finished and self._may_end(job, now):
            self._findings.ran(check)
        elif job.state in (subject.job.state, JobState.RUNNING) and waited < pending.patience:
            return  # A job that is on its way out of a node may show as running.
        elif move is Move.MODIFY:
            message = f"has WCLIMIT={job.wclimit} and ACCOUNT={job.account} {waited:.0f} s later"
            self._fail(subject, check, message, entry)
        else:
            if not (pending.mistaken and job.state.finished):
                message = f"is {job.state}, not {move.after}, {waited:.0f} s later"
                self._fail(subject, check, message, entry)
            subject.lost = True
        subject.job, subject.pending, subject.changed_at = job, None, trio.current_time()

    def _judge_rest(
        self, subject: Subject, entry: ListedRecord, job: Job, now: int, blame: Blame | None
    ) -> None:
        before = subject.job
        if job.state is before.state:
            problems = [*departures(Change(before, job), slurm=self._slurm)]
        elif before.state is JobState.RUNNING and job.state.finished and self._may_end(job, now):
            problems = []
        else:
            since = trio.current_time() - subject.changed_at
            when = f" {since:.0f} s before" if subject.made else ""
            problems = [(Check.LIFE_LASTS, f"is {job.state}, and was {before.state}{when}")]
            subject.lost = True
        for check, message in problems:
            if blame and check.level == MUST:
                mine = blame.step.job == job.id or blame.check.level != MUST
                check = blame.check if mine else Check.LIFE_OTHERS
            self._fail(subject, check, message, entry, blame.step if blame else None)
        # A time that creeps shows only against the first record, so that is kept while it is whole.
        whole = before.start_time and (before.completion_time or before.placement)
        if problems or job.state is not before.state or not whole:
            subject.job = job

    def _may_end(self, job: Job, now: int) -> bool:
        """Whether a finished job may have ended by itself. sched/wiki calls a failure Removed."""
        overran = 0 < job.wclimit <= now - job.start_time + 1
        return job.state is JobState.COMPLETED or bool(job.exit_code) or overran or self._slurm

    def _fail(
        self,
        subject: Subject,
        check: Check,
        text: str,
        entry: ListedRecord,
        culprit: Step | None = None,
    ) -> None:
        name = subject.job.id
        self._history.fail(
            check, f"job {name} {text}", name, culprit=culprit, query=ALL_JOBS, record=entry.raw
        )


def _shows(move: Move, due: Job, job: Job) -> bool:
    if move is Move.MODIFY:
        return (job.state, job.wclimit, job.account) == (due.state, due.wclimit, due.account)
    return job.state.finished if move.after.finished else job.state is move.after
