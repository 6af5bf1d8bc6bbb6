"""Puts any adapter behind a Wiki connection, for a scheduler in another process."""

import contextlib
import ssl
import time
from collections.abc import Sequence
from functools import partial

import structlog
import trio

from wikibridge.adapters.base import Adapter, ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.agent.leader import Address, LeaderFinder
from wikibridge.adapters.wiki.agent.service import Service
from wikibridge.net.acceptor import Acceptor, Connection
from wikibridge.net.addresses import is_loopback
from wikibridge.net.interfaces import is_local
from wikibridge.net.link import Link
from wikibridge.protocol.codec import encode
from wikibridge.protocol.envelope import parse_key, seal, unseal
from wikibridge.protocol.errors import Code, RemoteProtocolError
from wikibridge.protocol.messages import Reply

SEND_SECONDS = 60
MAX_CLIENTS = 64
MAX_REQUEST = 16 << 20
MAX_REQUEST_AGE = 300
_ONLY_LOCAL = "other machines are refused: run the agent with --connect (TLS) or --allow-insecure"


async def serve_inbound(
    adapter: Adapter,
    host: str,
    port: int,
    name: str,
    key: str,
    tls: ssl.SSLContext | None = None,
    *,
    standbys: Sequence[Address] = (),
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run the adapter and keep it connected to whichever daemon leads, until cancelled.

    Raises UnfitManagerError, or RefusedError if a lone daemon refuses its first registration.
    """
    service = Service(adapter)
    async with trio.open_nursery() as nursery:
        await service.start(nursery)
        task_status.started()
        finder = LeaderFinder(name, key, tls, partial(_converse, service))
        await finder.run([(host, port), *standbys])


async def _converse(service: Service, link: Link) -> None:
    """Answer until the link fails. A call of the adapter is never cut short by that."""
    failures: list[ManagerError] = []
    reading = trio.CancelScope()

    async def send(payloads: Sequence[bytes]) -> None:
        if failures:
            raise failures[0]
        try:
            with trio.move_on_after(SEND_SECONDS):
                return await link.send(payloads)
            raise ManagerError(f"the daemon read nothing for {SEND_SECONDS} s")
        except ManagerError as error:
            failures.append(error)
            reading.cancel()
            raise

    async def push(payloads: Sequence[bytes]) -> None:
        with contextlib.suppress(ManagerError):
            await send(payloads)

    try:
        while not failures:
            with trio.CancelScope() as reading:
                payloads = await link.receive()
            if not failures:
                # Pushes begin only now: the daemon's first queries fetch all that came before.
                await service.answer(payloads, send)
                service.push = push
        raise failures[0]
    finally:
        service.push = None


async def serve_classic(
    adapter: Adapter,
    host: str,
    port: int,
    key: str,
    *,
    allow_insecure: bool = False,
    task_status: trio.TaskStatus[int] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run the adapter as a classic server until cancelled. `start` returns the port.

    Only clients on this machine are obeyed, unless `allow_insecure`. Raises UnfitManagerError.
    """
    number = parse_key(key)
    if not number:
        raise UnfitManagerError(
            "a classic key is read as a 32-bit number, and this one reads as 0, which anybody "
            "can sign with: choose a number from 1 to 4294967295"
        )
    service = Service(adapter)
    async with trio.open_nursery() as nursery:
        await service.start(nursery)
        acceptor = Acceptor.on_port(host, port, MAX_CLIENTS)
        structlog.get_logger().info("listening", host=host, port=acceptor.port)
        if not (allow_insecure or is_loopback(host)):
            structlog.get_logger().warning(_ONLY_LOCAL)
        task_status.started(acceptor.port)
        await acceptor.serve(partial(_answer_one, service, acceptor, number, allow_insecure))


async def _answer_one(
    service: Service, acceptor: Acceptor, key: int, allow_insecure: bool, connection: Connection
) -> None:
    link = Link(connection.stream, MAX_REQUEST)
    replies: list[bytes] = []

    async def keep(payloads: Sequence[bytes]) -> None:
        replies.extend(seal(payload, key, int(time.time())) for payload in payloads)

    try:
        try:
            body = await link.receive_one()
            if not (allow_insecure or is_local(connection.address)):
                raise RemoteProtocolError(_ONLY_LOCAL, Code.UNAUTHORIZED)
            request = unseal(body, key, int(time.time()), MAX_REQUEST_AGE)
        except RemoteProtocolError as error:
            # Unsigned: a signed frame would give the key to whoever asked.
            acceptor.complain("request refused", connection, str(error))
            replies.append(encode(Reply(error.code, str(error))))
        else:
            acceptor.trust(connection)
            await service.answer([request.payload], keep)
        with trio.move_on_after(SEND_SECONDS):
            await link.send(replies)
    except ManagerError as error:
        acceptor.complain("request failed", connection, str(error))
