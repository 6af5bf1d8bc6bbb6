"""The real scheduler, on a virtual clock, against an independent simulator and known answers."""

from datetime import datetime

import pytest

from tests.support import easy_ref
from tests.support.traces import busy_swf, maui_job, maui_node, swf


@pytest.mark.parametrize("policy", ["fcfs", "easy"])
@pytest.mark.parametrize(("seed", "tick"), [(1, 1), (2, 1), (3, 1800), (4, 3600)])
def test_every_job_waits_as_in_the_reference_simulator(simulator, policy, seed, tick):
    trace = simulator.write("log.swf", busy_swf(seed, 400, tick=tick))
    pool, jobs, _ = easy_ref.load(trace)
    easy_ref.simulate(pool, jobs, policy)
    assert simulator.waits(trace, "--policy", policy) == [job.start - job.submit for job in jobs]


def test_the_figures_are_those_of_the_reference_simulator(simulator):
    trace = simulator.write("log.swf", busy_swf(5, 300))
    pool, jobs, _ = easy_ref.load(trace)
    easy_ref.simulate(pool, jobs, "easy")
    expected = easy_ref.metrics(jobs) | {"jobs": 300}
    figures = simulator.json(trace, "--policy", "easy")
    assert {name: figures[name] for name in expected} == expected


def test_recommended_shortens_waits_and_starves_nobody(simulator):
    easy, recommended = simulator.json(simulator.write("log.swf", busy_swf(6, 1500)))[
        "policies"
    ].values()
    assert recommended["mean_bounded_slowdown"] < easy["mean_bounded_slowdown"] / 1.5
    assert recommended["mean_wait_s"] < easy["mean_wait_s"]
    assert recommended["max_wait_s"] < 1.6 * easy["max_wait_s"]


def test_one_line_opts_a_config_in(simulator):
    trace = simulator.write("log.swf", busy_swf(7, 200))
    config = simulator.write("maui.cfg", "QUEUETIMEWEIGHT 1", "QUEUEPOLICY RECOMMENDED")
    assert simulator.waits(trace, "--config", config) == simulator.waits(
        trace, "--policy", "recommended"
    )


def test_a_configs_limits_apply(simulator):
    trace = simulator.write("log.swf", swf(8, [(0, 100, 1)] * 3))
    config = simulator.write("maui.cfg", "SERVERMODE TEST", "USERCFG[1] MAXJOB=1")
    assert simulator.waits(trace, "--config", config) == [0, 100, 200]


def test_jobs_that_a_config_never_runs_are_counted_and_explained(simulator):
    trace = simulator.write("log.swf", swf(8, [(0, 100, 6), (10, 100, 2)]))
    config = simulator.write("maui.cfg", "USERCFG[DEFAULT] MAXPROC=4")
    figures = simulator.json(trace, "--config", config)
    assert (figures["jobs"], figures["max_wait_s"]) == (1, 0)
    assert sum(figures["never_ran"].values()) == 1
    assert "MAXPROC" in simulator.rows(trace, "--config", config)[0]["never_ran"]


def test_a_config_that_runs_nothing_still_reports(simulator):
    trace = simulator.write("log.swf", swf(4, [(0, 100, 2)]))
    config = simulator.write("maui.cfg", "SRCFG[all] HOSTLIST=ALL USERLIST=bob")
    assert simulator.json(trace, "--config", config)["mean_wait_s"] is None
    assert "Never ran" in simulator.text(trace, "--config", config, "--html", "alone.html")
    simulator.text(trace, "--config", config, "--policy", "easy", "--html", "both.html")
    assert "<svg" in (simulator.folder / "both.html").read_text()


def test_a_rule_about_nodes_does_not_give_one_job_the_whole_pool(simulator):
    trace = simulator.write("log.swf", swf(4, [(0, 100, 2)] * 3))
    config = simulator.write("maui.cfg", "NODEACCESSPOLICY SINGLEJOB")
    assert simulator.waits(trace, "--config", config) == [0, 0, 100]


@pytest.mark.parametrize("policy", ["MAUI", "RECOMMENDED"])
def test_no_job_runs_into_a_reservation_however_short_its_users_runs(simulator, policy):
    jobs = [(hour * 3600, 10, 1, 7200) for hour in range(12)]
    midnight = int(datetime(2024, 1, 1).timestamp())
    trace = simulator.write("log.swf", f"; UnixStartTime: {midnight}", swf(1, jobs))
    config = simulator.write(
        "maui.cfg",
        f"QUEUEPOLICY {policy}",
        "SRCFG[noon] HOSTLIST=ALL STARTTIME=12:00:00 ENDTIME=14:00:00 USERLIST=bob",
    )
    assert simulator.waits(trace, "--config", config) == [0] * 11 + [3 * 3600]


def test_the_bank_is_off(simulator):
    trace = simulator.write("log.swf", swf(1, [(0, 100, 1)]))
    figures = simulator.json(trace, "--config", simulator.write("a.cfg", "AMCFG[b] TYPE=BUILTIN"))
    assert figures["jobs"] == 1
    assert any("bank is off" in note for note in figures["notes"])


@pytest.mark.parametrize(("action", "wait"), [("REQUEUE", 150), ("SUSPEND", 50), ("CANCEL", None)])
def test_preemption_costs_its_victim(simulator, action, wait):
    trace = simulator.write(
        "trace",
        maui_job("long", run=1000, tasks=2, qos="low", flags="[RESTARTABLE]"),
        maui_job("urgent", submit=100, run=50, tasks=2, qos="high"),
    )
    config = simulator.write(
        "maui.cfg",
        f"PREEMPTPOLICY {action}",
        "QOSWEIGHT 1",
        "QOSCFG[low] QFLAGS=PREEMPTEE",
        "QOSCFG[high] QFLAGS=PREEMPTOR PRIORITY=1000",
        "USERCFG[DEFAULT] QLIST=low,high",
    )
    assert simulator.waits(trace, "--config", config, "--procs", 2) == [wait, 0]
    assert simulator.json(trace, "--config", config, "--procs", 2)["preemptions"] == 1


def test_nodes_features_and_memory_bind_on_a_resource_trace(simulator):
    nodes = simulator.write(
        "nodes",
        maui_node("n1", features="[fast]"),
        maui_node("n2", memory=4000),
        maui_node("n3", features="[fast]", state="DRAINED"),
    )
    trace = simulator.write(
        "trace",
        maui_job("a", tasks=2, features="[fast]"),
        maui_job("b", features="[fast]"),
        maui_job("c", memory="3G"),
        maui_job("d", memory="3G"),
        maui_job("e", features="[absent]"),
    )
    waits = simulator.waits(trace, "--resources", nodes, "--policy", "easy")
    assert waits == [0, 100, 0, 100, None]


def test_an_swf_log_runs_on_a_resource_trace_whatever_its_queues_are_called(simulator):
    nodes = simulator.write("nodes", maui_node("n1"), maui_node("n2"))
    jobs = [f"{n} 0 0 100 3 -1 -1 3 100 -1 1 1 1 -1 7 -1 -1 -1" for n in (1, 2)]
    trace = simulator.write("log.swf", swf(100, jobs))
    assert simulator.waits(trace, "--resources", nodes, "--policy", "easy") == [0, 100]


def test_a_config_names_its_traces_and_what_to_ignore(simulator):
    simulator.write("site/nodes", maui_node("n1"), maui_node("n2"))
    simulator.write("site/jobs", *(maui_job(n, tasks=2, features="[absent]") for n in "ab"))
    config = simulator.write(
        "site/maui.cfg",
        "SERVERMODE SIMULATION",
        "SIMWORKLOADTRACEFILE jobs",
        "SIMRESOURCETRACEFILE nodes",
        "SIMFLAGS IGNFEATURES",
        "SIMNODECOUNT 1",
    )
    assert simulator.waits("--config", config) == [0, 100]


def test_a_configs_plugins_take_part_and_a_fault_of_one_fails_the_run(simulator):
    simulator.write(
        "order.py",
        "class Widest:",
        "    def prioritize(self, jobs, priority): return jobs.procs",
        "class Broken:",
        "    def check(self, job, now): raise KeyError('oops')",
    )
    config = simulator.write("maui.cfg", "PLUGIN order.py:Widest")
    trace = simulator.write("log.swf", swf(4, [(0, 100, 3), (0, 100, 4)]))
    assert simulator.waits(trace, "--config", config) == [100, 0]
    config = simulator.write("maui.cfg", "PLUGIN order.py:Widest", "PLUGIN order.py:Broken")
    assert "Broken failed with KeyError('oops') at " in simulator.error(trace, "--config", config)


def test_forecasting_does_not_let_a_plugin_learn_from_the_future(simulator):
    simulator.write(
        "learner.py",
        "class Learner:",
        "    sign = 1",
        "    def prioritize(self, jobs, priority): return self.sign * jobs.procs + 9",
        "    def job_finished(self, job, user): self.sign = -1",
    )
    config = simulator.write("maui.cfg", "PLUGIN learner.py:Learner")
    trace = simulator.write("log.swf", swf(4, [(0, 100, 3), (0, 100, 4)]))
    assert simulator.waits(trace, "--config", config, "--forecast", 1) == [100, 0]
    assert "no likely start" in simulator.text(trace, "--config", config, "--forecast", 1)


def test_a_start_makes_way_at_once_for_a_job_over_a_limit_on_idle_jobs(simulator):
    config = simulator.write("maui.cfg", "USERCFG[DEFAULT] MAXIJOB=1")
    trace = simulator.write("log.swf", swf(4, [(0, 1000, 1, 1000, "alice")] * 4))
    assert simulator.waits(trace, "--config", config) == [0, 0, 0, 0]
