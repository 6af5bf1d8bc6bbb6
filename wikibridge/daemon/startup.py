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
from wikibridge.daemon.database import FILE_NAME, SIGNPOST, refuse_lost_statedb, shared_database
from wikibridge.daemon.shared_store import SharedStore
from wikibridge.errors import StoreError
from wikibridge.logs import Log
from wikibridge.scheduler import ClockReading, FairshareWindow, PluginCalls, Saved, Scheduler
from wikibridge.storage.backup import refuse_unfinished_restore
from wikibridge.storage.database import reporting
from wikibridge.storage.files import write_atomically
from wikibridge.storage.lock import LockedError, locked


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
    database = shared_database(settings.server)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(folder))
        except LockedError as error:
            hint = ": a standby needs a STATEDIR of its own" if database else ""
            raise StoreError(f"{error}{hint}") from None
        refuse_unfinished_restore(folder)
        direct_log(log, settings.log)
        opened: store.Store
        if settings.server.mode == "TEST":
            saved = store.load(database or folder)
            opened = store.Store(database or folder / FILE_NAME, None)
            scheduler = restore_scheduler(settings, saved, plugins, clock, calls)
        elif database:
            _refuse_to_leave_behind(folder / FILE_NAME)
            _put_up_signpost(folder / SIGNPOST, f"{database}\n".encode())
            opened = SharedStore(database, folder, settings.server.takeover_time)
            held.enter_context(opened.running())
            # It stands in until this daemon leads.
            scheduler = Scheduler(settings, int(clock.unstepped()), calls=calls)
        else:
            _refuse_to_start_afresh(folder)
            scheduler = restore_scheduler(settings, store.load(folder), plugins, clock, calls)
            opened = held.enter_context(store.open_store(folder))
        core = Core(settings, scheduler, opened, log, clock, calls)
        core.save()
        yield core


def _refuse_to_leave_behind(file: Path) -> None:
    if file.exists():
        raise StoreError(
            f"STATEDB is set, but the state is still in {file}. To move it into the database, run"
            " `wikibridge backup FOLDER` and then `wikibridge restore FOLDER`. If it is out of"
            f" date, move {file.name}* away"
        )


def _put_up_signpost(file: Path, url: bytes) -> None:
    """It is not written again, since a full disk need not stop a daemon with STATEDB."""
    with reporting(file, "write"):
        if not file.exists() or file.read_bytes() != url:
            write_atomically(file, url, mode=0o644)


def _refuse_to_start_afresh(folder: Path) -> None:
    """A daemon that has lost its STATEDB line would forget every hold, and act beside a leader."""
    signpost = folder / SIGNPOST
    refuse_lost_statedb(
        folder,
        "Set it again, or `wikibridge restore` a backup that was made with it. To start with no"
        f" state, remove {signpost}",
    )
    with reporting(signpost, "read"):
        signpost.unlink(missing_ok=True)


def restore_scheduler(
    settings: Settings,
    saved: Saved,
    plugins: Mapping[str, object],
    clock: Clock,
    calls: PluginCalls,
) -> Scheduler:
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
