"""What Slurm's listings are taken to mean."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.slurm.recorded import RECORDING, SHAPES, RecordedSlurm
from wikibridge.adapters.slurm.features import UnsupportedError, read_features
from wikibridge.adapters.slurm.gres import UNCOUNTED, read_gres
from wikibridge.model import Bound, JobState, NodeSet, NodeState, Request, Share

X86, FAST = frozenset({"x86"}), frozenset({"fast"})
REQUESTS = {
    "plain": Request(memory=100),
    "tasks": Request(6, memory=100),
    "cpus": Request(2, 2, memory=200),
    "range": Request(6, 2, node_memory=500, nodes=1, more_nodes=3),
    "nodes": Request(2, memory=100, nodes=2),
    "one-node": Request(3, memory=100, nodes=1),
    "bare-range": Request(2, 2, memory=200, tasks_per_node=1),
    "per-node": Request(6, memory=200, tasks_per_node=3),
    "mincpus": Request(1, 3, memory=300),
    "overcommit": Request(memory=100),
    "all-memory": Request(all_memory=True),
    "hosts": Request(
        2, memory=100, nodes=2, hosts=(("n1", 1), ("n2", 1)), excluded_hosts=frozenset({"n4"})
    ),
    "more-hosts": Request(6, memory=100, hosts=(("n1", 1),), other_hosts=True),
    "features": Request(memory=100, features=(X86 | FAST,)),
    "either": Request(2, memory=100, nodes=2, features=(X86, FAST)),
    "gres": Request(2, memory=100, nodes=2, node_gres=(("widget", 2),)),
}


async def read(slurm):
    report = await slurm.adapter().poll()
    return {job.name: job for job in report.jobs}, {node.name: node for node in report.nodes}


async def read_job(base="plain", shape="22.05", **fields):
    slurm = RecordedSlurm(shape).only(base)
    slurm.records[base] |= fields
    return (await read(slurm))[0][base]


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_recorded_cluster(shape):
    slurm = RecordedSlurm(shape)
    report = await slurm.adapter().poll()
    jobs = {job.name: job for job in report.jobs}
    assert {name: jobs[name].requests[0] for name in REQUESTS} == REQUESTS
    assert all((jobs[name].state, jobs[name].blocked) == (JobState.IDLE, "") for name in REQUESTS)

    plain = jobs["plain"]
    assert (plain.user, plain.group, plain.job_class) == ("alice", "alice", "main")
    assert (plain.wclimit, jobs["tasks"].wclimit) == (0, 600)
    assert (plain.flags, jobs["once"].flags) == ({"RESTARTABLE"}, set())
    assert jobs["exclusive"].node_access == "SINGLEJOB"
    assert jobs["exclusive-user"].node_access == "SINGLEUSER"
    assert jobs["either"].node_set == NodeSet("ONEOF", "FEATURE", ("x86", "fast"))
    assert jobs["later"].end_date - jobs["later"].start_date == 8000
    assert (jobs["held"].state, jobs["dependent"].state) == (JobState.HOLD, JobState.HOLD)
    assert "afterok:1" in jobs["dependent"].blocked
    assert jobs["hetero"].blocked == "heterogeneous jobs are not supported"
    assert "not supported" in jobs["contiguous"].blocked
    assert "not supported" in jobs["counted"].blocked
    tasks = [(job.id.partition("_")[2], job.state) for job in report.jobs if job.name == "array"]
    assert tasks == [(n, JobState.IDLE if n in "13" else JobState.HOLD) for n in "13579"]

    assert jobs["wide"].placement == (Share("n1", 4, 0, 4, 400), Share("n3", 2, 0, 2, 200))
    assert jobs["suspended"].state is JobState.SUSPENDED
    assert (jobs["failed"].exit_code, jobs["killed"].exit_code) == (3, 137)
    cancelled = jobs["cancelled"]
    assert (cancelled.state, cancelled.start_time) == (JobState.REMOVED, 0)

    assert [(each.name, each.nodes) for each in report.reservations] == [("course", ("n2",))]
    assert jobs["reserved"].reservation == "course"
    n1, n2, n3, n4 = report.nodes
    assert (n1.state, n2.state) == (NodeState.BUSY, NodeState.IDLE)
    assert (n4.state, n4.note) == (NodeState.DRAINED, "disk")
    assert (n3.state, n3.procs, n3.free_procs, n3.free_memory) == (NodeState.RUNNING, 4, 2, 3700)
    assert (n3.classes, n3.features) == ((("main", 4), ("other", 4)), X86 | FAST)
    assert n3.gres == (("widget", 2),)


async def test_a_name_with_a_newline_and_bad_bytes_forges_nothing():
    slurm = RecordedSlurm()
    slurm.answers["squeue"] = (0, (RECORDING / "squeue.json").read_bytes(), b"")
    jobs = (await slurm.adapter().poll()).jobs
    assert "999" not in [job.id for job in jobs]
    [forger] = [job for job in jobs if job.name.startswith("x\nJobId=999")]
    assert (forger.user, forger.state) == ("bob", JobState.IDLE)


async def test_an_odd_record_spoils_only_itself():
    slurm = RecordedSlurm().only("plain", "wide", "tasks", "cpus", "nodes")
    adapter = slurm.adapter()
    await adapter.poll()
    slurm.records["plain"]["tasks"] = slurm.records["wide"]["tasks"] = "many"
    slurm.records["tasks"]["job_state"] = "DREAMING"
    slurm.records["cpus"]["excluded_nodes"] = "n[1-99999999999]"
    slurm.records["nameless"] = {"job_id": None}
    slurm.machines["n2"]["cpus"] = "four"
    report = await adapter.poll()
    blocked = {job.name: job.blocked for job in report.jobs}
    assert blocked.keys() == {"plain", "tasks", "cpus"} and not report.gone_jobs
    assert "cannot be read" in blocked["plain"] and "cannot be read" in blocked["cpus"]
    assert "DREAMING" in blocked["tasks"]
    assert [(node.name, node.state) for node in report.nodes] == [("n2", NodeState.UNKNOWN)]


@pytest.mark.parametrize(
    ("fields", "state", "words"),
    [
        *[({"state_reason": r}, JobState.IDLE, "") for r in ("None", "Resources", "Priority")],
        ({"state_reason": "JobHeldUser"}, JobState.IDLE, ""),
        ({"state_reason": "None", "dependency": "singleton"}, JobState.HOLD, "singleton"),
        ({"state_reason": "JobHeldAdmin", "priority": 0}, JobState.HOLD, "administrator"),
        ({"job_state": "REQUEUE_HOLD", "priority": 0}, JobState.HOLD, "Slurm holds it"),
        ({"state_reason": "DependencyNeverSatisfied"}, JobState.HOLD, "never"),
        ({"state_reason": "QOSMaxJobsPerUserLimit"}, JobState.IDLE, "QOSMaxJobsPerUserLimit"),
        ({"state_reason": "PartitionTimeLimit"}, JobState.IDLE, "PartitionTimeLimit"),
        ({"licenses": "lic:3,gate"}, JobState.IDLE, "needs 3 of the licence lic, and 2 are"),
        ({"tres_req_str": "cpu=9000000", "tasks": 9000000}, JobState.IDLE, "over 4194304 CPUs"),
        ({"burst_buffer": "#DW"}, JobState.IDLE, "burst buffers are not supported"),
        ({"cron": "* * * * *"}, JobState.IDLE, "scrontab jobs are not supported"),
        ({"tres_per_socket": "gres:gpu:1"}, JobState.IDLE, "per socket are not supported"),
    ],
)
async def test_why_slurm_keeps_a_job_waiting(fields, state, words):
    job = await read_job(**fields)
    assert job.state is state
    assert words in job.blocked and bool(job.blocked) == bool(words)


@pytest.mark.parametrize(
    ("base", "fields", "expected"),
    [
        ("plain", {"tres_per_job": "gres:gpu:2"}, {"gres": (("gpu", 2),)}),
        ("tasks", {"tres_per_job": "gres/gpu=2"}, {"node_gres": (("gpu", 2),), "nodes": 0}),
        ("tasks", {"tres_per_task": "cpu=1,gres/gpu:a=1"}, {"gres": (("gpu", 1), ("gpu:a", 1))}),
        (
            "nodes",
            {"tres_per_job": "gres:gpu:3"},
            {"node_gres": (("gpu", 2),), "tasks_per_node": 1},
        ),
        (
            "plain",
            {
                "tres_per_node": "gres:gpu:2",
                "cpus_per_tres": "gres:gpu:3",
                "memory_per_tres": "gres:gpu:1000",
            },
            {"procs": 6, "node_memory": 2000, "memory": 0},
        ),
        ("plain", {"minimum_tmp_disk_per_node": 50}, {"bounds": (Bound("disk", ">=", 50),)}),
        ("nodes", {"tasks": None, "cpus": None}, {"tasks": 2, "procs": 1}),
        ("tasks", {"required_nodes": "n1 n2"}, {"hosts": (("n1", 1), ("n2", 1)), "nodes": 2}),
        ("nodes", {"required_nodes": "n[1-3]"}, {"hosts": (), "excluded_hosts": {"n4"}}),
        ("tasks", {"minimum_cpus_per_node": 3}, {"procs": 1, "nodes": 1, "more_nodes": 2}),
        ("nodes", {"tasks_per_node": 3}, {"tasks": 2, "nodes": 2, "tasks_per_node": 0}),
        (
            "nodes",
            {"tres_req_str": "cpu=2048,node=2K", "tasks": 2048, "max_nodes": 2048},
            {"nodes": 2048},
        ),
    ],
)
async def test_requests(base, fields, expected):
    request = (await read_job(base, **fields)).requests[0]
    assert {key: getattr(request, key) for key in expected} == expected


async def test_memory_that_slurm_does_not_count_is_not_taken():
    slurm = RecordedSlurm()
    slurm.settings = slurm.settings.replace("CR_CPU_MEMORY", "CR_CPU")
    jobs, _ = await read(slurm)
    assert jobs["all-memory"].requests == (Request(),)
    assert jobs["plain"].requests == (Request(bounds=(Bound("memory", ">=", 100),)),)


async def test_with_select_linear_every_job_is_exclusive():
    slurm = RecordedSlurm()
    slurm.settings = slurm.settings.replace("select/cons_tres", "select/linear")
    assert (await read(slurm))[0]["plain"].node_access == "SINGLEJOB"


async def test_a_job_of_several_partitions_takes_the_first_with_room():
    slurm = RecordedSlurm().only("partitions")
    assert (await read(slurm))[0]["partitions"].job_class == "other"
    slurm.machines["n3"]["alloc_cpus"] = 4
    assert (await read(slurm))[0]["partitions"].job_class == "main"
    slurm.layout = slurm.layout.replace("State=UP", "State=DOWN", 1)
    assert (await read(slurm))[0]["partitions"].job_class == "other"
    slurm.layout = slurm.layout.replace("State=UP", "State=DOWN")
    assert (await read(slurm))[0]["partitions"].blocked == "its partition other is not up"


@pytest.mark.parametrize("completing", ["COMPLETING", ["CANCELLED", "COMPLETING"]])
async def test_a_completing_job_still_holds_its_nodes(completing):
    slurm = RecordedSlurm().only("wide")
    adapter = slurm.adapter()
    await adapter.poll()
    slurm.records["wide"] |= {"job_state": completing, "cpus": 2, "restart_cnt": 1}
    assert not (await adapter.poll()).jobs
    assert (await read(slurm))[0]["wide"].state is JobState.RUNNING


async def test_time_spent_suspended():
    job = await read_job("wide", start_time=1000, pre_sus_time=30, suspend_time=1100)
    assert job.suspended_for == 70


async def test_an_unknown_user_is_shown_by_number():
    job = await read_job(user_name=None, group_name=None)
    assert (job.user, job.group) == ("61001", "61001")


async def test_many_huge_arrays_stay_within_bounds():
    slurm = RecordedSlurm()
    array = slurm.records["array"] | {"array_task_string": "0-3999999", "array_max_tasks": 0}
    slurm.records = {n: array | {"job_id": n, "array_job_id": n} for n in range(1, 601)}
    assert len((await slurm.adapter().poll()).jobs) == 600 * 10


@pytest.mark.parametrize(
    ("state", "flags", "expected"),
    [
        ("down", [], NodeState.DOWN),
        ("future", [], NodeState.DOWN),
        ("idle", ["NOT_RESPONDING"], NodeState.DOWN),
        ("idle", ["CLOUD", "POWERED_DOWN"], NodeState.IDLE),
        ("idle", ["POWERING_UP", "NOT_RESPONDING"], NodeState.IDLE),
        ("idle", ["COMPLETING"], NodeState.BUSY),
        ("idle", ["DRAIN", "COMPLETING"], NodeState.DRAINING),
        ("idle", ["REBOOT_ISSUED"], NodeState.DRAINED),
    ],
)
@pytest.mark.parametrize("shape", ["22.05", "24.05"])
async def test_node_states(state, flags, expected, shape):
    slurm = RecordedSlurm(shape).only()
    slurm.machines["n2"] |= {"state": state, "state_flags": flags}
    assert (await read(slurm))[1]["n2"].state is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu:a100:2(S:0,1),gpu:v100:1", {"gpu": 3, "gpu:a100": 2, "gpu:v100": 1}),
        ("gpu:(null):0(IDX:N/A),mps:2K", {"mps": 2048}),
        ("gres:gpu", {"gpu": 1}),
        ("gres:gpu:1g.5gb", {"gpu": 1, "gpu:1g.5gb": 1}),
        ("lustre:no_consume:4", {"lustre": UNCOUNTED}),
        ("N/A", {}),
    ],
)
def test_gres(text, expected):
    assert read_gres(text) == expected


def _joined(parts):
    (left, first), operator, (right, second) = parts
    test = any if operator == "|" else all
    right = f"({right})" if len(right) > 1 else right
    return f"{left}{operator}{right}", lambda has: test([first(has), second(has)])


constraints = st.recursive(
    st.sampled_from("abcd").map(lambda name: (name, lambda has: name in has)),
    lambda inner: st.tuples(inner, st.sampled_from("&|,"), inner).map(_joined),
    max_leaves=8,
)


@given(constraints)
def test_features_are_read_from_left_to_right(constraint):
    text, satisfies = constraint
    alternatives, _ = read_features(text)
    for size in range(5):
        for has in map(set, itertools.combinations("abcd", size)):
            assert any(needed <= has for needed in alternatives) == satisfies(has)


@pytest.mark.parametrize("text", ["&".join(f"(a{n}|b{n})" for n in range(40)), "(" * 1000])
def test_a_constraint_that_would_explode_is_refused(text):
    with pytest.raises(UnsupportedError):
        read_features(text)
