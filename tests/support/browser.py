"""Headless Chromium, and somebody who reads the status page in it."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.common import exceptions
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.support.daemon import PATIENCE

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)
REDRAWN = (
    exceptions.StaleElementReferenceException,
    exceptions.ElementClickInterceptedException,
    exceptions.ElementNotInteractableException,
)


def chromium(profile):
    """Skips the test if there is none, or fails it if WIKIBRIDGE_REQUIRE_PEERS=1."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (browser and driver):
        give_up = pytest.fail if os.environ.get("WIKIBRIDGE_REQUIRE_PEERS") == "1" else pytest.skip
        give_up("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    for flag in (*CHROMIUM_FLAGS, *as_root, f"--user-data-dir={profile}", "--window-size=1280,900"):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Reader:
    """Reads in one step each time, since a refresh may replace any element."""

    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script
        self.until = WebDriverWait(browser, PATIENCE, 0.05, REDRAWN).until
        self._send = browser.execute_cdp_cmd

    def open(self, port, query=""):
        self.visit(port.url + query)

    def visit(self, address):
        self.browser.get("about:blank")
        self.browser.get_log("browser")
        self.browser.get(address)
        self.until(lambda _: self._is_drawn(), "every part of the page")

    def _is_drawn(self):
        parts = self.texts("main .body, dialog[open] .body")
        return all(part and "still being read" not in part for part in parts)

    def leave(self):
        self.browser.get("about:blank")
        self._send("Emulation.clearDeviceMetricsOverride", {})
        self._send("Emulation.setTouchEmulationEnabled", {"enabled": False})
        self._send("Emulation.setEmulatedMedia", {"features": []})

    def use_phone(self, theme="light"):
        size = {"width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        self._send("Emulation.setDeviceMetricsOverride", size)
        self._send("Emulation.setTouchEmulationEnabled", {"enabled": True})
        scheme = {"name": "prefers-color-scheme", "value": theme}
        self._send("Emulation.setEmulatedMedia", {"features": [scheme]})

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.run(script, selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def in_view(self, selector):
        box = self.box(selector)
        return 0 <= box["top"] < box["bottom"] <= self.run("return innerHeight")

    def rows(self, part):
        """Those of a table, each by the titles of the columns."""
        cells = "Object.fromEntries([...e.cells].map(c => [c.dataset.title, c.textContent]))"
        return self.each(f"{part} tbody tr", cells)

    def sees(self, selector, text):
        self.until(lambda _: text in " ".join(self.texts(selector)), f"{text!r} in {selector}")

    def sees_only(self, selector, texts):
        try:
            self.until(lambda _: self.texts(selector) == texts)
        except exceptions.TimeoutException:
            assert self.texts(selector) == texts

    def click(self, selector):
        self.until(lambda _: self._find(selector).click() or True, f"a click on {selector}")

    def type(self, selector, text):
        """Replace what a box holds."""
        self.each(selector, "e.select()")
        self._find(selector).send_keys(text)

    def press(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def tap(self, selector):
        self.each(selector, "e.scrollIntoView({block: 'center'})")
        box = self.box(selector)
        finger = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self._send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [finger]})
        self._send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    def _find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)
