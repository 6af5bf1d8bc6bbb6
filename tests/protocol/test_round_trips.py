"""Whatever is written is read back the same, with any text in any value."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import fields

from wikibridge.conformance import strategies
from wikibridge.model import Job, Node, Outcome, Request, Status
from wikibridge.protocol import codec, hosts
from wikibridge.protocol.envelope import seal, unseal
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS, Place
from wikibridge.protocol.frames import FrameDecoder, encode_frame
from wikibridge.protocol.jobs import format_job, parse_job
from wikibridge.protocol.messages import UpdateJobs, UpdateNodes, outcome_of, reply_for
from wikibridge.protocol.nodes import format_node, parse_node
from wikibridge.protocol.records import record_id, update_time


def across_the_wire(message):
    decoder = FrameDecoder()
    decoder.feed(encode_frame(seal(codec.encode(message), 42, 1000)))
    return unseal(decoder.next_frame(), 42, 1000).payload


@settings(max_examples=500)
@given(strategies.requests())
def test_requests(request_):
    assert codec.decode_request(across_the_wire(request_)) == request_


@given(strategies.replies())
def test_replies(reply):
    assert codec.decode_from_manager(across_the_wire(reply)) == reply


@settings(max_examples=80)
@given(st.lists(strategies.jobs(), max_size=2))
def test_jobs(jobs):
    push = UpdateJobs(tuple(format_job(job, 77) for job in jobs))
    records = codec.decode_from_manager(across_the_wire(push)).records
    assert [parse_job(record) for record in records] == jobs
    assert [(record_id(one), update_time(one)) for one in records] == [(j.id, 77) for j in jobs]


@given(st.lists(strategies.nodes(), max_size=2))
def test_nodes(nodes):
    push = UpdateNodes(tuple(map(format_node, nodes)))
    records = codec.decode_from_manager(across_the_wire(push)).records
    assert [parse_node(record) for record in records] == nodes


@given(st.lists(strategies.names() | st.from_regex(r"[ab][0-9]{1,3}", fullmatch=True)))
def test_host_ranges(names):
    assert hosts.expand_hosts(hosts.compress_hosts(names)) == names


@given(st.dictionaries(strategies.names() | st.just("max_run for 7 in q:1"), st.integers(0, 9999)))
def test_quotas_named_in_words(quotas):
    job = Job("1", quotas=tuple(quotas.items()))
    assert parse_job(format_job(job)) == job


def test_outcomes():
    outcomes = [Outcome(status, "why") for status in Status if status is not Status.DONE]
    for outcome in (*outcomes, Outcome(Status.DONE), Outcome(Status.REFUSED, "busy", True)):
        assert outcome_of(codec.decode_reply(codec.encode(reply_for(outcome)))) == outcome


def test_every_attribute_of_the_model_has_a_field():
    def attributes(struct):
        return {field.name for field in fields(struct)}

    of_requests = {field.attribute for field in JOB_FIELDS if field.place is Place.REQUEST}
    of_jobs = {field.attribute for field in JOB_FIELDS if field.place is not Place.REQUEST}
    assert attributes(Request) == of_requests
    assert attributes(Job) - of_jobs == {"id", "requests", "class_slots"}
    assert attributes(Node) - {field.attribute for field in NODE_FIELDS} == {"name", "extra"}
