"""Bytes from the wire, made safe to show."""

import re

from wikibridge.protocol.envelope import hide_checksums
from wikibridge.text import printable

SHOWN = 400
_MARGIN = 100
_QUOTED = 60
# A checksum in a broken envelope gives the key away too, and a proof lets one test guesses at it.
_OTHER_SECRETS = re.compile(rb"(?i)(?<=PROOF=)[0-9a-f]{16,64}|[0-9a-f]{8,16}(?=\W{0,2}TS=)")
# A wrong format can part its halves, as with a sign, a `0x` or spaces in place of zeros.
_MISFORMED_CHECKSUM = re.compile(rb"(?<=CK=)[0-9a-fA-FxX ,:+-]{1,40}(?=TS=)")


def conceal(data: bytes) -> bytes:
    """Blank checksums and proofs, keeping their length."""
    data = _MISFORMED_CHECKSUM.sub(lambda found: re.sub(rb"\w", b"x", found[0]), data)
    return _OTHER_SECRETS.sub(lambda found: b"x" * len(found[0]), hide_checksums(data))


def as_text(data: bytes) -> str:
    return printable(data.decode(errors="backslashreplace"))


def quoted(text: str) -> str:
    """The start of a manager's text, for a message. Its backslashes are those on the wire."""
    return f"'{text[:_QUOTED]}'" + "..." * (len(text) > _QUOTED)


def shown_text(message: object) -> str:
    """`shown` for a message, which may quote what a manager sent."""
    return shown(str(message).encode(errors="replace"))


def shown(data: bytes) -> str:
    """The start and the end of some bytes, with no secret and nothing that a terminal obeys."""
    if len(data) <= SHOWN:
        return as_text(conceal(data))
    # Concealed before it is cut, since half a checksum would not be recognised.
    start = conceal(data[: SHOWN + _MARGIN])[: SHOWN - _MARGIN]
    end = conceal(data[-2 * _MARGIN :])[-_MARGIN:]
    return f"{as_text(start)} [...] {as_text(end)}"
