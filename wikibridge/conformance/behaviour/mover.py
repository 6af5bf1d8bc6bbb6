"""Sends the command for one move, and judges a refusal of it."""

from wikibridge.conformance.behaviour.history import Step
from wikibridge.conformance.behaviour.jobs import Blame, Subject
from wikibridge.conformance.behaviour.moves import Move
from wikibridge.conformance.behaviour.placement import lacking_room, takes_whole_nodes
from wikibridge.conformance.behaviour.sender import Sender
from wikibridge.conformance.behaviour.spellings import respell
from wikibridge.conformance.checks import Check
from wikibridge.conformance.options import Options
from wikibridge.model import JobState, Placement
from wikibridge.protocol.messages import Reply, Request, outcome_of


class Mover:
    def __init__(self, sender: Sender, options: Options) -> None:
        self.shown_at_once: tuple[Check, Step] | None = None
        """The kind and the step of the last move, if the very next listing showed it."""
        self._sender, self._observer, self._history = sender, sender.observer, sender.history
        self._findings = sender.history.findings
        self._respells = options.probes and not sender.feared.slurm
        self._accepted: dict[Move, JobState] = {}
        self._refused: dict[Move, Step] = {}
        """Suspends and requeues, which a manager may refuse only if it refuses them all."""
        if sender.feared.slurm:
            self._findings.skip(
                "that is not asked of Slurm's plugins", Check.LIFE_SPELLING, Check.LIFE_CODES
            )

    async def make(self, subject: Subject, move: Move, tasks: Placement, crowded: bool) -> bool:
        """Return whether the manager accepted it. `crowded` if other named jobs are in its way."""
        job = subject.job
        if move is Move.START and not tasks:
            message = f"no free nodes suit job {job.id}, though no other named job is on one"
            self._history.fail(Check.LIFE_START, message, job.id)
            subject.lost = True
            return False
        odd = None
        if spelling := self._respells and respell(subject, move, tasks):
            odd = await self._send(subject, move, tasks, spelling[0])
            if odd.effective:
                self._findings.ran(Check.LIFE_SPELLING)
            if odd.effective or subject.lost or subject.job.state is not job.state:
                return odd.effective
        step = await self._send(subject, move, tasks, move.request(job, tasks))
        if step.effective:
            if odd and spelling:
                message = f"it refuses {spelling[1]}, and takes the plain command"
                self._history.fail(Check.LIFE_SPELLING, message, culprit=odd)
            self._accepted.setdefault(move, job.state)
        elif step.reply and not subject.lost and subject.job.state is job.state:
            self._take_refusal(subject, move, step, step.reply, crowded)
        if move in self._accepted and move in self._refused:
            message = f"it refuses this, and does it to a job that is {self._accepted[move]}"
            self._history.fail(Check.LIFE_OPTIONAL, message, culprit=self._refused.pop(move))
        return step.effective

    def skip(self, subject: Subject, move: Move, reason: str) -> None:
        later = (Check.LIFE_RESUME, Check.LIFE_CANCEL_SUSPENDED, Check.LIFE_UNFIT_RESUME)
        checks: tuple[Check, ...] = subject.route.checks if subject.route.short else (move.check,)
        checks += (Check.LIFE_MODIFY,) * move.modifies
        self._findings.skip(reason, *checks, *later * (move is Move.SUSPEND))

    async def _send(
        self, subject: Subject, move: Move, tasks: Placement, request: Request | bytes
    ) -> Step:
        check, earliest = move.check_in(subject.job.state), self._observer.earliest()
        step = await self._sender.send(subject.job.id, request, check, True)
        if step.reply is None:
            subject.lost = not move.modifies
        elif step.effective:
            self._sender.expect(subject, move, tasks, earliest)
            await self._observer.await_push(subject.job.id)
            await self._sender.look(Blame(step, move, Check.LIFE_OTHERS))
            self._findings.ran(Check.LIFE_OTHERS)
            self.shown_at_once = None if subject.pending else (check, step)
        else:
            await self._sender.look(Blame(step, move, Check.LIFE_REFUSAL))
        return step

    def _take_refusal(
        self, subject: Subject, move: Move, step: Step, reply: Reply, crowded: bool
    ) -> None:
        job, reason = subject.job, f"it refuses: {reply.text or reply.code}"
        if move.optional:
            self.skip(subject, move, reason)
            if not move.modifies:
                self._refused.setdefault(move, step)
        elif move is Move.RESUME and lacking_room(job, self._observer.poll):
            self.skip(subject, move, f"somebody else's job took the processors of job {job.id}")
        elif move in (Move.START, Move.RESUME) and crowded:
            # The other named jobs may hold more than their records say, such as whole nodes.
            subject.ahead.appendleft(move)
            subject.wants_room, subject.polite = subject.polite or move is Move.RESUME, True
            whole = any(map(takes_whole_nodes, self._observer.poll.jobs.values()))
            if not outcome_of(reply).passing:
                message = f"beside other named jobs {reason}; -913 would have it tried later"
                self._history.fail(Check.LIFE_CODES, message, culprit=step)
            if not (whole or self._sender.feared.slurm):
                message = f"the listings show room for job {job.id}, and {reason}"
                self._history.fail(Check.LIFE_NODES, message, culprit=step)
        else:
            subject.made.append((job.state, move))
            subject.lost = True
            self._history.fail(move.check_in(job.state), reason, culprit=step)
