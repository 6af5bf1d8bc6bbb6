"""Frames as people and scripts read them, and recordings of them."""

import codecs
import re
import time
from collections.abc import Iterator
from io import BufferedReader

import msgspec
from msgspec import Struct

from wikibridge.conformance.classic import is_signed
from wikibridge.conformance.evidence import conceal
from wikibridge.errors import WikibridgeError
from wikibridge.protocol import records, slurm_listing
from wikibridge.protocol.codec import decode_reply
from wikibridge.protocol.envelope import checksum, unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.frames import HEADER_SIZE, FrameDecoder
from wikibridge.text import printable

_PUSHES = (b"CMD=UPDATEJOBS ARG=", b"CMD=UPDATENODES ARG=")
_HIDDEN = b"x" * 16
UNSIGNED_HEAD = b"CK=%s TS=1000000000 AUTH=root DT=" % _HIDDEN
"""The head of an envelope for `sign_again` to fill in."""
_WIDEST_COLUMN = 32
_MOST_COLUMNS = 64


class Passage(Struct, frozen=True, omit_defaults=True):
    """One line of a recording."""

    frame: str
    """The bytes, header and all, each as the character of its number (Latin-1)."""
    at: float = 0
    connection: int = 0
    sender: str = ""
    """`client` is the end that dialled."""
    greeting: bool = False
    """`fuzz` sent it to an inbound manager in place of HELLO."""


class Record(Struct, frozen=True):
    id: str
    fields: dict[str, str]


class Decoded(Struct, omit_defaults=True):
    payload: str
    at: float = 0
    connection: int = 0
    sender: str = ""
    checksum: str = ""
    verified: bool | None = None
    """None if there is no key, or no checksum, to verify."""
    time: int | None = None
    user: str = ""
    command: str = ""
    code: int | None = None
    records: list[Record] | None = None
    problem: str = ""


def read_passages(source: BufferedReader) -> Iterator[Passage]:
    """Read a recording, or bare frames. Raises WikibridgeError."""
    if source.peek(3).startswith(codecs.BOM_UTF8):
        source.read(3)
    number = 0
    while first := source.read(1):
        if first in b" \t\r\n\0":  # An editor or `echo` leaves these between frames.
            continue
        number += 1
        try:
            if first == b"{":
                passage = msgspec.json.decode(first + source.readline(), type=Passage)
                passage.frame.encode("latin-1")
            else:
                passage = Passage(_read_frame(first, source).decode("latin-1"))
        except UnicodeError:
            raise WikibridgeError(f"frame {number}: its characters have been changed") from None
        except (RemoteProtocolError, msgspec.DecodeError) as error:
            cause = conceal(str(error).encode()).decode()
            hint = "; this JSON is not a recording" if first == b"{" else ""
            raise WikibridgeError(f"frame {number}: {cause}{hint}") from None
        yield passage


def _read_frame(first: bytes, source: BufferedReader) -> bytes:
    header = first + source.read(HEADER_SIZE - 1)
    if header.endswith(b"\r"):
        raise RemoteProtocolError("its header ends with CR, so its line ends were converted")
    decoder = FrameDecoder()
    decoder.feed(header.ljust(HEADER_SIZE))
    decoder.next_frame()
    body = source.read(int(header))
    if len(body) < int(header):
        raise RemoteProtocolError(f"it is cut short at {len(body)} of {int(header)} bytes")
    return header + body


def sign_again(frame: bytes, key: int, now: int | None = None) -> bytes:
    """Fill in a checksum that is hidden, and make the time stamp after it the present."""
    start = frame.find(b"CK=%s " % _HIDDEN)
    if start < 0:
        return frame
    head, text = frame[: start + 3], frame[start + 20 :]
    text = re.sub(rb"^TS=[0-9]{10} ", b"TS=%d " % (now or time.time()), text)
    length = int(frame[:8]) - 20 if re.match(rb"[0-9]{8}\nCK=", frame) else len(text)
    return head + checksum(text[:length].removesuffix(b"\0"), key) + b" " + text


def decode(passage: Passage, key: int | None = None, *, reveal: bool = False) -> Decoded:
    """Say all that can be said of a frame. Secrets are hidden unless `reveal`."""
    frame = passage.frame.encode("latin-1")
    visible = frame if reveal else conceal(frame)
    decoded = Decoded(_text(visible), passage.at, passage.connection, passage.sender)
    if not frame.startswith(b"%08d\n" % (len(frame) - HEADER_SIZE)):
        decoded.problem = "these bytes are not a frame"
        return decoded
    body = visible[HEADER_SIZE:]
    decoded.payload = _text(body)
    try:
        envelope = unseal(body)
        decoded.payload = _text(envelope.payload)
        if envelope.time is not None:
            decoded.checksum = _text(body[3:19])
            decoded.time, decoded.user = envelope.time, envelope.user
            if key is not None and not frame.startswith(_HIDDEN, HEADER_SIZE + 3):
                decoded.verified = is_signed(frame[HEADER_SIZE:], key)
        _decode_payload(envelope.payload, envelope.terminated, decoded)
    except RemoteProtocolError as error:
        decoded.problem = str(error)
    return decoded


def _decode_payload(payload: bytes, from_slurm: bool, decoded: Decoded) -> None:
    if payload.startswith(b"CMD="):
        decoded.command = _text(payload[len(b"CMD=") :].partition(b" ")[0])
        data = payload.partition(b" ARG=")[2] if payload.startswith(_PUSHES) else None
    else:
        reply = decode_reply(payload)
        decoded.code, data = reply.code, reply.data
    if data is not None and data.partition(b"#")[0].isdigit():
        decoded.records = [
            Record(records.record_id(raw), dict(records.record_fields(raw)))
            for raw in _split(data, from_slurm)
        ]


def _split(data: bytes, from_slurm: bool) -> list[bytes]:
    try:
        return records.split_listing(data)
    except RemoteProtocolError:
        if from_slurm:
            return slurm_listing.split_jobs(data)
        raise


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def lines(decoded: Decoded) -> Iterator[str]:
    """A line for the frame, and a table of its records."""
    words = [f"[{decoded.connection} {decoded.sender}]"] if decoded.sender else []
    if decoded.time is not None:
        verdict = {None: "", True: " (good)", False: " (WRONG)"}[decoded.verified]
        words.append(f"CK={decoded.checksum}{verdict} TS={decoded.time} AUTH={decoded.user}")
    payload = decoded.payload.partition("#")[0] if decoded.records else decoded.payload
    yield printable("  ".join([*words, payload]))
    if decoded.problem:
        yield f"  problem: {printable(decoded.problem)}"
    if decoded.records:
        yield from (f"  {line}" for line in _table(decoded.records))


def _table(listed: list[Record]) -> Iterator[str]:
    names = [*dict.fromkeys(name for record in listed for name in record.fields)]
    if len(names) > _MOST_COLUMNS:
        for record in listed:
            fields = (f"{name}={value}" for name, value in record.fields.items())
            yield printable("  ".join([record.id, *fields]))
        return
    cells = ([record.id, *(record.fields.get(name, "-") for name in names)] for record in listed)
    rows = [[*map(printable, row)] for row in (["ID", *names], *cells)]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
