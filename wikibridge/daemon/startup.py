"""Builds a daemon from its settings and the state that the last one left."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import structlog

from wikibridge.config import Settings
from wikibridge.config.history import read_fairshare
from wikibridge.daemon import store
from wikibridge.daemon.core import Core, direct_log
from wikibridge.logs import Log
from wikibridge.scheduler import FairshareWindow, Scheduler
from wikibridge.storage.backup import refuse_unfinished_restore
from wikibridge.storage.lock import locked


@contextlib.contextmanager
def open_core(
    settings: Settings,
    plugins: Mapping[str, object],
    log: Log,
    clock: Callable[[], float] = time.time,
) -> Iterator[Core]:
    """Hold the state folder's lock and the store. Raises a WikibridgeError."""
    folder = Path(settings.server.state_dir)
    with locked(folder):
        refuse_unfinished_restore(folder)
        direct_log(log, settings.log)
        scheduler = _restore(settings, plugins, int(clock()))
        with store.open_store(folder, read_only=settings.server.mode == "TEST") as opened:
            core = Core(settings, scheduler, opened, log, clock)
            core.save()
            yield core


def _restore(settings: Settings, plugins: Mapping[str, object], now: int) -> Scheduler:
    saved = store.load(Path(settings.server.state_dir))
    scheduler = Scheduler(settings, now, saved=saved, plugins=list(plugins.values()))
    if not any(isinstance(record, FairshareWindow) for record in saved.records):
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
