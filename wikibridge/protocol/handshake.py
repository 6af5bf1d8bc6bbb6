"""The inbound connection's opening, in which each end proves that it has the key.

Each class takes and gives payloads; the caller frames and sends them.
"""

import hmac
import re
import secrets
from collections.abc import Mapping

from wikibridge.protocol.codec import decode_reply
from wikibridge.protocol.errors import Code, LocalProtocolError, RemoteProtocolError, excerpt
from wikibridge.protocol.escapes import escape_word, unescape

REFUSAL = b"SC=-422 RESPONSE=unknown name or wrong key"
"""The scheduler's last word after any failed registration."""
NOT_LEADING = b"SC=-140 RESPONSE=this daemon does not lead"
"""What a standby says in its place. The manager dials again."""

_HELLO = re.compile(rb"CMD=HELLO ARG=([0-9]{1,9}) NONCE=([0-9a-f]{32})")
_REGISTER = re.compile(
    rb"CMD=REGISTER ARG=((?:[^ \\]++|\\.)++) NONCE=([0-9a-f]{32}) PROOF=([0-9a-f]{64})", re.DOTALL
)


def proof(key: str, role: str, name: str, scheduler_nonce: str, manager_nonce: str) -> str:
    """The role is `manager` or `scheduler`."""
    text = f"{role}:{name}:{scheduler_nonce}:{manager_nonce}"
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


class SchedulerHandshake:
    """Send `hello()`, and give the answer to `admit`. Use one for each connection."""

    def __init__(self, nonce: str | None = None) -> None:
        self._nonce = nonce or secrets.token_hex(16)

    def hello(self) -> bytes:
        return f"CMD=HELLO ARG=1 NONCE={self._nonce}".encode()

    def admit(self, payload: bytes, keys: Mapping[str, str]) -> tuple[str, bytes]:
        """Return the manager's name and the payload that welcomes it.

        Raises RemoteProtocolError, whose text is for the log. The peer gets only `REFUSAL`.
        """
        found = _REGISTER.fullmatch(payload.removesuffix(b"\0"))
        if found is None:
            raise RemoteProtocolError(
                "expected CMD=REGISTER ARG=<name> NONCE=<32 hex digits> PROOF=<64 hex digits>",
                Code.UNAUTHORIZED,
            )
        name, nonce = unescape(found[1].decode(errors="replace")), found[2].decode()
        key = keys.get(name, "")
        # Worked out for an unknown name too, so that the time taken does not tell names apart.
        expected = proof(key, "manager", name, self._nonce, nonce)
        if not (hmac.compare_digest(found[3], expected.encode()) and key):
            problem = "its key is wrong" if key else "no such inbound manager has a key"
            raise RemoteProtocolError(f"{excerpt(name)} is refused: {problem}", Code.UNAUTHORIZED)
        return name, f"SC=0 PROOF={proof(key, 'scheduler', name, self._nonce, nonce)}".encode()


class ManagerHandshake:
    """Give the first payload to `register`, send the result, and give the next to `confirm`."""

    def __init__(self, name: str, key: str, nonce: str | None = None) -> None:
        self._name = name
        self._key = key
        self._nonce = nonce or secrets.token_hex(16)
        self._expected = ""

    def register(self, payload: bytes) -> bytes:
        found = _HELLO.fullmatch(payload)
        if found is None:
            raise RemoteProtocolError("expected CMD=HELLO ARG=1 NONCE=<32 hex digits>")
        if found[1] != b"1":
            raise RemoteProtocolError(f"the scheduler speaks version {int(found[1])}, not 1")
        terms = (self._name, found[2].decode(), self._nonce)
        self._expected = f"SC=0 PROOF={proof(self._key, 'scheduler', *terms)}"
        return (
            f"CMD=REGISTER ARG={escape_word(self._name)} NONCE={self._nonce} "
            f"PROOF={proof(self._key, 'manager', *terms)}"
        ).encode()

    def confirm(self, payload: bytes) -> None:
        """Raises RemoteProtocolError unless the scheduler accepted us and has the key too."""
        if not self._expected:
            raise LocalProtocolError("register() must come before confirm()")
        if hmac.compare_digest(payload, self._expected.encode()):
            return
        reply = decode_reply(payload)
        if reply.ok:
            raise RemoteProtocolError("the scheduler does not have the key", Code.UNAUTHORIZED)
        raise RemoteProtocolError(f"the scheduler refused us: {excerpt(reply.text)}", reply.code)
