"""Large changes are made a few jobs at a time, and nobody sees one half made."""

import pytest

from tests.support.bench import HOUR, MANAGER, NOON, Bench, job, nodes, settings
from tests.support.invariants import check_invariants
from wikibridge.model import Dependency, JobState, Report
from wikibridge.scheduler.lifecycle import dependencies, queueing
from wikibridge.scheduler.results import JobsFailedError
from wikibridge.scheduler.state.stored import AdminReservation

MANY = [job(str(number), 4, user=f"u{number % 5}", waited=2000 - number) for number in range(1000)]


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def half_told():
    bench = Bench(nodes=nodes(2))
    bench.jobs |= {each.id: each for each in MANY}
    bench.scheduler.apply(MANAGER, Report(jobs=MANY[::-1]), bench.now, gradually=True)
    for _ in range(6):
        bench.scheduler.work()
    assert bench.scheduler.is_busy and 0 < len(bench.cluster.jobs) < len(MANY)
    return bench


def test_a_cycle_sees_the_whole_of_a_report_that_was_half_taken():
    assert list(half_told().starts()) == ["0", "1"]


def test_a_question_or_a_command_sees_it_too():
    assert half_told().reason("999").rule != "ready"
    assert half_told().operations.find("999").id == "999"


def test_new_settings_hold_for_every_job_at_the_next_cycle():
    bench = Bench(nodes=nodes(2), jobs=MANY)
    policy = settings("USERWEIGHT 1\nUSERCFG[u4] PRIORITY=1000")
    bench.scheduler.configure(policy, bench.now, gradually=True)
    bench.scheduler.work()
    assert bench.scheduler.is_busy
    assert list(bench.starts()) == ["4", "9"]


def test_a_fault_in_a_gradual_change_is_raised_to_the_one_who_began_it(monkeypatch):
    bench = half_told()
    monkeypatch.setattr(queueing, "enqueue", lambda *_: 1 / 0)
    bench.scheduler.known(MANAGER)
    with pytest.raises(JobsFailedError):
        bench.scheduler.check(MANAGER)


def test_a_reservation_for_one_user_costs_only_that_users_jobs(monkeypatch):
    bench = Bench(nodes=nodes(2), jobs=MANY)
    revised = count_calls(monkeypatch, queueing, "revise")
    wanted = AdminReservation(
        name="r", manager=MANAGER, nodes=("n1",), start=NOON, end=NOON + 9 * HOUR, users=("u3",)
    )
    bench.operations.reserve(wanted)
    assert bench.starts() == {"0": {"n2": 4}, "3": {"n1": 4}}
    assert {record.job.user for _, record, _ in revised if record.job.id != "0"} == {"u3"}


def test_a_job_that_shares_with_no_other_user_leaves_other_users_jobs_alike():
    bench = Bench(nodes=nodes(2), jobs=[job("a", user="ann", on={"n1": 1})])
    bench.report(jobs=[job("x", user="pat", node_access="SINGLEUSER", waited=9), job("b", 2)])
    bench.report(jobs=[job("c", 2, user="bob"), job("y", 3, user="pat")])
    assert bench.starts() == {"x": {"n2": 1}, "b": {"n1": 2}, "y": {"n2": 3}}
    assert bench.cluster.jobs["b"].context.kind == bench.cluster.jobs["c"].context.kind
    bench.finish("y")
    assert not bench.starts()
    assert bench.reservations() == {"c": HOUR}
    bench.finish("x")
    assert bench.starts() == {"c": {"n2": 2}}


def fan_in(count):
    running = [job(str(number), on={"n1": 1}) for number in range(count)]
    merge = job("merge", depends=tuple(Dependency("afterok", each.id) for each in running))
    return Bench(nodes=nodes(1, count + 1), jobs=[*running, merge])


def test_a_job_that_waits_for_many_is_told_of_each_once(monkeypatch):
    bench = fan_in(200)
    judged = count_calls(monkeypatch, dependencies, "_refusal")
    for number in range(199):
        bench.finish(str(number))
    assert len(judged) < 5 * 200
    assert bench.reason("merge").text == "it waits for job 199 to succeed"
    bench.finish("199")
    assert list(bench.starts()) == ["merge"]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("exit_code", [0, 1])
def test_one_failure_among_many_counts_whatever_its_place(restarts, exit_code):
    bench = fan_in(30)
    for number in reversed(range(30)):
        bench.finish(str(number), exit_code * (number == 20), JobState.COMPLETED)
        if restarts and number == 10:
            bench.restart()
        check_invariants(bench.scheduler)
        if number:
            assert bench.reason("merge").never == bool(exit_code and number <= 20)
    assert list(bench.starts()) == ([] if exit_code else ["merge"])


def test_a_start_is_forecast_after_new_settings_though_a_user_has_left_the_queue():
    policy = "USERWEIGHT 1"
    bench = Bench(policy, nodes(1), [job("a", 4, on={"n1": 4}), job("b"), job("c", user="cat")])
    bench.finish("c", None, JobState.REMOVED)
    bench.scheduler.configure(settings(policy), bench.now)
    assert bench.forecast("b").start == NOON + HOUR
