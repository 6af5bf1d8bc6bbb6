"""The files in STATDIR, and the calls to NOTIFICATIONPROGRAM and FEEDBACKPROGRAM."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from msgspec.structs import replace

from tests.commands import maui_site
from tests.commands.maui_site import ISOLATED, real_maui
from tests.support.daemon import PATIENCE, WIKIBRIDGE, ScriptedManager, eventually, job
from tests.support.office import open_office
from wikibridge.cli.main import main
from wikibridge.config.history import read_fairshare
from wikibridge.daemon.health import ManagerHealth
from wikibridge.daemon.outputs import programs, workload
from wikibridge.daemon.outputs.job_formats import workload_line
from wikibridge.daemon.outputs.workload import WorkloadFiles, file_name
from wikibridge.scheduler import FinishedJob

NODES = ["n1:STATE=Idle;CPROC=4;", "n2:STATE=Idle;CPROC=4;"]
FAIRSHARE = "FSPOLICY DEDICATEDPS\nFSINTERVAL 24:00:00\nFSDEPTH 7\nFSDECAY 0.5\n"
NOW = 1_800_000_000
DAYS = "[A-Z]??_???_??_????"


def rows(folder):
    lines = [line for path in sorted(folder.glob(DAYS)) for line in path.read_text().split("\n")]
    return [line.split() for line in lines if line and not line.startswith(("#", "VERSION"))]


def ids(folder):
    return sorted(row[0] for row in rows(folder))


def finish(office, *names):
    for name in names:
        office.until_state(name, "Running")
        office.manager.finish(str(name))
        office.until_state(name, None)


def test_a_job_has_one_line_that_the_simulator_reads(tmp_path):
    jobs = [job(1, TASKS=6, ACCOUNT="big #1 lab", RCLASS="[batch:1]"), job(2, STATE="Hold")]
    jobs[0] = jobs[0].replace("#", "\\#")
    with open_office(tmp_path, "STATDIR stats\n", NODES, jobs) as office:
        finish(office, 1)
        office.out("canceljob", 2)
        eventually(lambda: len(rows(tmp_path / "stats")) == 2)
    ran, cancelled = rows(tmp_path / "stats")
    assert len(ran) == len(cancelled) == 44
    assert ran[:8] == ["1", "0", "6", "alice", "users", "3600", "Completed", "[batch:1]"]
    assert (ran[25], set(ran[37].split(":")), ran[38]) == ("big__1_lab", {"n1", "n2"}, "base")
    assert (cancelled[6], cancelled[10]) == ("Removed", "0")
    trace = next(
        path for path in (tmp_path / "stats").glob(DAYS) if "Completed" in path.read_text()
    )
    argv = [*WIKIBRIDGE, "simulate", trace, "--procs", "8", "--policy", "easy", "--json"]
    assert json.loads(subprocess.check_output(argv))["jobs"] == 1


def test_the_line_and_the_arguments_are_those_that_maui_gave(tmp_path):
    def timeless(fields):
        return [re.sub(r"^\d{10}$|^\d+\.\d+$", "varies", field) for field in fields]

    mauis, calls = json.loads(maui_site.RECORDING.read_text())["an ending"], recorder(tmp_path, "f")
    config = maui_site.ENDING_POLICY + "STATDIR stats\nFEEDBACKPROGRAM f\n"
    with open_office(tmp_path, config, maui_site.NODES, [maui_site.ENDING]) as office:
        finish(office, 7)
        assert timeless(eventually(calls)[0]) == timeless(mauis["arguments"])
    assert timeless(rows(tmp_path / "stats")[0]) == timeless(mauis["line"].split())


@pytest.mark.parametrize(
    "config", ["", "STATDIR stats\nSERVERMODE TEST\nFEEDBACKPROGRAM /bin/touch\n"]
)
def test_nothing_is_written_unasked_or_in_watch_mode(tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    running = job("ended", STATE="Running", STARTTIME="{now-50}", TASKLIST="n1")
    with open_office(tmp_path, FAIRSHARE + config, NODES, [running]) as office:
        finish(office, "ended")
    assert not (tmp_path / "stats").exists()
    assert not (tmp_path / "ended").exists()


def test_no_line_is_lost_or_doubled_by_kills(tmp_path):
    count, stats = int(os.environ.get("WIKIBRIDGE_KILLS", 2)), tmp_path / "stats"
    names = [str(1000 + number) for number in range(8 * count)]
    with open_office(tmp_path, "STATDIR stats\n", NODES, []) as office:
        eventually(lambda: list(stats.glob(DAYS)))
        for turn in range(count):
            batch = names[8 * turn : 8 * turn + 8]
            # Jobs that waited would be starting at the kill, and might then lose their turn.
            office.manager.add(*map(job, batch))
            eventually(lambda batch=batch: office.manager.started.keys() >= set(batch))
            for name in batch:
                office.manager.finish(name)
            office.until_state(batch[-1], None)
            time.sleep(turn % 3 / 2)  # Before, around and after the write.
            office.daemon.kill()
            office.daemon.start()
        eventually(lambda: len(ids(stats)) >= len(names))
    assert ids(stats) == sorted(names)


def ended(number):
    return FinishedJob(
        *("base", str(number), "Completed", "ann", "lab", "", "", "DEFAULT"),
        *(1, 1, 0, 60, NOW - 90, NOW - 60, NOW - 30),
    )


def lines(jobs):
    return [workload_line(each, None) for each in jobs]


@pytest.mark.parametrize("kept", [0, 1, 100, 400, 10_000])
@pytest.mark.parametrize("days_later", [0, 1])
def test_a_write_may_be_cut_anywhere(tmp_path, monkeypatch, kept, days_later):
    history, files = list(map(ended, range(6))), WorkloadFiles(tmp_path)
    assert files.resume(history[:1], NOW) == []
    files.append(lines(history[1:3]), NOW)

    def crash(descriptor):
        os.ftruncate(descriptor, min(size + kept, os.fstat(descriptor).st_size))
        raise OSError

    size = (tmp_path / file_name(NOW)).stat().st_size
    with monkeypatch.context() as patch, contextlib.suppress(OSError):
        patch.setattr(workload.os, "fsync", crash)
        files.append(lines(history[3:]), NOW)
    for _ in range(2):
        files, later = WorkloadFiles(tmp_path), NOW + 86400 * days_later
        files.append(files.resume(history, later), later)
    assert ids(tmp_path) == list("12345")
    assert {len(row) for row in rows(tmp_path)} == {44}


def test_files_may_be_moved_away_and_ends_taken_back(tmp_path):
    history, files = list(map(ended, range(3))), WorkloadFiles(tmp_path)
    files.append(files.resume([], NOW) + lines(history[:1]), NOW)
    (tmp_path / file_name(NOW)).unlink()
    files = WorkloadFiles(tmp_path)
    files.append(files.resume(history, NOW), NOW)
    files.strike_out(lines(history[1:2]), NOW)
    assert ids(tmp_path) == ["2"]
    files.append(lines([replace(history[1], end=NOW)]), NOW)
    assert ids(tmp_path) == ["1", "2"]


def test_the_files_suit_a_site_where_maui_had_its_own_user(tmp_path):
    owner = 4321 if os.geteuid() == 0 else os.geteuid()
    os.chown(tmp_path, owner, -1)
    files = WorkloadFiles(tmp_path)
    files.append(files.resume([], NOW) + lines([ended("15[3].head.example.org")]), NOW)
    assert ids(tmp_path) == ["15[3]"]
    assert (tmp_path / file_name(NOW)).stat().st_uid == owner
    (tmp_path / file_name(NOW + 86400)).symlink_to("elsewhere")
    with pytest.raises(OSError, match="symbolic"):
        files.append([], NOW + 86400)


def test_a_late_exit_status_adds_no_line_and_no_call(tmp_path):
    calls = recorder(tmp_path, "f")
    with open_office(tmp_path, "STATDIR stats\nFEEDBACKPROGRAM f\n", NODES, [job(1)]) as office:
        finish(office, 1)
        eventually(lambda: calls() and ids(tmp_path / "stats"))
        with office.manager.lock:
            office.manager.jobs["1"]["EXITCODE"] = "3"
        eventually(lambda: office.json("checkjob", 1)["exit_code"] == 3)
    assert (ids(tmp_path / "stats"), len(calls())) == (["1"], 1)


def test_a_folder_that_cannot_be_written_is_caught_up_with(tmp_path):
    (tmp_path / "stats").touch()
    with open_office(tmp_path, "STATDIR stats\n", NODES, [job(1)]) as office:
        finish(office, 1)
        eventually(lambda: office.daemon.events("statistics not written; trying again"))
        eventually(lambda: "WARNING:  cannot write STATDIR" in office.out("diagnose"))
        assert "STATDIR: no statistics can be written" in office.run("check-config").err
        (tmp_path / "stats").unlink()
        eventually(lambda: ids(tmp_path / "stats") == ["1"])
        eventually(lambda: "STATDIR" not in office.out("diagnose"))
        assert "STATDIR" not in office.run("check-config").err


def leave_fairshare(home):
    """Run on yesterday's file of Maui's, and return the shares at the end."""
    yesterday = int(time.time()) // 86400 * 86400 - 86400
    (home / "stats").mkdir()
    (home / "stats" / f"FS.{yesterday}").write_text("user carol 40000\nsched [ALL] 40000\n")
    jobs = [
        job(
            name,
            UNAME=user,
            ACCOUNT="physics",
            STATE="Running",
            TASKLIST=on,
            TASKS=on.count("n"),
            STARTTIME="{now-9}",
        )
        for name, user, on in ((1, "alice", "n1:n1:n1"), (2, "bob", "n2"))
    ]
    with open_office(home, FAIRSHARE + "STATDIR stats\n", NODES, jobs) as office:
        eventually(lambda: office.json("diagnose", "-f")["totals"][0] > 4)
        finish(office, 1, 2)
        return office.json("diagnose", "-f")


def test_the_fairshare_files_hold_all_the_usage(tmp_path):
    table = leave_fairshare(tmp_path)
    windows = read_fairshare(tmp_path / "stats")[::-1]
    assert [window.usage["total"] for window in windows] == pytest.approx(table["totals"])
    assert windows[0].usage["account:physics"] == windows[0].usage["total"]


def maui_reads_our_fairshare(home):
    table = leave_fairshare(home)
    programs = Path(os.environ["WIKIBRIDGE_MAUI"]).parent
    with ScriptedManager(NODES) as manager, real_maui(programs, home, manager, FAIRSHARE) as run:
        text = run("diagnose -f").stdout
    shares = [share for share in table["shares"] if share["kind"] != "qos"]
    assert len(shares) == 5
    for share in shares:
        percent, _, *windows = re.search(rf"^{share['name']}\*? (.*)", text, re.M)[1].split()
        assert float(percent) == pytest.approx(share["percent"], abs=0.01), text
        assert windows == [f"{each:.2f}" if each else "-------" for each in share["windows"]], text


@pytest.mark.skipif("WIKIBRIDGE_MAUI" not in os.environ, reason="WIKIBRIDGE_MAUI is not set")
def test_real_maui_takes_the_fairshare_back(tmp_path):
    call = f"maui_reads_our_fairshare(Path('{tmp_path}'))"
    script = f"from tests.daemon.test_outputs import *; {call}"
    root = Path(__file__).parents[2]
    subprocess.run(
        [*ISOLATED, sys.executable, "-c", script], cwd=root, check=True, timeout=3 * PATIENCE
    )


def recorder(home, name):
    """Return a function that gives the arguments of each call so far."""
    program, log = home / "tools" / name, home / f"{name}.calls"
    program.parent.mkdir(exist_ok=True)
    log.touch()
    program.write_text(
        f"#!{sys.executable} -IS\nimport json, sys\n"
        f"open({str(log)!r}, 'a').write(json.dumps(sys.argv[1:]) + '\\n')\n"
    )
    program.chmod(0o755)
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def test_the_feedback_program_gets_mauis_arguments_as_they_are(tmp_path):
    calls, user = recorder(tmp_path, "feedback"), "$(touch x) `y` 'z"
    jobs = [job(1, UNAME=user, TASKS=2, DMEM=0)]
    with open_office(tmp_path, "FEEDBACKPROGRAM feedback\n", NODES, jobs) as office:
        finish(office, 1)
        ended = office.json("checkjob", 1)
        eventually(calls)
        assert "only in the file" in office.refusal("changeparam", "FEEDBACKPROGRAM", "/bin/true")
    (arguments,) = calls()
    times = [str(ended[name]) for name in ("queue_time", "start_time", "end_time")]
    assert arguments[:8] == ["1", user, "[NONE]", "Completed", "[NONE]", *times]
    assert (len(arguments), arguments[9:11]) == (16, ["3600", "2"])


def test_the_notification_program_hears_of_events(tmp_path):
    calls = recorder(tmp_path, "notify")
    late = job(1, STATE="Running", STARTTIME="{now-9000}", QUEUETIME="{now-9001}", TASKLIST="n1")

    def hears(pattern):
        eventually(lambda: any(re.match(pattern, message) for (message,) in calls()), pattern)

    with open_office(tmp_path, "NOTIFICATIONPROGRAM notify\n", NODES, [late]) as office:
        hears("JOBWCVIOLATION:  job '1' ")
        office.out("setres", "-n", "maint", "n2")
        office.out("releaseres", "maint")
        hears(r"RESERVATIONCREATED:  maint.0 User maint \d+ \d+ \d+ 1$")
        hears(r"RESERVATIONDESTROYED:  maint.0 User \d+ \d+ \d+ 1$")
        answer = office.manager.answer
        office.manager.answer = lambda r: "SC=-1 RESPONSE=no" if "STARTJOB" in r else answer(r)
        office.manager.add(job(2))
        hears("JOBDEFER:  defer hold placed on job '2'")
        office.out("changeparam", "DEFERCOUNT", 0)
        office.manager.add(job(3))
        hears("JOBHOLD:  batch hold placed on job '3'")
        office.manager.answer = lambda _: "SC=-1 RESPONSE=broken"
        hears("RMFAILURE:  resource manager 'base'")
    assert sum(message.startswith("RMFAILURE") for (message,) in calls()) == 1


def test_a_manager_that_has_yet_to_dial_in_has_time_before_it_has_failed():
    lab, heard = ManagerHealth("lab", "WIKI", "down"), []
    daemon = SimpleNamespace(
        settings=SimpleNamespace(
            server=SimpleNamespace(notification_program="notify"),
            managers=[SimpleNamespace(name="lab", direction="IN")],
        ),
        health=lambda: SimpleNamespace(managers=[lab]),
    )

    async def calls_after(seconds):
        await trio.sleep(seconds)
        return len(heard)

    async def watch():
        async with trio.open_nursery() as tasks:
            tasks.start_soon(programs._watch_managers, daemon, SimpleNamespace(notify=heard.append))
            assert await calls_after(programs.DIALS_IN_WITHIN - 1) == 0
            assert await calls_after(60) == 1
            lab.state, lab.last_report = "up", NOW
            assert await calls_after(2) == 1
            lab.state = "down"
            assert await calls_after(2) == 2
            tasks.cancel_scope.cancel()

    trio.run(watch, clock=trio.testing.MockClock(autojump_threshold=0))


def test_check_config_names_a_program_that_cannot_run(tmp_path, capsys):
    (tmp_path / "maui.cfg").write_text(
        f"RMCFG[a] TYPE=LOCAL\nFEEDBACKPROGRAM gone.pl\nNOTIFICATIONPROGRAM {sys.executable}\n"
    )
    assert main(["check-config", str(tmp_path)]) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert f"maui.cfg:2: FEEDBACKPROGRAM: {tmp_path}/tools/gone.pl is not an executable" in warning


def test_a_program_that_hangs_holds_up_neither_jobs_nor_the_stop(tmp_path):
    program, pids = tmp_path / "hang", tmp_path / "pids"
    program.write_text(f"#!/bin/sh\necho $$ >>{pids}\nexec sleep 600\n")
    program.chmod(0o755)
    with open_office(tmp_path, f"FEEDBACKPROGRAM {program}\n", NODES, map(job, range(9))) as office:
        eventually(lambda: len(office.manager.started) == 8)
        for name in range(8):
            office.manager.finish(str(name))
        finish(office, 8)
        eventually(lambda: pids.exists() and len(pids.read_text().split()) == programs.AT_ONCE)
    assert office.daemon.process.returncode == 0
    assert [Path("/proc", pid).exists() for pid in pids.read_text().split()] == [False] * 4


async def test_calls_past_the_limit_are_dropped_and_slow_ones_killed(monkeypatch, tmp_path):
    monkeypatch.setattr(programs, "MOST_WAITING", 3)
    monkeypatch.setattr(programs, "TIME_LIMIT", 0)
    calls = programs.Calls("FEEDBACKPROGRAM", trio.lowlevel.checkpoint)
    ran = []
    monkeypatch.setattr(
        programs, "_run", lambda argv, run=programs._run: ran.append(argv) or run(argv)
    )
    for program in ("sleep", tmp_path / "missing", "sleep", "sleep"):
        calls.add(str(program), ["600"])
    calls.close()
    await calls.work()
    assert len(ran) == 3
