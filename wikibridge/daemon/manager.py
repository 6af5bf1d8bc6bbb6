"""The loop of one resource manager: poll, decide, send."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.config import ManagerSettings
from wikibridge.daemon.annotator import Annotator, without_figures
from wikibridge.daemon.core import Core
from wikibridge.daemon.guard import Guard, blame
from wikibridge.daemon.health import ManagerHealth
from wikibridge.daemon.one_host import ON_ONE_HOST
from wikibridge.daemon.pace import Pace, retry_delay
from wikibridge.daemon.sender import Sender, Watcher
from wikibridge.errors import WikibridgeError
from wikibridge.model import Outcome, Report, Start, Status
from wikibridge.scheduler import Decision

STOP_GRACE = 3
"""Seconds for which a stop waits for the answers to commands that are on their way."""
STEADY = 60
"""An adapter that has lasted this long is replaced without much delay."""
REVIEW_DELAY = 0.5
"""Unconfirmed starts are looked through once for all that happens in this time."""
_DECISIONS_PER_TURN = 500
_CLOCK_MARGIN = 0.01
_NO_ANSWER_YET = "it has not answered yet"


@dataclass(eq=False)
class _Order:
    prepare: Callable[[], Iterable[Decision]]
    result: list[Outcome] | Exception = field(
        default_factory=lambda: ManagerError("the manager's answer was lost; check the job")
    )
    done: trio.Event = field(default_factory=trio.Event)


class ManagerLoop:
    """Runs as its own task, so that a slow or dead manager delays no other."""

    def __init__(
        self,
        core: Core,
        settings: ManagerSettings,
        open_adapter: Callable[[ManagerSettings], Adapter],
        *,
        vital_for: float = 0,
    ) -> None:
        """Being found unfit within `vital_for` seconds, and before any report, ends the daemon."""
        self.name = settings.name
        self.stopped = trio.Event()
        self._core, self._settings, self._open = core, settings, open_adapter
        self._health = ManagerHealth(settings.name, settings.type)
        self._logger = structlog.get_logger().bind(manager=settings.name)
        self._sender = Sender(core, self._health)
        self._watcher = Watcher(self.name)
        self._annotator = Annotator(core, self.name)
        self._vital_until = trio.current_time() + vital_for
        self.adapter: Guard | None = None
        self.opening = False
        """The lead is awaited, or has come and the adapter is not yet open."""
        self.acts_abroad = False
        """An adapter is open, on a manager that another host's daemon could reach too."""
        self._pace = Pace()
        self._life, self._nap = trio.CancelScope(), trio.CancelScope()
        self._leaving = self._stopping = self._first_report = False
        self._orders: deque[_Order] = deque()
        self._cycle_at = self._review_at = math.inf
        self._polled_at = -math.inf
        """When the last poll that was answered began."""
        self._failed = -math.inf, 0
        """When scheduling last failed here, and how many times in a row."""
        self._problem = _NO_ANSWER_YET
        """Why the manager cannot be read."""

    def health(self) -> ManagerHealth:
        pause, details = self._sender.backoff, self.adapter.details() if self.adapter else {}
        left = pause.until - trio.current_time()
        return replace(
            self._health,
            score=round(pause.score.value, 2),
            rests_until=math.ceil(self._core.time() + left) if left > 0 else 0,
            elastic=bool(self.adapter and self.adapter.capabilities.elastic),
            details=dict(details),
        )

    def wake(self) -> None:
        """Have a cycle run at once, without a poll."""
        self._cycle_at = -math.inf
        self._nap.cancel()

    def reschedule(self) -> None:
        """Take up a new RMPOLLINTERVAL."""
        self._pace.poll_by(trio.current_time() + self._core.settings.server.poll_interval)
        self.wake()

    async def carry_out(self, prepare: Callable[[], Iterable[Decision]]) -> list[Outcome]:
        """Send decisions from outside a cycle, settle them, and return their outcomes.

        `prepare` is called when the loop is free, so that no report or cycle comes between deciding
        and sending. What it raises is raised here, as is a WikibridgeError if nothing can be sent.
        """
        if self._core.watching:
            raise WikibridgeError("under SERVERMODE TEST the daemon sends only queries")
        if self._problem:
            raise ManagerError(f"resource manager {self.name} is unreachable: {self._problem}")
        order = _Order(prepare)
        self._orders.append(order)
        self._nap.cancel()
        try:
            await order.done.wait()
        finally:
            if order in self._orders:
                self._orders.remove(order)
        if isinstance(order.result, Exception):
            raise order.result
        return order.result

    def answer_awaited(self, jobs: Container[str] | None) -> trio.Event | None:
        """The event of the answer, if a command is on its way for these jobs (None for any)."""
        sender = self._sender
        waits = any(jobs is None or decision.command.job in jobs for decision in sender.on_its_way)
        return sender.answered if waits else None

    def restart(self, settings: ManagerSettings) -> None:
        """Replace the adapter. What the scheduler knows of the manager stays."""
        self._settings, self._health.type = settings, settings.type
        self._vital_until = -math.inf
        self._leaving = True
        self._life.deadline = trio.current_time() + (STOP_GRACE if self._sender.on_its_way else 0)

    def fence(self) -> None:
        """Close the adapter at once, since another daemon may be about to lead."""
        if self.acts_abroad:
            self._leaving = True
            self._life.cancel()

    def stop(self) -> None:
        self._stopping = True
        self.restart(self._settings)

    async def run(self) -> None:
        """Return after `stop`. Raises UnfitManagerError."""
        failures = 0
        # Every task that the adapter starts inherits this, so each line that it logs has the name.
        structlog.contextvars.bind_contextvars(manager=self.name)
        try:
            self._update_state()
            while not self._stopping:
                if not self._core.store.leads:
                    await self._await_the_lead()
                    continue
                began, self._leaving = trio.current_time(), False
                self.acts_abroad = self._settings.type not in ON_ONE_HOST
                failure = await self._run_adapter()
                self.acts_abroad = self.opening = False
                if failure is None or self._leaving:
                    self._problem, self._health.state = "it is being reconnected", "starting"
                    self._update_state()
                    continue
                self._report_failure(failure)
                failures = 1 if trio.current_time() - began > STEADY else failures + 1
                with trio.CancelScope() as self._life:
                    await trio.sleep(retry_delay(failures, STEADY))
        finally:
            self.stopped.set()

    async def _await_the_lead(self) -> None:
        store, self.opening = self._core.store, True
        with trio.CancelScope() as self._life:
            while not store.leads:
                self._problem, self._health.state = store.problem or store.standby, "down"
                self._update_state()
                await store.news()
        self._problem, self._health.state = _NO_ANSWER_YET, "starting"
        self._update_state()

    async def _run_adapter(self) -> WikibridgeError | None:
        self._life, self._pace, self._first_report = trio.CancelScope(), Pace(), True
        try:
            adapter = Guard(self._open(self._settings), self._settings, self._life)
            self._core.scheduler.declare(self.name, adapter.capabilities)
        except Exception as error:
            return blame(error, self.name)
        with self._life:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(adapter.run)
                try:
                    await adapter.ready.wait()
                    self.adapter, self.opening = adapter, False
                    await self._serve(adapter)
                finally:
                    self.adapter, self._problem = None, self._problem or "its adapter has stopped"
                    while self._orders:
                        self._orders.popleft().done.set()
        return adapter.failure

    async def _serve(self, adapter: Guard) -> None:
        while True:
            try:
                await self._step(adapter)
            except UnfitManagerError:
                raise
            except Exception as error:
                self._rebuild(error)
            await self._wait(adapter)

    async def _step(self, adapter: Guard) -> None:
        await self._take_orders()
        now = trio.current_time()
        if now >= self._review_at:
            self._poll_to_confirm()
        if now >= self._pace.poll_at:
            await self._poll(adapter)
        elif now >= self._pace.news_at:
            await self._take_news(adapter)
        if self._problem:
            self._cycle_at = math.inf
        elif trio.current_time() >= self._cycle_at:
            await self._cycle(adapter)
        elif now >= self._annotator.due:
            await self._annotator.step(adapter)

    def _rebuild(self, error: Exception) -> None:
        """A bug may have left this cluster half changed. The other managers go on meanwhile."""
        now, (last, failures) = trio.current_time(), self._failed
        self._failed = now, 1 if now - last > 2 * STEADY else failures + 1
        delay = retry_delay(self._failed[1], STEADY)
        self._logger.error("scheduling failed", retry_in=delay, exc_info=error)
        self._core.scheduler.rebuild(self.name, error, self._core.now())
        self._problem = "the scheduler failed on its jobs, and will read them again; see the log"
        self._health.state, self._cycle_at = "down", math.inf
        self._health.rebuilds += 1
        self._pace.hold_off(now + delay)
        self._update_state()

    async def _wait(self, adapter: Guard) -> None:
        pace = self._pace
        notes_at = math.inf if self._problem else self._annotator.due
        deadline = min(pace.poll_at, pace.news_at, self._cycle_at, self._review_at, notes_at)
        if self._orders or self._leaving:
            return
        with trio.CancelScope(deadline=deadline) as self._nap:
            if pace.news_at < math.inf:
                await trio.sleep_forever()
            await adapter.changed()
            gathering = 0 if self._problem else self._core.settings.server.aggregation_time
            pace.news_at = trio.current_time() + gathering

    async def _take_orders(self) -> None:
        """This is also where the loop yields, and where it ends."""
        while True:
            if self._leaving:
                self._life.cancel()
            await trio.lowlevel.checkpoint()
            if not self._orders or self.adapter is None:
                return
            order = self._orders.popleft()
            try:
                await self._obey(self.adapter, order)
            finally:
                order.done.set()

    async def _obey(self, adapter: Guard, order: _Order) -> None:
        decisions: list[Decision] = []
        try:
            for decision in order.prepare():
                decisions.append(decision)
                if not len(decisions) % _DECISIONS_PER_TURN:
                    self._core.try_save()
                    await trio.lowlevel.cancel_shielded_checkpoint()
        except Exception as error:
            order.result = error
            if not isinstance(error, WikibridgeError):
                raise
        else:
            order.result = await self._send(adapter, decisions, trio.lowlevel.checkpoint)
            # Whoever gave the command will look at the queue next.
            self._pace.poll_by(max(trio.current_time(), self._pace.quiet_until))

    async def _send(
        self, adapter: Guard, decisions: Sequence[Decision], between: Callable[[], Awaitable[None]]
    ) -> list[Outcome]:
        outcomes = await self._sender.send(adapter, decisions, between)
        if any(
            type(decision.command) is not Start and outcome.status is Status.DONE
            for decision, outcome in zip(decisions, outcomes, strict=True)
        ):
            self._pace.follow_up(trio.current_time())
        if any(
            type(decision.command) is Start and outcome.status is Status.REFUSED
            for decision, outcome in zip(decisions, outcomes, strict=True)
            if not outcome.passing
        ):
            self._cycle_at = -math.inf  # The nodes are free for the next job.
        self._review_soon()
        return outcomes

    def _review_soon(self) -> None:
        self._review_at = min(self._review_at, trio.current_time() + REVIEW_DELAY)

    def _poll_to_confirm(self) -> None:
        """An unconfirmed start, or a missing job, holds its nodes until a poll settles it."""
        self._review_at = math.inf
        if not self._problem:
            due = self._core.scheduler.poll_due(self.name, self._wall_time(self._polled_at))
            if due is not None:
                self._pace.poll_by(trio.current_time() + due - self._core.time() + _CLOCK_MARGIN)

    def _wall_time(self, moment: float) -> int:
        """A moment on trio's clock, as the wall clock now has it."""
        return int(self._core.time() - (trio.current_time() - moment))

    async def _take_news(self, adapter: Guard) -> None:
        report = None if self._problem else adapter.pushed()
        if report is not None:
            self._pace.news_at = math.inf
            await self._apply(report, None)
        elif trio.current_time() >= self._pace.quiet_until:
            await self._poll(adapter)
        else:
            self._pace.news_at = self._pace.quiet_until

    async def _poll(self, adapter: Guard) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        core, health = self._core, self._health
        full = self._first_report or core.scheduler.wants_full_poll(self.name)
        began = trio.current_time()
        result = await adapter.poll(full=full)
        ended, answered = trio.current_time(), isinstance(result, Report)
        self._pace.polled(began, ended, core.settings.server.poll_interval, answered=answered)
        health.polls += 1
        health.poll_seconds = ended - began
        if not isinstance(result, Report):
            health.failed_polls += 1
            self._report_failure(result)
            return
        if self._problem:
            self._logger.info("manager up")
        await core.catch_up()
        if self._first_report:
            result = self._with_the_missing(result)
        self._problem, self._vital_until, self._first_report = "", -math.inf, False
        await self._apply(result, self._wall_time(began) if full else None)
        self._polled_at = began
        if core.scheduler.awaits_victims(self.name):
            self._pace.follow_up(ended, again=True)

    def _with_the_missing(self, report: Report) -> Report:
        """A new adapter cannot know what the one before it reported."""
        nodes, jobs = self._core.scheduler.known(self.name)
        return replace(
            report,
            gone_nodes=sorted(set(nodes).difference(node.name for node in report.nodes)),
            gone_jobs=sorted(set(jobs).difference(job.id for job in report.jobs)),
            reservations=report.reservations or (),
            class_limits=report.class_limits or (),
            quotas=report.quotas or (),
        )

    async def _apply(self, report: Report, full_poll_began: int | None) -> None:
        core = self._core
        await core.catch_up()
        now = self._health.last_report = core.now()
        core.scheduler.apply(self.name, report, now, full_poll_began, gradually=True)
        await core.catch_up()
        core.scheduler.check(self.name)
        if self._core.watching:
            self._watcher.forget(report)
        elif self.adapter and self.adapter.annotates:
            self._annotator.follow(report)
        self._review_soon()
        self._cycle_at = -math.inf

    async def _cycle(self, adapter: Guard) -> None:
        core, health = self._core, self._health
        await core.catch_up()
        core.scheduler.prepare(self.name, core.now())
        await core.catch_up()
        core.scheduler.check(self.name)
        self._cycle_at = math.inf
        if core.store.problem:
            core.try_save()
        self._update_state()
        began = trio.current_time()
        decisions = core.scheduler.decide(self.name, core.now())
        health.passes += 1
        health.pass_seconds = trio.current_time() - began
        if core.watching:
            self._watcher.tell(decisions)
        elif adapter.capabilities.starts_jobs:
            await adapter.order(core.scheduler.questions.order(self.name, core.now()))
        elif decisions:
            await self._send(adapter, decisions, self._take_orders)
        core.try_save()
        self._update_state()
        self._logger.debug("pass", decisions=len(decisions), seconds=round(health.pass_seconds, 6))
        self._annotator.cycle_ran()
        self._cycle_at = min(self._cycle_at, self._next_cycle())

    def _next_cycle(self) -> float:
        moment, clock = trio.current_time(), self._core.time()
        if self._health.state == "resting":
            return self._sender.backoff.until
        if self._core.store.problem:
            return moment + 1
        wakeup = self._core.scheduler.next_wakeup(self.name, int(clock))
        return math.inf if wakeup is None else moment + max(wakeup, int(clock) + 1) - clock

    def _report_failure(self, error: WikibridgeError) -> None:
        if isinstance(error, UnfitManagerError) and trio.current_time() < self._vital_until:
            raise UnfitManagerError(f"resource manager {self.name}: {error}")
        problem = str(error) or "it does not answer"
        if self._settings.direction == "IN" and self._problem == _NO_ANSWER_YET and self.adapter:
            self._logger.info("waiting for manager", problem=problem)
        elif without_figures(problem) != without_figures(self._problem):
            self._logger.error("manager down", problem=problem)
        self._problem, self._health.state = problem, "down"
        self._update_state()

    def _update_state(self) -> None:
        """Tell the scheduler why nothing can start, so that it is each waiting job's reason."""
        health, pause = self._health, self._sender.backoff
        problem = self._problem or self._core.store.problem
        if not problem and trio.current_time() < pause.until:
            problem = f"its starts keep failing, so none is tried for now: {pause.cause}"
            if health.state != "resting":
                self._logger.warning(
                    "backing off from manager", seconds=round(pause.score.delay, 1)
                )
            health.state = "resting"
        elif not self._problem:
            health.state = "up"
        if problem != health.problem:
            health.problem = problem
            self._core.scheduler.set_unreachable(self.name, problem)
