"""The fake manager and the strategies, used as other people would."""

from hypothesis import given, settings

from tests.support.conform import KEY
from tests.support.daemon import DaemonProcess
from wikibridge.conformance import strategies
from wikibridge.conformance.fake import FakeManager, Fault
from wikibridge.conformance.fake_cluster import FakeCluster
from wikibridge.conformance.findings import Findings
from wikibridge.conformance.listings import ListingChecker
from wikibridge.model import Job, JobState, Node
from wikibridge.protocol.codec import decode_from_manager, decode_reply, encode
from wikibridge.protocol.dialects import STANDARD
from wikibridge.protocol.fields import JOB_FIELDS, NODE_FIELDS


def test_a_scheduler_can_be_tested_against_the_fake(tmp_path):
    jobs = [Job(name, user="alice", wclimit=60) for name in "ab"]
    with FakeManager([Node("n1")], jobs, KEY) as manager:
        manager.script("STARTJOB", Fault(hang_up=True), times=1)
        config = f"RMCFG[rm] TYPE=WIKI HOST=127.0.0.1 PORT={manager.port}\nRMPOLLINTERVAL 1\n"
        with DaemonProcess(tmp_path, config, f'CLIENTCFG[RM:rm] CSKEY="{KEY}"\n') as daemon:
            daemon.until(lambda: manager.cluster.jobs["a"].state is JobState.RUNNING)
            manager.cluster.finish("a")
            daemon.until(lambda: manager.cluster.jobs["b"].state is JobState.RUNNING)
    assert not manager.cluster.refused


def test_the_fake_refuses_what_a_scheduler_must_not_ask():
    nodes = ["n1:STATE=Idle;CPROC=1;", "n2:STATE=Down;"]
    cluster = FakeCluster(nodes, ["1:STATE=Idle;", "2:STATE=Idle;"])
    starts = [
        "1 TASKLIST=n1:n1",
        "1 TASKLIST=n2",
        "1 TASKLIST=n1",
        "1 TASKLIST=n1",
        "2 TASKLIST=n1",
    ]
    for start in starts:
        cluster.answer(f"CMD=STARTJOB ARG={start}".encode())
    assert cluster.refused == [
        "job 1 has 1 tasks",
        "node n2 is not in service",
        "job 1 is Running",
        "job 2 overcommits n1",
    ]
    cluster.answer(b"CMD=REQUEUEJOB ARG=1")
    assert decode_reply(cluster.answer(b"CMD=STARTJOB ARG=2 TASKLIST=n1")).ok


@settings(max_examples=15)
@given(strategies.pushes())
def test_pushes_survive_the_wire(push):
    assert decode_from_manager(encode(push)) == push


@settings(max_examples=50)
@given(strategies.node_records(), strategies.job_records())
def test_whatever_an_agent_writes_passes_the_checks_of_records(node, job):
    findings = Findings()
    checker = ListingChecker(STANDARD, findings)
    checker.read_records(NODE_FIELDS, [node], b"")
    checker.read_records(JOB_FIELDS, [job], b"")
    assert set(findings.report("", "").failed()) <= {"field.user"}
