"""Nothing that a manager or a plugin says may stop the scheduler, or fill its memory."""

import pytest
from msgspec.structs import replace

from tests.support.bench import Bench, job, nodes
from wikibridge.model import Bound
from wikibridge.protocol.limits import MAX_COUNT, MAX_SIZE
from wikibridge.scheduler import scheduler
from wikibridge.scheduler.policy.intake import Intake

ODD = [
    {"requests": ()},
    {"nodes": MAX_COUNT, "tasks_per_node": MAX_COUNT, "memory": MAX_SIZE},
    {"tasks": 3, "hosts": (("n1", 1), ("n1", 1), ("n9", 0))},
    {"tasks": 0, "procs": 0},
    {"bounds": (Bound("memory", "<", 0),)},
]


@pytest.mark.parametrize("fields", ODD)
@pytest.mark.parametrize("count", [0, 2])
def test_an_odd_job_starts_or_has_a_reason(fields, count):
    bench = Bench("", nodes(count), [job("odd", **fields)])
    reason = bench.reason("odd")
    assert (bench.forecast("odd").start is not None) == (reason.rule == "ready")
    assert bool(bench.starts()) == (reason.rule == "ready")


def test_running_jobs_may_claim_more_than_any_node_has():
    giants = [job(f"r{n}", memory=MAX_SIZE, on={"n1": MAX_COUNT, "gone": 1}) for n in range(40)]
    assert Bench("", nodes(2), [*giants, job("a")]).starts() == {"a": {"n2": 1}}


def test_an_admission_plugins_impossible_number_is_a_fault_of_the_plugin():
    class Careless:
        def admit(self, job):
            return replace(job, start_date=10**30)

    bench = Bench("", nodes(1), [job("a")], [Careless()])
    assert (bench.starts(), bench.reason("a").rule) == ({}, "plugin failed")
    assert [notice.event for notice in bench.scheduler.take_notices()] == ["plugin failed"]


def test_users_who_have_left_are_forgotten(monkeypatch):
    monkeypatch.setattr(scheduler, "_SPARE_CONTEXTS", 5)
    policy = "USERCFG[DEFAULT] MAXJOB=1\nFSPOLICY DEDICATEDPS\nFSINTERVAL 10\nFSDEPTH 2"
    bench = Bench(policy, nodes(1), [job("stays", on={"n1": 1})])
    for number in range(100):
        bench.report(jobs=[job(f"j{number}", user=f"u{number}")])
        bench.step()
        bench.now += 10
        bench.finish(f"j{number}")
    site = bench.site
    assert len(site.policy.throttle.meters) < 20
    assert len(site.fairshare.keys) < 20
    assert site.fairshare.percents()[site.fairshare.keys["user:alice"]] == 50


def test_a_stored_job_on_which_the_scheduler_fails_still_holds_its_node(monkeypatch):
    bench = Bench("", nodes(1), [job("bad", 4, qos="poison", on={"n1": 4}), job("a")])
    admit = Intake.admit
    monkeypatch.setattr(
        Intake, "admit", lambda it, job, *more: 1 / 0 if job.qos else admit(it, job, *more)
    )
    bench.restart()
    assert bench.step() == []
    bench.finish("bad", qos="")
    assert list(bench.starts()) == ["a"]
