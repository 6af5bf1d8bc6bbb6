"""Amounts that jobs share wherever they run: a manager's run limits, and licences."""

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.control.requests import ShowQueue
from wikibridge.model import Quota

THROTTLE = Quota("the throttle of array 7", 2, "throttle")
LICENCE = Quota("licence matlab", 4, "licence", planned=True)


def drawing(name, quota, amount=1, *args, **fields):
    return job(name, *args, quotas=((quota.name, amount),), **fields)


def with_quota(quota, jobs, policy=""):
    bench = Bench(policy, nodes(4), jobs)
    bench.report(quotas=[quota])
    return bench


def test_a_limit_counts_this_cycles_starts_and_holds_up_nobody_else():
    jobs = [*(drawing(f"7[{n}]", THROTTLE) for n in range(5)), job("other")]
    bench = with_quota(THROTTLE, jobs, "BACKFILLPOLICY NONE")
    assert list(bench.starts()) == ["7[0]", "7[1]", "other"]
    text = "the throttle of array 7 is 2: running jobs hold 2, and this one needs 1 more"
    assert (bench.reason("7[4]").rule, bench.reason("7[4]").text) == ("throttle", text)
    assert not bench.reservations()
    bench.finish("7[0]")
    assert list(bench.starts()) == ["7[2]"]
    bench.report(quotas=[])
    assert list(bench.starts()) == ["7[3]", "7[4]"]


def test_a_job_that_needs_more_than_there_is_can_never_run():
    bench = with_quota(LICENCE, [drawing("a", LICENCE, 5), job("b")])
    assert list(bench.starts()) == ["b"]
    assert bench.reason("a").never


def test_a_licence_is_reserved_for_the_first_job_that_waits_for_it():
    jobs = [
        drawing("running", LICENCE, 3, on={"n1": 1}),
        drawing("big", LICENCE, 4, waited=900),
        drawing("long", LICENCE, 1, wclimit=2 * HOUR, waited=600),
        drawing("short", LICENCE, 1, wclimit=HOUR // 2, waited=300),
        job("none", wclimit=2 * HOUR),
    ]
    bench = with_quota(LICENCE, jobs)
    assert bench.reservations() == {"big": HOUR}
    [rows] = bench.questions.queue(ShowQueue(), bench.now)
    reasons = {row.id: row.reason for row in rows}
    assert reasons["long"] == "what is free of licence matlab is reserved for a job ahead"
    assert reasons["big"].startswith("licence matlab is 4: running jobs hold 3")
    assert set(bench.starts()) == {"short", "none"}
    bench.finish("running")
    bench.finish("short")
    assert list(bench.starts()) == ["big"]
