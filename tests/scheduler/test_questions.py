"""A question changes nothing, even if it raises halfway."""

import contextlib
import random
import sys

import pytest

from tests.support.bench import HOUR, MANAGER, Bench, finished, job, nodes
from wikibridge.control.requests import ShowBackfill, ShowQueue, ShowReservations
from wikibridge.model import Quota
from wikibridge.scheduler.results import JobsFailedError

POLICY = """
RESERVATIONDEPTH 3
FSPOLICY DEDICATEDPS
FSWEIGHT 1
FSUSERWEIGHT 1
BYPASSWEIGHT 1
QOSWEIGHT 1
PREEMPTPOLICY SUSPEND
USERCFG[DEFAULT] MAXJOB=3,5 MAXNODE=4 FSTARGET=30
USERCFG[boss] QDEF=urgent
USERCFG[bob] QDEF=spare
QOSCFG[urgent] PRIORITY=100000 QFLAGS=PREEMPTOR
QOSCFG[spare] QFLAGS=PREEMPTEE
SRCFG[part] PERIOD=INFINITY HOSTLIST=n1 RESOURCES=PROCS:2 USERLIST=alice
AMCFG[bank] TYPE=BUILTIN FALLBACKACCOUNT=spare
"""


def arrivals(pick, first, count):
    return [
        job(
            f"j{number}",
            pick.choice((1, 2, 3, 9)),
            pick.choice((600, HOUR, 4 * HOUR)),
            user=pick.choice(("alice", "alice", "bob", "bob", "boss")),
            account=pick.choice(("lab", "poor")),
            quotas=pick.choice(((), (("licence", 1),))),
        )
        for number in range(first, first + count)
    ]


def busy_cluster(seed):
    pick = random.Random(seed)
    bench = Bench(POLICY, nodes(6, memory=1000), arrivals(pick, 0, 5))
    bench.report(quotas=[Quota("licence", 2, planned=True)])
    for account in ("lab", "spare"):
        bench.operations.deposit(account, 1e6)
    bench.step()
    bench.report(jobs=arrivals(pick, 5, 8))
    return bench, pick


def ask_everything(bench):
    ask, now = bench.questions, bench.now
    list(ask.offers(ShowBackfill("stranger", account="lab", task_memory=10, by_node=True), now))
    for name in list(bench.cluster.jobs)[-3:]:
        finished(ask.start(name, now))
        ask.job(name, now, verbose=True)
    list(ask.queue(ShowQueue(), now))
    list(ask.reservations(ShowReservations(), now))
    list(ask.nodes(now))
    list(ask.priorities(now))
    ask.fairshare(now)
    ask.held_back(MANAGER, now)


def live_state(bench):
    cluster, site = bench.cluster, bench.site
    planner = cluster.planner
    return repr(
        (
            (cluster.jobs, cluster.overrides, cluster.promises, cluster.pending),
            (cluster.queue.table.tolist(), cluster.table.resources, list(cluster.intake.contexts)),
            (planner.stamp, planner.free.tolist(), planner.occupants, planner.job_reservations),
            (vars(planner.quotas), planner._window_use.tolist(), cluster.accounting.procs),
            (site.journal.records, site.ledger.liens, site.fairshare._rate.tolist()),
        )
    )


class Failure(Exception):
    pass


@contextlib.contextmanager
def failing_at_call(number):
    """Raise on entering the scheduler's functions for that many times. Yield how often it was."""
    calls = [0]

    def trace(frame, _event, _argument):
        # Closing a generator enters it too, and nothing could catch a failure there.
        if "/wikibridge/scheduler/" in frame.f_code.co_filename and frame.f_lasti <= 2:
            calls[0] += 1
            if calls[0] == number:
                raise Failure

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(Failure, JobsFailedError):
            yield calls
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("seed", range(4))
def test_a_question_that_fails_at_any_point_leaves_the_state_as_it_was(seed):
    bench, pick = busy_cluster(seed)
    bench.questions.held_back(MANAGER, bench.now)
    before = live_state(bench)
    with failing_at_call(0) as calls:
        ask_everything(bench)
    assert live_state(bench) == before
    for number in pick.sample(range(1, calls[0]), 10):
        bench.cluster.changes += 1
        with failing_at_call(number):
            ask_everything(bench)
        assert live_state(bench) == before


@pytest.mark.parametrize("seed", range(4))
def test_questions_change_no_decision(seed):
    def decisions(asks):
        (bench, pick), made = busy_cluster(seed), []
        for turn in range(10):
            if asks:
                ask_everything(bench)
            made += bench.step(300)
            for name in list(bench.cluster.started)[:2]:
                bench.finish(name)
            bench.report(jobs=arrivals(pick, 100 + 2 * turn, 2))
        return made

    assert decisions(True) == decisions(False) != []
