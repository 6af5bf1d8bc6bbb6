"""Asks a running daemon, or a manager that takes jobs, over its control socket."""

import argparse
import contextlib
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from wikibridge.control.messages import (
    END,
    ERROR,
    MAX_REQUEST,
    STANDBY,
    Query,
    StandbyError,
    daemon_socket,
    short_address,
    submit_socket,
)
from wikibridge.errors import WikibridgeError

T = TypeVar("T")


class NotRunningError(WikibridgeError):
    """Nothing listens on the socket."""


class HungUpError(WikibridgeError):
    """The server went away, so the request may or may not have been carried out."""


class Server(NamedTuple):
    path: Path
    timeout: float = 30
    """Seconds for which it may stay silent: CLIENTTIMEOUT."""


def add_options(parser: argparse.ArgumentParser, *, json: bool = True) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="the daemon's maui.cfg")
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def find_daemon(args: argparse.Namespace) -> Server:
    from wikibridge.config import locate

    location = locate(args.config)
    return Server(daemon_socket(Path(location.state_dir)), location.timeout)


def find_submit_socket(args: argparse.Namespace, manager: str | None = None) -> Server:
    """Find the named manager, or the only one that takes jobs."""
    daemon = find_daemon(args)
    sockets = sorted(daemon.path.parent.glob(submit_socket(Path(), "*").name))
    live = {path.stem.partition("-")[2]: path for path in sockets if listens(path)}
    if not live:
        _connect(daemon.path, daemon.timeout).close()
        raise NotRunningError("no manager of TYPE=LOCAL or TYPE=PILOT is running to take the job")
    if manager and manager not in live:
        raise WikibridgeError(f"{manager} takes no jobs here; these do: {', '.join(live)}")
    if not manager and len(live) > 1:
        raise WikibridgeError(f"several managers take jobs ({', '.join(live)}): name one")
    return Server(live[manager or next(iter(live))], daemon.timeout)


def ask(server: Server, request: Query, answer: type[T], *, patient: bool = False) -> T:
    """Return the last part of the answer. A patient client waits for it without limit."""
    parts = list(stream(server, request, answer, patient=patient))
    if not parts:
        raise WikibridgeError("the server gave no answer")
    return parts[-1]


def tell(server: Server, request: Query) -> None:
    """Return once the request has been carried out."""
    for _ in stream(server, request, object):
        pass


def stream(server: Server, request: Query, part: type[T], *, patient: bool = False) -> Iterator[T]:
    """Yield the parts of the answer. Use them quickly: a server waits a minute for a reader."""
    line = _encode(request)
    decode = msgspec.json.Decoder(part).decode
    connection = _connect(server.path, None if patient else server.timeout)
    with connection, connection.makefile("rb", 1 << 16) as replies:
        try:
            # A server that refuses the connection has still written why.
            with contextlib.suppress(ConnectionError):
                connection.sendall(line)
            while (reply := replies.readline()).endswith(b"\n"):
                if reply.startswith(END):
                    return
                if reply.startswith(ERROR):
                    raise WikibridgeError(msgspec.json.decode(reply[1:], type=str))
                if reply.startswith(STANDBY):
                    raise StandbyError(msgspec.json.decode(reply[1:], type=str))
                yield decode(reply[1:])
        except TimeoutError:
            raise WikibridgeError(
                f"no answer came within {server.timeout} s (CLIENTTIMEOUT)"
            ) from None
        except msgspec.DecodeError as error:
            raise WikibridgeError(f"the daemon may be of another version: {error}") from None
        except ConnectionError:
            pass
    raise HungUpError("the connection closed before the answer was complete")


def listens(path: Path) -> bool:
    try:
        _connect(path, 1).close()
    except NotRunningError:
        return False
    return True


def _encode(request: Query) -> bytes:
    try:
        line = msgspec.json.encode(request) + b"\n"
    except UnicodeError:
        raise WikibridgeError("an argument is not valid UTF-8") from None
    if len(line) > MAX_REQUEST:
        raise WikibridgeError(f"the request is larger than {MAX_REQUEST} bytes")
    return line


def _connect(path: Path, timeout: float | None) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        with short_address(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise NotRunningError(
                f"no daemon is listening at {path}: start one with `wikibridge serve`,"
                " or name its maui.cfg with --config"
            ) from None
        raise WikibridgeError(f"cannot connect to {path}: {error.strerror or error}") from None
    return connection
