import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.transcripts import DATA
from wikibridge.protocol import frames
from wikibridge.protocol.envelope import Envelope, checksum, hide_checksums, parse_key, seal, unseal
from wikibridge.protocol.errors import Code, LocalProtocolError, RemoteProtocolError
from wikibridge.protocol.frames import FrameDecoder, encode_frame


@given(st.lists(st.binary(max_size=30)), st.integers(1, 50))
def test_frames_are_the_same_however_the_stream_is_cut(bodies, size):
    stream = b"".join(map(encode_frame, bodies))
    decoder, found = FrameDecoder(), []
    for at in range(0, len(stream), size):
        decoder.feed(stream[at : at + size])
        found += iter(decoder.next_frame, None)
    assert (found, decoder.pending) == (bodies, 0)


@pytest.mark.parametrize("header", [b"GETJOBS \n", b"00000001 ", b"+0000001\n", b"0000_001\n"])
def test_a_bad_header_is_refused(header):
    decoder = FrameDecoder()
    decoder.feed(header)
    with pytest.raises(RemoteProtocolError, match="8 digits and a newline"):
        decoder.next_frame()


def test_the_limit_is_applied_to_the_header_alone_and_can_change():
    decoder = FrameDecoder(limit=2)
    decoder.feed(b"00000002\nab00000003\nabc99999999\n")
    assert decoder.next_frame() == b"ab"
    decoder.limit = 3
    assert decoder.next_frame() == b"abc"
    with pytest.raises(RemoteProtocolError, match="99999999 bytes is over the limit of 3"):
        decoder.next_frame()


def test_a_body_that_the_header_cannot_express_is_not_written(monkeypatch):
    monkeypatch.setattr(frames, "MAX_FRAME", 3)
    with pytest.raises(LocalProtocolError):
        encode_frame(b"abcd")


def test_the_recorded_checksums():
    vectors = json.loads((DATA / "checksum-vectors.json").read_text())
    found = [checksum(one["text"].encode("latin-1"), parse_key(one["key"])) for one in vectors]
    assert found == [one["checksum"].encode() for one in vectors]
    assert len(found) == 20


@pytest.mark.parametrize(
    ("text", "key"),
    [
        *((spelling, 42) for spelling in ("42", "0x2a", "0X2A", "052", " +42", "4294967338")),
        *(("123abc", 123), ("secret", 0), ("089", 0), ("0x", 0), ("", 0), ("-1", 2**32 - 1)),
        *(("9" * 5000, 2**32 - 1), ("0x" + "f" * 17, 2**32 - 1)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_keys_are_read_as_c_reads_them(text, key):
    assert parse_key(text) == key


def test_an_envelope_is_written_as_slurm_accepts_it():
    assert seal(b"CMD=GETJOBS ARG=0:ALL", 42, 1798881531) == (
        b"CK=597f31edf41aad5e TS=1798881531 AUTH=root DT=CMD=GETJOBS ARG=0:ALL"
    )


def test_an_envelope_tells_who_signed_it_and_whether_a_nul_followed():
    assert unseal(seal(b"x", 1, 5, "maui") + b"\0", 1, 3605) == Envelope(b"x", 5, "maui", True)
    assert unseal(b"SC=0\0") == Envelope(b"SC=0", None, "", True)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (seal(b"x", 43, 5000), Code.UNAUTHORIZED),
        (seal(b"x", 42, 5000) + b"y", Code.UNAUTHORIZED),
        (b"SC=0", Code.UNAUTHORIZED),
        (seal(b"x", 42, 1399), Code.STALE),
        (seal(b"x", 42, 8601), Code.STALE),
        (b"CK=597f31edf41aad5e TS=soon AUTH=root DT=x", Code.MALFORMED),
        (b"CK=597f31edf41aad5e TS=5000 AUTH=root", Code.MALFORMED),
        (b"CK=", Code.MALFORMED),
    ],
)
def test_a_bad_envelope_is_refused_without_quoting_a_checksum(body, code):
    with pytest.raises(RemoteProtocolError) as caught:
        unseal(body, 42, 5000)
    assert caught.value.code == code
    assert "CK=" not in str(caught.value).replace("CK=<", "")


def test_a_user_with_a_space_cannot_sign():
    with pytest.raises(LocalProtocolError):
        seal(b"x", 42, 0, "two words")


def test_checksums_can_be_hidden():
    frame = encode_frame(seal(b"x", 42, 5))
    assert hide_checksums(frame) == b"00000039\nCK=xxxxxxxxxxxxxxxx TS=5 AUTH=root DT=x"
