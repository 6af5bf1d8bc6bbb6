import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, MANAGER, NOON, Bench, job, nodes
from wikibridge.model import Outcome, Status
from wikibridge.scheduler import Refusal


def plugin(**methods):
    return type("Site", (), {name: staticmethod(method) for name, method in methods.items()})()


def starts(jobs, cluster=None, policy="", **methods):
    return Bench(policy, cluster or nodes(1, 1), jobs, [plugin(**methods)]).starts()


def test_admission_amends_credentials_from_an_extra_field_or_rejects():
    def admit(job):
        project = dict(job.extra).get("PROJECT")
        return replace(job, account=project) if project else Refusal("project", "name a project")

    jobs = [job("a"), *(job(name, extra=(("PROJECT", "x"),)) for name in "bc")]
    bench = Bench("ACCOUNTCFG[x] MAXJOB=1", nodes(1), jobs, [plugin(admit=admit)])
    assert list(bench.starts()) == ["b"]
    assert [bench.reason(name).rule for name in "ac"] == ["project", "MAXJOB"]


def test_priority():
    jobs = [job("long", waited=HOUR), job("short", wclimit=60)]
    assert list(starts(jobs, prioritize=lambda jobs, priority: -jobs.wclimit)) == ["short"]


def test_a_rule_decides_and_explains():
    rule = plugin(check=lambda job, now: Refusal("curfew", "not now") if job.id == "a" else None)
    bench = Bench("", nodes(1), [job("a"), job("b")], [rule])
    assert list(bench.starts()) == ["b"]
    assert bench.reason("a").text == "not now"


def test_node_choice_can_rule_out_a_node_for_one_job_alone():
    def score_nodes(offer):
        return [-np.inf if offer.job.id == "a" else -int(node.name[1]) for node in offer.nodes]

    assert starts([job("a"), job("b")], nodes(2), score_nodes=score_nodes) == {"b": {"n1": 1}}


def test_distribution():
    assert starts([job("a", 5)], nodes(2), distribute=lambda *_: [1, 4]) == {
        "a": {"n2": 1, "n1": 4}
    }


def test_backfill_chooses_the_order_but_cannot_delay_a_reservation():
    jobs = [
        job("r", on={"n1": 1}),
        job("top", 2),
        job("next", 2),
        job("a", 1, 60),
        job("b", 1, 60),
        job("long", 1, 9 * HOUR),
    ]
    assert list(
        starts(jobs, nodes(1, 2), backfill=lambda jobs, gap: np.arange(len(jobs))[::-1])
    ) == ["b"]


def test_a_bank():
    liens = []
    bank = {
        "funds": lambda account: HOUR * (account == "rich"),
        "lien": lambda *lien: liens.append(lien),
        "debit": print,
    }
    assert list(starts([job("a", account="poor"), job("b", account="rich")], **bank)) == ["b"]
    assert liens == [("rm", "b", "rich", HOUR)]


def broken(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("answer", [broken, lambda *_: "nonsense"])
@pytest.mark.parametrize(
    "method",
    ["plan_duration", "prioritize", "score_nodes", "choose_nodes", "distribute", "backfill"],
)
def test_a_faulty_plugin_is_named_once_and_scheduling_goes_on(method, answer):
    jobs = [job("r", on={"n1": 1}), job("top", 8), job("next", 8), job("a", 2, 60), job("b", 2, 60)]
    bench = Bench("", nodes(2), jobs, [plugin(**{method: answer})])
    assert list(bench.starts()) == ["a", "b"]
    [notice] = bench.scheduler.take_notices()
    assert notice.details["plugin"].endswith(".Site")


@pytest.mark.parametrize("answer", [broken, lambda *_: "nonsense"])
@pytest.mark.parametrize("method", ["admit", "check"])
def test_a_job_waits_while_a_plugin_that_guards_it_fails(method, answer):
    working = {"admit": lambda job: job, "check": lambda job, now: None}[method]
    site = plugin(**{method: answer})
    bench = Bench("", nodes(1), [job("a")], [site])
    assert bench.starts() == {}
    assert bench.reason("a").rule == "plugin failed"
    assert ".Site failed: " in bench.reason("a").text
    setattr(site, method, working)
    assert list(bench.starts(2)) == ["a"]
    assert len(bench.scheduler.take_notices()) == 1


@pytest.mark.parametrize("method", ["admit", "check"])
def test_a_refusal_can_name_a_time_to_ask_again(method):
    def closed_until_one(job, *_):
        if bench is None or bench.now < NOON + HOUR:
            return Refusal("lunch", "back at one", retry_at=NOON + HOUR)
        return job if method == "admit" else None

    bench = None
    bench = Bench("", nodes(1), [job("a")], [plugin(**{method: closed_until_one})])
    assert bench.starts() == {}
    assert bench.scheduler.next_wakeup(MANAGER, bench.now) == NOON + HOUR
    assert list(bench.starts(HOUR)) == ["a"]


def test_nothing_that_a_plugin_does_to_its_arguments_reaches_the_scheduler():
    def scribble(view):
        for value in [getattr(view, name) for name in dir(view) if not name.startswith("_")]:
            if isinstance(value, np.ndarray):
                value += 100
            elif isinstance(value, list | dict):
                value.clear()

    def score_nodes(offer):
        scribble(offer)
        return offer.room

    def backfill(jobs, gap):
        scribble(jobs)
        return np.arange(len(jobs))

    jobs = [
        job("a", 6),
        job("b", 8),
        job("c", 8),
        job("d", 1, 60),
        job("e", 1, 60),
        job("f", 1, 60),
    ]
    hooks = {"score_nodes": score_nodes, "choose_nodes": scribble, "backfill": backfill}
    bench = Bench("", nodes(2), jobs, [plugin(**hooks)])
    assert bench.starts() == {"a": {"n2": 4, "n1": 2}, "d": {"n1": 1}, "e": {"n1": 1}}
    assert not bench.scheduler.take_notices()


def test_admission_cannot_book_less_than_a_task_takes():
    def admit(job):
        return replace(job, requests=(replace(job.requests[0], procs=1, memory=0, gres=()),))

    for need in ({"procs": 3}, {"memory": 600}, {"gres": (("gpu", 1),)}):
        cluster = nodes(1, memory=1000, gres=(("gpu", 1),))
        assert list(starts([job("a", **need), job("b", **need)], cluster, admit=admit)) == ["a"]


def test_a_rule_sees_this_cycles_starts_and_so_does_its_dry_run():
    def check(job, now, running):
        assert running.procs == sum(each.procs for each in running) == 10 * len(running)
        return Refusal("cap", "over 50") if running.procs + job.procs > 50 else None

    jobs = [job("r", 10, on={"n1": 10}), *(job(f"j{n}", 10) for n in range(9))]
    bench = Bench("", nodes(10, 10), jobs, [plugin(check=check)])
    assert len(bench.explainer().dry_run.started) == len(bench.starts()) == 4
    assert bench.reason("j8").rule == "cap"


def test_a_start_is_told_once_and_only_if_it_happened():
    told = []
    bench = Bench("", nodes(1), [job("a"), job("b")], [plugin(job_started=told.append)])
    bench.reason("a")
    first, second = bench.decide()
    bench.settle(first, Outcome(Status.REFUSED, "no"))
    bench.obey(second)
    assert [(each.job.id, each.placement, each.end) for each in told] == [
        ("b", second.placement, NOON + HOUR)
    ]


def test_a_planned_duration_serves_backfill_and_kills_nothing():
    jobs = [job("r", on={"n1": 1}), job("top", 2, waited=60), job("a", 1, 9 * HOUR)]
    site = plugin(plan_duration=lambda job: 600 if job.id == "a" else None)
    bench = Bench("JOBMAXOVERRUN 0", nodes(1, 2), jobs, [site])
    assert list(bench.starts()) == ["a"]
    assert bench.reservations() == {"top": HOUR}
    assert bench.scheduler.next_wakeup(MANAGER, bench.now) == NOON + 600
    assert bench.step(600) == []
    assert bench.reservations() == {"top": 9 * HOUR - 600}


def test_a_planned_duration_lets_no_job_run_into_a_reservation():
    policy = "SRCFG[lab] STARTTIME=14:00:00 ENDTIME=15:00:00 HOSTLIST=n1 USERLIST=bob"
    jobs = [job("long", 1, 9 * HOUR), job("short")]
    assert list(starts(jobs, policy=policy, plan_duration=lambda job: 60)) == ["short"]


@pytest.mark.parametrize("answer", [[2, 0], [True, False, True], np.array([0, -1])])
def test_choosing_a_set_of_nodes(answer):
    assert starts([job("a", 8)], nodes(3), choose_nodes=lambda offer: answer) == {
        "a": {"n1": 4, "n3": 4}
    }


def test_a_set_that_is_too_small_keeps_that_job_waiting_and_no_other():
    site = plugin(choose_nodes=lambda offer: [] if offer.job.id == "a" else None)
    bench = Bench("", nodes(2), [job("a"), job("b")], [site])
    assert list(bench.starts()) == ["b"]
    assert bench.reason("a").rule == "plugin"


def test_a_job_whose_limit_a_plugin_raised_is_not_cancelled_while_that_hangs():
    generous = plugin(admit=lambda job: replace(job, wclimit=10 * job.wclimit))
    bench = Bench("", nodes(1), [job("a", on={"n1": 1})], [generous])
    bench.site.calls.suspended.add(id(generous))
    bench.change("a", cpu_seconds=5)
    assert bench.step(2 * HOUR) == []
    bench.site.calls.suspended.clear()
    assert bench.step(HOUR) == bench.step(HOUR) == []
    assert len(bench.step(7 * HOUR)) == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_bank_that_hung_gets_its_debits_afterwards(restarts):
    debits = []
    bank = plugin(funds=lambda _: 1e9, lien=lambda *_: None, debit=lambda *e: debits.append(e))
    bench = Bench("", nodes(1), [job("a", account="lab", on={"n1": 1})], [bank])
    bench.site.calls.suspended.add(id(bank))
    bench.now += 100
    bench.finish("a")
    assert not debits
    bench.restart() if restarts else bench.site.calls.suspended.clear()
    bench.step()
    bench.restart()
    bench.step()
    assert debits == [(MANAGER, "a", "lab", 100)]
