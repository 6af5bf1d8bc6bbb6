"""Tells a daemon that is still starting from one that is not there."""

import contextlib
import os
import time
from pathlib import Path

from wikibridge.storage.lock import LOCK_NAME
from wikibridge.transport import listens

_QUEUES_OPEN_WITHIN = 5
"""Seconds from the making of the control socket, after which a daemon has shown any queue."""


def own_daemons() -> list[Path]:
    """Return the folders in /proc of this user's `wikibridge serve` processes."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process.stat().st_uid == os.geteuid():
                if b"wikibridge\0serve\0" in (process / "cmdline").read_bytes():
                    found.append(process)
    return found


def may_yet_take_jobs(process: Path, control_socket: Path) -> bool:
    """Whether a daemon may be on its way to opening a queue beside this socket."""
    try:
        files = list((process / "fd").iterdir())
    except OSError:
        return False
    locked = set()
    for file in files:
        with contextlib.suppress(OSError):
            if (target := file.readlink()).name == LOCK_NAME:
                locked.add(target.parent)
    if not locked:
        # It is still loading its code, unless it has exited and so has no files at all.
        return bool(files)
    if control_socket.parent.resolve() not in locked:
        return False
    # A queue's folder is locked too, while its jobs are being read.
    if len(locked) > 1 or not listens(control_socket):
        return True
    with contextlib.suppress(OSError):
        return time.time() - control_socket.stat().st_mtime < _QUEUES_OPEN_WITHIN
    return False
