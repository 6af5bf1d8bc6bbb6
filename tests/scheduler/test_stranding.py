"""Where jobs go among nodes that have GPUs and switches."""

import random
from itertools import combinations

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, Bench, job
from wikibridge.model import Layout, Node, NodeState, Request

POLICIES = (
    *("FIRSTAVAILABLE", "LASTAVAILABLE", "MINRESOURCE", "CPULOAD", "PRIORITY"),
    *("CONTIGUOUS", "MAXBALANCE", "FASTEST"),
)
RECOMMENDED = "QUEUEPOLICY RECOMMENDED\n"
GPU = (("gpu", 1),)


def node(name, gpus=0, procs=8, kind="gpu", **fields):
    return Node(name, procs=procs, gres=((kind, gpus),) if gpus else (), **fields)


def racks(*sizes, procs=4):
    return [
        Node(f"r{rack}n{n}", procs=procs, features=frozenset({f"switch-{rack}", "switch-top"}))
        for rack, size in enumerate(sizes)
        for n in range(size)
    ]


def switches(shares):
    return {name[:2] for name in shares}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", ["gpu", "gpu:a100", "fpga"])
@pytest.mark.parametrize("layout", [None, Layout()])
def test_a_job_that_needs_none_keeps_off_their_nodes(policy, kind, layout):
    cluster = [node("g1", 2, kind=kind), node("c1"), node("g2", 2, kind=kind), node("c2")]
    cluster.append(node("g3", 2, kind=kind, speed=2))
    waiting = [job(name, 8, layout=layout) for name in "ab"]
    bench = Bench(f"NODEALLOCATIONPOLICY {policy}", cluster, waiting)
    assert sorted(node for shares in bench.starts().values() for node in shares) == ["c1", "c2"]


def test_it_takes_their_nodes_rather_than_wait():
    bench = Bench(RECOMMENDED, [node("g1", 2), node("c1")], [job("a", 12)])
    assert bench.starts() == {"a": {"c1": 8, "g1": 4}}


@pytest.mark.parametrize("policy", POLICIES)
def test_it_takes_the_processors_that_no_free_gpu_needs(policy):
    running = [job(name, on={name: 1}, gres=(("gpu", n),)) for name, n in (("g2", 2), ("g3", 1))]
    cluster = [node(f"g{number}", 2) for number in range(1, 5)]
    bench = Bench(f"NODEALLOCATIONPOLICY {policy}", cluster, [*running, job("a", 10)])
    assert bench.starts() == {"a": {"g2": 7, "g3": 3}}


def test_memory_strands_too():
    cluster = [node("large", 2, memory=64_000), node("small", 2, memory=16_000)]
    bench = Bench("NODEALLOCATIONPOLICY MINRESOURCE", cluster, [job("a", memory=16_000)])
    assert bench.starts() == {"a": {"large": 1}}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("amount", [("scratch.kb", 100 << 20), ("share.millionths", 1_500_000)])
def test_an_amount_in_small_units_does_not_outweigh_gpus(policy, amount):
    cluster = [node("g1", 2), Node("c1", procs=8, gres=(amount,)), node("g2", 2)]
    bench = Bench(f"NODEALLOCATIONPOLICY {policy}", cluster, [job("a", 8)])
    assert bench.starts() == {"a": {"c1": 8}}


def test_a_job_that_needs_one_resource_spares_another():
    both = Node("both", procs=8, gres=(("gpu", 1), ("fpga", 1)))
    bench = Bench("", [node("g1", 1), both], [job("a", gres=GPU)])
    assert bench.starts() == {"a": {"g1": 1}}


@pytest.mark.parametrize(
    "config",
    [
        "NODEALLOCATIONPOLICY PRIORITY\nNODECFG[g1] PRIORITY=5",
        "SRCFG[own] HOSTLIST=g1 USERLIST=alice PERIOD=INFINITY",
        "NODECFG[g1] PARTITION=near\nUSERCFG[alice] PDEF=near",
    ],
)
def test_the_site_may_say_otherwise(config):
    bench = Bench(config, [node("c1"), node("g1", 2), node("c2")], [job("a")])
    assert bench.starts() == {"a": {"g1": 1}}


def test_another_partition_is_better_than_stranding():
    cluster = [node("g1", 2, partition="a"), node("c1", partition="b")]
    assert Bench("", cluster, [job("a")]).starts() == {"a": {"c1": 1}}


def test_a_reservation_spares_them_too():
    running = [job(name, 8, on={name: 8}) for name in ("c1", "g1")]
    bench = Bench("", [node("c1"), node("g1", 2)], [*running, job("a", 8, nodes=1)])
    (booking,) = bench.explainer().dry_run.reserved.values()
    assert list(booking.pieces) == [0]


@pytest.mark.parametrize("policy", ["LASTAVAILABLE", "FIRSTAVAILABLE", "CPULOAD"])
def test_gpu_jobs_are_packed_so_that_whole_nodes_stay_free(policy):
    cluster = [node(f"g{number}", 4) for number in (1, 2, 3)]
    waiting = [job("a", gres=GPU), job("b", gres=GPU)]
    config = f"{RECOMMENDED}NODEALLOCATIONPOLICY {policy}"
    bench = Bench(config, cluster, [job("runs", on={"g2": 1}, gres=GPU), *waiting])
    assert bench.starts() == {"a": {"g2": 1}, "b": {"g2": 1}}


@pytest.mark.parametrize("seed", range(60))
def test_a_wide_job_lies_under_the_fewest_switches(seed):
    rng = random.Random(seed)
    cluster = racks(*[rng.randint(1, 5) for _ in range(5)])
    rng.shuffle(cluster)
    used = {each.name: rng.choice([0, 0, 1, 3, 4]) for each in cluster}
    running = [job(name, tasks, on={name: tasks}) for name, tasks in used.items() if tasks]
    each = rng.choice([0, 2, 4])
    room = {name: (4 - n >= each) * each if each else 4 - n for name, n in used.items()}
    tasks = rng.randint(1, max(sum(room.values()) // (each or 1), 1)) * (each or 1)
    shape = rng.choice([{"tasks_per_node": each}, {"nodes": tasks // each}]) if each else {}
    config = f"{RECOMMENDED}NODEALLOCATIONPOLICY {rng.choice(POLICIES)}"
    shares = Bench(config, cluster, [*running, job("a", tasks, **shape)]).starts()["a"]
    fewest = min(
        count
        for count in range(1, 6)
        for some in combinations("01234", count)
        if sum(space for name, space in room.items() if name[1] in some) >= tasks
    )
    assert len(switches(shares)) <= fewest


@pytest.mark.parametrize(
    "shape",
    [
        {"tasks": 12},
        {"tasks": 3, "procs": 4, "layout": Layout("scatter")},
        {"requests": (Request(1, procs=4), Request(8, tasks_per_node=4))},
    ],
)
def test_switches_may_come_from_the_config(shape):
    cluster = [Node(f"n{number}", procs=4) for number in range(6)]
    config = "".join(f"NODECFG[n{n}] SWITCH={'abacad'[n]}\n" for n in range(6))
    assert set(Bench(RECOMMENDED + config, cluster, [job("a", **shape)]).starts()["a"]) == {
        *("n0", "n2", "n4")
    }
    assert set(Bench(config, cluster, [job("a", **shape)]).starts()["a"]) == {"n3", "n4", "n5"}


def test_fewer_switches_are_not_worth_stranding_gpus():
    near = frozenset({"switch-g"})
    cluster = [*racks(1, 1), *(node(f"g{n}", 2, 4, features=near) for n in (1, 2))]
    assert set(Bench(RECOMMENDED, cluster, [job("a", 8)]).starts()["a"]) == {"r0n0", "r1n0"}
    asks = job("a", 8, switches=1)
    assert set(Bench(RECOMMENDED, cluster, [asks]).starts()["a"]) == {"g1", "g2"}


def holding_out(policy="", wait=600, others=()):
    running = [job(name, 4, on={name: 4}) for name in ("r0n0", "r1n0")]
    asks = job("asks", 8, switches=1, switch_wait=wait, waited=100)
    return Bench(policy, racks(2, 2), [*running, asks, *others])


@pytest.mark.parametrize("policy", ["", RECOMMENDED])
def test_a_job_holds_out_for_its_switches_as_long_as_it_asked(policy):
    bench = holding_out(policy)
    assert not bench.starts()
    reason = bench.reason("asks")
    assert reason.rule == "switches"
    assert "under 2 switches and it asks for 1; it will wait for another 00:08:20" in reason.text
    assert bench.reservations() == {"asks": 500}
    assert bench.scheduler.next_wakeup("rm", bench.now) == bench.now + 500
    assert not bench.starts(499)
    assert len(switches(bench.starts(1)["asks"])) == 2


def test_it_starts_as_soon_as_one_switch_has_room():
    bench = holding_out(wait=9 * HOUR)
    assert bench.reservations() == {"asks": HOUR}
    bench.finish("r0n0")
    assert switches(bench.starts()["asks"]) == {"r0"}


@pytest.mark.parametrize(
    ("policy", "asks"),
    [
        ("", {"tasks": 9}),
        ("", {"tasks": 3, "nodes": 3}),
        ("", {"tasks": 9, "layout": Layout()}),
        ("", {"tasks": 17, "switches": 2}),
        ("ENABLEMULTIREQJOBS TRUE", {"requests": (Request(6), Request(6))}),
        ("", {"tasks": 2, "hosts": (("r0n0", 1), ("r1n0", 1))}),
        ("SRCFG[kept] HOSTLIST=r0n0,r1n0,r2n0 PERIOD=INFINITY", {"tasks": 8}),
    ],
)
def test_it_does_not_hold_out_for_switches_that_could_never_hold_it(policy, asks):
    bench = Bench(policy, racks(2, 2, 2), [job("a", switch_wait=HOUR, **{"switches": 1} | asks)])
    assert list(bench.starts()) == ["a"]


@pytest.mark.parametrize("policy", ["", "NODECFG[r0n0] PARTITION=p\nNODECFG[r0n1] PARTITION=p"])
def test_it_holds_out_for_a_switch_that_has_a_node_down(policy):
    first, *others = racks(2, 1, 1)
    cluster = [replace(first, state=NodeState.DOWN), *others]
    bench = Bench(policy, cluster, [job("a", 8, switches=1, switch_wait=HOUR)])
    assert bench.reservations() == {"a": HOUR}


def test_it_keeps_no_job_like_it_waiting():
    bench = holding_out(wait=9 * HOUR, others=[job("short", 8, 600, switches=1)])
    assert list(bench.starts()) == ["short"]


def test_a_preference_is_met_only_if_it_can_be_now():
    cluster = [node(name, features=frozenset({name})) for name in ("new", "newer", "old")]
    prefer = (frozenset({"newer"}), frozenset({"new"}))
    bench = Bench("", cluster, [job(name, 8, prefer=prefer) for name in "abc"])
    assert bench.starts() == {"a": {"newer": 8}, "b": {"new": 8}, "c": {"old": 8}}
