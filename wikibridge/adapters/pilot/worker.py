"""A pilot worker: dials the daemon, runs what it is sent, and dials again if the line drops."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Ended, Launch, Signal
from wikibridge.adapters.local.runner import Runner
from wikibridge.adapters.local.supervisor_link import bare_python
from wikibridge.adapters.local.workers import visible_gpus
from wikibridge.adapters.pilot import cleanup, messages
from wikibridge.adapters.pilot.address import trusting
from wikibridge.adapters.pilot.messages import Ping, Ready, Run, Stored, Ticket, Unreported
from wikibridge.adapters.wiki.agent.dial import dial
from wikibridge.net.backoff import backoff
from wikibridge.net.link import Link

SIGNAL_DELAY = 1.0
"""Seconds to hold back the end of a job that a signal hit, in case it was meant for the block."""
IDLE_PATIENCE = 30
"""Seconds for which it looks for the daemon when it has neither jobs nor results."""
LONGEST_PAUSE = 2

_SITE_VARIABLES = (b"SLURM_", b"PBS_", b"_CONDOR_", b"CUDA_VISIBLE_DEVICES", b"TMPDIR")

Connect = Callable[[], AbstractAsyncContextManager[Link]]


async def work(ticket: Ticket, ticket_file: Path) -> str:
    """Return why it stopped, once its jobs are gone. Raises ManagerError if it never connects."""
    name = f"{ticket.block}.{secrets.token_hex(5)}"
    tls = trusting(ticket.certificate) if ticket.certificate else None
    connect = partial(dial, ticket.host, ticket.port, name, ticket.key, tls=tls)
    with (
        _folder_with_cleanup(name) as (folder, start_lock),
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
    ):
        async with trio.open_nursery() as nursery:
            session = WorkerSession(name, ticket, nursery, folder, start_lock)
            nursery.start_soon(session.stay_in_touch, connect, ticket_file)

            async def leave_on_signal() -> None:
                session.leave(f"it received {signal.Signals(await anext(signals)).name}")

            nursery.start_soon(leave_on_signal)
            cause = await session.over()
            nursery.cancel_scope.cancel()
    if session.unreachable:
        raise ManagerError(cause)
    return cause


class WorkerSession:
    """A worker's life. The jobs that it ends by leaving are never reported.

    It keeps each result until the pool has stored it. Whenever it cannot tell the pool, it also
    prints the result in the block's log, where the pool looks before it runs a job again.
    Until one of these is done, the run's record stays for `cleanup` to print.
    """

    def __init__(
        self, name: str, ticket: Ticket, nursery: trio.Nursery, folder: Path, start_lock: int
    ) -> None:
        self.unreachable = False
        """Its first call failed."""
        self._name, self._ticket, self._nursery = name, ticket, nursery
        site = {key: text for key, text in os.environb.items() if key.startswith(_SITE_VARIABLES)}
        self._runner = Runner(nursery, folder, start_lock, self._on_end, site)
        self._link: Link | None = None
        self._born = self._last_heard = trio.current_time()
        self._running: set[Run] = set()
        self._results: dict[Run, tuple[Ended, float]] = {}
        self._unsent: list[Ended] = []
        self._logged: set[Run] = set()
        self._cause = ""
        self._leaving = trio.Event()
        self._listening = trio.CancelScope()

    def leave(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._leaving.set()
        self._listening.cancel()

    async def over(self) -> str:
        """Wait until it must leave, and end its jobs."""
        patience, end = self._ticket.patience, self._born + self._ticket.seconds
        while not self._cause:
            with trio.move_on_at(min(end, self._last_heard + patience)):
                await self._leaving.wait()
            if trio.current_time() >= end:
                self.leave("its block's time is up")
            elif trio.current_time() >= self._last_heard + patience:
                self.leave(f"the daemon was out of reach for {patience} s")
        self._hang_up()
        await self._runner.stop_all(messages.LEAVING_GRACE)
        return self._cause

    async def stay_in_touch(self, connect: Connect, ticket_file: Path) -> None:
        connected, failures = False, 0
        with self._listening:
            while True:
                try:
                    async with connect() as link:
                        connected, failures = True, 0
                        await self._serve(link)
                except ManagerError as error:
                    self._hang_up()
                    away = trio.current_time() - self._last_heard
                    self.unreachable = not connected
                    if not connected or (away > IDLE_PATIENCE and not self._holds_work()):
                        self.leave(str(error))
                failures += 1
                await trio.sleep(backoff(failures, 0.05, LONGEST_PAUSE))
                if _is_removed(ticket_file):
                    self.leave("its block was released")

    def _holds_work(self) -> bool:
        return bool(self._running or self._results)

    async def _serve(self, link: Link) -> None:
        """Raises ManagerError, sooner or later."""
        now = trio.current_time()
        results = [replace(it, seconds_ago=int(now - at)) for it, at in self._results.values()]
        host, age = socket.gethostname(), now - self._born
        ready = Ready(host, age, visible_gpus(), sorted(self._running), results)
        self._link = link
        await link.send([messages.encode(ready)])
        with trio.move_on_after(messages.WORKER_SILENCE) as silence:
            while True:
                await self._take_orders(link)
                silence.relative_deadline = messages.WORKER_SILENCE
        raise ManagerError(f"the daemon was silent for {messages.WORKER_SILENCE} s")

    async def _take_orders(self, link: Link) -> None:
        payloads = await link.receive()
        self._last_heard = trio.current_time()
        for payload in () if self._cause else payloads:
            match order := messages.decode(payload, messages.ToWorker):
                case Launch():
                    # A queue that was restored from a backup may repeat a run's name.
                    self._forget(run := (order.job, order.attempt))
                    self._running.add(run)
                    self._runner.obey(order)
                case Signal():
                    self._runner.obey(order)
                case Stored(runs):
                    for run in runs:
                        self._forget(run)
                case Ping():
                    await link.send([messages.ACKNOWLEDGED])

    def _forget(self, run: Run) -> None:
        if self._results.pop(run, None):
            self._runner.forget(*run)
            self._logged.discard(run)

    def _hang_up(self) -> None:
        self._link = None
        for run, (ended, at) in self._results.items():
            if run not in self._logged:
                end_time = round(time.time() - (trio.current_time() - at))
                line = messages.log_line(Unreported(self._name, end_time, ended))
                # One write each, as the workers of a block share the log.
                with contextlib.suppress(OSError):
                    os.write(1, f"\n{line}\n".encode())
                    self._logged.add(run)
                    self._runner.forget(*run)

    def _on_end(self, ended: Ended) -> None:
        if ended.signalled:
            self._nursery.start_soon(self._report_if_staying, ended)
        else:
            self._report(ended)

    async def _report_if_staying(self, ended: Ended) -> None:
        # A batch system that ends a block signals all its processes, in no particular order.
        await trio.sleep(SIGNAL_DELAY)
        if not self._cause:
            self._report(ended)

    def _report(self, ended: Ended) -> None:
        self._running.discard((ended.job, ended.attempt))
        self._results[ended.job, ended.attempt] = ended, trio.current_time()
        if self._link:
            if not self._unsent:
                self._nursery.start_soon(self._push, self._link)
            self._unsent.append(ended)
        else:
            self._hang_up()

    async def _push(self, link: Link) -> None:
        """Ends that are heard together go together, and cost the daemon one scheduling cycle."""
        ends, self._unsent = self._unsent, []
        with contextlib.suppress(ManagerError):
            await link.send(map(messages.encode, ends))


def _is_removed(path: Path) -> bool:
    """A file server that does not answer has removed nothing."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


@contextlib.contextmanager
def _folder_with_cleanup(worker: str) -> Iterator[tuple[Path, int]]:
    """A folder for the records of runs, whose jobs die with this process however it dies.

    They are killed once every copy of the descriptor is closed.
    """
    folder = tempfile.mkdtemp(prefix="wikibridge-worker-")
    command, environment = bare_python(cleanup, folder, worker, messages.LOG_MARK)
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=folder,
        start_new_session=True,
    ) as process:
        assert process.stdin
        yield Path(folder), process.stdin.fileno()
