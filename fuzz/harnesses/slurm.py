"""A stand-in for the part of Slurm that describes jobs, given the text that users chose."""

from collections.abc import Mapping

from wikibridge.protocol.dialects import WIKI2, AmbiguousListingError, Dialect
from wikibridge.protocol.messages import GetJobs
from wikibridge.protocol.records import join_listing
from wikibridge.protocol.slurm_listing import IDS_ONLY, untangle

_RUN = b"UPDATETIME=9;WCLIMIT=600;TASKS=2;NODES=1;DPROCS=3;QUEUETIME=7;STARTTIME=0;"


def pending_job(
    dialect: Dialect, job: str, directory: bytes, comment: bytes, name: bytes, account: bytes
) -> bytes:
    """The record of alice's job of 2 tasks of 3 CPUs and 100 MB a node, for 600 seconds."""
    if dialect is WIKI2:
        parts = [
            b'MAXNODES=0;IWD="/%s";' % directory.partition(b'"')[0],
            _RUN + b'RCLASS="batch";RMEM=100;RDISK=0;',
            b'COMMENT="NACCESSPOLICY:shared?JOBFLAGS:RESTARTABLE%s";'
            % (comment and b"?" + comment),
            account and b'ACCOUNT="%s";' % account.lower(),
            b'NAME="%s";' % name.partition(b'"')[0],
        ]
    else:
        parts = [
            b"IWD=/%s;" % directory,
            _RUN + b"PARTITIONMASK=batch;RMEM=100;RDISK=0;",
            account and b"ACCOUNT=%s;" % account.lower(),
            comment and b"COMMENT=%s;" % comment,
        ]
    start = b"%s:STATE=Idle;STARTDATE=7;" % job.encode()
    return b"".join((start, *parts, b"UNAME=alice;GNAME=physics;"))


def answer(records: Mapping[str, bytes], query: GetJobs) -> bytes:
    if query == IDS_ONLY:
        return join_listing([b"%s:STATE=Idle;" % job.encode() for job in records])
    return join_listing([records.get(job, b"(null)") for job in query.ids or records])


def list_jobs(dialect: Dialect, records: Mapping[str, bytes]) -> list[bytes]:
    """Poll as an adapter does, asking again where the listing is ambiguous."""
    data = answer(records, GetJobs())
    try:
        return dialect.split_jobs(data)
    except AmbiguousListingError:
        conversation = untangle(data)
    try:
        query = next(conversation)
        while True:
            query = conversation.send(answer(records, query))
    except StopIteration as end:
        return list(end.value)
