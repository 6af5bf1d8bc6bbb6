"""A whole daemon inside a trio test, on the test's clock, with a manager made of dictionaries."""

import contextlib

import trio
from msgspec.structs import replace

from wikibridge.adapters.base import Adapter
from wikibridge.adapters.registry import open_adapter
from wikibridge.adapters.tracker import Tracker
from wikibridge.config import load_settings
from wikibridge.daemon.preflight import preflight
from wikibridge.daemon.service import Daemon
from wikibridge.daemon.startup import open_core
from wikibridge.logs import Log
from wikibridge.model import DONE, Annotate, Cancel, Job, JobState, Node, Request, Start

EPOCH = 1_800_000_000


def clock():
    return EPOCH + trio.current_time()


@contextlib.asynccontextmanager
async def virtual_daemon(home, config, adapters=None, handlers=()):
    """`adapters` maps a manager's name to a function that makes its adapter.

    Leaving the block is like a crash: nothing more is stored or sent.
    """
    path = home / "maui.cfg"
    path.write_text(config)
    settings = load_settings(path)
    plugins = preflight(settings)
    opener = (lambda manager, _: adapters[manager.name]()) if adapters else open_adapter
    with open_core(settings, plugins, Log(), clock) as core:
        daemon = Daemon(core, plugins, lambda: load_settings(path), handlers, (), opener)
        async with trio.open_nursery() as nursery:
            await nursery.start(daemon.run)
            yield daemon
            nursery.cancel_scope.cancel()


class MemoryManager(Adapter):
    """Call it to get the adapter. `on_poll` and `on_execute` are awaited first, to misbehave."""

    def __init__(self, procs=2, pushes=False):
        self.nodes = {"n1": Node("n1", procs=procs)}
        self.jobs = {}
        self.polls, self.commands = [], []
        self.opened = 0
        self.pushes = pushes
        self.outcome = DONE
        self.on_poll = self.on_execute = trio.lowlevel.checkpoint
        self._news = trio.Event()

    def __call__(self):
        self.opened += 1
        self._tracker = Tracker()
        return self

    @property
    def started(self):
        return [command.job for _, command in self.commands if isinstance(command, Start)]

    def submit(self, name, tasks=1, announce=True, **fields):
        usual = {"user": "alice", "wclimit": 3600, "queue_time": int(clock())}
        self.jobs[name] = Job(name, requests=(Request(tasks),), **usual | fields)
        if announce:
            self._news.set()

    def finish(self, name, state=JobState.COMPLETED):
        self.jobs[name] = replace(self.jobs[name], state=state, completion_time=int(clock()))

    async def poll(self, *, full=False):
        self.polls.append((trio.current_time(), full))
        await self.on_poll()
        return self._report()

    async def changed(self):
        await self._news.wait()

    def pushed(self):
        return self._report() if self.pushes else None

    async def execute(self, commands):
        self.commands += [(trio.current_time(), command) for command in commands]
        await self.on_execute()
        for command in commands if self.outcome is DONE else ():
            if isinstance(command, Start):
                running = {"placement": command.placement, "start_time": int(clock())}
                job = self.jobs[command.job]
                self.jobs[job.id] = replace(job, state=JobState.RUNNING, **running)
            elif isinstance(command, Cancel):
                self.finish(command.job, JobState.REMOVED)
            else:
                assert isinstance(command, Annotate)
        return [self.outcome] * len(commands)

    def _report(self):
        self._news = trio.Event()
        self._tracker.list_nodes(self.nodes.values())
        self._tracker.list_jobs(self.jobs.values())
        return self._tracker.take()
