"""Requests and job attributes that the recorded listing lacks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wikibridge.adapters.pbs.jobs import read_job
from wikibridge.adapters.pbs.placement import place, usage
from wikibridge.adapters.pbs.queues import read_queue
from wikibridge.adapters.pbs.site import PbsSite
from wikibridge.adapters.pbs.torque import Torque
from wikibridge.adapters.pbs.values import size
from wikibridge.model import Bound, Job, JobState, Request, Share

NOW = 10_000
A, B = frozenset("a"), frozenset("b")
GPU = (("gpus", 1),)


def job(resources="", site=None, queue=None, **attributes):
    wanted = (item.split("=", 1) for item in resources.split(",") if item)
    attributes |= {f"Resource_List.{name}": value for name, value in wanted}
    queues = {"q": read_queue("q", {"started": "True"} | (queue or {}), {})}
    site = PbsSite(queues=queues, node_names=frozenset({"n1", "n2"}), **site or {})
    return read_job(
        "1.s", {"job_state": "Q", "queue": "q"} | attributes, Torque(None), site, NOW
    ).job


@pytest.mark.parametrize(
    ("resources", "requests"),
    {
        "nodes=4:ppn=1": [Request(4)],
        "nodes=a:ppn=2": [Request(2, nodes=1, tasks_per_node=2, features=(A,))],
        "nodes=1:n1:ppn=2": [Request(2, hosts=(("n1", 2),))],
        "nodes=n1+n1:ppn=2": [Request(3, hosts=(("n1", 3),))],
        "nodes=2+n1": [Request(1, hosts=(("n1", 1),)), Request(2, task_group=1)],
        "nodes=2:ppn=4": [Request(8, task_group=4)],
        "nodes=n1:gpus=1+n2": [
            Request(1, hosts=(("n1", 1),), node_gres=GPU),
            Request(1, hosts=(("n2", 1),)),
        ],
        "nodes=2:gpus=1:shared": [Request(2, nodes=2, tasks_per_node=1, node_gres=GPU)],
        "nodes=1:shared": [Request(features=(frozenset({"shared"}),))],
        "procs=3,nodes=2,mem=5gb": [Request(2, memory=1024), Request(3, memory=1024)],
        "procs=0": [Request()],
        "ncpus=4,pmem=1gb": [Request(1, 4, memory=4096)],
        "ncpus=1,nodes=2": [Request(2)],
        "ncpus=2,gres=gpus:1": [Request(1, 2, node_gres=GPU)],
        "procs=2,mem=1gb,pmem=1gb": [Request(2, memory=1024)],
        "gres=x:2+y+3+z": [Request(gres=(("x", 2), ("y", 3), ("z", 1)))],
        "feature=a:b": [Request(features=(A | B,))],
        "feature=a|b": [Request(features=(A, B))],
        "host=n2": [Request(hosts=(("n2", 1),))],
        "select=2:ncpus=2": [Request(4, task_group=2)],
        "arch=arm,opsys=linux": [Request(arch="arm", os="linux")],
    }.items(),
)
def test_requests(resources, requests):
    assert (list(job(resources).requests), job(resources).blocked) == (requests, "")


def test_node_match_policies():
    assert job("nodes=3", {"exact_nodes": True}).requests == (
        Request(3, nodes=3, tasks_per_node=1),
    )
    assert job("nodes=1:ppn=2", {"exact_procs": True}).requests[0].bounds == (
        Bound("procs", "==", 2),
    )


def test_disk_counts_only_where_moms_report_it():
    assert job("file=1gb").requests[0].disk == 0
    assert job("file=1gb", {"reports_disk": True}).requests[0].disk == 1024


@pytest.mark.parametrize(
    ("text", "amount"), [("1000", 1000), ("1000b", 1000), ("2GB", 2 << 30), ("100mw", 800 << 20)]
)
def test_sizes(text, amount):
    assert size(text) == amount


@pytest.mark.parametrize(
    ("resources", "attributes", "cause"),
    [
        ("nodes=1:mics=1", {}, "mics= is not supported"),
        ("nodes=1:ppn=0", {}, "no processors"),
        ("procs=99999999999", {}, "above the limit"),
        ("nodes=4000:ppn=4000", {}, "above the limit"),
        ("mem=99999999pb", {}, "above the limit"),
        ("", {"x": "NACCESSPOLICY:MINE"}, "NACCESSPOLICY"),
        (
            "",
            {"req_information.task_count.0": "1", "req_information.socket.0": "1"},
            "without place",
        ),
        ("procs=9", {"queue": {"resources_max.ncpus": "8"}}, "9 processors, and queue q allows 8"),
        ("nodes=3,nodect=3", {"queue": {"resources_max.nodect": "2"}}, "queue q allows 2"),
        ("", {"Hold_Types": "uo"}, "held by its owner (release it with qrls); held by a PBS op"),
        ("", {"job_state": "T"}, "moving"),
    ],
)
def test_causes_of_blocking(resources, attributes, cause):
    assert cause in job(resources, **attributes).blocked


@given(
    st.sampled_from(["nodes", "procs", "ncpus", "mem", "gres", "feature", "host", "walltime"]),
    st.lists(st.sampled_from([*"012:+=#|a²", "n1", "ppn=", "gpus=", "gb"])).map("".join),
    st.sampled_from("QR"),
)
def test_no_request_spoils_a_job_record(name, text, state):
    read = job(f"{name}={text}", job_state=state, exec_host="n1/0-2")
    assert read.procs >= 1
    assert state == "Q" or usage(read, read.placement)["n1"]["procs"] == 3


def test_cpu_time_stands_in_for_a_missing_walltime():
    assert job("procs=4,cput=01:00:00").wclimit == 900


def test_queue_time_outlasts_a_hold_unless_the_site_counts_from_eligibility():
    assert job(qtime="5", etime="9").queue_time == 5
    assert job(qtime="5", etime="9").eligible_time == 0
    released = job("", {"counts_from_eligible": True}, qtime="5", etime="9")
    assert (released.queue_time, released.eligible_time) == (5, 9)


def test_time_spent_suspended_is_told_from_lag_in_the_walltime_used():
    def suspended_for(changed, used):
        times = {"start_time": "9000", "mtime": changed, "resources_used.walltime": used}
        return job(job_state="R", **times).suspended_for

    assert suspended_for("9001", "00:15:00") == 0
    assert suspended_for("9700", "00:06:40") == 600


def test_an_exiting_job_keeps_its_processors():
    exiting = job(job_state="E", exec_host="n1/0")
    assert (exiting.state, exiting.placement) == (JobState.RUNNING, (Share("n1", 1),))


def test_a_stale_exec_host_means_nothing():
    waiting = job(exec_host="n1/3")
    assert (waiting.placement, waiting.requests) == ((), (Request(),))


def test_a_job_deleted_after_a_rerun_did_not_succeed():
    assert job(job_state="C", exit_status="0", start_time="5").state is JobState.REMOVED


def test_a_job_run_by_hand_on_other_processors_is_booked_as_it_runs():
    running = job("ncpus=4", job_state="R", exec_host="n1/0+n2/0+n2/1")
    assert running.placement == (Share("n1", 1, procs=1), Share("n2", 1, procs=2))


@given(
    st.lists(
        st.builds(Request, st.integers(1, 9), st.integers(1, 4), tasks_per_node=st.integers(0, 4)),
        min_size=1,
        max_size=3,
    ),
    st.dictionaries(st.sampled_from("abcd"), st.integers(1, 12), min_size=1),
)
def test_every_processor_is_booked(requests, allocation):
    taken = usage(Job("1", requests=tuple(requests)), place(requests, allocation))
    assert {node: amounts["procs"] for node, amounts in taken.items()} == allocation


@pytest.mark.parametrize(
    ("given_id", "own_id", "meant"),
    [
        ("200", "7.head.example.org", "200.head.example.org"),
        ("200[3].head", "7.head.example.org", "200[3].head.example.org"),
        ("200.head.example.org", "7.head", "200.head"),
        ("200.head", "7", "200"),
        ("200.header", "7.head", "200.header"),
    ],
)
def test_a_dependency_may_name_a_job_as_the_commands_allow(given_id, own_id, meant):
    attributes = {"job_state": "Q", "x": f"DEPEND:afterok:{given_id}"}
    (dependency,) = read_job(own_id, attributes, Torque(None), PbsSite(), NOW).job.depends
    assert dependency.job == meant


def test_a_job_that_no_mom_has_accepted_is_not_running():
    sent = job(job_state="R", substate="40", exec_host="n1/0", start_count="1")
    assert (sent.state, sent.attempts, sent.placement) == (JobState.HOLD, 0, ())
