"""A listening port that strangers cannot clog."""

import errno
import resource
import socket
from collections import Counter
from collections.abc import Awaitable, Callable

import structlog
import trio

from wikibridge.errors import UnfitManagerError

PATIENCE = 10
"""Seconds in which a new connection must prove itself."""
MAX_STRANGERS = 256
COMPLAINT_INTERVAL = 10
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class Connection:
    def __init__(self, stream: trio.SocketStream, host: str) -> None:
        self.stream = stream
        self.host = host
        self.scope = trio.CancelScope(deadline=trio.current_time() + PATIENCE)


class Acceptor:
    """Accepts connections, which count as strangers until they are trusted.

    When there are too many, the oldest stranger of the host with the most makes room, so a
    newcomer always gets in and the process keeps most of its file descriptors.
    """

    def __init__(self, host: str, port: int, max_strangers: int = MAX_STRANGERS) -> None:
        """Bind the port. Raises UnfitManagerError."""
        self._socket = trio.socket.from_stdlib_socket(_bind(host, port))
        self.port: int = self._socket.getsockname()[1]
        self._room = min(max_strangers, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._strangers: dict[Connection, None] = {}
        self._by_host: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

    @classmethod
    def on_port(cls, host: str, port: int, max_strangers: int = MAX_STRANGERS) -> "Acceptor":
        return cls(host, port, max_strangers)

    async def serve(self, receive: Callable[[Connection], Awaitable[None]]) -> None:
        """Run `receive` for each connection, and close it afterwards."""
        with self._socket:
            async with trio.open_nursery() as nursery:
                while True:
                    if connection := await self._accept():
                        nursery.start_soon(self._attend, connection, receive)

    def trust(self, connection: Connection) -> None:
        connection.scope.deadline = float("inf")
        self._forget(connection)

    def complain(self, event: str, connection: Connection, cause: str) -> None:
        """Log a stranger's mistake, but not so often that a flood fills the disk."""
        if trio.current_time() >= self._quiet_until.get(event, float("-inf")):
            self._quiet_until[event] = trio.current_time() + COMPLAINT_INTERVAL
            structlog.get_logger().warning(event, peer=connection.host, port=self.port, cause=cause)

    async def _accept(self) -> Connection | None:
        try:
            accepted, address = await self._socket.accept()
        except OSError as error:
            if error.errno in _EXHAUSTED:
                self._evict()
                await trio.sleep(0.01)
            return None
        if len(self._strangers) >= self._room:
            self._evict()
        connection = Connection(trio.SocketStream(accepted), address[0])
        self._strangers[connection] = None
        self._by_host[connection.host] += 1
        return connection

    async def _attend(
        self, connection: Connection, receive: Callable[[Connection], Awaitable[None]]
    ) -> None:
        with connection.stream.socket, connection.scope:
            await receive(connection)
        self._forget(connection)

    def _evict(self) -> None:
        if self._strangers:
            [(host, _)] = self._by_host.most_common(1)
            oldest = next(connection for connection in self._strangers if connection.host == host)
            oldest.scope.cancel()
            self._forget(oldest)

    def _forget(self, connection: Connection) -> None:
        if connection in self._strangers:
            del self._strangers[connection]
            self._by_host[connection.host] -= 1
            if not self._by_host[connection.host]:
                del self._by_host[connection.host]


def _bind(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: managers that dial "localhost" often try nothing else.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise UnfitManagerError(f"cannot listen on {host}:{port}: {error}") from error
