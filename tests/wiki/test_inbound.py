import hmac
import re
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
import trio
import trustme
from structlog.contextvars import bound_contextvars, merge_contextvars
from structlog.testing import capture_logs

from tests.support.contract import INBOUND_KEY
from tests.support.wiki_peers import NODE, inbound, job, listing, start
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.agent.dial import RefusedError
from wikibridge.adapters.wiki.client import mirror
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.model import JobState, Status
from wikibridge.net import acceptor
from wikibridge.net.link import Link
from wikibridge.net.tls import client_context, server_context
from wikibridge.protocol.handshake import ManagerHandshake

OK = "SC=0 RESPONSE=ok"


def push(*records):
    return f"CMD=UPDATEJOBS ARG={len(records)}#{'#'.join(records)}"


async def stranger(rig):
    stream = await trio.open_tcp_stream("127.0.0.1", rig.listener.port)
    link = Link(stream)
    return stream, link, (await link.receive_one()).decode()


async def hung_up(link):
    with pytest.raises(ManagerError):
        await link.receive_one()


async def test_the_opening_is_as_documented():
    async with inbound() as rig:
        _, link, hello = await stranger(rig)
        theirs, ours = re.fullmatch("CMD=HELLO ARG=1 NONCE=([0-9a-f]{32})", hello)[1], "ab" * 16

        def proof(role):
            text = f"{role}:rm:{theirs}:{ours}"
            return hmac.new(INBOUND_KEY.encode(), text.encode(), "sha256").hexdigest()

        await link.send([f"CMD=REGISTER ARG=rm NONCE={ours} PROOF={proof('manager')}".encode()])
        assert await link.receive_one() == f"SC=0 PROOF={proof('scheduler')}".encode()
        await rig.adapter.changed()
        assert rig.adapter.pushed() is None
        assert (await rig.poll(link, job(1))).jobs[0].id == "1"
        assert rig.requests == ["CMD=GETNODES ARG=0:ALL", "CMD=GETJOBS ARG=0:ALL"]


async def test_pushes_that_pile_up_call_for_a_full_poll(monkeypatch):
    monkeypatch.setattr(mirror, "_GROWTH", 2)
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        await rig.poll(link)
        await link.send([push(job(1), job(2), job(3)).encode()])
        await rig.adapter.changed()
        assert rig.adapter.pushed() is None
        await rig.poll(link, job(3))
        assert rig.requests[-1] == "CMD=GETJOBS ARG=0:ALL"
        assert rig.adapter.pushed() is not None


async def test_an_unknown_name_and_a_wrong_key_get_the_same_refusal():
    async with inbound() as rig:
        refusals = set()
        for name, key in (("other", INBOUND_KEY), ("rm", "another key of some length")):
            with pytest.raises(RefusedError) as refusal:
                async with rig.dial(name, key):
                    pass
            refusals.add(str(refusal.value))
        assert len(refusals) == 1
        with pytest.raises(ManagerError, match="not connected"):
            await rig.adapter.poll()
        assert (await rig.adapter.execute([start(1)]))[0].status is Status.UNSENT


async def test_commands_are_pipelined_and_pushes_may_come_between_replies():
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        await rig.poll(link, job(1), job(2))
        call = rig.adapter.execute([start(1), start(2), start(3)])
        frames = OK, push(job(1, "Running")), "SC=-700 RESPONSE=no", OK
        outcomes = await rig.converse(link, call, *frames, expect=3)
        assert [o.status for o in outcomes] == [Status.DONE, Status.REFUSED, Status.DONE]
        await rig.adapter.changed()
        assert [each.state for each in rig.adapter.pushed().jobs] == [JobState.RUNNING]


async def test_listings_and_pushes_count_in_the_order_of_the_wire():
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        before, after = push(job("old")), push(job(1, "Running"), job("new"))
        await rig.poll(link)
        await link.send([before.encode()])
        await rig.adapter.changed()
        frames = listing(NODE), listing(job(1)), after
        report = await rig.converse(link, rig.adapter.poll(full=True), *frames, expect=2)
        assert {each.id: each.state for each in report.jobs} == {"1": "Running", "new": "Idle"}


async def test_a_bad_push_costs_a_full_poll_and_not_the_connection():
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        await rig.poll(link)
        await link.send([f"CMD=UPDATEJOBS ARG=2#{job(1)}".encode()])
        await rig.adapter.changed()
        assert rig.adapter.pushed() is None
        assert (await rig.poll(link, job(1))).jobs
        assert rig.requests[-1] == "CMD=GETJOBS ARG=0:ALL"


async def test_a_miscounted_listing_is_a_failed_poll():
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        await rig.poll(link, job(1))
        with pytest.raises(ManagerError, match="announces 1"):
            await rig.converse(link, rig.adapter.poll(), listing(NODE), "SC=0 ARG=1#", expect=2)
        assert not (await rig.poll(link, job(1))).gone_jobs


async def test_silence_ends_the_connection_and_leaves_starts_unknown(mock_clock):
    async with inbound(timeout=9) as rig, rig.dial() as link:
        await rig.adapter.changed()
        await rig.poll(link)

        async def answer_slowly():
            await link.receive()
            for frame in (OK, OK, push(job(8))):
                mock_clock.jump(8)
                await link.send([frame.encode()])
                await trio.testing.wait_all_tasks_blocked(0.01)
            mock_clock.jump(1)

        rig.nursery.start_soon(answer_slowly)
        outcomes = await rig.adapter.execute([start(name) for name in range(4)])
        assert [o.status for o in outcomes] == [Status.DONE] * 2 + [Status.UNKNOWN] * 2
        await hung_up(link)
        assert (await rig.adapter.execute([start(5)]))[0].status is Status.UNSENT


async def test_a_new_registration_replaces_the_old_and_is_listed_afresh():
    async with inbound() as rig, rig.dial() as old:
        await rig.adapter.changed()
        await rig.poll(old, job(1), job(2))
        async with rig.dial() as new:
            await hung_up(old)
            assert rig.adapter.pushed() is None
            assert (await rig.adapter.execute([start(1)]))[0].status is Status.UNSENT
            assert (await rig.poll(new, job(2))).gone_jobs == ("1",)


async def test_a_reply_to_no_request_ends_the_connection():
    async with inbound() as rig, rig.dial() as link:
        await link.send([OK.encode()])
        await hung_up(link)


@pytest.mark.parametrize("opening", [b"99000000\n", b"GET / HTTP/1.1\r\n", b"00001025\n"])
async def test_a_bad_header_is_refused_without_waiting(opening, mock_clock):
    async with inbound() as rig:
        stream, link, _ = await stranger(rig)
        await stream.send_all(opening)
        await hung_up(link)


async def test_a_stranger_has_a_short_time_and_a_manager_may_stay(mock_clock):
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        _, idle, _ = await stranger(rig)
        mock_clock.jump(acceptor.PATIENCE)
        await hung_up(idle)
        assert (await rig.poll(link)).nodes


async def test_idle_and_garbage_connections_keep_no_manager_out(mock_clock):
    with ExitStack() as crowd, capture_logs() as logs:
        async with inbound() as rig:
            address = ("127.0.0.1", rig.listener.port)
            for number in range(acceptor.MAX_UNTRUSTED + 150):
                connection = crowd.enter_context(socket.create_connection(address))
                if number % 10 == 9:
                    with suppress(ConnectionError):
                        connection.send(b"\xff" * 20)
                await trio.lowlevel.checkpoint()
            async with rig.dial() as link:
                await rig.adapter.changed()
                assert (await rig.poll(link)).nodes
    assert sum(log["event"] == "registration failed" for log in logs) == 1


async def test_a_family_shares_a_key_until_it_is_revoked():
    async def echo(channel):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(channel.serve, print)
            await channel.ask([channel.name.encode()], 60)

    async with inbound() as rig:
        await rig.listener.admit("pool/7/", "its key", echo, family=True)
        async with rig.dial("pool/7/a", "its key") as link:
            assert await link.receive() == [b"pool/7/a"]
            rig.listener.revoke("pool/7/")
            await hung_up(link)
        for name, key in (("pool/7/a", "its key"), ("rm2", INBOUND_KEY)):
            with pytest.raises(RefusedError):
                async with rig.dial(name, key):
                    pass


async def test_tls_needs_a_trusted_certificate(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    async with inbound(tls=server_context(str(pem))) as rig:
        with pytest.raises(ManagerError, match=r"is not trusted .* --ca-file"):
            async with rig.dial(tls=ssl.create_default_context()):
                pass
        async with rig.dial(tls=client_context(authority.cert_pem.bytes().decode())) as link:
            await rig.adapter.changed()
            assert (await rig.poll(link, job(1))).jobs


async def test_a_certificate_for_another_name_says_which_to_dial(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("head").private_key_and_cert_chain_pem.write_to_path(pem)
    async with inbound(tls=server_context(str(pem))) as rig:
        with pytest.raises(ManagerError, match=r"does not name 127\.0\.0\.1: .* SERVERHOST"):
            async with rig.dial(tls=client_context(authority.cert_pem.bytes().decode())):
                pass


def test_any_address_but_loopback_needs_tls():
    with pytest.raises(UnfitManagerError, match="needs TLS"):
        Listener("0.0.0.0", 0)


async def test_a_port_that_is_taken_is_named():
    async with inbound() as rig:
        with pytest.raises(UnfitManagerError, match=f"cannot listen on .*:{rig.listener.port}"):
            await Listener("127.0.0.1", rig.listener.port).admit("rm", INBOUND_KEY, None)


async def test_a_push_that_overtakes_an_older_listing_is_not_lost():
    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        frames = listing(NODE), push(job(2)), listing(job(1))
        report = await rig.converse(link, rig.adapter.poll(), *frames, expect=2)
        assert (sorted(each.id for each in report.jobs), report.gone_jobs) == (["1", "2"], ())
        frames = listing(NODE), listing(job(1))
        report = await rig.converse(link, rig.adapter.poll(full=True), *frames, expect=2)
        assert report.gone_jobs == ("2",)


async def test_a_listing_that_contradicts_a_crossing_push_is_asked_for_again():
    async def answer(link):
        ended = job(1, "Completed")
        for frames in ([push(ended), listing(job(1, "Running"))], [listing(ended)]):
            await link.receive_one(), await link.receive_one()
            await link.send([frame.encode() for frame in (listing(NODE), *frames)])

    async with inbound() as rig, rig.dial() as link:
        await rig.adapter.changed()
        rig.nursery.start_soon(answer, link)
        assert [each.state for each in (await rig.adapter.poll()).jobs] == [JobState.COMPLETED]


async def test_a_registration_may_end_with_a_nul_like_any_frame():
    async with inbound() as rig:
        _, link, hello = await stranger(rig)
        handshake = ManagerHandshake("rm", INBOUND_KEY)
        await link.send([handshake.register(hello.encode()) + b"\0"])
        assert (await link.receive_one()).startswith(b"SC=0 PROOF=")


async def test_a_frame_that_gets_no_answer_is_acknowledged_at_once():
    with socket.create_server(("127.0.0.1", 0)) as server:
        stream = await trio.open_tcp_stream(*server.getsockname())
        with stream.socket, server.accept()[0]:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
            with trio.move_on_after(0):
                await Link(stream).receive_one()
            assert stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK)


async def test_lines_about_a_connection_name_the_manager_that_admitted_it():
    async def fail(channel):
        raise KeyError("bug")

    with capture_logs([merge_contextvars]) as logs:
        async with inbound() as rig:
            with bound_contextvars(manager="pool"):
                await rig.listener.admit("block", INBOUND_KEY, fail, family=True)
            with pytest.raises(ManagerError):
                async with rig.dial("block.1", "wrong"):
                    pass
            async with rig.dial("block.1") as link:
                await hung_up(link)
    assert [(log["event"], log["manager"]) for log in logs] == [
        ("registration failed", "pool"),
        ("connection failed", "pool"),
    ]
