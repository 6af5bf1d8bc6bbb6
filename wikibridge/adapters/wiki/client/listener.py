"""The daemon's SERVERPORT, on which managers and pilot workers dial in and prove themselves."""

import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import NamedTuple, Self

import structlog
import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.config import Settings
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.addresses import is_loopback
from wikibridge.net.link import Link, keep_alive
from wikibridge.net.tls import server_context
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.handshake import REFUSAL, SchedulerHandshake

Handler = Callable[[Channel], Awaitable[None]]


class _Guest(NamedTuple):
    key: str
    handler: Handler
    family: bool
    channels: dict[str, Channel]


class _GuestList(Mapping[str, str]):
    """The key of each name that may register."""

    def __init__(self) -> None:
        self.guests: dict[str, _Guest] = {}

    def find(self, name: str) -> _Guest:
        if name in self.guests:
            return self.guests[name]
        families = (each for each, guest in self.guests.items() if guest.family)
        return self.guests[max(filter(name.startswith, families), key=len, default=name)]

    def __getitem__(self, name: str) -> str:
        return self.find(name).key

    def __iter__(self) -> Iterator[str]:
        return iter(self.guests)

    def __len__(self) -> int:
        return len(self.guests)


class Listener:
    """It opens its port only once somebody is expected."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        if tls is None and not is_loopback(host):
            raise UnfitManagerError(f"listening on {host} needs TLS: set TLSCERTFILE")
        self.host = host
        self.port = port
        self.tls = tls
        self._list = _GuestList()
        self._acceptor: Acceptor | None = None
        self._opened = trio.Event()

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Raises UnfitManagerError."""
        server = settings.server
        certificate = server.tls_certificate
        tls = server_context(certificate, server.tls_key) if certificate else None
        return cls(server.bind, server.port, tls)

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        await self._opened.wait()
        await self._open().serve(self._receive)

    async def admit(self, name: str, key: str, handler: Handler, *, family: bool = False) -> None:
        """Run `handler` for each connection that registers as `name`, and close it afterwards.

        A family is every name that begins with `name`. Raises UnfitManagerError.
        """
        await trio.lowlevel.checkpoint()
        self._open()
        self.revoke(name)
        self._list.guests[name] = _Guest(key, handler, family, {})

    def revoke(self, name: str) -> None:
        if guest := self._list.guests.pop(name, None):
            for channel in guest.channels.values():
                channel.close("it is no longer admitted")

    def _open(self) -> Acceptor:
        if self._acceptor is None:
            self._acceptor = Acceptor.on_port(self.host, self.port)
            self.port = self._acceptor.port
            self._opened.set()
        return self._acceptor

    async def _receive(self, connection: Connection) -> None:
        stream: trio.abc.Stream = connection.stream
        if self.tls:
            stream = trio.SSLStream(stream, self.tls, server_side=True, https_compatible=True)
        link = Link(stream)
        try:
            name, guest = await self._register(link)
        except ManagerError as error:
            self._open().complain("registration failed", connection, str(error))
            return
        self._open().trust(connection)
        keep_alive(connection.stream)
        await self._host(guest, Channel(link, name, connection.host))

    async def _register(self, link: Link) -> tuple[str, _Guest]:
        handshake = SchedulerHandshake()
        await link.send([handshake.hello()])
        try:
            name, welcome = handshake.admit(await link.receive_one(), self._list)
        except RemoteProtocolError as error:
            await link.send([REFUSAL])
            raise ManagerError(str(error)) from None
        guest = self._list.find(name)
        await link.send([welcome])
        if not any(guest is each for each in self._list.guests.values()):
            raise ManagerError(f"{name} is no longer admitted")
        link.trust()
        return name, guest

    async def _host(self, guest: _Guest, channel: Channel) -> None:
        if earlier := guest.channels.get(channel.name):
            earlier.close("it registered again")
        guest.channels[channel.name] = channel
        try:
            await guest.handler(channel)
        except Exception:
            # The port is shared, so a bug that one peer has found must not reach the others.
            structlog.get_logger().exception("connection failed", name=channel.name)
        finally:
            channel.close("the connection was closed")
            if guest.channels.get(channel.name) is channel:
                del guest.channels[channel.name]
