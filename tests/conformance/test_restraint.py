"""The tools touch only what they were told to, show no key, and fail no correct manager."""

import re
import signal
import subprocess
from pathlib import Path

import msgspec
import pytest
import trio

from tests.conformance.toy_manager import NAMED, Toy, check
from tests.support.conform import KEY, WITH_NUL, failures, inbound_report, result
from tests.support.daemon import WIKIBRIDGE, eventually
from wikibridge.cli.main import main
from wikibridge.conformance.behaviour.placement import place, shared_nodes
from wikibridge.conformance.checks import Check
from wikibridge.conformance.evidence import shown
from wikibridge.conformance.fake import FakeManager, Fault
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.fuzzing.inputs import Input
from wikibridge.conformance.fuzzing.oracle import Oracle, _read
from wikibridge.conformance.options import Options
from wikibridge.conformance.peer import read_reply
from wikibridge.conformance.tap import Tap
from wikibridge.errors import ManagerError

NODE = "n1:STATE=Idle;CPROC=4;"
QUOTE = "SC=-1 RESPONSE=bad CK=0123456789abcdef TS=1800000000 AUTH=root DT=x"


@pytest.fixture
def lone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with FakeManager([NODE], ["1:STATE=Idle;UNAME=a;TASKS=2;"], key=KEY) as manager:
        manager.where = [f"127.0.0.1:{manager.port}", "--key", KEY]
        yield manager


def answer(*records):
    return read_reply(f"SC=0 ARG={len(records)}#{'#'.join(records)}".encode(), b"", b"", Findings())


def oracle_with(*jobs, named=()):
    oracle = Oracle(None, named)
    oracle.poll = _read(answer(NODE), answer(*jobs), Findings())
    return oracle


def test_replay_changes_a_listed_job_only_if_it_is_named(lone, capsys):
    passage = Input(b"CMD=CANCELJOB ARG=1 TYPE=ADMIN").passage(True)
    Path("found").write_bytes(msgspec.json.encode(passage) + b"\n")
    assert main(["wire", "replay", "found", *lone.where]) == 1
    assert "could change job 1" in capsys.readouterr().err
    assert lone.cluster.jobs["1"].state == "Idle"
    assert main(["wire", "replay", "found", *lone.where, "--job", "1"]) == 0
    assert lone.cluster.jobs["1"].state == "Removed"


@pytest.mark.parametrize("disguise", ["another user", "a second frame"])
def test_nor_does_a_frame_of_another_form_change_it(lone, capsys, disguise):
    frame = Input(b"CMD=CANCELJOB ARG=1 TYPE=ADMIN").frame(True)
    query = Input(b"CMD=GETJOBS ARG=0:ALL").frame(True)
    frame = frame.replace(b"root", b"anne") if disguise == "another user" else query + frame
    Path("found").write_bytes(msgspec.json.encode(Input(frame, "bytes").passage(True)) + b"\n")
    assert main(["wire", "replay", "found", *lone.where]) == 1
    assert "could change job 1" in capsys.readouterr().err
    assert lone.cluster.jobs["1"].state == "Idle"


def test_fuzz_fears_whatever_conform_takes_for_slurm(lone, capsys):
    lone.script("", WITH_NUL)
    assert main(["fuzz", *lone.where, "--count", "20"]) == 1
    assert "looks like Slurm" in capsys.readouterr().err and len(lone.requests) == 2


@pytest.mark.parametrize("written", ["597f31ed  1aad5e", "0x597f31ed0x1aad5e", "-597f31ed-1aad5e"])
def test_a_checksum_in_a_wrong_format_is_hidden_too(written):
    assert not re.search("[0-9a-f]", shown(f"CK={written} TS=".encode()))


def test_a_job_whose_end_was_pushed_may_be_gone_on_the_last_connection():
    class Brief(Toy):
        def move(self, name, state, command="", **fields):
            super().move(name, state, command, **fields)
            if state == "Removed":
                self.later(15, lambda: self.jobs.pop(name))

    assert check(Brief(inbound=True, redial=2))[0].failed() == []


def test_a_command_that_gets_no_reply_passes_no_check():
    class Mute(Toy):
        def answer(self, request):
            if "no-such-node" in request:
                raise BreachError(Check.CONNECTION_ANSWERS, "it hung up")
            return super().answer(request)

    assert result(check(Mute(), jobs=("1",))[0], "life.bad-task-list").status == "skipped"


@pytest.mark.parametrize("word", ["4", "4.5", "\u0663", "0x10", "020", "1.6e1", "7", "7_1x", "7_2"])
def test_no_other_spelling_of_a_listed_job_is_sent(word):
    jobs = (f"{name}:STATE=Idle;UNAME=a;" for name in ("4.head", "3", "16", "7_1", "7_2"))
    oracle = oracle_with(*jobs, named=["7_1"])
    assert not oracle.is_safe(Input(f"CMD=CANCELJOB ARG={word} TYPE=ADMIN".encode()))
    for safe in (b"7_1", b"99", b"9" * 70_000, b"1e999", b"nan"):
        assert oracle.is_safe(Input(b"CMD=CANCELJOB ARG=" + safe))


def test_fuzz_does_not_take_another_manager_for_the_one_it_runs(lone, capsys):
    assert main(["fuzz", *lone.where, "--run", "exit 1", "--count", "5"]) == 1
    assert "port is in use" in capsys.readouterr().err
    assert len(lone.requests) == 1


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_quoted_checksum_is_hidden_and_the_hint_is_whole(lone, capsys, form):
    def spoil(request):
        lone.script("GETJOBS", Fault(reply=QUOTE))
        return QUOTE

    lone.script("INITIALIZE", Fault(reply=spoil))
    how = ["--seed", "1", "--shrink-seconds", "0.1", "--timeout", "20", "--job", "1", *form]
    assert main(["fuzz", *lone.where, *how]) == 1
    out, err = capsys.readouterr()
    assert "CK=xxxx" in err and "0123456789" not in out + err
    assert form or "--timeout 20 --job 1" in out
    assert main(["fuzz", *lone.where, *how]) == 1
    assert "0123456789" not in capsys.readouterr().err


def test_a_job_that_a_named_one_releases_is_no_harm():
    oracle = oracle_with("2:STATE=Hold;UNAME=a;DEPEND=afterany:1;")
    assert not oracle._compare(answer(NODE), answer("2:STATE=Idle;UNAME=a;"))
    assert oracle._compare(answer(NODE), answer("2:STATE=Removed;UNAME=a;"))


def test_a_terminated_run_cancels_its_jobs(lone):
    with subprocess.Popen([*WIKIBRIDGE, "conform", *lone.where, "--job", "1"]) as process:
        try:
            eventually(lambda: lone.cluster.jobs["1"].state == "Running", "the start")
        finally:
            process.send_signal(signal.SIGTERM)
    assert (process.returncode, lone.cluster.jobs["1"].state) == (130, "Removed")


def test_so_does_one_that_is_terminated_inside_a_nursery(lone, monkeypatch):
    connect = trio.open_tcp_stream

    async def interrupted(*address):
        if lone.cluster.jobs["1"].state == "Running":
            monkeypatch.setattr(trio, "open_tcp_stream", connect)
            async with trio.open_nursery():
                signal.raise_signal(signal.SIGTERM)
                await trio.sleep_forever()
        return await connect(*address)

    monkeypatch.setattr(trio, "open_tcp_stream", interrupted)
    assert main(["conform", *lone.where, "--job", "1", "--watch", "0.01"]) == 130
    assert lone.cluster.jobs["1"].state == "Removed"


def test_so_does_an_inbound_one_whose_request_is_cut_short(lone, monkeypatch):
    send = Tap.send_all

    async def interrupted(tap, data):
        if lone.cluster.jobs["1"].state == "Running":
            monkeypatch.setattr(Tap, "send_all", send)
            raise KeyboardInterrupt
        await send(tap, data)

    monkeypatch.setattr(Tap, "send_all", interrupted)
    with pytest.raises(BaseExceptionGroup):
        inbound_report(lone.dial, jobs=("1",))
    assert lone.cluster.jobs["1"].state == "Removed"


@pytest.mark.parametrize(
    ("errors", "status"),
    [
        ([KeyboardInterrupt()], 130),
        ([ManagerError("it is down"), KeyboardInterrupt()], 130),
        ([ManagerError("it is down")], 1),
        ([KeyboardInterrupt(), ZeroDivisionError()], None),
    ],
)
def test_any_command_ends_plainly_on_a_group_that_holds_no_bug(monkeypatch, capsys, errors, status):
    def run(args):
        raise BaseExceptionGroup("outer", [BaseExceptionGroup("inner", errors)])

    monkeypatch.setattr("wikibridge.cli.tools.demo.run", run)
    if status is None:
        with pytest.raises(BaseExceptionGroup):
            main(["demo"])
    else:
        assert main(["demo"]) == status
        assert capsys.readouterr().err == ("wikibridge demo: it is down\n" if status == 1 else "")


@pytest.mark.parametrize("returns", [True, False])
def test_after_a_late_reply_jobs_are_cancelled_or_named(returns):
    class Late(Toy):
        def answer(self, request):
            if self.jobs["1"]["STATE"] == "Suspended" and not (self.lost and returns):
                self.lost = True
                raise BreachError(Check.CONNECTION_ANSWERS, "late")
            return super().answer(request)

    toy, warnings = Late(), []
    check(toy, jobs=("1",), warn=warnings.append)
    assert toy.jobs["1"]["STATE"] == ("Removed" if returns else "Suspended")
    assert warnings == ([] if returns else ["these jobs may still need cancelling: 1"])


def test_a_node_with_anothers_suspended_job_is_shared():
    poll = oracle_with("9:STATE=Suspended;UNAME=a;TASKLIST=n1;").poll
    assert shared_nodes(poll, Options()) == {"n1"}
    assert not shared_nodes(poll, Options(jobs=("9",)))


@pytest.mark.parametrize(
    ("asked", "unfit", "fit"),
    [
        ("RARCH=arm", "ARCH=x86", "ARCH=arm"),
        ("ROPSYS=bsd", "OS=linux", "OS=bsd"),
        ("RMEM=900", "CMEMORY=500", "CMEMORY=1000"),
        ("DGRES=gpu:2", "CRES=gpu:1", "CRES=gpu:2"),
    ],
)
def test_a_job_is_placed_on_a_node_that_suits_it(asked, unfit, fit):
    nodes = answer(f"{NODE}{unfit};", f"n2:STATE=Idle;CPROC=4;{fit};")
    poll = _read(nodes, answer(f"7:STATE=Idle;UNAME=a;{asked};"), Findings())
    assert [share.node for share in place(poll.jobs["7"], poll, Options())] == ["n2"]


def test_no_room_is_the_users_error(lone, capsys):
    lone.cluster.put_job("9:STATE=Idle;UNAME=bob;TASKS=99;")
    assert main(["conform", *lone.where, "--job", "9"]) == 1
    out, err = capsys.readouterr()
    assert "no free nodes suit job 9" in err and "FAIL" not in out


def test_a_job_may_be_forgotten_five_minutes_after_its_end():
    class Forgetful(Toy):
        def move(self, name, state, command="", **fields):
            super().move(name, state, command, **fields)
            if state == "Removed":
                self.later(300, lambda: self.jobs.pop(name))

    toy = Forgetful()
    assert not failures(check(toy, jobs=("1",), seconds=330)[0])
    assert "1" not in toy.jobs


def test_suspended_time_that_outlives_a_requeue_is_a_warning():
    class Keeping(Toy):
        def move(self, name, state, command="", **fields):
            kept = {"SUSPENDTIME": 60} if command == "REQUEUEJOB" else {}
            super().move(name, state, command, **fields | kept)

    report, _ = check(Keeping())
    assert report.conforms and "life.record" in failures(report)


def test_a_second_suspend_may_be_refused():
    class Once(Toy):
        def answer(self, request):
            if "SUSPEND" in request and self.jobs.get(request.split("=")[-1], {}).get("EVENT"):
                return "SC=-700 RESPONSE=not again"
            return super().answer(request)

        def move(self, name, state, command="", **fields):
            mark = {"EVENT": "once"} if state == "Suspended" else {}
            super().move(name, state, command, **fields, **mark)

    toy = Once()
    report, _ = check(toy)
    assert report.conforms and "life.optional" in failures(report)
    assert [toy.jobs[name]["STATE"] for name in NAMED] == ["Removed"] * 4


@pytest.mark.parametrize("skew", [-60, 60])
def test_a_clock_that_is_never_shown_fails_no_must(skew):
    class Timeless(Toy):
        def answer(self, request):
            return re.sub(r"UPDATETIME=\d+;", "", super().answer(request))

    assert check(Timeless(skew=skew))[0].failed() == []


def test_a_node_gets_no_more_tasks_than_it_takes():
    nodes = answer(f"{NODE}MAXTASK=1;", "n2:STATE=Idle;CPROC=4;")
    poll = _read(nodes, answer("7:STATE=Idle;UNAME=a;TASKS=3;"), Findings())
    assert [share.tasks for share in place(poll.jobs["7"], poll, Options())] == [1, 2]


@pytest.mark.parametrize(("seconds", "failed"), [((2,), False), (range(1, 8), True)])
def test_a_start_time_may_settle_and_may_not_creep(seconds, failed):
    class Late(Toy):
        def carry_out(self, command, name, words):
            super().carry_out(command, name, words)
            for delay in seconds if (command, name) == ("STARTJOB", "2") else ():
                self.later(delay, lambda: self.move(name, "Running", STARTTIME=self.now()))

    assert ("life.times" in failures(check(Late())[0])) == failed
