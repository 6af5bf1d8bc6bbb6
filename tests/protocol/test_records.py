import pytest
from msgspec.structs import replace

from wikibridge.model import Bound, Dependency, Job, JobState, Node, NodeState, Request, Share
from wikibridge.protocol import records
from wikibridge.protocol.dialects import SPEC, STANDARD
from wikibridge.protocol.errors import RecordError, RemoteProtocolError
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS
from wikibridge.protocol.jobs import format_job, parse_job
from wikibridge.protocol.nodes import format_node, parse_node


def job_with(fields):
    return parse_job(f"1:STATE=Idle;{fields}".encode())


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"0", []),
        (b"0#", []),
        (b"2#a:X=1;#b:X=2#\n", [b"a:X=1;", b"b:X=2"]),
        (rb"2#a:X=\#\#;#b\#:X=\#", [rb"a:X=\#\#;", rb"b\#:X=\#"]),
        (rb"2#a:X=\\#b:X=\\\#c", [rb"a:X=\\", rb"b:X=\\\#c"]),
        (b"2#a:X=run #3;Y=1;#b:X=2;", [b"a:X=run #3;Y=1;", b"b:X=2;"]),
        (b"2#garbage#b:X=2;", [b"garbage", b"b:X=2;"]),
    ],
)
def test_listings_are_split_at_unescaped_marks(data, expected):
    assert records.split_listing(data) == expected


@pytest.mark.parametrize("data", [b"", b"x#a:X=1", b"-1#", b"2#a:X=1;", b"1#a:X=1;#b:X=1;"])
def test_a_listing_with_a_wrong_count_is_refused_whole(data):
    with pytest.raises(RemoteProtocolError, match=r"count|announces"):
        records.split_listing(data)


def test_a_standard_job():
    record = (
        b"nebo.1:UPDATETIME=5;STATE=Running;WCLIMIT=3600;TASKS=3;NODES=2;QUEUETIME=1;STARTTIME=2;"
        b"UNAME=alice;GNAME=users;ACCOUNT=[NONE];QOS=0;RCLASS=[batch:2];RFEATURES=ib:gpu;DPROCS=2;"
        b"RMEM=512;RMEMCMP==;RDISK=0;DMEM=100;HOSTLIST=n1:n1:n3;TASKLIST=n1:n3:n1;"
        b"PARTITIONMASK=east:west;IWD=C\\:\\\\a\\;b;COLOUR=red; \n"
    )
    request = Request(
        tasks=3,
        procs=2,
        memory=100,
        nodes=2,
        features=(frozenset({"ib", "gpu"}),),
        bounds=(Bound("memory", "==", 512),),
        hosts=(("n1", 2), ("n3", 1)),
    )
    assert parse_job(record) == Job(
        *("nebo.1", JobState.RUNNING, "alice", "users", 3600, 1, (request,)),
        job_class="batch",
        class_slots=2,
        partitions=("east", "west"),
        start_time=2,
        placement=(Share("n1", 2), Share("n3", 1)),
        extra=(("IWD", "C:\\a;b"), ("COLOUR", "red")),
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("state=cancelled", {"state": JobState.REMOVED}),
        ("STATE=UserHold", {"state": JobState.HOLD}),
        ("WCLIMIT=1:00:00", {"wclimit": 3600}),
        ("COMPLETIONTIME=9", {"completion_time": 9}),
        ("RCLASS=batch", {"job_class": "batch"}),
        ("RCLASS=[batch\\:2]", {"job_class": "batch", "class_slots": 2}),
        ("TASKLIST=n1\\:n2", {"placement": (Share("n1", 1), Share("n2", 1))}),
        ("RESERVATION=r", {"reservation": "r"}),
        ("RESACCESS=r:s", {"reservation": "r"}),
        ("RESACCESS=r:FREE", {}),
        ("NAME=x", {"name": "x"}),
        ("DEPEND=7", {"depends": (Dependency("afterok", "7"),)}),
        ("DEPEND=after:7:8", {"depends": (Dependency("after", "7"), Dependency("after", "8"))}),
        ("COMMENT=QOS:high", {"qos": "high", "extra": (("COMMENT", "QOS:high"),)}),
        ("R1.UNAME=x", {"extra": (("R1.UNAME", "x"),)}),
    ],
)
def test_job_fields(fields, expected):
    assert job_with(fields) == Job("1", **expected)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("TASKS=12;NODES=1", [Request(tasks=12)]),
        ("TASKS=12;NODES=1;ONENODE=TRUE", [Request(tasks=12, nodes=1)]),
        ("NODES=3;TASKPERNODE=2", [Request(tasks=6, nodes=3, tasks_per_node=2)]),
        ("HOSTLIST=n1*2", [Request(tasks=2, hosts=(("n1", 2),))]),
        ("TASKS=0;DPROCS=0", [Request()]),
        ("DGRES=gpu:2,tape", [Request(gres=(("gpu", 2), ("tape", 1)))]),
        ("COMMENT=GRES:gpu@2", [Request(gres=(("gpu", 2),))]),
        ("TASKS=2;R1.TASKS=3;R1.DMEM=5", [Request(tasks=2), Request(tasks=3, memory=5)]),
    ],
)
def test_request_fields(fields, expected):
    assert job_with(fields).requests == tuple(expected)


def test_jobs_of_one_shape_share_their_requests():
    assert job_with("TASKS=2;UNAME=a").requests is job_with("TASKS=2;UNAME=b").requests


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ("TASKS=many", "TASKS='many' is not a whole number"),
        ("TASKS=-1", "not between 0 and 4194304"),
        ("TASKS=٣", "not a whole number"),
        ("DMEM=" + "9" * 5000, "not between"),
        ("TASKS=4194304;DPROCS=2", "more than 4194304 processors"),
        ("WCLIMIT=9999999999", "not between"),
        ("WCLIMIT=1:xx", "WCLIMIT='1:xx' is not seconds or"),
        ("UPROCS=nan", "not between"),
        ("UPROCS=some", "not a number"),
        ("STATE=Sleepy", "not one of Idle, Hold"),
        ("TASKLIST=n[1-999999999]", "more than 131072 hosts"),
        ("DEPEND=before:1", "not one of after"),
        ("RBOUNDS=memory", "not a list like"),
        ("SHARES=n1,1,1,0,0", "a request that it does not have"),
        ("R2.TASKS=1", "without a gap"),
        ("R99999.TASKS=1", "more than 16384 requests"),
        ("then step 2", "is not FIELD=value"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_job_names_itself_and_its_fault(fields, problem):
    with pytest.raises(RecordError, match=problem) as caught:
        job_with(fields)
    assert caught.value.record_id == "1"


def test_many_requests_cannot_multiply_the_limit_on_hosts():
    with pytest.raises(RecordError, match="more than 262144 hosts"):
        job_with(";".join(f"{at}EXCLUDE_HOSTLIST=n[1-90000]" for at in ("", "R1.", "R2.")))


@pytest.mark.parametrize(
    "record", [b"", b"garbage", b":STATE=Idle", b"\xff:STATE=Idle", b"x" * 256 + b":A2=Idle", b"1:"]
)
def test_a_job_needs_an_id_and_a_state(record):
    with pytest.raises(RecordError):
        parse_job(record)


def test_bytes_that_are_not_utf8_spoil_only_their_value():
    assert parse_job(b"1:STATE=Idle;JOBNAME=caf\xe9;UNAME=bob") == Job(
        "1", name="caf\ufffd", user="bob"
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("CPROC=4", {"state": NodeState.DOWN, "procs": 4}),
        ("STATE=Unknown", {}),
        ("STATE=Drain", {"state": NodeState.DRAINING}),
        ("STATE=Idle;APROC=-2;SPEED=0;MAXTASK=1", {"free_procs": 0, "max_tasks": 1}),
        ("STATE=Idle;CRES=MATLAB,6:COMPILER,100", {"gres": (("MATLAB", 6), ("COMPILER", 100))}),
        ("STATE=Idle;CRES=a:6,b,a", {"gres": (("a", 7), ("b", 1))}),
        ("STATE=Idle;CCLASS=[a:5][b:3];ACLASS=[a:0]", {"classes": (("a", 5), ("b", 3))}),
        ("STATE=Idle;FEATURE=[ib][gpu]", {"features": frozenset({"ib", "gpu"})}),
        ("STATE=Idle;FRAME=2;RACK=7", {"extra": (("FRAME", "2"), ("RACK", "7"))}),
    ],
)
def test_node_fields(fields, expected):
    assert parse_node(f"n1:{fields}".encode()) == Node("n1", **expected)


def test_a_bad_node_names_itself_and_its_fault():
    with pytest.raises(RecordError, match="CPROC='four'") as caught:
        parse_node(b"n1:STATE=Idle;CPROC=four;")
    assert caught.value.record_id == "n1"


def test_field_numbers_follow_maui_unless_the_specification_is_asked_for():
    job, node = b"1:A2=Idle;A4=2;A39=2;A46=x;A99=y", b"n1:A2=Idle;A11=4;A18=ib"
    assert STANDARD.parse_job(job) == Job(
        "1", name="x", requests=(Request(tasks=2, tasks_per_node=2),), extra=(("A99", "y"),)
    )
    assert SPEC.parse_job(job) == Job(
        "1", qos="2", requests=(Request(tasks=2),), extra=(("A46", "x"), ("A99", "y"))
    )
    assert STANDARD.parse_nodes(node) == [Node("n1", procs=4, classes=(("ib", 1),))]
    assert SPEC.parse_nodes(node) == [Node("n1", procs=4, features=frozenset({"ib"}))]


@pytest.mark.parametrize(("table", "spec", "maui"), [(NODE_FIELDS, 27, 26), (JOB_FIELDS, 45, 53)])
def test_the_table_has_every_numbered_field_once(table, spec, maui):
    assert sorted(field.spec for field in table if field.spec) == [*range(1, spec + 1)]
    assert sorted(field.maui for field in table if field.maui) == [*range(1, maui + 1)]


@pytest.mark.parametrize("table", [NODE_FIELDS, JOB_FIELDS])
def test_maui_mistakes_no_extension_for_a_field_of_its_own(table):
    extensions = [field.name for field in table if not field.maui]
    assert not [name for name in extensions if name.startswith(table.standard_names)]


def test_what_maui_would_misread_is_written_another_way():
    job = Job("1", name="x;UNAME=root", extra=(("NODESET", "a"), ("COMMENT", "QOS:high")))
    assert format_job(job).endswith(rb"JOBNAME=x\;UNAME\=root;X.NODESET=a;X.COMMENT=QOS\:high;")
    node = Node("n1", NodeState.UNKNOWN, 4, classes=(("batch", 4),), free_procs=1)
    assert format_node(node, 5) == (
        b"n1:STATE=Down;SILENT=TRUE;UPDATETIME=5;CPROC=4;ACLASS=[batch:1];APROC=1;CCLASS=[batch:4];"
    )


def test_a_plain_comment_and_the_qos_named_zero_survive():
    job = Job("1", qos="0", extra=(("COMMENT", "second try"),))
    assert b";COMMENT=second try;" in format_job(job)
    assert parse_job(format_job(job)) == job


def test_raw_fields_and_update_times():
    record = rb"a\:b:X=\;UPDATETIME=1;A1=22;"
    assert records.record_fields(record) == [("X", ";UPDATETIME=1"), ("A1", "22")]
    assert (records.record_id(record), records.update_time(record)) == ("a:b", 22)
    assert records.update_time(b"a:STATE=Idle;") == 0


RUNNING = Job("1", JobState.RUNNING, "bob", start_time=5, placement=(Share("n1", 1, procs=4),))


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (b"1:A2=Suspended;", replace(RUNNING, state=JobState.SUSPENDED)),
        (b"1:TASKLIST=n2;", replace(RUNNING, placement=(Share("n2", 1),))),
        (b"1:STATE=Idle;", Job("1", user="bob")),
        (format_job(Job("1", JobState.RUNNING)), Job("1", JobState.RUNNING)),
    ],
)
def test_a_partial_record_is_merged_and_a_whole_one_replaces(update, expected):
    assert parse_job(records.merge_records(format_job(RUNNING), update, JOB_FIELDS)) == expected


def test_a_node_keeps_its_size_through_a_partial_record():
    merged = records.merge_records(b"n1:STATE=Idle;CPROC=4;", b"n1:STATE=Down;", NODE_FIELDS)
    assert parse_node(merged) == Node("n1", NodeState.DOWN, 4)
