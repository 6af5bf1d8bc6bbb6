"""A resource manager that dials the daemon and stays connected."""

from collections.abc import Mapping, Sequence

import structlog
import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.registry import Context
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.adapters.wiki.client.remote import RemoteAdapter, read_listing
from wikibridge.config import ManagerSettings, Settings
from wikibridge.model import Command, Outcome, Report, Status
from wikibridge.protocol.codec import decode_from_manager, decode_reply, encode
from wikibridge.protocol.errors import ProtocolError
from wikibridge.protocol.messages import GetJobs, GetNodes, UpdateJobs, UpdateNodes, outcome_of
from wikibridge.protocol.records import split_listing


class InboundAdapter(RemoteAdapter):
    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        super().__init__(manager)
        if context.listener is None or manager.key is None:
            raise UnfitManagerError("DIRECTION=IN needs a key and the daemon's SERVERPORT")
        if self._dialect.slurm:
            raise UnfitManagerError("Slurm's plugins cannot dial in: drop DIALECT= or DIRECTION=")
        self._listener, self._key = context.listener, manager.key
        self._logger = structlog.get_logger().bind(manager=manager.name)
        self._channel: Channel | None = None
        self._listed: Channel | None = None
        """The connection on which the mirrors were last filled."""
        self._reading = trio.StrictFIFOLock()
        self._push_lost = False
        self._bad_push = ""

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._listener.admit(self._manager.name, self._key.reveal(), self._attend)
        try:
            task_status.started()
            await trio.sleep_forever()
        finally:
            self._channel = None
            self._listener.revoke(self._manager.name)

    def pushed(self) -> Report | None:
        if not self._in_step() or self._jobs.overgrown or self._facts_offered != self._facts_held:
            return None
        self._clear_news()
        return self._tracker.take()

    def details(self) -> Mapping[str, object]:
        channel = self._channel
        peer = channel.peer if channel and not channel.closed else None
        return {"connection": "inbound", "peer": peer, **super().details()}

    def built_from(self, settings: Settings) -> object:
        return None

    def _in_step(self) -> bool:
        channel = self._channel
        return bool(channel and channel is self._listed and not (channel.closed or self._push_lost))

    async def _attend(self, channel: Channel) -> None:
        self._channel = channel
        self._logger.info("manager connected", peer=channel.peer)
        self._news.set()
        try:
            # The connection that this one replaces may be in the middle of a listing.
            async with self._reading:
                cause = await channel.serve(self._take_push)
            if channel is self._channel:
                self._logger.warning("manager disconnected", peer=channel.peer, cause=cause)
        finally:
            self._news.set()

    async def _take_push(self, payload: bytes) -> None:
        try:
            push = decode_from_manager(payload)
        except ProtocolError as error:
            # The frame was whole, so the connection stands; a full poll gets what was lost.
            if str(error) != self._bad_push:
                self._logger.warning("bad push ignored", cause=str(error))
            self._bad_push, self._push_lost = str(error), True
        else:
            if isinstance(push, UpdateJobs):
                await self._jobs.update(push.records, pushed=True)
            elif isinstance(push, UpdateNodes):
                await self._nodes.update(push.records, pushed=True)
        self._news.set()

    def _open_channel(self) -> Channel:
        if self._channel is None:
            raise ManagerError(f"it has not connected to port {self._listener.port} yet")
        return self._channel

    async def _refresh(self, *, full: bool) -> bool:
        channel, began = self._open_channel(), trio.current_time()
        full = full or not self._in_step()
        mirrors = (self._nodes, self._jobs)
        times = [mirror.ask(full=full) for mirror in mirrors]
        problems: list[Exception] = []
        understood: list[bool] = []

        async def take(index: int, payload: bytes) -> None:
            """Applied as it arrives, so that it cannot undo a push that came after it."""
            try:
                records = split_listing(read_listing(payload))
            except (ManagerError, ProtocolError) as error:
                problems.append(error)
            else:
                understood.append(await mirrors[index].take(records, times[index], began))

        self._listed, self._push_lost = channel, False
        try:
            queries = [encode(GetNodes(times[0])), encode(GetJobs(times[1]))]
            if None in await channel.ask(queries, self._manager.timeout, take):
                raise ManagerError(channel.closed)
            if problems:
                raise problems[0]
        except BaseException:
            self._listed = None
            raise
        return all(understood)

    async def _ask(self, payload: bytes) -> bytes:
        channel = self._open_channel()
        [reply] = await channel.ask([payload], self._manager.timeout)
        if reply is None:
            raise ManagerError(channel.closed)
        return reply

    async def _carry_out(self, commands: Sequence[Command]) -> list[Outcome]:
        try:
            channel = self._open_channel()
            if channel is not self._listed:
                raise ManagerError(
                    channel.closed or "it has reconnected, and has not been polled yet"
                )
            replies = await channel.ask(list(map(encode, commands)), self._manager.timeout)
        except (ManagerError, ProtocolError) as error:
            return [Outcome(Status.UNSENT, str(error))] * len(commands)
        lost = Outcome(Status.UNKNOWN, channel.closed)
        return [lost if reply is None else _read_outcome(reply) for reply in replies]


def _read_outcome(payload: bytes) -> Outcome:
    try:
        return outcome_of(decode_reply(payload))
    except ProtocolError as error:
        return Outcome(Status.UNKNOWN, str(error))
