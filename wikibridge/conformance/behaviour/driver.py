"""Takes the jobs that the caller named along their routes. It sends commands for no others."""

import contextlib
import re
from collections import deque
from collections.abc import Sequence

import trio

from wikibridge.conformance.behaviour.history import Step
from wikibridge.conformance.behaviour.jobs import FIRST_RUN_SECONDS, Blame, Subject
from wikibridge.conformance.behaviour.mover import Mover
from wikibridge.conformance.behaviour.moves import (
    CUT_SHORT,
    FAILING,
    SPARE,
    TRUSTING,
    WAY_TO,
    WITNESS,
    Move,
)
from wikibridge.conformance.behaviour.placement import apart, elsewhere, lacking_room, place
from wikibridge.conformance.behaviour.roster import DISPLACING, should_wait
from wikibridge.conformance.behaviour.sender import TIMEOUTS_TO_SETTLE, Sender
from wikibridge.conformance.behaviour.trials import Trials
from wikibridge.conformance.checks import Check
from wikibridge.conformance.cluster import holding
from wikibridge.conformance.evidence import shown_text
from wikibridge.conformance.findings import BreachError
from wikibridge.conformance.options import SHORT_SECONDS, Options
from wikibridge.conformance.redials import PAUSES
from wikibridge.model import Cancel, JobState, Placement
from wikibridge.protocol.codec import encode

TICK = 1.05
"""Seconds between moves. Update times are whole seconds, so less could hide one that is stale."""
_SLOW = 3
"""Seconds after which other jobs no longer wait for a move to show."""
_COMPARING_SHARE = 0.15
_FINISHED = re.compile(rb"[:;]STATE=(?:Completed|Removed|Cancelled);")
_FIRST_PAUSE, _PAUSE_FOR_A_MOVE, _LONGEST_PAUSE = 0.02, 0.15, 0.5


class Driver:
    """One job moves at a time, so that what changes can be put down to one command.

    While a job is left alone to see whether its move lasts, the others take their turns.
    """

    def __init__(self, sender: Sender, subjects: Sequence[Subject], options: Options) -> None:
        self._sender, self._subjects, self._options = sender, subjects, options
        self._peer, self._observer, self._history = sender.peer, sender.observer, sender.history
        self._findings = sender.history.findings
        self._trials = Trials(sender, options)
        self._mover = Mover(sender, options)
        self._began = self._next_comparison = trio.current_time()
        self._watched: set[Check] = set()
        routes = [subject.route for subject in subjects]
        # Short jobs take many turns, so the others must then run for longer to meet on a node.
        if TRUSTING in routes and not any(route.short for route in routes):
            self._watched.add(Check.LIFE_START)
        self._compared: set[JobState] = set()
        self._cut_due = self._peer.can_push and options.probes
        self._retired: set[str] = set()
        self._cancelled: set[str] = set()
        self._spare = next((subject for subject in subjects if subject.route is SPARE), None)

    async def run(self) -> None:
        interrupted = True
        try:
            try:
                await self._drive()
            except BreachError as breach:
                self._sender.blame_last_step(breach)
                unfinished = (one for one in Check if one.group in ("life", "view"))
                self._findings.leave_untried("a failed poll ended the run", *unfinished)
            interrupted = False
        finally:
            with trio.CancelScope(shield=True):
                await self._clear_up(interrupted)
        self._observer.conclude()
        reason = "no suspended job had its processors taken: name jobs that together fill a node"
        self._findings.skip(reason, Check.LIFE_UNFIT_RESUME)
        reason = "no node was too full for a job: name jobs that together overfill one"
        self._findings.skip(reason, Check.LIFE_FULL_NODE)
        reason = "it needs a node that is out of service: drain one, and allow it in any --node"
        self._findings.skip(reason, Check.LIFE_UNUSABLE_NODE)
        if self._spare and self._spare.last_placement:
            self._findings.skip(
                "its job was started, which should have been refused", *SPARE.checks
            )

    async def _clear_up(self, interrupted: bool) -> None:
        """However the run has ended, cancel the jobs that remain, or say which those are."""
        try:
            if interrupted and self._peer.can_push and self._peer.cut_short:
                with contextlib.suppress(BreachError):
                    await self._peer.reconnect()
            for subject in filter(self._remains, self._subjects):
                # Each wait for a manager that has stopped answering takes a whole timeout.
                if not await self._cancel(subject) and self._peer.lost:
                    break
        finally:
            if left := ", ".join(s.job.id for s in self._subjects if self._remains(s)):
                self._options.warn(shown_text(f"these jobs may still need cancelling: {left}"))

    def _remains(self, subject: Subject) -> bool:
        entry = self._observer.poll.job_listing.get(subject.job.id)
        if entry and not entry.value and _FINISHED.search(entry.raw):
            return False  # Another of its fields cannot be read.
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
            rest = self._next_tick() - trio.current_time()
            if self._awaits_move():
                rest = _PAUSE_FOR_A_MOVE
            await trio.sleep(min(pause, rest) if rest > 0 else pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _least_seconds(self) -> float:
        """The finished jobs are watched for the rest of this time, to see that they stay."""
        if self._options.seconds is not None:
            return self._options.seconds
        return 2.875 * self._options.watch * min(len(self._subjects), 4) - self._seconds_after()

    def _seconds_after(self) -> float:
        """The time that the ends of an inbound connection will take. A last look follows them."""
        return PAUSES * self._peer.pause

    def _next_tick(self) -> float:
        # A modify of the spare job changes no record that another job's move could change too.
        moved = (s for s in self._subjects if s is not self._spare or s.job.state.finished)
        last = max([self._began, *(subject.changed_at for subject in moved)])
        return last + min(TICK, self._options.watch)

    def _awaits_move(self) -> bool:
        now = trio.current_time()
        return any(s.pending and now < s.pending.sent_at + _SLOW for s in self._subjects)

    def _at_rest(self) -> bool:
        ticked = trio.current_time() >= self._next_tick()
        return ticked and not self._awaits_move() and self._observer.nodes.settled

    async def _take_turn(self) -> bool:
        """Have one job take a step, if any can. Those with far to go come first."""
        going = [s for s in self._subjects if not (s.lost or s.job.id in self._retired)]
        # The spare's modifies keep no other job waiting, so they come before those.
        going.sort(key=lambda s: (not s.hurried, not self._modifies_next(s), -len(s.ahead)))
        left = (len(s.ahead) + bool(s.pending) for s in going if s is not self._spare)
        longest = max(left, default=0)
        may_linger = not self._awaits_early_end()
        time_to_spare, ready = False, []
        for subject in going:
            lingers = time_to_spare and may_linger and subject.watch > TICK
            watch = max(2 * self._options.watch * lingers, subject.watch)
            watched = trio.current_time() >= subject.changed_at + watch
            # It may be modified once it is too late for a shorter way, and is cancelled last.
            saved = subject is self._spare and longest > (3 if len(subject.ahead) > 1 else 0)
            if watched and not subject.pending and not saved:
                ready.append(subject)
            # While a longer route is being travelled, the others lose nothing by a longer watch.
            time_to_spare |= not watched and len(subject.ahead) > 1 and not subject.route.short
        for subject in ready:
            if not should_wait(subject, going) and await self._advance(subject):
                return True
        # If all that could move wait for each other, as on a small cluster, one must go first.
        if all(s in ready or s is self._spare or not s.ahead for s in going):
            for subject in ready:
                if should_wait(subject, going) and await self._advance(subject):
                    return True
        return False

    def _modifies_next(self, subject: Subject) -> bool:
        return subject is self._spare and bool(subject.ahead) and subject.ahead[0].modifies

    async def _advance(self, subject: Subject) -> bool:
        """Take the job's next step. Return False if it must wait for room, or for its end."""
        job = subject.job
        if subject.ahead and (reason := self._obstacle(subject, subject.ahead[0])):
            self._mover.skip(subject, subject.ahead.popleft(), reason)
            return True
        move = subject.ahead[0] if subject.ahead else None
        if move is Move.END:
            return self._await_end(subject)
        others = [other for other in self._subjects if other is not subject and other.active]
        tasks = self._place(subject)
        if move is Move.RESUME:
            nodes = {share.node for share in job.placement}
            others = [o for o in others if o.pending or nodes & holding(o.job).keys()]
        if others and move in (Move.START, Move.RESUME):
            if subject.wants_room or (move is Move.START and not tasks):
                return False
        if move is Move.RESUME and (taken := lacking_room(job, self._observer.poll)):
            holders = {name for node in taken for name in self._observer.poll.holders.get(node, ())}
            if any(other.job.id in holders for other in others):
                return await self._trials.resume_without_room(subject, taken)
        await self._trials.run(subject, tasks)
        if self._spare and not subject.hurried:
            await self._trials.crowd(self._spare)
        if move is None:
            if job.state.finished:
                self._retired.add(job.id)
            else:
                subject.lost = True  # It is then cancelled, and keeps no others from its nodes.
            if subject.route is CUT_SHORT and job.state is JobState.REMOVED:
                if trio.current_time() >= subject.changed_at + SHORT_SECONDS:
                    self._findings.ran(Check.LIFE_TIMERS)
                self._findings.skip("--watch is too short to outlast the job", Check.LIFE_TIMERS)
            return True
        if not self._observer.nodes.settled:
            return True  # A trial may have done that, which the next move would hide.
        if not subject.pending:
            await self._close_account(job.id, thorough=not subject.hurried)
        if subject.pending or subject.lost or subject.job.state is not job.state:
            return True
        if self._is_time_to_cut(move):
            await self._cut_off(subject)
        elif await self._mover.make(subject, subject.ahead.popleft(), tasks, bool(others)):
            subject.watch = self._watch_after(subject, job.state, move)
        return True

    def _place(self, subject: Subject) -> Placement:
        job, poll = subject.job, self._observer.poll
        if subject.made:
            return elsewhere(job, poll, self._options, subject.last_placement)
        if subject.route is FAILING:
            return apart(job, poll, self._options)
        witness = self._subjects[0]
        displaces = subject.route in DISPLACING and witness.route is WITNESS and not subject.polite
        displacing = witness.job.id if displaces and not witness.lost else ""
        # A job that is spread shows a task list that is cut short. The others fill a node.
        spread = subject.route is WITNESS
        return place(job, poll, self._options, spread=spread, displacing=displacing)

    def _watch_after(self, subject: Subject, state: JobState, move: Move) -> float:
        """Each kind of move is watched in full once, and briefly after that."""
        watch = self._options.watch
        if subject.route.short:
            # It uses up some of its time first, which shows in the length of its next run.
            if len(subject.made) == 1 and subject.route is not CUT_SHORT:
                return min(watch, FIRST_RUN_SECONDS)
            return 1.5 * watch if move in (Move.SUSPEND, Move.CANCEL) else 0
        if subject.route is TRUSTING and move is Move.START:
            return 2 * watch  # No other job is left alone for so long after its start.
        if move.after.finished and self._seconds_after() >= watch:
            return min(watch, TICK)
        # The others wait for the witness to start, and one of them will be watched in its place.
        followed = any(other.route in DISPLACING for other in self._subjects)
        if subject is self._spare and move.modifies:
            return min(watch, TICK)
        if move.modifies or (move is Move.START and subject.route is WITNESS and followed):
            return 0
        brief = move.check_in(state) in self._watched
        self._watched.add(move.check_in(state))
        # A second tick lets the witness resume, which the job that must end early waits for.
        return min(watch, TICK * (1 + self._awaits_early_end())) if brief else watch

    def _awaits_early_end(self) -> bool:
        """One job ends early, so that there is time to see whether it stays listed."""
        return any(s.route is TRUSTING and s.ahead and not s.lost for s in self._subjects)

    def _await_end(self, subject: Subject) -> bool:
        waited = trio.current_time() - subject.changed_at
        if waited < SHORT_SECONDS + TIMEOUTS_TO_SETTLE * self._peer.timeout:
            return False
        message = f"job {subject.job.id} still runs after {waited:.0f} s, and was named as short"
        self._history.fail(subject.route.checks[0], message, subject.job.id)
        subject.lost = True
        return True

    def _is_time_to_cut(self, move: Move) -> bool:
        """A manager that does not come back cannot be checked further, so the cut comes late."""
        long = (s for s in self._subjects if not (s.lost or s.route.short or s.route is SPARE))
        nearly_over = all(len(subject.ahead) <= 1 for subject in long)
        started = any(subject.active for subject in self._subjects)
        return self._cut_due and move.after.finished and nearly_over and started

    async def _cut_off(self, subject: Subject) -> None:
        """End the connection while jobs run, are suspended and wait. Raises BreachError."""
        self._cut_due = False
        step = Step(subject.job.id, b"the scheduler hangs up", None, False, "it dials again")
        await self._peer.reconnect()
        self._history.steps.append(step)
        self._observer.reconnected()
        await self._sender.look(Blame(step, None, Check.INBOUND_OUTLIVED))
        self._findings.ran(Check.INBOUND_OUTLIVED)

    def _obstacle(self, subject: Subject, move: Move) -> str:
        job = subject.job
        if job.state.finished:
            length = f"{SHORT_SECONDS} s" if subject.route.short else "some minutes"
            return f"job {job.id} ended too soon: name jobs that run for {length}"
        if move is Move.END:
            return "" if job.state is JobState.RUNNING else f"job {job.id} could not run again"
        if hazard := self._sender.feared.hazard(move.request(job)):
            return hazard
        if job.state not in move.before:
            return "no job came into a state that allows it"
        if move.modifies and not self._options.probes:
            return "only polls were asked for"
        if self._sender.feared.slurm:
            # Its plugins escape nothing, and hold a requeued job back for minutes.
            if move in (Move.EXTEND, Move.REBANK) or (move is Move.REQUEUE and subject.route.short):
                return "that is not asked of Slurm's plugins"
        if move is Move.START and subject.made:
            if job.blocked or job.start_date > self._peer.clock():
                return f"job {job.id} may not start again yet"
        return ""

    async def _close_account(self, job: str, *, thorough: bool = True) -> None:
        """Compare every view now that the last move has had time, and count changes afresh."""
        earlier = self._observer.poll
        # A slow manager gets the many queries of that once for each state, and then now and then.
        states = {subject.job.state for subject in self._subjects}
        due = not states <= self._compared or trio.current_time() >= self._next_comparison
        if not job or (thorough and due):
            self._compared |= states
            began = trio.current_time()
            await self._observer.compare_views(job, thorough=True)
            self._next_comparison = began + (trio.current_time() - began) / _COMPARING_SHARE
        await self._sender.look()
        # What has changed by itself in this instant would be lost in the new count.
        if self._observer.poll.jobs != earlier.jobs:
            await self._observer.compare_views(job, thorough=False)
        if not any(subject.pending for subject in self._subjects):
            self._observer.mark(self._mover.shown_at_once)
        self._mover.shown_at_once = None

    def _shorten(self, failed: Subject) -> None:
        """Send the spare job the shortest way to the move at which another has failed."""
        unused = self._spare and all(move.modifies for _, move in self._spare.made)
        if self._spare and unused and failed.made:
            state, move = failed.made[-1]
            if (
                state in WAY_TO
                and not failed.route.short
                and len(WAY_TO[state]) + 1 < len(failed.made)
            ):
                last = () if move.after.finished else (Move.CANCEL,)
                self._spare.ahead = deque((*WAY_TO[state], move, *last))
                self._findings.skip("its job was used to shorten a sequence", *SPARE.checks)
                self._watched.discard(move.check_in(state))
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
