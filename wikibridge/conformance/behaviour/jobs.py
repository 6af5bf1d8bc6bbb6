"""The model of the jobs that the caller named."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import trio
from msgspec.structs import replace

from wikibridge.conformance.behaviour.differences import difference
from wikibridge.conformance.behaviour.effects import CLOCK_SLACK, Change, departures, own_ending
from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.moves import CUT_SHORT, FAILING, Move, Route
from wikibridge.conformance.checks import MUST, Check
from wikibridge.conformance.cluster import ALL_JOBS, STARTED
from wikibridge.conformance.listings import ListedRecord
from wikibridge.conformance.options import SHORT_SECONDS
from wikibridge.conformance.records import Problem
from wikibridge.model import Job, JobState, Placement

FIRST_RUN_SECONDS = 2
"""For how long a short job runs before it is suspended or requeued."""
_AT_ONCE = 1.5
_ROUNDING = 1.5
"""Seconds by which the difference of two whole times can be off, with some to spare."""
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


@dataclass(eq=False)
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
    polite: bool = False
    """Its start was refused beside other named jobs, so it takes no suspended job's processors."""
    wants_room: bool = False
    """It was refused again, so it waits for the others to end."""
    last_placement: Placement = ()
    last_move: Pending | None = None
    """The one that a listing showed at `changed_at`."""
    paused_before: int = 0
    """Its SUSPENDTIME before it was last suspended."""
    ran_before: float = 0
    """Seconds for which it had been running by then."""

    @property
    def hurried(self) -> bool:
        """Whether it would soon end by itself, or must start again before its first run would."""
        requeued = self.job.state is JobState.IDLE and bool(self.made)
        return self.route.short and (requeued or self.job.state is JobState.RUNNING)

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
        elif move is Move.SUSPEND:
            subject.paused_before = before.suspended_for
            subject.ran_before = pending.sent_at - subject.changed_at
        before = move.modified(before)
        if (
            subject.route.short
            and job.state is JobState.COMPLETED
            and subject.job.state is JobState.RUNNING
        ):
            pass  # The command came just as the job ended.
        elif _shows(move, before, job):
            self._findings.ran(check, *_EVERY_MOVE)
            if move.modifies:
                self._findings.ran(Check.LIFE_MODIFY)
            known = self._tells_time or bool(entry.updated)
            change = Change(before, job, move, pending.earliest, max(now, entry.updated), known)
            problems = (
                *departures(change, slurm=self._slurm),
                *_of_counters(subject, pending, entry, job),
            )
            for broken, message in () if pending.mistaken else problems:
                self._fail(subject, broken, message, entry)
        elif move.after is JobState.RUNNING and job.state.finished and self._may_end(job, now):
            self._findings.ran(check)
            self._judge_end(subject, pending, entry, job, now)
        elif job.state in (subject.job.state, JobState.RUNNING) and waited < pending.patience:
            return  # A job that is on its way out of a node may show as running.
        elif move.modifies:
            how = difference(job, replace(job, wclimit=before.wclimit, account=before.account))
            message = f"has {how or f'STATE={job.state}'}, {waited:.0f} s later"
            # The scheduler enforces the limit and charges the account. Neither need be listed.
            misleads = job.wclimit != before.wclimit and b"WCLIMIT=" in entry.raw
            misleads |= job.account != before.account and bool(job.account)
            self._fail(subject, Check.LIFE_MODIFY if misleads else check, message, entry)
        else:
            if not (pending.mistaken and job.state.finished):
                message = f"is {job.state}, not {move.after}, {waited:.0f} s later"
                self._fail(subject, check, message, entry)
            subject.lost = True
        subject.job, subject.pending, subject.changed_at = job, None, trio.current_time()
        subject.last_move = pending

    def _judge_end(
        self, subject: Subject, last: Pending, entry: ListedRecord, job: Job, now: int
    ) -> None:
        """The job has ended by itself, after the move `last`."""
        route, known = subject.route, self._tells_time or bool(entry.updated)
        change = Change(subject.job, job, Move.END, last.earliest, max(now, entry.updated), known)
        self._history.steps.append(
            Step(job.id, f"job {job.id} runs on".encode(), None, True, "it ends")
        )
        problems = [*own_ending(change, slurm=self._slurm)]
        if route.short and route is not CUT_SHORT:
            self._findings.ran(check := route.checks[0])
            if job.state is not JobState.COMPLETED:
                mild = Check.LIFE_RECORD if self._slurm else check
                problems.append((mild, f"ended by itself, and is {job.state}"))
            elif bool(job.exit_code) != (route is FAILING) and not self._slurm:
                how = "failing" if route is FAILING else "succeeding"
                problems.append((check, f"was named as {how}, and has EXITCODE={job.exit_code}"))
            problems += self._of_last_run(subject, last, job)
        elif last.move is Move.RESUME and not route.short:
            if trio.current_time() - last.sent_at < _AT_ONCE:
                problems.append((Check.LIFE_RECORD, "ended as soon as it was resumed"))
        for check, message in problems:
            self._fail(subject, check, message, entry)

    def _of_last_run(self, subject: Subject, last: Pending, job: Job) -> Iterator[Problem]:
        """A requeue begins a short job again, and a resume does not."""
        if not (job.start_time and job.completion_time):
            return
        takes = f"takes {SHORT_SECONDS} s"
        if (JobState.RUNNING, Move.REQUEUE) in subject.made:
            self._findings.ran(Check.LIFE_AFRESH)
            if (ran := job.completion_time - job.start_time) < SHORT_SECONDS - 1:
                yield Check.LIFE_AFRESH, f"{takes}, and ended {ran} s after its second start"
        elif last.move is Move.RESUME:
            self._findings.ran(Check.LIFE_GOES_ON)
            # Each is too long: `earliest` errs early, and a manager may be slow to list an end.
            ran = min(
                job.completion_time - last.earliest, round(trio.current_time() - last.sent_at)
            )
            if ran >= SHORT_SECONDS and subject.ran_before >= FIRST_RUN_SECONDS:
                yield Check.LIFE_GOES_ON, f"{takes}, and ran for {ran} s more after its resume"

    def _judge_rest(
        self, subject: Subject, entry: ListedRecord, job: Job, now: int, blame: Blame | None
    ) -> None:
        before = subject.job
        if _start_settles(subject, job) and not (blame and blame.step.job == job.id):
            before = subject.job = replace(before, start_time=job.start_time)
        if job.state is before.state:
            trusted = job is not before and not (subject.last_move and subject.last_move.mistaken)
            problems = [*departures(Change(before, job), slurm=self._slurm)] if trusted else []
        elif before.state is JobState.RUNNING and job.state.finished and self._may_end(job, now):
            problems = []
            if subject.last_move:
                self._judge_end(subject, subject.last_move, entry, job, now)
            subject.changed_at = trio.current_time()
        else:
            since = trio.current_time() - subject.changed_at
            when = f" {since:.0f} s before" if subject.made else ""
            timer = subject.route is CUT_SHORT and before.state.finished
            check = Check.LIFE_TIMERS if timer else Check.LIFE_LASTS
            problems = [(check, f"is {job.state}, and was {before.state}{when}")]
            if subject.route.short and job.state is JobState.COMPLETED:
                blame = None
            subject.lost = True
        for check, message in problems:
            if blame and check.level == MUST:
                of_all = blame.check is Check.INBOUND_OUTLIVED or blame.check.level != MUST
                mine = blame.step.job == job.id or of_all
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


def _of_counters(
    subject: Subject, move: Pending, entry: ListedRecord, job: Job
) -> Iterator[Problem]:
    """SUSPENDTIME and ATTEMPTS, which a manager need not give."""
    if move.move is Move.RESUME and b";SUSPENDTIME=" in entry.raw and subject.last_move:
        least = move.sent_at - subject.changed_at
        most = trio.current_time() - subject.last_move.sent_at
        if not least - _ROUNDING <= job.suspended_for - subject.paused_before <= most + _ROUNDING:
            had = f"had {subject.paused_before} before a pause of {least:.0f} s"
            yield Check.LIFE_RECORD, f"has SUSPENDTIME={job.suspended_for}, and {had}"
    if b";ATTEMPTS=" in entry.raw:
        if job.attempts != subject.job.attempts + (move.move is Move.REQUEUE):
            yield Check.LIFE_RECORD, f"has ATTEMPTS={job.attempts}, and had {subject.job.attempts}"


def _start_settles(subject: Subject, job: Job) -> bool:
    """A manager may list a start that is sure to happen, and then the time at which it did."""
    last = subject.last_move
    if not (last and last.move is Move.START and job.start_time != subject.job.start_time):
        return False
    return abs(job.start_time - last.earliest) <= CLOCK_SLACK


def _shows(move: Move, due: Job, job: Job) -> bool:
    if move.modifies:
        return (job.state, job.wclimit, job.account) == (due.state, due.wclimit, due.account)
    return job.state.finished if move.after.finished else job.state is move.after
