"""Frames: eight decimal digits that give the body's length, a newline, and the body."""

from functools import lru_cache
from typing import Any

import construct

from wikibridge.protocol.errors import LocalProtocolError, RemoteProtocolError
from wikibridge.protocol.limits import MAX_FRAME

HEADER_SIZE = 9


def decimal(digits: Any, width: int = 1) -> Any:
    """Declare a number that is written in ASCII digits, with zeros in front up to `width`."""
    return construct.ExprAdapter(
        construct.ExprValidator(digits, lambda text, _: text.isdigit()),
        decoder=lambda text, _: int(text),
        encoder=lambda number, _: b"%0*d" % (width, number),
    )


HEADER = construct.Struct("length" / decimal(construct.Bytes(8), 8), construct.Const(b"\n"))


# A call into construct costs more than all the rest of a small frame, and lengths repeat.
@lru_cache(maxsize=1024)
def _build_header(length: int) -> bytes:
    return bytes(HEADER.build({"length": length}))


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> int:
    try:
        return int(HEADER.parse(header).length)
    except construct.ConstructError:
        raise RemoteProtocolError(
            f"a frame must begin with 8 digits and a newline, not {header!r}"
        ) from None


def encode_frame(body: bytes) -> bytes:
    if len(body) > MAX_FRAME:
        raise LocalProtocolError(f"a frame holds at most {MAX_FRAME} bytes, not {len(body)}")
    return _build_header(len(body)) + body


class FrameDecoder:
    """Finds the frames in a stream of bytes, however that is cut into pieces.

    `limit` is the largest body accepted, and may be changed between frames. Memory is taken
    only for bytes that have arrived. After an error the stream is beyond repair: close it.
    """

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self.limit = limit
        self._buffer = bytearray()
        self._length: int | None = None

    def feed(self, data: bytes | bytearray) -> None:
        self._buffer += data

    def next_frame(self) -> bytes | None:
        """Take the next body, or return None if it needs more bytes."""
        buffer, length = self._buffer, self._length
        if length is None:
            if len(buffer) < HEADER_SIZE:
                return None
            length = _parse_header(bytes(buffer[:HEADER_SIZE]))
            if length > self.limit:
                raise RemoteProtocolError(
                    f"a frame of {length} bytes is over the limit of {self.limit}"
                )
            self._length = length
        end = HEADER_SIZE + length
        if len(buffer) < end:
            return None
        body = bytes(memoryview(buffer)[HEADER_SIZE:end])
        del buffer[:end]
        self._length = None
        return body

    @property
    def pending(self) -> int:
        """Bytes fed but not yet returned. If the stream ends while some are, it was cut short."""
        return len(self._buffer)
