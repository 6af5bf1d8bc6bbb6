"""No job waits for ever behind smaller ones: under a limit, or behind a job for other nodes."""

import os
import random
from itertools import permutations

import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, NOON, Bench, job, nodes
from wikibridge.control.requests import ShowQueue
from wikibridge.model import JobState, Layout, Node, Quota, Request

DAY = 24 * HOUR
GPU = (("gpu", 1),)
LIMITED = "GROUPCFG[users] MAXPROC=4\n"


def under_limit(policy, waited, *later):
    """One of four processors is held for another hour, and an old job needs all four."""
    running = job("r", 1, 2 * HOUR, on={"n1": 1}, ran=HOUR)
    return Bench(policy, nodes(4), [running, job("old", 4, waited=waited), *later])


@pytest.mark.parametrize(
    "policy",
    ["", "QUEUEPOLICY RECOMMENDED", "BACKFILLPOLICY NONE", "JOBPRIOACCRUALPOLICY FULLPOLICY"],
)
def test_after_a_day_later_jobs_use_the_limits_room_only_if_they_end_in_time(policy):
    later = [job("long", 1, HOUR + 1, user="bob"), job("short", 1, HOUR, user="bob")]
    assert set(under_limit(LIMITED + policy, DAY - 1, *later).starts()) == {"long", "short"}
    bench = under_limit(LIMITED + policy, DAY, *later)
    assert list(bench.starts()) == ["short"]
    assert bench.reason("long").text == (
        "it would delay job old, which has waited 1:00:00:00 and shares MAXPROC for group users"
    )
    assert bench.reason("old").rule == "MAXPROC"
    assert bench.reservations() == {}


@pytest.mark.parametrize(("setting", "starts"), [("2:00:00", []), ("-1", ["long"])])
def test_the_day_is_a_setting(setting, starts):
    bench = under_limit(f"{LIMITED}LIMITOVERTAKETIME {setting}", 3 * HOUR, job("long", 1, DAY))
    assert list(bench.starts()) == starts


def test_what_the_old_job_will_not_need_stays_open_and_other_groups_are_not_held():
    later = [job("a", 1, DAY), job("b", 1, DAY), job("c", 1, DAY, group="others")]
    bench = Bench(
        "GROUPCFG[DEFAULT] MAXPROC=5",
        nodes(4),
        [job("r", 2, on={"n1": 2}), job("old", 4, waited=DAY), *later],
    )
    assert list(bench.starts()) == ["a", "c"]


@pytest.mark.parametrize(
    "hopeless", [{"tasks": 5}, {"features": (frozenset({"none"}),)}, {"state": JobState.HOLD}]
)
def test_a_job_that_could_not_run_anyway_holds_nobody_back(hopeless):
    old = job("old", **{"tasks": 4, "waited": 9 * DAY} | hopeless)
    bench = Bench(LIMITED, nodes(4), [job("r", on={"n1": 1}), old, job("long", 1, DAY)])
    assert list(bench.starts()) == ["long"]


def four_gpus_each():
    return nodes(3, memory=1000, gres=(("gpu", 4),))


@pytest.mark.parametrize(
    ("limit", "asks"),
    [("MAXGRES=gpu:4", {"node_gres": (("gpu", 4),)}), ("MAXNODE=2", {"memory": 400})],
)
def test_nor_does_one_that_needs_too_many_nodes_for_its_limit(limit, asks):
    jobs = [job("r", 3, on={"n1": 3}, user="zoe"), job("old", 6, waited=9 * DAY, **asks)]
    bench = Bench(
        f"USERCFG[alice] {limit}", four_gpus_each(), [*jobs, job("new", 1, DAY, gres=GPU)]
    )
    assert bench.reason("old").never
    assert bench.reservations() == {}
    assert bench.forecast("old").start is None
    assert list(bench.starts()) == ["new"]


def test_the_room_that_is_kept_counts_the_gpus_of_every_node_that_the_old_job_needs():
    old = job("old", 8, waited=DAY, node_gres=(("gpu", 4),))
    jobs = [job("r", on={"n1": 1}, gres=GPU), old, job("new", 1, DAY, gres=GPU)]
    bench = Bench("USERCFG[alice] MAXGRES=gpu:8", four_gpus_each(), jobs)
    assert bench.starts() == {}
    assert bench.reason("new").rule == "LIMITOVERTAKETIME"


def test_a_later_job_does_not_cost_an_old_one_the_reservation_that_it_holds():
    other = job("r", 2, on={"n1": 2}, group="others")
    jobs = [other, job("old", 4, waited=DAY), job("short", 1, 60)]
    bench = Bench("GROUPCFG[users] MAXJOB=1", nodes(1), jobs)
    assert bench.starts() == {}
    assert bench.reservations() == {"old": HOUR}


def test_an_administrators_priority_passes_it():
    bench = under_limit(LIMITED, DAY, job("long", 1, DAY))
    bench.operations.set_priority("long", 5, relative=False)
    assert list(bench.starts()) == ["long"]


def test_the_listing_tells_those_that_are_held_from_those_that_are_not():
    later = [job("fits", 1, 60), job("held", 1, DAY), job("also", 1, DAY)]
    bench = under_limit(LIMITED, DAY, *later)
    bench.step()
    rows = {row.id: row for page in bench.questions.queue(ShowQueue(), bench.now) for row in page}
    assert [rows[name].rule for name in ("held", "also")] == ["LIMITOVERTAKETIME"] * 2


def test_a_managers_quota_is_kept_in_the_same_way():
    def drawing(name, amount, *more, **fields):
        return job(name, amount, *more, quotas=(("cpus", amount),), **fields)

    bench = Bench("", nodes(4))
    jobs = [drawing("r", 1, on={"n1": 1}), drawing("old", 4, waited=DAY)]
    jobs += [drawing("long", 1, DAY), drawing("short", 1, 60)]
    bench.report(jobs=jobs, quotas=[Quota("cpus", 4, "GrpTRES")])
    assert list(bench.starts()) == ["short"]


def mixed(policy, *waiting):
    machines = [Node("n1", procs=4), Node("n2", procs=4), Node("g1", procs=4, gres=(("gpu", 2),))]
    running = [job("c1", 3, on={"n1": 3}), job("c2", 4, on={"n2": 4})]
    running.append(job("g", 1, 9 * HOUR, procs=2, on={"g1": 1}, gres=GPU))
    return Bench(f"QUEUETIMEWEIGHT 1000\n{policy}", machines, [*running, *waiting])


@pytest.mark.parametrize("first", ["gpu", "cpu"])
def test_depth_counts_among_the_jobs_for_the_same_nodes(first):
    def waited(name, rank=0):
        return (8 if name == first else 7) * HOUR - rank

    waiting = [job(f"gpu{n}", 2, gres=GPU, waited=waited("gpu", n)) for n in (1, 2)]
    waiting += [job(f"cpu{n}", 2, procs=4, waited=waited("cpu", n)) for n in (1, 2)]
    assert mixed("", *waiting).reservations().keys() == {f"{first}1"}
    assert mixed("QUEUEPOLICY RECOMMENDED", *waiting).reservations().keys() == {"gpu1", "cpu1"}
    assert len(mixed("QUEUEPOLICY RECOMMENDED\nRESERVATIONDEPTH 2", *waiting).reservations()) == 4


def test_a_job_that_waits_for_memory_leaves_the_next_one_protected_too():
    machines = [Node("n1", procs=4, memory=100), Node("fat", procs=4, memory=900)]
    jobs = [job("r", 3, on={"n1": 3}), job("f", 4, DAY, on={"fat": 4})]
    jobs += [job("top", memory=500, waited=9 * HOUR), job("big", 4, waited=8 * HOUR)]
    policy = "QUEUETIMEWEIGHT 1000\nQUEUEPOLICY RECOMMENDED"
    bench = Bench(policy, machines, [*jobs, job("small", 1, 2 * HOUR)])
    assert bench.starts() == {}
    assert bench.reservations() == {"top": DAY, "big": HOUR}


def test_a_job_holds_no_reservation_that_comes_too_late_for_its_end_date():
    bench = Bench("", nodes(1), [job("r", 2, DAY, on={"n1": 2}), job("next", 3)])
    bench.report(jobs=[job("late", 4, waited=HOUR, end_date=bench.now + 5 * HOUR)])
    assert bench.reservations() == {"next": DAY}


TYPED = [Node(kind, procs=8, gres=((f"gpu:{kind}", 4),)) for kind in ("a100", "v100")]
NO_A100 = "USERCFG[alice] MAXGRES=gpu:a100:0\n"


def holding(kind, hours, user="zoe"):
    return job(kind, 1, hours * HOUR, user=user, on={kind: 1}, gres=((f"gpu:{kind}", 1),))


@pytest.mark.parametrize("also", [[], [holding("a100", 1)]])
def test_a_job_reserves_the_type_that_its_limit_allows_though_another_is_free_sooner(also):
    big = job("big", waited=60, gres=(("gpu", 4),))
    small = job("small", 1, 9 * HOUR, user="zoe", gres=(("gpu:v100", 1),))
    bench = Bench(NO_A100, TYPED, [holding("v100", 5), *also, big, small])
    assert bench.reservations() == {"big": 5 * HOUR}
    assert not bench.starts()


def test_a_job_that_maxnode_keeps_off_scattered_processors_reserves_a_node():
    running = [job(f"r{n}", 2, user="zoe", on={f"n{n}": 2}) for n in (1, 2, 3)]
    small = [job(f"s{n}", 2, 9 * HOUR, user="zoe") for n in (1, 2, 3)]
    bench = Bench("USERCFG[alice] MAXNODE=1", nodes(3), [*running, job("big", 4, waited=9), *small])
    assert bench.reason("big").text.startswith("on the nodes that are free, it needs 2 nodes")
    assert bench.reservations()["big"] == HOUR
    assert len(bench.starts()) == 2


@pytest.mark.parametrize(
    "asks",
    [
        {"tasks": 5, "gres": GPU},
        {"tasks": 2, "nodes": 2, "gres": GPU},
        {"tasks": 2, "nodes": 2, "node_gres": GPU},
        {"tasks": 9, "node_gres": GPU},
    ],
)
def test_a_job_that_must_take_a_forbidden_type_says_so_and_reserves_nothing(asks):
    running = [job(n.name, 8, user="zoe", on={n.name: 8}) for n in TYPED]
    bench = Bench(NO_A100, TYPED, [*running, job("big", **asks)])
    assert (bench.reason("big").rule, bench.reason("big").never) == ("MAXGRES", True)
    assert not bench.reservations()


@pytest.mark.parametrize("policy", ["BACKFILLPOLICY NONE", "GROUPCFG[users] MAXJOB=1"])
@pytest.mark.parametrize(
    "asks",
    [
        {"tasks": 2, "memory": 800, "layout": Layout()},
        {"requests": (Request(memory=800), Request(memory=700))},
        {"gres": GPU, "layout": Layout(), "features": (frozenset({"a100"}),)},
    ],
)
def test_a_job_that_its_limits_allow_on_no_nodes_holds_nobody_back(policy, asks):
    machines = [replace(n, memory=1000, features=frozenset({n.name})) for n in TYPED]
    policy += f"\nENABLEMULTIREQJOBS TRUE\n{NO_A100}USERCFG[alice] MAXNODE=1"
    bench = Bench(policy, machines, [job("stuck", waited=2 * DAY, **asks), job("next", user="bob")])
    assert not bench.reservations()
    assert list(bench.starts()) == ["next"]


def test_such_a_job_keeps_no_room_under_a_limit_while_others_run():
    machines = [replace(node, memory=1000) for node in TYPED]
    policy = "ENABLEMULTIREQJOBS TRUE\nUSERCFG[alice] MAXNODE=1\nGROUPCFG[users] MAXPROC=2"
    stuck = job("stuck", waited=2 * DAY, requests=(Request(memory=800), Request(memory=700)))
    others = [job("r", 1, 10 * HOUR, user="zoe", on={"v100": 1}), job("next", 1, DAY, user="bob")]
    assert list(Bench(policy, machines, [stuck, *others]).starts()) == ["next"]


def test_nor_does_it_block_the_queue_while_its_forbidden_nodes_are_busy():
    machines = [replace(node, features=frozenset({node.name})) for node in TYPED]
    stuck = job("stuck", waited=60, gres=GPU, layout=Layout(), features=(frozenset({"a100"}),))
    others = [job("r", 8, user="zoe", on={"a100": 8}), job("next", user="bob")]
    bench = Bench(f"{NO_A100}BACKFILLPOLICY NONE", machines, [stuck, *others])
    assert list(bench.starts()) == ["next"]


@pytest.mark.parametrize("policy", ["", "QUEUEPOLICY RECOMMENDED"])
@pytest.mark.parametrize("a100s", [(4,), (2, 4), (1, 4), (1, 3, 1)])
def test_a_job_takes_what_its_limit_allows_of_one_type_and_the_rest_of_another(policy, a100s):
    machines = [Node(f"a{i}", procs=8, gres=(("gpu:a100", n),)) for i, n in enumerate(a100s)]
    machines.append(Node("v", procs=8, gres=(("gpu:v100", 2),)))
    policy += "\nUSERCFG[alice] MAXGRES=gpu:a100:2"
    for order in permutations(machines):
        tasks = Bench(policy, list(order), [job("j", 4, gres=GPU)]).starts()["j"]
        assert (tasks["v"], sum(tasks.values())) == (2, 4)


def test_a_limit_on_a_type_is_kept_by_a_later_request_too():
    policy, asks = f"{NO_A100}ENABLEMULTIREQJOBS TRUE", (Request(), Request(gres=GPU))
    for order in permutations(TYPED):
        assert "v100" in Bench(policy, list(order), [job("j", requests=asks)]).starts()["j"]


def test_a_job_at_its_maxnode_reserves_no_type_that_is_forbidden():
    running = [job("own", on={"n1": 1}), job("a", 8, user="zoe", on={"a100": 8})]
    running.append(job("v", 8, 5 * HOUR, user="zoe", on={"v100": 8}))
    policy = NO_A100 + "USERCFG[alice] MAXNODE=1"
    bench = Bench(policy, [*TYPED, *nodes(1, 1)], [*running, job("j", gres=GPU)])
    assert bench.reservations() == {"j": 5 * HOUR}


def test_a_job_that_holds_out_on_the_type_that_it_may_have_keeps_no_other_waiting():
    a100 = Node("a100", procs=8, gres=(("gpu:a100", 4),))
    apart = [
        Node(name, procs=4, gres=(("gpu:v100", 1),), features=frozenset({f"switch-{name[0]}"}))
        for name in ("x1", "x2", "y1")
    ]
    asks = {"tasks": 2, "gres": GPU, "switches": 1}
    jobs = [job("r", 4, user="zoe", on={"x1": 4}), job("waits", switch_wait=DAY, waited=9, **asks)]
    bench = Bench(f"{NO_A100}RESERVATIONPOLICY NEVER", [*apart, a100], [*jobs, job("j", **asks)])
    assert bench.reason("waits").rule == "switches"
    assert list(bench.starts()) == ["j"]


def test_jobs_that_name_no_type_do_not_starve_one_under_a_limit_on_the_type_that_they_get():
    old = job("old", waited=DAY, gres=(("gpu:a100", 4),))
    later = [job("long", 1, HOUR + 1, gres=GPU), job("short", 1, HOUR, gres=GPU)]
    full = job("full", 8, 9 * HOUR, user="zoe", on={"v100": 8})
    jobs = [holding("a100", 1, "alice"), full, old, *later]
    bench = Bench("USERCFG[alice] MAXGRES=gpu:a100:4", TYPED, jobs)
    assert bench.reason("long").rule == "LIMITOVERTAKETIME"
    assert list(bench.starts()) == ["short"]


@pytest.mark.parametrize(
    ("asks", "rule"),
    [
        ({"tasks": 9}, "MAXPROC"),
        ({"gres": (("matlab", 2),)}, "floating resource"),
        ({"end_date": NOON + 60}, "end date"),
    ],
)
def test_a_full_limit_does_not_hide_that_a_job_can_never_run(asks, rule):
    policy = "USERCFG[alice] MAXJOB=1 MAXPROC=8\nNODECFG[GLOBAL] GRES=matlab:1"
    bench = Bench(policy, nodes(4), [job("r", on={"n1": 1}), job("j", **asks)])
    assert (bench.reason("j").rule, bench.reason("j").never) == (rule, True)


LONGEST = 4 * HOUR
STEP = 1200


def random_site(dice):
    machines = [
        Node(f"n{number}", procs=dice.choice([4, 8]), memory=dice.choice([1000, 4000]))
        for number in range(dice.randint(2, 4))
    ]
    machines += [Node(name, procs=4, memory=4000, gres=((f"gpu:{name}", 4),)) for name in "gh"]
    limits = ["MAXPROC=8", "MAXJOB=2", "MAXNODE=1", "MAXNODE=2", "MAXPS=115200", "MAXMEM=6000"]
    limits += [f"MAXGRES=gpu:{most}" for most in (1, 2, 4, "g:0", "g:2")]
    lines = [
        dice.choice(["", "QUEUEPOLICY RECOMMENDED"]),
        f"BACKFILLPOLICY {dice.choice(['FIRSTFIT', 'BESTFIT', 'NONE'])}",
        f"{dice.choice(['USERCFG', 'GROUPCFG'])}[DEFAULT] {dice.choice(limits)}",
        dice.choice(["", "SRCFG[r] HOSTLIST=n0 STARTTIME=1:00:00 ENDTIME=3:00:00 USERLIST=root"]),
    ]
    return "\n".join(lines), machines


def random_job(dice, name, large):
    user = dice.choice("abc")
    gpus = {dice.choice(["gres", "node_gres"]): GPU * (dice.random() < 0.3)}
    request = {"memory": dice.choice([0, 100, 700]), **gpus}
    tasks = dice.choice([4, 6, 8]) if large else 1
    limit = dice.choice([HOUR, 2 * HOUR, LONGEST])
    return job(name, tasks, limit, user=user, group="xy"[user == "c"], **request)


@pytest.mark.parametrize("seed", range(int(os.environ.get("WIKIBRIDGE_FAULT_SEEDS", 8))))
def test_every_job_that_could_run_starts_though_small_ones_never_stop_coming(seed):
    """Small jobs are topped up as they start, so nothing ever drains by chance."""
    dice = random.Random(seed)
    policy, machines = random_site(dice)
    bench, count = Bench(policy, machines), 0
    large = [random_job(dice, f"large{number}", large=True) for number in range(4)]
    # A day of being overtaken, and then for each a drain of its limit, one of nodes, and its run.
    for step in range(9 + (DAY + len(large) * 3 * LONGEST) // STEP):
        for each in list(bench.jobs.values()):
            if each.state.finished:
                del bench.jobs[each.id]
            elif each.start_time and each.start_time + each.wclimit <= bench.now:
                bench.finish(each.id)
        idle = sum(e.state is JobState.IDLE and e.id[0] != "l" for e in bench.jobs.values())
        new = [random_job(dice, str(count := count + 1), False) for _ in range(min(8 - idle, 4))]
        new += large * (step == 9)
        bench.report(jobs=[replace(each, queue_time=bench.now) for each in new])
        bench.step()
        bench.now += STEP
        left = [e.id for e in bench.jobs.values() if e.state is JobState.IDLE and e.id[0] == "l"]
        if step >= 9 and not left:
            return
    for name in left:
        assert bench.reason(name).never, policy
        # At noon no job is long enough to reach the reservation.
        assert not Bench(policy, machines, [bench.jobs[name]]).starts(), policy


def test_those_that_it_held_back_start_in_the_same_cycle_once_the_old_job_has():
    """The old job comes between them by priority, and starts on the hard limit."""
    policy = "GROUPCFG[users] MAXPROC=4,8\nBACKFILLPOLICY NONE\nQUEUETIMEWEIGHT 0\nUSERWEIGHT 1\n"
    policy += "USERCFG[bob] PRIORITY=9\nUSERCFG[alice] PRIORITY=5"
    later = [job("ahead", 1, DAY, user="bob"), job("behind", 1, DAY, user="bob", nice=7)]
    assert list(under_limit(policy, DAY, *later).starts()) == ["old", "behind"]


def test_a_job_whose_qos_has_a_higher_limit_is_not_held_back_with_the_others():
    policy = f"{LIMITED}QOSCFG[big] OMAXPROC=100\nSYSCFG QLIST=big"
    bench = under_limit(policy, DAY, job("long", 1, DAY, waited=9), job("big", 1, DAY, qos="big"))
    assert "big" in bench.starts()
