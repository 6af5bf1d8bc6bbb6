"""A resource manager that the daemon dials, once for each request, as Maui does."""

from collections.abc import Mapping, Sequence

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.registry import Context
from wikibridge.adapters.wiki.dialler import Dialler, SilenceError, UnsentError
from wikibridge.adapters.wiki.events import listen_for_events
from wikibridge.adapters.wiki.remote import RemoteAdapter, read_outcome
from wikibridge.config import ManagerSettings
from wikibridge.model import Command, Outcome, Status
from wikibridge.protocol.codec import decode_reply, encode, listing_of
from wikibridge.protocol.errors import ProtocolError
from wikibridge.protocol.messages import GetJobs, GetNodes
from wikibridge.protocol.records import split_listing


class ClassicAdapter(RemoteAdapter):
    def __init__(self, manager: ManagerSettings, context: Context) -> None:
        super().__init__(manager)
        self._dialler = Dialler(manager)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        manager = self._manager
        if not manager.event_port:
            return await super().run(task_status=task_status)
        return await listen_for_events(
            manager.name,
            self._dialler.local_address,
            manager.event_port,
            lambda: self._news.set(),
            task_status=task_status,
        )

    def details(self) -> Mapping[str, object]:
        return {"connection": "classic", "peer": self._dialler.where, **super().details()}

    async def _refresh(self, *, full: bool) -> bool:
        understood = True
        for mirror, query in ((self._nodes, GetNodes), (self._jobs, GetJobs)):
            since, began = mirror.cursor.since(full=full), trio.current_time()
            envelope = await self._dialler.ask(encode(query(since)))
            records = split_listing(listing_of(decode_reply(envelope.payload)))
            understood &= mirror.take(records, since, began, envelope.time)
        return understood

    async def _ask(self, payload: bytes) -> bytes:
        return (await self._dialler.ask(payload)).payload

    async def _carry_out(self, commands: Sequence[Command]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for command in commands:
            try:
                outcomes.append(read_outcome(await self._ask(encode(command))))
            except (UnsentError, SilenceError) as error:
                if isinstance(error, SilenceError):
                    outcomes.append(Outcome(Status.UNKNOWN, str(error)))
                unsent = Outcome(Status.UNSENT, str(error))
                return outcomes + [unsent] * (len(commands) - len(outcomes))
            except ManagerError as error:
                outcomes.append(Outcome(Status.UNKNOWN, str(error)))
            except ProtocolError as error:
                outcomes.append(Outcome(Status.REFUSED, str(error)))
        return outcomes
