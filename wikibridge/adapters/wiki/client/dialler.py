"""The classic connection: one request and one reply on each, signed unless told otherwise."""

import errno
import os
import socket
import time
from collections.abc import Iterable
from typing import Any

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.client.draining import DrainingConnections
from wikibridge.config import ManagerSettings
from wikibridge.net.interfaces import is_local
from wikibridge.protocol.envelope import Envelope, parse_key, seal, unseal
from wikibridge.protocol.errors import ProtocolError
from wikibridge.protocol.frames import FrameDecoder, encode_frame

READ_SIZE = 1 << 16
_SIZE_OF_HINT = 128


class UnsentError(ManagerError):
    """The request never left."""


class SilenceError(ManagerError):
    """The request left, and no reply came in time."""


def check_link(manager: ManagerSettings) -> None:
    """Raise ManagerError unless the manager's classic link stays on this machine, or may leave."""
    host = manager.host or "localhost"
    if manager.allow_insecure or (manager.type, manager.direction) != ("WIKI", "OUT"):
        return
    try:
        found = socket.getaddrinfo(host, manager.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        # Our own name may resolve later, and every connection is checked again.
        if host.lower() not in ("localhost", socket.gethostname().lower()):
            raise _insecure(manager, f"{host} does not resolve, and may be another") from None
    else:
        _require_local(manager, (address for *_, address in found))


def _require_local(manager: ManagerSettings, addresses: Iterable[Any]) -> None:
    for address in () if manager.allow_insecure else addresses:
        if not is_local(address):
            named = "" if address[0] == manager.host else f" ({address[0]})"
            raise _insecure(manager, f"{manager.host or 'localhost'}{named} is another")


def _insecure(manager: ManagerSettings, finding: str) -> UnsentError:
    signed = manager.key and manager.auth == "CHECKSUM"
    risk = "any frame reveals its key" if signed else "with no key, any reply is believed"
    return UnsentError(
        f"the classic link to {manager.name} is refused: {finding} machine, and {risk}."
        " Run `wikibridge agent` there, which connects with TLS (DIRECTION=IN), or accept the"
        f" risk with RMCFG[{manager.name}] ALLOWINSECURE=TRUE"
    )


class Dialler:
    """Uses bare sockets and waits only when it must, since a start costs little else.

    Without ALLOWINSECURE it checks before each connection that the address is this machine's.
    """

    def __init__(self, manager: ManagerSettings) -> None:
        self._manager = manager
        self._host, self._port = manager.host or "localhost", manager.port
        self.where = f"{self._host}:{self._port}"
        self.draining = DrainingConnections()
        self._timeout = manager.timeout
        self._key: int | None = None
        if manager.auth == "CHECKSUM":
            self._key = parse_key(manager.key.reveal()) if manager.key else 0
        self._has_secret = manager.key is not None
        self._address: tuple[int, Any] | None = None

    async def ask(self, payload: bytes) -> Envelope:
        """Raises UnsentError, SilenceError, or ManagerError if the reply is missing or bad."""
        connection = None
        try:
            signed = payload if self._key is None else seal(payload, self._key, int(time.time()))
            frame = encode_frame(signed)
            with trio.move_on_after(self._timeout):
                connection, sent = await self._connect(frame)
                with self.draining.guard(connection):
                    body = await _converse(connection, memoryview(frame)[sent:])
                return self._open(body)
        except (OSError, UnicodeError, ProtocolError) as error:
            cause = getattr(error, "strerror", None) or error
            if connection is None:
                raise UnsentError(f"cannot connect to {self.where}: {cause}") from None
            raise ManagerError(f"no good reply from {self.where}: {cause}") from None
        if connection is None:
            raise UnsentError(f"cannot connect to {self.where} within {self._timeout} s")
        raise SilenceError(f"no reply from {self.where} within {self._timeout} s")

    async def local_address(self) -> str:
        """The address of this machine that faces the manager. Raises ManagerError."""
        try:
            with trio.fail_after(self._timeout):
                family, address = self._address or (await self._resolve())[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # This only looks up the route.
                return str(probe.getsockname()[0])
        except (OSError, UnicodeError, trio.TooSlowError) as error:
            raise ManagerError(f"cannot find {self.where}: {error}") from None

    def _open(self, body: bytes) -> Envelope:
        # Anyone can sign with the default key, so a reply without that signature is as good.
        if self._key is None or not (self._has_secret or body.startswith((b"CK=", b"SC=-"))):
            return unseal(body)
        if body.startswith(b"SC=-"):
            # So answers a manager that will not give its key away to a request that fails.
            text = body[:_SIZE_OF_HINT].decode(errors="replace")
            raise ProtocolError(f"it refused without signing, so the keys may differ: {text!r}")
        return unseal(body, self._key, int(time.time()))

    async def _resolve(self) -> list[tuple[int, Any]]:
        found = await trio.socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        _require_local(self._manager, (address for *_, address in found))
        return sorted((family, address) for family, *_, address in found)

    async def _connect(self, frame: bytes) -> tuple[socket.socket, int]:
        """Connect and begin to send. The name is looked up again only after a failure."""
        known, self._address = self._address, None
        candidates = [known] if known else await self._resolve()
        failures = []
        for candidate in candidates:
            _require_local(self._manager, [candidate[1]])
            try:
                opened = await _open_with(frame, *candidate)
            except OSError as error:
                failures.append(error)
            else:
                self._address = candidate
                return opened
        raise failures[0]


async def _open_with(frame: bytes, family: int, address: Any) -> tuple[socket.socket, int]:
    connection = socket.socket(family, socket.SOCK_STREAM)
    try:
        connection.setblocking(False)
        if (code := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        try:
            return connection, connection.send(frame)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                raise
        await trio.lowlevel.wait_writable(connection)
        if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        return connection, connection.send(frame)
    except BaseException:
        connection.close()
        raise


async def _converse(connection: socket.socket, unsent: memoryview) -> bytes:
    while unsent:
        await trio.lowlevel.wait_writable(connection)
        unsent = unsent[connection.send(unsent) :]
    decoder = FrameDecoder()
    await trio.lowlevel.wait_readable(connection)
    while (body := decoder.next_frame()) is None:
        try:
            data = connection.recv(READ_SIZE)
        except BlockingIOError:
            await trio.lowlevel.wait_readable(connection)
            continue
        if not data:
            raise ProtocolError("it is cut short" if decoder.pending else "it hung up")
        decoder.feed(data)
    return body
