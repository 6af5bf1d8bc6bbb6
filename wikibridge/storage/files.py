"""Files that change all at once: a reader, or a restart, finds the old content or the new."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

DRAFT_SUFFIX = ".draft"
LEAST_BYTES, LEAST_INODES = 64 << 10, 8
"""A disk with less of either to spare counts as full."""


def write_atomically(path: Path, content: bytes, *, mode: int = 0o600) -> None:
    """Replace or create a file, and flush it to disk. Raises OSError, and then changes nothing."""
    with replacing(path, mode=mode) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o600) -> Iterator[Path]:
    """Yield an empty private file beside `path`, which takes its place if the block succeeds."""
    descriptor, name = tempfile.mkstemp(DRAFT_SUFFIX, ".", path.parent)
    os.close(descriptor)
    draft = Path(name)
    try:
        yield draft
        flush(draft)
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def flush(path: Path) -> None:
    """Make a file's content, or the names in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def shortage(folder: Path) -> str:
    """Say what the folder's disk has run out of, or return an empty string if it has room."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return ""
    # Root may use the blocks that are reserved. Some file systems count nothing, and report zeros.
    blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    if disk.f_blocks and blocks * disk.f_frsize < LEAST_BYTES:
        return "the disk is full"
    if disk.f_files and disk.f_ffree < LEAST_INODES:
        return "the disk is full (it is out of inodes)"
    return ""
