"""USEMACHINESPEED and USEMACHINESPEEDFORFS."""

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import Cancel, JobState, Node

SLOW, FAST = Node("slow", speed=0.5), Node("fast", speed=1.5, features=frozenset({"fast"}))
ON = "USEMACHINESPEED ON\nJOBMAXOVERRUN 0\n"


def test_a_limit_follows_the_slowest_node():
    running = [job("fast", on={"fast": 1}), job("both", 2, on={"fast": 1, "slow": 1})]
    bench = Bench(ON, [SLOW, FAST], running)
    assert not bench.step(40 * 60)
    assert bench.step(1) == [Cancel("fast", True)]
    bench.restart()
    assert not bench.step(80 * 60 - 1)
    assert bench.step(1) == [Cancel("both", True)]
    assert [each.wclimit for each in bench.store()] == [40 * 60, 2 * HOUR]


def test_speed_counts_only_when_asked_to():
    bench = Bench("JOBMAXOVERRUN 0", [FAST], [job("a", on={"fast": 1})])
    assert not bench.step(HOUR)


def test_a_job_on_a_slow_node_delays_no_reservation():
    waiting = [job("wide", 2, waited=600), job("long", 1, 40 * 60), job("short", 1, 20 * 60)]
    bench = Bench(ON, [SLOW, *nodes(1, 1)], [job("runs", on={"n1": 1}), *waiting])
    assert bench.reason("long").rule == "priority reservation"
    assert list(bench.starts()) == ["short"]


def test_the_longest_job_allowed_is_judged_as_asked():
    bench = Bench(f"{ON}SYSTEMMAXJOBWALLTIME 1:00:00", [SLOW], [job("a")])
    assert list(bench.starts()) == ["a"]


def test_a_requeued_job_is_planned_on_the_slowest_node_again():
    bench = Bench(ON, [FAST], [job("a", on={"fast": 1})])
    bench.report(nodes=[SLOW])
    assert bench.cluster.jobs["a"].wclimit == 40 * 60
    bench.change("a", state=JobState.IDLE, placement=(), attempts=1)
    assert bench.cluster.jobs["a"].wclimit == 2 * HOUR


def test_usage_follows_the_mean_speed():
    config = "FSPOLICY DEDICATEDPS\nUSEMACHINESPEEDFORFS TRUE\nNODECFG[n1] SPEED=0.5"
    bench = Bench(config, nodes(2), [job("a", 4, on={"n1": 3, "n2": 1})])
    bench.poll(100)
    assert bench.site.fairshare.usage()[0] == 300


def test_a_slow_node_that_could_not_hold_a_job_does_not_lengthen_it():
    bench = Bench(ON, [SLOW, Node("large", procs=8)], [job("a", procs=8)])
    assert bench.cluster.jobs["a"].wclimit == HOUR
