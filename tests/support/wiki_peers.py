"""Scripted resource managers for the daemon's side of each Wiki connection."""

import time
from contextlib import asynccontextmanager, suppress

import trio

from tests.support.contract import INBOUND_KEY, background, wiki_adapter
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.wiki.agent.dial import dial
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.model import Share, Start
from wikibridge.net.link import Link
from wikibridge.protocol.envelope import seal, unseal
from wikibridge.protocol.frames import encode_frame

NODE = "n1:STATE=Idle;CPROC=4;"


def job(name, state="Idle", updated=0, more=""):
    tasks = "TASKLIST=n1;" if state == "Running" else ""
    return f"{name}:UPDATETIME={updated};STATE={state};UNAME=alice;QUEUETIME=5;{tasks}{more}"


def listing(*records):
    return f"SC=0 ARG={len(records)}#{'#'.join(records)}"


def start(name, node="n1"):
    return Start(str(name), (Share(node, 1),))


def signed(payload, key=42, skew=0):
    return encode_frame(seal(payload.encode(), key, int(time.time()) + skew))


class ClassicPeer:
    """`script` maps the beginning of a request to a payload, raw bytes, or an async function."""

    def __init__(self):
        self.nodes, self.jobs = [NODE], []
        self.script = {}
        self.requests = []
        self.skew = 0

    async def answer(self, request):
        for beginning, reply in self.script.items():
            if request.startswith(beginning):
                return await reply(request) if callable(reply) else reply
        if request.startswith("GET"):
            return listing(*(self.nodes if request.startswith("GETNODES") else self.jobs))
        return "SC=0 RESPONSE=ok"

    async def listen(self, nursery):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.port = listener.socket.getsockname()[1]
        nursery.start_soon(trio.serve_listeners, self.attend, [listener])

    async def attend(self, stream):
        with suppress(trio.BrokenResourceError, ManagerError):
            request = unseal(await Link(stream).receive_one()).payload.decode()
            self.requests.append(request.removeprefix("CMD="))
            reply = await self.answer(self.requests[-1])
            await stream.send_all(signed(reply, 42, self.skew) if isinstance(reply, str) else reply)

    def times(self, command="GETJOBS"):
        queries = (request for request in self.requests if request.startswith(command))
        return [int(query.partition("=")[2].partition(":")[0]) for query in queries]


@asynccontextmanager
async def classic(peer, **options):
    async with background() as nursery:
        await peer.listen(nursery)
        adapter = wiki_adapter(port=peer.port, **options)
        await nursery.start(adapter.run)
        yield adapter


class Inbound:
    def __init__(self, nursery, listener, adapter):
        self.nursery, self.listener, self.adapter = nursery, listener, adapter

    def dial(self, name="rm", key=INBOUND_KEY, tls=None):
        return dial("127.0.0.1", self.listener.port, name, key, tls)

    async def converse(self, link, call, *frames, expect):
        """Make a call of the adapter, answering with the frames once `expect` requests are in."""

        async def answer():
            self.requests = [(await link.receive_one()).decode() for _ in range(expect)]
            await link.send([frame.encode() for frame in frames])

        self.nursery.start_soon(answer)
        return await call

    async def poll(self, link, *jobs):
        frames = listing(NODE), listing(*jobs)
        return await self.converse(link, self.adapter.poll(), *frames, expect=2)


@asynccontextmanager
async def inbound(tls=None, **options):
    async with background() as nursery:
        listener = Listener("127.0.0.1", 0, tls)
        await nursery.start(listener.run)
        adapter = wiki_adapter(listener, **options)
        await nursery.start(adapter.run)
        yield Inbound(nursery, listener, adapter)
