"""The parent of a runner's jobs: a small process that starts them and records how they end.

It outlives its runner, so a restart of the daemon loses no exit code, and it exits with its last
job. It uses only the standard library, so that it is small and quick to start.

Its standard input is a socket on which the runner sends `Command`s and hears `Report`s. A job is
reported when it has ended, and also before that unless it is brief.
"""

import contextlib
import fcntl
import marshal
import math
import os
import select
import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from wikibridge.adapters.local.records import Record, boot_id, signal_groups, ticks
from wikibridge.adapters.local.sentinels import Sentinels
from wikibridge.adapters.local.spawn import Command, spawn

BRIEF = 0.01
"""Seconds from a job's start for which news of it may wait, to be reported with other news."""
_RETRY_WRITE_AFTER = 1.0
_RUNNER = 0


class Report(NamedTuple):
    job: str
    record: tuple[Any, ...]
    """The fields of its `Record`."""
    problem: str = ""
    """Why it could not be started. `errno` is the kernel's number for that, if any."""
    errno: int = 0


def not_started(job: str, problem: str, errno: int) -> Report:
    return Report(job, tuple(Record(exit_code=126)), problem=problem, errno=errno)


def frame(messages: Sequence[tuple[Any, ...]]) -> bytes:
    body = marshal.dumps(list(map(tuple, messages)))
    return len(body).to_bytes(8) + body


def unframe(received: bytearray) -> list[tuple[Any, ...]]:
    """Take the whole frames out of `received`, and return their messages."""
    messages = []
    while len(received) >= (end := 8 + int.from_bytes(received[:8])):
        messages += marshal.loads(received[8:end])
        del received[:end]
    return messages


class _Child:
    """Making one starts the command. Raises OSError or ValueError, and then leaves no record."""

    def __init__(self, command: Command, group: int) -> None:
        self.job = command.job
        self.file = os.open(command.record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX)
            os.write(self.file, Record(boot=boot_id()).encode())
            pid = spawn(command, group)
            self.record = Record(group, boot_id(), ticks(), pid)
        except (OSError, ValueError):
            os.close(self.file)
            os.unlink(command.record)
            raise
        self.brief_until = time.monotonic() + BRIEF

    def save(self) -> bool:
        """Return whether the disk took it. A full copy-on-write disk may refuse an overwrite."""
        try:
            os.pwrite(self.file, self.record.encode(), 0)
        except OSError:
            return False
        return True

    def report(self) -> Report:
        return Report(self.job, tuple(self.record))


class Supervisor:
    def __init__(self, start_lock: int) -> None:
        """`start_lock` is a descriptor to keep open for as long as a job may yet be started."""
        self._start_lock = start_lock
        self._sentinels = Sentinels()
        self._running: dict[int, _Child] = {}
        """By the process ids of their commands."""
        self._brief: dict[int, _Child] = {}
        """The running jobs that have not been announced, the oldest first."""
        self._unsaved: list[_Child] = []
        self._reports: list[Report] = []
        self._report_by = math.inf
        self._received = bytearray()
        self._child_ended, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._sources = [_RUNNER, self._child_ended]
        os.set_inheritable(start_lock, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A batch system or a shutdown signals every process. We stay to record how the jobs end.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})

    def serve(self) -> None:
        while _RUNNER in self._sources or self._running or self._unsaved:
            ready = select.select(self._sources, (), (), self._timeout())[0]
            if _RUNNER in ready:
                self._take_commands()
            if self._child_ended in ready:
                os.read(self._child_ended, 4096)
                self._reap()
            self._announce(time.monotonic())
            self._save()
            self._report()

    def _timeout(self) -> float | None:
        due = self._report_by
        if oldest := next(iter(self._brief.values()), None):
            due = min(due, oldest.brief_until)
        if due < math.inf:
            return max(0, due - time.monotonic())
        return _RETRY_WRITE_AFTER if self._unsaved else None

    def _take_commands(self) -> None:
        try:
            data = os.read(_RUNNER, 1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self._sources.remove(_RUNNER)
            os.close(self._start_lock)
        self._received += data
        for fields in unframe(self._received):
            self._start(Command(*fields))

    def _start(self, command: Command) -> None:
        group = 0
        try:
            group = self._sentinels.post(command.spare_group)
            child = _Child(command, group)
        except (OSError, ValueError) as error:
            self._sentinels.dismiss(group)
            self._reports.append(not_started(command.job, str(error), getattr(error, "errno", 0)))
            self._report_by = 0
            return
        self._running[child.record.command] = self._brief[child.record.command] = child
        # If we were killed, only the record could lead anybody to the job.
        if not child.save():
            self._unsaved.append(child)

    def _announce(self, until: float) -> None:
        """Report the processes of the jobs that have turned out not to be brief."""
        while self._brief and (child := next(iter(self._brief.values()))).brief_until <= until:
            del self._brief[child.record.command]
            self._reports.append(child.report())
            self._report_by = 0

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if pid in self._running:
                    self._conclude(pid, status, int(usage.ru_utime + usage.ru_stime))
                else:
                    self._sentinels.forget(pid)

    def _conclude(self, pid: int, status: int, cpu_seconds: int) -> None:
        child = self._running.pop(pid)
        self._brief.pop(pid, None)
        group, boot, born_by = child.record[:3]
        told = self._sentinels.recall(group)
        # What was left in the background ends with the job. Nothing is asked to stop twice.
        left = signal_groups((group, pid), 0 if told else signal.SIGTERM)
        if told or left:
            self._sentinels.dismiss(group)
        code = os.waitstatus_to_exitcode(status)
        code = 128 - code if code < 0 else code
        child.record = Record(group, boot, born_by, pid, left, code, told, cpu_seconds)
        if child not in self._unsaved:
            self._unsaved.append(child)

    def _save(self) -> None:
        children, self._unsaved = self._unsaved, []
        for child in children:
            if not child.save():
                self._unsaved.append(child)
            elif child.record.exit_code is not None:
                os.close(child.file)
                self._reports.append(child.report())
                self._report_by = min(self._report_by, child.brief_until)

    def _report(self) -> None:
        """Each report of an end costs a scheduling cycle, so brief jobs wait for each other."""
        if self._reports and (not self._brief or time.monotonic() >= self._report_by):
            data = frame(self._reports)
            self._reports, self._report_by = [], math.inf
            with contextlib.suppress(ConnectionError):
                while data:
                    data = data[os.write(_RUNNER, data) :]


def main(start_lock: str) -> None:
    Supervisor(int(start_lock)).serve()
