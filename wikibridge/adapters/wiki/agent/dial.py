"""The manager's end of an inbound connection."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from wikibridge.adapters.base import ManagerError
from wikibridge.net.addresses import is_loopback
from wikibridge.net.link import Link, keep_alive
from wikibridge.net.tls import client_context
from wikibridge.protocol.errors import Code, RemoteProtocolError
from wikibridge.protocol.handshake import ManagerHandshake

PATIENCE = 10
_WRONG_NAME = (62, 64)
"""OpenSSL's codes for a certificate that lacks the host's name, or its address."""


class RefusedError(ManagerError):
    """The two ends do not have the same name and key."""


class DialledLink(Link):
    async def abort(self) -> None:
        """Close it from another task. Whoever reads or writes it gets a ManagerError."""
        await trio.aclose_forcefully(self._transport)


@asynccontextmanager
async def dial(
    host: str, port: int, name: str, key: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[DialledLink]:
    """Connect and register. Off loopback it always uses TLS. Raises ManagerError."""
    if tls is None and not is_loopback(host):
        tls = client_context()
    with trio.move_on_after(PATIENCE) as waiting:
        try:
            plain = await trio.open_tcp_stream(host, port)
        except (OSError, UnicodeError) as error:
            cause = error.__cause__ or error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise ManagerError(f"cannot connect to {host}:{port}: {cause}") from None
    if waiting.cancelled_caught:
        raise ManagerError(f"cannot connect to {host}:{port} within {PATIENCE} s")
    with plain.socket:
        keep_alive(plain)
        secure = tls and trio.SSLStream(plain, tls, server_hostname=host, https_compatible=True)
        link = DialledLink(secure or plain)
        with trio.move_on_after(PATIENCE) as waiting:
            if secure:
                await _verify(secure, host)
            await _register(link, ManagerHandshake(name, key))
        if waiting.cancelled_caught:
            hint = "" if tls else "; it may expect TLS"
            raise ManagerError(f"{host}:{port} did not greet us within {PATIENCE} s{hint}")
        yield link


async def _verify(stream: trio.SSLStream[trio.SocketStream], host: str) -> None:
    try:
        await stream.do_handshake()
    except trio.BrokenResourceError as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ssl.SSLCertVerificationError):
            raise ManagerError(f"the connection broke: {cause}") from None
        if cause.verify_code in _WRONG_NAME:
            problem = f"does not name {host}: dial a name that it has, such as its SERVERHOST"
        else:
            problem = (
                f"is not trusted ({cause.verify_message}): an agent takes a copy of the daemon's"
                " TLSCERTFILE as --ca-file"
            )
        raise ManagerError(f"the daemon's certificate {problem}") from None


async def _register(link: Link, handshake: ManagerHandshake) -> None:
    try:
        await link.send([handshake.register(await link.receive_one())])
        handshake.confirm(await link.receive_one())
    except RemoteProtocolError as error:
        kind = RefusedError if error.code == Code.UNAUTHORIZED else ManagerError
        raise kind(str(error)) from None
    link.trust()
