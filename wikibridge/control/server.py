"""Serves a control socket. Any local user may connect; the kernel says who it is."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import structlog
import trio

from wikibridge.control.messages import (
    END,
    ERROR,
    MAX_REQUEST,
    PART,
    STANDBY,
    Query,
    StandbyError,
    name_of,
    short_address,
)
from wikibridge.errors import WikibridgeError
from wikibridge.net.acceptor import Acceptor, Caps, Connection
from wikibridge.text import printable

REQUEST_TIMEOUT = 10
SEND_TIMEOUT = 60
MAX_CONNECTIONS = 1024
MAX_CONNECTIONS_PER_USER = 256
CAPS_REFUSAL = "too many commands are running at once; try again"

Q = TypeVar("Q", bound=Query)


class Call:
    """One request being answered."""

    def __init__(
        self, stream: trio.abc.Stream, uid: int, host: str = "", digest: bytes | None = None
    ) -> None:
        self.uid = uid
        self.host = host
        """The address from which it came; empty for the control socket."""
        self._stream = stream
        self._digest = digest
        """The SHA-256 of the only request that the caller's credential covers."""
        self._scope = trio.CancelScope()
        self._gone = False

    async def send(self, part: object) -> None:
        """Send a part of the answer, and let other tasks run."""
        await self._write(PART + msgspec.json.encode(part))

    async def _write(self, line: bytes) -> None:
        if self._gone:
            return await trio.lowlevel.checkpoint()
        try:
            with trio.fail_after(SEND_TIMEOUT):
                await self._stream.send_all(line + b"\n")
        except (trio.TooSlowError, trio.BrokenResourceError):
            self._hang_up()
        return None

    async def _read(self) -> bytearray:
        line = bytearray()
        with trio.move_on_after(REQUEST_TIMEOUT), contextlib.suppress(trio.BrokenResourceError):
            async for data in self._stream:
                line += data
                if len(line) > MAX_REQUEST:
                    raise WikibridgeError(f"the request is larger than {MAX_REQUEST} bytes")
                if b"\n" in data:
                    if self._digest not in (None, hashlib.sha256(line).digest()):
                        raise WikibridgeError("the credential was made for another request")
                    return line
        raise WikibridgeError(f"no whole request arrived within {REQUEST_TIMEOUT} s")

    async def _watch(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            await self._stream.receive_some(1)
        self._hang_up()

    def _hang_up(self) -> None:
        self._gone = True
        self._scope.cancel()


@dataclass(frozen=True)
class Route(Generic[Q]):
    """`answer` returns the last part of the answer, if any, or raises a WikibridgeError.

    It is cancelled if the client goes away.
    """

    request: type[Q]
    answer: Callable[[Q, Call], Awaitable[object]]


def routes(*each: Route[Any]) -> dict[str, Route[Any]]:
    return {name_of(route.request): route for route in each}


class _Named(msgspec.Struct):
    request: str


async def serve_control(
    path: Path,
    table: Mapping[str, Route[Any]],
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Answer requests until cancelled. The caller must hold the lock that guards `path`."""
    acceptor = Acceptor([_listen(path)], user_caps())

    async def receive(connection: Connection) -> None:
        await converse(Call(connection.stream, int(connection.peer)), table)

    try:
        task_status.started()
        await acceptor.serve(receive, isolate=True)
    finally:
        path.unlink(missing_ok=True)


def user_caps() -> Caps:
    return Caps(
        per_peer=MAX_CONNECTIONS_PER_USER,
        total=MAX_CONNECTIONS,
        privileged=(0, os.geteuid()),
        refusal=error_line(CAPS_REFUSAL) + b"\n",
    )


def _listen(path: Path) -> trio.socket.SocketType:
    listening = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with short_address(path) as address:
            listening.bind(address)
        path.chmod(0o666)
        listening.listen(MAX_CONNECTIONS)
    except OSError as error:
        listening.close()
        raise WikibridgeError(f"cannot listen on {path}: {error.strerror or error}") from None
    return trio.socket.from_stdlib_socket(listening)


async def converse(call: Call, table: Mapping[str, Route[Any]]) -> None:
    try:
        route, request = _decode(await call._read(), table)
    except WikibridgeError as error:
        await call._write(error_line(str(error)))
        return
    with call._scope:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call._watch)
            ending = await _answer(route, request, call)
            # What was carried out is acknowledged even if that stopped the server.
            with trio.move_on_after(1, shield=True) if len(ending) < 4096 else trio.CancelScope():
                await call._write(ending)
            nursery.cancel_scope.cancel()


def _decode(line: bytearray, table: Mapping[str, Route[Any]]) -> tuple[Route[Any], Query]:
    try:
        name = msgspec.json.decode(line, type=_Named).request
        if name not in table:
            raise WikibridgeError(f"this server does not know the request {name[:80]!r}")
        return table[name], msgspec.json.decode(line, type=table[name].request)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise WikibridgeError(f"bad request: {error}") from None


async def _answer(route: Route[Any], request: Query, call: Call) -> bytes:
    try:
        last = await route.answer(request, call)
        return END if last is None else b"".join((PART, msgspec.json.encode(last), b"\n", END))
    except StandbyError as error:
        return error_line(str(error), STANDBY)
    except WikibridgeError as error:
        return error_line(str(error))
    except Exception as error:
        structlog.get_logger().exception("a request failed", request=name_of(route.request))
        return error_line(f"the request failed with {type(error).__name__}; see the server's log")


def error_line(message: str, mark: bytes = ERROR) -> bytes:
    return mark + msgspec.json.encode("\n".join(map(printable, message.split("\n"))))
