"""The record of one run of a job: a small file that outlives whoever started the run.

It names the job's process group and its command, and later says how the command ended. Its writer
keeps it locked until the end is in it. It has its full size from the start, so that noting the end
needs no free space.

Process ids are reused, so a record also says by when these were born. Release 0.1 did not note
that. Its records were locked by the group's leader, and so are believed only while they are locked.

The supervisor imports this module, which may therefore use only the standard library.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

SIZE = 128
_BIRTH_AT = 64
_RUN = re.compile(rb"(?:(\d{1,8})\n(?:(\d+) ([01])\n(?:.*\n(\d+)m(\d+)\S* (\d+)m(\d+))?)?)?")
_BIRTH = re.compile(rb"(\w{8}) (\d+) (\d{1,8}) ([01])\n")
_START_TIME = 19
"""Its place among the fields of /proc/PID/stat that follow the name."""


class Record(NamedTuple):
    leader: int = 0
    """The id of the group in which the command was started."""
    boot: str = ""
    """The boot of the machine in which the command was started."""
    born_by: int = 0
    """In `ticks`. A process that was born later is a stranger, whatever its id."""
    command: int = 0
    """Its process id. It may make a group of its own, as `timeout` and `setsid` do."""
    left_processes: bool = False
    """Whether there were any in the background when the command ended."""
    exit_code: int | None = None
    told_to_stop: bool = False
    cpu_seconds: int = 0
    locked: bool = False

    @property
    def begun(self) -> bool:
        """Whether the command may have been started. A power cut may have erased the evidence."""
        return bool(self.locked or self.leader or self.boot)

    def is_running(self) -> bool:
        """Whether the command is starting, is running, or has an end that is yet to be noted."""
        if self.locked or self.exit_code is not None:
            return self.locked
        return self._is_ours(self.command) and is_alive(self.command)

    def groups(self) -> list[int]:
        """Return the process groups that may hold its processes, and hold no stranger's."""
        # A group that was left empty may have gone to the next job.
        if self.exit_code is not None and not self.left_processes:
            return []
        return list(filter(self._is_ours, (self.leader, self.command)))

    def signal(self, number: int) -> bool:
        """Signal its processes, and return whether there are any."""
        return signal_groups(self.groups(), number)

    def encode(self) -> bytes:
        run = f"{self.leader}\n" if self.leader else ""
        if self.exit_code is not None:
            run += f"{self.exit_code} {self.told_to_stop:d}\n\n0m{self.cpu_seconds}s 0m0s\n"
        birth = f"{self.boot} {self.born_by} {self.command} {self.left_processes:d}\n"
        return (run.ljust(_BIRTH_AT, "\0") + birth).ljust(SIZE, "\0").encode()

    def _is_ours(self, pid: int) -> bool:
        if pid <= 1 or self.boot != boot_id():
            return False
        # The process may be gone: an id is not reused while its group has members.
        return (birth_of(pid) or 0) <= self.born_by


def read(path: str | os.PathLike[str]) -> Record:
    """What is missing, cut short or damaged reads as not yet noted."""
    try:
        with open(path, "rb") as file:
            locked = not try_lock(file.fileno(), fcntl.LOCK_SH)
            text = file.read(2 * SIZE)
    except FileNotFoundError:
        return Record()
    run = _RUN.match(text)
    assert run, "every part of the pattern is optional"
    leader, code, told, *clock = run.groups(b"0")
    if birth := _BIRTH.match(text, _BIRTH_AT):
        born = birth[1].decode(), int(birth[2]), int(birth[3]), birth[4] == b"1"
    elif locked:
        born = boot_id(), birth_of(int(leader)) or 0, 0, True
    else:
        born = "", 0, 0, False
    seconds = sum(int(part) * unit for part, unit in zip(clock, (60, 1, 60, 1), strict=True))
    return Record(int(leader), *born, int(code) if run[2] else None, told == b"1", seconds, locked)


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def signal_groups(groups: Iterable[int], number: int) -> bool:
    """Signal every process of these groups, and return whether there was any."""
    found = False
    for group in groups:
        # To the kernel, group 0 is our own and group 1 is every process.
        if group > 1:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)
                found = True
    return found


def is_alive(pid: int) -> bool:
    """Zombies do not count: in a container nothing may ever reap them."""
    status = _status(pid)
    return bool(status) and status[0] != b"Z"


@cache
def boot_id() -> str:
    """Return a name for the present boot of this machine."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read(8)


def ticks() -> int:
    """Return the time since the boot, in the units of /proc."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9


def birth_of(pid: int) -> int | None:
    """Return when a process was started, in `ticks`. None if there is none."""
    status = _status(pid)
    return int(status[_START_TIME]) if status else None


def _status(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].split()
    except OSError:
        return []
