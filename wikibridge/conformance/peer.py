"""The manager under test, whichever connection reaches it."""

import re
import time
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
    can_push = False
    can_forge = False
    """Whether its requests are signed, so that `forge` means something."""
    tells_time = False
    """Whether a reply has had a time stamp, so that `clock` is the manager's and not ours."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.timeout = timeout
        self.terminated = False
        """A reply has ended with a NUL, as Slurm's do."""
        self.lost = False
        """It has timed out or gone away, so further probes could only harm it."""
        self.pushes: list[bytes] = []

    @abstractmethod
    async def ask(self, payload: bytes, findings: Findings | None = None) -> Answer:
        """Send a request. `findings` learns which rules the reply kept. Raises BreachError."""

    @abstractmethod
    async def ask_in_pieces(self, payload: bytes) -> Answer:
        """Send a request as a slow network would deliver it. Raises BreachError."""

    async def command(self, payload: bytes) -> Reply:
        """Send a command as a busy scheduler would. Raises BreachError."""
        return (await self.ask(payload)).reply

    async def forge(self, payload: bytes) -> Reply:
        """Send a command that is signed with another key. Raises BreachError."""
        raise NotImplementedError

    def clock(self) -> float:
        """The time on the manager's clock, as far as its replies have told; it errs early."""
        return time.time()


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
