"""Takes the jobs that the caller named along their routes. It sends commands for no others."""

import itertools
from collections import deque
from collections.abc import Sequence

import trio
from msgspec.structs import astuple

from wikibridge.conformance.behaviour.history import Step
from wikibridge.conformance.behaviour.jobs import Blame, Subject
from wikibridge.conformance.behaviour.moves import (
    HELD,
    ROUTES,
    SPARE,
    SPREAD,
    TRUSTING,
    WAITING,
    WAY_TO,
    Move,
)
from wikibridge.conformance.behaviour.placement import place
from wikibridge.conformance.behaviour.sender import Sender
from wikibridge.conformance.behaviour.trials import Trials
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import Poll
from wikibridge.conformance.evidence import shown_text
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.options import Options
from wikibridge.errors import WikibridgeError
from wikibridge.model import Cancel, Job, JobState, Placement, Request
from wikibridge.protocol.codec import encode
from wikibridge.protocol.messages import Reply, outcome_of

TICK = 1.05
"""Seconds between moves. Update times are whole seconds, so less could hide one that is stale."""
_SLOW = 3
"""Seconds after which other jobs no longer wait for a move to show."""
_COMPARING_SHARE = 0.15
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


def enlist(poll: Poll, options: Options, findings: Findings) -> list[Subject]:
    """Give each named job a route. One that cannot be used is a failure, and is left alone.

    Raises WikibridgeError if there is no room for one, which is no fault of the manager's.
    """
    subjects, idle = [], []
    for name in dict.fromkeys(options.jobs):
        job = poll.jobs.get(name)
        if job is None or job.state not in WAITING:
            absent = "listed, but cannot be read" if name in poll.job_listing else "not listed"
            state = job.state if job else absent
            findings.fail(Check.LIFE_START, f"job {name} must be Idle, and is {state}")
        elif job.state is JobState.HOLD:
            subjects.append(Subject(job, HELD, deque(HELD.moves)))
        else:
            idle.append(job)
    # The spare job never starts, so it is one that cannot, or else the one that asks for least.
    idle.sort(key=lambda job: (bool(place(job, poll, options)), *_demands(job)), reverse=True)
    if len(idle) > 1:
        idle.insert(ROUTES.index(SPARE), idle.pop())
    for job, route in zip(idle, itertools.cycle(ROUTES)):
        if Move.START in route.moves and not place(job, poll, options):
            raise WikibridgeError(f"no free nodes suit job {job.id}: name another")
        subjects.append(Subject(job, route, deque(route.moves)))
    for number, route in enumerate(ROUTES[len(idle) :], len(idle) + 1):
        reason = f"it needs {number} Idle jobs: submit more, and name each with --job"
        findings.skip(reason, *route.checks)
    return subjects


def _demands(job: Job) -> tuple[int, int]:
    """In how many ways a job is more than one plain task, and its tasks."""
    pairs = zip(astuple(job.requests[0]), astuple(Request()), strict=True)
    return sum(asked != plain for asked, plain in pairs) + len(job.requests), job.tasks


class Driver:
    """One job moves at a time, so that what changes can be put down to one command.

    While a job is left alone to see whether its move lasts, the others take their turns.
    """

    def __init__(self, sender: Sender, subjects: Sequence[Subject], options: Options) -> None:
        self._sender, self._subjects, self._options = sender, subjects, options
        self._peer, self._observer, self._history = sender.peer, sender.observer, sender.history
        self._findings = sender.history.findings
        self._trials = Trials(sender, options)
        self._began = self._next_comparison = trio.current_time()
        self._watched: set[tuple[JobState, Move]] = set()
        self._shown_at_once: tuple[Check, Step] | None = None
        self._retired: set[str] = set()
        self._cancelled: set[str] = set()
        self._spare = next((subject for subject in subjects if subject.route is SPARE), None)

    async def run(self) -> None:
        try:
            await self._drive()
        except BreachError as breach:
            self._sender.blame_last_step(breach)
        finally:
            with trio.CancelScope(shield=True):
                await self._clear_up()
        self._observer.conclude()

    async def _clear_up(self) -> None:
        """However the run has ended, cancel the jobs that remain, or say which those are."""
        try:
            for subject in filter(self._remains, self._subjects):
                # Each wait for a manager that has stopped answering takes a whole timeout.
                if not await self._cancel(subject) and self._peer.lost:
                    break
        finally:
            if left := ", ".join(s.job.id for s in self._subjects if self._remains(s)):
                self._options.warn(shown_text(f"these jobs may still need cancelling: {left}"))

    def _remains(self, subject: Subject) -> bool:
        job = self._observer.poll.jobs.get(subject.job.id, subject.job)
        return not (job.state.finished or job.id in self._cancelled)

    async def _drive(self) -> None:
        pause = _FIRST_PAUSE
        while not self._peer.lost:
            await self._sender.look()
            for subject in self._subjects:
                if subject.job.id in self._history.suspects:
                    self._shorten(subject)
                if subject.lost:
                    await self._give_up(subject)
            self._history.suspects.clear()
            if self._at_rest():
                if await self._take_turn():
                    pause = _FIRST_PAUSE
                elif all(s.lost or s.job.id in self._retired for s in self._subjects):
                    if trio.current_time() >= self._began + self._least_seconds():
                        await self._close_account("")
                        return
            await trio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _least_seconds(self) -> float:
        """The finished jobs are watched for the rest of this time, to see that they stay."""
        if self._options.seconds is not None:
            return self._options.seconds
        return 2.5 * self._options.watch * min(len(self._subjects), 4)

    def _at_rest(self) -> bool:
        now, tick = trio.current_time(), min(TICK, self._options.watch)
        for subject in self._subjects:
            if subject.pending and now < subject.pending.sent_at + _SLOW:
                return False
            if now < max(self._began, subject.changed_at) + tick:
                return False
        return self._observer.nodes.settled

    async def _take_turn(self) -> bool:
        """Have one job take a step, if any can. Those with far to go come first, the spare last."""
        going = [s for s in self._subjects if not (s.lost or s.job.id in self._retired)]
        others_move = any(s.ahead or s.pending for s in going if s is not self._spare)
        time_to_spare = False
        for subject in sorted(going, key=lambda subject: -len(subject.ahead)):
            # One job ends early, so that there is time to see whether it stays listed.
            lingers = time_to_spare and subject.route is not TRUSTING
            watch = 2 * self._options.watch if lingers else subject.watch
            watched = trio.current_time() >= subject.changed_at + watch
            if watched and not subject.pending and not (subject is self._spare and others_move):
                if await self._advance(subject):
                    return True
            # While a longer route is being travelled, the others lose nothing by a longer watch.
            time_to_spare |= not watched and len(subject.ahead) > 1
        return False

    async def _advance(self, subject: Subject) -> bool:
        """Take the job's next step. Return False if it must wait for room."""
        job = subject.job
        while subject.ahead and (reason := self._obstacle(subject, subject.ahead[0])):
            self._skip(subject.ahead.popleft(), reason)
        move = subject.ahead[0] if subject.ahead else None
        crowded = any(other.active for other in self._subjects if other is not subject)
        # A job that is spread shows a task list that is cut short. The others fill a node.
        spread = subject.route is SPREAD or bool(subject.made)
        tasks = place(job, self._observer.poll, self._options, spread=spread)
        if move is Move.START and crowded and (subject.wants_room or not tasks):
            return False
        await self._trials.run(subject, tasks)
        if move is None:
            self._retired.add(job.id)
            return True
        if not self._observer.nodes.settled:
            return True  # A trial may have done that, which the next move would hide.
        if not subject.pending:
            await self._close_account(job.id)
        if not (subject.pending or subject.lost) and subject.job.state is job.state:
            await self._make(subject, subject.ahead.popleft(), tasks, crowded)
        return True

    def _obstacle(self, subject: Subject, move: Move) -> str:
        job = subject.job
        if job.state.finished:
            return f"job {job.id} ended too soon: name jobs that run for some minutes"
        if hazard := self._sender.feared.hazard(move.request(job)):
            return hazard
        if job.state not in move.before:
            return "no job came into a state that allows it"
        if move is Move.MODIFY and not self._options.probes:
            return "only polls were asked for"
        if move is Move.START and subject.made:
            if job.blocked or job.start_date > self._peer.clock():
                return f"job {job.id} may not start again yet"
        return ""

    def _skip(self, move: Move, reason: str) -> None:
        later = (Check.LIFE_RESUME, Check.LIFE_CANCEL_SUSPENDED) if move is Move.SUSPEND else ()
        self._findings.skip(reason, move.check, *later)

    async def _close_account(self, job: str) -> None:
        """Compare every view now that the last move has had time, and count changes afresh."""
        # A slow manager gets the many queries of that only now and then.
        if not job or trio.current_time() >= self._next_comparison:
            began = trio.current_time()
            await self._observer.compare_views(job, thorough=True)
            self._next_comparison = began + (trio.current_time() - began) / _COMPARING_SHARE
        await self._sender.look()
        if not any(subject.pending for subject in self._subjects):
            self._observer.mark(self._shown_at_once)
        self._shown_at_once = None

    async def _make(self, subject: Subject, move: Move, tasks: Placement, crowded: bool) -> None:
        job, check = subject.job, move.check_in(subject.job.state)
        if move is Move.START and not tasks:
            message = f"no free nodes suit job {job.id}, though no other named job is on one"
            self._history.fail(check, message, job.id)
            subject.lost = True
            return
        earliest = self._observer.earliest()
        step = await self._sender.send(job.id, move.request(job, tasks), check, True)
        if step.reply is None:
            subject.lost = move is not Move.MODIFY
        elif step.effective:
            self._sender.expect(subject, move, tasks, earliest)
            # Each kind of move is watched in full once, and briefly after that.
            brief = (job.state, move) in self._watched or move is Move.MODIFY
            subject.watch = min(self._options.watch, 2 * TICK) if brief else self._options.watch
            self._watched.add((job.state, move))
            await self._observer.await_push(job.id)
            await self._sender.look(Blame(step, move, Check.LIFE_OTHERS))
            self._findings.ran(Check.LIFE_OTHERS)
            self._shown_at_once = None if subject.pending else (check, step)
        else:
            await self._sender.look(Blame(step, move, Check.LIFE_REFUSAL))
            if not subject.lost and subject.job.state is job.state:
                self._take_refusal(subject, move, step, step.reply, crowded)

    def _take_refusal(
        self, subject: Subject, move: Move, step: Step, reply: Reply, crowded: bool
    ) -> None:
        job, reason = subject.job, f"it refuses: {reply.text or reply.code}"
        if move.optional:
            self._skip(move, reason)
            if (job.state, move) in subject.made:
                message = f"it did that before, and now {reason}"
                self._history.fail(Check.LIFE_OPTIONAL, message, culprit=step)
        elif move is Move.START and crowded:
            # The other named jobs may hold more than their records say, such as whole nodes.
            subject.ahead.appendleft(move)
            subject.wants_room = True
            if not outcome_of(reply).passing:
                message = f"beside other named jobs {reason}; -913 would have it tried later"
                self._history.fail(Check.LIFE_NODES, message, culprit=step)
        else:
            subject.made.append((job.state, move))
            subject.lost = True
            self._history.fail(move.check_in(job.state), reason, culprit=step)

    def _shorten(self, failed: Subject) -> None:
        """Send the spare job the shortest way to the move at which another has failed."""
        if self._spare and not self._spare.made and failed.made:
            state, move = failed.made[-1]
            if state in WAY_TO and len(WAY_TO[state]) + 1 < len(failed.made):
                last = () if move.after.finished else (Move.CANCEL,)
                self._spare.ahead = deque((*WAY_TO[state], move, *last))
                self._findings.skip("its job was used to shorten a sequence", *SPARE.checks)
                self._watched.discard((state, move))
                self._spare = None

    async def _give_up(self, subject: Subject) -> None:
        """Cancel a job that has left its route, so that it is not left running."""
        if self._remains(subject) and not (subject.job.id in self._retired or self._peer.lost):
            self._retired.add(subject.job.id)
            await self._cancel(subject)

    async def _cancel(self, subject: Subject) -> bool:
        """Return whether the manager answered."""
        try:
            answer = await self._peer.ask(encode(Cancel(subject.job.id)))
        except BreachError:
            return False
        if answer.reply.ok:
            self._cancelled.add(subject.job.id)
        return True
