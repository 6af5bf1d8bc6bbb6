"""Room set aside for the results of a pilot pool's jobs, for when the disk is full.

A worker keeps no record of a job that has ended. If the queue could not store that end before a
restart, the job would run again. This file has its size from the start, and is overwritten in
place, which needs no free space. It is never cleared: a stale result matches no running job.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from wikibridge.adapters.local.orders import Ended
from wikibridge.storage.files import write_atomically

FILE_NAME = "reserve"
SIZE = 256 << 10


class UnsavedEnd(msgspec.Struct, array_like=True):
    """How a run ended. Its start time tells it from a run of another queue's job of that id."""

    start_time: int
    end_time: int
    ended: Ended


def set_aside(folder: Path) -> None:
    """Make the file if there is none. Raises OSError."""
    if not (folder / FILE_NAME).exists():
        write_atomically(folder / FILE_NAME, bytes(SIZE))


def keep(folder: Path, ends: Sequence[UnsavedEnd]) -> None:
    """Write as many of the results as the disk takes, one JSON line each."""
    with contextlib.suppress(OSError), (folder / FILE_NAME).open("r+b", buffering=0) as file:
        file.write(msgspec.json.Encoder().encode_lines(ends))


def recall(folder: Path) -> list[UnsavedEnd]:
    """Return the results in the file, leaving out what remains of half-overwritten lines."""
    ends = []
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / FILE_NAME).read_bytes().split(b"\n"):
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                ends.append(msgspec.json.decode(line, type=UnsavedEnd))
    return ends
