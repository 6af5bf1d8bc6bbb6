"""Keeps a second process from writing in a folder.

The lock is on the folder itself, so removing a file does not free it. A private file in the folder
is locked too: it names the holder, and it is the only lock that release 0.1 knows.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from wikibridge.errors import StoreError

LOCK_NAME = "wikibridge.lock"


class LockedError(StoreError):
    """Another process holds the lock."""

    def __init__(self, folder: Path, pid: str) -> None:
        self.pid = pid or "unknown"
        super().__init__(
            f"another daemon (process {self.pid}) is already running on the state in {folder}"
        )


@contextlib.contextmanager
def locked(folder: Path, mode: int = 0o777) -> Iterator[None]:
    """Hold the lock of a folder, which is made with `mode` if need be. Raises StoreError."""
    with contextlib.ExitStack() as held:

        def acquire(descriptor: int) -> bool:
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            # Closing is not enough while a child that is being started shares the descriptor.
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            return True

        try:
            folder.mkdir(mode, parents=True, exist_ok=True)
            if not acquire(os.open(folder, os.O_RDONLY)):
                holder = _holder(folder)
                if not holder or _could_write(holder, folder):
                    raise LockedError(folder, holder)
            file = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if not acquire(file):
                raise LockedError(folder, os.read(file, 20).decode(errors="replace").strip())
        except OSError as error:
            raise StoreError(
                f"cannot keep state in {folder}: {error.strerror};"
                " name another folder with STATEDIR or, with no config, $XDG_STATE_HOME"
            ) from None
        with contextlib.suppress(OSError):
            os.ftruncate(file, os.write(file, b"%d\n" % os.getpid()))
        yield


def _holder(folder: Path) -> str:
    """Return the id of a process that has the folder locked, if the kernel shows one."""
    status = folder.stat()
    inode = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    found = re.search(rf": FLOCK +\w+ +\w+ +([1-9]\d*) {inode} ", Path("/proc/locks").read_text())
    return found[1] if found else ""


def _could_write(pid: str, folder: Path) -> bool:
    """Anyone who may list a folder can lock it, but must not keep the daemon from starting."""
    try:
        user = Path("/proc", pid).stat().st_uid
    except FileNotFoundError:
        return False
    status = folder.stat()
    return user in (0, os.geteuid(), status.st_uid) or bool(status.st_mode & 0o022)
