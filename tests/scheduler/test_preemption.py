import pytest

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import Cancel, JobState, Outcome, Requeue, Resume, Start, Status, Suspend

POLICY = """QOSWEIGHT 1\nQOSCFG[high] PRIORITY=10000 QFLAGS=PREEMPTOR\nQOSCFG[low] QFLAGS=PREEMPTEE
USERCFG[bob] QDEF=high\nUSERCFG[alice] QDEF=low\nPREEMPTPOLICY """


def urgent(tasks, **fields):
    return job("urgent", tasks, user="bob", **fields)


@pytest.mark.parametrize(
    ("method", "command"), [("SUSPEND", Suspend), ("REQUEUE", Requeue), ("CANCEL", Cancel)]
)
def test_the_victim_goes_by_the_configured_method_and_then_the_preemptor_starts(method, command):
    bench = Bench(POLICY + method, nodes(1), [job("r", 4, on={"n1": 4}), urgent(4)])
    assert bench.step() == [command("r")]
    assert bench.starts() == {"urgent": {"n1": 4}}


def test_no_more_victims_than_needed():
    running = [
        job("one", on={"n1": 1}),
        job("two", on={"n1": 1}),
        job("big", 4, on={"n2": 4}, waited=HOUR),
    ]
    bench = Bench(
        POLICY + "REQUEUE",
        nodes(2),
        [*running, job("other", 2, user="zoe", on={"n1": 2}), urgent(4)],
    )
    assert bench.step() == [Requeue("big")]


def test_nobody_is_preempted_in_vain_or_by_a_lower_priority():
    running = [job("r", 2, on={"n1": 2}), job("other", 2, user="zoe", on={"n1": 2})]
    assert Bench(POLICY + "CANCEL", nodes(1), [*running, urgent(3)]).step() == []
    assert (
        Bench(
            POLICY + "CANCEL", nodes(1), [job("r", 4, on={"n1": 4}, waited=999 * HOUR), urgent(1)]
        ).step()
        == []
    )


def test_a_slow_victim_costs_no_second_one_and_nobody_else_takes_the_room():
    running = [job("r", 2, on={"n1": 2}), job("s", 4, on={"n2": 4}, waited=HOUR)]
    bench = Bench(POLICY + "REQUEUE", nodes(2), [*running, urgent(4), job("small", user="zoe")])
    [requeue] = bench.decide()
    bench.settle(requeue)
    assert bench.step(30) == []
    assert bench.reason("urgent").text == "it waits for the jobs that it preempts to make way: r"
    bench.change("r", state=JobState.IDLE, placement=())
    assert bench.starts() == {"urgent": {"n1": 4}}


def test_a_refused_requeue_is_not_followed_by_a_cancel():
    bench = Bench(POLICY + "REQUEUE", nodes(1), [job("r", 4, on={"n1": 4}), urgent(4)])
    bench.settle(*bench.decide(), Outcome(Status.REFUSED, "not rerunnable"))
    assert bench.step(60) == []


def test_a_suspended_job_keeps_its_memory():
    running = job("r", 4, memory=200, on={"n1": 4})
    assert (
        Bench(POLICY + "SUSPEND", nodes(1, memory=1000), [running, urgent(1, memory=300)]).step()
        == []
    )


def test_a_job_resumes_onto_free_processors_only_and_its_clock_stood_still():
    bench = Bench(
        POLICY + "SUSPEND\nJOBMAXOVERRUN 0", nodes(1), [job("r", 4, on={"n1": 4}), urgent(2)]
    )
    bench.step()
    bench.report(jobs=[job("long", 2, 9 * HOUR, user="zoe")])
    assert [type(command) for command in bench.step()] == [Start]
    bench.restart()
    assert bench.step(HOUR) == []
    bench.finish("urgent")
    assert bench.step() == [Resume("r")]
    assert bench.step(HOUR) == []
    assert bench.step(1) == [Cancel("r", wallclock=True)]


def test_a_job_that_someone_else_suspended_is_left_suspended():
    bench = Bench(POLICY + "SUSPEND", nodes(1), [job("r", 4, on={"n1": 4})])
    bench.change("r", state=JobState.SUSPENDED)
    assert bench.step() == []


@pytest.mark.parametrize(
    ("weights", "victim"), [("", "new"), ("USAGEEXECUTIONTIMEWEIGHT -1", "old")]
)
def test_the_job_that_loses_least_goes_unless_the_usage_weights_say_otherwise(weights, victim):
    running = [job("old", on={"n1": 1}, ran=3000), job("new", on={"n1": 1}, ran=10, waited=1200)]
    bench = Bench(f"{POLICY}REQUEUE\n{weights}", nodes(1, 2), [*running, urgent(1)])
    assert bench.step() == [Requeue(victim)]


def test_a_preemptor_clears_a_node_of_another_users_jobs():
    policy = POLICY + "REQUEUE\nNODEACCESSPOLICY SINGLEUSER"
    bench = Bench(policy, nodes(1), [job("r", on={"n1": 1}), urgent(1)])
    assert bench.step() == [Requeue("r")]
    assert list(bench.starts()) == ["urgent"]


def test_nobody_is_preempted_for_a_job_that_maxnode_would_then_stop():
    running = [job("own", 4, user="bob", on={"n1": 4}), job("r", 4, on={"n2": 4})]
    policy = POLICY + "CANCEL\nUSERCFG[bob] MAXNODE=1"
    assert Bench(policy, nodes(2), [*running, urgent(4)]).step() == []


def test_jobs_that_may_preempt_each_other_do_not_take_turns():
    policy = "QOSCFG[both] QFLAGS=PREEMPTOR:PREEMPTEE\nUSERCFG[DEFAULT] QDEF=both"
    bench = Bench(policy, nodes(1), [job("r", 4, on={"n1": 4}, ran=600), job("w", 4, waited=300)])
    assert bench.step() == []


def test_a_job_that_someone_suspends_after_a_refused_preemption_stays_suspended():
    bench = Bench(POLICY + "SUSPEND", nodes(1), [job("r", 4, on={"n1": 4}), urgent(4)])
    bench.settle(*bench.decide(), Outcome(Status.REFUSED))
    bench.finish("urgent", state=JobState.REMOVED)
    bench.change("r", state=JobState.SUSPENDED)
    assert bench.step(HOUR) == []
