"""A command that comes over the network is answered in lines, and only on its own credential."""

import hashlib
from typing import Any
from unittest import mock

import msgspec
import trio
import trio.testing

from wikibridge.control import munge, requests
from wikibridge.control.messages import COMMAND, END, ERROR, PART, Query, credential_terms
from wikibridge.control.network import NetworkCommands
from wikibridge.control.server import Call, Route, routes
from wikibridge.errors import WikibridgeError
from wikibridge.net.link import Link
from wikibridge.protocol.frames import encode_frame

_NONCE = "1" * 32
_REQUESTS = [
    kind for kind in vars(requests).values() if isinstance(kind, type) and issubclass(kind, Query)
]


async def _serve(credential: bytes, request: bytes) -> tuple[bytes, list[Query]]:
    """Return what the client is sent, and the requests that reached a handler."""
    heard: list[Query] = []

    async def answer(query: Any, call: Call) -> object:
        heard.append(query)
        return query

    client, server = trio.testing.memory_stream_pair()
    commands = NetworkCommands(routes(*(Route(kind, answer) for kind in _REQUESTS)), b"")
    await client.send_all(encode_frame(COMMAND + credential))
    try:
        first = await Link(server).receive_one()
        await client.send_all(request)
        await commands.attend(server, _NONCE, first.removeprefix(COMMAND), "host", lambda: None)
    except WikibridgeError:
        assert not heard
    await server.aclose()
    return b"".join([bytes(data) async for data in client]), heard


async def _opened(decode: Any, credential: bytes, *_: Any, **__: Any) -> tuple[int, bytes]:
    assert decode is munge.decode
    return 1000, credential


def check_command(data: bytes) -> None:
    """The first line is what munged finds in the credential, with `{}` for what is due there."""
    claim, _, request = data.partition(b"\n")
    due = credential_terms(_NONCE, b"") + hashlib.sha256(request).digest()
    credential = claim.replace(b"{}", due)
    with mock.patch.object(trio.to_thread, "run_sync", _opened):
        clock = trio.testing.MockClock(autojump_threshold=0)
        sent, heard = trio.run(_serve, credential, request, clock=clock)
    assert credential == due or not heard
    for line in sent.splitlines():
        assert line == END or line.startswith((PART, ERROR))
        if line.startswith(ERROR):
            message = msgspec.json.decode(line[1:], type=str)
            assert message.replace("\n", "").isprintable() and "server's log" not in message
