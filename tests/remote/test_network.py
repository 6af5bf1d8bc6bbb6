"""Commands on SERVERPORT with a real munged: what is refused, and how the leader is found."""

import argparse
import contextlib
import hashlib
import os
import signal
import socket
import ssl

import pytest
import trio
import trustme

from tests.support.hosts import Munged, open_folder, require
from wikibridge.adapters.wiki.client.listener import Listener
from wikibridge.cli import client
from wikibridge.config import load_settings
from wikibridge.config.certificate import make_certificate
from wikibridge.control import munge, network, server
from wikibridge.control.messages import COMMAND, Query, StandbyError, credential_terms
from wikibridge.control.server import Route, routes
from wikibridge.daemon.remote import serve_commands
from wikibridge.errors import WikibridgeError
from wikibridge.net.link import Link
from wikibridge.net.tls import client_context
from wikibridge.protocol.handshake import ManagerHandshake
from wikibridge.transport import dial

REQUEST = b'{"request":"Change"}\n'
TLS = "TLSCERTFILE ../server.pem\nTLSKEYFILE ../server.key\n"


class Change(Query, frozen=True):
    text: str = ""


@pytest.fixture(scope="module")
def folder():
    require("munged", "munge")
    with open_folder() as folder, Munged(folder / "munge.sock"):
        for name in ("server", "other"):
            certificate, key = make_certificate(["head"])
            (folder / f"{name}.pem").write_text(certificate)
            (folder / f"{name}.key").write_text(key)
        yield folder


class Head:
    """A daemon's port and control socket, with one request behind them."""

    def __init__(self):
        self.done, self.asked, self.behaviour = [], 0, "lead"
        self.scope = trio.CancelScope()

    async def run(self, config, task_status):
        settings = load_settings(config)
        self.config, self.listener = config, Listener.from_settings(settings)
        with self.scope:
            async with trio.open_nursery() as nursery:
                await nursery.start(self.listener.run)
                table = routes(Route(Change, self._change))
                await nursery.start(serve_commands, settings, self.listener, table)
                self.address = f"127.0.0.1:{self.listener.port}"
                task_status.started(self)

    async def _change(self, request, call):
        self.asked += 1
        if self.behaviour == "wait":
            raise StandbyError("it waits as the standby")
        self.done.append(request.text)
        if self.behaviour == "die":
            self.scope.cancel()
        if self.behaviour != "lead":
            await trio.sleep_forever()
        return call.uid


class Site:
    def __init__(self, folder, nursery):
        self.folder, self._nursery = folder, nursery

    def config(self, text):
        home = self.folder / os.urandom(4).hex()
        home.mkdir()
        usual = "RMCFG[a] TYPE=LOCAL\nCLIENTAUTH MUNGE\nMUNGESOCKET ../munge.sock\nSERVERPORT 0\n"
        (home / "maui.cfg").write_text(usual + text)
        return home / "maui.cfg"

    async def head(self, text=TLS):
        return await self._nursery.start(Head().run, self.config(text))

    async def ask(self, *addresses, text=TLS, config=None, request=Change()):  # noqa: B008
        config = config or self.config(f"{text}\nSERVERHOST {' '.join(addresses)}")
        daemon = client.find_daemon(argparse.Namespace(config=config))
        return await trio.to_thread.run_sync(client.ask, daemon, request, int)

    async def greeted(self, head):
        """Return a link to a head that has TLS, its stream, and the terms of a credential."""
        plain = await trio.open_tcp_stream("127.0.0.1", head.listener.port)
        tls = client_context(file=self.folder / "server.pem")
        stream = trio.SSLStream(plain, tls, server_hostname="head", https_compatible=True)
        link = Link(stream)
        return link, stream, (await link.receive_one())[-32:].decode()

    def credential(self, nonce, certificate="server", request=REQUEST):
        der = ssl.PEM_cert_to_DER_cert((self.folder / f"{certificate}.pem").read_text())
        payload = credential_terms(nonce, der) + hashlib.sha256(request).digest()
        return COMMAND + munge.encode(payload, str(self.folder / "munge.sock"))


@pytest.fixture
async def site(folder, nursery, monkeypatch):
    monkeypatch.setattr(dial, "RETRY_INTERVAL", 0.05)
    return Site(folder, nursery)


@contextlib.contextmanager
def frozen():
    """The kernel accepts connections for a process that is stopped."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield f"127.0.0.1:{listening.getsockname()[1]}"


@pytest.mark.parametrize("text", [TLS, ""])
async def test_a_large_request_is_answered_for_its_user(site, text):
    head, request = await site.head(text), Change("é" * 400_000)
    assert await site.ask(head.address, text=text, request=request) == os.geteuid()
    assert head.done == [request.text]


async def test_a_credential_serves_one_connection_one_server_and_one_request(site):
    head = await site.head()
    _, _, earlier = await site.greeted(head)
    for make, cause in (
        # munged has seen none of these, as after its restart or at a standby.
        (lambda nonce: site.credential(earlier), b"another connection"),
        (lambda nonce: site.credential(nonce, "other"), b"another connection"),
        (lambda nonce: site.credential(nonce, request=b"{}\n"), b"another request"),
        (lambda nonce: COMMAND + b"MUNGE:\0\xff:", b"MUNGE says"),
        (lambda nonce: COMMAND, b"MUNGE says"),
    ):
        link, stream, nonce = await site.greeted(head)
        await link.send([make(nonce)])
        if (reply := await stream.receive_some()) == b".\n":
            await stream.send_all(REQUEST)
            reply = await stream.receive_some()
        assert reply.startswith(b"!") and cause in reply
    assert not head.asked


async def test_the_port_is_shut_to_commands_unless_configured(site):
    head = await site.head(TLS + "CLIENTAUTH NONE")
    assert head.listener.port == 0
    await head.listener.admit("a", "k" * 16, None)
    with pytest.raises(WikibridgeError, match="CLIENTAUTH is not set"):
        await site.ask(f"127.0.0.1:{head.listener.port}")


async def test_managers_share_the_port(site):
    head, registered = await site.head(), trio.Event()

    async def handler(channel):
        registered.set()

    await head.listener.admit("a", "k" * 16, handler)
    link, _, nonce = await site.greeted(head)
    hello = f"CMD=HELLO ARG=1 NONCE={nonce}".encode()
    await link.send([ManagerHandshake("a", "k" * 16).register(hello)])
    await registered.wait()


async def test_only_the_sites_certificate_is_trusted(site):
    head = await site.head(TLS.replace("server", "other"))
    with pytest.raises(WikibridgeError, match="not vouched for"):
        await site.ask(head.address)
    pems = [(site.folder / f"{name}.pem").read_text() for name in ("server", "other")]
    (site.folder / "both.pem").write_text("".join(pems))
    await site.ask(head.address, text="TLSCERTFILE ../both.pem")


@pytest.mark.parametrize("name", ["127.0.0.1", "web.example.org"])
async def test_an_authority_vouches_only_for_the_host_that_it_names(site, name):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(site.folder / "ca.pem")
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(site.folder / "web.pem")
    head = await site.head("TLSCERTFILE ../web.pem")
    refused = pytest.raises(WikibridgeError, match="does not name")
    with contextlib.nullcontext() if name == "127.0.0.1" else refused:
        await site.ask(head.address, text="TLSCERTFILE ../ca.pem")


async def test_each_user_has_a_cap_that_frees_itself(site, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS_PER_USER", 1)
    head = await site.head()
    link, stream, nonce = await site.greeted(head)
    await link.send([site.credential(nonce)])
    assert await stream.receive_some() == b".\n"
    with pytest.raises(WikibridgeError, match="too many commands"):
        await site.ask(head.address)
    await stream.send_all(b"x" * (server.MAX_REQUEST + 1))
    assert b"larger than" in await stream.receive_some()
    assert not await stream.receive_some()
    await site.ask(head.address)


async def test_a_munged_that_is_down_or_stuck_is_named_and_outlasted(site, monkeypatch):
    head = await site.head(TLS + "MUNGESOCKET ../late.sock")
    with pytest.raises(WikibridgeError, match="scheduler refuses: munged does not answer"):
        await site.ask(head.address)
    with pytest.raises(WikibridgeError, match="this host cannot vouch for you: munged does not"):
        await site.ask(head.address, text=TLS + "MUNGESOCKET ../late.sock")
    with Munged(site.folder / "late.sock") as munged:
        munged.process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(WikibridgeError, match="within"):
            patch.setattr(network, "MUNGE_TIMEOUT", 0.1)
            await site.ask(head.address)
        await site.ask(config=head.config)
        munged.process.send_signal(signal.SIGCONT)
        await site.ask(head.address)
    assert len(head.done) == 2


async def test_the_leader_is_found_behind_hosts_that_are_frozen_dead_or_waiting(site):
    dead, standby, leader = [await site.head() for _ in range(3)]
    dead.scope.cancel()
    standby.behaviour = "wait"
    with frozen() as silent:
        await site.ask(silent, dead.address, standby.address, leader.address)
    assert (standby.done, leader.done) == ([], [""])


async def test_a_command_waits_for_the_standby_to_take_over(site, nursery):
    standby = await site.head()
    standby.behaviour = "wait"

    async def take_over():
        while standby.asked < 3:
            await trio.sleep(0.01)
        standby.behaviour = "lead"

    nursery.start_soon(take_over)
    with frozen() as silent:
        await site.ask(silent, standby.address)
    assert standby.done == [""]


async def test_a_standbys_own_socket_leads_on_to_the_leader(site):
    standby, leader = await site.head(), await site.head()
    standby.behaviour = "wait"
    with pytest.raises(client.NotRunningError, match="waits as the standby"):
        await site.ask(standby.address)
    with standby.config.open("a") as file:
        file.write(f"SERVERHOST {standby.address} {leader.address}")
    await site.ask(config=standby.config)
    assert leader.done == [""]


@pytest.mark.parametrize("behaviour", ["die", "freeze"])
async def test_a_request_that_got_no_answer_goes_to_no_other_host(site, behaviour, monkeypatch):
    monkeypatch.setattr(dial, "HEAD_START", 30)
    first, second = await site.head(), await site.head()
    first.behaviour = behaviour
    config = site.config(f"{TLS}SERVERHOST {first.address} {second.address}")
    # Only the wait for the answer is short, so that a slow machine still has time to dial.
    daemon = client.find_daemon(argparse.Namespace(config=config))._replace(timeout=0.2)
    with pytest.raises(WikibridgeError, match="check whether it did"):
        await trio.to_thread.run_sync(client.tell, daemon, Change())
    while not first.done:
        await trio.sleep(0.01)
    assert (first.done, second.done) == ([""], [])


async def test_a_command_for_a_watcher_that_is_down_spares_the_live_daemon(site):
    live = await site.head()
    with pytest.raises(client.NotRunningError):
        await site.ask(live.address, text=f"{TLS}SERVERMODE TEST")
    assert not live.asked


async def test_naming_this_host_needs_no_munge(site):
    head = await site.head("CLIENTAUTH NONE")
    args = argparse.Namespace(config=head.config, server_hosts=("localhost",))
    await trio.to_thread.run_sync(client.tell, client.find_daemon(args), Change())
    assert head.done == [""]


async def test_a_crowd_that_overfills_the_port_is_served_in_the_end(site):
    head, answers = await site.head(), []
    head.listener._acceptor._room = 3
    daemon = client.find_daemon(
        argparse.Namespace(config=site.config(f"{TLS}CLIENTTIMEOUT 120\nSERVERHOST {head.address}"))
    )

    async def ask():
        answers.append(await trio.to_thread.run_sync(client.ask, daemon, Change(), int))

    async with trio.open_nursery() as crowd:
        for _ in range(12):
            crowd.start_soon(ask)
    assert len(answers) == len(head.done) == 12


@pytest.mark.parametrize("local", [True, False])
async def test_a_command_may_be_told_to_wait_for_ever(site, local):
    text = f"{TLS}CLIENTTIMEOUT INFINITY"
    head = await site.head(text)
    await site.ask(head.address, text=text, config=head.config if local else None)
    assert head.done == [""]
