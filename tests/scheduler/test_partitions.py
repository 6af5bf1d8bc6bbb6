"""Settings that hold for one partition."""

import pytest

from tests.support.bench import HOUR, Bench, job, settings
from wikibridge.config import show_settings
from wikibridge.model import Node

NODES = [Node(f"{name}{n}", procs=4, partition=name) for name in "ab" for n in (1, 2)]


def in_each(name, *more, **fields):
    return [job(f"{name}-{p}", *more, partitions=(p,), **fields) for p in "ab"]


def blocked(policy, wclimit=60):
    """In each partition a wide job waits, and a small one behind it fits."""
    running = [job(f"r-{p}", 4, on={f"{p}1": 4}) for p in "ab"]
    waiting = [*in_each("wide", 8, waited=HOUR), *in_each("small", 1, wclimit)]
    return Bench(policy, NODES, [*running, *waiting])


@pytest.mark.parametrize(
    "policy", ["BACKFILLPOLICY[a] NONE", "BACKFILLPOLICY NONE\nBACKFILLPOLICY[b] FIRSTFIT"]
)
def test_backfill_can_be_off_in_one(policy):
    bench = blocked(policy)
    assert list(bench.starts()) == ["small-b"]
    assert bench.reason("small-a").rule == "BACKFILLPOLICY"


def test_a_job_that_may_run_in_either_passes_only_where_backfill_is_on():
    bench = blocked("BACKFILLPOLICY[a] NONE")
    bench.report(jobs=[job("either", 1, 60)])
    assert bench.starts()["either"] == {"b2": 1}


def test_reservations_can_be_off_in_one():
    bench = blocked("RESERVATIONPOLICY[b] NEVER", 9 * HOUR)
    assert list(bench.starts()) == ["small-b"]
    assert bench.reservations() == {"wide-a": HOUR}


def test_one_can_keep_its_reservations():
    bench = blocked("RESERVATIONPOLICY[a] HIGHEST", 9 * HOUR)
    bench.step()
    bench.report(jobs=in_each("older", 8, waited=9 * HOUR))
    assert {name for name in bench.reservations() if "wide" in name} == {"wide-a"}


def test_each_chooses_nodes_in_its_own_way():
    bench = Bench("NODEALLOCATIONPOLICY[a] FIRSTAVAILABLE", NODES, in_each("j"))
    assert bench.starts() == {"j-a": {"a1": 1}, "j-b": {"b2": 1}}


@pytest.mark.parametrize(
    "bound",
    [
        "SYSTEMMAXJOBWALLTIME[a] 1:00:00",
        "SYSTEMMAXPROCPERJOB[a] 1",
        "SYSTEMMAXPROCSECONDPERJOB[a] 3600",
    ],
)
def test_a_job_too_large_for_one_runs_in_another_or_is_told_so(bound):
    large = [job("free", 2, 2 * HOUR), job("bound", 2, 2 * HOUR, partitions=("a",))]
    bench = Bench(bound, NODES, [*large, job("small")])
    assert bench.starts() == {"free": {"b2": 2}, "small": {"a2": 1}}
    reason = bench.reason("bound")
    assert (reason.rule, reason.never) == (bound.partition("[")[0], True)


def test_showconfig_has_them_and_what_maui_ignores_is_warned_of():
    loaded = settings("BACKFILLPOLICY[a] BESTFIT\nQUEUETIMEWEIGHT[a] 5\nPARCFG[a] MAXJOB=1")
    assert ("BACKFILLPOLICY[a]", "BESTFIT") in show_settings(loaded)
    assert loaded.priority == settings().priority
    assert len(loaded.warnings) == len(settings().warnings) + 3
