"""Frames, the envelope with the message inside it, and the handshake."""

from collections.abc import Iterable
from contextlib import suppress

from wikibridge.model import Start
from wikibridge.protocol import codec
from wikibridge.protocol.envelope import hide_checksums, parse_key, seal, unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.frames import HEADER_SIZE, FrameDecoder, encode_frame
from wikibridge.protocol.handshake import ManagerHandshake, SchedulerHandshake

FRAME_LIMIT = 2000
KEY = "a key of sixteen characters"
SCHEDULER_NONCE, MANAGER_NONCE = "0123456789abcdef" * 2, "fedcba9876543210" * 2


def _decode(pieces: Iterable[bytes]) -> tuple[list[bytes], int | str]:
    """The frames, and then either the bytes left over or the error."""
    decoder, frames = FrameDecoder(FRAME_LIMIT), []
    try:
        for piece in pieces:
            decoder.feed(piece)
            while (frame := decoder.next_frame()) is not None:
                frames.append(frame)
            assert decoder.pending < HEADER_SIZE + FRAME_LIMIT
    except RemoteProtocolError as error:
        return frames, str(error)
    return frames, decoder.pending


def check_frames(data: bytes) -> None:
    whole = frames, end = _decode([data])
    for size in (1, 7):
        assert _decode(data[at : at + size] for at in range(0, len(data), size)) == whole
    written = b"".join(map(encode_frame, frames))
    assert data.startswith(written)
    assert isinstance(end, str) or len(written) + end == len(data)


def check_envelope(data: bytes) -> None:
    key = parse_key(data[:40].decode(errors="replace"))
    assert 0 <= key < 2**32
    body = seal(data, key, 1000)
    assert unseal(body, key, 1000).payload == data
    assert body[:19] not in hide_checksums(body)
    with suppress(RemoteProtocolError):
        unseal(body, key ^ 1)
        raise AssertionError("another key opened it")
    with suppress(RemoteProtocolError):
        signed = unseal(data, 42, 1798881531)
        assert signed == unseal(data)
    with suppress(RemoteProtocolError):
        data = unseal(data).payload
    _check_request(data)
    _check_reply(data)


def _check_request(payload: bytes) -> None:
    try:
        request = codec.decode_request(payload)
    except RemoteProtocolError as error:
        assert str(error).isprintable()
        return
    if not isinstance(request, Start) or sum(one.tasks for one in request.placement) < 10_000:
        assert codec.decode_request(codec.encode(request)) == request


def _check_reply(payload: bytes) -> None:
    try:
        message = codec.decode_from_manager(payload)
        info = codec.decode_start_info(getattr(message, "data", None) or b"")
    except RemoteProtocolError as error:
        assert str(error).isprintable()
    else:
        assert codec.decode_start_info(codec.encode_start_info(info)) == info
    try:
        reply = codec.decode_reply(payload)
    except RemoteProtocolError:
        return
    assert codec.decode_reply(codec.encode(reply)) == reply


def check_handshake(data: bytes) -> None:
    """Only the holder of the key gets past either end, whatever its name."""
    scheduler = SchedulerHandshake(SCHEDULER_NONCE)
    manager = ManagerHandshake("base", KEY, MANAGER_NONCE)
    registration = manager.register(scheduler.hello())
    _, welcome = scheduler.admit(registration, {"base": KEY})
    with suppress(RemoteProtocolError):
        assert scheduler.admit(data, {"base": KEY}) == ("base", welcome)
        assert data.replace(b"\\", b"") == registration
    with suppress(RemoteProtocolError):
        manager.confirm(data)
        assert data == welcome
    with suppress(RemoteProtocolError):
        manager.register(data)
        assert data.startswith(b"CMD=HELLO ARG=1 NONCE=")
    if name := data.decode(errors="replace"):
        named = ManagerHandshake(name, KEY, MANAGER_NONCE)
        admitted, welcome = scheduler.admit(named.register(scheduler.hello()), {name: KEY})
        named.confirm(welcome)
        assert admitted == name
