import errno
import os
import socket

import pytest
import trio
import trio.testing
from structlog.testing import capture_logs

from wikibridge.net.acceptor import Acceptor, Caps


async def echo(connection):
    async for data in connection.stream:
        if data == b"bug":
            raise KeyError("bug")
        await connection.stream.send_all(data)


async def is_served(stream):
    try:
        await stream.send_all(b"hello")
        return await stream.receive_some() == b"hello"
    except trio.BrokenResourceError:
        return False


async def test_the_oldest_of_the_peer_with_the_most_makes_room(nursery):
    acceptor = Acceptor.on_port("127.0.0.1", 0, 3)
    nursery.start_soon(acceptor.serve, echo)
    streams = []
    for source in ("127.0.0.2", "127.0.0.3", "127.0.0.3", "127.0.0.2"):
        streams.append(await trio.open_tcp_stream("127.0.0.1", acceptor.port, local_address=source))
        assert await is_served(streams[-1])
    assert [await is_served(stream) for stream in streams] == [True, False, True, True]


async def test_an_exception_ends_only_its_connection_and_a_flood_of_them_is_one_line(nursery):
    acceptor = Acceptor.on_port("127.0.0.1", 0)
    nursery.start_soon(lambda: acceptor.serve(echo, isolate=True))
    with capture_logs() as logs:
        async with await trio.open_tcp_stream("127.0.0.1", acceptor.port) as bystander:
            for _ in range(5):
                async with await trio.open_tcp_stream("127.0.0.1", acceptor.port) as stream:
                    await stream.send_all(b"bug")
                    assert await stream.receive_some() == b""
            assert await is_served(bystander)
    assert [(log["event"], log["cause"]) for log in logs] == [
        ("connection failed", "KeyError('bug')")
    ]


@pytest.mark.parametrize("privileged", [True, False])
async def test_beyond_the_total_only_a_privileged_user_gets_in(tmp_path, nursery, privileged):
    listening = trio.socket.socket(socket.AF_UNIX)
    await listening.bind(path := str(tmp_path / "s"))
    listening.listen()
    caps = Caps(total=1, privileged=[os.getuid()] * privileged, refusal=b"full")
    nursery.start_soon(Acceptor([listening], caps).serve, echo)
    async with await trio.open_unix_socket(path) as first:
        assert await is_served(first)
        async with await trio.open_unix_socket(path) as second:
            assert await is_served(second) if privileged else await second.receive_some() == b"full"
    await trio.testing.wait_all_tasks_blocked(0.01)
    async with await trio.open_unix_socket(path) as third:
        assert await is_served(third)


async def test_running_out_of_descriptors_is_survived(nursery, monkeypatch):
    acceptor = Acceptor.on_port("127.0.0.1", 0)
    accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 3

    def failing(listening):
        if failures:
            raise failures.pop()
        return accept(listening)

    monkeypatch.setattr(socket.socket, "accept", failing)
    nursery.start_soon(acceptor.serve, echo)
    async with await trio.open_tcp_stream("127.0.0.1", acceptor.port) as stream:
        assert await is_served(stream)
