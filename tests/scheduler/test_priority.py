"""Priority and fairshare. Expected values are worked from Maui's guide."""

import numpy as np
import pytest

from tests.support.bench import HOUR, NOON, Bench, job, nodes
from wikibridge.scheduler.arrays import highest_first
from wikibridge.scheduler.state.stored import FairshareWindow

NO_WAIT = "QUEUETIMEWEIGHT 0\nENABLENEGJOBPRIORITY TRUE\n"
FAIRSHARE = "FSPOLICY DEDICATEDPS\nFSINTERVAL 12:00:00\nFSDEPTH 4\n"


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("QUEUETIMEWEIGHT 2", 2 * 240),
        ("QUEUETIMEWEIGHT 1\nQOSCFG[DEFAULT] QTWEIGHT=5000", 5001 * 240),
        ("XFACTORWEIGHT 10", 10 * (1 + 4 / 2)),
        ("XFACTORWEIGHT 10\nXFMINWCLIMIT 4:00:00", 10 * 2),
        ("XFACTORWEIGHT 10\nXFACTORCAP 2", 10 * 2),
        ("QUEUETIMEWEIGHT 1\nSERVICEWEIGHT 3\nSERVICECAP 100", 300),
        ("NODEWEIGHT 1\nPROCWEIGHT 10\nMEMWEIGHT 0.5", 2 + 320 + 32_000),
        ("PROCWEIGHT 10\nRESWEIGHT 2\nRESCAP 100", 200),
        ("PEWEIGHT 1", 64),
        ("PSWEIGHT 1\nWALLTIMEWEIGHT 1", 33 * 2 * HOUR),
        (
            "USERWEIGHT 1\nGROUPWEIGHT 2\nUSERCFG[alice] PRIORITY=-1000\n"
            "GROUPCFG[DEFAULT] PRIORITY=100",
            -800,
        ),
        ("TARGETXFACTORWEIGHT 100\nQOSCFG[DEFAULT] XFTARGET=5", 100 / 2**2),
        ("TARGETQUEUETIMEWEIGHT 100\nQOSCFG[DEFAULT] QTTARGET=4:10:00", 100 / 10**2),
        ("SPVIOLATIONWEIGHT -7\nUSERCFG[alice] MAXPROC=8,64", -7),
    ],
)
def test_components(policy, expected):
    # A quarter of the processors and half of the memory of 128 processors: 64 equivalents.
    waiting = job("a", 32, 2 * HOUR, waited=4 * HOUR, nodes=2, memory=2000)
    assert Bench(NO_WAIT + policy, nodes(2, 64, memory=64_000), [waiting]).priority(
        "a"
    ) == pytest.approx(expected)


def test_bypass_counts_the_jobs_that_backfill_put_first():
    jobs = [job("r", on={"n1": 1}), job("top", 4), job("next", 4), job("a", 1, 60), job("b", 1, 60)]
    bench = Bench(NO_WAIT + "BYPASSWEIGHT 1", nodes(1), jobs)
    bench.step()
    assert bench.priority("top") == 2


def test_a_system_priority_outranks_any_other_and_survives_a_restart():
    bench = Bench("", nodes(1, 1), [job("old", waited=999 * HOUR), job("new")])
    bench.operations.set_priority("new", 5)
    bench.restart()
    assert bench.priority("new") == 1_000_000_005
    assert list(bench.starts()) == ["new"]


def with_history(policy, *usages, **fields):
    bench = Bench(NO_WAIT + FAIRSHARE + policy, nodes(1), [job("a", **fields)])
    windows = [
        FairshareWindow(NOON - age * 12 * HOUR, NOON, usage) for age, usage in enumerate(usages)
    ]
    bench.scheduler.import_fairshare(windows)
    return bench


def test_the_guides_example_of_targets_and_a_floor():
    policy = """FSWEIGHT 100\nFSUSERWEIGHT 10\nFSGROUPWEIGHT 20\nFSACCOUNTWEIGHT 30\nFSQOSWEIGHT 40
        USERCFG[alice] FSTARGET=50 QDEF=d\nACCOUNTCFG[c] FSTARGET=25\nQOSCFG[d] FSTARGET=10+"""
    usage = {"total": 100, "user:alice": 45, "group:users": 65, "account:c": 35, "qos:d": 25}
    assert with_history(policy, usage, account="c").priority("a") == pytest.approx(100 * (50 - 300))


def test_the_guides_example_of_decay():
    pairs = ((60, 110), (0, 125), (10, 100), (50, 150), (999, 999))
    usages = [{"user:alice": own, "total": total} for own, total in pairs]
    bench = with_history("FSDECAY 0.5\nFSUSERWEIGHT 1\nUSERCFG[alice] FSTARGET=50", *usages)
    assert bench.priority("a") == pytest.approx(50 - 100 * 68.75 / 216.25)


@pytest.mark.parametrize(
    ("target", "expected"), [("40+", 10), ("20+", 0), ("40-", 0), ("20-", -10)]
)
def test_floors_only_raise_and_ceilings_only_lower(target, expected):
    policy = f"FSCLASSWEIGHT 1\nCLASSCFG[q] FSTARGET={target}"
    assert with_history(policy, {"total": 100, "class:q": 30}, job_class="q").priority(
        "a"
    ) == pytest.approx(expected)


def test_a_cap_stops_jobs_until_the_usage_has_aged_out():
    bench = with_history("USERCFG[alice] FSTARGET=20%", {"total": 100, "user:alice": 30})
    assert bench.step() == []
    assert bench.reason("a").text == "user alice has had 30.0% of recent usage, and its cap is 20%"
    assert list(bench.starts(48 * HOUR)) == ["a"]


def usage(bench):
    bench.scheduler.flush(bench.now)
    fairshare = bench.site.fairshare
    return {
        key: fairshare.usage()[index]
        for key, index in fairshare.keys.items()
        if key.startswith("user")
    }


def test_usage_is_processors_times_seconds_across_windows_and_late_reports():
    bench = Bench(
        FAIRSHARE + "FSDECAY 0.5", nodes(2), [job("a", 3, 20 * HOUR), job("b", user="bob")]
    )
    bench.step()
    bench.now += HOUR
    bench.change("b", state=bench.jobs["b"].state.COMPLETED, completion_time=NOON + 600)
    bench.step(12 * HOUR)
    assert usage(bench) == {"user:alice": 3 * (12 * HOUR / 2 + HOUR), "user:bob": 600 / 2}


def test_a_restart_neither_loses_usage_nor_counts_it_twice():
    bench = Bench(FAIRSHARE, nodes(1), [job("a", 2)])
    bench.step()
    bench.step(100)
    bench.step(30)
    bench.now += 500
    bench.restart()
    assert usage(bench) == {"user:alice": 2 * 630}


def test_equivalents_and_cpu_time_as_the_unit():
    for policy, expected in (("DEDICATEDPES", 2 * 100), ("UTILIZEDPS", 70)):
        bench = Bench(f"FSPOLICY {policy}", nodes(1, memory=1000), [job("a", memory=500)])
        bench.step()
        bench.now += 100
        bench.change("a", cpu_seconds=40)
        bench.finish("a", cpu_seconds=70)
        assert usage(bench) == {"user:alice": expected}


def test_time_on_hold_is_left_out_across_restarts():
    bench = Bench("", [], [job("a", waited=600)])
    bench.operations.hold("a", ["user"])
    bench.now += HOUR
    bench.restart()
    bench.now += HOUR
    bench.operations.release("a", ["user"], deferral=False)
    bench.now += 60
    bench.restart()
    assert bench.priority("a") == 11


def test_a_wait_counts_from_when_the_manager_made_the_job_eligible():
    bench = Bench("", [], [job("a", waited=HOUR, eligible_time=NOON - 600)])
    assert bench.priority("a") == 10
    bench.change("a", eligible_time=NOON - 120)
    assert bench.priority("a") == 2


def test_a_restart_does_not_count_cpu_time_again():
    bench = Bench("FSPOLICY UTILIZEDPS", nodes(1), [job("r", on={"n1": 1})])
    bench.change("r", cpu_seconds=100)
    bench.scheduler.flush(bench.now)
    bench.restart()
    assert bench.site.fairshare.usage()[0] == 100


@pytest.mark.parametrize("seed", range(4))
def test_a_long_queue_is_sorted_exactly_with_ties_as_they_stand(seed):
    random = np.random.default_rng(seed)
    values = random.choice([-np.inf, -1e9, -1.5, -0.0, 0.0, 1.0, 1e-300, 1e9, np.inf], 5000)
    # Half of the seeds have priorities that differ in nothing but their last bits.
    values *= 1 + random.integers(0, 1 + seed % 2 * 9, 5000) * 2.0**-52
    assert highest_first(values).tolist() == sorted(range(5000), key=lambda n: -values[n])
