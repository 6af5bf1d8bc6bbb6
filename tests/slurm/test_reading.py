"""What Slurm's listings are taken to mean."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.slurm.recorded import RELEASES, RecordedSlurm
from wikibridge.adapters.slurm.features import UnsupportedError, read_features
from wikibridge.adapters.slurm.gres import UNCOUNTED, read_gres
from wikibridge.model import Bound, JobState, NodeState, Quota, Request, Share
from wikibridge.scheduler.state.job_arrays import MORE_ELEMENTS

X86, FAST = frozenset({"x86"}), frozenset({"fast"})
REQUESTS = {
    "plain": Request(memory=100),
    "tasks": Request(6, memory=100),
    "cpus": Request(2, 2, memory=200),
    "range": Request(6, 2, node_memory=500, nodes=1, more_nodes=3),
    "nodes": Request(2, memory=100, nodes=2),
    "one-node": Request(3, memory=100, nodes=1),
    "bare-range": Request(2, 2, memory=200, nodes=2),
    "per-node": Request(6, memory=200, tasks_per_node=3),
    "mincpus": Request(1, 3, memory=300),
    "overcommit": Request(memory=100),
    "all-memory": Request(all_memory=True),
    "hosts": Request(
        2, memory=100, nodes=2, hosts=(("n1", 1), ("n2", 1)), excluded_hosts=frozenset({"n4"})
    ),
    "more-hosts": Request(6, memory=100, hosts=(("n1", 1),), other_hosts=True),
    "features": Request(memory=100, features=(X86 | FAST,)),
    "either": Request(2, memory=100, nodes=2, features=(X86,)),
    "gres": Request(2, memory=100, nodes=2, node_gres=(("widget", 2),)),
}


async def read(slurm):
    report = await slurm.adapter().poll()
    return {job.name: job for job in report.jobs}, {node.name: node for node in report.nodes}


async def read_job(base="plain", details=None, **columns):
    slurm = RecordedSlurm().only(base)
    slurm.records[base] |= columns
    slurm.set_details(base, **details or {})
    return (await read(slurm))[0][base]


@pytest.mark.parametrize("release", RELEASES)
async def test_the_recorded_cluster(release):
    slurm = RecordedSlurm(release)
    report = await slurm.adapter().poll()
    jobs = {job.name: job for job in report.jobs}
    assert {name: jobs[name].requests[0] for name in REQUESTS} == REQUESTS
    assert all((jobs[name].state, jobs[name].blocked) == (JobState.IDLE, "") for name in REQUESTS)

    plain = jobs["plain"]
    assert (plain.user, plain.group, plain.job_class) == ("alice", "alice", "main")
    assert (plain.wclimit, jobs["tasks"].wclimit) == (0, 600)
    assert (plain.flags, jobs["once"].flags) == ({"RESTARTABLE"}, {"NOREQUEUE"})
    assert jobs["exclusive"].node_access == "SINGLEJOB"
    assert jobs["exclusive-user"].node_access == "SINGLEUSER"
    assert (plain.node_access, jobs["once"].nice) == ("", 50)
    assert jobs["later"].end_date - jobs["later"].start_date == 8000
    assert (jobs["held"].state, jobs["dependent"].state) == (JobState.HOLD, JobState.HOLD)
    assert "afterok:1" in jobs["dependent"].blocked
    assert [jobs[name].blocked for name in ("hetero", "contiguous", "counted")] == [""] * 3
    assert len(jobs["hetero"].requests) == 2 and "part" not in jobs
    assert [job.id.partition("_")[2] for job in report.jobs if job.name == "array"] == [*"13579"]
    [(limit, _)] = jobs["array"].quotas
    assert Quota(limit, 2, "array_limit") in report.quotas
    assert jobs["licence"].quotas == (("licence lic", 2),)
    [forger] = [job for job in report.jobs if job.name.startswith("x\nJobId=999")]
    assert (forger.user, forger.state) == ("bob", JobState.IDLE)

    assert jobs["wide"].placement == (Share("n1", 4, 0, 4, 400), Share("n3", 2, 0, 2, 200))
    assert jobs["suspended"].state is JobState.SUSPENDED
    assert jobs["suspended"].requests[0].node_gres == (("widget", 1),)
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


async def test_an_odd_record_spoils_only_itself():
    slurm = RecordedSlurm().only("plain", "wide", "tasks", "cpus", "nodes")
    adapter = slurm.adapter()
    await adapter.poll()
    slurm.records["plain"]["NumTasks"] = slurm.records["wide"]["NumTasks"] = "many"
    slurm.records["tasks"]["State"] = "DREAMING"
    slurm.set_details("cpus", ExcNodeList="n[1-99999999999]")
    slurm.copy("nodes", "none")
    slurm.set_node("n2", CPUAlloc="four")
    report = await adapter.poll()
    blocked = {job.name: job.blocked for job in report.jobs}
    assert blocked.keys() == {"plain", "tasks", "cpus"} and not report.gone_jobs
    assert "cannot be read" in blocked["plain"] and "cannot be read" in blocked["cpus"]
    assert "DREAMING" in blocked["tasks"]
    assert [(node.name, node.state) for node in report.nodes] == [("n2", NodeState.UNKNOWN)]


@pytest.mark.parametrize(
    ("fields", "state", "words"),
    [
        *[({"Reason": r}, JobState.IDLE, "") for r in ("None", "Resources", "Priority")],
        ({"Reason": "JobHeldUser"}, JobState.IDLE, ""),
        ({"Reason": "None", "Dependency": "singleton"}, JobState.HOLD, "singleton"),
        ({"Reason": "JobHeldAdmin", "PriorityLong": "0"}, JobState.HOLD, "administrator"),
        ({"State": "REQUEUE_HOLD", "PriorityLong": "0"}, JobState.HOLD, "Slurm holds it"),
        ({"Reason": "DependencyNeverSatisfied", "Dependency": "afterok:1"}, JobState.HOLD, "never"),
        ({"Reason": "AssocGrpCPUMinutesLimit"}, JobState.IDLE, "AssocGrpCPUMinutesLimit"),
        ({"Reason": "InvalidAccount"}, JobState.IDLE, ""),
        ({"admin_comment": "wikibridge-licences(x|y)"}, JobState.IDLE, "none of the licences"),
        (
            {"details": {"TRES": "cpu=9000000"}, "NumTasks": "9000000"},
            JobState.IDLE,
            "over 4194304",
        ),
        ({"tres-per-socket": "gres:widget:1"}, JobState.IDLE, ""),
    ],
)
async def test_why_slurm_keeps_a_job_waiting(fields, state, words):
    job = await read_job(**fields)
    assert job.state is state
    assert words in job.blocked and bool(job.blocked) == bool(words)


@pytest.mark.parametrize(
    ("base", "fields", "expected"),
    [
        ("plain", {"tres-per-job": "gres:widget:2"}, {"gres": (("widget", 2),)}),
        ("plain", {"tres-per-job": "gres:widget:4"}, {"node_gres": (("widget", 2),), "nodes": 2}),
        ("tasks", {"tres-per-job": "gres/widget=2"}, {"node_gres": (("widget", 1),), "nodes": 2}),
        ("tasks", {"tres-per-task": "cpu=1,gres/gpu:a=1"}, {"gres": (("gpu", 1), ("gpu:a", 1))}),
        (
            "plain",
            {
                "tres-per-node": "gres:widget:2",
                "cpus-per-tres": "gres:widget:2",
                "mem-per-tres": "gres:widget:1000",
            },
            {"procs": 4, "node_memory": 2000, "memory": 0},
        ),
        ("plain", {"MinTmpDisk": "50M"}, {"bounds": (Bound("disk", ">=", 50),)}),
        ("tasks", {"ReqNodes": "n1 n2"}, {"hosts": (("n1", 1), ("n2", 1)), "nodes": 2}),
        ("nodes", {"ReqNodes": "n[1-3]"}, {"hosts": (), "excluded_hosts": {"n4"}}),
        ("tasks", {"MinCPUs": "3"}, {"procs": 1, "nodes": 1, "more_nodes": 2}),
        ("nodes", {"NTPerNode": "3"}, {"tasks": 2, "nodes": 2, "tasks_per_node": 0}),
        (
            "nodes",
            {"details": {"TRES": "cpu=2048,node=2K", "NumNodes": "2048-2048"}, "NumTasks": "2048"},
            {"nodes": 2048},
        ),
    ],
)
async def test_requests(base, fields, expected):
    request = (await read_job(base, **fields)).requests[0]
    assert {key: getattr(request, key) for key in expected} == expected


async def test_a_total_of_gpus_that_does_not_divide_is_not_rounded_up():
    job = await read_job(**{"tres-per-job": "gres:widget:3"})
    assert [(each.nodes, each.node_gres) for each in job.requests] == [
        (1, (("widget", n),)) for n in (2, 1)
    ]


async def test_memory_that_slurm_does_not_count_is_not_taken():
    slurm = RecordedSlurm()
    slurm.edit("config", "CR_CPU_MEMORY", "CR_CPU")
    jobs, _ = await read(slurm)
    assert jobs["all-memory"].requests == (Request(),)
    assert jobs["plain"].requests == (Request(bounds=(Bound("memory", ">=", 100),)),)


async def test_with_select_linear_every_job_is_exclusive():
    slurm = RecordedSlurm()
    slurm.edit("config", "select/cons_tres", "select/linear")
    assert (await read(slurm))[0]["plain"].node_access == "SINGLEJOB"


async def test_a_job_of_several_partitions_takes_the_first_with_room():
    slurm = RecordedSlurm().only("partitions")
    assert (await read(slurm))[0]["partitions"].job_class == "other"
    slurm.set_node("n3", CPUAlloc=4)
    assert (await read(slurm))[0]["partitions"].job_class == "main"
    slurm.edit("partition", "State=UP", "State=DOWN", 1)
    assert (await read(slurm))[0]["partitions"].job_class == "other"
    slurm.edit("partition", "State=UP", "State=DOWN")
    assert (await read(slurm))[0]["partitions"].blocked == "its partition other is not up"


async def test_a_completing_job_still_holds_its_nodes():
    slurm = RecordedSlurm().only("wide")
    adapter = slurm.adapter()
    await adapter.poll()
    slurm.records["wide"] |= {"State": "COMPLETING", "NodeList": "n3", "RestartCnt": "1"}
    assert not (await adapter.poll()).jobs
    assert (await read(slurm))[0]["wide"].state is JobState.RUNNING


async def test_time_spent_suspended():
    job = await read_job("wide", {"SecsPreSuspend": 30, "SuspendTime": 1100}, StartTime="1000")
    assert job.suspended_for == 70


async def test_many_huge_arrays_stay_within_bounds():
    slurm = RecordedSlurm().only("array")
    slurm.set_details("array", ArrayTaskId="0-3999999")
    slurm.records["array"]["ArrayTaskID"] = "0-3999999"
    for number in range(101, 700):
        slurm.copy("array", number)
    jobs = (await slurm.adapter().poll()).jobs
    assert len(jobs) == 600 * 10
    assert {job.id.partition("_")[2] for job in jobs if MORE_ELEMENTS in job.extra} == {"9"}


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
async def test_node_states(state, flags, expected):
    slurm = RecordedSlurm().only()
    slurm.set_node("n2", State="+".join([state.upper(), *flags]))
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
    [alternatives] = read_features(text)
    for size in range(5):
        for has in map(set, itertools.combinations("abcd", size)):
            assert any(needed <= has for needed in alternatives) == satisfies(has)


@pytest.mark.parametrize("text", ["&".join(f"(a{n}|b{n})" for n in range(40)), "(" * 1000])
def test_a_constraint_that_would_explode_is_refused(text):
    with pytest.raises(UnsupportedError):
        read_features(text)


def with_switches(slurm, **leaves):
    slurm.texts["config"] += "TopologyPlugin = topology/tree\n"
    lines = [f"SwitchName={name} Nodes={nodes}\n" for name, nodes in leaves.items()]
    top = f"SwitchName=top Nodes=n[1-4] Switches={','.join(leaves)}\n"
    slurm.texts["topology"] = "".join([*lines, top])
    return slurm


async def test_switches_and_preferences_reach_the_scheduler():
    slurm = with_switches(RecordedSlurm().only("nodes"), a="n[1-2]", b="n[3-4]", c="n[")
    for record in slurm.records.values():
        record |= {"ReqSwitch": "1", "Wait4Switch": "00:04:00", "Prefer": "fast|[a|b]"}
    jobs, nodes = await read(slurm)
    assert (jobs["nodes"].switches, jobs["nodes"].switch_wait) == (1, 240)
    assert set(jobs["nodes"].prefer) == {FAST, frozenset("a"), frozenset("b")}
    assert nodes["n1"].features == {"x86", "switch-a", "switch-top"}


@pytest.mark.parametrize(
    ("wish", "nodes"),
    [({}, 3), ({"ReqSwitch": "1"}, 2), ({"ReqSwitch": "2"}, 3), ({"Prefer": "switch-a"}, 2)],
)
async def test_a_range_of_nodes_gives_way_to_a_wish(wish, nodes):
    slurm = with_switches(RecordedSlurm().only("bare-range"), a="n[1-2]", b="n[3-4]")
    slurm.set_node("n1", CPUAlloc=0)
    slurm.records["bare-range"] |= wish
    assert (await read(slurm))[0]["bare-range"].tasks == nodes


@pytest.mark.parametrize(
    ("text", "old", "new", "blocked"),
    [
        ("reservation", "=course StartTime=", "=course StartTime=x", "reserved"),
        ("reservation", "Nodes=n2", "Nodes=n[2", "reserved"),
        ("licenses", "=lic Total=", "=lic Total=x", "licence"),
        ("partition", "State=UP", "", "tasks"),
    ],
)
async def test_an_odd_part_of_the_site_blocks_only_the_jobs_that_name_it(text, old, new, blocked):
    slurm = RecordedSlurm().only("plain", "reserved", "licence", "tasks")
    for name, record in slurm.records.items():
        record["Partition"] = "main" if name == "tasks" else "other"
    adapter = slurm.adapter()
    await adapter.poll()
    slurm.edit(text, old, new, 1)
    report = await adapter.poll()
    assert [job.name for job in report.jobs if "cannot be read" in job.blocked] == [blocked]
    assert report.reservations is None, "its nodes stay reserved"


@pytest.mark.parametrize(
    ("limit", "least", "expected"),
    [("N/A", "N/A", 300), ("9:00", "2:00", 300), ("9:00", "N/A", 540)],
)
async def test_a_partition_cuts_a_time_limit_down_only_if_the_job_allows(limit, least, expected):
    slurm = RecordedSlurm().only("plain")
    slurm.edit("partition", "MaxTime=UNLIMITED", "MaxTime=00:05:00")
    slurm.records["plain"] |= {"TimeLimit": limit, "MinTime": least}
    job = (await read(slurm))[0]["plain"]
    assert (job.wclimit, bool(job.blocked)) == (expected, expected > 300)


async def test_a_false_record_of_a_job_that_was_not_asked_for_is_not_believed():
    slurm = RecordedSlurm().only("plain", "tasks")
    adapter = slurm.adapter()
    await adapter.poll()
    false = slurm.records["plain"]["details"].replace("OverSubscribe=OK", "OverSubscribe=NO")
    slurm.records["tasks"]["details"] += false + false.replace("JobId=", "JobId=" + "9" * 5000)
    slurm.records["tasks"]["Name"], slurm.records["plain"]["PriorityLong"] = "renamed", "2"
    assert [job.name for job in (await adapter.poll()).jobs] == ["renamed"]
