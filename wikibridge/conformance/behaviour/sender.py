"""Sends one command, and looks at what it did."""

from collections.abc import Sequence

import trio

from wikibridge.conformance.behaviour.history import History, Step
from wikibridge.conformance.behaviour.jobs import Blame, Pending, Subject
from wikibridge.conformance.behaviour.moves import Move
from wikibridge.conformance.behaviour.observer import Observer
from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import BreachError
from wikibridge.conformance.peer import Peer
from wikibridge.model import Placement, Status
from wikibridge.protocol.codec import encode
from wikibridge.protocol.dialects import Dialect
from wikibridge.protocol.messages import Request, outcome_of

TIMEOUTS_TO_SETTLE = 3
"""A command has this many timeouts to show."""
SLURM_TIMEOUTS_TO_SETTLE = 5
"""Slurm looks for expired limits only every 30 s."""


class Sender:
    def __init__(
        self,
        peer: Peer,
        feared: Dialect,
        observer: Observer,
        history: History,
        subjects: Sequence[Subject],
    ) -> None:
        """`feared` is the dialect whose hazards the callers must avoid."""
        self.peer, self.feared, self.observer, self.history = peer, feared, observer, history
        self._subjects = subjects
        self._last: tuple[Step, Check] | None = None

    async def send(
        self, job: str, request: Request | bytes, check: Check, effective: bool, *, forged: str = ""
    ) -> Step:
        """`check` is broken if no proper reply comes. `effective` if a success changes the job.

        `forged` is one of the peer's `FORGERIES`. Raises BreachError if it cannot connect.
        """
        payload, breach = request if isinstance(request, bytes) else encode(request), None
        try:
            if self.observer.polls_only:
                reply = (await self.peer.ask(payload)).reply
            elif forged:
                reply = await self.peer.forge(payload, forged)
            else:
                reply = await self.peer.command(payload)
        except BreachError as error:
            if error.check is Check.CONNECTION_OPENS:
                raise
            reply, breach = None, error
        taken = reply is not None and outcome_of(reply).status in (Status.DONE, Status.UNKNOWN)
        step = Step(job, payload, reply, effective and taken)
        self.history.steps.append(step)
        self._last = step, check
        if breach:
            # A scheduler gives up a connection that fails it, whatever it had asked.
            mild = check is Check.LIFE_OPTIONAL or forged
            broken = check if mild else breach.check
            self.history.fail(broken, str(breach), culprit=step, record=breach.received)
        return step

    def expect(
        self, subject: Subject, move: Move, tasks: Placement, earliest: int, mistaken: bool = False
    ) -> None:
        """Tell the model of a move that the manager has accepted."""
        timeouts = SLURM_TIMEOUTS_TO_SETTLE if self.feared.slurm else TIMEOUTS_TO_SETTLE
        failed = self.history.findings.has_failed(move.check_in(subject.job.state))
        patience = self.peer.timeout * (1 if failed else timeouts)
        tasks = tasks if move is Move.START else ()
        subject.last_placement = tasks or subject.last_placement
        self.history.nodes_of[subject.job.id] = {share.node for share in subject.last_placement}
        subject.pending = Pending(move, tasks, earliest, trio.current_time(), patience, mistaken)
        subject.made.append((subject.job.state, move))
        self.observer.nodes.use(subject.job, tasks)

    async def look(self, blame: Blame | None = None) -> None:
        """Judge a full listing, and every other view if a move has just shown in it."""
        moving = [subject for subject in self._subjects if subject.pending]
        await self.observer.look(blame)
        for subject in moving:
            if not (subject.pending or subject.lost):
                await self.observer.compare_views(subject.job.id, thorough=False)

    def blame_last_step(self, breach: BreachError) -> None:
        """Report a poll that failed, with the command that came before it."""
        step, asked = self._last or (None, None)
        if breach.check is Check.INBOUND_RETURNS:
            self.history.findings.note(breach)
            return
        gone = breach.check.group == "connection" and asked is Check.LIFE_OPTIONAL
        check = Check.LIFE_OPTIONAL if gone else breach.check
        self.history.fail(
            check, str(breach), culprit=step, query=breach.sent, record=breach.received
        )
