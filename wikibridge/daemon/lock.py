"""One daemon to a state folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from wikibridge.daemon.database import StoreError

LOCK_NAME = "wikibridge.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other daemons out of a state folder, which is made if need be."""
    path = folder / LOCK_NAME
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise StoreError(
            f"cannot keep state in {folder}: {error.strerror};"
            " name another folder with STATEDIR or, with no config, $XDG_STATE_HOME"
        ) from None
    with open(descriptor, "r+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = file.read(20).decode(errors="replace").strip() or "unknown"
            raise StoreError(
                f"another daemon (process {holder}) is already running on the state in {folder}"
            ) from None
        except OSError as error:
            raise StoreError(f"cannot lock {path}: {error.strerror}") from None
        with contextlib.suppress(OSError):
            file.truncate()
            file.write(b"%d\n" % os.getpid())
        yield
