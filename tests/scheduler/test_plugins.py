import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.bench import HOUR, Bench, job, nodes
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
