"""A manager that the fuzzer starts itself, so that it can start it afresh after each harm."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping

from wikibridge.errors import WikibridgeError


class ManagerProcess:
    def __init__(self, command: str, environment: Mapping[str, str]) -> None:
        """`command` is for the shell, and must stay in the foreground."""
        self._command, self._environment = command, environment
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def status(self) -> int | None:
        """Its exit status, or None if it is running."""
        return self._process.poll() if self._process else None

    def restart(self) -> None:
        """Only its first run may print: while a finding is shrunk, it fails many times."""
        output = subprocess.DEVNULL if self._process else sys.__stderr__
        self.stop()
        try:
            self._process = subprocess.Popen(
                self._command,
                shell=True,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise WikibridgeError(f"cannot run the manager: {error.strerror}") from None

    def stop(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
