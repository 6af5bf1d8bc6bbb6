"""How the jobs ended that the server no longer shows, from its own log.

Unless it is told to keep finished jobs, a server forgets one at once. Its log, which anyone on
its host may read, has a line for each start, deletion and exit.
"""

import contextlib
import re
import time
from pathlib import Path

import trio
from msgspec import Struct
from msgspec.structs import replace

from wikibridge.adapters.pbs.jobs import final_state, with_usage
from wikibridge.model import Job

_LINE = re.compile(
    rb"^([0-9/]{10} [0-9:]{8})[^;\n]*;[^;\n]*;[^;\n]*;Job;([^;\n]+);"
    rb"(Job Run at|Job (?:to be )?deleted|Exit_status=-?[0-9]{1,10}\b)(.*)$",
    re.MULTILINE,
)
_MOST_AT_ONCE = 32 << 20
"""Bytes of a file that are read in one poll: the last of them, if it has grown by more."""
_RECENT_FILES = 2


class Ending(Struct, frozen=True):
    stamp: str
    """As the log has it, in the local time of this host."""
    deleted: bool = False
    exit_status: int | None = None
    usage: str = ""

    def applied(self, job: Job, earliest: int, now: int) -> Job:
        """Return the job as finished, at a time between the two given."""
        when = now
        with contextlib.suppress(ValueError, OverflowError):
            when = int(time.mktime(time.strptime(self.stamp, "%m/%d/%Y %H:%M:%S")))
        with contextlib.suppress(ValueError):
            if used := dict(re.findall(r"(resources_used\.\w+)=(\S+)", self.usage)):
                job = with_usage(job, used)
        return replace(
            job,
            state=final_state(self.exit_status, deleted=self.deleted),
            blocked="",
            exit_code=self.exit_status,
            completion_time=min(max(when, earliest, job.start_time), now),
        )


class ServerLog:
    """Follows the files by their sizes. They are named by date, and the clock may step."""

    def __init__(self, home: Path | None) -> None:
        self._folder = home and home / "server_logs"
        self._offsets: dict[Path, int] | None = None
        self.endings: dict[str, Ending] = {}
        """By job. The caller removes those that it has no more use for."""

    @property
    def readable(self) -> bool:
        with contextlib.suppress(OSError, ValueError), max(self._sizes()).open("rb"):
            return True
        return False

    async def read(self) -> None:
        """Take in what has been logged since the last call; at first, in the last two days."""
        await trio.to_thread.run_sync(self._read)

    def _sizes(self) -> dict[Path, int]:
        files = self._folder.glob("[0-9]" * 8) if self._folder else ()
        return {path: path.stat().st_size for path in sorted(files)}

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            sizes = self._sizes()
            if self._offsets is None:
                self._offsets = dict(list(sizes.items())[:-_RECENT_FILES])
            for path, size in sizes.items():
                if size != (offset := self._offsets.get(path, 0)):
                    offset = max(offset if offset < size else 0, size - _MOST_AT_ONCE)
                    with path.open("rb") as log:
                        log.seek(offset)
                        text = log.read(size - offset)
                    whole = text.rfind(b"\n") + 1
                    self._offsets[path] = offset + whole
                    self._take(text[:whole])

    def _take(self, text: bytes) -> None:
        for line in _LINE.finditer(text):
            stamp, job, event, rest = (part.decode(errors="replace") for part in line.groups())
            ending = replace(self.endings.pop(job, Ending("")), stamp=stamp)
            if event.startswith("Exit_status"):
                status = int(event.partition("=")[2])
                self.endings[job] = replace(ending, exit_status=status, usage=rest)
            elif event.endswith("deleted"):
                self.endings[job] = replace(ending, deleted=True)
