"""The views, on a scheduler without a daemon."""

import random

import pytest

from tests.support.bench import HOUR, NOON, Bench, job, nodes
from wikibridge.cli.maui import diagnosis
from wikibridge.control.requests import ShowBackfill, ShowQueue
from wikibridge.daemon.health import DaemonHealth, ManagerHealth
from wikibridge.model import JobState
from wikibridge.scheduler.queries import listing as queue

POLICIES = [
    "",
    "BACKFILLPOLICY NONE",
    "RESERVATIONDEPTH 4",
    "USERCFG[DEFAULT] MAXJOB=1,2 MAXIJOB=12",
    "USERCFG[DEFAULT] MAXPS=40000 MAXNODE=2",
    "USERCFG[bob] MAX.WCLIMIT=2:00:00 MAXPROC=3",
    "SRCFG[a] PERIOD=DAY STARTTIME=14:00:00 ENDTIME=15:00:00 HOSTLIST=n1,n2,n3,n4 USERLIST=bob",
    "SRCFG[a] PERIOD=INFINITY HOSTLIST=n1,n2,n3 TIMELIMIT=1:30:00",
    "NODEACCESSPOLICY SINGLEUSER",
    "AMCFG[bank] TYPE=BUILTIN",
]


def crowd(policy, seed, count=80):
    pick = random.Random(seed)
    jobs = [
        job(
            str(number),
            tasks=pick.choice((3, 3, 7, 20, 99)),
            wclimit=pick.randrange(1, 9) * HOUR // 2,
            waited=pick.randrange(5000),
            user=pick.choice(("alice", "bob", "carol")),
            account=pick.choice(("rich", "poor")),
            start_date=pick.choice((0,) * 8 + (NOON + number,)),
            state=pick.choice((JobState.IDLE,) * 8 + (JobState.HOLD,)),
        )
        for number in range(count)
    ]
    bench = Bench(policy, nodes(6), jobs)
    bench.operations.deposit("rich", 200_000)
    bench.step()
    return bench


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(3))
def test_sharing_explanations_changes_no_row(policy, seed, monkeypatch):
    monkeypatch.setattr(queue, "PAGE", 7)
    bench, rows = crowd(policy, seed), []
    for page in bench.questions.queue(ShowQueue(), bench.now):
        rows += page
        bench.cluster.advance(bench.now)
    assert len(rows) == 80
    for row in rows:
        record = bench.cluster.jobs[row.id]
        assert row == queue.job_row(bench.cluster, bench.explainer(), record, row.priority)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_listing_outlasts_changes_between_its_pages(policy, monkeypatch):
    monkeypatch.setattr(queue, "PAGE", 7)
    bench, listed = crowd(policy, seed=9), []
    for number, page in enumerate(bench.questions.queue(ShowQueue(), bench.now)):
        listed += [row.id for row in page]
        for name in list(bench.cluster.started)[:2]:
            bench.finish(name)
        if number % 3:
            bench.step(60)
        else:
            bench.report(nodes(7 + number)[-1:], [job(f"new{number}", memory=1)])
    unfinished = {name for name, each in bench.jobs.items() if not each.state.finished}
    assert len(listed) == len(set(listed))
    assert {name for name in unfinished if name.isdigit()} <= set(listed)


@pytest.mark.parametrize("policy", [*POLICIES, "USERCFG[DEFAULT] MAXIJOB=1"])
@pytest.mark.parametrize("seed", range(3))
def test_a_job_starts_at_once_exactly_if_showbf_offers_its_size(policy, seed):
    def starts(procs, duration):
        bench = crowd(policy, seed, count=6)
        bench.report(jobs=[job("new", procs, duration, user="bob", account="rich")])
        return "new" in bench.starts()

    query = ShowBackfill("bob", "users", "rich")
    (offer,) = crowd(policy, seed, count=6).questions.offers(query, NOON)
    assert bool(offer.windows) == starts(1, 1) != bool(offer.reason)
    for window in offer.windows:
        assert starts(window.procs, window.duration or 1000 * HOUR)
        assert not starts(window.procs + 1, window.duration or 1000 * HOUR)
        assert not (window.duration and starts(window.procs, window.duration + 1))


def test_what_an_administrator_suspends_stays_so_until_resumed():
    bench = Bench("", nodes(1), [job("1", 4, on={"n1": 4})])
    bench.obey(bench.operations.control("1", "suspend"))
    assert bench.step(60) == []
    ((row,),) = bench.questions.queue(ShowQueue(), bench.now)
    assert (row.state, row.section, row.rule) == ("Suspended", "active", "suspended")
    bench.obey(bench.operations.control("1", "resume"))
    assert bench.reason("1") is None


def test_diagnose_shows_a_pools_sites_as_a_table():
    sites = [{"name": "campus", "score": -1.5, "backoff_left_s": 3}, {"name": "far", "score": 2}]
    pool = ManagerHealth("pool", "PILOT", "up", details={"sites": sites})
    lines = list(diagnosis.health(DaemonHealth(1, 0, "NORMAL", False, "", "", [pool])))
    assert lines[-3:] == [
        "    name    score  backoff_left_s",
        "    campus  -1.5   3",
        "    far     2",
    ]
