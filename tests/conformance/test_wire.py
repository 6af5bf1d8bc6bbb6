import contextlib
import io
import json
import re
import socket
import subprocess
import sys

import pytest

from tests.support.conform import KEY, WITH_NUL, classic_report, failures, inbound_report, running
from tests.support.daemon import PATIENCE, WIKIBRIDGE
from tests.support.transcripts import NAMES, transcript
from tests.support.wiki_peers import signed
from wikibridge.cli.main import main
from wikibridge.conformance.fake import Fault
from wikibridge.conformance.wire import Passage, decode, lines

FRAMES = signed("CMD=GETJOBS ARG=0:ALL") + signed(
    "SC=0 ARG=2#1:STATE=Idle;IWD=a\\;\x1b;#2:TASKS=4;"
)
CHECKSUMS = [found.decode() for found in re.findall(rb"CK=(\w+)", FRAMES)]


@pytest.fixture
def wire(capsys, monkeypatch):
    monkeypatch.delenv("WIKIBRIDGE_KEY", raising=False)

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        return main(["wire", *map(str, words)]), *capsys.readouterr()

    return run


def objects(text):
    return [json.loads(line) for line in text.splitlines()]


def test_decode_shows_a_table_and_hides_checksums(wire):
    status, out, _ = wire("decode", stdin=FRAMES)
    assert status == 0 and not any(checksum in out for checksum in CHECKSUMS)
    assert [line.split() for line in out.splitlines()[2:]] == [
        ["ID", "STATE", "IWD", "TASKS"],
        ["1", "Idle", r"a;\x1b", "-"],
        ["2", "-", "-", "4"],
    ]
    assert CHECKSUMS[1] in wire("decode", "--show-checksums", stdin=FRAMES)[1]


def test_decode_verifies_with_a_key(wire, tmp_path):
    (tmp_path / "frames").write_bytes(b"\xef\xbb\xbf\n" + FRAMES + b"\r\n")
    status, out, _ = wire("decode", tmp_path / "frames", "--json", "--key", 42)
    request, reply = objects(out)
    assert (status, request["command"], request["verified"], reply["code"]) == (
        0,
        "GETJOBS",
        True,
        0,
    )
    assert reply["records"][1] == {"id": "2", "fields": {"TASKS": "4"}}
    status, out, err = wire("decode", tmp_path / "frames", "--key", 43)
    assert status == 1 and "(WRONG)" in out and "frame 1: the checksum is wrong" in err


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no frames"),
        (FRAMES[:-3], "frame 2: it is cut short"),
        (FRAMES[9:], "must begin with 8 digits"),
        (FRAMES.replace(b"\n", b"\r\n"), "line ends were converted"),
        (signed("SC=0 ARG=2#1:STATE=Idle;"), "announces 2 records"),
        (b'{"jobs": []}', "is not a recording"),
        (b'{"frame": 1}', "frame 1: Expected `str`"),
        ('{"frame": "\u20ac"}'.encode(), "characters have been changed"),
    ],
)
def test_bad_input_is_one_message(wire, data, cause):
    status, _, err = wire("decode", stdin=data)
    assert status == 1 and cause in err and CHECKSUMS[0][:5] not in err


@pytest.mark.parametrize("name", NAMES)
def test_every_recorded_frame_can_be_shown(name):
    for one in transcript(name):
        for frame in filter(None, (one.request, one.reply)):
            text = "".join(lines(decode(Passage(frame.decode("latin-1")))))
            assert text.isprintable() and not re.search("CK=[0-9a-f]", text)


def send(wire, manager, *words):
    return wire("send", f"127.0.0.1:{manager.port}", "--key", KEY, "--timeout", 60, *words)


def test_send_takes_a_payload_or_its_short_form(wire, manager):
    status, out, _ = send(wire, manager, "--json", "getnodes")
    assert status == 0 and [r["id"] for r in objects(out)[0]["records"]] == ["n1", "n2"]
    assert send(wire, manager, "CANCELJOB", "2", "TYPE=ADMIN")[0] == 0
    status, out, err = send(wire, manager, "CMD=CANCELJOB ARG=2 TYPE=ADMIN")
    assert status == 1 and "job 2 is Removed" in out and "status -700" in err
    assert manager.requests == ["CMD=GETNODES ARG=0:ALL", *["CMD=CANCELJOB ARG=2 TYPE=ADMIN"] * 2]


def test_send_keeps_a_suspend_from_slurm(wire, manager):
    assert send(wire, manager, "SUSPENDJOB", "1")[0] == 0
    manager.script("", WITH_NUL)
    assert "not sent: SUSPENDJOB and RESUMEJOB crash" in send(wire, manager, "RESUMEJOB", "1")[2]
    assert "not sent" in send(wire, manager, "RESUMEJOB")[2]
    assert not any("RESUMEJOB" in request for request in manager.requests)
    assert send(wire, manager, "RESUMEJOB", "1", "--force")[0] == 0


@contextlib.contextmanager
def relay(port, recording):
    argv = [*WIKIBRIDGE, "wire", "relay", 0, f"127.0.0.1:{port}", "--record", recording]
    with running(argv, stderr=subprocess.PIPE) as process:
        yield int(process.stderr.readline().rpartition(b":")[2])
    assert process.returncode == 0


def test_the_relay_changes_nothing_and_records_no_checksum(wire, manager, tmp_path):
    recording = tmp_path / "recording"
    with relay(manager.port, recording) as port:
        assert not failures(classic_report(port))
        manager.script("", Fault(frame=lambda frame: frame[5:]))
        assert classic_report(port).failed() == ["frame.header"]
    assert recording.stat().st_mode & 0o077 == 0
    assert not re.search("CK=[0-9a-f]", recording.read_text())
    frames = objects(wire("decode", "--json", recording)[1])
    assert [(f["connection"], f["sender"]) for f in frames[:2]] == [(1, "client"), (1, "server")]
    assert frames[1]["records"][0]["id"] == "n1"
    assert frames[-1]["problem"] == "these bytes are not a frame"


def test_the_relay_carries_an_inbound_connection(manager, tmp_path):
    with contextlib.ExitStack() as stack:
        report = inbound_report(
            lambda port: manager.dial(stack.enter_context(relay(port, tmp_path / "r")))
        )
    assert not failures(report)
    assert re.search(r"CMD=REGISTER ARG=fake NONCE=\w+ PROOF=x{64}", (tmp_path / "r").read_text())


def test_the_relay_reads_a_reply_whose_client_has_gone(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        with relay(server.getsockname()[1], tmp_path / "recording") as port:
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.sendall(FRAMES)
            with server.accept()[0] as connection:
                assert connection.makefile("rb").read() == FRAMES
                connection.sendall(bytes(20_000_000))
