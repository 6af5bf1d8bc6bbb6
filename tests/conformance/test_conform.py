"""Good and minimal managers, what is safe to send them, and the command."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
from xml.etree import ElementTree

import pytest
import trio
import trustme

from tests.support import replay
from tests.support.conform import (
    KEY,
    WITH_NUL,
    classic_report,
    failures,
    inbound_report,
    result,
    running,
    sample_manager,
)
from tests.support.daemon import PATIENCE, WIKIBRIDGE, free_port, job
from tests.support.transcripts import NAMES, transcript
from wikibridge.adapters.base import ManagerError
from wikibridge.cli.main import main
from wikibridge.conformance import fake
from wikibridge.conformance.fake import FakeManager, Fault
from wikibridge.conformance.findings import Findings
from wikibridge.conformance.listings import ListingChecker
from wikibridge.conformance.suite import Options, check_inbound
from wikibridge.model import JobState
from wikibridge.net.link import Link
from wikibridge.protocol.dialects import WIKI, WIKI2
from wikibridge.protocol.fields import JOB_FIELDS
from wikibridge.protocol.handshake import ManagerHandshake

QUESTIONS = {"GETNODES", "GETJOBS", "GETJOBSX", "NOSUCHCOMMAND", "nonsense"}


def commands(manager):
    return {request.split()[0].removeprefix("CMD=") for request in manager.requests}


@pytest.mark.parametrize("way", ["classic", "inbound"])
def test_a_good_manager_passes_every_check(manager, way):
    manager.cluster.put_node("n3:STATE=Idle;CPROC=2;")
    for name in "345":
        manager.cluster.put_job(f"{name}:STATE=Idle;UNAME=bob;GNAME=users;WCLIMIT=60;TASKS=2;")
    if way == "classic":
        report = classic_report(manager.port, jobs=tuple("2345"))
    else:
        report = inbound_report(manager.dial, jobs=tuple("2345"))
    undecided = {one.name for one in report.checks if one.status != "passed"}
    needy = {"life.held", "life.completes", "life.fails", "life.timers", "life.five-minutes"}
    needy |= {"life.afresh", "life.goes-on", "life.modify", "life.unusable-node"}
    assert undecided - {"escape.colon", "escape.backslash"} == needy, failures(report)
    states = [job.state for job in manager.cluster.jobs.values()]
    assert states == [JobState.RUNNING, *[JobState.REMOVED] * 4]


def test_by_default_it_only_asks(manager):
    before = dict(manager.cluster.jobs)
    classic_report(manager.port)
    assert commands(manager) == QUESTIONS
    assert manager.cluster.jobs == before


def test_polls_only_sends_what_maui_does(manager):
    assert classic_report(manager.port, probes=False).conforms
    assert set(manager.requests) == {"CMD=GETNODES ARG=0:ALL", "CMD=GETJOBS ARG=0:ALL"}


def test_what_may_be_slurm_is_never_suspended_or_asked_for_a_node(manager):
    manager.script("", WITH_NUL)
    report = classic_report(manager.port, jobs=("2",))
    assert not failures(report)
    assert "crash slurmctld" in result(report, "life.suspend").reason
    assert not commands(manager) & {"SUSPENDJOB", "RESUMEJOB"}
    assert all(r.endswith(":ALL") for r in manager.requests if "GETNODES" in r)


def test_a_late_reply_is_still_read_after_the_timeout():
    """Slurm's sched/wiki spins for good if a write of its reply fails."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        report = classic_report(server.getsockname()[1], timeout=0.3)
        assert report.failed() == ["connection.answers"]
        with server.accept()[0] as connection:
            connection.settimeout(PATIENCE)
            while connection.recv(1000):
                pass
            connection.sendall(bytes(20_000_000))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"jobs": ("1",)}, "must be Idle, and is Running"),
        ({"jobs": ("7",)}, "not listed"),
    ],
)
def test_a_job_that_cannot_be_tried_is_left_alone(manager, options, cause):
    assert cause in failures(classic_report(manager.port, **options))["life.start"][0].message
    assert commands(manager) == QUESTIONS


def test_a_manager_need_not_suspend(manager):
    manager.script("SUSPENDJOB", Fault(reply="SC=-1 RESPONSE=never"))
    report = classic_report(manager.port, jobs=("2",))
    assert not failures(report) and result(report, "life.resume").status == "skipped"


def test_a_minimal_manager_conforms_even_if_a_probe_kills_it():
    cluster = replay.Cluster({"nodes": ["n1:STATE=Idle;CPROC=2;"], "jobs": [job(1), job(2)]})
    server = socket.create_server(("127.0.0.1", 0))

    def serve():
        with contextlib.suppress(replay.ReplayError), server:
            while True:
                cluster.serve(server.accept()[0])

    port = server.getsockname()[1]
    threading.Thread(target=serve, daemon=True).start()
    report = classic_report(port, str(replay.KEY))
    assert report.conforms
    assert {"query.job-by-id", "query.new-time", "error.survives"} <= set(failures(report))


def test_an_empty_cluster_conforms():
    with FakeManager() as manager:
        assert list(failures(classic_report(manager.port, "42"))) == ["reply.nodes"]


def test_a_manager_without_signatures_can_be_checked(manager, monkeypatch):
    monkeypatch.setattr("wikibridge.conformance.fake.parse_key", lambda key: None)
    manager.script("", Fault(unsigned=True))
    assert not failures(classic_report(manager.port, None))


def test_a_manager_that_checks_no_signature_is_warned(manager, monkeypatch):
    monkeypatch.setattr(fake, "unseal", lambda body, *_, unseal=fake.unseal: unseal(body))
    assert list(failures(classic_report(manager.port))) == [
        "signature.verified",
        "signature.expires",
    ]


@pytest.mark.parametrize("name", [n for n in NAMES if n.startswith("wiki") and "text" not in n])
def test_slurms_recorded_jobs_have_the_right_types(name):
    findings = Findings()
    checker = ListingChecker(WIKI2 if name.startswith("wiki2") else WIKI, findings)
    for exchange in transcript(name):
        if b"GETJOBS ARG=0:ALL" in exchange.request and b"SC=0 ARG" in exchange.reply:
            checker.read_records(JOB_FIELDS, checker.dialect.split_jobs(exchange.listing), b"")
    assert not findings.report("", "").failed()


@pytest.mark.parametrize("how", [{"key": KEY + "?"}, {"name": "other"}])
def test_a_wrong_key_or_name_fails_the_registration(manager, how):
    report = inbound_report(manager.dial, **how)
    assert report.failed() == ["inbound.registers"]
    assert re.search("PROOF=x{64}", failures(report)["inbound.registers"][0].received)


def test_jobs_must_outlive_a_connection(manager):
    def forget(request):
        manager.script("GETJOBS ARG=0:ALL", Fault(reply="SC=0 ARG=0#"))
        return "SC=-300 RESPONSE=no"

    manager.script("GETJOBS ARG=nonsense", Fault(reply=forget))  # It comes after the polls.
    assert list(failures(inbound_report(manager.dial))) == ["inbound.outlived"]


async def inbound_failures(converse):
    """Check a manager that never verifies the scheduler, and talks as `converse` does."""

    async def dial(port):
        await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
        while True:
            try:
                stream = await trio.open_tcp_stream("127.0.0.1", port)
            except OSError:
                await trio.sleep(0.05)
                continue
            async with stream:
                link = Link(stream, 1 << 20)
                await link.send([ManagerHandshake("rm", KEY).register(await link.receive_one())])
                with contextlib.suppress(ManagerError):
                    await link.receive_one()
                    await converse(link, sample_manager().cluster)

    async with trio.open_nursery() as nursery:
        report = await check_inbound(
            "127.0.0.1",
            0,
            KEY,
            Options(timeout=PATIENCE, watch=0),
            listening=lambda port: nursery.start_soon(dial, port),
        )
        nursery.cancel_scope.cancel()
    return set(failures(report))


async def test_replies_out_of_order_fail():
    async def converse(link, cluster):
        while True:
            await link.send(map(cluster.answer, reversed(await link.receive())))

    assert await inbound_failures(converse) == {"inbound.order", "inbound.verifies"}


@pytest.mark.parametrize(
    ("push", "name"),
    [
        (b"CMD=UPDATEJOBS ARG=2#5:STATE=Idle;", "inbound.pushes"),
        (b"CMD=NEWJOB ARG=5", "inbound.pushes"),
        (b"CMD=UPDATENODES ARG=1#n1:UPDATETIME=5;CPROC=4;", "field.state"),
    ],
)
async def test_a_bad_push_fails(push, name):
    async def converse(link, cluster):
        while True:
            await link.send([cluster.answer(await link.receive_one()), push])

    assert await inbound_failures(converse) == {name, "inbound.verifies"}


def conform(manager, *words):
    return main(["conform", f"127.0.0.1:{manager.port}", "--timeout", "60", *map(str, words)])


def test_only_a_must_fails_the_command(manager, capsys, tmp_path):
    manager.script("GETNODES", Fault(replace=("CMEMORY=8000", "CMEMORY=8000;AMEMORY=9000")))
    assert conform(manager, "--key", KEY) == 0
    assert re.search(r"warn +SHOULD +cluster.amounts", capsys.readouterr().out)

    manager.script("GETJOBS", Fault(replace=("ARG=2#", "ARG=\x1b[2J\0<&#")))
    assert conform(manager, "--key", KEY, "--junit", tmp_path / "report.xml") == 1
    out, err = capsys.readouterr()
    assert "FAIL reply.count (MUST; Wiki 1.1): The count is the number of records." in out
    assert "CK=xxxxxxxxxxxxxxxx TS=" in out and "\x1b" not in out + err
    assert err.startswith("wikibridge conform: reply.count failed") and err.count("\n") == 1
    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert suite.get("failures") == "1" and int(suite.get("tests")) == len(suite)
    assert "<&" in suite.find("testcase[@name='reply.count']/failure").text


def test_the_key_can_stay_off_the_command_line(manager, capsys, tmp_path, monkeypatch):
    (tmp_path / "key").write_text(f"\ufeff{KEY}\r\n")
    assert conform(manager, "--key-file", tmp_path / "key", "--json") == 0
    assert json.loads(capsys.readouterr().out)["conforms"] is True
    monkeypatch.setenv("WIKIBRIDGE_KEY", KEY)
    assert conform(manager, "--junit", "-") == 0
    assert ElementTree.fromstring(capsys.readouterr().out).get("failures") == "0"


@pytest.mark.parametrize("trusting", [True, False])
def test_listening_with_tls(tmp_path, capsys, trusting):
    authority, port = trustme.CA(), free_port()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    (authority if trusting else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    (config := tmp_path / "maui.cfg").write_text("RMCFG[here] TYPE=LOCAL PROCS=2\n")
    agent = [*WIKIBRIDGE, "agent", "LOCAL", "--config", config, "--key", KEY]
    agent += ["--connect", f"127.0.0.1:{port}", "--ca-file", tmp_path / "ca.pem"]
    words = ["--listen", port, "--tls-cert", cert, "--tls-key", key, "--key", KEY, "--json"]
    with running(agent):
        status = main(["conform", *map(str, [*words, "--wait", PATIENCE, "--timeout", PATIENCE])])
    out, err = capsys.readouterr()
    assert (status, json.loads(out)["conforms"]) == (not trusting, trusting)
    assert ("inbound.registers failed" in err) != trusting


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("127.0.0.1:{port} --key 1", "cannot connect to 127.0.0.1:{port}: Connection refused"),
        ("--listen {port} --key 1 --wait 0.05", "nobody connected to port {port}"),
        ("127.0.0.1:{port} --listen --key 1 --wait 0.05", "nobody connected to port {port}"),
        ("--listen 0.0.0.0:{port} --key 1", "needs a TLS certificate"),
        ("--listen {port} --key 1 --tls-cert absent.pem", "cannot load a TLS certificate"),
        ("127.0.0.1:{port}", "no key"),
        ("127.0.0.1 --key 1", "not an address"),
        ("--key 1", "give either"),
    ],
)
def test_a_mistake_is_one_message(capsys, monkeypatch, words, cause):
    monkeypatch.delenv("WIKIBRIDGE_KEY", raising=False)
    port = free_port()
    assert main(["conform", *words.format(port=port).split()]) == 1
    assert cause.format(port=port) in capsys.readouterr().err


def test_the_commands_need_no_hypothesis_or_numpy():
    modules = "wikibridge.cli.tools.conform, wikibridge.cli.tools.wire, wikibridge.conformance.fake"
    code = f"import sys, {modules}; sys.exit(bool({{'hypothesis', 'numpy'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
