"""What a refresh, or an answer that comes late, must not do to a reader in Chromium."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

IDS = "#jobs td:first-child"


def select(reader, selector):
    reader.each(selector, "getSelection().selectAllChildren(e)")


def until_refreshed(reader, selector):
    reader.each(selector, "e.old = true")
    reader.until(lambda _: not any(reader.each(selector, "e.old")), "a refresh")


def intercept(reader, part, answer):
    """`answer` stands in for the first request that has `part` in its address."""
    script = f"""
        const [part, real] = [arguments[0], fetch];
        window.fetch = (address, options) => window.caught || !address.includes(part)
            ? real(address, options) : (window.caught = options, {answer});
    """
    reader.run(script, part)


def test_a_selection_does_not_keep_the_old_page_under_a_new_address(reader, site):
    reader.open(site.port)
    intercept(reader, "offset=15", "Promise.reject()")
    select(reader, "#jobs tbody tr:first-child")
    reader.each('#jobs [name="Next page"]', "e.click()")
    reader.sees("#jobs .pager", "16\u201330 of 42")


def test_an_older_search_is_given_up(reader, site):
    """A browser has six connections to a host, and one is needed to see that the daemon lives."""
    reader.open(site.port)
    intercept(reader, "search=later3&", "new Promise(() => {})")
    reader.type("#jobs input", "later3")
    reader.until(lambda _: reader.run("return Boolean(window.caught)"), "the first search")
    reader.type("#jobs input", "later39")
    reader.sees_only(IDS, ["later39"])
    assert reader.run("return caught.signal.aborted")


def test_escape_gives_the_focus_back_to_a_link_that_was_redrawn(reader, site):
    reader.open(site.port)
    reader.click(f"{IDS} a")
    reader.sees("dialog[open] pre", "checking job wide")
    until_refreshed(reader, f"{IDS} a")
    reader.press(Keys.ESCAPE)
    reader.until(lambda browser: browser.current_url == site.port.url)
    assert reader.texts("#jobs a:focus") == ["wide"]


def test_selecting_out_to_the_backdrop_leaves_the_details_open(reader, site):
    reader.open(site.port, "?job=wide")
    text = reader.browser.find_element(By.ID, "subject")
    ActionChains(reader.browser).click_and_hold(text).move_by_offset(-500, 30).release().perform()
    assert reader.each("dialog", "e.open") == [True]
    ActionChains(reader.browser).click().perform()
    assert reader.each("dialog", "e.open") == [False]


@pytest.mark.parametrize(("part", "text"), [("#managers", "dl"), ("#overview", ".tiles")])
def test_a_selection_stops_only_its_own_part(reader, site, part, text):
    reader.open(site.port)
    select(reader, f"{part} {text}")
    before = reader.run("return getSelection().toString()")
    clock = reader.texts("#about")
    reader.until(lambda _: reader.texts("#about") != clock, "the clock to go on")
    assert reader.run("return getSelection().toString()") == before != ""
    assert reader.texts(f"{part} .notice") == ["Not refreshed while text is selected."]


def test_a_job_can_be_looked_up_though_its_id_is_part_of_others(reader, site):
    reader.open(site.port, "?jobs.search=3")
    assert "later39" in reader.texts(IDS)
    assert reader.texts("#jobs .empty a") == ["Look up job 3, even if it has ended"]
    reader.open(site.port, "?jobs.search=dave")
    assert reader.texts("#jobs .empty a") == []
