"""Answers Wiki requests with any adapter, whichever connection they came by."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import groupby

import msgspec
import structlog
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.adapters.batches import BatchSize
from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki import facts
from wikibridge.adapters.wiki.agent.records import RecordTable
from wikibridge.model import Annotate, Command, JobState, NodeState, Outcome, Report, Status
from wikibridge.protocol.codec import decode_request, encode
from wikibridge.protocol.errors import Code, RemoteProtocolError
from wikibridge.protocol.jobs import format_job
from wikibridge.protocol.messages import (
    GetJobs,
    GetNodes,
    Reply,
    Request,
    UpdateJobs,
    UpdateNodes,
    reply_for,
)
from wikibridge.protocol.nodes import format_node
from wikibridge.protocol.records import join_listing

FIRST_BATCH = 32
SAME_POLL_SECONDS = 1
KEPT_SECONDS = 300
POLL_GAP = 0.1

Send = Callable[[Sequence[bytes]], Awaitable[None]]


class Service:
    """Its lock keeps the adapter to one call at a time, and pushes in order with replies."""

    def __init__(self, adapter: Adapter) -> None:
        self.push: Send | None = None
        """Where changes go as they happen."""
        self._adapter = adapter
        self._lock = trio.StrictFIFOLock()
        self._view = Tracker()
        self._nodes, self._jobs = RecordTable(), RecordTable()
        self._facts = facts.Facts()
        self._batch = BatchSize(FIRST_BATCH)
        self._jobs_fresh_until = float("-inf")
        self._polled_in_full = False
        self._problem = ""
        self._commanded: dict[str, JobState] = {}
        """The jobs whose commands have yet to show, each with its state before."""
        self._command_shown = False

    async def start(self, nursery: trio.Nursery) -> None:
        """Run the adapter in this nursery. Raises UnfitManagerError."""
        await nursery.start(self._adapter.run)
        await self._poll(full=True, starting=True)
        nursery.start_soon(self._follow)

    async def answer(self, payloads: Sequence[bytes], send: Send) -> None:
        """Send a reply to each request, in order."""
        async with self._lock:
            for are_commands, run in groupby(map(self._read, payloads), key=_is_command):
                requests = list(run)
                if are_commands:
                    await self._execute([r for r in requests if isinstance(r, Command)], send)
                else:
                    for request in requests:
                        await send([encode(await self._query(request))])
            await self._push()

    def _read(self, payload: bytes) -> Request | Reply:
        """Return the request, or its reply if the adapter has no part in that."""
        if payload == facts.REQUEST:
            return Reply(data=msgspec.json.encode(self._facts))
        try:
            request = decode_request(payload)
        except RemoteProtocolError as error:
            return Reply(error.code, str(error))
        if isinstance(request, Annotate) and not self._adapter.annotates:
            return Reply(Code.UNSUPPORTED, "this resource manager keeps no notes")
        return request

    async def _query(self, request: Request | Reply) -> Reply:
        if isinstance(request, Reply):
            return request
        if not isinstance(request, GetNodes | GetJobs):
            return Reply(Code.UNSUPPORTED, "this command is not supported")
        full, for_jobs = not request.since, isinstance(request, GetJobs)
        # One poll of the adapter serves a GETNODES and the GETJOBS that follows it.
        fresh = trio.current_time() < self._jobs_fresh_until and self._polled_in_full >= full
        self._jobs_fresh_until = float("-inf")
        if not (for_jobs and fresh):
            await self._poll(full=full)
        # A query spares the push of what it lists, but what a command did is always pushed.
        if self._command_shown:
            await self._push()
        if not for_jobs:
            self._jobs_fresh_until = trio.current_time() + SAME_POLL_SECONDS
        if self._problem:
            return Reply(Code.FAILED, self._problem)
        records = (self._jobs if for_jobs else self._nodes).query(request.since, request.ids)
        return Reply(data=join_listing(records))

    async def _execute(self, commands: Sequence[Command], send: Send) -> None:
        self._jobs_fresh_until = float("-inf")
        done = 0
        while done < len(commands):
            batch, began = commands[done : done + self._batch.size], trio.current_time()
            outcomes = await self._adapter.execute(batch)
            self._batch.learn(len(batch), trio.current_time() - began)
            outcomes = [*map(self._note, batch, outcomes)]
            done += len(batch)
            if outcomes[-1].status is Status.UNSENT:
                # Later commands must not overtake one that was held back.
                outcomes += outcomes[-1:] * (len(commands) - done)
                done = len(commands)
            await send([encode(reply_for(outcome)) for outcome in outcomes])

    def _note(self, command: Command, outcome: Outcome) -> Outcome:
        """Remember a command that is done, and do not have one for a finished job tried again."""
        job = self._view.jobs.get(command.job)
        if job and job.state.finished:
            return replace(outcome, passing=False)
        if job and outcome.status is Status.DONE and not isinstance(command, Annotate):
            self._commanded[job.id] = job.state
        return outcome

    async def _follow(self) -> None:
        while True:
            await self._adapter.changed()
            began = trio.current_time()
            async with self._lock:
                report = self._adapter.pushed()
                if report is None:
                    await self._poll(full=False)
                else:
                    self._take(report)
                await self._push()
            if report is None:
                await trio.sleep(max(POLL_GAP, trio.current_time() - began))

    async def _poll(self, *, full: bool, starting: bool = False) -> None:
        try:
            self._take(await self._adapter.poll(full=full))
        except (ManagerError, UnfitManagerError) as error:
            if starting and isinstance(error, UnfitManagerError):
                raise
            if str(error) != self._problem:
                structlog.get_logger().error("manager down", problem=str(error))
            self._problem = str(error) or "it does not answer"
        else:
            if self._problem:
                structlog.get_logger().info("manager up")
            self._problem, self._polled_in_full = "", full

    def _take(self, report: Report) -> None:
        view, now = self._view, self._jobs.now()
        for job in report.jobs:
            self._jobs.put(job.id, format_job(job, now))
            if self._commanded.get(job.id, job.state) is not job.state:
                self._command_shown = bool(self._commanded.pop(job.id))
        for last in filter(None, map(view.jobs.get, report.gone_jobs)):
            self._command_shown |= bool(self._commanded.pop(last.id, None))
            ended = last if last.state.finished else replace(last, state=JobState.REMOVED)
            # The protocol keeps a finished job listed for five minutes, and some managers do not.
            recent = last.state.finished and now - last.completion_time < KEPT_SECONDS
            self._jobs.drop(last.id, format_job(ended, now), listed=recent)
        now = self._nodes.now()
        for node in filter(None, map(view.nodes.get, report.gone_nodes)):
            self._nodes.drop(node.name, format_node(replace(node, state=NodeState.DOWN), now))
        view.apply(report)
        view.take()
        told = self._facts
        self._facts = facts.Facts(
            self._adapter.annotates, view.reservations, view.class_limits, view.quotas
        )
        nodes = [node.name for node in report.nodes] if told == self._facts else view.nodes
        self._write_nodes(nodes, now)

    def _write_nodes(self, names: Iterable[str], now: int) -> None:
        digest = self._facts.digest if names else ""
        mark = ((facts.MARK, digest),) if digest else ()
        for node in filter(None, map(self._view.nodes.get, names)):
            self._nodes.put(node.name, format_node(replace(node, extra=node.extra + mark), now))

    async def _push(self) -> None:
        self._command_shown = False
        if self.push:
            pushes = UpdateNodes(self._nodes.take_unsent()), UpdateJobs(self._jobs.take_unsent())
            if payloads := [encode(push) for push in pushes if push.records]:
                await self.push(payloads)


def _is_command(request: Request | Reply) -> bool:
    return isinstance(request, Command)
