import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wikibridge.adapters.pilot.providers import Shape
from wikibridge.adapters.pilot.sites import Block, Site
from wikibridge.adapters.pilot.sizing import QUEUE_PATIENCE, Need, block_seconds, plan_round
from wikibridge.config import SiteSettings

SMALL = Need(600, 1, 0)


def site(name="a", **attributes):
    usual = {"provider": "SLURM", "jobs_per_node": 4, "initial_score": 10_000}
    return Site(SiteSettings(name, **usual | attributes))


def rounds(sites, waiting, count=1, now=0, seed=0):
    """Plan, and queue the blocks. Return their sites and widths."""
    opened = []
    for _ in range(count):
        for where, nodes, seconds in plan_round(
            sites, Counter(waiting), now, random.Random(seed)
        ).openings:
            name = f"b{len(where.blocks)}"
            where.blocks[name] = Block(Shape(name, nodes, seconds), now, now)
            opened.append((where.name, nodes))
    return opened


@pytest.mark.parametrize(
    ("job", "max_time", "seconds"),
    [(10, 86400, 220), (600, 86400, 3720), (600, 1800, 1800), (86400, 10**6, 86520)],
)
def test_a_block_is_longer_than_its_jobs(job, max_time, seconds):
    assert block_seconds(site(max_time=max_time), job) == seconds


@pytest.mark.parametrize(("score", "limit"), [(0, 3), (5, 21), (10_000, 201), (-10, 2), (-99, 2)])
def test_the_limit_on_jobs_is_swifts(score, limit):
    assert site(initial_score=score, job_throttle=2).limit == limit
    assert site(initial_score=score).limit == (limit if score < 0 else 16 * 4)


def test_blocks_cover_the_work_and_no_more():
    assert rounds([site()], {}) == []
    assert rounds([site()], {SMALL: 9}, count=10) == [("a", 1)] * 3
    assert rounds([site(max_nodes=8)], {SMALL: 41}, count=10) == [("a", 8), ("a", 3)]
    assert rounds([site()], {Need(600, 3, 0): 3}, count=10) == [("a", 1)] * 3
    assert rounds([site(memory=1000)], {Need(600, 1, 500): 4}, count=10) == [("a", 1)] * 2


def test_the_limits_of_a_site_hold():
    assert len(rounds([site()], {SMALL: 10_000})) == 2
    assert len(rounds([site()], {SMALL: 10_000}, count=50)) == 16
    throttled = site(initial_score=0, job_throttle=2, max_nodes=9)
    assert rounds([throttled], {SMALL: 500}, count=9) == [("a", 1)]
    assert rounds([site(gpus=2)], {Need(600, 1, 0, gpus=1): 4}, count=9) == [("a", 1)] * 2


def test_a_block_too_short_for_a_job_does_not_count_for_it():
    sites = [site()]
    assert rounds(sites, {Need(10, 1, 0): 1}) == [("a", 1)]
    assert rounds(sites, {SMALL: 1}, count=3) == [("a", 1)]


def test_work_goes_elsewhere_when_a_block_stays_queued():
    sites = [site("a"), site("b")]
    [(first, _)] = rounds(sites, {SMALL: 1}, count=3)
    [(second, _)] = rounds(sites, {SMALL: 1}, count=3, now=QUEUE_PATIENCE + 1)
    assert {first, second} == {"a", "b"}


def test_a_failing_site_keeps_no_work_from_the_others_whatever_its_score():
    sites = [site("bad"), site("good", initial_score=0)]
    sites[0].fail("no such partition")
    assert ("good", 1) in rounds(sites, {SMALL: 1})


def test_sites_are_chosen_in_proportion_to_their_weights():
    picks = Counter(
        rounds([site("a", initial_score=5), site("b", initial_score=-5)], {SMALL: 1}, seed=seed)[0]
        for seed in range(1100)
    )
    assert picks["b", 1] == pytest.approx(100, abs=30)


@given(
    st.dictionaries(
        st.builds(Need, st.integers(1, 5000), st.integers(1, 6), st.integers(0, 1200), st.just(0)),
        st.integers(1, 5),
        max_size=5,
    ),
    st.integers(1, 4),
)
def test_planning_settles_with_every_block_wanted(waiting, max_nodes):
    sites = [site(max_time=3600, memory=1000, max_nodes=max_nodes, max_blocks=100)]
    rounds(sites, waiting, count=30)
    plan = plan_round(sites, Counter(waiting), 0, random.Random(0))
    assert not plan.openings
    assert plan.expected == set(sites[0].blocks.values())
    assert bool(plan.expected) == any(need.fits(sites[0]) for need in waiting)
