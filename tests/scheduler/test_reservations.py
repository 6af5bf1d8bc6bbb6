"""Standing, administrative and managers' reservations."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, MANAGER, NOON, Bench, job, nodes, settings
from wikibridge.control.requests import ShowQueue
from wikibridge.model import (
    JobState,
    ManagerReservation,
    NodeState,
)
from wikibridge.scheduler import SchedulerError
from wikibridge.scheduler.planner.periods import periods
from wikibridge.scheduler.state.stored import AdminReservation

BERLIN = ZoneInfo("Europe/Berlin")


def berlin(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=BERLIN).timestamp())


@pytest.mark.parametrize(
    ("attributes", "now", "expected"),
    [
        (
            "STARTTIME=8:00:00 ENDTIME=17:00:00",
            "2027-03-27 09:00",
            [("03-27 08", "03-27 17"), ("03-28 08", "03-28 17")],
        ),
        (
            "STARTTIME=22:00:00 ENDTIME=6:00:00 DEPTH=1",
            "2027-10-31 04:00",
            [("10-30 22", "10-31 06"), ("10-31 22", "11-01 06")],
        ),
        ("DAYS=SAT,SUN DEPTH=3", "2027-03-26 12:00", [("03-27 00", "03-29 00")]),
        (
            "PERIOD=WEEK STARTTIME=1:08:00:00 ENDTIME=5:17:00:00",
            "2027-03-24 12:00",
            [("03-22 08", "03-26 17"), ("03-29 08", "04-02 17")],
        ),
    ],
)
def test_periods_follow_the_clock_on_the_wall(attributes, now, expected):
    [standing] = settings(f"SRCFG[r] HOSTLIST=n1 {attributes}").standing
    spans = [tuple(berlin(f"2027-{edge}:00") for edge in span) for span in expected]
    assert periods(standing, berlin(now), BERLIN, standing.depth) == spans


def test_a_job_that_would_run_into_a_period_waits_for_its_end():
    policy = "SRCFG[r] HOSTLIST=n1 STARTTIME=13:00:00 ENDTIME=15:00:00 USERLIST=bob"
    bench = Bench(
        policy,
        nodes(1),
        [job("long", 1, HOUR + 1), job("short"), job("own", 1, 2 * HOUR, user="bob")],
    )
    assert list(bench.starts()) == ["short", "own"]
    assert bench.reason("long").text.startswith("reservation r takes 1 node in 01:00:00, before")
    assert bench.reservations() == {"long": 3 * HOUR}
    assert list(bench.starts(3 * HOUR - 1)) == []
    assert bench.scheduler.next_wakeup(MANAGER, bench.now) == NOON + 3 * HOUR
    assert list(bench.starts(1)) == ["long"]


def test_part_of_a_node_can_be_reserved():
    policy = "SRCFG[p] PERIOD=INFINITY HOSTLIST=n1 RESOURCES=PROCS:1 TASKCOUNT=3 USERLIST=bob"
    assert list(
        Bench(policy, nodes(1), [job("a"), job("b"), job("c", 3, user="bob")]).starts()
    ) == ["a", "c"]
    assert list(
        Bench(policy, nodes(1), [job("c", 3, user="bob"), job("a"), job("b")]).starts()
    ) == ["c", "a"]


def test_a_floating_reservation_avoids_other_reservations_and_busy_nodes():
    policy = "SRCFG[any] PERIOD=INFINITY TASKCOUNT=1\nSRCFG[fixed] PERIOD=INFINITY HOSTLIST=n4"
    bench = Bench(policy, nodes(4), [job("r", on={"n3": 1}), job("a", 7), job("b")])
    assert bench.starts() == {"a": {"n3": 3, "n1": 4}}


@pytest.mark.parametrize(
    ("access", "admitted"),
    [
        ("USERLIST=alice GROUPLIST=staff", "abs"),
        ("USERLIST=alice TIMELIMIT=00:10:00 TIMELOGIC=AND", "s"),
        ("USERLIST=!alice", "bc"),
        ("USERLIST=alice,bob GROUPLIST=staff*", "b"),
        ("FLAGS=BYNAME USERLIST=alice,carol", "c"),
    ],
)
def test_access_lists(access, admitted):
    jobs = [
        job("a"),
        job("b", user="bob", group="staff"),
        job("c", user="carol", reservation="r"),
        job("s", 1, 600),
    ]
    assert (
        "".join(Bench(f"SRCFG[r] PERIOD=INFINITY HOSTLIST=n1 {access}", nodes(1), jobs).starts())
        == admitted
    )


@pytest.mark.parametrize(("mark", "node"), [("", "n1"), ("-", "n2")])
def test_affinity(mark, node):
    policy = f"SRCFG[r] PERIOD=INFINITY HOSTLIST=n1 USERLIST=alice{mark}"
    assert Bench(policy, nodes(2), [job("a")]).starts() == {"a": {node: 1}}


def test_a_job_that_names_a_reservation_is_confined_to_it():
    policy = "SRCFG[lab] HOSTLIST=n1 STARTTIME=13:00:00 ENDTIME=15:00:00 USERLIST=alice"
    bench = Bench(policy, nodes(2), [job("a", reservation="lab"), job("b", reservation="gone")])
    assert bench.starts() == {}
    assert bench.reason("b").never
    assert bench.starts(HOUR) == {"a": {"n1": 1}}


def test_a_managers_reservation_is_for_the_jobs_that_name_it():
    bench = Bench("", nodes(1), [job("a"), job("b", reservation="maint")])
    bench.report(reservations=[ManagerReservation("maint", ("n1",), NOON, NOON + 2 * HOUR)])
    assert list(bench.starts()) == ["b"]


def test_an_administrative_reservation_lasts_through_a_restart_until_it_ends():
    bench = Bench("", nodes(2), [job("r", on={"n1": 1}), job("a")])
    wanted = AdminReservation("SYSTEM", MANAGER, ("n1", "n2"), NOON, NOON + 600)
    reserved = bench.operations.reserve(wanted)
    assert reserved.name == "SYSTEM.0"
    assert reserved.warnings == ["these jobs may still be running on its nodes when it begins: r"]
    with pytest.raises(SchedulerError, match="only 0 of the 1 nodes"):
        bench.operations.reserve(wanted, tasks=1)
    bench.restart()
    assert bench.starts(599) == {}
    assert list(bench.starts(1)) == ["a"]
    assert not bench.questions.made_reservations()
    bench.now += 8 * 24 * HOUR
    bench.report(nodes(3))
    bench.step()
    bench.store()
    assert not any(isinstance(record, AdminReservation) for record in bench.stored.values())


PER_NODE = "\n".join(
    f"SRCFG[short{n}] PERIOD=INFINITY HOSTLIST=n{n} TASKCOUNT=1 RESOURCES=PROCS:1 USERLIST=bob"
    for n in (1, 2, 3)
)


def test_each_node_keeps_its_own_share_and_a_missing_nodes_is_not_taken_elsewhere():
    bench = Bench(PER_NODE, nodes(2), [job("a", 6, waited=600), job("b"), job("c", 2, user="bob")])
    assert bench.starts() == {"a": {"n1": 3, "n2": 3}, "c": {"n1": 1, "n2": 1}}


def test_a_node_may_leave_a_partial_reservation():
    bench = Bench("SRCFG[r] PERIOD=INFINITY HOSTLIST=n RESOURCES=PROCS:1 USERLIST=bob", nodes(3))
    bench.report(jobs=[job("a", 6)], gone_nodes=["n2"])
    assert bench.starts() == {"a": {"n1": 3, "n3": 3}}


DAY = 24 * HOUR
PATCH = "SRCFG[patch] HOSTLIST=ALL DAYS=THU STARTTIME=8:00:00 ENDTIME=12:00:00 USERLIST=root"


@pytest.mark.parametrize("depth", ["", " DEPTH=1", " DEPTH=30"])
def test_a_recurring_reservation_is_kept_beyond_its_depth(depth):
    bench = Bench(PATCH + depth, nodes(1), [job("long", 1, 4 * DAY), job("short", 1, 2 * DAY)])
    assert list(bench.starts()) == ["short"]
    assert "reservation patch takes 1 node in 2:20:00:00, before" in bench.reason("long").text
    assert bench.reservations() == {"long": 3 * DAY}


def test_a_job_reservation_months_ahead_avoids_the_window_too():
    running = job("r", 4, 99 * DAY, user="root", on={"n1": 4})
    bench = Bench(PATCH, nodes(1), [running, job("w", 4, 3 * DAY)])
    # Day 99 is a Tuesday, so it waits for Thursday noon.
    assert bench.reservations() == {"w": 101 * DAY}


@pytest.mark.parametrize(
    ("policy", "tasks", "days"),
    [
        (PATCH, 1, 7),
        (f"{PATCH}\n{PATCH.replace('patch', 'scrub').replace('THU', 'SUN')}", 1, 4),
        # Each node has a gap that is long enough, but not at the same time.
        (
            PATCH.replace("ALL", "n1")
            + "\n"
            + PATCH.replace("patch", "scrub").replace("THU", "SUN").replace("ALL", "n2"),
            8,
            4,
        ),
    ],
)
def test_a_job_that_fits_in_no_gap_says_so_and_is_in_nobodys_way(policy, tasks, days):
    running = job("r", 1, on={"n1": 1})
    waiting = [job("never", tasks, days * DAY, waited=HOUR), job("next", 8)]
    bench = Bench(policy, nodes(2), [running, *waiting])
    assert bench.starts() == {}
    assert bench.reason("never").never and "fits in no gap" in bench.reason("never").text
    assert bench.reservations() == {"next": HOUR}


@pytest.mark.parametrize("state", [JobState.IDLE, JobState.HOLD])
@pytest.mark.parametrize("order", [1, -1])
def test_showq_tells_a_job_that_fits_in_no_gap_from_one_that_does(state, order):
    gap = 7 * DAY - 4 * HOUR
    lengths = [4 * DAY, 5 * DAY, gap, gap + 1, 8 * DAY][::order]
    waiting = [job(f"j{n}", 1, length, state=state) for n, length in enumerate(lengths)]
    bench = Bench(PATCH, nodes(1), [job("first", 1, 4 * DAY, waited=HOUR), *waiting])
    rows = [row for page in bench.questions.queue(ShowQueue(), bench.now) for row in page]
    assert {row.wclimit for row in rows if row.never} == {gap + 1, 8 * DAY}
    assert [row.reason for row in rows] == [bench.reason(row.id).text for row in rows]


def test_a_job_that_only_a_down_node_could_hold_is_not_called_hopeless():
    n1, n2 = nodes(2)
    down = replace(n2, state=NodeState.DOWN)
    bench = Bench(PATCH.replace("ALL", "n1"), [n1, down], [job("long", 1, 8 * DAY)])
    assert (bench.reason("long").rule, bench.reason("long").never) == ("nodes down", False)


def test_a_job_waits_for_the_next_period_of_its_reservation_if_that_is_long_enough():
    inside = {"user": "root", "reservation": "patch"}
    bench = Bench(PATCH, nodes(1), [job("fits", **inside), job("long", 1, 5 * HOUR, **inside)])
    assert bench.reservations() == {"fits": 3 * DAY - 4 * HOUR}
    assert bench.reason("long").never


@pytest.mark.parametrize(
    ("start", "end", "begins", "minutes"),
    [("2:00", "3:00", "03:00", 60), ("2:30", "3:00", "03:30", 30), ("2:15", "2:45", "03:15", 30)],
)
def test_a_window_in_the_hour_skipped_in_spring_still_happens(start, end, begins, minutes):
    [standing] = settings(f"SRCFG[r] HOSTLIST=n1 STARTTIME={start}:00 ENDTIME={end}:00").standing
    first = berlin(f"2027-03-28 {begins}")
    assert periods(standing, berlin("2027-03-28 00:00"), BERLIN)[0] == (first, first + 60 * minutes)
