"""The port and its connections.

Hypercorn speaks HTTP on each connection, but does not accept them: its own loop takes any number,
ends at one connection's exception, and at a stop waits for a client that has ceased to read.
"""

import os
from typing import cast

import structlog
import trio
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, ConnectionState
from hypercorn.utils import wrap_app
from starlette.types import ASGIApp

from wikibridge.daemon.service import Daemon
from wikibridge.daemon.status.app import create_app
from wikibridge.daemon.status.sources import Sources
from wikibridge.errors import WikibridgeError
from wikibridge.net.addresses import is_loopback

MOST_CONNECTIONS = 64
"""One more closes the oldest."""
LIFETIME = 30
"""Seconds for a connection's one request and its answer."""
ACCEPT_GAP = 0.005
"""Seconds between connections, so that a flood of cheap requests takes little of the daemon."""


async def serve(daemon: Daemon, task_status: trio.TaskStatus[None]) -> None:
    host, port = daemon.settings.server.status_host, daemon.settings.server.status_port
    listeners = await _listen(host, port)
    try:
        local = all(is_loopback(each.socket.getsockname()[0]) for each in listeners)
        sources = Sources(daemon)
        server = Server(create_app(sources, local_name=host if local else None))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(sources.run)
            for listener in listeners:
                nursery.start_soon(server.accept, listener, nursery)
            address = f"[{host}]" if ":" in host else host
            structlog.get_logger().info("status page", url=f"http://{address}:{port}/")
            task_status.started()
    finally:
        for listener in listeners:
            listener.socket.close()


async def _listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "there is no such address"
        raise WikibridgeError(
            f"cannot serve the status page on {host} port {port}: {cause};"
            " change STATUSPORT or STATUSHOST"
        ) from None


class Server:
    def __init__(self, app: ASGIApp) -> None:
        self._config = config = Config()
        config.errorlog = None
        config.include_server_header = False
        config.keep_alive_max_requests = config.h2_max_concurrent_streams = 1
        self._app = wrap_app(cast(ASGIFramework, app), 0, "asgi")
        self._open: dict[trio.CancelScope, None] = {}

    async def accept(self, listener: trio.SocketListener, nursery: trio.Nursery) -> None:
        while True:
            try:
                stream = await listener.accept()
            except OSError as error:
                structlog.get_logger().warning("status page not reached", problem=str(error))
                await trio.sleep(1)
                continue
            if len(self._open) >= MOST_CONNECTIONS:
                next(iter(self._open)).cancel()
            nursery.start_soon(self._converse, stream)
            await trio.sleep(ACCEPT_GAP)

    async def _converse(self, stream: trio.SocketStream) -> None:
        scope = trio.move_on_after(LIFETIME)
        self._open[scope] = None
        try:
            with scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_when_cancelled, stream)
                    plain = cast("trio.SSLStream[trio.SocketStream]", stream)
                    context, state = WorkerContext(None), ConnectionState({})
                    await TCPServer(self._app, self._config, context, state, plain).run()
                    scope.cancel()
        except Exception as error:
            structlog.get_logger().debug("status connection dropped", problem=repr(error))
        finally:
            del self._open[scope]


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes from cancellation. Closing the socket ends them."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()
