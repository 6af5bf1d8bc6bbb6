"""What several managers share."""

from tests.support.bench import Bench, job, nodes
from wikibridge.model import Report

POLICY = "RMCFG[other] TYPE=WIKI PORT=2\nUSERCFG[alice] MAXJOB=1"


def submit_to_other(bench):
    bench.scheduler.apply("other", Report(nodes(1), [job("b")]), bench.now)
    return bench.scheduler.decide("other", bench.now)


def test_stored_runs_count_towards_limits_before_their_manager_answers():
    bench = Bench(POLICY, nodes(1), [job("a")])
    bench.step()
    bench.restart(answers=False)
    assert submit_to_other(bench) == []


def test_a_job_at_a_shared_limit_is_looked_at_again_without_a_report():
    bench = Bench(POLICY, nodes(1), [job("a", on={"n1": 1})])
    assert submit_to_other(bench) == []
    bench.finish("a")
    wakeup = bench.scheduler.next_wakeup("other", bench.now)
    assert wakeup <= bench.now + 5
    assert len(bench.scheduler.decide("other", wakeup)) == 1
