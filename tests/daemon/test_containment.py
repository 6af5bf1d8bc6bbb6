"""What the daemon does around the scheduler: a bug, a bad record, a late command, a clock step."""

import pytest
import trio
from msgspec.structs import replace
from structlog.testing import capture_logs

from tests.support.invariants import check_invariants
from tests.support.virtual import PuppetManager, ask, clock, virtual_daemon
from wikibridge.control.requests import CancelJobs, ControlScheduler, SetHold
from wikibridge.daemon import preflight, store
from wikibridge.model import Cancel, JobState, Node
from wikibridge.scheduler import Scheduler
from wikibridge.scheduler.lifecycle import queueing
from wikibridge.scheduler.placement.placer import Placer

CONFIG = "RMCFG[a] TYPE=LOCAL\nRMCFG[b] TYPE=LOCAL\nRMPOLLINTERVAL 5\n"


@pytest.fixture
def a():
    return PuppetManager()


@pytest.fixture
def b():
    return PuppetManager()


@pytest.fixture
def run(tmp_path, a, b):
    def run(config=CONFIG, **more):
        return virtual_daemon(tmp_path, config, {"a": a, "b": b}, **more)

    return run


def break_when(monkeypatch, owner, name, applies):
    """Make a function raise, after it has done its work, whenever `applies` to its arguments."""
    real = getattr(owner, name)

    def broken(*arguments, **more):
        result = real(*arguments, **more)
        if applies(*arguments):
            raise ZeroDivisionError
        return result

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize("step", ["apply", "decide", "dispatch", "settle"])
async def test_a_bug_rebuilds_one_cluster_which_loses_and_repeats_nothing(
    step, autojump_clock, run, a, b, monkeypatch
):
    config = CONFIG + "USERCFG[alice] MAXJOB=4\nFSPOLICY DEDICATEDPS\n"
    a.add("runs")
    a.add("held", 9)
    async with run(config) as daemon:
        await trio.sleep(10)
        await ask(daemon, SetHold(("held",)))
        until = trio.current_time() + 20
        break_when(
            monkeypatch,
            Scheduler,
            step,
            lambda _, name, *__: name == "a" and trio.current_time() < until,
        )
        with capture_logs() as events:
            for name in "123":
                a.add(name)
            b.add("other")
            await trio.sleep(1)
            assert b.started == ["other"]
            await trio.sleep(200)
        check_invariants(daemon.scheduler)
        assert a.started == ["runs", "1"]
        assert daemon.scheduler.questions.job("held", daemon.core.now()).holds == ["batch"]
        assert (a.opened, daemon.health().well) == (1, True)
        assert daemon.scheduler.clusters["a"].site.fairshare._rate[0] == 3
    delays = [event["retry_in"] for event in events if event["event"] == "scheduling failed"]
    assert delays == [1, 2, 4, 8, 16][: len(delays)] != []


@pytest.mark.parametrize(
    ("owner", "name", "job_of"),
    [
        (queueing, "enqueue", lambda _cluster, record: record.job),
        (Placer, "attempt", lambda _placer, record, *_: record.job),
    ],
)
async def test_a_job_on_which_the_scheduler_keeps_failing_is_set_aside(
    owner, name, job_of, autojump_clock, run, a, monkeypatch
):
    break_when(monkeypatch, owner, name, lambda *arguments: job_of(*arguments).qos == "poison")
    a.add("bad", qos="poison")
    a.add("good")
    async with run() as daemon:
        with capture_logs():
            await trio.sleep(60)
        assert a.started == ["good"]
        reason = daemon.scheduler.questions.reason("a", "bad", daemon.core.now())
        assert "the scheduler fails on its record with ZeroDivisionError" in reason.text
        a.add("bad")
        await trio.sleep(10)
    assert a.started == ["good", "bad"]


@pytest.mark.parametrize(
    "wrong", [{"wclimit": "long"}, {"user": None}, {"queue_time": 2**70}, {"depends": (1,)}]
)
async def test_a_record_of_the_wrong_type_stops_only_itself(
    wrong, autojump_clock, run, a, tmp_path, monkeypatch
):
    monkeypatch.setattr(preflight, "find_factory", lambda _: None)
    a.add("bad", **wrong)
    a.add("good", wclimit=60.0)
    a.truth.put_node(Node("odd", procs="many"))
    async with run(CONFIG.replace("LOCAL", "MINE")) as daemon:
        await trio.sleep(10)
        assert "wrong type" in daemon.scheduler.questions.job("bad", daemon.core.now()).reason
        assert not daemon.health().managers[0].rebuilds
    assert a.started == ["good"]
    assert store.load(tmp_path).records


@pytest.mark.parametrize(
    ("request_", "stopped"),
    [
        (ControlScheduler("pause"), range(64, 300)),
        (SetHold(("299", "70")), (70, 299)),
        (CancelJobs(("299", "70")), (70, 299)),
    ],
)
async def test_an_acknowledged_command_stops_every_start_not_yet_sent(
    request_, stopped, autojump_clock, run, a
):
    a.truth.put_node(Node("n1", procs=300))
    a.on_execute = lambda: trio.sleep(5)
    for number in range(300):
        a.add(str(number))
    async with run() as daemon:
        await trio.sleep(1)
        await ask(daemon, request_)
        await trio.sleep(300)
        check_invariants(daemon.scheduler)
    assert a.started == [str(number) for number in range(300) if number not in stopped]


@pytest.mark.parametrize("request_", [ControlScheduler("pause"), SetHold(("1",))])
async def test_the_acknowledgement_waits_for_a_start_that_had_left(
    request_, autojump_clock, run, a
):
    a.on_execute = lambda: trio.sleep(5)
    a.add("1")
    async with run() as daemon:
        await trio.sleep(1)
        await ask(daemon, request_)
        assert a.jobs["1"].state is JobState.RUNNING


@pytest.mark.parametrize("step", [3 * 86400, -3 * 86400])
@pytest.mark.parametrize("while_down", [False, True])
async def test_a_step_of_the_clock_is_found_even_while_no_daemon_runs(
    step, while_down, autojump_clock, run, a, tmp_path
):
    config, offset = CONFIG + "JOBMAXOVERRUN 0\nHISTORYTIME 1:00:00:00", 0
    a.add("1", wclimit=600)
    a.add("done")
    async with run(config, wall=lambda: clock() + offset):
        await trio.sleep(10)
        a.truth.put_job(replace(a.jobs["done"], state=JobState.COMPLETED))
        await trio.sleep(90)
        offset = 0 if while_down else step
        await trio.sleep(100)
    offset = step
    async with run(config, wall=lambda: clock() + offset):
        await trio.sleep(500)
    assert [round(at) for at, command in a.sent if isinstance(command, Cancel)] == [601]
    assert "done" in [job.id for job in store.load(tmp_path).finished]
