"""The page in headless Chromium, against live daemons."""

import json

import pytest

from tests.support.daemon import ScriptedManager, job
from tests.support.pilots import PoolDaemon
from tests.support.status import MARKUP, StatusPort


def test_the_cluster_at_a_glance(reader, site):
    reader.open(site.port)
    assert reader.texts("h1, #verdict") == ["aurora", "Healthy"]
    assert reader.texts(".tile b") == ["60%", "2", "42", "1 of 1"]
    reader.sees("#jobs tbody tr:first-child", "it has a reservation to start in")
    reader.click('#jobs [name="only=blocked"]')
    reader.sees("#jobs tbody tr:first-child", "Cannot run")
    reader.sees("#nodes tbody tr:nth-child(5)", "Down")
    reader.sees("#fairshare tbody tr:first-child", "at least 30%")
    reader.sees("#managers h3", "baseWIKIup")
    assert reader.browser.get_log("browser") == []
    fetched = reader.browser.execute_script("return performance.getEntriesByType('resource')")
    assert fetched and all(each["name"].startswith(site.port.url) for each in fetched)


def test_backfill_is_seen_in_the_gap_before_the_reservation(reader, site):
    reader.open(site.port)
    running, filled, reserved = (
        reader.box(f".bar.{kind}") for kind in ("running", "backfilled", "priority")
    )
    assert filled["right"] < reserved["left"] == pytest.approx(running["right"], abs=1)
    assert reserved["top"] <= running["bottom"] <= filled["top"] < reserved["bottom"]
    colours = reader.each(".bar.running, .bar.backfilled", "getComputedStyle(e).backgroundColor")
    assert len(set(colours)) == 2
    reader.sees(".bar.standing", "debug")
    reader.sees(".bar.administrative", "repair")
    reader.click('[name="span=3600"]')
    reader.until(lambda _: not reader.texts(".bar.administrative"))
    reader.click('[name="only=backfilled"]')
    reader.until(lambda _: len(reader.texts(".labels [title]")) == 1)


def test_utilisation_is_plotted_once_it_has_a_history(reader, site):
    reader.open(site.port)
    overview = site.port.api("overview")
    overview["history"] = [(overview["time"] - 60 * ago, 0.25) for ago in (90, 60, 30)]
    script = """
        const [answer, real] = [arguments[0], fetch];
        window.fetch = async (to) => to.includes("overview") ? Response.json(answer) : real(to);
    """
    reader.run(script, overview)
    reader.sees_only(".tiles small", ["last 1h 30m"])
    assert reader.each(".tiles polygon", "e.points.length") == [6]


def test_with_no_history_the_queue_gives_the_start_on_limits(reader, site):
    reader.open(site.port)
    column = reader.texts("#jobs th").index("Start on limits") + 1
    assert reader.texts(f"#jobs td:nth-child({column})")[0].startswith(("in 5", "in 1h"))
    told = json.loads(site.daemon.command("showstart", "wide", "--json").stdout)
    assert site.port.api("jobs", search="wide")["rows"][0]["limit_start"] == told["start"]


def test_job_names_stay_text(reader, site):
    reader.open(site.port)
    assert reader.texts("#jobs tbody tr:first-child td")[:2] == ["wide", MARKUP]
    assert MARKUP in reader.each(".bar.backfilled", "e.title")[0]
    assert reader.texts("img, body script, #jobs b") == []


def test_paging_groups_and_search(reader, site):
    reader.open(site.port)
    reader.click('#jobs [name="Last page"]')
    reader.sees("#jobs .pager", "42 of 42")
    reader.type("#jobs input", "Later39")
    reader.until(lambda _: reader.texts("#jobs td:first-child") == ["later39"])
    reader.click('#jobs [name="only=active"]')
    reader.sees("#jobs .empty", "Nothing here matches")
    reader.click(".map button:nth-child(4)")
    reader.until(lambda _: reader.texts("#nodes td:first-child") == ["n4", "n5", "n6"])


def test_a_faulty_address_has_a_way_out(reader, site):
    reader.open(site.port, "?jobs.offset=abc&job=%3Cb%3E")
    assert reader.texts("dialog .body") == ["there is no job <b>"]
    reader.click('dialog [name="close"]')
    reader.click("#jobs .empty a")
    reader.sees("#jobs tbody", "wide")


def test_a_phone_in_the_dark(reader, site):
    reader.open(site.port)
    light = reader.each("body", "getComputedStyle(e).backgroundColor")
    reader.use_phone(theme="dark")
    reader.open(site.port)
    assert reader.each("body", "getComputedStyle(e).backgroundColor") != light
    assert not any(reader.each("html, .scroll", "e.scrollWidth > e.clientWidth"))


def test_it_follows_the_daemon_by_itself(reader, tmp_path):
    port = StatusPort()
    with ScriptedManager(["n1:STATE=Idle;CPROC=2;"]) as manager:
        with manager.daemon(tmp_path, port.config) as daemon:
            daemon.until_up()
            reader.open(port)
            reader.sees("#jobs .empty", "No job is waiting")
            reader.sees("#fairshare .empty", "Fairshare is off")
            manager.add(job("fresh"))
            reader.sees(".bar.running", "fresh alice")
        reader.sees("body > .offline:not([hidden])", "does not answer")
        assert reader.texts("#verdict") == ["No answer"]


def test_a_pool_shows_scores_and_back_off(reader, tmp_path):
    port = StatusPort()
    with PoolDaemon(tmp_path, f"SITECFG[shaky] PROVIDER=local INITIALSCORE=-5\n{port.config}"):
        reader.open(port)
        row = dict(zip(reader.texts("#managers th"), reader.texts("#managers td"), strict=True))
        assert (row["Site"], row["Score"], row["Back-off"]) == (
            "shaky",
            "-5",
            "3.2 s after each use",
        )
        reader.sees("#timeline .empty", "No node has been reported")
