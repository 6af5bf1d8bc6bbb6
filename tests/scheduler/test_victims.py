"""Which jobs make way for preemptors: as few and as cheap as will do, and never in vain."""

import os
from collections import Counter
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.bench import HOUR, NOON, Bench, job, nodes
from wikibridge.control.requests import ShowQueue
from wikibridge.model import JobState, Node, Outcome, Quota, Requeue, Start, Status

RUNS = int(os.environ.get("WIKIBRIDGE_FAULT_SEEDS", 100))
POLICY = """QOSWEIGHT 1\nQOSCFG[high] PRIORITY=100000 QFLAGS=PREEMPTOR\nQOSCFG[low] QFLAGS=PREEMPTEE
QOSCFG[mid] PRIORITY=5000 QFLAGS=PREEMPTEE
USERCFG[bob] QDEF=high\nUSERCFG[alice] QDEF=low\nUSERCFG[mia] QDEF=mid\n"""


def urgent(name, tasks=1, **fields):
    return job(name, tasks, user="bob", **fields)


def victim(name, node, procs=1, ran=60, **fields):
    return job(name, 1, 99 * HOUR, procs=procs, on={node: 1}, ran=ran, **fields)


def evicted(commands):
    return {command.job for command in commands if isinstance(command, Requeue)}


def test_preemptors_share_the_room_that_one_eviction_clears():
    running = [victim("a", "n1", 8), victim("b", "n2", 8)]
    bench = Bench(POLICY, nodes(2, 8), [*running, urgent("p"), urgent("q")])
    assert len(bench.step()) == 1
    assert set(bench.starts()) == {"p", "q"}


def test_one_that_arrives_later_shares_the_room_that_is_still_being_cleared():
    bench = Bench(
        POLICY, nodes(2, 8), [victim("a", "n1", 8), victim("b", "n2", 8, 99), urgent("p")]
    )
    bench.settle(*bench.decide())
    bench.report(jobs=[urgent("q", 7)])
    assert bench.step(5) == []
    assert bench.reason("q").text.endswith("to make way: a")


def test_a_later_preemptors_victim_spares_an_earlier_ones():
    running = [victim("cheap", "n1"), victim("big", "n2", 8)]
    waiting = [urgent("small", waited=HOUR), urgent("wide", procs=7)]
    bench = Bench(POLICY, [Node("n1", procs=1), Node("n2", procs=8)], [*running, *waiting])
    assert bench.step() == [Requeue("big")]
    assert bench.starts() == {"small": {"n2": 1}, "wide": {"n2": 1}}


def test_the_set_that_loses_least_goes_though_each_of_the_others_loses_less():
    many = [victim(f"s{number}", "n1", ran=100) for number in range(4)]
    bench = Bench(POLICY, nodes(2), [*many, victim("one", "n2", 4, ran=40), urgent("p", procs=4)])
    assert bench.step() == [Requeue("one")]


def test_a_lower_qos_goes_first_whatever_it_loses():
    running = [victim("old", "n1", 4, ran=HOUR), victim("new", "n2", 4, ran=1, user="mia")]
    assert Bench(POLICY, nodes(2), [*running, urgent("p", 4)]).step() == [Requeue("old")]


def test_a_job_that_cannot_be_requeued_is_no_victim():
    running = [victim("a", "n1", 2), victim("b", "n1", 2, flags=frozenset({"NOREQUEUE"}))]
    assert Bench(POLICY, nodes(1), [*running, urgent("p", 4)]).step() == []


@pytest.mark.parametrize("restart", [False, True])
def test_a_plan_whose_one_eviction_was_refused_is_not_repeated(restart):
    bench = Bench(
        POLICY,
        nodes(1),
        [job("a", 2, 9 * HOUR, on={"n1": 2}), victim("b", "n1", 2), urgent("p", 4)],
    )
    for command in bench.decide():
        if command.job == "a":
            bench.obey(command)
        else:
            bench.settle(command, Outcome(Status.REFUSED, "not rerunnable"))
    if restart:
        bench.restart()
    assert [evicted(bench.step(601)) for _ in range(6)] == [set()] * 6
    assert bench.jobs["a"].state is JobState.RUNNING


@pytest.mark.parametrize("limit", ["MAXJOB=1", "MAXPROC=4", "MAXNODE=1"])
def test_nobody_goes_for_a_preemptor_that_an_earlier_one_will_put_over_its_limit(limit):
    running = [victim("a", "n1", 4), victim("b", "n2", 4)]
    bench = Bench(
        f"{POLICY}USERCFG[bob] {limit}", nodes(2), [*running, urgent("p", 4), urgent("q", 4)]
    )
    assert len(bench.step()) == 1
    assert [command.job for command in bench.step()] == ["p"]


def test_nor_for_one_that_the_managers_quota_or_the_bank_will_stop():
    running = [victim("a", "n1", 4), victim("b", "n2", 4)]
    bench = Bench(POLICY, nodes(2), running)
    waiting = [urgent(name, 4, quotas=(("runs", 1),)) for name in "pq"]
    bench.report(jobs=waiting, quotas=[Quota("runs", 1, "max_run")])
    assert len(bench.step()) == 1

    bench = Bench(f"{POLICY}AMCFG[bank] TYPE=BUILTIN", nodes(2), running)
    bench.operations.deposit("lab", 6 * HOUR)
    bench.report(jobs=[urgent(name, 4, account="lab") for name in "pq"])
    assert len(bench.step()) == 1


def test_nor_for_one_that_would_get_a_type_of_which_an_earlier_one_has_the_last():
    kinds = {"n1": "gpu:a100", "n2": "gpu:a100", "n3": "gpu:v100"}
    machines = [Node(name, gres=((kind, 1),)) for name, kind in kinds.items()]
    gpu = {"gres": (("gpu", 1),)}
    jobs = [
        victim("a", "n1", **gpu),
        victim("b", "n2", **gpu),
        victim("c", "n3", user="zoe", **gpu),
    ]
    jobs += [urgent("p", **gpu), urgent("q", **gpu)]
    assert len(Bench(f"{POLICY}USERCFG[bob] MAXGRES=gpu:a100:1", machines, jobs).step()) == 1


@pytest.mark.parametrize(("window", "victims"), [("13:00:02", set()), ("13:02:00", {"a"})])
def test_nor_for_one_that_a_reservation_would_stop_once_its_victims_have_left(window, victims):
    policy = f"{POLICY}SRCFG[m] HOSTLIST=ALL STARTTIME={window} ENDTIME=14:00:00 USERLIST=root"
    assert (
        evicted(Bench(policy, nodes(1), [victim("a", "n1", 4), urgent("p", 4)]).step()) == victims
    )


@pytest.mark.parametrize(("passing", "times"), [(False, 1), (True, 3)])
def test_a_preemptor_whose_starts_fail_stops_evicting(passing, times):
    bench = Bench(POLICY, nodes(1), [job("a", 4, 9 * HOUR, on={"n1": 4}), urgent("p", 4)])
    evictions = 0
    for _ in range(30):
        for command in bench.decide():
            evictions += isinstance(command, Requeue)
            if command.job == "p":
                bench.settle(command, Outcome(Status.REFUSED, "no", passing=passing))
            else:
                bench.obey(command)
        # The victim takes its node back while the preemptor is deferred.
        if bench.cluster.overrides_of(bench.cluster.jobs["p"]).deferred_until > bench.now:
            bench.step()
        bench.now += 600
    assert evictions == times


def test_a_node_that_still_shows_its_victim_costs_no_second_one():
    running = [victim("a", "n1", 4), victim("b", "n2", 4, ran=99)]
    bench = Bench(POLICY, nodes(2, free_procs=0), [*running, urgent("p", 4)])
    assert bench.step() == [Requeue("a")]
    bench.report(nodes=nodes(1, free_procs=0))
    assert bench.step(5) == []
    assert "their nodes are not free yet" in bench.reason("p").text
    bench.report(nodes=nodes(1, free_procs=4))
    assert bench.starts() == {"p": {"n1": 4}}


@pytest.mark.parametrize(("slack", "victims"), [(119, set()), (120, {"a"})])
@pytest.mark.parametrize("bound", ["end date", "own reservation"])
def test_nobody_goes_for_a_preemptor_whose_time_would_run_out_while_they_leave(
    bound, slack, victims
):
    policy, fields = POLICY, {"end_date": NOON + HOUR + slack}
    if bound == "own reservation":
        policy += f"SRCFG[r] HOSTLIST=n1 USERLIST=bob,alice ENDTIME={13 * HOUR + slack}"
        fields = {"reservation": "r"}
    bench = Bench(policy, nodes(1), [victim("a", "n1", 4), urgent("p", 4, **fields)])
    assert evicted(bench.step()) == victims


def test_a_preemptor_clears_the_type_that_its_limit_allows_though_another_is_idle():
    machines = [Node(kind, procs=4, gres=((f"gpu:{kind}", 1),)) for kind in ("v100", "a100")]
    jobs = [victim("a", "v100", 4), urgent("p", gres=(("gpu", 1),))]
    bench = Bench(POLICY + "USERCFG[bob] MAXGRES=gpu:a100:0", machines, jobs)
    assert evicted(bench.step()) == {"a"}
    assert bench.starts() == {"p": {"v100": 1}, "a": {"a100": 1}}


def test_a_preemptor_whose_starts_have_failed_keeps_no_other_from_preempting():
    waiting = [urgent(name, 4, waited=60 - place) for place, name in enumerate("pqr")]
    bench = Bench(POLICY + "RESERVATIONPOLICY NEVER", nodes(1), [victim("a", "n1", 4), *waiting])
    bench.cluster.store_overrides(bench.cluster.jobs["p"], deferrals=1)
    assert evicted(bench.step()) == {"a"}
    assert list(bench.starts()) == ["q"]


def test_a_preemptor_that_holds_out_for_switches_says_so_and_keeps_no_other_from_preempting():
    names = ("x1", "x2", "y1")
    machines = [Node(name, procs=4, features=frozenset({f"switch-{name[0]}"})) for name in names]
    running = [victim("a", "x1", 4), victim("b", "y1", 4), victim("safe", "x2", 4, user="zoe")]
    first = urgent("p", 8, waited=60, switches=1, switch_wait=HOUR)
    others = [urgent(name, 8, switches=1) for name in "qr"]
    bench = Bench(POLICY + "RESERVATIONPOLICY NEVER", machines, [*running, first, *others])
    assert "it preempts nobody, since the nodes that it could free lie" in bench.reason("p").text
    assert evicted(bench.step()) == {"a", "b"}
    assert list(bench.starts()) == ["q"]


def test_nor_does_it_keep_those_like_it_from_free_nodes():
    names = ("x1", "x2", "y1")
    machines = [Node(name, procs=4, features=frozenset({f"switch-{name[0]}"})) for name in names]
    jobs = [victim("safe", "x2", 4, user="zoe"), *(urgent(name, 8, switches=1) for name in "qr")]
    first = urgent("p", 8, waited=60, switches=1, switch_wait=HOUR)
    assert list(Bench(POLICY + "BACKFILLPOLICY NONE", machines, [first, *jobs]).starts()) == ["q"]


OWNED = """QOSCFG[low] QFLAGS=PREEMPTEE\nUSERCFG[alice] QDEF=low\nUSERCFG[olga] QDEF=low
SRCFG[lab] HOSTLIST=n1 USERLIST=olga,alice,zoe OWNER=USER:olga FLAGS=OWNERPREEMPT """


@pytest.mark.parametrize(
    ("period", "guest", "expected"),
    [
        ("PERIOD=INFINITY", "alice", {"inside"}),
        ("PERIOD=INFINITY", "zoe", set()),
        ("PERIOD=INFINITY", "olga", set()),
        ("STARTTIME=14:00:00 ENDTIME=15:00:00", "alice", set()),
    ],
)
def test_an_owner_preempts_the_preemptees_in_its_reservation_whatever_their_priority(
    period, guest, expected
):
    running = [victim("inside", "n1", 4, user=guest, waited=9 * HOUR), victim("out", "n2", 4, 1)]
    bench = Bench(OWNED + period, nodes(2), [*running, job("own", 4, user="olga")])
    assert evicted(bench.step()) == expected
    assert list(bench.starts()) == ["own"] * len(expected)


tasks = st.tuples(st.integers(1, 4), st.sampled_from([0, 100, 400]), st.sampled_from([0, 0, 1]))
sizes = st.tuples(st.sampled_from([4, 8]), st.sampled_from([500, 1000]), st.sampled_from([0, 2]))


@st.composite
def busy_clusters(draw):
    """Nodes' sizes, and running jobs as node, size, seconds run and whether they may go."""
    capacity, running = draw(st.lists(sizes, min_size=1, max_size=3)), []
    for node, left in enumerate(capacity):
        for size in draw(st.lists(tasks, min_size=2, max_size=4)):
            if all(each <= most for each, most in zip(size, left, strict=True)):
                left = [most - each for each, most in zip(size, left, strict=True)]
                may_go = draw(st.integers(0, 5)) > 0
                running.append((node, size, draw(st.integers(1, 999)), may_go))
    return capacity, running


def asking(size):
    return {"procs": size[0], "memory": size[1], "gres": (("gpu", size[2]),) * bool(size[2])}


def bench_of(capacity, running, waiting):
    machines = [Node(f"n{number}", **asking(size)) for number, size in enumerate(capacity)]
    jobs = [
        victim(str(number), f"n{node}", ran=ran, user="alice" if may_go else "zoe", **asking(size))
        for number, (node, size, ran, may_go) in enumerate(running)
    ]
    jobs += [urgent(f"p{n}", count, **asking(size)) for n, (count, size) in enumerate(waiting)]
    return Bench(f"{POLICY}RESERVATIONPOLICY NEVER", machines, jobs)


def could_fit(capacity, staying, waiting):
    """By trying every way to lay the tasks out."""
    every = [size for count, size in waiting for _ in range(count)]
    for places in product(range(len(capacity)), repeat=len(every)):
        used = Counter()
        for node, size, *_ in [*staying, *zip(places, every, strict=True)]:
            used.update({(node, resource): amount for resource, amount in enumerate(size)})
        if all(amount <= capacity[node][resource] for (node, resource), amount in used.items()):
            return True
    return False


@settings(max_examples=RUNS)
@given(busy_clusters(), st.tuples(st.integers(1, 3), tasks))
def test_one_preemptor_destroys_the_least_work_that_would_let_it_start(cluster, preemptor):
    capacity, running = cluster
    may_go = [number for number, each in enumerate(running) if each[3]]

    def loss(numbers):
        return sum(running[number][1][0] * running[number][2] for number in numbers)

    choices = (c for count in range(len(may_go) + 1) for c in combinations(may_go, count))
    least = next(
        (
            loss(gone)
            for gone in sorted(choices, key=loss)
            if could_fit(capacity, [e for n, e in enumerate(running) if n not in gone], [preemptor])
        ),
        0,
    )
    assert loss(map(int, evicted(bench_of(*cluster, [preemptor]).step()))) == least


@settings(max_examples=RUNS)
@given(busy_clusters(), st.lists(st.tuples(st.just(1), tasks), min_size=2, max_size=4))
def test_sparing_any_victim_would_have_kept_a_preemptor_out(cluster, waiting):
    capacity, running = cluster
    bench = bench_of(capacity, running, waiting)
    first = bench.step()
    gone = {int(name) for name in evicted(first)}
    for name in evicted(first):
        bench.report(jobs=[replace(bench.jobs[name], state=JobState.HOLD)])
    second = bench.step()
    assert not evicted(second)
    # Those that needed no victim stay where they went.
    placed = [
        (int(command.placement[0].node[1:]), waiting[int(command.job[1:])][1])
        for command in first
        if isinstance(command, Start)
    ]
    started = [waiting[int(command.job[1:])] for command in second]
    for spared in gone:
        staying = [each for n, each in enumerate(running) if n not in gone or n == spared]
        assert not could_fit(capacity, staying + placed, started), spared


@pytest.mark.parametrize(
    ("policy", "fields", "cause"),
    [
        ("", {"user": "carol"}, "no job on its nodes can be preempted"),
        ("", {"flags": frozenset({"NOREQUEUE"})}, "no job on its nodes can be preempted"),
        ("QOSCFG[low] PRIORITY=200000", {}, "has a lower priority"),
        ("PREEMPTPOLICY SUSPEND", {}, "keeps its memory and GPUs"),
    ],
)
def test_a_preemptor_says_why_it_preempts_nobody(policy, fields, cause):
    gpu = (("gpu", 1),)
    jobs = [victim("a", "n1", gres=gpu, **fields), urgent("p", gres=gpu)]
    bench = Bench(POLICY + policy, nodes(1, gres=gpu), jobs)
    assert bench.step() == []
    assert cause in bench.reason("p").text
    (page,) = bench.questions.queue(ShowQueue(), bench.now)
    assert page[-1].reason == bench.reason("p").text


def test_a_preemptor_is_told_that_it_cannot_take_a_licence():
    licence = (("ansys", 1),)
    jobs = [victim("a", "n1", gres=licence), urgent("p", gres=licence)]
    bench = Bench(f"{POLICY}NODECFG[GLOBAL] GRES=ansys:1", nodes(1), jobs)
    assert bench.reason("p").text.endswith("preemption frees only nodes, not licences or limits")
