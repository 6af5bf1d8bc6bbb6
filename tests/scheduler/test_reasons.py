"""Why a job waits, and when it will start."""

import pytest

from tests.support.bench import HOUR, MANAGER, NOON, Bench, finished, job, nodes
from wikibridge.model import (
    Bound,
    Capabilities,
    JobState,
)

BUSY = job("r", 4, on={"n1": 4})
TOP = job("top", 8, waited=HOUR)


@pytest.mark.parametrize(
    ("policy", "fields", "text"),
    [
        (
            "",
            {"memory": 9000},
            "each task needs 9000 MB of memory, "
            "and no node that it can use has more than 4000 in all",
        ),
        (
            "",
            {"bounds": (Bound("memory", ">=", 9000),)},
            "no node has memory >= 9000 MB (nodes have 4000 to 4000)",
        ),
        (
            "",
            {"features": (frozenset({"fpga"}),), "state": JobState.HOLD},
            "no node has feature fpga",
        ),
        (
            "",
            {"gres": (("gpu", 1),)},
            "it needs 1 of generic resource gpu, with 0 in all on the 2 nodes that it can use",
        ),
        ("", {"tasks": 9}, "it needs 9 processors, with 8 in all on the 2 nodes that it can use"),
        (
            "",
            {"tasks": 3, "nodes": 3},
            "it needs 3 nodes that can each take 1 task, and can use only 2 such",
        ),
        ("", {"hosts": (("n9", 1),)}, "no node is named n9"),
        ("", {"partitions": ("x",)}, "no node is in partition x"),
        (
            "USERCFG[alice] MAXPROC=2",
            {"tasks": 3},
            "it needs 3 processors and MAXPROC for user alice is 2",
        ),
        (
            "SRCFG[r] PERIOD=INFINITY HOSTLIST=n.",
            {},
            "reservation r keeps 2 nodes for good, and does not admit it",
        ),
    ],
)
def test_a_job_that_can_never_run_is_told_at_once(policy, fields, text):
    bench = Bench(policy, nodes(2, memory=4000), [BUSY, TOP, job("a", **fields)])
    reason = bench.reason("a")
    assert (reason.text, reason.never) == (text, True)
    assert bench.forecast("a").start is None


@pytest.mark.parametrize(
    ("policy", "fields", "text", "wait"),
    [
        (
            "",
            {"wclimit": 2 * HOUR},
            "it would delay job top, for which the idle nodes are reserved in 01:00:00, "
            "and its time limit is longer",
            2 * HOUR,
        ),
        (
            "",
            {"tasks": 5},
            "it needs 5 processors, with 4 free on the 2 nodes that it can use",
            2 * HOUR,
        ),
        ("", {"start_date": NOON + 5 * HOUR}, "its start date is 05:00:00 away", 5 * HOUR),
        ("", {"state": JobState.HOLD}, "it is held in its resource manager", None),
        ("", {"blocked": "its queue is stopped"}, "its queue is stopped", None),
        (
            "USERCFG[alice] MAXJOB=1",
            {},
            "MAXJOB for user alice is 1: it has 1 job running, and this one needs 1 more",
            2 * HOUR,
        ),
        (
            "USERCFG[alice] MAXIJOB=1",
            {},
            "MAXIJOB for user alice is 1: it has 1 job eligible, and this one needs 1 more",
            2 * HOUR,
        ),
        (
            "BACKFILLPOLICY NONE",
            {},
            "it fits, but job top is ahead of it and BACKFILLPOLICY is NONE",
            2 * HOUR,
        ),
    ],
)
def test_the_reason_and_the_estimate(policy, fields, text, wait):
    bench = Bench(policy, nodes(2), [BUSY, TOP, job("a", **fields)])
    assert bench.step() == []
    assert bench.reason("a").text == text
    assert bench.forecast("a").start == (wait and NOON + wait)


@pytest.mark.parametrize("count", [5, 60])
def test_an_estimate_counts_every_job_ahead(count):
    bench = Bench(
        "", nodes(1), [BUSY, *(job(str(n), 2, waited=(99 - n) * 60) for n in range(count))]
    )
    forecast = bench.forecast(str(count - 1))
    assert (forecast.start, forecast.jobs_ahead) == (
        NOON + (1 + (count - 1) // 2) * HOUR,
        count - 1,
    )


def test_an_unreachable_manager_a_pause_and_test_mode_are_reasons():
    bench = Bench("", nodes(1), [job("a")])
    bench.scheduler.set_unreachable(MANAGER, "connection refused")
    assert (bench.step(), bench.reason("a").rule) == ([], "unreachable")
    bench.scheduler.set_unreachable(MANAGER, "")
    bench.operations.pause(True)
    bench.restart()
    assert (bench.step(), bench.reason("a").rule) == ([], "paused")
    bench = Bench("SERVERMODE TEST", nodes(1, 1), [job("a"), job("b")])
    assert bench.decide() == bench.decide() != []
    assert [bench.reason(name).rule for name in "ab"] == ["test mode", "priority"]
    assert not bench.scheduler.take_changes().records


def test_a_shortage_comes_before_a_reservation_that_never_opens():
    policy = "SRCFG[lab] PERIOD=INFINITY HOSTLIST=n2 USERLIST=bob"
    reason = Bench(policy, nodes(2), [job("r", 4, on={"n1": 4}), job("a", 2)]).reason("a")
    assert reason.text.startswith("it needs 2 processors, with 0 free")
    assert "reservation lab keeps 1 node for good" in reason.text


def test_a_job_whose_reservation_has_become_too_short_is_told_so():
    policy = "SRCFG[lab] DAYS=MON STARTTIME=11:00:00 ENDTIME=13:00:10 HOSTLIST=n1 USERLIST=alice"
    bench = Bench(policy, nodes(1), [job("r", 4, on={"n1": 4}), job("a", reservation="lab")])
    assert bench.reason("a").rule == "procs"
    bench.now += 20
    assert "no coming period" in bench.reason("a").text


def test_nodes_may_appear_while_a_forecast_pauses():
    bench = Bench(
        "", nodes(1), [job(f"j{n}", 4, procs=1, nodes=n // 30) for n in range(40)] + [job("z", 4)]
    )
    steps = bench.questions.start("z", bench.now)
    next(steps)
    next(steps)
    bench.report(nodes(3))
    assert finished(steps).jobs_ahead == 40


def test_a_manager_that_adds_nodes_on_demand_is_not_said_to_have_none():
    bench = Bench("", [], [job("a")])
    bench.scheduler.declare(MANAGER, Capabilities(elastic=True))
    assert "waits for nodes to be started" in bench.reason("a").text
