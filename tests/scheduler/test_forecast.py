"""The start on limits is the true one, and the likely start follows the cluster's history."""

import gc
import itertools
import random
import weakref

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, MANAGER, NOON, Bench, finished, job, nodes
from tests.support.invariants import check_invariants
from wikibridge.control.requests import ShowQueue, ShowStart
from wikibridge.model import Capabilities, Dependency, JobState, Node, NodeState, Quota, Request
from wikibridge.scheduler import Effort
from wikibridge.scheduler.planner.planner import Planner
from wikibridge.scheduler.queries import effort, forecast, turns
from wikibridge.scheduler.queries.futures import Futures

DAY = 24 * HOUR
BUSY = job("busy", 4, on={"n1": 4})


def live_out(bench):
    """Run every job to its limit, and return when each started."""
    starts = {}
    while True:
        # As in the daemon, a cycle follows each change.
        while started := bench.starts():
            starts |= dict.fromkeys(started, bench.now)
        running = [each for each in bench.jobs.values() if each.state is JobState.RUNNING]
        if not running:
            return starts
        bench.now = min(each.start_time + each.wclimit for each in running)
        done = [each for each in running if each.start_time + each.wclimit == bench.now]
        ending = {"state": JobState.COMPLETED, "completion_time": bench.now, "exit_code": 0}
        bench.report(jobs=[replace(each, **ending) for each in done])


def listing(bench, effort):
    rows = [row for page in bench.questions.queue(ShowQueue(), bench.now) for row in page]
    finished(bench.questions.forecasts.survey(effort).fill(rows))
    return {row.id: row for row in rows}


def if_submitted(bench, procs, seconds, user="alice"):
    query = ShowStart(f"{procs}@{seconds}", procs, seconds, user)
    return finished(bench.questions.forecasts.start(query, bench.now, Effort()))


@pytest.fixture
def no_plays(monkeypatch):
    monkeypatch.setattr(forecast, "MOST_RUNNING", -1)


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


@pytest.mark.parametrize("most_running", [-1, 9])
def test_jobs_that_will_not_run_are_not_counted_and_dependents_are(monkeypatch, most_running):
    monkeypatch.setattr(forecast, "MOST_RUNNING", most_running)
    others = [
        job("huge", 99, DAY, waited=900),
        job("over its limit", 4, DAY, waited=900, user="bob"),
        job("over a quota", 4, DAY, waited=900, quotas=(("lic", 2),)),
        job("too late", 4, DAY, waited=900, end_date=NOON + HOUR),
        job("after huge", 4, DAY, waited=900, depends=(Dependency("afterany", "huge"),)),
        job("after held", 4, DAY, waited=900, depends=(Dependency("afterany", "held"),)),
        job("next week", 4, DAY, waited=900, start_date=NOON + 7 * DAY),
        job("held", 4, DAY, waited=800, state=JobState.HOLD),
        job("next", 4, waited=7000, depends=(Dependency("afterok", "busy"),)),
    ]
    bench = Bench("JOBPRIOACCRUALPOLICY ALWAYS\nUSERCFG[bob] MAXPROC=2", nodes(1))
    bench.report(jobs=[BUSY, *others, job("a", 4)], quotas=[Quota("lic", 1)])
    assert bench.forecast("a").jobs_ahead <= 2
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


def test_a_batch_that_is_still_running_says_how_long_the_rest_of_it_will_run():
    bench = with_history()
    batch = [job(f"r{n}", 1, 10 * HOUR, on={"n1": 1}, ran=9 * HOUR) for n in range(4)]
    for name in ("busy", "a", "b"):
        bench.finish(name)
    bench.report(jobs=[*batch, *(job(f"w{n}", 1, 10 * HOUR, waited=700) for n in range(5))])
    assert bench.forecast("w4").likely.start > NOON + 8 * HOUR


def test_the_range_reaches_further_down_behind_a_long_queue_unless_all_futures_agree():
    middle, low, high = forecast._spread([500, *[1000] * 7, 1200], ahead=0)
    assert forecast._spread([500, *[1000] * 7, 1200], ahead=50) == (middle, low // 2, high)
    assert forecast._spread([1000] * 9, ahead=900) == forecast._spread([1000] * 9, ahead=0)


def test_with_little_history_there_is_no_likely_start():
    answer = with_history(10).forecast("b")
    assert (answer.start, answer.likely) == (NOON + 2 * HOUR, None)
    assert answer.likely_basis == "too little history: 10 finished jobs, and 50 are needed"


def test_a_start_date_holds_in_every_future():
    bench = with_history()
    bench.report(jobs=[job("later", start_date=NOON + DAY)])
    answer = bench.forecast("later")
    assert answer.start == answer.likely.low == answer.likely.high == NOON + DAY


def test_a_listing_shares_the_forecast_and_gives_the_same_answers():
    bench = with_history()
    answer = bench.forecast("b")
    row = listing(bench, Effort(0, 0))["b"]
    assert (row.limit_start, row.likely) == (answer.start, answer.likely)
    assert row.limit_basis == answer.basis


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
    for _ in range(6):
        next(steps)
    bench.finish("busy")
    bench.report(nodes(3))
    bench.step()
    assert finished(steps).start == NOON + 5 * HOUR
    check_invariants(bench.scheduler)
    assert bench.scheduler.known(MANAGER)[1] == [f"j{n}" for n in range(5)]


def test_a_fault_in_a_forecast_is_logged_once_and_fails_no_question(monkeypatch):
    bench = with_history()
    bench.scheduler.take_notices()
    with monkeypatch.context() as patch:
        patch.setattr(Futures, "runtimes", None)
        rows = listing(bench, Effort())
        assert (rows["a"].likely, rows["b"].likely, bool(rows["b"].reason)) == (None, None, True)
        assert "the forecast failed" in bench.forecast("b").basis
        assert [each.event for each in bench.scheduler.take_notices()] == ["forecast failed"]
        assert "the forecast failed" in if_submitted(bench, 4, HOUR).basis
    bench.step(100)
    assert bench.forecast("b").likely


def test_a_fault_in_a_shared_forecast_leaves_no_asker_with_half_an_answer(monkeypatch):
    bench = with_history()
    paused = bench.questions.start("b", bench.now)
    for _ in range(6):
        next(paused)
    monkeypatch.setattr(Futures, "runtimes", None)
    assert "the forecast failed" in bench.forecast("b").basis
    assert "the forecast failed" in finished(paused).basis


def test_the_rest_of_a_batch_may_yet_overtake_a_job():
    def latest(waited):
        bench = with_history(policy="QUEUEPOLICY RECOMMENDED")
        bench.report(jobs=[job(f"batch{n}", 4, waited=waited + n) for n in range(6)])
        return bench.forecast("batch5").likely.high - NOON

    assert latest(0) > 2 * latest(HOUR)


@pytest.mark.parametrize("gpu", ["gpu", "ngpus"])
def test_the_jobs_that_are_expected_ask_for_gpus_as_before(gpu):
    bench = Bench("", [Node("n1", procs=4, gres=((gpu, 2),))], now=NOON - DAY - HOUR)
    for name in ("first", "second"):
        asking = replace(job(name, 1), requests=(Request(1, node_gres=((gpu, 2),)),))
        bench.report(jobs=[replace(asking, queue_time=bench.now)])
        bench.step()
        bench.now += 2 * HOUR
        bench.finish(name)
    expected, _ = next(Futures(bench.scheduler.clusters[MANAGER], NOON).arrivals(0, [], []))
    assert (expected.queue_time, expected.gres()) == (NOON + HOUR, {gpu: 2})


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


@pytest.mark.usefixtures("no_plays")
def test_a_rough_start_counts_the_whole_nodes_of_the_jobs_ahead():
    bench = Bench("NODEACCESSPOLICY SINGLEJOB", nodes(1), [BUSY, job("a"), job("b")])
    assert bench.forecast("b").start == NOON + 2 * HOUR


def test_jobs_that_are_alike_have_their_own_places_where_the_manager_starts_them():
    bench = Bench("", nodes(1), [BUSY, job("a"), job("b"), job("c")])
    bench.scheduler.declare(MANAGER, Capabilities(starts_jobs=True))
    rows = [row for page in bench.questions.queue(ShowQueue(), NOON) for row in page]
    assert [row.reason.split()[3] for row in rows if row.rule == "order"] == ["1", "2", "3"]


@pytest.mark.usefixtures("no_plays")
def test_in_a_rough_count_jobs_at_their_limit_leave_the_nodes_to_others():
    sweep = [job(f"s{n}", 2, waited=900, user="bob") for n in range(20)]
    bench = Bench("USERCFG[bob] MAXJOB=1", nodes(1), [BUSY, *sweep, job("a", 2)])
    assert bench.forecast("a").start == NOON + HOUR
    assert bench.forecast("s19").start == NOON + 20 * HOUR


@pytest.mark.usefixtures("no_plays")
@pytest.mark.parametrize("policy", ["", "NODEACCESSPOLICY SINGLEJOB"])
def test_a_rough_count_takes_any_number_of_kinds(policy):
    jobs = [job(f"j{n}", 1 if policy else 4, waited=900 - n, memory=n + 1) for n in range(100)]
    bench = Bench(policy, nodes(1, memory=1000), [BUSY, *jobs])
    assert bench.forecast("j99").start == NOON + 100 * HOUR


def test_with_little_effort_the_answer_is_rough_and_says_so_until_others_have_played_on(
    monkeypatch,
):
    bench = with_history()
    bench.report(jobs=[job(f"j{n}", 4) for n in range(598)])
    monkeypatch.setattr(effort, "CYCLES", 8)
    rough = bench.forecast("j597")
    assert "extrapolated from the first" in rough.basis
    assert rough.start == pytest.approx(NOON + 600 * HOUR, abs=5 * HOUR)
    assert rough.likely.rough
    assert rough.likely.low < NOON + 600 * 600 < rough.likely.high
    monkeypatch.setattr(effort, "CYCLES", 500)
    assert "rough" in bench.forecast("j597").basis
    played = bench.forecast("j597")
    assert (played.start, "rough" in played.basis) == (NOON + 600 * HOUR, False)


@pytest.mark.parametrize(("user", "runs"), [("alice", 600), ("zoe", HOUR - 1)])
def test_a_rough_likely_start_goes_by_the_users_who_are_in_the_queue(no_plays, user, runs):
    bench = with_history()
    bench.report(nodes=nodes(2), jobs=[job("long", 4, user="zoe", on={"n2": 4}, ran=HOUR - 1)])
    bench.finish("long")
    bench.report(jobs=[job(f"j{n}", 4, user=user) for n in range(400)])
    assert bench.forecast("j399").likely.start - NOON == pytest.approx(200 * runs, rel=0.1)


def test_the_last_job_gets_a_start_however_little_time_there_is():
    bench = Bench("", nodes(1), [BUSY, *(job(f"j{n}", 4) for n in range(2000))])
    effort = Effort(1, 1, clock=itertools.count().__next__)
    found = finished(bench.questions.forecasts.start(ShowStart("j1999"), NOON, effort))
    assert "extrapolated from the first 250" in found.basis
    assert found.start == pytest.approx(NOON + 2000 * HOUR, abs=2 * HOUR)


def _drawn_out(monkeypatch, policy, jobs):
    """Hours until the last job starts, when only the first 40 are counted."""
    monkeypatch.setattr(turns, "MOST_COUNTED", 40)
    jobs = [replace(each, queue_time=NOON - 900 + n) for n, each in enumerate(jobs)]
    found = Bench(policy, nodes(1), [BUSY, *jobs]).forecast(jobs[-1].id)
    assert "extrapolated from the first 40" in found.basis
    return (found.start - NOON) / HOUR


@pytest.mark.usefixtures("no_plays")
def test_the_rest_of_a_long_queue_is_weighed_by_its_work(monkeypatch):
    small = [job(f"s{n}", 1) for n in range(40)]
    large = [replace(job(f"l{n}", 4), wclimit=2 * HOUR) for n in range(100)]
    held = [replace(job(f"h{n}", 4), state=JobState.HOLD) for n in range(100)]
    too_wide = [job(f"w{n}", 5) for n in range(100)]
    jobs = [*small, *large, *held, *too_wide, job("last", 4)]
    assert _drawn_out(monkeypatch, "", jobs) == pytest.approx(211, abs=2)


@pytest.mark.usefixtures("no_plays")
def test_work_that_goes_on_after_a_job_has_started_does_not_count_against_it(monkeypatch):
    monkeypatch.setattr(turns, "MOST_COUNTED", 40)
    short = [job(f"s{n}", 1, 600) for n in range(300)]
    mixed = [job(f"m{n}", 1, (1 + n % 2 * 47) * HOUR) for n in range(200)]
    found = Bench("", nodes(50), [job("all", 200), *short, *mixed]).forecast("m199")
    assert "extrapolated" in found.basis
    # To do all of the work ahead of it takes the cluster more than a day.
    assert HOUR < found.start - NOON < 4 * HOUR


@pytest.mark.usefixtures("no_plays")
def test_a_job_far_back_whose_nodes_are_down_gets_no_start(monkeypatch):
    monkeypatch.setattr(turns, "MOST_COUNTED", 40)
    down = Node("big", NodeState.DOWN, procs=64)
    queue = [*(job(f"j{n}", 4) for n in range(100)), job("wide", 64)]
    assert Bench("", [*nodes(1), down], [BUSY, *queue]).forecast("wide").start is None


@pytest.mark.usefixtures("no_plays")
@pytest.mark.parametrize("limit", ["MAXJOB=1", "MAXPROC=1", "MAXPS=3600"])
def test_a_limit_binds_a_sweep_that_the_count_never_met(monkeypatch, limit):
    front = [job(f"a{n}", 1) for n in range(40)]
    sweep = [job(f"s{n}", 1, user="bob") for n in range(300)]
    hours = _drawn_out(monkeypatch, f"USERCFG[bob] {limit}", front + sweep)
    assert hours == pytest.approx(310, abs=12)


@pytest.mark.usefixtures("no_plays")
def test_a_long_sweep_at_its_limit_does_not_delay_the_job_behind_it(monkeypatch):
    sweep = [job(f"s{n}", 1, user="bob") for n in range(400)]
    assert _drawn_out(monkeypatch, "USERCFG[bob] MAXJOB=1", [*sweep, job("last", 1)]) < 5


@pytest.mark.usefixtures("no_plays")
def test_a_count_and_its_snapshots_are_freed_without_the_garbage_collector(monkeypatch):
    made, snapshot = [], Planner.snapshot

    def noted(planner):
        made.append(weakref.ref(twin := snapshot(planner)))
        return twin

    monkeypatch.setattr(Planner, "snapshot", noted)
    bench = Bench("", nodes(1), [BUSY, *(job(f"j{n}", 1 + n % 4) for n in range(600))])
    gc.disable()
    try:
        bench.forecast("j10")
        made.append(weakref.ref(bench.questions.forecasts._latest[MANAGER]))
        bench.report(jobs=[job("new")])
        bench.forecast("new")
        # What is left is the latest dry run's.
        assert [each() is not None for each in made].count(True) == 1 < len(made) - 1
    finally:
        gc.enable()


def test_a_slow_machine_takes_fewer_steps():
    bench = Bench("", nodes(1), [BUSY, *(job(f"j{n}", 4) for n in range(50))])
    rows = listing(bench, Effort(30, 30, clock=itertools.count().__next__))
    assert "played" in rows["j0"].limit_basis
    assert "rough" in rows["j49"].limit_basis
    assert [rows[f"j{n}"].limit_start for n in range(50)] == [NOON + n * HOUR for n in range(1, 51)]


def test_a_kept_forecast_does_not_answer_for_a_job_that_has_come_since():
    bench = with_history()
    bench.report(jobs=[job(f"j{n}", 4) for n in range(100)])
    bench.forecast("j99")
    bench.step(1)
    bench.report(jobs=[job("first", 4, waited=DAY)])
    assert listing(bench, Effort(thrifty=True))["first"].limit_start == NOON + HOUR


def test_a_job_that_might_be_submitted_is_played_with_the_rest():
    bench = Bench("", nodes(2), [BUSY, job("wide", 8, waited=60)])
    assert if_submitted(bench, 4, HOUR).start == NOON
    assert if_submitted(bench, 4, HOUR + 1).start == NOON + 2 * HOUR
    assert if_submitted(bench, 5, 60, "newcomer").start == NOON + 2 * HOUR
    assert if_submitted(with_history(), 4, HOUR).likely.start < NOON + HOUR
    assert bench.scheduler.known(MANAGER)[1] == ["busy", "wide"]
    assert "newcomer" not in bench.cluster.site.user_numbers
    check_invariants(bench.scheduler)


@pytest.mark.usefixtures("no_plays")
def test_a_job_that_might_be_submitted_is_counted_at_the_back():
    assert if_submitted(Bench("", nodes(2), [BUSY]), 4, HOUR).start == NOON
    bench = Bench("", nodes(1), [BUSY, *(job(f"j{n}", 4) for n in range(9))])
    assert if_submitted(bench, 4, HOUR).start == NOON + 10 * HOUR


@pytest.mark.parametrize(
    ("policy", "procs", "cause"),
    [
        ("", 9, "9"),
        ("USERCFG[alice] MAXPROC=2", 3, "MAXPROC"),
        ("SYSTEMMAXJOBWALLTIME 60", 1, "SYSTEMMAXJOBWALLTIME"),
    ],
)
def test_a_job_that_could_never_run_if_submitted_is_told_why(policy, procs, cause):
    answer = if_submitted(Bench(policy, nodes(2), [BUSY]), procs, HOUR)
    assert answer.start is None
    assert cause in answer.basis


def test_a_rough_count_holds_for_a_huge_job_under_maxps(no_plays):
    procs, year = 10_000, 365 * DAY
    jobs = [job("huge", procs, year, on={"n1": procs}), job("next", 4)]
    bench = Bench(f"USERCFG[alice] MAXPS={procs * year + 100}", nodes(1, procs + 8), jobs)
    assert bench.forecast("next").start > NOON + DAY


def test_a_forecast_that_is_kept_outlasts_the_growth_of_the_queue_and_a_job_that_leaves_it():
    gpu = (("gpu", 1),)
    jobs = [job(f"j{n}", gres=gpu, user="ab"[n >= 600]) for n in range(1200)]
    bench = Bench("USERCFG[DEFAULT] MAXGRES=gpu:2", nodes(2, gres=(("gpu", 4),)), jobs)
    bench.step()

    def start(name):
        effort = Effort(1, 1, clock=itertools.count().__next__, thrifty=True)
        return finished(bench.questions.forecasts.start(ShowStart(name), NOON, effort)).start

    assert start("j599") == pytest.approx(NOON + 300 * HOUR, abs=2 * HOUR)
    bench.report(jobs=[job(f"k{n}", user="c") for n in range(800)])
    bench.finish("j602", None, JobState.REMOVED)
    assert start("j1199") == pytest.approx(NOON + 300 * HOUR, abs=2 * HOUR)


@pytest.mark.usefixtures("no_plays")
def test_a_queue_that_waits_only_for_its_limit_does_not_delay_somebody_elses_job(monkeypatch):
    monkeypatch.setattr(turns, "MOST_COUNTED", 40)
    running = job("r", user="bob", on={"n1": 1})
    sweep = [job(f"s{n}", user="bob") for n in range(400)]
    held = [job(f"h{n}", state=JobState.HOLD) for n in range(100)]
    bench = Bench("USERCFG[bob] MAXJOB=1", nodes(1), [running, *sweep, *held])
    asked = ShowStart("1@60", procs=1, duration=60, user="alice")
    found = finished(bench.questions.forecasts.start(asked, NOON, Effort()))
    assert (found.start, found.jobs_ahead) == (pytest.approx(NOON, abs=2), 400)


@pytest.mark.usefixtures("no_plays")
def test_far_back_a_wide_job_starts_later_than_a_narrow_one(monkeypatch):
    queue = [job(f"j{n}", 1, DAY) for n in range(100)]
    narrow, wide = (_drawn_out(monkeypatch, "", [*queue, job("last", n)]) for n in (1, 4))
    assert narrow + 12 < wide < narrow + 25
