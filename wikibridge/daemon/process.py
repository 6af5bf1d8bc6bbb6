"""The daemon as a Unix process: signals, limits and the exit status."""

import contextlib
import gc
import resource
import signal
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import structlog
import trio

from wikibridge.config import load_settings
from wikibridge.daemon.commands.node_use import sample_nodes
from wikibridge.daemon.commands.table import handlers
from wikibridge.daemon.guard import only_message
from wikibridge.daemon.outputs.programs import run_programs
from wikibridge.daemon.outputs.statistics import keep_statistics
from wikibridge.daemon.preflight import preflight
from wikibridge.daemon.service import Daemon, Service
from wikibridge.daemon.startup import open_core
from wikibridge.daemon.status.service import serve_status
from wikibridge.daemon.systemd import notify
from wikibridge.daemon.watchdog import watching
from wikibridge.errors import WikibridgeError
from wikibridge.logs import Log
from wikibridge.scheduler import PluginCalls

OPEN_FILES = 8192
LOG_STEPS = {signal.SIGUSR1: +1, signal.SIGUSR2: -1}
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *LOG_STEPS)


def serve(config: Path | None) -> int:
    """Run until told to stop, and return the exit status. Raises a WikibridgeError."""
    _raise_file_limit()
    log = Log().install()
    try:
        trio.run(_serve, config, log)
    except Exception as error:
        if message := only_message(error):
            if log.to_file:
                structlog.get_logger().error("stopped", problem=str(message))
            raise message from None
        structlog.get_logger().critical("crashed", exc_info=error)
        raise WikibridgeError("crashed: this is a bug, and the log has its traceback") from None
    structlog.get_logger().info("stopped")
    return 0


async def _serve(config: Path | None, log: Log) -> None:
    calls = PluginCalls()
    with trio.open_signal_receiver(*SIGNALS) as signals, watching(calls, log):
        settings = load_settings(config)
        plugins = preflight(settings, calls=calls)
        with open_core(settings, plugins, log, calls=calls) as core:
            services: list[Service] = [keep_statistics, run_programs, sample_nodes]
            read = partial(load_settings, config)
            daemon = Daemon(
                core, plugins, read, handlers(), services, standby_services=[serve_status]
            )
            _tune_collector()
            async with trio.open_nursery() as nursery:
                await nursery.start(_run_then_cancel, daemon, nursery.cancel_scope)
                daemon.announce("started")
                notify("READY=1")
                await _obey(signals, daemon)


async def _run_then_cancel(
    daemon: Daemon, scope: trio.CancelScope, task_status: trio.TaskStatus[None]
) -> None:
    await daemon.run(task_status=task_status)
    scope.cancel()


async def _obey(signals: AsyncIterator[int], daemon: Daemon) -> None:
    async for number in signals:
        if number == signal.SIGHUP:
            daemon.core.log.reopen()
            with contextlib.suppress(WikibridgeError):
                await daemon.reload()
        elif number in LOG_STEPS:
            log = daemon.core.log
            log.level = max(0, log.level + LOG_STEPS[signal.Signals(number)])
            structlog.get_logger().info("log level changed", to=log.level)
        else:
            notify("STOPPING=1")
            daemon.stop()


def _raise_file_limit() -> None:
    """Idle connections must not use up the descriptors that polls and the store need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def _tune_collector() -> None:
    """Jobs make no reference cycles, so scanning a deep queue for them is time lost."""
    gc.freeze()
    # Small young generations keep each scan short. A full one is needed only rarely.
    gc.set_threshold(10_000, 4, 250)
