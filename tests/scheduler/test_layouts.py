"""Jobs on hosts of several nodes, tasks that go in groups, and managers' requests to reserve."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.bench import HOUR, NOON, Bench, job, nodes
from tests.support.real_cluster import PREEMPTION
from wikibridge.model import Cancel, Layout, ManagerReservation, Node, Request, Share, Start

FIRST = "NODEALLOCATIONPOLICY FIRSTAVAILABLE"


def vnodes(*hosts, **fields):
    """Two nodes of 4 processors and 400 MB for each host."""
    return [
        Node(f"{host}{part}", procs=4, memory=400, host=host, **fields)
        for host in hosts
        for part in range(2)
    ]


def laid(name, tasks=1, place="free", sharing="", **fields):
    return job(name, tasks, layout=Layout(place, sharing), **fields)


def part(node, **amounts):
    return Share(node, 0, amounts=tuple(amounts.items()))


@pytest.mark.parametrize(
    ("place", "tasks", "procs", "expected"),
    [
        ("free", 3, 2, {"a0": 2, "a1": 1}),
        ("scatter", 2, 1, {"a0": 1, "b0": 1}),
        ("vscatter", 3, 1, {"a0": 1, "a1": 1, "b0": 1}),
        ("pack", 3, 2, {"a0": 2, "a1": 1}),
        ("scatter", 2, 6, {"a0": 1, "a1": 0, "b0": 1, "b1": 0}),
    ],
)
def test_arrangements(place, tasks, procs, expected):
    bench = Bench(FIRST, vnodes("a", "b"), [laid("1", tasks, place, procs=procs)])
    assert dict(bench.starts()["1"]) == expected


@pytest.mark.parametrize(
    ("place", "tasks", "procs", "words"),
    [
        ("scatter", 3, 1, "each task needs a host of its own, so 2 of its 3 tasks fit"),
        ("vscatter", 1, 5, "no node that it can use has more than 4"),
        ("pack", 3, 3, "must be on one host, so 2 of its 3 tasks fit"),
        ("free", 1, 9, "no host that it can use has more than 8"),
        ("free", 3, 5, "within one host, so 2 of its 3 tasks fit"),
    ],
)
def test_what_can_never_fit_says_why(place, tasks, procs, words):
    bench = Bench(FIRST, vnodes("a", "b"), [laid("1", tasks, place, procs=procs)])
    assert bench.starts() == {}
    assert words in bench.reason("1").text and bench.reason("1").never


def test_a_task_draws_each_resource_from_where_it_is_and_holds_only_that():
    host = [*vnodes("a"), Node("a", procs=0, gres=(("gpu", 1),), host="a")]
    bench = Bench(FIRST, host, [laid("1", procs=5, memory=100, gres=(("gpu", 1),), waited=9)])
    (start,) = bench.step()
    assert {
        share.node: (share.tasks, +Counter(dict(share.amounts))) for share in start.placement
    } == {
        "a0": (1, {"procs": 4, "memory": 100}),
        "a1": (0, {"procs": 1}),
        "a": (0, {"gres:gpu": 1}),
    }
    bench.restart()
    bench.report(jobs=[laid("2", procs=4), laid("3", procs=3, memory=700)])
    assert list(bench.starts()) == ["3"]


def test_unlike_tasks_are_packed_and_one_needs_no_processor():
    requests = (Request(2, 4), Request(1, 0, memory=100))
    bench = Bench(
        FIRST,
        vnodes("a", "b"),
        [laid("0", on={"a0": 1}), laid("1", place="pack", requests=requests)],
    )
    assert {node[0] for node in bench.starts()["1"]} == {"b"}


@pytest.mark.parametrize(
    ("asked", "setting", "others"),
    [
        ("", "", 7),
        ("excl", "", 4),
        ("exclhost", "", 0),
        ("excl", "ignore_excl", 7),
        ("shared", "default_excl", 7),
        ("", "default_exclhost", 0),
        ("shared", "force_exclhost", 0),
    ],
)
def test_what_a_job_leaves_to_others(asked, setting, others):
    rivals = [laid(f"r{number}", sharing="shared") for number in range(8)]
    bench = Bench(
        FIRST, vnodes("a", sharing=setting), [laid("1", sharing=asked, waited=9), *rivals]
    )
    assert len(bench.starts()) == 1 + others
    bench.restart()
    assert bench.starts() == {}


def test_a_whole_host_is_waited_for_and_backfill_does_not_delay_it():
    jobs = [laid("0", on={"a1": 1}), laid("1", sharing="exclhost", waited=9)]
    bench = Bench(
        FIRST, vnodes("a"), [*jobs, laid("long", wclimit=2 * HOUR), laid("short", wclimit=60)]
    )
    assert list(bench.starts()) == ["short"]
    assert bench.reservations()["1"] == HOUR
    bench.finish("short")
    assert "hosts to itself" in bench.reason("1").text


@pytest.mark.parametrize(
    ("tasks", "outgrows", "racks"), [(2, True, 0), (3, True, 2), (3, False, 0)]
)
def test_a_job_leaves_its_group_only_if_no_group_could_hold_it(tasks, outgrows, racks):
    racked = [replace(n, features=frozenset({f"rack={i % 2}"})) for i, n in enumerate(nodes(4))]
    layout = Layout("scatter", groups=("rack",), outgrows_groups=outgrows)
    busy = [laid("a", 4, on={"n1": 4})] + [laid("b", 4, on={"n2": 4})] * (tasks == 2)
    bench = Bench(FIRST, racked, [*busy, job("1", tasks, layout=layout)])
    assert len({int(node[1]) % 2 for node in bench.starts().get("1", ())}) == racks
    assert racks or "the same rack" in bench.reason("1").text


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["free", "pack", "scatter", "vscatter"]),
            st.sampled_from(["", "", "excl", "exclhost"]),
            st.lists(
                st.builds(Request, st.integers(1, 3), st.integers(0, 6), st.integers(0, 500)),
                min_size=1,
                max_size=2,
            ),
        ),
        max_size=6,
    )
)
def test_each_start_has_all_that_it_asks_for_and_no_node_is_overcommitted(asked):
    jobs = [laid(str(n), 1, *how, requests=tuple(parts)) for n, (*how, parts) in enumerate(asked)]
    bench, used = Bench(FIRST, vnodes("a", "b", "c"), jobs), Counter()
    for start in bench.step():
        wanted, drawn = Counter(), Counter()
        for share in start.placement:
            request = bench.jobs[start.job].requests[share.request]
            due = {"procs": share.tasks * request.procs, "memory": share.tasks * request.memory}
            for name in due:
                amount = dict(share.amounts).get(name, 0) if share.amounts else due[name]
                wanted[share.node[0], share.request, name] += due[name]
                drawn[share.node[0], share.request, name] += amount
                used[share.node, name] += amount
        assert drawn == wanted
        assert sum(share.tasks for share in start.placement) == bench.jobs[start.job].tasks
    assert all(amount <= (4 if name == "procs" else 400) for (_, name), amount in used.items())


@pytest.mark.parametrize(("procs", "expected"), [(8, [8]), (6, [4, 4]), (4, [4, 4])])
def test_tasks_in_groups_are_packed_in_whole_groups(procs, expected):
    bench = Bench(FIRST, nodes(2, procs), [job("1", 8, task_group=4)])
    assert list(bench.starts()["1"].values()) == expected


def test_a_group_of_tasks_waits_for_room_on_one_node():
    running = job("0", 3, on={"n1": 1, "n2": 1, "n3": 1})
    bench = Bench(FIRST, nodes(3), [running, job("1", 8, task_group=4)])
    assert bench.starts() == {} and bench.reservations() == {"1": HOUR}
    assert "4 at a time to a node" in bench.reason("1").text


def test_a_manager_keeps_part_of_a_node_and_its_jobs_get_only_that():
    kept = ManagerReservation("R1", ("n1",), NOON, NOON + 2 * HOUR, (part("n1", procs=3),))
    bench = Bench(FIRST, nodes(1))
    inside = [laid(f"in{number}", reservation="R1", waited=9) for number in range(4)]
    bench.report(reservations=[kept], jobs=[*inside, laid("out1"), laid("out2")])
    assert list(bench.starts()) == ["in0", "in1", "in2", "out1"]


def asking(name, tasks, *starts, **fields):
    request = laid(name, tasks, **fields)
    return [
        ManagerReservation(name, (), NOON + s, NOON + s + HOUR, request=request) for s in starts
    ]


def test_a_request_is_granted_before_jobs_start_and_its_nodes_are_kept_at_once():
    bench = Bench(FIRST, nodes(1), [laid("long", 2, wclimit=3 * HOUR)])
    bench.report(reservations=[*asking("R1", 3, HOUR), *asking("R2", 2, HOUR)])
    assert bench.decide() == [Start("R1", (Share("n1", 3),)), Cancel("R2")]
    assert bench.send(Start("R1", (Share("n1", 3),)))
    assert bench.decide() == []


def test_a_request_must_fit_in_each_of_its_periods():
    bench = Bench(FIRST, nodes(2), [laid("0", 4, on={"n1": 4}, wclimit=2 * HOUR)])
    later = ManagerReservation("M", ("n2",), NOON + 5 * HOUR, NOON + 6 * HOUR)
    requests = [*asking("S1", 1, HOUR, 5 * HOUR), *asking("S2", 1, 3 * HOUR, 5 * HOUR)]
    bench.report(reservations=[later, *requests, *asking("R3", 1, -2 * HOUR)])
    assert bench.decide() == [Cancel("S1"), Start("S2", (Share("n1", 1),)), Cancel("R3")]


def test_an_answer_that_was_lost_is_given_again():
    bench = Bench(FIRST, nodes(1))
    bench.report(reservations=asking("R1", 1, HOUR))
    first = bench.decide()
    bench.now = bench.scheduler.next_wakeup("rm", bench.now)
    assert bench.decide() == first != []


@pytest.mark.parametrize("place", ["free", "scatter"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_only_host_that_suits_one_request_is_left_to_it(place, order):
    hosts = [Node(name, procs=4, memory=size) for name, size in (("a", 900), ("b", 9), ("c", 9))]
    requests = (Request(1, 1, memory=800), Request(2, 4))[::order]
    assert Bench(FIRST, hosts, [laid("1", place=place, requests=requests)]).starts()


@pytest.mark.parametrize("waited", [0, 9])
def test_a_task_with_no_processor_shares_no_exclusive_node(waited):
    jobs = [laid("1", sharing="excl", waited=5), laid("2", procs=0, waited=waited)]
    first, second = Bench(FIRST, vnodes("a"), jobs).starts().values()
    assert first.keys().isdisjoint(second)


def test_a_preemptor_that_needs_a_whole_host_clears_all_its_nodes():
    victims = [laid(node, 1, on={node: 1}, user="alice") for node in ("a0", "a1")]
    urgent = laid("1", sharing="exclhost", user="bob")
    bench = Bench(f"{PREEMPTION}PREEMPTPOLICY REQUEUE", vnodes("a"), [*victims, urgent])
    assert {command.job for command in bench.step()} == {"a0", "a1"}
    assert "1" in bench.starts()
