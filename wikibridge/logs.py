"""Where structlog's events go: readable lines on a terminal, JSON lines anywhere else."""

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import structlog
from structlog.typing import EventDict, WrappedLogger

from wikibridge.text import printable

DEBUG_LEVEL = 4
"""The LOGLEVEL from which debug events are kept."""


class RollingFile:
    """A log file that becomes `name.1` when it is full; `name.1` becomes `name.2`, and so on."""

    def __init__(self, path: Path, max_size: int, depth: int) -> None:
        self._path, self._max_size, self._depth = path, max_size, depth
        path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = self._open()
        # A device such as /dev/null must never be renamed.
        self._rolls = max_size > 0 and path.is_file() and not path.is_symlink()

    def write(self, lines: list[bytes]) -> None:
        size, first = os.fstat(self._descriptor).st_size, 0
        for index, line in enumerate(lines if self._rolls else ()):
            if size and size + len(line) > self._max_size:
                _write_all(self._descriptor, lines[first:index])
                self._roll()
                size, first = 0, index
            size += len(line)
        _write_all(self._descriptor, lines[first:])

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _roll(self) -> None:
        for age in reversed(range(self._depth)):
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{self._path}.{age}" if age else self._path, f"{self._path}.{age + 1}")
        self._path.unlink(missing_ok=True)
        full, self._descriptor = self._descriptor, self._open()
        os.close(full)


class Log:
    """Renders and writes events. `level` is Maui's LOGLEVEL."""

    def __init__(self, level: int = 0) -> None:
        self.level = level
        self._file: RollingFile | None = None
        self._terminal = os.isatty(2)
        self._console = structlog.dev.ConsoleRenderer(
            colors=self._terminal and not os.environ.get("NO_COLOR"), sort_keys=False
        )
        self._encode = msgspec.json.Encoder(enc_hook=str).encode
        self._held: list[bytes] | None = None

    @property
    def to_file(self) -> bool:
        return self._file is not None

    def install(self) -> "Log":
        """Receive the events of every `structlog.get_logger()` in this process."""
        _fill_closed_streams()
        structlog.configure(
            processors=[self._render],
            wrapper_class=structlog.make_filtering_bound_logger(0),
            logger_factory=lambda *_: self,
        )
        return self

    def send_to(self, path: Path | None, max_size: int = 0, depth: int = 0) -> None:
        """Write to a file from now on, or to standard error if there is none or it is unusable."""
        if self._file:
            self._file.close()
        self._file = None
        try:
            self._file = RollingFile(path, max_size, depth) if path else None
        except OSError as error:
            structlog.get_logger().warning(
                "cannot open the log file", path=str(path), problem=error.strerror
            )

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Write the events of a block, which must not await, in one system call."""
        self._held = []
        try:
            yield
        finally:
            lines, self._held = self._held, None
            if lines:
                self._write(lines)

    def msg(self, line: bytes) -> None:
        if self._held is None:
            self._write([line])
        else:
            self._held.append(line)

    debug = info = warning = error = critical = msg

    def _render(self, _logger: WrappedLogger, level: str, event: EventDict) -> bytes:
        if level == "debug" and self.level < DEBUG_LEVEL:
            raise structlog.DropEvent
        if "exc_info" in event:
            event = structlog.processors.format_exc_info(None, level, event)
        if self._terminal and not self._file:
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

    def _write(self, lines: list[bytes]) -> None:
        """A full disk or a closed pipe loses log lines; it never stops the caller."""
        if self._file:
            with contextlib.suppress(OSError):
                return self._file.write(lines)
        with contextlib.suppress(OSError):
            _write_all(2, lines)
        return None


def _fill_closed_streams() -> None:
    """Otherwise the next socket or file to be opened becomes descriptor 2, and receives the log."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))


def _write_all(descriptor: int, lines: list[bytes]) -> None:
    rest = memoryview(b"".join(lines))
    while rest:
        rest = rest[os.write(descriptor, rest) :]
