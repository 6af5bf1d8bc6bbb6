"""Where structlog's events go: readable lines on a terminal, JSON lines anywhere else.

Whoever logs only renders the line and queues it. A thread for each destination does all that can
block: opening, writing and rolling. If a destination stops taking lines, they wait up to
`MAX_BACKLOG`; later ones are dropped and counted.
"""

import atexit
import contextlib
import io
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from queue import SimpleQueue

import msgspec
import structlog
from structlog.contextvars import merge_contextvars
from structlog.typing import EventDict, WrappedLogger

from wikibridge.text import printable

DEBUG_LEVEL = 4
"""The LOGLEVEL from which debug events are kept."""
MAX_BACKLOG = 8 << 20
"""Bytes that may wait for one destination."""
EXIT_PATIENCE = 2.0
"""Seconds that an exit waits for the backlog to be written."""
_PAUSE = 0.005
"""Seconds between writes. Waking the thread for every line would slow the scheduler."""


class Log:
    """Renders events and queues them. `level` is Maui's LOGLEVEL. Any thread may log."""

    def __init__(self, level: int = 0) -> None:
        self.level = level
        self._terminal = os.isatty(2)
        self._console = structlog.dev.ConsoleRenderer(
            colors=self._terminal and not os.environ.get("NO_COLOR"), sort_keys=False
        )
        self._encode = msgspec.json.Encoder(enc_hook=str).encode
        self._stderr = self._writer = _Writer(self._warning)
        self._dropped_by_earlier_files = 0
        self._exit_by: float | None = None

    @property
    def to_file(self) -> bool:
        return self._writer is not self._stderr

    @property
    def dropped(self) -> int:
        """How many lines have been lost, because the log was stuck or could not be written."""
        writers = {self._stderr, self._writer}
        return self._dropped_by_earlier_files + sum(writer.dropped for writer in writers)

    def install(self) -> "Log":
        """Receive this process's structlog events, and what it prints to `sys.stderr`."""
        _fill_closed_streams()
        structlog.configure(
            processors=[self._render],
            wrapper_class=structlog.make_filtering_bound_logger(0),
            logger_factory=lambda *_: self,
        )
        # A warning, a plugin's print or the last error message must not block either.
        if sys.stderr is sys.__stderr__:
            sys.stderr = io.TextIOWrapper(
                _QueuedStream(self._stderr), errors="backslashreplace", line_buffering=True
            )
            os.register_at_fork(after_in_child=lambda: setattr(sys, "stderr", sys.__stderr__))
        atexit.register(self.close)
        return self

    def send_to(self, path: Path | None, max_size: int = 0, depth: int = 0) -> None:
        """Write to a file from now on, or to standard error if there is none or it is unusable."""
        earlier = self._writer if self.to_file else None
        if earlier:
            self._dropped_by_earlier_files += earlier.dropped
            earlier.finish()
        if path:
            file = RollingFile(path, max_size, depth)
            self._writer = _FileWriter(self._warning, file, self._stderr, earlier)
        else:
            self._writer = self._stderr

    def reopen(self) -> None:
        """Open the log file by its name again, as is needed after logrotate has renamed it."""
        self._writer.reopen()

    def flush(self, patience: float = EXIT_PATIENCE) -> None:
        """Block until all that was logged is written, or for `patience` seconds."""
        deadline = time.monotonic() + patience
        for writer in (self._writer, self._stderr):
            writer.wait(deadline)

    def close(self) -> None:
        """Flush before the process ends. All calls together wait for at most `EXIT_PATIENCE`."""
        self._exit_by = self._exit_by or time.monotonic() + EXIT_PATIENCE
        self.flush(max(0.1, self._exit_by - time.monotonic()))

    def msg(self, line: bytes) -> None:
        self._writer.put(line)

    debug = info = warning = error = critical = msg

    def _warning(self, event: EventDict) -> bytes:
        return self._render(None, "warning", event)

    def _render(self, _logger: WrappedLogger, level: str, event: EventDict) -> bytes:
        if level == "debug" and self.level < DEBUG_LEVEL:
            raise structlog.DropEvent
        merge_contextvars(None, level, event)
        if "exc_info" in event:
            event = structlog.processors.format_exc_info(None, level, event)
        if self._terminal and not self.to_file:
            return self._readable(level, event)
        head = {"timestamp": datetime.now(UTC), "level": level, "event": event.get("event")}
        try:
            return self._encode({**head, **event}) + b"\n"
        except (UnicodeError, TypeError):
            texts = {key: printable(str(value)) for key, value in event.items()}
            return self._encode(head | texts) + b"\n"

    def _readable(self, level: str, event: EventDict) -> bytes:
        trace = event.pop("exception", "").splitlines()
        shown = {key: printable(str(value)) for key, value in event.items()}
        shown |= {"timestamp": f"{datetime.now():%H:%M:%S}", "level": level}
        return "\n".join([self._console(None, level, shown), *map(printable, trace), ""]).encode()


class RollingFile:
    """A log file that becomes `name.1` when it is full; `name.1` becomes `name.2`, and so on."""

    def __init__(self, path: Path, max_size: int, depth: int) -> None:
        self.path, self._max_size, self._depth = path, max_size, depth
        self._descriptor: int | None = None
        self._rolls = False

    def write(self, text: bytearray) -> None:
        """Open the file if need be and move `text` into it. An OSError leaves the rest there."""
        while True:
            descriptor = self._open()
            size = os.fstat(descriptor).st_size
            if not self._rolls or size + len(text) <= self._max_size or not text:
                return _write_out(descriptor, text, len(text))
            fits = text.rfind(b"\n", 0, max(0, self._max_size - size)) + 1
            # A line that is longer than a whole file gets one to itself.
            _write_out(descriptor, text, fits if fits or size else text.index(b"\n") + 1)
            if text:
                self._roll()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _open(self) -> int:
        if self._descriptor is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Without O_NONBLOCK, opening a FIFO would wait for a reader.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
            self._descriptor = os.open(self.path, flags, 0o640)
            # A device such as /dev/null must never be renamed.
            self._rolls = self._max_size > 0 and self.path.is_file() and not self.path.is_symlink()
        return self._descriptor

    def _roll(self) -> None:
        for age in reversed(range(self._depth)):
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{self.path}.{age}" if age else self.path, f"{self.path}.{age + 1}")
        self.path.unlink(missing_ok=True)
        self.close()


class _Writer:
    """The lines that wait for standard error, and the thread that writes them."""

    def __init__(self, warning: Callable[[EventDict], bytes]) -> None:
        self._warning = warning
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        # Each counter is changed by one side only, so no lock is needed.
        self._bytes_queued = self._bytes_handled = 0
        self._lines_refused = self._lines_failed = self._lines_reported = 0
        self._finished = False
        self._started = threading.Lock()
        self.thread = threading.Thread(target=self._run, name="log", daemon=True)

    @property
    def dropped(self) -> int:
        return self._lines_refused + self._lines_failed

    def put(self, text: bytes) -> None:
        if text and self._bytes_queued - self._bytes_handled > MAX_BACKLOG:
            self._lines_refused += text.count(b"\n")
            return
        self._bytes_queued += len(text)
        self._queue.put(text)
        if self._started.acquire(blocking=False):
            self.thread.start()

    def wait(self, deadline: float) -> None:
        if self.thread.is_alive():
            self._queue.put(written := threading.Event())
            written.wait(deadline - time.monotonic())

    def reopen(self) -> None:
        """Standard error has no name to open again."""

    def finish(self) -> None:
        """Have the thread end once it has written what is queued."""
        self._finished = True
        self.put(b"")

    def _run(self) -> None:
        # Otherwise writing to a terminal from the background could stop the whole process.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU})
        while not (self._finished and self._queue.empty()):
            items = [self._queue.get()]
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            text = bytearray().join(item for item in items if isinstance(item, bytes))
            size = len(text)
            self._write(text)
            self._bytes_handled += size
            self._lines_failed += text.count(b"\n")
            if not text and self._bytes_queued - self._bytes_handled < MAX_BACKLOG / 2:
                self._report_dropped()
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()
            # Not `time.sleep`, which fails under libfaketime, the usual way to try a clock step.
            select.select((), (), (), _PAUSE)

    def _report_dropped(self) -> None:
        if count := self.dropped - self._lines_reported:
            text = bytearray(self._warning({"event": "log lines dropped", "count": count}))
            self._write(text)
            self._lines_reported += 0 if text else count

    def _write(self, text: bytearray) -> None:
        """Write `text`, and leave in it what is lost, as to a full disk or a closed pipe."""
        with contextlib.suppress(OSError):
            _write_out(2, text, len(text))


class _FileWriter(_Writer):
    """Writes to a file instead. What the file does not take goes to `fallback`."""

    def __init__(
        self,
        warning: Callable[[EventDict], bytes],
        file: RollingFile,
        fallback: _Writer,
        earlier: _Writer | None,
    ) -> None:
        super().__init__(warning)
        self._file, self._fallback, self._earlier = file, fallback, earlier
        self._failing = False
        self.reopen()

    def reopen(self) -> None:
        self._stale = True
        self.put(b"")

    def _run(self) -> None:
        # The earlier writer may still have lines for the same file.
        if self._earlier:
            self._earlier.thread.join(EXIT_PATIENCE)
            self._earlier = None
        super()._run()
        self._file.close()

    def _write(self, text: bytearray) -> None:
        if self._stale:
            self._stale = False
            self._file.close()
        try:
            self._file.write(text)
            self._failing = False
        except OSError as error:
            if not self._failing:
                details = {"path": str(self._file.path), "problem": error.strerror}
                self._fallback.put(self._warning({"event": "cannot write the log file"} | details))
            self._failing = True
            self._fallback.put(bytes(text))
            text.clear()


class _QueuedStream(io.BytesIO):
    """Stands in for the bytes under `sys.stderr`."""

    def __init__(self, writer: _Writer) -> None:
        self._writer = writer

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._writer.put(bytes(data))
        return len(data)

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return os.isatty(2)


def _fill_closed_streams() -> None:
    """Otherwise the next socket or file to be opened becomes descriptor 2, and receives the log."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))


def _write_out(descriptor: int, text: bytearray, size: int) -> None:
    """Move the first `size` bytes of `text` to a descriptor. An OSError leaves whole lines."""
    done = 0
    try:
        while done < size:
            try:
                done += os.write(descriptor, memoryview(text)[done:size])
            except BlockingIOError:
                poller = select.poll()
                poller.register(descriptor, select.POLLOUT)
                poller.poll()
    except OSError:
        whole = text.rfind(b"\n", 0, done) + 1
        if torn := done - whole:
            # A disk that fills takes half a line, which would spoil the next one too.
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, os.lseek(descriptor, -torn, os.SEEK_CUR))
        done = whole
        raise
    finally:
        del text[:done]
