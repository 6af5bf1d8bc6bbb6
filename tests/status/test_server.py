"""Connections, in-process."""

import pytest
import trio
import trio.testing
from starlette.responses import Response

from tests.support.contract import background
from wikibridge.daemon.status.server import ACCEPT_GAP, LIFETIME, MOST_CONNECTIONS, serve_http

SIZE = 32 << 20


async def app(scope, receive, send):
    if scope["path"] == "/bug":
        raise KeyError("bug")
    await Response(bytes(SIZE) if scope["path"] == "/big" else scope["path"])(scope, receive, send)


async def start(nursery):
    """Return a function that opens a connection and sends bytes on it."""
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(serve_http, [listener.socket], app)

    async def connect(data):
        client = await trio.testing.open_stream_to_socket_listener(listener)
        await client.send_all(data)
        return client

    return connect


def get(path, method="GET", more=""):
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n{more}\r\n".encode()


async def answer(client):
    async with client:
        return b"".join([part async for part in client])


@pytest.mark.parametrize("ending", ["lifetime", "stop"])
async def test_a_client_that_ceases_to_read_is_let_go(ending, mock_clock):
    async with background() as nursery:
        client = await (await start(nursery))(get("/big"))
        assert (await client.receive_some()).startswith(b"HTTP/1.1 200")
        await trio.testing.wait_all_tasks_blocked()
        if ending == "lifetime":
            mock_clock.jump(LIFETIME + 1)
            assert len(await answer(client)) < SIZE - 100_000
    if ending == "stop":
        assert len(await answer(client)) < SIZE - 100_000


@pytest.mark.parametrize(
    ("request_", "beginning", "end"),
    [
        (get("/caf%C3%A9%20x?a=b"), b"HTTP/1.1 200 OK", "/café x".encode()),
        (get("/a") + get("/b"), b"HTTP/1.1 200", b"\r\n\r\n/a"),
        (get("/a", "HEAD"), b"HTTP/1.1 200", b"\r\n\r\n"),
        (b"GET /old HTTP/1.0\r\n\r\n", b"HTTP/1.1 200", b"/old"),
        (get("/a", "POST", "Content-Length: 50000\r\n") + bytes(50000), b"HTTP/1.1 200", b"/a"),
        (get("/a", more="Connection: Upgrade\r\nUpgrade: h2c\r\n"), b"HTTP/1.1 200", b"/a"),
        (get("/a", more=f"Cookie: {'x' * 50000}\r\n"), b"HTTP/1.1 431", b"request.\n"),
        (b"\x16\x03\x01\xff\r\n\r\n", b"HTTP/1.1 400", b"request.\n"),
    ],
    ids=["escapes", "two", "head", "1.0", "body", "upgrade", "long", "tls"],
)
async def test_a_connection_gets_one_answer(nursery, request_, beginning, end):
    text = await answer(await (await start(nursery))(request_))
    assert text.startswith(beginning) and text.endswith(end)


async def test_one_connections_exception_ends_nothing_else(nursery):
    connect = await start(nursery)
    assert await answer(await connect(get("/bug"))) == b""
    assert (await answer(await connect(get("/a")))).endswith(b"/a")


async def test_a_flood_is_let_in_slowly_and_closes_its_own_oldest(nursery, mock_clock):
    connect = await start(nursery)
    clients = [await connect(b"GET / HT") for _ in range(MOST_CONNECTIONS)]
    last, ended = await connect(get("/a")), {}

    async def wait_for(client):
        await answer(client)
        ended[client] = trio.current_time()

    for client in [*clients, last]:
        nursery.start_soon(wait_for, client)
    while last not in ended:
        await trio.testing.wait_all_tasks_blocked(0.002)
        mock_clock.jump(ACCEPT_GAP)
    assert ended.keys() == {clients[0], last}
    assert ended[last] >= (MOST_CONNECTIONS - 1) * ACCEPT_GAP
