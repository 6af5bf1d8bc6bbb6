"""Tells a job that finished from one that was told to stop and then exited tidily.

An exit code cannot show the difference, so the supervisor keeps an idle child of its own, a
sentinel, in each job's process group. A sentinel blocks all signals, so whatever is sent to the
group stays pending in it, where /proc shows it. It then moves on to the next job's group.
"""

import contextlib
import os
import signal

STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_STOP_MASK = sum(1 << number - 1 for number in (*STOP_SIGNALS, signal.SIGKILL))


class Sentinels:
    """All of them exit when this process does."""

    def __init__(self) -> None:
        self._lifeline, _ = os.pipe()
        self._idle: list[int] = []
        self._posted: dict[int, int] = {}
        """By the leaders of their groups."""

    def prepare(self) -> None:
        """Have one ready for `post`. Raises OSError."""
        if self._idle:
            return
        if pid := os.fork():
            self._idle.append(pid)
            return
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.dup2(self._lifeline, 0)
            os.closerange(1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            os.chdir("/")
            os.read(0, 1)
        finally:
            os._exit(0)

    def post(self, leader: int) -> None:
        pid = self._posted[leader] = self._idle.pop()
        # The job may already have left its group.
        with contextlib.suppress(OSError):
            os.setpgid(pid, leader)

    def recall(self, leader: int) -> bool:
        """Take the sentinel out of a group, and return whether the group was told to stop."""
        pid = self._posted.pop(leader, None)
        if pid is None:
            return True
        os.setpgid(pid, pid)
        if _was_told_to_stop(pid):
            os.kill(pid, signal.SIGKILL)
            return True
        self._idle.append(pid)
        return False

    def forget(self, pid: int) -> None:
        """Note that a child has been reaped, after which its id may be a stranger's."""
        self._idle = [each for each in self._idle if each != pid]
        self._posted = {leader: each for leader, each in self._posted.items() if each != pid}


def _was_told_to_stop(pid: int) -> bool:
    try:
        status = os.open(f"/proc/{pid}/status", os.O_RDONLY)
        try:
            pending = os.read(status, 1 << 16).partition(b"\nShdPnd:")[2].partition(b"\n")[0]
        finally:
            os.close(status)
    except OSError:
        return False
    return bool(pending) and bool(int(pending, 16) & _STOP_MASK)
