import time

import pytest
import trio
from msgspec.structs import replace

from tests.support.contract import INBOUND_KEY, background, reach, wiki_adapter
from tests.support.memory_manager import MemoryManager
from tests.support.wiki_peers import inbound, signed, start
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.agent.connections import serve_classic, serve_inbound
from wikibridge.adapters.wiki.agent.dial import RefusedError
from wikibridge.config import Secret
from wikibridge.model import (
    Annotate,
    ClassLimits,
    JobState,
    ManagerReservation,
    NodeState,
    Outcome,
    Status,
)
from wikibridge.net.link import Link
from wikibridge.protocol.envelope import unseal
from wikibridge.protocol.frames import encode_frame

WAYS = pytest.mark.parametrize("way", ["inbound", "classic"])


@pytest.fixture
def manager():
    return MemoryManager()


async def exchange(port, frame):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(frame)
        return await Link(stream).receive_one()


async def next_push(adapter):
    await adapter.changed()
    return adapter.pushed()


async def test_changes_are_pushed_and_so_is_what_is_gone(manager):
    async with reach(manager, "inbound") as watcher:
        await watcher.poll()
        job_id = await manager.submit()
        assert (await next_push(watcher.adapter)).jobs == (manager.truth.jobs[job_id],)
        manager.truth.drop_job(job_id)
        assert (await next_push(watcher.adapter)).jobs[0].state is JobState.REMOVED
        manager.truth.drop_node("n0")
        assert (await next_push(watcher.adapter)).nodes[0].state is NodeState.DOWN
        report = await watcher.poll(full=True)
        assert (report.gone_jobs, report.gone_nodes) == ((job_id,), ("n0",))


@WAYS
async def test_reservations_limits_and_notes_cross_the_wire(manager, way):
    manager.annotates = True
    limits = (ClassLimits("batch", max_jobs=3),)
    reservations = (ManagerReservation("r#1", ("n0",), 10, 20),)
    manager.truth.list_class_limits(limits)
    async with reach(manager, way) as watcher:
        report = await watcher.poll()
        assert report.class_limits == limits
        assert report.nodes == tuple(manager.truth.nodes.values())
        manager.truth.list_reservations(reservations)
        await watcher.until(lambda: watcher.view.reservations == reservations)
        note = Annotate(await manager.submit(), "waits; for #2")
        assert watcher.adapter.annotates and await watcher.do(note) == [Status.DONE]
        assert manager.commands == [note]


@WAYS
async def test_every_kind_of_outcome_crosses_the_wire(manager, way):
    outcomes = [
        Outcome(Status.REFUSED, "busy", passing=True),
        Outcome(Status.UNKNOWN, "qrun hung"),
        Outcome(Status.UNSENT, "no qrun"),
    ]

    async def execute(commands):
        return [outcomes[int(command.job)] for command in commands]

    manager.execute = execute
    async with reach(manager, way) as watcher:
        await watcher.poll()
        assert await watcher.adapter.execute([start(0), start(1), start(2)]) == outcomes


async def test_a_long_pipeline_keeps_its_order(manager):
    async with reach(manager, "inbound") as watcher:
        starts = [start(await manager.submit()) for _ in range(3000)]
        await watcher.poll()
        assert set(await watcher.do(*starts)) == {Status.DONE}
        assert manager.commands == starts


async def test_the_agent_dials_again_when_it_is_thrown_out(manager):
    async with inbound() as rig:
        arguments = manager, "127.0.0.1", rig.listener.port, "rm", INBOUND_KEY
        await rig.nursery.start(serve_inbound, *arguments)
        await rig.adapter.changed()
        await rig.adapter.poll()
        successor = wiki_adapter(rig.listener)
        await rig.nursery.start(successor.run)
        await manager.submit()
        await successor.changed()
        report = await successor.poll()
        assert (len(report.nodes), len(report.jobs)) == (2, 1)


async def test_an_agent_with_the_wrong_key_gives_up(manager):
    async with inbound() as rig:
        with pytest.RaisesGroup(RefusedError):
            await serve_inbound(manager, "127.0.0.1", rig.listener.port, "rm", "wrong")


@pytest.mark.parametrize(
    "frame",
    [
        signed("CMD=CANCELJOB ARG=1 TYPE=ADMIN", key=43),
        signed("CMD=CANCELJOB ARG=1 TYPE=ADMIN", skew=-400),
        encode_frame(b"CMD=CANCELJOB ARG=1 TYPE=ADMIN"),
        encode_frame(b"CK=nonsense"),
    ],
    ids=["key", "age", "bare", "envelope"],
)
async def test_a_request_that_fails_its_check_gets_no_signature(manager, frame):
    async with background() as nursery:
        port = await nursery.start(serve_classic, manager, "127.0.0.1", 0, "42")
        reply = await exchange(port, frame)
        assert reply.startswith(b"SC=-") and unseal(reply).time is None
        assert not manager.commands


async def test_the_daemon_says_that_the_keys_differ(manager):
    async with background() as nursery:
        port = await nursery.start(serve_classic, manager, "127.0.0.1", 0, "42")
        with pytest.raises(ManagerError, match="keys differ"):
            await wiki_adapter(port=port, key=Secret("43")).poll()


async def test_a_key_that_reads_as_zero_is_refused(manager):
    with pytest.raises(UnfitManagerError, match="reads as 0"):
        await serve_classic(manager, "127.0.0.1", 0, "secret")


async def test_queries_by_id_and_time_and_requests_that_it_does_not_take(manager):
    first, second = await manager.submit(), await manager.submit()
    async with background() as nursery:
        port = await nursery.start(serve_classic, manager, "127.0.0.1", 0, "42")

        async def ask(payload):
            return unseal(await exchange(port, signed(payload)), 42).payload.decode()

        assert (await ask(f"CMD=GETJOBS ARG=0:{second}:77")).startswith(f"SC=0 ARG=1#{second}:")
        assert await ask(f"CMD=GETJOBS ARG={int(time.time()) + 99}:ALL") == "SC=0 ARG=0#"
        manager.truth.put_job(replace(manager.truth.jobs[first], name="changed"))
        assert (await ask("CMD=GETJOBS ARG=5:ALL")).startswith("SC=0 ARG=2#")
        assert (await ask("CMD=DANCE ARG=1")).startswith("SC=-300 ")
        assert (await ask("CMD=SIGNALJOB ARG=1 VALUE=9")).startswith("SC=-810 ")
