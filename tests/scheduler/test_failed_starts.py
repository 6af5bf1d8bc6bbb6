"""Jobs that a node sends back, and deferrals that end early."""

import pytest

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import JobState, Node, Outcome, Status

REFUSED = Outcome(Status.REFUSED, "no")


def bounce(bench, name):
    attempts = bench.jobs[name].attempts + 1
    bench.change(name, state=JobState.IDLE, placement=(), start_time=0, attempts=attempts)


def test_a_job_that_a_node_sends_back_is_tried_elsewhere():
    bench = Bench("", nodes(2), [job("a")])
    assert bench.starts() == {"a": {"n2": 1}}
    bounce(bench, "a")
    assert "it came back to the queue just after it started on n2" in bench.reason("a").text
    assert bench.starts(1) == {"a": {"n1": 1}}


def test_so_is_one_whose_manager_counts_no_attempts_or_never_showed_it_running():
    for shown in (True, False):
        bench = Bench("", nodes(2), [job("a")])
        (bench.obey if shown else bench.settle)(*bench.decide())
        bench.change("a", state=JobState.IDLE, placement=())
        bench.poll(10 if shown else 601)
        assert bench.starts(1) == {"a": {"n1": 1}}


def test_with_no_other_node_it_backs_off_and_is_never_held():
    bench, moments = Bench("DEFERCOUNT 2", nodes(1), [job("a")]), []
    for second in range(1200):
        if bench.starts(1):
            moments.append(second)
            bounce(bench, "a")
    assert moments == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]


def test_a_node_that_sends_every_job_back_is_left_alone():
    bench, wasted = Bench("", nodes(2, 1), []), 0
    for number in range(200):
        bench.report(jobs=[job(f"j{number}")])
        for name, where in bench.starts(1).items():
            wasted += "n2" in where
            bounce(bench, name) if "n2" in where else bench.finish(name)
    assert wasted < 20


@pytest.mark.parametrize("asked", [True, False])
def test_a_requeue_that_we_asked_for_or_that_follows_a_long_run_is_no_failure(asked):
    bench = Bench("", nodes(2), [job("a")])
    bench.step()
    if asked:
        bench.obey(bench.operations.control("a", "requeue"))
    else:
        bench.now += 600
        bounce(bench, "a")
    assert bench.starts() == {"a": {"n2": 1}}


@pytest.mark.parametrize("restarts", [False, True])
def test_a_deferred_job_returns_once_its_node_starts_another(restarts):
    bench = Bench("", nodes(1), [job("a")])
    bench.settle(*bench.decide(), REFUSED)
    if restarts:
        bench.restart()
    assert bench.starts(60) == {}
    bench.report(jobs=[job("b")])
    assert [list(bench.starts()) for _ in range(2)] == [["b"], ["a"]]


def test_a_job_that_is_itself_at_fault_returns_less_and_less_often():
    bench, tries = Bench("", nodes(1), [job("bad")]), 0
    for number in range(HOUR // 10):
        bench.report(jobs=[job(f"j{number}")])
        bench.now += 10
        for start in bench.decide():
            tries += start.job == "bad"
            bench.settle(start, REFUSED) if start.job == "bad" else bench.obey(start)
        bench.finish(f"j{number}")
    assert 5 < tries < 15


@pytest.mark.parametrize("name", ["n1", "new"])
def test_a_new_node_inherits_no_back_off(name):
    bench = Bench("", nodes(1, 20), [job(f"j{n}", hosts=(("n1", 1),)) for n in range(20)])
    for start in bench.decide():
        bench.settle(start, REFUSED)
    bench.report(jobs=[job("a")])
    assert bench.reason("a").rule == "node rest"
    bench.report(gone_nodes=["n1"])
    bench.report(nodes=[Node(name, procs=30)])
    assert bench.starts()["a"] == {name: 1}
