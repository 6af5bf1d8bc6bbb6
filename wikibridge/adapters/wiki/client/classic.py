"""A resource manager that the daemon dials, once for each request, as Maui does."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import structlog
import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.registry import Context
from wikibridge.adapters.wiki.client.dialler import Dialler, SilenceError, UnsentError
from wikibridge.adapters.wiki.client.remote import RemoteAdapter, read_listing
from wikibridge.adapters.wiki.slurm.quirks import SlurmQuirks, check_policy
from wikibridge.config import ManagerSettings, Settings
from wikibridge.model import Command, Job, Outcome, Start, Status
from wikibridge.net.event_port import listen_for_events
from wikibridge.protocol.codec import decode_reply, encode
from wikibridge.protocol.dialects import WIKI, Dialect, recognise
from wikibridge.protocol.errors import LocalProtocolError, ProtocolError
from wikibridge.protocol.messages import GetJobs, GetNodes, outcome_of

WIKI_GRACE = 10
UNRECOGNISED_GRACE = 1


class ClassicAdapter(RemoteAdapter):
    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        super().__init__(manager)
        self._context = context
        self._dialler = Dialler(manager)
        self._settled = bool(manager.dialect)

    @cached_property
    def _slurm(self) -> SlurmQuirks:
        return SlurmQuirks(self._manager, self._context, self._tracker, self._list)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        check_policy(self._dialect, self._context.settings)
        port, dialler = self._manager.event_port, self._dialler
        events = partial(listen_for_events, from_anywhere=self._manager.allow_insecure)
        try:
            async with trio.open_nursery() as nursery:
                # While only watching, the port belongs to the scheduler that is still in charge.
                if port and self._context.settings.server.mode != "TEST":
                    await nursery.start(events, dialler.local_address, port, self._wake)
                task_status.started()
                await dialler.draining.run()
        finally:
            await dialler.draining.finish(self._grace())

    def details(self) -> Mapping[str, object]:
        return {"connection": "classic", "peer": self._dialler.where, **super().details()}

    def check_settings(self, settings: Settings) -> None:
        check_policy(self._dialect, settings)

    def _wake(self) -> None:
        self._news.set()

    def _grace(self) -> float:
        """How long a stop waits for a reply, lest hanging up wedge sched/wiki."""
        if self._dialect is WIKI:
            return WIKI_GRACE
        return 0 if self._settled or self._dialect.slurm else UNRECOGNISED_GRACE

    async def _ask(self, payload: bytes) -> bytes:
        return (await self._dialler.ask(payload)).payload

    async def _list(self, query: GetJobs) -> bytes:
        return read_listing(await self._ask(encode(query)))

    async def _fetch(self, query: GetNodes | GetJobs) -> tuple[bytes, int | None, bool]:
        envelope = await self._dialler.ask(encode(query))
        return read_listing(envelope.payload), envelope.time, envelope.terminated

    async def _refresh(self, *, full: bool) -> bool:
        try:
            return await self._read_listings(full=full or self._dialect.slurm or not self._settled)
        except (ManagerError, ProtocolError):
            # It may come back as another kind of manager.
            self._settled = bool(self._manager.dialect)
            raise

    async def _read_listings(self, *, full: bool) -> bool:
        began = trio.current_time()
        node_time, job_time = (each.ask(full=full) for each in (self._nodes, self._jobs))
        node_data, node_stamp, terminated = await self._fetch(GetNodes(node_time))
        job_data, job_stamp, _ = await self._fetch(GetJobs(job_time))
        if not self._settled:
            dialect, self._settled = recognise(node_data, job_data, terminated)
            self._adopt(dialect)
        check_policy(self._dialect, self._context.settings)
        nodes = self._dialect.split_nodes(node_data)
        if self._dialect.slurm:
            jobs = await self._slurm.split_jobs(job_data)
            if await self._slurm.holds.read():
                self._jobs.reread()
        else:
            jobs = self._dialect.split_jobs(job_data)
        del node_data, job_data
        understood = await self._nodes.take(nodes, node_time, began, node_stamp)
        understood &= await self._jobs.take(jobs, job_time, began, job_stamp)
        if self._dialect.slurm:
            self._slurm.polled()
            if self._dialect is WIKI and self._slurm.learn_sharing():
                self._jobs.reread()
                await self._jobs.take(jobs, job_time, began, job_stamp)
        return understood

    def _adopt(self, dialect: Dialect) -> None:
        if dialect is not self._dialect:
            logger = structlog.get_logger()
            logger.info("dialect recognised", manager=self._manager.name, dialect=dialect.name)
            self._dialect = dialect
            self._nodes.reread()
            self._jobs.reread()

    def _read_job(self, record: bytes) -> Sequence[Job]:
        job = self._dialect.parse_job(record)
        return (self._slurm.amend(job) if self._dialect.slurm else job,)

    async def _carry_out(self, commands: Sequence[Command]) -> list[Outcome]:
        """Whatever holds one command back holds back the rest, which keeps them in order."""
        outcomes: list[Outcome] = []
        send = self._send_to_slurm if self._dialect.slurm else self._send
        for command in commands:
            try:
                outcomes.append(await send(command))
            except UnsentError as error:
                outcomes.append(Outcome(Status.UNSENT, str(error)))
            except SilenceError as error:
                outcomes += Outcome(Status.UNKNOWN, str(error)), Outcome(Status.UNSENT, str(error))
            except LocalProtocolError as error:
                outcomes.append(Outcome(Status.REFUSED, str(error)))
            except (ManagerError, ProtocolError) as error:
                outcomes.append(Outcome(Status.UNKNOWN, str(error)))
            if outcomes[-1].status is Status.UNSENT:
                break
        return (outcomes + outcomes[-1:] * (len(commands) - len(outcomes)))[: len(commands)]

    async def _send(self, command: Command) -> Outcome:
        return outcome_of(decode_reply(await self._ask(encode(command))))

    async def _send_to_slurm(self, command: Command) -> Outcome:
        if hazard := self._dialect.hazard(command):
            return Outcome(Status.REFUSED, hazard)
        prepared = self._slurm.prepare(command)
        # Slurm sends no event for what it is told to do, and may do more than that.
        self._wake()
        if isinstance(prepared, Outcome):
            return prepared
        if not isinstance(prepared, Start):
            return await self._send(prepared)
        return await self._slurm.judge(prepared, decode_reply(await self._ask(encode(prepared))))
