"""A whole daemon inside a trio test, on the test's clock, with a manager made of dictionaries."""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

import trio

from tests.support.memory_manager import MemoryManager
from wikibridge.adapters.registry import open_adapter
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import load_settings
from wikibridge.daemon.clock import Clock
from wikibridge.daemon.commands.table import handlers
from wikibridge.daemon.handlers import route
from wikibridge.daemon.preflight import preflight
from wikibridge.daemon.service import Daemon
from wikibridge.daemon.startup import open_core
from wikibridge.logs import Log
from wikibridge.model import Job, Node, Request, Start

EPOCH = 1_800_000_000


def clock():
    return EPOCH + trio.current_time()


@contextlib.asynccontextmanager
async def virtual_daemon(home, config, adapters=None, handlers=(), wall=clock):
    """`adapters` maps a manager's name to a function that makes its adapter.

    Leaving the block is like a crash: nothing more is stored or sent.
    """
    path = home / "maui.cfg"
    path.write_text(config)
    settings = load_settings(path)
    plugins = preflight(settings)
    opener = (lambda manager, _: adapters[manager.name]()) if adapters else open_adapter
    with open_core(settings, plugins, Log(), Clock(wall, trio.current_time)) as core:
        daemon = Daemon(core, plugins, lambda: load_settings(path), handlers, (), opener)
        async with trio.open_nursery() as nursery:
            await nursery.start(daemon.run)
            yield daemon
            nursery.cancel_scope.cancel()


async def ask(daemon, request, uid=0):
    """Make a client's request as any user, through all that lies behind the socket."""
    [handler] = [each for each in handlers() if each.request is type(request)]
    call = SimpleNamespace(uid=uid, host="", send=lambda _part: trio.lowlevel.checkpoint())

    async def at_once(function, *arguments, **_):
        """Virtual time would race ahead while a thread looked up the user's name."""
        no_thread.stop()
        return function(*arguments)

    no_thread = patch.object(trio.to_thread, "run_sync", at_once)
    no_thread.start()
    return await route(daemon, handler).answer(request, call)


class PuppetManager(MemoryManager):
    """Notes when it is asked what. `on_poll` and `on_execute` are awaited first, to misbehave.

    Calling it stands for opening a new adapter on the same manager.
    """

    def __init__(self, procs=2):
        super().__init__(nodes=0)
        self.truth.put_node(Node("n1", procs=procs))
        self.jobs = self.truth.jobs
        self.polls, self.sent = [], []
        self.opened = 0
        self._news = trio.Event()
        self.pushes = False
        self.outcome = None
        """What every command gets instead of being carried out."""
        self.on_poll = self.on_execute = trio.lowlevel.checkpoint

    def __call__(self):
        self.opened += 1
        old, self.truth = self.truth, Tracker()
        self.truth.list_nodes(old.nodes.values())
        self.truth.list_jobs(old.jobs.values())
        self.jobs = self.truth.jobs
        return self

    @property
    def started(self):
        return [command.job for _, command in self.sent if isinstance(command, Start)]

    async def changed(self):
        """Like a classic manager, it announces new jobs and not what it was told to do."""
        await self._news.wait()

    def add(self, name, tasks=1, **fields):
        usual = {"user": "alice", "wclimit": 3600, "queue_time": int(clock())}
        self.truth.put_job(Job(name, requests=(Request(tasks),), **usual | fields))
        self._news.set()

    async def poll(self, *, full=False):
        self.polls.append((trio.current_time(), full))
        await self.on_poll()
        self._news = trio.Event()
        return await super().poll()

    def pushed(self):
        if not self.pushes:
            return None
        self._news = trio.Event()
        return super().pushed()

    async def execute(self, commands):
        self.sent += [(trio.current_time(), command) for command in commands]
        await self.on_execute()
        return [self.outcome] * len(commands) if self.outcome else await super().execute(commands)
