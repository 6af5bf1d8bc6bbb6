"""What users come to the page to find out, in Chromium. They share one busy cluster."""

import json
import re
import signal

import pytest
from selenium.webdriver import Keys

from tests.support.daemon import DaemonProcess, ScriptedManager, job
from tests.support.slurm import private_cluster
from tests.support.status import Site, StatusPort

HOUR = 3600
STEM = "simulation_of_the_whole_northern_hemisphere_at_one_kilometre_"
HONEST = [f"{STEM}1", f"{STEM}2", "実験\u3000一", "نیم\u200cخط", "👩\u200d🔬"]
NODES = [
    *(f"n{n}:STATE=Idle;CPROC=16;FEATURE=main;" for n in (1, 2, 3)),
    "g1:STATE=Idle;CPROC=4;CRES=gpu:4;",
    "spare:STATE=Idle;CPROC=1;FEATURE=spare;",
]
POLICY = """
FSPOLICY DEDICATEDPS
USERCFG[DEFAULT] FSTARGET=5
USERCFG[heavy] FSTARGET=70
USERCFG[u18] FSTARGET=0.1 PRIORITY=9999
USERWEIGHT 1
"""


def running(name, node, tasks, **fields):
    on = ":".join([node] * tasks)
    return job(name, STATE="Running", STARTTIME="{now-600}", TASKS=tasks, TASKLIST=on, **fields)


def waiting(name, **fields):
    return job(name, **{"TASKS": 16, "WCLIMIT": 2 * HOUR, "RFEATURES": "main"} | fields)


SMALL = [f"small{n:02}" for n in range(16)]
JOBS = [
    *(job(f"held{n}", STATE="Hold", QUEUETIME=f"{{now-{9000 + n}}}") for n in range(20)),
    *(running(name, "n1", 1, WCLIMIT=4 * HOUR, UNAME=f"s{n}") for n, name in enumerate(SMALL)),
    running("long", "n2", 16, WCLIMIT=9 * HOUR, UNAME="heavy"),
    running("brief", "n3", 16, WCLIMIT=2 * HOUR, UNAME="heavy"),
    running("train", "g1", 3, WCLIMIT=9 * HOUR, DGRES="gpu:1", UNAME="u18"),
    *(waiting(f"w{n}", UNAME=f"u{n}", QUEUETIME=f"{{now-{5000 - 100 * n}}}") for n in range(1, 19)),
    *(waiting(f"named{n}", UNAME="nina", NAME=name) for n, name in enumerate(HONEST)),
    waiting("sly", UNAME="nina", NAME="a\u202egpj.exe\u200b"),
]
PAST = [f"old{n}" for n in range(60)]
IDS = "#jobs td:first-child"


@pytest.fixture(scope="module")
def campus(tmp_path_factory):
    """Sixty jobs have finished, which is enough for likely starts."""
    port, home = StatusPort(), tmp_path_factory.mktemp("campus")
    unfinished = [job(name, STATE="Hold", QUEUETIME="{now-900}") for name in PAST]
    times = {"QUEUETIME": "{now-900}", "STARTTIME": "{now-800}", "COMPLETETIME": "{now-200}"}
    with (
        ScriptedManager(NODES, [*JOBS, *unfinished]) as manager,
        manager.daemon(home, POLICY + port.config) as daemon,
    ):
        daemon.until_up()
        manager.add(*(job(name, STATE="Completed", TASKLIST="n1", **times) for name in PAST))
        for words in (
            "-n repair -s +3:00:00 -d 1:00:00 n[23]",
            "-n course -s +10:00:00:00 -d 8:00:00 g1",
        ):
            made = daemon.command("setres", *words.split())
            assert made.returncode == 0, made.stderr
        daemon.until(lambda: port.api("jobs")["total"] == len(JOBS))
        yield Site(manager, daemon, port)


def link(kind, name):
    return f'a[href^="?{kind}={name}&"]'


def timeless(text):
    """Durations and priorities move on between one look and the next."""
    return re.sub(r"(\w{3} \w{3} +\d+ )?[\d:]+:\d\d|StartPriority: +\d+", "", text).split()


def test_a_job_with_no_reservation_has_the_likely_start_of_showstart(reader, campus):
    def agree(_):
        told = json.loads(campus.daemon.command("showstart", "w2", "--json").stdout)
        (row,) = [row for row in campus.port.api("jobs", only="idle")["rows"] if row["id"] == "w2"]
        assert "reserved_start" not in row
        # The range narrows as the clock goes on.
        same = row["likely"] == pytest.approx(told["likely"], abs=30)
        settled = same and not told["likely"].get("rough")
        return settled and row["limit_start"] == told["start"] and told["likely"]

    likely = reader.until(agree, "the start that showstart gives")
    reader.open(campus.port, "?jobs.search=w2")
    reader.until(lambda _: "roughly" not in reader.rows("#jobs")[0]["Likely start"], "all futures")
    assert " to " in reader.texts("#jobs td.start small")[0]
    (start,) = reader.each("#jobs td.start span", "e.firstChild.textContent")
    hours, minutes = re.fullmatch(r"in (?:(\d+)h ?)?(?:(\d+)m)?", start).groups("0")
    shown = campus.port.api("overview")["time"] + HOUR * int(hours) + 60 * int(minutes)
    assert shown == pytest.approx(likely["start"], abs=300)


def test_a_job_and_a_node_show_what_checkjob_and_checknode_do(reader, campus):
    def shows(*words):
        reader.sees("dialog[open] pre", f"checking {words[0].removeprefix('check')} {words[1]}")
        told = campus.daemon.command(*words).stdout
        assert timeless(reader.texts("dialog pre")[0]) == timeless(told)

    reader.open(campus.port)
    assert reader.texts("#nodes tbody tr:first-child .wide a") == SMALL
    reader.click(f"#nodes {link('node', 'n1')}")
    shows("checknode", "n1")
    reader.click(f"dialog {link('job', 'small15')}")
    shows("checkjob", "small15")
    reader.click(f"dialog {link('node', 'n1')}")
    reader.sees("dialog h2", "node n1")
    reader.click('dialog [name="close"]')
    reader.click(f"#jobs {link('job', 'w18')}")
    reader.sees("dialog .reason", "it has a reservation")
    reader.click('dialog [name="verbose=true"]')
    reader.sees("dialog pre", "Detailed Node Availability")


def test_a_view_survives_a_reload_and_back_and_can_be_shared(reader, campus):
    def is_at(search, pages):
        reader.sees("#jobs .pager", pages)
        assert reader.each("#jobs input", "e.value") == [search]
        return reader.texts(IDS)

    reader.open(campus.port)
    reader.type("#jobs input", "held")
    first = is_at("held", "15 of 20")
    reader.click('#jobs [name="Next page"]')
    second, address = is_at("held", "20 of 20"), reader.browser.current_url
    reader.browser.refresh()
    assert is_at("held", "20 of 20") == second
    reader.browser.back()
    assert is_at("held", "15 of 20") == first
    reader.browser.back()
    assert is_at("", "15 of 44")[0] == "w18"
    reader.visit(address)
    assert is_at("held", "20 of 20") == second
    assert reader.in_view("#jobs table")


def test_a_search_for_a_user_finds_no_longer_name(reader, campus):
    reader.open(campus.port)
    reader.type("#jobs input", "u1")
    reader.sees_only(IDS, ["w1"])


def test_a_search_finds_a_job_that_has_just_started_or_ended(reader, campus):
    reader.open(campus.port)
    campus.manager.add(job("fresh", RFEATURES="spare", WCLIMIT=600))
    try:
        campus.daemon.until(lambda: "fresh" in campus.manager.started)
        reader.type("#jobs input", "fresh")
        reader.sees_only(IDS, ["fresh"])
        reader.sees("#jobs td.wide", "on spare")
    finally:
        campus.manager.finish("fresh")
        campus.daemon.until(lambda: campus.port.api("jobs")["total"] == len(JOBS))
    reader.click("#jobs .empty a")
    reader.sees("dialog .reason", "it completed")


def test_a_reservation_is_seen_over_the_job_that_runs_into_it(reader, campus):
    reader.open(campus.port, "?timeline.span=21600")
    repair = next(row for row in reader.rows("#reservations") if row["Reservation"] == "repair.0")
    assert repair[""].startswith("Clash with long. ")
    # In one step, since each refresh moves the bars.
    reserved, long, clash = reader.run(
        "return arguments[0].map(s => document.querySelector(s).getBoundingClientRect().toJSON())",
        [".bar.administrative", '.bar[href*="job=long"]', ".bar.clash"],
    )
    assert (clash["left"], clash["right"]) == (reserved["left"], reserved["right"])
    assert (clash["top"], clash["bottom"]) == (long["top"], long["bottom"])
    jobs, marks = (
        reader.each(each, "+getComputedStyle(e).zIndex")
        for each in (".bar.running", ".bar.clash, .bar.administrative span")
    )
    assert min(marks) > max(jobs)


def test_a_reservation_ten_days_ahead_is_listed_and_can_be_shown(reader, campus):
    reader.open(campus.port)
    assert [row["Reservation"] for row in reader.rows("#reservations")] == ["repair.0", "course.0"]
    reader.click("#reservations tr:last-child .wide a")
    reader.sees_only(".bar.administrative", ["course.0"])
    assert reader.texts("#timeline .labels a") == ["g1"]
    assert reader.in_view(".bar.administrative")
    reader.click(".bar.administrative")
    reader.sees("dialog pre", "4 procs on 1 node")


def test_a_table_with_a_selection_says_that_it_is_not_refreshed(reader, campus):
    reader.open(campus.port, "?jobs.search=nina")
    cell = "#jobs tbody tr:first-child td:nth-child(2)"
    reader.each(cell, "(e.scrollIntoView(), getSelection().selectAllChildren(e))")
    reader.sees("#jobs .notice", "Not refreshed while text is selected")
    assert reader.in_view("#jobs .notice")
    assert reader.run("return getSelection().toString().trim()") in HONEST
    reader.run("getSelection().removeAllRanges()")
    reader.sees_only("#jobs .notice", [""])


@pytest.mark.parametrize("phone", [False, True])
def test_names_are_whole_and_as_typed_unless_they_can_deceive(reader, campus, phone):
    if phone:
        reader.use_phone()
    reader.open(campus.port, "?jobs.search=nina")
    assert [row["Name"] for row in reader.rows("#jobs")] == [*HONEST, "a\\u202egpj.exe\\u200b"]
    assert not any(reader.each("html, #jobs :is(div, td)", "e.scrollWidth > e.clientWidth + 1"))
    reader.type("#jobs input", HONEST[3])
    reader.sees_only(IDS, ["named3"])


def test_those_over_their_fairshare_target_are_marked_and_first(reader, campus):
    reader.open(campus.port)
    reader.sees("#fairshare tbody", "Over target")
    over, heavy, *others = reader.rows("#fairshare")
    assert (over["Name"], heavy["Name"]) == ("u18 Over target", "heavy")
    assert float(over["Usage"].rstrip("%")) < float(heavy["Usage"].rstrip("%"))
    assert not [row for row in others if "Over" in row["Name"]]


def test_the_queue_is_in_the_order_of_showq(reader, campus):
    listing = campus.daemon.command("showq").stdout
    told = re.findall(r"^([a-z]\w+) ", listing, re.MULTILINE)
    reader.open(campus.port)
    assert reader.texts(IDS) == told[told.index("w18") :][:15]
    reader.open(campus.port, "?jobs.only=&jobs.limit=200")
    assert reader.texts(IDS) == told


def test_a_small_bar_can_be_tapped(reader, campus):
    reader.use_phone()
    reader.open(campus.port, "?timeline.span=604800")
    bar = f"{link('job', 'small07')}.bar"
    assert max(reader.box(bar)["width"], reader.box(bar)["height"]) < 10
    reader.tap(bar)
    reader.sees("dialog[open] pre", "checking job small07")


def test_a_small_bar_can_be_reached_by_keyboard(reader, campus):
    def focused():
        return reader.run("return document.activeElement.ariaLabel") or ""

    reader.open(campus.port)
    reader.each("#timeline .labels div:last-child a", "e.focus()")
    reader.press(Keys.TAB, Keys.TAB)
    name = focused().split()[0]
    assert name in SMALL
    reader.sees(".caption", name)
    reader.press(Keys.ENTER)
    reader.sees("dialog[open] pre", f"checking job {name}")
    reader.press(Keys.ESCAPE)
    reader.until(lambda _: focused().startswith(name), "the focus to come back")
    reader.until(lambda browser: browser.current_url == campus.port.url)


def test_a_frozen_daemon_is_noticed_far_down_a_phone(reader, campus):
    """The page's timers run ten times as fast, and what they were set to is added up."""
    hurry = """
        Object.assign(window, { later: setTimeout.bind(window), times: new Set() });
        window.setTimeout = (work, ms, ...rest) => (times.add(ms), later(work, ms / 10, ...rest));
        scrollTo(0, document.body.scrollHeight);
    """
    reader.use_phone()
    reader.open(campus.port)
    reader.run(hurry)
    campus.daemon.process.send_signal(signal.SIGSTOP)
    try:
        reader.until(lambda _: reader.in_view("body > .offline"), "a notice in view")
        assert reader.texts("#verdict") == ["No answer"]
        assert not reader.in_view("#verdict")
        reader.until(lambda _: reader.run("return times.size") == 3, "each kind of timer")
        pause, patience, _ = sorted(reader.run("return [...times]"))
        assert pause + patience <= 10_000
        reader.run("window.setTimeout = later")
    finally:
        campus.daemon.process.send_signal(signal.SIGCONT)
    reader.sees("#verdict", "Healthy")
    reader.until(lambda _: all(reader.each(".offline", "e.hidden")), "the notice to go")


def test_gpus_are_shown_beside_processors(reader, campus):
    reader.open(campus.port, "?jobs.search=train&nodes.search=g1")
    reader.sees(".tiles", "3 of 4 GPUs")
    (train,), (node,) = reader.rows("#jobs"), reader.rows("#nodes")
    assert (train["Procs"], train["GPUs"]) == ("3", "3")
    assert (node["Processors"], node["GPUs"]) == ("3 of 4", "3 of 4")


def test_from_a_job_to_its_node_and_back_over_real_slurm(reader, tmp_path, monkeypatch):
    port, name = StatusPort(), "実験\u3000<b>一"
    with private_cluster(varied=True) as slurm:
        monkeypatch.setenv("PATH", slurm.path)
        options = ("-pgpu", "--gres=gpu:a100:2", f"--job-name={name}")
        first, second = slurm.sbatch(*options), slurm.sbatch(*options, user="bob")
        with DaemonProcess(tmp_path, f"RMCFG[x] TYPE=SLURM\n{port.config}"):
            slurm.wait_for("RUNNING", first)
            reader.open(port, "?jobs.only=")
            reader.sees("#jobs tbody", "Running")
            reader.sees("#jobs tbody", "Reserved")
            shown = [(row["Job"], row["Name"], row["GPUs"]) for row in reader.rows("#jobs")]
            assert shown == [(first, name, "2"), (second, name, "2")]
            reader.click(f"#jobs {link('job', second)}")
            reader.sees("dialog .reason", "it has a reservation")
            reader.click(f"dialog {link('node', slurm.show(first)['NodeList'])}")
            reader.sees("dialog pre", "2 in use, 0 available")
            reader.click(f"dialog {link('job', first)}")
            reader.sees("dialog pre", "State: Running")
        slurm.clear()
