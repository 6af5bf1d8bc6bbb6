"""`fuzz` finds planted faults on both connections, and `wire replay` repeats them."""

import itertools
import json
import math
import re
import shlex
import sys
from pathlib import Path
from random import Random

import pytest

from tests.support.conform import KEY, WITH_NUL, running
from tests.support.daemon import WIKIBRIDGE, free_port
from tests.support.transcripts import transcript
from wikibridge.cli.main import main
from wikibridge.conformance.fake import Fault
from wikibridge.conformance.fuzzing import corpus
from wikibridge.conformance.fuzzing.inputs import Input, broken_frames, mixtures, one_fault_each
from wikibridge.protocol.codec import decode_request
from wikibridge.protocol.envelope import unseal

EXAMPLE = (Path(__file__).parents[2] / "examples/resource_manager.py").read_text()


@pytest.fixture
def fuzz(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setenv("WIKIBRIDGE_KEY", KEY)
        status = main(["fuzz", "--json", "--seed", "1", *map(str, words)])
        out, err = capsys.readouterr()
        assert out, err
        result = json.loads(out)
        assert status == bool(result["finding"])
        return result

    return run


def replay(*words):
    return main(["wire", "replay", "fuzz-1.jsonl", *map(str, words), "--key", KEY])


def example_with(folder, port, bug):
    """The command for the example manager, with a line put at the start of `answer`."""
    path = folder / "manager.py"
    path.write_text(EXAMPLE.replace("def answer(request):\n", f"def answer(request):\n    {bug}\n"))
    return [sys.executable, "-IS", str(path), str(port), "sleep 60"]


def test_a_crash_is_shrunk_and_replayed(fuzz, tmp_path, capsys, monkeypatch):
    port = free_port()
    command = example_with(tmp_path, port, r'assert "%n" not in request')
    finding = fuzz("--listen", port, "--run", shlex.join(command))["finding"]
    assert (finding["kind"], finding["inputs"], finding["reproduced"]) == ("crash", ["%n"], True)

    monkeypatch.setattr("wikibridge.conformance.fuzzing.target.REDIAL_SECONDS", 0.2)
    with running(command, env={"WIKIBRIDGE_KEY": KEY}) as manager:
        assert replay("--listen", port) == 1
        assert manager.wait(60) == 1
    assert "frame 1: crash" in capsys.readouterr().err


def test_a_harm_that_takes_two_requests_is_shrunk_to_those(fuzz, tmp_path):
    port = free_port()
    bug = (
        'global s; s = "SUSP" in request or globals().get("s"); assert not (s and "MSG" in request)'
    )
    command = shlex.join(example_with(tmp_path, port, bug))
    finding = fuzz("--listen", port, "--run", command, "--shrink-seconds", 300)["finding"]
    assert finding["inputs"] == ["SUSP", "MSG"]


def test_a_hang_is_found_and_replayed(fuzz, manager, capsys):
    manager.script("NOTIFYJOB", Fault(delay=math.inf))
    how = f"127.0.0.1:{manager.port}", "--timeout", 1
    finding = fuzz(*how, "--shrink-seconds", 1.5)["finding"]
    assert finding["kind"] == "hang" and finding["inputs"][0].startswith("CMD=NOTIFYJOB")
    assert re.search("CK=x{16}", Path("fuzz-1.jsonl").read_text())
    assert replay(*how) == 1
    assert "frame 1: hang" in capsys.readouterr().err


def test_a_request_that_is_dropped_is_a_crash_of_its_handler(fuzz, manager):
    manager.script("STARTJOB ARG=x", Fault(hang_up=True))
    finding = fuzz(f"127.0.0.1:{manager.port}")["finding"]
    assert (finding["kind"], finding["inputs"]) == ("crash", ["CMD=STARTJOB ARG=x"])


def test_a_good_query_that_goes_wrong_afterwards(fuzz, manager, monkeypatch):
    def spoil(request):
        manager.script("GETJOBS", Fault(reply="SC=0 ARG=0#"))
        return "SC=-1 RESPONSE=no"

    monkeypatch.setattr("wikibridge.conformance.fuzzing.campaign._RETURN_SECONDS", 0.1)
    manager.script("INITIALIZE", Fault(reply=spoil))
    finding = fuzz(f"127.0.0.1:{manager.port}")["finding"]
    assert (finding["kind"], finding["reproduced"]) == ("wrong", False)
    assert "job 1 is no longer listed" in finding["message"]
    assert finding["inputs"] == ["CMD=INITIALIZE ARG=USEHOSTEXP=F"]


def test_it_keeps_to_its_count_and_leaves_other_jobs_alone(fuzz, manager):
    manager.cluster.put_job("0:STATE=Idle;UNAME=eve;")
    before = dict(manager.cluster.jobs)
    result = fuzz(f"127.0.0.1:{manager.port}", "--count", 400)
    assert (result["sent"], result["finding"]) == (400, None)
    assert result["remark"].endswith("with one fault were not reached")
    assert manager.cluster.jobs == before
    assert not [r for r in manager.requests if re.match(r"CMD=\w+JOB ARG=[012]\b", r)]


def test_our_agent_withstands_it(fuzz, tmp_path):
    (config := tmp_path / "maui.cfg").write_text("RMCFG[here] TYPE=LOCAL PROCS=2\n")
    port = free_port()
    agent = shlex.join([*WIKIBRIDGE, "agent", "LOCAL", f"--config={config}", f"--listen={port}"])
    assert fuzz(f"127.0.0.1:{port}", "--run", agent, "--count", 400)["finding"] is None


@pytest.mark.parametrize("command", [["fuzz"], ["wire", "replay", "finding"]])
@pytest.mark.parametrize("where", ["192.0.2.1:7321", "manager.invalid:7321", "--listen=0.0.0.0:0"])
def test_only_loopback_is_allowed(command, where, capsys, tmp_path, monkeypatch):
    for way in ("ClassicTarget", "listen"):
        monkeypatch.delattr(f"wikibridge.cli.tools.managers.{way}")
    monkeypatch.chdir(tmp_path)
    Path("finding").write_text('{"frame": "x"}\n')
    assert main([*command, where, "--key", KEY]) == 1
    assert "is not loopback" in capsys.readouterr().err


def test_slurm_is_refused(manager, capsys):
    nodes = next(e for e in transcript("wiki-consres") if b"GETNODES ARG=0:ALL" in e.request)
    manager.script(
        "GETNODES", Fault(reply=f"SC=0 ARG={nodes.listing.decode()}", frame=WITH_NUL.frame)
    )
    manager.script("GETJOBS", Fault(reply="SC=0 ARG=0#"))
    assert main(["fuzz", f"127.0.0.1:{manager.port}", "--key", KEY]) == 1
    assert "looks like Slurm" in capsys.readouterr().err
    assert len(manager.requests) == 2


def test_a_seed_gives_the_same_inputs_and_each_survives_its_recording():
    def series(seed):
        mixed = itertools.islice(mixtures(Random(seed), [b"7"], [b"n1"]), 500)
        return [*one_fault_each(Random(seed), [b"7"], b"n1")[::20], *mixed]

    assert series(1) == series(1) != series(2)
    for signed in (True, False):
        for given in series(1) + broken_frames(signed=signed, inbound=not signed):
            assert Input.of(given.passage(signed), signed).frame(signed) == given.frame(signed)


def test_the_corpus(tmp_path):
    assert main(["fuzz", "--export", str(tmp_path)]) == 0
    payload = (tmp_path / "payloads/0004").read_bytes()
    assert decode_request(payload).job == "1"
    assert (tmp_path / "inbound/0004").read_bytes() == b"%08d\n%s" % (len(payload), payload)
    assert unseal((tmp_path / "classic/0004").read_bytes()[9:], corpus.KEY).payload == payload
    assert '"TASKLIST="\n' in (tmp_path / "wiki.dict").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_each_form_meets_each_kind_of_fault_early(seed):
    inputs = [given.data for given in one_fault_each(Random(seed), [b"7"], b"n1")]
    early = inputs[:600]
    assert {b"CMD=GETJOBS ARG=-1:ALL", b"CMD=STARTJOB ARG=7"} <= {*early}
