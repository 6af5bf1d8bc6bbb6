"""Gives each job a process group, led by an idle child of the supervisor: a sentinel.

The command must not lead the group. It could then not call setsid(), and the `setsid` program would
fork and seem to succeed at once.

A sentinel also tells a job that finished from one that was told to stop and then exited tidily,
which an exit code cannot. It blocks all signals, so whatever is sent to the group stays pending in
it, where /proc shows it. A fork is dear, so a sentinel may go on to lead another job's group.
"""

import os
import signal

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
_STOP_MASK = sum(1 << number - 1 for number in _STOP_SIGNALS)


class Sentinels:
    """They inherit the signals that this process blocks, and all exit when it does."""

    def __init__(self) -> None:
        self._lifeline, _ = os.pipe()
        self._idle: dict[int, bool] = {}
        """For each that lives, whether it is between jobs."""

    def post(self, spare: int) -> int:
        """Return the id of a new group: `spare`, if its sentinel is idle. Raises OSError."""
        pid = spare if self._idle.get(spare) else self._fork()
        self._idle[pid] = False
        os.setpgid(pid, pid)
        return pid

    def recall(self, group: int) -> bool:
        """Take the sentinel out of a group, and return whether the group was told to stop."""
        if group not in self._idle:
            return True
        self._idle[group] = True
        os.setpgid(group, os.getpgrp())
        return _was_told_to_stop(group)

    def dismiss(self, group: int) -> None:
        """End the sentinel of a group whose id is not to be used again."""
        if group in self._idle:
            del self._idle[group]
            os.kill(group, signal.SIGKILL)

    def forget(self, pid: int) -> None:
        """Note that a child has been reaped, after which its id may be a stranger's."""
        self._idle.pop(pid, None)

    def _fork(self) -> int:
        if pid := os.fork():
            return pid
        try:
            os.dup2(self._lifeline, 0)
            os.closerange(1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            os.read(0, 1)
        finally:
            os._exit(0)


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
