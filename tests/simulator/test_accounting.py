"""Slurm's and PBS's records and nodes. Real servers wrote the files in tests/data/accounting."""

import json
import os
import time
from datetime import date
from pathlib import Path

import pytest

from wikibridge.simulator.readers import nodes, sacct

DATA = Path(__file__).parents[1] / "data" / "accounting"
SLURM_NODES = DATA / "scontrol-22.05.txt"
HEADER = "JobID|User|Partition|State|Submit|Start|End|Timelimit|AllocCPUS|JobName"
TIMES = "2026-03-02T10:00:00|2026-03-02T10:01:00|2026-03-02T10:11:00"


@pytest.fixture(autouse=True)
def in_utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def read(simulator, *words):
    """What was read of each job."""
    keys = ("submit", "user", "procs", "limit_s", "run_s", "gpus", "memory_mb", "recorded_wait_s")
    rows = simulator.rows(*words, "--policy", "easy")
    return {row["job"]: tuple(row[key] for key in keys) for row in rows}


@pytest.mark.parametrize(
    ("table", "other"),
    [
        ("sacct-22.05.txt", "sacct-22.05-fixed.txt"),
        ("sacct-22.05.txt", "sacct-22.05.json"),
        ("sacct-25.11.txt", "sacct-25.11.json"),
    ],
)
def test_every_form_of_sacct_gives_the_same_jobs(simulator, table, other):
    first, second = (sorted(read(simulator, DATA / name).values()) for name in (table, other))
    assert first == second


def test_a_slurm_job_runs_on_the_nodes_that_suit_it(simulator):
    words = (DATA / "sacct-22.05.txt", "--resources", SLURM_NODES, "--policy", "easy")
    rows = {row["job"]: row for row in simulator.rows(*words)}
    assert sorted(rows["5"]["nodes"].split()) == ["g1:2", "g2:2"]
    assert sorted(rows["5"]["switches"].split()) == ["s1", "s2"]
    assert (rows["5"]["gpus"], rows["5"]["limit_s"], rows["5"]["wait_s"]) == ("4", "86400", "7")
    assert (rows["3_1"]["memory_mb"], rows["3_1"]["account"]) == ("1024", "proj")
    figures = simulator.json(*words)
    counts = {"records": 25, "dropped_requeued": 1, "dropped_unfinished": 1, "unlimited": 1}
    assert (figures["input"], figures["never_ran"]) == (counts, {})
    assert (figures["gpus"], figures["gpu_jobs"]) == (4, 2)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "|\n"),
        lambda text: text.replace("|", ","),
        lambda text: text.replace("|", "\t"),
        lambda text: text.replace("|", "\t").replace("wrap", ""),
        lambda text: text.replace("wrap", "a|b"),
        lambda text: f"$ {sacct.COMMAND}\n{text}",
        lambda text: f"Jobs of March\n\n{text}{HEADER}\n",
        lambda text: "\n".join("|".join(line.split("|")[::-1]) for line in text.splitlines()),
    ],
)
def test_how_a_table_was_saved_makes_no_difference(simulator, save):
    text = f"{HEADER}\n11|u1|short|COMPLETED|{TIMES}|1-00:00:00|2K|wrap\n"
    expected = {"11": ("1772445600", "u1", "2048", "86400", "600", "0", "0", "60")}
    assert read(simulator, simulator.write("jobs", save(text))) == expected


def test_delimiters_in_several_columns_of_free_text_are_put_back(simulator):
    header = "Constraints|JobID|JobName|Submit|Start|End|SubmitLine|Timelimit|AllocCPUS|User"
    rows = (
        f"intel|amd|1|wrap|{TIMES}|sbatch -C intel|amd|01:00:00|4|u1",
        f"|2|a|b|{TIMES}|sbatch --wrap ls | sort | wc|UNLIMITED|8|u2",
        f"|3|wrap|{TIMES}|sbatch|01:00:00|2|u3",
    )
    found = read(simulator, simulator.write("jobs", header, *rows))
    assert {name: job[1:3] for name, job in found.items()} == {
        "1": ("u1", "4"),
        "2": ("u2", "8"),
        "3": ("u3", "2"),
    }


def test_a_row_that_could_be_read_in_two_ways_is_not_guessed(simulator):
    header = "JobID|Submit|Start|End|Timelimit|AllocCPUS|Constraints|User|JobName"
    rows = (f"1|{TIMES}|01:00:00|4|intel|amd|u1|wrap", f"2|{TIMES}|01:00:00|4||u1|wrap")
    assert list(read(simulator, simulator.write("jobs", header, *rows))) == ["2"]


@pytest.mark.parametrize("fixed", [False, True])
def test_a_job_whose_name_starts_like_a_comment_is_read(simulator, fixed):
    header = "JobName|JobID|Submit|Start|End|Timelimit|AllocCPUS|User"
    rows = [header, *(f"#{n} of 2|{n}|{TIMES}|01:00:00|4|u1" for n in (1, 2))]
    if fixed:
        rows = [" ".join(cell.ljust(19) for cell in row.split("|")) for row in rows]
        rows.insert(1, " ".join(["-" * 19] * 8))
    lines = ("# JobID, User and State", rows[0], "# March", *rows[1:], "# the end")
    assert simulator.json(simulator.write("jobs", *lines))["input"] == {"records": 2}


def test_a_row_that_is_commented_out_is_not_read(simulator):
    rows = (f"{name}|u|p|COMPLETED|{TIMES}|20:00|1|" for name in ("#1", "2"))
    assert list(read(simulator, simulator.write("jobs", HEADER, *rows))) == ["2"]


@pytest.mark.parametrize(
    ("allocated", "memory"),
    [("cpu=4,mem=1G", "1024"), ("cpu=4,node=1", "0"), ("cpu=4,me+", "8192"), ("", "8192")],
)
def test_the_memory_asked_for_counts_only_where_the_allocation_is_unknown(
    simulator, allocated, memory
):
    row = f"1|u|p|COMPLETED|{TIMES}|20:00|4||{allocated}|2Gc"
    jobs = read(simulator, simulator.write("jobs", f"{HEADER}|AllocTRES|ReqMem", row))
    assert jobs["1"][6] == memory


def test_odd_rows_are_counted_by_cause(simulator):
    rows = [
        f"1|u|p|TIMEOUT|{TIMES}|09:00|1|",
        f"1|u|p|TIMEOUT|{TIMES}|09:00|1|",
        f"1.batch|||CANCELLED|{TIMES}||1|",
        f"2|u|p|COMPLETED|{TIMES}|Partition_Limit|1|",
        "3_[1-9]|u|p|PENDING|2026-03-02T10:00:00|Unknown|Unknown|09:00|0|",
        "4|u|p|COMPLETED|03/02/26|None|None|09:00|1|",
    ]
    figures = simulator.json(simulator.write("jobs", HEADER, *rows))
    causes = ("dropped_duplicate", "dropped_runtime", "dropped_malformed", "unlimited")
    assert figures["input"] == {"records": 5, "runtime_cut": 1, **dict.fromkeys(causes, 1)}
    assert "'03/02/26' is no time" in figures["input_notes"][0]


def test_a_missing_column_gets_the_line_to_run(simulator):
    complaint = simulator.error(simulator.write("jobs", HEADER.replace("Timelimit|", "")))
    assert f"no column Timelimit; run: {sacct.COMMAND}" in complaint


def test_openpbs(simulator):
    jobs = read(simulator, DATA / "openpbs.log", "--resources", DATA / "openpbs-nodes.txt")
    assert len(jobs) == 6
    assert jobs["0.head"][1:] == ("alice", "4", "300", "5", "0", "2048", "0")
    assert jobs["3[2].head"][1:] == ("alice", "1", "100", "2", "0", "0", "10")


def test_torque(simulator):
    assert read(simulator, DATA / "torque.log")["1.localhost"][1:5] == ("bob", "2", "3600", "1")
    line = (
        "03/02/2026 10:11:00;E;7.h;user=u qtime=1772445600 start=1772445660 end=1772446260"
        " exec_host=a/0-3,6+b/0+b/1 Resource_List.nodes=2:ppn=3:gpus=2 Resource_List.pmem=1gb"
    )
    job = read(simulator, simulator.write("log", line))["7.h"]
    assert job[2:] == ("7", "600", "600", "4", "7168", "60")


@pytest.mark.parametrize("later", ['"a b"', 'a"', '" a"', "a"])
def test_an_open_quote_in_a_pbs_record_swallows_no_field(simulator, later):
    line = (
        '03/02/2026 10:11:00;E;7.h;user=u account="x user=root" jobname="odd queue=q'
        f" qtime=1772445600 start=1772445660 exec_host=a/0-3 Resource_List.note={later}"
        " Resource_List.walltime=01:00:00 end=1772446260"
    )
    assert read(simulator, simulator.write("log", line))["7.h"][1:5] == ("u", "4", "3600", "600")


def test_swf_may_have_more_columns_and_only_maxnodes(simulator):
    line = "1 0 0 600 4 -1 -1 4 3600 -1 1 1 1 -1 1 -1 -1 -1 {1,1} short"
    assert simulator.json(simulator.write("a", "; MaxNodes: 8", line))["procs"] == 8
    both = simulator.write("b", "; MaxNodes: 2", "; MaxProcs: 8", line)
    assert simulator.json(both)["procs"] == 8


def test_a_file_of_nodes_is_in_slurms_words():
    text = """NodeName=DEFAULT Sockets=2 CoresPerSocket=4 RealMemory=1000  # CPUs=1
NodeName=n[1-2] Features=ib
NodeName=g1 CPUs=4 \\
Gres=gpu:a100:2 Switch=own
   RealMemory=9
NodeSet=plain Nodes=n[1-2]
PartitionName=cpu Nodes=plain
PartitionName=all Nodes=ALL
SwitchName=top Switches=leaf
SwitchName=leaf Nodes=n1"""
    n1, n2, g1 = nodes.read_slurm(text.splitlines())
    assert (n2.procs, n2.memory, n2.classes) == (8, 1000, (("cpu", 8), ("all", 8)))
    assert n1.features == {"ib", "switch-top", "switch-leaf"}
    assert (g1.procs, g1.memory, dict(g1.gres)["gpu"], g1.features) == (4, 9, 2, {"switch-own"})


def test_nodes_need_not_know_memory_or_an_old_partition(simulator):
    machine = simulator.write("nodes", "NodeName=n[1-4] CPUs=8 Gres=gpu:2 Partitions=main")
    figures = simulator.json(DATA / "sacct-22.05.txt", "--resources", machine, "--policy", "easy")
    assert figures["never_ran"] == {}
    assert "No node is in debug, gpu" in figures["input_notes"][1]
    bad = simulator.write("nodes", "NodeName=n1 RealMemory=64G")
    assert "NodeName=n1: RealMemory" in simulator.error(DATA / "torque.log", "--resources", bad)


def install(simulator, monkeypatch, **scripts):
    for name, script in scripts.items():
        simulator.write(f"bin/{name}", "#!/bin/sh", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{simulator.folder / 'bin'}:{os.environ['PATH']}")


def test_from_slurm_fetches_the_records_and_the_nodes(simulator, monkeypatch):
    records = f"cat {DATA / 'sacct-22.05.txt'}"
    install(simulator, monkeypatch, sacct=records, scontrol=f"cat {SLURM_NODES}")
    figures = simulator.json("--from", "slurm", "--since", "90d")
    assert (figures["jobs"], figures["procs"], figures["gpus"]) == (23, 48, 4)
    install(simulator, monkeypatch, sacct="echo accounting storage is disabled >&2; exit 1")
    assert "sacct failed: accounting storage is disabled" in simulator.error("--from", "slurm")


def test_from_pbs_reads_only_the_days_asked_for(simulator, monkeypatch):
    (simulator.folder / "server_priv").mkdir()
    for day, log in ((f"{date.today():%Y%m%d}", "openpbs.log"), ("20010101", "torque.log")):
        simulator.write(f"server_priv/accounting/{day}", (DATA / log).read_text())
    monkeypatch.setenv("PBS_HOME", str(simulator.folder))
    install(simulator, monkeypatch, pbsnodes=f"cat {DATA / 'openpbs-nodes.txt'}")
    figures = simulator.json("--from", "pbs")
    assert (figures["jobs"], figures["procs"]) == (6, 16)
    assert simulator.json("server_priv/accounting")["jobs"] == 12


def held(simulator, *allocations):
    rows = (f"{n}|u|p|COMPLETED|{TIMES}|1:00:00||{tres}" for n, tres in enumerate(allocations))
    return simulator.write("jobs", HEADER.replace("JobName", "AllocTRES"), *rows)


def test_amounts_that_do_not_divide_evenly_are_reported_whole(simulator):
    trace = held(simulator, "cpu=6,mem=1000M,node=2,gres/gpu=3", "cpu=2,node=2,gres/gpu=1")
    assert [job[5:7] for job in read(simulator, trace).values()] == [("3", "1000"), ("1", "0")]
    figures = simulator.json(trace, "--policy", "easy")
    assert (figures["gpus"], figures["gpu_hours"]) == (4, 0.667)


@pytest.mark.parametrize(("memory", "waits"), [("RealMemory=8000", [0, 600]), ("", [0, 0])])
def test_a_job_that_filled_its_nodes_memory_unevenly_still_fits(simulator, memory, waits):
    trace = held(simulator, "cpu=5,mem=16000M,node=2", "cpu=1,mem=100M,node=1")
    machine = simulator.write("nodes", f"NodeName=n[1-2] CPUs=4 {memory}")
    assert simulator.waits(trace, "--resources", machine, "--policy", "easy") == waits


def test_the_findings_say_how_many_jobs_they_leave_out(simulator):
    trace = held(simulator, "cpu=1,node=1", "cpu=1,node=1,gres/gpu=1")
    machine = simulator.write("nodes", "NodeName=n1 CPUs=4")
    findings = simulator.json(trace, "--resources", machine, "--policy", "easy")["findings"]
    assert findings[-1] == "These figures leave out 1 job of 2 that never ran under easy."


@pytest.mark.parametrize("place", [0, 3])
def test_the_hole_that_a_crash_leaves_in_a_log_stops_nothing(simulator, place):
    lines = (DATA / "openpbs.log").read_text().splitlines()
    lines[place] = "\0" * 4096 + lines[place]
    assert read(simulator, simulator.write("log", *lines)) == read(simulator, DATA / "openpbs.log")


def test_a_maui_record_is_not_taken_for_sacct_s_header(simulator):
    lines = (DATA.parent / "simulator" / "maui-statistics.txt").read_text().splitlines()
    fields = lines[3].split()
    fields[26] = "/home/user/start/submit.sh"
    trace = simulator.write("stats", " ".join(fields))
    assert list(read(simulator, trace)) == [fields[0]]


def test_records_without_the_gpus_that_the_nodes_have_get_a_note(simulator):
    jobs = simulator.write("jobs", HEADER, f"11|u1|main|COMPLETED|{TIMES}|1:00:00|2|wrap")
    assert "AccountingStorageTRES" in simulator.text(jobs, "--resources", SLURM_NODES)
    with_gpus = simulator.text(DATA / "sacct-22.05.txt", "--resources", SLURM_NODES)
    assert "AccountingStorageTRES" not in with_gpus


def fixed_width(*jobs):
    """Each job is an id and a name. Like sacct, this pads by bytes."""
    widths = (12, 10, 9, 10, 19, 19, 19, 10, 10)
    header = "JobID JobName User State Submit Start End Timelimit AllocCPUS"
    rows = [header.split(), ["-" * width for width in widths]]
    rows += ([*job, "u", "COMPLETED", *TIMES.split("|"), "01:00:00", "128"] for job in jobs)
    cells = (zip(row, widths, strict=True) for row in rows)
    return [b" ".join(c.encode().rjust(width) for c, width in row).decode() for row in cells]


def test_a_name_outside_ascii_shifts_no_fixed_column(simulator):
    lines = fixed_width(("1", "plain"), ("2", "größe"), ("3", "計算"), ("4", "grosse"))
    lines[-1] = lines[-1].replace("grosse", "größen")
    jobs = read(simulator, simulator.write("jobs", *lines))
    assert list(jobs.values()) == [jobs["1"]] * 4


def test_array_tasks_whose_ids_are_cut_short_are_not_repeats(simulator):
    figures = simulator.json(simulator.write("jobs", *fixed_width(*[("12345678_10+", "a")] * 3)))
    assert figures["jobs"] == 3
    assert "ids are cut short" in figures["input_notes"][0]


def test_a_node_in_no_partition_is_no_part_of_the_cluster(simulator):
    lines = ("NodeName=n1 CPUs=4", "NodeName=login CPUs=64 Gres=gpu:1", "PartitionName=p Nodes=n1")
    words = (held(simulator, "cpu=4"), "--resources", simulator.write("nodes", *lines))
    figures = simulator.json(*words, "--policy", "easy")
    assert (figures["procs"], figures["gpus"], figures["utilisation"]) == (4, 0, 1)
    assert "Nodes left out as in no partition: 1." in figures["input_notes"]


ENDED = (
    "03/02/2026 10:11:00;E;{}.h;user=u qtime=1772445600 start=1772445660 end=1772446260"
    " exec_host=a/0-3 Resource_List.mem=1gb"
)


def test_a_pbs_node_that_is_down_takes_jobs_that_need_memory(simulator):
    lines = ("a", "  np = 4", "  status = physmem=8000000kb", "b", "  state = down", "  np = 4")
    trace = simulator.write("log", ENDED.format(1), ENDED.format(2))
    machine = simulator.write("nodes", *lines)
    assert simulator.waits(trace, "--resources", machine, "--policy", "easy") == [0, 0]


def test_a_crash_in_the_first_record_of_a_day_loses_only_that_record(simulator):
    trace = simulator.write("log", ENDED.format(1)[:50] + "\0" * 100 + ENDED.format(2))
    assert list(read(simulator, trace)) == ["2.h"]


def test_a_negative_time_used_is_passed_over(simulator):
    trace = simulator.write("log", ENDED.format(1) + " resources_used.walltime=-1:59:58")
    assert read(simulator, trace)["1.h"][4] == "600"


def test_json_with_no_elapsed_time_goes_by_start_and_end(simulator):
    document = json.loads((DATA / "sacct-25.11.json").read_text())
    for job in document["jobs"]:
        job["time"]["elapsed"] = None
    trace = simulator.write("jobs", json.dumps(document))
    assert read(simulator, trace) == read(simulator, DATA / "sacct-25.11.json")
