"""Takes a daemon with STATEDB from waiting to leading, and stops it acting once it may not.

A daemon whose lease lapses closes its adapters, and opens them again if it turns out that no other
has led meanwhile. If one has, all that it remembers is out of date, so the process starts over.

A frozen daemon cannot close anything in time, and wakes in the middle of whatever it was sending.
So the kernel keeps an alarm for the moment at which the lease is over. Its handler is the first
thing to run on waking, and starts the process over there and then. That is no worse than a crash.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import structlog
import trio

from wikibridge.config.parser.load import changed_lines
from wikibridge.daemon.shared_store import NO_ANSWER_YET, SharedStore
from wikibridge.daemon.startup import restore_scheduler
from wikibridge.daemon.systemd import notify
from wikibridge.storage.lease import DeposedError
from wikibridge.storage.postgres import AwayError

if TYPE_CHECKING:
    from wikibridge.daemon.service import Daemon

CATCH_UP = 5
"""Seconds for which a new leader has commands wait for its managers to list their jobs."""
_CAUSE = "WIKIBRIDGE_STARTED_OVER"


async def follow_lease(daemon: "Daemon", store: SharedStore) -> None:
    """Run until cancelled. Raises StoreError if the database is of no use to this daemon."""
    logger, told = structlog.get_logger(), ("", "")
    if cause := os.environ.pop(_CAUSE, ""):
        logger.warning("restarted itself", cause=cause)
    with _alarm(daemon, store):
        while True:
            if not store.leads:
                for loop in daemon.managers.values():
                    loop.fence()
            await store.news()
            if isinstance(store.fatal, DeposedError):
                daemon.core.log.close()
                _start_over(daemon, str(store.fatal))
            if store.fatal:
                raise store.fatal
            if store.won and not (store.loaded or store.problem):
                await _take_over(daemon, store)
            if told != (state := (store.standby, store.problem)):
                told = standby, problem = state
                if problem and problem != NO_ANSWER_YET:
                    logger.error("database unreachable", problem=problem, leads=not standby)
                elif standby:
                    logger.info("standby", state=standby)
                else:
                    logger.info("leading", term=store.lease.leader.term)
                notify(f"STATUS={problem or standby or 'leading'}")
                daemon.wake()


async def _take_over(daemon: "Daemon", store: SharedStore) -> None:
    core = daemon.core
    try:
        saved, changed = await store.load()
    except AwayError as error:
        structlog.get_logger().error("state not read", problem=str(error))
        await trio.sleep(1)
        return
    await daemon.inherit_settings(changed)
    core.now()  # A step of the clock while we waited is nothing to the state that we take on.
    core.scheduler = restore_scheduler(
        core.settings, saved, daemon.plugins, core.clock, core.plugin_calls
    )
    store.loaded = True
    store.note_changed(changed_lines(core.settings))
    await daemon.start_services()
    store.ready, daemon.catching_up_until = True, trio.current_time() + CATCH_UP
    core.try_save()


@contextlib.contextmanager
def _alarm(daemon: "Daemon", store: SharedStore) -> Iterator[None]:
    def ring(*_: object) -> None:
        if not store.lease.held and any(loop.acts_abroad for loop in daemon.managers.values()):
            _start_over(daemon, "it was stalled until its lease as leader had expired")

    # The handler stays: the thread may be about to set the alarm once more.
    signal.signal(signal.SIGALRM, ring)
    store.sets_alarm = True
    try:
        yield
    finally:
        store.sets_alarm = False
        signal.setitimer(signal.ITIMER_REAL, 0)


def _start_over(daemon: "Daemon", cause: str) -> NoReturn:
    """Run the same command in this process. Every socket and lock is closed by that."""
    try:
        # A timer would outlive its handler, and kill the new program.
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # A SIGTERM that came while we were frozen is still due. Any signal has it handled now.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        signal.raise_signal(signal.SIGALRM)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if daemon.stopping:
            os._exit(0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        argv = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, argv, {**os.environ, _CAUSE: cause})
    finally:
        os._exit(1)
