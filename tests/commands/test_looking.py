"""The commands that only look, on the cluster that Maui's own output was recorded on."""

import os
import re
import subprocess
import sys
import time

import pytest

from tests.support.daemon import WIKIBRIDGE
from tests.support.office import open_office


def test_showq_json_is_a_list_of_the_unfinished_jobs(recorded):
    jobs = recorded.jobs()
    assert len(jobs) == 17
    wanted = {"id": "201", "state": "Idle", "user": "bob", "wclimit": 7200}
    assert wanted.items() <= jobs["201"].items()
    assert [name for name, job in jobs.items() if job["backfilled"]] == ["210"]
    assert recorded.json("showq", "-u", "nobody") == []


def test_showq_has_mauis_columns_and_totals(recorded):
    lines = recorded.out("showq", "--reasons").split("\n")
    assert lines[:2] == [
        "ACTIVE JOBS--------------------",
        "JOBNAME            USERNAME      STATE  PROC   REMAINING            STARTTIME",
    ]
    assert "     5 Active Jobs      38 of   56 Processors Active (67.86%)" in lines
    assert "                         5 of    7 Nodes Active      (71.43%)" in lines
    assert "Total Jobs: 17   Active Jobs: 5   Idle Jobs: 4   Blocked Jobs: 8" in lines
    row = r"201 {21}bob {7}Idle {4}40 {5}2:00:00  \w{3} \w{3} [ \d]\d [\d:]{8}  it needs 40 proc"
    assert any(re.match(row, line) for line in lines)


@pytest.mark.parametrize(
    ("words", "jobs"),
    [
        (["-r"], "210 103 102 101 104"),
        (["-i"], "201 202 203 212"),
        (["-b", "-u", "carol"], "213"),
        (["-u", "carol"], "202 203 212 213"),
        (["-w", "qos=high"], "201"),
        (["-r", "-p", "DEFAULT", "-w", "user=dave"], "104"),
        (["-p", "elsewhere"], ""),
    ],
)
def test_showq_selects(recorded, words, jobs):
    assert " ".join(re.findall(r"^ *(\d{3})\b", recorded.out("showq", *words), re.M)) == jobs


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (203, "reserv"),
        (204, "MAXJOB for user alice is 3"),
        (205, "MAXPROC for user dave is 4"),
        (206, "can never run.*fpga"),
        (207, "can never run.*500.*64"),
        (208, "held"),
        (209, "start date"),
        (211, "can never run.*64000 MB of memory"),
        (213, "MAXIJOB for user carol is 3"),
    ],
)
def test_every_command_names_what_is_in_the_way(recorded, job, words):
    assert re.search(words, recorded.out("checkjob", job))
    assert re.search(f"^{job} .*{words}", recorded.out("showq", "--reasons"), re.M)
    if job != 203:
        assert re.search(f" {job} .*{words}", recorded.out("showq", "-b", "--reasons"))
        assert re.search(f"job {job} .*{words}", recorded.out("diagnose", "-q"))


def test_checkjob_describes_a_running_job_and_each_node(recorded):
    assert "[n1:8][n2:8]" in recorded.out("checkjob", 101)
    nodes = recorded.json("checkjob", "-v", 202)["availability"]
    assert nodes["n1"] == "does not have feature gpu"
    assert nodes["n5"] == "does not have enough procs free"
    assert nodes["n7"] == "is not up"
    assert re.search("n8 +is in reservation debug", recorded.out("checkjob", "-v", 203))
    assert "no job 999" in recorded.refusal("checkjob", 999)


@pytest.mark.parametrize(("job", "wait"), [(201, 11400), (204, 3000), (209, 7200), (101, -3000)])
def test_showstart_counts_reservations_limits_and_start_dates(recorded, job, wait):
    submitted = recorded.jobs()["201"]["queue_time"]
    assert recorded.json("showstart", job)["start"] == submitted + 18000 + wait
    assert "Earliest start in" in recorded.out("showstart", job)


@pytest.mark.parametrize(("job", "words"), [(206, "fpga"), (208, "held")])
def test_showstart_says_why_it_cannot_know(recorded, job, words):
    assert words in recorded.refusal("showstart", job)


def test_showstart_takes_processors_and_a_duration(recorded):
    lines = recorded.out("showstart", "4@10:00").splitlines()
    assert lines[0] == "job 4@10:00 requires 4 procs for 00:10:00"
    assert lines[1].startswith("Earliest start in ")
    assert lines[3] == "Best Partition: DEFAULT"
    assert (
        recorded.json("showstart", "40@3600")["start"] > recorded.json("showstart", "4@")["start"]
    )
    assert "9999" in recorded.refusal("showstart", "9999@1")
    assert "no processors" in recorded.refusal("showstart", "0@1")
    assert "PROCS@DURATION" in recorded.refusal("showstart", "4@1:2:3:4:5")
    assert "write [[[DD:]HH:]MM:]SS" in recorded.refusal("showstart", "4@2h")
    assert "no unfinished job" in recorded.refusal("showstart", "4@elsewhere")


def test_showbf_agrees_with_itself(recorded):
    def windows(*words):
        (offer,) = recorded.json("showbf", "-A", *words)
        return [(each["procs"], each["duration"] is None) for each in offer["windows"]]

    assert windows() == windows("-d", "30:00") == [(10, False), (4, True)]
    assert windows("-d", "4:00:00") == [(4, True)]
    assert windows("-r", 5) == [(10, False)]
    assert windows("-c", "debug") == [(18, False), (12, True)]
    assert windows("-f", "gpu") == [(2, False)]
    assert windows("-M", 16000)[0] == (4, False)
    assert windows("-m", ">32000") == []
    refused = recorded.out("showbf", "-u", "alice", "--reasons")
    assert "no procs available: MAXJOB for user alice" in refused
    assert re.search(r" 10 procs available for +3:\d\d:\d\d\n", recorded.out("showbf"))
    assert re.findall(r"(n\d) +(\d) ", recorded.out("showbf", "-S")) == [("n4", "8"), ("n6", "2")]


def test_showres_lists_jobs_and_standing_reservations(recorded):
    text = recorded.out("showres")
    assert re.search(r"^201 +Job I .* 2:00:00 +6/40 ", text, re.M)
    assert re.search(r"^debug.0.0 +User - .* INFINITY +1/8 ", text, re.M)
    assert "8 reservations located" in text
    assert re.search(r"n8 +User +debug.0.0", recorded.out("showres", "-n", "debug"))
    assert "CLASS==debug+" in recorded.out("diagnose", "-r")
    assert "no reservation 20" in recorded.refusal("showres", 20)


def test_nodes(recorded):
    assert "NodeType:   thin" in recorded.out("checknode", "n4")
    node = recorded.json("checknode", "n6")
    assert node["resources"]["procs"] == {"configured": 8, "dedicated": 6, "available": 2}
    assert {row["id"] for row in node["reservations"]} == {"104", "210", "201", "202"}
    assert "Total Nodes: 8  (Active: 5  Idle: 2  Down: 1)" in recorded.out("diagnose", "-n")
    assert "no node n9" in recorded.refusal("checknode", "n9")


def test_priorities_add_up(recorded):
    rows = recorded.json("diagnose", "-p")
    assert rows[0]["components"][0] == {
        "name": "cred",
        "value": 700,
        "parts": {"user": 200, "qos": 500},
    }
    for row in rows:
        total = sum(each["value"] for each in row["components"])
        assert row["priority"] == pytest.approx(total + row["other"])
    assert "Cred( User:  QOS)    FS( User)  Serv(QTime:XFctr)" in recorded.out("diagnose", "-p")


def test_fairshare_shows_usage_and_targets(recorded):
    def alice():
        return next(s for s in recorded.json("diagnose", "-f")["shares"] if s["name"] == "alice")

    recorded.daemon.until(lambda: alice()["percent"])
    assert 100 * 32 / 38 - 0.01 <= alice()["percent"] <= 100 * 32 / 36 + 0.01
    assert re.search(r"alice\* +8\d\.\d\d +25.00", recorded.out("diagnose", "-f"))


def test_diagnose_gives_no_empty_table_for_a_name_that_it_does_not_know(recorded):
    assert "-f takes user" in recorded.refusal("diagnose", "-f", "alice")
    assert "partition nope" in recorded.refusal("diagnose", "-t", "nope")
    assert "alice" in recorded.out("diagnose", "-f", "user")


def test_nothing_reveals_the_key(recorded):
    shown = recorded.out("showconfig", "-v") + recorded.out("diagnose")
    assert re.search("RESERVATIONDEPTH +2", shown)
    assert "RM[base]  Type: WIKI  State: up" in shown
    assert "CSKEY" not in shown


def test_linked_names_find_the_daemon_through_mauihomedir(recorded, tmp_path):
    def link(*words):
        return subprocess.run([*WIKIBRIDGE, "link", tmp_path, *words], capture_output=True)

    (tmp_path / "showq").write_text("Maui's")
    assert link().returncode == 1
    assert os.listdir(tmp_path) == ["showq"]
    assert link("--force").returncode == link().returncode == 0
    assert (tmp_path / "showq.maui").read_text() == "Maui's"
    env = os.environ | {"MAUIHOMEDIR": str(recorded.daemon.home)}
    assert b"Total Jobs: 17" in subprocess.check_output([tmp_path / "showq"], env=env)


def test_the_clients_import_nothing_heavy():
    script = (
        "import importlib, sys\n"
        "from wikibridge.cli.admin.link import BARE_NAMES\n"
        "for name in BARE_NAMES: importlib.import_module(f'wikibridge.cli.maui.{name}')\n"
        "import wikibridge.cli.admin.bank\n"
        "print(*{'numpy', 'trio', 'structlog', 'construct', 'rich'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_dates_are_local_time_without_the_year(recorded):
    queued = time.localtime(recorded.jobs()["201"]["queue_time"])
    assert time.strftime("SubmitTime: %a %b %e %H:%M:%S\n", queued) in recorded.out("checkjob", 201)


def test_a_limit_on_a_resource_that_no_node_has_draws_a_warning(tmp_path):
    limits = "USERCFG[DEFAULT] MAXGRES=gpus:4,gpu:a100:2,matlab:1,gpu:a10:1\n"
    policy = "NODECFG[n1] GRES=gpu:A100:4\nNODECFG[GLOBAL] GRES=matlab:2\n" + limits
    with open_office(tmp_path, policy, jobs=[]) as office:
        (warning,) = office.json("diagnose")["warnings"]
        assert "gpu:a10 has no effect" in warning and warning.endswith("gpu, gpu:a100, matlab")
        office.daemon.until(
            lambda: warning in [e["problem"] for e in office.daemon.events("settings")]
        )
        office.daemon.config.write_text(
            office.daemon.config.read_text().replace("gpu:a10:", "gup:")
        )
        ran = office.run("schedctl", "-R")
        assert "resource gup has no effect" in ran.out + ran.err and "a10 " not in ran.out + ran.err
