"""A runner's end of its supervisor: starts that process, and talks to it."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import trio

import wikibridge
from wikibridge.adapters.local import supervisor
from wikibridge.adapters.local.spawn import Command
from wikibridge.adapters.local.supervisor import Report, frame, unframe


def bare_python(module: ModuleType, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """Return a command, and its environment, that calls the `main` of a module.

    The module may use only the standard library. The command line names neither the package nor
    its virtual environment, so that `pkill -9 -f wikibridge` leaves somebody to mind the jobs.
    """
    root = str(Path(wikibridge.__file__).parents[1])
    code = f"import sys; sys.path.append({root!a}); from {module.__name__} import main"
    python, title = os.path.realpath(sys.executable), module.__name__.rpartition(".")[2]
    command = [python, "-S", "-P", "-c", "import os; exec(os.environ['MAIN'])", f"job-{title}"]
    return command, {**os.environ, "MAIN": f"{code}; main(*{arguments!a})"}


class SupervisorLink:
    """When the nursery is cancelled the supervisor goes on alone, until its jobs have ended.

    `lost` is given the cause if the supervisor dies or cannot be started.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        start_lock: int,
        hear: Callable[[Report], None],
        lost: Callable[[str], None],
    ) -> None:
        self._hear, self._lost = hear, lost
        self._commands: list[Command] = []
        self._due = trio.lowlevel.ParkingLot()
        nursery.start_soon(self._serve, start_lock)

    def send(self, command: Command) -> None:
        self._commands.append(command)
        self._due.unpark()

    async def _serve(self, start_lock: int) -> None:
        command, environment = bare_python(supervisor, str(start_lock))
        try:
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    process = await trio.lowlevel.open_process(
                        command,
                        env=environment,
                        stdin=theirs,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        pass_fds=[start_lock],
                        cwd="/",
                        start_new_session=True,
                    )
                ours.setblocking(False)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write, ours)
                    await self._read(ours)
                    nursery.cancel_scope.cancel()
            cause = f"the supervisor ended with status {await process.wait()}"
        except OSError as error:
            cause = f"the supervisor cannot be started: {error}"
        self._lost(cause)

    async def _write(self, line: socket.socket) -> None:
        # Trio's streams would take two more turns of its loop for each message.
        with contextlib.suppress(ConnectionError):
            while True:
                if not self._commands:
                    await self._due.park()
                data, self._commands = memoryview(frame(self._commands)), []
                while data:
                    try:
                        data = data[line.send(data) :]
                    except BlockingIOError:
                        await trio.lowlevel.wait_writable(line)

    async def _read(self, line: socket.socket) -> None:
        received = bytearray()
        with contextlib.suppress(ConnectionError):
            while True:
                await trio.lowlevel.wait_readable(line)
                if not (data := line.recv(1 << 16)):
                    return
                received += data
                for fields in unframe(received):
                    self._hear(Report(*fields))
