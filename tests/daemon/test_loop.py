"""A manager's loop, in virtual time."""

import contextlib
import itertools
import sqlite3
import time
from functools import partial

import pytest
import trio
from msgspec.structs import replace
from structlog.testing import capture_logs

from tests.support.virtual import EPOCH, PuppetManager, virtual_daemon
from wikibridge.adapters.base import ManagerError, UnfitManagerError
from wikibridge.adapters.wiki.client.inbound import InboundAdapter
from wikibridge.daemon import store
from wikibridge.errors import WikibridgeError
from wikibridge.model import DONE, Annotate, Cancel, Node, Outcome, Status
from wikibridge.scheduler import Decision
from wikibridge.scheduler.state.stored import StoredRun

ONE = "RMCFG[a] TYPE=LOCAL\nRMPOLLINTERVAL 30\n"
TWO = ONE + "RMCFG[b] TYPE=LOCAL\n"


@pytest.fixture
def clock(autojump_clock):
    return autojump_clock


@pytest.fixture
def a():
    return PuppetManager()


@pytest.fixture
def b():
    return PuppetManager()


@pytest.fixture
def run(tmp_path, a, b):
    return lambda config=ONE: virtual_daemon(tmp_path, config, {"a": a, "b": b})


def failing(error):
    async def fail():
        raise error

    return fail


def times(entries):
    return [round(moment, 3) for moment, _ in entries]


def reason(daemon, job):
    return daemon.scheduler.questions.reason("a", job, daemon.core.now()).text


async def test_polls_keep_a_steady_beat_and_only_the_first_is_full(clock, run, a):
    a.on_poll = a.on_execute = lambda: trio.sleep(4)
    a.add("1")
    async with run():
        await trio.sleep(100)
    assert a.polls == [(0, True), (30, False), (60, False), (90, False)]
    assert a.started == ["1"]


async def test_a_push_starts_a_job_at_once_without_a_poll(clock, run, a):
    a.pushes = True
    async with run():
        await trio.sleep(5)
        a.add("1")
        await trio.sleep(1)
    assert (times(a.polls), times(a.sent)) == ([0], [5])


async def test_a_burst_of_events_brings_few_polls(clock, run, a):
    async with run():
        await trio.sleep(5)
        for number in range(90):
            a.add(str(number))
            await trio.sleep(0.001)
        await trio.sleep(1)
    assert times(a.polls) == [0, 5, 5.1]


@pytest.mark.parametrize(
    ("lengths", "gaps"),
    [([0.5] * 3, [0.5, 0.5]), ([60, 0], [1]), ([4, 4, 60, 60, 0], [1, 4, 4, 10])],
)
async def test_one_slow_poll_does_not_keep_the_next_news_waiting(
    clock, nursery, run, a, lengths, gaps
):
    left = list(lengths)

    async def poll():
        await trio.sleep(left.pop(0))
        if left:
            nursery.start_soon(more_news)

    async def more_news():
        await trio.sleep(0.01)
        a.add(str(len(left)))

    async with run(ONE + "RMPOLLINTERVAL 600\nRMCFG[a] TIMEOUT=100\n"):
        await trio.sleep(5)
        a.on_poll = poll
        a.add("first")
        await trio.sleep(300)
    began = times(a.polls)[1:]
    assert [began[n + 1] - began[n] - took for n, took in enumerate(lengths[:-1])] == gaps


async def test_events_are_gathered_for_the_aggregation_time(clock, run, a):
    async with run(ONE + "JOBAGGREGATIONTIME 4"):
        for name in "12":
            await trio.sleep(2)
            a.add(name)
        await trio.sleep(10)
    assert (times(a.polls), times(a.sent)) == ([0, 6], [6, 6])


async def test_a_start_date_needs_no_poll(clock, run, a):
    a.add("1", start_date=EPOCH + 7)
    async with run():
        await trio.sleep(20)
    assert (times(a.polls), times(a.sent)) == ([0], [7])


async def test_a_failed_poll_is_retried_ever_more_slowly_and_loses_nothing(clock, run, a):
    a.add("1", tasks=2)
    a.add("2", tasks=2)
    with capture_logs() as events:
        async with run() as daemon:
            await trio.sleep(1)
            a.on_poll = failing(ManagerError("no route"))
            await trio.sleep(130)
            assert "no route" in reason(daemon, "2")
            assert daemon.health().managers[0].state == "down"
            a.on_poll = trio.lowlevel.checkpoint
            await trio.sleep(30)
            assert daemon.health().well
    assert times(a.polls) == [0, 30, 31, 33, 37, 45, 61, 91, 121, 151]
    assert a.started == ["1"]
    assert [event["event"] for event in events].count("manager down") == 1


async def test_news_that_cannot_be_fetched_does_not_spin(clock, run, a):
    a.on_poll = failing(ManagerError("no route"))
    a.add("1")
    async with run():
        await trio.sleep(10)
    assert len(a.polls) < 25


async def test_a_hung_manager_delays_no_other(clock, run, a, b):
    a.on_poll = trio.sleep_forever
    b.add("1")
    async with run(TWO):
        await trio.sleep(40)
    assert (times(b.polls), times(b.sent)) == ([0, 30], [0])


@pytest.mark.parametrize("hook", ["on_poll", "on_execute"])
async def test_an_adapter_with_a_bug_is_replaced_and_stops_no_other(clock, run, a, b, hook):
    setattr(a, hook, failing(KeyError("bug")))
    a.add("1")
    b.add("2")
    with capture_logs() as events:
        async with run(TWO) as daemon:
            await trio.sleep(0.5)
            assert "KeyError" in daemon.health().managers[0].problem
            setattr(a, hook, trio.lowlevel.checkpoint)
            await trio.sleep(100)
            assert daemon.health().well
    assert (a.opened, a.jobs["1"].state, b.started) == (2, "Running", ["2"])
    assert [event["manager"] for event in events if event["event"] == "adapter failed"] == ["a"]


async def test_jobs_that_left_between_two_adapters_are_dropped(clock, run, a):
    a.add("1", tasks=2)
    a.add("2", tasks=2)
    async with run():
        await trio.sleep(1)
        a.on_poll = failing(KeyError("bug"))
        await trio.sleep(29.5)
        a.truth.drop_job("1")
        a.on_poll = trio.lowlevel.checkpoint
        await trio.sleep(60)
    assert a.started == ["1", "2"]


async def test_an_unfit_manager_ends_the_daemon_only_before_it_has_answered(clock, run, a):
    async with run() as daemon:
        await trio.sleep(1)
        a.on_poll = failing(UnfitManagerError("no gate"))
        await trio.sleep(60)
        assert daemon.health().managers[0].problem == "no gate"
    unfit = pytest.RaisesExc(UnfitManagerError, match="resource manager a: no gate")
    with pytest.RaisesGroup(unfit, flatten_subgroups=True):
        async with run():
            await trio.sleep(1)


async def test_an_unknown_start_is_settled_by_a_full_poll_after_the_timeout(clock, run, a):
    a.outcome = Outcome(Status.UNKNOWN, "timed out")
    a.add("1")
    async with run():
        await trio.sleep(9.5)
        assert a.started == ["1"]
        a.outcome = None
        await trio.sleep(40)
    assert a.polls[:3] == [(pytest.approx(at, abs=0.1), True) for at in (0, 1, 11)]
    assert a.started == ["1", "1"]


async def test_a_start_is_stored_before_it_is_sent(clock, run, a, tmp_path):
    stored = []

    async def look():
        stored.extend(
            each.job.id for each in store.load(tmp_path).records if type(each) is StoredRun
        )

    a.on_execute = look
    a.add("1")
    async with run():
        await trio.sleep(1)
    assert stored == ["1"]


async def test_nothing_starts_while_the_state_cannot_be_written(clock, run, a):
    async with run() as daemon:
        await trio.sleep(2)
        with contextlib.closing(sqlite3.connect(daemon.core.store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            a.add("1")
            await trio.sleep(0.5)
            assert not a.sent
            assert "cannot write" in reason(daemon, "1")
            assert not daemon.health().well
        await trio.sleep(2)
    assert a.started == ["1"]


async def test_a_manager_whose_starts_keep_failing_is_rested(clock, run, a):
    a.outcome = Outcome(Status.UNKNOWN, "timed out")
    a.truth.put_node(Node("n1", procs=300))
    a.pushes = True
    async with run() as daemon:
        for number in range(300):
            a.add(str(number))
            await trio.sleep(1)
        health = daemon.health().managers[0]
        assert (health.state, "timed out" in reason(daemon, "299")) == ("resting", True)
        moments = sorted(set(times(a.sent)))
        rests = [later - earlier for earlier, later in itertools.pairwise(moments)]
        assert rests[-1] == pytest.approx(0.1 * 2 ** (0.6 * len(rests)), abs=0.01)
        a.outcome = None
        await trio.sleep(110)
        assert daemon.health().managers[0].score == 0


@pytest.mark.parametrize(("passing", "score"), [(False, -0.6), (True, 0)])
async def test_one_job_that_is_always_refused_does_not_rest_it(clock, run, a, passing, score):
    a.outcome = Outcome(Status.REFUSED, "no", passing)
    a.add("1")
    async with run(ONE + "DEFERTIME 10") as daemon:
        await trio.sleep(600)
        assert len(a.started) > 5
        assert daemon.health().managers[0].score == score


async def test_a_reason_is_written_when_it_changes(clock, run, a):
    a.annotates = True
    a.add("1", tasks=2)
    a.add("2", tasks=2, start_date=EPOCH + 200)
    async with run():
        await trio.sleep(500)
    notes = [command for _, command in a.sent if isinstance(command, Annotate)]
    assert [note.job for note in notes] == ["2", "2"]
    assert notes[0].text != notes[1].text


async def test_a_note_gives_dates_and_is_left_alone_while_they_hold(clock, run, a):
    a.annotates = True
    for job in "123":
        a.add(job, tasks=2, wclimit=7200)
    async with run():
        await trio.sleep(3000)
    second, third = (command.text for _, command in a.sent if isinstance(command, Annotate))
    dates = [time.strftime("%Y-%m-%dT%H:%M", time.localtime(EPOCH + n)) for n in (7200, 14400)]
    assert second.endswith(f"reservation to start at {dates[0]}; expected to start by {dates[0]}")
    assert third.endswith(f"expected to start by {dates[1]}")


async def test_a_note_gives_the_likely_start_once_there_is_a_history(clock, run, a):
    a.annotates = a.pushes = True
    async with run():
        for number in range(50):
            a.add(f"old{number}", tasks=2, wclimit=7200)
            await trio.sleep(600)
            await a.finish(f"old{number}")
        for job in "12":
            a.add(job, tasks=2, wclimit=7200)
        await trio.sleep(100)
    note = [command.text for _, command in a.sent if isinstance(command, Annotate)][-1]
    dates = [time.strftime("%Y-%m-%dT%H:%M", time.localtime(EPOCH + n)) for n in (37200, 30600)]
    assert note.endswith("expected to start by {}, likely about {}".format(*dates))


async def test_a_note_follows_a_reservation_that_has_moved(clock, run, a):
    a.annotates = True
    for job in "12":
        a.add(job, tasks=2, wclimit=600)
    async with run():
        await trio.sleep(20)
        a.truth.put_job(replace(a.jobs["1"], wclimit=3000))
        await trio.sleep(60)
    _, note = (command.text for _, command in a.sent if isinstance(command, Annotate))
    assert note.endswith(time.strftime("%Y-%m-%dT%H:%M", time.localtime(EPOCH + 3000)))


async def test_notes_on_a_deep_queue_do_not_hold_up_a_start(clock, run, a):
    a.annotates = a.pushes = True
    a.on_execute = lambda: trio.sleep(0.1)
    for number in range(300):
        a.add(str(number), start_date=EPOCH + 9999)
    async with run():
        await trio.sleep(5.05)
        a.add("urgent")
        await trio.sleep(0.11)
        assert a.started == ["urgent"]
        assert 0 < len(a.sent) < 300
        await trio.sleep(200)
    assert len(a.sent) == 301


async def test_notes_go_first_to_the_front_of_the_queue_and_to_new_jobs(clock, run, a):
    a.annotates = a.pushes = True
    a.on_execute = lambda: trio.sleep(0.1)
    a.add("running", tasks=2, wclimit=7200, queue_time=EPOCH - 99_999)
    for number in range(300):
        a.add(str(number), queue_time=EPOCH - 60 * number)
    async with run():
        await trio.sleep(3)
        a.add("new", queue_time=EPOCH + 3)
        await trio.sleep(200)
    noted = [command.job for _, command in a.sent if isinstance(command, Annotate)]
    assert noted[:3] == ["299", "298", "297"]
    assert noted.index("new") < 150


async def test_commands_go_through_the_loop(clock, run, a):
    a.add("1")
    async with run() as daemon:
        await trio.sleep(1)
        loop = daemon.managers["a"]
        assert await loop.carry_out(lambda: [Decision(Cancel("1"), "asked")]) == [DONE]
        await trio.sleep(2)
        assert times(a.polls) == [0, 1, 2]
        with pytest.raises(KeyError):
            await loop.carry_out(lambda: {}["bug"])
        await trio.sleep(5)
        assert daemon.health().managers[0].rebuilds == 1
        a.on_poll = failing(ManagerError("no route"))
        await trio.sleep(30)
        with pytest.raises(ManagerError, match="a is unreachable: no route"):
            await loop.carry_out(list)
    assert a.jobs["1"].state == "Removed"


async def test_a_preemptor_does_not_wait_for_the_next_regular_poll(clock, run, a):
    a.add("victim", tasks=2, qos="low")
    qos = "QOSCFG[low] QFLAGS=PREEMPTEE\nQOSCFG[high] QFLAGS=PREEMPTOR PRIORITY=1000\n"
    async with run(ONE + qos + "USERCFG[alice] QLIST=low:high\nQOSWEIGHT 1\nPREEMPTPOLICY REQUEUE"):
        await trio.sleep(35)
        a.outcome = DONE
        a.add("urgent", tasks=2, qos="high")
        await trio.sleep(5)
        a.outcome = None
        a.truth.drop_job("victim")
        await trio.sleep(5)
    assert times(a.polls)[-4:] == [35, 36, 38, 42]
    assert a.started == ["victim", "urgent"]


async def test_a_stop_waits_for_the_answer_to_a_start(clock, run, a):
    a.on_execute = lambda: trio.sleep(2)
    a.add("1")
    with capture_logs() as events:
        async with run() as daemon:
            await trio.sleep(1)
            daemon.stop()
            await daemon.managers["a"].stopped.wait()
    assert trio.current_time() == 2
    assert [event["outcome"] for event in events if event["event"] == "start"] == ["done"]


async def test_test_mode_only_watches(clock, run, a, tmp_path):
    a.annotates = True
    a.add("1", tasks=2)
    a.add("2", tasks=2)
    with capture_logs() as events:
        async with run(ONE + "SERVERMODE TEST") as daemon:
            await trio.sleep(200)
            with pytest.raises(WikibridgeError, match="only queries"):
                await daemon.managers["a"].carry_out(list)
    assert not a.sent
    assert [event["job"] for event in events if event["event"] == "would start"] == ["1"]
    assert not list(tmp_path.glob("*.db*"))


async def test_a_reload_adds_replaces_and_removes_managers(clock, run, a, b, tmp_path):
    b.add("1")
    async with run() as daemon:

        async def reload(config):
            (tmp_path / "maui.cfg").write_text(config)
            await daemon.reload()
            await trio.sleep(1)
            return [each.name for each in daemon.health().managers], a.opened

        await trio.sleep(1)
        assert await reload(TWO + "BACKFILLPOLICY NONE") == (["a", "b"], 1)
        assert b.started == ["1"]
        assert await reload(TWO + "RMCFG[a] TIMEOUT=5") == (["a", "b"], 2)
        assert await reload("RMCFG[b] TYPE=LOCAL\nRMPOLLINTERVAL 2") == (["b"], 2)
        polls = len(a.polls), len(b.polls)
        await trio.sleep(10)
        assert (len(a.polls), len(b.polls)) == (polls[0], polls[1] + 5)


@pytest.mark.parametrize(
    "line", ["BACKFILLPOLICY BESTFTI", "SERVERMODE TEST", "PLUGIN no.such:thing"]
)
async def test_a_bad_reload_keeps_the_old_settings(clock, run, a, tmp_path, line):
    async with run() as daemon:
        old = daemon.settings
        (tmp_path / "maui.cfg").write_text(TWO + line)
        with pytest.raises(WikibridgeError, match=line.split()[0]):
            await daemon.reload()
        a.add("1")
        await trio.sleep(1)
        assert (daemon.settings, list(daemon.managers), a.started) == (old, ["a"], ["1"])
        assert daemon.health().reload_problem


async def test_health_names_a_failing_plugin_while_it_is_loaded(clock, run, a, tmp_path):
    source = "class Odd:\n    def prioritize(self, jobs, priority):\n        return jobs.colour\n"
    (tmp_path / "odd.py").write_text(source)
    async with run(ONE + "PLUGIN odd.py:Odd") as daemon:
        a.add("1")
        await trio.sleep(1)
        (warning,) = daemon.health().warnings
        assert "Odd has failed in prioritize" in warning and "colour" not in warning
        (tmp_path / "maui.cfg").write_text(ONE)
        await daemon.reload()
        assert (a.started, daemon.health().warnings) == (["1"], [])


async def test_health_names_a_standing_reservation_that_matches_no_node(clock, run, a):
    async with run(ONE + "SRCFG[typo] HOSTLIST=nowhere\nSRCFG[fine] HOSTLIST=ALL") as daemon:
        await trio.sleep(1)
        assert daemon.health().warnings == [
            "SRCFG[typo] reserves nothing, since its HOSTLIST matches no node"
        ]


async def test_old_history_is_pruned(clock, run, a, tmp_path):
    async with run(ONE + "HISTORYTIME 1:00:00\nRMPOLLINTERVAL 600"):
        for name in "12":
            a.add(name)
            await trio.sleep(10)
            await a.finish(name)
            await trio.sleep(4000)
    assert [job.id for job in store.load(tmp_path).finished] == ["2"]


async def test_the_nodes_of_a_refused_start_go_to_the_next_job_at_once(clock, run, a):
    async def refuse_the_first():
        a.outcome = Outcome(Status.REFUSED, "no") if a.started == ["1"] else None

    a.on_execute = refuse_the_first
    a.add("1", tasks=2)
    a.add("2", tasks=2)
    async with run():
        await trio.sleep(0.5)
    assert a.started == ["1", "2"]


async def test_a_new_policy_does_not_drop_a_manager_that_dialled_in(clock, run, a, tmp_path):
    config = "RMCFG[a] TYPE=WIKI DIRECTION=IN\n"
    (tmp_path / "maui-private.cfg").write_text("CLIENTCFG[RM:a] CSKEY=sixteen-characters")
    a.built_from = partial(InboundAdapter.built_from, a)
    async with run(config) as daemon:
        await trio.sleep(1)
        (tmp_path / "maui.cfg").write_text(config + "PREEMPTPOLICY CANCEL\nNODECFG[n1] MAXJOB=1")
        await daemon.reload()
        await trio.sleep(1)
    assert a.opened == 1


@pytest.mark.parametrize(
    ("policy", "seconds", "command"),
    [
        ("JOBMAXOVERRUN 0", 5, Cancel("1", wallclock=True)),
        ("PREEMPTPOLICY CANCEL\nUSERCFG[alice] FLAGS=PREEMPTEE", 3600, Cancel("1")),
    ],
)
async def test_a_start_that_is_never_pushed_is_polled_for_in_time(
    clock, run, a, policy, seconds, command
):
    urgent = "\nQOSCFG[hi] QFLAGS=PREEMPTOR PRIORITY=9\nQOSWEIGHT 1\nUSERCFG[bob] QDEF=hi"
    a.add("1", tasks=2, wclimit=seconds)
    a.add("2", user="bob", start_date=EPOCH + 2)
    async with run(ONE + policy + urgent):
        await trio.sleep(7)
    assert command in [each for _, each in a.sent]


async def test_a_job_pushed_back_to_the_queue_is_started_again_soon(clock, run, a):
    a.pushes = True
    a.add("1", queue_time=EPOCH)
    async with run():
        await trio.sleep(1)
        a.add("other")
        await trio.sleep(1)
        a.add("1", queue_time=EPOCH)
        await trio.sleep(12)
    assert a.started == ["1", "other", "1"]
