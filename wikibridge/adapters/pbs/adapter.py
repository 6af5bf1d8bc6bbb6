"""The adapter itself, which ties reading, commands and wake-ups together."""

import time
from collections.abc import Mapping, Sequence

import structlog
import trio
from msgspec import Struct

from wikibridge.adapters.base import Adapter, ManagerError
from wikibridge.adapters.pbs.client import Client
from wikibridge.adapters.pbs.comments import Commenter
from wikibridge.adapters.pbs.control import Controller
from wikibridge.adapters.pbs.reader import Reader
from wikibridge.adapters.pbs.server import Server, check_flavour, meet_server
from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.adapters.pbs.wakeups import Alarm, listen_for_calls
from wikibridge.config import ManagerSettings, Settings
from wikibridge.model import Command, Outcome, Report, Status

log = structlog.get_logger()


class _Link(Struct, frozen=True):
    """What exists once the server has answered."""

    server: Server
    reader: Reader
    controller: Controller


class PbsAdapter(Adapter):
    _background: trio.Nursery

    def __init__(self, manager: ManagerSettings, settings: Settings) -> None:
        self._manager = manager
        self._settings = settings
        self._watching_only = settings.server.mode == "TEST"
        self.annotates = manager.comments and not self._watching_only
        self._client = Client(manager)
        self._commenter = Commenter(self._client)
        self._alarm = Alarm()
        self._link: _Link | None = None

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        try:
            server = await meet_server(self._client, self._settings)
        except ManagerError:
            server = None  # It may be starting too; each poll tries again and says why not.
        async with trio.open_nursery() as self._background:
            if server:
                self._link = self._connect(server)
            task_status.started()
            await self._commenter.run()

    async def poll(self, *, full: bool = False) -> Report:
        self._alarm.reset()
        if self._link is None:
            self._link = self._connect(await meet_server(self._client, self._settings))
        reader = self._link.reader
        await reader.refresh()
        self._link.controller.watch()
        self._await_edges(reader.site)
        report = reader.tracker.take()
        if self.annotates:
            self._commenter.follow(report, reader.listed)
        return report

    async def execute(self, commands: Sequence[Command]) -> list[Outcome]:
        if self._link is None:
            return [Outcome(Status.UNSENT, "PBS has not answered yet")] * len(commands)
        return await self._link.controller.execute(commands)

    async def changed(self) -> None:
        await self._alarm.wait()

    def details(self) -> Mapping[str, object]:
        if self._link is None:
            return {}
        server = self._link.server
        return {"flavour": server.flavour.name, "version": server.version, "server": server.host}

    def check_settings(self, settings: Settings) -> None:
        if self._link:
            check_flavour(self._link.server.flavour, settings)

    def _await_edges(self, site: PbsSite) -> None:
        """Ask for a poll just after the next reservation begins or ends."""
        now = time.time()
        periods = (each.periods[0] for each in site.reservations.values() if each.periods)
        if edges := [edge for each in periods for edge in (each.start, each.end) if edge + 1 > now]:
            self._alarm.ring(min(edges) + 1 - now)

    def _connect(self, server: Server) -> _Link:
        # While only watching, the port belongs to the scheduler that is still in charge.
        port = self._manager.event_port
        if port and server.flavour.calls_scheduler and not self._watching_only:
            self._background.start_soon(listen_for_calls, server.host, port, self._alarm)
            if not server.scheduling:
                log.warning(
                    "Torque announces no changes, so they are seen only at each poll; "
                    "run: qmgr -c 'set server scheduling = True'"
                )
        reader = Reader(server.flavour, server.log, self._settings)
        controller = Controller(
            server.flavour,
            reader,
            self._commenter,
            self._alarm,
            self._background,
            waits_for_starts=not self._manager.async_start,
        )
        return _Link(server, reader, controller)
