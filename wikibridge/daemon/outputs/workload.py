"""Maui's daily workload files, such as `Sat_Jan_02_2027`: a line for each job that has ended.

A job is stored before its line is written, so a crash may come between the two, or in the middle
of a line. A bookmark in the folder names the latest jobs that were written, and where the file
ended then. With the history, that tells the next daemon exactly which lines are still due.
"""

import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from wikibridge.daemon.outputs.job_formats import has_left, identity, workload_line
from wikibridge.scheduler import FinishedJob
from wikibridge.storage.files import write_atomically

BOOKMARK = ".wikibridge-workload"
MODE = 0o640
"""As Maui's files have."""
_REMEMBERED = 1000
"""Corrections move or remove rows of the history, so the last line alone would not mark a place."""
_DAY = 86400


class Bookmark(msgspec.Struct):
    time: int
    written: list[str] = []
    """The identities of the latest lines, oldest first."""
    file: Annotated[str, msgspec.Meta(pattern=r"^\w*$")] = ""
    size: int = 0
    """Whatever the file holds past this size was written after the bookmark."""


def file_name(moment: int) -> str:
    weekday, month, day, _, year = time.ctime(moment).split()
    return f"{weekday}_{month}_{int(day):02}_{year}"


def _open(path: str, flags: int) -> int:
    """The folder may be another user's, and root must not write where a link there points."""
    return os.open(path, flags | os.O_NOFOLLOW, MODE)


def hand_over(path: Path) -> None:
    """Give a file to the owner of its folder, as whom Maui and its scripts may have run."""
    folder = path.parent.stat()
    with contextlib.suppress(PermissionError):
        os.lchown(path, folder.st_uid, folder.st_gid)


class WorkloadFiles:
    """Every method waits for the disk, and may raise OSError. It can then be called again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mark = Bookmark(0)

    def resume(self, history: Sequence[FinishedJob], now: int) -> list[str]:
        """Return the lines that the last daemon may have left unwritten. Call this first."""
        lines = [workload_line(job) for job in history if has_left(job)]
        names = list(map(identity, lines))
        try:
            mark = msgspec.json.decode((self._folder / BOOKMARK).read_bytes(), type=Bookmark)
        except (FileNotFoundError, msgspec.DecodeError):
            self._save(Bookmark(now, names[-_REMEMBERED:]))
            return []
        self._mark, written = mark, set(mark.written)
        first = next((at for at, name in enumerate(names) if name in written), None)
        if first is None and written:
            ends = [job.end for job in history if has_left(job)]
            return [line for line, end in zip(lines, ends, strict=True) if end > mark.time]
        return [line for line in lines[first:] if identity(line) not in written]

    def append(self, lines: Sequence[str], now: int) -> None:
        """Add to today's file those of the lines that are not yet written."""
        written = dict.fromkeys([*self._mark.written, *map(identity, self._past_bookmark())])
        due = {name: line for line in lines if (name := identity(line)) not in written}
        path = self._folder / file_name(now)
        with open(path, "ab", opener=_open) as file:
            hand_over(path)
            size = file.seek(0, os.SEEK_END)
            if (path.name, size) != (self._mark.file, self._mark.size):
                self._save(Bookmark(self._mark.time, list(written), path.name, size))
            file.write(("VERSION 230\n" * (not size) + "".join(due.values())).encode())
            file.flush()
            os.fsync(file.fileno())
            # The caller may not learn that this succeeded, and bring all the lines again.
            latest = [*written, *due][-_REMEMBERED - len(lines) :]
            self._save(Bookmark(now, latest, path.name, file.tell()))

    def strike_out(self, lines: Sequence[str], now: int) -> None:
        """Make comments of the lines of jobs that have proved not to have ended."""
        untrue = set(map(identity, lines))
        for path in {self._folder / file_name(moment) for moment in (now - _DAY, now)}:
            if path.exists():
                with open(path, "r+b", opener=_open) as file:
                    for found in re.finditer(rb"(?m)^[^#\n].*", file.read()):
                        if identity(found[0].decode(errors="replace")) in untrue:
                            file.seek(found.start())
                            file.write(b"#" + found[0][:-1])
        kept = [name for name in self._mark.written if name not in untrue]
        self._save(msgspec.structs.replace(self._mark, written=kept))

    def _past_bookmark(self) -> list[str]:
        """The lines of a write that was cut short. The part of one at the end is removed."""
        path = self._folder / self._mark.file
        if not path.is_file() or path.stat().st_size <= self._mark.size:
            return []
        with open(path, "r+b", opener=_open) as file:
            file.seek(self._mark.size)
            *lines, part = file.read().split(b"\n")
            if part:
                file.truncate(file.tell() - len(part))
        return [line.decode(errors="replace") for line in lines if line[:1] not in b"#"]

    def _save(self, mark: Bookmark) -> None:
        write_atomically(self._folder / BOOKMARK, msgspec.json.encode(mark), mode=MODE)
        hand_over(self._folder / BOOKMARK)
        self._mark = mark
