import gzip
from collections import Counter
from pathlib import Path

import pytest

from tests.support import easy_ref
from tests.support.traces import MONDAY, maui_job, maui_node, swf, swf_job
from wikibridge.daemon.store import open_store
from wikibridge.model import Bound, NodeState, Request
from wikibridge.scheduler.state.stored import Changes, FinishedJob
from wikibridge.simulator.readers import maui
from wikibridge.simulator.readers.files import MAX_LINE
from wikibridge.simulator.workload import Workload

FLAWED = swf(
    4,
    [
        (50, 100, 2, 200),
        "2 60 0 100",
        (-1, 0, 2),
        (70, 0, 0),
        (80, 100, 5),
        (80, 100, 0),
        swf_job(7, 10, 100, -1, allocated=3),
        (90, 100, 1, -1),
        (95, 300, 4, 200),
    ],
)


def test_swf_records_are_dropped_and_mended_as_the_reference_does(simulator):
    trace = simulator.write("log.swf", FLAWED)
    _, jobs, counts = easy_ref.load(trace)
    assert simulator.json(trace)["input"] == counts
    rows = simulator.rows(trace, "--policy", "fcfs")
    assert [[int(row[key]) for key in ("submit", "run_s", "procs", "limit_s")] for row in rows] == [
        [job.submit, job.run, job.width, job.estimate] for job in jobs
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(" ", "\t").encode(),
        lambda text: text.replace("; MaxProcs: ", ";maxprocs:").encode(),
        lambda text: text.replace(" 100 ", " 100.0 ").encode(),
        lambda text: f"; Acknowledge: \xc5ke\n{text}".encode("latin-1"),
    ],
)
def test_how_a_log_was_saved_makes_no_difference(simulator, save):
    trace = simulator.write("log.swf", FLAWED)
    expected = simulator.json(trace, "--policy", "easy")
    trace.write_bytes(save(FLAWED))
    assert simulator.json(trace, "--policy", "easy") == expected


@pytest.mark.parametrize("number", ["x", "nan", "inf", "1e30"])
def test_an_impossible_number_costs_one_record(simulator, number):
    trace = simulator.write("log.swf", swf(4, [(0, number, 1), (0, 10, 1)]))
    assert simulator.json(trace)["input"] == {"records": 2, "dropped_malformed": 1}


def test_jobs_that_share_an_id_all_run(simulator):
    trace = simulator.write("log.swf", swf(1, [swf_job(1, 0, 10, 1)] * 3))
    assert simulator.waits(trace, "--policy", "fcfs") == [0, 10, 20]


def test_procs_overrides_the_header(simulator):
    trace = simulator.write("log.swf", swf(1, [(0, 10, 1), (0, 10, 2)]))
    assert simulator.waits(trace, "--procs", 3, "--policy", "fcfs") == [0, 0]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no usable job (no records)"),
        (swf(4, [(0, 0, 1)]).encode(), "1 dropped for no run time"),
        (swf_job(1, 0, 10, 1).encode(), "give --procs"),
        (b"id,submit\n1,2\n", "neither SWF"),
        (maui_node("n1").encode(), "--resources"),
        (FLAWED.encode("utf-16"), "UTF-8"),
        (gzip.compress(FLAWED.encode(), mtime=0)[:-20], "ended before"),
        (b"1" * MAX_LINE, "characters or more"),
    ],
    ids=range(8),
)
def test_an_unusable_file_gets_its_cause(simulator, content, complaint):
    (simulator.folder / "log").write_bytes(content)
    assert complaint in simulator.error("log")


def test_a_missing_trace_is_named(simulator):
    assert "absent: No such file" in simulator.error("absent")
    assert "give a TRACE" in simulator.error()


def test_a_maui_job_keeps_what_it_asked_for():
    line = (
        "sp.7.0 2 4 alice staff 86400 Removed [batch:1] 1000 2000 2000 2226 ethernet R6000 AIX43"
        " >= 256M >= 0M [fast][ib] 1000 4 2 high:low [BACKFILL][RESTARTABLE] physics a.cmd [NONE]"
        " 6 678.08 DEFAULT 2 1G 10M 0M 1500 0 n1:n2 base n1:n2 [NONE] [NONE] [NONE] [NONE]"
    )
    workload = Workload("trace")
    maui.add_jobs(workload, ["VERSION 230", "# a comment", line], frozenset())
    (entry,) = workload.jobs
    job = entry.job
    assert (entry.procs, entry.runtime, job.queue_time, job.start_date) == (8, 226, 1000, 1500)
    assert (job.user, job.account, job.job_class, job.qos) == ("alice", "physics", "batch", "high")
    assert job.flags == {"RESTARTABLE"}
    assert job.requests == (
        Request(
            tasks=4,
            procs=2,
            memory=1024,
            disk=10,
            tasks_per_node=2,
            features=(frozenset({"fast", "ib"}),),
            bounds=(Bound("memory", ">=", 256),),
            network="ethernet",
            arch="R6000",
            os="AIX43",
            hosts=(("n1", 1), ("n2", 1)),
        ),
    )


def test_maui_records_are_counted_by_cause():
    lines = [
        maui_job("fine"),
        maui_job("instant", run=0),
        maui_job("never", state="NotRun"),
        maui_job("cancelled", state="Removed", start=0),
        maui_job("wide", tasks=9),
        maui_job("garbled", tasks="many"),
        maui_job("late", run=5000),
        "too short",
    ]
    workload = Workload("trace", procs=8)
    maui.add_jobs(workload, lines, frozenset())
    assert [entry.runtime for entry in workload.jobs] == [100, 1, 3600]
    assert workload.counts == Counter(
        records=8, dropped_runtime=2, dropped_width=1, dropped_malformed=2, runtime_cut=1
    )


def test_a_resource_trace_gives_nodes_and_counts_the_rest():
    lines = [maui_node("n1", 4, "2G", "[a][b]"), maui_node("n2", state="DEFINED"), "NETWORK x"]
    (first, second), unusable = maui.read_nodes(lines, frozenset())
    assert (first.name, first.procs, first.memory, first.features) == ("n1", 4, 2048, {"a", "b"})
    assert (first.classes, second.state, unusable) == ((("batch", 4),), NodeState.DOWN, 1)


def test_daily_files_join_and_the_pool_is_their_peak(simulator):
    later = simulator.write("Tue", "VERSION 230", maui_job("c", submit=86400, tasks=4))
    idle = simulator.write("Wed", "VERSION 230")
    earlier = simulator.write("Mon", maui_job("a", tasks=2), maui_job("b", submit=50, tasks=3))
    figures = simulator.json(later, idle, earlier, "--policy", "easy")
    assert (figures["procs"], figures["jobs"], figures["max_wait_s"]) == (5, 3, 0)
    assert simulator.rows(later, earlier)[0]["submit"] == str(MONDAY)


@pytest.mark.parametrize("given", ["state", "state/wikibridge.db"])
def test_the_daemons_own_record_is_a_trace(simulator, given):
    def finished(id, start, end, state="Completed"):
        return FinishedJob("m", id, state, "alice", "", "", "", "", 2, 1, 0, 600, 1000, start, end)

    runs = [
        finished("1", 1000, 1050, "Requeued"),
        finished("2", 0, 1060, "Removed"),
        finished("1", 1100, 1200),
        finished("3", 1200, 1200),
    ]
    (simulator.folder / "state").mkdir()
    with open_store(simulator.folder / "state") as store:
        store.write(Changes({}, runs))
    figures = simulator.json(given, "--policy", "fcfs")
    assert figures["input"] == {"records": 4, "dropped_requeued": 1, "dropped_runtime": 1}
    assert (figures["procs"], figures["jobs"], figures["max_wait_s"]) == (2, 2, 100)


def test_a_statistics_file_that_maui_wrote_is_read_whole(simulator):
    trace = Path(__file__).parent.parent / "data/simulator/maui-statistics.txt"
    assert simulator.json(trace)["input"] == {"records": 16}
    row = next(row for row in simulator.rows(trace) if row["job"] == "17")
    assert [row[key] for key in ("user", "procs", "limit_s", "run_s")] == ["u17", "4", "57000", "2"]


def test_the_daemons_own_record_keeps_its_gpus(simulator):
    runs = [
        FinishedJob(
            "m", id, "Completed", "alice", "", "", "", "", 2, 1, 0, 600, 1000, *span, gpus=2
        )
        for id, *span in [("1", 1000, 1100), ("2", 1100, 1200)]
    ]
    with open_store(simulator.folder) as store:
        store.write(Changes({}, runs))
    nodes = simulator.write("nodes", "NodeName=g1 CPUs=8 Gres=gpu:2")
    rows = simulator.rows("wikibridge.db", "--resources", nodes, "--policy", "easy")
    assert [(row["gpus"], row["wait_s"]) for row in rows] == [("2", "0"), ("2", "100")]
