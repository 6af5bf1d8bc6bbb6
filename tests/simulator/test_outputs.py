import os
import pty
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.support.traces import busy_swf, maui_job, swf
from wikibridge.errors import WikibridgeError
from wikibridge.simulation import simulate
from wikibridge.simulator import charts
from wikibridge.simulator.results import size_classes

QUEUE = swf(8, [(0, 100, 8, 100, 1), (0, 5, 8, 100, 2), (0, 95, 4, 100, 2)])


def test_json_has_the_figures_overall_by_size_and_by_user(simulator):
    figures = simulator.json(simulator.write("log.swf", QUEUE), "--policy", "FCFS")
    assert figures["jobs"] == 3
    assert figures["mean_wait_s"] == pytest.approx((0 + 100 + 105) / 3, abs=0.01)
    assert (figures["median_wait_s"], figures["p90_wait_s"]) == (100, 105)
    assert figures["mean_bounded_slowdown"] == pytest.approx((1 + 10.5 + 200 / 95) / 3, abs=0.001)
    assert figures["utilisation"] == (800 + 40 + 380) / 1600
    assert {size: group["max_wait_s"] for size, group in figures["by_size"].items()} == {
        "2-4": 105,
        "5-8": 100,
    }
    assert [(user, group["jobs"]) for user, group in figures["by_user"].items()] == [
        ("2", 2),
        ("1", 1),
    ]


def test_policies_and_configs_stand_side_by_side_in_the_order_given(simulator):
    trace = simulator.write("log.swf", QUEUE)
    old, new = (simulator.write(f"{name}/maui.cfg", "") for name in ("old", "new"))
    lines = simulator.text(trace, "--config", old, "--policy", "fcfs", "--config", new).splitlines()
    assert [str(old), "fcfs", str(new)] in [line.split() for line in lines]
    assert ["Longest", "wait", *["00:01:45"] * 3] in [line.split() for line in lines]


@pytest.mark.parametrize("procs", [1, 2, 3, 8, 100, 93_312])
def test_size_classes_cover_every_width_once(procs):
    widths = [n for _, low, high in size_classes(procs) for n in range(low, high + 1)]
    assert widths == list(range(1, procs + 1))


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.attributes = set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)
        self.attributes.update(name for name, _ in attrs)


def test_names_stay_text_everywhere(simulator):
    users = ["=cmd()", "<script>x</script>", "\x1b[2J", "[bold]:smile:", 'a,"b']
    trace = simulator.write("trace", *(maui_job(n, user=user) for n, user in enumerate(users)))
    shown = simulator.text(trace, "--html", "report.html")
    assert "\x1b" not in shown
    assert "[bold]:smile:" in shown
    assert "script" not in Tags((simulator.folder / "report.html").read_text()).names
    written = [row["user"] for row in simulator.rows(trace, "--policy", "easy")]
    assert written == ["'=cmd()", users[1], "\\x1b[2J", *users[3:]]


def test_the_report_has_plots_and_needs_nothing_else(simulator):
    simulator.text(simulator.write("log.swf", busy_swf(1, 100)), "--html", "report.html")
    page = (simulator.folder / "report.html").read_text()
    tags = Tags(page)
    assert {"svg", "polyline", "rect", "table"} <= tags.names
    assert not {"src", "href"} & tags.attributes
    assert "nan" not in page


def test_each_of_many_policies_has_its_own_colour(simulator):
    configs = [f"--config={simulator.write(f'{n}.cfg', '')}" for n in range(10)]
    simulator.text(simulator.write("log.swf", QUEUE), *configs, "--html", "report.html")
    page = (simulator.folder / "report.html").read_text()
    assert len(set(re.findall(r'<polyline [^>]* stroke="(.*?)"', page))) == 10


def test_jobs_that_never_ran_do_not_look_like_no_wait(simulator):
    trace = simulator.write("log.swf", swf(8, [(0, 100, 6, 100, "wide"), (0, 100, 2, 100, "thin")]))
    config = simulator.write("maui.cfg", "USERCFG[DEFAULT] MAXPROC=4")
    shown = simulator.text(trace, "--config", config, "--html", "report.html")
    rows = [line.split() for line in shown.splitlines()]
    for group in ("5-8", "wide"):
        assert [group, "maui.cfg", "0", "-", "-", "-", "0.0%", "1"] in rows
    assert "maui.cfg: 1 job never ran" in (simulator.folder / "report.html").read_text()
    _, _, longer, _, _, waiting = charts.draw(simulate(trace, policies=[config]).results)
    assert (longer.y_ticks[-1].label, waiting.y_ticks[-1].label) == ("50", "1")
    assert all(chart.lines[0].endswith(",0.0") for chart in (longer, waiting))


def test_an_output_never_replaces_an_input(simulator):
    trace = simulator.write("log.swf", QUEUE)
    assert "would replace" in simulator.error(trace, "--csv", "log.swf")
    assert "folder that exists" in simulator.error(trace, "--html", "absent/report.html")
    assert trace.read_text().startswith(QUEUE)


def test_a_terminal_shows_progress_and_the_output_stays_json(simulator):
    trace = simulator.write("log.swf", QUEUE)
    terminal, child_end = pty.openpty()
    with open(terminal, "rb", buffering=0) as screen, open(child_end, "wb") as errors:
        done = subprocess.run(
            [sys.executable, "-m", "wikibridge", "simulate", trace, "--policy", "easy", "--json"],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | {"TERM": "xterm"},
            check=True,
        )
        shown = b""
        while b"100%" not in shown:
            shown += screen.read(4096)
    assert b"easy" in shown
    assert done.stdout.startswith(b"{")


def test_one_job_is_introduced_in_the_singular(simulator):
    trace = simulator.write("log.swf", swf(1, [(0, 100, 1, 100, 1)]))
    assert simulator.text(trace).startswith("1 job on 1 processor (1 record).")


def test_the_plots_of_a_short_trial_count_in_seconds(simulator):
    trace = simulator.write("log.swf", swf(8, [(0, 10, 8, 60, 1), (0, 10, 8, 60, 2)]))
    _, mean, _, _, in_use, _ = charts.draw(simulate(trace, policies=["easy"]).results)
    assert mean.title.endswith("in seconds")
    assert [bar.label for bar in mean.bars] == ["5.0"]
    assert len({tick.label for tick in in_use.x_ticks}) == 5


def test_a_slurm_conf_is_not_taken_for_a_policy(simulator):
    trace = simulator.write("log.swf", QUEUE)
    conf = simulator.write("slurm.conf", "ClusterName=test", "NodeName=n1 CPUs=8")
    assert "give it with --resources" in simulator.error(trace, "--config", conf)
    with pytest.raises(WikibridgeError, match="this is Slurm's"):
        simulate(trace, policies=[conf])
    assert "3 jobs on 8 processors" in simulator.text(trace, "--resources", conf)
    simulator.text(trace, "--config", simulator.write("maui.cfg", "# NodeName=n1 in Slurm"))


def test_the_terminal_says_how_to_read_a_time(simulator):
    assert "[days:]hours:minutes:seconds" in simulator.text(simulator.write("log.swf", QUEUE))


@pytest.mark.parametrize(("since", "period"), [("2h", "2 hours"), ("3y", "1,095 days")])
def test_the_period_is_named_in_whole_units(simulator, monkeypatch, since, period):
    trace = simulator.write("log.swf", QUEUE)
    monkeypatch.setattr("wikibridge.simulator.fetch.slurm_records", lambda *_: [trace])
    figures = simulator.json("--from", "slurm", "--since", since, "--procs", 8)
    assert figures["trace"] == f"the last {period} of Slurm"
