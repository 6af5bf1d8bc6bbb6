"""The start on limits is the true one, and the likely start follows the cluster's history."""

import random

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, MANAGER, NOON, Bench, finished, job, nodes
from tests.support.invariants import check_invariants
from wikibridge.control.requests import ShowQueue
from wikibridge.model import Capabilities, Dependency, JobState, Quota
from wikibridge.scheduler.queries import forecast

DAY = 24 * HOUR
BUSY = job("busy", 4, on={"n1": 4})


def live_out(bench):
    """Run every job to its limit, and return when each started."""
    starts = {}
    while True:
        starts |= dict.fromkeys(bench.starts(), bench.now)
        running = [each for each in bench.jobs.values() if each.state is JobState.RUNNING]
        if not running:
            return starts
        bench.now = min(each.start_time + each.wclimit for each in running)
        done = [each for each in running if each.start_time + each.wclimit == bench.now]
        ending = {"state": JobState.COMPLETED, "completion_time": bench.now, "exit_code": 0}
        bench.report(jobs=[replace(each, **ending) for each in done])


def with_history(count=60, policy="", plugins=()):
    """Alice's jobs ask for an hour, and take ten minutes or so."""
    bench = Bench(policy, nodes(1), plugins=plugins, now=NOON - count * 700)
    for number in range(count):
        bench.report(jobs=[replace(job(f"old{number}", 4), queue_time=bench.now)])
        bench.step()
        bench.now += 500 + number * 37 % 200
        bench.finish(f"old{number}")
    bench.now = NOON
    bench.report(jobs=[BUSY, job("a", 4, waited=60), job("b", 4)])
    return bench


@pytest.mark.parametrize(
    "policy",
    [
        "",
        "BACKFILLPOLICY NONE",
        "QUEUEPOLICY RECOMMENDED",
        "USERCFG[DEFAULT] MAXPROC=8 MAXIJOB=3\nRESERVATIONDEPTH 3\nXFACTORWEIGHT 100",
        "FSPOLICY DEDICATEDPS\nFSWEIGHT 1\nFSUSERWEIGHT 50\nUSERCFG[DEFAULT] FSTARGET=30",
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_the_start_on_limits_is_what_then_happens(policy, seed):
    rng = random.Random(seed)
    jobs = [
        job(f"j{n}", rng.randint(1, 8), rng.randint(60, DAY), 900 - n, rng.choice("abc"))
        for n in range(30)
    ]
    bench = Bench(policy, nodes(3), jobs)
    started = bench.starts()
    foretold = {each.id: bench.forecast(each.id).start for each in jobs if each.id not in started}
    assert foretold == live_out(bench)


def test_jobs_that_will_not_run_are_not_counted_and_dependents_are():
    others = [
        job("huge", 99, DAY, waited=900),
        job("held", 4, DAY, waited=800, state=JobState.HOLD),
        job("next", 4, waited=7000, depends=(Dependency("afterok", "busy"),)),
    ]
    bench = Bench("JOBPRIOACCRUALPOLICY ALWAYS", nodes(1), [BUSY, *others, job("a", 4)])
    assert bench.forecast("a").start == NOON + 2 * HOUR


def test_a_quota_counts():
    bench = Bench("", nodes(2))
    jobs = [replace(BUSY, quotas=(("lic", 1),)), job("a", quotas=(("lic", 1),))]
    bench.report(jobs=jobs, quotas=[Quota("lic", 1)])
    assert bench.forecast("a").start == NOON + HOUR


def test_a_job_that_an_administrator_suspended_has_no_start():
    bench = Bench("", nodes(1), [BUSY])
    bench.change("busy", state=JobState.SUSPENDED)
    answer = bench.forecast("busy")
    assert (answer.start, answer.started) == (None, False)
    assert "until someone resumes it" in answer.basis


def test_a_preempted_job_is_told_when_it_resumes():
    policy = "PREEMPTPOLICY SUSPEND\nQOSWEIGHT 1\nQOSCFG[hi] QFLAGS=PREEMPTOR PRIORITY=9999\n"
    policy += "QOSCFG[lo] QFLAGS=PREEMPTEE\nUSERCFG[alice] QDEF=lo\nUSERCFG[bob] QDEF=hi"
    bench = Bench(policy, nodes(1), [BUSY, job("urgent", 4, 600, user="bob")])
    bench.step()
    assert "urgent" in bench.starts()
    assert bench.forecast("busy").start == NOON + 600


def test_the_likely_start_follows_the_history():
    answer = with_history().forecast("b")
    assert answer.start == NOON + 2 * HOUR
    assert answer.likely.low < answer.likely.start < answer.likely.high < answer.start
    assert 1000 <= answer.likely.start - NOON <= 1400


def test_with_little_history_there_is_no_likely_start():
    answer = with_history(10).forecast("b")
    assert (answer.start, answer.likely) == (NOON + 2 * HOUR, None)
    assert "too little history" in answer.likely_basis


def test_a_start_date_holds_in_every_future():
    bench = with_history()
    bench.report(jobs=[job("later", start_date=NOON + DAY)])
    answer = bench.forecast("later")
    assert answer.start == answer.likely.low == answer.likely.high == NOON + DAY


def test_a_listing_shares_the_forecast_and_gives_the_same_answers():
    bench = with_history()
    answer = bench.forecast("b")
    steps = list(bench.questions.forecasts.annotate(bench.questions.queue(ShowQueue(), NOON)))
    row = next(row for page in filter(None, steps) for row in page if row.id == "b")
    assert (row.limit_start, row.likely) == (answer.start, answer.likely)
    assert steps.count(None) == 1


@pytest.mark.parametrize("bound", ["MOST_WAITING", "MOST_RUNNING", "MOST_CYCLES"])
def test_what_is_too_far_to_play_is_counted_roughly(monkeypatch, bound):
    monkeypatch.setattr(forecast, bound, 0)
    answer = with_history().forecast("b")
    assert (answer.start, "rough" in answer.basis) == (NOON + 2 * HOUR, True)
    assert 1000 <= answer.likely.start - NOON <= 1400


def test_a_forecast_leaves_no_trace_and_survives_changes_between_its_steps():
    class Spy:
        def __init__(self):
            self.told = []

        def job_started(self, job):
            self.told.append(job)

        def job_finished(self, job, user):
            self.told.append(job)

    spy = Spy()
    bench = Bench("", nodes(1), [BUSY, *(job(f"j{n}", 4) for n in range(5))], [spy])
    bench.scheduler.take_changes()
    spy.told.clear()
    assert bench.forecast("j4").start == NOON + 5 * HOUR
    changes = bench.scheduler.take_changes()
    assert not (spy.told or changes.records or changes.finished)
    bench.step(1)
    steps = bench.questions.start("j4", bench.now)
    next(steps), next(steps)
    bench.finish("busy")
    bench.report(nodes(3))
    bench.step()
    assert finished(steps).start == NOON + 5 * HOUR
    check_invariants(bench.scheduler)
    assert bench.scheduler.known(MANAGER)[1] == [f"j{n}" for n in range(5)]


def test_the_rest_of_a_batch_may_yet_overtake_a_job():
    def latest(waited):
        bench = with_history(policy="QUEUEPOLICY RECOMMENDED")
        bench.report(jobs=[job(f"batch{n}", 4, waited=waited + n) for n in range(6)])
        return bench.forecast("batch5").likely.high - NOON

    assert latest(0) > 2 * latest(HOUR)


def test_a_plugin_that_fails_on_an_invented_job_is_not_reported():
    class Prices:
        def __init__(self):
            self.known, self.asked = {}, set()

        def admit(self, job):
            self.known[job.id] = None
            return job

        def check(self, job, now):
            self.asked.add(job.id)
            return self.known[job.id]

    prices = Prices()
    bench = with_history(130, plugins=[prices])
    bench.scheduler.take_notices()
    assert bench.forecast("b").start == NOON + 2 * HOUR
    assert prices.asked - prices.known.keys()
    assert bench.scheduler.take_notices() == []


def test_a_rough_start_counts_the_whole_nodes_of_the_jobs_ahead():
    bench = Bench("NODEACCESSPOLICY SINGLEJOB", nodes(1), [BUSY, job("a"), job("b")])
    starts = bench.questions.rough_starts(MANAGER, NOON)
    while (start := starts.of("b", bench.reason("b"))) is None:
        pass
    assert start == NOON + 2 * HOUR


def test_jobs_that_are_alike_have_their_own_places_where_the_manager_starts_them():
    bench = Bench("", nodes(1), [BUSY, job("a"), job("b"), job("c")])
    bench.scheduler.declare(MANAGER, Capabilities(starts_jobs=True))
    rows = [row for page in bench.questions.queue(ShowQueue(), NOON) for row in page]
    assert [row.reason.split()[3] for row in rows if row.rule == "order"] == ["1", "2", "3"]
