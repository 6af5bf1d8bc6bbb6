import pytest

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import Cancel, JobState, Outcome, Status


def banked(jobs, attributes="", policy="", **deposits):
    bench = Bench(f"AMCFG[bank] TYPE=BUILTIN {attributes}\n{policy}", nodes(1, memory=4000), jobs)
    for account, amount in deposits.items():
        bench.site.ledger.deposit(account, amount)
    return bench


def funds(bench, account="lab"):
    return bench.site.ledger.funds(account)


def test_a_lien_at_the_start_becomes_a_debit_at_the_end():
    bench = banked([job(name, 2, account="lab") for name in "ab"], lab=10_000)
    assert list(bench.starts()) == ["a"]
    assert funds(bench) == 10_000 - 2 * HOUR
    assert bench.reason("b").text == "it may cost 7200 processor-seconds, and account lab has 2800"
    bench.now += 100
    bench.finish("a")
    assert funds(bench) == 10_000 - 200
    assert list(bench.starts()) == ["b"]


def test_a_refused_start_gives_its_lien_back():
    bench = banked([job("a", account="lab")], lab=HOUR)
    bench.settle(*bench.decide(), Outcome(Status.REFUSED))
    assert funds(bench) == HOUR


@pytest.mark.parametrize(
    ("policy", "state", "seconds", "charge"),
    [
        ("DEBITALLWC", JobState.REMOVED, 100, 200),
        ("DEBITSUCCESSFULWC", JobState.REMOVED, 100, 0),
        ("DEBITSUCCESSFULWC", JobState.REMOVED, HOUR, 2 * HOUR),
        ("DEBITALLCPU", JobState.COMPLETED, 100, 150),
        ("DEBITALLPE", JobState.COMPLETED, 100, 300),
    ],
)
def test_charge_policies(policy, state, seconds, charge):
    bench = banked([job("a", 2, memory=1500, account="lab")], f"CHARGEPOLICY={policy}", lab=20_000)
    bench.step()
    bench.now += seconds
    bench.finish("a", state=state, cpu_seconds=150)
    assert funds(bench) == 20_000 - charge


def test_a_dedicated_job_pays_for_the_whole_node():
    bench = banked([job("a", account="lab")], policy="QOSCFG[DEFAULT] QFLAGS=DEDICATED", lab=HOUR)
    bench.step()
    bench.now += 10
    bench.finish("a")
    assert funds(bench) == HOUR - 40


@pytest.mark.parametrize(("fallback", "account"), [("spare", "spare"), ("+_low", "lab_low")])
def test_the_fallback_account_pays_when_the_jobs_own_cannot(fallback, account):
    bench = banked(
        [job("a", account="lab")], f"FALLBACKACCOUNT={fallback}", lab=1, **{account: HOUR}
    )
    assert list(bench.starts()) == ["a"]
    assert (funds(bench), funds(bench, account)) == (1, 0)


def test_jfaction_cancel_removes_a_job_without_funds():
    assert banked([job("a", account="lab")], "JFACTION=CANCEL").step() == [Cancel("a")]


def test_a_job_that_ends_during_a_restart_is_charged_once():
    bench = banked([job("a", account="lab")], lab=HOUR)
    bench.step()
    bench.store()
    crashed = dict(bench.stored)
    bench.now += 100
    bench.finish("a")
    bench.scheduler.take_changes()
    bench.stored = crashed
    for _ in range(2):
        bench.now += 100
        bench.restart()
        assert funds(bench) == HOUR - 100


def test_a_reservations_account_pays_for_its_idle_processors():
    policy = "SRCFG[r] PERIOD=INFINITY HOSTLIST=n1 USERLIST=alice CHARGEACCOUNT=owner"
    bench = banked([job("a", account="lab")], policy=policy, lab=HOUR)
    bench.step()
    bench.step(100)
    assert funds(bench, "owner") == -300


def test_a_rehearsal_counts_the_liens_of_the_jobs_ahead():
    bench = banked([job(name, account="lab") for name in "ab"], lab=HOUR)
    assert [bench.reason(name).rule for name in "ab"] == ["ready", "priority"]
    assert funds(bench) == HOUR


def test_a_new_job_without_funds_queues_on_the_fallback_accounts_terms():
    policy = "ACCOUNTWEIGHT 1\nACCOUNTCFG[lab] PRIORITY=500"
    bench = banked([], "FALLBACKACCOUNT=spare", policy, spare=9 * HOUR, other=9 * HOUR)
    bench.report(jobs=[job("a", 4, account="lab"), job("b", 4, account="other", waited=600)])
    assert list(bench.starts()) == ["b"]


def test_a_job_returns_to_its_own_account_if_only_that_can_pay():
    bench = banked([], "FALLBACKACCOUNT=spare", spare=HOUR)
    bench.report(jobs=[job(name, account="lab") for name in "ab"])
    assert list(bench.starts()) == ["a"]
    bench.operations.deposit("lab", HOUR)
    assert list(bench.starts()) == ["b"]
    assert funds(bench) == 0
