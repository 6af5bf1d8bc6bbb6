"""Starts one command for the supervisor, in the process group that it is given."""

import contextlib
import os
import signal
from typing import NamedTuple

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Command(NamedTuple):
    job: str
    record: str
    """The path of the record to make."""
    argv: tuple[bytes, ...]
    directory: bytes
    environment: dict[bytes, bytes]
    umask: int
    output: bytes
    errors: bytes
    """Empty to share the output file."""
    spare_group: int
    """That of an earlier job, which the runner will never signal again. 0 if there is none."""


def spawn(command: Command, group: int) -> int:
    """Return the process id. Raises OSError, or ValueError for text that no program can be given.

    posix_spawn is quick, but cannot set a directory or a umask, so this changes our own.
    """
    try:
        os.chdir(command.directory)
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"there is no directory {os.fsdecode(command.directory)!r}") from None
    umask, files = os.umask(command.umask), []
    try:
        for path in filter(None, (command.output, command.errors)):
            files.append(_open_output(os.fsdecode(path)))
        return _spawn_here(command, group, files[0], files[-1])
    finally:
        for descriptor in files:
            os.close(descriptor)
        os.umask(umask)
        os.chdir("/")


def _spawn_here(command: Command, group: int, output: int, errors: int) -> int:
    environment = command.environment
    if not _is_here(environment.get(b"PWD", b"")):
        environment[b"PWD"] = os.getcwdb()
    # posix_spawnp looks for the program on our own PATH.
    os.putenv(b"PATH", environment.get(b"PATH", os.defpath))
    streams = [
        (os.POSIX_SPAWN_DUP2, 2, 0),  # Our standard error is /dev/null.
        (os.POSIX_SPAWN_DUP2, output, 1),
        (os.POSIX_SPAWN_DUP2, errors, 2),
    ]

    def run(*argv: bytes) -> int:
        return os.posix_spawnp(
            argv[0],
            argv,
            environment,
            file_actions=streams,
            setpgroup=group,
            setsigmask=(),
            setsigdef=_IGNORED_BY_PYTHON,
        )

    try:
        return run(*command.argv)
    except OSError:
        # A shell runs a script that lacks `#!`. Otherwise it says what is wrong, in the usual way.
        return run(*_shell(environment), b"-c", b'exec "$@"', b"job", *command.argv)


def _shell(environment: dict[bytes, bytes]) -> list[bytes]:
    """Debian's sh drops variables with odd names, such as the function behind `module load`."""
    plain = all(name.isascii() and name.decode().isidentifier() for name in environment)
    return [b"/bin/sh"] if plain or not os.path.exists("/bin/bash") else [b"/bin/bash", b"-p"]


def _is_here(path: bytes) -> bool:
    with contextlib.suppress(OSError):
        return path.startswith(b"/") and os.path.samefile(path, ".")
    return False


def _open_output(path: str) -> int:
    # Appending loses nothing of an earlier run. Not blocking spares us a pipe with no reader.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    os.set_blocking(descriptor, True)
    return descriptor
