"""A process that kills a worker's jobs once the worker has gone, however it went.

It then prints in the block's log which jobs had ended by themselves, so that they do not run again,
and that the worker has left. Its standard input is a pipe, which the worker and its supervisor hold
open. It uses only the standard library, so that it is small and quick to start.
"""

import contextlib
import json
import os
import signal
import time

from wikibridge.adapters.local import records

_JUST_ENDED = 10
"""Seconds for which a command that has ended may still have processes in the background."""
_PATIENCE = 1
"""Seconds for which the supervisor is given to note how the jobs ended."""
_NOT_ITS_OWN = 126
"""From this exit code up, a command could not be started or was ended by a signal."""


def main(folder: str, worker: str, log_mark: str) -> None:
    """Remove the folder of records too. The lines are `messages.LogLine`s."""

    def tell(kind: str, **fields: object) -> None:
        line = json.dumps({"type": kind, "worker": worker, **fields})
        os.write(1, f"\n{log_mark} {line}\n".encode())

    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.read(0, 1)
    with contextlib.suppress(OSError):
        paths = list(os.scandir(folder))
        for path in paths:
            with contextlib.suppress(OSError):
                record = records.read(path)
                if record.is_running() or time.time() - os.path.getmtime(path) < _JUST_ENDED:
                    record.signal(signal.SIGKILL)
        give_up = time.monotonic() + _PATIENCE
        for path in paths:
            with contextlib.suppress(OSError):
                while (record := records.read(path)).locked and time.monotonic() < give_up:
                    time.sleep(0.002)
                code, (job, _, attempt) = record.exit_code, path.name.rpartition(".")
                if code is not None and code < _NOT_ITS_OWN and not record.told_to_stop:
                    ended = {"job": job, "attempt": int(attempt), "exit_code": code}
                    ended["cpu_seconds"] = record.cpu_seconds
                    tell("Unreported", end_time=int(os.path.getmtime(path)), ended=ended)
                os.unlink(path)
        os.rmdir(folder)
    tell("Left")
