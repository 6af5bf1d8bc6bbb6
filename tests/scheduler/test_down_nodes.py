"""JOBMAXSTARTTIME cancels a job whose node stays down."""

import pytest

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import Cancel, Node, NodeState

LIMIT = "JOBMAXSTARTTIME 01:00:00"


def with_n1(state, policy=LIMIT, ran=HOUR):
    jobs = [job(name, wclimit=9 * HOUR, on={node: 1}) for name, node in (("a", "n1"), ("b", "n2"))]
    bench = Bench(policy, nodes(2), jobs)
    assert bench.step(ran) == []
    bench.report([Node("n1", state)])
    return bench


def test_only_the_job_on_the_node_is_cancelled_and_only_after_five_minutes():
    bench = with_n1(NodeState.DOWN)
    assert bench.step(300) == []
    assert bench.step(1) == [Cancel("a")]


def test_a_job_that_has_not_run_that_long_is_spared_until_it_has():
    bench = with_n1(NodeState.DOWN, ran=0)
    assert bench.step(HOUR // 2) == []
    assert bench.step(HOUR // 2 + 1) == [Cancel("a")]


@pytest.mark.parametrize(
    ("state", "policy"),
    [(NodeState.DOWN, ""), (NodeState.DOWN, "JOBMAXSTARTTIME -1"), (NodeState.DRAINING, LIMIT)],
)
def test_nothing_else_cancels_it(state, policy):
    assert with_n1(state, policy).step(2 * HOUR) == []


def test_neither_an_earlier_outage_nor_a_step_of_the_clock_counts():
    bench = with_n1(NodeState.DOWN)
    assert bench.step(200) == []
    bench.report([Node("n1", NodeState.BUSY)])
    bench.report([Node("n1", NodeState.DOWN)])
    bench.step_clock(HOUR)
    assert bench.step(200) == []
    assert bench.step(101) == [Cancel("a")]
