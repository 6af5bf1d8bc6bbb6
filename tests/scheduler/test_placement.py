"""Where tasks go. Rows marked "guide" are those in which Maui departs from its own guide."""

import pytest

from tests.support.bench import HOUR, NOON, Bench, job, nodes
from wikibridge.model import Node, NodeSet, NodeState, Request

FAST = frozenset({"fast"})
GPUS = [Node("n1", procs=8, gres=(("gpu", 2),)), Node("n2", procs=8)]


def speeds(*megahertz):
    return "\n".join(f"NODECFG[n{i}] PROCSPEED={speed}" for i, speed in enumerate(megahertz, 1))


CASES = {
    "guide: each task consumes generic resources": (
        "",
        GPUS,
        [job("a", 2, gres=(("gpu", 1),)), job("b", gres=(("gpu", 1),))],
        {"a": {"n1": 2}},
    ),
    "guide: NODECFG supplies generic resources": (
        "NODECFG[n1] GRES=tape:1",
        nodes(2),
        [job(n, gres=(("tape", 1),)) for n in "ab"],
        {"a": {"n1": 1}},
    ),
    "a node's share of a generic resource is taken once": (
        "",
        GPUS,
        [job("a", 8, node_gres=(("gpu", 2),))],
        {"a": {"n1": 8}},
    ),
    "guide: a task uses a class slot, whatever ACLASS says": (
        "",
        nodes(1, classes=(("debug", 2),)),
        [job("a", 2, job_class="debug"), job("b", job_class="debug")],
        {"a": {"n1": 2}},
    ),
    "guide: MAXTASK": ("", nodes(1, max_tasks=1), [job("a"), job("b")], {"a": {"n1": 1}}),
    "guide: SINGLETASK": (
        "NODEACCESSPOLICY SINGLETASK",
        nodes(3),
        [job("a", 3), job("b")],
        {"a": {"n1": 1, "n2": 1, "n3": 1}},
    ),
    "guide: TASKPERNODE is exact": (
        "",
        nodes(3),
        [job("a", 6, tasks_per_node=2)],
        {"a": {"n1": 2, "n2": 2, "n3": 2}},
    ),
    "guide: MINRESOURCE tells large nodes apart": (
        "NODEALLOCATIONPOLICY MINRESOURCE",
        [Node("n1", memory=16_000), Node("n2", memory=256_000)],
        [job("a")],
        {"a": {"n1": 1}},
    ),
    "guide: any number of partitions": (
        "",
        [Node(f"n{i}", partition=f"p{i}") for i in range(6)],
        [job(f"j{i}", partitions=(f"p{i}",)) for i in range(6)],
        {f"j{i}": {f"n{i}": 1} for i in range(6)},
    ),
    "swap and disk are consumed": (
        "",
        nodes(1, swap=100, disk=100),
        [
            job("a", swap=60),
            job("b", swap=60, wclimit=9),
            job("c", disk=100, wclimit=9),
            job("d", disk=1),
        ],
        {"a": {"n1": 1}, "c": {"n1": 1}},
    ),
    "memory for the node is taken once": (
        "",
        nodes(2, memory=1000),
        [job("a", 4, node_memory=800), job("b", 4, all_memory=True), job("c", memory=300)],
        {"a": {"n2": 4}, "b": {"n1": 4}},
    ),
    "a node count spreads tasks evenly": (
        "",
        nodes(3),
        [job("a", 5, nodes=2)],
        {"a": {"n3": 3, "n2": 2}},
    ),
    "or unevenly where it must": (
        "",
        [Node("n1", procs=1), Node("n2", procs=6)],
        [job("a", 6, nodes=2)],
        {"a": {"n1": 1, "n2": 5}},
    ),
    "a range of nodes fills them in turn": (
        "",
        nodes(4),
        [job("a", 6, nodes=3, more_nodes=4)],
        {"a": {"n4": 4, "n3": 1, "n2": 1}},
    ),
    "named hosts come first": (
        "",
        nodes(3),
        [job("a", 6, hosts=(("n1", 1),), other_hosts=True, excluded_hosts=frozenset({"n3"}))],
        {"a": {"n1": 4, "n2": 2}},
    ),
    "either of two features will do": (
        "",
        [Node("n1", features=FAST), Node("n2"), Node("n3", features=frozenset({"ib"}))],
        [job("a", 2, features=(FAST, frozenset({"ib"})))],
        {"a": {"n1": 1, "n3": 1}},
    ),
    "several requests take distinct nodes, the particular one first": (
        "ENABLEMULTIREQJOBS TRUE",
        [Node("n1", procs=8), Node("n2", procs=8, features=FAST)],
        [job("a", requests=(Request(2, nodes=1), Request(4, nodes=1, features=(FAST,))))],
        {"a": {"n1": 2, "n2": 4}},
    ),
    "ROUNDROBIN evens out the chosen nodes": (
        "TASKDISTRIBUTIONPOLICY ROUNDROBIN",
        nodes(3),
        [job("a", 6)],
        {"a": {"n3": 3, "n2": 3}},
    ),
    "CONTIGUOUS skips a stretch with a hole": (
        "NODEALLOCATIONPOLICY CONTIGUOUS",
        nodes(5, 1),
        [job("r", on={"n2": 1}), job("a", 3)],
        {"a": {"n3": 1, "n4": 1, "n5": 1}},
    ),
    "MAXBALANCE takes the closest speeds": (
        f"NODEALLOCATIONPOLICY MAXBALANCE\n{speeds(500, 900, 1500, 950)}",
        nodes(4, 1),
        [job("a", 2)],
        {"a": {"n2": 1, "n4": 1}},
    ),
    "PRIORITYF sees jobs as they start": (
        "NODEALLOCATIONPOLICY PRIORITY\nNODECFG[DEFAULT] PRIORITYF='APROCS - JOBCOUNT'",
        nodes(2),
        [job("a"), job("b")],
        {"a": {"n1": 1}, "b": {"n2": 1}},
    ),
    "LASTAVAILABLE puts a short job where a reservation follows": (
        "SRCFG[r] STARTTIME=14:00:00 ENDTIME=15:00:00 HOSTLIST=n1",
        nodes(2),
        [job("a")],
        {"a": {"n1": 1}},
    ),
    "a node set that is only preferred does not delay": (
        "NODESETPOLICY ONEOF\nNODESETATTRIBUTE FEATURE",
        [Node("n1", features=FAST), Node("n2")],
        [job("a", 2)],
        {"a": {"n1": 1, "n2": 1}},
    ),
    "BESTFIT takes the smallest node set": (
        "NODESETPOLICY ONEOF\nNODESETATTRIBUTE PROCSPEED\n"
        f"NODESETPRIORITYTYPE BESTFIT\n{speeds(500, 500, 500, 900, 900)}",
        nodes(5, 1),
        [job("a", 2)],
        {"a": {"n4": 1, "n5": 1}},
    ),
    "a tolerance joins near speeds": (
        f"NODESETDELAY 1\nNODESETTOLERANCE 0.5\n{speeds(500, 750, 1500)}",
        nodes(3, 1),
        [job("a", 2, node_set=NodeSet("ONEOF", "PROCSPEED"))],
        {"a": {"n1": 1, "n2": 1}},
    ),
    "SPAN crosses partitions": (
        "QOSCFG[DEFAULT] QFLAGS=SPAN",
        [Node("n1", partition="a"), Node("n2", partition="b")],
        [job("a", 2)],
        {"a": {"n1": 1, "n2": 1}},
    ),
    "PLIST and PDEF": (
        "SYSCFG[base] PLIST=\nUSERCFG[alice] PLIST=b\nUSERCFG[bob] PLIST=a:c PDEF=c",
        [Node(f"n{p}", procs=4, partition=p) for p in "abc"],
        [job("a"), job("b", user="bob"), job("c", user="carol")],
        {"a": {"nb": 1}, "b": {"nc": 1}},
    ),
    "a DEDICATED job needs and takes a whole node": (
        "USERCFG[bob] QDEF=own\nQOSCFG[own] QFLAGS=DEDICATED",
        nodes(2),
        [job("r", on={"n2": 1}), job("a", user="bob"), job("b", 4)],
        {"a": {"n1": 1}},
    ),
    "MAXJOBPERUSER on a node": (
        "NODECFG[DEFAULT] MAXJOBPERUSER=1",
        nodes(1),
        [job("a"), job("b", wclimit=9), job("c", user="bob")],
        {"a": {"n1": 1}, "c": {"n1": 1}},
    ),
    "COMBINED heeds what the manager sees in use": (
        "",
        nodes(1, free_procs=1),
        [job("a"), job("b")],
        {"a": {"n1": 1}},
    ),
    "a busy node takes nothing": ("", nodes(1, state=NodeState.BUSY), [job("a")], {}),
    "DEDICATED does not": (
        "NODEAVAILABILITYPOLICY DEDICATED",
        nodes(1, free_procs=0),
        [job("a", 4)],
        {"a": {"n1": 4}},
    ),
    "UTILIZED goes by load": (
        "NODEAVAILABILITYPOLICY UTILIZED",
        nodes(1, load=3.0),
        [job("r", 4, on={"n1": 4}), job("a"), job("b")],
        {"a": {"n1": 1}},
    ),
    "NODEMAXLOAD closes a node": (
        "NODEMAXLOAD 2",
        [Node("n1", load=1.0), Node("n2", load=2.5)],
        [job("a"), job("b")],
        {"a": {"n1": 1}},
    ),
    "no job outlasts its node": (
        "",
        nodes(1, available_until=NOON + HOUR),
        [job("a", wclimit=HOUR + 1), job("b")],
        {"b": {"n1": 1}},
    ),
}


@pytest.mark.parametrize(("policy", "cluster", "jobs", "expected"), CASES.values(), ids=CASES)
def test_placement(policy, cluster, jobs, expected):
    assert Bench(policy, cluster, jobs).starts() == expected


def test_a_queue_beyond_4096_jobs_keeps_its_last():
    jobs = [job(str(number), waited=number * 60) for number in range(5000)]
    assert list(Bench("", nodes(1, 1), jobs).starts()) == ["4999"]
