"""A pilot worker: dials the daemon, and runs what it is sent until either of them leaves."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.local.orders import Ended
from wikibridge.adapters.local.runner import Runner
from wikibridge.adapters.pilot import messages
from wikibridge.adapters.pilot.address import trusting
from wikibridge.adapters.pilot.messages import Ping, Ready, Ticket
from wikibridge.adapters.wiki.agent.dial import dial
from wikibridge.net.link import Link

SIGNAL_DELAY = 1.0
"""Seconds to hold back the end of a job that a signal hit, in case it was meant for the block."""

_SITE_VARIABLES = (b"SLURM_", b"PBS_", b"_CONDOR_", b"CUDA_VISIBLE_DEVICES", b"TMPDIR")
_CLEAN_UP = """\
trap '' HUP INT TERM; read -r _
for record in *; do read -r leader <"$record" && kill -s KILL -- "-$leader"; rm "$record"; done
rmdir "$PWD"
"""


async def work(ticket: Ticket) -> str:
    """Return why it stopped, once its jobs are gone. Raises ManagerError if it cannot connect."""
    name = f"{ticket.block}.{secrets.token_hex(6)}"
    tls = trusting(ticket.certificate) if ticket.certificate else None
    async with dial(ticket.host, ticket.port, name, ticket.key, tls=tls) as link:
        with (
            _swept_folder() as folder,
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
        ):
            async with trio.open_nursery() as nursery:
                session = WorkerSession(link, nursery, folder)
                nursery.start_soon(session.serve)

                async def leave_on_signal() -> None:
                    session.leave(f"it received {signal.Signals(await anext(signals)).name}")

                nursery.start_soon(leave_on_signal)
                cause = await session.over()
                nursery.cancel_scope.cancel()
    return cause


class WorkerSession:
    """The work done over one connection. Jobs that it ends by leaving are never reported."""

    def __init__(self, link: Link, nursery: trio.Nursery, folder: Path) -> None:
        self._link = link
        self._nursery = nursery
        site = {key: text for key, text in os.environb.items() if key.startswith(_SITE_VARIABLES)}
        self._runner = Runner(nursery, folder, self._on_end, site)
        self._cause = ""
        self._leaving = trio.Event()
        self._listening = trio.CancelScope()

    def leave(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._listening.cancel()
        self._leaving.set()

    async def over(self) -> str:
        await self._leaving.wait()
        await self._runner.stop_all(messages.LEAVING_GRACE)
        return self._cause

    async def serve(self) -> None:
        try:
            with self._listening:
                await self._link.send([messages.encode(Ready(socket.gethostname()))])
                while not self._cause:
                    with trio.fail_after(messages.WORKER_PATIENCE):
                        await self._take_orders()
        except ManagerError as error:
            self.leave(f"the connection to the daemon ended: {error}")
        except trio.TooSlowError:
            self.leave(f"the daemon was silent for {messages.WORKER_PATIENCE} s")

    async def _take_orders(self) -> None:
        payloads = await self._link.receive()
        for payload in payloads:
            order = messages.decode(payload, messages.ToWorker)
            if not isinstance(order, Ping) and not self._cause:
                self._runner.obey(order)
        await self._link.send([messages.ACKNOWLEDGED] * len(payloads))

    def _on_end(self, ended: Ended) -> None:
        self._runner.forget(ended)
        if not self._cause:
            self._nursery.start_soon(self._report, ended)

    async def _report(self, ended: Ended) -> None:
        # A batch system that ends a block signals all its processes, in no particular order.
        if ended.signalled:
            await trio.sleep(SIGNAL_DELAY)
            if self._cause:
                return
        with contextlib.suppress(ManagerError):
            await self._link.send([messages.encode(ended)])


@contextlib.contextmanager
def _swept_folder() -> Iterator[Path]:
    """A folder for the records of runs, whose jobs die with this process however it dies."""
    folder = tempfile.mkdtemp(prefix="wikibridge-worker-")
    with subprocess.Popen(
        ["/bin/sh", "-c", _CLEAN_UP],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=folder,
        start_new_session=True,
    ):
        yield Path(folder)
