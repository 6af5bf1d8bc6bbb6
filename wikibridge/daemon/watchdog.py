"""Names a plugin that holds up the daemon, and interrupts one that hangs.

Plugins run on the daemon's only working thread, so a second thread watches them. It interrupts a
call by sending that thread a signal whose handler raises, which the scheduler takes as any other
failure of the plugin.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from types import FrameType

import structlog

from wikibridge.logs import Log
from wikibridge.net.backoff import backoff
from wikibridge.scheduler import PluginCalls, PluginInterrupted, plugin_name

TICK = 0.25
"""Time is counted in looks this far apart, so that a daemon that was frozen blames no plugin."""
NAME_AFTER = 3
INTERRUPT_AFTER = 20
STOP_AFTER = 0.5
"""What a plugin is left once the daemon has been told to stop."""
EXIT_AFTER = 2.5
"""How long a stop waits for a plugin that cannot be interrupted."""
FIRST_SUSPENSION, LONGEST_SUSPENSION = 60, 900
_INTERRUPT = signal.SIGURG
_BUSY = signal.SIGVTALRM
_STOPS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def watching(calls: PluginCalls, log: Log) -> Iterator[None]:
    """Call from the main thread, inside `trio.run`."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    # Python writes each signal's number there at once, however busy the main thread is.
    wakes_trio = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    watchdog = Watchdog(calls, log)
    handler = signal.signal(_INTERRUPT, watchdog.interrupt)
    thread = threading.Thread(target=watchdog.run, args=(reader, wakes_trio), daemon=True)
    thread.start()
    # A regular expression keeps other threads from running, but does stop for a signal's handler.
    on_busy = signal.signal(_BUSY, lambda *_: None)
    signal.siginterrupt(_BUSY, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, TICK / 5, TICK / 5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(_BUSY, on_busy)
        signal.set_wakeup_fd(wakes_trio, warn_on_full_buffer=False)
        os.close(writer)
        thread.join()
        os.close(reader)
        signal.signal(_INTERRUPT, handler)


class Watchdog:
    def __init__(self, calls: PluginCalls, log: Log) -> None:
        self._calls, self._log = calls, log
        self._main = threading.get_ident()
        self._call: tuple[object] | None = None
        self._doomed: tuple[object] | None = None
        self._in_call = self._in_plugin = self._since_stop = 0.0
        self._stopping = False
        self._hangs: Counter[int] = Counter()
        self._suspended_for: dict[int, float] = {}

    def run(self, signals: int, wakes_trio: int) -> None:
        """Return once the other end of `signals` is closed."""
        poller = select.poll()
        poller.register(signals, select.POLLIN)
        due = time.monotonic() + TICK
        while True:
            if (left := due - time.monotonic()) <= 0 or not poller.poll(1000 * left):
                self.look()
                due = time.monotonic() + TICK
            elif numbers := os.read(signals, 256):
                self._stopping |= any(number in _STOPS for number in numbers)
                with contextlib.suppress(OSError):
                    os.write(wakes_trio, numbers.replace(bytes([_BUSY]), b""))
            else:
                return

    def look(self) -> None:
        call, before = self._calls.current, self._call
        same_plugin = call and before and call[0] is before[0]
        self._in_plugin = self._in_plugin + TICK if same_plugin else 0
        self._in_call = self._in_call + TICK if call and call is before else 0
        self._since_stop = self._since_stop + TICK if self._stopping and same_plugin else 0
        self._call = call
        self._lift_suspensions()
        if not call:
            return
        if self._in_plugin == NAME_AFTER:
            self._tell("plugin holds up the daemon", call[0])
        # While a plugin is being loaded only its name is known, and loading may take long.
        hung = self._in_call == INTERRUPT_AFTER and not isinstance(call[0], str)
        if hung or self._since_stop == STOP_AFTER:
            self._tell("plugin interrupted", call[0])
            self._suspend(id(call[0]))
            self._doomed = call
            signal.pthread_kill(self._main, _INTERRUPT)
        elif self._since_stop >= EXIT_AFTER:
            # All that must survive is stored before it is acted on, as for any crash.
            self._tell("stopped, since a plugin cannot be interrupted", call[0])
            self._log.close()
            os._exit(1)

    def interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self._doomed and self._calls.current is self._doomed:
            raise PluginInterrupted("it did not return, and was interrupted")

    def _suspend(self, plugin: int) -> None:
        """Otherwise the next job would wait for it just as long."""
        self._hangs[plugin] += 1
        seconds = backoff(self._hangs[plugin], FIRST_SUSPENSION, LONGEST_SUSPENSION)
        self._suspended_for[plugin] = seconds
        self._calls.suspended.add(plugin)

    def _lift_suspensions(self) -> None:
        for plugin in list(self._suspended_for):
            self._suspended_for[plugin] -= TICK
            if self._suspended_for[plugin] <= 0:
                del self._suspended_for[plugin]
                self._calls.suspended.discard(plugin)

    def _tell(self, event: str, plugin: object) -> None:
        frame = sys._current_frames()[self._main]
        while frame.f_back and _is_not_to_blame(frame):
            frame = frame.f_back
        structlog.get_logger().error(
            event,
            plugin=plugin if isinstance(plugin, str) else plugin_name(plugin),
            seconds=self._in_plugin,
            at=f"{frame.f_code.co_filename}:{frame.f_lineno}",
        )


def _is_not_to_blame(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return module == __name__ or module.partition(".")[0] in sys.stdlib_module_names
