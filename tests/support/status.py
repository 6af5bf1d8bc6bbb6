"""A daemon's status port."""

import contextlib
import http.client
import json
from typing import NamedTuple
from urllib.parse import urlencode

from tests.support.daemon import DaemonProcess, ScriptedManager, free_port

MARKUP = "<img/src=x/onerror=alert(1)></script><b>"
SECRET = "not-for-the-page-0123456789"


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


class Site(NamedTuple):
    manager: ScriptedManager
    daemon: DaemonProcess
    port: StatusPort
