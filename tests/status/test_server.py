"""Connections, in-process."""

import pytest
import trio
import trio.testing
from starlette.responses import Response

from wikibridge.daemon.status.server import LIFETIME, Server


@pytest.mark.parametrize("ending", ["lifetime", "stop"])
async def test_a_client_that_ceases_to_read_is_let_go(ending, mock_clock):
    size, ended = 32 << 20, trio.Event()

    async def app(scope, receive, send):
        try:
            await Response(bytes(size))(scope, receive, send)
        finally:
            ended.set()

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, await trio.testing.open_stream_to_socket_listener(listener) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Server(app).accept, listener, nursery)
            await client.send_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            received = await client.receive_some()
            await trio.testing.wait_all_tasks_blocked()
            assert received.startswith(b"HTTP/1.1 200") and not ended.is_set()
            if ending == "lifetime":
                mock_clock.jump(LIFETIME + 1)
                await ended.wait()
            nursery.cancel_scope.cancel()
        assert sum([len(part) async for part in client]) < size
