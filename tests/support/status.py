"""A daemon's status port, and a browser to look at it."""

import contextlib
import http.client
import json
import os
import shutil
from typing import NamedTuple
from urllib.parse import urlencode

import pytest

from tests.support.daemon import free_port

MARKUP = "<img/src=x/onerror=alert(1)></script><b>"
SECRET = "not-for-the-page-0123456789"
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


class StatusPort:
    """A free port, the line that serves the page there, and a client for it."""

    def __init__(self):
        self.number = free_port()
        self.config = f"STATUSPORT {self.number}\n"
        self.url = f"http://127.0.0.1:{self.number}/"

    def fetch(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.number, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def api(self, name, **query):
        """Asks again while the daemon is still reading."""
        while "still being read" in (answer := self.fetch(f"/api/{name}?{urlencode(query)}")).text:
            pass
        assert answer.status == 200, answer
        return json.loads(answer.text)


def chromium(profile):
    """Skips the test if there is none, or fails it if WIKIBRIDGE_REQUIRE_PEERS=1."""
    from selenium import webdriver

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
