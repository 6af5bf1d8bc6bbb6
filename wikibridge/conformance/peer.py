"""The manager under test, whichever connection reaches it."""

import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.protocol.codec import decode_reply
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.messages import Reply


class Answer(NamedTuple):
    sent: bytes
    received: bytes
    reply: Reply

    def breach(self, check: Check, message: str) -> BreachError:
        return BreachError(check, message, self.sent, self.received)


class Peer(ABC):
    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.timeout = timeout
        self.terminated = False
        """A reply has ended with a NUL, as Slurm's do."""
        self.lost = False
        """It has timed out or gone away, so further probes could only harm it."""

    @abstractmethod
    async def ask(self, payload: bytes, findings: Findings | None = None) -> Answer:
        """Send a request. `findings` learns which rules the reply kept. Raises BreachError."""


def read_reply(payload: bytes, sent: bytes, received: bytes, findings: Findings) -> Answer:
    try:
        # `decode_reply` also takes a listing with no code, which Maui does not.
        if re.match(rb"\s*+SC=", payload):
            answer = Answer(sent, received, decode_reply(payload))
            findings.ran(Check.REPLY_STATUS)
            return answer
    except RemoteProtocolError:
        pass
    signed = payload.startswith(b"CK=")
    message = "the inbound connection has no envelope" if signed else "it has no status code"
    raise BreachError(Check.REPLY_STATUS, message, sent, received)
