"""Random clusters with typed resources, switches, speeds and limits, checked by a recount."""

import os
import random
from collections import Counter

import pytest

from tests.support.bench import Bench, job
from wikibridge.model import JobState, Node

SEEDS = range(400 if os.environ.get("WIKIBRIDGE_THOROUGH") else 8)
EQUIPMENT = [
    *[()] * 3,
    (("gpu:a100", 4),),
    (("gpu:v100", 2), ("fpga", 1)),
    (("gpu:a100", 1), ("gpu:v100", 2)),
]
WANTS = [None, None, None, "gpu", "gpu", "gpu:a100", "gpu:v100", "fpga", "matlab"]
LIMITS = {"gpu": 4, "gpu:a100": 2, "matlab": 2}


def random_bench(rng):
    cluster = [
        Node(
            f"n{number}",
            procs=rng.choice([4, 8]),
            memory=16_000,
            gres=rng.choice(EQUIPMENT),
            features=frozenset({f"switch-{rng.randrange(3)}"}),
            partition=rng.choice(["", "", "", "far"]),
            speed=rng.choice([1, 1, 0.5]),
        )
        for number in range(rng.randint(3, 10))
    ]
    config = [
        "USERCFG[DEFAULT] MAXGRES=gpu:2,4,gpu:a100:2,matlab:2\nNODECFG[GLOBAL] GRES=matlab:3",
        f"QUEUEPOLICY {rng.choice(['MAUI', 'RECOMMENDED'])}\nFSPOLICY DEDICATEDPES\nPEWEIGHT 1",
        f"NODEALLOCATIONPOLICY {rng.choice(['LASTAVAILABLE', 'PRIORITY', 'CONTIGUOUS'])}",
        f"USEMACHINESPEED {rng.choice(['ON', 'OFF'])}\nRESERVATIONDEPTH {rng.randint(1, 3)}",
        rng.choice(["", "SRCFG[own] HOSTLIST=n1 USERLIST=a,b- PERIOD=INFINITY"]),
    ]
    return Bench("\n".join(config), cluster)


def random_job(rng, name):
    tasks = rng.choice([1, 1, 2, 4, 8, 12])
    fields = rng.choice([{}, {}, {"tasks_per_node": min(tasks, 4)}, {"nodes": min(tasks, 2)}])
    if wanted := rng.choice(WANTS):
        fields["gres" if tasks <= 2 and rng.random() < 0.6 else "node_gres"] = ((wanted, 1),)
    if rng.random() < 0.2:
        fields |= {"switches": 1, "switch_wait": rng.choice([0, 2000])}
    limit, memory = rng.choice([600, 1800, 3600]), rng.choice([0, 1000, 4000])
    return job(name, tasks, limit, user=rng.choice("abc"), memory=memory, **fields)


def check_holdings(bench):
    running = [each for each in bench.jobs.values() if each.state is JobState.RUNNING]
    on_nodes, by_user = Counter(), Counter()
    for each in running:
        (request,) = each.requests
        for name, _ in request.gres + request.node_gres:
            units = {s.node: s.tasks if request.gres else 1 for s in each.placement}
            if name == "matlab":
                units = {"": request.tasks if request.gres else 1}
            for node, count in units.items():
                has = dict(bench.nodes[node].gres) if node else {}
                only_a100 = name == "gpu" and "gpu:v100" not in has
                for counted in {name, name.partition(":")[0], *["gpu:a100"] * only_a100}:
                    on_nodes[node, counted] += count
                    by_user[each.user, counted] += count
    for (node, name), count in on_nodes.items():
        has = bench.nodes[node].gres if node else [("matlab", 3)]
        assert count <= sum(n for kind, n in has if kind.startswith(name))
    assert all(count <= LIMITS.get(name, count) for (_, name), count in by_user.items())
    return running


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_overdrawn_and_every_wait_has_its_reason(seed):
    rng = random.Random(seed)
    bench = random_bench(rng)
    for turn in range(200):
        if turn < 10:
            bench.report(jobs=[random_job(rng, f"{turn}.{n}") for n in range(4)])
        if turn == 6:
            bench.restart()
        bench.now += 120
        waiting = [name for name, each in bench.jobs.items() if each.state is JobState.IDLE]
        reasons = {name: bench.reason(name) for name in waiting}
        assert set(bench.starts()) == {name for name in waiting if reasons[name].rule == "ready"}
        assert "plugin" not in {reason.rule for reason in reasons.values()}
        running = check_holdings(bench)
        if not running and turn > 20:
            break
        for each in running:
            if rng.random() < 0.4 or bench.now - each.start_time > 400:
                bench.finish(each.id)
    left = {name: reason for name, reason in reasons.items() if not reason.never}
    assert all(reason.rule == "MAXGRES" for reason in left.values()), left
