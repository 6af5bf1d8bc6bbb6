"""Accepts connections on listening sockets, within caps that keep clients from clogging them."""

import contextlib
import errno
import math
import resource
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Sequence
from typing import Any, NamedTuple, Self

import structlog
import trio

from wikibridge.errors import UnfitManagerError

PATIENCE = 10
MAX_UNTRUSTED = 256
COMPLAINT_INTERVAL = 10
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)

Peer = str | int
"""An IP address, or on a Unix socket the id of a user."""


class Caps(NamedTuple):
    untrusted: int = MAX_UNTRUSTED
    """Connections not yet trusted. One more closes the oldest of the peer that has the most."""
    patience: float = PATIENCE
    """Seconds after which a connection that is not trusted is closed."""
    gap: float = 0
    """Seconds between connections."""
    per_peer: float = math.inf
    total: float = math.inf
    """A connection beyond this cap or `per_peer` is sent `refusal` and closed."""
    privileged: Container[Peer] = ()
    """The peers that get in beyond `total`."""
    refusal: bytes = b""

    def admits(self, peer: Peer, connections: Counter[Any]) -> bool:
        """`connections` counts those that are open, the newcomer's among them."""
        crowded = connections.total() > self.total and peer not in self.privileged
        return not crowded and connections[peer] <= self.per_peer


class Connection:
    """Cancelling `scope` closes it."""

    def __init__(self, accepted: trio.socket.SocketType, address: Any) -> None:
        self.stream = trio.SocketStream(accepted)
        self.address = address
        self.scope = trio.CancelScope()
        if accepted.family == socket.AF_UNIX:
            credentials = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self.peer: Peer = struct.unpack("iII", credentials)[1]
        else:
            self.peer = address[0]


Receive = Callable[[Connection], Awaitable[None]]


class Acceptor:
    """A TCP connection is untrusted until `trust` is called. The kernel vouches for a Unix one.

    Untrusted connections make room for each other, so a newcomer always gets in, and they never
    hold more than a quarter of the process's file descriptors.
    """

    def __init__(self, sockets: Sequence[trio.socket.SocketType], caps: Caps) -> None:
        self._sockets, self._caps = sockets, caps
        self._room = min(caps.untrusted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._open: Counter[Peer] = Counter()
        self._untrusted: dict[Peer, dict[Connection, None]] = {}
        self._quiet_until: dict[str, float] = {}
        address = sockets[0].getsockname()
        self.port: int = address[1] if isinstance(address, tuple) else 0

    @classmethod
    def on_port(cls, host: str, port: int, untrusted: int = MAX_UNTRUSTED) -> Self:
        """Listen on one address of `host`. Raises UnfitManagerError."""
        try:
            # IPv4 first: managers that dial "localhost" often try nothing else.
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            listening = socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
            )
        except (OSError, ValueError) as error:
            raise UnfitManagerError(f"cannot listen on {host}:{port}: {error}") from error
        return cls([trio.socket.from_stdlib_socket(listening)], Caps(untrusted))

    async def serve(self, receive: Receive, *, isolate: bool = False) -> None:
        """Run `receive` for each connection until cancelled, and then close every socket.

        With `isolate`, an exception in `receive` is logged and ends only its own connection.
        """

        async def isolated(connection: Connection) -> None:
            try:
                await receive(connection)
            except Exception as error:
                self.complain("connection failed", connection, repr(error), exc_info=error)

        try:
            async with trio.open_nursery() as nursery:
                for each in self._sockets:
                    nursery.start_soon(self._accept, each, isolated if isolate else receive)
        finally:
            for each in self._sockets:
                each.close()

    def trust(self, connection: Connection) -> None:
        """Let a connection stay for as long as it likes."""
        connection.scope.deadline = math.inf
        self._forget(connection)

    def complain(self, event: str, connection: Connection, cause: str, **more: object) -> None:
        """Log what went wrong with a client, but not so often that a flood fills the disk."""
        self._warn(event, peer=connection.peer, cause=cause, **more)

    def _warn(self, event: str, **fields: object) -> None:
        if trio.current_time() >= self._quiet_until.get(event, -math.inf):
            self._quiet_until[event] = trio.current_time() + COMPLAINT_INTERVAL
            structlog.get_logger().warning(event, port=self.port or None, **fields)

    async def _accept(self, listening: trio.socket.SocketType, receive: Receive) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    connection = Connection(*await listening.accept())
                except OSError as error:
                    self._warn("cannot accept a connection", cause=error.strerror)
                    if error.errno in _EXHAUSTED:
                        self._evict()
                    await trio.sleep(0.01)
                    continue
                if listening.family != socket.AF_UNIX:
                    self._distrust(connection)
                nursery.start_soon(self._attend, connection, receive)
                if self._caps.gap:
                    await trio.sleep(self._caps.gap)

    def _distrust(self, connection: Connection) -> None:
        if sum(map(len, self._untrusted.values())) >= self._room:
            self._evict()
        connection.scope.deadline = trio.current_time() + self._caps.patience
        self._untrusted.setdefault(connection.peer, {})[connection] = None

    async def _attend(self, connection: Connection, receive: Receive) -> None:
        caps, peer = self._caps, connection.peer
        self._open[peer] += 1
        try:
            with connection.stream.socket, connection.scope:
                if not caps.admits(peer, self._open):
                    with contextlib.suppress(trio.BrokenResourceError):
                        await connection.stream.send_all(caps.refusal)
                else:
                    await receive(connection)
        finally:
            self._forget(connection)
            self._open[peer] -= 1
            if not self._open[peer]:
                del self._open[peer]

    def _evict(self) -> None:
        if self._untrusted:
            of_peer = max(self._untrusted.values(), key=len)
            oldest = next(iter(of_peer))
            oldest.scope.cancel()
            self._forget(oldest)

    def _forget(self, connection: Connection) -> None:
        of_peer = self._untrusted.get(connection.peer, {})
        of_peer.pop(connection, None)
        if not of_peer:
            self._untrusted.pop(connection.peer, None)
