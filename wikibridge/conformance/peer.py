"""The manager under test, whichever connection reaches it."""

import re
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from wikibridge.conformance.checks import Check
from wikibridge.conformance.findings import BreachError, Findings
from wikibridge.conformance.tap import Tap
from wikibridge.protocol.codec import decode_reply
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.messages import Reply

FORGERIES = {
    "signed with another key": Check.SIGNATURE_VERIFIED,
    "not signed": Check.SIGNATURE_VERIFIED,
    "stamped 330 s ago": Check.SIGNATURE_EXPIRES,
}
"""The ways in which `Peer.forge` can spoil a command, and what it breaks to obey each."""

_REPLY_FORM = re.compile(rb"SC=-?[0-9]++ (?:RESPONSE=|ARG=(?![0-9]++\s*+\Z))")
_ESCAPE = re.compile(rb"\\[#;:]")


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
        self.pause = 0.0
        """The seconds that it last took to dial again, if it dials."""
        self.pushes: list[bytes] = []
        self.findings = Findings()
        """Learns of the faults that do not spoil a reply, whatever was asked."""

    @property
    def cut_short(self) -> bool:
        """Whether a lasting connection has ended, as it does if a request is interrupted."""
        return False

    @abstractmethod
    async def ask(self, payload: bytes, findings: Findings | None = None) -> Answer:
        """Send a request. `findings` learns which rules the reply kept. Raises BreachError."""

    @abstractmethod
    async def ask_in_pieces(self, payload: bytes) -> Answer:
        """Send a request as a slow network would deliver it. Raises BreachError."""

    async def command(self, payload: bytes) -> Reply:
        """Send a command as a busy scheduler would. Raises BreachError."""
        return (await self.ask(payload)).reply

    async def forge(self, payload: bytes, fault: str) -> Reply:
        """Send a command with one of the `FORGERIES`. Raises BreachError."""
        raise NotImplementedError

    async def reconnect(self) -> None:
        """Hang up on a manager that can push, and welcome it back. Raises BreachError."""
        raise NotImplementedError

    def clock(self) -> float:
        """The time on the manager's clock, as far as its replies have told; it errs early."""
        return time.time()

    def _read(self, payload: bytes, sent: bytes, received: bytes, findings: Findings) -> Answer:
        answer = read_reply(payload, sent, received, findings)
        self.findings.ran(Check.REPLY_FORM)
        if problem := _misformed(payload, answer):
            self.findings.note(answer.breach(Check.REPLY_FORM, problem))
        return answer


async def expect_hang_up(tap: Tap, sent: bytes, seconds: float) -> None:
    """Raises BreachError unless the manager closes, with at most a refusal before that."""
    closed = await tap.ends_within(seconds, unless=b"SC=0")
    if b"SC=0" in tap.received:
        raise BreachError(Check.REPLY_STATUS, "it serves the request", sent, tap.received)
    if not closed:
        message = f"the connection is still open {seconds:g} s later"
        raise BreachError(Check.REPLY_STATUS, message, sent, tap.received)


def _misformed(payload: bytes, answer: Answer) -> str:
    data = answer.reply.data
    if not _REPLY_FORM.match(payload):
        return "its count has no # after it" if data else "it has no RESPONSE= after its code"
    if data is None:
        # It may quote the request, escapes and all.
        escaped = _ESCAPE.search(payload) and b"\\" not in answer.sent
        return "its RESPONSE is escaped" if escaped else ""
    return "a # follows its last record" if data.endswith(b";#") else ""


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
