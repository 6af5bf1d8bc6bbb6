"""Sites' scripts get from our commands, in a pipe, what they get from real Maui's.

Each reader below parses as a public tool does. Maui's output was recorded by `maui_site.py`.
"""

import json
import os
import pty
import re
import shlex
import subprocess

import pytest

from tests.commands.maui_site import JOBS, NODES, POLICY, RECORDING, SETRES
from tests.support.daemon import WIKIBRIDGE, job
from tests.support.office import open_office
from wikibridge.cli.admin.link import BARE_NAMES
from wikibridge.cli.main import AUDIENCES, COMMANDS, main
from wikibridge.text import parse_duration

MAUI = json.loads(RECORDING.read_text())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with open_office(tmp_path_factory.mktemp("site"), POLICY, NODES, JOBS) as office:
        office.until_state(210, "Running")
        office.out(*shlex.split(SETRES))
        yield office


def both(site, command):
    return site.out(*command.split()).split("\n"), MAUI[command]["out"]


def grid_information(lines):
    """Each standing reservation has these five lines, in this order."""
    starts = ("Flags:", "ACL:", "CL:", "Task Resources:", "Attributes")
    found = {}
    for at, line in enumerate(lines):
        if "STANDINGRES" in line:
            block = [each.strip() for each in lines[at : at + 5]]
            assert all(map(str.startswith, block, starts))
            name, *_, nodes, tasks, procs = lines[at - 1].split()
            found[name] = nodes, tasks, procs, block
    return found


def dashboard(lines):
    lists = (re.match(r" *ACL: RES==(\S+)= (.*)", line) for line in lines)
    return {each[1]: re.findall(r"CLASS==(\S+)", each[2]) for each in lists if each}


def group_limits(lines):
    rows = (re.match(r"(\S+) .*\bMAXJOB=(\d+)(?:,(\d+))?", line) for line in lines)
    return {row[1]: (row[2], row[3]) for row in rows if row}


def node_report(lines):
    return {row[0]: row[1] for row in map(str.split, lines[3:]) if len(row) > 10}


def job_check(lines):
    """All but the time queued, which Maui leaves at 0 for some blocked jobs."""
    return {row[0]: row[1:11] + row[12:] for row in map(str.split, lines[2:]) if len(row) == 20}


def workflow_package(lines):
    rows = [row for row in map(str.split, lines) if len(row) == 9 and row[0].isdigit()]
    # Maui defers the job that is wider than the cluster, and we leave it blocked.
    return [
        (*row[:2], row[2].replace("Deferred", "Idle"), row[3]) for row in rows if row[1] != "Active"
    ]


def front_end(lines):
    offers = (re.search(r"(\d+).+available (?:for +([\d:]+)|with no timelimit)", x) for x in lines)
    return [(int(o[1]), o[2] and round(parse_duration(o[2]) / 1800)) for o in offers if o]


def shell_habit(lines):
    ids = [record.partition(":")[0] for record in JOBS]
    return {i: [line.split()[0] for line in lines if re.search(rf"\b{i}\b", line)] for i in ids}


def reservation_check(lines):
    return {row[0]: (row[1], row[2], row[6]) for row in map(str.split, lines) if len(row) == 11}


def idle_metric(lines):
    return [row[0] for row in map(str.split, lines[2:]) if len(row) == 13], lines[-2]


def start_search(lines):
    start = re.search(r"Earliest start in +(\S+) on", "\n".join(lines))[1]
    return round(parse_duration(start) / 1800)


@pytest.mark.parametrize(
    ("command", "reader"),
    [
        ("diagnose -r", grid_information),
        ("diagnose -r", dashboard),
        ("diagnose -g", group_limits),
        ("mdiag -n", node_report),
        ("diagnose -j", job_check),
        ("diagnose -j 201", job_check),
        ("showq", workflow_package),
        ("showq -u carol", workflow_package),
        ("showq", shell_habit),
        ("showq -i", shell_habit),
        ("showq -r", shell_habit),
        ("showbf", front_end),
        ("showbf -u bob", front_end),
        ("showbf -c debug", front_end),
        ("showres", reservation_check),
        ("showq -i", idle_metric),
        ("showstart 201", start_search),
    ],
)
def test_a_script_reads_the_same_from_both(site, command, reader):
    ours, mauis = both(site, command)
    assert reader(mauis)
    assert reader(ours) == reader(mauis)


def without_times(lines):
    text = re.sub(
        r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d( \d{4})?", lambda m: "D" * len(m[0]), "\n".join(lines)
    )
    text = re.sub(r" *-?(\d+:){2,3}\d\d", lambda m: "T" * len(m[0]), text)
    # Maui prints stray bytes for the flags of a job that has none.
    text = re.sub("FLAGS=.*;", "FLAGS=;", text)
    return re.sub(r"=\d{10};", "=T;", text).split("\n")


@pytest.mark.parametrize(
    "command",
    [
        *("showq -u carol", "showbf -u bob", "showbf -u alice", "diagnose -g atlas"),
        *("checkjob -A 101", "checkjob -A 201", "checkjob -A 214", "diagnose -j 201"),
    ],
)
def test_all_but_the_times_is_the_same(site, command):
    ours, mauis = (without_times(lines) for lines in both(site, command))
    # Maui takes the group from whoever asks.
    assert ours[command.startswith("showbf") :] == mauis[command.startswith("showbf") :]


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("showq", r"(?!207)"),
        ("showres -s", r""),
        ("showres -v", r""),
        ("showres -n -v", r".*(Name|User| 10\d )(?!.*maint)"),
        ("diagnose -r", r"(?!.*(Active PH|PREEMPTEE|Priority=))"),
        ("diagnose -u", r"(?!root)"),
        ("diagnose -g", r"(?!root)"),
        ("diagnose -a", r"(?!ALL)"),
        ("diagnose -c", r""),
        ("diagnose -Q", r"DEFAULT|high|Name|  [UG]"),
        ("diagnose -t", r"[A-Z](?!ystem)"),
        ("diagnose -m", r"-|Frame"),
        ("showstate", r"\(|    [J-]|Key"),
        ("showstats -S", r"Active Jobs|Succ|Current Active/Total P"),
        ("showstats -n", r" +n[^7]|.*Name|\d"),
        ("showstats -n -S", r".*Summary"),
    ],
)
def test_these_rows_of_mauis_are_among_ours(site, command, rows):
    ours, mauis = (without_times(lines) for lines in both(site, command))
    wanted = [line.rstrip() for line in mauis if line and re.match(rows, line)]
    assert wanted
    assert [line for line in wanted if line not in map(str.rstrip, ours)] == []


def test_a_watchdog_learns_from_the_exit_status(site, tmp_path):
    assert site.run("mdiag", "-S").status == MAUI["mdiag -S"]["status"] == 0
    (tmp_path / "maui.cfg").touch()
    assert main(["mdiag", "-S", "--config", str(tmp_path / "maui.cfg")]) == 1


def test_a_script_may_name_the_host(site):
    assert grid_information(site.out("diagnose", "-r", "--host=localhost").split("\n"))


def test_showstats_counts_as_eligible_the_jobs_that_maui_does(site):
    ours, mauis = (
        re.search(r"Eligible/Idle Jobs: +(\d+)/", "".join(x)) for x in both(site, "showstats")
    )
    assert ours[1] == mauis[1]


def test_schedctl_lists_the_settings(site):
    assert site.out("schedctl", "-l") == site.out("showconfig")


@pytest.mark.parametrize("name", BARE_NAMES)
def test_every_command_has_a_version(site, name):
    assert re.fullmatch(r"wikibridge client version \d\S+\n", site.out(name, "--version"))


def test_the_help_has_each_command_in_one_group(capsys):
    assert sorted(" ".join(AUDIENCES.values()).split()) == sorted(COMMANDS)
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "For operators:\n  diagnose " in capsys.readouterr().out


def on_a_terminal(office, *words):
    ours, theirs = pty.openpty()
    argv = [*WIKIBRIDGE, *words, "--config", office.daemon.config]
    with subprocess.Popen(argv, stdout=theirs), open(ours, "rb", 0) as screen:
        os.close(theirs)
        text = b""
        try:
            while part := screen.read(4096):
                text += part
        except OSError:
            pass
    return text.decode().replace("\r", "")


def test_reasons_and_gpus_are_for_people(tmp_path):
    nodes = ["n1:STATE=Idle;CPROC=4;CRES=gpu:4;", "n2:STATE=Down;CPROC=4;"]
    jobs = [
        job(201, STATE="Running", STARTTIME="{now-5}", TASKLIST="n1", DGRES="gpu:3"),
        job(203, DEPEND="afterok:201", UNAME="bob smith", QUEUETIME=0, DGRES="gpu:2"),
    ]
    with open_office(tmp_path, "", nodes, jobs) as office:
        for words in (["showq"], ["showq", "-b"], ["showq", "-r"], ["showbf"], ["showstats"]):
            text = office.out(*words)
            assert "GPU" not in text
            assert all(
                line.split()[0] == "201" for line in text.split("\n") if " 201 " in f" {line} "
            )
        assert len(re.search("^203.*", office.out("showq"), re.M)[0].split()) == 9
        for text in (on_a_terminal(office, "showq"), office.out("showq", "--reasons")):
            assert re.search("^203 .* 2  it waits for job 201", text, re.M)
            assert re.search(r" 3 of +4 GPUs Active +\(75.00%\)", text)
        assert "3 procs available with no timelimit, with 1 GPU\n" in office.out(
            "showbf", "--reasons"
        )
        assert "4  (3 in use, 1 available)" in office.out("checknode", "n1", "--reasons")
        assert re.search("Total GPUs: +3/4", office.out("showstats", "--reasons"))
        assert {name: row["gpus"] for name, row in office.jobs().items()} == {"201": 3, "203": 2}
        assert office.json("checknode", "n1")["gpus"]["available"] == 1
        assert office.json("showbf")[0]["windows"][0]["gpus"] == 1
        assert office.json("showstats", "-u", "alice")[0]["running_gpus"] == 3
        office.manager.finish("201")
        office.until_state(201, None)
        total = office.json("showstats")
        assert total["gpu_seconds"] == 3 * total["dedicated"] > 0


def test_showbf_puts_the_whole_cluster_before_its_partitions(tmp_path):
    nodes = ["n1:STATE=Idle;CPROC=4;PARTITION=a;", "n2:STATE=Idle;CPROC=6;PARTITION=b;"]
    with open_office(tmp_path, "", nodes, []) as office:
        whole, first, second = re.split(r"\npartition \w:\n", office.out("showbf"))
    parts = [front_end(part.split("\n")) for part in (whole, first, second)]
    assert parts == [[(6, None)], [(4, None)], [(6, None)]]


def test_a_standing_reservation_shows_its_flags(tmp_path):
    policy = "SRCFG[ops] PERIOD=INFINITY TASKCOUNT=1 CLASSLIST=ops FLAGS=SPACEFLEX,BYNAME\n"
    with open_office(tmp_path, policy, ["n1:STATE=Idle;CPROC=4;"], []) as office:
        assert "    Flags: STANDINGRES BYNAME SPACEFLEX\n" in office.out("diagnose", "-r")


def test_mjobctl_changes_jobs(office):
    office.out("mjobctl", "-h", 212)
    office.out("mjobctl", "-h", "system", 203)
    office.out("mjobctl", "-m", "qos=high", 202)
    jobs = office.jobs()
    assert [jobs["212"]["state"], jobs["203"]["state"]] == ["UserHold", "SystemHold"]
    assert jobs["202"]["qos"] == "high"
    office.out("mjobctl", "-u", "all", 203, 212)
    assert office.jobs()["203"]["state"] == "Idle"
    office.out("mjobctl", "-c", 213)
    office.out("mjobctl", "-s", 104)
    assert (office.manager.seen["cancelled"], office.manager.seen["suspended"]) == (
        ["213"],
        ["104"],
    )
    assert "-m takes" in office.refusal("mjobctl", "-m", "walltime=5", 202)


def test_json_commands_no_terminal(tmp_path):
    name = "é\x7f\x9b2J\u202egpj\U000e0001"
    with open_office(tmp_path, "", ["n1:STATE=Down;"], [job(1, NAME=name)]) as office:
        for words in (["showq"], ["checkjob", 1]):
            text = office.out(*words, "--json")
            assert text[:-1].isprintable()
            assert "é" in text
        assert office.json("checkjob", 1)["name"] == office.jobs()["1"]["name"] == name
