"""The daemon's SERVERPORT, on which managers, workers and commands dial in and prove themselves."""

import secrets
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import NamedTuple, Self

import structlog
import trio

from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.client.channel import Channel
from wikibridge.config import Settings
from wikibridge.control.messages import COMMAND
from wikibridge.control.network import NetworkCommands
from wikibridge.errors import WikibridgeError
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.addresses import is_loopback
from wikibridge.net.link import Link, keep_alive
from wikibridge.net.tls import server_context
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.handshake import NOT_LEADING, REFUSAL, SchedulerHandshake

Handler = Callable[[Channel], Awaitable[None]]


class _NotLeadingError(Exception):
    """Agents dial a standby all the time, and that is nothing to log."""


class _Admission(NamedTuple):
    key: str
    handler: Handler
    family: bool
    channels: dict[str, Channel]
    log_context: Mapping[str, object]
    """What the admitting task had bound to its log lines, such as the name of its manager."""


class _Admissions(Mapping[str, str]):
    """The key of each name that may register."""

    def __init__(self) -> None:
        self.by_name: dict[str, _Admission] = {}

    def find(self, name: str) -> _Admission:
        if name in self.by_name:
            return self.by_name[name]
        families = (each for each, admission in self.by_name.items() if admission.family)
        return self.by_name[max(filter(name.startswith, families), key=len, default=name)]

    def __getitem__(self, name: str) -> str:
        """A connection's task asks for the name it was told, so its lines now say whose it is."""
        admission = self.find(name)
        structlog.contextvars.bind_contextvars(**admission.log_context)
        return admission.key

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __len__(self) -> int:
        return len(self.by_name)


class Listener:
    """It opens its port only once somebody is expected."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        if tls is None and not is_loopback(host):
            raise UnfitManagerError(f"listening on {host} needs TLS: set TLSCERTFILE")
        self.host = host
        self.port = port
        self.tls = tls
        self.leads: Callable[[], bool] = lambda: True
        self._admissions = _Admissions()
        self._acceptor: Acceptor | None = None
        self._opened = trio.Event()
        self._commands: NetworkCommands | None = None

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
        await self._open().serve(self._receive, isolate=True)

    async def admit(self, name: str, key: str, handler: Handler, *, family: bool = False) -> None:
        """Run `handler` for each connection that registers as `name`, and close it afterwards.

        A family is every name that begins with `name`. Raises UnfitManagerError.
        """
        await trio.lowlevel.checkpoint()
        self._open()
        self.revoke(name)
        context = structlog.contextvars.get_contextvars()
        self._admissions.by_name[name] = _Admission(key, handler, family, {}, context)

    def take_commands(self, commands: NetworkCommands) -> None:
        """Raises UnfitManagerError."""
        self._commands = commands
        self._open()

    def revoke(self, name: str) -> None:
        if admission := self._admissions.by_name.pop(name, None):
            for channel in admission.channels.values():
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
        nonce = secrets.token_hex(16)
        handshake = SchedulerHandshake(nonce)
        try:
            await link.send([handshake.hello()])
            first = await link.receive_one()
            if self._commands and first.startswith(COMMAND):
                await self._command(self._commands, connection, stream, nonce, first)
                return
            name, admission = await self._register(link, handshake, first)
        except _NotLeadingError:
            return
        except ManagerError as error:
            self._open().complain("registration failed", connection, str(error))
            return
        self._open().trust(connection)
        keep_alive(connection.stream)
        await self._attend(admission, Channel(link, name, str(connection.peer)))

    async def _command(
        self,
        commands: NetworkCommands,
        connection: Connection,
        stream: trio.abc.Stream,
        nonce: str,
        first: bytes,
    ) -> None:
        acceptor, credential = self._open(), first.removeprefix(COMMAND)
        keep_alive(connection.stream)
        try:
            await commands.attend(
                stream, nonce, credential, str(connection.peer), lambda: acceptor.trust(connection)
            )
        except WikibridgeError as error:
            acceptor.complain("command refused", connection, str(error))

    async def _register(
        self, link: Link, handshake: SchedulerHandshake, first: bytes
    ) -> tuple[str, _Admission]:
        try:
            name, welcome = handshake.admit(first, self._admissions)
        except RemoteProtocolError as error:
            if not self.leads():
                await link.send([NOT_LEADING])
                raise _NotLeadingError from None
            await link.send([REFUSAL])
            raise ManagerError(str(error)) from None
        admission = self._admissions.find(name)
        await link.send([welcome])
        if not any(admission is each for each in self._admissions.by_name.values()):
            raise ManagerError(f"{name} is no longer admitted")
        link.trust()
        return name, admission

    async def _attend(self, admission: _Admission, channel: Channel) -> None:
        if earlier := admission.channels.get(channel.name):
            earlier.close("it registered again")
        admission.channels[channel.name] = channel
        try:
            await admission.handler(channel)
        finally:
            channel.close("the connection was closed")
            if admission.channels.get(channel.name) is channel:
                del admission.channels[channel.name]
