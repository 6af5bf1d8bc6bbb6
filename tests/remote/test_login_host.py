"""A head and a login host, each with its own network and its own munged."""

import contextlib
import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.daemon import WIKIBRIDGE, DaemonProcess, job
from tests.support.hosts import STRANGER, Host, Munged, open_folder, require

ADDRESSES = {"head": "192.0.2.1", "login": "192.0.2.2"}
MANAGER = """
import sys
from tests.support.daemon import ScriptedManager
with ScriptedManager(["n1:STATE=Idle;CPROC=2;"], sys.argv[1:]) as manager:
    print(manager.config + manager.private, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def site(pytestconfig):
    require("munged", "munge", "ip", "unshare", "nsenter", "setpriv", namespaces=True)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(open_folder())
        head, login = (stack.enter_context(Host(name, folder, ADDRESSES)) for name in ADDRESSES)
        head.join(login)
        owners = {1: "alice", 2: "bob", 3: "bob"}
        jobs = [job(id, UNAME=user, STARTDATE="{now+3000}") for id, user in owners.items()]
        manager = subprocess.Popen(
            [*head.prefix, "env", "-C", pytestconfig.rootpath, WIKIBRIDGE[0], "-c", MANAGER, *jobs],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(manager)
        *lines, private = (manager.stdout.readline() for _ in range(3))
        homes = {name: folder / name for name in ("head", "login", "stranger")}
        for home in homes.values():
            home.mkdir()
        config = "".join(lines) + "SERVERHOST head\nMUNGESOCKET munge.sock\nADMIN2 bob"
        daemon = DaemonProcess(homes["head"], config, private, prefix=head.prefix)
        head.shell(f"umask 077; {' '.join(WIKIBRIDGE)} init --login-hosts {homes['head']}")
        for name, home in homes.items():
            if name != "head":
                shutil.copy(daemon.config, home)
                shutil.copy(daemon.home / "server.pem", home)
            key = b"x" * 64 if name == "stranger" else b"k" * 64
            host = head if name == "head" else login
            stack.enter_context(Munged(home / "munge.sock", key, host.prefix))
        login.shell(f"mount -t tmpfs none {homes['head']}")
        stack.enter_context(daemon).until_up()

        def run(user, line, home="login"):
            return login.run(user, *line.split(), home=homes[home])

        def states():
            rows = json.loads(daemon.command("showq", "--json").stdout)
            return {row["id"]: row["state"] for row in rows}

        yield SimpleNamespace(daemon=daemon, run=run, states=states, login=login, homes=homes)


def test_a_user_looks_and_holds_only_their_own_job(site):
    assert "Total Jobs: 3" in site.run("alice", "showq").stdout
    assert site.run("alice", "sethold 1").returncode == 0
    for line in ("sethold 2", "canceljob 2", "changeparam ADMIN1 alice"):
        refused = site.run("alice", line)
        assert refused.returncode == 1
        assert "user alice may not do this" in refused.stderr
    assert site.states().items() >= {"1": "UserHold", "2": "Idle"}.items()
    event = site.daemon.until(lambda: site.daemon.events("command"))[0]
    assert (event["user"], event["peer"]) == ("alice", ADDRESSES["login"])


def test_the_authority_table_applies(site):
    assert site.run("bob", f"setspri 5 1 --host={ADDRESSES['head']} --port 40559").returncode == 0
    assert "needs ADMIN1" in site.run("bob", "schedctl -k").stderr


def test_a_user_whom_the_head_does_not_know_may_only_look(site):
    assert site.run(STRANGER, "checkjob 2").returncode == 0
    assert "5009, who has no name on the scheduler's host" in site.run(STRANGER, "sethold 2").stderr


def test_a_wrong_key_is_refused_even_for_root(site):
    refused = site.run(0, "sethold 3", home="stranger")
    assert refused.returncode == 1
    assert "different MUNGE keys" in refused.stderr
    assert site.states()["3"] == "Idle"


def test_a_replayed_request_is_refused(site):
    """The login host's user records an exchange of their own, and sends it again."""
    script = """
import hashlib, socket
from wikibridge.control import munge
from wikibridge.control.messages import COMMAND, credential_terms
from wikibridge.net.tls import client_context
request, frame = b'{"request":"ShowUsage"}\\n', None
for _ in range(2):
    tls = client_context(file="server.pem")
    link = tls.wrap_socket(socket.create_connection(("head", 40559)), server_hostname="head")
    replies = link.makefile("rb")
    terms = credential_terms(replies.read(63)[-32:].decode(), link.getpeercert(True))
    body = COMMAND + munge.encode(terms + hashlib.sha256(request).digest(), "munge.sock")
    frame = frame or b"%08d\\n" % len(body) + body
    link.sendall(frame)
    if (reply := replies.readline()) == b".\\n":
        link.sendall(request)
        reply = replies.readline()
    print(reply.decode(), end="")
"""
    argv = [*site.login.prefix, "env", "-C", site.homes["login"], WIKIBRIDGE[0], "-c", script]
    first, second = subprocess.run(argv, capture_output=True, text=True).stdout.splitlines()
    assert first.startswith("+{")
    assert second.startswith("!") and "Replayed" in second


def test_without_the_certificate_nothing_is_sent(site):
    config = site.homes["login"] / "plain.cfg"
    config.write_text("SERVERHOST head\nCLIENTAUTH MUNGE\nMUNGESOCKET munge.sock")
    assert "only over TLS" in site.run("alice", f"showq --config {config}").stderr


def test_a_user_is_not_told_to_start_a_daemon(site):
    silent = site.run("alice", "showq --port 9").stderr
    assert "does not answer (head port 9: Connection refused)" in silent
    config = site.homes["login"] / "off.cfg"
    config.write_text("SERVERHOST head")
    off = site.run("alice", f"showq --config {config}").stderr
    assert "the scheduler runs on head" in off
    config.write_text("")
    stopped = site.run("alice", f"showq --config {config}").stderr
    assert "not running" in stopped
    assert "serve" not in silent + off + stopped
