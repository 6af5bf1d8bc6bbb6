"""Whatever a PBS command prints, or its server logs, a poll succeeds or fails as a poll may."""

import contextlib
import sys
from collections.abc import Sequence

import structlog.testing
import trio

from fuzz.harnesses.outputs import with_input
from wikibridge.adapters.pbs.client import Client
from wikibridge.adapters.pbs.endings import ServerLog
from wikibridge.adapters.pbs.flavour import Flavour
from wikibridge.adapters.pbs.openpbs.flavour import OpenPbs
from wikibridge.adapters.pbs.reader import Reader
from wikibridge.adapters.pbs.torque import Torque
from wikibridge.adapters.process import Finished
from wikibridge.config import Settings
from wikibridge.errors import ManagerError, UnfitManagerError
from wikibridge.protocol.jobs import format_job
from wikibridge.protocol.nodes import format_node

_SETTINGS = Settings()
_NAMES = {"-B": b"server", "-Q": b"queues", "qmgr": b"resources", "pbsnodes": b"nodes"}


class _Client(Client):
    def __init__(self, outputs: dict[bytes, bytes]) -> None:
        self._outputs = outputs

    async def run(self, argv: Sequence[str], extra_time: float = 0, stdin: bytes = b"") -> Finished:
        other = b"reservations" if argv[0] == sys.executable else b"jobs"
        name = next((_NAMES[word] for word in argv if word in _NAMES), other)
        return Finished(argv[0], 0, self._outputs[name], b"")


class _Log(ServerLog):
    def __init__(self, text: bytes) -> None:
        super().__init__(None)
        self._text = text

    async def read(self) -> None:
        self._take(self._text)


def _check(flavour: type[Flavour], outputs: dict[bytes, bytes]) -> None:
    reader = Reader(flavour(_Client(outputs)), _Log(outputs[b"log"]), _SETTINGS)
    with structlog.testing.capture_logs(), contextlib.suppress(ManagerError, UnfitManagerError):
        trio.run(reader.refresh)
    for job in reader.tracker.jobs.values():
        format_job(job)
    for node in reader.tracker.nodes.values():
        format_node(node)


def check_torque(data: bytes) -> None:
    _check(Torque, with_input("torque", data))


def check_openpbs(data: bytes) -> None:
    _check(OpenPbs, with_input("openpbs", data))
