"""The status page's port: one HTTP/1.1 request on each connection, answered by an ASGI app.

h11 reads and writes HTTP. No ASGI server is used, because each brings an accept loop of its own,
which takes any number of connections and at a stop waits for clients that have ceased to read.
"""

import contextlib
import os
from email.utils import formatdate
from functools import partial
from http import HTTPStatus
from urllib.parse import unquote

import h11
import structlog
import trio
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Scope

from wikibridge.daemon.service import Daemon
from wikibridge.daemon.status.app import create_app
from wikibridge.daemon.status.sources import Sources
from wikibridge.errors import WikibridgeError
from wikibridge.net.acceptor import Acceptor, Caps, Connection
from wikibridge.net.addresses import is_loopback

MOST_CONNECTIONS = 64
LIFETIME = 30
"""Seconds for a connection's one request and its answer."""
ACCEPT_GAP = 0.005
"""Seconds between connections, so that a flood of cheap requests takes little of the daemon."""
_READ_SIZE = 1 << 14
_LAST_READS = 16


async def serve(daemon: Daemon, task_status: trio.TaskStatus[None]) -> None:
    host, port = daemon.settings.server.status_host, daemon.settings.server.status_port
    sockets = await _listen(host, port)
    local = all(is_loopback(each.getsockname()[0]) for each in sockets)
    sources = Sources(daemon)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sources.run)
        nursery.start_soon(serve_http, sockets, create_app(sources, host if local else None))
        address = f"[{host}]" if ":" in host else host
        structlog.get_logger().info("status page", url=f"http://{address}:{port}/")
        task_status.started()


async def _listen(host: str, port: int) -> list[trio.socket.SocketType]:
    try:
        return [each.socket for each in await trio.open_tcp_listeners(port, host=host)]
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "there is no such address"
        raise WikibridgeError(
            f"cannot serve the status page on {host} port {port}: {cause};"
            " change STATUSPORT or STATUSHOST"
        ) from None


async def serve_http(sockets: list[trio.socket.SocketType], app: ASGIApp) -> None:
    """Serve an app that reads no request bodies and streams no answers, until cancelled."""
    caps = Caps(MOST_CONNECTIONS, LIFETIME, ACCEPT_GAP)
    await Acceptor(sockets, caps).serve(partial(_converse, app), isolate=True)


async def _converse(app: ASGIApp, connection: Connection) -> None:
    stream, http = connection.stream, h11.Connection(h11.SERVER)
    with contextlib.suppress(trio.BrokenResourceError):
        try:
            while (request := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await stream.receive_some(_READ_SIZE))
            if not isinstance(request, h11.Request):
                return
            scope = _scope(request)
        except h11.RemoteProtocolError as error:
            app = PlainTextResponse("This is not an HTTP/1 request.\n", error.error_status_hint)
            scope = {"type": "http", "method": "GET"}
        events = await _answer(app, scope)
        await stream.send_all(b"".join(http.send(event) or b"" for event in events))
        # Closing on unread data resets the connection, and the client may then lose the answer.
        await stream.send_eof()
        for _ in range(_LAST_READS):
            if not await stream.receive_some(_READ_SIZE):
                break


def _scope(request: h11.Request) -> Scope:
    path, _, query = request.target.partition(b"?")
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": request.http_version.decode(),
        "method": request.method.decode(),
        "path": unquote(path),
        "raw_path": path,
        "query_string": query,
        "headers": list(request.headers),
    }


async def _answer(app: ASGIApp, scope: Scope) -> list[h11.Event]:
    """Collect the whole answer first, so that the app never meets a slow or broken client."""
    events: list[h11.Event] = []

    async def receive() -> Message:
        return {"type": "http.request"}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            status = HTTPStatus(message["status"])
            own = [("date", formatdate(usegmt=True)), ("connection", "close")]
            headers = [*message["headers"], *own]
            events.append(h11.Response(status_code=status, reason=status.phrase, headers=headers))
        elif scope["method"] != "HEAD":
            events.append(h11.Data(message["body"]))

    try:
        await app(scope, receive, send)
    except Exception:
        # Starlette raises again what its handler has already logged and answered.
        if not events:
            raise
    return [*events, h11.EndOfMessage()]
