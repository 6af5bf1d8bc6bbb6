"""Every recorded frame is read, unless it was recorded for being wrong."""

import pytest

from tests.support.transcripts import NAMES, transcript
from wikibridge.protocol import codec
from wikibridge.protocol.dialects import WIKI, WIKI2, recognise
from wikibridge.protocol.envelope import parse_key, unseal
from wikibridge.protocol.errors import RemoteProtocolError
from wikibridge.protocol.frames import FrameDecoder
from wikibridge.protocol.jobs import format_job, parse_job
from wikibridge.protocol.messages import GetJobs, GetNodes, WillRun

FRAMED = [name for name in NAMES if name != "wiki2-events"]
BAD_ENVELOPES = {"bad-header", "no-envelope", "wrong-key", "stale-timestamp", "future-timestamp"}
BAD_REQUESTS = {
    *("unknown-command", "no-cmd", "getjobs-no-arg", "getjobs-bad-arg", "start-no-tasklist"),
    *("start-lacks-tasklist", "start-bad-range", "cancel-bad-type", "signal-no-value"),
    *("notify-no-msg", "initialize-bad", "initialize-no-arg"),
}


def body_of(frame):
    decoder = FrameDecoder()
    decoder.feed(frame)
    body = decoder.next_frame()
    assert decoder.pending == 0
    return body


def open_request(exchange):
    """With the checks of a server that has the recorded key, at the time of its reply."""
    if not exchange.key:
        return unseal(body_of(exchange.request)).payload
    now = unseal(body_of(exchange.reply)).time if exchange.reply else None
    return unseal(body_of(exchange.request), parse_key(exchange.key), now, 300).payload


def understood(name):
    for exchange in transcript(name):
        if exchange.name not in BAD_ENVELOPES | BAD_REQUESTS and exchange.reply:
            reply = codec.decode_reply(unseal(body_of(exchange.reply)).payload)
            if reply.ok:
                yield exchange, codec.decode_request(open_request(exchange)), reply


@pytest.mark.parametrize("name", FRAMED)
def test_frames_envelopes_and_messages(name):
    for exchange in transcript(name):
        if exchange.name in BAD_ENVELOPES:
            with pytest.raises(RemoteProtocolError):
                open_request(exchange)
        elif exchange.name in BAD_REQUESTS:
            payload = open_request(exchange)
            with pytest.raises(RemoteProtocolError):
                codec.decode_request(payload)
        else:
            request = codec.decode_request(open_request(exchange))
            assert codec.decode_request(codec.encode(request)) == request
        if exchange.reply:
            envelope = unseal(body_of(exchange.reply), parse_key(exchange.key))
            assert envelope.terminated
            assert codec.encode(codec.decode_reply(envelope.payload)) == envelope.payload


@pytest.mark.parametrize("name", FRAMED)
def test_every_record_is_read_in_the_dialect_that_is_recognised(name):
    dialect = WIKI2 if "wiki2" in name else WIKI
    nodes = b"1#n1:STATE=Idle;CMEMORY=1;CDISK=0;CPROC=1;"
    for exchange, request, reply in understood(name):
        if isinstance(request, GetNodes):
            found = [*map(dialect.parse_nodes, dialect.split_nodes(reply.data))]
            assert len(found) == int(reply.data.partition(b"#")[0])
            if request == GetNodes():
                nodes = reply.data
        elif isinstance(request, GetJobs) and exchange.name != "all":
            jobs = [*map(dialect.parse_job, dialect.split_jobs(reply.data))]
            assert [parse_job(format_job(job)) for job in jobs] == jobs
            if request.since == 0:
                assert all(job.user in ("alice", "bob") and not job.blocked for job in jobs)
            if request == GetJobs() and jobs:
                assert recognise(nodes, reply.data) == (dialect, True)
        elif isinstance(request, WillRun):
            assert codec.encode_start_info(codec.decode_start_info(reply.data)) == reply.data
