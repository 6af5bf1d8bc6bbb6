"""Messages to payloads and back."""

import re

from wikibridge.protocol import requests
from wikibridge.protocol.errors import RemoteProtocolError, excerpt
from wikibridge.protocol.hosts import compress_hosts, expand_hosts
from wikibridge.protocol.messages import (
    Message,
    Reply,
    Request,
    StartInfo,
    UpdateJobs,
    UpdateNodes,
)
from wikibridge.protocol.records import join_listing, split_listing

# The specification's own examples have a `;` after the code, and a listing with no code.
_REPLY = re.compile(rb"\s*+(?:SC=([+-]?[0-9]{1,9})(?:[\s;]++|\Z))?(ARG=|RESPONSE=)?")
_PUSH_NODES = b"CMD=UPDATENODES ARG="
_PUSH_JOBS = b"CMD=UPDATEJOBS ARG="
_START_INFO = re.compile(
    r"STARTINFO=([^\s:]++) TASKS=([0-9]{1,9}) STARTTIME=([0-9]{1,11}) NODES=(\S*+)"
    r"(?: PREEMPT=(\S*+))?\s*+"
)
_OLD_START_INFO = re.compile(r"STARTINFO=([^\s:]++):([0-9]{1,9})@([0-9]{1,11}),(\S*+)\s*+")
_CANNOT_RUN = b"Jobs not runable on selected nodes"


def encode(message: Message) -> bytes:
    """The payload of any message. Raises LocalProtocolError."""
    if isinstance(message, Reply):
        if message.data is not None:
            return b"SC=%d ARG=%s" % (message.code, message.data)
        return b"SC=%d RESPONSE=%s" % (message.code, message.text.encode(errors="replace"))
    if isinstance(message, UpdateJobs):
        return _PUSH_JOBS + join_listing(message.records)
    if isinstance(message, UpdateNodes):
        return _PUSH_NODES + join_listing(message.records)
    return requests.write_request(message).encode(errors="replace")


def decode_request(payload: bytes) -> Request:
    """Read what a scheduler sent. The `code` of the error suits the reply that refuses it."""
    return requests.read_request(payload.decode(errors="replace"))


def decode_reply(payload: bytes) -> Reply:
    found = _REPLY.match(payload)
    code, keyword = found.groups() if found else (None, None)
    if found is None or (code is None and keyword != b"ARG="):
        raise RemoteProtocolError(f"a reply must begin with SC=<code>, not {excerpt(payload)}")
    rest = payload[found.end() :]
    if keyword == b"ARG=":
        return Reply(int(code or 0), "", rest)
    return Reply(int(code or 0), rest.decode(errors="replace"))


def decode_from_manager(payload: bytes) -> Reply | UpdateNodes | UpdateJobs:
    """Read what a manager sent on the inbound connection, where it may also push."""
    if payload.startswith(_PUSH_JOBS):
        return UpdateJobs(tuple(split_listing(payload[len(_PUSH_JOBS) :])))
    if payload.startswith(_PUSH_NODES):
        return UpdateNodes(tuple(split_listing(payload[len(_PUSH_NODES) :])))
    return decode_reply(payload)


def listing_of(reply: Reply) -> bytes:
    """The listing that answers a query. Anything else raises: it is not an empty cluster."""
    if not reply.ok:
        raise RemoteProtocolError(
            f"the query failed with status {reply.code}: {excerpt(reply.text)}", reply.code
        )
    if reply.data is None:
        raise RemoteProtocolError(f"the reply {excerpt(reply.text)} holds no listing")
    return reply.data


def encode_start_info(info: StartInfo | None) -> bytes:
    """The `data` of the reply to WillRun; None means that the job cannot run there."""
    if info is None:
        return _CANNOT_RUN
    nodes = compress_hosts(info.nodes)
    if info.old_form:
        text = f"STARTINFO={info.job}:{info.procs}@{info.start_time},{nodes}"
    else:
        text = f"STARTINFO={info.job} TASKS={info.procs} STARTTIME={info.start_time} NODES={nodes}"
        text += f" PREEMPT={','.join(info.preempt)}" if info.preempt else ""
    return text.encode(errors="replace")


def decode_start_info(data: bytes) -> StartInfo | None:
    if data.startswith(_CANNOT_RUN):
        return None
    text = data.decode(errors="replace")
    new = _START_INFO.fullmatch(text)
    found = new or _OLD_START_INFO.fullmatch(text)
    if found is None:
        raise RemoteProtocolError(f"{excerpt(data)} is no answer to JOBWILLRUN")
    preempt = tuple(new[5].split(",")) if new and new[5] else ()
    nodes = tuple(expand_hosts(found[4]))
    return StartInfo(found[1], int(found[2]), int(found[3]), nodes, preempt, old_form=not new)
