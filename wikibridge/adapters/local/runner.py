"""Runs the jobs of one node, for the local adapter and for each pilot worker.

A `supervisor` process starts the commands and reports their ends. A run that was started under an
earlier supervisor, or by release 0.1, is followed through its record instead.
"""

import contextlib
import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import trio
from msgspec.structs import replace

from wikibridge.adapters.local import records
from wikibridge.adapters.local.group import WATCH_INTERVAL, Group
from wikibridge.adapters.local.orders import Ended, Launch, Order, Signal
from wikibridge.adapters.local.records import Record
from wikibridge.adapters.local.requests import Program
from wikibridge.adapters.local.spawn import Command
from wikibridge.adapters.local.supervisor import Report, not_started
from wikibridge.adapters.local.supervisor_link import SupervisorLink

GRACE = 5.0
"""Seconds between SIGTERM and SIGKILL."""
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""A start that fails for one of these reasons is tried again."""
_LOST = "lost: its exit code is not known, as the machine restarted or its supervisor was killed"


@dataclass(eq=False)
class _Run:
    job: str
    attempt: int
    program: Program
    record_path: str
    began: float = field(default_factory=trio.current_time)
    record: Record = field(default_factory=Record)
    unsupervised: trio.Event = field(default_factory=trio.Event)
    """Set once our supervisor has no more to say of it."""
    last_report: Report | None = None
    group: Group | None = None
    """Most runs get no order and leave nothing behind, and so need none."""

    def is_running(self) -> bool:
        if not self.unsupervised.is_set():
            return True
        if self.last_report:
            return False
        self.record = records.read(self.record_path)
        return self.record.is_running()

    async def wait_for_command(self) -> None:
        await self.unsupervised.wait()
        while self.is_running():
            await trio.sleep(WATCH_INTERVAL)


class Runner:
    """Cancelling the nursery leaves the jobs running, for another runner to adopt.

    `ended` hears of each run once. Its record stays in `folder` until `forget`.
    `overrides` replace the submitter's variables of the same names.

    A job that was ordered may still be started after this process has died. Until that is no longer
    possible, the supervisor keeps the descriptor `start_lock` open, so that others can wait for it.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        folder: Path,
        start_lock: int,
        ended: Callable[[Ended], None],
        overrides: Mapping[bytes, bytes] | None = None,
    ) -> None:
        self._nursery = nursery
        self._folder = str(folder.absolute())
        self._start_lock = start_lock
        self._ended = ended
        self._overrides = overrides or {}
        self._runs: dict[str, _Run] = {}
        self._supervisor: SupervisorLink | None = None
        self._spare_groups: list[int] = []

    def obey(self, order: Order) -> None:
        match order:
            case Launch():
                self._launch(order)
            case Signal(job, "stop") if job in self._runs:
                self._watch(self._runs[job]).stop(GRACE)
            case Signal(job, action) if job in self._runs:
                self._watch(self._runs[job]).suspend(action == "suspend")

    def adopt(self, job: str, attempt: int, program: Program) -> None:
        """Take over a run that an earlier runner launched, whether or not it has ended since."""
        run = self._runs[job] = _Run(job, attempt, program, self.record_path(job, attempt))
        run.unsupervised.set()
        self._watch(run)

    def record_path(self, job: str, attempt: int) -> str:
        return f"{self._folder}/{job}.{attempt}"

    def forget(self, job: str, attempt: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.record_path(job, attempt))

    async def stop_all(self, grace: float) -> None:
        for run in self._runs.values():
            self._watch(run).stop(grace)
        while self._runs:
            await trio.sleep(0.01)

    def _launch(self, order: Launch) -> None:
        job, program = order.job, order.program
        record = self.record_path(job, order.attempt)
        self._runs[job] = _Run(job, order.attempt, program, record)
        environment = self._environment(program)
        environment.update((key.encode(), text.encode()) for key, text in order.variables.items())
        files = program.output_path(job), program.errors and program.errors_path(job)
        if not self._supervisor:
            self._supervisor = SupervisorLink(
                self._nursery, self._start_lock, self._hear, self._take_over
            )
        setting = program.directory, environment, program.umask, *files
        spare_group = self._spare_groups.pop() if self._spare_groups else 0
        self._supervisor.send(Command(job, record, program.argv, *setting, spare_group))

    def _environment(self, program: Program) -> dict[bytes, bytes]:
        environment = dict(program.environment)
        environment.update(self._overrides)
        return environment

    def _hear(self, report: Report) -> None:
        run = self._runs[report.job]
        run.record = Record(*report.record)
        if run.record.exit_code is None:
            return
        run.last_report = report
        run.unsupervised.set()
        if run.record.left_processes:
            self._watch(run)
        elif not run.group:
            self._finish(run)

    def _take_over(self, cause: str) -> None:
        """Our supervisor is dead. Its jobs may live on, but nobody will see their exit codes."""
        self._supervisor, self._spare_groups = None, []
        for run in [run for run in self._runs.values() if not run.unsupervised.is_set()]:
            if run.record.begun or records.read(run.record_path).begun:
                run.unsupervised.set()
                self._watch(run)
            else:
                self._hear(not_started(run.job, cause, errno.EAGAIN))

    def _watch(self, run: _Run) -> Group:
        if not run.group:
            run.group = Group(run.began)
            self._nursery.start_soon(self._follow, run, run.group)
        return run.group

    async def _follow(self, run: _Run, group: Group) -> None:
        while (running := run.is_running()) and not run.record.leader:
            await trio.sleep(WATCH_INTERVAL)
        if running or (run.last_report and run.record.left_processes):
            await group.wait_until_gone(run.record, run.wait_for_command, GRACE)
        # An end that we saw was just now, whatever the clock says.
        self._finish(run, 0 if running or run.last_report else _age(run.record_path))

    def _finish(self, run: _Run, seconds_ago: int = 0) -> None:
        _tidy_output(run.program, run.job)
        del self._runs[run.job]
        # Only now is it certain that no signal meant for this job can reach the next.
        record = run.record
        if run.last_report and record.leader and not (record.left_processes or record.told_to_stop):
            self._spare_groups.append(record.leader)
        self._ended(self._ending(run, seconds_ago))

    def _ending(self, run: _Run, seconds_ago: int) -> Ended:
        record, code = run.record, run.record.exit_code
        if code is None:
            return Ended(run.job, run.attempt, None, note=_LOST, signalled=True)
        signalled = record.told_to_stop or code > 128
        ended = Ended(run.job, run.attempt, code, record.cpu_seconds, "", signalled, seconds_ago)
        if code not in (126, 127) or not (report := run.last_report):
            return ended
        problem = report.problem or _missing_program(run.program, self._environment(run.program))
        if not problem:
            return ended
        lasting = report.errno not in _SHORTAGES
        return replace(ended, note=f"could not start: {problem}", began=lasting, unfit=lasting)


def _age(path: str) -> int:
    with contextlib.suppress(OSError):
        return max(0, int(time.time() - os.path.getmtime(path)))
    return 0


def _missing_program(program: Program, environment: Mapping[bytes, bytes]) -> str:
    """Tell a command that could not be run from one that ran and chose the same exit code."""
    folders = environment.get(b"PATH", os.defpath.encode()).split(b":")
    path = os.fsdecode(b":".join(os.path.join(program.directory, each) for each in folders))

    def find(name: bytes) -> bytes | None:
        whole = os.path.join(program.directory, name) if b"/" in name else name
        return shutil.which(whole, path=path)

    if not (found := find(program.argv[0])):
        return f"there is no program {os.fsdecode(program.argv[0])!r} that may be run"
    with contextlib.suppress(OSError), open(found, "rb") as file:
        script = re.match(rb"#![ \t]*(?:\S*/env[ \t]+(?!-))?([^ \t\n\0]+)", file.read(256))
        if script and not find(script[1]):
            return f"there is no interpreter {os.fsdecode(script[1])!r}"
    return ""


def _tidy_output(program: Program, job: str) -> None:
    """Thousands of quiet jobs should not leave thousands of empty files."""
    path = program.output_path(job)
    with contextlib.suppress(OSError):
        if not program.output and not os.path.getsize(path):
            os.unlink(path)
