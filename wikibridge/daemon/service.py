"""The daemon as a whole: its managers, its control socket, reloads and the stop."""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import structlog
import trio

from wikibridge.adapters.base import Adapter
from wikibridge.adapters.registry import Context, open_adapter
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.config import ManagerSettings, Settings, restart_changes
from wikibridge.config.parser.load import change_parameter, changed_lines
from wikibridge.control.messages import StandbyError, name_of
from wikibridge.control.server import Call, Route
from wikibridge.daemon.core import Core, direct_log
from wikibridge.daemon.database import shared_database
from wikibridge.daemon.handlers import Handler, route
from wikibridge.daemon.health import DaemonHealth, Health
from wikibridge.daemon.manager import ManagerLoop
from wikibridge.daemon.one_host import ON_ONE_HOST, one_host_warnings
from wikibridge.daemon.plugins import plugin_warnings
from wikibridge.daemon.preflight import MAY_SUSPEND, preflight
from wikibridge.daemon.remote import serve_commands
from wikibridge.daemon.shared_store import SharedStore
from wikibridge.daemon.standby import follow_lease
from wikibridge.errors import StoreError, WikibridgeError
from wikibridge.scheduler import Scheduler

START_UP = 60
"""After this many seconds, one unfit manager among several no longer ends the daemon."""
PRUNE_INTERVAL = 3600

Service = Callable[["Daemon", trio.TaskStatus[None]], Awaitable[None]]
"""Runs beside the managers until cancelled. A WikibridgeError before `started()` ends `serve`."""


class Daemon:
    def __init__(
        self,
        core: Core,
        plugins: Mapping[str, object],
        read_settings: Callable[[], Settings],
        handlers: Iterable[Handler[Any]] = (),
        services: Sequence[Service] = (),
        open_adapter: Callable[[ManagerSettings, Context], Adapter] = open_adapter,
        standby_services: Sequence[Service] = (),
    ) -> None:
        """`services` begin once the daemon has the state, and `standby_services` at once."""
        self.core = core
        self.managers: dict[str, ManagerLoop] = {}
        self.plugins = plugins
        self._read_settings = read_settings
        self._handlers = handlers
        self._services, self._standby_services = services, standby_services
        self._open_adapter = open_adapter
        self._listener = Listener.from_settings(core.settings)
        self._listener.leads = self._expects_agents
        self._routes: dict[str, Route[Any]] = {}
        self._since = core.now()
        self._reload_problem = ""
        self.statistics_problem = ""
        self.catching_up_until = -math.inf
        self._stopping = trio.Event()
        self._changing = trio.Lock()

    @property
    def settings(self) -> Settings:
        return self.core.settings

    @property
    def scheduler(self) -> Scheduler:
        return self.core.scheduler

    @property
    def knows_state(self) -> bool:
        """False until a standby has taken over. Till then its scheduler is an empty stand-in."""
        return not isinstance(self.core.store, SharedStore) or self.core.store.ready

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def health(self) -> DaemonHealth:
        return DaemonHealth(
            pid=os.getpid(),
            since=self._since,
            mode=self.settings.server.mode,
            paused=self.scheduler.paused,
            store_problem=self.core.store.problem,
            reload_problem=self._reload_problem,
            dropped_log_lines=self.core.log.dropped,
            managers=[loop.health() for loop in self.managers.values() if self.knows_state],
            standby=self.core.store.standby,
            warnings=[
                *filter(None, [self.statistics_problem]),
                *self._unmatched_settings(),
                *self.core.plugin_calls.failures(self.plugins.values()),
            ],
        )

    def wake(self) -> None:
        """Have every manager run a cycle."""
        for loop in self.managers.values():
            loop.wake()

    def stop(self) -> None:
        self._stopping.set()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`. A failure comes out inside an ExceptionGroup."""
        settings = self.settings
        async with trio.open_nursery() as self._nursery:
            self._build_routes()
            await self._nursery.start(self._listener.run)
            for service in self._standby_services:
                await self._nursery.start(self._run_service, service)
            if self.knows_state:
                await self.start_services()
            vital_for = START_UP if len(settings.managers) > 1 else math.inf
            for manager in settings.managers:
                self._add(manager, vital_for)
            await self._nursery.start(serve_commands, settings, self._listener, self._routes)
            if isinstance(self.core.store, SharedStore):
                self._nursery.start_soon(follow_lease, self, self.core.store)
            self._nursery.start_soon(self._prune)
            self._nursery.start_soon(self._check_against_nodes)
            task_status.started()
            await self._stopping.wait()
            async with self._changing:
                await self._stop_loops(list(self.managers.values()))
            self._nursery.cancel_scope.cancel()
        self.scheduler.flush(self.core.now())
        self.core.save()

    async def start_services(self) -> None:
        for service in self._services:
            await self._nursery.start(self._run_service, service)

    async def reload(self) -> Sequence[str]:
        """Read the files again and return their warnings. If it raises, nothing has changed."""
        logger = structlog.get_logger()
        try:
            settings = self._read_settings()
            await self.change(settings)
        except WikibridgeError as error:
            self._reload_problem = str(error)
            logger.error("reload refused; the old settings stay", problem=str(error))
            raise
        self._reload_problem = ""
        return self.announce("reloaded")

    async def inherit_settings(self, changed: Sequence[str]) -> None:
        """Take up what only the last leader was told: a reload, and the lines of `changeparam`."""
        try:
            stale = self._read_settings() != self.settings
        except WikibridgeError:
            stale = True  # The reload says why.
        if stale:
            with contextlib.suppress(WikibridgeError):
                await self.reload()
        if changed:
            logger = structlog.get_logger().bind(lines=changed)
            try:
                await self.change(change_parameter(self.settings, *changed))
            except WikibridgeError as error:
                logger.error("changeparam not carried over", problem=str(error))
            else:
                logger.info("changeparam carried over")

    async def change(self, settings: Settings) -> None:
        """Put other settings in force, or raise a WikibridgeError and keep the old."""
        async with self._changing:
            if fixed := restart_changes(self.settings, settings):
                raise WikibridgeError(f"changing {', '.join(fixed)} needs a restart")
            if self._stopping.is_set():
                raise WikibridgeError("the daemon is stopping")
            self._check_adapters(settings)
            running, calls = self.settings.managers, self.core.plugin_calls
            self.plugins = preflight(settings, self.plugins, running, calls)
            names = {manager.name for manager in settings.managers}
            with trio.CancelScope(shield=True):
                await self._stop_loops(
                    [it for it in self.managers.values() if it.name not in names]
                )
            self._adopt(settings)
            await self.core.catch_up()

    def announce(self, event: str) -> list[str]:
        """Log the settings that are in force, and return their warnings."""
        settings, logger = self.settings, structlog.get_logger()
        warnings = [
            *settings.warnings,
            *plugin_warnings(self.plugins),
            *one_host_warnings(settings),
            *self._unmatched_settings(),
        ]
        for warning in warnings:
            logger.warning("settings", problem=warning)
        managers = " ".join(f"{manager.name}({manager.type})" for manager in settings.managers)
        logger.info(event, config=settings.path, mode=settings.server.mode, managers=managers)
        return warnings

    def _unmatched_settings(self) -> list[str]:
        return self.scheduler.questions.unmatched_settings()

    async def _check_against_nodes(self) -> None:
        """At start-up no node is known, so `announce` cannot tell what matches none."""
        while not all(map(self.scheduler.has_reported, self.scheduler.clusters)):
            await trio.sleep(1)
        for warning in self._unmatched_settings():
            structlog.get_logger().warning("settings", problem=warning)

    def _check_adapters(self, settings: Settings) -> None:
        """No file says that a manager has proved to be Slurm or OpenPBS, but its adapter knows."""
        for manager in self.settings.managers:
            if manager in settings.managers and (adapter := self.managers[manager.name].adapter):
                with settings.blame(MAY_SUSPEND, "SUSPEND"):
                    adapter.check_settings(settings)

    def _adopt(self, settings: Settings) -> None:
        core, old = self.core, self.settings
        core.scheduler.configure(settings, core.now(), list(self.plugins.values()), gradually=True)
        core.settings = settings
        core.store.note_changed(changed_lines(settings))
        if isinstance(core.store, SharedStore) and (database := shared_database(settings.server)):
            core.store.use(database)
        if settings.log != old.log:
            direct_log(core.log, settings.log)
        self._build_routes()
        known = {manager.name for manager in old.managers}
        for manager in settings.managers:
            if manager.name not in known:
                self._add(manager, vital_for=0)
            else:
                adapter = self.managers[manager.name].adapter
                same = adapter and adapter.built_from(old) == adapter.built_from(settings)
                if not same or manager not in old.managers:
                    self.managers[manager.name].restart(manager)
            self.managers[manager.name].reschedule()
        self.managers = {each.name: self.managers[each.name] for each in settings.managers}

    def _add(self, manager: ManagerSettings, vital_for: float) -> None:
        loop = ManagerLoop(self.core, manager, self._open, vital_for=vital_for)
        self.managers[manager.name] = loop
        self._nursery.start_soon(loop.run, name=f"manager {manager.name}")

    def _open(self, manager: ManagerSettings) -> Adapter:
        context = Context(self.settings, Path(self.settings.server.state_dir), self._listener)
        if manager.type in ON_ONE_HOST:
            self.core.store.claim_queue(manager.name)
        adapter = self._open_adapter(manager, context)
        adapter.held_back = lambda: self.scheduler.questions.held_back(
            manager.name, self.core.now()
        )
        return adapter

    async def _stop_loops(self, loops: Sequence[ManagerLoop]) -> None:
        for loop in loops:
            loop.stop()
        for loop in loops:
            await loop.stopped.wait()

    async def _run_service(self, service: Service, task_status: trio.TaskStatus[None]) -> None:
        await service(self, task_status)

    def _expects_agents(self) -> bool:
        """Until the adapters have named them, an unknown agent is told to try again."""
        return self.core.store.leads and not any(each.opening for each in self.managers.values())

    def _build_routes(self) -> None:
        """A plugin adds requests by having `handlers`. It cannot replace a built-in one."""
        added: list[Handler[Any]] = []
        for name, plugin in self.plugins.items():
            try:
                added += [each for each in getattr(plugin, "handlers", ()) if name_of(each.request)]
            except Exception:
                structlog.get_logger().exception(
                    "plugin's handlers not loaded", plugin=name.split()[0]
                )
        self._routes.clear()
        for handler in (*added, *self._handlers):
            self._routes[name_of(handler.request)] = self._for_the_leader(route(self, handler))
        # This does not look up who asks, so that a slow directory service fails no health check.
        self._routes[name_of(Health)] = self._for_the_leader(Route(Health, self._answer_health))

    async def _answer_health(self, _request: Health, _call: Call) -> DaemonHealth:
        return self.health()

    def _for_the_leader(self, plain: Route[Any]) -> Route[Any]:
        """A standby tells only its health, and only its own host.

        A leader that has lost the database goes on answering, unless there is another to ask.
        """

        async def answer(request: Any, call: Call) -> object:
            # Just after a take-over the queue would seem empty, and every job unknown.
            while trio.current_time() < self.catching_up_until and plain.request is not Health:
                if all(map(self.scheduler.has_reported, self.managers)):
                    break
                await trio.sleep(0.05)
            store, has_others = self.core.store, len(self.settings.server.hosts) > 1
            if not store.leads and (has_others or not self.knows_state):
                if plain.request is not Health or call.host:
                    raise StandbyError(": ".join(filter(None, (store.standby, store.problem))))
            return await plain.answer(request, call)

        return Route(plain.request, answer)

    async def _prune(self) -> None:
        while True:
            await trio.sleep(1)
            keep = self.settings.server.history
            try:
                # A clock that has stepped forward may be wrong.
                before = self.core.now() - keep - max(self.core.clock.reading.stepped, 0)
                while keep and self.core.store.prune(before):
                    await trio.sleep(0.05)
            except StoreError as error:
                structlog.get_logger().error("history not pruned", problem=str(error))
            await trio.sleep(PRUNE_INTERVAL)
