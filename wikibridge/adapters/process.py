"""Runs a resource manager's own commands: no shell, and never for ever."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

import trio
from msgspec import Struct

from wikibridge.adapters.base import ManagerError


class NotRunError(ManagerError):
    """The program could not be started, so it did nothing."""


class TimedOutError(ManagerError):
    """The program was killed. It may have done any part of its work."""


class Finished(Struct, frozen=True):
    program: str
    status: int
    """Negative if a signal ended it."""
    stdout: bytes
    stderr: bytes

    @property
    def complaint(self) -> str:
        """What it printed on standard error, as one short line; failing that, its status."""
        text = " ".join(self.stderr[:500].decode(errors="replace").split())
        return text or f"{self.program} exited with status {self.status}"

    def output(self) -> bytes:
        """Return standard output, or raise ManagerError if the program failed."""
        if self.status:
            raise ManagerError(f"{self.program} failed: {self.complaint}")
        return self.stdout


async def run_command(
    argv: Sequence[str],
    *,
    timeout: float,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
) -> Finished:
    """Run a program to its end, whatever its exit status. `env` replaces the environment.

    Raises NotRunError or TimedOutError.
    """
    program = os.path.basename(argv[0])
    try:
        with trio.move_on_after(timeout):
            done = await trio.run_process(
                argv,
                stdin=stdin or subprocess.DEVNULL,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                env=env,
                start_new_session=True,
                deliver_cancel=_kill_group,
            )
            return Finished(program, done.returncode, done.stdout, done.stderr)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise NotRunError(f"cannot run {argv[0]}: {cause}") from error
    raise TimedOutError(f"{program} did not finish within {timeout:g} s")


async def _kill_group(process: trio.Process) -> None:
    """Sites wrap these commands in scripts, whose children must not act after the timeout."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
