"""Takes decisions to a manager and their outcomes back, and logs each one."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import compress

import structlog
import trio

from wikibridge.adapters.batches import BatchSize
from wikibridge.daemon.core import Core
from wikibridge.daemon.guard import Guard
from wikibridge.daemon.health import ManagerHealth
from wikibridge.daemon.pace import StartBackoff
from wikibridge.errors import StoreError
from wikibridge.model import Cancel, Outcome, Report, Requeue, Resume, Start, Status, Suspend
from wikibridge.scheduler import Decision

FIRST_BATCH = 64

EVENTS: dict[type, str] = {
    Start: "start",
    Cancel: "cancel",
    Suspend: "suspend",
    Resume: "resume",
    Requeue: "requeue",
}
_INTERRUPTED = Outcome(Status.UNKNOWN, "the daemon stopped waiting for the answer")
_WITHHELD = Outcome(Status.UNSENT, "the daemon stopped, or lost the lead, before sending it")
_WITHDRAWN = Outcome(Status.UNSENT, "a later command withdrew it")


def _facts(decision: Decision) -> dict[str, object]:
    command = decision.command
    facts: dict[str, object] = {"job": command.job, "why": decision.why}
    if isinstance(command, Start):
        facts["nodes"] = " ".join([f"{share.node}*{share.tasks}" for share in command.placement])
    return facts


class Sender:
    def __init__(self, core: Core, health: ManagerHealth) -> None:
        self.backoff = StartBackoff()
        self.on_its_way: Sequence[Decision] = ()
        self.answered = trio.Event()
        """Set once what is on its way now has been answered."""
        self._core, self._health = core, health
        self._logger = structlog.get_logger().bind(manager=health.name)
        self._batch = BatchSize(FIRST_BATCH, least=FIRST_BATCH // 4, most=FIRST_BATCH * 32)

    async def send(
        self,
        adapter: Guard,
        decisions: Sequence[Decision],
        between: Callable[[], Awaitable[None]],
    ) -> list[Outcome]:
        """Every decision is settled, even if this is cancelled. None leaves before it is stored."""
        outcomes: list[Outcome] = []
        withheld = _WITHHELD
        try:
            try:
                await self._core.commit()
            except StoreError as error:
                withheld = Outcome(Status.UNSENT, str(error))
            while withheld is _WITHHELD and len(outcomes) < len(decisions):
                if outcomes:
                    await between()
                if not self._core.store.leads:
                    break
                batch = decisions[len(outcomes) : len(outcomes) + self._batch.size]
                await self._send_batch(adapter, batch, outcomes)
                if outcomes[-1].status is Status.UNSENT and outcomes[-1] is not _WITHDRAWN:
                    withheld = outcomes[-1]
        finally:
            left = decisions[len(outcomes) :]
            self._settle(left, [withheld] * len(left))
        outcomes += [withheld] * len(left)
        if unsent := [outcome for outcome in outcomes if outcome.status is Status.UNSENT]:
            self._logger.info("not sent", commands=len(unsent), problem=unsent[0].message)
        self._score(decisions, outcomes)
        return outcomes

    async def _send_batch(
        self, adapter: Guard, batch: Sequence[Decision], outcomes: list[Outcome]
    ) -> None:
        wanted = self._core.scheduler.dispatch(self._health.name, batch, self._core.now())
        going = self.on_its_way = list(compress(batch, wanted))
        answers, began = [_INTERRUPTED] * len(going), trio.current_time()
        try:
            if going:
                answers = await adapter.execute([decision.command for decision in going])
                self._batch.learn(len(going), trio.current_time() - began)
        finally:
            self.answered.set()
            self.on_its_way, self.answered = (), trio.Event()
            given = iter(answers)
            answers = [next(given) if sent else _WITHDRAWN for sent in wanted]
            outcomes += answers
            self._settle(batch, answers)

    def _settle(self, decisions: Sequence[Decision], outcomes: Sequence[Outcome]) -> None:
        for decision, outcome in zip(decisions, outcomes, strict=True):
            event, status = EVENTS[type(decision.command)], outcome.status
            if status is Status.DONE:
                self._logger.info(event, **_facts(decision), outcome="done")
            elif status is not Status.UNSENT:
                facts = _facts(decision)
                self._logger.warning(event, **facts, outcome=status.value, problem=outcome.message)
        answered = zip([decision.command for decision in decisions], outcomes, strict=True)
        self._core.scheduler.settle(self._health.name, answered, self._core.now())

    def _score(self, decisions: Sequence[Decision], outcomes: Sequence[Outcome]) -> None:
        starts = [
            (decision.command.job, outcome)
            for decision, outcome in zip(decisions, outcomes, strict=True)
            if isinstance(decision.command, Start) and outcome.status is not Status.UNSENT
        ]
        failed = [each for each in starts if each[1].status is not Status.DONE]
        self._health.starts += len(starts) - len(failed)
        self._health.failed_starts += len(failed)
        if len(failed) < len(starts):
            self.backoff.succeeded()
        elif lasting := [each for each in failed if not each[1].passing]:
            refused = all(outcome.status is Status.REFUSED for _, outcome in lasting)
            jobs = [job for job, _ in lasting] if refused else []
            self.backoff.failed(trio.current_time(), lasting[0][1].message, jobs)


class Watcher:
    """Under SERVERMODE TEST, logs what would be sent: once for each job and kind of command."""

    def __init__(self, name: str) -> None:
        self._logger = structlog.get_logger().bind(manager=name)
        self._told: dict[str, set[type]] = {}

    def tell(self, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            kind, told = type(decision.command), self._told.setdefault(decision.command.job, set())
            if kind not in told:
                told.add(kind)
                self._logger.info(f"would {EVENTS[kind]}", **_facts(decision))

    def forget(self, report: Report) -> None:
        for job in (*report.gone_jobs, *(job.id for job in report.jobs if job.state.finished)):
            self._told.pop(job, None)
