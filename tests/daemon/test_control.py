import argparse
import os
import socket

import pytest
import trio

from wikibridge.cli import client
from wikibridge.control import server
from wikibridge.control.messages import MAX_REQUEST, Query, short_address, submit_socket
from wikibridge.control.server import Route, routes, serve_control
from wikibridge.errors import WikibridgeError
from wikibridge.transport import find_submit_socket


class Count(Query, frozen=True):
    up_to: int
    text: str = ""


class Fail(Query, frozen=True):
    bug: bool


class Wait(Query, frozen=True):
    pass


async def count(request, call):
    for number in range(request.up_to):
        await call.send([number, request.text])
    return [call.uid, "last"]


async def fail(request, call):
    raise KeyError("secret") if request.bug else WikibridgeError("no \x1b[2J")


@pytest.fixture
async def path(tmp_path, nursery):
    path = tmp_path / ("deep" * 40) / "test.sock"
    path.parent.mkdir()
    await nursery.start(serve_control, path, routes(Route(Count, count), Route(Fail, fail)))
    return path


async def ask(path, request):
    return await trio.to_thread.run_sync(
        lambda: list(client.stream(client.Server(path), request, object))
    )


async def connect(path, data=b""):
    with short_address(path) as address:
        stream = await trio.open_unix_socket(address)
    await stream.send_all(data)
    return stream


async def test_parts_arrive_in_order_and_the_caller_is_known(path):
    text = 'a\nb "é"'
    assert await ask(path, Count(2, text)) == [[0, text], [1, text], [os.getuid(), "last"]]
    assert path.stat().st_mode & 0o777 == 0o666


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Fail(bug=False), r"^no \\x1b\[2J$"),
        (Fail(bug=True), "failed with KeyError; see"),
        (Wait(), "does not know the request 'Wait'"),
        (Count("x"), "bad request: Expected `int`"),
        (Count(1, "\udcff"), "not valid UTF-8"),
        (Count(1, "x" * MAX_REQUEST), "larger than"),
    ],
)
async def test_a_failure_is_one_message_and_the_server_goes_on(path, request_, message):
    with pytest.raises(WikibridgeError, match=message):
        await ask(path, request_)
    assert await ask(path, Count(0))


@pytest.mark.parametrize(
    "data",
    [b"\n", b"\xff\xfe\n", b'{"request":"\xff"}\n', b'{"a":' + b"[" * 99_999 + b"\n"],
    ids=["empty", "binary", "not UTF-8", "deep"],
)
async def test_garbage_is_refused(path, data):
    async with await connect(path, data) as stream:
        assert (await stream.receive_some()).startswith(b'!"bad request')


async def test_an_endless_request_is_refused(path):
    async with await connect(path, b"x" * (MAX_REQUEST + 1)) as stream:
        assert b"larger than" in await stream.receive_some()


async def test_a_silent_client_is_dropped(path, autojump_clock):
    autojump_clock.autojump_threshold = 0.05
    async with await connect(path, b'{"request"') as stream:
        assert b"no whole request" in await stream.receive_some()
    assert trio.current_time() >= server.REQUEST_TIMEOUT


async def test_a_client_that_does_not_read_holds_up_nobody(path):
    async with await connect(path, b'{"request":"Count","up_to":1000000000}\n'):
        assert len(await ask(path, Count(3))) == 4


async def test_connections_are_bounded(tmp_path, nursery, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS_PER_USER", 2)
    await nursery.start(serve_control, path := tmp_path / "s", routes(Route(Count, count)))
    async with await connect(path), await connect(path):
        with pytest.raises(WikibridgeError, match="too many commands"):
            await ask(path, Count(0))


async def test_a_handler_is_cancelled_when_its_client_goes(tmp_path, nursery):
    began, ended = trio.Event(), trio.Event()

    async def wait(request, call):
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            ended.set()

    await nursery.start(serve_control, tmp_path / "s", routes(Route(Wait, wait)))
    async with await connect(tmp_path / "s", b'{"request":"Wait"}\n'):
        await began.wait()
    await ended.wait()
    assert ended.is_set()


def test_no_daemon_is_a_clear_message(tmp_path):
    with socket.socket(socket.AF_UNIX) as stale, short_address(tmp_path / "stale") as address:
        stale.bind(address)
    for name in ("stale", "absent", "no/folder"):
        with pytest.raises(client.NotRunningError, match="start one with `wikibridge serve`"):
            client.tell(client.Server(tmp_path / name), Wait())


async def test_the_only_live_submit_socket_is_found(tmp_path, nursery):
    (tmp_path / "maui.cfg").write_text("RMCFG[a] TYPE=LOCAL\n")
    args = argparse.Namespace(config=tmp_path / "maui.cfg")
    submit_socket(tmp_path, "stale").touch()
    await nursery.start(serve_control, submit_socket(tmp_path, "a"), {})
    assert find_submit_socket(client.find_daemon(args)).path == submit_socket(tmp_path, "a")
    await nursery.start(serve_control, submit_socket(tmp_path, "b"), {})
    with pytest.raises(WikibridgeError, match=r"several managers take jobs \(a, b\)"):
        find_submit_socket(client.find_daemon(args))
