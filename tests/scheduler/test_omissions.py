"""Listings that leave jobs out, and jobs that come back."""

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, MANAGER, NOON, Bench, job, nodes
from wikibridge.model import Capabilities, Dependency, JobState, NodeState, Outcome, Status

POLICY = "AMCFG[bank] TYPE=BUILTIN CHARGEPOLICY=DEBITALLWC\nFSPOLICY DEDICATEDPS"
BUSY = [
    {"free_procs": 0},
    {"state": NodeState.BUSY},
    {"state": NodeState.RUNNING},
    {"state": NodeState.DRAINING, "free_procs": 0},
]


def after(kind, name="b", parent="a"):
    return job(name, account="lab", depends=(Dependency(kind, parent),))


def cluster(*others, lagging=True, **node):
    running = job("a", 2, account="lab", on={"n1": 2})
    bench = Bench(POLICY, [*nodes(1, 2, **node), *nodes(2, 1)[1:]], [running, *others])
    bench.scheduler.declare(MANAGER, Capabilities(lagging=lagging))
    bench.operations.deposit("lab", 1e6)
    return bench


def lose(bench, name="a"):
    """Leave the job out until that is believed, and return its last record."""
    bench.poll(100, gone_jobs=[name])
    bench.poll(1)
    assert name not in bench.cluster.jobs
    return bench.jobs.pop(name)


def history(bench):
    return [(row.id, row.state, row.end - NOON, row.exit_code, row.charge) for row in bench.store()]


def spent(bench):
    bench.scheduler.flush(bench.now)
    return bench.site.ledger.balances["lab"].spent, bench.site.fairshare.usage()[0]


@pytest.mark.parametrize("lagging", [True, False])
@pytest.mark.parametrize("node", BUSY)
def test_a_job_has_not_ended_while_its_node_is_busy(node, lagging):
    bench = cluster(after("afterany"), lagging=lagging, **node)
    bench.poll(100, gone_jobs=["a"])
    for _ in range(5):
        bench.poll(60)
        assert (bench.step(), bench.reason("a").rule) == ([], "missing")
    bench.change("a")
    assert (bench.step(HOUR // 2), bench.reason("a"), history(bench)) == ([], None, [])


def test_it_has_ended_once_its_node_is_free_or_jobsynctime_has_passed():
    for seconds, node in ((5, {"free_procs": 2}), (600, {})):
        bench = cluster(after("afterany"), free_procs=0)
        bench.poll(100, gone_jobs=["a"])
        bench.poll(seconds, nodes=[replace(bench.nodes["n1"], **node)])
        assert history(bench) == [("a", "Completed", 100, None, 200)]
        assert list(bench.starts()) == ["b"]


def test_a_node_that_is_busy_with_other_jobs_keeps_nothing():
    bench = cluster(job("other", on={"n1": 1}), lagging=False, state=NodeState.RUNNING)
    bench.poll(100, gone_jobs=["a"])
    assert history(bench) == [("a", "Completed", 100, None, 200)]


def test_where_nodes_do_not_say_one_listing_ends_no_job_running_or_waiting():
    bench = cluster(job("big", 9), after("afterany"), after("afternotok", "c", "big"))
    bench.poll(100, gone_jobs=["a", "big"])
    assert bench.step() == []
    assert bench.scheduler.poll_due(MANAGER, bench.now) == bench.now + 1
    bench.poll(1, jobs=[bench.jobs["a"], bench.jobs["big"]])
    assert (bench.step(), history(bench)) == ([], [])


def test_an_empty_first_listing_after_a_restart_ends_nothing():
    bench = cluster(free_procs=0)
    bench.now += 100
    running = bench.jobs.pop("a")
    bench.restart()
    bench.poll(30)
    bench.poll(1, jobs=[running])
    assert history(bench) == []


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("seen_running", [False, True])
def test_a_job_that_comes_back_is_recorded_and_charged_once(seen_running, restarts):
    bench = cluster()
    running = lose(bench)
    assert history(bench) == [("a", "Completed", 100, None, 200)]
    if restarts:
        bench.scheduler.flush(bench.now)
        bench.restart()
    bench.jobs["a"], bench.now = running, NOON + 200
    if seen_running:
        bench.change("a")
        assert (history(bench), spent(bench)[0]) == ([], 0)
    bench.now = NOON + 300
    bench.finish("a", 7)
    assert history(bench) == [("a", "Completed", 300, 7, 600)]
    assert spent(bench) == (600, pytest.approx(600, abs=2))
    assert not bench.site.ledger.liens


def test_a_job_that_comes_back_waiting_was_requeued():
    bench = cluster()
    running = lose(bench)
    bench.poll(HOUR, jobs=[replace(running, state=JobState.IDLE, placement=(), start_time=0)])
    assert history(bench) == [("a", "Requeued", 100, None, 200)]
    assert list(bench.starts()) == ["a"]


def test_a_waiting_job_that_comes_back_leaves_no_history():
    bench = cluster(job("big", 9))
    bench.poll(1, jobs=[lose(bench, "big")])
    assert history(bench) == []


def test_a_dependency_that_was_met_by_mistake_is_unmet_again():
    bench = cluster(after("afterany"))
    running = lose(bench)
    assert bench.reason("b").rule == "ready"
    bench.poll(1, jobs=[bench.jobs["b"], running])
    bench.restart()
    assert bench.reason("b").text == "it waits for job a to end"


def test_a_job_that_was_reported_ended_and_goes_on_is_corrected_too():
    bench = cluster()
    bench.now += 100
    bench.finish("a", 1)
    bench.change("a", state=JobState.RUNNING)
    bench.now += 200
    bench.finish("a", 0)
    assert history(bench) == [("a", "Completed", 300, 0, 600)]


def test_a_stale_report_does_not_cost_a_job_its_exit_status():
    bench = cluster()
    bench.now += 100
    bench.finish("a", 3)
    bench.change("a", state=JobState.RUNNING)
    lose(bench)
    assert history(bench) == [("a", "Completed", 100, 3, 200)]
    assert spent(bench) == (200, 200)


def end_unseen(bench):
    bench.report(jobs=[job("p", state=JobState.COMPLETED, exit_code=1)])


def end_waiting(bench):
    bench.report(jobs=[job("p", 9)])
    lose(bench, "p")


def end_silently(bench):
    bench.report(jobs=[job("p", on={"n2": 1})])
    lose(bench, "p")


@pytest.mark.parametrize("kind", ["after", "afterany", "afterok", "afternotok"])
@pytest.mark.parametrize("end", [end_unseen, end_waiting, end_silently])
def test_a_dependency_means_the_same_after_a_restart(end, kind):
    def verdict(restarts):
        bench = cluster()
        end(bench)
        bench.jobs.pop("p", None)
        if restarts:
            bench.restart()
        bench.report(jobs=[after(kind, parent="p")])
        return bench.reason("b")

    assert verdict(True) == verdict(False)
    assert "no such job" not in verdict(True).text


def test_a_waiting_job_that_goes_while_no_daemon_runs_has_ended():
    bench = cluster(job("big", 9), after("afterany", parent="big"), after("afterok", "c", "big"))
    del bench.jobs["big"]
    bench.restart()
    bench.poll(1)
    assert list(bench.starts()) == ["b"]
    assert bench.reason("c").never


@pytest.mark.parametrize("restarts", [False, True])
def test_a_dependent_that_comes_back_with_its_parent_waits_again(restarts):
    bench = cluster(after("afterany"))
    bench.operations.pause(True)
    records = [lose(bench), lose(bench, "b")]
    bench.operations.pause(False)
    if restarts:
        bench.restart()
    bench.poll(100, jobs=records)
    assert bench.step(100) == []


def test_one_first_listing_does_not_end_an_awaited_job():
    bench = Bench("", nodes(1), [job("a", state=JobState.HOLD), after("afterany")])
    for _ in range(2):
        bench.restart(answers=False)
        bench.report(nodes(1), [bench.jobs["b"]], full=True)
        assert bench.step() == []
    bench.poll(1)
    assert list(bench.starts()) == ["b"]


def test_one_omitted_job_does_not_explain_the_busy_node_of_another():
    bench = Bench(
        "", nodes(1, state=NodeState.RUNNING), [job("a", 2, on={"n1": 2}), job("b", on={"n1": 1})]
    )
    bench.scheduler.declare(MANAGER, Capabilities())
    bench.poll(10, jobs=[job("c", 3)], gone_jobs=["a", "b"])
    assert (bench.step(), history(bench)) == ([], [])


def test_a_start_that_never_happened_leaves_no_history_and_no_charge():
    bench = Bench(POLICY, nodes(1), [job("a", account="lab")])
    bench.operations.deposit("lab", 1e6)
    bench.settle(*bench.decide(), Outcome(Status.UNKNOWN, ""))
    bench.poll(20, jobs=[lose(bench)])
    assert (history(bench), bench.site.ledger.funds("lab")) == ([], 1e6)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_second_run_under_one_id_has_a_limit_and_a_history_of_its_own(restarts):
    bench = Bench("", nodes(1), [job("a")])
    bench.starts()
    bench.now += 100
    bench.finish("a", 1)
    if restarts:
        bench.restart()
    bench.now += 2 * HOUR
    bench.change("a", state=JobState.RUNNING, start_time=bench.now, completion_time=0)
    assert bench.step() == []
    assert history(bench) == [("a", "Completed", 100, 1, 0)]


def test_an_exit_status_that_comes_late_counts_after_a_restart_too():
    bench = cluster()
    bench.finish("a", None)
    bench.change("a", exit_code=1)
    del bench.jobs["a"]
    bench.report(jobs=[after("afterok")], gone_jobs=["a"])
    bench.restart()
    assert bench.reason("b").never
    assert [row.exit_code for row in bench.store()] == [1]


def test_a_stale_report_from_a_clock_that_is_ahead_is_no_second_run_after_a_restart():
    bench = Bench("", nodes(1), [job("a")])
    bench.starts()
    bench.change("a", start_time=bench.now + 250)
    running = bench.jobs["a"]
    bench.now += 10
    bench.finish("a")
    bench.restart()
    bench.poll(1, jobs=[running])
    bench.poll(1, jobs=[replace(running, state=JobState.COMPLETED, exit_code=0)])
    assert len(history(bench)) == 1
