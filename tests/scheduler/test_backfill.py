"""Reservations for blocked jobs, and what may pass them."""

from tests.support.bench import HOUR, Bench, job, nodes
from wikibridge.model import Layout, Node


def queue(*jobs):
    """Each a minute younger than the one before."""
    return [
        job(*args, waited=(100 - place) * 60, **more) for place, (*args, more) in enumerate(jobs)
    ]


HALF_BUSY = job("r", 4, on={"n1": 4})
BLOCKED = [("top", 8, {}), ("second", 8, {})]


def test_a_reservation_leaves_idle_processors_that_it_does_not_need():
    for busy in ("n1", "n2"):
        jobs = [
            job("r", 4, on={busy: 4}),
            *queue(("top", 6, {}), ("long", 2, 9 * HOUR, {}), ("more", 1, 9 * HOUR, {})),
        ]
        assert list(Bench("", nodes(2), jobs).starts()) == ["long"]


def test_a_job_may_end_at_the_very_second_that_the_reservation_begins():
    jobs = [HALF_BUSY, *queue(("top", 8, {}), ("late", 1, HOUR + 1, {}), ("exact", 1, HOUR, {}))]
    assert list(Bench("", nodes(2), jobs).starts()) == ["exact"]


def test_deeper_reservations_follow_one_another():
    bench = Bench(
        "RESERVATIONDEPTH 3",
        nodes(2),
        [HALF_BUSY, *queue(*BLOCKED, ("third", 5, {}), ("fourth", 5, {}))],
    )
    assert bench.reservations() == {"top": HOUR, "second": 2 * HOUR, "third": 3 * HOUR}


def test_bestfit_goes_by_its_metric_and_not_by_priority():
    jobs = [HALF_BUSY, *queue(*BLOCKED, ("wide", 4, 600, {}), ("long", 3, 3000, {}))]
    for metric, best in (("PROCS", "wide"), ("SECONDS", "long"), ("PROCSECONDS", "long")):
        assert list(
            Bench(f"BACKFILLPOLICY BESTFIT\nBACKFILLMETRIC {metric}", nodes(2), jobs).starts()
        ) == [best]


def test_greedy_finds_the_combination_that_fills_the_gap():
    jobs = [
        HALF_BUSY,
        *queue(*BLOCKED, ("three", 3, 600, {}), ("two", 2, 600, {}), ("deux", 2, 600, {})),
    ]
    assert list(Bench("BACKFILLPOLICY GREEDY", nodes(2), jobs).starts()) == ["two", "deux"]


def test_backfilldepth_bounds_the_jobs_tried():
    jobs = [HALF_BUSY, *queue(*BLOCKED, ("a", 1, 600, {}), ("b", 1, 600, {}))]
    assert list(Bench("BACKFILLDEPTH 1", nodes(2), jobs).starts()) == ["a"]


def test_noreservation_and_never_protect_nothing():
    jobs = [HALF_BUSY, *queue(("top", 8, {"user": "bob"}), ("long", 4, 9 * HOUR, {}))]
    for policy in (
        "USERCFG[bob] QDEF=q\nQOSCFG[q] QFLAGS=NORESERVATION",
        "RESERVATIONPOLICY NEVER",
    ):
        assert list(Bench(policy, nodes(2), jobs).starts()) == ["long"]


def test_reservealways_and_a_qos_bucket_reserve_beyond_the_depth():
    jobs = [HALF_BUSY, *queue(*BLOCKED, ("special", 8, {"user": "bob"}))]
    for policy in (
        "QOSCFG[q] QFLAGS=RESERVEALWAYS",
        "RESERVATIONDEPTH[1] 1\nRESERVATIONQOSLIST[1] q",
    ):
        assert Bench(f"USERCFG[bob] QDEF=q\n{policy}", nodes(2), jobs).reservations().keys() == {
            "top",
            "special",
        }


def test_highest_keeps_a_reservation_that_currenthighest_gives_away():
    for policy, first in (
        ("HIGHEST", {"old": HOUR, "urgent": 2 * HOUR}),
        ("CURRENTHIGHEST", {"urgent": HOUR}),
    ):
        bench = Bench(f"RESERVATIONPOLICY {policy}", nodes(2), [HALF_BUSY, job("old", 8)])
        bench.step()
        bench.report(jobs=[job("urgent", 8, waited=HOUR)])
        bench.step()
        assert bench.reservations() == first


def test_each_partition_has_its_own_turn():
    cluster = [Node("n1", procs=4, partition="east"), Node("n2", procs=4, partition="west")]
    jobs = [
        HALF_BUSY,
        *queue(("east", 4, {"partitions": ("east",)}), ("west", 4, {"partitions": ("west",)})),
    ]
    assert list(Bench("BACKFILLPOLICY NONE", cluster, jobs).starts()) == ["west"]


def test_a_job_that_can_never_run_holds_up_nothing():
    jobs = queue(("giant", 99, {}), ("small", 1, {}))
    assert list(Bench("BACKFILLPOLICY NONE", nodes(1), jobs).starts()) == ["small"]


def test_a_job_whose_tasks_go_in_groups_hides_no_node_from_one_whose_do_not():
    running = job("r", 13, on={"n1": 3, "n2": 3, "n3": 3, "n4": 4})
    waiting = [job("wide", 16, waited=99), job("pair", 2, 100, waited=9, task_group=2)]
    assert list(Bench("", nodes(4), [running, *waiting, job("one", 1, 100)]).starts()) == ["one"]


def test_jobs_that_need_no_processor_leave_the_spare_ones_to_others():
    asks = {"procs": 0, "memory": 1, "layout": Layout("free")}
    light = [job(f"light{n}", 1, 5 * HOUR, waited=9, **asks) for n in range(2)]
    jobs = [job("r", 4, on={"n1": 4}), job("wide", 13, waited=99), *light, job("x", 3, 5 * HOUR)]
    assert "x" in Bench("", nodes(4, memory=1000), jobs).starts()
