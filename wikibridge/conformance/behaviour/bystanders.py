"""What no job may do, named or not: vanish, or follow a command that named another."""

import math
from collections.abc import Callable, Collection

import trio

from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.jobs import Blame
from wikibridge.conformance.behaviour.moves import Move
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import ALL_JOBS, ALL_NODES, STARTED, Poll
from wikibridge.model import Job, JobState

_Transition = tuple[str | None, str]
"""The states of a job or a node, before and after. The first is None for a job that is new."""
_INTO_SERVICE = "out of service", "in service"
_POLL_SECONDS = 60
"""By then a scheduler has seen a job's end, unless it was down."""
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
        self._suspects: list[tuple[_Transition, str, Blame, bytes]] = []

    def judge(self, poll: Poll, blame: Blame | None, clock: int) -> None:
        """`clock` is the time on the manager's."""
        earlier, self._poll = self._poll, poll
        for name, before in earlier.jobs.items():
            after = poll.jobs.get(name)
            if name not in poll.job_listing:
                self._judge_absence(before, blame, clock)
            elif trio.current_time() >= self._ended_at.get(name, math.inf) + _KEPT_SECONDS:
                self._history.findings.ran(Check.LIFE_FIVE_MINUTES)
            elif after is not None and after is not before:
                if after.state.finished and not before.state.finished:
                    self._ended_at[name] = trio.current_time()
                    self._history.findings.ran(Check.LIFE_ENDING, Check.LIFE_KEPT)
                if name not in self._named:
                    self._judge_change(before, after, poll.job_listing[name].raw, blame)
        for name in poll.jobs.keys() - earlier.job_listing.keys():
            transition, record = (None, poll.jobs[name].state), poll.job_listing[name].raw
            self._suspect(transition, f"job {name} appeared", blame, record)
        for name, node in poll.nodes.items():
            if (old := earlier.nodes.get(name)) and node.state.usable and not old.state.usable:
                message = f"node {name} went from {old.state} to {node.state}"
                record = poll.node_listing[name].raw
                if poll.held[name] < earlier.held[name]:
                    self._history.fail(
                        Check.LIFE_NODES, f"{message} as a job left it", record=record
                    )
                else:
                    self._suspect(_INTO_SERVICE, message, blame, record)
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
        for transition, message, blame, record in self._suspects:
            if transition not in self._usual:
                # A start on an array makes new jobs, so that cannot be forbidden.
                check = Check.LIFE_OTHERS if transition[0] else Check.LIFE_RECORD
                check = Check.LIFE_NODES if transition is _INTO_SERVICE else check
                self._history.fail(check, message, culprit=blame.step, record=record)
        reason = "the run is too short: --seconds 320 shows it"
        self._history.findings.skip(reason, Check.LIFE_FIVE_MINUTES)

    def _suspect(
        self, transition: _Transition, message: str, blame: Blame | None, record: bytes
    ) -> None:
        if blame is None:
            self._usual.add(transition)
        else:
            self._suspects.append((transition, message + _AT_ONCE, blame, record))

    def _judge_absence(self, job: Job, blame: Blame | None, clock: int) -> None:
        since = trio.current_time() - self._ended_at.get(job.id, trio.current_time())
        unseen = job.state.finished and job.id not in self._ended_at
        if unseen:
            since = clock - job.completion_time
        if job.state.finished and (unseen or since >= _POLL_SECONDS):
            if since < _KEPT_SECONDS:
                message = f"job {job.id} is gone {since:.0f} s after its end"
                self._history.fail(Check.LIFE_FIVE_MINUTES, message, job.id, query=ALL_JOBS)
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
        if blame is None or (
            blame.move and not before.depends and _could_follow(after, blame.move, blame.step)
        ):
            self._suspect(transition, message, blame, record)
        elif blame.check is Check.INBOUND_OUTLIVED and not after.state.finished:
            if before.state in STARTED:
                self._history.fail(blame.check, message, culprit=blame.step, record=record)


def _could_follow(job: Job, move: Move, step: Step) -> bool:
    if job.state is JobState.COMPLETED:
        return False
    # The end of one job releases others.
    released = move.after.finished and job.state is JobState.IDLE and not job.start_time
    return job.state is move.after or (step.effective and not released)
