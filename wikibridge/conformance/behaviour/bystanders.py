"""What no job may do, named or not: vanish, or follow a command that named another."""

from collections.abc import Callable, Collection

import trio

from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.jobs import Blame
from wikibridge.conformance.behaviour.moves import STARTED, Move
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import ALL_JOBS, ALL_NODES, Poll
from wikibridge.model import Job, JobState

_Transition = tuple[JobState | None, JobState]
"""It begins with None for a job that is new."""
_KEPT_SECONDS = 290
"""The five minutes for which a finished job must stay, less the time we may take to see its end."""
_AT_ONCE = " at once; if somebody else did that, run the checks again"


class BystanderJudge:
    """Other people's jobs start and end at any time. So a command is blamed for a change only if
    the change came with it, and no job made the same change between commands."""

    def __init__(
        self, history: History, poll: Poll, named: Collection[str], pushed: Callable[[str], bool]
    ) -> None:
        """`pushed` says whether a push has told of a job's end."""
        self._history, self._poll, self._named, self._pushed = history, poll, named, pushed
        self._ended_at: dict[str, float] = {}
        self._omitted: set[tuple[bytes, str]] = set()
        self._usual: set[_Transition] = set()
        self._suspects: list[tuple[_Transition, str, Step, bytes]] = []

    def judge(self, poll: Poll, blame: Blame | None) -> None:
        earlier, self._poll = self._poll, poll
        for name, before in earlier.jobs.items():
            after = poll.jobs.get(name)
            if name not in poll.job_listing:
                self._judge_absence(before, blame)
            elif after is not None and after is not before:
                if after.state.finished and not before.state.finished:
                    self._ended_at[name] = trio.current_time()
                    self._history.findings.ran(Check.LIFE_ENDING, Check.LIFE_KEPT)
                if name not in self._named:
                    self._judge_change(before, after, poll.job_listing[name].raw, blame)
        for name in poll.jobs.keys() - earlier.job_listing.keys():
            self._judge_arrival(poll.jobs[name], poll.job_listing[name].raw, blame)
        for query, was, now in (
            (ALL_NODES, earlier.node_listing, poll.node_listing),
            (ALL_JOBS, earlier.job_listing, poll.job_listing),
        ):
            self._omitted.update((query, name) for name in was.keys() - now.keys())
            for name in now.keys() - was.keys():
                if (query, name) in self._omitted:
                    message = f"{name} was left out of a full listing, and is in a later one"
                    self._history.fail(Check.VIEW_COMPLETE, message, name, query=query)
        self._history.findings.ran(Check.VIEW_COMPLETE)

    def conclude(self) -> None:
        for transition, message, step, record in self._suspects:
            if transition not in self._usual:
                # A start on an array makes new jobs, so that cannot be forbidden.
                check = Check.LIFE_OTHERS if transition[0] else Check.LIFE_RECORD
                self._history.fail(check, message, culprit=step, query=ALL_JOBS, record=record)

    def _judge_arrival(self, job: Job, record: bytes, blame: Blame | None) -> None:
        if blame is None:
            self._usual.add((None, job.state))
        else:
            message = f"job {job.id} appeared{_AT_ONCE}"
            self._suspects.append(((None, job.state), message, blame.step, record))

    def _judge_absence(self, job: Job, blame: Blame | None) -> None:
        if job.state.finished and job.id not in self._ended_at:
            return
        since = trio.current_time() - self._ended_at.get(job.id, trio.current_time())
        if job.state.finished and since >= _KEPT_SECONDS:
            return
        # Somebody else's waiting job may have been moved to another manager.
        grave = job.id in self._named or (
            not job.state.finished and (job.state in STARTED or blame)
        )
        check = Check.LIFE_ENDING if grave and not self._pushed(job.id) else Check.LIFE_KEPT
        message = f"job {job.id} was {job.state}, and is gone with no word of how it ended"
        if job.state.finished or self._pushed(job.id):
            message = f"job {job.id} is gone {since:.0f} s after its end, before a poll need see it"
        culprit = blame.step if blame and not job.state.finished else None
        self._history.fail(check, message, job.id, culprit=culprit, query=ALL_JOBS)

    def _judge_change(self, before: Job, after: Job, record: bytes, blame: Blame | None) -> None:
        transition = before.state, after.state
        if before.state is not after.state:
            message = f"job {after.id} went from {before.state} to {after.state}"
        elif (before.wclimit, before.account) != (after.wclimit, after.account):
            message = f"job {after.id} got another limit or account"
        elif before.placement and after.placement and {*before.placement} != {*after.placement}:
            message = f"job {after.id} got another task list"
        else:
            return
        if blame is None:
            self._usual.add(transition)
        elif blame.move and not before.depends and _could_follow(after, blame.move, blame.step):
            self._suspects.append((transition, message + _AT_ONCE, blame.step, record))


def _could_follow(job: Job, move: Move, step: Step) -> bool:
    if job.state is JobState.COMPLETED:
        return False
    # The end of one job releases others.
    released = move.after.finished and job.state is JobState.IDLE and not job.start_time
    return job.state is move.after or (step.effective and not released)
