"""An array's id, element or range names those elements, and no other job."""

import subprocess

import pytest

from tests.support.daemon import DaemonProcess, job
from tests.support.office import Office, open_office

NODE = ["n1:STATE=Down;CPROC=4;"]
SPELLINGS = {"slurm": "15_{}", "pbs": "15[{}].head.example.org"}
BYSTANDERS = ["151", "152", "153", "1", "150_1", "5[1].head.example.org"]


@pytest.fixture(scope="module", params=SPELLINGS.values(), ids=SPELLINGS)
def array(request, tmp_path_factory):
    ids = {index: request.param.format(index) for index in (1, 2, 3, 10, 11)}
    jobs = [job(name) for name in (*ids.values(), *BYSTANDERS)]
    with open_office(tmp_path_factory.mktemp("array"), "", NODE, jobs) as office:
        yield office, ids


@pytest.mark.parametrize(
    ("word", "indices"),
    [
        *((word, [1, 2, 3, 10, 11]) for word in ("15", "15[]", "15_*", "15[*]", "15[]@base")),
        *((word, [1, 2, 3]) for word in ("15[1-3]", "15_[1-3]", "15_[1-9%2]", "15[1-3].*")),
        ("15[1,10-99]", [1, 10, 11]),
        ("15_[1-11:2]", [1, 3, 11]),
        ("15[3-3]", [3]),
        ("15[1]", [1]),
        ("15_1", [1]),
        ("15[0-999999999999]", [1, 2, 3, 10, 11]),
    ],
)
def test_each_command_takes_each_spelling(array, word, indices):
    office, ids = array
    wanted = [ids[index] for index in indices]
    for command in (["sethold"], ["releasehold"], ["setspri", "0"]):
        assert [result["id"] for result in office.json(*command, word)] == wanted
    checked = office.json("checkjob", word)
    assert [each["id"] for each in (checked if len(wanted) > 1 else [checked])] == wanted
    assert [each["id"] for each in office.json("diagnose", "-j", word)] == wanted


@pytest.mark.parametrize("word", ["15[4-9]", "15[3-1]", "15[1-]", "15[7]", "16[]", "15[1].other"])
def test_what_names_no_element_changes_nothing(array, word):
    office, _ = array
    for command in ("sethold", "canceljob", "checkjob"):
        assert word in office.refusal(command, word)
    assert {row["state"] for row in office.jobs().values()} == {"Idle"}


def test_an_array_that_has_ended_is_not_a_pattern(tmp_path):
    with open_office(tmp_path, "", NODE, map(job, ["15_1", "15_2", "151", "152"])) as office:
        office.out("canceljob", "15")
        assert office.manager.seen["cancelled"] == ["15_1", "15_2"]
        office.until_state("15_2", None)
        assert "array 15" in office.refusal("sethold", "15[1-2]")
        assert [each["state"] for each in office.json("checkjob", "15")] == ["Removed"] * 2
        assert [each["id"] for each in office.json("sethold", "^15[1-2]$")] == ["151", "152"]


def test_elements_that_are_not_listed_yet_are_owned_up_to(tmp_path):
    jobs = [job("15_1"), job("15_2", MOREELEMENTS="TRUE")]
    with open_office(tmp_path, "", NODE, jobs) as office:
        office.out("sethold", "15_[1-2]")
        assert "elements after 15_2" in office.refusal("setspri", 5, "15")
        assert "elements after 15_2" in office.run("checkjob", "15").err
        assert "elements after 15_2" in office.refusal("releasehold", "ALL")


def test_showres_and_showstart_take_an_array(tmp_path):
    with open_office(
        tmp_path, "", ["n1:STATE=Idle;CPROC=4;"], map(job, ["15_1", "15_2", "151"])
    ) as office:
        office.until_state("151", "Running")
        assert {row["id"] for row in office.json("showres", "15")} == {"15_1", "15_2"}
        assert [each["id"] for each in office.json("showstart", "15[]")] == ["15_1", "15_2"]
        office.manager.finish("15_1")
        office.until_state("15_1", None)
        assert office.out("showstart", "15").count(" requires ") == 1
        assert office.json("showstart", "15[2]")["id"] == "15_2"


def test_a_sweeps_tasks_are_named_by_their_indices(tmp_path):
    with DaemonProcess(tmp_path, "RMCFG[here] TYPE=LOCAL PROCS=1\n") as daemon:
        office = Office(None, daemon.until_up())
        office.out("schedctl", "-s")
        made = daemon.command(
            "submit", "--array", "5-9:2", "--", "true", cwd=tmp_path, stdin=subprocess.DEVNULL
        )
        sweep = made.stdout.strip()
        ids = list(daemon.until(office.jobs))
        assert [each["id"] for each in office.json("checkjob", sweep)] == ids
        assert office.json("checkjob", f"{sweep}[7]")["id"] == ids[1]
        assert [each["id"] for each in office.json("canceljob", f"{sweep}[6-9]")] == ids[1:]
        assert "2 of 2 jobs failed" in office.refusal("wait", f"{sweep}[6-9]")
        failed = office.json("tasks", "--failed", f"{sweep}_[5-7]")["tasks"]
        assert [task["index"] for task in failed] == [7]
        office.out("schedctl", "-r")
        assert [task["state"] for task in office.json("wait", f"{sweep}[5]")["tasks"]] == [
            "succeeded"
        ]
        assert "names no task" in office.refusal("wait", f"{sweep}[6]")
        assert "names no task" in office.refusal("retry", f"{sweep}[6]")
        again = office.json("retry", "--wait", f"{sweep}[5-7]")
        assert len(again["ids"]) == 1
        assert [task["state"] for task in again["tasks"]] == ["succeeded"] * 2
        assert "1 of 3 jobs failed" in office.refusal("wait", sweep)
