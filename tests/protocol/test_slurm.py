"""What Slurm's recorded replies mean, checked against how the jobs were submitted."""

import pytest
from msgspec.structs import replace

from tests.support.transcripts import exchange
from wikibridge.model import (
    Bound,
    Cancel,
    JobState,
    Node,
    NodeState,
    Request,
    Resume,
    Share,
    Suspend,
)
from wikibridge.protocol.dialects import SPEC, STANDARD, WIKI, WIKI2, dialect_named, recognise
from wikibridge.protocol.errors import LocalProtocolError, RecordError, RemoteProtocolError
from wikibridge.protocol.limits import MAX_HOSTS, MAX_SIZE
from wikibridge.protocol.messages import GetJobs, GetNodes, Modify
from wikibridge.protocol.slurm_jobs import INCOMPLETE
from wikibridge.protocol.slurm_nodes import read_gres

ON_WIKI, ON_WIKI2 = "wiki-consres", "wiki2-hf0-consres"


def dialect_of(transcript):
    return WIKI2 if "wiki2" in transcript else WIKI


def jobs_in(transcript, name):
    dialect = dialect_of(transcript)
    records = dialect.split_jobs(exchange(transcript, name).listing)
    return {int(job.id): job for job in map(dialect.parse_job, records)}


def nodes_in(transcript, name):
    dialect = dialect_of(transcript)
    records = dialect.split_nodes(exchange(transcript, name).listing)
    return {node.name: node for record in records for node in dialect.parse_nodes(record)}


def features(*names):
    return (frozenset(names),)


SUBMITTED = {
    "plain": (2, Request()),
    "-N 3 -n 6": (3, Request(tasks=6, nodes=3, more_nodes=3)),
    "-n 2 -c 4": (4, Request(tasks=2, procs=4)),
    "-N 2 --ntasks-per-node=3": (5, Request(tasks=6, nodes=2, more_nodes=2, tasks_per_node=3)),
    "-N 2 --ntasks-per-node=2 -c 2": (6, Request(4, 2, nodes=2, more_nodes=2, tasks_per_node=2)),
    "-n 2 --mem=3000 --tmp=500": (
        7,
        Request(tasks=2, node_memory=3000, bounds=(Bound("disk", ">=", 500),)),
    ),
    "-C amd&bigmem": (9, Request(features=features("amd", "bigmem"))),
    "-N 2 -C bigmem*1": (11, Request(2, nodes=2, more_nodes=2, features=features("bigmem"))),
    "-N 3 -w n02,n03": (
        12,
        Request(3, nodes=3, more_nodes=3, hosts=(("n02", 1), ("n03", 1)), other_hosts=True),
    ),
    "-N 2-4": (22, Request(tasks=2, nodes=2, more_nodes=4)),
    "-n 8": (24, Request(tasks=8)),
}


@pytest.mark.parametrize("options", SUBMITTED)
def test_a_pending_job_asks_for_what_was_submitted(options):
    job, request = SUBMITTED[options]
    assert jobs_in(ON_WIKI2, "getjobs-pending")[job].requests == (request,)
    # sched/wiki shows no maximum.
    unbounded = replace(request, more_nodes=request.more_nodes and MAX_HOSTS)
    assert jobs_in(ON_WIKI, "getjobs-pending")[job].requests == (unbounded,)


def test_what_only_sched_wiki_shows():
    jobs = jobs_in(ON_WIKI, "getjobs-pending")
    assert jobs[8].requests == (Request(tasks=2, procs=2, memory=2000),)
    assert (jobs[21].partitions, jobs[21].job_class) == (("gpu",), "")
    assert (jobs[18].user, jobs[18].group, jobs[18].account) == ("bob", "chem", "proj42")


def test_what_only_sched_wiki2_shows():
    jobs = jobs_in(ON_WIKI2, "getjobs-pending")
    assert jobs[8].requests == (Request(tasks=2, procs=2, node_memory=1000),)
    assert jobs[13].requests[0].excluded_hosts == {"n01", "n02", "n03", "n05"}
    assert (jobs[21].job_class, jobs[21].requests[0].node_gres) == ("gpu", (("gpu", 2),))
    assert [number for number, job in jobs.items() if job.node_access == "SINGLEJOB"] == [19]
    assert [number for number, job in jobs.items() if "RESTARTABLE" not in job.flags] == [25]
    assert (jobs[2].name, jobs[2].wclimit, jobs[20].wclimit) == ("plain", 600, 31536000)
    assert jobs[14].start_date - jobs[14].queue_time == 3600
    assert "INTERACTIVE" in jobs_in("wiki2-memory-holds", "getjobs-interactive")[21].flags


def test_dependencies_are_never_the_schedulers_to_enforce():
    jobs = jobs_in("wiki2-memory-holds", "getjobs-dependent")
    assert "DEPEND=afterany:2" in dict(jobs[17].extra)["COMMENT"]
    assert not any(job.depends or job.node_access for job in jobs.values())


@pytest.mark.parametrize("transcript", [ON_WIKI, ON_WIKI2])
def test_started_and_ending_jobs(transcript):
    running = jobs_in(transcript, "getjobs-running")
    assert running[3].placement == (Share("n02", 3), Share("n03", 2), Share("n04", 1))
    assert (running[4].placement, running[4].procs) == ((Share("n05", 1), Share("n06", 1)), 8)
    exclusive = jobs_in(transcript, "getjobs-running-2")[19]
    assert (exclusive.placement, exclusive.node_access) == ((Share("n03", 1, 0, 4),), "SINGLEJOB")
    suspended = jobs_in(transcript, "getjobs-suspended")[2]
    assert (suspended.state, suspended.suspended_for) == (JobState.SUSPENDED, 2)
    leaving = jobs_in(transcript, "getjobs-completing")[27]
    assert (leaving.state, leaving.placement) == (JobState.RUNNING, ())
    assert leaving.completion_time == 1798881440
    failed = jobs_in(transcript, "getjobs-finished")[26]
    expected = {ON_WIKI: ("Removed", None), ON_WIKI2: ("Completed", 3)}
    assert (failed.state, failed.exit_code) == expected[transcript]


def test_ranges_in_task_lists_and_host_lists():
    running = jobs_in("wiki2-hf1-consres", "getjobs-running")
    assert running[7].placement == (Share("n07", 4), Share("n08", 4), Share("n09", 2))
    (request,) = jobs_in("wiki2-hf1-consres", "getjobs-pending")[5].requests
    assert [name for name, _ in request.hosts] == ["n02", "n03", "n05"]
    assert request.excluded_hosts == {"n01", "n07", "n08"}


def test_an_exclusive_job_on_two_nodes_holds_both_whole():
    listing = exchange(ON_WIKI, "getjobs-running").listing
    record = next(one for one in WIKI.split_jobs(listing) if one.startswith(b"4:"))
    job = WIKI.parse_job(record.replace(b"TASKS=2", b"TASKS=4"))
    assert (job.node_access, job.placement) == ("SINGLEJOB", (Share("n05", 1), Share("n06", 1)))


@pytest.mark.parametrize("transcript", [ON_WIKI, ON_WIKI2])
def test_unknown_ids_are_left_out_and_partial_records_never_start(transcript):
    assert list(jobs_in(transcript, "getjobs-known-and-unknown")) == [2]
    assert jobs_in(transcript, "getjobs-incremental-quiet")[2].blocked == INCOMPLETE
    assert jobs_in(transcript, "getjobs-incremental-changed")[2].blocked == INCOMPLETE


def test_nodes():
    plain = Node("n12", NodeState.DRAINING, 8, 16000, 20000, features=frozenset({"amd"}))
    assert nodes_in(ON_WIKI, "getnodes-full")["n12"] == plain
    assert nodes_in(ON_WIKI2, "getnodes-full")["n12"] == replace(
        plain,
        state=NodeState.DRAINED,
        gres=(("gpu", 2),),
        classes=(("gpu", 8),),
        note="bad DIMM; ticket #4711: don t use, temp= high  (slot 3)",
    )
    assert nodes_in("wiki2-hf2-linear", "getnodes-full") == nodes_in(ON_WIKI2, "getnodes-full")


def test_a_reason_may_end_with_a_backslash_and_unknown_means_unheard_from():
    data = b'2#a:STATE=Unknown;CPULOAD=0.5;CAT="#b:STATE=Idle;\\";CPROC=2;#b:STATE=Down;'
    first, second = (WIKI2.parse_nodes(record)[0] for record in WIKI2.split_nodes(data))
    assert first == Node("a", NodeState.UNKNOWN, 2, load=0.5, note="#b:STATE=Idle;\\")
    assert second.state is NodeState.DOWN


def test_generic_resources():
    assert dict(read_gres("gpu:tesla:2,gpu:k80,mic,bw:4K,x:0,(null),tape:no_consume:1")) == {
        "gpu": 3,
        "gpu:tesla": 2,
        "gpu:k80": 1,
        "mic": 1,
        "bw": 4096,
        "tape": MAX_SIZE,
    }


@pytest.mark.parametrize("dialect", [WIKI, WIKI2])
def test_what_slurm_would_not_write_is_refused(dialect):
    for record in (b"x", b"1:STATE=Idle;TASKS=1;"):
        with pytest.raises(RecordError):
            dialect.parse_job(record)
    for record in (b"x", b"n[1-999999999]:STATE=Idle;"):
        with pytest.raises(RecordError):
            dialect.parse_nodes(record)
    for split in (dialect.split_jobs, dialect.split_nodes):
        with pytest.raises(RemoteProtocolError, match="announces 2 records and holds 1"):
            split(b"2#1:STATE=Idle;")


BARE_NODE = b"1#n1:STATE=Idle;CMEMORY=1;CDISK=0;CPROC=1;"


@pytest.mark.parametrize(
    ("nodes", "jobs", "terminated", "expected"),
    [
        (b"0#", b"0#", True, (STANDARD, False)),
        (b"1#n1:STATE=Idle;CPROC=4;CMEMORY=4000;", b"0#", True, (STANDARD, True)),
        (BARE_NODE, b"0#", False, (STANDARD, False)),
        (BARE_NODE, b"0#", True, (WIKI, False)),
        (BARE_NODE, b"1#a.1:STATE=Idle;", True, (STANDARD, True)),
        (BARE_NODE, b"1#1:STATE=Idle;UPDATETIME=1;WCLIMIT=6;TASKS=1;", True, (STANDARD, True)),
        (exchange(ON_WIKI, "getnodes-full").listing, b"0#", True, (WIKI, False)),
        (exchange(ON_WIKI2, "getnodes-full").listing, b"0#", False, (WIKI2, False)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_recognition_without_a_job_of_slurms(nodes, jobs, terminated, expected):
    assert recognise(nodes, jobs, terminated) == expected


def test_a_dialect_can_be_named():
    assert [dialect_named(name) for name in ("WIKI2", "spec")] == [WIKI2, SPEC]
    with pytest.raises(LocalProtocolError, match="standard, spec, wiki, wiki2"):
        dialect_named("moab")


@pytest.mark.parametrize(
    ("message", "harms"),
    [
        (Suspend("1"), [WIKI, WIKI2]),
        (Resume("1"), [WIKI, WIKI2]),
        (GetNodes(0, ("n1",)), [WIKI]),
        (Modify("1", (("HOSTLIST", "n1"),)), [WIKI]),
        (Modify("1", (("COMMENT", "see HOSTLIST=n1"),)), [WIKI]),
        (Modify("1", (("HOSTLIST", "n1"), ("BANK", "a"))), []),
        (GetNodes(), []),
        (GetJobs(0, ("9",)), []),
        (Cancel("1"), []),
    ],
)
def test_requests_that_hang_or_kill_slurm(message, harms):
    assert [dialect for dialect in (STANDARD, WIKI, WIKI2) if dialect.hazard(message)] == harms
