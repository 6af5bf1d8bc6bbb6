"""The classic connection's envelope: `CK=<checksum> TS=<time> AUTH=<user> DT=<payload>`.

The checksum can be run backwards, so any signed frame gives away its key. No error raised
here quotes one.
"""

import binascii
import hmac
import re
from functools import lru_cache

import construct
from msgspec import Struct

from wikibridge.protocol.errors import Code, LocalProtocolError, RemoteProtocolError
from wikibridge.protocol.frames import decimal
from wikibridge.protocol.limits import MAX_CLOCK_SKEW

_WORD = construct.NullTerminated(construct.GreedyBytes, term=b" ")
HEAD = construct.Struct(
    construct.Const(b"CK="),
    "checksum" / construct.Bytes(16),
    construct.Const(b" TS="),
    "time" / decimal(_WORD),
    construct.Const(b"AUTH="),
    "user" / _WORD,
    construct.Const(b"DT="),
    construct.Terminated,
)

_CHECKSUM = slice(3, 19)
_SIGNED_FROM = 20
_BLANK = b"0" * 16
_MAX_HEAD = 320
_ROUNDS = (
    (0xCBA4E531, 0x12BE4590),
    (0x537158EB, 0xAB54CE58),
    (0x145CDC3C, 0x6954C7A6),
    (0x0D3FDEB2, 0x15A2CA46),
)
_32_BITS = 0xFFFFFFFF


class Envelope(Struct, frozen=True, gc=False):
    payload: bytes
    time: int | None = None
    """None if the body was a bare payload."""
    user: str = ""
    terminated: bool = False
    """The body ended with a NUL, as Slurm's do."""


def parse_key(text: str) -> int:
    """Read a key as Maui and Slurm do: C's `strtoul` in base 0, cut to 32 bits."""
    found = re.match(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]{1,21}))", text, re.ASCII)
    if found is None:
        return 0
    sign, hexadecimal, octal, plain = found.groups()
    number = int(hexadecimal, 16) if hexadecimal else int(octal, 8) if octal else int(plain)
    if number >> 64:
        return _32_BITS
    return (-number if sign == "-" else number) & _32_BITS


def checksum(signed: bytes | memoryview, key: int) -> bytes:
    """The 16 hex digits that sign the text from `TS=` to the end."""
    left, right = binascii.crc_hqx(signed, 0), key
    for first, second in _ROUNDS:
        mixed = right ^ first
        high, low = mixed >> 16, mixed & 0xFFFF
        square = (low * low + ~(high * high)) & _32_BITS
        turned = square >> 16 | (square & 0xFFFF) << 16
        left, right = right, left ^ ((turned ^ second) + low * high) & _32_BITS
    return b"%08x%08x" % (left, right)


# Apart from its checksum a head changes once a second, so construct runs about that often.
@lru_cache(maxsize=64)
def _build_stamp(time: int, user: str) -> bytes:
    head = bytes(HEAD.build({"checksum": _BLANK, "time": time, "user": user.encode()}))
    if " " in user or len(head) > _MAX_HEAD:
        raise LocalProtocolError(f"{user!r} cannot be the user of an envelope")
    return head[_SIGNED_FROM:]


@lru_cache(maxsize=64)
def _parse_stamp(stamp: bytes) -> tuple[int, str]:
    try:
        head = HEAD.parse(b"CK=" + _BLANK + stamp)
    except construct.ConstructError:
        raise RemoteProtocolError(
            "an envelope must read CK=<16 hex digits> TS=<time> AUTH=<user> DT=<payload>"
        ) from None
    return head.time, head.user.decode(errors="replace")


def seal(payload: bytes, key: int, now: int, user: str = "root") -> bytes:
    """Wrap a payload in a signed envelope, to be the body of a frame."""
    signed = _build_stamp(now, user) + payload
    # The reader drops one final NUL, which must not be the payload's own.
    end = b"\0" if payload.endswith(b"\0") else b""
    return b"".join((b"CK=", checksum(signed, key), b" ", signed, end))


def unseal(
    body: bytes, key: int | None = None, now: int | None = None, max_skew: int = MAX_CLOCK_SKEW
) -> Envelope:
    """Open a frame's body, checking its signature if given a key and its age if given a time.

    With no key, a body that has no envelope is its own payload.
    """
    terminated = body.endswith(b"\0")
    end = len(body) - terminated
    if not body.startswith(b"CK="):
        if key is not None:
            raise RemoteProtocolError("the message is not signed", Code.UNAUTHORIZED)
        return Envelope(body[:end], terminated=terminated)
    start = body.find(b" DT=", _CHECKSUM.stop, _MAX_HEAD) + len(b" DT=")
    time, user = _parse_stamp(body[_CHECKSUM.stop : start])
    if key is not None:
        expected = checksum(memoryview(body)[_SIGNED_FROM:end], key)
        if not hmac.compare_digest(body[_CHECKSUM], expected):
            raise RemoteProtocolError("the checksum is wrong: the keys differ", Code.UNAUTHORIZED)
    if now is not None and abs(time - now) > max_skew:
        raise RemoteProtocolError(
            f"the peer's clock is {time - now:+} s from ours; the limit is {max_skew}", Code.STALE
        )
    return Envelope(body[start:end], time, user, terminated)


def hide_checksums(data: bytes) -> bytes:
    """Blank the checksums in frames or bodies, keeping their length, so that they can be shown."""
    return re.sub(rb"(?<=CK=)[0-9a-fA-F]{1,16}", lambda found: b"x" * len(found[0]), data)
