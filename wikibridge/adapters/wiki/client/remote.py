"""What the classic and the inbound adapter share: the view of a manager at the far end."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import msgspec
import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter, ManagerError
from wikibridge.adapters.tracker import Tracker
from wikibridge.adapters.wiki import facts
from wikibridge.adapters.wiki.client.mirror import JobMirror, NodeMirror
from wikibridge.config import ManagerSettings
from wikibridge.model import (
    Capabilities,
    Command,
    Job,
    JobState,
    Node,
    Outcome,
    Report,
    Start,
    Status,
)
from wikibridge.protocol.codec import decode_reply, listing_of
from wikibridge.protocol.dialects import dialect_named
from wikibridge.protocol.errors import ProtocolError
from wikibridge.text import printable

SHOWN_PROBLEMS = 20
SHOWN_CAUSE = 500


class RemoteAdapter(Adapter):
    capabilities = Capabilities(lagging=True)

    def __init__(self, manager: ManagerSettings) -> None:
        self._manager = manager
        self._dialect = dialect_named(manager.dialect or "standard")
        self._tracker = Tracker()
        self._nodes = NodeMirror(manager.name, self._tracker, self._read_node)
        self._jobs = JobMirror(manager.name, self._tracker, self._read_job)
        self._news = trio.Event()
        self._started: list[str] = []
        self._facts_held = self._facts_offered = ""

    @abstractmethod
    async def _refresh(self, *, full: bool) -> bool:
        """Bring the mirrors up to date. Return False if only a full poll can."""

    @abstractmethod
    async def _ask(self, payload: bytes) -> bytes:
        """Raises ManagerError."""

    @abstractmethod
    async def _carry_out(self, commands: Sequence[Command]) -> list[Outcome]: ...

    async def poll(self, *, full: bool = False) -> Report:
        self._clear_news()
        try:
            if not await self._refresh(full=full):
                await self._refresh(full=True)
            if self._facts_offered != self._facts_held:
                await self._fetch_facts()
        except BaseException as error:
            self._poll_in_full_next()
            if isinstance(error, ProtocolError):
                raise ManagerError(f"its reply cannot be used: {error}") from None
            raise
        self._check_starts()
        return self._tracker.take()

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        outcomes = await self._carry_out(commands)
        for command, outcome in zip(commands, outcomes, strict=True):
            if type(command) is Start:
                if outcome.status is Status.DONE:
                    self._started.append(command.job)
                else:
                    self._poll_in_full_next()
        return outcomes

    async def changed(self) -> None:
        await self._news.wait()

    def details(self) -> Mapping[str, object]:
        problems = [
            f"{mirror.fields.kind} {name or '(no id)'}: {cause}"
            for mirror in (self._nodes, self._jobs)
            for name, cause in mirror.problems.items()
        ]
        return {
            "dialect": self._dialect.name,
            "records_set_aside": len(problems),
            "set_aside": problems[:SHOWN_PROBLEMS],
        }

    def _clear_news(self) -> None:
        if self._news.is_set():
            self._news = trio.Event()

    def _poll_in_full_next(self) -> None:
        self._nodes.cursor.invalidate()
        self._jobs.cursor.invalidate()

    def _check_starts(self) -> None:
        """A start that no poll shows means that the manager's filter hides changes."""
        jobs = map(self._tracker.jobs.get, self._started)
        if any(job and job.state is JobState.IDLE for job in jobs):
            self._poll_in_full_next()
        self._started.clear()

    def _read_job(self, record: bytes) -> Sequence[Job]:
        return (self._dialect.parse_job(record),)

    def _read_node(self, record: bytes) -> Sequence[Node]:
        nodes = self._dialect.parse_nodes(record)
        if len(nodes) != 1:
            return nodes
        [node] = nodes
        marked = bool(node.extra) and node.extra[-1][0] == facts.MARK
        if node.state.usable or marked:
            self._facts_offered = node.extra[-1][1] if marked else ""
        return (replace(node, extra=node.extra[:-1]) if marked else node,)

    async def _fetch_facts(self) -> None:
        offered, known = self._facts_offered, facts.Facts()
        if offered:
            data = read_listing(await self._ask(facts.REQUEST))
            try:
                known = msgspec.json.decode(data, type=facts.Facts)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise ManagerError(f"its reply to GETFACTS cannot be read: {error}") from None
        self.annotates = known.annotates
        self._tracker.list_reservations(known.reservations)
        self._tracker.list_class_limits(known.class_limits)
        self._tracker.list_quotas(known.quotas)
        self._facts_held = offered


def read_listing(payload: bytes) -> bytes:
    """The data that answers a query. Raises ManagerError or ProtocolError."""
    reply = decode_reply(payload)
    if not reply.ok:
        raise ManagerError(f"it answers {reply.code}: {printable(reply.text[:SHOWN_CAUSE])}")
    return listing_of(reply)
