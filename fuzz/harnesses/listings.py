"""Host ranges, and listings of nodes and jobs in each dialect."""

from contextlib import suppress

from fuzz.harnesses import slurm
from wikibridge.model import Job, Node
from wikibridge.protocol import hosts, limits
from wikibridge.protocol.dialects import SPEC, STANDARD, WIKI, WIKI2, Dialect, recognise
from wikibridge.protocol.errors import RecordError, RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS
from wikibridge.protocol.jobs import format_job, parse_job
from wikibridge.protocol.nodes import format_node, parse_node
from wikibridge.protocol.records import join_listing, merge_records, record_id
from wikibridge.protocol.slurm_jobs import AMBIGUOUS

WORTH_WRITING = 2000
"""Writing a longer task list back would only slow the search."""


def check_hosts(data: bytes) -> None:
    text = data.decode(errors="replace")
    try:
        names = hosts.expand_hosts(text, WORTH_WRITING)
    except RemoteProtocolError as error:
        assert str(error).isprintable()
    else:
        assert len(names) <= WORTH_WRITING
        assert all(0 < len(name) <= limits.MAX_ID_LENGTH for name in names)
        assert hosts.expand_hosts(hosts.compress_hosts(names)) == names
    try:
        tasks = hosts.parse_task_list(text)
    except RemoteProtocolError:
        return
    total = sum(count for _, count in tasks)
    assert len(tasks) <= limits.MAX_HOSTS and total <= limits.MAX_COUNT
    if total <= WORTH_WRITING:
        assert hosts.parse_task_list(hosts.format_task_list(tasks)) == tasks


def _check_job(job: Job) -> None:
    assert 0 < job.procs <= limits.MAX_COUNT
    assert 0 <= job.wclimit <= limits.MAX_DURATION
    assert all(share.request < len(job.requests) for share in job.placement)
    listed = [share.tasks for share in job.placement]
    listed += [tasks for request in job.requests for _, tasks in request.hosts]
    if sum(listed) <= WORTH_WRITING:
        written = format_job(job)
        assert STANDARD.split_jobs(join_listing([written, written])) == [written, written]
        assert parse_job(written) == job


def _check_nodes(nodes: list[Node]) -> None:
    for node in nodes[:3]:
        assert 0 <= node.procs <= limits.MAX_COUNT and node.speed > 0
        assert parse_node(format_node(node)) == node


def _check_listing(dialect: Dialect, data: bytes) -> list[bytes]:
    """Try the input as a listing and as one record. Return the records that were tried."""
    records = [data]
    for split in (dialect.split_nodes, dialect.split_jobs):
        with suppress(RemoteProtocolError):
            records += split(data)[:3]
    for record in dict.fromkeys(records):
        try:
            nodes = dialect.parse_nodes(record)
        except RecordError as error:
            assert str(error).isprintable()
        else:
            _check_nodes(nodes)
        try:
            job = dialect.parse_job(record)
        except RecordError as error:
            assert str(error).isprintable()
        else:
            _check_job(job)
    return records


def check_records(data: bytes) -> None:
    records = _check_listing(SPEC if len(data) % 4 == 0 else STANDARD, data)
    for table in (JOB_FIELDS, NODE_FIELDS):
        try:
            merged = merge_records(records[0], records[-1], table)
        except RecordError:
            continue
        assert record_id(merged) == record_id(records[-1])


def _check_slurm(dialect: Dialect, data: bytes) -> None:
    _check_listing(dialect, data)
    recognise(data, data)
    # No text may lose a job, invent one, or change an owner, a size or a limit.
    texts = (*data.split(b"\0")[:4], b"", b"", b"")[:4]
    records = {job: slurm.pending_job(dialect, job, b"", b"", b"", b"") for job in "123"}
    records["2"] = slurm.pending_job(dialect, "2", *texts)
    assert slurm.list_jobs(dialect, records) == list(records.values())
    listing = join_listing([records["2"], records["3"]])
    assert recognise(b"1#n1:STATE=Idle;CMEMORY=1;CDISK=0;CPROC=1;", listing) == (dialect, True)
    plain, job = dialect.parse_job(records["1"]), dialect.parse_job(records["2"])
    assert (job.id, job.state, job.user, job.group) == ("2", "Idle", "alice", "physics")
    if job.blocked:
        assert (dialect, job.blocked) == (WIKI, AMBIGUOUS) and b"UPDATETIME=" in data
    else:
        assert (job.requests, job.wclimit, job.queue_time) == (plain.requests, 600, 7)
        assert (job.job_class, job.partitions) == (plain.job_class, plain.partitions)


def check_wiki(data: bytes) -> None:
    _check_slurm(WIKI, data)


def check_wiki2(data: bytes) -> None:
    _check_slurm(WIKI2, data)
