"""STRANDINGWAIT: while GPUs are in demand, other jobs wait a while before they strand any."""

import pytest

from tests.support.bench import HOUR, Bench, job
from wikibridge.control.requests import ShowQueue
from wikibridge.model import Node

GPU = (("gpu", 1),)


def crowded(*waiting, policy="", gpu_in_use=True, busy_for=9 * HOUR):
    """The plain node is full. One GPU node is idle, and the other's only GPU is taken."""
    nodes = [
        Node("c", procs=8, memory=100),
        Node("idle", procs=8, memory=900, gres=(("gpu", 2),)),
        Node("used", procs=2, memory=900, gres=GPU),
    ]
    running = [job("r", 8, busy_for, on={"c": 8})]
    running.append(job("g", 1, 99 * HOUR, on={"used": 1}, gres=GPU * gpu_in_use))
    return Bench(f"QUEUEPOLICY RECOMMENDED\n{policy}", nodes, [*running, *waiting])


def test_a_job_waits_for_a_plain_node_and_then_takes_a_gpu_node():
    bench = crowded(job("a", 8, waited=HOUR))
    assert bench.starts() == {}
    assert bench.reason("a").rule == "STRANDINGWAIT"
    assert "a free gpu unusable, so it waits" in bench.reason("a").text
    assert bench.reservations() == {"a": 3 * HOUR}
    assert bench.forecast("a").start == bench.now + 3 * HOUR
    assert bench.scheduler.next_wakeup("rm", bench.now) == bench.now + 3 * HOUR
    assert bench.starts(3 * HOUR) == {"a": {"idle": 7, "used": 1}}


def test_it_reserves_the_plain_node_if_that_comes_first_and_gpu_jobs_pass_it():
    bench = crowded(job("a", 8, waited=HOUR), job("b", 2, 9 * HOUR, gres=GPU), busy_for=HOUR)
    assert bench.starts() == {"b": {"idle": 2}}
    assert bench.reservations() == {"a": HOUR}


def test_it_does_not_wait_for_what_no_free_gpu_needs():
    assert crowded(job("a")).starts() == {"a": {"used": 1}}


def test_nobody_waits_while_no_gpu_is_in_use():
    assert list(crowded(job("a", 8), gpu_in_use=False).starts()) == ["a"]


@pytest.mark.parametrize(
    "fields",
    [{"memory": 50}, {"tasks": 9}, {"flags": frozenset({"NOQUEUE"})}, {"end_date": 2**31 - 1}],
)
def test_a_job_that_has_no_other_place_or_no_time_does_not_wait(fields):
    assert list(crowded(job("a", **{"tasks": 8} | fields)).starts()) == ["a"]


@pytest.mark.parametrize(
    "policy",
    [
        "STRANDINGWAIT 0",
        "QUEUEPOLICY MAUI",
        "BACKFILLPOLICY NONE",
        "NODEALLOCATIONPOLICY PRIORITY",
        "SRCFG[own] HOSTLIST=idle USERLIST=alice PERIOD=INFINITY",
        "NODECFG[idle] PARTITION=near\nUSERCFG[alice] PDEF=near",
        "QOSCFG[urgent] QFLAGS=PREEMPTOR\nUSERCFG[alice] QDEF=urgent",
    ],
)
def test_the_site_may_say_otherwise(policy):
    assert list(crowded(job("a", 8), policy=policy).starts()) == ["a"]


def test_an_administrator_may_start_it():
    start = crowded(job("a", 8)).operations.run("a")
    assert "idle" in [share.node for share in start.placement]


@pytest.mark.parametrize(
    "exempt",
    [
        *({"waited": 5 * HOUR}, {"memory": 50}),
        *({"flags": frozenset({"NOQUEUE"})}, {"end_date": 2**31 - 1}),
    ],
)
def test_jobs_that_wait_hide_no_like_job_that_need_not(exempt):
    young = [job(f"y{number}", 8, 60, waited=HOUR + number) for number in range(70)]
    last = job("last", 8, 600, user="bob", **exempt)
    bench = crowded(*young, last, policy="USERWEIGHT 1\nUSERCFG[alice] PRIORITY=100000")
    assert list(bench.starts()) == ["last"]


def test_a_job_that_waits_hides_none_that_is_too_long_for_the_plain_nodes():
    policy = "RESERVATIONPOLICY NEVER\nSRCFG[daily] HOSTLIST=c STARTTIME=8:00 ENDTIME=9:00"
    bench = crowded(job("short", 8, 60, waited=HOUR), job("long", 8, 48 * HOUR), policy=policy)
    assert list(bench.starts()) == ["long"]


def test_nobody_waits_to_spare_one_resource_because_another_is_in_use():
    bench = crowded(job("a", 8))
    bench.report([Node("idle", procs=8, memory=900, gres=(("fpga", 2),))])
    assert list(bench.starts()) == ["a"]


def test_the_scheduler_wakes_for_the_first_of_many_and_lists_each_ones_reason():
    young = [job(f"y{number}", 8, 60) for number in range(70)]
    older = job("older", 8, 600, user="bob", waited=3 * HOUR)
    bench = crowded(*young, older, policy="USERWEIGHT 1\nUSERCFG[alice] PRIORITY=100000")
    assert bench.starts() == {}
    assert bench.scheduler.next_wakeup("rm", bench.now) == bench.now + HOUR
    pages = bench.questions.queue(ShowQueue(), bench.now)
    assert {row.rule for page in pages for row in page if row.section == "idle"} == {
        "STRANDINGWAIT"
    }
