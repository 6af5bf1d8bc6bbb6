"""Generic resources in limits, equivalents, fairshare and the bank; types; floating resources."""

import pytest

from tests.support.bench import HOUR, MANAGER, NOON, Bench, job, nodes, settings
from wikibridge.config import ConfigError, parse_settings
from wikibridge.config.show import show_settings
from wikibridge.control.requests import ShowBackfill
from wikibridge.model import JobState, Node, Quota, Report, Share
from wikibridge.protocol import values


def gpus(count, name="gpu"):
    return ((name, count),)


MIXED = Node("mixed", procs=8, gres=(("gpu:a100", 1), ("gpu:v100", 1), ("gpu:t4", 1)))
A100, V100 = (Node(kind, procs=8, gres=gpus(4, f"gpu:{kind}")) for kind in ("a100", "v100"))


def usage(bench, user):
    fairshare = bench.site.fairshare
    fairshare.advance(bench.now)
    return fairshare.usage()[fairshare.index(f"user:{user}")]


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("gpu:a100:2", {"gpu:a100": 2}),
        ("fpga:u250:1,gpu:2080:4,tape", {"fpga:u250": 1, "gpu:2080": 4, "tape": 1}),
        ("gpu:2:tape:1", {"gpu": 2, "tape": 1}),
        ("gpu,2:tape,1", {"gpu": 2, "tape": 1}),
        ("tape:matlab@2", {"tape": 1, "matlab": 2}),
    ],
)
def test_a_type_on_the_wire(text, counts):
    assert dict(values.RESOURCES.read(text)) == counts


def test_a_job_counts_each_gpu_once():
    assert job("a", 3, gres=(("gpu", 2), ("gpu:a100", 2))).gpus() == 6
    assert job("a", 8, tasks_per_node=4, node_gres=gpus(2, "gpus")).gpus() == 4
    spread = (Share("n1", 1), Share("n2", 1), Share("n3", 1))
    assert job("a", 3, node_gres=gpus(1, "gpu:t4")).gpus(spread) == 3
    assert job("a", gres=gpus(1, "tape")).gpus() == 0


@pytest.mark.parametrize("name", ["gpu", "gpus", "gpu:a100", "fpga"])
def test_the_holder_of_all_of_a_resource_has_used_the_whole_cluster(name):
    running = [
        job("all", on={"n1": 1}, gres=gpus(8, name)),
        job("cpu", 2, on={"n1": 2}, user="bob"),
    ]
    bench = Bench("FSPOLICY DEDICATEDPES", nodes(1, 32, gres=gpus(8, name)), running)
    bench.poll(100)
    assert (usage(bench, "alice"), usage(bench, "bob")) == (3200, 200)


def test_equivalents_count_in_priority_at_the_sites_rates():
    waiting = [job(name, gres=gpus(1, name)) for name in ("gpu", "gpu:a100", "gpu:v100")]
    policy = "QUEUETIMEWEIGHT 0\nPEWEIGHT 1\n"
    bench = Bench(policy, [A100, V100], [*waiting, job("cpu")])
    assert [bench.priority(name) for name in bench.jobs] == [2, 2, 2, 1]
    bench = Bench(f"{policy}GRESRATES gpu:5 gpu:a100:12", [A100, V100], waiting)
    assert [bench.priority(name) for name in bench.jobs] == [5, 12, 5]


@pytest.mark.parametrize(
    ("charging", "rates", "charge"),
    [("WC", "", 2), ("WC", "gpu:10", 22), ("WC", "gpu:1,gpu:a100:7", 16), ("PE", "", 4)],
)
def test_the_bank_charges_for_gpus(charging, rates, charge):
    policy = f"AMCFG[bank] TYPE=BUILTIN CHARGEPOLICY=DEBITALL{charging}\n"
    policy += f"GRESRATES {rates}" if rates else ""
    bench = Bench(policy, [A100], [job("a", 2, gres=gpus(1), account="lab")])
    bench.site.ledger.deposit("lab", 10**6)
    assert bench.starts()
    assert bench.site.ledger.promised == {"lab": charge * HOUR}
    bench.now += 100
    bench.finish("a")
    assert [(each.charge, each.gpus) for each in bench.store()] == [(charge * 100, 2)]


@pytest.mark.parametrize("policy", ["DEDICATEDPS", "DEDICATEDPES", "UTILIZEDPS"])
def test_a_class_and_a_qos_scale_fairshare_usage(policy):
    config = f"FSPOLICY {policy}\nSYSCFG QLIST=spare,dear\nCLASSCFG[long] FSSCALINGFACTOR=1.5\n"
    config += "QOSCFG[spare] FSSCALINGFACTOR=0\nQOSCFG[dear] FSSCALINGFACTOR=2"
    running = [
        job("a", on={"n1": 1}, user="a", qos="spare"),
        job("b", on={"n1": 1}, user="b", qos="dear", job_class="long"),
        job("c", on={"n1": 1}, user="c"),
    ]
    bench = Bench(config, nodes(1), running)
    bench.now += 100
    for name in "abc":
        bench.change(name, cpu_seconds=100)
    assert [usage(bench, user) for user in "abc"] == [0, 300, 100]


@pytest.mark.parametrize(
    "line",
    [
        "USERCFG[DEFAULT] MAXGRES=gpu:2",
        "GROUPCFG[users] MAXGRES=gpu:2",
        "ACCOUNTCFG[lab] MAXGRES=gpu:2",
        "CLASSCFG[batch] MAXGRES[USER]=fpga:1,gpu:2",
        "QOSCFG[DEFAULT] MAXGRES=ngpus:2",
        "SYSCFG MAXGRES=gpu:2",
        "USERCFG[DEFAULT] MAXGRES=gpu:2\nUSERCFG[alice] MAXGRES=fpga:5",
    ],
)
@pytest.mark.parametrize("name", ["gpu", "gpus", "gpu:a100"])
def test_maxgres_limits_any_credential(line, name):
    same = {"account": "lab", "job_class": "batch"}
    waiting = [job(f"g{n}", gres=gpus(1, name), **same) for n in range(40)]
    bench = Bench(line, nodes(2, 8, gres=gpus(4, name)), [*waiting, job("cpu", **same)])
    assert list(bench.starts()) == ["g0", "g1", "cpu"]
    reason = bench.reason("g2")
    assert reason.rule == "MAXGRES"
    assert "is 2: it has 2 of gpu running, and this one needs 1 more" in reason.text
    bench.finish("g0")
    bench.restart()
    assert list(bench.starts()) == ["g2"]


def test_beyond_the_soft_limit_only_gpu_jobs_give_way():
    waiting = [job("more", gres=gpus(1), waited=900), job("cpu", waited=600)]
    waiting += [job("bob", gres=gpus(1), user="bob"), job("huge", gres=gpus(6))]
    running = job("runs", on={"n1": 1}, gres=gpus(3))
    bench = Bench(
        "USERCFG[DEFAULT] MAXGRES=gpu:2,4", nodes(1, 8, gres=gpus(8)), [running, *waiting]
    )
    assert list(bench.starts()) == ["cpu", "bob", "more"]
    assert bench.reason("huge").never


def test_a_limit_of_0_an_override_and_an_idle_limit():
    config = "USERCFG[DEFAULT] MAXGRES=gpu:0 QLIST=vip\nQOSCFG[vip] OMAXGRES=gpu:9 MAXIGRES=gpu:2"
    waiting = [job("no", gres=gpus(1)), *(job(n, gres=gpus(1), qos="vip") for n in "abc")]
    bench = Bench(config, [A100], waiting)
    assert bench.reason("no").never
    assert bench.reason("c").rule == "MAXIGRES"
    assert list(bench.starts()) == ["a", "b"]


def test_naming_no_type_is_no_way_round_a_limit_on_one():
    waiting = [job(f"g{n}", gres=gpus(1)) for n in range(7)]
    config = "USERCFG[DEFAULT] MAXGRES=gpu:a100:1\nNODEALLOCATIONPOLICY FIRSTAVAILABLE"
    bench = Bench(config, [A100, V100], waiting)
    assert [node for share in bench.starts().values() for node in share] == ["a100"] + ["v100"] * 4
    assert "MAXGRES gpu:a100 for user alice is 1" in bench.reason("g6").text


def test_where_there_is_one_type_its_limit_is_known_beforehand():
    bench = Bench("USERCFG[DEFAULT] MAXGRES=gpu:a100:1", [A100], [job("a", gres=gpus(2))])
    assert bench.reason("a").never
    bench.report(nodes=[Node("plain", gres=gpus(2))])
    assert bench.starts() == {"a": {"plain": 1}}


def test_a_limit_counts_what_a_job_takes_on_each_of_its_nodes():
    cluster = [*nodes(4, 2, gres=gpus(1)), Node("big", procs=6, gres=gpus(1))]
    config = "USERCFG[DEFAULT] MAXGRES=gpu:2\nNODEALLOCATIONPOLICY FIRSTAVAILABLE"
    bench = Bench(config, cluster, [job("a", 8, node_gres=gpus(1))])
    assert bench.starts() == {"a": {"n1": 2, "big": 6}}


def test_a_limit_may_be_set_while_jobs_run():
    bench = Bench("", [A100], [job("a", on={"a100": 1}, gres=gpus(2)), job("b", gres=gpus(1))])
    bench.scheduler.configure(settings("USERCFG[DEFAULT] MAXGRES=gpu:2"), bench.now)
    assert not bench.starts()
    bench.scheduler.configure(settings("USERCFG[DEFAULT] MAXGRES=fpga:1,gpu:3"), bench.now)
    assert list(bench.starts()) == ["b"]


@pytest.mark.parametrize(
    ("limited", "named"), [("GPU", "gpu"), ("gpu:A100", "gpu:a100"), ("gpu:a100", "gpu:A100")]
)
def test_a_limit_holds_whatever_the_case_of_the_name(limited, named):
    machine, asking = Node("n", procs=4, gres=((named, 4),)), job("j", gres=((named, 2),))
    bench = Bench(f"USERCFG[DEFAULT] MAXGRES={limited}:1", [machine], [asking])
    assert bench.reason("j").rule == "MAXGRES"


def test_limits_are_shown_as_they_are_read():
    text = "USERCFG[u] MAXGRES=gpu:2,4,gpu:a100:-1 MAXIGRES=fpga:0\nGRESRATES gpu:1.5\n"
    text += "CLASSCFG[c] MAXGRES[USER]=gpu:1\nNODECFG[n1] GRES=gpu:a100:2,tape SWITCH=s1"
    first = parse_settings(text)
    again = parse_settings("\n".join(map(" ".join, show_settings(first))))
    assert (again.credentials, again.nodes) == (first.credentials, first.nodes)
    assert first.nodes.get("n1").gres == (("gpu:a100", 2), ("tape", 1))


@pytest.mark.parametrize("value", ["2", "gpu", "gpu:a100", "gpu:1,2,3", "gpu:1.5", ":2"])
def test_a_doubtful_limit_is_refused(value):
    with pytest.raises(ConfigError, match="MAXGRES"):
        parse_settings(f"USERCFG[u] MAXGRES={value}")


def test_a_job_that_names_no_type_holds_a_real_one():
    typed = [job(kind, gres=gpus(1, f"gpu:{kind}")) for kind in ("a100", "t4", "v100")]
    bench = Bench("", [MIXED], [job("any", gres=gpus(1), waited=60), *typed])
    assert list(bench.starts()) == ["any", "t4", "v100"]
    assert "gpu:a100" in bench.reason("a100").text


def test_its_type_gives_way_to_a_job_that_is_seen_to_hold_it():
    running = [job("any", on={"mixed": 1}, gres=gpus(1))]
    running.append(job("a100", on={"mixed": 1}, gres=gpus(1, "gpu:a100")))
    bench = Bench("", [MIXED], running)
    assert bench.cluster.planner.free.min() == 0


def test_its_type_is_not_one_that_is_reserved():
    node = Node("n1", procs=8, gres=(("gpu:a100", 3), ("gpu:v100", 1)))
    waiting = [
        job("all", gres=gpus(3, "gpu:a100"), waited=600),
        job("any", 1, 9 * HOUR, gres=gpus(1)),
    ]
    bench = Bench("", [node], [job("one", on={"n1": 1}, gres=gpus(1, "gpu:a100")), *waiting])
    assert list(bench.starts()) == ["any"]
    assert bench.reservations() == {"all": HOUR}


FLOATING = "NODECFG[GLOBAL] GRES=matlab:3\n"


def test_a_floating_resource_is_shared_by_all_nodes_and_reserved():
    waiting = [
        job("tasks", 2, gres=gpus(1, "matlab"), waited=900),
        job("all", gres=gpus(3, "matlab"), waited=600),
        job("long", 1, 2 * HOUR, gres=gpus(1, "matlab"), waited=300),
        job("once", 8, 600, node_gres=gpus(1, "matlab")),
        job("never", gres=gpus(4, "matlab")),
    ]
    bench = Bench(FLOATING, nodes(4), waiting)
    assert list(bench.starts()) == ["tasks", "once"]
    assert bench.reservations() == {"all": HOUR}
    assert "floating resource matlab is 3: running jobs hold 3" in bench.reason("all").text
    assert bench.reason("never").never
    bench.report(quotas=[Quota("licence", 1)])
    bench.change("tasks", cpu_seconds=5)
    bench.finish("once")
    assert not bench.starts()
    bench.restart()
    assert not bench.starts()
    bench.finish("tasks")
    assert list(bench.starts()) == ["all"]


def test_maxgres_counts_floating_resources():
    waiting = [job(name, gres=gpus(1, "matlab")) for name in "ab"]
    bench = Bench(f"{FLOATING}USERCFG[DEFAULT] MAXGRES=matlab:1", nodes(1), waiting)
    assert list(bench.starts()) == ["a"]


def test_managers_share_a_floating_resource():
    bench = Bench(f"{FLOATING}RMCFG[other] TYPE=WIKI PORT=2", nodes(1))
    there = job("there", on={"n1": 1}, gres=gpus(2, "matlab"))
    bench.scheduler.apply("other", Report(nodes(1), [there]), NOON)
    bench.report(jobs=[job(name, gres=gpus(1, "matlab")) for name in "ab"])
    assert list(bench.starts()) == ["a"]
    assert "floating resource matlab for all managers is 3" in bench.reason("b").text
    assert bench.scheduler.clusters[MANAGER].jobs["a"].job.state is JobState.RUNNING


def verdicts(bench, name):
    return bench.questions.job(name, bench.now, verbose=True).availability


def test_a_nodes_verdict_names_what_it_lacks_for_good():
    jobs = [job("full", 4, on={"n1": 4}), job("a", gres=gpus(1)), job("b", gres=gpus(1, "fpga"))]
    bench = Bench("", [*nodes(1), A100], jobs)
    assert verdicts(bench, "a")["n1"] == "does not have enough gres:gpu in all"
    assert set(verdicts(bench, "b").values()) == {"does not have enough gres:fpga in all"}


def test_no_node_is_blamed_for_the_want_of_a_licence():
    jobs = [job("a", gres=gpus(1, "ansys"), on={"n1": 1}), job("b", gres=gpus(1, "ansys"))]
    bench = Bench("NODECFG[GLOBAL] GRES=ansys:1", nodes(2), jobs)
    assert bench.reason("b").rule == "floating resource"
    assert set(verdicts(bench, "b").values()) == {"can take a task"}


@pytest.mark.parametrize(
    ("limit", "offered"),
    [
        ("fpga:0", 7),
        ("gpu:0", 0),
        ("gpu:2,4", 3),
        ("gpu:a100:2", 5),
        ("gpu:v100:1", 4),
        ("gpu:4,gpu:a100:1,gpu:v100:2", 2),
    ],
)
def test_showbf_offers_only_the_gpus_that_limits_allow(limit, offered):
    running = job("r", gres=gpus(1, "gpu:a100"), on={"a100": 1})
    bench = Bench(f"USERCFG[alice] MAXGRES={limit}", [A100, V100], [running])
    (offer,) = bench.questions.offers(ShowBackfill(user="alice"), bench.now)
    assert [window.gpus for window in offer.windows] == [offered]


def test_a_reason_names_a_typed_gpu_once():
    jobs = [job("full", 8, on={"a100": 8}), job("a", gres=gpus(1, "gpu:a100"))]
    text = Bench("", [A100, V100], jobs).reason("a").text
    assert "needs 1 processor and 1 of generic resource gpu:a100 on one node" in text


@pytest.mark.parametrize("answers", [True, False])
def test_gpus_count_in_fairshare_while_the_daemon_is_down(answers):
    bench = Bench("FSPOLICY DEDICATEDPES", [A100], [job("a", node_gres=gpus(2))])
    bench.starts()
    bench.poll(100)
    for _ in range(2):
        bench.now += 500
        bench.restart(answers)
    assert usage(bench, "alice") == 4 * 1100


def test_a_job_keeps_its_type_over_a_restart():
    config = "FSPOLICY DEDICATEDPES\nGRESRATES gpu:a100:40 gpu:v100:4"
    node = Node("g", procs=8, gres=(("gpu:a100", 2), ("gpu:v100", 2)))
    bench = Bench(config, [node], [job("x", on={"g": 1}, user="bob", gres=gpus(2, "gpu:a100"))])
    bench.report(jobs=[job("a", gres=gpus(2))])
    bench.starts()
    bench.finish("x")
    bench.restart()
    bench.poll(100)
    assert usage(bench, "alice") == 8 * 100


def test_a_running_jobs_equivalents_follow_the_clusters_gpus():
    bench = Bench("FSPOLICY DEDICATEDPES", [A100], [job("a", on={"a100": 1}, gres=gpus(4))])
    bench.report(nodes=[Node("more", procs=8, gres=gpus(12, "gpu:a100"))])
    bench.poll(100)
    assert usage(bench, "alice") == 4 * 100


@pytest.mark.parametrize("given", ["gpu:2", "gpu:a100:2"])
@pytest.mark.parametrize("total", [(), gpus(4)])
def test_the_site_can_lower_the_count_of_typed_gpus(given, total):
    node = Node("g", procs=8, gres=total + gpus(4, "gpu:a100"))
    waiting = [job(f"j{number}", gres=gpus(1)) for number in range(4)]
    assert len(Bench(f"NODECFG[g] GRES={given}", [node], waiting).starts()) == 2


def test_a_job_that_ran_between_two_polls_counts_the_gpus_of_all_its_nodes():
    machines = [Node(name, procs=8, gres=gpus(4)) for name in ("g1", "g2")]
    bench = Bench("", machines, [job("a", 16, node_gres=gpus(4))])
    bench.now += 100
    bench.finish("a", start_time=bench.now - 99, placement=(Share("g1", 8), Share("g2", 8)))
    assert [(each.gpus, each.nodes) for each in bench.store()] == [(8, 2)]
