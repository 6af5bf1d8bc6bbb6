"""The recorded listings, against the truth in tests/data/pbs/README.md."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pbs import SERVER_DOWN, TorqueStandIn, read, recorded, watching
from wikibridge.adapters.base import ManagerError
from wikibridge.adapters.pbs.torque import Torque
from wikibridge.model import ClassLimits, JobState, NodeState, Request, Share

FAST, IB, BIGMEM = (frozenset({name}) for name in ("fast", "ib", "bigmem"))


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return trio.run(read, TorqueStandIn(tmp_path_factory.mktemp("torque")))


@pytest.fixture(scope="module")
def jobs(view):
    return {job_id.removesuffix(".localhost"): job for job_id, job in view.jobs.items()}


def test_nodes(view):
    facts = {
        n.name: (n.state, n.procs, n.free_procs, *sorted(n.features)) for n in view.nodes.values()
    }
    assert facts == {
        "node01": (NodeState.BUSY, 8, 0, "fast", "ib"),
        "node02": (NodeState.RUNNING, 8, 1, "fast", "ib"),
        "node03": (NodeState.RUNNING, 4, 2, "bigmem"),
        "node04": (NodeState.RUNNING, 4, 2, "gpu"),
        "node05": (NodeState.DOWN, 4, 4),
        "node06": (NodeState.DRAINING, 2, 1),
        "node07": (NodeState.BUSY, 4, 0, "fast"),
        "node08": (NodeState.DOWN, 4, 4, "ib"),
    }
    assert view.nodes["node06"].note == "draining: fan & <psu>"
    assert view.nodes["node05"].memory == 0
    node = view.nodes["node04"]
    assert (node.memory, node.free_swap, node.load, node.os) == (24102, 22392, 0.76, "linux")
    assert (node.gres, node.free_gres) == ((("gpus", 2),), (("gpus", 1),))
    assert node.classes == (("batch", 4), ("short", 4), ("fat", 4), ("closed", 4))


def test_states(jobs):
    ids = {
        state: " ".join(i for i, job in jobs.items() if job.state is state) for state in JobState
    }
    assert ids == {
        JobState.COMPLETED: "0 1",
        JobState.REMOVED: "2 3 4 8 33[1]",
        JobState.SUSPENDED: "5",
        JobState.RUNNING: "7 9 10 11 12 13 33[2]",
        JobState.HOLD: "25 26 27 33[4] 33[5]",
        JobState.IDLE: "6 14 15 16 17 18 19 20 21 22 23 24 28 29 30 31 32 33[3] 34",
    }


def test_a_job_that_pbs_must_not_start_says_why(jobs):
    assert {job_id: job.blocked for job_id, job in jobs.items() if job.blocked} == {
        "25": "held by its owner (release it with qrls)",
        "26": "has a PBS system hold (a manager can release it with qrls -h s)",
        "27": "waits for its dependency afterok:7.localhost",
        "29": "its queue closed is stopped",
        "32": "it is still in the routing queue parked, which is stopped",
        "33[4]": "waits for its array's slot limit",
        "33[5]": "waits for its array's slot limit",
    }
    assert jobs["28"].start_date == 1798890245


@pytest.mark.parametrize(
    ("job", "requests"),
    {
        "7": [
            Request(8, memory=512, task_group=4, features=(FAST,)),
            Request(2, memory=512, nodes=1, tasks_per_node=2),
        ],
        "10": [Request(3, memory=683, nodes=1, tasks_per_node=3)],
        "12": [Request(3)],
        "14": [Request()],
        "15": [Request(16, task_group=8, features=(IB,))],
        "16": [Request(1, 4, memory=1, swap=3200)],
        "17": [Request(3, hosts=(("node01", 2), ("node03", 1)))],
        "18": [Request(3)],
        "19": [Request(1, nodes=1, tasks_per_node=1, node_gres=(("gpus", 2),))],
        "21": [Request(features=(FAST,), gres=(("matlab", 2),), node_gres=(("matlab", 1),))],
        "22": [Request(2, 2, memory=1024)],
        "23": [Request(memory=8192, features=(BIGMEM,))],
        "24": [Request(2, memory=4096, nodes=1, tasks_per_node=2, features=(BIGMEM,))],
        "29": [Request()],
    }.items(),
)
def test_requests(jobs, job, requests):
    assert list(jobs[job].requests) == requests


def test_placements(jobs):
    assert jobs["7"].placement == (Share("node02", 4), Share("node01", 4), Share("node03", 2, 1))
    assert jobs["10"].placement == (Share("node01", 3),)
    assert jobs["12"].placement == (Share("node02", 2), Share("node06", 1))
    assert jobs["5"].placement == (Share("node03", 4),)


def test_owners_names_and_limits(jobs):
    job = jobs["7"]
    assert (job.user, job.group, job.account, job.job_class) == (
        "alice",
        "physics",
        "proj1",
        "batch",
    )
    assert (job.wclimit, job.queue_time, job.start_time) == (7200, 1798883044, 1798883044)
    assert (jobs["18"].group, jobs["32"].user, jobs["32"].group) == ("bio", "erin", "")
    assert (jobs["15"].wclimit, jobs["29"].wclimit) == (360_000, 0)
    assert (jobs["34"].name, jobs["34"].account) == ('a&b<c>"d"', "R&D café 日本")
    assert (jobs["7"].flags, jobs["9"].flags) == ({"RESTARTABLE"}, {"NOREQUEUE"})
    assert jobs["13"].node_access == "SINGLEJOB"


def test_extensions_come_from_x_and_from_resources(jobs):
    for job in jobs["20"], jobs["21"]:
        assert (job.qos, job.reservation, job.node_access) == ("high", "maint.0", "SINGLEJOB")
    assert jobs["21"].partitions == ("p1",)


def test_endings(jobs):
    assert [jobs[job].exit_code for job in "01234"] == [0, 7, -11, 271, None]
    assert (jobs["4"].start_time, jobs["4"].completion_time) == (0, 1798883037)


def test_a_rerun_job_has_neither_its_old_start_nor_an_exit_code(jobs):
    job = jobs["6"]
    assert (job.start_time, job.exit_code, job.attempts, jobs["7"].attempts) == (0, None, 1, 0)


def test_queue_limits(view):
    assert view.class_limits[1] == ClassLimits("short", priority=100)
    assert {(quota.name, quota.size) for quota in view.quotas} == {
        ("max_running in queue short", 10),
        ("max_user_run for user erin in queue short", 2),
    }
    assert [limits.name for limits in view.class_limits] == ["batch", "short", "fat", "closed"]


async def test_wrapped_queue_values(torque, view):
    torque.show(queues=recorded("torque/qstat-Q-f.txt").replace(b"= bigmem", b"= big\n\tmem"))
    assert (await read(torque)).jobs == view.jobs


async def test_no_jobs_is_an_empty_queue(idle):
    view = await read(idle)
    assert (view.jobs, view.nodes["node01"].state) == ({}, NodeState.IDLE)


async def test_an_array_parent_is_no_job(torque):
    torque.show(jobs=recorded("torque/qstat-x.xml"))
    jobs = (await read(torque)).jobs
    assert len(jobs) == 34 and not any("[" in job for job in jobs)


async def test_a_slot_lost_to_an_array_parent_is_not_free(idle):
    idle.change("nodes", "</ntype>", "</ntype><jobs>0/19[].localhost, 1/2.a-1,3,5-6/7.b</jobs>")
    assert (await read(idle)).nodes["node01"].free_procs == 3


async def test_several_documents(torque):
    torque.show(jobs=recorded("torque/qstat-x.two-ids.txt"))
    assert list((await read(torque)).jobs) == ["0.localhost", "1.localhost"]


async def test_odd_bytes_spoil_nothing(torque, view):
    odd = recorded("torque/qstat-x.not-well-formed.xml").partition(b"<Data>")[2]
    odd = odd.replace(b"<euser>", b"<Account_Name>caf\xe9\x1b[0m</Account_Name><euser>")
    torque.show(jobs=recorded("torque/qstat-x-t.xml").replace(b"</Data>\n", odd))
    jobs = (await read(torque)).jobs
    job = jobs.pop("35.localhost")
    assert (job.user, job.account, job.blocked) == ("alice", "caf\ufffd\ufffd[0m", "")
    assert jobs == view.jobs


@given(st.binary())
def test_any_account_leaves_the_other_attributes_alone(text):
    escaped = text.replace(b"&", b"&amp;").replace(b"<", b"&lt;").replace(b">", b"&gt;")
    listing = b"<Data><Job><Account_Name>%b</Account_Name><euser>bob</euser></Job></Data>" % escaped
    (record,) = Torque(None).split_jobs(listing)
    assert Torque(None).job_attributes(record)["euser"] == "bob"


async def test_a_record_that_cannot_be_read_is_blocked_alone(torque, view):
    async with watching(torque) as watcher:
        torque.change("jobs", "<Job_Name>wide", "<Job_Name><wide")
        torque.change("jobs", "<Job_Name>mpi", "<Job_Name><mpi")
        torque.change("nodes", "<np>2", "<np>two")
        report = await watcher.poll()
    (job,), (node,) = report.jobs, report.nodes
    assert (job.id, job.user, job.state) == ("15.localhost", "bob", JobState.HOLD)
    assert "cannot be read" in job.blocked
    assert (node.name, node.state) == ("node06", NodeState.UNKNOWN)
    assert watcher.view.jobs["7.localhost"] == view.jobs["7.localhost"]


@pytest.mark.parametrize("command", ["qstat", "pbsnodes"])
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (SERVER_DOWN, "Connection refused"),
        ("exit 0", "printed nothing"),
        ("echo Maintenance until noon; exit 0", "cannot be read"),
        ('[ "$1" = -x ] && { head -c 3000 jobs; exit 0; }', "not a whole XML document"),
    ],
)
async def test_a_failed_poll_is_not_an_empty_cluster(torque, command, script, cause):
    async with watching(torque) as watcher:
        torque.alter("14.localhost", Job_Name="renamed")
        torque.first(script, command)
        with pytest.raises(ManagerError, match=cause):
            await watcher.poll()
        torque.first("")
        report = await watcher.poll()
    assert [job.name for job in report.jobs] == ["renamed"]
    assert not (report.gone_jobs or report.gone_nodes)


async def test_only_changed_records_are_parsed(torque, monkeypatch):
    parsed, parse = [], Torque.job_attributes
    async with watching(torque) as watcher:
        monkeypatch.setattr(Torque, "job_attributes", lambda *a: parsed.append(a) or parse(*a))
        torque.change("jobs", "<Remaining>7183", "<Remaining>7100")
        torque.change("jobs", "<Job_Name>wide", "<Job_Name>wider")
        report = await watcher.poll()
    assert (len(parsed), [job.name for job in report.jobs]) == (1, ["wider"])


async def test_a_job_that_vanishes_is_gone(torque):
    async with watching(torque) as watcher:
        torque.show(jobs=recorded("torque/qstat-x.empty.xml"))
        assert len((await watcher.poll()).gone_jobs) == 39


async def test_a_change_of_queue_reaches_its_unchanged_jobs(torque):
    async with watching(torque) as watcher:
        torque.change("queues", "started = False", "started = True")
        assert [(job.id, job.blocked) for job in (await watcher.poll()).jobs] == [
            ("29.localhost", "")
        ]


@pytest.mark.parametrize(("enabled", "users"), [(False, 2), (True, 8)])
async def test_a_host_list_ties_a_queue_to_nodes_unless_it_guards_submission(idle, enabled, users):
    hosts = f"acl_hosts = node02,node01\n    acl_host_enable = {enabled}\n    Priority"
    idle.change("queues", "Priority", hosts)
    nodes = (await read(idle)).nodes.values()
    assert sum("short" in dict(node.classes) for node in nodes) == users


@pytest.mark.parametrize(
    ("old", "new", "state"),
    [
        ("<state>free", "<state>offline", NodeState.DRAINED),
        ("<state>free", "<state>busy", NodeState.BUSY),
        ("<state>free", "<state>state-unknown,down", NodeState.DOWN),
        ("<power_state>Running", "<power_state>Hibernate", NodeState.DOWN),
        ("opsys=", "message=ERROR: disk full,opsys=", NodeState.DOWN),
    ],
)
async def test_other_node_states(idle, old, new, state):
    idle.change("nodes", old, new)
    assert (await read(idle)).nodes["node01"].state is state
