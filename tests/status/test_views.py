"""What the page is given, from a scheduler with no daemon."""

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, Bench, finished, job, nodes
from wikibridge.daemon.status.paging import Selection
from wikibridge.daemon.status.tables import read_nodes, read_queue, read_shares
from wikibridge.daemon.status.timeline import Viewport, read_timeline
from wikibridge.model import Node, NodeState, Outcome, Status


def chart_of(bench, **view):
    return finished(finished(read_timeline(bench.scheduler, bench.now)).chart(Viewport(**view)))


def bars(chart):
    return {(chart.claims[bar.claim].id, bar.top, bar.bottom) for bar in chart.bars}


def test_a_reservation_is_drawn_where_the_jobs_that_end_before_it_were():
    jobs = [job("short", 2, on={"n1": 2}), job("long", 2, 9 * HOUR, on={"n1": 2}), job("next", 2)]
    chart = chart_of(Bench("", nodes(1), jobs))
    assert bars(chart) == {("long", 0, 0.5), ("short", 0.5, 1), ("next", 0.5, 1)}


def test_neighbouring_nodes_make_one_bar_on_each_page():
    bench = Bench("", nodes(5), [job("wide", 16, on={f"n{n}": 4 for n in (1, 2, 3, 5)})])
    assert bars(chart_of(bench)) == {("wide", 0, 3), ("wide", 4, 5)}
    second = chart_of(bench, offset=2, limit=2)
    assert [lane.name for lane in second.lanes] == ["n3", "n4"]
    assert (bars(second), second.profile["running"][0]) == ({("wide", 0, 1)}, 16)


def test_the_profile_counts_a_processor_once_and_leaves_out_nodes_that_are_down():
    policy = "SRCFG[own] PERIOD=INFINITY HOSTLIST=n1,off USERLIST=alice"
    late = job("late", 3, on={"n1": 3}, ran=2 * HOUR)
    chart = chart_of(Bench(policy, [*nodes(1), Node("off", NodeState.DOWN, 4)], [late]))
    assert chart.procs == 4
    assert (chart.profile["running"][:2], chart.profile["standing"][:2]) == ([3, 0], [1, 4])


@pytest.mark.parametrize(
    ("view", "names"),
    [
        ({"search": "N4"}, ["n4"]),
        ({"search": "bob"}, ["n2", "n4"]),
        ({"search": "bob n4"}, ["n4"]),
        ({"only": "running"}, ["n1", "n2", "n4"]),
        ({"only": "running", "search": "n3"}, []),
        ({"only": "backfilled"}, []),
    ],
)
def test_the_timeline_finds_nodes_by_what_is_on_them(view, names):
    jobs = [job("a", on={"n1": 1}), job("b", 2, user="bob", on={"n2": 1, "n4": 1})]
    assert [lane.name for lane in chart_of(Bench("", nodes(4), jobs), **view).lanes] == names


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("12", ["12.head"]),
        ("u1", ["12.head"]),
        ("u1 plot", []),
        ("plot u1", []),
        ("plot u11", ["112.head"]),
    ],
)
def test_a_whole_name_means_itself_wherever_it_stands_in_a_search(search, found):
    jobs = [job("12.head", user="u1"), job("112.head", user="u11")]
    bench = Bench("", nodes(1), [jobs[0], replace(jobs[1], name="plot_u11")])
    table = finished(read_queue(bench.scheduler, bench.now)).table
    assert [row.id for row in finished(table.page(Selection(search=search))).rows] == found


def test_a_large_cluster_has_a_small_map():
    bench = Bench("", nodes(2500))
    found = finished(read_nodes(bench.scheduler, bench.now))
    assert len(found.cells) == 500
    assert (found.cells[-1].last, found.cells[-1].states) == ("n2500", {"Idle": 5})
    assert chart_of(bench).procs == 10_000


def test_a_node_whose_starts_keep_failing_shows_its_back_off():
    bench = Bench("", nodes(1))
    for number in range(8):
        bench.report(jobs=[job(f"j{number}")])
        for command in bench.decide():
            bench.settle(command, Outcome(Status.REFUSED, "no"))
        if bench.cluster.calendar.backing_off:
            break
    table = finished(read_nodes(bench.scheduler, bench.now)).table
    (line,) = finished(table.page(Selection(search="back-off"))).rows
    assert line.state == "Back-off"
    assert line.rests_until > bench.now


def test_jobs_may_come_and_go_while_the_queue_is_read():
    bench = Bench("", nodes(1), [job(f"j{n}", 4) for n in range(3000)])
    steps = read_queue(bench.scheduler, bench.now)
    next(steps)
    bench.step()
    bench.finish("j2999")
    table = finished(steps).table
    assert len({row.id for row in table.rows}) == len(table.rows) == 2999
    assert [row.id for row in finished(table.page(Selection(search="J2998"))).rows] == ["j2998"]


@pytest.mark.parametrize(
    ("terms", "clashes"),
    [
        ("USERLIST=nobody", ["long"]),
        ("USERLIST=alice", []),
        ("USERLIST=nobody TASKCOUNT=1 RESOURCES=PROCS:2", []),
        ("USERLIST=nobody TASKCOUNT=1 RESOURCES=PROCS:3", ["long"]),
    ],
)
def test_a_job_clashes_only_if_it_takes_what_a_reservation_keeps_from_it(terms, clashes):
    policy = f"SRCFG[r] PERIOD=DAY DEPTH=1 STARTTIME=14:00:00 ENDTIME=15:00:00 HOSTLIST=n1 {terms}"
    jobs = [job("short", 2, on={"n1": 2}), job("long", 2, 9 * HOUR, on={"n1": 2})]
    bench = Bench(policy, nodes(1), jobs)
    (reservation,) = finished(read_timeline(bench.scheduler, bench.now)).reservations.rows
    assert reservation.clashes == clashes


@pytest.mark.parametrize(
    ("target", "over"), [("20", True), ("20-", True), ("20+", False), ("25", False)]
)
def test_a_floor_or_a_target_that_is_just_met_is_not_exceeded(target, over):
    jobs = [job("a", 1, on={"n1": 1}), job("b", 3, on={"n1": 3}, user="bob")]
    bench = Bench(f"FSPOLICY DEDICATEDPS\nUSERCFG[alice] FSTARGET={target}", nodes(1), jobs)
    bench.poll(600)
    table = finished(read_shares(bench.scheduler, bench.now))
    assert [share.name for share in table.groups.get("over", [])] == ["alice"] * over
    assert table.groups["user"][0].name == ("alice" if over else "bob")
