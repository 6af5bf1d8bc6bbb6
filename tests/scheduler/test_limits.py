"""Throttling, with the examples of Maui's guide."""

import pytest

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import ClassLimits, JobState, Node


def started(policy, jobs, cluster=None):
    return "".join(Bench(policy, cluster or nodes(4, 4, memory=8000), jobs).starts())


def several(names, **fields):
    return [job(name, **fields) for name in names]


def test_maxnode_counts_the_nodes_in_use_by_jobs_that_name_no_number():
    assert started("USERCFG[alice] MAXNODE=2", several("abc"), nodes(3, 1)) == "ab"
    bench = Bench(
        "USERCFG[alice] MAXNODE=1\nNODEALLOCATIONPOLICY CPULOAD", nodes(2, 2), several("abc")
    )
    assert list(bench.starts().values()) == [{"n2": 1}] * 2
    assert bench.reason("c").rule == "MAXNODE"


def test_an_override_replaces_the_users_limit():
    policy = "USERCFG[DEFAULT] MAXJOB=1\nQOSCFG[high] OMAXJOB=3\nUSERCFG[bob] QDEF=high"
    assert started(policy, several("ab") + several("cdef", user="bob")) == "acde"


def test_idle_processors_go_up_to_the_hard_limit_without_backfill():
    jobs = [*several("abcd"), job("e", user="bob")]
    assert started("USERCFG[DEFAULT] MAXJOB=1,3\nBACKFILLPOLICY NONE", jobs) == "aebc"


def test_outstanding_processor_seconds_run_down():
    running = [job("r", 4, on={"n1": 4}), job("s", 2, 6 * HOUR, on={"n2": 2})]
    bench = Bench(f"USERCFG[alice] MAXPS={16 * HOUR}", nodes(3), [*running, job("a", 1)])
    assert bench.starts(599) == {}
    assert list(bench.starts(1)) == ["a"]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("USERCFG[alice] MAXWC=2:00:00", "ab"),
        ("USERCFG[alice] MAXMEM=12000", "abc"),
        ("USERCFG[alice] MAXPE=5", "ab"),
        ("ACCOUNTCFG[DEFAULT] MAXJOB=1", "a"),
        ("CLASSCFG[batch] MAXPROC[USER:alice]=3", "abc"),
        ("CLASSCFG[batch] MAXPROC[USER:bob]=1", "abcd"),
        ("CLASSCFG[batch] MAXJOB[GROUP]=2", "ab"),
        ("SYSCFG[base] MAXJOB=2", "ab"),
        ("GROUPCFG[users] MAXJOB=1\nQOSCFG[DEFAULT] QFLAGS=IGNGROUP", "abcd"),
        ("USERCFG[alice] MAXIPROC=2", "ab"),
        ("CLASSCFG[batch] MAX.WCLIMIT=0:30:00", ""),
    ],
)
def test_each_metric_and_holder(policy, expected):
    assert started(policy, several("abcd", memory=4000, account="x", job_class="batch")) == expected


def test_a_managers_own_queue_limits_hold():
    bench = Bench(
        "", nodes(1), [job("r", job_class="q", on={"n1": 1}), *several("ab", job_class="q")]
    )
    bench.report(class_limits=[ClassLimits("q", max_jobs_per_user=2)])
    assert list(bench.starts()) == ["a"]


def test_many_jobs_under_one_limit_do_not_hide_the_job_behind_them():
    jobs = [*(job(str(n), waited=600) for n in range(2000)), job("last", user="bob")]
    assert list(Bench("USERCFG[DEFAULT] MAXJOB=1", [Node("n1", procs=9)], jobs).starts()) == [
        "0",
        "last",
    ]


def test_time_shut_out_by_an_idle_limit_or_a_hold_earns_no_priority():
    jobs = [
        job("r", 4, 99 * HOUR, on={"n1": 4}),
        *several("ab", waited=600),
        job("c", user="bob", waited=600),
    ]
    bench = Bench("USERCFG[DEFAULT] MAXIJOB=1", nodes(1), jobs)
    bench.operations.hold("c", ["user"])
    bench.step(HOUR)
    bench.operations.release("c", ["user"], deferral=False)
    assert [bench.priority(name) for name in "abc"] == [70, 10, 10]


def test_a_job_may_not_take_a_qos_or_a_flag_that_is_not_its_own():
    policy = "QOSCFG[high] PRIORITY=9\nUSERCFG[DEFAULT] MAXJOB=1"
    bench = Bench(
        policy, nodes(1), [job("q", qos="high"), *several("ab", flags=frozenset({"IGNALL"}))]
    )
    assert list(bench.starts()) == ["a"]
    assert bench.reason("q").text == "user alice may not use QOS high (QLIST: DEFAULT)"


def test_maxnode_does_not_count_again_a_node_that_the_user_holds():
    jobs = [job("pair", 2, nodes=2, waited=600), job("a"), job("b")]
    assert list(Bench("USERCFG[alice] MAXNODE=2", nodes(2), jobs).starts()) == ["pair", "a", "b"]


def test_a_job_is_packed_onto_fewer_nodes_to_stay_within_maxnode():
    jobs = [job("r", 3, user="zoe", on={"n2": 3}), job("a", 4)]
    assert Bench("USERCFG[alice] MAXNODE=1", nodes(2), jobs).starts() == {"a": {"n1": 4}}


def test_a_job_too_wide_for_maxnode_reserves_nothing():
    running = job("r", 4, user="zoe", on={"n1": 4})
    jobs = [running, job("wide", 8, waited=600), job("long", 4, 9 * HOUR, user="bob")]
    bench = Bench("USERCFG[alice] MAXNODE=1", nodes(2), jobs)
    assert bench.reason("wide").never
    assert list(bench.starts()) == ["long"]


def test_a_job_that_holds_a_whole_node_counts_all_its_processors():
    bench = Bench("NODEACCESSPOLICY SINGLEJOB\nUSERCFG[alice] MAXPROC=5", nodes(3), [job("a")])
    bench.step()
    bench.report(jobs=[job("two", 2, waited=600), job("one")])
    assert list(bench.starts()) == ["one"]


def test_an_idle_limit_with_no_jobs_left_is_harmless():
    bench = Bench("USERCFG[DEFAULT] MAXIJOB=1", nodes(1), [job("a")])
    bench.finish("a", state=JobState.REMOVED)
    bench.report(class_limits=[])
    assert bench.reservations() == {}
