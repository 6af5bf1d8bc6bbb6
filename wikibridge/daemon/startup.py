"""Builds a daemon from its settings and the state that the last one left."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import structlog

from wikibridge.config import Settings
from wikibridge.config.history import read_fairshare
from wikibridge.daemon import store
from wikibridge.daemon.clock import Clock
from wikibridge.daemon.core import Core, direct_log
from wikibridge.logs import Log
from wikibridge.scheduler import ClockReading, FairshareWindow, PluginCalls, Scheduler
from wikibridge.storage.backup import refuse_unfinished_restore
from wikibridge.storage.lock import locked


@contextlib.contextmanager
def open_core(
    settings: Settings,
    plugins: Mapping[str, object],
    log: Log,
    clock: Clock | None = None,
    calls: PluginCalls | None = None,
) -> Iterator[Core]:
    """Hold the state folder's lock and the store. Raises a WikibridgeError."""
    folder, clock = Path(settings.server.state_dir), clock or Clock()
    calls = calls or PluginCalls()
    with locked(folder):
        refuse_unfinished_restore(folder)
        direct_log(log, settings.log)
        scheduler = _restore(settings, plugins, clock, calls)
        with store.open_store(folder, read_only=settings.server.mode == "TEST") as opened:
            core = Core(settings, scheduler, opened, log, clock, calls)
            core.save()
            yield core


def _restore(
    settings: Settings, plugins: Mapping[str, object], clock: Clock, calls: PluginCalls
) -> Scheduler:
    saved = store.load(Path(settings.server.state_dir))
    resumed = any(map(clock.resume, saved.of_type(ClockReading)))
    # Restore the state under the clock that stored it. A step since then is found as usual.
    scheduler = Scheduler(settings, int(clock.unstepped()), saved, list(plugins.values()), calls)
    if not resumed:
        scheduler.step_clock(0, clock.reading)
    if not saved.of_type(FairshareWindow):
        _import_fairshare(scheduler, settings.server.stat_dir)
    return scheduler


def _import_fairshare(scheduler: Scheduler, folder: str) -> None:
    problems: list[str] = []
    windows = [FairshareWindow(*window) for window in read_fairshare(folder, problems)]
    for problem in problems:
        structlog.get_logger().warning("fairshare file left out", problem=problem)
    if windows:
        scheduler.import_fairshare(windows)
        structlog.get_logger().info("fairshare imported", folder=folder, windows=len(windows))
