"""A process that kills a worker's jobs once the worker has gone, however it went.

Its standard input is a pipe, which the worker and its supervisor hold open. It uses only the
standard library, so that it is small and quick to start.
"""

import contextlib
import os
import signal
import time

from wikibridge.adapters.local import records
from wikibridge.adapters.local.sentinels import STOP_SIGNALS

_JUST_ENDED = 10
"""Seconds for which a command that has ended may still have processes in the background."""


def main(folder: str, last_line: str) -> None:
    """Remove the folder of records too, and then print the line."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    os.read(0, 1)
    with contextlib.suppress(OSError):
        for path in os.scandir(folder):
            with contextlib.suppress(OSError):
                record = records.read(path)
                if record.is_running() or time.time() - path.stat().st_mtime < _JUST_ENDED:
                    record.signal(signal.SIGKILL)
                os.unlink(path)
        os.rmdir(folder)
    os.write(1, f"{last_line}\n".encode())
