"""Runs the jobs of one node, for the local adapter and for each pilot worker."""

import contextlib
import errno
import os
import re
import shutil
import signal
from collections.abc import Callable, Mapping
from pathlib import Path

import trio
from msgspec.structs import replace

from wikibridge.adapters.local import group as groups
from wikibridge.adapters.local.orders import Ended, Launch, Order, Signal
from wikibridge.adapters.local.requests import Program

GRACE = 5.0
"""Seconds between SIGTERM and SIGKILL."""
_TERM_DELAY = 0.1
"""Seconds for which SIGTERM is held back: a shell that is forking may swallow it."""


class _Run:
    """One run of a job. It remembers orders, which may arrive before its processes exist."""

    def __init__(self) -> None:
        self.suspended = False
        self._group: groups.Group | None = None
        self._stopping = trio.Event()
        self._until_kill = trio.CancelScope()

    def suspend(self, suspended: bool) -> None:
        self.suspended = suspended
        if self._group:
            self._group.signal(signal.SIGSTOP if suspended else signal.SIGCONT)

    def stop(self, grace: float) -> None:
        self._stopping.set()
        self._kill_after(_TERM_DELAY + grace)

    async def wait_until_gone(self, group: groups.Group) -> None:
        """Wait until the command, and whatever it left in the background, is gone."""
        self._group = group
        if self.suspended:
            group.signal(signal.SIGSTOP)
        with self._until_kill:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._terminate_when_told, group)
                await group.wait_for_command()
                nursery.cancel_scope.cancel()
            self._kill_after(GRACE)
            await group.wait_for_rest()
            return
        group.signal(signal.SIGKILL)
        await group.wait_for_command()

    async def _terminate_when_told(self, group: groups.Group) -> None:
        await trio.sleep(_TERM_DELAY)
        await self._stopping.wait()
        group.signal(signal.SIGTERM)
        group.signal(signal.SIGCONT)

    def _kill_after(self, grace: float) -> None:
        self._until_kill.deadline = min(self._until_kill.deadline, trio.current_time() + grace)


class Runner:
    """Cancelling the nursery leaves the jobs running, for another runner to adopt.

    `ended` hears of each run once. Its record stays in `folder` until `forget`.
    `overrides` replace the submitter's variables of the same names.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        folder: Path,
        ended: Callable[[Ended], None],
        overrides: Mapping[bytes, bytes] | None = None,
    ) -> None:
        self._nursery = nursery
        self._folder = folder
        self._ended = ended
        self._overrides = overrides or {}
        self._runs: dict[str, _Run] = {}

    def obey(self, order: Order) -> None:
        match order:
            case Launch():
                run = self._runs[order.job] = _Run()
                self._nursery.start_soon(self._launch, order, run)
            case Signal(job, "stop") if job in self._runs:
                self._runs[job].stop(GRACE)
            case Signal(job, action) if job in self._runs:
                self._runs[job].suspend(action == "suspend")

    def adopt(self, job: str, attempt: int, program: Program) -> None:
        """Take over a run that an earlier runner launched, whether or not it has ended since."""
        run = self._runs[job] = _Run()
        self._nursery.start_soon(self._adopt, job, attempt, program, run)

    def record(self, job: str, attempt: int) -> Path:
        return self._folder / f"{job}.{attempt}"

    def forget(self, ended: Ended) -> None:
        self.record(ended.job, ended.attempt).unlink(missing_ok=True)

    async def stop_all(self, grace: float) -> None:
        for run in self._runs.values():
            run.stop(grace)
        while self._runs:
            await trio.sleep(0.01)

    async def _launch(self, order: Launch, run: _Run) -> None:
        program = order.program
        environment = dict(program.environment)
        environment.update(self._overrides)
        environment.update((key.encode(), text.encode()) for key, text in order.variables.items())
        try:
            group = await groups.launch(order, self.record(order.job, order.attempt), environment)
        except (OSError, ValueError) as error:
            no_room = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)
            note = f"could not start: {error}"
            ended = Ended(order.job, order.attempt, 126, note=note)
            self._end(replace(ended, began=not no_room, unfit=not no_room))
            return
        await run.wait_until_gone(group)
        _tidy_output(program, order.job)
        ended = group.ending(order.job, order.attempt)
        if ended.exit_code in (126, 127) and (lack := _missing_program(program, environment)):
            ended = replace(ended, note=f"could not start: {lack}", unfit=True)
        self._end(ended)

    async def _adopt(self, job: str, attempt: int, program: Program, run: _Run) -> None:
        record = self.record(job, attempt)
        if group := await groups.adopt(record):
            # Whoever suspended it may have died before resuming it.
            if not run.suspended:
                group.signal(signal.SIGCONT)
            await run.wait_until_gone(group)
        _tidy_output(program, job)
        self._end(group.ending(job, attempt) if group else groups.read_ending(record, job, attempt))

    def _end(self, ended: Ended) -> None:
        del self._runs[ended.job]
        self._ended(ended)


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
