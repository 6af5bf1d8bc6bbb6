"""Each part of the recommended policy, seen in the order in which jobs start."""

from copy import deepcopy

import numpy as np
import pytest

from tests.support.traces import swf
from wikibridge.scheduler.policy.recommended import LIKENESS, LongWait, Merits
from wikibridge.scheduler.policy.run_times import RunTimes

HOUR = 3600
DAY = 24 * HOUR


def waits(simulator, procs, jobs, *lines):
    config = simulator.write("maui.cfg", "QUEUEPOLICY RECOMMENDED", *lines)
    return simulator.waits(simulator.write("log.swf", swf(procs, jobs)), "--config", config)


def test_it_goes_by_a_users_past_runs_and_not_by_the_jobs_real_one(simulator):
    history = [(0, 3000, 1, HOUR, "slow"), (0, 10, 1, HOUR, "quick")]
    now = [(5000, 10, 1, HOUR, "slow"), (5000, 3000, 1, HOUR, "quick")]
    assert waits(simulator, 1, history + now)[2:] == [3000, 0]


@pytest.mark.parametrize("procs", [1, 4])
def test_a_stream_of_small_jobs_does_not_starve_a_large_one(simulator, procs):
    stream = [(moment, 900, 1, 900, "busy") for moment in range(0, 2 * DAY, 800 // procs)]
    assert waits(simulator, procs, [(1, DAY, procs, DAY), *stream])[1] < DAY


def test_a_sites_weights_still_count(simulator):
    jobs = [(0, 10, 1, 10, "alice"), (0, HOUR, 1, HOUR, "bob")]
    assert waits(simulator, 1, jobs) == [0, 10]
    assert waits(simulator, 1, jobs, "USERWEIGHT 1", "USERCFG[bob] PRIORITY=1000") == [HOUR, 0]


def test_a_large_weight_outlasts_days_of_ageing(simulator):
    jobs = [(0, 2 * DAY, 1, 2 * DAY), (1, 10, 1, 10, "alice"), (2 * DAY - 5, 10, 1, HOUR, "bob")]
    assert waits(simulator, 1, jobs)[2] == 15
    assert waits(simulator, 1, jobs, "USERWEIGHT 1", "USERCFG[bob] PRIORITY=20000")[2] == 5


def test_a_job_that_fits_goes_before_a_shorter_one_that_lacks_many_processors(simulator):
    def wait_of_the_long_job(lacking):
        jobs = [(0, HOUR, 50, HOUR), (1, 1000, 50 + lacking, 1000), (1, 4000, 50, 4000)]
        return waits(simulator, 100, jobs)[2]

    assert wait_of_the_long_job(lacking=0) == 1000
    assert wait_of_the_long_job(lacking=40) == 0


def test_merits_are_the_same_in_a_queue_of_any_length_and_in_a_copy():
    merits, users = Merits(), np.arange(20_000) % 7
    merits.learn(3, HOUR, 1, 100)
    jobs = users, 60 + np.arange(20_000), users + 1
    few = merits.of(*(column[:50] for column in jobs))
    twin = deepcopy(merits)
    assert merits.of(*jobs)[:50].tolist() == merits.of(*jobs)[:50].tolist() == few.tolist()
    merits.learn(3, HOUR, 1, 3000)
    assert twin.of(*jobs)[:50].tolist() == few.tolist() != merits.of(*jobs)[:50].tolist()


def test_it_does_not_lift_a_job_that_the_site_rejects(simulator):
    lines = ("USERWEIGHT 1", "USERCFG[bob] PRIORITY=-1", "REJECTNEGPRIOJOBS TRUE")
    jobs = [(0, 10, 1, 10, "alice"), (0, 10, 1, 10, "bob")]
    assert waits(simulator, 2, jobs, *lines) == [0, None]


def test_outcomes_are_within_the_limit_and_like_jobs_count_most():
    times = RunTimes(LIKENESS)
    times.learn(3, HOUR, 4, 100)
    times.learn(3, DAY, 1, DAY)
    seconds, weights = times.outcomes(np.array([3, 999]), np.array([HOUR] * 2), np.array([4, 4]))
    assert seconds.max() == HOUR
    assert seconds[0, weights[0].argmax()] == 100
    assert seconds[1, weights[1] > 0].tolist() == [10, HOUR]


def test_a_job_that_may_fail_at_once_has_more_merit_than_a_steady_one_of_the_same_mean():
    merits, job = Merits(), (np.array([1, 2]), np.array([HOUR] * 2), np.array([1, 1]))
    assert len(set(merits.of(*job))) == 1
    for runtime in (10, 1990) * 3:
        merits.learn(1, HOUR, 1, runtime)
        merits.learn(2, HOUR, 1, 1000)
    erratic, steady = merits.of(*job)
    assert erratic > steady + 1


def test_the_long_wait_follows_the_cluster_but_not_one_outlier():
    long_wait = LongWait()
    long_wait.learn(300 * DAY, 400 * DAY)
    assert long_wait.seconds < DAY
    for _ in range(12):
        long_wait.learn(4 * DAY, 400 * DAY)
    assert long_wait.seconds == 4 * DAY
    long_wait.learn(0, 765 * DAY)
    assert long_wait.seconds == pytest.approx(2 * DAY)
