"""The commands that change something, against a real daemon and a scripted manager."""

import argparse
import re
from datetime import datetime

import pytest

from tests.support.daemon import DaemonProcess, ScriptedManager, job
from tests.support.office import Office, open_office, waiting
from wikibridge.cli import arguments

ONE_NODE = ["n1:STATE=Idle;CPROC=2;"]


def states(office, *jobs):
    listed = office.jobs()
    return [listed[str(each)]["state"] for each in jobs]


def test_holds_priorities_and_reservations_survive_a_kill(office):
    office.out("sethold", "-m", "disk quota", 203)
    office.out("sethold", "-u", "21[2-3]")
    office.out("sethold", "-s", 202)
    office.out("setspri", 5, 205)
    office.out("setqos", "high", 204)
    office.out("setres", "-n", "maint", "-s", "+1:00:00:00", "-d", "1:00:00", "n[1-2]")
    office.daemon.kill()
    office.daemon.start()
    assert states(office, 202, 203, 212, 213) == ["SystemHold", "BatchHold", "UserHold", "UserHold"]
    assert "disk quota" in office.out("checkjob", 203)
    assert office.json("checkjob", 205)["system_priority"] == 5
    assert office.jobs()["204"]["qos"] == "high"
    assert office.json("showres", "maint")[0]["procs"] == {"n1": 8, "n2": 8}

    assert "no such hold" in office.out("releasehold", "-b", 212)
    assert "release it there" in office.refusal("releasehold", "-a", "ALL")
    assert states(office, 202, 203, 212, 213) == ["Idle"] * 4
    office.out("releaseres", "maint.0")
    assert "no reservation maint" in office.refusal("showres", "maint")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sethold -b 999", "no unfinished job 999"),
        ("sethold 20", "no unfinished job 20"),
        ("canceljob 20[1-3]", "no unfinished job"),
        ("canceljob 9*", "this command takes no pattern"),
        ("setspri abc 202", "invalid int"),
        ("setspri -5 202", "from 0 to"),
        ("setspri 99999999999999999999999 202", "priority"),
        ("setqos nosuch 202", "no QOS nosuch"),
        ("releaseres nosuch", "no reservation nosuch"),
        ("releaseres debug.0.0", "maui.cfg"),
        ("setres -d 1:00:00 n1,nosuchnode", "no node matches nosuchnode"),
        ("setres -s tomorrow n4", "not a time"),
        ("setres -d 1h n4", "not a duration"),
        ("setres -d 0 n4", "at least a second"),
        ("setres -s +2:00:00 -e +1:00:00 n4", "end before it begins"),
        ("setres -e 2001-01-01 n4", "in the past"),
        ("setres -r GPUS=1 n4", "not one of"),
        ("setres n(", "not a regular expression"),
        ("setres TASKS==99", "only 6 of the 99"),
        ("setres TASKS==0", "not a number of tasks"),
        ("changeparam NOSUCHPARAM 1", "NOSUCHPARAM"),
        ("changeparam BACKFILLPOLICY BESTFTI", "BESTFTI"),
        ("runjob 204", "MAXJOB"),
        ("runjob -f 208", "held in its resource manager"),
        ("runjob -x 201", "does not fit"),
        ("runjob -n n8 212", "in use or reserved"),
        ("runjob 101", "started already"),
        ("runjob --resume 101", "not suspended"),
        ("bank deposit lab nan", "not an amount"),
        ("bank withdraw lab 1", "only 0"),
        ("bank balance lab", "no account lab"),
    ],
)
def test_what_cannot_be_done_fails_and_says_why(recorded, line, words):
    assert words in recorded.refusal(*line.split())


def test_one_bad_job_does_not_stop_the_rest(office):
    ran = office.run("canceljob", 999, 212, 104)
    assert (ran.status, ran.out) == (1, "job 212 cancelled\njob 104 cancelled\n")
    office.until_state(104, None)
    office.until_state(212, None)
    assert "cancelled before it started" in office.out("checkjob", 212)
    assert re.search(r"cancelled after 00:1\d", office.out("checkjob", 104))

    office.manager.finish("103")
    office.until_state(103, None)
    assert office.json("checkjob", "103@base")["state"] == "Completed"
    total = office.json("showstats")
    assert (total["jobs"], total["successful"], total["mean_wait"]) == (2, 1, 600)
    assert re.search(r"Successful/Completed Jobs: +1/2 ", office.out("showstats"))
    (alice,) = office.json("showstats", "-u", "alice")
    assert (alice["jobs"], alice["requested"]) == (1, 8 * 3600)
    assert re.search(r"^dave .* 24\.0 +75\.00 ", office.out("showstats", "-u"), re.M)


def test_runjob_passes_more_with_each_flag(office):
    office.out("runjob", "-f", "-n", "n4", 204)
    office.out("runjob", "-x", "-n", "n8", 212)
    assert office.manager.started["204"] == {"n4": 1}
    assert office.manager.started["212"] == {"n8": 8}


def test_setres_warns_of_jobs_and_other_reservations(office):
    ran = office.run("setres", "-n", "overlap", "-d", "1:00:00", "n3", "n8")
    assert "reservation 'overlap.0' created on 2 nodes (16 tasks)" in ran.out
    assert re.search(r"still be running.*: 102\n.*overlaps.*: debug.0.0", ran.err)
    (made,) = office.json("setres", "-u", "grace", "-s", "+1:00:00:00", "-d", 60, "TASKS==2")
    assert (made["name"], len(made["procs"]), made["end"] - made["start"]) == ("grace.0", 2, 60)
    (made,) = office.json("setres", "-f", "gpu", "-r", "PROCS=2", "ALL")
    assert (made["name"], made["procs"], made["end"]) == ("SYSTEM.0", {"n5": 2, "n6": 2}, None)


def test_what_showbf_offers_starts_and_no_more(office):
    office.until_state(210, "Running")
    widest = office.json("showbf", "-u", "heidi")[0]["windows"][0]
    procs, length = widest["procs"], widest["duration"]
    office.manager.add(
        waiting("wider", "heidi", procs + 1, 60, 2),
        waiting("longer", "heidi", procs, length + 1, 2),
        waiting("offered", "heidi", procs, length - 300, 0),
    )
    office.until_state("offered", "Running")
    assert states(office, "wider", "longer") == ["Idle", "Idle"]


def test_schedctl_and_changeparam(tmp_path):
    with open_office(tmp_path, "", ONE_NODE, []) as office:
        office.out("schedctl", "-s")
        office.daemon.kill()
        office.manager.add(job(1), job(2))
        office.daemon.start()
        office.until_state(2, "Idle")
        assert "paused" in office.run("showq").err
        assert "paused" in office.out("showbf", "--reasons")
        office.out("changeparam", "USERCFG[alice]", "MAXJOB=1")
        office.out("schedctl", "-r")
        office.until_state(1, "Running")
        assert office.jobs()["2"]["rule"] == "MAXJOB"
        assert office.json("showconfig")["USERCFG[alice]"] == "MAXJOB=1"
        office.out("schedctl", "-R")
        office.until_state(2, "Running")
        office.out("schedctl", "-k")
        assert office.daemon.process.wait(60) == 0
        assert "no daemon is listening" in office.refusal("showq")


def test_a_deposit_funds_a_job_whose_lien_cannot_be_withdrawn(tmp_path):
    with open_office(
        tmp_path, "AMCFG[bank] TYPE=BUILTIN", ONE_NODE, [job(1, ACCOUNT="lab")]
    ) as office:
        assert office.jobs()["1"]["rule"] == "bank"
        office.out("bank", "deposit", "lab", "1.5h")
        office.until_state(1, "Running")
        assert "only 1800" in office.refusal("bank", "withdraw", "lab", 1801)
        account = office.json("bank", "withdraw", "lab", 800)[0]
        assert (account["deposited"], account["available"]) == (4600, 1000)
        assert re.search(r"job 1 +3600", office.out("bank", "balance", "-v"))


def test_pbs_ids_are_short_and_users_text_stays_text(tmp_path):
    hostile = job("7.head.example.org", TASKS=2, STARTDATE="{now+600}", NAME="\x1b[2Jgone")
    with open_office(tmp_path, "", ONE_NODE, [hostile]) as office:
        assert re.search("^7 +alice", office.out("showq"), re.M)
        office.out("sethold", "-m", "\x1b]0title\x07\nState: Running", 7)
        for text in (
            office.out("showq", "--reasons"),
            office.out("checkjob", 7),
            office.refusal("showstart", 7),
        ):
            assert r"\x1b]0title\x07\nState" in text
            assert "\x1b" not in text
        office.out("canceljob", 7)
        office.until_state("7.head.example.org", None)
        assert office.json("checkjob", 7)["id"] == "7.head.example.org"


@pytest.mark.parametrize(
    ("text", "when"),
    [
        ("14:30_06/20/31", datetime(2031, 6, 20, 14, 30)),
        ("_12/24/2031", datetime(2031, 12, 24)),
        ("2031-06-20T14:30:05", datetime(2031, 6, 20, 14, 30, 5)),
    ],
)
def test_times_are_read_as_local(text, when):
    assert arguments.moment(text) == when.timestamp()


@pytest.mark.parametrize("text", ["", "25:00", "_13/1", "_2/30", "+", "+1h", "9999-01-01"])
def test_impossible_times_are_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        arguments.moment(text)


def test_managers_that_share_ids_and_node_names(tmp_path):
    held = [job(name, STARTDATE="{now+600}") for name in (1, 2, 1, "2.head")]
    a, b = ScriptedManager(ONE_NODE, held[:2], "a"), ScriptedManager(ONE_NODE, held[2:], "b")
    with a, b, DaemonProcess(tmp_path, a.config + b.config, a.private + b.private) as daemon:
        office = Office(a, daemon)
        for command in ("checkjob", "canceljob"):
            assert "write 1@a or 1@b" in office.refusal(command, 1)
            assert "write 2@a or 2.head@b" in office.refusal(command, 2)
        office.out("sethold", "1@b", "2@b")
        states = {(row["manager"], row["state"]) for row in office.json("showq")}
        assert states == {("a", "Idle"), ("b", "BatchHold")}
        assert "n1 --manager b" in office.refusal("checknode", "n1")
        assert [each["manager"] for each in office.json("setres", "ALL")] == ["a", "b"]
        assert len(office.json("checknode", "n1", "--manager", "b")["reservations"]) == 1
