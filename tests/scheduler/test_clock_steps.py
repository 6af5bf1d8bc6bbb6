"""No time passes in a step of the clock."""

import pytest

from tests.support.bench import HOUR, MANAGER, NOON, Bench, job, nodes
from wikibridge.model import Cancel, JobState, Outcome, Share, Status
from wikibridge.scheduler import AdminReservation

YEAR = 365 * 24 * HOUR


@pytest.fixture(params=[2 * HOUR, -2 * HOUR, 10 * YEAR, -10 * YEAR])
def step(request):
    return request.param


def test_a_job_is_cancelled_when_it_has_really_run_for_its_limit(step):
    bench = Bench("JOBMAXOVERRUN 0", nodes(1), [job("a", on={"n1": 1})])
    bench.step_clock(step)
    bench.change("a", cpu_seconds=1)
    bench.restart()
    assert bench.step(HOUR) == []
    assert bench.step(1) == [Cancel("a", wallclock=True)]


def test_a_job_that_another_started_around_the_step_is_not_taken_for_old():
    bench = Bench("JOBMAXOVERRUN 0", nodes(1), [job("a")])
    bench.step_clock(2 * HOUR)
    bench.change("a", state=JobState.RUNNING, start_time=NOON, placement=(Share("n1", 1),))
    assert bench.step(60) == []


def test_a_start_that_was_lost_frees_its_node_in_the_usual_time(step):
    bench = Bench("", nodes(1), [job("a")])
    bench.settle(*bench.decide(), Outcome(Status.UNKNOWN))
    bench.poll(1)
    bench.step_clock(step)
    bench.poll(9)
    assert bench.decide() == []
    bench.poll(1)
    assert list(bench.starts()) == ["a"]


def test_a_missing_job_is_believed_gone_in_the_usual_time(step):
    bench = Bench("", nodes(1, free_procs=0), [job("a", on={"n1": 4})])
    bench.poll(10, gone_jobs=["a"])
    bench.step_clock(step)
    bench.poll(599)
    assert not bench.store()
    bench.poll(1)
    assert [row.end - row.start for row in bench.store()] == [10]


def test_a_deferral_and_a_wait_keep_their_lengths(step):
    bench = Bench("", nodes(1), [job("a", waited=600)])
    bench.settle(*bench.decide(), Outcome(Status.REFUSED, "no"))
    bench.step_clock(step)
    assert bench.step(HOUR - 1) == []
    bench.now += 1
    assert bench.priority("a") == 70


def test_no_usage_is_lost_or_invented(step):
    policy = "FSPOLICY DEDICATEDPS\nAMCFG[bank] TYPE=BUILTIN CHARGEPOLICY=DEBITALLWC"
    bench = Bench(policy, nodes(1), [job("a", account="lab", on={"n1": 1})])
    bench.step(100)
    bench.step_clock(step)
    bench.step(100)
    bench.finish("a")
    bench.scheduler.flush(bench.now)
    bench.restart()
    assert bench.site.fairshare.usage()[0] == 200
    assert bench.site.ledger.balances["lab"].spent == 200


@pytest.mark.parametrize("restarts", [False, True])
def test_a_reservation_is_still_there_when_the_clock_is_put_right(step, restarts):
    bench = Bench("", nodes(1))
    wanted = AdminReservation("maint", MANAGER, ("n1",), NOON + 600, NOON + HOUR)
    bench.operations.reserve(wanted)
    bench.step_clock(step)
    bench.step(60)
    if restarts:
        bench.restart()
    later = AdminReservation("maint", MANAGER, ("n1",), NOON + 20 * YEAR, NOON + 21 * YEAR)
    assert bench.operations.reserve(later).name == "maint.1"
    bench.step_clock(-step)
    bench.report(jobs=[job("a")])
    assert bench.step() == []
    assert "reservation maint.0" in bench.reason("a").text


def test_a_job_that_comes_back_after_a_step_is_not_past_its_limit(step):
    bench = Bench("", nodes(1), [job("a", on={"n1": 1})])
    bench.poll(60, gone_jobs=["a"])
    bench.poll(5)
    bench.step_clock(step)
    bench.poll(5, jobs=[bench.jobs["a"]])
    assert bench.step(HOUR // 2) == []
    assert bench.step(HOUR) == [Cancel("a", wallclock=True)]
