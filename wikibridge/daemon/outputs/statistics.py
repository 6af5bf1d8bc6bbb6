"""Keeps the workload and FS.* files in STATDIR current, if the config names that folder."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import structlog
import trio

from wikibridge.daemon.core import Core
from wikibridge.daemon.outputs.job_formats import has_left, identity, word, workload_line
from wikibridge.daemon.outputs.workload import MODE, WorkloadFiles, file_name, hand_over
from wikibridge.errors import StoreError
from wikibridge.scheduler import Changes, FairshareWindow, FinishedJob, LastSeen, Notice
from wikibridge.storage.files import write_atomically

if TYPE_CHECKING:
    from wikibridge.daemon.service import Daemon

INTERVAL = 1
FAIRSHARE_INTERVAL = 10
LAST_WRITE_WITHIN = 5
MOST_WAITING = 100_000
"""Jobs kept in memory while the folder cannot be written."""

_Ended: TypeAlias = tuple[FinishedJob, LastSeen | None, str]
"""With the partition in which it ran."""


def fairshare_text(window: FairshareWindow, interval: int) -> str:
    began = time.ctime(window.start).rpartition(" ")[0]
    lines = [f"# FS Data File (Duration: {interval:>6} seconds)  Starting: {began}", ""]
    for key, usage in sorted(window.usage.items(), key=lambda item: item[0] == "total"):
        kind, _, name = "sched:[ALL]".partition(":") if key == "total" else key.partition(":")
        if usage > 0:
            lines.append(f"{kind.replace('account', 'acct'):<10} {word(name):>15} {usage:12.3f}")
    return "\n".join(lines) + "\n"


class _Keeper:
    def __init__(self, core: Core, folder: Path) -> None:
        self._core, self._folder, self._files = core, folder, WorkloadFiles(folder)
        self._history: Sequence[FinishedJob] | None = core.scheduler.questions.history()
        """As it was at the start, until it has been compared with the files."""
        self._missed: list[str] = []
        self._ended: list[_Ended] = []
        self._retracted: list[FinishedJob] = []
        self._shares: dict[int, str] = {}
        """What each FS file was last given."""
        self._day, self.problem, self._lost = "", "", 0
        self._shares_due = 0.0
        self._turn = trio.CapacityLimiter(1)
        """A write that was abandoned keeps it until its thread ends."""

    def hear(self, changes: Changes, _notices: list[Notice]) -> None:
        ended = list(filter(has_left, changes.finished))
        if changes.retracted:
            # A late exit status replaces a row of the history, and leaves its line true.
            untrue = {_identity(job): job for job in changes.retracted if has_left(job)}
            ended = [job for job in ended if not untrue.pop(_identity(job), None)]
            self._ended = [each for each in self._ended if _identity(each[0]) not in untrue]
            self._retracted += untrue.values()
        room = max(MOST_WAITING - len(self._ended), 0)
        self._lost += len(ended[room:])
        for job in ended[:room]:
            seen = changes.last_seen.get((job.manager, job.id))
            nodes = [share.node for share in seen.placement[:1]] if seen else []
            self._ended.append(
                (job, seen, self._core.scheduler.questions.partition(job.manager, nodes))
            )

    async def write(self, *, last: bool = False) -> None:
        """Nothing is written that the store has not taken: another daemon may lead by now."""
        core, now = self._core, self._core.now()
        windows: list[FairshareWindow] = []
        if last or self._ended or trio.current_time() >= self._shares_due:
            self._shares_due = trio.current_time() + FAIRSHARE_INTERVAL
            windows = core.scheduler.questions.fairshare_windows(now)
        if not (windows or self._ended or self._retracted or self._day != file_name(now)):
            return
        ended, retracted = self._ended.copy(), self._retracted.copy()
        try:
            await core.commit()
            if not core.store.leads:
                return
            await trio.to_thread.run_sync(
                lambda: self._write(ended, retracted, windows, now),
                abandon_on_cancel=True,
                limiter=self._turn,
            )
        except StoreError:
            return
        except OSError as error:
            self._complain(f"{error.strerror or error}: {error.filename or self._folder}")
            return
        done = set(map(id, ended))
        self._ended = [each for each in self._ended if id(each) not in done]
        del self._retracted[: len(retracted)]
        self._complain("")

    def _write(
        self,
        ended: list[_Ended],
        retracted: list[FinishedJob],
        windows: list[FairshareWindow],
        now: int,
    ) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._history is not None:
            self._missed, self._history = self._files.resume(self._history, now), None
        if retracted:
            self._files.strike_out([workload_line(job) for job in retracted], now)
        if ended or self._day != file_name(now):
            self._files.append(self._missed + [workload_line(*each) for each in ended], now)
            self._missed, self._day = [], file_name(now)
        interval = self._core.settings.fairshare.interval
        texts = {window.start: fairshare_text(window, interval) for window in windows}
        for start, text in texts.items():
            if text != self._shares.get(start):
                write_atomically(self._folder / f"FS.{start}", text.encode(), mode=MODE)
                hand_over(self._folder / f"FS.{start}")
        self._shares = texts or self._shares

    def _complain(self, problem: str) -> None:
        logger = structlog.get_logger()
        if problem and not self.problem:
            logger.error("statistics not written; trying again", problem=problem)
        elif self.problem and not problem:
            logger.info("statistics written again", jobs_left_out=self._lost)
            self._lost = 0
        self.problem = problem


def _identity(job: FinishedJob) -> str:
    return identity(workload_line(job))


async def keep_statistics(daemon: "Daemon", task_status: trio.TaskStatus[None]) -> None:
    core = daemon.core
    if not (folder := core.settings.server.stat_output):
        task_status.started()
        return
    keeper = _Keeper(core, Path(folder))
    core.listeners.append(keeper.hear)
    task_status.started()
    try:
        while True:
            await keeper.write()
            daemon.statistics_problem = keeper.problem and f"cannot write STATDIR: {keeper.problem}"
            await trio.sleep(INTERVAL)
    finally:
        # Maui may be started next, and must find all the usage.
        with trio.move_on_after(LAST_WRITE_WITHIN) as scope:
            scope.shield = True
            core.try_save()
            await keeper.write(last=True)
