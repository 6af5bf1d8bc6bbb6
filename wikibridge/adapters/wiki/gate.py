"""A listening port that strangers cannot clog."""

import errno
import resource
import socket
from collections import Counter
from collections.abc import Awaitable, Callable

import structlog
import trio

from wikibridge.adapters.base import UnfitManagerError

PATIENCE = 10
"""Seconds in which a new connection must prove itself."""
MAX_STRANGERS = 256
COMPLAINT_INTERVAL = 10
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class Visitor:
    def __init__(self, stream: trio.SocketStream, host: str) -> None:
        self.stream = stream
        self.host = host
        self.scope = trio.CancelScope(deadline=trio.current_time() + PATIENCE)


class Gate:
    """Accepts connections, which count as strangers until they are trusted.

    When there are too many, the oldest stranger of the host with the most makes room, so a
    newcomer always gets in and the process keeps most of its file descriptors.
    """

    def __init__(self, host: str, port: int, max_strangers: int = MAX_STRANGERS) -> None:
        """Bind the port. Raises UnfitManagerError."""
        self._socket = trio.socket.from_stdlib_socket(_bind(host, port))
        self.port: int = self._socket.getsockname()[1]
        self._room = min(max_strangers, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._strangers: dict[Visitor, None] = {}
        self._by_host: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

    async def serve(self, receive: Callable[[Visitor], Awaitable[None]]) -> None:
        """Run `receive` for each connection, and close it afterwards."""
        with self._socket:
            async with trio.open_nursery() as nursery:
                while True:
                    if visitor := await self._accept():
                        nursery.start_soon(self._attend, visitor, receive)

    def trust(self, visitor: Visitor) -> None:
        visitor.scope.deadline = float("inf")
        self._forget(visitor)

    def complain(self, event: str, visitor: Visitor, cause: str) -> None:
        """Log a stranger's mistake, but not so often that a flood fills the disk."""
        if trio.current_time() >= self._quiet_until.get(event, float("-inf")):
            self._quiet_until[event] = trio.current_time() + COMPLAINT_INTERVAL
            structlog.get_logger().warning(event, peer=visitor.host, port=self.port, cause=cause)

    async def _accept(self) -> Visitor | None:
        try:
            connection, address = await self._socket.accept()
        except OSError as error:
            if error.errno in _EXHAUSTED:
                self._evict()
                await trio.sleep(0.01)
            return None
        if len(self._strangers) >= self._room:
            self._evict()
        visitor = Visitor(trio.SocketStream(connection), address[0])
        self._strangers[visitor] = None
        self._by_host[visitor.host] += 1
        return visitor

    async def _attend(
        self, visitor: Visitor, receive: Callable[[Visitor], Awaitable[None]]
    ) -> None:
        with visitor.stream.socket, visitor.scope:
            await receive(visitor)
        self._forget(visitor)

    def _evict(self) -> None:
        if self._strangers:
            [(host, _)] = self._by_host.most_common(1)
            oldest = next(visitor for visitor in self._strangers if visitor.host == host)
            oldest.scope.cancel()
            self._forget(oldest)

    def _forget(self, visitor: Visitor) -> None:
        if visitor in self._strangers:
            del self._strangers[visitor]
            self._by_host[visitor.host] -= 1
            if not self._by_host[visitor.host]:
                del self._by_host[visitor.host]


def _bind(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: managers that dial "localhost" often try nothing else.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise UnfitManagerError(f"cannot listen on {host}:{port}: {error}") from error
