"""The three outcomes of a start, and reports that are late, stale or missing."""

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, MANAGER, Bench, job, nodes
from wikibridge.model import Cancel, JobState, NodeState, Outcome, Share, Status

UNKNOWN, REFUSED = Outcome(Status.UNKNOWN), Outcome(Status.REFUSED, "no")


@pytest.fixture
def bench():
    return Bench("", nodes(1, 1), [job("a", waited=600), job("b")])


def test_an_unknown_start_keeps_its_node_until_a_later_full_poll_settles_it(bench):
    [start] = bench.decide()
    bench.settle(start, UNKNOWN)
    assert bench.scheduler.wants_full_poll(MANAGER)
    bench.poll(1)
    assert bench.step(HOUR) == []
    assert bench.reason("a").rule == "unknown start"
    bench.poll(0)
    assert list(bench.starts()) == ["a"]


def test_an_unknown_start_that_happened_is_never_sent_again(bench):
    [start] = bench.decide()
    bench.settle(start, UNKNOWN)
    bench.change("a", state=JobState.RUNNING, placement=start.placement)
    bench.poll(60)
    assert bench.step() == []


def test_a_start_on_its_way_at_a_crash_is_unknown_afterwards(bench):
    bench.decide()
    bench.restart()
    assert bench.step() == []
    bench.poll(10)
    assert list(bench.starts()) == ["a"]


def test_an_accepted_start_outlasts_stale_reports_for_jobsynctime(bench):
    [start] = bench.decide()
    bench.settle(start)
    bench.poll(599)
    assert bench.step() == []
    bench.poll(2)
    assert list(bench.starts(1)) == ["a"]


def test_a_running_job_shown_waiting_keeps_its_node_unless_the_manager_counts_attempts(bench):
    bench.step()
    bench.change("a", state=JobState.IDLE, placement=())
    assert bench.step() == []
    bench.change("a", attempts=1)
    assert list(bench.starts(1)) == ["a"]


def test_a_finished_job_shown_running_again_is_booked_but_not_recorded_twice(bench):
    bench.step()
    bench.finish("a")
    bench.change("a", state=JobState.RUNNING)
    assert bench.step() == []
    bench.finish("a")
    bench.store()
    assert [finished.id for finished in bench.history] == ["a"]


def test_an_unsent_start_is_tried_again_at_once(bench):
    [start] = bench.decide()
    bench.settle(start, Outcome(Status.UNSENT))
    assert bench.decide() == [start]


def test_a_refused_job_is_deferred_and_the_next_one_runs():
    bench = Bench("", nodes(2, 1), [job("a", waited=600)])
    bench.settle(*bench.decide(), REFUSED)
    bench.report(jobs=[job("b", hosts=(("n1", 1),))])
    assert list(bench.starts()) == ["b"]
    bench.finish("b")
    assert bench.reason("a").text == (
        "it is deferred for another 01:00:00: its resource manager refused to start it: no"
    )
    assert bench.scheduler.next_wakeup(MANAGER, bench.now) == bench.now + HOUR
    assert bench.starts(HOUR - 1) == {}
    assert list(bench.starts(1)) == ["a"]


def test_too_many_deferrals_end_in_a_batch_hold_that_survives_a_restart():
    bench = Bench("DEFERTIME 10\nDEFERCOUNT 2", nodes(1), [job("a")])
    for _ in range(3):
        bench.now += 10
        bench.settle(*bench.decide(), REFUSED)
    bench.restart()
    assert bench.step(HOUR) == []
    assert "batch hold" in bench.reason("a").text
    bench.operations.release("a", ["batch"], deferral=False)
    assert list(bench.starts()) == ["a"]


def test_a_deferred_job_returns_when_its_node_has_been_down_and_up(bench):
    bench.settle(*bench.decide(), REFUSED)
    for state in (NodeState.DOWN, NodeState.IDLE):
        bench.report(nodes=[replace(bench.nodes["n1"], state=state)])
    assert list(bench.starts()) == ["a"]


def test_a_passing_refusal_is_retried_soon_on_other_nodes():
    bench = Bench("", nodes(2), [job("a")])
    [start] = bench.decide()
    bench.settle(start, Outcome(Status.REFUSED, "busy", passing=True))
    assert start.placement == (Share("n2", 1),)
    assert bench.starts(1) == {"a": {"n1": 1}}


def test_a_node_that_refuses_job_after_job_backs_off_and_they_run_elsewhere():
    bench = Bench("", nodes(2, 8), [job(f"j{n}") for n in range(8)])
    for start in bench.decide():
        bench.settle(start, REFUSED)
    assert list(bench.starts().values()) == [{"n1": 1}] * 8


def test_a_job_that_needs_a_down_node_starts_as_soon_as_it_is_back():
    bench = Bench("", nodes(1, state=NodeState.DOWN), [job("a")])
    assert bench.step() == []
    assert bench.reason("a").text == "it needs nodes that are not up: n1 is Down"
    bench.report(nodes=nodes(1))
    assert list(bench.starts()) == ["a"]


def test_where_the_manager_really_put_a_job_is_what_stays_booked():
    bench = Bench("", nodes(2, 2), [job("a")])
    bench.step()
    bench.change("a", placement=(Share("n1", 1, procs=2),))
    bench.report(jobs=[job("b", 2), job("c")])
    assert bench.starts() == {"b": {"n2": 2}}


def test_a_running_job_without_a_task_list_keeps_its_nodes(bench):
    bench.step()
    bench.change("a", placement=())
    assert bench.step() == []


def test_a_hold_outlasts_a_listing_that_misses_the_job(bench):
    bench.operations.hold("a", ["system"])
    bench.report(gone_jobs=["a"], full=True)
    bench.report(jobs=[bench.jobs["a"]])
    assert list(bench.starts()) == ["b"]


def test_an_overrun_is_cancelled_once_and_again_only_if_it_lingers():
    bench = Bench("JOBMAXOVERRUN 60", nodes(1), [job("a", on={"n1": 1})])
    bench.now += HOUR + 60
    assert bench.decide() == []
    bench.now += 1
    assert bench.decide() == [Cancel("a", wallclock=True)]
    assert bench.decide() == []
    bench.now += 120
    assert bench.decide() == [Cancel("a", wallclock=True)]


def test_a_job_with_no_limit_is_never_cancelled():
    bench = Bench("", nodes(1), [job("a", wclimit=0, on={"n1": 1})])
    assert bench.step(400 * 24 * HOUR) == []


def test_a_managers_slow_clock_does_not_shorten_a_job():
    bench = Bench("", nodes(1), [job("a")])
    [start] = bench.decide()
    bench.settle(start)
    bench.change(
        "a", state=JobState.RUNNING, placement=start.placement, start_time=bench.now - 2 * HOUR
    )
    assert bench.step(HOUR) == []


def test_a_job_that_uses_more_memory_than_it_asked_for_is_cancelled():
    running = job("a", memory=100, on={"n1": 1})
    bench = Bench("RESOURCELIMITPOLICY MEM:ALWAYS:CANCEL", nodes(1, memory=1000), [running])
    bench.change("a", used_memory=100)
    assert bench.step() == []
    bench.change("a", used_memory=101)
    assert bench.step() == [Cancel("a")]


def test_a_listing_that_may_be_older_than_a_started_job_does_not_free_its_node(bench):
    bench.step()
    bench.report(gone_jobs=["a"])
    assert bench.step(10) == []
    assert bench.scheduler.wants_full_poll(MANAGER)
    bench.report(full=True)
    assert list(bench.starts()) == ["b"]


def test_a_noqueue_job_starts_at_once_or_is_cancelled():
    jobs = [job(name, 3, flags=frozenset({"NOQUEUE"})) for name in "ab"]
    start, cancel = Bench("", nodes(1), jobs).step()
    assert (start.job, cancel) == ("a", Cancel("b"))


def test_a_cancelled_job_does_not_start_because_its_record_changed():
    bench = Bench("", nodes(1), [job("a")])
    bench.settle(bench.operations.control("a", "cancel"))
    bench.change("a", wclimit=600)
    assert bench.step(1) == []


def test_the_wait_for_a_late_start_begins_when_the_manager_answers_again(bench):
    bench.settle(*bench.decide(), UNKNOWN)
    bench.poll(60)
    bench.poll(9)
    assert bench.step() == []
    bench.poll(1)
    assert list(bench.starts()) == ["a"]


def test_a_finished_job_shown_waiting_again_needs_a_later_full_poll_to_start():
    bench = Bench("", nodes(1), [job("a")])
    bench.step()
    bench.finish("a")
    bench.change("a", state=JobState.IDLE, placement=())
    assert bench.step(HOUR) == []
    assert bench.forecast("a").start is None
    bench.poll(0)
    assert list(bench.starts()) == ["a"]
