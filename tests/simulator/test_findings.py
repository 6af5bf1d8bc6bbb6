"""What the report concludes, the forecasts, and the interface for programs."""

import pytest

from tests.support.traces import busy_swf, swf
from wikibridge.errors import WikibridgeError
from wikibridge.simulation import simulate

FORECAST = ("limit_wait_s", "forecast_wait_s", "forecast_low_s", "forecast_high_s")


def with_waits(text, waits):
    header, *lines = text.splitlines()
    rows = [line.split() for line in lines]
    filled = ([*row[:2], str(wait), *row[3:]] for row, wait in zip(rows, waits, strict=True))
    return "\n".join([header, *map(" ".join, filled)])


def test_the_policy_that_the_site_ran_is_found_closest(simulator):
    text = busy_swf(2, 200)
    waits = simulator.waits(simulator.write("log.swf", text), "--policy", "fcfs")
    trace = simulator.write("log.swf", with_waits(text, waits))
    figures = simulator.json(trace, "--policy", "easy", "--policy", "fcfs")
    assert figures["recorded"]["total_wait_s"] == sum(waits)
    assert (figures["closest"]["policy"], figures["closest"]["median_job_error_s"]) == ("fcfs", 0)
    assert "a fair guide" in figures["findings"][1]
    assert "under 300 jobs" in figures["findings"][2]
    trace = simulator.write("log.swf", with_waits(text, [10**6] * 200))
    assert "do not rely" in simulator.json(trace)["findings"][0]


def test_a_simulation_in_which_many_jobs_never_ran_is_no_fair_guide(simulator):
    jobs = [(n * 100, 10, 1 if n < 2 else 4) for n in range(5)]
    trace = simulator.write("log.swf", with_waits(swf(4, jobs), [1] * 5))
    config = simulator.write("maui.cfg", "USERCFG[DEFAULT] MAXPROC=2")
    assert "it ran only 40% of the jobs" in simulator.json(trace, "--config", config)["findings"][0]
    both = simulator.json(trace, "--config", config, "--policy", "easy")
    assert both["closest"]["policy"] == "easy"


def test_every_user_who_loses_is_in_the_report(simulator):
    jobs = [(0, 9000, 1, 9000, f"long{n}") for n in range(12)] + [(0, 10, 1, 10, "quick")]
    trace = simulator.write("log.swf", swf(1, jobs))
    (effect,) = simulator.json(trace, "--users", 1, "--html", "report.html")["effects"]
    assert [each["user"] for each in effect["gain"]] == ["quick"]
    assert len(effect["lose"]) == 12
    page = (simulator.folder / "report.html").read_text()
    assert all(f">long{n}<" in page for n in range(12))
    assert "recommended helps this site" in page


def test_it_says_so_if_recommended_does_not_help(simulator):
    trace = simulator.write("log.swf", swf(4, [(0, 10, 1)]))
    assert "recommended does not help this site" in simulator.text(trace)


def test_forecasts_use_only_the_past_and_change_no_wait(simulator):
    def rows(run, later=(), forecast=9):
        history = [(n * 2000, 300 + n * 37 % 600, 1, 3600) for n in range(60)]
        queue = [(120_000 + n, run, 1, 3600) for n in range(5)]
        trace = simulator.write("log.swf", swf(1, [*history, *queue, *later]))
        return simulate(trace, policies=["easy"], forecast=forecast).rows()

    short, long = rows(100), rows(3000, [(120_010, 10, 1)])
    assert [short[64][key] for key in FORECAST] == [long[64][key] for key in FORECAST]
    assert short[64]["limit_wait_s"] == 4 * 3600 - 4
    assert 1200 < short[64]["forecast_wait_s"] < 3600
    assert [row["wait_s"] for row in short] == [row["wait_s"] for row in rows(100, forecast=0)]
    sampled = [row["job"] for row in rows(100, forecast=2) if row["forecast_high_s"]]
    assert sampled == ["63", "65"]


def test_a_fault_in_a_forecast_stops_the_simulation(simulator, monkeypatch):
    monkeypatch.setattr("wikibridge.scheduler.queries.forecast.Original", None)
    trace = simulator.write("log.swf", swf(1, [(0, 10, 1), (1, 10, 1)]))
    with pytest.raises(WikibridgeError, match="forecast for job 2 failed with TypeError"):
        simulate(trace, policies=["easy"], forecast=1)


def test_a_program_gets_the_same_rows_in_parallel_as_one_by_one(simulator):
    trace = simulator.write("log.swf", busy_swf(1, 60))
    names = ["fcfs", "easy", "recommended"]
    alone = [row for name in names for row in simulate(trace, policies=[name]).rows()]
    assert simulate(str(trace), policies=names).rows() == alone
    with pytest.raises(WikibridgeError, match="No such file"):
        simulate("absent")


def test_the_start_on_limits_is_true_around_a_standing_reservation(simulator):
    lines = ("SRCFG[day] TASKCOUNT=3 STARTTIME=8:00:00 ENDTIME=17:00:00 USERLIST=3",)
    jobs = [(0, 900 + n * 3571 % 30_000, 1 + n * 5 % 8, None, n % 4) for n in range(30)]
    trace, config = simulator.write("log.swf", swf(8, jobs)), simulator.write("maui.cfg", *lines)
    waited = [
        row for row in simulate(trace, policies=[config], forecast=30).rows() if row["wait_s"]
    ]
    assert len(waited) > 20
    assert [row["limit_wait_s"] for row in waited] == [row["wait_s"] for row in waited]
