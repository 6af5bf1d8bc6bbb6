"""One run of a job: a process group, and a record of it that outlives whoever started it.

A shell leads the group and waits for the command. Its standard output is the record, a locked
file in which it writes its process id and later the exit code. The lock lasts exactly as long
as that shell, so a process id read under it cannot belong to a stranger, even after a reboot.

The record is filled with zeros first, so that the shell needs no free space. Where a full disk
refuses even an overwrite, as a copy-on-write one may, the shell waits until there is room.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

import trio
from msgspec.structs import replace

from wikibridge.adapters.local.orders import Ended, Launch

# The job's output file arrives as the shell's standard input, the only descriptor to spare.
_SHEPHERD = """\
_note() { until echo "$@" 2>/dev/null; do command -p sleep 1; done; }
_told=0; trap _told=1 HUP INT TERM; _note $$
([ $_told = 0 ] || exit 143; exec "$@" >&0 </dev/null)
_note $? $_told; times 2>/dev/null; [ $_told = 1 ] || kill 0"""
_RECORD = re.compile(rb"(?:(\d+)\n(?:(\d+) ([01])\n(?:.*\n(\d+)m(\d+)\S* (\d+)m(\d+))?)?)?")
_RECORD_SIZE = 128
_WATCH_INTERVAL = 0.05


class Group:
    """Made by `launch` or `adopt`."""

    def __init__(self, leader: int, record: Path, process: trio.Process | None = None) -> None:
        self._leader = leader
        self._record = record
        self._process = process

    def signal(self, number: int) -> bool:
        """Signal every process, and return whether there was any."""
        try:
            os.killpg(self._leader, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    async def wait_for_command(self) -> None:
        if self._process is not None:
            await self._process.wait()
        while self._process is None and _is_locked(self._record):
            await trio.sleep(_WATCH_INTERVAL)

    async def wait_for_rest(self) -> None:
        """Zombies do not count: in a container nothing may ever reap them."""
        while self.signal(0):
            member = next(filter(self._is_live_member, os.listdir("/proc")), None)
            if member is None:
                return
            pause = 0.002
            while self._is_live_member(member):
                await trio.sleep(pause)
                pause = min(2 * pause, _WATCH_INTERVAL)

    def ending(self, job: str, attempt: int) -> Ended:
        """Return how the run ended. That was just now, whatever the clock says."""
        ended = read_ending(self._record, job, attempt)
        status = self._process.returncode if self._process else None
        if ended.exit_code is None and status is not None and status < 0:
            return Ended(job, attempt, 128 - status, signalled=True)
        return replace(ended, seconds_ago=0)

    def _is_live_member(self, pid: str) -> bool:
        try:
            if not pid.isdigit() or os.getpgid(int(pid)) != self._leader:
                return False
            return not Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
        except OSError:
            return False


async def launch(order: Launch, record: Path, environment: Mapping[bytes, bytes]) -> Group:
    """Start the job. Raises OSError, or ValueError for text that no program can be given."""
    program = order.program
    with contextlib.ExitStack() as files:

        def keep(descriptor: int) -> int:
            files.callback(os.close, descriptor)
            return descriptor

        if not os.path.isdir(program.directory):
            raise ValueError(f"there is no directory {os.fsdecode(program.directory)!r}")
        output = keep(_open_output(program.output_path(order.job), program.umask))
        errors = output
        if program.errors:
            errors = keep(_open_output(program.errors_path(order.job), program.umask))
        lock = keep(os.open(record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.pwrite(lock, bytes(_RECORD_SIZE), 0)
        process = await trio.lowlevel.open_process(
            [*_shell(environment), "-c", _SHEPHERD, "job", *program.argv],
            stdin=output,
            stdout=lock,
            stderr=errors,
            cwd=program.directory,
            env=environment,  # type: ignore[arg-type]  # Popen takes bytes as well.
            umask=program.umask,
            start_new_session=True,
        )
    return Group(process.pid, record, process)


async def adopt(record: Path) -> Group | None:
    """Find the group that an earlier process launched, if it is still there."""
    while _is_locked(record):
        if leader := _read(record)[0]:
            return Group(int(leader), record)
        await trio.sleep(_WATCH_INTERVAL)
    return None


def has_begun(record: Path) -> bool:
    """Whether the command was ever started. A power cut may have erased the evidence."""
    return _is_locked(record) or _read(record)[0] is not None


def read_ending(record: Path, job: str, attempt: int) -> Ended:
    _, code, told, *clock = _read(record)
    if code is None:
        note = "lost: it ended unobserved, as when the machine restarts"
        return Ended(job, attempt, None, note=note, signalled=True)
    seconds = sum(int(part or 0) * unit for part, unit in zip(clock, (60, 1, 60, 1), strict=True))
    signalled = told == b"1" or int(code) > 128
    ago = max(0, int(time.time() - record.stat().st_mtime))
    return Ended(job, attempt, int(code), seconds, signalled=signalled, seconds_ago=ago)


def _read(record: Path) -> tuple[bytes | None, ...]:
    try:
        text = record.read_bytes()
    except FileNotFoundError:
        text = b""
    fields = _RECORD.match(text)
    assert fields, "every part of the pattern is optional"
    return fields.groups()


def _is_locked(record: Path) -> bool:
    try:
        with record.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _open_output(path: bytes, umask: int) -> int:
    # Appending loses nothing of an earlier run. Not blocking spares us a pipe with no reader.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    name = os.fsdecode(path)
    try:
        descriptor = os.open(name, flags, 0o666 & ~umask)
    except FileNotFoundError:
        for folder in reversed(Path(name).parents):
            folder.mkdir(0o777 & ~umask, exist_ok=True)
        descriptor = os.open(name, flags, 0o666 & ~umask)
    os.set_blocking(descriptor, True)
    return descriptor


def _shell(environment: Mapping[bytes, bytes]) -> list[str]:
    """Debian's sh drops variables with odd names, such as the function behind `module load`."""
    plain = all(name.isascii() and name.decode().isidentifier() for name in environment)
    return ["/bin/sh"] if plain or not os.path.exists("/bin/bash") else ["/bin/bash", "-p"]
